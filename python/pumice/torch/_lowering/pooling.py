"""Pooling and the gradients of it and of resizing."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from pumice import _graph
from pumice._graph import Combine, Value, WindowAxis
from pumice._native import DType
from pumice.torch._builder import Size
from pumice.torch._lowering.convolution import Sizes, window_of
from pumice.torch._lowering.table import Site, lowers


def _for_ranks(names: str, ranks: Sequence[int] = (2, 3)) -> Callable[[Callable[..., Any]], None]:
    """Registers a lowering of (rank, site, ...) on [n, c, spatial...] for tensors with or without their first axis."""

    def register(lowering: Callable[..., Any]) -> None:
        def lower(rank: int, site: Site, x: Value, *rest: Any) -> Any:
            if x.rank == rank + 2:
                return lowering(rank, site, x, *rest)
            results = lowering(rank, site, *(a.along(1, a.rank + 1) if isinstance(a, Value) else a for a in (x, *rest)))
            return results.without([0]) if isinstance(results, Value) else [part.without([0]) for part in results]

        for rank in ranks:
            lowers(names.format(rank))(functools.partial(lower, rank))

    return register


def _window(
    rank: int, sizes: Sizes, strides: Sizes, padding: Sizes, dilations: Sizes, rounds_up: bool
) -> list[WindowAxis]:
    window = window_of(rank, sizes, strides or sizes, dilations, padding)
    return _graph.with_partial_windows(window) if rounds_up else window


def _spatial_offsets(x: Value) -> Value:
    return functools.reduce(
        lambda offsets, axis: offsets * x.shape[axis] + x.positions(axis), range(3, x.rank), x.positions(2)
    )


@_for_ranks("max_pool{}d_with_indices")
def max_pool(rank: int, site: Site, x: Value, *geometry: Any) -> tuple[Value, Value]:
    window = _window(rank, *geometry)
    return _graph.max_pool(x, window), _graph.max_pool_offsets(x, window)


@_for_ranks("max_pool{}d_with_indices_backward")
def max_pool_backward(rank: int, site: Site, gradient: Value, x: Value, *rest: Any) -> Value:
    *geometry, offsets = rest
    return _graph.max_pool_gradient(gradient, offsets, x.shape, _window(rank, *geometry))


def _average_windows(
    rank: int, sizes: Sizes, strides: Sizes, padding: Sizes, rounds_up: bool, counts_padding: bool
) -> tuple[list[WindowAxis], list[WindowAxis]]:
    """The window, and one with the padding that counts towards the divisor."""
    counted = _window(rank, sizes, strides, padding if counts_padding else [0], [1], False)
    return _window(rank, sizes, strides, padding, [1], rounds_up), counted


@_for_ranks("avg_pool{}d")
def average_pool(rank: int, site: Site, x: Value, *rest: Any) -> Value:
    *geometry, divisor = rest
    window, counted = _average_windows(rank, *geometry)
    return _graph.average_pool(x, window, counted) if divisor is None else _graph.sum_pool(x, window).widen() / divisor


@_for_ranks("avg_pool{}d_backward")
def average_pool_backward(rank: int, site: Site, gradient: Value, x: Value, *rest: Any) -> Value:
    *geometry, divisor = rest
    window, counted = _average_windows(rank, *geometry)
    shares = gradient.widen() / (_graph.pool_counts(x, window, counted) if divisor is None else divisor)
    for index, axis in enumerate(window, 2):
        shares = _graph.dilate(shares, index, axis.stride)
        shares = shares.pad(index, axis.size - 1 - axis.before, x.shape[index] + axis.before - shares.shape[index])
    return _graph.sum_pool(shares, [WindowAxis(axis.size, 1, 1, 0, 0) for axis in window])


def _bins(x: Value, extent: Size, count: Size) -> tuple[Value, Value]:
    """Where each of `count` adaptive windows over `extent` elements starts and ends."""
    index = x.builder.iota(count)
    return index * extent / count, ((index + 1) * extent + (count - 1)) / count


def _adaptive_windows(x: Value, axis: int, count: Size, filler: float) -> Value:
    """Replaces `axis` by windows and their elements. Short windows are filled up."""
    extent = x.shape[axis]
    if extent % count == 0:
        return x.replace_axes(axis, axis + 1, [count, extent // count])
    start, end = _bins(x, extent, count)
    taps = start.along(0, 2) + x.builder.iota(extent // count + 2)
    return (taps < end.along(0, 2)).along(axis, x.rank + 1).select(_graph.clamped_gather(x, taps, axis), filler)


@_for_ranks("_adaptive_avg_pool{}d")
def adaptive_average_pool(rank: int, site: Site, x: Value, counts: Sizes) -> Value:
    x = x.widen()
    for axis, count in enumerate(counts, 2):
        start, end = _bins(x, x.shape[axis], count)
        x = _adaptive_windows(x, axis, count, 0).sum([axis + 1]).without([axis + 1])
        x = x / x.like(end - start).along(axis, x.rank)
    return x


def _spread(gradient: Value, axis: int, weights: Value) -> Value:
    """Replaces `axis` by the columns of `weights`. Unlike a matmul, it keeps an infinity where it belongs."""
    weights = gradient.like(weights).along(axis, gradient.rank + 1)
    terms = gradient.replace_axes(axis + 1, axis + 1, [1]) * weights
    return weights.equals(0).select(0, terms).sum([axis]).without([axis])


@_for_ranks("_adaptive_avg_pool{}d_backward")
def adaptive_average_pool_backward(rank: int, site: Site, gradient: Value, x: Value) -> Value:
    gradient = gradient.widen()
    for axis in range(2, x.rank):
        start, end = (bound.along(0, 2) for bound in _bins(x, x.shape[axis], gradient.shape[axis]))
        element = x.builder.iota(x.shape[axis])
        gradient = _spread(
            gradient, axis, ((element >= start) & (element < end)).select(1 / gradient.like(end - start), 0)
        )
    return gradient


@_for_ranks("adaptive_max_pool{}d")
def adaptive_max_pool(rank: int, site: Site, x: Value, counts: Sizes) -> tuple[Value, Value]:
    offsets = _spatial_offsets(x).broadcast_to(x.shape)
    for axis in reversed(range(2, x.rank)):
        windows = _adaptive_windows(x, axis, counts[axis - 2], -math.inf)
        chosen = _graph.position_of_extreme(Combine.max, windows, axis + 1)
        offsets = _graph.gather_elements(_adaptive_windows(offsets, axis, counts[axis - 2], 0), chosen, axis + 1)
        x, offsets = windows.reduce(Combine.max, [axis + 1]).without([axis + 1]), offsets.without([axis + 1])
    return x, offsets


@_for_ranks("adaptive_max_pool{}d_backward")
def adaptive_max_pool_backward(rank: int, site: Site, gradient: Value, x: Value, offsets: Value) -> Value:
    return _graph.scatter_to_offsets(gradient, offsets, x.shape)


def _source_step(position: Value, extent: Size, count: Size, scale: float | None) -> Value:
    return position.like(1 / scale) if scale else position.like(extent) / position.like(count)


@_for_ranks("upsample_nearest{}d_backward", (1, 2, 3))
def nearest_backward(rank: int, site: Site, gradient: Value, _: Sizes, shape: Sizes, *scales: float | None) -> Value:
    gradient = gradient.widen()
    for axis, scale in enumerate(scales, 2):
        extent, count = shape[axis], gradient.shape[axis]
        if count % extent == 0 and (not scale or scale * int(extent) == count):
            gradient = (
                gradient.replace_axes(axis, axis + 1, [extent, count // extent]).sum([axis + 1]).without([axis + 1])
            )
            continue
        position = site.builder.iota(count).to(DType.f32)
        source = (position * _source_step(position, extent, count, scale)).to(DType.i32).minimum(extent - 1)
        gradient = _spread(gradient, axis, source.along(0, 2).equals(site.builder.iota(extent)))
    return gradient


def _linear_backward(site: Site, gradient: Value, _: Sizes, shape: Sizes, aligns: bool, *scales: float | None) -> Value:
    gradient = gradient.widen()
    for axis, scale in enumerate(scales, 2):
        extent, count = shape[axis], gradient.shape[axis]
        position = gradient.like(site.builder.iota(count))
        if aligns:
            source = position * (position.like(extent - 1) / position.like(count - 1).maximum(1))
        else:
            source = (position + 0.5) * _source_step(position, extent, count, scale) - 0.5
        distance = abs(source.maximum(0).minimum(extent - 1).along(0, 2) - gradient.like(site.builder.iota(extent)))
        gradient = _spread(gradient, axis, (1 - distance).maximum(0))
    return gradient


lowers("upsample_linear1d_backward upsample_bilinear2d_backward upsample_trilinear3d_backward")(_linear_backward)
