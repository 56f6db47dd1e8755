"""PyTorch's own decompositions, for the operators that the table does not lower."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from pumice.torch._lowering.definitions import DEFINITIONS
from pumice.torch._lowering.linalg_decompositions import LINALG_DECOMPOSITIONS
from pumice.torch._lowering.table import LOWERINGS, operator_named

# Core ATen keeps these whole, or leaves them out.
_FURTHER = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update_functional arange batch_norm_backward
    dist narrow_copy new_empty_strided reflection_pad1d reflection_pad2d
    reflection_pad3d replication_pad1d replication_pad2d replication_pad3d tril_indices triu_indices unbind_copy
    upsample_nearest1d upsample_nearest2d upsample_nearest3d
"""


def _diagonal_scatter(x: torch.Tensor, diagonal: torch.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    """PyTorch's own writes in place, which AOTAutograd refuses in a graph that it has made functional."""
    if diagonal.shape[-1] == 0:
        return x.clone()
    matrices = x.movedim((dim1, dim2), (-2, -1))
    rows, columns = (torch.arange(size, device=x.device) for size in matrices.shape[-2:])
    by_row = diagonal.index_select(-1, (rows + min(offset, 0)).clamp(0, diagonal.shape[-1] - 1)).to(x.dtype)
    merged = torch.where(columns - rows[:, None] == offset, by_row[..., None], matrices)
    return merged.movedim((-2, -1), (dim1, dim2)).contiguous()


def _checking(indices: torch.Tensor, count: int) -> torch.Tensor:
    """An index that is not from 0 to below `count` becomes one that no tensor has."""
    return torch.where((indices >= 0) & (indices < count), indices, 2**31 - 1)


def _max_unpool(decomposition: Any, x: torch.Tensor, indices: torch.Tensor, sizes: list[int], *rest: Any) -> Any:
    return decomposition(x, _checking(indices, math.prod(sizes)), sizes, *rest)


def _binary_cross_entropy(decomposition: Any, x: torch.Tensor, labels: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    is_invalid = ~((x >= 0) & (x <= 1) & (labels >= 0) & (labels <= 1)).all()
    return decomposition(x[None].index_select(0, is_invalid.long()[None])[0], labels, *args, **kwargs)


def _nll_loss(decomposition: Any, x: torch.Tensor, labels: torch.Tensor, *rest: Any) -> Any:
    return decomposition(x, labels.long() if labels.dtype is torch.uint8 else labels, *rest)


# PyTorch's decompositions of these and its kernels differ in what they accept.
_CHECKED: dict[str, Callable[..., Any]] = {
    "max_unpool2d": _max_unpool,
    "max_unpool3d": _max_unpool,
    "binary_cross_entropy": _binary_cross_entropy,
    "nll_loss_forward": _nll_loss,
    "nll_loss2d_forward": _nll_loss,
}


@functools.cache
def decompositions(with_composites: bool = False) -> dict[Any, Callable[..., Any]]:
    """Autograd takes composite operators apart by itself, but torch.export does only if it is told to."""
    from torch._decomp import core_aten_decompositions, get_decompositions

    further = get_decompositions([getattr(torch.ops.aten, name) for name in _FURTHER.split()])
    table = {**core_aten_decompositions(), **further, torch.ops.aten.diagonal_scatter.default: _diagonal_scatter}
    table |= DEFINITIONS | LINALG_DECOMPOSITIONS
    for name, checked in _CHECKED.items():
        operator = operator_named(name)
        table[operator] = functools.partial(checked, table[operator])
    return {
        operator: function
        for operator, function in table.items()
        if operator not in LOWERINGS and (with_composites or not is_composite(operator))
    }


def is_composite(operator: Any) -> bool:
    name = operator.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, "CompositeImplicitAutograd"
    )
