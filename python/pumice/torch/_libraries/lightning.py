"""The accelerator "pumice", for Lightning's Trainer and Fabric."""

from __future__ import annotations

import functools
import importlib
from typing import Any, NamedTuple

import torch

from pumice.torch._device import choice
from pumice.torch._libraries.patching import Adapter, around


class _Accelerator:
    """Each of Lightning's packages has a base class of its own, which `_accelerator_class` joins with this."""

    package: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_accelerator, (self.package,)

    def setup_device(self, device: torch.device) -> None:
        if device.type != "pumice":
            raise ValueError(f'the accelerator "pumice" cannot run a strategy on the device {device}')
        choice.follow_rank()

    def teardown(self) -> None:
        torch.pumice.synchronize()

    def get_device_stats(self, device: object) -> dict[str, Any]:
        return dict(torch.pumice.memory_stats())

    @staticmethod
    def parse_devices(devices: Any) -> int:
        """A number of processes, each of which has one device."""
        if devices in (-1, "-1"):
            return len(choice.best_devices())
        if str(devices).isdigit() and int(devices) > 0:
            return int(devices)
        if devices == [0]:
            return 1
        raise ValueError(f"devices must be a count, not {devices!r}; pumice.torch.enable_device(uri) chooses a GPU")

    @staticmethod
    def get_parallel_devices(devices: int) -> list[torch.device]:
        return [torch.device("pumice", 0)] * devices

    @staticmethod
    def auto_device_count() -> int:
        """More processes exchange their gradients through the host, which need not be faster, so users must ask."""
        return 1

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return "pumice"


def _member(package: str, path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"{package}.{module}"), name)


@functools.cache
def _accelerator_class(package: str) -> type:
    base = _member(package, "accelerators.accelerator.Accelerator")
    return type("PumiceAccelerator", (_Accelerator, base), {"package": package, "__module__": __name__})


def _new_accelerator(package: str) -> Any:
    return _accelerator_class(package)()


class _Names(NamedTuple):
    """What the Trainer's package and Fabric's call the same things."""

    registry: str
    connector: str
    precision: str
    precision_plugin: str
    device_ids: str


_TRAINER = _Names(
    "accelerators.AcceleratorRegistry",
    "trainer.connectors.accelerator_connector._AcceleratorConnector",
    "_precision_flag",
    "_precision_plugin_flag",
    "determine_ddp_device_ids",
)
_FABRIC = _Names(
    "accelerators.ACCELERATOR_REGISTRY",
    "connector._Connector",
    "_precision_input",
    "_precision_instance",
    "_determine_ddp_device_ids",
)


def _adapt(names: _Names, module: Any) -> None:
    """Lightning takes the CPU for a device that it does not know, and CUDA for its mixed precision and streams."""
    package = module.__name__
    _member(package, names.registry).register("pumice", _accelerator_class(package), "Pumice", override=True)
    single, mixed = _member(package, "strategies.SingleDeviceStrategy"), _member(package, "plugins.MixedPrecision")

    def is_ours(owner: Any) -> bool:
        return isinstance(owner.accelerator, _Accelerator)

    @around(_member(package, names.connector), "_choose_strategy")
    def on_the_device(original: Any, self: Any) -> Any:
        chosen = original(self)
        return single(device=torch.device("pumice", 0)) if is_ours(self) and isinstance(chosen, single) else chosen

    @around(_member(package, names.connector), "_check_and_init_precision")
    def with_our_autocast(original: Any, self: Any) -> Any:
        precision, plugin = getattr(self, names.precision), getattr(self, names.precision_plugin)
        if is_ours(self) and plugin is None and precision in ("16-mixed", "bf16-mixed"):
            return mixed(precision, "pumice")
        return original(self)

    @around(_member(package, "strategies.DDPStrategy"), names.device_ids)
    def without_streams(original: Any, self: Any) -> Any:
        return None if is_ours(self) else original(self)


ADAPTERS: dict[str, Adapter] = {
    **dict.fromkeys(["lightning.pytorch", "pytorch_lightning"], functools.partial(_adapt, _TRAINER)),
    **dict.fromkeys(["lightning.fabric", "lightning_fabric"], functools.partial(_adapt, _FABRIC)),
}
