"""Reading and writing elements by index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pumice._errors import UnsupportedError
from pumice.torch._builder import Operand, Size, Value, product
from pumice.torch._lowering.table import Site, Trait, along_one_axis, lowers, promoted, scaled
from pumice.torch._tensors import inverse

_COMBINATIONS = {
    "sum": "add",
    "add": "add",
    "mean": "add",
    "prod": "mul",
    "multiply": "mul",
    "amin": "min",
    "amax": "max",
}


def _from_start(index: Value) -> Value:
    """The builder counts a negative index from the end, but for most of PyTorch's operators it is out of range."""
    return (index < 0).select(2**31 - 1, index)


def _with_axes(x: Value) -> Value:
    return x if x.rank else x.reshape([1])


@lowers("embedding", Trait.CHECKS_INDICES)
def embedding(site: Site, table: Value, index: Value, *_: Any) -> Value:
    return table.call("gather", _from_start(index), 0)


@lowers("embedding_dense_backward", Trait.CHECKS_INDICES)
def embedding_backward(
    site: Site, gradient: Value, index: Value, rows: Size, padding: Size, by_frequency: bool
) -> Value:
    index = index.reshape([index.count, 1])
    gradient = gradient.widen().reshape([index.count, gradient.shape[-1]])

    def total(updates: Value) -> Value:
        zeros = site.builder.full([rows, updates.shape[1]], 0, updates.dtype)
        return zeros.call("scatter_along", index, updates, 0, "add")

    result = total(gradient)
    if by_frequency:
        result = result / total(site.builder.full(index.shape, 1, gradient.dtype)).maximum(1)
    return result if padding == -1 else result.positions(0).equals(padding).select(0, result)


@lowers("index_select", Trait.CHECKS_INDICES)
@along_one_axis
def index_select(site: Site, x: Value, axis: int, index: Value) -> Value:
    return x.call("gather", _from_start(_with_axes(index)), axis)


@lowers("gather", Trait.CHECKS_INDICES)
def gather(site: Site, x: Value, dim: int, index: Value, *_: Any) -> Value:
    if index.count == 0:
        return site.builder.full(index.shape, 0, x.dtype)
    return _with_axes(x).call("gather_elements", _from_start(_with_axes(index)), dim).reshape(index.shape)


def _scatter(x: Value, axis: int, index: Value, source: Operand, combination: str | None) -> Value:
    if index.count == 0:
        return x
    index, updates = _with_axes(index), x.like(source)
    updates = updates.call("slice", [(0, size, 1) for size in index.shape]) if updates.rank else updates
    return x.call("scatter_elements", _from_start(index), updates.broadcast_to(index.shape), axis, combination)


@lowers("scatter.src scatter.value scatter.reduce scatter.value_reduce", Trait.CHECKS_INDICES)
@along_one_axis
def scatter(site: Site, x: Value, axis: int, index: Value, source: Operand, how: str | None = None) -> Value:
    return _scatter(x, axis, index, source, how and _COMBINATIONS[how])


@lowers("scatter_add scatter_reduce.two", Trait.CHECKS_INDICES)
@along_one_axis
def scatter_reduce(
    site: Site, x: Value, axis: int, index: Value, source: Value, how: str = "sum", includes_self: bool = True
) -> Value:
    x, source, combination = site.wide(x), site.wide(source), _COMBINATIONS[how]
    if not includes_self:  # any update is as good a start for an extreme as none
        x = _scatter(x, axis, index, {"add": 0, "mul": 1}.get(combination, source), None)
    result = _scatter(x, axis, index, source, combination)
    if how != "mean":
        return result
    counts = _scatter(site.builder.full(x.shape, int(includes_self), x.dtype), axis, index, 1, "add").maximum(1)
    return result / counts if x.dtype.is_floating_point else (result - result.call("floor_mod", counts)) / counts


@lowers("index_add", Trait.CHECKS_INDICES)
@along_one_axis
def index_add(site: Site, x: Value, axis: int, index: Value, source: Value, alpha: Operand) -> Value:
    places = _from_start(_with_axes(index)).along(axis, x.rank)
    return site.wide(x).call("scatter_along", places, scaled(site.wide(_with_axes(source)), alpha), axis, "add")


@lowers("index_reduce", Trait.CHECKS_INDICES)
@along_one_axis
def index_reduce(site: Site, x: Value, axis: int, index: Value, source: Value, how: str, includes_self: bool) -> Value:
    source = _with_axes(source)
    places = _with_axes(index).along(axis, x.rank).broadcast_to(source.shape)
    return scatter_reduce(site, x, axis, places, source, how, includes_self)


class _Selection:
    """Advanced indexing as one index into one axis, which the indexed axes are merged into."""

    def __init__(self, x: Value, indices: Sequence[Value | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
            raise UnsupportedError("the size of what a mask selects depends on its values")
        axes = list(given)
        are_neighbours = axes == list(range(axes[0], axes[-1] + 1))
        self.axis = axes[0] if are_neighbours else 0
        others = [axis for axis in range(x.rank) if axis not in given]
        self.order = others[: self.axis] + axes + others[self.axis :]
        self.permuted = x.permute(self.order)
        extents = [x.shape[axis] for axis in axes]
        self.merged = self.permuted.replace_axes(self.axis, self.axis + len(axes), [product(extents)])
        self.index = given[axes[0]] if len(axes) == 1 else x.builder.call("flat_offsets", [*given.values()], extents)
        self.shape = (*self.merged.shape[: self.axis], *self.index.shape, *self.merged.shape[self.axis + 1 :])


@lowers("index.Tensor _unsafe_index.Tensor", Trait.CHECKS_INDICES)
def index(site: Site, x: Value, indices: Sequence[Value | None]) -> Value:
    selection = _Selection(x, indices)
    if 0 in selection.shape:
        return site.builder.full(selection.shape, 0, x.dtype)
    return selection.merged.call("gather", selection.index, selection.axis)


@lowers("index_put _unsafe_index_put", Trait.CHECKS_INDICES)
def index_put(site: Site, x: Value, indices: Sequence[Value | None], updates: Value, accumulates: bool) -> Value:
    *skipped, last = indices
    if last is not None and last.dtype is torch.bool and updates.count == 1 and all(i is None for i in skipped):
        update = site.wide(updates.reshape([]))
        return last.along(len(skipped), x.rank).select(site.wide(x) + update if accumulates else update, site.wide(x))
    selection = _Selection(site.wide(x), indices)
    axis, merged, count = selection.axis, selection.merged, selection.index.count
    updates = site.wide(updates).without(range(updates.rank - len(selection.shape))).broadcast_to(selection.shape)
    updates = updates.replace_axes(axis, axis + selection.index.rank, [count])
    places = selection.index.reshape([count]).along(axis, merged.rank)
    result = merged.call("scatter_along", places, updates, axis, "add" if accumulates else None)
    return result.reshape(selection.permuted.shape).permute(inverse(selection.order))


@lowers("masked_scatter", Trait.CHECKS_INDICES)
def masked_scatter(site: Site, x: Value, mask: Value, source: Value) -> Value:
    mask = mask & (x.equals(x) | True)  # broadcast together
    if mask.count == 0 or source.count == 0:
        raise UnsupportedError("there is nothing to scatter")
    flat = mask.reshape([mask.count])
    earlier = site.builder.call("accumulate", "add", flat.to(torch.int32), 0, True)
    return mask.select(source.reshape([source.count]).call("gather", flat.select(earlier, 0), 0).reshape(mask.shape), x)


@lowers("nonzero_static")
def nonzero_static(site: Site, x: Value, size: Size, filler: int) -> Value:
    if x.rank == 0 or x.count == 0 or size == 0:
        return site.builder.full([size, x.rank], filler, torch.int64)
    is_set = x.to(torch.bool).reshape([x.count])
    place = site.builder.call("accumulate", "add", is_set.to(torch.int32), 0, True)
    place = (is_set & (place < size)).select(place, -(2**31))  # which writes nothing
    offsets = site.builder.full([size], -1, torch.int32).call("scatter", place, is_set.positions(0), 0).along(0, 2)
    columns = [(offsets / product(x.shape[axis + 1 :])).map("rem", x.shape[axis]) for axis in range(x.rank)]
    return (offsets < 0).select(filler, site.builder.call("concat", columns, 1).to(torch.int64))


@lowers("searchsorted.Tensor searchsorted.Scalar", Trait.CHECKS_INDICES)
def searchsorted(
    site: Site, bounds: Value, wanted: Operand, _: bool, right: bool, side: str | None, order: Value | None
) -> Value:
    if order is not None:
        bounds = bounds.call("gather_elements", order, -1)
    dtype, count = promoted(bounds, wanted), int(bounds.shape[-1])
    bounds, wanted = bounds.to(dtype), site.builder.value(wanted, dtype)
    place = site.builder.full(wanted.shape, 0, torch.int32)
    for bit in reversed(range(count.bit_length())):  # a binary search, unrolled
        trial = place + (1 << bit)
        bound = bounds.call("gather" if bounds.rank == 1 else "gather_elements", trial.minimum(count) - 1, -1)
        is_past = ~(bound > wanted) if right or side == "right" else ~(bound >= wanted)
        place = (is_past & (trial <= count)).select(trial, place)
    return place


@lowers("bucketize.Tensor bucketize.Scalar")
def bucketize(site: Site, wanted: Operand, bounds: Value, as_int32: bool, right: bool) -> Value:
    return searchsorted(site, bounds, wanted, as_int32, right, None, None)
