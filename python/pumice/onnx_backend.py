"""Pumice behind the standard `onnx.backend` interface. The module itself can stand for the backend."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

import pumice

__all__ = ["PumiceBackend", "PumiceRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_NEWEST_OPSET = 26  # as in src/formats/onnx/operator_table.hpp


def _open(device: pumice.Device | str) -> pumice.Device:
    """ONNX names two kinds of device: "CPU", and "CUDA" or "CUDA:1", which here mean a GPU of any make."""
    if isinstance(device, pumice.Device):
        return device
    kind, _, number = device.partition(":")
    if kind not in ("CUDA", "GPU"):
        return pumice.get_device("cpu" if kind == "CPU" else device)
    for name in pumice.query_available_drivers():
        listed = pumice.get_driver(name).query_available_devices()
        uris = {str(i): info["uri"] for i, info in enumerate(d for d in listed if d["type"] not in ("cpu", "software"))}
        if uris:
            if (number or "0") in uris:
                return pumice.get_device(uris[number or "0"])
            break
    error = pumice.DeviceError(f'there is no GPU for the device "{device}"')
    error.reason = "missing"
    raise error


class PumiceRep(BackendRep):  # type: ignore[misc]  # mypy runs without onnx
    """A compiled model."""

    def __init__(self, model: pumice.Model) -> None:
        self.model = model
        self._outputs = namedtupledict("Outputs", [output.name for output in model.outputs])

    def run(self, inputs: Any, **_options: Any) -> tuple[Any, ...]:
        """Takes a mapping, a list in the model's order, or one array. The results go by position or by name."""
        results = self.model.run(*inputs) if isinstance(inputs, list | tuple) else self.model.run(inputs)
        return self._outputs(*(results[output.name] for output in self.model.outputs))


class PumiceBackend(Backend):  # type: ignore[misc]
    """`device` is "CPU", "CUDA" for any GPU, a Pumice URI or a Device. Options are those of `pumice.load`."""

    @classmethod
    def supports_device(cls, device: pumice.Device | str) -> bool:
        try:
            _open(device)
        except pumice.Error:
            return False
        return True

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: pumice.Device | str = "CPU", **options: Any) -> bool:
        try:
            cls.prepare(model, device, **options)
        except pumice.UnsupportedError:
            return False
        return True

    @classmethod
    def prepare(
        cls,
        model: onnx.ModelProto | str | os.PathLike[str] | bytes,
        device: pumice.Device | str = "CPU",
        **options: Any,
    ) -> PumiceRep:
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        for tolerance in ("rtol", "atol"):  # ONNX's test runner passes on its own settings
            options.pop(tolerance, None)
        return PumiceRep(pumice.load(source, _open(device), **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Mapping[str, Any] | Sequence[Any],
        device: pumice.Device | str = "CPU",
        outputs_info: Any = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """`opset_version` is the version of the node's domain, by default the newest that Pumice loads."""
        given = inputs.items() if isinstance(inputs, Mapping) else zip(filter(None, node.input), inputs, strict=True)
        arrays = {name: np.asarray(value) for name, value in given}
        helper = onnx.helper
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        newest = 1 if node.domain else min(onnx.defs.onnx_opset_version(), _NEWEST_OPSET)
        version = options.pop("opset_version", newest)
        graph = helper.make_graph([node], "node", ports, results)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, version)])
        return cls.prepare(model, device, **options).run(arrays)


is_compatible = PumiceBackend.is_compatible
prepare = PumiceBackend.prepare
run_model = PumiceBackend.run_model
run_node = PumiceBackend.run_node
supports_device = PumiceBackend.supports_device
