"""What a module's functions use besides their arguments: variables that change, and weights that do not."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from pumice._errors import UnsupportedError

_READERS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp"}
# XLA needs the values of tensors that give shapes or axes, so those up to this size are written into the function.
_MAX_INLINED_ELEMENTS = 64


def is_inlined(captured: Any) -> bool:
    return captured.dtype != tf.resource and captured.shape.num_elements() <= _MAX_INLINED_ELEMENTS


def _members(owner: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(owner, Mapping):
        yield from owner.items()
    elif isinstance(owner, list | tuple):
        yield from enumerate(owner)
    elif isinstance(owner, tf.__internal__.tracking.Trackable):
        for name, member in list(vars(owner).items()):
            if name == "_layers" and hasattr(owner, "layers"):
                yield "layers", owner.layers
            elif name.startswith("_") and isinstance(getattr(type(owner), name[1:], None), property):
                yield name[1:], member  # as Keras keeps a kernel
            elif not name.startswith("_self_"):
                yield name, member


def _find_variables(module: Any) -> dict[int, tuple[str, Any]]:
    """By the identity of its handle, each variable and its shortest attribute path, public if it can be."""
    found: dict[int, tuple[str, Any]] = {}
    seen: dict[int, Any] = {}
    public, private = collections.deque([("", module)]), collections.deque[tuple[str, Any]]()
    while public or private:
        path, owner = (public or private).popleft()
        if id(owner) in seen:
            continue
        seen[id(owner)] = owner
        variable = getattr(owner, "_value", None) if "keras" in type(owner).__module__ else owner
        if isinstance(variable, tf.Variable):
            found.setdefault(id(variable.handle), (path, variable))
            continue
        for label, member in _members(owner):
            (private if str(label).startswith("_") else public).append(
                (f"{path}.{label}" if path else str(label), member)
            )
    return found


def _may_write(placeholder: Any) -> bool:
    for operation in placeholder.consumers():
        attributes = operation.node_def.attr  # calls, branches and loops list the inputs that they only read
        only_read = attributes["_read_only_resource_inputs"].list.i
        places = [index for index, tensor in enumerate(operation.inputs) if tensor is placeholder]
        if operation.type not in _READERS and not set(places) <= set(only_read):
            return True
    return False


class Captures:
    """Names all that the functions capture, and copies the values."""

    def __init__(self, module: Any, functions: Sequence[Any]) -> None:
        self.variables: dict[str, Any] = {}
        self.weights: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._written = {id(function): self._find_written(function) for function in functions}
        written = set().union(*self._written.values())
        known = _find_variables(module)
        for function in functions:
            for variable in function.variables:
                known.setdefault(id(variable.handle), (variable.name.removesuffix(":0"), variable))
            for captured in function.captured_inputs:
                if id(captured) not in self._names and not is_inlined(captured):
                    self._add(function, captured, known, self.variables if id(captured) in written else self.weights)

    def name_of(self, captured: Any) -> str:
        return self._names[id(captured)]

    def is_written_by(self, function: Any, captured: Any) -> bool:
        return id(captured) in self._written[id(function)]

    @staticmethod
    def _find_written(function: Any) -> set[int]:
        captured = function.captured_inputs
        pairs = zip(captured, function.inputs[len(function.inputs) - len(captured) :], strict=True)
        return {id(outer) for outer, inner in pairs if outer.dtype == tf.resource and _may_write(inner)}

    def _add(self, function: Any, captured: Any, known: Mapping[int, tuple[str, Any]], values: dict[str, Any]) -> None:
        if captured.dtype == tf.resource and id(captured) not in known:
            inner = function.inputs[
                [id(each) for each in function.captured_inputs].index(id(captured)) - len(function.captured_inputs)
            ]
            users = ", ".join(sorted({operation.type for operation in inner.consumers()}))
            raise UnsupportedError(
                f"{users} uses a resource that is no variable, such as a lookup table, which XLA cannot compile"
            )
        name, tensor = known.get(id(captured), ("constant", captured))
        if not tensor.shape.is_fully_defined() or not (
            tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool
        ):
            raise UnsupportedError(
                f'"{name}" is {tensor.dtype.name} of shape {tensor.shape}, but must hold real numbers in a fixed shape'
            )
        while name in self.variables or name in self.weights:
            name += "_"
        self._names[id(captured)] = name
        values[name] = tensor.numpy()
