"""`OrtValue`: a tensor on the host or a device, or else a sequence or an empty optional."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pumice._array import Array, asarray
from pumice._device import Device
from pumice.ort import _element_types, _errors
from pumice.ort._errors import InvalidArgument
from pumice.ort._providers import numbered_device

_GPU_TYPES = ("cuda", "dml", "gpu", "webgpu")

# Memory on a device has no address that a program could use, so `data_ptr` gives a number that stands for the value.
# No real address is this high, and the numbers are far enough apart that an offset from one is never another.
_handles = itertools.count(1 << 62, 1 << 34)
_by_handle: weakref.WeakValueDictionary[int, OrtValue] = weakref.WeakValueDictionary()


def is_on_host(device_type: str) -> bool:
    if device_type.lower() not in ("cpu", *_GPU_TYPES):
        raise InvalidArgument(f'the device type is "cpu" or one of {list(_GPU_TYPES)}, but not {device_type!r}')
    return device_type.lower() == "cpu"


class OrtValue:
    """On the host, a tensor shares its NumPy array's memory. On a device it is an Array, which a write replaces."""

    def __init__(self, content: Any, device_type: str = "cpu") -> None:
        self._content = content
        self._device_type = device_type.lower() if isinstance(content, Array) else "cpu"
        self._handle: int | None = None

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: NDArray[Any], device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        if not isinstance(numpy_obj, np.ndarray):
            raise InvalidArgument(f"an OrtValue is made from a NumPy array, not from a {type(numpy_obj).__name__}")
        _element_types.code(numpy_obj.dtype)
        if is_on_host(device_type):
            return cls(np.require(numpy_obj, numpy_obj.dtype.newbyteorder("="), "C"))
        return cls(asarray(numpy_obj, numbered_device(device_id)), device_type)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: NDArray[Any], onnx_element_type: int) -> OrtValue:
        """Reads the array's bits as elements of a type that NumPy lacks."""
        dtype = _element_types.of_argument(onnx_element_type)
        if dtype.name.startswith(("int4", "uint4", "float4", "int2", "uint2")):
            raise _errors.NotImplemented(f"packed {dtype.name} elements are not read; pass an array of that type")
        if dtype.itemsize != data.itemsize:
            raise InvalidArgument(f"the bits of {data.dtype.name} elements cannot be read as {dtype.name}")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        zeros = np.zeros(shape, _element_types.of_argument(element_type))
        return cls.ortvalue_from_numpy(zeros, device_type, device_id)

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray | Array)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list) and all(isinstance(item, np.ndarray) for item in self._content)

    def is_sparse_tensor(self) -> bool:
        return False

    def device_name(self) -> str:
        return self._device_type

    def shape(self) -> list[int]:
        return list(self._tensor().shape)

    def element_type(self) -> int:
        return _element_types.code(self._tensor().dtype)

    def data_type(self) -> str:
        if self.is_tensor_sequence() and self._content:
            return f"seq({_element_types.tensor_type(self._content[0].dtype)})"
        return _element_types.tensor_type(self._tensor().dtype)

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self.shape()) * self._tensor().dtype.itemsize

    def data_ptr(self) -> int:
        """On the host, the address of the elements. On a device, a number that only an IOBinding understands."""
        if isinstance(tensor := self._tensor(), np.ndarray):
            return int(tensor.ctypes.data)
        if self._handle is None:
            self._handle = next(_handles)
            _by_handle[self._handle] = self
        return self._handle

    def numpy(self) -> NDArray[Any]:
        return np.asarray(self._tensor())

    def update_inplace(self, np_arr: NDArray[Any] | OrtValue) -> None:
        """Gives the value new elements of the same type and number. Bindings of it see them."""
        elements = np_arr.numpy() if isinstance(np_arr, OrtValue) else np.asarray(np_arr)
        tensor = self._tensor()
        if elements.dtype != tensor.dtype or elements.size != math.prod(tensor.shape):
            raise InvalidArgument(f"{describe(tensor)} cannot be updated with {describe(elements)}")
        self._write(elements.reshape(tensor.shape))

    def _tensor(self) -> NDArray[Any] | Array:
        if not self.is_tensor():
            raise InvalidArgument(f"the OrtValue is {'not a tensor' if self.has_value() else 'empty'}")
        return self._content

    def _device(self) -> Device | None:
        return self._content.device if isinstance(self._content, Array) else None

    def _write(self, tensor: NDArray[Any] | Array) -> None:
        """`tensor` has the value's type and shape."""
        if device := self._device():
            self._content = asarray(tensor, device)
        else:
            self._content[...] = np.asarray(tensor)


def value_with_handle(handle: int) -> OrtValue | None:
    return _by_handle.get(handle)


def content_of(value: Any) -> Any:
    return value._content if isinstance(value, OrtValue) else value


def describe(tensor: NDArray[Any] | Array) -> str:
    return f"{tensor.dtype.name}{list(tensor.shape)}"
