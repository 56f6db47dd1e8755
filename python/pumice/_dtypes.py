"""The library's element types as NumPy's."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pumice._errors import UnsupportedError
from pumice._native import DType

# NumPy has these through the package ml_dtypes.
_EXTENSIONS = {
    "bf16": "bfloat16",
    **{f"i{bits}": f"int{bits}" for bits in (2, 4)},
    **{f"u{bits}": f"uint{bits}" for bits in (2, 4)},
    "f4e2m1": "float4_e2m1fn",
    **{f"f8{kind}": f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")},
    "f8e8m0": "float8_e8m0fnu",
}
_NUMPY_NAMES = {
    DType[short]: name
    for short, name in {
        "bool": "bool",
        **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
        **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
        **_EXTENSIONS,
    }.items()
}
_BY_NUMPY_NAME = {name: dtype for dtype, name in _NUMPY_NAMES.items()}


@functools.cache
def to_numpy(dtype: DType) -> np.dtype[Any]:
    if dtype.name not in _EXTENSIONS:
        return np.dtype(_NUMPY_NAMES[dtype])
    try:
        import ml_dtypes
    except ImportError:
        message = f"{dtype.name} inputs and outputs need the package ml_dtypes, which is not installed"
        raise UnsupportedError(message) from None
    return np.dtype(getattr(ml_dtypes, _NUMPY_NAMES[dtype]))


class _ByNumber(dict[int, np.dtype[Any]]):
    def __missing__(self, number: int) -> np.dtype[Any]:
        return self.setdefault(number, to_numpy(DType(number)))


BY_NUMBER = _ByNumber()
"""NumPy's types for the bindings, which would take longer to hash a member of an enumeration."""


def integer_range(dtype: DType) -> tuple[int, int] | None:
    """The least and the greatest value of a boolean or integer type."""
    if dtype is DType.bool:
        return 0, 1
    if dtype.name[0] not in "iu":
        return None
    count = 1 << int(dtype.name[1:])
    return (0, count - 1) if dtype.name[0] == "u" else (-count // 2, count // 2 - 1)


def from_numpy(dtype: np.dtype[Any]) -> DType | None:
    """The element type with the same values, whatever the byte order."""
    return _BY_NUMPY_NAME.get(dtype.name)
