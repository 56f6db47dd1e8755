"""What it costs to leave a model's sizes open."""

from __future__ import annotations

import logging
import statistics
import time
import warnings
from pathlib import Path

import numpy as np

import pumice
from bench import exports
from bench.suite import TOLERANCES, Case, Precision

_ROUNDS, _ROUND_SECONDS = 5, 0.05


def model_path(case: Case, precision: Precision) -> Path:
    return exports.model_path(case, precision).with_name(f"{case.network}.open.{precision}.onnx")


def write_model(case: Case, precision: Precision) -> None:
    """With an open batch size, and for text an open length."""
    import torch

    from bench import networks

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    network = networks.build(case.network).to(getattr(torch, precision.replace("f", "float")))
    network.is_exported = True
    # A batch of 1 would be taken as fixed.
    pair = {name: torch.from_numpy(x[[0, 0]]) for name, x in case.inputs(precision).items()}
    axes = [{0: "batch", 1: "length"} if x.ndim == 2 else {0: "batch"} for x in pair.values()]
    names = {"input_names": list(pair), "output_names": ["output"]}
    # Unoptimised, since the exporter's optimiser has folded batch norms wrongly.
    program = torch.onnx.export(
        network, tuple(pair.values()), dynamic_shapes=axes, opset_version=20, optimize=False, verbose=False, **names
    )
    partial = model_path(case, precision).with_suffix(".partial.onnx")
    program.save(partial, external_data=False)
    partial.rename(model_path(case, precision))


def measure(case: Case, precision: Precision, uri: str) -> dict[str, float]:
    """One file with open sizes, loaded as it is and with those fixed. The two take turns."""
    path, inputs = model_path(case, precision), case.inputs(precision)
    dynamic = pumice.load(path, uri)
    sizes = (zip(tensor.shape or (), inputs[tensor.name].shape, strict=True) for tensor in dynamic.inputs)
    dims = {name: size for pairs in sizes for name, size in pairs if isinstance(name, str)}
    models = {"fixed ms": pumice.load(path, uri, dims=dims), "dynamic ms": dynamic}
    expected, found = (model.run(inputs)["output"].astype(np.float64) for model in models.values())
    if not (dims and np.linalg.norm(found - expected) < TOLERANCES[precision] * np.linalg.norm(expected)):
        raise ArithmeticError(f"{case.name} has no open sizes, or gives another result with them")
    times: dict[str, list[float]] = {name: [] for name in models}
    for round_ in range(-1, _ROUNDS):  # the first warms up
        for name, model in models.items():
            end = time.perf_counter() + _ROUND_SECONDS
            while (start := time.perf_counter()) < end:
                model.run(inputs)
                times[name] += [1e3 * (time.perf_counter() - start)] if round_ >= 0 else []
    medians = {name: statistics.median(values) for name, values in times.items()}
    return {**medians, "ratio": medians["dynamic ms"] / medians["fixed ms"]}
