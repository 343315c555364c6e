"""Separates a lowered graph into what the host makes and what ATB runs, and places the reshape hooks.

ATB's hooks do not compose and cannot be outputs, so each view is taken straight from the tensor that holds the data,
just before the kernel that reads it. The caller reshapes the outputs, which costs nothing.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ...builder import Builder, rewrite
from ...dims import Shape
from ...ir import Declaration, Frame, Graph, Node, Value
from ...ops import Reshape
from .ops import Host, Kernel, copy_of, passed_shape


@dataclass(frozen=True)
class Wired:
    graph: Graph
    """Kernels, and the views that they read. Every value has the shape that ATB sees, and is read or written."""
    hosted: tuple[Node, ...]
    each_call: frozenset[str]
    """The host-made tensors that are made anew for each call."""
    results: Mapping[str, Value]
    """For each output of the spec, the value that holds its data."""


def wire(graph: Graph) -> Wired:
    return _Wiring(_merge_alike(graph)).run()


def names_in(graph: Graph) -> set[str]:
    return {*graph.declarations(), *graph.constants(), *(value.name for value in graph.computed())}


def views_in(graph: Graph) -> dict[str, Node]:
    return {node.outputs[0].name: node for node in graph.nodes if isinstance(node.op, Reshape)}


def _merge_alike(graph: Graph) -> Graph:
    made: dict[object, tuple[Value, ...]] = {}

    def merge(b: Builder, node: Node) -> tuple[Value, ...] | None:
        op = node.op
        if isinstance(op, Host):
            key: object = op.expression, op.each_call
        elif isinstance(op, Kernel) and op.shared:
            key = op, node.scope
        else:
            return None
        first = made.setdefault((key, tuple(value.name for value in node.inputs)), node.outputs)
        return None if first is node.outputs else first

    return _name_shared_tables(rewrite(graph, merge))


def _name_shared_tables(graph: Graph) -> Graph:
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


class _Wiring:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.taken = names_in(graph)
        self.nodes: list[Node] = []
        self.holders: dict[str, Value] = {}
        self.made_by: dict[str, Node] = {}
        self.views: dict[object, Value] = {}
        self.carried = self._carried_views()

    def _carried_views(self) -> set[str]:
        """Views that cross into or out of a round of a repeat. Copying them lets every round be one class."""
        views = views_in(self.graph)
        return {
            value.name
            for node in self.graph.nodes
            for value in node.inputs
            if value.name in views
            and not isinstance(node.op, Host)
            and any(frame.round is not None for frame in set(node.scope) ^ set(views[value.name].scope))
        }

    def run(self) -> Wired:
        for node in self.graph.nodes:
            if isinstance(node.op, Kernel):
                self._kernel(node, node.op)
            elif isinstance(node.op, Reshape):
                (x,), (view,) = node.inputs, node.outputs
                holder = self.holders[view.name] = self._holder(x)
                self.made_by[view.name] = node
                if view.name in self.carried and holder.shape != (view.shape or (1,)):
                    self.holders[view.name] = self._copy(node, view, view.shape or (1,))
        results = {}
        for name, value in self.graph.outputs.items():
            holder = self._holder(value)
            if holder.name in self.made_by and holder.shape != passed_shape(holder.type):
                holder = self._copy(self.made_by[holder.name], holder, passed_shape(holder.type), top=True)
            results[name] = holder

        hosted = tuple(node for node in self.graph.nodes if isinstance(node.op, Host))
        read = {value.name: value for node in self.nodes for value in node.inputs}
        each_call = frozenset(n.outputs[0].name for n in hosted if isinstance(n.op, Host) and n.op.each_call)
        inputs, weights = dict(self.graph.inputs), dict(self.graph.weights)
        for (value,) in (node.outputs for node in hosted):
            (inputs if value.name in each_call else weights)[value.name] = Declaration(value)
        used = {value.state or name for name, value in read.items()}

        def passed(declared: Mapping[str, Declaration]) -> dict[str, Declaration]:
            return {name: Declaration(self._holder(d.value)) for name, d in declared.items() if name in used}

        graph = replace(
            self.graph,
            nodes=tuple(self.nodes),
            inputs=passed(inputs),
            weights=passed(weights),
            state=passed(self.graph.state),
            outputs={value.name: value for value in results.values() if value.name in self.made_by},
            updates={},
        )
        return Wired(graph, hosted, each_call, results)

    def _holder(self, value: Value) -> Value:
        """The tensor that holds the value's data. One that no kernel made comes from torch."""
        return self.holders.get(value.name) or replace(value, type=value.type.with_shape(*passed_shape(value.type)))

    def _operand(self, reader: Node, value: Value, shape: Shape) -> Value:
        holder = self._holder(value)
        if holder.shape == shape:
            return holder
        key = holder.name, shape, reader.scope
        if key not in self.views:
            own = (
                value.name != holder.name
                and value.name in self.made_by
                and self.made_by[value.name].scope == reader.scope
            )
            name = value.name if own and value.shape == shape else Builder(reader, self.taken).fresh_name("view")
            self.views[key] = Value(name, value.type.with_shape(*shape))
            self.nodes.append(replace(reader, op=Reshape(shape=shape), inputs=(holder,), outputs=(self.views[key],)))
        return self.views[key]

    def _kernel(self, node: Node, op: Kernel) -> None:
        inputs = tuple(
            self._holder(value) if position in op.overwrites else self._operand(node, value, value.shape)
            for position, value in enumerate(node.inputs)
        )
        outputs = tuple(inputs[position] for position in op.overwrites) or node.outputs
        for value, holder in zip(node.outputs, outputs, strict=True):
            self.holders[value.name] = holder
            self.made_by[value.name] = node
        self.nodes.append(replace(node, inputs=inputs, outputs=outputs))

    def _copy(self, near: Node, value: Value, shape: Shape, *, top: bool = False) -> Value:
        near = replace(near, scope=()) if top else near
        b = Builder(near, self.taken)
        copy = b(copy_of(value.type.with_shape(*shape)), self._operand(near, value, shape))
        self.nodes += b.nodes
        self.holders[copy.name], self.made_by[copy.name] = copy, near
        return copy
