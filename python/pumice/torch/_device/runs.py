"""Writes to consecutive elements of a flat storage, as when DistributedDataParallel fills a bucket with gradients.

Each write alone would copy the whole storage. So none is lowered until the result is read, and those that follow each
other then become one concatenation.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from pumice import _graph
from pumice._graph import Value
from pumice.torch._builder import Size
from pumice.torch._lowering.shapes import overwrite


class Overwritten:
    """`base` with `update` from `start` on, where `order` lists the update's axes as they lie in memory."""

    def __init__(
        self, base: Value | Overwritten, update: Value | Overwritten, start: Size, order: Sequence[int]
    ) -> None:
        self._base = base
        self._run: tuple[Size, Value] | None = start, lowered(update).permute(order).flat()

    def lower(self) -> Value:
        runs: list[tuple[Size, Value]] = []
        base: Value | Overwritten = self
        while isinstance(base, Overwritten):
            runs += [base._run] if base._run else []
            base = base._base
        self._base, self._run = _with_runs(base, runs[::-1]), None
        return self._base


def lowered(value: Value | Overwritten) -> Value:
    return value.lower() if isinstance(value, Overwritten) else value


def _with_runs(base: Value, runs: Sequence[tuple[Size, Value]]) -> Value:
    if len(runs) > 1 and all(type(start + run.count) is int and type(start) is int for start, run in runs):
        ordered = sorted(runs, key=lambda it: int(it[0]))
        ends = [0, *(start + run.count for start, run in ordered)]
        starts = [*(start for start, _ in ordered), base.count]
        if all(map(_graph.is_at_most, ends, starts)):
            gaps = [base.narrow(0, end, start - end) for end, start in zip(ends, starts, strict=True)]
            parts = itertools.chain(*zip(gaps, (run for _, run in ordered), strict=False), gaps[-1:])
            return _graph.concat([part for part in parts if part.count != 0], 0)
    for start, run in runs:
        base = overwrite(base, 0, start, 1, run)
    return base
