"""Arranges the kernels into graphs that ATB accepts.

A graph holds at most 256 inputs, 256 outputs, 256 internal tensors and 1024 nodes. Only the outermost one can escape
that, by running node by node (`execute_as_single = False`). Then none of its own nodes may read a view or have more
outputs than inputs, so those go into nested stages.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from ...builder import Builder
from ...ir import Frame, Graph, Node, Value
from ...ops import Reshape
from ..codegen.outline import Call, Function, outline
from .ops import Kernel, copy_of
from .wiring import views_in

MAX_TENSORS = 256
MAX_NODES = 1024
_KERNELS_IN_A_STAGE = 40
"""A stage of kernels with more than six inputs has fewer, to stay within every limit."""


def partition(graph: Graph) -> tuple[Graph, list[Function], bool]:
    """The graph with its final calls and outputs, its functions, and whether the outermost runs as one operation."""
    arranged = _arrange(graph)
    if graph.nodes and not all(function.outputs for function in arranged[1]):
        return _arrange(_with_receipts(graph))
    return arranged


def _arrange(graph: Graph) -> tuple[Graph, list[Function], bool]:
    if not any(node.scope for node in graph.nodes) and _fits((functions := outline(graph))[0]):
        return graph, functions, True
    staged = replace(graph, nodes=tuple(_staged(graph)))
    functions = outline(staged)
    calls = {frame.name for node in graph.nodes for frame in node.scope[:1]}
    own = (step for step in functions[-1].body if isinstance(step, Call) and step.name in calls)
    large = {step.name for step in own if not _fits(step.function)}
    return _arrange(_dissolve(graph, large)) if large else (staged, functions, False)


def _fits(function: Function) -> bool:
    calls = [step for step in function.body if isinstance(step, Call)]
    kernels = [step for step in function.body if isinstance(step, Node) and isinstance(step.op, Kernel)]
    written = sum(len(node.outputs) for node in kernels) + sum(len(c.outputs) * len(c.prefixes()) for c in calls)
    read = len(function.inputs) + sum(1 for _ in function.every_owned())
    return (
        max(read, len(function.outputs), written - len(function.outputs)) <= MAX_TENSORS
        and len(kernels) + sum(len(call.prefixes()) for call in calls) <= MAX_NODES
        and all(_fits(call.function) for call in calls)
    )


def _dissolve(graph: Graph, calls: set[str]) -> Graph:
    """Move what these outermost calls hold into the outermost graph."""
    promoted: dict[Frame, Frame] = {}

    def scope(node: Node) -> tuple[Frame, ...]:
        if not node.scope or node.scope[0].name not in calls:
            return node.scope
        outer, *inner = node.scope
        if inner:
            inner[0] = promoted.setdefault(inner[0], replace(inner[0], name=outer.prefix + inner[0].name))
        return tuple(inner)

    return replace(graph, nodes=tuple(replace(node, scope=scope(node)) for node in graph.nodes))


def _staged(graph: Graph) -> Iterator[Node]:
    views = views_in(graph)
    taken = {frame.name for node in graph.nodes for frame in node.scope[:1]}
    names = (name for number in itertools.count(1) if (name := f"stage_{number}") not in taken)
    used = graph.tensor_names()
    placed: set[str] = set()
    for nested, group in itertools.groupby(graph.nodes, lambda node: bool(node.scope)):
        if nested:
            yield from group
            continue
        kernels = [node for node in group if isinstance(node.op, Kernel)]
        count = min([_KERNELS_IN_A_STAGE, *(MAX_TENSORS // len(node.inputs) for node in kernels if node.inputs)])
        for start in range(0, len(kernels), count):
            nodes: list[Node] = []
            local: dict[str, Value] = {}
            for kernel in kernels[start : start + count]:
                for value in kernel.inputs:
                    if value.name in views and value.name not in local:  # a hook cannot cross from another stage
                        name = Builder(kernel, used).fresh_name("view") if value.name in placed else value.name
                        local[value.name] = replace(value, name=name)
                        placed.add(value.name)
                        nodes.append(replace(views[value.name], outputs=(local[value.name],)))
                inputs = tuple(local.get(value.name, value) for value in kernel.inputs)
                nodes.append(kernel if inputs == kernel.inputs else replace(kernel, inputs=inputs))
            if any(isinstance(node.op, Reshape) or len(node.outputs) > len(node.inputs) for node in nodes):
                same = {name: name for n in nodes for v in (*n.inputs, *n.outputs) for name in (v.state or v.name,)}
                name = next(names)
                frame = Frame(name, name, "\n", None, same)  # a prefix that no name has, so that it owns nothing
                nodes = [replace(node, scope=(frame,)) for node in nodes]
            yield from nodes


def _with_receipts(graph: Graph) -> Graph:
    """Give each kernel that only overwrites state a small output, so that no graph is left without one."""
    taken = graph.tensor_names()
    nodes, outputs = [], dict(graph.outputs)
    for node in graph.nodes:
        nodes.append(node)
        if isinstance(node.op, Kernel) and node.op.overwrites:
            x, b = node.inputs[0], Builder(node, taken)
            receipt = b(copy_of(x.type, "receipt"), x)
            nodes += b.nodes
            outputs[receipt.name] = receipt
    return replace(graph, nodes=tuple(nodes), outputs=outputs)
