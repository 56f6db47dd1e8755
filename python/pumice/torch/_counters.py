"""What `metrics()` reports."""

from __future__ import annotations

import collections
import warnings
from dataclasses import dataclass, field
from typing import Any, TypedDict

from pumice._lazy import Tape


class Metrics(TypedDict):
    compilations: int
    cache_hits: int
    traced_ops: int
    fallbacks: dict[str, int]


@dataclass
class Counters:
    compilations: int = 0
    cache_hits: int = 0
    traced_ops: int = 0
    tape: Tape = field(default_factory=Tape)
    """The device's, which counts its own operators."""
    fallbacks: collections.Counter[str] = field(default_factory=collections.Counter)

    def count_fallback(self, operator: Any) -> None:
        name = str(operator)
        self.fallbacks[name] += 1
        if self.fallbacks[name] == 1:
            warnings.warn(f"Pumice has no lowering for this use of {name}, so it runs on the CPU", stacklevel=2)


counters = Counters()


def metrics() -> Metrics:
    """Counts since the process started, for the device and the compile back end together."""
    return Metrics(
        compilations=counters.compilations,
        cache_hits=counters.cache_hits,
        traced_ops=counters.traced_ops + counters.tape.calls_ever,
        fallbacks=dict(counters.fallbacks),
    )
