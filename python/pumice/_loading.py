"""`pumice.load`: checks its options, and hands its source to the front end that reads it."""

from __future__ import annotations

import importlib.util
import operator
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pumice import _messages, _native
from pumice._device import Device, open_device
from pumice._errors import InputError, ModelError, UnsupportedError
from pumice._keras_path import as_keras_path
from pumice._model import Model, checked_count, encoded_names, named_tensors, precision_named

_TUNED_CANDIDATES = 16


def _checked_dims(dims: Mapping[str, int], option: str) -> dict[str, int]:
    if not isinstance(dims, Mapping):
        raise InputError(f"{option} maps names to sizes, but is a {type(dims).__name__}")
    for name, size in dims.items():
        if not (isinstance(name, str) and isinstance(size, int | np.integer) and 0 <= size < 2**63):
            raise InputError(f"{option} maps names to sizes of 0 or more, but has {name!r}: {size!r}")
    return {name: operator.index(size) for name, size in dims.items()}


def quantization_named(name: str | None) -> _native.Quantization:
    if name not in (None, "q4", "q8"):
        raise InputError(f'quantize is "q4", "q8" or None, not {name!r}')
    return _native.Quantization[name or "none"]


def _load_keras(path: Path, device: Device | str | None, precision: Literal["f16", "bf16", "f32"] | None) -> Model:
    if missing := [name for name in ("tensorflow", "keras") if importlib.util.find_spec(name) is None]:
        raise UnsupportedError(f"a .keras file is read by Keras on TensorFlow; pip install {' '.join(missing)}")
    import pumice.tf

    return pumice.tf.compile(path, device=device, precision=precision)


def load(
    source: str | os.PathLike[str] | bytes | bytearray | memoryview,
    device: Device | str | None = None,
    *,
    precision: Literal["f16", "bf16", "f32"] | None = None,
    quantize: Literal["q4", "q8"] | None = None,
    dims: Mapping[str, int] | None = None,
    max_dims: Mapping[str, int] | None = None,
    outputs: Sequence[str] | None = None,
    state: Mapping[str, str] | None = None,
    function: str | None = None,
    weights: Mapping[str, Any] | None = None,
    tune: bool | int = False,
) -> Model:
    """Compiles a model from a file or from bytes.

    Args:
        source: The path of a module file, an ONNX file, StableHLO text or a GGUF file, or its contents. Or a language
            model's folder with config.json and safetensors, the path of a `.keras` file, or PyTorch's ExportedProgram.
        device: A URI or a Device. By default, `get_first_device()`.
        precision: "f16" permits 16-bit storage where the device gains from it, and "f32" widens a 16-bit model.
            "bf16" permits bf16 products on a CPU that has instructions for them. Inputs and outputs keep their types.
        quantize: Packs a language model's float weights into blocks of 4 or 8 bits as it loads.
        dims: Sizes for named dimensions, which are then fixed.
        max_dims: Compiles and reserves memory now for every size of these dimensions up to the one given.
        outputs: The outputs to give, in this order. The rest are dropped, with the work that only they need.
        state: Outputs that stay on the device, each with the input that it becomes in the next call. A name is exact
            or holds one `*`.
        function: Loads only this one of the model's functions. `outputs` and `state` are for it, or else for the first.
        weights: Inputs that are fixed at these values, and are then packed and folded as a model's own weights are.
            The name of an ONNX file's initializer replaces that.
        tune: Times candidate kernels whenever the model is compiled for new sizes, and stores the winners, which all
            later loads use. A number is the most candidates to try for a step.
    """
    storage, packing = precision_named(precision), quantization_named(quantize)
    has_options = any([quantize, dims, max_dims, outputs is not None, state, function, weights, tune])
    if keras_file := as_keras_path(source):
        if has_options:
            raise InputError("a .keras file is loaded with no options but device and precision")
        return _load_keras(keras_file, device, precision)
    if (torch := sys.modules.get("torch")) and isinstance(source, torch.export.ExportedProgram):
        from pumice.torch._export import load_program

        if has_options:
            raise InputError("an ExportedProgram is loaded with no options but device and precision")
        return load_program(source, device, precision)
    is_path = isinstance(source, str | os.PathLike)
    if isinstance(source, str | os.PathLike):
        source = os.fsencode(source)
        if b"\0" in source:
            raise ModelError(f"the path {source[:80]!r} holds a null character; a model's contents are passed as bytes")
    elif not isinstance(source, bytes | bytearray | memoryview):
        raise InputError(f"a model is loaded from a path or from bytes, not from a {type(source).__name__}")
    if not isinstance(state, Mapping | None):
        raise InputError(f"state maps the names of outputs to those of inputs, but is a {type(state).__name__}")
    links = dict(
        zip(encoded_names([*(state or {})], "state"), encoded_names([*(state or {}).values()], "state"), strict=True)
    )
    wanted = None if outputs is None else encoded_names(outputs, "outputs")
    sizes = _checked_dims(dims or {}, "dims"), _checked_dims(max_dims or {}, "max_dims")
    candidates = _TUNED_CANDIDATES if tune is True else checked_count(tune, "tune") if tune else 0
    _messages.follow_logger_level()
    target = None if device is None else open_device(device)
    chosen = None if function is None else encoded_names([function], "function")[0]
    fixed = named_tensors(weights or {})
    options = (*sizes, wanted, links, candidates, chosen, fixed, packing)
    return Model(_native.load(source, is_path, target, storage, *options))
