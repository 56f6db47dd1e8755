"""Views, their inverses, and joining and padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pumice import _graph
from pumice._errors import UnsupportedError
from pumice._graph import Value
from pumice.torch._builder import Operand, Size, native, product
from pumice.torch._lowering.table import Site, axes_of, lowers
from pumice.torch._tensors import TORCH

_END = 2**31 - 1


@lowers("alias detach clone _to_copy lift_fresh lift_fresh_copy prims::convert_element_type")
def identity(site: Site, x: Value, *_: Any) -> Value:
    return x


@lowers("copy")
def copy(site: Site, destination: Value, source: Operand, *_: Any) -> Value:
    return destination.like(source).broadcast_to(destination.shape)


@lowers("view _unsafe_view view_copy")
def view(site: Site, x: Value, shape: Sequence[Size]) -> Value:
    known = product([size for size in shape if size != -1])
    return x.reshape([x.count // known if size == -1 else size for size in shape])


@lowers("view.dtype")
def view_as_type(site: Site, x: Value, dtype: torch.dtype) -> Value:
    own = TORCH[x.dtype]
    if dtype.itemsize != own.itemsize or torch.bool in (dtype, own):
        raise UnsupportedError(f"{own} cannot be viewed as {dtype}")
    return x.bitcast(native(dtype))


@lowers("permute permute_copy")
def permute(site: Site, x: Value, dims: Sequence[int]) -> Value:
    return x.permute([dim % x.rank for dim in dims])


@lowers("transpose.int t")
def transpose(site: Site, x: Value, first: int = 0, second: int = -1) -> Value:
    if x.rank < 2:
        return x
    axes = list(range(x.rank))
    axes[first], axes[second] = axes[second], axes[first]
    return x.permute(axes)


@lowers("expand")
def expand(site: Site, x: Value, shape: Sequence[Size], *_: Any) -> Value:
    return x.broadcast_to([x.shape[axis - len(shape)] if size == -1 else size for axis, size in enumerate(shape)])


@lowers("prims::broadcast_in_dim")
def broadcast_in_dim(site: Site, x: Value, shape: Sequence[Size], axes: Sequence[int]) -> Value:
    return x.reshape([x.shape[axes.index(a)] if a in axes else 1 for a in range(len(shape))]).broadcast_to(shape)


@lowers("squeeze squeeze.dim squeeze.dims")
def squeeze(site: Site, x: Value, dims: int | Sequence[int] | None = None) -> Value:
    return x if dims in ([], ()) else x.without([axis for axis in axes_of(x, dims) if x.shape[axis] == 1])


@lowers("unsqueeze")
def unsqueeze(site: Site, x: Value, dim: int) -> Value:
    axis = dim % (x.rank + 1)
    return x.replace_axes(axis, axis, [1])


@lowers("slice.Tensor")
def sliced(site: Site, x: Value, dim: int, start: Size | None, end: Size | None, step: Size) -> Value:
    bounds = (0 if start is None else start, _END if end is None else end)
    first, last = (max(-_END, min(bound, _END)) if isinstance(bound, int) else bound for bound in bounds)
    return _graph.slice_between(x, dim, first, last, int(step))


def _from_start(x: Value, axis: int, index: Size) -> Size:
    index = index + x.builder.choose(0, index, 0, x.shape[axis])
    complaint = f"an index is out of range for dimension {axis}"
    x.builder.require_at_most(0, index, complaint)
    x.builder.require_at_most(index + 1, x.shape[axis], complaint)
    return index


@lowers("select.int")
def select(site: Site, x: Value, dim: int, index: Size) -> Value:
    return x.narrow(dim, _from_start(x, dim, index), 1).without([dim % x.rank])


@lowers("split_with_sizes")
def split(site: Site, x: Value, sizes: Sequence[Size], dim: int) -> list[Value]:
    return [x.narrow(dim, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


def overwrite(x: Value, axis: int, start: Size, step: int, update: Value) -> Value:
    """`x` with `update` at start, start + step and so on of `axis`."""
    if update.count == 0:
        return x
    if update.shape[axis] == x.shape[axis]:
        return update
    spread = _graph.dilate(update, axis, step)
    end = start + spread.shape[axis]
    position = x.positions(axis)
    is_written = (position >= start) & (position < end) & (position - start).rem(step).equals(0)
    return is_written.select(spread.pad(axis, start, x.shape[axis] - end), x)


@lowers("slice_scatter")
def slice_scatter(
    site: Site, x: Value, update: Value, dim: int, start: Size | None, end: Size | None, step: Size
) -> Value:
    shape = sliced(site, x, dim, start, end, step).shape
    first = x.shape[dim] - sliced(site, x, dim, start, None, 1).shape[dim]
    return overwrite(x, dim % x.rank, first, int(step), x.like(update).broadcast_to(shape))


@lowers("select_scatter")
def select_scatter(site: Site, x: Value, update: Value, dim: int, index: Size) -> Value:
    return x.positions(dim).equals(_from_start(x, dim, index)).select(unsqueeze(site, x.like(update), dim), x)


@lowers("diagonal")
def diagonal(site: Site, x: Value, offset: int, first: int, second: int) -> Value:
    pair = [first % x.rank, second % x.rank]
    x = x.permute([axis for axis in range(x.rank) if axis not in pair] + pair)
    rows, columns = x.shape[-2:]
    down, across = max(-offset, 0), max(offset, 0)
    count = max(min(int(rows) - down, int(columns) - across), 0)
    start = down * columns + across if count else 0
    return x.replace_axes(x.rank - 2, x.rank, [rows * columns]).narrow(-1, start, count, int(columns) + 1)


@lowers("unfold")
def unfold(site: Site, x: Value, dim: int, size: int, step: int) -> Value:
    if x.rank == 0:
        return x.reshape([1]).narrow(0, 0, size)
    axis = dim % x.rank
    starts = site.builder.iota((x.shape[axis] - size) // step + 1) * step
    return _graph.clamped_gather(x, starts.along(0, 2) + site.builder.iota(size), axis).move(axis + 1, -1)


@lowers("cat")
def cat(site: Site, parts: Sequence[Value], dim: int) -> Value:
    kept = [part for part in parts if part.shape != (0,)]  # an empty vector joins any shape
    return _graph.concat([part.to(site.dtype) for part in kept], dim) if kept else parts[0]


@lowers("flip prims::rev")
def flip(site: Site, x: Value, dims: Sequence[int]) -> Value:
    for axis in axes_of(x, dims) if dims else ():
        x = _graph.reverse(x, axis)
    return x


@lowers("roll")
def roll(site: Site, x: Value, shifts: Sequence[Size], dims: Sequence[int]) -> Value:
    if x.count == 0 or x.rank == 0:
        return x
    rolled = x if dims else x.flat()
    for shift, dim in zip(shifts, dims or [0], strict=True):
        extent = rolled.shape[dim]
        sources = (site.builder.iota(extent) + (extent - shift % extent)).rem(extent)
        rolled = _graph.clamped_gather(rolled, sources, dim)
    return rolled.reshape(x.shape)


@lowers("repeat")
def repeat(site: Site, x: Value, times: Sequence[Size]) -> Value:
    x = x.along(len(times) - x.rank, len(times))
    for axis, count in enumerate(times):
        x = _graph.tile(x, axis, count)
    return x


@lowers("tril")
def tril(site: Site, x: Value, offset: Size) -> Value:
    return (x.positions(-1) - x.positions(-2) <= offset).select(x, 0)


@lowers("triu")
def triu(site: Site, x: Value, offset: Size) -> Value:
    return (x.positions(-1) - x.positions(-2) >= offset).select(x, 0)


@lowers("constant_pad_nd")
def constant_pad(site: Site, x: Value, amounts: Sequence[Size], filler: Operand) -> Value:
    padded = [*amounts, *[0] * (2 * x.rank - len(amounts))]
    return _graph.pad_or_crop(x, padded[-2::-2], padded[::-2], x.like(filler))


@lowers("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")
def replication_pad_backward(site: Site, gradient: Value, x: Value, amounts: Sequence[Size]) -> Value:
    gradient = gradient.widen()
    for axis, before, after in zip(range(x.rank - 1, -1, -1), amounts[::2], amounts[1::2], strict=False):
        source, last = gradient.positions(axis) - before, x.shape[axis] - 1
        head, tail = (beyond.select(gradient, 0).sum([axis]) for beyond in (source < 0, source > last))
        position = x.positions(axis)
        ends = position.equals(0).select(head, 0) + position.equals(last).select(tail, 0)
        gradient = gradient.pad(axis, -before, -after) + ends
    return gradient
