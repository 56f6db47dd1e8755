"""Slices and gathers. As under XLA, a gather's index that is out of range reads the nearest end."""

from __future__ import annotations

import math

from pumice import _graph
from pumice._errors import ModelError
from pumice._graph import Value
from pumice._native import DType
from pumice.tf._operators.shapes import axis_of
from pumice.tf._translation import Node, Resource, Size, translates

_FAR = 2**62  # beyond the end of any axis


@translates("Slice")
def _slice(node: Node) -> Value:
    x, ranges = node[0], []
    for extent, start, size in zip(x.shape, node.sizes(1), node.sizes(2), strict=True):
        count = extent - start if size == -1 else size
        for low, high in ((0, start), (0, count), (start + count, extent)):
            node.builder.require_at_most(low, high, f"{count} elements from {start} do not fit an axis of {extent}")
        ranges.append((start, count, 1))
    return x.slice(ranges)


def _take(x: Value, axis: int, index: Value) -> Value:
    """Python's `x[index]` on one axis."""
    known = _graph.folded_sizes(index)
    if known is None or not isinstance(known[0], int):
        return _graph.gather(x, index, axis)
    extent = x.shape[axis]
    position = known[0] + extent if known[0] < 0 else known[0]
    for low, high in ((0, position), (position + 1, extent)):
        x.builder.require_at_most(low, high, f"the index {known[0]} is out of range for an axis of {extent}")
    return x.narrow(axis, position, 1).without([axis])


@translates("StridedSlice")
def _strided_slice(node: Node) -> Value:
    """Each entry of the bounds is one item between Python's brackets, and the masks say of what kind."""
    x, steps = node[0], node.integers(3)

    def has(mask: str, entry: int) -> bool:
        return bool(node.attribute(f"{mask}_mask") >> entry & 1)

    def bound(index: int, entry: int) -> Value:
        return node[index].narrow(0, entry, 1).reshape([])

    def limit(index: int, mask: str, entry: int, otherwise: int) -> Size:
        return otherwise if has(mask, entry) else node.builder.require_sizes(bound(index, entry))[0]

    axis = 0
    for entry, step in enumerate(steps):
        if has("ellipsis", entry):
            axis = x.rank - sum(not has("new_axis", later) for later in range(entry + 1, len(steps)))
        elif has("new_axis", entry):
            x = x.replace_axes(axis, axis, [1])
            axis += 1
        elif not 0 <= axis < x.rank:
            raise ModelError(f"a tensor of {list(node[0].shape)} has too few axes for its indices")
        elif has("shrink_axis", entry):
            x = _take(x, axis, bound(1, entry))
        else:
            end = _FAR if step > 0 else -_FAR
            if step != 1 or not has("begin", entry) or not has("end", entry):
                x = _graph.slice_between(x, axis, limit(1, "begin", entry, -end), limit(2, "end", entry, end), step)
            axis += 1
    return x


def _wide_enough(indices: Value) -> Value:
    return indices if indices.dtype is DType.i32 else indices.to(DType.i64)


def _clamped(indices: Value, extent: Size) -> Value:
    return _wide_enough(indices).minimum(extent - 1).maximum(0).to(DType.i32)


def _gather_along(x: Value, indices: Value, axis: int, batch_axes: int) -> Value:
    """`x` and the indices share their first `batch_axes`."""
    axis = axis_of(axis, x.rank)
    batch_axes += indices.rank if batch_axes < 0 else 0
    if batch_axes == 0:
        return _graph.clamped_gather(x, _wide_enough(indices), axis)
    batch, extent = x.shape[:batch_axes], x.shape[axis]
    rows = x.move(axis, batch_axes).replace_axes(0, batch_axes + 1, [math.prod(batch) * extent])
    first_rows = x.builder.iota(math.prod(batch)).reshape(batch).along(0, indices.rank) * extent
    gathered = _graph.clamped_gather(rows, first_rows + _clamped(indices, extent), 0)
    for moved in range(axis - batch_axes):  # the axes between the batch and `axis` go back before those of the indices
        gathered = gathered.move(indices.rank + moved, batch_axes + moved)
    return gathered


@translates("GatherV2")
def _gather(node: Node) -> Value:
    return _gather_along(node[0], node[1], node.integers(2)[0], node.attribute("batch_dims"))


@translates("ResourceGather")
def _gather_variable(node: Node) -> Value:
    batch_axes = node.attribute("batch_dims")
    axis = batch_axes + node[1].rank if batch_axes < 0 else batch_axes
    return _gather_along(node.input(0, Resource).value, node[1], axis, batch_axes)


@translates("GatherNd")
def _gather_slices(node: Node) -> Value:
    x, indices = node[0], node[1]
    count = int(indices.shape[-1])
    rows = node.builder.full(indices.shape[:-1], 0, DType.i32)
    for axis, extent in enumerate(x.shape[:count]):
        rows = rows * extent + _clamped(indices.narrow(-1, axis, 1).reshape(indices.shape[:-1]), extent)
    return _graph.clamped_gather(x.replace_axes(0, count, [math.prod(x.shape[:count])]), rows, 0)


@translates("Where")
def _where(node: Node) -> Value:
    x = node[0]
    positions, count = _graph.true_positions(x.to(DType.bool).flat())
    [size] = node.builder.read_sizes(count)
    columns = [column.reshape([size, 1]) for column in _graph.unravel(positions.narrow(0, 0, size), x.shape)]
    return _graph.concat(columns, 1).to(DType.i64) if columns else node.builder.full([size, 0], 0, DType.i64)
