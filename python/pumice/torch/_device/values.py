"""What is known of a call before it runs. The values and the calls themselves are in `pumice._lazy`."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from pumice import _lazy
from pumice._lazy import Kind, Lazy
from pumice.torch import _strides, _tensors
from pumice.torch._device.runs import Overwritten
from pumice.torch._lowering import Result
from pumice.torch._strides import Extent

__all__ = ["NUMBER", "SIZE", "TENSOR", "Form", "Layout", "Lazy", "Placeholder", "Signature", "rebuilt"]

_KINDS = {
    _strides.read: Kind.view,
    Overwritten: Kind.view,  # it takes no memory of its own
    torch.ops.aten.bmm.default: Kind.batched_matmul,
    torch.ops.aten.convolution.default: Kind.convolution,
    torch.ops.aten.convolution_backward.default: Kind.convolution,
}
_OTHER_TYPES = """
    complex32 complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
    float4_e2m1fn_x2
"""


def connect_to_pytorch() -> None:
    dtypes = [*_tensors.NATIVE, *(getattr(torch, name) for name in _OTHER_TYPES.split())]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that complex32 is experimental
        samples = [(torch.empty(1, dtype=dtype, device="cpu"), _tensors.NATIVE.get(dtype)) for dtype in dtypes]
    _lazy.connect_to_pytorch(torch.Tensor, samples)


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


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


_forms: weakref.WeakValueDictionary[tuple[Any, ...], Form] = weakref.WeakValueDictionary()


class Signature(_lazy.Signature):
    """A form with its sizes."""

    __slots__ = ("layouts",)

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
        identity = operator, repr(template), results, patterns, number_dtype, prefers_constants
        form = _forms.setdefault(identity, Form(operator, template, results, number_dtype, prefers_constants))
        self.layouts = tuple(layouts)
        super().__init__(form, sizes, self.layouts, _KINDS.get(operator, Kind.other))


def rebuilt(sequence: Any, items: list[Any]) -> Any:
    return type(sequence)(*items) if hasattr(sequence, "_fields") else tuple(items)
