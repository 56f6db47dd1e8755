"""A run of ATen nodes as one compiled model, for the back end of torch.compile."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from pumice import _native
from pumice._device import device_of
from pumice._errors import InputError
from pumice.torch import _fx, _tensors, _weights
from pumice.torch._builder import Builder, Value
from pumice.torch._recipes import Compiled, Port, carrying

# Weights that have changed become constants again once they have stayed as they are for so many calls.
_CALM_CALLS = 32
_MAX_VARIANTS = 16
_MANY_WEIGHTS = 32


@dataclass(frozen=True)
class Settings:
    device: _native.Device
    precision: str | None


@dataclass(frozen=True)
class Piece:
    """A run of nodes that can all be lowered, and what crosses its borders."""

    nodes: list[Node]
    inputs: list[Node]
    weights: list[Node]
    outputs: list[Node]
    orders: list[tuple[int, ...]]
    """Of each output's axes in memory, as PyTorch expects them."""
    symbols: list[Any]
    random_operators: int

    def compile(self, fixed: Sequence[Any], weights: Sequence[torch.Tensor] | None, settings: Settings) -> Compiled:
        """`fixed` has None for each symbol that is passed with the call. Any `weights` become constants."""
        passed = self.inputs + (self.weights if weights is None else [])
        sizes = [symbol for symbol, value in zip(self.symbols, fixed, strict=True) if value is None]
        ports = [Port.of_size(str(symbol)) for symbol in sizes]
        ports += [Port(node.name, _fx.example(node).dtype, _fx.declared_shape(_fx.example(node))) for node in passed]
        if self.random_operators:
            ports.append(Port("random keys", torch.int32, [self.random_operators, 4]))

        def build(builder: Builder, parameters: list[Value]) -> list[Value]:
            known = dict(zip(self.symbols, fixed, strict=True))
            known |= {symbol: parameter.shape[0] for symbol, parameter in zip(sizes, parameters, strict=False)}
            values = {
                node: parameter.reshape([_fx.resolve(size, known) for size in _fx.example(node).shape])
                for node, parameter in zip(passed, parameters[len(sizes) :], strict=False)
            }
            for node, weight in zip(self.weights, weights or (), strict=False):
                values[node] = builder.constant(_tensors.snapshot(weight))
            _fx.lower(builder, self.nodes, values, known, parameters[-1] if self.random_operators else None)
            return [values[node].permute(order) for node, order in zip(self.outputs, self.orders, strict=True)]

        results = [Port(node.name, _fx.example(node).dtype) for node in self.outputs]
        return Compiled(ports, results, build, settings.device, settings.precision)


class Values(dict[Node, Any]):
    """One call's values. Arguments stay in their list, as hundreds of them are weights that are read all at once."""

    def __init__(self, places: Mapping[Node, int], arguments: Sequence[Any]) -> None:
        self._places = places
        self.arguments = arguments

    def __missing__(self, node: Node) -> Any:
        return self.arguments[self._places[node]]

    def __contains__(self, node: object) -> bool:
        return node in self._places or super().__contains__(node)


def _split_numbers(symbols: list[Any], known: Mapping[Any, Any]) -> tuple[list[Any], list[Any]]:
    """The number that each symbol is fixed at, or None for a size. Then the inputs that carry those sizes."""
    fixed, carriers = [], []
    for symbol in symbols:
        number = known[symbol]
        is_size = type(number) is int and 0 <= number < 2**31
        fixed.append(None if is_size else number)
        if is_size:
            carriers.append(carrying(number))
    return fixed, carriers


class Segment:
    """Runs a piece. For inference its weights are constants, to be folded and packed, for as long as none changes."""

    def __init__(self, piece: Piece, places: Mapping[Node, int], settings: Settings, is_inference: bool) -> None:
        self._piece = piece
        self._weight_places = [places[node] for node in piece.weights]
        self._settings = settings
        self._is_inference = is_inference
        self._starts_on_trust = len(piece.weights) >= _MANY_WEIGHTS and device_of(settings.device).info["type"] != "cpu"
        self._lock = threading.Lock()
        self._models: dict[tuple[Any, ...], Compiled] = {}
        self._watch: _weights.Watch | None = None
        self._calls_until_frozen = 0
        self._changes = 0
        self._results = [
            (None if _fx.example(node).is_cpu else _fx.example(node).device, _tensors.inverse(order))
            for node, order in zip(piece.outputs, piece.orders, strict=True)
        ]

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
            self._models = {key: model for key, model in self._models.items() if not key[0]}
        return self._calls_until_frozen <= 0

    def run(self, values: Values, known: dict[Any, Any]) -> None:
        results = self.compute([values[node] for node in self._piece.inputs], values.arguments, known)
        values.update(zip(self._piece.outputs, results, strict=True))

    def compute(
        self, tensors: list[torch.Tensor], arguments: Sequence[Any], known: Mapping[Any, Any]
    ) -> list[torch.Tensor]:
        """The piece's outputs from its inputs. Its weights are among the graph's `arguments`."""
        piece = self._piece
        fixed, inputs = _split_numbers(piece.symbols, known)
        inputs += map(_tensors.as_input, tensors)
        keys = [_tensors.elements(_tensors.random_keys(piece.random_operators))] if piece.random_operators else []

        # Looking at hundreds of weights takes as long as a small model does, so a GPU starts on trust.
        trusted = self._models.get((True, *fixed)) if self._starts_on_trust else None
        try:
            results = trusted(inputs + keys, on_loan=True) if trusted else []
        except InputError:  # the fault may be in a weight that has changed
            trusted = None
        weights = [*map(arguments.__getitem__, self._weight_places)]
        with self._lock:
            are_frozen = self._are_frozen(weights)
            if (model := self._models.get((are_frozen, *fixed))) is None:
                if len(self._models) == _MAX_VARIANTS:
                    del self._models[next(iter(self._models))]
                model = piece.compile(fixed, weights if are_frozen else None, self._settings)
                self._models[(are_frozen, *fixed)] = model

        if not are_frozen:
            inputs += [_weights.on_device(weight, self._settings.device) for weight in weights]
        del weights  # while the device works
        if model is not trusted:
            results = model(inputs + keys, on_loan=True)
        return [
            _tensors.download(array, axes) if device is None else _tensors.download(array, axes).to(device)
            for (device, axes), array in zip(self._results, results, strict=True)
        ]
