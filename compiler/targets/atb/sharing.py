"""Passes that let the nodes of a lowered graph share what several of them would make alike."""

from __future__ import annotations

from dataclasses import replace

from ...builder import Builder, rewrite
from ...ir import Frame, Graph, Node, Value
from .ops import Host, Kernel
from .wiring import names_in


def merge_alike(graph: Graph) -> Graph:
    """Make each host table once, and each `shared` kernel once in its call."""
    made: dict[object, tuple[Value, ...]] = {}

    def merge(b: Builder, node: Node) -> tuple[Value, ...] | None:
        op = node.op
        if isinstance(op, Host):
            key: object = op.kind, repr(op.params), op.results, op.each_call
        elif isinstance(op, Kernel) and op.shared:
            key = op, node.scope
        else:
            return None
        first = made.setdefault((key, tuple(value.name for value in node.inputs)), node.outputs)
        return None if first is node.outputs else first

    return rewrite(graph, merge)


def name_shared_tables(graph: Graph) -> Graph:
    """A host-made tensor that other calls read too is named for what it is, and not for its first reader."""
    readers: dict[str, set[tuple[Frame, ...]]] = {}
    for node in graph.nodes:
        for value in node.inputs:
            readers.setdefault(value.name, set()).add(node.scope)
    taken = names_in(graph)
    renamed = {}
    for node in graph.nodes:
        (value, *_), op = node.outputs, node.op
        if isinstance(op, Host) and node.scope and len(readers.get(value.name, ())) > 1 and op.label not in taken:
            taken.add(op.label)
            renamed[value.name] = replace(value, name=op.label)
    nodes = (
        replace(n, outputs=(renamed[n.outputs[0].name],)) if n.outputs[0].name in renamed else n for n in graph.nodes
    )
    return rewrite(replace(graph, nodes=tuple(nodes)), lambda b, node: None, replaced=renamed)
