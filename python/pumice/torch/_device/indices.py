"""Finds an index that is out of range before it can reach a gradient, a weight or an optimiser's state.

Token ids and labels that came from the host are checked there, at once. Any other index is checked by the kernel that
uses it, which the session then waits for: at the latest before `backward()` or an optimiser's step begins.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from pumice._errors import InputError
from pumice.torch._device import storage
from pumice.torch._device.fallback import is_on_device
from pumice.torch._device.session import session
from pumice.torch._device.values import Lazy
from pumice.torch._lowering import bind

aten = torch.ops.aten

_PUBLIC_NAMES = dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward"], "cross_entropy or nll_loss")
# An index out of range is the one way in which a graph can fail, so other checks are made into that.
_OTHER_FAULTS = {
    "multinomial": "a row of weights is no distribution",
    "binary_cross_entropy": "a probability or a label is out of range, which is from 0 to 1",
}
# These nodes of autograd use the indices of their forward operators again, which have been checked by then.
_REPEATING_NODES = ("Embedding", "NllLoss", "Gather", "Index", "Scatter")
# These compute their own indices from sizes.
_SAFE_OPERATORS = ("upsample", "reflection_pad", "replication_pad", "bucketize")


class _Use(NamedTuple):
    """Indices that must lie from 0 to below `size`, or else be `ignored`."""

    indices: torch.Tensor
    size: int
    ignored: int | None = None


def _labels(scores: torch.Tensor, labels: torch.Tensor, _weights: Any, _reduction: int, ignored: int) -> _Use:
    return _Use(labels, scores.shape[min(scores.dim() - 1, 1)], ignored)


_USES: dict[Any, Callable[..., _Use]] = {
    aten.embedding.default: lambda table, indices, *_: _Use(indices, len(table)),
    aten.nll_loss_forward.default: _labels,
    aten.nll_loss2d_forward.default: _labels,
}


class _Caller(threading.local):
    blame: Blame | None = None


_caller = _Caller()


class Blame:
    """Within it, `operator` is what the user called, unless that is itself a part of another operator."""

    def __init__(self, operator: Any, is_checked: bool = False) -> None:
        self.operator = operator
        self.is_checked = is_checked

    def __enter__(self) -> None:
        _caller.blame = _caller.blame or self

    def __exit__(self, *error: object) -> None:
        if _caller.blame is self:
            _caller.blame = None


def _name_of(operator: Any) -> str:
    name: str = operator.overloadpacket.__name__
    return _PUBLIC_NAMES.get(name, name)


def checked_on_host(operator: Any, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The kernel, which now raises at once for an index that the host has at hand."""
    if operator not in _USES:
        return kernel

    def checked(*args: Any, **kwargs: Any) -> Any:
        indices, size, ignored = _USES[operator](*bind(operator, args, kwargs))
        if not storage.is_at_hand(indices) or indices.is_floating_point():
            return kernel(*args, **kwargs)
        values = storage.to_host(indices).numpy()
        values = values if ignored is None else values[values != ignored]
        if (outside := values[(values < 0) | (values >= size)]).size:
            raise InputError(f"{_name_of(operator)}: the index {outside[0]} is out of range for a size of {size}")
        with Blame(operator, is_checked=True):
            return kernel(*args, **kwargs)

    return checked


def note(operator: Any, result: Lazy) -> None:
    """Tells the session of an operator whose kernel checks indices, unless those are known to be in range."""
    blame, node = _caller.blame or Blame(operator), torch._C._current_autograd_node()
    is_repeat = type(node).__module__ == "builtins" and type(node).__name__.startswith(_REPEATING_NODES)
    if blame.is_checked or is_repeat or _name_of(blame.operator).startswith(_SAFE_OPERATORS):
        return
    name = _name_of(blame.operator)
    session.distrust(result, f"{name}: {_OTHER_FAULTS.get(name, 'an index is out of range')}")


def check_before_backward(outputs: Iterable[Any]) -> None:
    session.check_indices()
    for output in filter(is_on_device, outputs):
        # torch.func wraps tensors, and so may a subclass, whose storage then has no cell.
        cell = getattr(torch.func.debug_unwrap(output).untyped_storage(), "_cell", None)
        if cell and cell.value and cell.value.failure:
            raise InputError(cell.value.failure)
