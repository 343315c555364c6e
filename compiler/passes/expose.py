"""Turns tensors inside a graph into outputs."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace
from fnmatch import fnmatchcase

from ..builder import Builder
from ..errors import GraphcError, suggest
from ..ir import Graph
from ..ops import Gather


def matching(graph: Graph, patterns: Iterable[str]) -> list[str]:
    """The computed tensors that the shell-style patterns name, in the graph's order."""
    names = [value.name for value in graph.computed()]
    chosen: set[str] = set()
    for pattern in patterns:
        found = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
        if not found:
            raise GraphcError(f"no computed tensor matches '{pattern}'" + suggest(pattern, names))
        chosen.update(found)
    return [name for name in names if name in chosen]


def rows_name(write: str) -> str:
    """The name under which only the rows that a cache write addresses are exposed, one for each slot."""
    return f"{write}[slots]"


def expose(graph: Graph, names: Collection[str]) -> Graph:
    """Add each named tensor to the outputs. A name from `rows_name` spares the copy of a whole cache."""
    wanted = set(names)
    if not wanted:
        return graph
    outputs, nodes = dict(graph.outputs), []
    taken = graph.tensor_names()
    for node in graph.nodes:
        nodes.append(node)
        for value in node.outputs:
            if value.name in wanted:
                outputs[value.name] = value
            if node.op.moves_rows and rows_name(value.name) in wanted:
                b = Builder(node, taken)
                outputs[rows_name(value.name)] = b(Gather(), b.reshape(value, -1, *value.shape[2:]), node.inputs[-1])
                nodes += b.nodes
    return replace(graph, nodes=tuple(nodes), outputs=outputs)
