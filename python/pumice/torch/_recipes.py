"""Turns code that builds a graph into a compiled model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pumice import _messages, _native
from pumice._model import precision_named
from pumice.torch._builder import Builder, Value, native
from pumice.torch._counters import counters

Build = Callable[[Builder, list[Value]], Sequence[Value]]


class Port(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: Sequence[int | str | None] | None = None

    @staticmethod
    def of_size(name: str) -> Port:
        """A size that no tensor need have travels as the first dimension of an empty one: see `carrying`."""
        return Port(f"size {name}", torch.uint8, (name, 0))


def carrying(size: int) -> NDArray[np.uint8]:
    return np.empty((size, 0), np.uint8)


def source_of(inputs: Sequence[Port], outputs: Sequence[Port], build: Build) -> _native.Source:
    """`build` runs at each compilation, and must not call a model. It may not refer to the one that it builds."""

    def run(draft: _native.Draft, parameters: list[_native.ValueId]) -> list[_native.ValueId]:
        with Builder(draft) as builder:
            return [result.id for result in build(builder, builder.wrap(parameters))]

    declared = [[(port.name, native(port.dtype), port.shape) for port in ports] for ports in (inputs, outputs)]
    return _native.open_recipe(declared[0], declared[1], run)


def load(source: _native.Source, device: _native.Device, precision: str | None = None) -> _native.Model:
    _messages.follow_logger_level()
    return _native.assemble([(b"main", source, "")], [], [], device, precision_named(precision))


class Compiled:
    """A model that is called by position, and whose compilations `metrics()` counts."""

    def __init__(
        self,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        build: Build,
        device: _native.Device,
        precision: str | None = None,
    ) -> None:
        built = self._built = [0]

        def counted(builder: Builder, parameters: list[Value]) -> Sequence[Value]:
            results = build(builder, parameters)
            built[0] += 1
            counters.compilations += 1
            return results

        self.handle = load(source_of(inputs, outputs, counted), device, precision)
        self._names = [port.name.encode() for port in inputs]
        self._dtypes = [native(port.dtype) for port in inputs]
        self._has_run = False

    @property
    def needs_exact_sizes(self) -> bool:
        return self._built[0] == 0

    def __call__(self, values: Sequence[Any], on_loan: bool = False) -> list[_native.Array]:
        """Starts it. Results `on_loan` are the quickest to read, and tie up working memory until they are dropped."""
        before = self._built[0]
        start = self.handle.start_on_loan if on_loan else self.handle.start
        results = start([*zip(self._names, self._dtypes, values, strict=True)])
        counters.cache_hits += self._has_run and self._built[0] == before
        self._has_run = True
        return results
