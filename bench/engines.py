"""Pumice and its peers. Each runs a case from ordinary NumPy arrays to an ordinary NumPy array."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import exports
from bench.jobs import VULKAN_PEER_CASES, Engine, Job, Prepared, Run, Unavailable
from bench.suite import CACHED_TOKENS, Inputs, Precision, initial_cache

_WEBGPU = "WebGpuExecutionProvider"


def _decoding(step: Run, set_cache: Callable[[Any], None], precision: Precision, version: str) -> Prepared:
    """For an exported decoder, whose mask grows with its cache."""
    cache, length = initial_cache(precision), CACHED_TOKENS

    def run(inputs: Inputs) -> NDArray[Any]:
        nonlocal length
        length += 1
        return step({**inputs, "attention_mask": np.ones((1, length), np.int64)})

    def rewind() -> None:
        nonlocal length
        length = CACHED_TOKENS
        set_cache(cache)

    return Prepared({"run": run}, version, rewind=rewind)


def _pumice_from_pytorch(job: Job) -> Prepared:
    import pumice.torch
    from bench import networks

    network = networks.build_in(job.case.network, job.setting.precision)
    examples = [networks.to_tensor(array) for array in job.case.inputs(job.setting.precision).values()]
    model = pumice.torch.export(network, examples, device=job.setting.device)
    names, output = [port.name for port in model.inputs], model.outputs[0].name

    def run(inputs: Inputs) -> NDArray[Any]:
        return model.run(dict(zip(names, inputs.values(), strict=True)))[output]

    return Prepared({"run": run}, pumice.__version__, model.stats)


def _pumice(job: Job) -> Prepared:
    import pumice

    if job.case.is_heavy:
        return _pumice_from_pytorch(job)
    if job.case.is_decode:
        path = exports.model_path(job.case, job.setting.precision)
        decoder = pumice.load(path, job.setting.device, state={"present.*": "past_key_values.*"})
        prepared = _decoding(
            lambda inputs: decoder.run(inputs)["logits"],
            decoder.state.update,
            job.setting.precision,
            pumice.__version__,
        )
        return replace(prepared, details=decoder.stats)
    model = pumice.load(exports.model_path(job.case, job.setting.precision), job.setting.device)
    return Prepared({"run": lambda inputs: model.run(inputs)["output"]}, pumice.__version__, model.stats)


def _onnxruntime(provider: str, job: Job) -> Prepared:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    providers: list[str] | None = [provider]
    if provider not in onnxruntime.get_available_providers():
        if provider != _WEBGPU or importlib.util.find_spec("onnxruntime_ep_webgpu") is None:
            raise Unavailable(f"this build of ONNX Runtime has no {provider}")
        plugin = importlib.import_module("onnxruntime_ep_webgpu")
        onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
        devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == provider]
        if not devices:
            raise Unavailable("ONNX Runtime's WebGPU plugin finds no GPU")
        options.add_provider_for_devices(devices[:1], {})
        providers = None
    options.intra_op_num_threads = job.setting.threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(exports.model_path(job.case, job.setting.precision), options, providers)
    if provider not in session.get_providers():
        raise Unavailable(f"{provider} did not start")
    if job.case.is_decode:
        cache: Inputs = {}

        def step(inputs: Inputs) -> NDArray[Any]:
            output, *present = session.run(None, {**inputs, **cache})
            cache.update(zip(cache, present, strict=True))
            return output

        return _decoding(step, cache.update, job.setting.precision, onnxruntime.__version__)
    return Prepared({"run": lambda inputs: session.run(None, inputs)[0]}, onnxruntime.__version__)


def _pytorch(job: Job, *, graphed: bool = False, compiled: bool = False) -> Prepared:
    from bench import pytorch  # which imports PyTorch

    return pytorch.prepare(job, graphed=graphed, compiled=compiled)


def _from_module(name: str, job: Job) -> Prepared:
    prepared: Prepared = importlib.import_module(f"bench.{name}").prepare(job)
    return prepared


PUMICE = Engine("pumice", _pumice, "pumice", on_cpu=True, on_gpu=True)
PEERS = (
    Engine("torch-eager", _pytorch, "torch", on_cpu=True, on_gpu=True),
    Engine("torch-graph", partial(_pytorch, graphed=True), "torch", on_gpu=True),
    Engine("torch-compile", partial(_pytorch, graphed=True, compiled=True), "torch", on_gpu=True),
    Engine("ort-cpu", partial(_onnxruntime, "CPUExecutionProvider"), "onnxruntime", on_cpu=True),
    Engine("ort-webgpu", partial(_onnxruntime, _WEBGPU), "onnxruntime", on_gpu=True),
    Engine("ncnn", partial(_from_module, "ncnn_peer"), "ncnn", on_gpu=True, only=VULKAN_PEER_CASES),
    Engine("iree", partial(_from_module, "iree_peer"), "iree", on_gpu=True, only=VULKAN_PEER_CASES),
)
