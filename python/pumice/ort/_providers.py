"""Execution providers, and the devices that they stand for."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pumice import _device
from pumice._device import Device
from pumice.ort._errors import InvalidArgument

CPU = "CPUExecutionProvider"
GPU = "PumiceExecutionProvider"
# Libraries test for a GPU by looking for CUDA or DirectML. Those that take the first provider must not get CUDA,
# because Optimum would then move its tensors there with PyTorch.
_GPU_NAMES = [GPU, "CUDAExecutionProvider", *(["DmlExecutionProvider"] if sys.platform == "win32" else [])]

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]


def is_gpu(device: Device) -> bool:
    return device.info["type"] != "cpu"


def has_gpu() -> bool:
    return is_gpu(_device.get_first_device())


def get_device() -> str:
    return "GPU" if has_gpu() else "CPU"


def get_available_providers() -> list[str]:
    return get_all_providers() if has_gpu() else [CPU]


def get_all_providers() -> list[str]:
    return [*_GPU_NAMES, CPU]


def numbered_device(device_id: int) -> Device:
    """The default device, or with a number above 0 another of its driver's."""
    device = _device.get_first_device()
    return (
        _device.get_device(f"{device.uri.partition(':')[0]}://{device_id}") if device_id and is_gpu(device) else device
    )


@dataclass(frozen=True)
class Provider:
    """One of ONNX Runtime's providers, or a device's URI."""

    name: str = GPU
    options: Mapping[str, str] = field(default_factory=dict)

    @staticmethod
    def first_of(providers: Providers | None, options: Sequence[Mapping[str, Any]] | None) -> Provider:
        """Reads a session's arguments. The first provider runs the whole model, so the others do not count."""
        if not providers:
            return Provider()
        if isinstance(options, Mapping):
            raise InvalidArgument("provider_options must be a list, with a dict for each provider")
        match providers if isinstance(providers, str) else next(iter(providers)):
            case str(name):
                given = options[0] if options else {}
            case (str(name), Mapping() as given):
                pass
            case other:
                raise InvalidArgument(f"a provider is a name, or a pair of a name and a dict, but not {other!r}")
        # The strings are those that ONNX Runtime reports, in which a flag is 0 or 1.
        texts = {str(key): str(int(value) if isinstance(value, bool) else value) for key, value in given.items()}
        return Provider(name, texts)

    def open(self, threads: int) -> Device:
        if not self.name.endswith("ExecutionProvider"):
            return _device.get_device(self.name)
        if self.name != CPU:
            device_id = self.options.get("device_id", "0")
            if not device_id.isdecimal():
                raise InvalidArgument(f"device_id must be a number of 0 or more, not {device_id!r}")
            if is_gpu(device := numbered_device(int(device_id))):
                return device
            if self.name != GPU:
                warnings.warn(f"there is no GPU for {self.name}, so the model runs on the CPU", stacklevel=4)
            if threads <= 0:
                return device  # PUMICE_DEFAULT_DEVICE may have set its threads
        return _device.get_device(f"cpu://?threads={threads}" if threads > 0 else "cpu")

    def as_reported(self, device: Device) -> dict[str, dict[str, str]]:
        """The providers of a session on `device`, each with its options."""
        if not is_gpu(device):
            return {CPU: {}}
        return {self.name: {"device_id": str(device.info["device_id"]), **self.options}, CPU: {}}
