"""The passes that only the atb target has."""

from __future__ import annotations

from collections.abc import Callable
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


def lower_to_kernels(graph: Graph, interface: Interface, suits_load: Callable[[Node], bool]) -> Graph:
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

    common = Common(interface, suits_load)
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


def cancel_transposes(graph: Graph) -> Graph:
    """Drop a Transpose that undoes another, as around SelfAttention. The other goes too if nothing else reads it."""
    holders: dict[str, str] = {}
    for node in graph.nodes:
        if isinstance(node.op, Reshape):
            holders[node.outputs[0].name] = holders.get(node.inputs[0].name, node.inputs[0].name)
    kernels = [(node, node.op) for node in graph.nodes if isinstance(node.op, Kernel)]
    changing = [
        x for node, op in kernels if op.overwrites for x in (*(node.inputs[i] for i in op.overwrites), *node.outputs)
    ]
    changed = {holders.get(x.name, x.name) for x in changing} | graph.state.keys()
    perms = {node.outputs[0].name: op.params["perm"] for node, op in kernels if op.kind == "Transpose"}
    made: dict[str, Node] = {}
    undone: set[str] = set()

    def cancel(b: Builder, node: Node) -> Value | None:
        if (name := node.outputs[0].name) not in perms:
            return None
        first, tensors = made.get(node.inputs[0].name), (node.inputs[0], node.outputs[0])
        if first and first.scope == node.scope:
            order = [perms[tensors[0].name][axis] for axis in perms[name]]
            if order == sorted(order) and changed.isdisjoint(
                holders.get(x.name, x.name) for x in (*first.inputs, *tensors)
            ):
                undone.add(tensors[0].name)
                return first.inputs[0]
        made[name] = node
        return None

    graph = rewrite(graph, cancel)
    undone -= {
        x.name for xs in (graph.outputs.values(), graph.updates.values(), *(n.inputs for n in graph.nodes)) for x in xs
    }
    return replace(graph, nodes=tuple(node for node in graph.nodes if node.outputs[0].name not in undone))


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
