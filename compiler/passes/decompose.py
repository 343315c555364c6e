"""Replaces each op that a target has no rule for with simpler ones."""

from __future__ import annotations

from collections.abc import Callable, Container

from ..builder import Builder, Values, rewrite
from ..errors import UnsupportedError
from ..ir import Graph, Node
from ..ops import Op
from .base import Pass, named


def decompose_for(target: str, rules: Container[type[Op]]) -> Pass:
    """A pass after which every node's op is in `rules`."""
    step = decompose_where(lambda node: type(node.op) not in rules, f"the {target} target")
    return named("decompose_ops_without_a_rule", step)


def decompose_where(wanted: Callable[[Node], bool], target: str = "the target") -> Pass:
    """A pass for the nodes that a target's rule does not cover, or that its other passes must see in parts."""

    def expand(b: Builder, node: Node) -> Values | None:
        if not wanted(node):
            return None
        results: Values | None = node.op.decompose(b, *node.inputs)
        if results is None:
            way_out = node.op.way_out and f"; {node.op.way_out}"
            raise UnsupportedError(f"{node}: {target} has no {node.op.name}{way_out}", node.span)
        return results

    def decompose_special_cases(graph: Graph) -> Graph:
        while any(map(wanted, graph.nodes)):
            graph = rewrite(graph, expand)
        return graph

    return decompose_special_cases
