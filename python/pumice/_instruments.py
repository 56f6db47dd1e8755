"""What profiling and tuning report."""

from __future__ import annotations

import json
from typing import Literal, TypedDict

from pumice import _native


class Launch(TypedDict):
    name: str
    average_ms: float


class Shares(TypedDict):
    type: str
    average_ms: float
    percent: float
    cumulative_percent: float
    memory_bytes: int
    times_called: float
    operations: float
    bytes_moved: float
    gflops: float
    gbps: float


class NodeProfile(Shares):
    name: str
    work: str
    launches: list[Launch]
    first_ms: float


class TypeProfile(Shares):
    count: int


class Runs(TypedDict):
    count: int
    min_ms: float
    max_ms: float
    mean_ms: float
    deviation_ms: float
    times_ms: list[float]


class Candidate(TypedDict):
    launches: list[str]
    verdict: Literal["right", "wrong", "refused"]
    ms: float | None
    note: str


class TunedStep(TypedDict):
    node: str
    work: str
    occurrences: int
    winner: int
    candidates: list[Candidate]


class Profile:
    """Where a model's time goes, by the device's own clock. Printing it shows the tables."""

    def __init__(self, handle: _native.Profile) -> None:
        self._handle = handle
        report = json.loads(handle.to_json())
        self.nodes: list[NodeProfile] = report["nodes"]
        self.types: list[TypeProfile] = report["types"]
        self.runs: Runs = report["runs"]

    def to_text(self, top: int = 10) -> str:
        """The tables. Those of the costliest nodes have `top` rows."""
        return self._handle.to_text(max(top, 0))

    def to_csv(self) -> str:
        """A row for each node."""
        return self._handle.to_csv()

    def to_json(self) -> str:
        return self._handle.to_json()

    def to_trace(self) -> str:
        """The last run in the Trace Event format, which Perfetto opens."""
        return self._handle.to_trace()

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        return f"<pumice.Profile of {len(self.nodes)} nodes, {self.runs['mean_ms']:.4g} ms a run>"
