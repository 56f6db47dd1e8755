"""PyTorch on any GPU: export to a Model, and a device that trains. The back end of torch.compile needs no import."""

from __future__ import annotations

from pumice._device import Device, open_device
from pumice.torch._counters import Metrics, metrics
from pumice.torch._device.registration import register
from pumice.torch._device.session import session

__all__ = ["Metrics", "enable_device", "mark_step", "metrics"]


def enable_device(uri: Device | str | None = None) -> None:
    """Registers the device "pumice" with PyTorch, and runs it on `uri`. A later call switches it to another."""
    session.open(open_device(uri))
    register()


def mark_step() -> None:
    """Starts all that has been recorded on the device, and does not wait."""
    session.flush()
