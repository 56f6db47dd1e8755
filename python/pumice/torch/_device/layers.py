"""Leads PyTorch's attention to fused operators that have lowerings, and gradients of their own."""

from __future__ import annotations

import math

import torch
from torch import Tensor

aten = torch.ops.aten


def _can_fuse(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, shares_heads: bool) -> bool:
    if not (2 <= q.dim() == k.dim() == v.dim() <= 4 and q.numel() and k.numel() and v.numel()):
        return False
    have_heads = q.dim() == 2 or q.shape[-3] == k.shape[-3] or (shares_heads and q.shape[-3] % k.shape[-3] == 0)
    sizes = () if mask is None else zip(reversed(mask.shape), (k.shape[-2], *reversed(q.shape[:-1])), strict=False)
    return (
        q.is_floating_point()
        and q.dtype is k.dtype is v.dtype
        and (q.shape[:-3], q.shape[-1], v.shape[:-1]) == (k.shape[:-3], k.shape[-1], k.shape[:-1])
        and have_heads
        and (mask is None or mask.dim() <= q.dim())
        and all(size in (1, wanted) for size, wanted in sizes)
        # As on other devices, `sdpa_kernel(SDPBackend.MATH)` asks for the form that has second derivatives.
        and (torch.backends.cuda.flash_sdp_enabled() or torch.backends.cuda.mem_efficient_sdp_enabled())
    )


def _with_four_axes(x: Tensor) -> Tensor:
    return x if x.dim() == 4 else x[(None,) * (4 - x.dim())]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention`, which would choose its slowest form for a device that it does not know."""
    if is_causal and mask is not None:
        raise RuntimeError("scaled_dot_product_attention: attn_mask should not be set when is_causal=True")
    if not _can_fuse(q, k, v, mask, enable_gqa):
        if mask is not None and mask.dtype is torch.bool:
            mask = torch.where(mask, 0.0, -math.inf).to(q.dtype)
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(q, k, v, mask, dropout, is_causal, **options)[0]

    rank, mask = q.dim(), None if mask is None else _with_four_axes(mask)
    q, k, v = map(_with_four_axes, (q, k, v))
    if dropout or q.shape[-1] != v.shape[-1] or (mask is not None and mask.requires_grad):
        if q.shape[1] != k.shape[1]:
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        results = aten._scaled_dot_product_efficient_attention(q, k, v, mask, False, dropout, is_causal, scale=scale)
    else:
        results = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, is_causal, attn_mask=mask, scale=scale)
    return results[0] if rank == 4 else results[0][(0,) * (4 - rank)]
