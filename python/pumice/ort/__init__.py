"""ONNX Runtime's interface. A script needs only `import pumice.ort as ort`, and a library needs `install()`."""

from pumice.ort._binding import IOBinding
from pumice.ort._environment import (
    VERSION,
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from pumice.ort._install import install
from pumice.ort._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtExecutionProviderDevicePolicy,
    RunOptions,
    SessionOptions,
)
from pumice.ort._providers import get_all_providers, get_available_providers, get_device
from pumice.ort._session import InferenceSession
from pumice.ort._signature import ModelMetadata, NodeArg
from pumice.ort._values import OrtValue

# Scripts name the exceptions as `ort.capi.onnxruntime_pybind11_state.Fail`, with no import of their own.
from pumice.ort import capi  # isort: skip

__version__ = VERSION

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtExecutionProviderDevicePolicy",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]
