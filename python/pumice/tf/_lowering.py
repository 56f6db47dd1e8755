"""Makes one traced function a source of graphs: by XLA if its sizes are fixed, and else by our own translation."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf

from pumice import _graph, _native, _nesting
from pumice._errors import UnsupportedError
from pumice._graph import Builder, Value
from pumice._model import FrontEnd
from pumice.tf._captures import Captures, is_inlined
from pumice.tf._functions import Traced
from pumice.tf._operators import control_flow, elementwise, indexing, layers, reductions, shapes  # noqa: F401
from pumice.tf._translation import Library, Operand, Resource, constant, element_type
from pumice.tf._xla import Lowered, lower

_Build: TypeAlias = Callable[[Builder, list[Value]], tuple[list[Value], list[Value]]]
"""Gives the function's results in TensorFlow's order, and its inputs as it leaves them."""


def _is_tensor(value: Any) -> bool:
    return isinstance(value, tf.Tensor | tf.TensorSpec)


def _declared(name: str, tensor: Any) -> tuple[str, _native.DType, list[int | None] | None]:
    dtype = element_type(tensor.dtype)
    if dtype is None:
        raise UnsupportedError(f'"{name}" is {tensor.dtype.name}, but a model takes and gives only real numbers')
    return name, dtype, None if tensor.shape.rank is None else tensor.shape.as_list()


def source_of(name: str, traced: Traced, captures: Captures) -> tuple[_native.Source, FrontEnd]:
    """Its inputs are the arguments and what is captured. Its outputs are the results and the variables it writes."""
    concrete = traced.concrete
    values = {**captures.variables, **captures.weights}
    nesting, arguments, results = _describe(traced, set(values))
    captured = [each for each in concrete.captured_inputs if not is_inlined(each)]
    is_written = {id(each): captures.is_written_by(concrete, each) for each in captured}
    held = [(key, tf.TensorSpec(values[key].shape, values[key].dtype)) for key in map(captures.name_of, captured)]
    inputs, specs = arguments + held, [spec for _, spec in arguments]
    written = [place for place, each in enumerate(captured, len(arguments)) if is_written[id(each)]]

    if all(spec.shape.is_fully_defined() for spec in specs):
        plain = [tf.TensorSpec(spec.shape, spec.dtype) for spec in specs]
        build: _Build = lower(name, concrete, plain, is_written, is_fixed=True).build
    else:
        build = _OpenSizes(name, concrete, specs, is_written).build

    counter = itertools.count()
    numbered: _nesting.Pairs = []
    numbers = tf.nest.map_structure(
        lambda each: next(counter) if _is_tensor(each) else each, concrete.structured_outputs
    )
    nesting.results.flatten(numbers, "", numbered)

    def build_outputs(builder: Builder, given: list[Value]) -> list[Value]:
        computed, left = build(builder, given)
        if len(computed) != len(numbered):
            raise UnsupportedError(f'"{name}" was lowered with {len(computed)} results, but has {len(numbered)}')
        return [computed[number] for _, number in numbered] + [left[place] for place in written]

    outputs = results + [inputs[place] for place in written]
    declared = [_declared(*pair) for pair in inputs], [_declared(*pair) for pair in outputs]
    return _graph.make_source(*declared, build_outputs, starts_exact=False, size_inputs=[]), FrontEnd(nesting)


class _OpenSizes:
    """Builds a function whose signature has open sizes. One that has no translation goes to XLA for each set."""

    def __init__(self, name: str, concrete: Any, specs: list[Any], is_written: dict[int, bool]) -> None:
        self._name = name
        self._concrete = concrete
        self._variables = concrete.variables  # it refers to them only weakly, and may be lowered again
        self._specs = specs
        self._is_written = is_written
        self._library = Library(concrete)

    def build(self, builder: Builder, inputs: list[Value]) -> tuple[list[Value], list[Value]]:
        try:
            return self._translate(builder, inputs)
        except UnsupportedError as error:
            _graph.require_exact_sizes(inputs, str(error))
        return self._lower_for(inputs).build(builder, inputs)

    def _translate(self, builder: Builder, inputs: list[Value]) -> tuple[list[Value], list[Value]]:
        count = len(self._specs)
        held: dict[int, Value | Resource] = dict(zip(self._is_written, inputs[count:], strict=True))
        operands: list[Operand] = list(inputs[:count])
        for each in self._concrete.captured_inputs:
            if each.dtype == tf.resource and isinstance(value := held[id(each)], Value):
                held[id(each)] = Resource(value)
            operands.append(constant(builder, each.numpy()) if is_inlined(each) else held[id(each)])
        results = self._library.call(builder, self._library.main, operands)
        tensors = [each for each in results if isinstance(each, Value)]
        if len(tensors) != len(results):
            raise UnsupportedError("one of its results is lowered only for fixed sizes")
        return tensors, inputs[:count] + [each.value if isinstance(each, Resource) else each for each in held.values()]

    def _lower_for(self, inputs: list[Value]) -> Lowered:
        specs = [tf.TensorSpec(value.shape, spec.dtype) for value, spec in zip(inputs, self._specs, strict=False)]
        return lower(self._name, self._concrete, specs, self._is_written, is_fixed=False)


def _describe(traced: Traced, taken: set[str]) -> tuple[_nesting.Nesting, _nesting.Pairs, _nesting.Pairs]:
    """How the function is called, its tensor arguments in TensorFlow's order, and its tensor results."""
    positions, keywords = traced.concrete.structured_input_signature
    parameters = {**dict(zip(traced.concrete.function_type.parameters, positions, strict=False)), **keywords}
    tree, pairs = _nesting.describe(parameters, _is_tensor, set(taken))
    names: Any = tree.build({name: _Name(name) for name, _ in pairs})
    specs = dict(pairs)
    order = tf.nest.flatten(([*names.values()][: len(positions)], {key: names[key] for key in keywords}))
    arguments = [(str(name), specs[name]) for name in order if isinstance(name, _Name)]

    results, outputs = _nesting.describe(traced.concrete.structured_outputs, _is_tensor, set(taken))
    defaults = {
        name: value for name, value in traced.defaults.items() if name in parameters and isinstance(value, int | float)
    }
    defaults |= {
        name: child.value for name, child in zip(tree.keys, tree.children, strict=True) if child.kind == "constant"
    }
    return _nesting.Nesting(tree, len(parameters), results, defaults), arguments, outputs


class _Name(str):
    """Tells a tensor's name from a constant argument that is text."""
