"""The device guard, and what keeps an exception in a gradient hook from aborting the process.

While that exception unwinds the autograd engine, it is still pending in the interpreter, and the engine's destructors
ask the guard for its type. A Python call with an exception pending fails, which in a destructor ends the process. So
the guard takes the exception, and the call that started the engine raises it again.
"""

from __future__ import annotations

import ctypes
import threading
from typing import Any

import torch

from pumice.torch._device import indices

_TYPE = torch._C._autograd.DeviceType.PrivateUse1
_raise_pending = ctypes.pythonapi.PyErr_Occurred  # as ctypes does after any function of the interpreter's
_taken = threading.local()


class Guard(torch._C._acc.DeviceGuard):
    def type_(self) -> Any:
        try:
            _raise_pending()
        except BaseException as error:
            _taken.error = error
        return _TYPE


class Engine:
    """Stands before the autograd engine. Backward runs on the calling thread, where the guard's exception is found."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        indices.check_before_backward(tensors)
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return self._engine.run_backward(tensors, *args, **kwargs)
        finally:
            if hasattr(_taken, "error"):
                raise vars(_taken).pop("error") from None
