"""Immutable tensors on a device."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pumice import _convert, _dtypes, _native
from pumice._device import Device, device_of, open_device
from pumice._errors import InputError

_DLPACK_CPU = (1, 0)


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Array, Any], Any]:
    def on_host(self: Array, other: Any) -> Any:
        return compare(self.numpy(), other.numpy() if isinstance(other, Array) else other)

    return on_host


class Array:
    """A row-major tensor on a device. It never changes, though the work that fills it may still be under way."""

    __slots__ = ("__weakref__", "_handle")

    def __init__(self, handle: _native.Array) -> None:
        self._handle = handle

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._handle.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return _dtypes.to_numpy(self._handle.dtype)

    @property
    def device(self) -> Device:
        return device_of(self._handle.device())

    @property
    def is_donated(self) -> bool:
        """Whether it was given up to a call, after which it has only its shape, type and device."""
        return self._handle.is_donated()

    def wait(self) -> Array:
        """Waits for the work that fills the array, and raises what that work ran into."""
        self._handle.wait()
        return self

    def numpy(self) -> NDArray[Any]:
        """Waits, and returns a copy that is the caller's to change."""
        result = np.empty(self.shape, self.dtype)
        self._handle.copy_to(result)
        return result

    def __getitem__(self, index: Any) -> Array:
        """A part of the array, on the same device, by NumPy's rules for integers, slices, `...` and None."""
        items = list(index) if isinstance(index, tuple) else [index]
        spare = len(self.shape) - sum(item is not None and item is not ... for item in items)
        ellipses = [place for place, item in enumerate(items) if item is ...]
        if spare < 0 or len(ellipses) > 1:
            raise IndexError(f"{index!r} does not fit an array of {len(self.shape)} axes")
        gap = ellipses[0] if ellipses else len(items)
        items[gap : gap + 1] = [slice(None)] * spare

        sizes = iter(self.shape)
        ranges, shape = [], []
        for item in items:
            if item is None:
                shape.append(1)
                continue
            size = next(sizes)
            if isinstance(item, slice):
                taken = range(size)[item]
                ranges.append((taken.start, len(taken), taken.step if len(taken) > 1 else 1))
                shape.append(len(taken))
            elif not isinstance(item, int | np.integer) or isinstance(item, bool):
                raise IndexError(f"an Array takes integers, slices, ... and None as indices, not {type(item).__name__}")
            elif -size <= item < size:
                ranges.append((int(item) % size, 1, 1))
            else:
                raise IndexError(f"index {item} is out of range for axis {len(ranges)}, of size {size}")
        return Array(self._handle.part(ranges, shape))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            return np.asarray(self._view(ValueError), dtype, copy=False)
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        # A copy unless one is forbidden, because few consumers heed DLPack's read-only flag.
        host = self._view(BufferError) if copy is False else self.numpy()
        if self._handle.dtype is _native.DType.bf16:
            return _native.bits_as_bfloat16(host).__dlpack__(**options)
        return host.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an Array of no axes has no length, and cannot be iterated over")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    def item(self) -> Any:
        """Waits, and returns the only element as a Python number."""
        if any(size != 1 for size in self.shape):
            raise ValueError(f"only an Array of one element is a number, and this one has the shape {self.shape}")
        return self.numpy().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        if self.shape or self._handle.dtype.name[0] not in "iu":
            raise TypeError(f"only an integer of no axes is an index, not {self!r}")
        return int(self)

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)

    def __str__(self) -> str:
        return repr(self) if self.shape else str(self.numpy())

    def __repr__(self) -> str:
        return f"<pumice.Array {self._handle.dtype.name}[{','.join(map(str, self.shape))}] on {self.device.uri}>"

    def _view(self, error: type[Exception]) -> NDArray[Any]:
        if self.device.info["type"] != "cpu":
            raise error(f"an array on {self.device.uri} cannot be read without a copy")
        view = self.wait()._handle.view()  # which shares the memory for just as long as NumPy needs it
        return np.ndarray(self.shape, self.dtype, memoryview(view).toreadonly())


class Donated(Array):
    """An Array that is marked by `donate`."""

    __slots__ = ()


def donate(array: Array) -> Array:
    """Marks an argument of a model as given up: `weights = step(pumice.donate(weights), batch)`.

    The call may put a result of the same type and shape in its memory, and frees it otherwise. Every later use of the
    array raises InputError. Memory that a view, a snapshot of state or a DLPack export shares is never changed.
    """
    if not isinstance(array, Array):
        raise InputError(f"only an Array can be donated, not a {type(array).__name__}")
    return Donated(array._handle)


def asarray(value: Any, device: Device | str | None = None) -> Array:
    """Copies `value` to `device`, keeping its element type. An Array stays where it is unless a device is given."""
    if isinstance(value, Array):
        if device is None or (target := open_device(device)).address == value._handle.device().address:
            return value
        return Array(_native.transfer(value._handle, target))
    dtype, host = _convert.to_host(value, None, "asarray")
    return Array(_native.upload(host, dtype, open_device(device)))
