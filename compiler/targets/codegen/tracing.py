"""Writes a graph as plain Python functions that, when called, build it in a framework's own graph format.

Each function takes a scope `g` first, which the target's artifact defines. It has `weight`, `constant` and `state`
for the stored tensors, `name` to give a tensor its name from the spec, and `inside` for the scope of a call. A state
tensor is a cell whose `value` is its latest version, so the graph must have been through `write_state_in_place`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from ...dims import Dim, Size
from ...dtypes import DType, Scalar
from ...ir import Graph, Node, Value
from ...ops import Op, Reshape, Slice
from ...ops.internal import Assign, Copy
from ...ops.spatial.windows import Pool2d
from .context import Context, Rule
from .outline import Call, Function
from .python import BUILTINS, Namer, call, listed, number, quote, wrapped
from .writer import File, Writer, storage


def literal(c: Context, value: Scalar, dtype: DType | None = None) -> str:
    """By default in the dtype of the first operand."""
    dtype = dtype or c.dtype
    return c.helper("literal", number(value, dtype), quote(dtype.value))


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


def trace(
    graph: Graph, rules: Mapping[type[Op], Rule], reserved: Collection[str], **settings: object
) -> dict[str, object]:
    """What a template needs: the `definitions`, of which the last is `forward`, and the names of the `helpers`.

    `reserved` has the file's global names. `literal(number, dtype)` and `shape(tensor)` must be among them.
    """
    file = File(graph, "forward", Namer((*reserved, *BUILTINS, "g", "forward")).fresh, **settings)
    taken = (*reserved, *file.functions.values(), "g", "float", "range", "min", "max")
    return {"definitions": [_Tracer(file, each, taken, rules) for each in file.functions], "helpers": file.helpers}


class _Tracer(Writer):
    def __init__(self, file: File, function: Function, reserved: Iterable[str], rules: Mapping[type[Op], Rule]) -> None:
        super().__init__(file, function, reserved)
        self.rules, self.owned = rules, {value.name for value in function.owned}
        self.head = [f"def {call(self.name, 'g', *self.inputs, *(() if self.is_top else self.dims(function)))}:"]
        solution = self.solve("shape({})") if self.is_top else []
        if solution:
            file.helpers.add("shape")
        self.lines = [*solution, *self.body()] or ["pass"]

    def handle(self, value: Value) -> str:
        if value.is_literal:
            self.file.helpers.add("literal")
            return call("literal", number(value.data, value.dtype), quote(value.dtype.value))
        if value.name not in self.owned:
            return self.names(value.name)
        dtype = [quote(value.dtype.value)] if value.is_constant else []
        return call(f"g.{storage(value)}", quote(value.name), *dtype)

    def node(self, node: Node) -> list[str]:
        targets = ", ".join(map(self.read, node.outputs))
        if isinstance(node.op, Assign | Copy):  # tensors are immutable, so neither moves any data
            return [f"{targets} = {self.read(node.inputs[-1])}"]
        expression = self.apply(self.rules, node)
        if any(value.state for value in node.outputs):
            return [f"{targets} = {expression}"]
        names = [quote(value.name) for value in node.outputs]
        return wrapped(f"{targets} = g.name(", [listed(names) if names[1:] else names[0], expression], ")", 4)

    def call(self, step: Call) -> list[str]:
        lines = super().call(step)
        for ours, theirs in zip(step.outputs, step.function.outputs, strict=True):
            if ours.name != step.prefixes()[-1] + theirs.name:
                lines.append(f"{self.read(ours)} = g.name({quote(ours.name)}, {self.read(ours)})")
        return lines
