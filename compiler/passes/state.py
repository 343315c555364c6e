"""Prepares a graph for a target that overwrites state where it lies."""

from __future__ import annotations

from dataclasses import replace

from ..builder import Builder, Values, rewrite
from ..ir import Graph, Node, Value
from ..ops import Identity
from ..ops.internal import Assign, Copy


def write_state_in_place(graph: Graph) -> Graph:
    """After this pass every version of a state tensor may live in that tensor's own storage.

    Only ops that have `overwritten` write state, each in the operand that its output stands for. Whatever
    must outlast such a write is copied first, and no output shares storage with state, a weight or a constant.
    """
    return _copy_what_outlives(_make_writes_explicit(graph))


def _make_writes_explicit(graph: Graph) -> Graph:
    latest = {name: declaration.value for name, declaration in graph.state.items()}

    def make_explicit(b: Builder, node: Node) -> Values | None:
        targets = node.op.overwritten
        if not targets and not any(value.state for value in node.outputs):
            return None
        inputs, direct = list(node.inputs), set()
        for position, output in zip(targets, node.in_place, strict=True):
            if output.state and inputs[position].name == latest[output.state].name:
                direct.add(output.name)
            else:
                inputs[position] = b(Copy(), inputs[position])
        results = list(inputs if isinstance(node.op, Identity) else b.apply(node.op, *inputs))
        for position, output in enumerate(node.outputs):
            if output.state:
                if output.name not in direct:
                    results[position] = b(Assign(), latest[output.state], results[position])
                latest[output.state] = output
        return results

    return rewrite(graph, make_explicit)


def _copy_what_outlives(graph: Graph) -> Graph:
    last_read = {value.name: index for index, node in enumerate(graph.nodes) for value in node.inputs}
    last_read |= dict.fromkeys((value.name for value in graph.outputs.values()), len(graph.nodes))
    owner = {name: name for name in (*graph.state, *graph.weights, *graph.constants())}
    sharers = {name: [declaration.value] for name, declaration in graph.state.items()}
    taken = {*graph.tensor_names(), *graph.outputs}
    copies: dict[str, Value] = {}
    nodes: list[Node] = []

    def copy(near: Node, value: Value) -> None:
        b = Builder(near, taken)
        copies[value.name] = b(Copy(), value)
        nodes.extend(b.nodes)

    for index, node in enumerate(graph.nodes):
        targets = node.op.overwritten
        others = {value.name for position, value in enumerate(node.inputs) if position not in targets}
        for state in filter(None, (node.inputs[position].state for position in targets)):
            for value in sharers.pop(state):
                if last_read.get(value.name, -1) > index or value.name in others:
                    copy(node, value)
        inputs = [v if position in targets else copies.get(v.name, v) for position, v in enumerate(node.inputs)]
        nodes.append(replace(node, inputs=tuple(inputs)))
        for value in node.outputs:
            if storage := value.state or (node.op.view and owner.get(inputs[0].name)):
                owner[value.name] = storage
                sharers.setdefault(storage, []).append(value)

    for name, value in graph.outputs.items():
        if value.name not in copies and (value.name in owner or value.is_constant):
            span = next((node.span for node in graph.nodes if value in node.outputs), None)
            copy(Node(name, Copy(), (), (), span=span), value)
    outputs = {name: copies.get(value.name, value) for name, value in graph.outputs.items()}
    return replace(graph, nodes=tuple(nodes), outputs=outputs)
