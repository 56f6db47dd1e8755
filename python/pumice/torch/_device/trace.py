"""The structure of a trace, which is its calls without their sizes and numbers, and how it is lowered."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from pumice._graph import Builder, Value
from pumice.torch._builder import Operand, Size
from pumice.torch._device.runs import Overwritten, lowered
from pumice.torch._device.values import NUMBER, SIZE, TENSOR, Form, Placeholder, rebuilt
from pumice.torch._lowering import apply
from pumice.torch._sources import Port


class Structure(NamedTuple):
    """Results are numbered from 0 in the order of the calls, and leaves from -1 downwards."""

    leaves: Sequence[tuple[torch.dtype, Sequence[int | None]]]
    calls: Sequence[tuple[Form, Sequence[int]]]
    roots: Sequence[int]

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
            operands = [values[index] if index >= 0 else leaves[~index] for index in inputs]
            if form.operator is Overwritten:
                fillers[TENSOR] = iter(operands)
                values.append(Overwritten(*filled(form.arguments)))
                continue
            fillers[TENSOR] = map(lowered, operands)
            arguments = filled(form.arguments)
            values += apply(builder, form.operator, arguments, form.results, key=next(fillers[TENSOR], None))
        return [lowered(values[root]) for root in self.roots]
