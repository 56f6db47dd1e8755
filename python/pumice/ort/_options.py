"""The options of sessions and of calls.

Most tune ONNX Runtime's own workings or permit an approximation, and so have no effect. One that would change a result
is either honoured or refused.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pumice.ort import _errors
from pumice.ort._providers import CPU, GPU
from pumice.ort._values import OrtValue


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class OrtExecutionProviderDevicePolicy(enum.IntEnum):
    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


# The entries that Pumice cannot honour: the values that ask for nothing, and what to say of any other.
_REFUSED_ENTRIES = {
    "session.load_model_format": (("", "ONNX"), "Pumice does not read the ORT format; load the ONNX file"),
    "session.model_external_initializers_file_folder_path": (("",), "load the model by its path, beside its data"),
    "ep.context_enable": (("", "0"), "to store a compiled model, use session.model.save()"),
}


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"the options have no entry {key!r}")
    return entries[key]


@dataclass
class SessionOptions:
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    _dims: dict[str, int] = field(default_factory=dict, init=False)
    _dims_by_denotation: dict[str, int] = field(default_factory=dict, init=False)
    _entries: dict[str, str] = field(default_factory=dict, init=False)
    _initializers: dict[str, OrtValue] = field(default_factory=dict, init=False)
    _providers: list[tuple[str, Mapping[str, Any]]] = field(default_factory=list, init=False)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._dims[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._dims_by_denotation[denotation.upper()] = size

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Replaces the model's initializer of this name."""
        self._initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Replaces initializers whose data lies in other files, which then need not exist."""
        self._initializers.update(zip(names, values, strict=True))

    def add_external_initializers_from_files_in_memory(self, *_files: Any) -> None:
        raise _errors.NotImplemented("external data cannot be given as files in memory; use add_external_initializers")

    def register_custom_ops_library(self, path: str) -> None:
        raise _errors.NotImplemented(f"Pumice cannot run the operators in {path!r}, which are built for ONNX Runtime")

    def add_session_config_entry(self, key: str, value: str) -> None:
        if key in _REFUSED_ENTRIES:
            harmless, advice = _REFUSED_ENTRIES[key]
            if value not in harmless:
                raise _errors.NotImplemented(f"{key} cannot be {value!r}: {advice}")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_provider(self, name: str, options: Mapping[str, Any]) -> None:
        self._providers.append((name, options))

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy) -> None:
        policies = OrtExecutionProviderDevicePolicy
        self.add_provider(CPU if policy in (policies.DEFAULT, policies.PREFER_CPU) else GPU, {})

    def has_providers(self) -> bool:
        return bool(self._providers)


@dataclass
class RunOptions:
    terminate: bool = False
    """While it is set, no call starts, and one that is under way fails when it ends."""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False

    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: Any) -> None:
        raise _errors.NotImplemented("Pumice does not read adapters; pass their parameters as inputs of the call")
