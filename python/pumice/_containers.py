"""ONNX's sequences, optionals and maps, and their way to and from the tensors that the library takes and gives.

`src/formats/onnx/containers.hpp` describes those tensors.
"""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pumice import _convert, _dtypes
from pumice._errors import InputError, ModelError
from pumice._native import DType

Shape = tuple[int | str | None, ...] | None


def _numbers(*numbers: int) -> NDArray[np.uint8]:
    return np.array(numbers, np.int64).view(np.uint8)


@dataclass(frozen=True)
class Packed:
    """A list of arrays, an array or None, or a list or None."""

    dtype: DType
    shape: Shape
    is_sequence: bool
    is_optional: bool

    def to_tensor(self, value: Any, subject: str) -> NDArray[np.uint8]:
        if value is None and self.is_optional:
            return np.empty(0, np.uint8)
        if self.is_sequence and not isinstance(value, list | tuple):
            raise InputError(f"{subject}: expected a list of arrays, but got a {type(value).__name__}")
        items = value if self.is_sequence else [value]
        parts = [_numbers(len(items))]
        for place, item in enumerate(items):
            _, array = _convert.to_host(item, self.dtype, f"{subject}[{place}]" if self.is_sequence else subject)
            parts += [_numbers(array.ndim, *array.shape), array.reshape(-1).view(np.uint8)]
        return np.concatenate(parts)

    def from_tensor(self, packed: NDArray[np.uint8]) -> Any:
        if packed.size == 0:
            return None
        dtype, items, offset = _dtypes.to_numpy(self.dtype), [], 8
        for _ in range(*struct.unpack_from("q", packed.data)):
            (rank,) = struct.unpack_from("q", packed.data, offset)
            shape = struct.unpack_from(f"{rank}q", packed.data, offset + 8)
            start = offset + 8 + 8 * rank
            offset = start + math.prod(shape) * dtype.itemsize
            items.append(packed[start:offset].copy().view(dtype).reshape(shape))
        return items if self.is_sequence else items[0]


@dataclass(frozen=True)
class Row:
    """A dict of numbers. Keys that the model does not look up count for nothing."""

    dtype: DType
    has_text_keys: bool
    columns: Mapping[str | int, int]

    def to_tensor(self, value: Any, subject: str) -> NDArray[Any]:
        if not isinstance(value, Mapping):
            raise InputError(f"{subject}: expected a dict, but got a {type(value).__name__}")
        for key in value:
            if not isinstance(key, str if self.has_text_keys else int | np.integer):
                raise InputError(f"{subject}: the key {key!r} is not {'text' if self.has_text_keys else 'an integer'}")
        known = [key for key in value if key in self.columns]
        _, numbers = _convert.to_host([value[key] for key in known], self.dtype, subject)
        if numbers.size != len(known):
            raise InputError(f"{subject}: each value of the dict must be one number")
        row = np.zeros((1, len(self.columns)), numbers.dtype)
        row[0, [self.columns[key] for key in known]] = numbers.reshape(-1)
        return row


Container = Packed | Row


def _packed(form: Mapping[str, Any]) -> Packed:
    shape = tuple(form["shape"]) if "shape" in form and not form["is_sequence"] else None
    return Packed(DType[form["dtype"]], shape, bool(form["is_sequence"]), bool(form["is_optional"]))


def _row(form: Mapping[str, Any]) -> Row:
    return Row(DType[form["dtype"]], bool(form["has_text_keys"]), {key: i for i, key in enumerate(form["keys"])})


@dataclass(frozen=True)
class Containers:
    """Those of a model's inputs and outputs that are not plain tensors, by name."""

    inputs: Mapping[str, Container] = field(default_factory=dict)
    outputs: Mapping[str, Packed] = field(default_factory=dict)

    @staticmethod
    def from_json(text: bytes) -> Containers:
        try:
            ports = json.loads(text)
            return Containers(
                {name: _row(form) if "keys" in form else _packed(form) for name, form in ports["inputs"].items()},
                {name: _packed(form) for name, form in ports["outputs"].items()},
            )
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ModelError(f"the description of the model's inputs and outputs is damaged: {error!r}") from None

    def to_tensors(self, given: Iterable[tuple[str, Any]], expected: Iterable[str]) -> Iterator[tuple[str, Any]]:
        """A call's arguments. An optional input that is left out is empty."""
        missing = set(expected)
        for name, value in given:
            missing.discard(name)
            container = self.inputs.get(name)
            yield name, container.to_tensor(value, f'input "{name}"') if container else value
        for name, container in self.inputs.items():
            if name in missing and isinstance(container, Packed) and container.is_optional:
                yield name, container.to_tensor(None, name)

    def from_tensor(self, name: str, result: Any) -> Any:
        container = self.outputs.get(name)
        return container.from_tensor(np.asarray(result)) if container else result
