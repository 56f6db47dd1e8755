"""The models of the graphs that have run, by their structure.

Each structure has one model, which takes its sizes as an input. The library compiles that for exact sizes at first, and
makes symbols of those that change.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from pumice import _native
from pumice._graph import Builder, Value
from pumice._instruments import Profile
from pumice._lazy import CompiledTrace, Completion, PackedStructure, Trace
from pumice.torch._builder import Number, Operand
from pumice.torch._device.trace import Structure
from pumice.torch._sources import Compiled, Port

_MAX_MODELS = 256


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

    def bind(self, model: _native.Model) -> CompiledTrace:
        return CompiledTrace(model, self._leaders, [*self._constants.items()], [*self._vectors.values()])

    def ports(self) -> list[Port]:
        return [Port(f"numbers of {dtype}", dtype, [len(leaders)]) for dtype, leaders in self._vectors.items()]

    def unpack(self, vectors: Sequence[Value]) -> list[Operand]:
        passed = {
            leader: Number(vector.narrow(0, place, 1).reshape([]))
            for vector, leaders in zip(vectors, self._vectors.values(), strict=False)
            for place, leader in enumerate(leaders)
        }
        return [
            self._constants[i] if i in self._constants else passed[leader] for i, leader in enumerate(self._leaders)
        ]


class _Entry(NamedTuple):
    numbers: _Numbers
    model: Compiled
    runner: CompiledTrace


def _compile(trace: Trace, earlier: _Numbers | None, device: _native.Device) -> _Entry:
    packed, summary = trace.structure, trace.summary()
    structure = Structure(*packed.unpack())
    numbers = _Numbers(structure, summary.numbers, earlier)
    leaf_count, size_count = len(structure.leaves), len(summary.sizes)

    # It keeps the packed structure, since the garbage collector would have to walk the other again and again.
    def build(builder: Builder, parameters: list[Value]) -> list[Value]:
        sizes = builder.require_sizes(parameters[-1]) if size_count else []
        passed = numbers.unpack(parameters[leaf_count:])
        return Structure(*packed.unpack()).lower(builder, parameters[:leaf_count], sizes, passed)

    size_ports = [Port("sizes", torch.int64, [size_count], holds_sizes=True)] if size_count else []
    ports = structure.leaf_ports() + numbers.ports() + size_ports
    model = Compiled(ports, structure.result_ports(), build, device, starts_exact=True)
    return _Entry(numbers, model, numbers.bind(model.handle))


class GraphCache:
    def __init__(self, device: _native.Device) -> None:
        self._device = device
        self._entries: collections.OrderedDict[PackedStructure, _Entry] = collections.OrderedDict()

    def run(
        self, trace: Trace, waits: bool, may_donate: bool = False, profiles: list[Profile] | None = None
    ) -> Completion | None:
        """Gives each root its array. With `profiles`, it waits, and adds to them."""
        structure = trace.structure
        entry = self._entries.get(structure)
        if entry is None or not entry.runner.suits(trace):
            entry = self._entries[structure] = _compile(trace, entry.numbers if entry else None, self._device)
        self._entries.move_to_end(structure)
        if len(self._entries) > _MAX_MODELS:
            self._entries.popitem(last=False)
        if profiles is None:
            return entry.model.count(entry.runner.run, trace, waits, may_donate)
        profiles.append(Profile(entry.model.count(entry.runner.profile, trace, may_donate)))
        return None

    def dump(self) -> str:
        return next(reversed(self._entries.values())).model.handle.dump()

    def clear(self) -> None:
        self._entries.clear()
