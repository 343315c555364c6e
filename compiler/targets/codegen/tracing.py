"""Writes a graph as plain Python functions that, when called, build it in a framework's own graph format.

Each function takes a scope `g` first, which the target's artifact defines. It has `weight`, `constant` and `state`
for the stored tensors, `name` to give a tensor its name from the spec, and `inside` for the scope of a call. A state
tensor is a cell whose `value` is its latest version, so the graph must have been through `write_state_in_place`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ...dims import Dim, Size
from ...ir import Graph, Node, Value
from ...ops import Op, Reshape, Slice
from ...ops.internal import Assign, Copy
from ...ops.spatial.windows import Pool2d
from .outline import Call, Function, outline
from .python import BUILTINS, Namer, call, indented, listed, number, quote, range_source, returned, wrapped


@dataclass(frozen=True)
class Context:
    """What a rule gets first. The op and an expression for each operand follow, and it returns an expression."""

    node: Node
    names: Namer
    settings: Mapping[str, Any]
    helpers: set[str]
    """The functions that the file must import from beside it."""

    def helper(self, name: str, *arguments: object, **options: object) -> str:
        self.helpers.add(name)
        return call(name, *arguments, **options)


Rule = Callable[..., str]


@dataclass(frozen=True)
class Definition:
    name: str
    parameters: list[str]
    lines: list[str]


def trailing_padding(op: Pool2d) -> tuple[int, ...]:
    """The padding after each axis with which a pool that rounds down has this one's windows, whatever the size."""
    axes = zip(op.padding, op.strides, op.kernel, strict=True)
    return tuple(min(pad + stride, kernel) - 1 if op.ceil_mode else pad for pad, stride, kernel in axes)


def count_from_the_end(graph: Graph) -> Graph:
    """Spare the model the reading of shapes: a reshape's one free size becomes -1, and slice bounds may be negative.

    A slice's `stop` is then None at either end, as in Python. The ops no longer `infer`, so this pass comes last.
    """

    def bound(place: Size, size: Size, *, backward_stop: bool = False) -> Size | None:
        if place in (size, -1):
            return None
        relative = place - size
        return relative if isinstance(place, Dim) and (backward_stop or isinstance(relative, int)) else place

    def simplified(op: Op, node: Node) -> Op:
        if isinstance(op, Reshape) and sum(isinstance(size, Dim) for size in op.shape) == 1:
            return op.replace(shape=tuple(-1 if isinstance(size, Dim) else size for size in op.shape))
        if isinstance(op, Slice):
            (start, stop), size = op.span, node.inputs[0].shape[op.axis]
            return op.replace(start=bound(start, size), stop=bound(stop, size, backward_stop=op.step < 0))
        return op

    return replace(graph, nodes=tuple(replace(node, op=simplified(node.op, node)) for node in graph.nodes))


@dataclass
class Tracer:
    """Writes the functions of one file."""

    rules: Mapping[type[Op], Rule]
    reserved: Collection[str]
    """The file's global names. `literal(number, dtype)` and `shape(tensor)` must be among them."""
    settings: Mapping[str, Any]
    helpers: set[str] = field(default_factory=set)
    function_names: dict[Function, str] = field(default_factory=dict)

    def definitions(self, graph: Graph) -> list[Definition]:
        """Callees first. The last is `forward`, which returns the outputs as a dict."""
        *callees, top = outline(graph, in_place=True)
        names = Namer((*self.reserved, *BUILTINS, "g", "forward"))
        self.function_names = {**{function: names.fresh(function.name) for function in callees}, top: "forward"}
        return [*(_Body(self, function).callee() for function in callees), _Body(self, top).top(graph)]


class _Body:
    def __init__(self, tracer: Tracer, function: Function) -> None:
        self.tracer, self.function = tracer, function
        self.names = Namer((*tracer.reserved, *tracer.function_names.values(), "g", "float", "range", "min", "max"))
        self.owned = {value.name for value in function.owned}
        self.parameters = ["g", *(self.names(value.name) for value in function.inputs)]

    def callee(self) -> Definition:
        parameters = [*self.parameters, *map(self.names.dim, self.function.dims)]
        lines = self._steps()
        results = [self._read(value) for value in self.function.outputs]
        if results:
            lines += returned(results, 4)
        return Definition(self.tracer.function_names[self.function], parameters, lines or ["pass"])

    def top(self, graph: Graph) -> Definition:
        shapes = [(f"shape({self.names(value.name)})", value.shape) for value in self.function.inputs]
        lines = self.names.solve(shapes, self.function.dims)
        if lines:
            self.tracer.helpers.add("shape")
        lines += self._steps()
        results = map("{}: {}".format, map(quote, graph.outputs), map(self._read, self.function.outputs))
        return Definition("forward", self.parameters, [*lines, *wrapped("return {", results, "}", 4)])

    def _steps(self) -> list[str]:
        steps = (self._call(step) if isinstance(step, Call) else self._node(step) for step in self.function.body)
        return [line for lines in steps for line in lines]

    def _handle(self, value: Value) -> str:
        """The tensor, or the cell of a state tensor."""
        if value.is_literal:
            self.tracer.helpers.add("literal")
            return call("literal", number(value.data, value.dtype), quote(value.dtype.value))
        if value.name not in self.owned:
            return self.names(value.name)
        if value.is_constant:
            return call("g.constant", quote(value.name), quote(value.dtype.value))
        return call("g.state" if value.state else "g.weight", quote(value.name))

    def _read(self, value: Value) -> str:
        return self._handle(value) + (".value" if value.state else "")

    def _node(self, node: Node) -> list[str]:
        operands, targets = list(map(self._read, node.inputs)), list(map(self._read, node.outputs))
        if isinstance(node.op, Assign | Copy):  # tensors are immutable, so neither moves any data
            return [f"{targets[0]} = {operands[-1]}"]
        context = Context(node, self.names, self.tracer.settings, self.tracer.helpers)
        expression = self.tracer.rules[type(node.op)](context, node.op, *operands)
        if any(value.state for value in node.outputs):
            return [f"{', '.join(targets)} = {expression}"]
        names = [quote(value.name) for value in node.outputs]
        return wrapped(
            f"{', '.join(targets)} = g.name(", [listed(names) if names[1:] else names[0], expression], ")", 4
        )

    def _call(self, step: Call) -> list[str]:
        function = self.tracer.function_names[step.function]
        arguments = [*map(self._handle, step.inputs), *map(self.names.dim, step.function.dims)]
        results = [self.names(value.name) for value in step.outputs]
        head = (", ".join(results) + " = " if results else "") + f"{function}("
        if step.iterations is None or len(step.iterations) == 1:
            lines = wrapped(head, [call("g.inside", quote(step.name), *step.iterations or ()), *arguments], ")", 4)
        else:
            lines, arguments = step.threaded(arguments, results)
            index = self.names.fresh("i")
            lines.append(f"for {index} in {range_source(step.iterations)}:")
            lines += indented(wrapped(head, [call("g.inside", quote(step.name), index), *arguments], ")"))
        for result, ours, theirs in zip(results, step.outputs, step.function.outputs, strict=True):
            if ours.name != step.prefixes()[-1] + theirs.name:
                lines.append(f"{result} = g.name({quote(ours.name)}, {result})")
        return lines
