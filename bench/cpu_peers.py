"""OpenVINO and ncnn. Both would compute in 16 bits where they can, and are told not to."""

from __future__ import annotations

import importlib.util
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import exports
from bench.jobs import Engine, Job, Prepared, Unavailable
from bench.suite import Inputs


def _openvino(job: Job) -> Prepared:
    import openvino

    options = {
        "INFERENCE_NUM_THREADS": job.setting.threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
    }
    compiled = openvino.Core().compile_model(exports.model_path(job.case, "f32"), "CPU", options)
    request = compiled.create_infer_request()
    return Prepared({"run": lambda inputs: request.infer(inputs, share_inputs=True)[0]}, openvino.__version__)


def _convert_for_ncnn(model: Path, folder: Path) -> Path:
    """Returns the file of the graph. The weights are beside it."""
    package = importlib.util.find_spec("pnnx")
    if package is None or package.origin is None:
        raise Unavailable("ncnn's converter, pnnx, is not installed")
    (folder / "model.onnx").symlink_to(model.resolve())
    command = [str(Path(package.origin).with_name("pnnx")), "model.onnx", "fp16=0"]
    if subprocess.run(command, cwd=folder, capture_output=True, check=False).returncode != 0:
        raise Unavailable("pnnx cannot convert this model")
    return folder / "model.ncnn.param"


def _ncnn(job: Job) -> Prepared:
    import ncnn

    network = ncnn.Net()
    network.opt.num_threads = job.setting.threads
    network.opt.use_vulkan_compute = False
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(network.opt, f"use_{option}", False)
    with tempfile.TemporaryDirectory() as folder:
        graph = _convert_for_ncnn(exports.model_path(job.case, "f32"), Path(folder))
        if network.load_param(str(graph)) != 0 or network.load_model(str(graph.with_suffix(".bin"))) != 0:
            raise Unavailable("ncnn lacks a layer of this model")

    def run(inputs: Inputs) -> NDArray[Any]:
        # It has no batch axis, and no 64-bit integers.
        arrays = [x[0].astype(np.int32) if x.dtype.kind == "i" else x[0] for x in inputs.values()]
        with network.create_extractor() as extractor:
            for index, array in enumerate(arrays):
                extractor.input(f"in{index}", ncnn.Mat(array))
            output = np.array(extractor.extract("out0")[1])
        return output.reshape(1, *np.squeeze(output).shape)

    return Prepared({"run": run}, ncnn.__version__)


CPU_PEERS = (Engine("openvino", _openvino, "openvino", on_cpu=True), Engine("ncnn", _ncnn, "ncnn", on_cpu=True))
