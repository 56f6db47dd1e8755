"""Operators that the device builds from others above autograd, which then needs no gradient of theirs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Spelled as the pass that raises attention expects it."""
    if is_causal and mask is not None:
        raise RuntimeError("scaled_dot_product_attention: attn_mask should not be set when is_causal=True")
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = (q * (1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale)) @ k.mT
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1), -math.inf)
    if mask is not None:
        bias = torch.where(mask, 0.0, -math.inf) if mask.dtype is torch.bool else mask
        is_blind = (bias == -math.inf).all(-1, keepdim=True)  # a row that sees no key gives zeros
        scores = scores + bias.masked_fill(is_blind, 0)
    weights = scores.softmax(-1).to(v.dtype)
    result = (torch.dropout(weights, dropout, True) if dropout else weights) @ v
    return result if mask is None else result.masked_fill(is_blind, 0)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(x: Tensor, h: Tensor, c: Tensor, x_bias: Any = None, h_bias: Any = None) -> tuple[Tensor, ...]:
    admit, keep, candidate, emit = (_biased(x, x_bias) + _biased(h, h_bias)).chunk(4, 1)
    c = keep.sigmoid() * c + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * c.tanh(), c, x.new_empty(0)


def _gru_cell(x: Tensor, h: Tensor, state: Tensor, x_bias: Any = None, h_bias: Any = None) -> tuple[Tensor, ...]:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = _biased(x, x_bias).chunk(3, 1), _biased(h, h_bias).chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return new + (x_keep + h_keep).sigmoid() * (state - new), x.new_empty(0)


COMPOSITES: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten._thnn_fused_gru_cell.default: _gru_cell,
}
