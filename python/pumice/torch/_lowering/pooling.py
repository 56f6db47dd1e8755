"""Pooling and the gradients of it and of resizing."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pumice.torch._builder import Size, Value, product
from pumice.torch._lowering.convolution import Sizes, WindowAxis, window_of
from pumice.torch._lowering.table import Site, lowers

# Up to this many taps or overlapping windows are spelled out, which makes one kernel of them.
_MAX_TERMS = 9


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
    if not rounds_up:
        return window
    return [axis._replace(after=min(int(axis.after) + axis.stride - 1, axis.span - 1)) for axis in window]


def _scatter_to_offsets(gradient: Value, x: Value, offsets: Value) -> Value:
    def flat(tensor: Value) -> Value:
        return tensor.replace_axes(2, tensor.rank, [product(tensor.shape[2:])])

    zeros = flat(x.builder.full(x.shape, 0, gradient.widen().dtype))
    return zeros.call("scatter_elements", flat(offsets), flat(gradient.widen()), 2, "add").reshape(x.shape)


def _spatial_offsets(x: Value) -> Value:
    return functools.reduce(
        lambda offsets, axis: offsets * x.shape[axis] + x.positions(axis), range(3, x.rank), x.positions(2)
    )


def _first_greatest(x: Value, greatest: Value, window: list[WindowAxis]) -> Value:
    """The same as the builder's max_pool_offsets, as one kernel that looks at each tap in turn."""
    counts = greatest.shape[2:]
    after = [
        (count - 1) * axis.stride + axis.span - axis.before - extent
        for axis, count, extent in zip(window, counts, x.shape[2:], strict=True)
    ]
    padded = x.call("pad_or_crop", [0, 0, *(axis.before for axis in window)], [0, 0, *after], x.like(-math.inf))
    offsets: Value | int = 0
    best = x.like(-math.inf)  # not a test for `greatest`, which a compiler may round otherwise in another kernel
    for taps in itertools.product(*(reversed(range(axis.size)) for axis in window)):
        taken, offset, is_inside = padded, x.builder.value(0, torch.int32), x.builder.value(True, torch.bool)
        for index, (axis, tap, count) in enumerate(zip(window, taps, counts, strict=True), 2):
            taken = taken.narrow(index, tap * axis.dilation, count, axis.stride)
            place = greatest.positions(index) * axis.stride + (tap * axis.dilation - axis.before)
            offset, is_inside = offset * x.shape[index] + place, is_inside & (place >= 0) & (place < x.shape[index])
        is_better = ((taken >= best) | taken.is_nan()) & is_inside
        offsets, best = is_better.select(offset, offsets), is_better.select(taken, best)
    assert isinstance(offsets, Value)
    return offsets


@_for_ranks("max_pool{}d_with_indices")
def max_pool(rank: int, site: Site, x: Value, *geometry: Any) -> tuple[Value, Value]:
    window = _window(rank, *geometry)
    greatest = x.call("max_pool", window)
    if x.dtype.is_floating_point and math.prod(axis.size for axis in window) <= _MAX_TERMS:
        return greatest, _first_greatest(x, greatest, window)
    return greatest, x.call("max_pool_offsets", window)


@_for_ranks("max_pool{}d_with_indices_backward")
def max_pool_backward(rank: int, site: Site, gradient: Value, x: Value, *rest: Any) -> Value:
    """Each element asks the few windows over it whether they chose it.

    With channels last, each padded axis is split into strides and places in them. The elements of one stride lie under
    the same windows, so those are read by plain slices.
    """
    window, offsets = _window(rank, *rest[:-1]), rest[-1].to(torch.int32)
    overlaps = [-(-axis.span // axis.stride) for axis in window]
    if math.prod(overlaps) > _MAX_TERMS:
        return _scatter_to_offsets(gradient, x, offsets)
    counts = [-(-(extent + axis.before) // axis.stride) for axis, extent in zip(window, x.shape[2:], strict=True)]
    before = [0, *(overlap - 1 for overlap in overlaps), 0]
    after = [0, *(count - positions for count, positions in zip(counts, gradient.shape[2:], strict=True)), 0]
    padded = [it.move(1, -1).call("pad_or_crop", before, after, it.like(0)) for it in (gradient, offsets)]

    own = site.builder.value(0, torch.int32)
    for index, (axis, count) in enumerate(zip(window, counts, strict=True)):
        place = site.builder.iota(count * axis.stride).reshape([count, axis.stride]) - axis.before
        own = own * x.shape[2 + index] + place.along(1 + 2 * index, 2 + 2 * rank)
    terms = []
    for shifts in itertools.product(*map(range, overlaps)):
        taken = padded
        for index, (shift, count) in enumerate(zip(shifts, counts, strict=True)):
            taken = [
                it.narrow(1 + 2 * index, shift, count).replace_axes(2 + 2 * index, 2 + 2 * index, [1]) for it in taken
            ]
        terms.append(taken[1].equals(own).select(taken[0].widen(), 0))
    total = functools.reduce(operator.add, terms)
    for index, axis in enumerate(window, 1):
        total = total.replace_axes(index, index + 2, [total.shape[index] * axis.stride])
        total = total.narrow(index, axis.before, x.shape[index + 1])
    return total.move(-1, 1)


def _divisor(
    x: Value, pooled: Value, window: list[WindowAxis], counts_padding: bool, override: int | None
) -> Value | int:
    if override is not None:
        return override
    counts = []
    for index, axis in enumerate(window, 2):
        start = pooled.positions(index) * axis.stride - axis.before
        margin = axis.before if counts_padding else 0
        counts.append((start + axis.size).minimum(x.shape[index] + margin) - start.maximum(-margin))
    return pooled.like(functools.reduce(operator.mul, counts))


@_for_ranks("avg_pool{}d")
def average_pool(
    rank: int, site: Site, x: Value, sizes: Sizes, strides: Sizes, padding: Sizes, rounds_up: bool, *divisor: Any
) -> Value:
    window = _window(rank, sizes, strides, padding, [1], rounds_up)
    total = x.call("sum_pool", window).widen()
    return total / _divisor(x, total, window, *divisor)


@_for_ranks("avg_pool{}d_backward")
def average_pool_backward(
    rank: int,
    site: Site,
    gradient: Value,
    x: Value,
    sizes: Sizes,
    strides: Sizes,
    padding: Sizes,
    rounds_up: bool,
    *divisor: Any,
) -> Value:
    window, shares = _window(rank, sizes, strides, padding, [1], rounds_up), gradient.widen()
    shares = shares / _divisor(x, shares, window, *divisor)
    for index, axis in enumerate(window, 2):
        shares = shares.call("dilate", index, axis.stride)
        shares = shares.pad(index, axis.size - 1 - axis.before, x.shape[index] + axis.before - shares.shape[index])
    return shares.call("sum_pool", [WindowAxis(axis.size, 1, 1, 0, 0) for axis in window])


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
    return (taps < end.along(0, 2)).along(axis, x.rank + 1).select(x.call("clamped_gather", taps, axis), filler)


@_for_ranks("_adaptive_avg_pool{}d")
def adaptive_average_pool(rank: int, site: Site, x: Value, counts: Sizes) -> Value:
    x = x.widen()
    for axis, count in enumerate(counts, 2):
        start, end = _bins(x, x.shape[axis], count)
        x = _adaptive_windows(x, axis, count, 0).sum([axis + 1]).without([axis + 1])
        x = x / x.like(end - start).along(axis, x.rank)
    return x


def _spread(gradient: Value, axis: int, weights: Value) -> Value:
    """Replaces `axis` by the columns of `weights`. Unlike a matrix product, it keeps an infinity where it belongs."""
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
        chosen = site.builder.call("position_of_extreme", "max", windows, axis + 1, False)
        offsets = _adaptive_windows(offsets, axis, counts[axis - 2], 0).call("gather_elements", chosen, axis + 1)
        x, offsets = windows.reduce("max", [axis + 1]).without([axis + 1]), offsets.without([axis + 1])
    return x, offsets


@_for_ranks("adaptive_max_pool{}d_backward")
def adaptive_max_pool_backward(rank: int, site: Site, gradient: Value, x: Value, offsets: Value) -> Value:
    return _scatter_to_offsets(gradient, x, offsets)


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
        position = site.builder.iota(count).to(torch.float32)
        source = (position * _source_step(position, extent, count, scale)).to(torch.int32).minimum(extent - 1)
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
