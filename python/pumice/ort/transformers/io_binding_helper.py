"""Converts the names of types, as Optimum does when it prepares a call."""

from __future__ import annotations

from typing import Any

import numpy as np

from pumice.ort import _element_types


class TypeHelper:
    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type[np.generic]:
        return _element_types.of_tensor_type(ort_type).type

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return _element_types.code(_element_types.of_tensor_type(ort_type))

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        import torch

        return getattr(torch, _element_types.of_tensor_type(ort_type).name)
