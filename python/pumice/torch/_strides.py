"""Strided views of a flat tensor, as lowerings.

Nearly every view is a slice of some reshaping of its base, with the axes reordered and repeated, and so costs nothing.
Those whose elements overlap in other ways are gathered.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from pumice import _graph
from pumice._graph import Value
from pumice._native import DType
from pumice.torch._builder import Size
from pumice.torch._lowering import Site
from pumice.torch._lowering.shapes import overwrite
from pumice.torch._tensors import inverse, memory_order


class Extent(int):
    """A size or an offset, which a graph need not be compiled anew for."""


class Cut(NamedTuple):
    extents: tuple[Size, ...]
    """The shape that the base is given."""
    ranges: tuple[tuple[Size, Size, int], ...]
    """What is taken along each of those axes: a start, a count and a step."""
    order: tuple[int, ...]
    """The view's axes that these are, but for a last one that may be left over."""


class View(NamedTuple):
    base_order: tuple[int, ...]
    shape: tuple[Size, ...]
    distinct: tuple[Size, ...]
    """The shape, with 1 where an axis repeats."""
    cut: Cut | None
    strides: tuple[Size, ...]
    """With the offset last. Empty if there is a cut."""


def _extents(numbers: Sequence[int]) -> tuple[Size, ...]:
    return tuple(map(Extent, numbers))


def _cut(count: int, shape: Sequence[int], strides: Sequence[int], offset: int) -> Cut | None:
    order = [axis for axis in memory_order(strides, shape) if shape[axis] > 1]
    extents, ranges, unit = [], [], count
    for axis in order:
        inner = math.gcd(strides[axis], unit)
        start, step = offset % unit // inner, strides[axis] // inner
        if start + (shape[axis] - 1) * step >= unit // inner:
            return None
        extents.append(unit // inner)
        ranges.append((Extent(start), Extent(shape[axis]), step))
        unit = inner
    if unit > 1:
        extents.append(unit)
        ranges.append((Extent(offset % unit), Extent(1), 1))
    return Cut(_extents(extents), tuple(ranges), tuple(order))


def view_of(
    base_shape: Sequence[int], base_strides: Sequence[int], shape: Sequence[int], strides: Sequence[int], offset: int
) -> View:
    """The base is dense, and the view is not empty."""
    distinct = [size if stride else 1 for size, stride in zip(shape, strides, strict=True)]
    cut = _cut(math.prod(base_shape), distinct, strides, offset)
    base_order = memory_order(base_strides, base_shape)
    return View(base_order, _extents(shape), _extents(distinct), cut, () if cut else _extents([*strides, offset]))


def _offsets(site: Site, view: View) -> Value:
    offsets = site.builder.full([1] * len(view.shape), view.strides[-1], DType.i32)
    for axis, (size, stride) in enumerate(zip(view.distinct, view.strides, strict=False)):
        offsets = offsets + (site.builder.iota(size) * stride).along(axis, offsets.rank)
    return offsets


def _all_axes(view: View, cut: Cut) -> tuple[int, ...]:
    return (*cut.order, *(axis for axis in range(len(view.shape)) if axis not in cut.order))


def read(site: Site, base: Value, view: View) -> Value:
    base = base.permute(view.base_order)
    if view.cut is None:
        return _graph.clamped_gather(base.flat(), _offsets(site, view), 0).broadcast_to(view.shape)
    axes = _all_axes(view, view.cut)
    part = base.reshape(view.cut.extents).slice(view.cut.ranges)
    return part.reshape([view.distinct[axis] for axis in axes]).permute(inverse(axes)).broadcast_to(view.shape)


def write(site: Site, base: Value, update: Value, view: View) -> Value:
    """The base after `update` is written to the view."""
    base = base.permute(view.base_order)
    update = update.slice([(0, size, 1) for size in view.distinct])
    if view.cut is None:
        update = _graph.scatter_along(base.flat(), _offsets(site, view).flat(), update.flat(), 0, None)
    else:
        parts = [base.reshape(view.cut.extents)]
        for axis, taken in enumerate(view.cut.ranges):
            parts.append(parts[-1].narrow(axis, *taken))
        update = update.permute(_all_axes(view, view.cut)).reshape(parts.pop().shape)
        for axis, (start, _, step) in reversed([*enumerate(view.cut.ranges)]):
            update = overwrite(parts[axis], axis, start, step, update)
    return update.reshape(base.shape).permute(inverse(view.base_order))
