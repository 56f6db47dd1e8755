"""Convolution and its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pumice._errors import ModelError
from pumice.torch._builder import Size, Value
from pumice.torch._lowering.table import Site, lowers

Sizes = Sequence[Size]


class WindowAxis(NamedTuple):
    size: int
    stride: int
    dilation: int
    before: Size
    after: Size

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1


def window_of(rank: int, sizes: Sizes, strides: Sizes, dilations: Sizes, padding: Sizes) -> list[WindowAxis]:
    """One number in a list stands for every axis."""
    columns = [
        [int(numbers[axis % len(numbers)]) for axis in range(rank)] for numbers in (sizes, strides, dilations, padding)
    ]
    return [WindowAxis(size, stride, dilation, pad, pad) for size, stride, dilation, pad in zip(*columns, strict=True)]


def _transposed(
    x: Value, weight: Value, bias: Value | None, window: list[WindowAxis], groups: int, extents: Sizes
) -> Value:
    cropped = [
        axis._replace(after=(positions - 1) * axis.stride + axis.span - axis.before - extent)
        for axis, positions, extent in zip(window, x.shape[2:], extents, strict=True)
    ]
    return x.call("convolve_transposed", weight, bias, cropped, groups)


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
        return x.call("convolve", weight, bias, window, int(groups))
    window = [
        axis._replace(after=axis.after - output_padding[i % len(output_padding)]) for i, axis in enumerate(window)
    ]
    return x.call("convolve_transposed", weight, bias, window, int(groups))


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
        of_input = gradient.call("convolve", weight, None, window, groups).call("slice", [(0, n, 1) for n in x.shape])
    elif wanted[0]:
        of_input = _transposed(gradient, weight, None, window, groups, x.shape[2:])
    if wanted[1]:
        of_weight = site.builder.call(
            "filter_gradient", *((gradient, x) if is_transposed else (x, gradient)), window, groups
        )
    axes = [0, *range(2, x.rank)]
    return of_input, of_weight, gradient.widen().sum(axes).without(axes)
