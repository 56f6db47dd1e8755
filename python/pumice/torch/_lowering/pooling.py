"""Pooling and its gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from pumice import _graph
from pumice._graph import Combine, Value, WindowAxis
from pumice._native import DType
from pumice.torch._builder import Size, product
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


def _fractional_starts(chance: Value, extent: Size, size: int, count: int) -> Value:
    """Where each of `count` windows starts, as [n, c, count]. `chance` is [n, c, 1], and from 0 to below 1."""
    index, step = chance.builder.iota(count), chance.like(extent - size) / max(count - 1, 1)
    starts = ((chance.like(index) + chance) * step).to(DType.i32) - (chance * step).to(DType.i32)
    return index.equals(count - 1).select(extent - size, starts)


@_for_ranks("fractional_max_pool{}d")
def fractional_max_pool(
    rank: int, site: Site, x: Value, sizes: Sequence[int], counts: Sequence[int], chances: Value
) -> tuple[Value, Value]:
    chances = chances.widen().replace_axes(0, chances.rank - 2, [x.shape[0]])
    offsets = site.builder.value(0, DType.i32)
    for axis, (extent, size, count) in enumerate(zip(x.shape[2:], sizes, counts, strict=True)):
        starts = _fractional_starts(chances.narrow(2, 1 - axis if rank == 2 else axis, 1), extent, size, count)
        starts = starts.replace_axes(2, 2, [1] * axis).along(0, 2 + 2 * rank)
        offsets = offsets * extent + starts + site.builder.iota(size).along(2 + rank + axis, starts.rank)
    offsets = offsets.replace_axes(2 + rank, offsets.rank, [math.prod(sizes)])
    channels = site.builder.iota(x.shape[0] * x.shape[1]).reshape(x.shape[:2]).along(0, offsets.rank)
    windows = _graph.clamped_gather(x.flat(), channels * product(x.shape[2:]) + offsets, 0)
    is_chosen = windows.positions(-1).equals(_graph.position_of_extreme(Combine.max, windows, -1))
    return windows.reduce(Combine.max, [-1]).without([2 + rank]), is_chosen.select(offsets, 0).sum([-1]).without(
        [2 + rank]
    )


@_for_ranks("fractional_max_pool{}d_backward")
def fractional_max_pool_backward(rank: int, site: Site, gradient: Value, x: Value, *rest: Any) -> Value:
    return _graph.scatter_to_offsets(gradient, rest[-1], x.shape)
