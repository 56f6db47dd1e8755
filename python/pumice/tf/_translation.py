"""Builds a TensorFlow function on the library's builder, operator by operator, so that its open sizes stay symbols.

XLA lowers only for fixed sizes, and TensorFlow's MLIR passes lack slices, pools and loops where a size is open.
"""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

from pumice import _dtypes, _graph
from pumice._errors import ModelError, UnsupportedError
from pumice._graph import Builder, Symbolic, Value
from pumice._native import DType

Size: TypeAlias = int | Symbolic


@dataclass(eq=False)
class Resource:
    """A variable, with the value that it has at this point of the function."""

    value: Value


@dataclass(frozen=True, eq=False)
class TensorList:
    """A list of a fixed length, as one tensor. There is none until the first item tells its shape."""

    length: Size
    items: Value | None


Operand: TypeAlias = Value | Resource | TensorList | None
"""None stands for what no graph can hold, such as the text of an assertion."""
Translate: TypeAlias = Callable[["Node"], Operand | Sequence[Operand]]

OPERATORS: dict[str, Translate] = {}
_T = TypeVar("_T", bound=Translate)


def translates(*names: str) -> Callable[[_T], _T]:
    def register(function: _T) -> _T:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def element_type(dtype: Any) -> DType | None:
    """The library's type for one of TensorFlow's, if that is of real numbers."""
    is_number = dtype.is_floating or dtype.is_integer or dtype.is_bool
    return _dtypes.from_numpy(np.dtype(dtype.as_numpy_dtype)) if is_number else None


def constant(builder: Builder, elements: Any) -> Value | None:
    array = np.array(elements, order="C")
    dtype = _dtypes.from_numpy(array.dtype)
    return None if dtype is None else builder.constant(array.view(f"u{array.itemsize}"), dtype)


def conformed(x: Value, shape: Sequence[Size]) -> Value:
    """`x`, which is required to have this shape."""
    if x.rank != len(shape):
        raise ModelError(f"a tensor of {list(x.shape)} must have the shape {list(shape)}")
    for own, wanted in zip(x.shape, shape, strict=True):
        for low, high in ((own, wanted), (wanted, own)):
            x.builder.require_at_most(low, high, f"a tensor of {list(x.shape)} must have the shape {list(shape)}")
    return x.reshape(shape)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One operation, as its translation sees it. An index gives an input that must be a tensor."""

    builder: Builder
    library: Library
    definition: Any
    inputs: list[Operand]
    producers: list[Node | None]
    """The operation that gives each input, unless that is an argument of the function."""

    @property
    def type(self) -> str:
        return str(self.definition.op)

    def __getitem__(self, index: int) -> Value:
        return self.input(index, Value)

    def input(self, index: int, kind: Any) -> Any:
        operand = self.inputs[index]
        if not isinstance(operand, kind):
            raise UnsupportedError("it takes something other than real numbers")
        return operand

    def made_by(self, index: int, operator: str) -> Node | None:
        producer = self.producers[index]
        return producer if producer is not None and producer.type == operator else None

    def tensors(self) -> list[Value]:
        return [self[index] for index in range(len(self.inputs))]

    def sizes(self, index: int) -> list[Size]:
        return self.builder.require_sizes(self[index])

    def integers(self, index: int) -> list[int]:
        return [int(size) for size in self.sizes(index)]

    def attribute(self, name: str, otherwise: Any = None) -> Any:
        """`otherwise` is for operators that have no such attribute. A function is given by its name."""
        value = self.definition.attr.get(name)
        if value is None:
            declared = self.library.signature_of(self.type).attr
            value = next((each.default_value for each in declared if each.name == name), None)
        kind = None if value is None else value.WhichOneof("value")
        if value is None or kind is None:
            return otherwise
        if kind == "list":
            return list(value.list.i)
        content = getattr(value, kind)
        return content.decode() if kind == "s" else content.name if kind == "func" else content

    def dtype(self, name: str, otherwise: Any = None) -> DType:
        declared = tf.as_dtype(self.attribute(name, otherwise))
        if (dtype := element_type(declared)) is None:
            raise UnsupportedError(f"it gives {declared.name}")
        return dtype


def _producer(reference: str) -> str:
    """A reference is "argument", "node:output:index", or "^node" if it only says what must run before."""
    return reference.removeprefix("^").partition(":")[0]


def _callees(node: Any) -> Iterator[str]:
    for key, value in node.attr.items():
        if not key.startswith("_"):  # those are only notes for optimisers
            yield from (function.name for function in (value.func, *value.list.func) if function.name)


class Library:
    """A traced function, and all that it calls."""

    def __init__(self, concrete: Any) -> None:
        definitions = [*concrete.graph.as_graph_def().library.function, concrete.function_def]
        self.main: str = concrete.function_def.signature.name
        self.signature_of = concrete.graph.op_def_for_type
        self._functions = {function.signature.name: function for function in definitions}
        self._has_effects: dict[str, bool] = {}
        self.streams = 0
        """How many streams of random numbers have been drawn from."""

    def has_effects(self, name: str) -> bool:
        if name not in self._has_effects:
            self._has_effects[name] = any(map(self._has_effect, self._functions[name].node_def))
        return self._has_effects[name]

    def returns_unchanged(self, name: str, position: int) -> bool:
        """Whether the function's result at `position` is its argument there."""
        function = self._functions[name]
        passed = {node.name: node.input[0] for node in function.node_def if node.op == "Identity"}
        reference = function.ret[function.signature.output_arg[position].name]
        while ":" in reference and _producer(reference) in passed:
            reference = passed[_producer(reference)]
        return bool(reference == function.signature.input_arg[position].name)

    def call(self, builder: Builder, name: str, arguments: Sequence[Operand]) -> list[Operand]:
        """Raises UnsupportedError, with the operator's name, for one that has no translation."""
        function = self._functions[name]
        known = dict(zip((each.name for each in function.signature.input_arg), arguments, strict=True))
        producers: dict[str, Node] = {}
        for definition in self._schedule(function):
            references = [reference for reference in definition.input if not reference.startswith("^")]
            inputs = [known[reference] for reference in references]
            node = Node(builder, self, definition, inputs, list(map(producers.get, references)))
            results = self._translate(node)
            # An operator has one list of results, or several single ones.
            outputs = [output.name for output in self.signature_of(definition.op).output_arg]
            for index, result in enumerate(results):
                reference = f"{outputs[0]}:{index}" if len(outputs) == 1 else f"{outputs[index]}:0"
                known[f"{definition.name}:{reference}"] = result
                producers[f"{definition.name}:{reference}"] = node
        return [known[function.ret[output.name]] for output in function.signature.output_arg]

    def _translate(self, node: Node) -> list[Operand]:
        if node.type not in OPERATORS:
            raise UnsupportedError(f"{node.type} is lowered only for fixed sizes")
        node.builder.set_node_name(node.definition.name)
        try:
            given = OPERATORS[node.type](node)
        except UnsupportedError as error:
            if any(_callees(node.definition)):
                raise  # the operator inside has been named
            raise UnsupportedError(f"{node.type} is lowered only for fixed sizes here, as {error}") from None
        results = given if isinstance(given, Sequence) else [given]
        return [_graph.fold_without_overflow(each) if isinstance(each, Value) else each for each in results]

    def _has_effect(self, node: Any) -> bool:
        if callees := list(_callees(node)):
            return any(map(self.has_effects, callees))
        if node.op in OPERATORS:
            return bool(node.op.startswith("Assign"))
        return node.op != "Assert" and self.signature_of(node.op).is_stateful  # XLA ignores assertions too

    def _schedule(self, function: Any) -> list[Any]:
        """The nodes that the results or the variables depend on, in an order that TensorFlow might run them in."""
        nodes = {node.name: node for node in function.node_def}
        predecessors = {
            name: [_producer(each) for each in node.input if ":" in each or each.startswith("^")]
            for name, node in nodes.items()
        }
        order = [nodes[name] for name in graphlib.TopologicalSorter(predecessors).static_order() if name in nodes]
        needed = {_producer(reference) for reference in function.ret.values() if ":" in reference}
        for node in reversed(order):
            if node.name in needed or self._has_effect(node):
                needed |= {node.name, *(_producer(each) for each in node.input if ":" in each)}
        return [node for node in order if node.name in needed]
