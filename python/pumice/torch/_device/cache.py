"""Compiled graphs by their structure.

A structure is first compiled for its exact sizes. When it comes with others, those that differ become symbols.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pumice import _native
from pumice.torch import _tensors
from pumice.torch._builder import Builder, Number, Operand, Value
from pumice.torch._device.formulas import Formulas
from pumice.torch._device.trace import Structure, Trace
from pumice.torch._recipes import Compiled, Port, carrying

_MAX_GRAPHS = 256
# Sizes that still follow no rule after so many guesses belong to unrelated code.
_MAX_GUESSES = 6
_NUMPY = {torch.float32: np.float32, torch.float64: np.float64, torch.int64: np.int64}


class _Numbers:
    """How a structure's numbers are passed.

    Like uses of an operator that have always had equal numbers share one, so that their kernels are the same.
    """

    def __init__(self, structure: Structure, values: Sequence[float], earlier: _Numbers | None) -> None:
        slots = list(structure.number_slots())
        kinds: Sequence[Hashable] = [(form.operator, place, form.number_dtype) for form, place in slots]
        firsts: dict[Hashable, int] = {}
        pairs = zip(earlier._leaders if earlier else kinds, values, strict=True)
        self._leaders: list[int] = [firsts.setdefault(pair, index) for index, pair in enumerate(pairs)]
        self._constants: dict[int, float] = {
            index: values[index]
            for index, (form, _) in enumerate(slots)
            if form.prefers_constants and (earlier is None or earlier._constants.get(index) == values[index])
        }
        self._vectors: dict[torch.dtype, list[int]] = {}
        for leader in sorted({leader for index, leader in enumerate(self._leaders) if index not in self._constants}):
            self._vectors.setdefault(slots[leader][0].number_dtype, []).append(leader)

    def suit(self, values: list[float]) -> bool:
        are_shared = [*map(values.__getitem__, self._leaders)] == values
        return are_shared and all(values[index] == value for index, value in self._constants.items())

    def ports(self) -> list[Port]:
        return [Port(f"numbers of {dtype}", dtype, [len(leaders)]) for dtype, leaders in self._vectors.items()]

    def pack(self, values: Sequence[float]) -> list[Any]:
        return [np.array([values[i] for i in leaders], _NUMPY[dtype]) for dtype, leaders in self._vectors.items()]

    def unpack(self, vectors: Sequence[Value]) -> list[Operand]:
        passed = {
            leader: Number(vector.builder, vector.narrow(0, place, 1).reshape([]).id)
            for vector, leaders in zip(vectors, self._vectors.values(), strict=False)
            for place, leader in enumerate(leaders)
        }
        return [
            self._constants[i] if i in self._constants else passed[leader] for i, leader in enumerate(self._leaders)
        ]


@dataclass(eq=False)
class _Graph:
    formulas: Formulas
    model: Compiled
    arena_bytes: int = 0


class _Family:
    """The compilations of one structure."""

    def __init__(self, trace: Trace) -> None:
        self.structure = trace.structure
        self.numbers = _Numbers(trace.structure, trace.numbers, None)
        self.graphs: list[_Graph] = []
        self._seen: list[tuple[int, ...]] = []
        self._can_generalise = True

    def find(self, trace: Trace, device: _native.Device) -> tuple[_Graph, list[int]]:
        if not self.numbers.suit(trace.numbers):
            self.numbers = _Numbers(self.structure, trace.numbers, self.numbers)
            self.graphs.clear()
        for graph in self.graphs:
            if (symbols := graph.formulas.solve(trace.sizes)) is not None:
                return graph, symbols
        self._can_generalise &= len(self._seen) < _MAX_GUESSES
        if self._can_generalise and trace.sizes not in self._seen:
            self._seen.append(trace.sizes)
        graph = self._compile(Formulas(self._seen if self._can_generalise else [trace.sizes]), device)
        if graph.model.needs_exact_sizes and self._can_generalise:
            self._can_generalise = False
            return self.find(trace, device)
        self.graphs.append(graph)
        return graph, graph.formulas.solve(trace.sizes) or []

    def _compile(self, formulas: Formulas, device: _native.Device) -> _Graph:
        structure, numbers = self.structure, self.numbers
        ports = [Port.of_size(formulas.name(symbol)) for symbol in range(formulas.symbol_count)]
        ports += structure.ports(formulas.dimensions()) + numbers.ports()

        def build(builder: Builder, parameters: list[Value]) -> list[Value]:
            symbols, leaves = parameters[: formulas.symbol_count], parameters[formulas.symbol_count :]
            sizes = formulas.evaluate([symbol.shape[0] for symbol in symbols])
            return structure.lower(builder, leaves, sizes, numbers.unpack(leaves[len(structure.leaves) :]))

        return _Graph(formulas, Compiled(ports, structure.result_ports(), build, device))


class GraphCache:
    def __init__(self, device: _native.Device, max_bytes: int) -> None:
        self._device = device
        self._max_bytes = max_bytes
        self._families: collections.OrderedDict[Structure, _Family] = collections.OrderedDict()

    def run(self, trace: Trace) -> list[_native.Array]:
        family = self._families.pop(trace.structure, None) or _Family(trace)
        self._families[trace.structure] = family
        graph, symbols = family.find(trace, self._device)
        leaves = [leaf.array or _tensors.elements(leaf.host) for leaf in trace.leaves]
        results = graph.model([*map(carrying, symbols), *leaves, *family.numbers.pack(trace.numbers)])
        if symbols or not graph.arena_bytes:
            graph.arena_bytes = max(graph.arena_bytes, graph.model.handle.stats()["arena_bytes"])
            self._evict(keep=graph)
        return results

    def dump(self) -> str:
        return next(reversed(self._families.values())).graphs[-1].model.handle.dump()

    def clear(self) -> None:
        self._families.clear()

    def _evict(self, keep: _Graph) -> None:
        graphs = [(family, graph) for family in self._families.values() for graph in family.graphs if graph is not keep]
        count, size = len(graphs), sum(graph.arena_bytes for _, graph in graphs)
        for family, graph in graphs:
            if count < _MAX_GRAPHS and size <= self._max_bytes:
                break
            family.graphs.remove(graph)
            count, size = count - 1, size - graph.arena_bytes
        while len(self._families) > _MAX_GRAPHS:
            self._families.popitem(last=False)
