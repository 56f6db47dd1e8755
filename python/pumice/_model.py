"""Loading and running models."""

from __future__ import annotations

import json
import operator
import os
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy import ndarray  # NumPy has a `__getattr__`, so Python never caches the lookup `np.ndarray`

from pumice import _convert, _dtypes, _messages, _native
from pumice._array import Array, Donated
from pumice._containers import Container, Containers, Packed
from pumice._device import Device, device_of, open_device
from pumice._errors import DeviceError, InputError
from pumice._instruments import Profile, TunedStep
from pumice._labels import Labels
from pumice._nesting import Nesting
from pumice._records import ModelStats

_PRECISIONS: dict[str | None, _native.Precision] = {
    None: _native.Precision.model,
    **{name: _native.Precision[name] for name in ("f16", "bf16", "f32")},
}
# A model's names need not be valid UTF-8, and must reach the library again unchanged.
_CONTIGUOUS_AND_ALIGNED = 0x101  # NPY_ARRAY_CARRAY_RO
_NAME_ENCODING = ("utf-8", "surrogateescape")


# By name: the name as the library has it, and the element type in its terms and in NumPy's.
_Expectations = dict[str, tuple[bytes, _native.DType, np.dtype[Any]]]


@dataclass(frozen=True)
class TensorInfo:
    """An input or output as the model declares it."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...] | None
    """Each dimension is fixed, named or unknown. None where even the rank is unknown."""
    labels: Labels | None = field(default=None, repr=False)
    """Of an output that is text or maps. The type and shape are those of the numbers that stand for it."""


@dataclass(frozen=True)
class FrontEnd:
    """What a framework's front end keeps beside a function."""

    nesting: Nesting
    rebuild: Callable[[list[Array]], Any] | None = None
    """Nests the results instead of `nesting`, in classes that only the framework has."""


class State(MutableMapping[str, Array]):
    """What a model keeps on its device, by the name of the input. A read is a snapshot, and deleting resets."""

    def __init__(self, handle: _native.Model) -> None:
        self._handle = handle
        self._expected = _expectations(handle.states())

    def __getitem__(self, name: str) -> Array:
        return Array(self._handle.state(self._expected[name][0]))

    def __setitem__(self, name: str, value: Any) -> None:
        self._handle.set_state(_argument(self._expected, name, value))

    def __delitem__(self, name: str) -> None:
        self._handle.reset_state(self._expected[name][0])

    def __contains__(self, name: object) -> bool:
        return name in self._expected

    def __iter__(self) -> Iterator[str]:
        return iter(self._expected)

    def __len__(self) -> int:
        return len(self._expected)

    def __repr__(self) -> str:
        return f"<pumice.State ({', '.join(self)})>"

    def clear(self) -> None:
        self._handle.reset_state(None)


class Model:
    """A compiled model, made by `load`. Any number of threads may run it at once; with state, they take turns.

    Calls take one mapping, keywords, or positions in the order of `inputs`. A model from a framework is called as its
    source was, nesting included, and has its functions as methods.
    """

    def __init__(
        self, handle: _native.Model, front_ends: Mapping[str, FrontEnd] | None = None, name: str | None = None
    ) -> None:
        self._handle = handle
        self._name = handle.functions()[0].decode(*_NAME_ENCODING) if name is None else name
        self._front_ends = front_ends or {}
        self._front_end = self._front_ends.get(self._name)
        self._containers = Containers()
        if self._front_end is None and (stored := handle.nesting()):
            if stored.startswith(b"{"):  # the ONNX front end stores an object, and the frameworks a list
                self._containers = Containers.from_json(stored)
            else:
                self._front_end = FrontEnd(Nesting.from_json(stored))
        self._functions: Mapping[str, Model] | None = None
        self._inputs = [_describe_port(tensor, self._containers.inputs) for tensor in handle.inputs()]
        self._outputs = [_describe_port(tensor, self._containers.outputs) for tensor in handle.outputs()]
        self._output_names = tuple(info.name for info in self._outputs)
        self._labels = [(info.name, info.labels) for info in self._outputs if info.labels]
        self._expected = _expectations(handle.inputs())

    @property
    def device(self) -> Device:
        return device_of(self._handle.device())

    @property
    def inputs(self) -> list[TensorInfo]:
        return list(self._inputs)

    @property
    def outputs(self) -> list[TensorInfo]:
        return list(self._outputs)

    @property
    def functions(self) -> Mapping[str, Model]:
        """For each function, this model as it calls that one. They all share its state."""
        if self._functions is None:
            names = {encoded.decode(*_NAME_ENCODING): encoded for encoded in self._handle.functions()}
            self._functions = types.MappingProxyType(
                {name: Model(self._handle.function(encoded), self._front_ends, name) for name, encoded in names.items()}
            )
        return self._functions

    def __getattr__(self, name: str) -> Model:
        if "_functions" in self.__dict__ and name in self.functions:
            return self.functions[name]
        raise AttributeError(f"the model has no attribute or function named {name!r}")

    @property
    def state(self) -> State:
        return State(self._handle)

    def reset_state(self) -> None:
        """Makes all state as it was at first, even after a call that failed."""
        self._handle.reset_state(None)

    def clone(self) -> Model:
        """A model that shares this one's weights and kernels, and has a copy of its state."""
        return Model(self._handle.clone(), self._front_ends, self._name)

    def save(self, path: str | os.PathLike[str], *, current_state: bool = False) -> None:
        """Writes a module file with all the functions, which `load` opens on any device and with no framework.

        It has the variables as they are now, and with `current_state` all other state too. Raises UnsupportedError
        for a function whose open sizes cannot be kept.
        """
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"a model is saved to a path, not to a {type(path).__name__}")
        if b"\0" in (encoded := os.fsencode(path)):
            raise InputError(f"the path {path!r} holds a null character")
        self._handle.save(encoded, bool(current_state))

    def __reduce__(self) -> tuple[Any, ...]:
        module, precision, max_dims = self._handle.pickle()
        named = None if precision is _native.Precision.model else precision.name
        return _unpickle, (module, self.device.uri, named, max_dims, self._name)

    def __copy__(self) -> Model:
        return self.clone()

    def __deepcopy__(self, memo: object) -> Model:
        return self.clone()

    def run(self, /, *positions: Any, **keywords: Any) -> dict[str, Any]:
        """Runs the model and waits. Returns new NumPy arrays by name, in the model's order.

        An output with labels is an array of `str` objects, or a list with a dict for each row.
        """
        results = self._handle.run(self._bind(positions, keywords), self._output_names, ndarray, _dtypes.BY_NUMBER)
        return self._converted(results) if self._labels or self._containers.outputs else results

    def __call__(self, /, *positions: Any, **keywords: Any) -> Any:
        """Starts the model and returns at once, with an Array, a tuple of them, or the source's own nesting.

        Host inputs may be reused.
        """
        results = self._handle.start(self._bind(positions, keywords))
        if front_end := self._front_end:
            arrays = list(map(Array, results))
            if front_end.rebuild:
                return front_end.rebuild(arrays)
            return front_end.nesting.results.build(
                {info.name: array for info, array in zip(self._outputs, arrays, strict=True)}
            )
        if self._containers.outputs:
            values = tuple(map(self._containers.from_tensor, self._output_names, map(Array, results)))
            return values[0] if len(values) == 1 else values
        return Array(results[0]) if len(results) == 1 else tuple(map(Array, results))

    def stats(self) -> ModelStats:
        return self._handle.stats()

    def profile(self, inputs: Mapping[str, Any] | Sequence[Any] = (), /, runs: int = 20) -> Profile:
        """Times each kernel by the device's clock. The state stays as it is.

        Args:
            inputs: By name, or a list or tuple in the order of `inputs`.
            runs: How many runs to average over.
        """
        positions = tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,)
        return Profile(self._handle.profile(self._bind(positions, {}), checked_count(runs, "runs")))

    def tuning(self) -> list[TunedStep]:
        """What tuning has measured for this model so far, for each distinct step."""
        steps: list[TunedStep] = json.loads(self._handle.tuning())
        return steps

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(info.name for info in infos) for infos in (self._inputs, self._outputs))
        return f"<pumice.Model ({inputs}) -> ({outputs}) on {self.device.uri}>"

    def _run_on_device(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """As `run`, but the tensors among the results stay on the device. Not public."""
        results = zip(self._output_names, self._handle.start(self._bind((inputs,), {})), strict=True)
        return self._converted({name: Array(result).wait() for name, result in results})

    def _converted(self, results: dict[str, Any]) -> dict[str, Any]:
        """The results, with text, maps and sequences in place of the tensors that stand for them."""
        for name, labels in self._labels:
            results[name] = labels.apply(results[name])
        return {name: self._containers.from_tensor(name, result) for name, result in results.items()}

    def _dump(self) -> str:
        """The optimised graph and its fused steps. Not public."""
        return self._handle.dump()

    def _mlir(self, shapes: Sequence[Sequence[int]] = ()) -> str:
        """The function as StableHLO text, for a shape for each input if their sizes are open. Not public."""
        return self._handle.mlir([list(shape) for shape in shapes])

    def _bind(self, positions: tuple[Any, ...], keywords: dict[str, Any]) -> list[_native.Argument]:
        """The library's arguments for a call. It finds the missing, unknown and repeated names, and wrong shapes."""
        if front_end := self._front_end:
            return [_argument(self._expected, *pair) for pair in front_end.nesting.bind(positions, keywords)]
        if len(positions) == 1 and (type(positions[0]) is dict or isinstance(positions[0], Mapping)):
            given: Iterable[tuple[str, Any]] = positions[0].items()
        elif len(positions) <= len(self._expected):
            given = zip(self._expected, positions, strict=False)
        else:
            names = ", ".join(f'"{name}"' for name in self._expected) or "none"
            raise InputError(f"{len(positions)} inputs were given, but the model takes {len(self._expected)}: {names}")
        expected = self._expected
        if keywords:
            given = [*given, *keywords.items()]
        if self._containers.inputs:
            given = self._containers.to_tensors(given, expected)
        return [_argument(expected, name, value) for name, value in given]


def encoded_name(name: str) -> bytes:
    return name.encode(*_NAME_ENCODING)


def named_tensors(values: Mapping[str, Any]) -> list[_native.Argument]:
    """Each in its own element type."""
    if not isinstance(values, Mapping):
        raise InputError(f"weights maps the names of inputs to arrays, but is a {type(values).__name__}")
    names = encoded_names([*values], "weights")
    return [
        (encoded, *_convert.to_host(value, None, f'"{name}"'))
        for encoded, (name, value) in zip(names, values.items(), strict=True)
    ]


def precision_named(name: str | None) -> _native.Precision:
    if name not in _PRECISIONS:
        raise InputError(f'precision is "f16", "bf16", "f32" or None, not {name!r}')
    return _PRECISIONS[name]


def _unpickle(module: bytes, uri: str, precision: Any, max_dims: dict[str, int], function: str) -> Model:
    """Stored pickles name this function, so it keeps its place and its arguments."""
    try:
        device = device_of(open_device(uri))
    except DeviceError as error:
        if error.reason != "missing":
            raise
        device = device_of(open_device(None))
        warnings.warn(f"the model was pickled on {uri}, which is missing here; it runs on {device.uri}", stacklevel=2)
    _messages.follow_logger_level()
    storage = precision_named(precision)
    model = Model(_native.load(module, False, open_device(device), storage, {}, max_dims, None, {}, 0, None, []))
    return model if model._name == function else model.functions[function]


def _expectations(tensors: list[_native.TensorInfo]) -> _Expectations:
    return {_describe(tensor).name: (tensor.name, tensor.dtype, _dtypes.to_numpy(tensor.dtype)) for tensor in tensors}


def _argument(expected: _Expectations, name: str, value: Any) -> _native.Argument:
    try:
        encoded, dtype, numpy_dtype = expected[name]
    except KeyError:
        return str(name).encode(*_NAME_ENCODING), _native.DType.u8, b""  # the library refuses it by name
    if type(value) is ndarray:
        is_same = value.dtype is numpy_dtype or value.dtype == numpy_dtype
        if is_same and value.flags.num & _CONTIGUOUS_AND_ALIGNED == _CONTIGUOUS_AND_ALIGNED:
            return encoded, dtype, value
    elif isinstance(value, Array) and value._handle.dtype is dtype:
        return (encoded, dtype, value._handle, True) if type(value) is Donated else (encoded, dtype, value._handle)
    return encoded, *_convert.to_host(value, dtype, f'input "{name}"')


def _describe(tensor: _native.TensorInfo) -> TensorInfo:
    labels = Labels(*given) if (given := tensor.labels) else None
    return TensorInfo(tensor.name.decode(*_NAME_ENCODING), _dtypes.to_numpy(tensor.dtype), tensor.shape, labels)


def _describe_port(tensor: _native.TensorInfo, containers: Mapping[str, Container]) -> TensorInfo:
    """A container is described by what it holds, and not by the tensor that carries it."""
    info = _describe(tensor)
    if (container := containers.get(info.name)) is None:
        return info
    shape = container.shape if isinstance(container, Packed) else None
    return TensorInfo(info.name, _dtypes.to_numpy(container.dtype), shape)


def encoded_names(names: Sequence[str], option: str) -> list[bytes]:
    if isinstance(names, str) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{option} takes names, but was given {names!r}")
    return [name.encode(*_NAME_ENCODING) for name in names]


def checked_count(count: int, option: str) -> int:
    if not (isinstance(count, int | np.integer) and 0 < count < 2**31):
        raise InputError(f"{option} takes a count of 1 or more, not {count!r}")
    return operator.index(count)
