"""Makes each case's ONNX files and reference output, once, and keeps them in bench/exports."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import logging
import os
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.suite import Case, Precision

_HERE = Path(__file__).parent
_OPSET = 20


@functools.cache
def _folder() -> Path:
    """Named by all that decides the files, so that none is used stale."""
    sources = [(_HERE / name).read_text() for name in ("suite.py", "networks.py", "decoding.py", "exports.py")]
    versions = [importlib.metadata.version(name) for name in ("torch", "torchvision", "transformers", "onnxscript")]
    return _HERE / "exports" / hashlib.sha256(repr((sources, versions)).encode()).hexdigest()[:12]


def model_path(case: Case, precision: Precision) -> Path:
    return _folder() / f"{case.name}.{precision}.onnx"


def reference_path(case: Case) -> Path:
    return _folder() / f"{case.name}.npy"


def drop_stale() -> None:
    for folder in _folder().parent.glob("*"):
        if folder != _folder():
            shutil.rmtree(folder)


@contextlib.contextmanager
def _whole_or_absent(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"partial-{os.getpid()}-{path.name}")
    yield partial
    partial.rename(path)


def write_reference(case: Case) -> None:
    import torch

    from bench import networks

    place = "cuda" if case.is_heavy and torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False
    network = networks.build(case.network).to(place)
    inputs = [torch.from_numpy(array).to(place) for array in case.inputs("f32").values()]
    output = getattr(network, "reference", network)(*inputs).cpu()
    with _whole_or_absent(reference_path(case)) as path:
        np.save(path, output.numpy())


def write_model(case: Case, precision: Precision) -> None:
    import torch
    from onnxscript import optimizer

    from bench import decoding, networks

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    network = networks.build_in(case.network, precision)
    if isinstance(network, decoding.Decoder):
        with _whole_or_absent(model_path(case, precision)) as path:
            decoding.write_model(network, path, is_4_bit=case.name.endswith("4bit"))
        return
    network.is_exported = True
    inputs = case.inputs(precision)
    program = torch.onnx.export(
        network,
        tuple(map(torch.from_numpy, inputs.values())),
        input_names=list(inputs),
        output_names=["output"],
        opset_version=_OPSET,
        dynamo=True,
        # The exporter's optimiser has folded batch norms wrongly, so that is left to each engine.
        optimize=not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in network.modules()),
        verbose=False,
    )
    # Or each convolution's bias is computed from its input, and ONNX Runtime can neither fuse it nor change its layout.
    optimizer.fold_constants(program.model, onnx_shape_inference=True)
    optimizer.remove_unused_nodes(program.model)
    with _whole_or_absent(model_path(case, precision)) as path:
        program.save(path, external_data=False)
