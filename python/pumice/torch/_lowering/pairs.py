"""Complex tensors as pairs of reals.

In a graph and on the device, a complex tensor is held as its `torch.view_as_real`. An operator that takes or gives one
is replaced by an operator on those pairs, which takes them apart for a rule of this table and joins its results again.
Between two such operators, the compiler cancels the joining against the taking apart.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from pumice import _graph
from pumice._graph import Value
from pumice.torch._builder import Operand
from pumice.torch._lowering.table import Lowering, OwnOperator, Site, operator_named, traits

COMPLEX_LOWERINGS: dict[Any, Callable[..., Any]] = {}
"""Like other lowerings, but with a `Complex` for each complex tensor. The site's type is that of the parts."""
_GIVING_REALS: set[Any] = set()
_Marks = tuple["bool | _Marks", ...]
"""Which arguments, or items of a list of them, are complex tensors."""


class Complex(NamedTuple):
    """Its two parts have one shape and type."""

    real: Value
    imaginary: Value

    @staticmethod
    def from_pairs(pairs: Value) -> Complex:
        return Complex(*(pairs.narrow(-1, part, 1).without([pairs.rank - 1]) for part in (0, 1)))

    def pairs(self) -> Value:
        return _graph.concat([part.along(0, part.rank + 1) for part in self], -1)

    def map(self, function: Callable[[Value], Value]) -> Complex:
        return Complex(function(self.real), function(self.imaginary))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imaginary)


ComplexOperand = Complex | complex | Operand


def lowers_complex(names: str, gives_reals: bool = False) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        operators = [*map(operator_named, names.split())]
        COMPLEX_LOWERINGS.update(dict.fromkeys(operators, lowering))
        _GIVING_REALS.update(operators if gives_reals else ())
        return lowering

    return register


def is_complex(value: Any) -> bool:
    """Whether it is a complex tensor, number or type, or a list with one."""
    if isinstance(value, list | tuple):
        return any(map(is_complex, value))
    if isinstance(value, torch.Tensor):
        return value.is_complex()
    return isinstance(value, complex) or (isinstance(value, torch.dtype) and value.is_complex)


def gives_complex(operator: Any, arguments: Sequence[Any]) -> bool:
    """For a use of an operator of `COMPLEX_LOWERINGS` that involves complex numbers."""
    asks_for_reals = any(isinstance(it, torch.dtype) and not it.is_complex for it in arguments)
    return operator not in _GIVING_REALS and not asks_for_reals


def _marks_of(arguments: Sequence[Any]) -> _Marks:
    def mark(it: Any) -> bool | _Marks:
        if isinstance(it, list | tuple):
            return is_complex(it) and _marks_of(it)
        return isinstance(it, torch.Tensor) and it.is_complex()

    return tuple(map(mark, arguments))


def _map_marked(function: Callable[[Any], Any], arguments: Sequence[Any], marks: _Marks) -> list[Any]:
    return [
        _map_marked(function, it, mark) if isinstance(mark, tuple) else function(it) if mark else it
        for it, mark in zip(arguments, marks, strict=True)
    ]


def map_complex(function: Callable[[torch.Tensor], Any], values: Sequence[Any]) -> list[Any]:
    """Replaces the complex tensors among the values, and in lists of them."""
    return _map_marked(function, values, _marks_of(values))


def on_pairs(operator: Any, arguments: Sequence[Any]) -> OwnOperator:
    """What stands for an operator of `COMPLEX_LOWERINGS`, where every argument in its schema is like these."""
    return _on_pairs(operator, _marks_of(arguments))


@functools.cache
def _on_pairs(operator: Any, marks: _Marks) -> OwnOperator:
    def on_meta(*args: Any, **kwargs: Any) -> Any:
        made = operator(*_map_marked(torch.view_as_complex, args, marks[: len(args)]), **kwargs)
        return map_complex(torch.view_as_real, [made])[0]

    def lower(site: Site, *arguments: Any) -> list[Value]:
        made = COMPLEX_LOWERINGS[operator](site, *_map_marked(Complex.from_pairs, arguments, marks))
        results = [made] if isinstance(made, Complex | Value) else made
        return [it.pairs() if isinstance(it, Complex) else it for it in results]

    return OwnOperator(operator._schema, on_meta, lower, traits(operator))
