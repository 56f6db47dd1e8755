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
from pumice.torch import _fx
from pumice.torch._builder import Builder, Size, Symbolic, Value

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
_ON_VALUES: dict[Any, Callable[..., Value]] = {
    **{it: it for it in (operator.add, operator.sub, operator.mul, operator.and_, operator.or_)},
    **{it: it for it in (operator.lt, operator.le, operator.gt, operator.ge)},
    operator.eq: Value.equals,
    operator.ne: lambda a, b: ~a.equals(b),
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
                    for low, high in self._as_bounds(a, relation, b):
                        self._builder.require_at_most(low, high, complaint)
                    return
                holds = _ON_NUMBERS[type(relation)](_beside(a, b), _beside(b, a))
            case _:
                holds = self._evaluate(condition)
        self._builder.require_at_most(1, int(bool(holds)), complaint)

    def _as_bounds(self, a: Size, relation: ast.cmpop, b: Size) -> list[tuple[Size, Size]]:
        match relation:
            case ast.Eq():
                return [(a, b), (b, a)]
            case ast.NotEq():
                return [(1, _fx.greatest(a - b, b - a))]
            case ast.Lt() | ast.LtE():
                return [(a + int(isinstance(relation, ast.Lt)), b)]
        return [(b + int(isinstance(relation, ast.Gt)), a)]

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
                return functools.reduce(_fx.least if name == "min" else _fx.greatest, map(self._evaluate, parts))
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


def assert_before(result: Value, assertion: Node, values: Mapping[Node, Any], known: Mapping[Any, Any]) -> Value:
    """The result, which now cannot be computed unless the assertion holds."""
    builder = result.builder

    def value_of(operand: Any) -> Value:
        if not isinstance(operand, Node):
            return builder.value(operand, torch.float64 if isinstance(operand, float) else torch.int64)
        if operand in values:
            value: Value = values[operand].reshape([])
            return value
        if operand.target is aten._local_scalar_dense.default:
            return value_of(operand.args[0])
        if operand.target in _ON_VALUES:
            parts = [*map(value_of, operand.args)]
            dtype = torch.float64 if any(it.dtype.is_floating_point for it in parts) else torch.int64
            return _ON_VALUES[operand.target](*(it.to(dtype) for it in parts))
        if all(it.free_symbols <= known.keys() for it, _ in _fx.expressions(_fx.example(operand))):
            return value_of(_fx.resolve(_fx.example(operand), known))
        raise UnsupportedError(f"the program has an assertion with {operand.target}, which cannot be lowered")

    holds = value_of(assertion.args[0]).to(torch.bool)
    # An index out of range is the one way in which a graph can fail.
    builder.call("name_nodes", f"assertion: {assertion.args[-1]}")
    zero = builder.iota(1).call("gather", (~holds).to(torch.int32), 0)
    return zero.equals(0).select(result, 0)
