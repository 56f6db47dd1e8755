"""JAX imports this when it looks for devices. Unless Pumice has been asked for, nothing more is loaded."""

import jax


def initialize() -> None:
    if "pumice" in (jax.config.jax_platforms or "").split(","):
        from pumice.jax import _device

        _device.register()
