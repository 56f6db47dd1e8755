"""The inner modules of ONNX Runtime that libraries import.

After `install()`, Python loads these files a second time, as `onnxruntime.capi`. So they define nothing of their own.
"""

from pumice.ort.capi import _pybind_state, onnxruntime_inference_collection, onnxruntime_pybind11_state

__all__ = ["_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state"]
