"""Has XLA lower one traced function to StableHLO, for each set of sizes that it is called with."""

from __future__ import annotations

import re
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from pumice import _dtypes, _native, _nesting
from pumice._errors import InputError, UnsupportedError
from pumice._model import FrontEnd, encoded_name
from pumice.tf._captures import Captures, is_inlined
from pumice.tf._functions import Traced

_Shapes = tuple[tuple[int, ...], ...]

# In the first line of HLO text: "{4}: (3, {}, may-alias)" says that result 4 is the new value of parameter 3.
_UPDATE = re.compile(r"\{(\d*)\}: \((\d+), \{\}")
_REJECTION = re.compile("unsupported operations|No registered|compile-time constant|not supported|unimplemented", re.I)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, tf.Tensor | tf.TensorSpec)


def _declared(name: str, tensor: Any) -> _native.OpenTensor:
    is_number = tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool
    dtype = _dtypes.from_numpy(np.dtype(tensor.dtype.as_numpy_dtype)) if is_number else None
    if dtype is None:
        raise UnsupportedError(f'"{name}" is {tensor.dtype.name}, but a model takes and gives only real numbers')
    return encoded_name(name), dtype, None if tensor.shape.rank is None else tensor.shape.as_list()


class Lowering:
    def __init__(self, name: str, traced: Traced, captures: Captures) -> None:
        self._name = name
        self._concrete = concrete = traced.concrete
        self._variables = concrete.variables  # it refers to them only weakly, and may be lowered again
        self._lock = threading.Lock()
        self._lowered: set[_Shapes] = set()

        values = {**captures.variables, **captures.weights}
        captured = [each for each in concrete.captured_inputs if not is_inlined(each)]
        self._captured = {id(each): captures.name_of(each) for each in captured}
        self._nesting, self._arguments, results = _describe(traced, set(values))
        held = [(name, tf.TensorSpec(values[name].shape, values[name].dtype)) for name in self._captured.values()]
        written = {captures.name_of(each) for each in captured if captures.is_written_by(concrete, each)}
        inputs, outputs = self._arguments + held, results + [pair for pair in held if pair[0] in written]
        self._result_count = len(results)
        self._output_of = {name: index for index, (name, _) in enumerate(outputs) if name in written}

        self._is_fixed = all(spec.shape.is_fully_defined() for _, spec in self._arguments)
        shapes = tuple(tuple(spec.shape) for _, spec in self._arguments) if self._is_fixed else None
        lowered = None if shapes is None else self._lower(shapes)  # first, since XLA's errors name the operator
        self.source = _native.Variants([_declared(*pair) for pair in inputs], [_declared(*pair) for pair in outputs])
        if lowered:
            self.source.add(*lowered)

    def front_end(self) -> FrontEnd:
        return FrontEnd(self._nesting, None if self._is_fixed else self._lower_for)

    def _lower_for(self, arguments: Sequence[_native.Argument]) -> None:
        given = {name: tuple(getattr(value, "shape", ())) for name, _, value in arguments}
        if given.keys() != {encoded_name(name) for name, _ in self._arguments}:
            return  # the library says what is wrong with such a call
        shapes = tuple(given[encoded_name(name)] for name, _ in self._arguments)
        with self._lock:
            if shapes not in self._lowered and all(
                spec.shape.is_compatible_with(shape) for (_, spec), shape in zip(self._arguments, shapes, strict=True)
            ):
                self.source.add(*self._lower(shapes))
                self._lowered.add(shapes)

    def _lower(self, shapes: _Shapes) -> tuple[bytes, list[int]]:
        """The text, and the output that each of its results is."""
        concrete = self._concrete

        @tf.function(jit_compile=True, autograph=False)  # type: ignore[untyped-decorator]
        def flat(*tensors: Any) -> list[Any]:
            captured = [
                tf.constant(each.numpy(), each.dtype) if is_inlined(each) else each for each in concrete.captured_inputs
            ]
            pairs: _nesting.Pairs = []
            self._nesting.results.flatten(concrete._call_flat(list(tensors), captured), "", pairs)
            return [tensor for _, tensor in pairs]

        specs = [tf.TensorSpec(shape, spec.dtype) for (_, spec), shape in zip(self._arguments, shapes, strict=True)]
        try:
            at_stage = flat.experimental_get_compiler_ir(*specs)
            text = at_stage(stage="stablehlo")
            header = at_stage(stage="hlo").partition("\n")[0] if self._output_of else ""
        except (ValueError, tf.errors.OpError) as error:
            raise self._explained(error, shapes) from None
        parameters = [self._captured.get(id(each)) for each in flat.get_concrete_function(*specs).captured_inputs]
        updates = sorted(
            (int(result or 0), int(parameter) - len(specs)) for result, parameter in _UPDATE.findall(header)
        )
        if parameters != list(self._captured.values()) or any(parameters[i] not in self._output_of for _, i in updates):
            raise UnsupportedError(f'XLA uses the variables of "{self._name}" in another way than its graph says')
        return text.encode(), [*range(self._result_count), *(self._output_of[str(parameters[i])] for _, i in updates)]

    def _explained(self, error: Exception, shapes: _Shapes) -> Exception:
        cause = re.split(r"\n(?:The op is created at|\s*File \")", str(error))[0].strip()
        operations = self._concrete.graph.get_operations()
        of_text = {each.type for each in operations if any(tensor.dtype == tf.string for tensor in each.outputs)}
        if of_text := of_text - {"Const", "Identity"}:  # XLA may only have named the result that is a string
            cause = f"{', '.join(sorted(of_text))} gives strings. {cause}"
        if self._is_fixed or _REJECTION.search(cause):
            return UnsupportedError(f'XLA cannot compile "{self._name}": {cause}')
        sizes = ", ".join(
            f'"{name}" is {list(shape)}' for (name, _), shape in zip(self._arguments, shapes, strict=True)
        )
        return InputError(f"the inputs do not fit the model ({sizes}): {cause}")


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
