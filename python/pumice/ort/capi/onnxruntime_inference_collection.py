"""Where ONNX Runtime defines its classes in Python."""

from pumice.ort._binding import IOBinding
from pumice.ort._session import InferenceSession
from pumice.ort._values import OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtValue"]
