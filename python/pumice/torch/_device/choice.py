"""Which GPU the device is: the one that the program names, or else one for each process on the machine."""

from __future__ import annotations

import os

from pumice._device import Device, get_device, get_driver, get_first_device, open_device
from pumice.torch._device.session import session

_is_named = False


def local_rank() -> int:
    """As torchrun, accelerate and Lightning set it."""
    return max(int(os.environ.get("LOCAL_RANK") or 0), 0)


def best_devices() -> list[str]:
    """The URIs of the default device and its equals: one driver's discrete GPUs, say, but not the integrated one."""
    best = get_first_device().info
    found = get_driver(best["uri"].partition(":")[0]).query_available_devices()
    return [best["uri"], *(it["uri"] for it in found if it["type"] == best["type"] and it["uri"] != best["uri"])]


def _device_for_rank() -> Device:
    """The processes on a machine take those in turn."""
    if local_rank() == 0 or os.environ.get("PUMICE_DEFAULT_DEVICE"):
        return get_first_device()
    uris = best_devices()
    return get_device(uris[local_rank() % len(uris)])


def use(device: Device | str | None) -> None:
    global _is_named
    session.open(open_device(_device_for_rank() if device is None else device))
    _is_named = device is not None


def follow_rank() -> None:
    """For a spawned process, which learns its rank only after its main module has enabled the device."""
    if not _is_named and open_device(_device_for_rank()).address != session.device.address:
        use(None)
