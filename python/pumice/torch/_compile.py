"""The back end of torch.compile."""

from __future__ import annotations

import contextlib
import itertools
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from pumice import _native
from pumice._device import device_of, open_device
from pumice._errors import InputError
from pumice._model import precision_named
from pumice.torch import _fx, _tensors, _weights
from pumice.torch._builder import Builder, Value
from pumice.torch._counters import counters
from pumice.torch._lowering import decompositions
from pumice.torch._recipes import Compiled, Port, carrying

aten = torch.ops.aten

# These belong on the host, and are no fallback.
_HOST_WORK = (operator.getitem, aten._local_scalar_dense.default, aten._assert_async.msg, aten._assert_scalar.default)
# Weights that have changed become constants again once they have stayed as they are for so many calls.
_CALM_CALLS = 32
_MAX_VARIANTS = 16
_MANY_WEIGHTS = 32


@dataclass(frozen=True)
class _Settings:
    device: _native.Device
    precision: str | None


@dataclass(frozen=True)
class _Piece:
    """A run of nodes that can all be lowered, and what crosses its borders."""

    nodes: list[Node]
    inputs: list[Node]
    weights: list[Node]
    outputs: list[Node]
    orders: list[tuple[int, ...]]
    """Of each output's axes in memory, as PyTorch expects them."""
    symbols: list[Any]
    is_random: bool

    def compile(self, fixed: Sequence[Any], weights: Sequence[torch.Tensor] | None, settings: _Settings) -> Compiled:
        """`fixed` has None for each symbol that is passed with the call. Any `weights` become constants."""
        passed = self.inputs + (self.weights if weights is None else [])
        sizes = [symbol for symbol, value in zip(self.symbols, fixed, strict=True) if value is None]
        ports = [Port.of_size(str(symbol)) for symbol in sizes]
        ports += [Port(node.name, _fx.example(node).dtype, _fx.declared_shape(_fx.example(node))) for node in passed]
        ports += [Port("random key", torch.int32, [4])] * self.is_random

        def build(builder: Builder, parameters: list[Value]) -> list[Value]:
            known = dict(zip(self.symbols, fixed, strict=True))
            known |= {symbol: parameter.shape[0] for symbol, parameter in zip(sizes, parameters, strict=False)}
            values = {
                node: parameter.reshape([_fx.resolve(size, known) for size in _fx.example(node).shape])
                for node, parameter in zip(passed, parameters[len(sizes) :], strict=False)
            }
            for node, weight in zip(self.weights, weights or (), strict=False):
                values[node] = builder.constant(_tensors.snapshot(weight))
            _fx.lower(builder, self.nodes, values, known, parameters[-1] if self.is_random else None)
            return [values[node].permute(order) for node, order in zip(self.outputs, self.orders, strict=True)]

        results = [Port(node.name, _fx.example(node).dtype) for node in self.outputs]
        return Compiled(ports, results, build, settings.device, settings.precision)


class _Values(dict[Node, Any]):
    """One call's values. Arguments stay in their list, as hundreds of them are weights that are read all at once."""

    def __init__(self, places: Mapping[Node, int], arguments: list[Any]) -> None:
        self._places = places
        self.arguments = arguments

    def __missing__(self, node: Node) -> Any:
        return self.arguments[self._places[node]]

    def __contains__(self, node: object) -> bool:
        return node in self._places or super().__contains__(node)


def _random_key() -> Any:
    return _tensors.elements(torch.randint(-(2**31), 2**31, [4], dtype=torch.int32, device="cpu"))


class _Segment:
    """Runs a piece. For inference its weights are constants, to be folded and packed, for as long as none changes."""

    def __init__(self, piece: _Piece, places: Mapping[Node, int], settings: _Settings, is_inference: bool) -> None:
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
            (node, _fx.example(node).device, _tensors.inverse(order))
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

    def run(self, values: _Values, known: dict[Any, Any]) -> None:
        piece = self._piece
        numbers = [known[symbol] for symbol in piece.symbols]
        fixed = [None if type(number) is int and 0 <= number < 2**31 else number for number in numbers]
        inputs: list[Any] = [carrying(number) for number, value in zip(numbers, fixed, strict=True) if value is None]
        inputs += [_tensors.elements(values[node]) for node in piece.inputs]
        key = [_random_key()] if piece.is_random else []

        # Looking at hundreds of weights takes as long as a small model does, so a GPU starts on trust.
        started = {}
        if self._starts_on_trust and (trusted := self._models.get((True, *fixed))):
            with contextlib.suppress(InputError):  # the fault may be in a weight that has changed
                started[trusted] = trusted(inputs + key, waits=False)
        weights = [*map(values.arguments.__getitem__, self._weight_places)]
        with self._lock:
            are_frozen = self._are_frozen(weights)
            if (model := self._models.get((are_frozen, *fixed))) is None:
                if len(self._models) == _MAX_VARIANTS:
                    del self._models[next(iter(self._models))]
                model = piece.compile(fixed, weights if are_frozen else None, self._settings)
                self._models[(are_frozen, *fixed)] = model

        if not are_frozen:
            inputs += [_weights.on_device(weight, self._settings.device) for weight in weights]
        results = started.get(model) or model(inputs + key, waits=True)
        for (node, device, axes), array in zip(self._results, results, strict=True):
            tensor = _tensors.download(array, axes)
            values[node] = tensor if device.type == "cpu" else tensor.to(device)


class _Graph:
    """One ATen graph as compiled segments, with the operators that cannot be lowered between them."""

    def __init__(self, module: GraphModule, settings: _Settings, weights: set[Node], is_inference: bool) -> None:
        self._boxed_call = True  # AOTAutograd then passes one list
        self._places = {node: place for place, node in enumerate(module.graph.find_nodes(op="placeholder"))}
        self._output = module.graph.output_node()
        self._known: set[Any] = set()
        self._bindings = self._bindings_from(list(self._places))
        self._stages: list[Callable[[_Values, dict[Any, Any]], None]] = []

        is_lowered: dict[Node, bool] = {}
        for node in itertools.filterfalse(_fx.is_idle, module.graph.nodes):
            is_item = node.target is operator.getitem
            is_lowered[node] = is_lowered.get(node.args[0], False) if is_item else _fx.is_lowerable(node)
        # A result is taken from its tuple at once, so that only tensors cross a border.
        place = {node: index for index, node in enumerate(is_lowered)}
        ordered = sorted(
            place, key=lambda n: place.get(n.args[0], place[n]) if n.target is operator.getitem else place[n]
        )
        for lowered, group in itertools.groupby(ordered, is_lowered.__getitem__):
            if not lowered:
                self._stages += map(self._eager_stage, group)
            elif (piece := self._piece(list(group), weights, is_lowered)).outputs:
                self._stages.append(_Segment(piece, self._places, settings, is_inference).run)
        counters.traced_ops += len(ordered)

    def _bindings_from(self, nodes: Sequence[Node]) -> list[tuple[Any, Node, int | None]]:
        """Where among these nodes' values each new expression can be read."""
        found = {}
        for node in nodes:
            for expression, axis in _fx.expressions(_fx.example(node)):
                if not expression.free_symbols <= self._known and expression not in self._known:
                    self._known.add(expression)
                    found[expression] = (expression, node, axis)
        return list(found.values())

    def _piece(self, nodes: list[Node], weights: set[Node], is_lowered: Mapping[Node, bool]) -> _Piece:
        inside = set(nodes)
        read = dict.fromkeys(x for node in nodes for x in _fx.operands(node) if x not in inside and x.op != "get_attr")
        needed = {
            x
            for node, lowered in is_lowered.items()
            if node not in inside
            for x in (_fx.operands(node) if lowered else node.all_input_nodes)
        }
        needed.update(self._output.all_input_nodes)
        outputs = [node for node in nodes if node in needed and _fx.example(node) is not None]
        layouts = [([*map(_fx.hinted, x.stride())], [*map(_fx.hinted, x.shape)]) for x in map(_fx.example, outputs)]
        mentioned = [*read, *nodes, *(x for node in nodes for x in node.all_input_nodes)]
        symbols = {
            part
            for node in mentioned
            for expression, _ in _fx.expressions(_fx.example(node))
            for part in self._known
            if expression.has(part)
        }
        return _Piece(
            nodes,
            [node for node in read if node not in weights],
            [node for node in read if node in weights],
            outputs,
            [_tensors.memory_order(*layout) for layout in layouts],
            sorted(symbols, key=str),
            any(map(_fx.is_random, nodes)),
        )

    def _eager_stage(self, node: Node) -> Callable[[dict[Node, Any], dict[Any, Any]], None]:
        bindings = self._bindings_from([node])

        def run(values: dict[Node, Any], known: dict[Any, Any]) -> None:
            args, kwargs = map_arg((node.args, node.kwargs), lambda operand: _value_of(operand, values, known))
            values[node] = node.target(*args, **kwargs)
            _bind(bindings, values, known)
            if node.target not in _HOST_WORK:
                counters.count_fallback(node.target)

        return run

    def __call__(self, arguments: list[Any]) -> Any:
        values, known = _Values(self._places, arguments.copy()), dict[Any, Any]()
        arguments.clear()  # so that a backward graph's saved tensors go with this call
        _bind(self._bindings, values, known)
        for stage in self._stages:
            stage(values, known)
        return [
            _value_of(result, values, known) if isinstance(result, Node) else result for result in self._output.args[0]
        ]


def _bind(bindings: Sequence[tuple[Any, Node, int | None]], values: Mapping[Node, Any], known: dict[Any, Any]) -> None:
    for expression, node, axis in bindings:
        known[expression] = values[node] if axis is None else values[node].shape[axis]


def _value_of(node: Node, values: Mapping[Node, Any], known: Mapping[Any, Any]) -> Any:
    return values[node] if node in values else _fx.resolve(_fx.example(node), known)


def _weights_of(module: GraphModule) -> set[Node]:
    """The parameters and buffers, less those that the graph itself changes."""
    facts = torch._guards.TracingContext.get().fw_metadata
    placeholders = module.graph.find_nodes(op="placeholder")
    steady = set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices)
    return {node for i, node in enumerate(placeholders) if i in steady and getattr(_fx.example(node), "is_cpu", False)}


def backend(
    module: GraphModule, examples: list[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    """What `backend="pumice"` names. Its options are "device" and "precision", as for `pumice.load`."""
    options = dict(options or {})
    device, precision = options.pop("device", None), options.pop("precision", None)
    if options:
        raise InputError(f'the options are "device" and "precision", not {", ".join(map(repr, options))}')
    if any(isinstance(x, torch.Tensor) and x.device.type == "pumice" for x in examples):
        return module.forward  # the device compiles whatever runs on it
    precision_named(precision)
    settings = _Settings(open_device(device), precision)
    names: set[str] = set()

    def compile_graph(graph: GraphModule, weights: set[Node], is_inference: bool) -> Any:
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            return _Graph(graph, settings, weights, is_inference)

    def forward(graph: GraphModule, _: object) -> Any:
        names.update(node.name for node in _weights_of(graph))
        return compile_graph(graph, _weights_of(graph), is_inference=False)

    def backward(graph: GraphModule, _: object) -> Any:
        saved = {node for node in graph.graph.find_nodes(op="placeholder") if node.name in names}
        return compile_graph(graph, saved, is_inference=False)

    return aot_autograd(
        fw_compiler=forward,
        bw_compiler=backward,
        inference_compiler=lambda graph, _: compile_graph(graph, _weights_of(graph), is_inference=True),
        decompositions=decompositions(),
    )(module, examples)
