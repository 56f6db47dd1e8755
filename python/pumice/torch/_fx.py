"""What the nodes of a functional FX graph say about themselves: their examples, sizes, views and operands."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from pumice._errors import UnsupportedError
from pumice._graph import Symbolic, greatest, least
from pumice.torch._builder import Size
from pumice.torch._lowering import LOWERINGS, Trait, bind, can_lower, traits
from pumice.torch._lowering.pairs import COMPLEX_LOWERINGS, is_complex, on_pairs
from pumice.torch._tensors import NATIVE, is_dense

aten = torch.ops.aten

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# What the tracing has made sure of already.
_TRACED_CHECKS = (aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default)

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
    if missing := expression.free_symbols - known.keys():
        raise UnsupportedError(f"the size {expression} depends on {missing.pop()}, which no tensor's shape tells")
    exact = {s: int(known[s]) if isinstance(known[s], Symbolic) else known[s] for s in expression.free_symbols}
    number = expression.subs(exact)
    return bool(number) if number.is_Boolean else int(number) if number.is_Integer else float(number)


def resolve(number: Any, known: Mapping[Any, Any]) -> Any:
    return evaluate(number.node.expr, known) if isinstance(number, SYMBOLIC) else number


def solve(expression: Any, size: Size, known: dict[Any, Any]) -> None:
    """If the expression is linear in its only unknown symbol, adds the value for it that gives `size`."""
    if len(unknown := expression.free_symbols - known.keys()) == 1:
        (symbol,) = unknown
        if (slope := expression.coeff(symbol)).is_Integer and slope:
            known[symbol] = (size - evaluate(expression - slope * symbol, known)) // int(slope)


def example(node: Node) -> Any:
    """What the node gave while it was traced."""
    if node.op == "get_attr":
        return operator.attrgetter(node.target)(node.graph.owning_module)
    return node.meta.get("val")


def is_number(node: Node) -> bool:
    return isinstance(example(node), (*SYMBOLIC, int, float))


def _tests_layout(node: Node) -> bool:
    """Whether it is computed from a stride or an offset, which describe PyTorch's memory and not the result."""
    numbers = filter(is_number, node.all_input_nodes)
    return node.target in (aten.sym_storage_offset.default, aten.sym_stride.int) or any(map(_tests_layout, numbers))


def is_idle(node: Node) -> bool:
    """Whether there is nothing to run for it."""
    is_computed = is_number(node) and node.target is not aten._local_scalar_dense.default
    is_moot = node.target in _TRACED_CHECKS or (node.target is aten._assert_scalar.default and _tests_layout(node))
    return node.op != "call_function" or is_computed or is_moot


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


def is_data_symbol(symbol: Any) -> bool:
    """Whether data decides it. PyTorch calls such a symbol unbacked, and marks it by its name."""
    return symbol.name.startswith(("u", "zuf"))


def data_symbols(node: Node) -> set[Any]:
    """Those in the node's number, or in the shapes of its tensors."""
    parts = [expression for result in results(node) for expression, _ in expressions(result)]
    return {symbol for part in parts for symbol in part.free_symbols if is_data_symbol(symbol)}


def makes_size(node: Node) -> bool:
    """Whether its result has a size that data decides, which none of its arguments has."""
    return bool(data_symbols(node).difference(*map(data_symbols, node.all_input_nodes)))


def held_shape(tensor: torch.Tensor) -> list[Any]:
    """That of its value in a graph, which for a complex tensor is pairs of reals."""
    return [*tensor.shape, 2] if tensor.is_complex() else [*tensor.shape]


def declared_shape(tensor: torch.Tensor) -> list[int | str]:
    sizes = [size.node.expr if isinstance(size, SYMBOLIC) else size for size in held_shape(tensor)]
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


def results(node: Node) -> list[Any]:
    return list(example(node)) if isinstance(example(node), list | tuple) else [example(node)]


def _stand_in(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty([*map(hinted, held_shape(value))], dtype=value.dtype.to_real(), device="meta")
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
    if (lowered := operator_of(node)) not in LOWERINGS:
        return False
    arguments = map_aggregate(_example_arguments(node), _stand_in)
    return can_lower(lowered, as_lists(arguments), [*map(_stand_in, results(node))])


def _example_arguments(node: Node) -> Any:
    return map_arg(bind(node.target, node.args, node.kwargs), example)


def operator_of(node: Node) -> Any:
    """The one whose lowering serves the node, if there is any."""
    if not is_complex([*results(node), *map(example, node.all_input_nodes), *node.args]):
        return node.target
    return on_pairs(node.target, _example_arguments(node)) if node.target in COMPLEX_LOWERINGS else None


def as_lists(arguments: Any) -> Any:
    """With plain lists in place of FX's immutable ones."""
    return [as_lists(item) for item in arguments] if isinstance(arguments, list | tuple) else arguments
