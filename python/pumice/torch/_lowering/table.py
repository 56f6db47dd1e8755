"""The table of lowerings, and what they share.

A lowering takes a `Site` and then every argument of the operator's schema, in order. A `Scalar` may arrive as a
`Number`, and a `SymInt` as a `Symbolic`. Its results are cast to the types that PyTorch gives them. For a case that
it does not cover it raises UnsupportedError.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from pumice import _graph
from pumice._graph import Builder, Value
from pumice._native import DType
from pumice.torch._builder import Number, Operand, Size, native
from pumice.torch._tensors import TORCH

Lowering = TypeVar("Lowering", bound=Callable[..., Any])
Entry = TypeVar("Entry")


class Trait(enum.Flag):
    NONE = 0
    RANDOM = enum.auto()
    CHECKS_INDICES = enum.auto()
    """An index out of range fails the run."""
    PLAIN_NUMBERS = enum.auto()
    """Its numbers decide what is built, so none arrives as a Number."""


class _Table(dict[Any, Entry]):
    """By operator. Those of other libraries are entered by name, since they exist only once those are imported."""

    def __init__(self) -> None:
        self.by_name: dict[str, Entry] = {}

    def __contains__(self, operator: object) -> bool:
        return super().__contains__(operator) or getattr(operator, "_name", None) in self.by_name

    def __missing__(self, operator: Any) -> Entry:
        return self.by_name[operator._name]

    def get(self, operator: Any, default: Any = None) -> Any:
        return self[operator] if operator in self else default  # noqa: SIM401 (this is `get`)


LOWERINGS: _Table[Callable[..., Any]] = _Table()
_TRAITS: _Table[Trait] = _Table()


@dataclass(frozen=True)
class Site:
    """One use of an operator."""

    builder: Builder
    dtype: DType
    """Of its first result."""
    key: Value | None = None
    """Four u32 that decide its random numbers. Without them, each call of the model draws new ones."""
    stream: int = 0
    """Tells apart operators that have no key."""

    @property
    def arithmetic(self) -> DType:
        return DType.i32 if self.dtype is DType.bool else _graph.arithmetic_type(self.dtype)

    def wide(self, operand: Operand) -> Value:
        """In the type that the result is computed in."""
        return self.builder.value(operand, self.arithmetic)

    def uniform(self, shape: Sequence[Size]) -> Value:
        return _graph.random_uniform(self.builder, shape, self.key, self.stream)

    def normal(self, shape: Sequence[Size]) -> Value:
        return _graph.random_normal(self.builder, shape, self.key, self.stream)


def operator_named(name: str) -> Any:
    """For "add.Tensor", "relu" or "prims::iota"."""
    space, _, name = name.rpartition("::")
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, space or "aten"), packet), overload or "default")


def lowers(names: str, trait: Trait = Trait.NONE) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        for operator in map(operator_named, names.split()):
            LOWERINGS[operator] = lowering
            _TRAITS[operator] = trait
        return lowering

    return register


def lowers_foreign(name: str, trait: Trait = Trait.NONE) -> Callable[[Lowering], Lowering]:
    """For an operator such as "torchvision::nms"."""

    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.by_name[name], _TRAITS.by_name[name] = lowering, trait
        return lowering

    return register


class OwnOperator:
    """An operator in the table that PyTorch does not know of.

    Calling it on meta tensors gives the layouts of its results, as with one of PyTorch's.
    """

    namespace = "pumice"

    def __init__(
        self, schema: Any, on_meta: Callable[..., Any], lowering: Callable[..., Any], trait: Trait = Trait.NONE
    ) -> None:
        self._schema = torch._C.parse_schema(schema) if isinstance(schema, str) else schema
        self._on_meta = on_meta
        self.__name__ = self._schema.name.partition("::")[2]
        self.overloadpacket = self
        LOWERINGS[self], _TRAITS[self] = lowering, trait

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._on_meta(*args, **kwargs)

    def __str__(self) -> str:
        return str(self._schema.name)


def traits(operator: Any) -> Trait:
    return _TRAITS.get(operator, Trait.NONE)


@functools.cache
def takes_numbers(operator: Any) -> list[bool]:
    """For each argument in the operator's schema, whether a number may arrive there as a `Number`."""
    return [
        Trait.PLAIN_NUMBERS not in traits(operator)
        and (str(argument.type) in ("Tensor", "number", "Optional[number]") or argument.name == "momentum")
        for argument in operator._schema.arguments
    ]


def is_number(operand: Operand, number: float) -> bool:
    return not isinstance(operand, Value) and operand == number


def scaled(x: Value, factor: Operand) -> Value:
    return x if is_number(factor, 1) else x * x.like(factor)


def axes_of(x: Value, dims: int | Sequence[int] | None) -> list[int]:
    """No dimensions stand for all, and a scalar has none to give."""
    listed = [dims] if isinstance(dims, int) else dims
    return sorted(dim % x.rank for dim in listed) if listed and x.rank else list(range(x.rank))


def along_one_axis(lowering: Callable[..., Any]) -> Callable[..., Any]:
    """For a lowering of (x, dim, ...): it sees a scalar as a vector, and an axis that counts from the start."""

    @functools.wraps(lowering)
    def lower(site: Site, x: Value, dim: int, *rest: Any) -> Any:
        if x.rank > 0:
            return lowering(site, x, dim % x.rank, *rest)
        results = lowering(site, x.reshape([1]), 0, *rest)
        return results.reshape([]) if isinstance(results, Value) else [result.reshape([]) for result in results]

    return lower


def promoted(a: Operand, b: Operand) -> DType:
    """The type in which PyTorch compares two operands."""

    def stand_in(operand: Operand) -> Any:
        if isinstance(operand, Number):
            return 0.0 if operand.is_float else 0
        if isinstance(operand, Value):
            return torch.empty((1,) * min(operand.rank, 1), dtype=TORCH[operand.dtype], device="meta")
        return operand if isinstance(operand, int | float | complex) else 0

    return native(torch.result_type(stand_in(a), stand_in(b)))
