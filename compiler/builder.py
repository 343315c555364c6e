"""Writes the nodes that replace one node, for decompositions, passes and lowering rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from .dims import Size
from .dtypes import DType, Scalar
from .ir import Graph, Node, Value, literal
from .ops.contract.op import Op
from .ops.elementwise.arithmetic import Cast
from .ops.movement import Reshape, Slice, Transpose

Values = Value | Sequence[Value]


class Builder:
    """New nodes take the scope and the line of the node that they replace, and names that start with its name."""

    def __init__(self, node: Node, taken: set[str]) -> None:
        self.node = node
        self.nodes: list[Node] = []
        self._taken = taken

    def __call__(self, op: Op, *operands: Value | Scalar) -> Value:
        """Add a node that has one output."""
        (output,) = self.apply(op, *operands)
        return output

    def apply(self, op: Op, *operands: Value | Scalar) -> tuple[Value, ...]:
        """Add a node. A number takes the dtype of the last operand that is a tensor."""
        tensors = [operand for operand in operands if isinstance(operand, Value)]
        inputs = tuple(v if isinstance(v, Value) else literal(v, tensors[-1].dtype) for v in operands)
        op, types = op.typed([value.type for value in inputs])
        outputs = tuple(Value(self.fresh_name(op.hint), type) for type in types)
        return self.add(replace(self.node, op=op, inputs=inputs, outputs=outputs))

    def add(self, node: Node) -> tuple[Value, ...]:
        self.nodes.append(node)
        return node.outputs

    def fresh_name(self, hint: str) -> str:
        name, count = f"{self.node.name}.{hint}", 1
        while name in self._taken:
            count += 1
            name = f"{self.node.name}.{hint}_{count}"
        self._taken.add(name)
        return name

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else self(Cast(to=dtype), x)

    def widen(self, x: Value) -> Value:
        """Half precision as float32, which is what a composite op computes in."""
        return self.cast(x, x.dtype.wide)

    def reshape(self, x: Value, *shape: Size) -> Value:
        return x if x.shape == shape else self(Reshape(shape=shape), x)

    def transpose(self, x: Value, *perm: int) -> Value:
        return x if perm == tuple(range(x.rank)) else self(Transpose(perm=perm), x)

    def narrow(self, x: Value, axis: int, start: Size, length: Size) -> Value:
        """A slice that is known to be in range."""
        whole = length == x.shape[axis]
        return x if whole else self(Slice(axis=axis, start=start, stop=start + length, resolved=True), x)

    def finish(self, results: Values) -> tuple[Value, ...]:
        """What stands for the old node's outputs. Results that were made here take over their names."""
        values = (results,) if isinstance(results, Value) else tuple(results)
        made = {value.name for node in self.nodes for value in node.outputs}
        renamed: dict[str, Value] = {}
        for new, old in zip(values, self.node.outputs, strict=True):
            assert new.type == old.type, f"{self.node} is {old.type}, but was rewritten to {new.type}"
            if new.name in made:
                renamed.setdefault(new.name, old)
        self.nodes = [
            replace(node, inputs=_swap(node.inputs, renamed), outputs=_swap(node.outputs, renamed))
            for node in self.nodes
        ]
        return _swap(values, renamed)


def rewrite(
    graph: Graph,
    rule: Callable[[Builder, Node], Values | None],
    builder: Callable[[Node, set[str]], Builder] = Builder,
    replaced: dict[str, Value] | None = None,
) -> Graph:
    """Offer each node to `rule`, in order. It returns what replaces the node's outputs, or None to keep the node."""
    replaced = dict(replaced or {})
    taken = {*graph.declarations(), *graph.outputs, *graph.constants(), *(value.name for value in graph.computed())}
    nodes: list[Node] = []
    for node in graph.nodes:
        if any(value.name in replaced for value in node.inputs):
            node = replace(node, inputs=_swap(node.inputs, replaced))
        b = builder(node, taken)
        results = rule(b, node)
        if results is None:
            nodes.append(node)
            continue
        for old, new in zip(node.outputs, b.finish(results), strict=True):
            if new is not old:
                replaced[old.name] = new
        nodes += b.nodes
    return replace(
        graph,
        nodes=tuple(nodes),
        outputs={name: replaced.get(value.name, value) for name, value in graph.outputs.items()},
        updates={name: replaced.get(value.name, value) for name, value in graph.updates.items()},
    )


def _swap(values: Iterable[Value], replaced: dict[str, Value]) -> tuple[Value, ...]:
    return tuple(replaced.get(value.name, value) for value in values)
