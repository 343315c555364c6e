"""Builds typed nodes, and rewrites graphs with them, for decompositions, passes, lowering rules and importers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from .dims import Size
from .dtypes import DType, Scalar
from .ir import Graph, Node, TensorType, Value, literal
from .ops.contract.op import Op
from .ops.elementwise.arithmetic import Cast
from .ops.movement import Reshape, Slice, Transpose

Values = Value | Sequence[Value]


class BaseBuilder:
    """Call it with an op and its operands to add a node. A subclass says how new nodes and values are named."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def __call__(self, op: Op, *operands: Value | Scalar) -> Value:
        """Add a node that has one output."""
        (output,) = self.apply(op, *operands)
        return output

    def apply(self, op: Op, *operands: Value | Scalar) -> tuple[Value, ...]:
        """Add a node. A number takes the dtype of the last operand that is a tensor."""
        return self.add(self.typed_node(op, *operands))

    def add(self, node: Node) -> tuple[Value, ...]:
        self.nodes.append(node)
        return node.outputs

    def typed_node(self, op: Op, *operands: Value | Scalar) -> Node:
        """The node, which is not added. Raises GraphcError if the op does not take these operands."""
        tensors = [operand for operand in operands if isinstance(operand, Value)]
        inputs = tuple(v if isinstance(v, Value) else self._number(op, v, tensors[-1].dtype) for v in operands)
        op, types = op.typed([value.type for value in inputs])
        return self._named_node(op, inputs, types)

    def _number(self, op: Op, number: Scalar, dtype: DType) -> Value:
        """A pass or a rule gets the dtype's own value, and widens the operands itself where that is too coarse."""
        return literal(number, dtype)

    def _named_node(self, op: Op, inputs: tuple[Value, ...], types: Sequence[TensorType]) -> Node:
        raise NotImplementedError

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


class Builder(BaseBuilder):
    """New nodes take the scope and the line of the node that they replace, and names that start with its name."""

    def __init__(self, node: Node, taken: set[str]) -> None:
        super().__init__()
        self.node, self._taken = node, taken

    def _named_node(self, op: Op, inputs: tuple[Value, ...], types: Sequence[TensorType]) -> Node:
        outputs = tuple(Value(self.fresh_name(op.hint), type) for type in types)
        return replace(self.node, op=op, inputs=inputs, outputs=outputs)

    def fresh_name(self, hint: str) -> str:
        name, count = f"{self.node.name}.{hint}", 1
        while name in self._taken:
            count += 1
            name = f"{self.node.name}.{hint}_{count}"
        self._taken.add(name)
        return name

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
    taken = {*graph.tensor_names(), *graph.outputs}
    nodes: list[Node] = []

    def rebuild(node: Node) -> Sequence[Value]:
        b = builder(node, taken)
        results = rule(b, node)
        outputs = node.outputs if results is None else b.finish(results)
        nodes.extend([node] if results is None else b.nodes)
        return outputs

    rewire(graph.nodes, rebuild, replaced)
    return replace(
        graph,
        nodes=tuple(nodes),
        outputs={name: replaced.get(value.name, value) for name, value in graph.outputs.items()},
        updates={name: replaced.get(value.name, value) for name, value in graph.updates.items()},
    )


def rewire(nodes: Iterable[Node], rebuild: Callable[[Node], Sequence[Value]], replaced: dict[str, Value]) -> None:
    """Hand each node to `rebuild`, with its operands as `replaced` has them. That gains what stands for its outputs."""
    for node in nodes:
        if any(value.name in replaced for value in node.inputs):
            node = replace(node, inputs=_swap(node.inputs, replaced))
        replaced.update((old.name, new) for old, new in zip(node.outputs, rebuild(node), strict=True) if new is not old)


def _swap(values: Iterable[Value], replaced: dict[str, Value]) -> tuple[Value, ...]:
    return tuple(replaced.get(value.name, value) for value in values)
