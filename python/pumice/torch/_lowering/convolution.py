"""Convolution and its gradients."""

from __future__ import annotations

from collections.abc import Sequence

from pumice import _graph
from pumice._errors import ModelError
from pumice._graph import Value, WindowAxis
from pumice._native import DType
from pumice.torch._builder import Size, product
from pumice.torch._lowering.table import Site, lowers

Sizes = Sequence[Size]


def window_of(rank: int, sizes: Sizes, strides: Sizes, dilations: Sizes, padding: Sizes) -> list[WindowAxis]:
    """One number in a list stands for every axis."""
    columns = [
        [int(numbers[axis % len(numbers)]) for axis in range(rank)] for numbers in (sizes, strides, dilations, padding)
    ]
    return [WindowAxis(size, stride, dilation, pad, pad) for size, stride, dilation, pad in zip(*columns, strict=True)]


def _padded(axis: WindowAxis, after: Size) -> WindowAxis:
    return WindowAxis(axis.size, axis.stride, axis.dilation, axis.before, after)


def _transposed(
    x: Value, weight: Value, bias: Value | None, window: list[WindowAxis], groups: int, extents: Sizes
) -> Value:
    cropped = [
        _padded(axis, (positions - 1) * axis.stride + axis.span - axis.before - extent)
        for axis, positions, extent in zip(window, x.shape[2:], extents, strict=True)
    ]
    return _graph.convolve_transposed(x, weight, bias, cropped, groups)


@lowers("convolution")
def convolution(
    site: Site,
    x: Value,
    weight: Value,
    bias: Value | None,
    strides: Sizes,
    padding: Sizes,
    dilations: Sizes,
    is_transposed: bool,
    output_padding: Sizes,
    groups: Size,
) -> Value:
    if x.dtype is not weight.dtype:
        raise ModelError(f"the input is {x.dtype} and the weight is {weight.dtype}, but they must be of one type")
    window = window_of(x.rank - 2, weight.shape[2:], strides, dilations, padding)
    if not is_transposed:
        return _graph.convolve(x, weight, bias, window, int(groups))
    window = [_padded(axis, axis.after - output_padding[i % len(output_padding)]) for i, axis in enumerate(window)]
    return _graph.convolve_transposed(x, weight, bias, window, int(groups))


def _rows(x: Value, groups: int) -> Value:
    """[n, c, spatial...] as [pixels, groups, c / groups]."""
    return x.move(1, -1).reshape([x.shape[0] * product(x.shape[2:]), groups, x.shape[1] // groups])


def _patches(x: Value, window: list[WindowAxis], counts: Sizes, groups: int) -> Value:
    """What lies under the window at `counts` positions, as [pixels, taps, groups, c / groups]."""
    builder, rank = x.builder, 1 + 2 * len(window)
    pixel, is_inside = builder.iota(x.shape[0]).along(0, rank), builder.value(True, DType.bool)
    for index, (axis, count, extent) in enumerate(zip(window, counts, x.shape[2:], strict=True), 1):
        start = (builder.iota(count) * axis.stride - axis.before).along(index, rank)
        place = start + (builder.iota(axis.size) * axis.dilation).along(index + len(window), rank)
        pixel, is_inside = pixel * extent + place, is_inside & (place >= 0) & (place < extent)
    taken = is_inside.along(0, rank + 2).select(_graph.clamped_gather(_rows(x, groups), pixel, 0), 0)
    return taken.replace_axes(0, rank, [x.shape[0] * product(counts), product([axis.size for axis in window])])


def _contract(patches: Value, rows: Value) -> Value:
    """Sums over the pixels, to give [groups, taps, channels of the patches, channels of the rows]."""
    pixels, taps, groups, channels = patches.shape
    if channels == 1 and rows.shape[2] == 1:  # depthwise, where no patch need be stored
        sums = (patches.widen() * rows.widen().replace_axes(1, 1, [1])).reshape([pixels, taps * groups]).sum([0])
        return sums.reshape([taps, groups, 1, 1]).move(0, 1)
    matrices = patches.permute([2, 1, 3, 0]).replace_axes(1, 3, [taps * channels])
    return (matrices @ rows.move(0, 1)).replace_axes(1, 2, [taps, channels])


def _filter_gradient(x: Value, gradient: Value, window: list[WindowAxis], groups: int) -> Value:
    shape = [gradient.shape[1], x.shape[1] // groups, *(axis.size for axis in window)]
    if all(axis.size == axis.stride == 1 and axis.before == 0 for axis in window) and x.shape[2:] == gradient.shape[2:]:
        return _contract(_rows(gradient, groups).replace_axes(1, 1, [1]), _rows(x, groups)).reshape(shape)
    if all(axis.stride == 1 for axis in window) and gradient.shape[1] <= 2 * x.shape[1]:
        # Patches of the gradient live only until this layer is done. Those of all inputs could be made at the start.
        mirrored = [WindowAxis(axis.size, 1, -axis.dilation, -axis.before, 0) for axis in window]
        sums = _contract(_patches(gradient, mirrored, x.shape[2:], groups), _rows(x, groups))
        return sums.permute([0, 2, 3, 1]).reshape(shape)
    sums = _contract(_patches(x, window, gradient.shape[2:], groups), _rows(gradient, groups))
    return sums.permute([0, 3, 2, 1]).reshape(shape)


@lowers("convolution_backward")
def convolution_backward(
    site: Site,
    gradient: Value,
    x: Value,
    weight: Value,
    _bias_shape: Sizes | None,
    strides: Sizes,
    padding: Sizes,
    dilations: Sizes,
    is_transposed: bool,
    _output_padding: Sizes,
    groups: Size,
    wanted: Sequence[bool],
) -> tuple[Value | None, Value | None, Value]:
    window, groups = window_of(x.rank - 2, weight.shape[2:], strides, dilations, padding), int(groups)
    of_input = of_weight = None
    if wanted[0] and is_transposed:
        of_input = _graph.convolve(gradient, weight, None, window, groups).slice([(0, n, 1) for n in x.shape])
    elif wanted[0]:
        of_input = _transposed(gradient, weight, None, window, groups, x.shape[2:])
    if wanted[1]:
        of_weight = _filter_gradient(*((gradient, x) if is_transposed else (x, gradient)), window, groups)
    axes = [0, *range(2, x.rank)]
    return of_input, of_weight, gradient.widen().sum(axes).without(axes)
