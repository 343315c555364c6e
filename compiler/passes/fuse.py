"""Fusions that more than one target can use. Each leaves the nodes that it bypasses to `drop_dead_nodes`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial

from ..builder import Builder, Values, rewrite
from ..ir import Graph, Node, Value
from ..ops import Add, Linear, Matmul, Mul, Op, Silu, Split
from ..ops.internal import MatmulAdd, Swiglu
from .base import Pass, named


class Flow:
    """Who writes and who reads each value. An exposed tensor counts as read, so no fusion hides it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.writers = {value.name: node for node in graph.nodes for value in node.outputs}
        self.reads = Counter(value.name for node in graph.nodes for value in node.inputs)
        self.reads.update(value.name for value in (*graph.outputs.values(), *graph.updates.values()))

    def feeder(self, reader: Node, value: Value, kind: type[Op] | tuple[type[Op], ...]) -> Node | None:
        """The node of that kind, in the same call, that writes the value for this reader alone."""
        node = self.writers.get(value.name)
        private = node is not None and self.reads[value.name] == 1 and node.scope == reader.scope and not value.state
        return node if private and node is not None and isinstance(node.op, kind) else None


def flow_pass(replace: Callable[..., Values | None]) -> Pass:
    """Like `node_pass`, for a function that also takes the graph's `flow`."""
    return named(replace.__name__, lambda graph: rewrite(graph, partial(replace, flow=Flow(graph))))


@flow_pass
def fuse_matmul_add(b: Builder, node: Node, flow: Flow) -> Value | None:
    """A matrix product and the add of a bias become one node."""
    if not isinstance(node.op, Add):
        return None
    for product, bias in (node.inputs, node.inputs[::-1]):
        source = flow.feeder(node, product, (Matmul, Linear))
        if source and len(source.inputs) == 2 == source.inputs[1].rank and bias.shape == product.shape[-1:]:
            return b(MatmulAdd() if isinstance(source.op, Matmul) else source.op, *source.inputs, bias)
    return None


@flow_pass
def fuse_swiglu(b: Builder, node: Node, flow: Flow) -> Value | None:
    """`silu(gate) * up` becomes one node, where `gate` and `up` are the halves of one last axis, in that order."""
    if not isinstance(node.op, Mul):
        return None
    for activated, up in (node.inputs, node.inputs[::-1]):
        silu, split = flow.feeder(node, activated, Silu), flow.feeder(node, up, Split)
        if silu and split and flow.feeder(silu, silu.inputs[0], Split) is split:
            (gate,), (x,) = silu.inputs, split.inputs
            if split.outputs == (gate, up) and gate.type == up.type == Swiglu().infer(x.type):
                return b(Swiglu(), x)
    return None
