"""The passes that only the atb target has."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ...builder import Builder, Values, rewrite
from ...ir import Frame, Graph, Node, Value, leading_to
from ...ops import Reshape
from ...ops.internal import Copy
from .interfaces import Interface
from .lowering import Common, Lowering
from .ops import Host, Kernel
from .rules import RULES


def lower_to_kernels(graph: Graph, interface: Interface) -> Graph:
    """Replace each node by kernels, views and host tables. What the rules made `once` comes first."""
    writers = {value.name: node for node in graph.nodes for value in node.outputs}
    of_state: set[str] = set()

    def apart_from_state(b: Builder, node: Node) -> Values:
        """A rule with nothing to do gives its operand. Unless the op is a view, that must outlast a write."""
        results = b.add(node)
        for view in (each for each in b.nodes if isinstance(each.op, Reshape)):
            if view.inputs[0].state or view.inputs[0].name in of_state:
                of_state.add(view.outputs[0].name)
        if node.op.view or node.op.overwritten:
            of_state.update(old.name for old, x in zip(node.outputs, results, strict=True) if x.name in of_state)
            return results
        return [b(Copy(), x) if x.state or x.name in of_state else x for x in results]

    common = Common(interface)
    builder = partial(Lowering, graph=graph, rules=RULES, writers=writers, common=common)
    lowered = rewrite(graph, apart_from_state, builder)
    nodes = dict.fromkeys((*leading_to(lowered.nodes, common.names), *lowered.nodes))
    return replace(lowered, nodes=tuple(nodes), dims={**graph.dims, **dict.fromkeys(common.dims, 1)})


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
    taken = graph.tensor_names()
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
