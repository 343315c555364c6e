"""Passes that only remove things."""

from __future__ import annotations

from dataclasses import replace

from ..builder import rewrite
from ..ir import Graph, leading_to


def drop_dead_nodes(graph: Graph) -> Graph:
    """Keep the nodes that an output or a state tensor depends on."""
    needed = (value.name for value in (*graph.outputs.values(), *graph.updates.values()))
    return replace(graph, nodes=tuple(leading_to(graph.nodes, needed)))


def tie_weights(graph: Graph) -> Graph:
    """Read each tied weight through the one whose storage it shares, and drop it from the graph."""
    tied = {name: graph.weights[weight.tied_to].value for name, weight in graph.weights.items() if weight.tied_to}
    if not tied:
        return graph
    weights = {name: weight for name, weight in graph.weights.items() if name not in tied}
    return replace(rewrite(graph, lambda b, node: None, replaced=tied), weights=weights)
