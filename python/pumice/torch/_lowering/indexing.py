"""Reading and writing elements by index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pumice import _graph
from pumice._errors import UnsupportedError
from pumice._graph import Combine, Value, greatest
from pumice._native import DType
from pumice.torch._builder import Operand, Size, product
from pumice.torch._lowering.selection import true_places
from pumice.torch._lowering.table import Site, Trait, along_one_axis, lowers, promoted, scaled
from pumice.torch._tensors import inverse

_COMBINATIONS = {
    "sum": Combine.add,
    "add": Combine.add,
    "mean": Combine.add,
    "prod": Combine.mul,
    "multiply": Combine.mul,
    "amin": Combine.min,
    "amax": Combine.max,
}


def _from_start(index: Value) -> Value:
    """The builder counts a negative index from the end, but for most of PyTorch's operators it is out of range."""
    return (index < 0).select(2**31 - 1, index)


def _with_axes(x: Value) -> Value:
    return x if x.rank else x.reshape([1])


@lowers("embedding", Trait.CHECKS_INDICES)
def embedding(site: Site, table: Value, index: Value, *_: Any) -> Value:
    return _graph.gather(table, _from_start(index), 0)


@lowers("embedding_dense_backward", Trait.CHECKS_INDICES)
def embedding_backward(
    site: Site, gradient: Value, index: Value, rows: Size, padding: Size, by_frequency: bool
) -> Value:
    index = index.reshape([index.count, 1])
    gradient = gradient.widen().reshape([index.count, gradient.shape[-1]])

    def total(updates: Value) -> Value:
        zeros = site.builder.full([rows, updates.shape[1]], 0, updates.dtype)
        return _graph.scatter_along(zeros, index, updates, 0, Combine.add)

    result = total(gradient)
    if by_frequency:
        result = result / total(site.builder.full(index.shape, 1, gradient.dtype)).maximum(1)
    return result if padding == -1 else result.positions(0).equals(padding).select(0, result)


@lowers("index_select", Trait.CHECKS_INDICES)
@along_one_axis
def index_select(site: Site, x: Value, axis: int, index: Value) -> Value:
    return _graph.gather(x, _from_start(_with_axes(index)), axis)


@lowers("gather", Trait.CHECKS_INDICES)
def gather(site: Site, x: Value, dim: int, index: Value, *_: Any) -> Value:
    if index.count == 0:
        return site.builder.full(index.shape, 0, x.dtype)
    return _graph.gather_elements(_with_axes(x), _from_start(_with_axes(index)), dim).reshape(index.shape)


def _scatter(x: Value, axis: int, index: Value, source: Operand, combination: Combine | None) -> Value:
    if index.count == 0:
        return x
    index, updates = _with_axes(index), x.like(source)
    updates = updates.slice([(0, size, 1) for size in index.shape]) if updates.rank else updates
    return _graph.scatter_elements(x, _from_start(index), updates.broadcast_to(index.shape), axis, combination)


@lowers("scatter.src scatter.value scatter.reduce scatter.value_reduce", Trait.CHECKS_INDICES)
@along_one_axis
def scatter(site: Site, x: Value, axis: int, index: Value, source: Operand, how: str | None = None) -> Value:
    return _scatter(x, axis, index, source, _COMBINATIONS[how] if how else None)


@lowers("scatter_add scatter_reduce.two", Trait.CHECKS_INDICES)
@along_one_axis
def scatter_reduce(
    site: Site, x: Value, axis: int, index: Value, source: Value, how: str = "sum", includes_self: bool = True
) -> Value:
    x, source, combination = site.wide(x), site.wide(source), _COMBINATIONS[how]
    if not includes_self:  # any update is as good a start for an extreme as none
        x = _scatter(x, axis, index, {Combine.add: 0, Combine.mul: 1}.get(combination, source), None)
    result = _scatter(x, axis, index, source, combination)
    if how != "mean":
        return result
    counts = _scatter(site.builder.full(x.shape, int(includes_self), x.dtype), axis, index, 1, Combine.add).maximum(1)
    return result / counts if x.is_float else (result - _graph.floor_mod(result, counts)) / counts


@lowers("index_add", Trait.CHECKS_INDICES)
@along_one_axis
def index_add(site: Site, x: Value, axis: int, index: Value, source: Value, alpha: Operand) -> Value:
    places = _from_start(_with_axes(index)).along(axis, x.rank)
    return _graph.scatter_along(site.wide(x), places, scaled(site.wide(_with_axes(source)), alpha), axis, Combine.add)


@lowers("index_copy", Trait.CHECKS_INDICES)
@along_one_axis
def index_copy(site: Site, x: Value, axis: int, index: Value, source: Value) -> Value:
    places = _from_start(_with_axes(index)).along(axis, x.rank)
    return _graph.scatter_along(x, places, _with_axes(source), axis, None)


@lowers("index_reduce", Trait.CHECKS_INDICES)
@along_one_axis
def index_reduce(site: Site, x: Value, axis: int, index: Value, source: Value, how: str, includes_self: bool) -> Value:
    source = _with_axes(source)
    places = _with_axes(index).along(axis, x.rank).broadcast_to(source.shape)
    return scatter_reduce(site, x, axis, places, source, how, includes_self)


def _is_mask(index: Value) -> bool:
    return index.dtype in (DType.bool, DType.u8)


class _Selection:
    """Advanced indexing as one index into one axis, which the indexed axes are merged into."""

    def __init__(self, x: Value, indices: Sequence[Value | None]) -> None:
        given: dict[int, Value] = {}
        places: list[Value] = []  # for each index or mask, into the axes that it covers
        axis = 0
        for index in indices:
            if index is not None and _is_mask(index):
                places.append(true_places(index))
                given.update(enumerate(_graph.unravel(places[-1], index.shape), axis))
            elif index is not None:
                places.append(index)
                given[axis] = index
            axis += index.rank if index is not None and _is_mask(index) else 1
        if not given:
            raise UnsupportedError("a mask with no axes selects nothing by position")
        self.is_distinct = len(places) == 1 and any(index is not None and _is_mask(index) for index in indices)
        axes = list(given)
        are_neighbours = axes == list(range(axes[0], axes[-1] + 1))
        self.axis = axes[0] if are_neighbours else 0
        others = [axis for axis in range(x.rank) if axis not in given]
        self.order = others[: self.axis] + axes + others[self.axis :]
        self.permuted = x.permute(self.order)
        extents = [x.shape[axis] for axis in axes]
        self.merged = self.permuted.replace_axes(self.axis, self.axis + len(axes), [product(extents)])
        self.index = places[0] if len(places) == 1 else _graph.flat_offsets([*given.values()], extents)
        self.shape = (*self.merged.shape[: self.axis], *self.index.shape, *self.merged.shape[self.axis + 1 :])


@lowers("_unsafe_index.Tensor")
def unsafe_index(site: Site, x: Value, indices: Sequence[Value | None]) -> Value:
    """Resizing and padding decompose into this, and promise indices in range. With no checks, all their taps fuse."""
    selection = _Selection(x, indices)
    if 0 in selection.shape:
        return site.builder.full(selection.shape, 0, x.dtype)
    extent = selection.index.like(selection.merged.shape[selection.axis])
    places = (selection.index < 0).select(selection.index + extent, selection.index)
    return _graph.clamped_gather(selection.merged, places, selection.axis)


@lowers("index.Tensor", Trait.CHECKS_INDICES)
def index(site: Site, x: Value, indices: Sequence[Value | None]) -> Value:
    selection = _Selection(x, indices)
    if 0 in selection.shape:
        return site.builder.full(selection.shape, 0, x.dtype)
    return _graph.gather(selection.merged, selection.index, selection.axis)


@lowers("index_put _unsafe_index_put", Trait.CHECKS_INDICES)
def index_put(site: Site, x: Value, indices: Sequence[Value | None], updates: Value, accumulates: bool) -> Value:
    *skipped, last = indices
    if last is not None and last.dtype is DType.bool and updates.count == 1 and all(i is None for i in skipped):
        update = site.wide(updates.reshape([]))
        return last.along(len(skipped), x.rank).select(site.wide(x) + update if accumulates else update, site.wide(x))
    x = site.wide(x) if accumulates else x  # a cache that keeps its type can be updated in place
    selection = _Selection(x, indices)
    axis, merged, count = selection.axis, selection.merged, selection.index.count
    updates = x.like(updates).without(range(updates.rank - len(selection.shape))).broadcast_to(selection.shape)
    updates = updates.replace_axes(axis, axis + selection.index.rank, [count])
    places = selection.index.reshape([count]).along(axis, merged.rank)
    if not selection.is_distinct:
        result = _graph.scatter_along(merged, places, updates, axis, Combine.add if accumulates else None)
    elif updates.count == 0:
        result = merged
    else:  # which needs no sort
        updates = updates + _graph.clamped_gather(merged, selection.index, axis) if accumulates else updates
        result = _graph.scatter(merged, places, updates, axis)
    return result.reshape(selection.permuted.shape).permute(inverse(selection.order))


@lowers("masked_scatter", Trait.CHECKS_INDICES)
def masked_scatter(site: Site, x: Value, mask: Value, source: Value) -> Value:
    mask = mask & (x.equals(x) | True)  # broadcast together
    flat, count = mask.flat(), source.count
    source = source.flat().pad(0, 0, greatest(1 - count, 0))  # its first element is read wherever the mask is false
    earlier = _graph.accumulate(Combine.add, flat.to(DType.i32), 0, exclusive=True)
    places = flat.select((earlier < count).select(earlier, 2**31 - 1), 0)
    return mask.select(_graph.gather(source, places, 0).reshape(mask.shape), x)


@lowers("searchsorted.Tensor searchsorted.Scalar", Trait.CHECKS_INDICES)
def searchsorted(
    site: Site, bounds: Value, wanted: Operand, _: bool, right: bool, side: str | None, order: Value | None
) -> Value:
    if order is not None:
        bounds = _graph.gather_elements(bounds, order, -1)
    dtype, count = promoted(bounds, wanted), bounds.shape[-1]
    bounds, wanted = bounds.to(dtype), site.builder.value(wanted, dtype)
    place = site.builder.full(wanted.shape, 0, DType.i32)
    read = _graph.gather if bounds.rank == 1 else _graph.gather_elements
    bounds = bounds.pad(-1, 0, greatest(1 - count, 0))  # each step reads one, even if there turn out to be none
    for bit in reversed(range(count.bit_length() if isinstance(count, int) else 31)):  # a binary search, unrolled
        trial = place + (1 << bit)
        bound = read(bounds, trial.minimum(count) - 1, -1)
        is_past = ~(bound > wanted) if right or side == "right" else ~(bound >= wanted)
        place = (is_past & (trial <= count)).select(trial, place)
    return place


@lowers("bucketize.Tensor bucketize.Scalar")
def bucketize(site: Site, wanted: Operand, bounds: Value, as_int32: bool, right: bool) -> Value:
    return searchsorted(site, bounds, wanted, as_int32, right, None, None)
