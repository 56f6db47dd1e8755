"""Runs JAX on any Pumice device: whole programs through `enable_device`, or single functions through `jit`."""

from pumice.jax._device import enable_device
from pumice.jax._jit import Jitted, jit

__all__ = ["Jitted", "enable_device", "jit"]
