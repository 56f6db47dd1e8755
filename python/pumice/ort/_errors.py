"""ONNX Runtime's exceptions. Each is also the error of Pumice's that has the same cause."""

from __future__ import annotations

from pumice._errors import DeviceError, Error, InputError, ModelError, UnsupportedError

__all__ = [
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoaded",
    "NoModel",
    "NoSuchFile",
    "NotFound",
    "NotImplemented",
    "RuntimeException",
]


class Fail(Error):
    """A call was cancelled, or met a fault in Pumice."""


class InvalidArgument(InputError):
    """An input has the wrong name, type, shape or value."""


class NoSuchFile(ModelError):
    """The model's file is missing."""


class InvalidProtobuf(ModelError):
    """The file is not a model."""


class InvalidGraph(ModelError):
    """The model is not valid."""


class NotImplemented(UnsupportedError):
    """The model needs something that Pumice or the device does not have."""


class EPFail(DeviceError):
    """The device is missing, out of memory or lost."""


class RuntimeException(Error):
    """Never raised. This and the classes below are for programs that name them in `except`."""


class EngineError(Error):
    pass


class ModelLoaded(Error):
    pass


class NoModel(Error):
    pass


class NotFound(Error):
    pass


_COUNTERPARTS: dict[type[Error], type[Error]] = {
    Error: Fail,
    InputError: InvalidArgument,
    ModelError: InvalidGraph,
    UnsupportedError: NotImplemented,
    DeviceError: EPFail,
}


def translated(error: Error) -> Error:
    """The error under ONNX Runtime's name, with the same message and traceback."""
    kind = _COUNTERPARTS.get(type(error), type(error))
    if kind is InvalidGraph and " is not an ONNX model: " in str(error):
        kind = InvalidProtobuf
    result = kind(*error.args)
    vars(result).update(vars(error))
    return result.with_traceback(error.__traceback__)
