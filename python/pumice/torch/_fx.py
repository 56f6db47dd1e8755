"""Lowers the nodes of a functional FX graph.

Nodes that compute sizes are never run. PyTorch has an expression for each, which is evaluated where it is used.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from pumice.torch import _strides
from pumice.torch._builder import Builder, Size, Symbolic, Value
from pumice.torch._lowering import LOWERINGS, Result, Site, Trait, apply, bind, can_lower, traits
from pumice.torch._tensors import NATIVE, is_dense

aten = torch.ops.aten

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# What the tracing has made sure of already.
_TRACED_CHECKS = (aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default)


def _extreme(plain: Callable[..., int], name: str) -> Callable[[Size, Size], Size]:
    def choose(a: Size, b: Size) -> Size:
        symbolic = a if isinstance(a, Symbolic) else b
        return symbolic.builder.call(name, a, b) if isinstance(symbolic, Symbolic) else plain(a, b)

    return choose


# By the names of their classes in SymPy and PyTorch.
_SIZE_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": _extreme(min, "least_size"),
    "Max": _extreme(max, "greatest_size"),
}


def evaluate(expression: Any, known: Mapping[Any, Any]) -> Any:
    """The value of a SymPy expression, where `known` has numbers or sizes for its parts."""
    if expression in known:
        return known[expression]
    if expression.is_Integer:
        return int(expression)
    name = type(expression).__name__
    if name in _SIZE_OPERATIONS and all(part.is_integer for part in expression.args):
        return functools.reduce(_SIZE_OPERATIONS[name], [evaluate(part, known) for part in expression.args])
    if name == "Pow" and expression.exp.is_Integer and expression.exp > 0:
        return functools.reduce(operator.mul, [evaluate(expression.base, known)] * int(expression.exp))
    exact = {s: int(known[s]) if isinstance(known[s], Symbolic) else known[s] for s in expression.free_symbols}
    number = expression.subs(exact)
    return bool(number) if number.is_Boolean else int(number) if number.is_Integer else float(number)


def resolve(number: Any, known: Mapping[Any, Any]) -> Any:
    return evaluate(number.node.expr, known) if isinstance(number, SYMBOLIC) else number


def example(node: Node) -> Any:
    """What the node gave while it was traced."""
    if node.op == "get_attr":
        return operator.attrgetter(node.target)(node.graph.owning_module)
    return node.meta.get("val")


def is_number(node: Node) -> bool:
    return isinstance(example(node), (*SYMBOLIC, int, float))


def is_idle(node: Node) -> bool:
    """Whether there is nothing to run for it."""
    is_computed = is_number(node) and node.target is not aten._local_scalar_dense.default
    return node.op != "call_function" or is_computed or node.target in _TRACED_CHECKS


def is_random(node: Node) -> bool:
    return Trait.RANDOM in traits(node.target)


def expressions(value: Any) -> Iterator[tuple[Any, int | None]]:
    """Those of a symbolic number, or of a tensor's dimensions, each with its axis."""
    sizes: Iterable[tuple[int | None, Any]] = (
        enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
    )
    return (
        (size.node.expr, axis) for axis, size in sizes if isinstance(size, SYMBOLIC) and size.node.expr.free_symbols
    )


def declared_shape(tensor: torch.Tensor) -> list[int | str]:
    sizes = [size.node.expr if isinstance(size, SYMBOLIC) else size for size in tensor.shape]
    return [str(size) if getattr(size, "free_symbols", None) else int(size) for size in sizes]


def hinted(number: Any) -> Any:
    """The number as it was in the trace. One that only data could tell is given a harmless value."""
    if not isinstance(number, SYMBOLIC):
        return number
    hint = number.node.hint
    return evaluate(number.node.expr, dict.fromkeys(number.node.expr.free_symbols, 8)) if hint is None else hint


def _strided_base(node: Node) -> Node:
    """as_strided reads the memory that its argument is a view of."""
    base = node.args[0]
    while getattr(base.target, "is_view", False) or base.target is operator.getitem:
        if base.target is operator.getitem and not getattr(base.args[0].target, "is_view", False):
            break
        base = base.args[0]
    return base


def operands(node: Node) -> list[Node]:
    """The tensors that lowering the node reads."""
    if node.target is aten.as_strided.default:
        return [_strided_base(node)]
    return [operand for operand in node.all_input_nodes if not is_number(operand)]


def _results(node: Node) -> list[Any]:
    return list(example(node)) if isinstance(example(node), list | tuple) else [example(node)]


def _stand_in(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty([*map(hinted, value.shape)], dtype=value.dtype, device="meta")
    return hinted(value)


def is_lowerable(node: Node) -> bool:
    if node.target is aten.as_strided.default:
        base = example(_strided_base(node))
        is_whole = is_dense([*map(hinted, base.stride())], [*map(hinted, base.shape)]) and not hinted(
            base.storage_offset()
        )
        fits = hinted(base.untyped_storage().nbytes()) == hinted(base.numel()) * base.itemsize
        return (
            is_whole
            and fits
            and base.dtype is example(node).dtype
            and base.dtype in NATIVE
            and hinted(example(node).numel()) > 0
        )
    if node.target not in LOWERINGS:
        return False
    arguments = map_aggregate(map_arg(bind(node.target, node.args, node.kwargs), example), _stand_in)
    return can_lower(node.target, _plain(arguments), [*map(_stand_in, _results(node))])


def _plain(arguments: Any) -> Any:
    return [_plain(item) for item in arguments] if isinstance(arguments, list | tuple) else arguments


def lower(
    builder: Builder, nodes: Iterable[Node], values: dict[Node, Any], known: Mapping[Any, Any], key: Value | None
) -> None:
    """Adds the nodes' results to `values`. `known` has the symbols."""

    def argument(node: Node) -> Any:
        if node.op == "get_attr" and node not in values:
            with torch._subclasses.fake_tensor.unset_fake_temporarily():
                values[node] = builder.constant(example(node))
        return resolve(example(node), known) if is_number(node) else values[node]

    def exact(numbers: Iterable[Any]) -> list[int]:
        return [int(resolve(number, known)) for number in numbers]

    for stream, node in enumerate(nodes):
        builder.call("name_nodes", node.name)
        if node.target is operator.getitem:
            values[node] = values[node.args[0]][node.args[1]]
        elif node.target is aten.as_strided.default:
            base, part = example(_strided_base(node)), example(node)
            layouts = map(exact, (base.shape, base.stride(), part.shape, part.stride()))
            view = _strides.view_of(*layouts, *exact([part.storage_offset()]))  # type: ignore[arg-type]
            values[node] = _strides.read(Site(builder, part.dtype), argument(_strided_base(node)), view)
        else:
            arguments = _plain(map_arg(bind(node.target, node.args, node.kwargs), argument))
            made = apply(builder, node.target, arguments, [*map(Result.like, _results(node))], key, stream)
            values[node] = made if isinstance(example(node), list | tuple) else made[0]
