"""Follows the `shard` marks through a graph: which tensors are sharded, and what each node needs of its operands."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from ..errors import GraphcError
from ..ir import Declaration, DividedWork, Graph, Node, Sharding, Value
from ..ops.contract.division import Division, windows_of
from .fused_parts import ALL, Axis, Extent

_ITERATION = re.compile(r"\.\d+\.")


@dataclass(frozen=True)
class Plan:
    shardings: Mapping[str, Sharding]
    """The tensors that are declared or computed in slices."""
    gathered: frozenset[str]
    """Those of them that are also put together on every rank."""
    work: Mapping[Node, DividedWork]


class _Held(NamedTuple):
    axis: int
    pattern: Axis
    value: Value

    def sharding(self) -> Sharding:
        return Sharding(self.axis, self.pattern.parts(self.value.shape[self.axis]))


class _Visit(NamedTuple):
    node: Node
    division: Division | None
    held: list[_Held | None]
    """For each operand as the node takes it, and then for each output."""


def plan(graph: Graph) -> Plan:
    """Raises GraphcError at the line of a size that does not divide, or of a sharding that cannot be carried."""
    planner = _Planner(graph)
    for declaration in graph.declarations().values():
        planner.declare(declaration)
    for node in graph.nodes:
        planner.visit(node)
    gathered = planner.gathered | {value.name for value in graph.outputs.values() if value.name in planner.held}
    work = {
        node: DividedWork(graph.ranks, tuple(None if held is None else held.sharding() for held in operands), summed)
        for node, (operands, summed) in planner.work.items()
    }
    return Plan({name: held.sharding() for name, held in planner.held.items()}, frozenset(gathered), work)


@dataclass
class _Planner:
    graph: Graph
    held: dict[str, _Held] = field(default_factory=dict)
    stored: set[str] = field(default_factory=set)
    """The sharded weights and state, and their views. No node may gather one, as each rank would then hold it all."""
    gathered: set[str] = field(default_factory=set)
    work: dict[Node, tuple[list[_Held | None], bool]] = field(default_factory=dict)
    readers: dict[str, list[Node]] = field(default_factory=dict)
    patterns: dict[object, Axis] = field(default_factory=dict)
    """The iterations of a repeat share the patterns of their weights and state, so that they stay alike."""
    visits: dict[object, _Visit] = field(default_factory=dict)
    """The last at each line of the spec, for each way that its operands came. Later iterations only repeat it."""

    def __post_init__(self) -> None:
        for node in self.graph.nodes:
            for value in node.inputs:
                self.readers.setdefault(value.name, []).append(node)

    def declare(self, declaration: Declaration) -> None:
        value, axis, first = declaration.value, declaration.shard, declaration.tied_to
        if first and self.graph.weights[first].shard != axis:
            message = f"'{value.name}' shares the storage of '{first}', so the two must have the same `shard`"
            raise GraphcError(message, declaration.span)
        if axis is not None:
            self.stored.add(value.name)
        # A part of a model is divided as the whole is, though it may lack the weight or the split that says how.
        axis, parts = self.graph.shardings.get(value.name, (axis, ()))
        if axis is not None:
            pattern = self.held[first].pattern if first else self._pattern_of(declaration, axis)
            pattern.require(Extent(value.shape[axis], f"'{value.name}'", f"along axis {axis}", declaration.span))
            if parts and parts != pattern.parts(value.shape[axis]):
                for window in windows_of(parts) or ():
                    pattern.include(Axis(self.graph.ranks), window)
            self.held[value.name] = _Held(axis, pattern, value)

    def _pattern_of(self, declaration: Declaration, axis: int) -> Axis:
        key = _ITERATION.sub(".", declaration.value.name), declaration.span, declaration.type, axis
        return self.patterns.get(key) or self.patterns.setdefault(key, Axis(self.graph.ranks))

    def visit(self, node: Node) -> None:
        sharded = {place: self.held[x.name] for place, x in enumerate(node.inputs) if x.name in self.held}
        if sharded:
            self._carry(node, sharded)
        for value in node.outputs:
            if value.state:
                self._write_state(node, value)

    def _carry(self, node: Node, sharded: Mapping[int, _Held]) -> None:
        came = (
            (place, axis, pattern, value.name in self.stored, value.name in self.gathered)
            for place, (axis, pattern, value) in sharded.items()
        )
        last = self.visits.get(key := (node.span, *came))
        if last is None or last.node.op != node.op or last.node.input_types != node.input_types:
            division = self._choose(node, sharded)
            last = self.visits[key] = _Visit(node, division, self._divide(node, division) if division else [])
        division, count = last.division, len(node.inputs)
        for place, held in sharded.items():
            if division is None or division.inputs[place] != held.axis:
                if held.value.name in self.stored or node.op.never_gathers:
                    raise GraphcError(self._why_not(node, place, sharded), node.span)
                self.gathered.add(held.value.name)
        if division is None:
            return
        self.work[node] = last.held[:count], division.summed
        for value, made in zip(node.outputs, last.held[count:], strict=True):
            if made is not None:
                self.held[value.name] = _Held(made.axis, made.pattern, value)
                if node.op.view and node.inputs[0].name in self.stored:
                    self.stored.add(value.name)

    def _choose(self, node: Node, sharded: Mapping[int, _Held]) -> Division | None:
        """The division of a weight or of state, else that of the first operand that has one."""
        for place, held in sorted(sharded.items(), key=lambda item: item[1].value.name not in self.stored):
            division = self._division(node, place, held.axis)
            if division is None:
                continue
            if held.value.name in self.stored or node.op.never_gathers:
                return division
            wanted = [i for i, axis in enumerate(division.inputs) if axis is not None]
            to_cut = [node.inputs[i] for i in wanted if i not in sharded or sharded[i].axis != division.inputs[i]]
            if division.summed and (to_cut or node.op.picks_along is not None):
                continue  # only a mark asks for partial sums
            if any(edge % self.graph.ranks for edge in division.edges):
                continue
            if held.value.name in self.gathered and any(x.name not in self.graph.weights for x in to_cut):
                continue  # a residual that is whole already stays so
            if self.graph.shardings and not division.summed and node.outputs[0].name not in self.graph.shardings:
                continue  # and in a part of the model too
            return division
        return None

    def _division(self, node: Node, place: int, axis: int) -> Division | None:
        return node.op.division(place, axis, partial(self._taken_apart, node.outputs[0]), *node.input_types)

    def _taken_apart(self, value: Value, place: int) -> bool:
        """A reader picks single entries of that axis, perhaps after transposes."""
        if known := self.graph.shardings.get(value.name):
            return known.axis != place
        views = [(value, place)]
        for x, axis in views:  # the list grows
            for node in self.readers.get(x.name, ()):
                if (moved := node.op.moves_axis(axis)) is not None:
                    views.append((node.outputs[0], moved))
                picks = node.op.picks_along == axis and node.inputs[0] is x
                if picks and all(y.type.numel * x.shape[axis] == x.type.numel for y in node.outputs):
                    return True
        return False

    def _divide(self, node: Node, division: Division) -> list[_Held | None]:
        values, axes = (*node.inputs, *node.outputs), (*division.inputs, *division.outputs)
        known = {
            place: held.pattern
            for place, x in enumerate(node.inputs)
            if (held := self.held.get(x.name)) and held.axis == axes[place]
        }
        shared = next((known[place] for place in known if place not in division.windows), None) or Axis(
            self.graph.ranks
        )
        for unit, count in division.units.items():
            shared.require(Extent(count, str(node), unit, node.span))
        found: list[_Held | None] = []
        for place, (value, axis) in enumerate(zip(values, axes, strict=True)):
            if axis is None:
                found.append(None)
                continue
            if value.state and self.graph.state[value.state].shard is None and node.op.overwritten:
                raise GraphcError(f"{node}: its heads are sharded, so '{value.state}' needs `shard: 2`", node.span)
            pattern = known.get(place) or (Axis(self.graph.ranks) if place in division.windows else shared)
            if place not in known:
                pattern.require(Extent(value.shape[axis], f"{node}: '{value.name}'", f"along axis {axis}", node.span))
            found.append(_Held(axis, pattern, value))
        for place, held in enumerate(found):
            for window in division.windows.get(place, (ALL,)) if held and held.pattern is not shared else ():
                assert held is not None
                shared.include(held.pattern, window)
        return found

    def _write_state(self, node: Node, value: Value) -> None:
        assert value.state is not None
        made, declared = self.held.get(value.name), self.held.get(value.state)
        if (made and made.axis) != (declared and declared.axis):
            mark = "no `shard`" if made is None else f"`shard: {made.axis}`"
            message = f"{node}: what it writes is {_layout(made)}, but '{value.state}' is {_layout(declared)}"
            raise GraphcError(f"{message}; give it {mark}", node.span)
        if made and declared:
            declared.pattern.include(made.pattern, ALL)
            self.stored.add(value.name)

    def _why_not(self, node: Node, place: int, sharded: Mapping[int, _Held]) -> str:
        held = sharded[place]
        subject = f"'{held.value.state or held.value.name}' is {_layout(held)}"
        if self._division(node, place, held.axis):
            others = (f"'{other.value.name}' is {_layout(other)}" for i, other in sharded.items() if i != place)
            return f"{node}: {subject}, which does not go with how {' and '.join(others)}"
        able = [str(axis) for axis in range(held.value.rank) if self._division(node, place, axis)]
        way_out = f"it can carry axis {' or '.join(able)}" if able else "it needs that tensor whole"
        return f"{node}: {subject}, which {node.op.name} cannot carry; {way_out}"


def _layout(held: _Held | None) -> str:
    return "whole" if held is None else f"sharded along axis {held.axis}"
