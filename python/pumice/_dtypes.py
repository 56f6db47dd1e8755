"""The library's element types as NumPy's."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pumice._errors import UnsupportedError
from pumice._native import DType

_NUMPY_NAMES = {
    DType[short]: name
    for short, name in {
        "bool": "bool",
        **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
        **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
        "bf16": "bfloat16",
    }.items()
}
_BY_NUMPY_NAME = {name: dtype for dtype, name in _NUMPY_NAMES.items()}


@functools.cache
def to_numpy(dtype: DType) -> np.dtype[Any]:
    if dtype is not DType.bf16:
        return np.dtype(_NUMPY_NAMES[dtype])
    try:
        import ml_dtypes
    except ImportError:
        raise UnsupportedError("bf16 inputs and outputs need the package ml_dtypes, which is not installed") from None
    return np.dtype(ml_dtypes.bfloat16)


def from_numpy(dtype: np.dtype[Any]) -> DType | None:
    """The element type with the same values, whatever the byte order."""
    return _BY_NUMPY_NAME.get(dtype.name)
