"""The layouts of results, where PyTorch's kernels for the meta device do not give the CPU's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from pumice.torch._lowering.table import operator_named

aten = torch.ops.aten

# On the CPU, these give their images channels-last if one of the arguments at these places is.
_FORMAT_FROM = {
    operator_named(name): places
    for places, names in {
        (0,): """reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d
            pixel_shuffle pixel_unshuffle channel_shuffle roll max_unpool2d""",
        (1,): """reflection_pad2d_backward reflection_pad3d_backward
            replication_pad2d_backward replication_pad3d_backward""",
        (0, 1): "convolution",
        (1, 2): "convolution_backward",
    }.items()
    for name in names.split()
}


def in_memory_format(operator: Any, args: Sequence[Any], result: Tensor) -> Tensor:
    """The result, or a tensor on the meta device with the strides that the CPU would give it."""
    for place in _FORMAT_FROM.get(operator, ()):
        memory_format = suggest_memory_format(args[place])
        if memory_format is not torch.contiguous_format and result.dim() == args[place].dim():
            return torch.empty(result.shape, dtype=result.dtype, device="meta", memory_format=memory_format)
    return result


def _grouped_matmul(a: Tensor, b: Tensor, ends: Tensor | None, _bias: object = None, dtype: Any = None) -> Tensor:
    """PyTorch's own has the demands of CUDA's kernel: bf16, and aligned rows."""
    counts = {len(it) for it in (a, b) if it.dim() == 3} | ({len(ends)} if ends is not None else set())
    if not {a.dim(), b.dim()} <= {2, 3} or a.shape[-1] != b.shape[-2] or len(counts) != 1:
        raise RuntimeError("the factors and the offsets do not fit together")
    return a.new_empty([*(counts if a.dim() == b.dim() else ()), a.shape[-2], b.shape[-1]], dtype=dtype)


def _geqrf(a: Tensor) -> tuple[Tensor, Tensor]:
    return a.new_empty(a.mT.shape).mT, a.new_empty((*a.shape[:-2], min(a.shape[-2:])))


META_KERNELS: dict[Any, Callable[..., Any]] = {
    aten._grouped_mm.default: _grouped_matmul,
    aten.geqrf.default: _geqrf,
    aten.nll_loss_backward.default: lambda gradient, x, *_: x.new_empty(x.shape),
}
