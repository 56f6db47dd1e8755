"""Element types by their numbers in ONNX and their names in ONNX Runtime."""

from __future__ import annotations

from typing import Any

import numpy as np

from pumice import _dtypes
from pumice._native import DType
from pumice.ort._errors import InvalidArgument

_BY_CODE = {
    1: (DType.f32, "float"),
    2: (DType.u8, "uint8"),
    3: (DType.i8, "int8"),
    4: (DType.u16, "uint16"),
    5: (DType.i16, "int16"),
    6: (DType.i32, "int32"),
    7: (DType.i64, "int64"),
    9: (DType.bool, "bool"),
    10: (DType.f16, "float16"),
    11: (DType.f64, "double"),
    12: (DType.u32, "uint32"),
    13: (DType.u64, "uint64"),
    16: (DType.bf16, "bfloat16"),
    17: (DType.f8e4m3fn, "float8e4m3fn"),
    18: (DType.f8e4m3fnuz, "float8e4m3fnuz"),
    19: (DType.f8e5m2, "float8e5m2"),
    20: (DType.f8e5m2fnuz, "float8e5m2fnuz"),
    21: (DType.u4, "uint4"),
    22: (DType.i4, "int4"),
    23: (DType.f4e2m1, "float4e2m1"),
    24: (DType.f8e8m0, "float8e8m0"),
    25: (DType.u2, "uint2"),
    26: (DType.i2, "int2"),
}
_STRING = 8
_CODES: dict[DType | None, int] = {dtype: code for code, (dtype, _) in _BY_CODE.items()}
_BY_TENSOR_TYPE = {f"tensor({name})": dtype for dtype, name in _BY_CODE.values()}


def code(dtype: np.dtype[Any]) -> int:
    if dtype.kind in "OU":
        return _STRING
    if (known := _dtypes.from_numpy(dtype)) is None:
        raise InvalidArgument(f"a tensor cannot hold {dtype.name} elements")
    return _CODES[known]


def tensor_type(dtype: np.dtype[Any]) -> str:
    """Such as "tensor(float)"."""
    number = code(dtype)
    return f"tensor({'string' if number == _STRING else _BY_CODE[number][1]})"


def of_tensor_type(text: str) -> np.dtype[Any]:
    if text not in _BY_TENSOR_TYPE:
        raise InvalidArgument(f"{text!r} is not a tensor of numbers")
    return _dtypes.to_numpy(_BY_TENSOR_TYPE[text])


def of_argument(element_type: Any) -> np.dtype[Any]:
    """What an `element_type` argument means: a type of NumPy's, or its number in ONNX."""
    try:
        dtype = _BY_CODE[element_type][0] if isinstance(element_type, int) else None
        dtype = dtype or _dtypes.from_numpy(np.dtype(element_type))
    except (KeyError, TypeError):
        dtype = None
    if dtype is None or element_type is None:
        raise InvalidArgument(f"{element_type!r} is not a type of numbers")
    return _dtypes.to_numpy(dtype)
