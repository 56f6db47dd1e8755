"""What an engine is given to run, and what it gives back."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from bench.suite import Case, Inputs, Precision

VULKAN_PEER_CASES = ("resnet50", "minilm")  # those that the peers with converters of their own are set up for
Run = Callable[[Inputs], NDArray[Any]]


class Unavailable(Exception):
    """The engine cannot run on this machine, which is no fault."""


@dataclass(frozen=True)
class Setting:
    device: str  # Pumice's URI
    on_gpu: bool
    precision: Precision
    threads: int
    runs: int


@dataclass(frozen=True)
class Job:
    case: Case
    setting: Setting
    # Engines load and compile side by side. Each calls this before it runs anything, since their own tuning
    # measures time too, and from then on has the machine to itself.
    wait_for_turn: Callable[[], None]


@dataclass(frozen=True)
class Prepared:
    ways: dict[str, Run]  # where there are several, the fastest counts
    version: str
    details: Callable[[], Any] = field(default=lambda: None)
    rewind: Callable[[], None] = field(default=lambda: None)  # sets a decoder's cache back
    can_be_checked: bool = True  # false if it could not be given the real weights


@dataclass(frozen=True)
class Engine:
    name: str
    prepare: Callable[[Job], Prepared]
    package: str
    on_cpu: bool = False
    on_gpu: bool = False
    only: tuple[str, ...] = ()  # the cases that it runs, if not all

    def runs(self, case: Case) -> bool:
        if case.is_heavy:
            return self.package in ("pumice", "torch")
        return not self.only or case.name in self.only

    def reads_onnx(self, case: Case) -> bool:
        return self.package not in ("torch", "ncnn") and not case.is_heavy

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    def precision(self, setting: Setting) -> Precision:
        """A CPU engine beside a GPU keeps to f32, in which it is fastest."""
        return "f32" if setting.on_gpu and not self.on_gpu else setting.precision
