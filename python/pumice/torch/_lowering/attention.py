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


class _Attention(NamedTuple):
    q: Value
    k: Value
    v: Value
    scale: float | None
    is_causal: bool
    bias: Value | None
    dropout: float = 0.0
    seeds: Sequence[Value] = ()


def _bias(mask: Value | None, q: Value) -> Value | None:
    """PyTorch adds a boolean mask too, so a NaN in a hidden key still counts."""
    if mask is None or mask.dtype is not DType.bool:
        return mask
    return mask.select(mask.builder.value(0, _graph.arithmetic_type(q.dtype)), -math.inf)


def _seeds(site: Site) -> list[Value]:
    """Two integer scalars, from which the backward pass drops the same weights again."""
    seeds = (site.uniform([2]) * 2.0**24).to(DType.i32)
    return [seeds.narrow(0, place, 1).reshape([]) for place in range(2)]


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
    seeds = _seeds(site) if dropout else ()
    return _graph.attention(_Attention(q, k, v, scale, is_causal, _bias(mask, q), dropout, seeds))


def _flash(
    q: Value, k: Value, v: Value, dropout: float, is_causal: bool, mask: Value | None, scale: float | None
) -> _Attention:
    if dropout:
        raise UnsupportedError("this form of attention has no dropout")
    return _Attention(q, k, v, scale, is_causal, _bias(mask, q))


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(site: Site, *arguments: Any) -> tuple[Value, Value]:
    it = _flash(*arguments)
    sums = _graph.attention_log_sums(it)
    return _graph.attention(it), sums.without([sums.rank - 1])


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_attention_backward(
    site: Site, gradient: Value, q: Value, k: Value, v: Value, result: Value, _log_sums: Value, *options: Any
) -> tuple[Value, Value, Value]:
    return _graph.attention_gradients(_flash(q, k, v, *options), gradient, result)[:3]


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
    it = _Attention(q, k, v, scale, is_causal, _bias(mask, q), probability, _seeds(site))
    return _graph.attention(it), site.builder.full([*q.shape[:2], 0], 0, DType.f32), *it.seeds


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
    it = _Attention(q, k, v, scale, is_causal, _bias(mask, q), probability, (seed, offset))
    *of_operands, of_scores = _graph.attention_gradients(it, gradient, result)
    of_mask = None if mask is None else of_scores.sum([axis for axis, size in enumerate(mask.shape) if size == 1])
    return *of_operands, of_mask
