"""Replaces each op that a target has no rule for with simpler ones."""

from __future__ import annotations

from collections.abc import Callable, Container

from ..builder import Builder, Values, rewrite
from ..errors import UnsupportedError
from ..ir import Graph, Node
from ..ops import Op


def decompose_for(target: str, rules: Container[type[Op]]) -> Callable[[Graph], Graph]:
    """A pass after which every node's op is in `rules`."""

    def expand(b: Builder, node: Node) -> Values | None:
        if type(node.op) in rules:
            return None
        results: Values | None = node.op.decompose(b, *node.inputs)
        if results is None:
            raise UnsupportedError(f"{node}: the {target} target has no {node.op.name}", node.span)
        return results

    def decompose(graph: Graph) -> Graph:
        while any(type(node.op) not in rules for node in graph.nodes):
            graph = rewrite(graph, expand)
        return graph

    return decompose


def decompose_where(wanted: Callable[[Node], bool]) -> Callable[[Graph], Graph]:
    """A pass for the nodes that a target's rule does not cover, or that its other passes must see in parts."""

    def decompose(graph: Graph) -> Graph:
        while any(map(wanted, graph.nodes)):
            graph = rewrite(graph, expand)
        return graph

    def expand(b: Builder, node: Node) -> Values | None:
        if not wanted(node):
            return None
        results: Values | None = node.op.decompose(b, *node.inputs)
        assert results is not None, f"{node} has no decomposition"
        return results

    return decompose
