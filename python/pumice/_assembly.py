"""Makes a model from the functions that a framework's front end has prepared."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from pumice import _messages, _native
from pumice._device import Device, open_device
from pumice._model import FrontEnd, Model, encoded_name, named_tensors, precision_named


def assemble(
    functions: Mapping[str, tuple[_native.Source, FrontEnd]],
    *,
    variables: Mapping[str, Any],
    weights: Mapping[str, Any],
    device: Device | str | None,
    precision: str | None,
) -> Model:
    """A model whose own calls go to the first function.

    An input that has the name of one of `weights` is fixed at that value. One that has the name of a variable reads
    it, and an output of the same name is its next value.
    """
    for name in functions:
        if name != "__call__" and hasattr(Model, name):
            warnings.warn(f'every Model has its own "{name}"; call this one as functions["{name}"]', stacklevel=3)
    parts = [
        (encoded_name(name), source, front_end.nesting.to_json()) for name, (source, front_end) in functions.items()
    ]
    _messages.follow_logger_level()
    target = None if device is None else open_device(device)
    handle = _native.assemble(
        parts, named_tensors(variables), named_tensors(weights), target, precision_named(precision)
    )
    return Model(handle, {name: front_end for name, (_, front_end) in functions.items()})
