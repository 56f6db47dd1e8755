"""ONNX Runtime's interface, so that a script written for it needs only `import pumice.ort as ort`."""

from __future__ import annotations

import enum
import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pumice._device import Device, get_device, get_first_device
from pumice._errors import Error, InputError, UnsupportedError
from pumice._loading import load
from pumice._model import Model, TensorInfo

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "get_available_providers",
    "set_default_logger_severity",
]

_CPU = "CPUExecutionProvider"
_GPU = "PumiceExecutionProvider"
_TYPE_NAMES = {"float32": "float", "float64": "double"}

Provider = str | tuple[str, Mapping[str, Any]]


class GraphOptimizationLevel(enum.Enum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.Enum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """Only the threads and the dimensions count. Any other option may be set, and changes no result."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    log_severity_level: int = -1
    _dims: dict[str, int] = field(default_factory=dict)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._dims[name] = size

    def add_session_config_entry(self, key: str, value: str) -> None:
        """These tune ONNX Runtime's own workings, which Pumice does not have."""


@dataclass
class RunOptions:
    terminate: bool = False
    """Refuses calls that start while it is set."""
    log_severity_level: int = -1

    def add_run_config_entry(self, key: str, value: str) -> None:
        """These tune ONNX Runtime's own workings, which Pumice does not have."""


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """A model on the device that the first provider stands for.

    That is the CPU for "CPUExecutionProvider", the default device for any other of ONNX Runtime's providers or for
    none, and its own device for a URI such as "vulkan://1".
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: Any = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **_options: Any,
    ) -> None:
        self._source = path_or_bytes
        self._options = sess_options or SessionOptions()
        self.set_providers(providers, provider_options)

    @property
    def model(self) -> Model:
        return self._model

    def set_providers(
        self, providers: Sequence[Provider] | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Loads the model again, on the device that these stand for."""
        first = providers if isinstance(providers, str) else next(iter(providers or ()), _GPU)
        name, options = (first, next(iter(provider_options or ()), {})) if isinstance(first, str) else first
        device = _open_device(name, int(options.get("device_id", 0)), self._options.intra_op_num_threads)
        dims = getattr(self._options, "_dims", {})  # ONNX Runtime's own options have none that can be read
        try:
            self._model = load(self._source, device, dims=dims)
        except InputError:  # ONNX Runtime passes over a name that the model lacks
            used = {size for info in load(self._source, device).inputs for size in info.shape or ()}
            self._model = load(self._source, device, dims={key: size for key, size in dims.items() if key in used})
        self._provider = _CPU if device.info["type"] == "cpu" else name
        self._output_names = dict.fromkeys(info.name for info in self._model.outputs)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The outputs that are named, in that order, or else all of them."""
        names = [] if output_names is None else list(output_names)
        if isinstance(output_names, str) or any(name not in self._output_names for name in names):
            raise InputError(f"output_names is {output_names!r}, but must list some of {list(self._output_names)}")
        if run_options is not None and run_options.terminate:
            raise Error("the call was cancelled")
        results = self._model.run(input_feed)
        return [results[name] for name in names or (info.name for info in self._model.outputs)]

    def get_inputs(self) -> list[NodeArg]:
        return [_describe(info) for info in self._model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [_describe(info) for info in self._model.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """None: every initializer is compiled in."""
        return []

    def get_providers(self) -> list[str]:
        return list(dict.fromkeys([self._provider, _CPU]))

    def get_session_options(self) -> Any:
        return self._options

    def get_modelmeta(self) -> ModelMetadata:
        """Needs the package onnx."""
        try:
            import onnx
        except ImportError:
            raise UnsupportedError("get_modelmeta needs the package onnx, which is not installed") from None
        file = self._source if isinstance(self._source, str | os.PathLike) else io.BytesIO(self._source)
        model = onnx.load(file, "protobuf", load_external_data=False)
        return ModelMetadata(
            producer_name=model.producer_name,
            graph_name=model.graph.name,
            graph_description=model.graph.doc_string,
            domain=model.domain,
            description=model.doc_string,
            version=model.model_version,
            custom_metadata_map={entry.key: entry.value for entry in model.metadata_props},
        )


def get_available_providers() -> list[str]:
    return [_CPU] if get_first_device().info["type"] == "cpu" else [_GPU, _CPU]


def set_default_logger_severity(severity: int) -> None:
    """Does nothing: Pumice's messages go to the logger "pumice"."""


def _open_device(provider: str, device_id: int, threads: int) -> Device:
    if provider != _CPU and not provider.endswith("ExecutionProvider"):
        return get_device(provider)
    device = get_device("cpu") if provider == _CPU else get_first_device()
    if device.info["type"] == "cpu":
        return get_device(f"cpu://?threads={threads}") if threads > 0 else device
    return get_device(f"{device.uri.partition(':')[0]}://{device_id}") if device_id else device


def _describe(info: TensorInfo) -> NodeArg:
    return NodeArg(info.name, f"tensor({_TYPE_NAMES.get(info.dtype.name, info.dtype.name)})", list(info.shape or ()))
