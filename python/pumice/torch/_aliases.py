"""Keeps a graph's views what they are in eager mode, wherever the memory behind them can be observed.

A partition gives each tensor dense, in memory of its own. So such views are taken again, on the host, from their bases.
"""

from __future__ import annotations

import collections
import operator

from torch.fx import Graph, Node

from pumice.torch import _fx


def repeat_views(graph: Graph, count: int) -> set[Node]:
    """Repeats views among the first `count` results, and those whose strides an operator with no lowering reads.

    Gives the nodes that must run on the host.
    """
    on_host: set[Node] = set()

    def repeat(node: Node, user: Node, repeated: dict[Node, Node]) -> Node:
        if _fx.is_view(node) and node not in repeated and node not in on_host:
            viewed = repeat(node.args[0], user, repeated)
            with graph.inserting_before(user):
                repeated[node] = graph.node_copy(node, lambda operand: viewed if operand is node.args[0] else operand)
            on_host.add(repeated[node])
        return repeated.get(node, node)

    for node in [*graph.nodes]:
        if _fx.depends_on_strides(node) and node.target is not operator.getitem and not _fx.is_lowerable(node):
            node.update_arg(0, repeat(node.args[0], node, {}))

    output = graph.output_node()
    results = [*dict.fromkeys(it for it in output.args[0][:count] if isinstance(it, Node))]
    sharers = collections.Counter(map(_fx.base_of, results))
    repeated: dict[Node, Node] = {}
    for result in filter(_fx.is_view, results):
        base = _fx.base_of(result)
        # AOTAutograd makes a view of an input once more, and may take its strides and offset from this one.
        if sharers[base] > 1 or base.op == "placeholder" or not _fx.has_dense_layout(result):
            output.replace_input_with(result, repeat(result, output, repeated))
    return on_host
