"""The ranges in which operators need their indices to lie, and a lowering that finds those that do not."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from pumice._graph import Builder, Combine, Value
from pumice._native import DType
from pumice.torch._device.values import TENSOR, Layout, Lazy, Signature
from pumice.torch._lowering import Site
from pumice.torch._lowering.table import operator_named
from pumice.torch._strides import Extent


class Use(NamedTuple):
    """Indices that must lie from 0 to below `size`, or else be `ignored`."""

    indices: Any
    may_count_from_end: bool
    size: Any
    ignored: int | None = None


def _along(x: Any, dim: int, indices: Any, *_: Any) -> list[Use]:
    return [Use(indices, False, x.shape[dim] if x.shape else 1)]


def _labels(scores: Any, labels: Any, _weights: Any, _reduction: int, ignored: int) -> list[Use]:
    return [Use(labels, False, scores.shape[min(len(scores.shape) - 1, 1)], ignored)]


def _advanced(x: Any, indices: Sequence[Any], *_: Any) -> list[Use]:
    return [Use(index, True, size) for index, size in zip(indices, x.shape, strict=False) if index is not None]


_USES_BY_NAMES: dict[str, Callable[..., list[Use]]] = {
    "embedding": lambda table, indices, *_: _along(table, 0, indices),
    "nll_loss_forward nll_loss2d_forward": _labels,
    "index.Tensor index_put": _advanced,
    "gather index_add index_copy index_select scatter.src scatter.value scatter_add scatter_reduce.two": _along,
}
USES = {operator_named(name): uses for names, uses in _USES_BY_NAMES.items() for name in names.split()}
"""Each takes the operator's arguments, of whose tensors it reads only the shapes."""


def uses_of(operator: Any, arguments: Sequence[Any]) -> list[Use] | None:
    """All that can make the operator fail, or nothing if that is not known. Masks are no indices."""
    uses = USES[operator](*arguments) if operator in USES else None
    return None if uses is None or any(it.indices.dtype not in (torch.int32, torch.int64) for it in uses) else uses


def any_stray(builder: Builder, uses: Iterable[Use]) -> Value:
    """An i32 scalar that is 1 if any index is out of its range, and otherwise 0."""
    found = builder.full([], 0, DType.i32)
    for given, may_count_from_end, size, ignored in uses:
        if given.count == 0:
            continue
        indices = given.flat().to(DType.i64)
        is_stray = (indices < (-size if may_count_from_end else 0)) | (indices >= size)
        is_stray = is_stray if ignored is None else is_stray & ~indices.equals(ignored)
        found = found.maximum(is_stray.to(DType.i32).reduce(Combine.max, [0]).reshape([]))
    return found


def _lower_check(site: Site, uses: Sequence[Use]) -> Value:
    return any_stray(site.builder, uses)


@functools.lru_cache(maxsize=1 << 10)
def _check_of(ranges: tuple[tuple[bool, int, int | None], ...]) -> Signature:
    uses = [Use(TENSOR, may_count_from_end, Extent(size), ignored) for may_count_from_end, size, ignored in ranges]
    return Signature(_lower_check, [uses], [Layout(torch.int32, (), ())])


def check_of(uses: Iterable[Use]) -> tuple[Signature, list[Lazy]]:
    """The call of `any_stray` for uses of recorded values."""
    distinct = dict.fromkeys(uses)
    return _check_of(tuple([use[1:] for use in distinct])), [use.indices for use in distinct]
