"""Factorisations of real matrices. linalg_decompositions.py has the operators that are made of these."""

from __future__ import annotations

import functools
import math
import operator

from pumice import _graph
from pumice._errors import ModelError, UnsupportedError
from pumice._graph import Builder, Combine, Value
from pumice._native import DType
from pumice.torch._builder import Size
from pumice.torch._lowering.table import Site, Trait, lowers

_NO_ROW = 2**31 - 1


def _transposed(a: Value) -> Value:
    return a.move(a.rank - 1, a.rank - 2)


def _as_column(vector: Value) -> Value:
    return vector.reshape([*vector.shape, 1])


def _as_vector(column: Value) -> Value:
    return column.reshape(column.shape[:-1])


def _diagonal_offsets(a: Value) -> Value:
    return a.positions(-1) - a.positions(-2)


def _upper_triangle(a: Value, rows: Size) -> Value:
    return (_diagonal_offsets(a) >= 0).select(a, 0).narrow(-2, 0, rows)


def _info(has_failed: Value) -> Value:
    return _graph.first_failure(has_failed).reshape(has_failed.shape[:-2])


def _on_one_batch(*matrices: Value) -> list[Value]:
    batch = functools.reduce(operator.add, (x.builder.full([*x.shape[:-2], 1, 1], 0, DType.i32) for x in matrices))
    return [x.broadcast_to([*batch.shape[:-2], *x.shape[-2:]]) for x in matrices]


def _unused(site: Site) -> Value:
    return site.builder.full([0], 0, site.dtype)


def _require_unchecked(checks_errors: bool) -> None:
    if checks_errors:
        raise UnsupportedError("a graph cannot raise PyTorch's LinAlgError")


@lowers("linalg_cholesky_ex")
def cholesky(site: Site, a: Value, is_upper: bool, checks_errors: bool) -> list[Value]:
    _require_unchecked(checks_errors)
    factor = _graph.cholesky(_transposed(a) if is_upper else a)
    return [_transposed(factor) if is_upper else factor, _info(_graph.diagonal(factor).is_nan())]


@lowers("linalg_solve_triangular")
def solve_triangular(site: Site, a: Value, b: Value, is_upper: bool, is_on_left: bool, is_unit: bool) -> Value:
    a, b = _on_one_batch(a, b)
    return _graph.solve_triangular(a, b, not is_upper, is_on_left, is_unit)


@lowers("linalg_lu_factor_ex")
def lu(site: Site, a: Value, pivots_rows: bool, checks_errors: bool) -> list[Value]:
    _require_unchecked(checks_errors)
    if not pivots_rows:
        raise UnsupportedError("LU without pivoting is not supported")
    packed, pivots = _graph.lu(a)
    return [packed, _as_vector(pivots + 1), _info(_graph.diagonal(packed).equals(0))]


def _pivots_from_zero(pivots: Value) -> Value:
    """PyTorch's count from 1. One below that must fail the run, and not count from the end."""
    return _as_column((pivots < 1).select(_NO_ROW, pivots - 1))


@lowers("linalg_lu_solve", Trait.CHECKS_INDICES)
def lu_solve(site: Site, packed: Value, pivots: Value, b: Value, is_on_left: bool, is_transposed: bool) -> Value:
    packed, pivots, b = _on_one_batch(packed, _pivots_from_zero(pivots), b)
    if is_on_left:
        return _graph.solve_with_lu(packed, pivots, b, is_transposed)
    return _transposed(_graph.solve_with_lu(packed, pivots, _transposed(b), not is_transposed))


@lowers("lu_unpack", Trait.CHECKS_INDICES)
def lu_unpack(site: Site, packed: Value, pivots: Value, with_factors: bool, with_permutation: bool) -> list[Value]:
    *batch, rows, columns = packed.shape
    count = _graph.least(rows, columns)
    permutation = lower = upper = _unused(site)
    if with_permutation:
        if pivots.shape != (*batch, count):
            raise ModelError(f"pivots of the shape {pivots.shape} do not suit factors of the shape {packed.shape}")
        order = _graph.permutation_of(_pivots_from_zero(pivots), rows)
        permutation = _transposed(order).equals(packed.positions(-2))
    if with_factors:
        offsets = _diagonal_offsets(packed)
        lower = (offsets < 0).select(packed, offsets.equals(0)).narrow(-1, 0, count)
        upper = _upper_triangle(packed, count)
    return [permutation, lower, upper]


@lowers("geqrf")
def packed_qr(site: Site, a: Value) -> list[Value]:
    packed, taus = _graph.qr(a)
    return [packed, _as_vector(taus)]


@lowers("linalg_qr")
def qr(site: Site, a: Value, mode: str) -> list[Value]:
    packed, taus = _graph.qr(a)
    width = a.shape[-2] if mode == "complete" else taus.shape[-2]
    q = _unused(site) if mode == "r" else _graph.reflector_product(packed, taus, width)
    return [q, _upper_triangle(packed, width)]


@lowers("linalg_householder_product")
def householder_product(site: Site, packed: Value, taus: Value) -> Value:
    return _graph.reflector_product(packed, _as_column(taus), packed.shape[-1])


@lowers("ormqr")
def apply_reflectors(site: Site, packed: Value, taus: Value, c: Value, is_on_left: bool, is_transposed: bool) -> Value:
    if is_on_left:
        return _graph.apply_reflectors(packed, _as_column(taus), c, is_transposed)
    return _transposed(_graph.apply_reflectors(packed, _as_column(taus), _transposed(c), not is_transposed))


@lowers("_linalg_eigh")
def eigh(site: Site, a: Value, triangle: str, with_vectors: bool) -> list[Value]:
    values, vectors = _graph.symmetric_eigensystem(a if triangle.upper() == "L" else _transposed(a), with_vectors)
    return [_as_vector(values), vectors]


@lowers("_linalg_svd")
def svd(site: Site, a: Value, is_full: bool, with_vectors: bool, driver: str | None) -> list[Value]:
    if driver is not None:
        raise UnsupportedError("only CUDA has drivers to choose from")
    left, values, right = _graph.singular_system(a, with_vectors, is_full)
    return [left, _as_vector(values), _transposed(right)]


def _square_while_needed(_builder: Builder, carried: list[Value]) -> list[Value]:
    _, squarings, power = carried
    return [_is_any_positive(squarings - 1), squarings - 1, (squarings > 0).select(power @ power, power)]


def _is_any_positive(counts: Value) -> Value:
    return counts.flat().reduce(Combine.max, [0]).reshape([]) > 0


def _exponential_series(a: Value) -> Value:
    """To degree 19, by Paterson and Stockmeyer's method: as a polynomial in the fourth power."""
    square = a @ a
    powers, fourth = [_diagonal_offsets(a).equals(0).to(a.dtype), a, square, square @ a], square @ square

    def block(first: int) -> Value:
        return functools.reduce(operator.add, (x * (1 / math.factorial(first + k)) for k, x in enumerate(powers)))

    return functools.reduce(lambda later, first: block(first) + later @ fourth, (12, 8, 4, 0), block(16))


@lowers("linalg_matrix_exp")
def matrix_exp(site: Site, a: Value) -> Value:
    """Halves each matrix until Taylor's series is exact to rounding, and then squares the result as often."""
    a = a.widen()
    if a.count == 0 or a.shape[-1] == 1:
        return a.exp()
    norm = abs(a).sum([-2]).reduce(Combine.max, [-1]) / (1.25 if a.dtype is DType.f64 else 3)
    is_finite = norm < math.inf
    squarings = is_finite.select(norm.maximum(1).log() / math.log(2), 0).ceil()
    series = _exponential_series(a * _graph.power(a.like(0.5), squarings))
    power = _graph.repeat_while([_is_any_positive(squarings), squarings, series], [], _square_while_needed)[-1]
    return is_finite.select(power, math.nan)
