"""What ONNX Runtime's extension module holds."""

# ruff: noqa: F401, F403
from pumice.ort._environment import disable_telemetry_events, get_version_string, set_default_logger_severity
from pumice.ort._errors import *
from pumice.ort._options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from pumice.ort._providers import get_all_providers, get_available_providers, get_device
from pumice.ort._signature import ModelMetadata, NodeArg
from pumice.ort._values import OrtValue
