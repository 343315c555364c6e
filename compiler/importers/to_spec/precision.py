"""Decides which tensors of a float32 source stay wide under any `--dtype`, and puts casts around them.

They are what the source computes wide, what is computed from positions and constants, and the angles of a sine or a
cosine. An op that only moves or selects elements is wide only between two wide ones.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from ...dtypes import BF16, BOOL, F16, DType
from ...ir import Node, TensorType, Value
from ...ops import Arange, Cast, Constant, Cos, Matmul, Sin
from ...ops.elementwise.arithmetic import Elementwise
from ..recognise.indices import uniform
from ..translate.builder import GraphBuilder
from ..translate.casts import sums_products


class WideType(TensorType):
    """The type of a tensor that a spec declares as `wide`. It equals no plain type."""

    __slots__ = ()


def is_wide(value: Value) -> bool:
    return isinstance(value.type, WideType)


def with_wide_tensors(g: GraphBuilder, default: DType, learned: Collection[str]) -> GraphBuilder:
    """`learned` names the weights of the source. The others are constants that were too large to spell out."""
    if default.is_half:  # the source's own dtypes say it all
        return g
    return _Casting(_Plan(g, default, learned)).run()


class _Plan:
    def __init__(self, g: GraphBuilder, default: DType, learned: Collection[str]) -> None:
        self.g, self.default, self.all_nodes = g, default, g.live_nodes()
        self._data = {*learned, *(value.name for value in g.inputs.values() if value.dtype.is_float)}
        """The float inputs, the learned weights, and all that depends on them."""
        for node in self.all_nodes:
            if not self._data.isdisjoint(_names(node.inputs)):
                self._data.update(_names(node.outputs))
        constants = g.weights.keys() - set(learned)
        angles, rates = self._angles()
        wanted = self._tables(constants) | angles
        wanted |= {node for node in self.all_nodes if not g.wide.isdisjoint(_names(node.outputs))}
        wanted = {node for node in wanted if not self._is_fill(node)}
        self._exact = self._known_exactly(wanted, constants | rates)
        self.wide_outputs = {name for name in g.wide_outputs if g.outputs[name].name in self._exact}
        self.nodes: set[Node] = set()
        """Those that read and write wide floats."""
        read_wide = _names(g.outputs[name] for name in self.wide_outputs)
        read_narrow = _names(value for name, value in g.outputs.items() if name not in self.wide_outputs)
        for node in reversed(self.all_nodes):
            results = _names(node.outputs)
            if self._only_carries(node):
                wide = results <= self._exact and not read_wide.isdisjoint(results)
            else:
                wide = node in wanted and not (read_wide.isdisjoint(results) and self._rounds_once_anyway(node))
            self.nodes.update([node] * wide)
            (read_wide if wide else read_narrow).update(_names(self.floats(node.inputs)))
        self.declared = read_wide & (constants | (rates - read_narrow))
        """The inputs and weights that are wide."""

    def floats(self, values: Iterable[Value]) -> list[Value]:
        """The tensors whose dtype `--dtype` would replace."""
        return [value for value in values if value.dtype is self.default and not value.is_literal]

    def _only_carries(self, node: Node) -> bool:
        """Its result is the same whether it is rounded before or after."""
        is_source = isinstance(node.op, Cast | Arange)
        return (is_source or (node.op.exact and not node.op.decides)) and bool(self.floats(node.outputs))

    def _is_fill(self, node: Node) -> bool:
        """It makes a mask of the dtype's lowest value, which no wider dtype has a use for."""
        numbers = [*(v.data for v in node.inputs if v.is_literal), getattr(node.op, "value", None)]
        return self._data.isdisjoint(_names(node.inputs)) and -self.default.largest in _flat(numbers)

    def _tables(self, constants: set[str]) -> set[Node]:
        """The nodes that compute with integers or constants, and with no data. Any dtype holds a mask of 0 and 1."""
        numbers, found = set(constants), set()
        for node in self.all_nodes:
            if not self._data.isdisjoint(_names(node.inputs)) or self._is_fill(node):
                continue
            counts = isinstance(node.op, Cast) and node.inputs[0].dtype not in (BOOL, self.default)
            if counts or not node.inputs or not numbers.isdisjoint(_names(self.floats(node.inputs))):
                numbers.update(_names(node.outputs))
                found.update([node] * (not sums_products(node)))
        return found

    def _angles(self) -> tuple[set[Node], set[str]]:
        """The nodes from positions and rates to their sine or cosine, and the inputs and weights that they read."""
        inputs = _names(self.g.inputs.values())
        shallow, rated = inputs | self.g.weights.keys(), set(self.g.weights)
        for node in self.all_nodes:
            read = _names(self.floats(node.inputs))
            is_outer = isinstance(node.op, Matmul) and not sums_products(node)
            if not read or (read <= shallow and (isinstance(node.op, Elementwise) or node.op.exact or is_outer)):
                shallow.update(_names(node.outputs))
                rated.update(_names(node.outputs) if not read or read & rated else ())
        found, needed = set(), set[str]()
        for node in reversed(self.all_nodes):
            results = _names(node.outputs)
            if needed & results or (isinstance(node.op, Sin | Cos) and results <= rated):
                found.add(node)
                needed.update(_names(self.floats(node.inputs)))
        return found, needed & (inputs | self.g.weights.keys())

    def _known_exactly(self, wanted: set[Node], declared: set[str]) -> set[str]:
        """The tensors that would lose something in the default dtype."""
        exact = set(declared)
        for node in self.all_nodes:
            read = _names(self.floats(node.inputs))
            if self._only_carries(node):
                holds_more = not read or read & exact or (node in wanted and node.op.takes_numbers)
                exact.update(_names(node.outputs) if holds_more and not self._is_fill(node) else ())
            elif node in wanted:
                exact.update(_names(node.outputs))
        return exact

    def _rounds_once_anyway(self, node: Node) -> bool:
        """A kernel computes wide, so one node between two casts needs neither, unless an operand would be rounded."""
        for value in (value for value in node.inputs if value.dtype is self.default):
            is_rounded = not getattr(node.op, "scales", False) if value.is_literal else value.name in self._exact
            number = uniform(self.g, value) if is_rounded else 0
            if number is None or not (F16.has_value(number) and BF16.has_value(number)):
                return False
        return True


class _Casting:
    def __init__(self, plan: _Plan) -> None:
        self._plan, self._g = plan, plan.g.emptied()
        self._forms: dict[tuple[str, bool], Value] = {}
        """By a tensor's name, and whether that form of it is wide."""

    def run(self) -> GraphBuilder:
        plan, g = self._plan, self._g
        g.inputs, g.weights = (
            {key: self._defined(value, value.name in plan.declared) for key, value in section.items()}
            for section in (g.inputs, g.weights)
        )
        for node in plan.all_nodes:
            g.path, wide = node.name, node in plan.nodes
            inputs = [self._form(value, wide) for value in node.inputs]
            numbers = [place for place, value in enumerate(inputs) if value.dtype is plan.default]
            if wide and numbers and not plan.floats(inputs):  # numbers alone would take the default dtype
                inputs[numbers[0]] = self._made(Constant(value=inputs[numbers[0]].data, dtype=plan.default), wide=True)
            g.add(replace(node, inputs=tuple(inputs), outputs=tuple(self._defined(v, wide) for v in node.outputs)))
            for value in node.outputs:
                self._form(value, False)  # here, so that the layers of a model share it
        g.path = ""
        g.outputs = {name: self._form(value, name in plan.wide_outputs) for name, value in plan.g.outputs.items()}
        return g

    def _defined(self, value: Value, wide: bool) -> Value:
        wide = wide and value.dtype is self._plan.default
        self._forms[value.name, wide] = replace(value, type=WideType(value.dtype, value.shape)) if wide else value
        return self._forms[value.name, wide]

    def _form(self, value: Value, wide: bool) -> Value:
        if not self._plan.floats([value]):
            return value
        if (value.name, wide) not in self._forms:
            other = self._forms[value.name, not wide]
            self._forms[value.name, wide] = self._made(Cast(to=value.dtype), other, wide=wide)
        return self._forms[value.name, wide]

    def _made(self, op: Cast | Constant, *inputs: Value, wide: bool) -> Value:
        node = self._g.typed_node(op, *inputs)
        return self._g.add(replace(node, outputs=(self._defined(node.outputs[0], wide),)))[0]


def _names(values: Iterable[Value]) -> set[str]:
    return {value.name for value in values}


def _flat(nested: object) -> list[object]:
    return [item for part in nested for item in _flat(part)] if isinstance(nested, list | tuple) else [nested]
