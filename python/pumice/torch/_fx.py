"""Lowers the nodes of a functional FX graph.

Nodes that compute sizes are never run. PyTorch has an expression for each, which is evaluated where it is used.
"""

from __future__ import annotations

import functools
import itertools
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


least, greatest = _extreme(min, "least_size"), _extreme(max, "greatest_size")

# By the names of their classes in SymPy and PyTorch.
_SIZE_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": least,
    "Max": greatest,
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


def layout(node: Node) -> tuple[list[int], list[int]]:
    """The strides and the shape of its tensor, as they were in the trace."""
    return [*map(hinted, example(node).stride())], [*map(hinted, example(node).shape)]


def has_dense_layout(node: Node) -> bool:
    return is_dense(*layout(node))


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return node.target is aten._unsafe_view.default or getattr(node.target, "is_view", False)


def depends_on_strides(node: Node) -> bool:
    """Whether its result depends on how its first operand lies in memory, and not only on the elements."""
    return node.op == "call_function" and (is_view(node) or node.target.__name__.startswith("as_strided"))


def base_of(node: Node) -> Node:
    """The node whose memory this one is, or is a view of."""
    while is_view(node):
        node = node.args[0]
    return node


def operands(node: Node) -> list[Node]:
    """The tensors that lowering the node reads."""
    if node.target is aten.as_strided.default:  # it reads the memory that its argument is a view of
        return [base_of(node)]
    return [operand for operand in node.all_input_nodes if not is_number(operand)]


def _results(node: Node) -> list[Any]:
    return list(example(node)) if isinstance(example(node), list | tuple) else [example(node)]


def _stand_in(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty([*map(hinted, value.shape)], dtype=value.dtype, device="meta")
    return hinted(value)


def is_lowerable(node: Node) -> bool:
    if node.target is aten.as_strided.default:
        base = example(base_of(node))
        is_whole = has_dense_layout(base_of(node)) and not hinted(base.storage_offset())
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


def _name_of(node: Node) -> str:
    """An error about an index should name what the user called, and not only what that was decomposed into."""
    if Trait.CHECKS_INDICES in traits(node.target):
        called = (node.meta.get("source_fn_stack") or [(None, node.meta.get("original_aten"))])[-1][1]
        if (name := getattr(called, "__name__", called)) not in (None, node.name):
            return f"{node.name} in {name}"
    return str(node.name)


def lower(
    builder: Builder, nodes: Iterable[Node], values: dict[Node, Any], known: Mapping[Any, Any], keys: Value | None
) -> None:
    """Adds the nodes' results to `values`. `known` has the symbols, and `keys` a row for each random node."""
    rows = itertools.count()

    def argument(node: Node) -> Any:
        if node.op == "get_attr" and node not in values:
            with torch._subclasses.fake_tensor.unset_fake_temporarily():
                values[node] = builder.constant(example(node))
        return resolve(example(node), known) if is_number(node) else values[node]

    def exact(numbers: Iterable[Any]) -> list[int]:
        return [int(resolve(number, known)) for number in numbers]

    for place, node in enumerate(nodes):
        builder.call("name_nodes", _name_of(node))
        if node.target is operator.getitem:
            values[node] = values[node.args[0]][node.args[1]]
        elif node.target is aten.as_strided.default:
            base, part = example(base_of(node)), example(node)
            layouts = map(exact, (base.shape, base.stride(), part.shape, part.stride()))
            view = _strides.view_of(*layouts, *exact([part.storage_offset()]))  # type: ignore[arg-type]
            values[node] = _strides.read(Site(builder, part.dtype), argument(base_of(node)), view)
        else:
            arguments = _plain(map_arg(bind(node.target, node.args, node.kwargs), argument))
            key = keys.narrow(0, next(rows), 1).reshape([4]) if keys is not None and is_random(node) else None
            results = [*map(Result.like, _results(node))]
            made = apply(builder, node.target, arguments, results, key, place if key is None else 0)
            values[node] = made if isinstance(example(node), list | tuple) else made[0]
