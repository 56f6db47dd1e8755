"""Pumice compiles a trained model where it runs: for any GPU through Vulkan or OpenCL, or for the CPU."""

import importlib
import os
from types import ModuleType

from pumice import _process  # noqa: F401

# isort: split
from pumice import _native
from pumice._array import Array, asarray, donate
from pumice._device import Device, Driver, get_device, get_driver, get_first_device, query_available_drivers
from pumice._errors import DeviceError, Error, InputError, ModelError, UnsupportedError
from pumice._generate import Generator, TokenStream
from pumice._instruments import Profile
from pumice._labels import Labels
from pumice._loading import load
from pumice._model import Model, TensorInfo

__version__ = _native.VERSION

__all__ = [
    "Array",
    "Device",
    "DeviceError",
    "Driver",
    "Error",
    "Generator",
    "InputError",
    "Labels",
    "Model",
    "ModelError",
    "Profile",
    "TensorInfo",
    "TokenStream",
    "UnsupportedError",
    "asarray",
    "donate",
    "get_device",
    "get_driver",
    "get_first_device",
    "get_prefix",
    "load",
    "query_available_drivers",
]


def __getattr__(name: str) -> ModuleType:
    """What needs an extra is imported when it is first used, as that imports the extra's packages."""
    if name in ("jax", "text", "tf", "torch"):
        return importlib.import_module(f"pumice.{name}")
    raise AttributeError(f"module 'pumice' has no attribute {name!r}")


def get_prefix() -> str:
    """The folder with the installed package's `bin`, `include` and `lib`, for building C and C++ programs."""
    return os.path.dirname(_native.__file__)
