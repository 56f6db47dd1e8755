"""Applying a lowering, and finding out beforehand whether it covers a case."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from pumice import _graph
from pumice._errors import ModelError, UnsupportedError
from pumice._graph import Builder, Symbolic, Value
from pumice.torch._builder import native
from pumice.torch._lowering.table import LOWERINGS, Site

_logger = logging.getLogger("pumice")


class Result(NamedTuple):
    """What PyTorch says of one result."""

    dtype: torch.dtype
    is_unused: bool
    """An empty vector, which some operators give in place of a result that they have no use for."""

    @staticmethod
    def like(tensor: torch.Tensor | None) -> Result | None:
        if tensor is None:
            return None
        if tensor.is_complex():
            return Result(tensor.dtype.to_real(), False)
        return Result(tensor.dtype, tensor.dim() == 1 and type(tensor.shape[0]) is int and tensor.shape[0] == 0)


@functools.cache
def _defaults(operator: Any) -> list[tuple[str, Any]]:
    return [(argument.name, argument.default_value) for argument in operator._schema.arguments]


def bind(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Every argument of the operator's schema, in order."""
    return [*args, *[kwargs.get(name, default) for name, default in _defaults(operator)[len(args) :]]]


def apply(
    builder: Builder,
    operator: Any,
    arguments: Sequence[Any],
    results: Sequence[Result | None],
    key: Value | None = None,
    stream: int = 0,
) -> list[Value | None]:
    """Lowers an operator of the table, or a function that has the form of a lowering."""
    dtype = next((result.dtype for result in results if result), torch.float32)
    made = LOWERINGS.get(operator, operator)(Site(builder, native(dtype), key, stream), *arguments)
    values = [made] if isinstance(made, Value) else made
    return [_conform(builder, value, result) for value, result in zip(values, results, strict=True)]


def _conform(builder: Builder, value: Value | None, result: Result | None) -> Value | None:
    if value is None or result is None:
        return None
    return builder.full([0], 0, native(result.dtype)) if result.is_unused else value.to(native(result.dtype))


def _may_have_shape(value: Value, shape: Sequence[int]) -> bool:
    """In a trial, a size is symbolic only if data decides it."""
    pairs = zip(value.shape, shape, strict=False)
    return value.rank == len(shape) and all(size == wanted or isinstance(size, Symbolic) for size, wanted in pairs)


def can_lower(operator: Any, arguments: Sequence[Any], results: Sequence[torch.Tensor | None]) -> bool:
    """Whether the lowering gives results of these shapes. Only the types and shapes of the tensors are read."""

    def build(builder: Builder) -> None:
        values = pytree.tree_map_only(torch.Tensor, lambda x: builder.parameter(native(x.dtype), x.shape), arguments)
        made = apply(builder, operator, values, [*map(Result.like, results)])
        for value, result in zip(made, results, strict=True):
            if value is not None and result is not None and not _may_have_shape(value, result.shape):
                raise ModelError(f"a result would have the shape {value.shape}, not {tuple(result.shape)}")

    try:
        for result in results:
            native(torch.float32 if result is None else result.dtype)
        _graph.rehearse(build)
    except (ModelError, UnsupportedError) as error:
        _logger.debug("%s cannot be lowered: %s", operator, error)
        return False
    return True
