"""Operators that combine or order the elements along axes."""

from __future__ import annotations

import math

import tensorflow as tf

from pumice import _graph
from pumice._graph import Combine, Value
from pumice.tf._operators.elementwise import as_numbers
from pumice.tf._operators.shapes import axis_of
from pumice.tf._translation import Node, translates

_COMBINES = {"Sum": Combine.add, "Prod": Combine.mul, "Max": Combine.max, "Min": Combine.min}


@translates(*_COMBINES, "Mean", "All", "Any")
def _reduce(node: Node) -> Value:
    x = node[0]
    axes = sorted({axis_of(axis, x.rank) for axis in node.integers(1)})
    if node.type in _COMBINES:
        total = x.reduce(_COMBINES[node.type], axes)
    elif node.type == "Mean":
        total = x.mean(axes) if x.is_float else x.sum(axes) / math.prod(x.shape[axis] for axis in axes)
    else:
        total = as_numbers(x).reduce(Combine.min if node.type == "All" else Combine.max, axes) > 0
    return total if node.attribute("keep_dims") else total.without(axes)


@translates("ArgMax", "ArgMin")
def _position_of_extreme(node: Node) -> Value:
    x = as_numbers(node[0])
    axis = axis_of(node.integers(1)[0], x.rank)
    node.builder.require_at_most(1, x.shape[axis], f"{node.type} is given an empty axis")
    positions = _graph.position_of_extreme(Combine.max if node.type == "ArgMax" else Combine.min, x, axis)
    return positions.without([axis]).to(node.dtype("output_type"))


@translates("Cumsum", "Cumprod")
def _accumulate(node: Node) -> Value:
    [axis] = node.integers(1)

    def directed(x: Value) -> Value:
        return _graph.reverse(x, axis) if node.attribute("reverse") else x

    combine = Combine.add if node.type == "Cumsum" else Combine.mul
    return directed(_graph.accumulate(combine, directed(node[0]), axis, node.attribute("exclusive")))


@translates("TopKV2")
def _top_k(node: Node) -> list[Value]:
    values, positions = _graph.top_k(node[0], -1, node.sizes(1)[0], True)
    return [values, positions.to(node.dtype("index_type", tf.int32))]


@translates("Softmax", "LogSoftmax")
def _softmax(node: Node) -> Value:
    return (_graph.softmax if node.type == "Softmax" else _graph.log_softmax)(node[0], [node[0].rank - 1])
