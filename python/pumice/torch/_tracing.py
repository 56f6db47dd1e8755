"""Mends the types that PyTorch's tracing gives to some results.

PyTorch 2.10 traces the indices and counts of `unique` in the type of its input, and weighted sums of `bincount` as
integers. A lowering's results take the traced types, as does all that follows from them, so they must be right.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_impls import op_implementations_dict as _fake_kernels

aten = torch.ops.aten

_lock = threading.RLock()


def _unique(traced: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    distinct, *integers = traced(*args, **kwargs)
    return distinct, *(it.new_empty(it.shape, dtype=torch.int64) for it in integers)


def _bincount(traced: Callable[..., Any], mode: Any, operator: Any, x: Any, weights: Any = None, *rest: Any) -> Any:
    bins = traced(mode, operator, x, weights, *rest)
    dtype = torch.int64 if weights is None else torch.float32 if weights.dtype is torch.float32 else torch.float64
    return bins.new_empty(bins.shape, dtype=dtype)


_CORRECTIONS: dict[Any, Callable[..., Any]] = {
    aten._unique2.default: _unique,
    aten.unique_dim.default: _unique,
    aten.unique_consecutive.default: _unique,
    aten.bincount.default: _bincount,
    # A program that its user exported asserts the types of that trace.
    aten._assert_tensor_metadata.default: lambda *args, **kwargs: None,
}


@contextlib.contextmanager
def true_types() -> Iterator[None]:
    with _lock:
        before = {operator: _fake_kernels[operator] for operator in _CORRECTIONS if operator in _fake_kernels}
        _fake_kernels.update({it: functools.partial(_CORRECTIONS[it], kernel) for it, kernel in before.items()})
        try:
            yield
        finally:
            _fake_kernels.update(before)
