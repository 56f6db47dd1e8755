"""The exceptions that Pumice raises."""

from typing import Literal


class Error(Exception):
    """The base of every error. Raised as itself only for a fault in Pumice or a cancelled call."""

    __module__ = "pumice"


class ModelError(Error):
    """The model cannot be read, or is not valid."""

    __module__ = "pumice"


class InputError(Error, ValueError):
    """An argument of a call is wrong: its name, type, shape or value."""

    __module__ = "pumice"


class UnsupportedError(Error):
    """The model is valid, but needs something that Pumice or the device does not have."""

    __module__ = "pumice"


class DeviceError(Error):
    """The device is missing, out of memory or lost."""

    __module__ = "pumice"
    reason: Literal["missing", "out of memory", "lost"]
