"""Operators on complex tensors, in terms of their real and imaginary parts."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pumice import _graph
from pumice._errors import ModelError
from pumice._graph import Value
from pumice._native import DType
from pumice.torch._builder import Size
from pumice.torch._lowering import creation, elementwise, indexing, matmul, reductions, selection, shapes  # noqa: F401
from pumice.torch._lowering.pairs import Complex, ComplexOperand, lowers_complex
from pumice.torch._lowering.table import LOWERINGS, Site, is_number, lowers, operator_named, promoted

# These only move or add elements, so their real lowerings serve each part. The keys say which arguments hold elements.
_LINEAR = {
    (): "empty.memory_format empty_strided empty_permuted zeros zero",
    (0,): """
        _unsafe_index.Tensor _unsafe_view alias cat clone cumsum detach diagonal embedding expand flip gather
        index.Tensor index_select lift_fresh lift_fresh_copy masked_select mean mean.dim neg permute permute_copy
        prims::broadcast_in_dim prims::rev repeat roll scalar_tensor select.int slice.Tensor split_with_sizes squeeze
        squeeze.dim squeeze.dims sum sum.dim_IntList t transpose.int tril triu unfold unsqueeze view view_copy
    """,
    (1,): "fill.Scalar fill.Tensor full full_like",
    (0, 1): "select_scatter slice_scatter",
    (0, 2): "_unsafe_index_put constant_pad_nd index_put masked_fill.Scalar masked_fill.Tensor masked_scatter",
    (0, 3): "index_add scatter.src scatter.value scatter_add",
    (1, 2): "where.self",
}
_SAME_NAMES = "acos acosh asin asinh atan atanh cos cosh exp expm1 log log1p reciprocal sin sinh sqrt tan tanh"
# These ask only whether elements are zero.
_ON_TRUTH = """
    all all.dim all.dims any any.dim any.dims logical_and logical_not logical_or logical_xor nonzero_static
"""


def _real(operand: Any) -> Any:
    if isinstance(operand, Complex | complex):
        return operand.real
    return [*map(_real, operand)] if isinstance(operand, list | tuple) else operand


def _imaginary(operand: Any) -> Any:
    if isinstance(operand, Complex):
        return operand.imaginary
    if isinstance(operand, list | tuple):
        return [*map(_imaginary, operand)]
    if isinstance(operand, Value):
        return operand.builder.full(operand.shape, 0, operand.dtype)
    return operand.imag if isinstance(operand, complex) else 0


def _by_parts(lowering: Callable[..., Any], places: Sequence[int], site: Site, *arguments: Any) -> Any:
    def lowered(part: Callable[[Any], Any]) -> Any:
        others = [it.real if isinstance(it, Complex) else it for it in arguments]
        made = lowering(site, *(part(arguments[i]) if i in places else it for i, it in enumerate(others)))
        return site.wide(made) if isinstance(made, int | float) else made

    if any(isinstance(it, torch.dtype) and not it.is_complex for it in arguments):
        return lowered(_real)
    real, imaginary = lowered(_real), lowered(_imaginary)
    return Complex(real, imaginary) if isinstance(real, Value) else [*map(Complex, real, imaginary)]


for _places, _names in _LINEAR.items():
    for _name in _names.split():
        lowers_complex(_name)(functools.partial(_by_parts, LOWERINGS[operator_named(_name)], _places))


def _wide(site: Site, operand: ComplexOperand) -> Complex:
    return Complex(site.wide(_real(operand)), site.wide(_imaginary(operand)))


def _is_real(operand: ComplexOperand) -> bool:
    return not isinstance(operand, Complex | complex)


def _is_nonzero(z: Complex) -> Value:
    return ~(z.real.equals(0) & z.imaginary.equals(0))


def _on_truth(lowering: Callable[..., Value], site: Site, *arguments: Any) -> Value:
    return lowering(site, *(_is_nonzero(it) if isinstance(it, Complex) else it for it in arguments))


for _name in _ON_TRUTH.split():
    lowers_complex(_name, gives_reals=True)(functools.partial(_on_truth, LOWERINGS[operator_named(_name)]))


# Conversions


@lowers_complex("view_as_real", gives_reals=True)
def view_as_real(site: Site, z: Complex) -> Value:
    return z.pairs()


@lowers_complex("view_as_complex")
def view_as_complex(site: Site, pairs: Value) -> Complex:
    return Complex.from_pairs(pairs)


@lowers_complex("complex")
def from_parts(site: Site, real: Value, imaginary: Value) -> Complex:
    shape = (real + imaginary).shape
    return Complex(real.broadcast_to(shape), imaginary.broadcast_to(shape))


@lowers_complex("polar")
def polar(site: Site, length: Value, angle: Value) -> Complex:
    return Complex(site.wide(length) * site.wide(angle).cos(), site.wide(length) * site.wide(angle).sin())


def _converted(site: Site, source: ComplexOperand, stays_complex: bool) -> Complex | Value:
    if stays_complex:
        return _wide(site, source)
    return _is_nonzero(source) if site.dtype is DType.bool and isinstance(source, Complex) else _real(source)


@lowers_complex("_to_copy prims::convert_element_type")
def convert(site: Site, source: Complex | Value, dtype: torch.dtype | None, *_: Any) -> Complex | Value:
    return _converted(site, source, dtype is None or dtype.is_complex)


@lowers_complex("copy")
def copy(site: Site, destination: Complex | Value, source: ComplexOperand, *_: Any) -> Complex | Value:
    result, shape = _converted(site, source, isinstance(destination, Complex)), _real(destination).shape
    return result.map(lambda x: x.broadcast_to(shape)) if isinstance(result, Complex) else result.broadcast_to(shape)


@lowers_complex("_conj _conj_physical conj_physical")
def conjugate(site: Site, z: ComplexOperand) -> Complex:
    """A graph holds the values that a tensor stands for, so a lazy conjugate is like any other."""
    return _wide(site, z).conjugate()


@lowers("_neg_view")
def negated_view(site: Site, x: Value) -> Value:
    """The imaginary part of a lazy conjugate is one."""
    return -x


# Arithmetic


def _plus(a: Complex, b: Complex) -> Complex:
    return Complex(a.real + b.real, a.imaginary + b.imaginary)


@lowers_complex("mul.Tensor mul.Scalar")
def multiply(site: Site, a: ComplexOperand, b: ComplexOperand) -> Complex:
    if _is_real(a) or _is_real(b):
        factor, z = (a, b) if _is_real(a) else (b, a)
        return _wide(site, z).map(lambda part: part * site.wide(_real(factor)))
    return Complex(*_graph.complex_multiply(_wide(site, a), _wide(site, b)))


def _scaled(site: Site, z: ComplexOperand, factor: Any) -> Complex:
    return _wide(site, z) if _is_real(factor) and is_number(factor, 1) else multiply(site, z, factor)


@lowers_complex("div.Tensor div.Scalar")
def divide(site: Site, a: ComplexOperand, b: ComplexOperand) -> Complex:
    if _is_real(b):
        return _wide(site, a).map(lambda part: part / site.wide(_real(b)))
    return Complex(*_graph.complex_divide(_wide(site, a), _wide(site, b)))


@lowers_complex("add.Tensor add.Scalar")
def add(site: Site, a: ComplexOperand, b: ComplexOperand, alpha: ComplexOperand) -> Complex:
    return _plus(_wide(site, a), _scaled(site, b, alpha))


@lowers_complex("sub.Tensor sub.Scalar")
def subtract(site: Site, a: ComplexOperand, b: ComplexOperand, alpha: ComplexOperand) -> Complex:
    return _plus(_wide(site, a), _scaled(site, b, alpha).map(operator.neg))


@lowers_complex("addcmul")
def add_product(site: Site, z: ComplexOperand, a: ComplexOperand, b: ComplexOperand, factor: ComplexOperand) -> Complex:
    return add(site, z, multiply(site, a, b), factor)


@lowers_complex("addcdiv")
def add_quotient(
    site: Site, z: ComplexOperand, a: ComplexOperand, b: ComplexOperand, factor: ComplexOperand
) -> Complex:
    return add(site, z, divide(site, a, b), factor)


@lowers_complex("lerp.Scalar lerp.Tensor")
def lerp(site: Site, start: ComplexOperand, end: ComplexOperand, weight: ComplexOperand) -> Complex:
    return add(site, start, subtract(site, end, start, 1), weight)


@lowers_complex("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def power(site: Site, base: ComplexOperand, exponent: ComplexOperand) -> Complex:
    z = _wide(site, base)
    if isinstance(exponent, int | float) and exponent in (1, 2, 3):
        return functools.reduce(functools.partial(multiply, site), [z] * int(exponent))
    return Complex(*_graph.complex_power(z, _wide(site, exponent)))


_FUNCTIONS: dict[str, Callable[[Sequence[Value]], Sequence[Value]]] = {
    "sgn": _graph.complex_sign,
    "sigmoid": _graph.complex_logistic,
    **{name: getattr(_graph, f"complex_{name}") for name in _SAME_NAMES.split()},
}
_FORMULAS: dict[str, Callable[[Site, Complex], Complex | Value]] = {
    "rsqrt": lambda _, z: Complex(*_graph.complex_reciprocal(_graph.complex_sqrt(z))),
    "exp2": lambda site, z: Complex(*_graph.complex_exp(multiply(site, z, math.log(2)))),
    "log2": lambda site, z: divide(site, Complex(*_graph.complex_log(z)), math.log(2)),
    "log10": lambda site, z: divide(site, Complex(*_graph.complex_log(z)), math.log(10)),
}
_REAL_FORMULAS: dict[str, Callable[[Site, Complex], Value]] = {
    "abs": lambda _, z: _graph.complex_abs(z),
    "angle": lambda _, z: z.imaginary.atan2(z.real),
    "isnan": lambda _, z: z.real.is_nan() | z.imaginary.is_nan(),
    "isinf": lambda _, z: abs(z.real).equals(math.inf) | abs(z.imaginary).equals(math.inf),
}


def _apply_function(function: Callable[[Sequence[Value]], Sequence[Value]], site: Site, z: Complex) -> Complex:
    return Complex(*function(z.map(Value.widen)))


def _apply_formula(formula: Callable[[Site, Complex], Complex | Value], site: Site, z: Complex) -> Complex | Value:
    return formula(site, z.map(Value.widen))


for _name, _function in _FUNCTIONS.items():
    lowers_complex(_name)(functools.partial(_apply_function, _function))
for _name, _formula in (_FORMULAS | _REAL_FORMULAS).items():
    lowers_complex(_name, gives_reals=_name in _REAL_FORMULAS)(functools.partial(_apply_formula, _formula))


@lowers_complex("tanh_backward")
def tanh_backward(site: Site, gradient: Complex, y: Complex) -> Complex:
    return multiply(site, gradient, subtract(site, 1, multiply(site, y, y), 1).conjugate())


@lowers_complex("sigmoid_backward")
def sigmoid_backward(site: Site, gradient: Complex, y: Complex) -> Complex:
    return multiply(site, gradient, multiply(site, y, subtract(site, 1, y, 1)).conjugate())


@lowers_complex("eq.Tensor eq.Scalar", gives_reals=True)
def equal(site: Site, a: ComplexOperand, b: ComplexOperand) -> Value:
    compared = Site(site.builder, promoted(_real(a), _real(b)))
    a, b = _wide(compared, a), _wide(compared, b)
    return a.real.equals(b.real) & a.imaginary.equals(b.imaginary)


@lowers_complex("ne.Tensor ne.Scalar", gives_reals=True)
def not_equal(site: Site, a: ComplexOperand, b: ComplexOperand) -> Value:
    return ~equal(site, a, b)


# Matmuls and reductions


@lowers_complex("mm bmm mv dot")
def matrix_product(site: Site, a: Complex, b: Complex) -> Complex:
    times = functools.partial(matmul.matmul, site)
    if _is_real(a) or _is_real(b):
        raise ModelError("the factors must both be complex, or both real")
    return Complex(
        times(a.real, b.real) - times(a.imaginary, b.imaginary), times(a.real, b.imaginary) + times(a.imaginary, b.real)
    )


@lowers_complex("vdot")
def inner_product(site: Site, a: Complex, b: Complex) -> Complex:
    return matrix_product(site, a if _is_real(a) else a.conjugate(), b)


@lowers_complex("addmm addmv baddbmm")
def add_matrix_product(site: Site, bias: Complex, a: Complex, b: Complex, beta: Any, alpha: Any) -> Complex:
    result = _scaled(site, matrix_product(site, a, b), alpha)
    return result if is_number(beta, 0) else add(site, result, bias, beta)


@lowers_complex("linalg_vector_norm", gives_reals=True)
def vector_norm(site: Site, z: Complex, *rest: Any) -> Value:
    return reductions.vector_norm(site, _graph.complex_abs(_wide(site, z)), *rest)


@lowers_complex("var.correction", gives_reals=True)
def variance(site: Site, z: Complex, *rest: Any) -> Value:
    return reductions.var(site, z.real, *rest) + reductions.var(site, z.imaginary, *rest)


@lowers_complex("std.correction", gives_reals=True)
def deviation(site: Site, z: Complex, *rest: Any) -> Value:
    return variance(site, z, *rest).sqrt()


# Random numbers. The variance of a normal one is shared between its parts.


@lowers_complex("rand")
def rand(site: Site, shape: Sequence[Size], *_: Any) -> Complex:
    return Complex.from_pairs(creation.rand(site, [*shape, 2]))


@lowers_complex("randn")
def randn(site: Site, shape: Sequence[Size], *_: Any) -> Complex:
    return Complex.from_pairs(creation.randn(site, [*shape, 2]) * math.sqrt(0.5))


@lowers_complex("uniform")
def uniform(site: Site, z: Complex, *rest: Any) -> Complex:
    return Complex.from_pairs(creation.uniform(site, z.pairs(), *rest))


@lowers_complex("normal_functional")
def normal(site: Site, z: Complex, mean: float, spread: float, generator: object) -> Complex:
    return Complex.from_pairs(creation.normal(site, z.pairs(), mean, spread * math.sqrt(0.5), generator))
