"""Runs TensorFlow modules, Keras models and SavedModels on any Pumice device."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import tensorflow as tf

from pumice._assembly import assemble
from pumice._device import Device
from pumice._errors import ModelError
from pumice._keras_path import as_keras_path
from pumice._model import Model
from pumice.tf._captures import Captures
from pumice.tf._functions import find_functions
from pumice.tf._keras_files import read_keras_file
from pumice.tf._lowering import source_of

__all__ = ["compile"]


def compile(
    module: Any,
    signatures: Mapping[str, Any] | Sequence[Any] | None = None,
    device: Device | str | None = None,
    *,
    precision: Literal["f16", "bf16", "f32"] | None = None,
) -> Model:
    """A model with a method for each function. It starts from a copy of the variables, and leaves TensorFlow's alone.

    Args:
        module: A `tf.Module`, a Keras model, a `tf.function`, a `.keras` file, or the folder of a SavedModel.
        signatures: The functions to compile. Each name maps to the `tf.TensorSpec`s of the method of that name, or to
            a function that has a signature. A list holds names, or else the specs of `__call__`. By default, all
            functions whose signatures are known.
        device: A URI or a Device. By default, `get_first_device()`.
        precision: As for `pumice.load`.
    """
    if keras_file := as_keras_path(module):
        module = read_keras_file(keras_file)
    elif isinstance(module, str | os.PathLike):
        try:
            module = tf.saved_model.load(os.fspath(module))
        except (OSError, ValueError, tf.errors.OpError) as error:
            raise ModelError(f"cannot load the SavedModel {os.fspath(module)!r}: {error}") from None
    functions = find_functions(module, signatures)
    captures = Captures(module, [function.concrete for function in functions.values()])
    return assemble(
        {name: source_of(name, function, captures) for name, function in functions.items()},
        variables=captures.variables,
        weights=captures.weights,
        device=device,
        precision=precision,
    )
