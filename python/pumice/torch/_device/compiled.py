"""torch.compile on the device: each partition of an FX graph is recorded as one call."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from pumice._graph import Value
from pumice.torch import _fx, _tensors
from pumice.torch._device import bounds, indices, storage
from pumice.torch._device.dispatch import assign
from pumice.torch._device.session import session
from pumice.torch._device.values import TENSOR, Layout, Lazy, Signature
from pumice.torch._fx_lowering import FxLowering
from pumice.torch._lowering import Site, Trait, bind, traits
from pumice.torch._partition import CallValues, Partition
from pumice.torch._strides import Extent

_MAX_SIGNATURES = 256
_MAX_INDEX_ELEMENTS = 1 << 20


def _tensors_of(node: Node) -> list[torch.Tensor]:
    return [it for it in _fx.results(node) if isinstance(it, torch.Tensor)]


def recordable_nodes(graph: Graph) -> set[Node]:
    """A tensor on the device must know its shape at once, so an operator whose size data decides runs by itself.

    Dynamo passes floats as scalars on the CPU. What is computed from those only for the device is recorded too.
    """
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if _fx.is_idle(node) or node.target is operator.getitem or not _fx.is_lowerable(node) or _fx.makes_size(node):
            continue
        made = _tensors_of(node)
        if any(x.dtype not in _tensors.NATIVE for it in (node, *_fx.operands(node)) for x in _tensors_of(it)):
            continue
        is_scalar_operand = all(it.dim() == 0 for it in made) and found.issuperset(node.users)
        if all(it.device == storage.DEVICE for it in made) or (is_scalar_operand and not _fx.is_random(node)):
            found.add(node)
    return found


def final_writes(nodes: Mapping[Node, bool]) -> list[Node]:
    """The copies to its inputs with which a graph ends, if all else is recorded. `nodes` tells what is."""
    writes = [node for node, is_recorded in nodes.items() if not is_recorded]

    def is_plain(node: Node) -> bool:
        if node.target is not torch.ops.aten.copy_.default or node.users or not nodes.get(node.args[1]):
            return False
        return node.args[0].op == "placeholder" and all(
            _fx.example(it).device == storage.DEVICE for it in node.args[:2]
        )

    return writes if all(map(is_plain, writes)) and writes == [*nodes][len(nodes) - len(writes) :] else []


class _Function:
    """Some of a partition's nodes, in the form of a lowering."""

    def __init__(self, nodes: list[Node], inputs: list[Node], outputs: list[Node], symbols: list[Any]) -> None:
        self.__name__ = "compiled graph"
        self.inputs = inputs
        self._nodes = nodes
        self._outputs = outputs
        self._symbols = symbols

    def signature(self, numbers: tuple[Any, ...]) -> Signature:
        """For these values of the symbols."""
        sizes = [Extent(number) if type(number) is int else number for number in numbers]
        known = dict(zip(self._symbols, numbers, strict=True))
        return Signature(self, [[TENSOR] * len(self.inputs), sizes], self._layouts(known))

    def _layouts(self, known: dict[Any, Any]) -> list[Layout]:
        resolve = functools.cache(lambda expression: _fx.evaluate(expression, known))

        def exact(numbers: Iterable[Any]) -> tuple[int, ...]:
            return tuple([it if type(it) is int else resolve(it.node.expr) for it in numbers])

        layouts = []
        for node in self._outputs:
            shape, order = exact(_fx.example(node).shape), _tensors.memory_order(*_fx.layout(node))
            layouts.append(Layout(_fx.example(node).dtype, shape, _tensors.dense_strides(shape, order)))
        return layouts

    def __call__(self, site: Site, tensors: Sequence[Value], numbers: Sequence[Any]) -> Any:
        known = dict(zip(self._symbols, numbers, strict=True))
        values: dict[Node, Any] = {
            node: tensor.reshape([_fx.resolve(size, known) for size in _fx.example(node).shape])
            for node, tensor in zip(self.inputs, tensors, strict=True)
        }
        FxLowering(site.builder, values, known).lower(self._nodes, site.key)
        return self._results(site, values, known)

    def _results(self, site: Site, values: dict[Node, Any], known: dict[Any, Any]) -> Any:
        return [values[node] for node in self._outputs]


class _IndexCheck(_Function):
    """Computes only the indices of a partition, and gives 1 if any is out of range."""

    def __init__(self, nodes: list[Node], inputs: list[Node], uses: list[bounds.Use], symbols: list[Any]) -> None:
        super().__init__(nodes, inputs, [], symbols)
        self._uses = uses

    def _layouts(self, known: dict[Any, Any]) -> list[Layout]:
        return [Layout(torch.int32, (), ())]

    def _results(self, site: Site, values: dict[Node, Any], known: dict[Any, Any]) -> Any:
        uses = [it._replace(indices=values[it.indices], size=_fx.resolve(it.size, known)) for it in self._uses]
        return bounds.any_stray(site.builder, uses)


class _Described:
    """A node, with what `bounds` reads of a tensor."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.shape = getattr(_fx.example(node), "shape", None)
        self.dtype = getattr(_fx.example(node), "dtype", None)


def _is_small_integer(node: Node) -> bool:
    return not _fx.is_random(node) and all(
        not it.is_floating_point() and math.prod(map(_fx.hinted, it.shape)) <= _MAX_INDEX_ELEMENTS
        for it in _tensors_of(node)
    )


def _index_check(partition: Partition, checking: list[Node], symbols: list[Any]) -> _IndexCheck | None:
    """Nothing, unless all indices follow from a few integers."""
    uses: list[bounds.Use] = []
    for node in checking:
        found = bounds.uses_of(node.target, map_arg(bind(node.target, node.args, node.kwargs), _Described))
        if found is None or any(it.indices.node.op == "get_attr" for it in found):
            return None
        uses += [it._replace(indices=it.indices.node) for it in found]
    needed = {use.indices for use in uses}
    for node in reversed(partition.nodes):
        if node in needed:
            needed.update(_fx.operands(node))
    if not all(map(_is_small_integer, needed)):
        return None
    nodes, inputs = ([node for node in listed if node in needed] for listed in (partition.nodes, partition.inputs))
    return _IndexCheck(nodes, inputs, uses, symbols)


class PartitionRecorder:
    def __init__(self, partition: Partition, writes: Sequence[Node], trusts_indices: bool) -> None:
        """It makes the `writes` itself, and no tensors of the results that only they read."""
        self.partition = partition
        numbered = {node: place for place, node in enumerate(partition.outputs)}
        self._writes = [(write.args[0], numbered[write.args[1]]) for write in writes]
        hidden = {*partition.nodes, *writes}
        self._given = [(node, place) for node, place in numbered.items() if not writes or {*node.users} - hidden]
        places = {node: place for place, node in enumerate(partition.inputs)}
        symbols = [*partition.dimensions, *partition.numbers]
        self._axes = [(places[node], axis) for node, axis in partition.dimensions.values()]
        self._readers = [session.upload if _fx.example(it).is_cpu else storage.read for it in partition.inputs]
        function = _Function(partition.nodes, partition.inputs, partition.outputs, symbols)
        # A signature refers to its function where the garbage collector cannot see, so the function must not keep it.
        self._signature_for = functools.lru_cache(_MAX_SIGNATURES)(function.signature)
        checking = [] if trusts_indices else [it for it in partition.nodes if indices.may_fail(it.target, _name_of(it))]
        names = " or ".join(dict.fromkeys(map(_name_of, checking)))
        self._complaint = indices.complaint_about(names) if checking else None
        check = _index_check(partition, checking, symbols) if checking else None
        self._check_for = functools.lru_cache(_MAX_SIGNATURES)(check.signature) if check else None
        self._checked_places = [places[node] for node in check.inputs] if check else []

    def run(self, values: CallValues, known: dict[Any, Any]) -> None:
        layouts, results = self._record([*map(values.__getitem__, self.partition.inputs)], known)
        for destination, place in self._writes:
            assign(values[destination], results[place])
        for node, place in self._given:
            values[node] = storage.allocate(layouts[place], results[place])

    def compute(self, tensors: list[torch.Tensor], _: Sequence[Any], known: Mapping[Any, Any]) -> list[torch.Tensor]:
        """The partition's outputs from its inputs, if it has no writes."""
        return [*map(storage.allocate, *self._record(tensors, known))]

    def _record(self, tensors: list[torch.Tensor], known: Mapping[Any, Any]) -> tuple[Sequence[Any], list[Any]]:
        numbers = (*[tensors[place].shape[axis] for place, axis in self._axes], *map(known.get, self.partition.numbers))
        signature = self._signature_for(numbers)
        inputs = [read(tensor) for read, tensor in zip(self._readers, tensors, strict=True)]
        if draws := self.partition.random_operators:
            inputs.append(session.upload(_tensors.random_keys(draws)))
        results: list[Any] = session.record(signature, inputs)
        if self._complaint:
            operands = [inputs[place] for place in self._checked_places]
            uses = functools.partial(_record_check, self._check_for(numbers), operands) if self._check_for else None
            session.distrust(results, self._complaint, uses)
        return signature.layouts, results


def _record_check(check: Signature, operands: list[Lazy]) -> list[bounds.Use]:
    """The check's own result serves as an index, which must be 0."""
    return [bounds.Use(session.record(check, operands)[0], False, 1)]


def _name_of(node: Node) -> str:
    """Of the operator that the node is, or is a part of."""
    return indices.name_of(node.meta.get("original_aten") or node.target) if traits(node.target) != Trait.NONE else ""
