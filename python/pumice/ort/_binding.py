"""`IOBinding`: the inputs and outputs of a session's calls, each in memory that the caller chooses."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice._array import Array, asarray
from pumice.ort import _element_types, _errors
from pumice.ort._errors import InvalidArgument
from pumice.ort._providers import numbered_device
from pumice.ort._values import OrtValue, describe, is_on_host, value_with_handle


@dataclass(frozen=True)
class _Place:
    """Where an output goes whose memory the caller leaves to each call."""

    device_type: str
    device_id: int


def _value_at(address: int, device_type: str, element_type: Any, shape: Sequence[int]) -> OrtValue:
    """The tensor that a `buffer_ptr` stands for. The caller keeps its memory alive."""
    dtype, sizes = _element_types.of_argument(element_type), [int(size) for size in shape]
    if min(sizes, default=0) < 0:
        raise InvalidArgument(f"the shape {sizes} has a negative size")
    if value := value_with_handle(address):
        if (value._tensor().dtype, value.shape()) != (dtype, sizes):
            raise _errors.NotImplemented(f"{describe(value._tensor())} on a GPU cannot be bound as {dtype.name}{sizes}")
        return value
    if math.prod(sizes) == 0:
        return OrtValue(np.empty(sizes, dtype))
    if not is_on_host(device_type):
        raise _errors.NotImplemented(
            f"Pumice cannot reach the {device_type} memory of another library; bind an OrtValue, or memory on the host"
        )
    if not 0 < address < 1 << 62:
        raise InvalidArgument(f"{address:#x} is not an address on the host")
    memory = (ctypes.c_byte * (math.prod(sizes) * dtype.itemsize)).from_address(address)
    return OrtValue(np.ndarray(sizes, dtype, memoryview(memory)))


def _checked(value: OrtValue) -> OrtValue:
    if not isinstance(value, OrtValue):
        raise InvalidArgument(f"an OrtValue is needed, but this is a {type(value).__name__}")
    return value


class IOBinding:
    """Each call reads the inputs as they are at that moment. Tensors on the session's device are never copied."""

    def __init__(self, session: object) -> None:
        """Takes a session because ONNX Runtime's does. A binding serves any."""
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue | _Place] = {}
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = _checked(ortvalue)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self._inputs[name] = _value_at(buffer_ptr, device_type, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = self._results[name] = _checked(ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """With no `buffer_ptr`, each call gives a new value on that device."""
        if buffer_ptr is None:
            self._outputs[name] = _Place("cpu" if is_on_host(device_type) else device_type, device_id)
            self._results.pop(name, None)
        elif element_type is None or shape is None:
            raise InvalidArgument("a buffer_ptr needs an element_type and a shape")
        else:
            self.bind_ortvalue_output(name, _value_at(buffer_ptr, device_type, element_type, shape))

    def get_outputs(self) -> list[OrtValue]:
        """In the order that they were first bound."""
        return [self._results.get(name, OrtValue(None)) for name in self._outputs]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [np.array(value._content) if value.is_tensor() else value._content for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Does nothing: a call waits for its inputs."""

    def synchronize_outputs(self) -> None:
        """Does nothing: a call returns when its outputs are ready."""

    def _has_output_on_device(self) -> bool:
        return any(
            (target.device_type if isinstance(target, _Place) else target.device_name()) != "cpu"
            for target in self._outputs.values()
        )

    def _receive(self, results: Mapping[str, Any]) -> None:
        """Puts a call's results where they are bound. If one does not fit, none is written."""
        for name, target in self._outputs.items():
            if isinstance(target, OrtValue):
                result, bound = OrtValue(results[name])._tensor(), target._tensor()
                if (result.dtype, result.shape) != (bound.dtype, bound.shape):
                    raise InvalidArgument(f'output "{name}" is {describe(result)}, but is bound to {describe(bound)}')
        for name, target in self._outputs.items():
            result = results[name]
            if isinstance(target, OrtValue):
                target._write(result)
            elif not isinstance(result, Array):
                self._results[name] = OrtValue(result)
            elif target.device_type == "cpu":
                self._results[name] = OrtValue(result.numpy())
            else:
                # Device 0 is the session's own, which a URI may have chosen.
                device = numbered_device(target.device_id) if target.device_id else result.device
                self._results[name] = OrtValue(asarray(result, device), target.device_type)
