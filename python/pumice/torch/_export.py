"""torch.export's programs as models."""

from __future__ import annotations

import dataclasses
import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from pumice import _nesting
from pumice._assembly import assemble
from pumice._device import Device
from pumice._errors import UnsupportedError
from pumice._graph import Builder, Value
from pumice._model import FrontEnd, Model
from pumice.torch import _fx, _tensors
from pumice.torch._builder import Size, native
from pumice.torch._conditions import ASSERTIONS, Guards, Path, check_assertion
from pumice.torch._fx_lowering import FxLowering
from pumice.torch._lowering import LOWERINGS, decompositions
from pumice.torch._recurrent import LayersAsLoops, layer_decompositions
from pumice.torch._sources import Port, source_of
from pumice.torch._tracing import true_types

aten = torch.ops.aten

_STATE = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


def export(
    module: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    device: Device | str | None = None,
    *,
    precision: Literal["f16", "bf16", "f32"] | None = None,
) -> Model:
    """Compiles a module as `torch.export.export` sees it with these arguments.

    The model is called as the module is, and gives the same nesting. It has a copy of the weights, and the buffers
    that the module changes are its state.
    """
    with true_types(), LayersAsLoops():
        program = torch.export.export(module, tuple(args), dict(kwargs or {}), dynamic_shapes=dynamic_shapes)
    return load_program(program, device, precision)


def _has_lowering(node: Node) -> bool:
    if node.target in (operator.getitem, aten._local_scalar_dense.default):
        return True
    # A trial needs sizes that fit together, and the trace has none for those that data decides.
    return (
        _fx.operator_of(node) in LOWERINGS
        if any(map(_fx.data_symbols, [node, *node.all_input_nodes]))
        else _fx.is_lowerable(node)
    )


def _nodes_to_lower(program: ExportedProgram, assertions: Sequence[Node]) -> list[Node]:
    needed = {operand for node in (program.graph.output_node(), *assertions) for operand in node.all_input_nodes}
    for node in reversed(program.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    nodes = [node for node in program.graph.nodes if node in needed and not _fx.is_idle(node)]
    if missing := {str(node.target) for node in nodes if not _has_lowering(node)}:
        raise UnsupportedError(
            f"the program needs {', '.join(sorted(missing))}, which cannot be lowered; "
            "torch.compile and the device run such operators on the CPU"
        )
    return nodes


def _describe(
    spec: pytree.TreeSpec, leaves: Sequence[Any], taken: set[str], arrange: Any
) -> tuple[_nesting.Tree, list[str]]:
    """The form of a nested value, and the names of those of its leaves that are nodes."""
    markers = [torch.empty(0, device="meta") if isinstance(leaf, Node) else leaf for leaf in leaves]
    tree, pairs = _nesting.describe(arrange(pytree.tree_unflatten(markers, spec)), torch.is_tensor, taken)
    names = {id(marker): name for name, marker in pairs}
    return tree, [names[id(marker)] for marker in markers if torch.is_tensor(marker)]


def _bind_sizes(builder: Builder, ranges: Mapping[Any, Any], given: Mapping[Node, Value]) -> dict[Any, Size]:
    """Reads the symbols from the inputs, and makes sure that the trace holds for them."""
    dimensions = [
        (expression, value.shape[axis or 0])
        for node, value in given.items()
        for expression, axis in _fx.expressions(_fx.example(node))
    ]
    known: dict[Any, Size] = {}
    for expression, size in sorted(dimensions, key=lambda dimension: not dimension[0].is_Symbol):
        _fx.solve(expression, size, known)  # a derived dimension is linear
        wanted, complaint = _fx.evaluate(expression, known), f"a size does not fit the dimension {expression}"
        builder.require_at_most(size, wanted, complaint)
        builder.require_at_most(wanted, size, complaint)
    for symbol, size in known.items():
        low, high = (ranges[symbol].lower, ranges[symbol].upper) if symbol in ranges else (0, 2**31)
        if low > 2:  # a trace is made for sizes from 2, and serves smaller ones
            builder.require_at_most(int(low), size, f"the dimension {symbol} was exported for sizes from {low}")
        if high < 2**31 - 1:
            builder.require_at_most(size, int(high), f"the dimension {symbol} was exported for sizes up to {high}")
    return known


def _paths_of(call: Mapping[str, Any], arguments: Sequence[Any]) -> dict[Path, Node]:
    """Each tensor of the call, under the names that guards may give it."""
    paths: dict[Path, Any] = {("flat_args", place): node for place, node in enumerate(arguments)}
    for keys, node in pytree.tree_leaves_with_path(call):
        paths[tuple(value for key in keys for value in dataclasses.astuple(key))] = node
    return {path: node for path, node in paths.items() if isinstance(node, Node)}


def _dimension_names(program: ExportedProgram, nodes: Sequence[Node]) -> dict[str, str]:
    """What the user called the symbols."""
    environments = {
        size.node.shape_env for node in nodes for size in _fx.example(node).shape if isinstance(size, torch.SymInt)
    }
    return {
        str(symbol): name
        for environment in environments
        for symbol, sources in environment.var_to_sources.items()
        for source in sources
        if (name := environment.source_name_to_debug_name.get(source.name))
    }


def load_program(program: ExportedProgram, device: Device | str | None, precision: str | None) -> Model:
    positions = program.module_call_graph[0].signature.forward_arg_names or []
    guards = program._guards_code
    with warnings.catch_warnings(), true_types():
        warnings.filterwarnings("ignore", ".*LeafSpec.*")  # PyTorch's warning about its own code
        program = program.run_decompositions(decompositions(with_composites=True) | layer_decompositions())
    assertions = [node for node in program.graph.nodes if node.target in ASSERTIONS and not _fx.is_idle(node)]
    signature, nodes = program.graph_signature, _nodes_to_lower(program, assertions)
    tensors = {
        name: _tensors.as_reals(it.detach()) if torch.is_tensor(it) else it
        for name, it in {**program.state_dict, **program.constants}.items()
    }

    results = list(zip(signature.output_specs, program.graph.output_node().args[0], strict=True))
    updates = {spec.target: node for spec, node in results if spec.kind in _STATE}
    returned = [node for spec, node in results if spec.kind is OutputKind.USER_OUTPUT]
    arguments: list[Any] = []
    held: dict[Node, str] = {}
    for spec, node in zip(signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
        if spec.kind is InputKind.USER_INPUT and not isinstance(_fx.example(node), _fx.SYMBOLIC):
            arguments.append(node if torch.is_tensor(_fx.example(node)) else spec.arg.value)
        elif spec.kind is InputKind.USER_INPUT or not torch.is_tensor(tensors.get(spec.target)):
            raise UnsupportedError(f'the input "{node.name}" is neither a tensor nor a constant')
        elif node.users or spec.target in updates:
            held[node] = spec.target

    positional = program.call_spec.in_spec.child(0).num_children
    names = positions[:positional] if len(positions) >= positional else [f"args_{i}" for i in range(positional)]
    taken = set(held.values())

    def by_name(call: Any) -> dict[str, Any]:
        return {**dict(zip(names, call[0], strict=True)), **call[1]}

    parameters, input_names = _describe(program.call_spec.in_spec, arguments, taken, by_name)
    paths = _paths_of(by_name(pytree.tree_unflatten(arguments, program.call_spec.in_spec)), arguments)
    outputs, output_names = _describe(program.call_spec.out_spec, returned, set(held.values()), lambda result: result)

    given = dict(zip([node for node in arguments if isinstance(node, Node)], input_names, strict=True))
    made = [*zip(output_names, [node for node in returned if isinstance(node, Node)], strict=True), *updates.items()]
    labels, ranges = _dimension_names(program, list(given)), program.range_constraints

    def port(name: str, node: Node) -> Port:
        value = _fx.example(node)
        if not torch.is_tensor(value):
            plain = value.node.pytype() if isinstance(value, _fx.SYMBOLIC) else value
            return Port(name, torch.tensor(plain).dtype, [])
        if value.is_complex() and name not in tensors:
            raise UnsupportedError(f'"{name}" is complex; a model takes and gives its torch.view_as_real')
        return Port(
            name,
            value.dtype.to_real(),
            [labels.get(size, size) if isinstance(size, str) else size for size in _fx.declared_shape(value)],
        )

    def build(builder: Builder, parameters: list[Value]) -> list[Value]:
        values = dict(zip([*given, *held], parameters, strict=True))
        known = _bind_sizes(builder, ranges, {node: values[node] for node in given})
        for node in given:
            values[node] = values[node].reshape([_fx.resolve(size, known) for size in _fx.example(node).shape])
        for guard in guards:
            Guards(builder, {path: values[node].shape for path, node in paths.items()}).require(guard)
        lowering = FxLowering(builder, values, known)
        lowering.lower(nodes)
        results = [
            builder.value(lowering.number(node) if _fx.is_number(node) else values[node], native(declared.dtype))
            for (_, node), declared in zip(made, output_ports, strict=True)
        ]
        for assertion in assertions:
            check_assertion(lowering, assertion, results)
        return results

    output_ports = [port(name, node) for name, node in made]
    source = source_of([port(name, node) for node, name in (given | held).items()], output_ports, build)
    return assemble(
        {"main": (source, FrontEnd(_nesting.Nesting(parameters, positional, outputs)))},
        variables={name: tensors[name] for name in updates},
        weights={name: tensors[name] for name in held.values() if name not in updates},
        device=device,
        precision=precision,
    )
