"""Finds an index that is out of range before it can reach a gradient, a weight or an optimiser's state.

Token ids and labels that came from the host are checked there, at once. Any other index is checked at the latest before
`backward()` or an optimiser's step begins: by the host if it can compute the index, and otherwise by the kernel that
uses it, which the session then waits for.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from pumice._errors import InputError
from pumice._lazy import cell_at
from pumice.torch._device import bounds, storage
from pumice.torch._device.fallback import is_on_device
from pumice.torch._device.session import session
from pumice.torch._device.values import Lazy
from pumice.torch._lowering import Trait, bind, traits

aten = torch.ops.aten

_PUBLIC_NAMES = dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward"], "cross_entropy or nll_loss")
# An index out of range is the one way in which a graph can fail, so other checks are made into that.
_OTHER_FAULTS = {
    "multinomial": "a row of weights is no distribution",
    "poisson": "a rate is negative",
    "normal": "a standard deviation is negative",
    "binary_cross_entropy": "a probability or a label is out of range, which is from 0 to 1",
}
# These nodes of autograd use the indices of their forward operators again, which have been checked by then.
_REPEATING_NODES = ("Embedding", "NllLoss", "Gather", "Index", "Scatter")
# These compute their own indices, from sizes or as pivots.
_SAFE_OPERATORS = ("upsample", "reflection_pad", "replication_pad", "bucketize", "_linalg_solve_ex", "linalg_inv_ex")
_CHECKED_AT_ONCE = (aten.embedding.default, aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)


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


def name_of(operator: Any) -> str:
    name: str = operator.overloadpacket.__name__
    return _PUBLIC_NAMES.get(name, name)


def checked_on_host(operator: Any, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The kernel, which now raises at once for an index that the host has at hand."""
    if operator not in _CHECKED_AT_ONCE:
        return kernel

    def checked(*args: Any, **kwargs: Any) -> Any:
        ((indices, _, size, ignored),) = bounds.USES[operator](*bind(operator, args, kwargs))
        if not storage.is_at_hand(indices) or indices.is_floating_point():
            return kernel(*args, **kwargs)
        values = storage.to_host(indices).long().numpy()
        values = values if ignored is None else values[values != ignored]
        if (outside := values[(values < 0) | (values >= size)]).size:
            raise InputError(f"{name_of(operator)}: the index {outside[0]} is out of range for a size of {size}")
        with Blame(operator, is_checked=True):
            return kernel(*args, **kwargs)

    return checked


def may_fail(operator: Any, caller: str) -> bool:
    """Whether an index may be out of range, where the operator is a part of the one named `caller`."""
    return Trait.CHECKS_INDICES in traits(operator) and not caller.startswith(_SAFE_OPERATORS)


def complaint_about(name: str) -> str:
    return f"{name}: {_OTHER_FAULTS.get(name, 'an index is out of range')}"


def note(operator: Any, arguments: Sequence[Any], result: Lazy) -> None:
    """Tells the session of an operator whose kernel checks indices, unless those are known to be in range."""
    blame, node = _caller.blame or Blame(operator), torch._C._current_autograd_node()
    is_repeat = type(node).__module__ == "builtins" and type(node).__name__.startswith(_REPEATING_NODES)
    if blame.is_checked or is_repeat or not may_fail(operator, name_of(blame.operator)):
        return
    uses = bounds.uses_of(operator, arguments)
    recorded = [bounds.Use(_value_of(indices), *rest) for indices, *rest in uses or ()]
    session.distrust([result], complaint_about(name_of(blame.operator)), None if uses is None else lambda: recorded)


def _value_of(tensor: torch.Tensor) -> Lazy:
    return storage.read(tensor) if is_on_device(tensor) else session.upload(tensor)


def check_before_backward(outputs: Iterable[Any]) -> None:
    session.check_indices()
    for output in map(torch.func.debug_unwrap, filter(is_on_device, outputs)):
        # A subclass may wrap tensors, or stand for them in a trace, and then has no storage of ours.
        is_plain = not torch._C._dispatch_keys(output).has(torch._C.DispatchKey.Python)
        cell = cell_at(output.untyped_storage().data_ptr()) if is_plain else None
        if cell and cell.value and cell.value.failure:
            raise InputError(cell.value.failure)
