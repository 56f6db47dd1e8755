"""Finds a module's functions, and traces each for its signature."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from pumice._errors import InputError

_Polymorphic = tf.types.experimental.PolymorphicFunction
_Concrete = tf.types.experimental.ConcreteFunction
# A model's own calls go to the first of these that it has, or else to its first function.
_DEFAULTS = ("__call__", "serve")


@dataclass(frozen=True)
class Traced:
    concrete: Any
    defaults: Mapping[str, Any]
    """By parameter."""


def _is_keras(module: Any) -> bool:
    return any(base.__name__ == "Layer" and "keras" in base.__module__ for base in type(module).__mro__)


def _defaults_of(function: Any) -> dict[str, Any]:
    parameters = inspect.signature(getattr(function, "python_function", function)).parameters
    return {name: each.default for name, each in parameters.items() if isinstance(each.default, int | float)}


def _covering(traces: Sequence[Any]) -> Any | None:
    """The signature that serves all the traces, if they differ only in sizes."""

    def common(first: Any, *others: Any) -> Any:
        if isinstance(first, tf.TensorSpec) and (spec := first.most_specific_common_supertype(others)):
            return spec
        if not isinstance(first, tf.TensorSpec) and all(other == first for other in others):
            return first
        raise ValueError("the traces differ in more than their sizes")

    try:
        return tf.nest.map_structure(common, *(trace.structured_input_signature for trace in traces))
    except (ValueError, TypeError):
        return None


def _trace(function: Any) -> Traced | None:
    """For the signature that the function has or was called with, if there is one."""
    if isinstance(function, _Concrete):
        return Traced(function, {})
    restored = getattr(function, "concrete_functions", None)
    if restored is not None:  # its Python code is gone, so it cannot be traced again
        for trace in restored:
            if _covering(restored) == trace.structured_input_signature:
                return Traced(trace, dict(function.function_spec.default_values))
        return None
    defaults = _defaults_of(function)
    if function.input_signature is not None or not function.function_type.parameters:
        return Traced(function.get_concrete_function(), defaults)
    traces = function._list_all_concrete_functions()
    signature = _covering(traces) if traces else None
    return signature and Traced(function.get_concrete_function(*signature[0], **signature[1]), defaults)


def _trace_for(module: Any, name: str, specs: Any) -> Traced:
    method = module if name == "__call__" and isinstance(module, _Polymorphic) else getattr(module, name, None)
    if not callable(method):
        raise InputError(f'signatures names "{name}", but the {type(module).__name__} has no such method')
    if name == "__call__" and _is_keras(module):
        function = tf.function(lambda inputs, *others: module(inputs, *others, training=False), autograph=False)
        if isinstance(specs, list | tuple) and len(specs) > 1 and len(getattr(module, "inputs", None) or ()) > 1:
            specs = [list(specs)]  # such a model takes its inputs as one list
    else:
        function = method if isinstance(method, _Polymorphic) else tf.function(method)
    try:
        concrete = function.get_concrete_function(*(specs if isinstance(specs, list | tuple) else [specs]))
    except TypeError as error:
        raise InputError(f'the signature does not suit "{name}": {error}') from None
    return Traced(concrete, _defaults_of(function))


def _own_functions(module: Any) -> dict[str, Any]:
    if isinstance(module, _Polymorphic | _Concrete):
        return {"__call__": module}
    functions = {}
    for name in [*vars(module), *(name for base in type(module).__mro__ for name in vars(base))]:
        is_public = name == "__call__" or not name.startswith("_")
        if is_public and isinstance(inspect.getattr_static(module, name, None), _Polymorphic | _Concrete):
            functions[name] = getattr(module, name)
    if isinstance(served := getattr(module, "signatures", None), Mapping):
        functions |= {name: function for name, function in served.items() if name not in functions}
    return functions


def _keras_signature(model: Any) -> Any:
    inputs = getattr(model, "inputs", None)
    if not inputs:
        raise InputError("this Keras model does not declare its inputs; give their tf.TensorSpecs as signatures")
    nested = getattr(model, "_inputs_struct", inputs[0] if len(inputs) == 1 else inputs)
    return [tf.nest.map_structure(lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype), nested)]


def _find_all(module: Any) -> dict[str, Traced]:
    if _is_keras(module):
        return {"__call__": _trace_for(module, "__call__", _keras_signature(module))}
    own = _own_functions(module)
    order = sorted(own, key=lambda name: _DEFAULTS.index(name) if name in _DEFAULTS else len(_DEFAULTS))
    traces = {name: _trace(own[name]) for name in order}
    known = {name: traced for name, traced in traces.items() if traced}
    unknown = ", ".join(f'"{name}"' for name in traces if name not in known)
    advice = "give input_signature to tf.function, or signatures to compile"
    if not known:
        lack = (
            f"no one signature is known for {unknown}" if unknown else f"the {type(module).__name__} has no tf.function"
        )
        raise InputError(f"{lack}; {advice}")
    if unknown:
        logging.getLogger("pumice").warning("%s is left out, as no one signature is known; %s", unknown, advice)
    return known


def find_functions(module: Any, signatures: Mapping[str, Any] | Sequence[Any] | None) -> dict[str, Traced]:
    if not hasattr(module, "__dict__"):
        raise InputError(f"a tf.Module, a Keras model or a SavedModel is needed, not a {type(module).__name__}")
    if signatures is None:
        return _find_all(module)
    if isinstance(signatures, str):
        signatures = [signatures]
    if isinstance(signatures, list | tuple) and signatures and all(isinstance(name, str) for name in signatures):
        signatures = dict.fromkeys(signatures)
    elif not isinstance(signatures, Mapping):
        signatures = {"__call__": signatures}
    functions = {}
    for name, given in signatures.items():
        if given is not None and not isinstance(given, _Polymorphic | _Concrete):
            functions[name] = _trace_for(module, name, given)
            continue
        function = _own_functions(module).get(name) if given is None else given
        if function is None or (traced := _trace(function)) is None:
            raise InputError(f'there is no function "{name}" with a known signature')
        functions[name] = traced
    return functions
