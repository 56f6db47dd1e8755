"""Arithmetic, comparisons and activations, with their gradients."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from pumice import _graph
from pumice._graph import Value
from pumice._native import DType
from pumice.torch._builder import Operand
from pumice.torch._lowering.table import Site, Trait, is_number, lowers, promoted, scaled

_SAME_WIDTH_INTEGER = {DType.f32: DType.i32, DType.f64: DType.i64}


def _rounding(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(x) if x.is_float else x


def _trunc(x: Value) -> Value:
    return (x < 0).select(x.ceil(), x.floor()) if x.is_float else x


def _sign_bit(x: Value) -> Value:
    x = x.widen()
    return x.bitcast(_SAME_WIDTH_INTEGER[x.dtype]) < 0 if x.is_float else x < 0


def _floor_divide(a: Value, b: Value) -> Value:
    remainder = a.rem(b)
    steps_down = (~remainder.equals(0) & ((remainder < 0) ^ (b < 0))).to(a.dtype)
    if not a.is_float:
        return a / b - steps_down
    # The floor of a / b would be wrong where that quotient rounds up to a whole number.
    return b.equals(0).select(a / b, ((a - remainder) / b - steps_down).round())


def _hypot(a: Value, b: Value) -> Value:
    large, small = abs(a).maximum(abs(b)), abs(a).minimum(abs(b))
    ratio = large.equals(0).select(0, small / large)
    return (abs(a).equals(math.inf) | abs(b).equals(math.inf)).select(math.inf, large * (1 + ratio * ratio).sqrt())


def _lerp(start: Value, end: Value, weight: Value) -> Value:
    return (abs(weight) < 0.5).select(start + weight * (end - start), end - (end - start) * (1 - weight))


def _elu(x: Value, alpha: Value, scale: Value, input_scale: Value) -> Value:
    return (x > 0).select(x * scale, _graph.expm1(x * input_scale) * (alpha * scale))


# Their operands all take the type that the result is computed in.
_FORMULAS: dict[str, Callable[..., Value]] = {
    "neg": operator.neg,
    "abs": abs,
    "sqrt": Value.sqrt,
    "exp": Value.exp,
    "log": Value.log,
    "sin": Value.sin,
    "cos": Value.cos,
    "tanh": Value.tanh,
    "erf": Value.erf,
    "expm1": _graph.expm1,
    "log1p": _graph.log1p,
    "tan": _graph.tan,
    "asin": _graph.asin,
    "acos": _graph.acos,
    "sinh": _graph.sinh,
    "cosh": _graph.cosh,
    "asinh": _graph.asinh,
    "acosh": _graph.acosh,
    "atanh": _graph.atanh,
    "sigmoid": _graph.sigmoid,
    "erfc": _graph.erfc,
    "erfinv": _graph.inverse_erf,
    "floor": _rounding(Value.floor),
    "ceil": _rounding(Value.ceil),
    "round": _rounding(Value.round),
    "trunc": _trunc,
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "exp2": lambda x: _graph.power(x.like(2), x),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "atan": lambda x: x.atan2(1),
    "atan2": Value.atan2,
    "hypot": _hypot,
    "angle": lambda x: x.is_nan().select(x, (x < 0).to(x.dtype) * math.pi),
    "copysign.Tensor": lambda x, sign: _sign_bit(sign).select(-abs(x), abs(x)),
    "div.Tensor div.Scalar": operator.truediv,
    "floor_divide": _floor_divide,
    "fmod.Tensor fmod.Scalar": Value.rem,
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": _graph.floor_mod,
    "minimum": Value.minimum,
    "maximum": Value.maximum,
    "fmin": lambda a, b: (b.is_nan() | (a < b)).select(a, b),
    "fmax": lambda a, b: (b.is_nan() | (a > b)).select(a, b),
    "lerp.Scalar lerp.Tensor": _lerp,
    "addcmul": lambda x, a, b, factor: x + factor * a * b,
    "addcdiv": lambda x, a, b, factor: x + factor * a / b,
    "bitwise_left_shift.Tensor __lshift__.Tensor __lshift__.Scalar": operator.lshift,
    "bitwise_right_shift.Tensor __rshift__.Tensor __rshift__.Scalar": operator.rshift,
    "leaky_relu": lambda x, slope: (x > 0).select(x, x * slope),
    "elu": _elu,
    "silu": lambda x: x * _graph.sigmoid(x),
    "threshold_backward": lambda gradient, x, threshold: (x <= threshold).select(0, gradient),
    "hardtanh_backward": lambda gradient, x, low, high: ((x <= low) | (x >= high)).select(0, gradient),
    "hardshrink_backward softshrink_backward": lambda gradient, x, bound: (abs(x) <= bound).select(0, gradient),
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
    "sigmoid_backward": lambda gradient, y: gradient * (y * (1 - y)),
}
# These work in the result's own type.
_BITWISE: dict[str, Callable[..., Value]] = {
    "bitwise_not logical_not": operator.invert,
    "bitwise_and.Tensor bitwise_and.Scalar logical_and": operator.and_,
    "bitwise_or.Tensor bitwise_or.Scalar logical_or": operator.or_,
    "bitwise_xor.Tensor bitwise_xor.Scalar logical_xor": operator.xor,
}
_COMPARISONS: dict[str, Callable[[Value, Value], Value]] = {
    "eq": Value.equals,
    "ne": lambda a, b: ~a.equals(b),
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
}


def _apply_formula(formula: Callable[..., Value], site: Site, *operands: Operand) -> Value:
    return formula(*map(site.wide, operands))


def _apply_bitwise(formula: Callable[..., Value], site: Site, *operands: Operand) -> Value:
    return formula(*(site.builder.value(operand, site.dtype) for operand in operands))


def _compare(comparison: Callable[[Value, Value], Value], site: Site, a: Operand, b: Operand) -> Value:
    dtype = promoted(a, b)
    return comparison(*(site.builder.value(x, DType.i32 if dtype is DType.bool else dtype) for x in (a, b)))


for _names, _formula in _FORMULAS.items():
    lowers(_names)(functools.partial(_apply_formula, _formula))
for _names, _formula in _BITWISE.items():
    lowers(_names)(functools.partial(_apply_bitwise, _formula))
for _names, _formula in _COMPARISONS.items():
    lowers(f"{_names}.Tensor {_names}.Scalar")(functools.partial(_compare, _formula))


def _alike(site: Site, a: Operand, b: Operand) -> tuple[Value, Value]:
    """One operation on two 16-bit tensors rounds as PyTorch's does, and so needs no casts."""
    if type(a) is Value and type(b) is Value and a.dtype is b.dtype is site.dtype is not DType.bool:
        return a, b
    return site.wide(a), site.wide(b)


@lowers("add.Tensor add.Scalar")
def add(site: Site, a: Operand, b: Operand, alpha: Operand) -> Value:
    return operator.add(*_alike(site, a, b if is_number(alpha, 1) else scaled(site.wide(b), alpha)))


@lowers("sub.Tensor sub.Scalar")
def sub(site: Site, a: Operand, b: Operand, alpha: Operand) -> Value:
    return operator.sub(*_alike(site, a, b if is_number(alpha, 1) else scaled(site.wide(b), alpha)))


@lowers("mul.Tensor mul.Scalar")
def mul(site: Site, a: Operand, b: Operand) -> Value:
    return operator.mul(*_alike(site, a, b))


@lowers("div.Tensor_mode div.Scalar_mode")
def div(site: Site, a: Operand, b: Operand, mode: str | None) -> Value:
    if mode == "floor":
        return _floor_divide(site.wide(a), site.wide(b))
    quotient = site.wide(a) / site.wide(b)
    return quotient if mode is None else _trunc(quotient)


@lowers("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def power(site: Site, base: Operand, exponent: Operand) -> Value:
    raise_to = _graph.power if _graph.is_float(site.dtype) else _graph.integer_power
    return raise_to(site.wide(base), site.wide(exponent))


@lowers("round.decimals")
def round_to_decimals(site: Site, x: Value, decimals: int) -> Value:
    scale = 10.0 ** abs(decimals)
    x = x.widen()
    return (x * scale).round() / scale if decimals >= 0 else (x / scale).round() * scale


@lowers("nextafter")
def next_after(site: Site, x: Value, target: Value) -> Value:
    return _graph.next_after(x.to(site.dtype), target.to(site.dtype))


@lowers("frexp.Tensor")
def frexp(site: Site, x: Value) -> tuple[Value, Value]:
    """It reads only bits, since a GPU's arithmetic may take a subnormal number for zero."""
    x = x.widen()
    digits, bias = (23, 126) if x.dtype is DType.f32 else (52, 1022)
    bits = x.bitcast(_SAME_WIDTH_INTEGER[x.dtype])
    fraction_mask, exponent_mask = 2**digits - 1, (2 * bias + 3) << digits
    magnitude = bits & (exponent_mask | fraction_mask)
    is_subnormal = magnitude <= fraction_mask
    normal = is_subnormal.select(x.like(magnitude).bitcast(bits.dtype), magnitude)
    exponent = (normal >> digits) - is_subnormal.select(bits.like(2 * bias + digits), bias)
    mantissa = ((bits ^ magnitude) | (normal & fraction_mask) | (bias << digits)).bitcast(x.dtype)
    is_special = magnitude.equals(0) | (magnitude >= exponent_mask)
    return is_special.select(x, mantissa), is_special.select(0, exponent)


@lowers("relu")
def relu(site: Site, x: Value) -> Value:
    return x.maximum(0)


@lowers("clamp clamp.Tensor hardtanh")
def clamp(site: Site, x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = x.to(site.dtype)
    x = x if low is None else x.maximum(x.like(low))
    return x if high is None else x.minimum(x.like(high))


@lowers("where.self")
def where(site: Site, condition: Value, a: Operand, b: Operand) -> Value:
    return condition.to(DType.bool).select(site.builder.value(a, site.dtype), b)


@lowers("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(site: Site, x: Value, mask: Value, filler: Operand) -> Value:
    return mask.select(x.like(filler), x)


@lowers("isnan")
def isnan(site: Site, x: Value) -> Value:
    return x.is_nan()


@lowers("isinf")
def isinf(site: Site, x: Value) -> Value:
    return abs(x).equals(math.inf) if x.is_float else x.is_nan()


@lowers("signbit")
def signbit(site: Site, x: Value) -> Value:
    return x.is_nan() if x.dtype is DType.bool else _sign_bit(x)


@lowers("gelu")
def gelu(site: Site, x: Value, approximate: str) -> Value:
    return _graph.gelu_tanh(x.widen()) if approximate == "tanh" else _graph.gelu(x.widen())


@lowers("gelu_backward")
def gelu_backward(site: Site, gradient: Value, x: Value, approximate: str) -> Value:
    x, root = site.wide(x), math.sqrt(2 / math.pi)
    if approximate == "tanh":
        t = (root * x * (1 + 0.044715 * x * x)).tanh()
        slope = 1 + t + x * (1 - t * t) * root * (1 + 3 * 0.044715 * x * x)
    else:
        slope = 1 + (x * math.sqrt(0.5)).erf() + x * root * (-0.5 * x * x).exp()
    return site.wide(gradient) * (0.5 * slope)


@lowers("native_dropout", Trait.RANDOM)
def dropout(site: Site, x: Value, probability: float, is_training: bool | None) -> tuple[Value, Value]:
    if is_training is False:
        return x, site.builder.full(x.shape, True, DType.bool)
    is_kept = site.uniform(x.shape) >= probability
    return dropout_backward(site, x, is_kept, 1 / (1 - probability) if probability < 1 else 0), is_kept


@lowers("native_dropout_backward")
def dropout_backward(site: Site, gradient: Value, is_kept: Value, scale: float) -> Value:
    return site.wide(gradient) * (site.wide(is_kept) * scale)
