"""Keeps a graph's results views of each other where they are so in eager mode.

AOTAutograd sees to views of inputs, and to those that need gradients. It leaves the rest to the back end.
"""

from __future__ import annotations

import operator
from collections import defaultdict

from torch.fx import Graph, Node


def _is_view(node: Node) -> bool:
    return _is_view(node.args[0]) if node.target is operator.getitem else getattr(node.target, "is_view", False)


def _base_of(node: Node) -> Node:
    while _is_view(node):
        node = node.args[0]
    return node


def repeat_shared_views(graph: Graph, count: int) -> set[Node]:
    """Takes each of the first `count` results that shares memory with another anew from their base, at the end.

    Gives the new nodes, which must run on the host.
    """
    output = graph.output_node()
    sharers = defaultdict(list)
    for result in dict.fromkeys(it for it in output.args[0][:count] if isinstance(it, Node)):
        sharers[_base_of(result)].append(result)

    repeated: dict[Node, Node] = {}

    def repeat(node: Node) -> Node:
        if _is_view(node) and node not in repeated:
            viewed = repeat(node.args[0])
            with graph.inserting_before(output):
                repeated[node] = graph.node_copy(node, lambda operand: viewed if operand is node.args[0] else operand)
        return repeated.get(node, node)

    for base, results in sharers.items():
        if len(results) > 1 and base.op == "call_function":
            for result in filter(_is_view, results):
                output.replace_input_with(result, repeat(result))
    return set(repeated.values())
