"""Turns arrays as people pass them into the row-major ones of exact type that the library takes."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pumice import _dtypes
from pumice._errors import InputError
from pumice._native import DType


def to_host(value: Any, dtype: DType | None, subject: str) -> tuple[DType, NDArray[Any]]:
    """`value` as a clean array of `dtype`, or of its own type. Errors start with `subject`."""
    array = _read(value, subject)
    wanted = _dtypes.from_numpy(array.dtype) if dtype is None else dtype
    if wanted is None or not _holds_real_numbers(array):
        expected = f"{wanted.name} elements" if wanted is not None else "booleans, integers or floats of up to 64 bits"
        raise InputError(f"{subject}: expected {expected}, but got {_describe(value, array)}")
    target = _dtypes.to_numpy(wanted)
    limits = _dtypes.integer_range(wanted)
    if array.dtype != target and array.dtype.type.__module__ == "ml_dtypes":
        array = array.astype(np.float32)  # few of these types convert to each other
    if limits and not np.can_cast(array.dtype, target):
        if array.dtype.kind == "f" and isinstance(value, list | tuple):
            array = np.array(value, dtype=object)  # NumPy rounds a list's integers if no one type holds them all
        _check_integers(array, wanted, limits, subject)
    if array.dtype == object and not limits:
        array = np.asarray(array.tolist(), np.float64)
    with np.errstate(over="ignore"):
        return wanted, np.require(array, target, ("C_CONTIGUOUS", "ALIGNED"))


def _read(value: Any, subject: str) -> NDArray[Any]:
    if np.ma.is_masked(value):
        raise InputError(f"{subject}: the array has masked elements; give them values with .filled()")
    torch = sys.modules.get("torch")
    try:
        if torch and isinstance(value, torch.Tensor):
            # Its __array__ and __dlpack__ refuse tensors that need gradients, and NumPy's DLPack has no bf16.
            if value.dtype == torch.bfloat16:
                return np.asarray(value.float().numpy(force=True), _dtypes.to_numpy(DType.bf16))
            return np.asarray(value.numpy(force=True))
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        return np.asarray(value)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise InputError(f"{subject}: this {type(value).__name__} cannot be read as an array: {error}") from None


def _holds_real_numbers(array: NDArray[Any]) -> bool:
    if array.dtype == object:
        return all(isinstance(item, int | float | np.integer | np.floating | np.bool_) for item in array.flat)
    return array.dtype.kind in "biuf" or _dtypes.from_numpy(array.dtype) is not None


def _describe(value: Any, array: NDArray[Any]) -> str:
    if array.dtype.kind in "US":
        return "text"
    if array.dtype == object and array.ndim == 0:
        return "None" if value is None else f"a {type(value).__name__}"
    return f"{array.dtype.name} elements"


def _check_integers(array: NDArray[Any], dtype: DType, limits: tuple[int, int], subject: str) -> None:
    """Refuses values that the integer or boolean type `dtype` does not hold exactly."""
    if array.size == 0:
        return
    if array.dtype.kind not in "iu":
        with np.errstate(invalid="ignore"):
            fractions = array[np.asarray(array % 1 != 0, bool)]
        if fractions.size:
            raise InputError(f"{subject}: expected {dtype.name} elements, but {fractions[0]} is not an integer")
    lowest, highest = limits
    for extreme in (int(array.min()), int(array.max())):
        if not lowest <= extreme <= highest:
            raise InputError(
                f"{subject}: {extreme} is out of range for {dtype.name}, which holds {lowest} to {highest}"
            )
