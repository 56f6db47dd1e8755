"""Immutable values, and the recorded calls that will compute them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from pumice import _native
from pumice.torch._lowering import Result
from pumice.torch._strides import Extent


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Lazy:
    """A row-major tensor. It is a result of `call` until that has run, and then `array`, `host` or both.

    If it depends on an index that was out of range, it has only a `failure`, which says so.
    """

    __slots__ = ("__weakref__", "array", "call", "dtype", "failure", "host", "index", "shape")

    def __init__(
        self, dtype: torch.dtype, shape: tuple[int, ...], call: RecordedCall | None = None, index: int = 0
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        self.call = call
        self.index = index
        self.array: _native.Array | None = None
        self.host: torch.Tensor | None = None
        self.failure: str | None = None


@dataclass(frozen=True)
class Placeholder:
    """In a form's arguments, stands for the next of the call's "tensor"s, "size"s or "number"s."""

    kind: str


TENSOR, SIZE, NUMBER = Placeholder("tensor"), Placeholder("size"), Placeholder("number")


def is_variable(size: int) -> bool:
    """0 and 1 change what an operator does, and a huge bound stands for the end."""
    return 1 < size < 2**31


def pattern_of(shape: Sequence[int]) -> tuple[int | None, ...]:
    return tuple([None if size > 1 else size for size in shape])


@dataclass(frozen=True, eq=False)
class Form:
    """A call without its tensors, sizes and numbers. Equal forms are one object."""

    operator: Any
    arguments: tuple[Any, ...]
    results: tuple[Result | None, ...]
    number_dtype: torch.dtype
    prefers_constants: bool
    """Its numbers are compiled in, until they are seen to change."""


class Signature:
    """A form with its sizes."""

    __slots__ = ("form", "layouts", "result_bytes", "sizes")

    def __init__(
        self,
        operator: Any,
        arguments: Sequence[Any],
        layouts: Sequence[Layout | None],
        number_dtype: torch.dtype = torch.float32,
        prefers_constants: bool = False,
    ) -> None:
        """`arguments` has placeholders for tensors and numbers already. Each Extent in it becomes a size."""
        sizes: list[int] = []

        def without_sizes(argument: Any) -> Any:
            if isinstance(argument, list | tuple):
                return rebuilt(argument, [*map(without_sizes, argument)])
            if type(argument) is Extent and is_variable(argument):
                sizes.append(int(argument))
                return SIZE
            return int(argument) if type(argument) is Extent else argument

        template = without_sizes(arguments)
        results = tuple(layout and Result(layout.dtype, layout.shape == (0,)) for layout in layouts)
        patterns = tuple(layout and pattern_of(layout.shape) for layout in layouts)
        # The text tells apart what compares equal, such as 1 and 1.0, and joins what does not: NaN and NaN.
        self.form = _forms(operator, repr(template), results, patterns, number_dtype, prefers_constants).setdefault(
            None, Form(operator, template, results, number_dtype, prefers_constants)
        )
        self.sizes = tuple(sizes)
        self.layouts = tuple(layouts)
        self.result_bytes = sum(
            torch.Size(layout.shape).numel() * layout.dtype.itemsize for layout in layouts if layout
        )


@functools.lru_cache(maxsize=1 << 14)
def _forms(*identity: Any) -> dict[None, Form]:
    return {}


def rebuilt(sequence: Any, items: list[Any]) -> Any:
    return type(sequence)(*items) if hasattr(sequence, "_fields") else tuple(items)


_serials = itertools.count()


class RecordedCall:
    __slots__ = ("inputs", "numbers", "serial", "signature")

    def __init__(self, signature: Signature, inputs: Sequence[Lazy], numbers: Sequence[float]) -> None:
        self.signature = signature
        self.inputs = inputs
        self.numbers = numbers
        self.serial = next(_serials)
