"""Another name for `onnxruntime_pybind11_state`."""

from pumice.ort.capi.onnxruntime_pybind11_state import *  # noqa: F403
