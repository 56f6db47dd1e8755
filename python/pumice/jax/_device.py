"""Makes a Pumice device one of JAX's, through the library's PJRT plugin."""

from __future__ import annotations

import atexit
import functools
import os

import jax
from jax._src import xla_bridge
from jax._src.interpreters import mlir
from jaxlib.mlir.dialects import stablehlo

from pumice import _messages, _native
from pumice._device import open_device
from pumice._errors import InputError
from pumice.jax import _callbacks
from pumice.jax._lowering import PLATFORM, text_of

_options: dict[str, str] = {}


def _text_of_bytecode(bytecode: bytes) -> list[bytes]:
    _messages.follow_logger_level()
    with mlir.make_ir_context() as context:
        return [text_of(stablehlo.deserialize_portable_artifact(context, bytecode))]


@functools.cache
def _register_plugin() -> None:
    version = [int(number) for number in stablehlo.get_current_version().split(".")]
    table = _native.connect_plugin(_text_of_bytecode, version, _callbacks.dispatch)
    xla_bridge.register_plugin(PLATFORM, c_api=table, options=lambda: _options)
    mlir._platforms_with_donation.append(PLATFORM)
    _native.spare_unwound_threads()  # jaxlib would abort if a daemon thread is in a call when Python ends
    # An event's listeners are JAX's code, which must not be cut off half way.
    atexit.register(_native.wait_for_events)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_native.wait_for_events)


def _choose_platforms(*first: str) -> None:
    """JAX's CPU is always among them, since callbacks get their arguments there."""
    listed = (jax.config.jax_platforms or "").split(",")
    jax.config.update("jax_platforms", ",".join(filter(None, dict.fromkeys([*first, *listed, "cpu"]))))


def register() -> None:
    """Readies the platform, for when JAX's settings list it."""
    _register_plugin()
    _choose_platforms()


def enable_device(uri: str | None = None) -> jax.Device:
    """Makes a Pumice device JAX's default one, as `JAX_PLATFORMS=pumice` does, and gives it.

    Args:
        uri: By default, that of `get_first_device()`. A process has one such device, which a later call cannot change.
    """
    if not isinstance(uri, str | None):
        raise InputError(f"a device is enabled by its URI, not by a {type(uri).__name__}")
    is_started = xla_bridge.backends_are_initialized()
    if not is_started or PLATFORM not in xla_bridge.backends():
        open_device(uri)  # for its error, which JAX would bury
        _options.clear()
        _options.update({"uri": uri} if uri else {})
    elif uri and open_device(uri).address != open_device(_options.get("uri")).address:
        raise InputError(f"JAX already has {jax.devices(PLATFORM)[0]!r}, and cannot change to {uri}")

    _register_plugin()
    _choose_platforms(PLATFORM)
    if is_started:
        _make_default_late()
    return jax.devices()[0]


def _make_default_late() -> None:
    """JAX chooses its platforms once, and importing a library may be enough for that. Its arrays so far stay valid."""
    backends = xla_bridge.backends()
    if PLATFORM not in backends:
        backends[PLATFORM] = xla_bridge._init_backend(PLATFORM)
    if xla_bridge._default_backend is not backends[PLATFORM]:
        xla_bridge._default_backend = backends[PLATFORM]
        jax.clear_caches()
