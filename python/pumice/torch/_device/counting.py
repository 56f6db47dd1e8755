"""The device's kernels for operators that need more than their operands' layouts to know those of their results."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pumice.torch._device import storage
from pumice.torch._device.dispatch import kernel
from pumice.torch._device.fallback import run_on_cpu
from pumice.torch._device.layouts import META_KERNELS
from pumice.torch._device.own_operators import record_own
from pumice.torch._lowering import Trait, ctc, selection
from pumice.torch._lowering.table import OwnOperator, operator_named

aten = torch.ops.aten

_HISTOGRAMS = """
    _histogramdd_bin_edges _histogramdd_from_bin_cts _histogramdd_from_bin_tensors histogram.bin_ct
    histogram.bins_tensor
"""


def _layouts_from_cpu(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """The CPU's kernel, run on zeros, checks the arguments and shows the results' shapes."""
    args, kwargs = pytree.tree_map_only(Tensor, lambda x: torch.zeros_like(x, device="cpu"), (args, kwargs))
    return pytree.tree_map_only(Tensor, lambda x: x.to("meta"), operator(*args, **kwargs))


def _like_floats(x: Tensor, *_: Any) -> Tensor:
    if not x.is_floating_point():
        raise TypeError(f"{x.dtype} is no float")
    return x.new_empty(x.shape)


# PyTorch has no meta kernels for these.
for _operator in map(operator_named, _HISTOGRAMS.split()):
    META_KERNELS[_operator] = functools.partial(_layouts_from_cpu, _operator)
META_KERNELS[aten._standard_gamma.default] = META_KERNELS[aten._sample_dirichlet.default] = _like_floats
META_KERNELS[aten.fractional_max_pool3d_backward.default] = lambda _, x, *_rest: _like_floats(x)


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
    return distinct.narrow(dim or 0, 0, count).clone(memory_format=torch.contiguous_format), classes, sizes[:count].clone()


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


# The lengths travel as a tensor, so that one compilation serves all batches.
_CTC_LOSS = OwnOperator(
    "pumice::ctc_loss(Tensor scores, Tensor targets, Tensor table, SymInt longest, int blank) -> (Tensor, Tensor)",
    lambda scores, _targets, _table, longest, _blank: (
        scores.new_empty(scores.shape[1]),
        scores.new_empty(scores.shape[1], scores.shape[0], 2 * longest + 1),
    ),
    ctc.loss,
    Trait.CHECKS_INDICES,
)
_CTC_LOSS_BACKWARD = OwnOperator(
    "pumice::ctc_loss_backward(Tensor gradient, Tensor scores, Tensor targets, Tensor table, Tensor losses, "
    "Tensor alphas, int blank, bool zeroes_infinity) -> Tensor",
    lambda _, scores, *_rest: scores.new_empty(scores.shape),
    ctc.loss_backward,
)


def _table(targets: Tensor, frames: Sequence[int], labels: Sequence[int]) -> Tensor:
    return storage.from_host(ctc.sequence_table(targets.shape, frames, labels))


@kernel("_ctc_loss")
def ctc_loss(
    scores: Tensor, targets: Tensor, frames: Sequence[int], labels: Sequence[int], blank: int = 0, *rest: Any
) -> Any:
    aten._ctc_loss(*(torch.empty_like(x, device="meta") for x in (scores, targets)), frames, labels, blank)  # it checks
    results = record_own(_CTC_LOSS, scores, targets, _table(targets, frames, labels), max(labels), blank)
    arguments = scores, targets, frames, labels, blank, *rest
    return tuple(results) if results else run_on_cpu(aten._ctc_loss.default, arguments, {})


@kernel("_ctc_loss_backward")
def ctc_loss_backward(*arguments: Any) -> Any:
    gradient, scores, targets, frames, labels, losses, alphas, blank, *rest = arguments
    table, zeroes_infinity = _table(targets, frames, labels), any(rest)
    results = record_own(_CTC_LOSS_BACKWARD, gradient, scores, targets, table, losses, alphas, blank, zeroes_infinity)
    return results[0] if results else run_on_cpu(aten._ctc_loss_backward.default, arguments, {})
