"""Operators on each element by itself."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from pumice import _graph
from pumice._graph import Value
from pumice._native import DType
from pumice.tf._translation import OPERATORS, Node, Size, translates

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def from_sizes(builder: _graph.Builder, sizes: list[Size], dtype: DType) -> Value:
    """A vector."""
    parts = [builder.value(size, dtype).reshape([1]) for size in sizes]
    return _graph.concat(parts, 0) if parts else builder.full([0], 0, dtype)


def as_numbers(x: Value) -> Value:
    return x.to(DType.i32) if x.dtype is DType.bool else x


def _divide_sizes(a: Value, b: Value, divide: Callable[[Size, Size], Size]) -> Value | None:
    """The builder cannot fold a floor division step by step, since it tests signs that only a call knows."""
    if _graph.folded_sizes(a) is None or _graph.folded_sizes(b) is None:
        return None
    shape = a.maximum(b).shape
    dividends, divisors = (_graph.folded_sizes(each.broadcast_to(shape)) for each in (a, b))
    if dividends is None or divisors is None or 0 in divisors:
        return None
    return from_sizes(a.builder, list(map(divide, dividends, divisors)), a.dtype).reshape(shape)


def _floor_divide(a: Value, b: Value) -> Value:
    if a.is_float:
        return (a.widen() / b.widen()).floor().to(a.dtype)
    if (sizes := _divide_sizes(a, b, operator.floordiv)) is not None:
        return sizes
    return a / b - (~a.rem(b).equals(0) & ((a < 0) ^ (b < 0))).to(a.dtype)


def _floor_remainder(a: Value, b: Value) -> Value:
    sizes = _divide_sizes(a, b, operator.mod)
    return _graph.floor_mod(a, b) if sizes is None else sizes


def _elu(x: Value) -> Value:
    return (x > 0).select(x, _graph.expm1(x))


# These take several steps, which must not round to 16 bits between them.
_COMPOSITES: dict[str, Callable[[Value], Value]] = {
    "Acos": _graph.acos,
    "Acosh": _graph.acosh,
    "Asin": _graph.asin,
    "Asinh": _graph.asinh,
    "Atan": lambda x: x.atan2(1),
    "Atanh": _graph.atanh,
    "Cosh": _graph.cosh,
    "Elu": _elu,
    "Erfc": _graph.erfc,
    "Expm1": _graph.expm1,
    "Log1p": _graph.log1p,
    "Rsqrt": lambda x: 1 / x.sqrt(),
    "Selu": lambda x: (x > 0).select(x, _graph.expm1(x) * _SELU_ALPHA) * _SELU_SCALE,
    "Sigmoid": _graph.sigmoid,
    "Sinh": _graph.sinh,
    "Softplus": lambda x: x.maximum(0) + _graph.log1p((-abs(x)).exp()),
    "Softsign": lambda x: x / (abs(x) + 1),
    "Tan": _graph.tan,
}

_PLAIN: dict[str, Callable[..., Value]] = {
    "Abs": operator.abs,
    "Add": operator.add,
    "AddN": lambda *terms: functools.reduce(operator.add, terms),
    "AddV2": operator.add,
    "Atan2": Value.atan2,
    "Ceil": Value.ceil,
    "ClipByValue": lambda x, low, high: x.minimum(high).maximum(low),
    "Cos": Value.cos,
    "DivNoNan": lambda a, b: b.equals(0).select(0, a / b),
    "Equal": lambda a, b: as_numbers(a).equals(as_numbers(b)),
    "Erf": Value.erf,
    "Exp": Value.exp,
    "Floor": Value.floor,
    "FloorDiv": _floor_divide,
    "FloorMod": _floor_remainder,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "IsFinite": lambda x: abs(x) < math.inf,
    "IsInf": lambda x: abs(x).equals(math.inf),
    "IsNan": Value.is_nan,
    "Less": operator.lt,
    "LessEqual": operator.le,
    "Log": Value.log,
    "LogicalAnd": operator.and_,
    "LogicalNot": operator.invert,
    "LogicalOr": operator.or_,
    "Maximum": Value.maximum,
    "Minimum": Value.minimum,
    "MulNoNan": lambda a, b: b.equals(0).select(0, a * b),
    "Neg": operator.neg,
    "NotEqual": lambda a, b: ~as_numbers(a).equals(as_numbers(b)),
    "OnesLike": lambda x: x.like(1).broadcast_to(x.shape),
    "Pow": lambda a, b: _graph.power(a, b) if a.is_float else _graph.integer_power(a, b),
    "RealDiv": operator.truediv,
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: x.maximum(0),
    "Relu6": lambda x: x.maximum(0).minimum(6),
    "Round": lambda x: x.round() if x.is_float else x,
    "Select": lambda condition, a, b: condition.along(0, a.rank).select(a, b),
    "SelectV2": Value.select,
    "Sign": lambda x: (x > 0).select(1, (x < 0).select(-1, x)),
    "Sin": Value.sin,
    "Sqrt": Value.sqrt,
    "Square": lambda x: x * x,
    "SquaredDifference": lambda a, b: (difference := a - b) * difference,
    "Sub": operator.sub,
    "Tanh": Value.tanh,
    "ZerosLike": lambda x: x.like(0).broadcast_to(x.shape),
}

OPERATORS.update(dict.fromkeys(_COMPOSITES, lambda node: _COMPOSITES[node.type](node[0].widen()).to(node[0].dtype)))
OPERATORS.update(dict.fromkeys(_PLAIN, lambda node: _PLAIN[node.type](*node.tensors())))


def _scaled_input(node: Node | None, index: int, factor: float) -> Value | None:
    """The other input of a multiplication whose input at `index` is this constant."""
    if node is None or not node.made_by(index, "Const") or node[index].rank > 0:
        return None
    [constant] = node.builder.require_constant(node[index])
    return node[1 - index] if math.isclose(constant, factor, rel_tol=1e-7) else None


@translates("Mul")
def _multiply(node: Node) -> Value:
    """`tf.nn.gelu` is 0.5 * x * erfc(-x * sqrt(0.5)). An erfc that is exact in its tail would outweigh the layer."""
    x, tail = _scaled_input(node.made_by(0, "Mul"), 0, 0.5), node.made_by(1, "Erfc")
    if x is not None and tail and x.dtype is DType.f32 and (scaled := tail.made_by(0, "Mul")):
        negated = scaled.made_by(0, "Neg")
        if negated and negated[0] is x and _scaled_input(scaled, 1, math.sqrt(0.5)) is not None:
            return _graph.gelu(x)
    return node[0] * node[1]


@translates("Cast")
def _cast(node: Node) -> Value:
    return node[0].to(node.dtype("DstT"))


@translates("LeakyRelu")
def _leaky_relu(node: Node) -> Value:
    return (node[0] > 0).select(node[0], node[0] * node.attribute("alpha"))
