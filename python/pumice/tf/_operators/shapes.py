"""Operators that make tensors, ask for their sizes, or rearrange their elements."""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf

from pumice import _graph
from pumice._errors import ModelError, UnsupportedError
from pumice._graph import Value
from pumice._native import DType
from pumice.tf._operators.elementwise import from_sizes
from pumice.tf._translation import Node, Operand, Size, conformed, constant, translates


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"a tensor of {rank} axes has no axis {axis}")
    return axis % rank


def _shape_from(node: Node, index: int) -> list[Size]:
    shape = node.sizes(index)
    for size in shape:
        node.builder.require_at_most(0, size, f"{node.type} is given the negative size {size}")
    return shape


@translates("Const")
def _constant(node: Node) -> Value | None:
    return constant(node.builder, tf.make_ndarray(node.attribute("value")))


@translates("Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot", "CheckNumerics")
def _identity(node: Node) -> list[Operand]:
    return node.inputs


@translates("Shape", "ShapeN")
def _shape(node: Node) -> list[Value]:
    return [from_sizes(node.builder, list(x.shape), node.dtype("out_type")) for x in node.tensors()]


@translates("Size")
def _size(node: Node) -> Value:
    return node.builder.value(node[0].count, node.dtype("out_type"))


@translates("Rank")
def _rank(node: Node) -> Value:
    return node.builder.value(node[0].rank, DType.i32)


@translates("EnsureShape")
def _ensure_shape(node: Node) -> Value:
    x, declared = node[0], node.attribute("shape")
    if declared.unknown_rank:
        return x
    sizes = [dimension.size for dimension in declared.dim]
    return conformed(x, [x.shape[axis] if size < 0 and axis < x.rank else size for axis, size in enumerate(sizes)])


@translates("Fill")
def _fill(node: Node) -> Value:
    return node[1].reshape([]).broadcast_to(_shape_from(node, 0))


@translates("BroadcastTo")
def _broadcast_to(node: Node) -> Value:
    return node[0].broadcast_to(_shape_from(node, 1))


def _whole_number(node: Node, index: int) -> Size:
    """Of an input that may be a float, which is then a constant or a size that has been cast."""
    if not node[index].is_float:
        return node.sizes(index)[0]
    is_exact = node[index].dtype in (DType.f32, DType.f64)
    if is_exact and (cast := node.made_by(index, "Cast")) and (sizes := _graph.folded_sizes(cast[0])):
        return sizes[0]
    [number] = node.builder.require_constant(node[index])
    if not number.is_integer():
        raise UnsupportedError("an open range has a fraction as a bound or a step")
    return int(number)


@translates("Range")
def _range(node: Node) -> Value:
    start, _, step = bounds = node.tensors()
    if start.is_float and all(map(_graph.is_constant, bounds)):
        # TensorFlow counts the elements in their own type.
        number = np.float64 if start.dtype is DType.f64 else np.float32
        low, high, stride = (number(node.builder.require_constant(bound)[0]) for bound in bounds)
        count: Size = math.ceil((high - low) / stride)
    else:
        first, last, delta = (_whole_number(node, index) for index in range(3))
        count = -((first - last) // delta)
    node.builder.require_at_most(0, count, "a range's limit comes before its start")
    return start + node.builder.iota(count).to(start.dtype) * step


@translates("Reshape")
def _reshape(node: Node) -> Value:
    x, shape = node[0], node.sizes(1)
    if -1 not in shape:
        return x.reshape(shape)
    given = [size for size in shape if size != -1]
    own = list(x.shape)
    for size in list(given):  # common sizes cancel first, as they may be 0
        if size in own:
            own.remove(size)
            given.remove(size)
    rest = math.prod(own) // math.prod(given) if 0 not in given else 0
    return x.reshape([rest if size == -1 else size for size in shape])


@translates("ExpandDims")
def _expand(node: Node) -> Value:
    axis = axis_of(node.integers(1)[0], node[0].rank + 1)
    return node[0].replace_axes(axis, axis, [1])


@translates("Squeeze")
def _squeeze(node: Node) -> Value:
    x = node[0]
    axes = [axis_of(axis, x.rank) for axis in node.attribute("squeeze_dims", [])]
    return x.without(axes or [axis for axis, size in enumerate(x.shape) if size <= 1 and size >= 1])


@translates("Transpose")
def _transpose(node: Node) -> Value:
    return node[0].permute([axis_of(axis, node[0].rank) for axis in node.integers(1)])


@translates("ReverseV2")
def _reverse(node: Node) -> Value:
    x = node[0]
    for axis in node.integers(1):
        x = _graph.reverse(x, axis)
    return x


@translates("ConcatV2")
def _concat(node: Node) -> Value:
    return _graph.concat(node.tensors()[:-1], node.integers(-1)[0])


@translates("Pack")
def _stack(node: Node) -> Value:
    axis = axis_of(node.attribute("axis"), node[0].rank + 1)
    return _graph.concat([x.replace_axes(axis, axis, [1]) for x in node.tensors()], axis)


@translates("Unpack")
def _unstack(node: Node) -> list[Value]:
    axis = axis_of(node.attribute("axis"), node[0].rank)
    return [part.without([axis]) for part in _split_into(node[0], axis, [1] * node.attribute("num"))]


def _split_into(x: Value, axis: int, sizes: list[Size]) -> list[Value]:
    x = conformed(x, [*x.shape[:axis], sum(sizes), *x.shape[axis + 1 :]])
    for size in sizes:
        x.builder.require_at_most(0, size, f"an axis cannot be split into {sizes}")
    return [x.narrow(axis, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


@translates("Split")
def _split_evenly(node: Node) -> list[Value]:
    return _graph.split_evenly(node[1], node.integers(0)[0], node.attribute("num_split"))


@translates("SplitV")
def _split(node: Node) -> list[Value]:
    x, sizes = node[0], node.sizes(1)
    axis = axis_of(node.integers(2)[0], x.rank)
    rest = x.shape[axis] - sum(size for size in sizes if size != -1)
    return _split_into(x, axis, [rest if size == -1 else size for size in sizes])


@translates("Tile")
def _tile(node: Node) -> Value:
    x = node[0]
    for axis, times in enumerate(_shape_from(node, 1)):
        x = _graph.tile(x, axis, times)
    return x


@translates("Pad", "PadV2")
def _pad(node: Node) -> Value:
    amounts = _shape_from(node, 1)
    return _graph.pad_or_crop(
        node[0], amounts[::2], amounts[1::2], node[2] if node.type == "PadV2" else node[0].like(0)
    )


@translates("MirrorPad")
def _mirror(node: Node) -> Value:
    x, amounts = node[0], _shape_from(node, 1)
    skipped = int(node.attribute("mode") == "REFLECT")
    for axis, (size, before, after) in enumerate(zip(x.shape, amounts[::2], amounts[1::2], strict=True)):
        parts = [x]
        for amount, start, place in ((before, skipped, 0), (after, size - skipped - after, 2)):
            if amount != 0:
                node.builder.require_at_most(amount + skipped, size, f"an axis of {size} has no {amount} to mirror")
                parts.insert(place, _graph.reverse(x.narrow(axis, start, amount), axis))
        x = _graph.concat(parts, axis)
    return x


@translates("SpaceToBatchND")
def _space_to_batch(node: Node) -> Value:
    x, blocks, amounts = node[0], node.integers(1), _shape_from(node, 2)
    for axis in range(len(blocks)):
        x = x.pad(1 + axis, amounts[2 * axis], amounts[2 * axis + 1])
    for index, block in enumerate(blocks):  # each block's axis goes before the batch
        axis = 2 * index + 1
        x = x.replace_axes(axis, axis + 1, [x.shape[axis] // block, block]).move(axis + 1, index)
    return x.replace_axes(0, len(blocks) + 1, [math.prod(x.shape[: len(blocks) + 1])])


@translates("BatchToSpaceND")
def _batch_to_space(node: Node) -> Value:
    x, blocks, crops = node[0], node.integers(1), _shape_from(node, 2)
    x = x.replace_axes(0, 1, [*blocks, x.shape[0] // math.prod(blocks)])
    axis = len(blocks)
    for index, block in enumerate(blocks):
        x = x.move(0, axis + 1)
        extent, before, after = x.shape[axis] * block, crops[2 * index], crops[2 * index + 1]
        node.builder.require_at_most(before + after, extent, f"more is cropped than an axis of {extent} has")
        x = x.replace_axes(axis, axis + 2, [extent]).narrow(axis, before, extent - before - after)
    return x


@translates("SpaceToDepth", "DepthToSpace")
def _shuffle_pixels(node: Node) -> Value:
    if node.attribute("data_format") != "NHWC":
        raise UnsupportedError("its channels come first")
    block = node.attribute("block_size")
    batch, height, width, channels = node[0].shape
    if node.type == "SpaceToDepth":
        split = [batch, height // block, block, width // block, block, channels]
        merged = [batch, height // block, width // block, channels * block**2]
    else:
        split = [batch, height, width, block, block, channels // block**2]
        merged = [batch, height * block, width * block, channels // block**2]
    return node[0].reshape(split).move(2, 3).reshape(merged)


@translates("OneHot")
def _one_hot(node: Node) -> Value:
    indices = node[0] if node[0].dtype is DType.i64 else node[0].to(DType.i32)
    axis = axis_of(node.attribute("axis"), indices.rank + 1)
    classes = node.builder.iota(_shape_from(node, 1)[0]).to(indices.dtype).along(axis, indices.rank + 1)
    return indices.replace_axes(axis, axis, [1]).equals(classes).select(node[2], node[3])


@translates("MatrixBandPart")
def _band(node: Node) -> Value:
    x, below, above = node.tensors()
    distance = (x.positions(-1) - x.positions(-2)).to(below.dtype)
    return (((below < 0) | (-distance <= below)) & ((above < 0) | (distance <= above))).select(x, 0)


@translates("RandomUniform", "RandomStandardNormal")
def _draw(node: Node) -> Value:
    if node.dtype("dtype") is not DType.f32:
        raise UnsupportedError("it gives another type than f32")
    node.library.streams += 1
    draw = _graph.random_uniform if node.type == "RandomUniform" else _graph.random_normal
    return draw(node.builder, _shape_from(node, 0), None, node.library.streams)
