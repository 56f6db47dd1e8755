"""The back end of torch.compile."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.schemas import PlainTensorMeta
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from pumice._device import open_device
from pumice._errors import InputError
from pumice._model import precision_named
from pumice.torch import _fx, _tensors
from pumice.torch._aliases import repeat_views
from pumice.torch._counters import counters
from pumice.torch._lowering import decompositions
from pumice.torch._partition import CallValues, Partition, PartitionRunner, Settings
from pumice.torch._recurrent import LayersAsLoops
from pumice.torch._tracing import true_types

aten = torch.ops.aten
_Kind = Literal["inference", "forward", "backward"]
# These belong on the host, and are no fallback.
_HOST_WORK = (operator.getitem, aten._local_scalar_dense.default, aten._assert_async.msg, aten._assert_scalar.default)


class _Runner(Protocol):
    partition: Partition

    def run(self, values: CallValues, known: dict[Any, Any], /) -> None: ...

    def compute(
        self, tensors: list[torch.Tensor], arguments: Sequence[Any], known: Mapping[Any, Any], /
    ) -> list[torch.Tensor]: ...


def _on_device() -> Any:
    from pumice.torch._device import compiled  # which names the device as it loads, and so cannot be loaded before

    return compiled


class _Graph:
    """One ATen graph as compiled partitions, with the operators that cannot be lowered between them.

    Without `settings`, its tensors are on the device "pumice", where each partition is recorded as one call.
    """

    def __init__(
        self, module: GraphModule, settings: Settings | None, weights: set[Node], kind: _Kind, trusts_indices: bool
    ) -> None:
        self._counts_fallbacks = settings is not None  # the device counts its own
        self._boxed_call = True  # AOTAutograd then passes one list
        self._places = {node: place for place, node in enumerate(module.graph.find_nodes(op="placeholder"))}
        self._output = module.graph.output_node()
        self._known: set[Any] = set()
        self._bindings = self._bindings_from(list(self._places))
        self._stages: list[Callable[[CallValues, dict[Any, Any]], None]] = []

        # What a forward graph gives beyond the user's results is only saved for the backward one.
        count = 0 if kind == "backward" else _facts().num_forward_returns
        self._views = repeat_views(module.graph, count)
        is_lowerable = _fx.is_lowerable if settings else _on_device().recordable_nodes(module.graph).__contains__
        is_lowered: dict[Node, bool] = {}
        for node in itertools.filterfalse(_fx.is_idle, module.graph.nodes):
            is_item = node.target is operator.getitem
            can_be = is_lowered.get(node.args[0], False) if is_item else is_lowerable(node)
            is_lowered[node] = can_be and node not in self._views
        writes = [] if settings else _on_device().final_writes(is_lowered)
        # A result is taken from its tuple at once, so that only tensors cross a border.
        place = {node: index for index, node in enumerate(is_lowered)}
        ordered = sorted(
            place, key=lambda n: place.get(n.args[0], place[n]) if n.target is operator.getitem else place[n]
        )
        seen = {node.args[0] for node, lowered in is_lowered.items() if not lowered and _fx.depends_on_strides(node)}
        seen.update(self._output.args[0][:count])
        runners: list[_Runner] = []
        for lowered, nodes in _runs_of(ordered, is_lowered):
            if not lowered:
                self._stages += map(self._eager_stage, [] if writes else nodes)
            elif (partition := self._partition(nodes, weights, is_lowered)).outputs:
                runners.append(
                    PartitionRunner(partition, self._places, settings, kind == "inference")
                    if settings
                    else _on_device().PartitionRecorder(partition, writes, trusts_indices)
                )
                self._stages.append(runners[-1].run)
                if bindings := self._bindings_from([*filter(_has_new_size, partition.outputs)]):
                    self._stages.append(functools.partial(_bind, bindings))
                # A partition gives dense tensors. Some operators that are no views give others, as empty_strided does.
                gapped = [it for it in partition.outputs if it in seen and not _fx.has_dense_layout(it)]
                self._stages += map(_restriding, gapped)
        counters.traced_ops += len(ordered) if settings else 0
        self.has_eager_operators = not all(lowered or node in self._views for node, lowered in is_lowered.items())
        is_one_stage = len(self._stages) == len(runners) == 1 and not writes
        self.entry = self._shortcut(runners[0]) if is_one_stage else self.run

    def _shortcut(self, runner: _Runner) -> Callable[..., list[Any]]:
        """A graph that is one partition of its arguments needs no table of values, which a short call would notice."""
        it = runner.partition
        if it.numbers or it.outputs != [*self._output.args[0]] or not self._places.keys() >= {*it.inputs}:
            return self.run
        places = [self._places[node] for node in it.inputs]
        return lambda *arguments: runner.compute([arguments[place] for place in places], arguments, {})

    def _bindings_from(self, nodes: Sequence[Node]) -> list[tuple[Any, Node, int | None]]:
        """Where among these nodes' values each new expression can be read."""
        found = {}
        for node in nodes:
            for expression, axis in _fx.expressions(_fx.example(node)):
                if not expression.free_symbols <= self._known and expression not in self._known:
                    self._known.add(expression)
                    found[expression] = (expression, node, axis)
        return list(found.values())

    def _partition(self, nodes: list[Node], weights: set[Node], is_lowered: Mapping[Node, bool]) -> Partition:
        inside = set(nodes)
        read = dict.fromkeys(x for node in nodes for x in _fx.operands(node) if x not in inside and x.op != "get_attr")
        needed = {
            x
            for node, lowered in is_lowered.items()
            if node not in inside
            for x in (_fx.operands(node) if lowered else node.all_input_nodes)
        }
        needed.update(self._output.all_input_nodes, filter(_has_new_size, nodes))
        outputs = [node for node in nodes if node in needed and torch.is_tensor(_fx.example(node))]
        mentioned = [*read, *nodes, *(x for node in nodes for x in node.all_input_nodes)]
        symbols = {
            part
            for node in mentioned
            for expression, _ in _fx.expressions(_fx.example(node))
            for part in self._known
            if expression.has(part)
        }
        weights = {node for node in weights if not _fx.example(node).is_complex()}
        inputs = [node for node in read if node not in weights]
        dimensions = {
            expression: (node, axis)
            for node in inputs
            for expression, axis in _fx.expressions(_fx.example(node))
            if expression in symbols and axis is not None
        }
        return Partition(
            nodes,
            inputs,
            [node for node in read if node in weights],
            outputs,
            [_tensors.memory_order(*_fx.layout(node)) for node in outputs],
            dimensions,
            sorted(symbols - dimensions.keys(), key=str),
            sum(map(_fx.is_random, nodes)),
        )

    def _eager_stage(self, node: Node) -> Callable[[dict[Node, Any], dict[Any, Any]], None]:
        bindings = self._bindings_from([node])

        def run(values: dict[Node, Any], known: dict[Any, Any]) -> None:
            args, kwargs = map_arg((node.args, node.kwargs), lambda operand: _value_of(operand, values, known))
            values[node] = node.target(*args, **kwargs)
            _bind(bindings, values, known)
            if self._counts_fallbacks and node.target not in _HOST_WORK and node not in self._views:
                counters.count_fallback(node.target)

        return run

    def __call__(self, arguments: list[Any]) -> Any:
        taken = arguments.copy()
        arguments.clear()  # so that a backward graph's saved tensors go with this call
        return self.entry(*taken)

    def run(self, *arguments: Any) -> list[Any]:
        values = CallValues(self._places, arguments)
        known: dict[Any, Any] = {}
        _bind(self._bindings, values, known)
        for stage in self._stages:
            stage(values, known)
        return [
            _value_of(result, values, known) if isinstance(result, Node) else result for result in self._output.args[0]
        ]


def _has_new_size(node: Node) -> bool:
    return _fx.makes_size(node.args[0] if node.target is operator.getitem else node)


def _runs_of(nodes: Sequence[Node], is_lowered: Mapping[Node, bool]) -> Iterator[tuple[bool, list[Node]]]:
    """Runs of nodes that all can be lowered, or all cannot.

    A run also ends where data decides a size. The next one then gets that as an input, and so may be compiled for its
    exact value if a lowering needs that.
    """
    for lowered, group in itertools.groupby(nodes, is_lowered.__getitem__):
        run: list[Node] = []
        for node in group:
            if run and _has_new_size(run[-1]) and node.target is not operator.getitem:
                yield lowered, run
                run = []
            run.append(node)
        yield lowered, run


def _restriding(node: Node) -> Callable[[CallValues, dict[Any, Any]], None]:
    example = _fx.example(node)

    def run(values: CallValues, known: dict[Any, Any]) -> None:
        *strides, offset = (_fx.resolve(number, known) for number in (*example.stride(), example.storage_offset()))
        values[node] = _tensors.restrided(values[node], strides, offset)

    return run


def _bind(bindings: Sequence[tuple[Any, Node, int | None]], values: Mapping[Node, Any], known: dict[Any, Any]) -> None:
    for expression, node, axis in bindings:
        known[expression] = values[node] if axis is None else values[node].shape[axis]


def _value_of(node: Node, values: Mapping[Node, Any], known: Mapping[Any, Any]) -> Any:
    return values[node] if node in values else _fx.resolve(_fx.example(node), known)


def _facts() -> Any:
    """What AOTAutograd has found out about the forward graph that is being compiled."""
    return torch._guards.TracingContext.get().fw_metadata


def _weights_of(module: GraphModule) -> set[Node]:
    """The parameters and buffers, less those that the graph itself changes."""
    facts = _facts()
    placeholders = module.graph.find_nodes(op="placeholder")
    steady = set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices)
    return {node for i, node in enumerate(placeholders) if i in steady and getattr(_fx.example(node), "is_cpu", False)}


def _needs_no_wrapper(module: GraphModule, examples: list[Any], graph: GraphModule) -> bool:
    """Whether AOTAutograd's graph takes and gives just what Dynamo's module does, with nothing to do around it."""
    facts = _facts()
    return (
        len(graph.graph.find_nodes(op="placeholder")) == len(examples)
        and all(isinstance(it, torch.Tensor | torch.SymInt | int) for it in examples)
        and not [*module.parameters(), *module.buffers()]
        and all(isinstance(it, PlainTensorMeta) for it in facts.subclass_inp_meta + facts.subclass_fw_graph_out_meta)
        and not any(it.mutates_data or it.mutates_metadata for it in facts.input_info)
        and not (facts.num_outputs_aliased or facts.dynamic_outputs or facts.tokens)
        and facts.grad_enabled_mutation is None
    )


def uses_device(module: GraphModule) -> bool:
    """Whether any tensor of Dynamo's graph is on the device "pumice"."""
    examples = pytree.tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    return any(isinstance(it, torch.Tensor) and it.device.type == "pumice" for it in examples)


def backend(
    module: GraphModule, examples: list[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    """What `backend="pumice"` names. Its options are "device" and "precision", as for `pumice.load`."""
    options = dict(options or {})
    device, precision = options.pop("device", None), options.pop("precision", None)
    if options:
        raise InputError(f'the options are "device" and "precision", not {", ".join(map(repr, options))}')
    precision_named(precision)
    settings = None if uses_device(module) else Settings(open_device(device), precision)
    # PyTorch's own derivatives use the indices of their forward operators again, which have been checked by then.
    has_own_backward = any(getattr(it.target, "__name__", "") == "autograd_function_apply" for it in module.graph.nodes)
    names: set[str] = set()
    bare: list[_Graph] = []

    def compile_graph(graph: GraphModule, weights: set[Node], kind: _Kind) -> _Graph:
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            return _Graph(
                graph, settings, weights if settings else set(), kind, kind == "backward" and not has_own_backward
            )

    def forward(graph: GraphModule, _: object) -> Any:
        names.update(node.name for node in _weights_of(graph))
        return compile_graph(graph, _weights_of(graph), "forward")

    def backward(graph: GraphModule, _: object) -> Any:
        saved = {node for node in graph.graph.find_nodes(op="placeholder") if node.name in names}
        return compile_graph(graph, saved, "backward")

    def inference(graph: GraphModule, _: object) -> Any:
        compiled = compile_graph(graph, _weights_of(graph), "inference")
        # An eager operator needs the wrapper to switch gradients off.
        if not compiled.has_eager_operators and _needs_no_wrapper(module, examples, graph):
            bare.append(compiled)
        return compiled

    with true_types(), LayersAsLoops():
        wrapped = aot_autograd(
            fw_compiler=forward,
            bw_compiler=backward,
            inference_compiler=inference,
            decompositions=decompositions(),
            keep_inference_input_mutations=settings is None,
        )(module, examples)
    return bare[0].entry if bare else wrapped
