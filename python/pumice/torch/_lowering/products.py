"""Matrix products and attention."""

from __future__ import annotations

import math

import torch

from pumice._errors import ModelError, UnsupportedError
from pumice.torch._builder import Operand, Value
from pumice.torch._lowering.table import Site, Trait, is_number, lowers, scaled


@lowers("mm bmm mv dot vdot")
def matmul(site: Site, a: Value, b: Value) -> Value:
    if a.dtype is not b.dtype:
        raise ModelError(f"the factors are {a.dtype} and {b.dtype}, but must be of one type")
    return a @ b


@lowers("addmm addmv baddbmm", Trait.PLAIN_NUMBERS)
def add_product(site: Site, bias: Value, a: Value, b: Value, beta: Operand, alpha: Operand) -> Value:
    result = matmul(site, a, b)
    if is_number(alpha, 1) and is_number(beta, 1):
        return result + result.like(bias)
    result = scaled(result.widen(), alpha)
    return result if is_number(beta, 0) else result + scaled(result.like(bias), beta)  # 0 also drops the bias's NaNs


@lowers("addbmm", Trait.PLAIN_NUMBERS)
def add_products(site: Site, bias: Value, a: Value, b: Value, beta: Operand, alpha: Operand) -> Value:
    depth = a.shape[0] * a.shape[2]
    return add_product(site, bias, a.move(0, 1).replace_axes(1, 3, [depth]), b.replace_axes(0, 2, [depth]), beta, alpha)


class _Attention:
    """Spelled as the pass that raises attention expects it. Neighbouring query heads may share keys and values."""

    def __init__(
        self, q: Value, k: Value, dropout: float, causal: bool, mask: Value | None, scale: float | None
    ) -> None:
        if dropout:
            raise UnsupportedError("fused attention has no dropout")
        self.heads = q.shape[1]
        self.scale = 1 / math.sqrt(int(q.shape[-1])) if scale is None else scale
        self.scores = (q @ self.for_each_head(k).move(-1, -2)).widen() * self.scale
        self.is_blind: Value | None = None
        if causal:
            self.scores = (self.scores.positions(-1) <= self.scores.positions(-2)).select(self.scores, -math.inf)
        if mask is not None:
            bias = mask.select(self.scores.like(0), -math.inf) if mask.dtype is torch.bool else self.scores.like(mask)
            # Rows that see no key give zeros. Telling them by their NaNs would also hide those of the inputs.
            self.is_blind = bias.reduce("max", [-1]).equals(-math.inf)
            self.scores = self.scores + self.is_blind.select(0, bias)

    def for_each_head(self, x: Value) -> Value:
        batch, shared, *rest = x.shape
        spread = x.replace_axes(2, 2, [1]).broadcast_to([batch, shared, self.heads // shared, *rest])
        return spread.replace_axes(1, 3, [self.heads])

    def unless_blind(self, rows: Value) -> Value:
        return rows if self.is_blind is None else self.is_blind.select(0, rows)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    site: Site, q: Value, k: Value, v: Value, dropout: float, causal: bool, mask: Value | None, scale: float | None
) -> tuple[Value, Value]:
    it = _Attention(q, k, dropout, causal, mask, scale)
    result = it.scores.call("softmax", [-1]).to(v.dtype) @ it.for_each_head(v)
    return it.unless_blind(result), it.unless_blind(it.scores.call("log_sum_exp", [-1])).without([3])


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    site: Site,
    gradient: Value,
    q: Value,
    k: Value,
    v: Value,
    result: Value,
    _log_sums: Value,
    dropout: float,
    causal: bool,
    mask: Value | None,
    scale: float | None,
) -> tuple[Value, Value, Value]:
    it = _Attention(q, k, dropout, causal, mask, scale)
    weights = it.unless_blind(it.scores.call("softmax", [-1]))
    of_weights = (gradient @ it.for_each_head(v).move(-1, -2)).widen()
    of_scores = (weights * (of_weights - (gradient.widen() * result.widen()).sum([-1])) * it.scale).to(q.dtype)

    def shared(x: Value) -> Value:
        return x.widen().replace_axes(1, 2, [k.shape[1], it.heads // k.shape[1]]).sum([2]).without([2])

    of_values = weights.to(q.dtype).move(-1, -2) @ gradient
    return of_scores @ it.for_each_head(k), shared(of_scores.move(-1, -2) @ q), shared(of_values)
