"""Matrix multiplication."""

from __future__ import annotations

from pumice._errors import ModelError
from pumice._graph import Value
from pumice.torch._builder import Operand
from pumice.torch._lowering.table import Site, Trait, is_number, lowers, scaled


@lowers("mm bmm mv dot vdot")
def matmul(site: Site, a: Value, b: Value) -> Value:
    if a.dtype is not b.dtype:
        raise ModelError(f"the factors are {a.dtype} and {b.dtype}, but must be of one type")
    return a @ b


@lowers("addmm addmv baddbmm", Trait.PLAIN_NUMBERS)
def add_matmul(site: Site, bias: Value, a: Value, b: Value, beta: Operand, alpha: Operand) -> Value:
    result = matmul(site, a, b)
    if is_number(alpha, 1) and is_number(beta, 1):
        return result + result.like(bias)
    result = scaled(result.widen(), alpha)
    return result if is_number(beta, 0) else result + scaled(result.like(bias), beta)  # 0 also drops the bias's NaNs


@lowers("addbmm", Trait.PLAIN_NUMBERS)
def add_matmuls(site: Site, bias: Value, a: Value, b: Value, beta: Operand, alpha: Operand) -> Value:
    k = a.shape[0] * a.shape[2]
    return add_matmul(site, bias, a.move(0, 1).replace_axes(1, 3, [k]), b.replace_axes(0, 2, [k]), beta, alpha)
