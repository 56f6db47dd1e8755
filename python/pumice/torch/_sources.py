"""Turns code that builds a graph into a model. Its specialisation cache decides which compilation serves a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from pumice import _graph, _messages, _native
from pumice._graph import Builder, Value
from pumice._model import precision_named
from pumice.torch._builder import native
from pumice.torch._counters import counters

Build = Callable[[Builder, list[Value]], Sequence[Value]]
_Result = TypeVar("_Result")


class Port(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: Sequence[int | str | None] | None = None
    holds_sizes: bool = False
    """Its elements are i64 sizes, which `Builder.require_sizes` gives."""


def source_of(
    inputs: Sequence[Port], outputs: Sequence[Port], build: Build, starts_exact: bool = False
) -> _native.Source:
    """`build` runs at each compilation, and must not call a model. It may not refer to the one that it builds.

    If the source `starts_exact`, a size becomes a symbol only once it has changed.
    """
    taken, given = ([(port.name, native(port.dtype), port.shape) for port in ports] for ports in (inputs, outputs))
    return _graph.make_source(taken, given, build, starts_exact, [port.name for port in inputs if port.holds_sizes])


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
        starts_exact: bool = False,
    ) -> None:
        built = self._built = [0]

        def counted(builder: Builder, parameters: list[Value]) -> Sequence[Value]:
            results = build(builder, parameters)
            built[0] += 1
            counters.compilations += 1
            return results

        self.handle = load(source_of(inputs, outputs, counted, starts_exact), device, precision)
        self._names = [port.name.encode() for port in inputs]
        self._dtypes = [native(port.dtype) for port in inputs]
        self._has_run = False

    def __call__(self, values: Sequence[Any], mapped: bool = False) -> list[_native.Array]:
        """Starts it. `mapped` results are the quickest to read, and tie up working memory until they are dropped."""
        start = self.handle.start_mapped if mapped else self.handle.start
        return self.count(start, [*zip(self._names, self._dtypes, values, strict=True)])

    def count(self, run: Callable[..., _Result], *arguments: Any) -> _Result:
        """Makes a call that runs the model, which is a cache hit unless it is the first or compiles."""
        before = self._built[0]
        results = run(*arguments)
        counters.cache_hits += self._has_run and self._built[0] == before
        self._has_run = True
        return results
