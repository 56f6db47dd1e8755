"""The models of the graphs that have run, by their structure.

Each structure has one model, which takes its sizes as an input. The library compiles that for exact sizes at first, and
makes symbols of those that change.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from pumice import _native
from pumice._graph import Builder, Value
from pumice.torch import _tensors
from pumice.torch._builder import Number, Operand
from pumice.torch._device.trace import Structure, Trace
from pumice.torch._sources import Compiled, Port

_MAX_MODELS = 256
_NUMPY = {torch.float32: np.float32, torch.float64: np.float64, torch.int64: np.int64}


class _Numbers:
    """How a structure's numbers are passed.

    Like uses of an operator that have always had equal numbers share one, so that their kernels are the same.
    """

    def __init__(self, structure: Structure, values: Sequence[float], earlier: _Numbers | None) -> None:
        uses = list(structure.number_places())
        kinds: Sequence[Hashable] = [(form.operator, place, form.number_dtype) for form, place in uses]
        firsts: dict[Hashable, int] = {}
        pairs = zip(earlier._leaders if earlier else kinds, values, strict=True)
        self._leaders: list[int] = [firsts.setdefault(pair, index) for index, pair in enumerate(pairs)]
        self._constants: dict[int, float] = {
            index: values[index]
            for index, (form, _) in enumerate(uses)
            if form.prefers_constants and (earlier is None or earlier._constants.get(index) == values[index])
        }
        self._vectors: dict[torch.dtype, list[int]] = {}
        for leader in sorted({leader for index, leader in enumerate(self._leaders) if index not in self._constants}):
            self._vectors.setdefault(uses[leader][0].number_dtype, []).append(leader)

    def suit(self, values: list[float]) -> bool:
        are_shared = [*map(values.__getitem__, self._leaders)] == values
        return are_shared and all(values[index] == value for index, value in self._constants.items())

    def ports(self) -> list[Port]:
        return [Port(f"numbers of {dtype}", dtype, [len(leaders)]) for dtype, leaders in self._vectors.items()]

    def pack(self, values: Sequence[float]) -> list[Any]:
        return [np.array([values[i] for i in leaders], _NUMPY[dtype]) for dtype, leaders in self._vectors.items()]

    def unpack(self, vectors: Sequence[Value]) -> list[Operand]:
        passed = {
            leader: Number(vector.narrow(0, place, 1).reshape([]))
            for vector, leaders in zip(vectors, self._vectors.values(), strict=False)
            for place, leader in enumerate(leaders)
        }
        return [
            self._constants[i] if i in self._constants else passed[leader] for i, leader in enumerate(self._leaders)
        ]


def _compile(trace: Trace, numbers: _Numbers, device: _native.Device) -> Compiled:
    structure, leaf_count = trace.structure, len(trace.leaves)
    size_ports = [Port("sizes", torch.int64, [len(trace.sizes)], holds_sizes=True)] if trace.sizes else []

    def build(builder: Builder, parameters: list[Value]) -> list[Value]:
        sizes = builder.require_sizes(parameters[-1]) if size_ports else []
        return structure.lower(builder, parameters[:leaf_count], sizes, numbers.unpack(parameters[leaf_count:]))

    ports = structure.leaf_ports() + numbers.ports() + size_ports
    return Compiled(ports, structure.result_ports(), build, device, starts_exact=True)


class GraphCache:
    def __init__(self, device: _native.Device) -> None:
        self._device = device
        self._models: collections.OrderedDict[Structure, tuple[_Numbers, Compiled]] = collections.OrderedDict()

    def run(self, trace: Trace) -> list[_native.Array]:
        entry = self._models.pop(trace.structure, None)
        if entry is None or not entry[0].suit(trace.numbers):
            numbers = _Numbers(trace.structure, trace.numbers, entry[0] if entry else None)
            entry = numbers, _compile(trace, numbers, self._device)
        numbers, model = self._models[trace.structure] = entry
        if len(self._models) > _MAX_MODELS:
            self._models.popitem(last=False)
        leaves = [leaf.array or _tensors.elements(leaf.host) for leaf in trace.leaves]
        sizes = [np.array(trace.sizes, np.int64)] if trace.sizes else []
        return model([*leaves, *numbers.pack(trace.numbers), *sizes])

    def dump(self) -> str:
        _, model = next(reversed(self._models.values()))
        return model.handle.dump()

    def clear(self) -> None:
        self._models.clear()
