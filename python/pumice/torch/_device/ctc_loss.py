"""The device's kernels for the CTC loss. The lengths travel as a tensor, so one compilation serves all batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pumice.torch._device import storage
from pumice.torch._device.dispatch import kernel
from pumice.torch._device.fallback import run_on_cpu
from pumice.torch._device.own_operators import record_own
from pumice.torch._lowering import Trait, ctc
from pumice.torch._lowering.table import OwnOperator

aten = torch.ops.aten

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
