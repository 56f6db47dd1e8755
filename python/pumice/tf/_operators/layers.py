"""Matmuls, convolutions, pools, batch norms and resizing. The builder's composites take their channels first."""

from __future__ import annotations

from collections.abc import Sequence

from pumice import _graph
from pumice._errors import UnsupportedError
from pumice._graph import Value, WindowAxis
from pumice._native import DType
from pumice.tf._translation import Node, Operand, Size, conformed, translates


@translates("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def _matmul(node: Node) -> Value:
    flags = ("transpose_a", "transpose_b") if node.type == "MatMul" else ("adj_x", "adj_y")
    a, b = (x.move(-1, -2) if node.attribute(flag) else x for x, flag in zip(node.tensors(), flags, strict=True))
    dtype = node.dtype("Tout") if node.type == "BatchMatMulV3" else a.dtype
    return a.to(dtype) @ b.to(dtype)


@translates("Einsum")
def _einsum(node: Node) -> Value:
    return _graph.einsum(node.attribute("equation"), node.tensors())


def _channel_axis(node: Node, rank: int) -> int:
    return 1 if node.attribute("data_format").startswith("NC") else rank - 1


def _images(node: Node, index: int) -> Value:
    x = node[index]
    if _graph.arithmetic_type(x.dtype) is not DType.f32:
        raise UnsupportedError(f"it takes {x.dtype.name}")
    return x.move(_channel_axis(node, x.rank), 1)


def _in_own_layout(node: Node, y: Value) -> Value:
    return y.move(1, _channel_axis(node, y.rank))


def _spatial(node: Node, numbers: Sequence[Size], ignored: int | None = None) -> list[Size]:
    """The entries for the spatial axes. Those for the batch and the channels must be `ignored`, if that is given."""
    spatial = list(numbers)
    others = [spatial.pop(_channel_axis(node, len(numbers))), spatial.pop(0)]
    if ignored is not None and others != [ignored, ignored]:
        raise UnsupportedError("its window moves along the batch or the channels")
    return spatial


def _window(node: Node, sizes: Sequence[Size], extents: Sequence[Size]) -> list[WindowAxis]:
    """Over an input whose spatial axes have these extents."""
    strides = _spatial(node, node.attribute("strides"), 1)
    dilations = _spatial(node, node.attribute("dilations", [1] * (len(sizes) + 2)), 1)
    padding = node.attribute("padding")
    explicit = node.attribute("explicit_paddings") if padding == "EXPLICIT" else [0, 0] * (len(sizes) + 2)
    window = []
    for size, stride, dilation, extent, before, after in zip(
        sizes,
        strides,
        dilations,
        extents,
        _spatial(node, explicit[::2], 0),
        _spatial(node, explicit[1::2], 0),
        strict=True,
    ):
        span = (size - 1) * dilation + 1
        if padding == "SAME" and span > 1:
            total = (extent - 1) // stride * stride + span - extent
            if span < stride:  # otherwise it is never negative, and sizes stay simpler without the maximum
                total = _graph.greatest(total, 0)
            before, after = total // 2, total - total // 2
        window.append(WindowAxis(int(size), int(stride), int(dilation), before, after))
    return window


def _from_last_two(kernel: Value) -> Value:
    """[window..., a, b] as [b, a, window...]."""
    return kernel.permute([kernel.rank - 1, kernel.rank - 2, *range(kernel.rank - 2)])


@translates("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def _convolve(node: Node) -> Value:
    x, kernel = _images(node, 0), node[1]
    *sizes, inputs, outputs = map(int, kernel.shape)
    if node.type == "DepthwiseConv2dNative":
        kernel, groups = kernel.reshape([*sizes, 1, inputs * outputs]), inputs
    else:
        groups = int(x.shape[1]) // inputs
    return _in_own_layout(
        node, _graph.convolve(x, _from_last_two(kernel), None, _window(node, sizes, x.shape[2:]), groups)
    )


@translates("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def _convolve_transposed(node: Node) -> Value:
    shape, kernel, x = node.sizes(0), node[1], _images(node, 2)
    if len(shape) != x.rank or shape[_channel_axis(node, x.rank)] != kernel.shape[-2]:
        raise UnsupportedError("it has groups, or is not given a whole shape")
    extents = _spatial(node, shape)
    forward = _window(node, kernel.shape[:-2], extents)
    positions = [(n + w.before + w.after - w.span) // w.stride + 1 for n, w in zip(extents, forward, strict=True)]
    x = conformed(x, [shape[0], x.shape[1], *positions])
    # The last window may end before the padding does, or even before the input.
    window = [
        WindowAxis(w.size, w.stride, w.dilation, w.before, (count - 1) * w.stride + w.span - w.before - extent)
        for w, count, extent in zip(forward, positions, extents, strict=True)
    ]
    return _in_own_layout(node, _graph.convolve_transposed(x, _from_last_two(kernel), None, window, 1))


@translates("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D")
def _pool(node: Node) -> Value:
    x = _images(node, 0)
    window = _window(node, _spatial(node, node.attribute("ksize"), 1), x.shape[2:])
    if node.type.startswith("Max"):
        return _in_own_layout(node, _graph.max_pool(x, window))
    unpadded = [WindowAxis(axis.size, axis.stride, 1, 0, 0) for axis in window]
    return _in_own_layout(node, _graph.average_pool(x, window, unpadded))


@translates("BiasAdd")
def _add_bias(node: Node) -> Value:
    x = node[0]
    axis = _channel_axis(node, x.rank)
    return x + conformed(node[1], [x.shape[axis]]).along(axis, x.rank)


@translates("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def _batch_norm(node: Node) -> list[Operand]:
    """Gives no statistics, so a function that uses them is left to XLA."""
    x, epsilon = node[0], node.attribute("epsilon")
    axis = _channel_axis(node, x.rank)
    scale, bias, mean, variance = (each.along(axis, x.rank) for each in node.tensors()[1:])
    if node.attribute("is_training"):
        standard = _graph.standardize(x, [other for other in range(x.rank) if other != axis], epsilon)[0]
        y = (standard * scale.widen() + bias.widen()).to(x.dtype)
    else:
        y = _graph.batch_norm(x, scale, bias, mean, variance, epsilon)
    return [y, *[None] * (5 if node.type.endswith("3") else 4)]


@translates("ResizeBilinear", "ResizeNearestNeighbor")
def _resize(node: Node) -> Value:
    """Places are computed in f32, as TensorFlow does, since their rounding decides which element is nearest."""
    builder, is_linear = node.builder, node.type == "ResizeBilinear"
    aligns_corners, shift = node.attribute("align_corners"), 0.5 if node.attribute("half_pixel_centers") else 0
    x = node[0].to(DType.f32) if is_linear else node[0]
    for axis, count in enumerate(node.sizes(1), 1):
        builder.require_at_most(1, count, "an image is resized to nothing")
        old, new = (builder.value(size, DType.f32) for size in (x.shape[axis], count))
        scale = (old - 1) / (new - 1).maximum(1) if aligns_corners else old / new
        places = (builder.iota(count).to(DType.f32) + shift) * scale
        if is_linear:
            x = _graph.resample(x, axis, places - shift, _graph.Filter(_graph.FilterKind.linear))
        else:
            x = _graph.clamped_gather(x, (places + 0.5 if aligns_corners else places).floor().to(DType.i32), axis)
    return x
