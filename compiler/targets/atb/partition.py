"""Arranges the kernels into graphs that ATB accepts.

A graph holds at most 256 nodes, 256 outputs and 256 internal tensors. A nested graph takes at most 64 inputs, and so
does the outermost graph before CANN 8.3. Only the outermost graph can escape these limits, by running node by node
(`execute_as_single = False`). Then none of its own nodes may read a view or have more outputs than inputs, so those go
into nested stages. A call that is beyond the limits is cut into stages too.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from ...builder import Builder
from ...ir import Frame, Graph, Node, Value
from ..codegen.outline import Call, Function, outline
from .ops import Kernel, copy_of
from .wiring import views_in

MAX_INPUTS = 64
MAX_TENSORS = 256
MAX_NODES = 256
_KERNELS_IN_A_STAGE = 64


def partition(graph: Graph) -> tuple[Graph, list[Function], bool]:
    """The graph with its final calls and outputs, its functions, and whether the outermost runs as one operation."""
    arranged = _arrange(graph)
    if graph.nodes and not all(function.outputs for function in arranged[1]):
        return _arrange(_with_receipts(graph))
    return arranged


def paddings(top: Function) -> dict[Function, int]:
    """How many unused inputs a callee of the outermost graph needs, to have as many inputs as outputs."""
    counts = {call.function: len(call.function.outputs) - _input_count(call.function) for call in _calls(top)}
    return {function: count for function, count in counts.items() if count > 0}


def _arrange(graph: Graph) -> tuple[Graph, list[Function], bool]:
    if not any(node.scope for node in graph.nodes) and _fits((functions := outline(graph))[0], {}):
        return graph, functions, True
    cut: set[str] = set()
    while True:
        staged = replace(graph, nodes=tuple(_staged(graph, cut)))
        functions = outline(staged)
        padding = paddings(functions[-1])
        large = {call.name for call in _calls(functions[-1]) if not _fits(call.function, padding)}
        if not large:
            return staged, functions, False
        assert not large <= cut, f"the stages {large} are beyond ATB's limits"
        cut |= large


def _calls(function: Function) -> list[Call]:
    return [step for step in function.body if isinstance(step, Call)]


def _input_count(function: Function) -> int:
    return len(function.inputs) + sum(1 for _ in function.every_owned())


def _fits(function: Function, padding: Mapping[Function, int]) -> bool:
    """Padding gives a callee one tensor twice. Only the outermost graph may do that, or ATB frees it too early."""
    calls = _calls(function)
    kernels = [step for step in function.body if isinstance(step, Node) and isinstance(step.op, Kernel)]
    written = sum(len(node.outputs) for node in kernels) + sum(len(c.outputs) * len(c.prefixes()) for c in calls)
    return (
        _input_count(function) + padding.get(function, 0) <= MAX_INPUTS
        and max(len(function.outputs), written - len(function.outputs)) <= MAX_TENSORS
        and len(kernels) + sum(len(call.prefixes()) for call in calls) <= MAX_NODES
        and all(call.function not in padding and _fits(call.function, padding) for call in calls)
    )


def _opened(nodes: Iterable[Node], cut: Collection[str]) -> Iterator[tuple[Frame | None, Node]]:
    """Each node, moved out of the calls that are cut, with the innermost of those calls."""
    promoted: dict[Frame, Frame] = {}
    for node in nodes:
        origin, scope = None, node.scope
        while scope and scope[0].name in cut:
            origin, scope = scope[0], scope[1:]
            if scope:
                first = promoted.setdefault(scope[0], replace(scope[0], name=origin.prefix + scope[0].name))
                scope = (first, *scope[1:])
        yield origin, node if origin is None else replace(node, scope=scope)


def _batches(kernels: Iterable[Node], views: Mapping[str, Node]) -> Iterator[list[Node]]:
    """Runs of kernels that read, and that write, no more tensors than a nested graph has inputs."""
    batch: list[Node] = []
    read, written = set[str](), set[str]()
    for kernel in kernels:
        sources = (views[x.name].inputs[0] if x.name in views else x for x in kernel.inputs)
        reads, writes = ({x.state or x.name for x in values} for values in (sources, kernel.outputs))
        tensors = max(len(read | (reads - written)), len(written | writes))
        if tensors > MAX_INPUTS or len(batch) == _KERNELS_IN_A_STAGE:
            yield batch
            batch, read, written = [], set(), set()
        batch.append(kernel)
        read |= reads - written
        written |= writes
    if batch:
        yield batch


def _needs_a_graph(node: Node) -> bool:
    """Through `torch_atb`, an operation that runs by itself writes only new tensors."""
    return not isinstance(node.op, Kernel) or bool(node.op.overwrites) or len(node.outputs) > len(node.inputs)


def _staged(graph: Graph, cut: Collection[str]) -> Iterator[Node]:
    views, used, placed = views_in(graph), graph.tensor_names(), set[str]()
    taken = {frame.name for node in graph.nodes for frame in node.scope[:1]}
    names = (name for number in itertools.count(1) if (name := f"stage_{number}") not in taken)

    def with_views(kernels: Sequence[Node]) -> Iterator[Node]:
        """A hook cannot cross from another stage, so each stage gets its own."""
        local: dict[str, Value] = {}
        for kernel in kernels:
            for value in kernel.inputs:
                if value.name in views and value.name not in local:
                    name = Builder(kernel, used).fresh_name("view") if value.name in placed else value.name
                    local[value.name] = replace(value, name=name)
                    placed.add(value.name)
                    yield replace(views[value.name], outputs=(local[value.name],))
            inputs = tuple(local.get(value.name, value) for value in kernel.inputs)
            yield kernel if inputs == kernel.inputs else replace(kernel, inputs=inputs)

    for (origin, nested), group in itertools.groupby(_opened(graph.nodes, cut), lambda x: (x[0], bool(x[1].scope))):
        if nested:
            yield from (node for _, node in group)
            continue
        for batch in _batches((node for _, node in group if isinstance(node.op, Kernel)), views):
            nodes, scope = list(with_views(batch)), tuple[Frame, ...]()
            if origin:  # it keeps the call's own names, so the stages of all iterations share their classes
                scope = (replace(origin, name=origin.prefix[:-1], callee=f"{origin.callee}_stage", iteration=None),)
            elif any(map(_needs_a_graph, nodes)):
                same = {name: name for n in nodes for v in (*n.inputs, *n.outputs) for name in (v.state or v.name,)}
                name = next(names)
                scope = (Frame(name, name, "\n", None, same),)  # a prefix that no name has, so that it owns nothing
            yield from (replace(node, scope=scope) for node in nodes)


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
