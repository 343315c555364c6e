"""Finds the tensors that hold fewer key or value heads than there are ranks, so that ranks need copies of a head.

The shape does not show it: before a reshape, a single head of 128 columns looks like any axis that the ranks divide.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..dims import Size
from ..ir import Graph, Node, Value


def is_few(heads: Size, ranks: int) -> bool:
    """Whether the same number of ranks, and more than one, can hold each head."""
    return isinstance(heads, int) and heads < ranks and ranks % heads == 0


def few_key_heads(graph: Graph, readers: Mapping[str, Sequence[Node]]) -> dict[str, Size]:
    """The number of heads, for each tensor that a node takes as a few key heads, or that leads to nothing else.

    The search goes back as far as the product that makes the heads.
    """
    few: dict[str, Size] = {}
    found: list[Value] = []
    for node in graph.nodes:
        if node.op.never_gathers and (best := next(iter(node.op.divisions(*node.input_types)), None)):
            for place, heads in best.key_heads.items():
                if is_few(heads, graph.ranks):
                    found.append(value := (*node.inputs, *node.outputs)[place])
                    few[value.name] = heads
    writers = {value.name: node for node in graph.nodes for value in node.outputs} if few else {}

    def makes_only(node: Node, heads: Size) -> bool:
        return all(few.get(y.name) == heads for y in node.outputs) and not node.op.as_product(*node.input_types)

    for value in found:  # the list grows
        heads = few[value.name]
        for x in writers[value.name].inputs if value.name in writers else ():
            if x.name not in few and not x.is_constant and all(makes_only(node, heads) for node in readers[x.name]):
                few[x.name] = heads
                found.append(x)
    return few
