"""Sends the library's messages to the logger "pumice"."""

import atexit
import logging

from pumice import _native

_LOGGER = logging.getLogger("pumice")


def _receive(is_warning: bool, text: str) -> None:
    _LOGGER.log(logging.WARNING if is_warning else logging.DEBUG, "%s", text)


def log_progress(done: int, total: int) -> None:
    _LOGGER.info("Tuned %d of %d steps", done, total)


def follow_logger_level() -> None:
    """Debug messages are costly to make, so the library is asked for them only while the logger takes them."""
    _native.forward_messages(_receive, _LOGGER.isEnabledFor(logging.DEBUG))


follow_logger_level()
atexit.register(_native.flush_messages)
