"""Pumice and its peers. Each runs a case from ordinary NumPy arrays to an ordinary NumPy array."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from numpy.typing import NDArray

from bench import exports
from bench.suite import Case, Inputs, Precision

Run = Callable[[Inputs], NDArray[Any]]


class Unavailable(Exception):
    """The engine cannot run on this machine, which is no fault."""


@dataclass(frozen=True)
class Setting:
    device: str  # Pumice's URI
    on_gpu: bool
    precision: Precision
    threads: int
    runs: int


@dataclass(frozen=True)
class Job:
    case: Case
    setting: Setting
    # Engines load and compile side by side. Each calls this before it runs anything, since their own tuning
    # measures time too, and from then on has the machine to itself.
    wait_for_turn: Callable[[], None]


@dataclass(frozen=True)
class Prepared:
    ways: dict[str, Run]  # where there are several, the fastest counts
    version: str
    details: Callable[[], Any] = field(default=lambda: None)


@dataclass(frozen=True)
class Engine:
    name: str
    prepare: Callable[[Job], Prepared]
    package: str
    on_cpu: bool = False
    on_gpu: bool = False

    @property
    def reads_onnx(self) -> bool:
        return self.package != "torch"

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    def precision(self, setting: Setting) -> Precision:
        """A CPU engine beside a GPU keeps to f32, in which it is fastest."""
        return "f32" if setting.on_gpu and not self.on_gpu else setting.precision


def _pumice(job: Job) -> Prepared:
    import pumice

    model = pumice.load(exports.model_path(job.case, job.setting.precision), job.setting.device)
    return Prepared({"run": lambda inputs: model.run(inputs)["output"]}, pumice.__version__, model.stats)


def _onnxruntime(provider: str, job: Job) -> Prepared:
    import onnxruntime

    if provider not in onnxruntime.get_available_providers():
        raise Unavailable(f"this build of ONNX Runtime has no {provider}")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.setting.threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(exports.model_path(job.case, job.setting.precision), options, [provider])
    if provider not in session.get_providers():
        raise Unavailable(f"{provider} did not start")
    return Prepared({"run": lambda inputs: session.run(None, inputs)[0]}, onnxruntime.__version__)


def _pytorch(job: Job, *, graphed: bool = False, compiled: bool = False) -> Prepared:
    from bench import pytorch

    return pytorch.prepare(job, graphed=graphed, compiled=compiled)


PUMICE = Engine("pumice", _pumice, "pumice", on_cpu=True, on_gpu=True)
PEERS = (
    Engine("torch-eager", _pytorch, "torch", on_cpu=True, on_gpu=True),
    Engine("torch-graph", partial(_pytorch, graphed=True), "torch", on_gpu=True),
    Engine("torch-compile", partial(_pytorch, graphed=True, compiled=True), "torch", on_gpu=True),
    Engine("ort-cpu", partial(_onnxruntime, "CPUExecutionProvider"), "onnxruntime", on_cpu=True),
    Engine("ort-webgpu", partial(_onnxruntime, "WebGpuExecutionProvider"), "onnxruntime", on_gpu=True),
)
