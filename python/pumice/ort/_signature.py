"""What a session says about its model: inputs, outputs, overridable initializers and metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from pumice import _dtypes
from pumice._containers import Container, Row
from pumice._model import Model, TensorInfo
from pumice._native import DType
from pumice.ort import _errors
from pumice.ort._element_types import tensor_type


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


def _map_type(has_text_keys: bool, value_type: str) -> str:
    return f"map({'string' if has_text_keys else 'int64'},{value_type})"


def _node_arg(info: TensorInfo, container: Container | None) -> NodeArg:
    text = tensor_type(info.dtype)
    if (labels := info.labels) and labels.of == "columns":
        has_text_keys = any(isinstance(label, str) for label in labels.values)
        return NodeArg(info.name, f"seq({_map_type(has_text_keys, text)})", [])
    if labels:
        text = "tensor(string)"
    elif isinstance(container, Row):
        text = _map_type(container.has_text_keys, text)
    elif container:
        text = f"seq({text})" if container.is_sequence else text
        text = f"optional({text})" if container.is_optional else text
    return NodeArg(info.name, text, list(info.shape or ()))


class Signature:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._file = json.loads(model._handle.onnx_description())
        self.output_names = dict.fromkeys(info.name for info in model.outputs)
        self.overridable_names = frozenset(name for name, *_ in self._file.get("overridable", ()))
        self.metadata = ModelMetadata(**self._file.get("metadata", {}))

    def inputs(self) -> list[NodeArg]:
        return [_node_arg(info, self._model._containers.inputs.get(info.name)) for info in self._model.inputs]

    def outputs(self) -> list[NodeArg]:
        return [_node_arg(info, self._model._containers.outputs.get(info.name)) for info in self._model.outputs]

    def overridable_initializers(self) -> list[NodeArg]:
        return [
            NodeArg(name, tensor_type(_dtypes.to_numpy(DType[dtype])), list(shape or ()))
            for name, dtype, shape in self._file.get("overridable", ())
        ]

    def dims(self, by_name: Mapping[str, int], by_denotation: Mapping[str, int]) -> dict[str, int]:
        """What a session's overrides fix. Like ONNX Runtime, this passes over those that the model lacks."""
        names = {size for info in self._model.inputs for size in info.shape or ()}
        dims = {name: size for name, size in by_name.items() if name in names}
        for denotation, dimensions in self._file.get("denotations", {}).items():
            if (size := by_denotation.get(denotation.upper())) is None:
                continue
            for dimension in dimensions:
                if dimension is None:
                    raise _errors.NotImplemented(f"the dimension that is {denotation} has no name, so cannot be fixed")
                if (fixed := dims.setdefault(dimension, size) if isinstance(dimension, str) else dimension) != size:
                    raise _errors.InvalidArgument(f"{denotation} cannot be {size}, as it is fixed at {fixed}")
        return dims
