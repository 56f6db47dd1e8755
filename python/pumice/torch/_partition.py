"""A partition of an FX graph as a compiled model, for the back end of torch.compile."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from pumice import _native
from pumice._device import device_of
from pumice._errors import InputError
from pumice._graph import Builder, Value
from pumice.torch import _fx, _tensors, _weights
from pumice.torch._builder import constant
from pumice.torch._fx_lowering import FxLowering
from pumice.torch._sources import Compiled, Port

# Weights that have changed become constants again once they have stayed as they are for so many calls.
_CALM_CALLS = 32
_MANY_WEIGHTS = 32


@dataclass(frozen=True)
class Settings:
    device: _native.Device
    precision: str | None


@dataclass(frozen=True)
class Partition:
    """A run of nodes that can all be lowered, and what crosses its borders."""

    nodes: list[Node]
    inputs: list[Node]
    weights: list[Node]
    outputs: list[Node]
    orders: list[tuple[int, ...]]
    """Of each output's axes in memory, as PyTorch expects them."""
    dimensions: dict[Any, tuple[Node, int]]
    """The symbols that are sizes of inputs, each with an input and an axis."""
    numbers: list[Any]
    """The other symbols, which are passed as scalars."""
    random_operators: int

    def compile(self, weights: Sequence[torch.Tensor] | None, settings: Settings) -> Compiled:
        """Any `weights` become constants. Without them, the model takes the weights after its other tensors."""
        passed = self.inputs + (self.weights if weights is None else [])
        ports = [
            Port(str(it), torch.int64, [], holds_sizes=True) if it.is_integer else Port(str(it), torch.float64, [])
            for it in self.numbers
        ]
        ports += [Port(node.name, _dtype_of(node), _fx.declared_shape(_fx.example(node))) for node in passed]
        if self.random_operators:
            ports.append(Port("random keys", torch.int32, [self.random_operators, 4]))

        def build(builder: Builder, parameters: list[Value]) -> list[Value]:
            values = dict(zip(passed, parameters[len(self.numbers) :], strict=False))
            known = {it: _number_in(parameter, it) for it, parameter in zip(self.numbers, parameters, strict=False)}
            known |= {symbol: values[node].shape[axis] for symbol, (node, axis) in self.dimensions.items()}
            for node in passed:
                shape = _fx.held_shape(_fx.example(node))
                values[node] = values[node].reshape([_fx.resolve(size, known) for size in shape])
            for node, weight in zip(self.weights, weights or (), strict=False):
                values[node] = constant(builder, _tensors.snapshot(weight))
            FxLowering(builder, values, known).lower(self.nodes, parameters[-1] if self.random_operators else None)
            outputs = zip([values[node] for node in self.outputs], self.orders, strict=True)
            return [value.permute([*order, *range(len(order), value.rank)]) for value, order in outputs]

        results = [Port(node.name, _dtype_of(node)) for node in self.outputs]
        return Compiled(ports, results, build, settings.device, settings.precision)


def _dtype_of(node: Node) -> torch.dtype:
    return _fx.example(node).dtype.to_real()


def _number_in(scalar: Value, symbol: Any) -> Any:
    """An integer is a size. For each value of a float or a bool, the model is compiled again."""
    if symbol.is_integer:
        return scalar.builder.require_sizes(scalar)[0]
    (number,) = scalar.builder.require_constant(scalar)
    return bool(number) if symbol.is_Boolean or symbol.is_Relational else number


class CallValues(dict[Node, Any]):
    """One call's values. Arguments stay in their list, as hundreds of them are weights that are read all at once."""

    def __init__(self, places: Mapping[Node, int], arguments: Sequence[Any]) -> None:
        self._places = places
        self.arguments = arguments

    def __missing__(self, node: Node) -> Any:
        return self.arguments[self._places[node]]

    def __contains__(self, node: object) -> bool:
        return node in self._places or super().__contains__(node)


class PartitionRunner:
    """For inference, a partition's weights are frozen: constants, folded and packed, for as long as none changes."""

    def __init__(
        self, partition: Partition, places: Mapping[Node, int], settings: Settings, is_inference: bool
    ) -> None:
        self.partition = partition
        self._weight_places = [places[node] for node in partition.weights]
        self._number_types = {symbol: np.int64 if symbol.is_integer else np.float64 for symbol in partition.numbers}
        self._settings = settings
        self._is_inference = is_inference
        is_on_gpu = device_of(settings.device).info["type"] != "cpu"
        self._starts_on_trust = is_on_gpu and len(partition.weights) >= _MANY_WEIGHTS
        self._lock = threading.Lock()
        self._frozen: Compiled | None = None
        self._unfrozen: Compiled | None = None
        self._watch: _weights.Watch | None = None
        self._calls_until_frozen = 0
        self._changes = 0
        self._results = [
            (None if _fx.example(node).is_cpu else _fx.example(node).device, _tensors.inverse(order))
            for node, order in zip(partition.outputs, partition.orders, strict=True)
        ]
        self._has_complex_inputs = any(_fx.example(node).is_complex() for node in partition.inputs)
        self._complex_outputs = [i for i, node in enumerate(partition.outputs) if _fx.example(node).is_complex()]
        for place in self._complex_outputs:
            device, axes = self._results[place]
            self._results[place] = device, (*axes, len(axes))

    def _are_frozen(self, weights: list[torch.Tensor]) -> bool:
        if not self._is_inference:
            return False
        if self._watch is None:
            self._watch = _weights.Watch(weights)
        elif self._watch.finds_unchanged(weights):
            self._calls_until_frozen -= 1
        else:
            self._changes += self._calls_until_frozen <= 0
            self._calls_until_frozen = _CALM_CALLS << self._changes - 1
            self._watch = _weights.Watch(weights)
            self._frozen = None
        return self._calls_until_frozen <= 0

    def run(self, values: CallValues, known: dict[Any, Any]) -> None:
        results = self.compute([values[node] for node in self.partition.inputs], values.arguments, known)
        values.update(zip(self.partition.outputs, results, strict=True))

    def compute(
        self, tensors: list[torch.Tensor], arguments: Sequence[Any], known: Mapping[Any, Any]
    ) -> list[torch.Tensor]:
        """The partition's outputs from its inputs. Its weights are among the graph's `arguments`."""
        partition = self.partition
        inputs: list[Any] = [np.array(known[symbol], dtype) for symbol, dtype in self._number_types.items()]
        if self._has_complex_inputs:
            tensors = [*map(_tensors.as_reals, tensors)]
        inputs += map(_tensors.as_input, tensors)
        draws = partition.random_operators
        keys = [_tensors.elements(_tensors.random_keys(draws))] if draws else []

        # Looking at hundreds of weights takes as long as a small model does, so a GPU starts on trust.
        trusted = self._frozen if self._starts_on_trust else None
        try:
            results = trusted(inputs + keys, mapped=True) if trusted else []
        except InputError:  # the fault may be in a weight that has changed
            trusted = None
        weights = [*map(arguments.__getitem__, self._weight_places)]
        with self._lock:
            if are_frozen := self._are_frozen(weights):
                model = self._frozen = self._frozen or partition.compile(weights, self._settings)
            else:
                model = self._unfrozen = self._unfrozen or partition.compile(None, self._settings)

        if not are_frozen:
            inputs += [_weights.on_device(weight, self._settings.device) for weight in weights]
        del weights  # while the device works
        if model is not trusted:
            results = model(inputs + keys, mapped=True)
        outputs = [
            _tensors.download(array, axes) if device is None else _tensors.download(array, axes).to(device)
            for (device, axes), array in zip(self._results, results, strict=True)
        ]
        for place in self._complex_outputs:
            outputs[place] = torch.view_as_complex(outputs[place]).detach()  # which is then no view to autograd
        return outputs
