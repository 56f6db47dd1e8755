"""What PyTorch's lowerings add to the builder in `pumice._graph`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

import torch

from pumice import _graph
from pumice._errors import UnsupportedError
from pumice._graph import Builder, Symbolic, Value
from pumice._native import DType
from pumice.torch import _tensors

Size: TypeAlias = int | Symbolic
Operand: TypeAlias = Value | Symbolic | bool | int | float


class Number(Value):
    """A Python number that is not known until the graph runs. Like one, it yields to tensors in type promotion."""


def native(dtype: torch.dtype) -> DType:
    if dtype not in _tensors.NATIVE:
        raise UnsupportedError(f"tensors of {dtype} are not supported")
    return _tensors.NATIVE[dtype]


def constant(builder: Builder, tensor: torch.Tensor) -> Value:
    tensor = _tensors.as_reals(tensor)
    return builder.constant(_tensors.elements(tensor), native(tensor.dtype))


def product(sizes: Sequence[Size]) -> Size:
    return math.prod(sizes)


def read_size(count: Value) -> Size:
    """An integer scalar as a size, for which the host waits. A negative one fails the run."""
    # The builder would read the terms of a sum, which may rightly be negative. It does not look inside a maximum.
    (size,) = count.builder.read_sizes(count.maximum(-1))
    return size


def only_if(holds: Value, result: Value) -> Value:
    """The result, but the run fails unless the bool scalar holds. An index out of range is how a graph can fail."""
    zero = _graph.gather(result.builder.iota(1), (~holds).to(DType.i32), 0)
    return zero.equals(0).select(result, 0)
