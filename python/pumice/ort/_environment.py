"""The functions that are about ONNX Runtime as a whole."""

from __future__ import annotations

from pumice import _native
from pumice._errors import UnsupportedError

VERSION = "1.24.2"
"""The release of ONNX Runtime whose interface this is. Libraries compare it with the oldest that runs their models."""


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"Pumice {_native.VERSION}, with the interface of ONNX Runtime {VERSION}"


def set_seed(seed: int) -> None:
    raise UnsupportedError("there is no seed for all models; give the model's random operators the attribute `seed`")


def set_default_logger_severity(severity: int) -> None:
    """Does nothing: Pumice's messages go to the logger "pumice"."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Does nothing: Pumice's messages go to the logger "pumice"."""


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """Does nothing: sessions on the CPU always share their threads."""


def enable_telemetry_events() -> None:
    """Does nothing: Pumice has no telemetry."""


def disable_telemetry_events() -> None:
    """Does nothing: Pumice has no telemetry."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Does nothing: Pumice needs none of these libraries."""
