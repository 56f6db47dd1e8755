"""Lowers the nodes of a functional FX graph.

Nodes that compute sizes are never run. PyTorch has an expression for each, which is evaluated where it is used. A size
that data decides is a symbol there too, and gets its meaning from the first result that has it.

What `.item()` gives stays on the device for as long as it can. The host reads it only if it is used as a size.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from pumice import _graph
from pumice._errors import UnsupportedError
from pumice._graph import Builder, Value
from pumice._native import DType
from pumice.torch import _fx, _strides
from pumice.torch._builder import Number, Operand, Size, constant, native, read_size
from pumice.torch._lowering import Result, Site, Trait, apply, bind, takes_numbers, traits

aten = torch.ops.aten

_ON_SIZES: dict[Any, Callable[..., Size]] = {
    **{it: it for it in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.neg)},
    torch.sym_min: _graph.least,
    torch.sym_max: _graph.greatest,
}
_ON_VALUES: dict[Any, Callable[..., Value]] = {
    **{it: it for it in (operator.add, operator.sub, operator.mul, operator.neg, operator.and_, operator.or_)},
    **{it: it for it in (operator.lt, operator.le, operator.gt, operator.ge)},
    operator.eq: Value.equals,
    operator.ne: lambda a, b: ~a.equals(b),
    operator.truediv: lambda a, b: a.to(DType.f64) / b.to(DType.f64),
    operator.floordiv: lambda a, b: (a - _graph.floor_mod(a, b)) / b,
    operator.mod: _graph.floor_mod,
    torch.sym_min: Value.minimum,
    torch.sym_max: Value.maximum,
    torch.sym_not: lambda a: a.equals(0),
    torch.sym_float: lambda a: a.to(DType.f64),
}


def _name_of(node: Node) -> str:
    """An error about an index should name what the user called, and not only what that was decomposed into."""
    if Trait.CHECKS_INDICES in traits(node.target):
        called = (node.meta.get("source_fn_stack") or [(None, node.meta.get("original_aten"))])[-1][1]
        if (name := getattr(called, "__name__", called)) not in (None, node.name):
            return f"{node.name} in {name}"
    return str(node.name)


class FxLowering:
    """Adds nodes' results to `values`, and the sizes that data decides to `known`, which has the symbols."""

    def __init__(self, builder: Builder, values: dict[Node, Any], known: dict[Any, Any]) -> None:
        self.builder = builder
        self._values = values
        self._known = known
        self._data_symbols: set[Any] = set()
        """Those that arise in this graph."""
        self._unread_items: dict[Any, Node] = {}
        self._read_items: dict[Node, Size] = {}

    def lower(self, nodes: Iterable[Node], keys: Value | None = None) -> None:
        """`keys` has a row for each random node."""
        rows = itertools.count()
        for place, node in enumerate(nodes):
            self.builder.set_node_name(_name_of(node))
            if node.target is operator.getitem:
                self._values[node] = self._values[node.args[0]][node.args[1]]
            elif node.target is aten._local_scalar_dense.default:
                self._values[node] = self._tensor(node.args[0]).reshape([])
            elif node.target is aten.as_strided.default:
                self._values[node] = self._strided_view(node)
            else:
                key = keys.narrow(0, next(rows), 1).reshape([4]) if keys is not None and _fx.is_random(node) else None
                results = [*map(Result.like, _fx.results(node))]
                made = apply(
                    self.builder,
                    _fx.operator_of(node),
                    self._arguments(node),
                    results,
                    key,
                    place if key is None else 0,
                )
                self._values[node] = made if isinstance(_fx.example(node), list | tuple) else made[0]
            self._note_symbols(node)

    def number(self, operand: Any) -> Operand:
        """A number, or a tensor of one element, with no further wait for the device.

        This follows the nodes and not PyTorch's expressions, which take the program's assertions for granted.
        """
        if not isinstance(operand, Node):
            return operand
        if operand in self._read_items:
            return self._read_items[operand]
        if operand in self._values:
            return self._values[operand].reshape([])
        if operand.target is aten.sym_size.int and operand.args[0] in self._values:
            return self._values[operand.args[0]].shape[operand.args[1]]
        if operand.target not in _ON_VALUES:
            return self._on_host(_fx.example(operand))
        parts = [*map(self.number, operand.args)]
        if operand.target in _ON_SIZES and all(isinstance(part, Size) for part in parts):
            return _ON_SIZES[operand.target](*parts)
        has_float = any(part.is_float if isinstance(part, Value) else isinstance(part, float) for part in parts)
        dtype = DType.f64 if has_float else DType.i64
        return _ON_VALUES[operand.target](*(self.builder.value(part, dtype) for part in parts))

    def _tensor(self, node: Node) -> Any:
        if node.op == "get_attr" and node not in self._values:
            with torch._subclasses.fake_tensor.unset_fake_temporarily():
                self._values[node] = constant(self.builder, _fx.example(node))
        return self._values[node]

    def _arguments(self, node: Node) -> list[Any]:
        def plain(operand: Node) -> Any:
            return self._on_host(_fx.example(operand)) if _fx.is_number(operand) else self._tensor(operand)

        def as_late_as_possible(operand: Node) -> Any:
            if not _fx.is_number(operand) or self._data_symbols.isdisjoint(_fx.data_symbols(operand)):
                return plain(operand)
            number = self.number(operand)
            return Number(number) if isinstance(number, Value) else number

        given = zip(bind(node.target, node.args, node.kwargs), takes_numbers(node.target), strict=True)
        return [_fx.as_lists(map_arg(it, as_late_as_possible if is_number else plain)) for it, is_number in given]

    def _strided_view(self, node: Node) -> Value:
        def exact(numbers: Iterable[Any]) -> list[int]:
            return [int(self._on_host(number)) for number in numbers]

        base, part = _fx.example(_fx.base_of(node)), _fx.example(node)
        (offset,) = exact([part.storage_offset()])
        view = _strides.view_of(
            exact(base.shape), exact(base.stride()), exact(part.shape), exact(part.stride()), offset
        )
        return _strides.read(Site(self.builder, native(part.dtype)), self._tensor(_fx.base_of(node)), view)

    def _note_symbols(self, node: Node) -> None:
        for expression, axis in _fx.expressions(_fx.example(node)):
            unknown = set(filter(_fx.is_data_symbol, expression.free_symbols)) - self._known.keys() - self._data_symbols
            if len(unknown) != 1 or expression in self._known:
                continue
            self._data_symbols |= unknown
            if axis is None:
                self._unread_items[unknown.pop()] = node
            else:
                _fx.solve(expression, self._values[node].shape[axis], self._known)

    def _on_host(self, number: Any) -> Any:
        """The number as a size or a constant, for which the items in it are read."""
        for expression, _ in _fx.expressions(number):
            for symbol in [it for it in self._unread_items if it in expression.free_symbols]:
                self._read_item(symbol)
        return _fx.resolve(number, self._known)

    def _read_item(self, symbol: Any) -> None:
        node = self._unread_items.pop(symbol)
        traced = _fx.example(node).node
        if not isinstance(_fx.example(node), torch.SymInt):
            raise UnsupportedError(f"{node.name} takes a float or a bool from a tensor, where a constant is needed")
        item = self._values[node].to(DType.i64)
        if traced.shape_env.bound_sympy(traced.expr).lower >= 0:
            self._read_items[node] = read_size(item)
        else:  # what is read is never negative
            self._read_items[node] = read_size(item.maximum(0)) - read_size((-item).maximum(0))
        _fx.solve(traced.expr, self._read_items[node], self._known)
