"""Calls, branches and loops, and the variables and lists that they pass around.

A region sees only the tensors that it is handed, so each variable and list is made anew inside from its tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from pumice import _graph
from pumice._errors import UnsupportedError
from pumice._graph import Builder, Value
from pumice._native import DType
from pumice.tf._operators.elementwise import from_sizes
from pumice.tf._translation import Node, Operand, Resource, TensorList, conformed, translates


@translates("PartitionedCall", "StatefulPartitionedCall")
def _call(node: Node) -> list[Operand]:
    return node.library.call(node.builder, node.attribute("f"), node.inputs)


@translates("ReadVariableOp")
def _read(node: Node) -> Operand:
    variable: Resource = node.input(0, Resource)
    return variable.value


@translates("VariableShape")
def _shape_of_variable(node: Node) -> Value:
    return from_sizes(node.builder, list(node.input(0, Resource).value.shape), node.dtype("out_type"))


@translates("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
def _assign(node: Node) -> list[Operand]:
    variable = node.input(0, Resource)
    old, given = variable.value, conformed(node[1], variable.value.shape)
    variable.value = old + given if "Add" in node.type else old - given if "Sub" in node.type else given
    return []


def _items(node: Node) -> Value:
    items: Value | None = node.input(0, TensorList).items
    if items is None:
        raise UnsupportedError("the list is read before it is written")
    return items


@translates("TensorListReserve")
def _reserve_list(node: Node) -> TensorList:
    return TensorList(node.sizes(1)[0], None)


@translates("TensorListFromTensor")
def _list_from_tensor(node: Node) -> TensorList:
    return TensorList(node[0].shape[0], node[0])


@translates("TensorListStack")
def _stack_list(node: Node) -> Value:
    return _items(node)


@translates("TensorListLength")
def _length_of_list(node: Node) -> Value:
    return node.builder.value(node.input(0, TensorList).length, DType.i32)


@translates("TensorListGetItem")
def _get_item(node: Node) -> Value:
    return _graph.clamped_gather(_items(node), node[1], 0)


@translates("TensorListSetItem")
def _set_item(node: Node) -> TensorList:
    if node.attribute("resize_if_index_out_of_bounds"):
        raise UnsupportedError("the list may grow")
    old, item = node.input(0, TensorList), node[2]
    items = node.builder.full([old.length, *item.shape], 0, item.dtype) if old.items is None else old.items
    return TensorList(old.length, _graph.scatter(items, node[1], item.reshape([1, *item.shape]), 0))


def _tensor_of(operand: Operand) -> Value | None:
    return (
        operand.value
        if isinstance(operand, Resource)
        else operand.items
        if isinstance(operand, TensorList)
        else operand
    )


def _tensors_at(operands: Sequence[Operand], places: Sequence[int]) -> list[Value]:
    tensors = [tensor for place in places if (tensor := _tensor_of(operands[place])) is not None]
    if len(tensors) != len(places):
        raise UnsupportedError("a branch or a loop gives something other than real numbers")
    return tensors


def _with_tensors(operands: Sequence[Operand], tensors: Mapping[int, Value]) -> list[Operand]:
    """New operands, with these tensors at their places."""
    renewed = list(operands)
    for place, tensor in tensors.items():
        old = operands[place]
        is_list = isinstance(old, TensorList)
        renewed[place] = (
            Resource(tensor)
            if isinstance(old, Resource)
            else TensorList(tensor.shape[0], tensor)
            if is_list
            else tensor
        )
    return renewed


def _held_places(operands: Sequence[Operand]) -> list[int]:
    return [place for place, operand in enumerate(operands) if _tensor_of(operand) is not None]


def _written_places(node: Node, *functions: str) -> list[int]:
    """Those of the inputs that are variables which the functions may write."""
    if not any(map(node.library.has_effects, functions)):
        return []
    variables = {place: each for place, each in enumerate(node.inputs) if isinstance(each, Resource)}
    if len(set(variables.values())) != len(variables):
        raise UnsupportedError("a branch or a loop is given one variable twice")
    return [place for place in variables if place not in node.attribute("_read_only_resource_inputs", [])]


def _as_condition(operand: Operand) -> Value:
    if not isinstance(operand, Value) or operand.rank > 0:
        raise UnsupportedError("a condition is no scalar")
    return operand.to(DType.bool)


def _is_known_to_be(truth: bool, condition: Value) -> bool:
    return _graph.is_constant(condition) and condition.builder.require_constant(condition) == [truth]


@translates("If", "StatelessIf")
def _branch(node: Node) -> list[Operand]:
    condition = _as_condition(node.inputs[0])
    branches = node.attribute("then_branch"), node.attribute("else_branch")
    for truth, function in zip((True, False), branches, strict=True):
        if _is_known_to_be(truth, condition):
            return node.library.call(node.builder, function, node.inputs[1:])
    held, written = _held_places(node.inputs), _written_places(node, *branches)

    def run(function: str, builder: Builder, tensors: list[Value]) -> list[Value]:
        inputs = _with_tensors(node.inputs, dict(zip(held, tensors, strict=True)))
        results = node.library.call(builder, function, inputs[1:])
        if any(isinstance(result, Resource | TensorList) for result in results):
            raise UnsupportedError("a branch gives a variable or a list")
        return _tensors_at(inputs, written) + _tensors_at(results, range(len(results)))

    first, second = (functools.partial(run, function) for function in branches)
    results = _graph.branch(condition, _tensors_at(node.inputs, held), first, second)
    for place, value in zip(written, results, strict=False):
        node.input(place, Resource).value = value
    return list(results[len(written) :])


@translates("While", "StatelessWhile")
def _loop(node: Node) -> list[Operand]:
    library, body, condition = node.library, node.attribute("body"), node.attribute("cond")
    if library.has_effects(condition):
        raise UnsupportedError("a loop's condition has effects")
    written = _written_places(node, body)
    changing = [
        place
        for place, operand in enumerate(node.inputs)
        if (place in written if isinstance(operand, Resource) else not library.returns_unchanged(body, place))
    ]

    def goes_on(builder: Builder, operands: list[Operand]) -> Value:
        return _as_condition(library.call(builder, condition, operands)[0])

    def build(initial: list[Operand]) -> tuple[list[Operand], dict[int, Value]]:
        """The loop's results, and zeros for each list that only the body has given a shape."""
        held = _held_places(initial)
        carried = [place for place in held if place in changing]
        fixed = [place for place in held if place not in changing]
        first_written = {}

        def iterate(builder: Builder, tensors: list[Value]) -> list[Value]:
            inputs = _with_tensors(initial, dict(zip(carried + fixed, tensors[1:], strict=True)))
            results = library.call(builder, body, inputs)
            results = [old if isinstance(old, Resource) else new for old, new in zip(inputs, results, strict=True)]
            for place in set(changing) - set(carried):
                [items] = _tensors_at(results, [place])
                first_written[place] = items.shape, items.dtype
            return [goes_on(builder, results), *_tensors_at(results, carried)]

        start = [goes_on(node.builder, initial), *_tensors_at(initial, carried)]
        if carried == changing and _is_known_to_be(False, start[0]):
            return initial, {}  # the body may not even suit these sizes, as when it takes a row of an empty batch
        _, *last = _graph.repeat_while(start, _tensors_at(initial, fixed), iterate)
        zeros = {place: node.builder.full(shape, 0, dtype) for place, (shape, dtype) in first_written.items()}
        return _with_tensors(initial, dict(zip(carried, last, strict=True))), zeros

    results, zeros = build(node.inputs)
    if zeros:  # that loop could not carry those lists, and nothing uses it
        results, _ = build(_with_tensors(node.inputs, zeros))
    for place, value in zip(written, _tensors_at(results, written), strict=True):
        node.input(place, Resource).value = value
    return [old if isinstance(old, Resource) else new for old, new in zip(node.inputs, results, strict=True)]
