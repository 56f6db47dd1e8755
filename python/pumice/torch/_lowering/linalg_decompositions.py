"""Determinants, inverses and solvers, in terms of the factorisations that linalg.py lowers.

They are decompositions because they must see strides, or raise PyTorch's errors. For arguments that PyTorch refuses,
and for complex ones, they give NotImplemented, which leaves the call to the CPU.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from pumice.torch._lowering.table import operator_named

aten = torch.ops.aten


def _check_errors(info: Tensor, name: str, *, is_matrix: bool) -> None:
    """Tracing drops PyTorch's own check as dead code, since it has no result, but keeps an assertion."""
    flaw = "not positive definite" if "cholesky" in name else "singular"
    aten._assert_async.msg((info == 0).all(), f"{name}: {'the' if is_matrix else 'a'} matrix is {flaw}")


LINALG_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {aten._linalg_check_errors.default: _check_errors}


def _decomposes(
    names: str, matrix_at: int = 0, needs_square: bool = True
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def decompose(*args: Any, **kwargs: Any) -> Any:
            a, tensors = args[matrix_at], [argument for argument in args if isinstance(argument, Tensor)]
            is_real = a.dtype in (torch.float32, torch.float64) and all(x.dtype is a.dtype for x in tensors)
            suits = is_real and a.dim() >= 2 and not (needs_square and a.shape[-1] != a.shape[-2])
            return function(*args, **kwargs) if suits else NotImplemented

        LINALG_DECOMPOSITIONS.update(dict.fromkeys(map(operator_named, names.split()), decompose))
        return function

    return register


@functools.cache
def _keeps_transposed_factors(name: str) -> bool:
    """Whether PyTorch's operator factors the transpose of a contiguous matrix, which depends on its version."""
    with _disable_current_modes(), torch.autocast("cpu", enabled=False):
        a = torch.tensor([[2.0, 1.0], [0.0, 1.0]], dtype=torch.float32, device="cpu")
        results = operator_named(name)(a, a) if name == "_linalg_solve_ex" else operator_named(name)(a)
        factors = results[2 if name == "_linalg_slogdet" else 1]
        return not torch.equal(factors, a)


def _factors_for(name: str, a: Tensor) -> tuple[Tensor, Tensor, Tensor, bool]:
    """The factors, pivots and info that this operator's gradient expects, and whether they are the transpose's."""
    is_transposed = a.is_contiguous() and _keeps_transposed_factors(name)
    factors, pivots, info = aten.linalg_lu_factor_ex(a.mT if is_transposed else a)
    return factors, pivots, info, is_transposed


def _signed_diagonal(factors: Tensor, pivots: Tensor) -> Tensor:
    """Its product is the determinant."""
    diagonal = factors.diagonal(0, -2, -1)
    is_kept = pivots == torch.arange(1, pivots.shape[-1] + 1, device=pivots.device)
    return torch.where(is_kept, diagonal, -diagonal)


def _identity_like(a: Tensor) -> Tensor:
    return torch.eye(a.shape[-1], dtype=a.dtype, device=a.device).expand(a.shape)


def _holds_vectors(a: Tensor, b: Tensor) -> bool:
    return b.dim() == 1 or b.shape == a.shape[:-1]


@_decomposes("_linalg_det")
def _det(a: Tensor) -> Any:
    factors, pivots, _, _ = _factors_for("_linalg_det", a)
    return _signed_diagonal(factors, pivots).prod(-1), factors, pivots


@_decomposes("_linalg_slogdet")
def _slogdet(a: Tensor) -> Any:
    factors, pivots, _, _ = _factors_for("_linalg_slogdet", a)
    diagonal = _signed_diagonal(factors, pivots)
    return diagonal.sign().prod(-1), diagonal.abs().log().sum(-1), factors, pivots


@_decomposes("_linalg_solve_ex")
def _solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    is_vector = _holds_vectors(a, b)
    if (
        check_errors
        or b.dim() == 0
        or (is_vector and not left)
        or b.shape[-2 if left and not is_vector else -1] != a.shape[-1]
    ):
        return NotImplemented
    factors, pivots, info, is_transposed = _factors_for("_linalg_solve_ex", a)
    x = aten.linalg_lu_solve(factors, pivots, b[..., None] if is_vector else b, left=left, adjoint=is_transposed)
    return x[..., 0] if is_vector else x, factors, pivots, info


@_decomposes("linalg_inv_ex")
def _inverse(a: Tensor, *, check_errors: bool = False) -> Any:
    if check_errors:
        return NotImplemented
    factors, pivots, info = aten.linalg_lu_factor_ex(a)
    return aten.linalg_lu_solve(factors, pivots, _identity_like(a)), info


@_decomposes("linalg_lu", needs_square=False)
def _lu(a: Tensor, *, pivot: bool = True) -> Any:
    return aten.lu_unpack(*aten.linalg_lu_factor_ex(a)[:2]) if pivot else NotImplemented


@_decomposes("triangular_solve", matrix_at=1)
def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Any:
    x = aten.linalg_solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular)
    return x, a.expand(*x.shape[:-2], -1, -1).mT.clone(memory_format=torch.contiguous_format).mT


@_decomposes("cholesky_solve _cholesky_solve_helper", matrix_at=1)
def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Any:
    lower = factor.mT if upper else factor
    return aten.linalg_solve_triangular(lower.mT, aten.linalg_solve_triangular(lower, b, upper=False), upper=True)


# The next three read a value from the device, so they cannot be traced.


def _is_traced(x: Tensor) -> bool:
    return x.device.type != "pumice" or type(x) not in (Tensor, torch.nn.Parameter)


@_decomposes("cholesky")
def _cholesky(a: Tensor, upper: bool = False) -> Any:
    if _is_traced(a):
        return NotImplemented
    factor, info = aten.linalg_cholesky_ex(a, upper=upper)
    aten._linalg_check_errors(info, "cholesky", is_matrix=a.dim() == 2)
    return factor


@_decomposes("cholesky_inverse")
def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Any:
    if _is_traced(factor) or (factor.diagonal(0, -2, -1) == 0).any():
        return NotImplemented
    return _cholesky_solve(_identity_like(factor), factor, upper)


@_decomposes("linalg_lstsq", needs_square=False)
def _least_squares(a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None) -> Any:
    """Every driver goes by the singular values, and gives the results that it does on the CPU."""
    driver = (driver or "gelsy").lower()
    rows, columns = a.shape[-2:]
    is_vector = _holds_vectors(a, b)
    wanted = b[..., None] if is_vector else b
    gives_values = driver in ("gelsd", "gelss")
    if not (gives_values or driver in ("gels", "gelsy")) or wanted.dim() != a.dim() or wanted.shape[-2] != rows:
        return NotImplemented
    if driver != "gelsy" and _is_traced(a):
        return NotImplemented

    left, values, right = aten._linalg_svd(a)
    epsilon = torch.finfo(a.dtype).eps
    cutoff = (
        0 if driver == "gels" else epsilon * max(rows, columns) if rcond is None else epsilon if rcond < 0 else rcond
    )
    is_lost = values <= cutoff * values[..., :1]
    if driver == "gels" and is_lost.any():  # which PyTorch refuses
        return NotImplemented
    x = right.mT @ (torch.where(is_lost, 0, 1 / values)[..., None] * (left.mT @ wanted))
    rank = (~is_lost).sum(-1)
    has_residuals = driver != "gelsy" and rows > columns and not is_lost.any()
    return (
        x[..., 0] if is_vector else x,
        (a @ x - wanted).square().sum(-2) if has_residuals else a.new_empty(0),
        rank.new_empty(0) if driver == "gels" else rank,
        values if gives_values else a.new_empty(0),
    )


@_decomposes("linalg_pinv.atol_rtol_tensor", needs_square=False)
def _pseudo_inverse(
    a: Tensor, *, atol: Tensor | None = None, rtol: Tensor | None = None, hermitian: bool = False
) -> Any:
    if hermitian:
        values, left = aten._linalg_eigh(a)
        right = left.mT
    else:
        left, values, right = aten._linalg_svd(a)
    if a.numel() == 0:
        return a.mT.clone()
    absolute = a.new_zeros(()) if atol is None else atol
    relative = torch.where(absolute > 0, 0, torch.finfo(a.dtype).eps * max(a.shape[-2:])) if rtol is None else rtol
    cutoff = torch.maximum(absolute[..., None], relative[..., None] * values.abs().amax(-1, keepdim=True))
    return (right.mT * torch.where(values.abs() <= cutoff, 0, 1 / values)[..., None, :]) @ left.mT
