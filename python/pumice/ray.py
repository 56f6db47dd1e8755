"""Runs a model over a Ray Data dataset: `dataset.map_batches(Predictor, fn_constructor_args=[model], ...)`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

from pumice._device import Device, get_device, get_driver, get_first_device
from pumice._errors import InputError, UnsupportedError
from pumice._loading import load
from pumice._model import Model

__all__ = ["Predictor", "worker_device"]

Batch = Mapping[str, Any]


def worker_device() -> Device:
    """The GPU that Ray has assigned to this worker, or else the default device.

    Ray hides the other GPUs from CUDA and its like, but Vulkan still lists them all. So the assigned number picks
    among the GPUs that are like the default one.
    """
    default = get_first_device()
    assigned = ray.get_gpu_ids() if ray.is_initialized() else []
    if not assigned or default.info["type"] == "cpu" or os.environ.get("PUMICE_DEFAULT_DEVICE"):
        return default
    listed = get_driver(default.uri.partition(":")[0]).query_available_devices()
    alike = [info for info in listed if all(info.get(key) == default.info.get(key) for key in ("vendor", "type"))]
    first = str(assigned[0])
    if first.isdigit():
        return get_device(alike[int(first) % len(alike)]["uri"])
    uuid = first.removeprefix("GPU-").replace("-", "").lower()
    return next((get_device(info["uri"]) for info in alike if info["uuid"].replace("-", "") == uuid), default)


class Predictor:
    """Ray makes one of these in each worker, which opens its device and loads the model once.

    A batch's columns feed the model's inputs of the same names, and its outputs become columns.

    Args:
        model: A path that every worker can read, a model's bytes, a Model, or a reference to one of these in Ray's
            object store.
        device: A URI. By default, `worker_device()`. A Model is already on the device of its own URI.
        preprocess: Turns a batch into the model's inputs.
        postprocess: Takes the model's outputs and its inputs, and gives the new columns.
        keep_columns: Those of the batch to pass on beside the new ones.
        options: For `pumice.load`.
    """

    def __init__(
        self,
        model: Any,
        device: str | None = None,
        *,
        preprocess: Callable[[Batch], Batch] | None = None,
        postprocess: Callable[[Batch, Batch], Batch] | None = None,
        keep_columns: Sequence[str] = (),
        **options: Any,
    ) -> None:
        if isinstance(model, ray.ObjectRef):
            model = ray.get(model)
        if isinstance(model, Model) and (device or options):
            raise InputError("a Model has its device and options already; to choose others, pass its file")
        self.model = model if isinstance(model, Model) else load(model, device or worker_device(), **options)
        if self.model.state:
            raise UnsupportedError("a model with state would give results that depend on how Ray deals out the batches")
        self._preprocess = preprocess
        self._postprocess = postprocess
        self._keep_columns = [keep_columns] if isinstance(keep_columns, str) else list(keep_columns)

    def __call__(self, batch: Batch) -> dict[str, NDArray[Any]]:
        inputs = self._preprocess(batch) if self._preprocess else batch
        outputs: Batch = self.model.run({info.name: _column(inputs, info.name) for info in self.model.inputs})
        if self._postprocess:
            outputs = self._postprocess(outputs, inputs)
        return {**{name: _column(batch, name, dense=False) for name in self._keep_columns}, **outputs}


def _column(batch: Batch, name: str, *, dense: bool = True) -> Any:
    if name not in batch:
        raise InputError(f'the batch has no column "{name}"; it has {", ".join(map(str, batch)) or "none"}')
    column = batch[name]
    if not (dense and isinstance(column, np.ndarray) and column.dtype == object):
        return column
    try:
        return np.array(column.tolist())  # Ray gives a column of lists as an array of arrays
    except ValueError:
        raise InputError(f'the rows of the column "{name}" differ in shape; pad them in `preprocess`') from None
