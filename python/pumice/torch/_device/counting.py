"""The device's kernels for `unique` and `bincount`, which wait for the sizes of their results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pumice.torch._device import storage
from pumice.torch._device.dispatch import kernel
from pumice.torch._device.fallback import run_on_cpu
from pumice.torch._device.own_operators import record_own
from pumice.torch._lowering import selection
from pumice.torch._lowering.table import OwnOperator

aten = torch.ops.aten


def _padded_unique(x: Tensor, dim: int | None, is_consecutive: bool) -> tuple[Tensor, ...]:
    distinct = x.new_empty(x.numel() if dim is None else x.shape)
    sizes = x.new_empty(distinct.shape[dim or 0], dtype=torch.int64)
    return sizes.new_empty(()), distinct, sizes.new_empty(x.shape if dim is None else sizes.shape), sizes


_UNIQUE = OwnOperator(
    "pumice::unique(Tensor x, int? dim, bool is_consecutive) -> (Tensor, Tensor, Tensor, Tensor)",
    _padded_unique,
    selection.padded_unique,
)


def _unique(operator: Any, arguments: Sequence[Any], dim: int | None, is_consecutive: bool) -> Any:
    x, *options = arguments
    if x.numel() == 0:  # there is nothing to compute, but PyTorch has rules for the shapes
        return tuple(map(storage.from_host, operator(torch.empty_like(x, device="cpu"), *options)))
    if x.dim() == 0 and dim in (0, -1):
        dim = None
    if (results := record_own(_UNIQUE, x, dim, is_consecutive)) is None:
        return run_on_cpu(operator, arguments, {})
    count, distinct, classes, sizes = int(results[0]), *results[1:]
    return (
        distinct.narrow(dim or 0, 0, count).clone(memory_format=torch.contiguous_format),
        classes,
        sizes[:count].clone(),
    )


@kernel("_unique2")
def unique(*arguments: Any) -> Any:
    return _unique(aten._unique2.default, arguments, None, False)


@kernel("_unique")
def unique_without_counts(*arguments: Any) -> Any:
    return unique(*arguments)[:2]


@kernel("unique_dim")
def unique_slices(*arguments: Any) -> Any:
    return _unique(aten.unique_dim.default, arguments, arguments[1], False)


@kernel("unique_consecutive")
def unique_consecutive(*arguments: Any) -> Any:
    return _unique(aten.unique_consecutive.default, arguments, arguments[3] if len(arguments) > 3 else None, True)


@kernel("bincount")
def bincount(x: Tensor, weights: Tensor | None = None, least_size: int = 0) -> Tensor:
    is_list = x.dim() == 1 and not (x.is_floating_point() or x.is_complex() or x.dtype is torch.bool)
    if is_list and x.numel() == 0 and least_size >= 0:
        return x.new_zeros(least_size, dtype=torch.int64)
    if is_list and least_size >= 0 and (weights is None or weights.shape == x.shape):
        least, greatest = torch.stack([x.min(), x.max()]).tolist()
        if least >= 0:
            terms = torch.ones_like(x, dtype=torch.int64) if weights is None else weights
            terms = terms if weights is None or weights.dtype is torch.float32 else terms.double()
            return terms.new_zeros(max(greatest + 1, least_size)).index_add(0, x.long(), terms)
    return run_on_cpu(aten.bincount.default, (x, weights, least_size), {})
