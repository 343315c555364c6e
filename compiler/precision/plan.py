"""Says in which dtype each node runs, and in which each tensor is held."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..dtypes import F32, DType
from ..errors import GraphcError
from ..ir import Graph, Node, Value
from ..passes.node_patterns import matching_nodes


def dtype_of(node: Node) -> DType | None:
    """The dtype of its float results, else of its float operands. None for a node that has no float."""
    values = (value for value in (*node.outputs, *node.inputs) if not _is_scale(node, value))
    return next((value.dtype for value in values if value.dtype.is_float), None)


def _is_scale(node: Node, value: Value) -> bool:
    among = ((node.inputs, node.op.wide_operands), (node.outputs, node.op.wide_outputs))
    return any(values[position] is value for values, positions in among for position in positions)


class Plan:
    def __init__(self, graph: Graph, choices: Sequence[tuple[str, DType]]) -> None:
        self.graph = graph
        self.chosen: dict[Node, DType] = {}
        """The nodes that were given a dtype."""
        self.readers: dict[str, list[tuple[Node, Value]]] = {}
        """By the name of a tensor's storage, which tied weights and the versions of a state tensor share."""
        for node in graph.nodes:
            for value in node.inputs:
                self.readers.setdefault(self._storage(value), []).append((node, value))
        self._outputs = {self._storage(value) for value in graph.outputs.values()}
        for pattern, dtype in choices:
            self._choose(pattern, dtype)
        self._choose_moves_of_weights()
        self._held = self._held_dtypes()

    def taken(self, node: Node, value: Value) -> DType:
        """The dtype in which the node takes an operand. One that is wider than the node, as rope's tables, stays so."""
        dtype = self.chosen.get(node)
        if dtype is None or not value.dtype.is_float:
            return value.dtype
        if _is_scale(node, value):
            return value.dtype if dtype is dtype_of(node) else F32
        return dtype if value.dtype is dtype_of(node) or dtype.holds(value.dtype) else value.dtype

    def given(self, node: Node, value: Value) -> DType:
        """The dtype in which the node gives a result."""
        follows = value.dtype.is_float and not _is_scale(node, value)
        return self.chosen.get(node, value.dtype) if follows else value.dtype

    def held(self, value: Value) -> DType:
        return self._held.get(self._storage(value), value.dtype)

    def _storage(self, value: Value) -> str:
        weight = self.graph.weights.get(value.name)
        return value.state or (weight.tied_to if weight else None) or value.name

    def _choose(self, pattern: str, dtype: DType) -> None:
        """A broad pattern does not narrow what the spec keeps wide on purpose, such as the angles of a rope."""
        found = {node: own for node in matching_nodes(self.graph, pattern) if (own := dtype_of(node))}
        if not found:
            raise GraphcError(f"the nodes that match '{pattern}' have no float tensor, so they cannot run in {dtype}")
        wide = {node for node, own in found.items() if own.itemsize > self.graph.dtype.itemsize}
        for node, own in found.items():
            self.chosen[node] = own if node in wide and len(wide) < len(found) and own.holds(dtype) else dtype

    def _choose_moves_of_weights(self) -> None:
        """A constant, or a move of a weight, goes with its readers. They would otherwise get rounded values."""
        fixed, moves = set(self.graph.weights), []
        for node in self.graph.nodes:
            is_fixed = all(value.is_literal or value.name in fixed for value in node.inputs)
            if node.op.exact and is_fixed and not any(value.state for value in node.outputs):
                fixed.update(value.name for value in node.outputs)
                moves.append(node)
        for node in reversed(moves):
            dtype = self._of_every_reader(value.name for value in node.outputs)
            if dtype is not None and dtype.is_float and dtype is not dtype_of(node):
                self.chosen.setdefault(node, dtype)

    def _of_every_reader(self, names: Iterable[str]) -> DType | None:
        dtypes = set()
        for name in names:
            if name in self._outputs:
                return None
            dtypes |= {self.taken(node, value) for node, value in self.readers.get(name, ())}
        return dtypes.pop() if len(dtypes) == 1 else None

    def _held_dtypes(self) -> dict[str, DType]:
        """A weight follows its readers, if they agree. State follows its writers, so that two specs can share it."""
        written: dict[str, set[DType]] = {}
        for node in self.graph.nodes:
            for value in node.outputs:
                written.setdefault(self._storage(value), set()).add(self.given(node, value))
        held = {name: next(iter(dtypes)) for name, dtypes in written.items() if len(dtypes) == 1}
        for name in (*self.graph.weights, *self.graph.state):
            if name not in written and (dtype := self._of_every_reader([name])):
                held[name] = dtype
        return held
