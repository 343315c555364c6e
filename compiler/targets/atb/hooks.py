"""The function that a reshape hook computes: the shape of a view, from the shape of the tensor under it.

A hook that needs more than that shape reads the free dims of the call. ATB keeps a nested graph's output shapes until
its input shapes change, so each dim that a hook reads must show in the shape of one of that graph's inputs.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ... import dims
from ...dims import Shape, Size
from ...ir import Graph, Node, Value
from ...ops import Reshape
from ..codegen.outline import Call, Function
from .ops import Kernel
from .wiring import views_in


class Hook(NamedTuple):
    shape: Shape
    """In terms of `axes` wherever they determine a size, and else in terms of the graph's free dims."""
    axes: Mapping[str, int]
    """The symbol for each axis of the source. No free dim can have such a name."""

    @property
    def reads_dims(self) -> bool:
        return bool(self.free_dims)

    @property
    def free_dims(self) -> list[str]:
        return [name for name in dims.symbols(*self.shape) if name not in self.axes]


def hook_between(source: Shape, view: Shape) -> Hook:
    names = {f"source.{index}": index for index in range(len(source))}
    axes = [dims.symbol(name) for name in names]
    known: dict[str, Size] = {}
    for index, name, factor, offset in dims.solving_order(source):
        known[name] = (axes[index] - dims.substitute(offset, known)) // dims.substitute(factor, known)
    sizes: list[Size | None] = []
    for size in view:
        if isinstance(size, dims.Dim) and size in source:
            sizes.append(axes[source.index(size)])
        else:
            sizes.append(dims.substitute(size, known) if known.keys() >= set(dims.symbols(size)) else None)
    if sizes.count(None) == 1:
        whole = dims.product(size if isinstance(size, int) else axis for size, axis in zip(source, axes, strict=True))
        sizes[sizes.index(None)] = whole // dims.product(size for size in sizes if size is not None)
    return Hook(tuple(given if size is None else size for size, given in zip(sizes, view, strict=True)), names)


def hidden_dims(function: Function) -> set[str]:
    """The dims that the hooks of a function or of its callees read, and that the shapes of its inputs do not give."""
    sizes = [size for value in function.inputs for size in value.shape]
    return _dims_in_hooks(function) - {name for _, name, _, _ in dims.solving_order(sizes)}


def with_witnesses(graph: Graph, witnesses: Mapping[str, Value]) -> Graph:
    """A witness is a vector as long as a dim. It becomes an unread operand of each kernel whose hooks read that dim."""
    needs = {name: _dims_of(view) for name, view in views_in(graph).items()}

    def witnessed(node: Node) -> Node:
        more = [x for dim, x in witnesses.items() if any(dim in needs.get(value.name, ()) for value in node.inputs)]
        if not more or not isinstance(node.op, Kernel):
            return node
        return replace(node, op=node.op.replace(unread=node.op.unread + len(more)), inputs=(*node.inputs, *more))

    return replace(graph, nodes=tuple(map(witnessed, graph.nodes)))


def _dims_of(view: Node) -> list[str]:
    return hook_between(view.inputs[0].shape, view.outputs[0].shape).free_dims


def _dims_in_hooks(function: Function) -> set[str]:
    found: set[str] = set()
    for step in function.body:
        if isinstance(step, Call):
            found |= _dims_in_hooks(step.function)
        elif isinstance(step.op, Reshape):
            found.update(_dims_of(step))
    return found
