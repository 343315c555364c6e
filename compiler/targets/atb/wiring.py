"""Separates a lowered graph into what the host makes and what ATB runs, and places the reshape hooks.

ATB's hooks do not compose and cannot be outputs, so each view is taken straight from the tensor that holds the data,
just before the kernel that reads it. The caller reshapes the outputs, which costs nothing.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ...builder import Builder
from ...dims import Shape
from ...ir import Declaration, Graph, Node, Value
from ...ops import Reshape
from .ops import Host, Kernel, copy_of, passed_shape


def wire(graph: Graph) -> tuple[Graph, dict[str, Value]]:
    """A graph of the kernels and the views that they read, and the value that holds each output of the spec.

    Every value in that graph has the shape that ATB sees, and is read or written. Host tables are inputs or weights.
    """
    return _Wiring(graph).run()


def views_in(graph: Graph) -> dict[str, Node]:
    return {node.outputs[0].name: node for node in graph.nodes if isinstance(node.op, Reshape)}


class _Wiring:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.taken = graph.tensor_names()
        self.nodes: list[Node] = []
        self.holders: dict[str, Value] = {}
        self.made_by: dict[str, Node] = {}
        self.views: dict[object, Value] = {}
        self.carried = self._carried_views()

    def _carried_views(self) -> set[str]:
        """Views that cross into or out of an iteration of a repeat. Copying them lets all iterations be one class."""
        views = views_in(self.graph)
        return {
            value.name
            for node in self.graph.nodes
            for value in node.inputs
            if value.name in views
            and not isinstance(node.op, Host)
            and any(frame.iteration is not None for frame in set(node.scope) ^ set(views[value.name].scope))
        }

    def run(self) -> tuple[Graph, dict[str, Value]]:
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

        inputs, weights = dict(self.graph.inputs), dict(self.graph.weights)
        for node in self.graph.nodes:
            if isinstance(node.op, Host):
                (inputs if node.op.each_call else weights).update((x.name, Declaration(x)) for x in node.outputs)
        used = {value.state or value.name for node in self.nodes for value in node.inputs}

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
        return graph, results

    def _holder(self, value: Value) -> Value:
        """The tensor that holds the value's data. One that no kernel made comes from torch."""
        return self.holders.get(value.name) or replace(value, type=value.type.with_shape(*passed_shape(value.type)))

    def _operand(self, reader: Node, value: Value, shape: Shape) -> Value:
        holder = self._holder(value)
        if holder.shape == shape:
            return holder
        key = holder.name, shape, reader.scope
        if key not in self.views:
            maker = self.made_by.get(value.name)
            own = value.name != holder.name and maker is not None and maker.scope == reader.scope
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
