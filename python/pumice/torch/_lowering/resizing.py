"""Resizing with a filter, the gradients of all resizing, and sampling by a grid. Tensors are [n, c, spatial...]."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pumice import _graph
from pumice._errors import UnsupportedError
from pumice._graph import Filter, FilterKind, Outside, Value
from pumice._native import DType
from pumice.torch._builder import Size
from pumice.torch._lowering.convolution import Sizes
from pumice.torch._lowering.table import Site, lowers

# By PyTorch's numbers for the modes.
_KINDS = (FilterKind.linear, FilterKind.nearest, FilterKind.cubic)
_OUTSIDES = (Outside.zeros, Outside.edge, Outside.mirrored_at_edges)


def _step(like: Value, extent: Size, count: Size, aligns: bool, scale: float | None) -> Value:
    """How far apart the `count` places lie at which an axis of `extent` is read."""
    if aligns:
        return (like.like(count) > 1).select(like.like(extent - 1) / like.like(count - 1), 0)
    return like.like(1 / scale) if scale else like.like(extent) / like.like(count)


def _ramp(like: Value, count: Size) -> Value:
    return like.like(like.builder.iota(count))


def _transposed(gradient: Value, axis: int, extent: Size, taps: Sequence[Value], step: Value, origin: Value) -> Value:
    """Sends a gradient back along the taps of a resized axis: places and weights, both [results, taps].

    The first result lies at `origin`, and each other one `step` further. The results that read one element are
    neighbours, so each element gathers a short window of them. That needs no scatter, and unlike a matmul it keeps an
    infinity where it belongs.
    """
    builder, (places, weights) = gradient.builder, taps
    count, reach = gradient.shape[axis], (int(places.shape[1]) + 1) // 2
    # The step is at least (extent - 1) / (count + 1), however the sizes were rounded.
    width = _graph.least(2 * reach * (count + 1) // _graph.greatest(extent - 1, 1) + 2, count)
    first = (step > 0).select((_ramp(step, extent) - reach - origin) / step, 0).maximum(0).to(DType.i32)
    window = first.minimum(count - width).along(0, 2) + builder.iota(width)
    is_own = _graph.clamped_gather(places.maximum(0).minimum(extent - 1), window, 0).equals(
        builder.iota(extent).along(0, 3)
    )
    shares = is_own.select(_graph.clamped_gather(weights, window, 0), 0).sum([2]).without([2])
    shares = gradient.like(shares).along(axis, gradient.rank + 1)
    terms = shares.equals(0).select(0, _graph.clamped_gather(gradient, window, axis) * shares)
    return terms.sum([axis + 1]).without([axis + 1])


def _nearest_backward(
    offset: float, site: Site, gradient: Value, _: Sizes, shape: Sizes, *scales: float | None
) -> Value:
    gradient, one = gradient.widen(), site.builder.value(1, DType.f32)
    for axis, scale in enumerate(scales, 2):
        extent, count = shape[axis], gradient.shape[axis]
        if count % extent == 0 and (not scale or scale * int(extent) == count):
            repeats = gradient.replace_axes(axis, axis + 1, [extent, count // extent])
            gradient = repeats.sum([axis + 1]).without([axis + 1])
            continue
        step = _step(one, extent, count, False, scale)
        places = ((_ramp(one, count) + offset) * step).to(DType.i32).along(0, 2)
        gradient = _transposed(gradient, axis, extent, [places, one.broadcast_to(places.shape)], step, step * offset)
    return gradient


class _Axis(NamedTuple):
    """How an axis is resized."""

    step: Value
    places: Value
    weighting: Filter


def _plain(kind: FilterKind, like: Value, extent: Size, count: Size, aligns: bool, scale: float | None) -> _Axis | None:
    if count == extent and (aligns or scale in (None, 1)):
        return None
    step, ramp = _step(like, extent, count, aligns, scale), _ramp(like, count)
    return _Axis(step, ramp * step if aligns else (ramp + 0.5) * step - 0.5, Filter(kind))


def _antialiased(
    kind: FilterKind, like: Value, extent: Size, count: Size, aligns: bool, scale: float | None
) -> _Axis | None:
    """As in Pillow. The sizes decide the number of taps, so they are compiled in."""
    extent, count = int(extent), int(count)
    if count == extent:
        return None
    step = ((extent - 1) / (count - 1) if count > 1 else 0) if aligns else 1 / scale if scale else extent / count
    return _Axis(like.like(step), (_ramp(like, count) + 0.5) * step - 0.5, Filter(kind, -0.5, max(step, 1), True))


def _resize(
    plan: Callable[..., _Axis | None], site: Site, x: Value, counts: Sizes, aligns: bool, *scales: float | None
) -> Value:
    if not x.is_float and x.dtype is not DType.u8:
        raise UnsupportedError(f"{x.dtype} cannot be interpolated")
    x = x.widen() if x.is_float else x.to(DType.f32)
    for axis, (count, scale) in reversed([*enumerate(zip(counts, scales, strict=True), 2)]):
        if how := plan(x, x.shape[axis], count, aligns, scale):
            x = _graph.resample(x, axis, how.places, how.weighting)
            x = (x + 0.5).floor().maximum(0).minimum(255) if site.dtype is DType.u8 else x
    return x


def _resize_backward(
    plan: Callable[..., _Axis | None],
    site: Site,
    gradient: Value,
    _: Sizes,
    shape: Sizes,
    aligns: bool,
    *scales: float | None,
) -> Value:
    gradient = gradient.widen()
    for axis, scale in enumerate(scales, 2):
        if how := plan(gradient, shape[axis], gradient.shape[axis], aligns, scale):
            taps = _graph.filter_taps(how.places, shape[axis], how.weighting)
            gradient = _transposed(gradient, axis, shape[axis], taps, how.step, how.places.narrow(0, 0, 1))
    return gradient


for _rank in (1, 2, 3):
    lowers(f"upsample_nearest{_rank}d_backward")(functools.partial(_nearest_backward, 0))
    lowers(f"_upsample_nearest_exact{_rank}d_backward")(functools.partial(_nearest_backward, 0.5))
for _name, _plan in {
    "upsample_linear1d": functools.partial(_plain, FilterKind.linear),
    "upsample_bilinear2d": functools.partial(_plain, FilterKind.linear),
    "upsample_trilinear3d": functools.partial(_plain, FilterKind.linear),
    "upsample_bicubic2d": functools.partial(_plain, FilterKind.cubic),
    "_upsample_bilinear2d_aa": functools.partial(_antialiased, FilterKind.linear),
    "_upsample_bicubic2d_aa": functools.partial(_antialiased, FilterKind.cubic),
}.items():
    lowers(_name)(functools.partial(_resize, _plan))
    lowers(f"{_name}_backward")(functools.partial(_resize_backward, _plan))


class _Grid:
    """The points of a grid, and how an image is read there."""

    def __init__(self, x: Value, grid: Value, mode: int, padding: int, aligns: bool) -> None:
        if grid.dtype is not x.dtype or not x.is_float:
            raise UnsupportedError(f"the input is {x.dtype} and the grid {grid.dtype}")
        self.coordinates = _graph.grid_coordinates(x, grid.widen(), aligns)
        self.kind = _KINDS[mode]
        outside = _OUTSIDES[padding]
        self.outside = Outside.mirrored_at_centres if aligns and outside is Outside.mirrored_at_edges else outside
        self.points = self.coordinates[0].positions(0), self.coordinates, self.kind, self.outside


@lowers("grid_sampler_2d grid_sampler_3d")
def grid_sample(site: Site, x: Value, grid: Value, mode: int, padding: int, aligns: bool) -> Value:
    sampled = _Grid(x, grid, mode, padding, aligns)
    result = _graph.sample(x, *sampled.points)
    weighs_zeros = sampled.kind is FilterKind.linear and sampled.outside is Outside.zeros
    if x.rank == 4 and (sampled.kind is FilterKind.cubic or weighs_zeros):
        # On an image PyTorch weighs even the points outside, so a place that is not finite shows as NaN.
        result = (grid - grid).sum([-1]).is_nan().select(math.nan, result)
    return result.move(-1, 1)


@lowers("grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sample_backward(
    site: Site, gradient: Value, x: Value, grid: Value, mode: int, padding: int, aligns: bool, _: object
) -> tuple[Value, Value]:
    sampled, gradient, x = _Grid(x, grid, mode, padding, aligns), gradient.widen().move(1, -1), x.widen()
    zeros = site.builder.full(x.move(1, -1).shape, 0, x.dtype)
    of_input = _graph.add_samples(zeros, gradient, *sampled.points).move(-1, 1)
    if sampled.kind is FilterKind.nearest:
        return of_input, site.builder.full(grid.shape, 0, x.dtype)
    slopes = []
    for axis, (coordinate, extent) in enumerate(zip(sampled.coordinates, x.shape[2:], strict=True)):
        slope = (gradient * _graph.sample(x, *sampled.points, axis)).sum([-1])
        if sampled.kind is FilterKind.linear and sampled.outside is not Outside.zeros:
            # At the first element the slope jumps, and PyTorch takes that of the border.
            slope = (coordinate.equals(0) | coordinate.equals(extent - 1)).along(0, slope.rank).select(0, slope)
        slopes.append(slope * (x.like(extent - 1 if aligns else extent) * 0.5))
    return of_input, _graph.concat(slopes[::-1], -1)
