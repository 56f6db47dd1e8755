"""What an exported program assumes of its inputs, as checks in the graph: guards on sizes, and assertions on values."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from pumice._errors import ModelError, UnsupportedError
from pumice._graph import Builder, Symbolic, Value, greatest, is_at_most, least
from pumice._native import DType
from pumice.torch._builder import Size, only_if, read_size
from pumice.torch._fx_lowering import FxLowering

aten = torch.ops.aten

ASSERTIONS = (aten._assert_async.default, aten._assert_async.msg, aten._assert_scalar.default)

Path = tuple[Any, ...]
"""The keys that lead from a call's arguments to a tensor."""

_ON_SIZES: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
}
# These need the sizes themselves, so a guard that has one is compiled for each call's.
_ON_NUMBERS: dict[type, Callable[..., Any]] = {
    ast.Div: operator.truediv,
    ast.Not: operator.not_,
    ast.And: lambda *parts: all(parts),
    ast.Or: lambda *parts: any(parts),
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
# Each comparison of two sizes as pairs, in which the first is at most the second.
_BOUNDS: dict[Any, Callable[[Size, Size], list[tuple[Size, Size]]]] = {
    operator.eq: lambda a, b: [(a, b), (b, a)],
    operator.ne: lambda a, b: [(1, greatest(a - b, b - a))],
    operator.lt: lambda a, b: [(a + 1, b)],
    operator.le: lambda a, b: [(a, b)],
    operator.gt: lambda a, b: [(b + 1, a)],
    operator.ge: lambda a, b: [(b, a)],
}


class Guards:
    """PyTorch keeps guards as Python text, such as "L['x'].size()[0] % 2 == 0". It is read here, and never run."""

    def __init__(self, builder: Builder, shapes: Mapping[Path, Sequence[Size]]) -> None:
        self._builder = builder
        self._shapes = shapes

    def require(self, guard: str) -> None:
        self._require(ast.parse(guard, mode="eval").body, f"the program was exported for sizes with {guard}")

    def _require(self, condition: ast.expr, complaint: str) -> None:
        match condition:
            case ast.BoolOp(ast.And(), parts):
                for part in parts:
                    self._require(part, complaint)
                return
            case ast.Compare(left, [relation], [right]):
                a, b = self._evaluate(left), self._evaluate(right)
                if all(isinstance(it, Symbolic) or (type(it) is int and abs(it) < 2**31) for it in (a, b)):
                    for low, high in _BOUNDS[_ON_NUMBERS[type(relation)]](a, b):
                        self._builder.require_at_most(low, high, complaint)
                    return
                holds = _ON_NUMBERS[type(relation)](_beside(a, b), _beside(b, a))
            case _:
                holds = self._evaluate(condition)
        self._builder.require_at_most(1, int(bool(holds)), complaint)

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Subscript(ast.Call(ast.Attribute(tensor, "size"), []), ast.Constant(int() as axis)):
                return self._shape_at(_path_of(tensor))[axis]
            case ast.BinOp(left, operation, right) | ast.Compare(left, [operation], [right]):
                return self._apply(operation, [left, right], node)
            case ast.UnaryOp(operation, operand):
                return self._apply(operation, [operand], node)
            case ast.BoolOp(operation, parts):
                return self._apply(operation, parts, node)
            case ast.Call(ast.Name("min" | "max" as name), parts):
                return functools.reduce(least if name == "min" else greatest, map(self._evaluate, parts))
        raise _unreadable(node)

    def _apply(self, operation: ast.AST, operands: Sequence[ast.expr], whole: ast.expr) -> Any:
        numbers = [*map(self._evaluate, operands)]
        if type(operation) in _ON_SIZES and not any(isinstance(number, float) for number in numbers):
            return _ON_SIZES[type(operation)](*numbers)
        if function := (_ON_SIZES | _ON_NUMBERS).get(type(operation)):
            return function(*map(_exact, numbers))
        raise _unreadable(whole)

    def _shape_at(self, path: Path) -> Sequence[Size]:
        # A guard names `*args` and `**kwargs` themselves, where the program's signature has their members.
        for spelling in (path, ("_".join(map(str, path[:2])), *path[2:]), path[1:]):
            if spelling in self._shapes:
                return self._shapes[spelling]
        raise ModelError(f"a guard of the program names {path}, which is none of its inputs")


def _path_of(node: ast.expr) -> Path:
    match node:
        case ast.Name("L"):
            return ()
        case ast.Subscript(owner, ast.Constant(key)) | ast.Attribute(owner, key):
            return (*_path_of(owner), key)
    raise _unreadable(node)


def _unreadable(node: ast.expr) -> UnsupportedError:
    return UnsupportedError(f"the program has a guard with {ast.unparse(node)}; export it with fixed sizes")


def _exact(number: Any) -> Any:
    return int(number) if isinstance(number, Symbolic) else number


def _beside(number: Any, other: Any) -> Any:
    """No size comes near an integer beyond 32 bits, such as stands for the end of a slice, so any compares alike."""
    return 0 if isinstance(number, Symbolic) and type(other) is int else _exact(number)


def check_assertion(lowering: FxLowering, assertion: Node, results: list[Value]) -> None:
    """Makes the run fail unless the assertion holds: by a guard if it compares sizes, and else through a result."""
    builder, condition, complaint = lowering.builder, assertion.args[0], f"assertion: {assertion.args[-1]}"
    builder.set_node_name(complaint)
    if isinstance(condition, Node) and condition.target in _BOUNDS:
        sides: list[Any] = [*map(lowering.number, condition.args)]
        if all(isinstance(it, Symbolic) or (type(it) is int and abs(it) < 2**62) for it in sides):
            for low, high in _BOUNDS[condition.target](*sides):
                builder.require_at_most(low, high, complaint)
            return
    holds = builder.value(lowering.number(condition), DType.bool)
    for place, result in enumerate(results):
        if is_at_most(1, result.count):  # an empty result would never look at the check
            results[place] = only_if(holds, result)
            return
    builder.require_at_most(1, read_size(holds.to(DType.i32)), complaint)
