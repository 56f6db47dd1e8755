"""PyTorch on any GPU: export to a Model, and a device that trains. The back end of torch.compile needs no import."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pumice._device import Device
from pumice._instruments import Profile
from pumice.torch._counters import Metrics, metrics
from pumice.torch._device import choice
from pumice.torch._device.registration import register
from pumice.torch._device.session import session
from pumice.torch._export import export

__all__ = ["Metrics", "enable_device", "export", "last_mlir", "mark_step", "metrics", "profile"]


def enable_device(uri: Device | str | None = None) -> None:
    """Registers the device "pumice" with PyTorch, and runs it on `uri`. A later call switches it to another.

    With no `uri`, the processes that torchrun starts on a machine take its best GPUs in turn.
    """
    choice.use(uri)
    register()


def mark_step() -> None:
    """Starts all that has been recorded on the device, and waits only if it has indices to check."""
    session.flush()


@contextlib.contextmanager
def profile() -> Iterator[list[Profile]]:
    """Gives a list that gains a Profile for each graph of the work inside. Their launches run one at a time."""
    session.flush()
    profiles: list[Profile] = []
    outer, session.profiles = session.profiles, profiles
    try:
        yield profiles
        session.flush()
    finally:
        session.profiles = outer


def last_mlir() -> str:
    """The graph that the device ran last, as StableHLO.

    Its `main` takes the tensors that the graph read, in the order of their first use, and gives those that were still
    alive, in the order that they were computed.
    """
    return session.last_mlir()
