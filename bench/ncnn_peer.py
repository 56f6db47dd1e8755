"""ncnn on Vulkan as a peer, with each network converted from PyTorch by pnnx."""

from __future__ import annotations

import importlib.util
import subprocess
import tempfile
from typing import Any

import ncnn
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bench import networks
from bench.jobs import Job, Prepared, Unavailable
from bench.suite import Inputs


class _WithFloatMask(nn.Module):
    """ncnn has no casts, and its attention takes a whole additive mask, which must stay finite in f16."""

    def __init__(self, text: networks.PooledText) -> None:
        super().__init__()
        self.bert = text.bert

    def forward(self, input_ids: Tensor, mask: Tensor) -> Tensor:
        return self.bert(input_ids=input_ids, attention_mask=mask).pooler_output


def _converted(inputs: Inputs) -> list[NDArray[Any]]:
    if "input_ids" not in inputs:
        return [array.astype(np.float32) for array in inputs.values()]
    mask = (inputs["attention_mask"].astype(np.float32) - 1) * 1e4
    return [inputs["input_ids"].astype(np.int32), np.repeat(mask[:, None, None, :], mask.shape[1], 2)]


def _convert(job: Job, folder: str) -> None:
    import pnnx  # type: ignore[import-not-found]

    network = networks.build(job.case.network)
    network = _WithFloatMask(network) if isinstance(network, networks.PooledText) else network
    examples = _converted(job.case.inputs("f32"))
    torch.jit.trace(network, tuple(map(torch.from_numpy, examples)), check_trace=False).save(f"{folder}/model.pt")
    shapes = ",".join(f"{list(x.shape)}{x.dtype.kind}32".replace(" ", "") for x in examples)
    subprocess.run([pnnx.EXEC_PATH, "model.pt", f"inputshape={shapes}"], cwd=folder, check=True, capture_output=True)


def prepare(job: Job) -> Prepared:
    if importlib.util.find_spec("pnnx") is None:
        raise Unavailable("pnnx, which converts its models, is not installed")
    if ncnn.get_gpu_count() == 0:
        raise Unavailable("ncnn finds no Vulkan device")
    net = ncnn.Net()
    net.opt.use_vulkan_compute = True
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = job.setting.precision == "f16"
    with tempfile.TemporaryDirectory() as folder:
        _convert(job, folder)
        if net.load_param(f"{folder}/model.ncnn.param") != 0 or net.load_model(f"{folder}/model.ncnn.bin") != 0:
            raise RuntimeError("ncnn cannot load what pnnx made")

    def run(inputs: Inputs) -> NDArray[Any]:
        arrays = _converted(inputs)
        with net.create_extractor() as extractor:
            for place, array in enumerate(arrays):
                extractor.input(f"in{place}", ncnn.Mat(array[0]))
            status, output = extractor.extract("out0")
            if status != 0:
                raise RuntimeError(f"ncnn failed with {status}")
            return np.array(output).reshape(1, -1)

    return Prepared({"run": run}, ncnn.__version__)
