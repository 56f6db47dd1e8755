"""Operators whose results' sizes the data decides. Each computes as many as there can be, and then reads the count."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pumice import _graph
from pumice._graph import Combine, Value
from pumice._native import DType
from pumice.torch._builder import Size, only_if, product, read_size
from pumice.torch._lowering.table import Site, Trait, lowers

_Classes = tuple[Value, Value, Value, Value]
"""Of equal rows, as `_graph.equal_rows` gives them."""


def true_places(mask: Value) -> Value:
    """The row-major positions of the elements that are not zero."""
    places, count = _graph.true_positions(mask.to(DType.bool).flat())
    return places.narrow(0, 0, read_size(count))


def _any(mask: Value, axis: int) -> Value:
    return mask.to(DType.i32).reduce(Combine.max, [axis]) > 0


def _coordinates(places: Value, shape: Sequence[Size]) -> Value:
    columns = [column.along(0, 2) for column in _graph.unravel(places, shape)]
    return _graph.concat(columns, 1) if columns else places.along(0, 2).narrow(1, 0, 0)


@lowers("nonzero")
def nonzero(site: Site, x: Value) -> Value:
    return _coordinates(true_places(x), x.shape)


@lowers("nonzero_static")
def nonzero_static(site: Site, x: Value, size: Size, filler: int) -> Value:
    if x.rank == 0 or x.count == 0 or size == 0:
        return site.builder.full([size, x.rank], filler, DType.i64)
    places, count = _graph.true_positions(x.to(DType.bool).flat())
    rows = site.builder.iota(size)
    found = _coordinates(_graph.clamped_gather(places, rows, 0), x.shape)
    return (rows < count).along(0, 2).select(found.to(DType.i64), filler)


@lowers("masked_select")
def masked_select(site: Site, x: Value, mask: Value) -> Value:
    shape = mask.select(x, x).shape  # of the two, broadcast together
    return _graph.clamped_gather(x.broadcast_to(shape).flat(), true_places(mask.broadcast_to(shape)), 0)


def _equal_anywhere(rows: Value) -> _Classes:
    keys = _graph.sort_keys(rows)
    keys = keys.replace_axes(1, 3, [product(keys.shape[1:])])
    if rows.is_float:  # PyTorch takes a NaN to differ from every other
        keys = _graph.concat([keys, _any(rows.is_nan(), 1).select(rows.positions(0), 0).to(DType.u32)], 1)
    return _graph.equal_rows(keys)


def _equal_neighbours(rows: Value) -> _Classes:
    row = rows.builder.iota(rows.shape[0])
    opens = row.equals(0) | _any(~rows.equals(_graph.clamped_gather(rows, row - 1, 0)), 1).flat()
    starts, count = _graph.true_positions(opens)
    ends = (row + 1 < count).select(_graph.clamped_gather(starts, row + 1, 0), rows.shape[0])
    return count, starts, ends - starts, _graph.accumulate(Combine.add, opens.to(DType.i32), 0) - 1


def padded_unique(site: Site, x: Value, dim: int | None, is_consecutive: bool) -> _Classes:
    """The number of classes among the slices along `dim`; a slice of each; each slice's class; and their sizes."""
    slices = x.flat() if dim is None else x.move(dim, 0)
    classify = _equal_neighbours if is_consecutive else _equal_anywhere
    count, first, sizes, classes = classify(slices.replace_axes(1, slices.rank, [product(slices.shape[1:])]))
    distinct = _graph.clamped_gather(x.flat() if dim is None else x, first, dim or 0)
    return count, distinct, classes.reshape(x.shape) if dim is None else classes, sizes


def _unique(site: Site, x: Value, dim: int | None, is_consecutive: bool) -> tuple[Value, Value, Value]:
    count, distinct, classes, sizes = padded_unique(site, x, dim, is_consecutive)
    size = read_size(count)
    return distinct.narrow(dim or 0, 0, size), classes, sizes.narrow(0, 0, size)


@lowers("_unique2")
def unique(site: Site, x: Value, *_: Any) -> tuple[Value, Value, Value]:
    return _unique(site, x, None, False)


@lowers("unique_dim")
def unique_slices(site: Site, x: Value, dim: int, *_: Any) -> tuple[Value, Value, Value]:
    return _unique(site, x, dim, False)


@lowers("unique_consecutive")
def unique_consecutive(site: Site, x: Value, _: bool, __: bool, dim: int | None) -> tuple[Value, Value, Value]:
    return _unique(site, x, dim, True)


def _unless_negative(numbers: Value, size: Value) -> Value:
    """The size, or -1 if any of the numbers is negative."""
    return _any(numbers < 0, 0).select(-1, size).reshape([])


@lowers("repeat_interleave.Tensor", Trait.CHECKS_INDICES)
def repeat_interleave(site: Site, repeats: Value, size: Size | None) -> Value:
    """Each position as often as `repeats` says: it marks where its run starts, and a running maximum fills the run."""
    total = _unless_negative(repeats, repeats.to(DType.i64).sum([0]))
    marks = site.builder.full([read_size(total) if size is None else size], 0, DType.i32)
    if marks.count != 0 and repeats.count != 0:
        starts = _graph.accumulate(Combine.add, repeats.to(DType.i32), 0, exclusive=True)
        marks = _graph.scatter(marks, (repeats > 0).select(starts, _graph.NOWHERE), repeats.positions(0), 0)
    result = _graph.accumulate(Combine.max, marks, 0)
    return result if size is None else only_if(total.equals(size), result)


@lowers("bincount")
def bincount(site: Site, x: Value, weights: Value | None, least_size: Size) -> Value:
    bins = x.to(DType.i64)
    size = read_size(_unless_negative(bins, (bins.reduce(Combine.max, [0]).minimum(2**31) + 1).maximum(least_size)))
    terms = site.wide(1 if weights is None else weights).broadcast_to(x.shape)
    return _graph.scatter_along(site.builder.full([size], 0, terms.dtype), bins, terms, 0, Combine.add)
