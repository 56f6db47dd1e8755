"""Finding and opening devices."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Iterable

from pumice import _messages, _native
from pumice._errors import InputError
from pumice._records import DeviceInfo, MemoryStats


class Device:
    """An open device. It stays open while any model or array uses it."""

    def __init__(self, handle: _native.Device) -> None:
        self._handle = handle

    @property
    def info(self) -> DeviceInfo:
        """The device's entry in its driver's `query_available_devices()`."""
        return self._handle.info()

    @property
    def name(self) -> str:
        return self.info["name"]

    @property
    def uri(self) -> str:
        return self.info["uri"]

    def memory_stats(self) -> MemoryStats:
        return self._handle.memory_stats()

    def trim(self) -> None:
        """Returns unused memory to the system."""
        self._handle.trim()

    def __repr__(self) -> str:
        return f"<pumice.Device {self.uri}: {self.name}>"


class Driver:
    """One way to reach devices. There is one of each per process."""

    def __init__(self, handle: _native.Driver) -> None:
        self._handle = handle

    @property
    def name(self) -> str:
        return self._handle.name()

    def query_available_devices(self) -> list[DeviceInfo]:
        return self._handle.query_available_devices()

    def create_device(self, device_id: int) -> Device:
        """Opens a device anew, apart from the one that `get_device` shares."""
        return device_of(self._handle.create_device(device_id))

    def create_device_by_uri(self, uri: str) -> Device:
        return device_of(self._handle.create_device_by_uri(uri))

    def __repr__(self) -> str:
        return f"<pumice.Driver {self.name}>"


_drivers: dict[str, Driver] = {}
_devices: weakref.WeakValueDictionary[int, Device] = weakref.WeakValueDictionary()
_devices_lock = threading.RLock()
if sys.platform != "win32":
    os.register_at_fork(
        before=_devices_lock.acquire, after_in_parent=_devices_lock.release, after_in_child=_devices_lock.release
    )


def device_of(handle: _native.Device) -> Device:
    """The one object that stands for an open device, so that devices compare by identity."""
    with _devices_lock:
        return _devices.setdefault(handle.address, Device(handle))


def open_device(device: Device | str | None) -> _native.Device:
    """What a `device=` argument means."""
    if device is None:
        return get_first_device()._handle
    return (device if isinstance(device, Device) else get_device(device))._handle


def query_available_drivers() -> list[str]:
    """The names of the drivers that load on this machine. "cpu" is always among them."""
    _messages.follow_logger_level()
    return _native.query_available_drivers()


def get_driver(name: str) -> Driver:
    _messages.follow_logger_level()
    handle = _native.get_driver(name)
    return _drivers.setdefault(handle.name(), Driver(handle))


def get_device(uri: str, cache: bool = True) -> Device:
    """Opens `driver[://[index or UUID][?key=value&...]]`. With `cache`, URIs that mean the same give one device."""
    if not isinstance(uri, str):
        raise InputError(f'a device is named by a URI such as "cpu" or "vulkan://0", not by {uri!r}')
    _messages.follow_logger_level()
    return device_of(_native.get_device(uri, bool(cache)))


def get_first_device(uris: str | Iterable[str] | None = None) -> Device:
    """The first of `uris` that opens. By default PUMICE_DEFAULT_DEVICE decides, else the best GPU, else the CPU."""
    _messages.follow_logger_level()
    return device_of(_native.get_first_device([uris] if isinstance(uris, str) else list(uris or ())))
