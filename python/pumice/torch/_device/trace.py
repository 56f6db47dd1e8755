"""The calls that some values wait for, split into a structure and what may change under it."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from pumice._graph import Builder, Value
from pumice.torch._builder import Operand, Size
from pumice.torch._device.values import NUMBER, SIZE, TENSOR, Form, Lazy, Placeholder, RecordedCall, pattern_of, rebuilt
from pumice.torch._lowering import apply
from pumice.torch._sources import Port


class Structure(NamedTuple):
    """Results are numbered from 0 in the order of the calls, and leaves from -1 downwards."""

    leaves: tuple[tuple[torch.dtype, tuple[int | None, ...]], ...]
    calls: tuple[tuple[Form, tuple[int, ...]], ...]
    roots: tuple[int, ...]

    def leaf_ports(self) -> list[Port]:
        return [Port(str(index), dtype, pattern) for index, (dtype, pattern) in enumerate(self.leaves)]

    def result_ports(self) -> list[Port]:
        results = [result for form, _ in self.calls for result in form.results]
        return [Port(f"result {root}", result.dtype) for root in self.roots if (result := results[root])]

    def number_places(self) -> Iterator[tuple[Form, int]]:
        return ((form, place) for form, _ in self.calls for place, item in enumerate(form.arguments) if item is NUMBER)

    def lower(
        self, builder: Builder, leaves: Sequence[Value], sizes: Iterable[Size], numbers: Iterable[Operand]
    ) -> list[Value]:
        fillers: dict[Placeholder, Iterator[Any]] = {SIZE: iter(sizes), NUMBER: iter(numbers)}

        def filled(argument: Any) -> Any:
            if isinstance(argument, tuple):
                return rebuilt(argument, [*map(filled, argument)])
            return next(fillers[argument]) if isinstance(argument, Placeholder) else argument

        values: list[Any] = []
        for form, inputs in self.calls:
            builder.set_node_name(form.operator.__name__)
            fillers[TENSOR] = iter([values[index] if index >= 0 else leaves[~index] for index in inputs])
            arguments = filled(form.arguments)
            values += apply(builder, form.operator, arguments, form.results, key=next(fillers[TENSOR], None))
        return [values[root] for root in self.roots]


def _calls_behind(roots: Iterable[Lazy]) -> list[RecordedCall]:
    found: set[RecordedCall] = set()
    waiting = list(roots)
    while waiting:
        call = waiting.pop().call
        if call is not None and call not in found:
            found.add(call)
            waiting += call.inputs
    return sorted(found, key=operator.attrgetter("serial"))


class Trace:
    def __init__(self, roots: Iterable[Lazy]) -> None:
        roots = set(roots)
        first_results: dict[RecordedCall | None, int] = {}
        leaves: dict[Lazy, int] = {}
        calls, count = [], 0
        self.sizes: list[int] = []
        self.numbers: list[float] = []
        for call in _calls_behind(roots):
            inputs = [
                leaves.setdefault(x, ~len(leaves)) if x.call is None else first_results[x.call] + x.index
                for x in call.inputs
            ]
            signature = call.signature
            calls.append((signature.form, tuple(inputs)))
            self.sizes += signature.sizes
            self.numbers += call.numbers
            first_results[call] = count
            count += len(signature.layouts)
        numbered = sorted(((first_results[root.call] + root.index, root) for root in roots), key=operator.itemgetter(0))
        self.roots = [root for _, root in numbered]
        self.leaves = list(leaves)
        self.structure = Structure(
            tuple([(leaf.dtype, pattern_of(leaf.shape)) for leaf in leaves]),
            tuple(calls),
            tuple([number for number, _ in numbered]),
        )


def spoil(values: Sequence[Lazy]) -> None:
    """Passes each failure on to those of the values that depend on it, which then are never computed."""
    failures: dict[RecordedCall | None, str | None] = {}
    for call in _calls_behind(values):
        failures[call] = next(filter(None, (x.failure or failures.get(x.call) for x in call.inputs)), None)
    for value in values:
        if failure := failures.get(value.call):
            value.call, value.failure = None, failure
