"""Attention and its gradients. Neighbouring query heads may share keys and values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from pumice import _graph
from pumice._errors import UnsupportedError
from pumice._graph import Value
from pumice._native import DType
from pumice.torch._lowering.table import Site, Trait, lowers


class _Dropout(NamedTuple):
    probability: float
    seeds: Sequence[Value]
    """Two integer scalars, from which the backward pass draws the same mask again."""

    @staticmethod
    def draw(site: Site, probability: float) -> _Dropout:
        seeds = (site.uniform([2]) * 2.0**24).to(DType.i32)
        return _Dropout(probability, [seeds.narrow(0, place, 1).reshape([]) for place in range(2)])

    def __call__(self, x: Value) -> Value:
        if not self.probability:
            return x
        key = _graph.concat([seed.to(DType.i32).flat() for seed in self.seeds] * 2, 0)
        is_kept = _graph.random_uniform(x.builder, x.shape, key, 0) >= self.probability
        return x * (x.like(is_kept) * (1 / (1 - self.probability) if self.probability < 1 else 0))


_NO_DROPOUT = _Dropout(0, ())


class _Attention:
    def __init__(
        self, q: Value, k: Value, v: Value, mask: Value | None, is_causal: bool, scale: float | None, dropout: _Dropout
    ) -> None:
        if mask is not None and mask.dtype is DType.bool:  # PyTorch adds it, so a NaN in a hidden key still counts
            mask = mask.select(mask.builder.value(0, _graph.arithmetic_type(q.dtype)), -math.inf)
        self._scale = 1 / math.sqrt(max(int(q.shape[-1]), 1)) if scale is None else scale
        self._operands = q, k, v, self._scale, is_causal, mask
        self._dropout = dropout

    def result(self) -> Value:
        if not self._dropout.probability:
            return _graph.attention(*self._operands)
        v = self._operands[2]
        return self._dropout(_graph.attention_stages(*self._operands)[1]).to(v.dtype) @ self._for_each_head(v)

    def log_sums(self) -> Value:
        sums = _graph.log_sum_exp(_graph.attention_stages(*self._operands)[0], [-1])
        return sums.equals(-math.inf).select(0, sums).without([sums.rank - 1])

    def gradients(self, gradient: Value, result: Value) -> tuple[Value, Value, Value, Value]:
        """With respect to q, k, v and the logits, for operands of four axes."""
        q, k, v = self._operands[:3]
        weights = _graph.attention_stages(*self._operands)[1]
        of_weights = self._dropout((gradient @ self._for_each_head(v).move(-1, -2)).widen())
        of_logits = weights * (of_weights - (gradient.widen() * result.widen()).sum([-1]))
        of_scores = (of_logits * self._scale).to(q.dtype)
        of_values = self._dropout(weights).to(q.dtype).move(-1, -2) @ gradient

        def shared(x: Value) -> Value:
            return x.widen().replace_axes(1, 2, [k.shape[1], q.shape[1] // k.shape[1]]).sum([2]).without([2])

        return of_scores @ self._for_each_head(k), shared(of_scores.move(-1, -2) @ q), shared(of_values), of_logits

    def _for_each_head(self, x: Value) -> Value:
        q = self._operands[0]
        if min(q.rank, x.rank) < 3 or q.shape[-3] in (1, x.shape[-3]):
            return x
        return _graph.repeat_each(x, -3, q.shape[-3] // x.shape[-3])


@lowers("scaled_dot_product_attention", Trait.RANDOM)
def attention(
    site: Site,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    _shares_heads: bool,
) -> Value:
    """Only an exported program has this whole. Autograd turns it into one of the operators below."""
    return _Attention(
        q, k, v, mask, is_causal, scale, _Dropout.draw(site, dropout) if dropout else _NO_DROPOUT
    ).result()


def _flash(
    q: Value, k: Value, v: Value, dropout: float, is_causal: bool, mask: Value | None, scale: float | None
) -> _Attention:
    if dropout:
        raise UnsupportedError("this form of attention has no dropout")
    return _Attention(q, k, v, mask, is_causal, scale, _NO_DROPOUT)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(site: Site, *arguments: Any) -> tuple[Value, Value]:
    it = _flash(*arguments)
    return it.result(), it.log_sums()


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_attention_backward(
    site: Site, gradient: Value, q: Value, k: Value, v: Value, result: Value, _log_sums: Value, *options: Any
) -> tuple[Value, Value, Value]:
    return _flash(q, k, v, *options).gradients(gradient, result)[:3]


@lowers("_scaled_dot_product_efficient_attention", Trait.RANDOM)
def efficient_attention(
    site: Site,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    gives_log_sums: bool,
    probability: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Value, ...]:
    """Unlike the flash form, it has dropout, and a gradient for its mask."""
    if gives_log_sums:
        raise UnsupportedError("this form of attention gives no log-sum-exp")
    dropout = _Dropout.draw(site, probability)
    result = _Attention(q, k, v, mask, is_causal, scale, dropout).result()
    return result, site.builder.full([*q.shape[:2], 0], 0, DType.f32), *dropout.seeds


@lowers("_scaled_dot_product_efficient_attention_backward")
def efficient_attention_backward(
    site: Site,
    gradient: Value,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    result: Value,
    _log_sums: Value,
    seed: Value,
    offset: Value,
    probability: float,
    _wanted: Sequence[bool],
    is_causal: bool,
    scale: float | None,
) -> tuple[Value | None, ...]:
    it = _Attention(q, k, v, mask, is_causal, scale, _Dropout(probability, (seed, offset)))
    *of_operands, of_logits = it.gradients(gradient, result)
    of_mask = None if mask is None else of_logits.sum([axis for axis, size in enumerate(mask.shape) if size == 1])
    return *of_operands, of_mask
