"""Follows the `shard` marks through a graph: which tensors are sharded, and what each node needs of its operands."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from ..dims import Size, concrete
from ..errors import GraphcError
from ..ir import Declaration, DividedWork, Graph, Node, Sharding, Value
from ..ops.contract.division import Division, windows_of
from .fused_parts import ALL, Axis, Extent
from .key_heads import few_key_heads, is_few

_ITERATION = re.compile(r"\.\d+\.")


@dataclass(frozen=True)
class Plan:
    shardings: Mapping[str, Sharding]
    """The tensors that are declared or computed in slices."""
    gathered: frozenset[str]
    """Those of them that are also put together on every rank."""
    work: Mapping[Node, DividedWork]

    def own_bytes(self, declared: Mapping[str, Declaration], ranks: int) -> dict[str, int]:
        """How much one rank holds of each of these weights or state tensors. A tied weight is left out."""
        own = {name: each.type.nbytes({}) for name, each in declared.items() if not each.tied_to}
        for name in own.keys() & self.shardings.keys():
            (own[name],) = concrete((self.shardings[name].own(own[name], ranks),), {})
        return own


class _Held(NamedTuple):
    axis: int
    pattern: Axis
    value: Value

    def sharding(self) -> Sharding | None:
        """None if every rank has a copy of every part."""
        if (copies := self.pattern.copies) and min(copies) == self.pattern.ranks:
            return None
        return Sharding(self.axis, self.pattern.parts(self.value.shape[self.axis]), copies)


class _Demand(NamedTuple):
    """A node is only right if that many ranks hold each share of the pattern."""

    pattern: Axis
    copies: int
    uncut: bool = False
    """And the pattern must have one part."""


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
    planner.settle_copies()
    shardings = {name: sharding for name, held in planner.held.items() if (sharding := held.sharding())}
    gathered = shardings.keys() & {*planner.gathered, *(value.name for value in graph.outputs.values())}
    work = {
        node: DividedWork(graph.ranks, taken, division)
        for node, (operands, division) in planner.work.items()
        if any(taken := tuple(None if held is None else held.sharding() for held in operands))
    }
    return Plan(shardings, frozenset(gathered), work)


@dataclass
class _Planner:
    graph: Graph
    held: dict[str, _Held] = field(default_factory=dict)
    stored: set[str] = field(default_factory=set)
    """The sharded weights and state, and their views. No node may gather one, as each rank would then hold it all."""
    gathered: set[str] = field(default_factory=set)
    work: dict[Node, tuple[list[_Held | None], Division]] = field(default_factory=dict)
    readers: dict[str, list[Node]] = field(default_factory=dict)
    patterns: dict[object, Axis] = field(default_factory=dict)
    """The iterations of a repeat share the patterns of their weights and state, so that they stay alike."""
    visits: dict[object, _Visit] = field(default_factory=dict)
    """The last at each line of the spec, for each way that its operands came. Later iterations only repeat it."""
    doubts: list[tuple[Axis, Extent]] = field(default_factory=list)
    demands: dict[_Demand, GraphcError] = field(default_factory=dict)
    """Each with the error to raise if it cannot be met."""
    followed: set[tuple[Axis, Sharding]] = field(default_factory=set)

    def __post_init__(self) -> None:
        for node in self.graph.nodes:
            for value in node.inputs:
                self.readers.setdefault(value.name, []).append(node)
        self.few = few_key_heads(self.graph, self.readers)
        self.may_copy = bool(self.few) or any(known.copies for known in self.graph.shardings.values())

    def declare(self, declaration: Declaration) -> None:
        value, axis, first = declaration.value, declaration.shard, declaration.tied_to
        if first and self.graph.weights[first].shard != axis:
            message = f"'{value.name}' shares the storage of '{first}', so the two must have the same `shard`"
            raise GraphcError(message, declaration.span)
        if axis is not None:
            if self.few.get(value.name) == value.shape[axis] == 1:
                return  # the cache of a single key head, or its scales
            self.stored.add(value.name)
        known = self.graph.shardings.get(value.name)
        if (axis := known.axis if known else axis) is not None:
            pattern = self.held[first].pattern if first else self._pattern_of(declaration, axis)
            pattern.require(Extent(value.shape[axis], f"'{value.name}'", f"along axis {axis}", declaration.span))
            self.held[value.name] = _Held(axis, pattern, value)
            if known and (pattern, known) not in self.followed:
                self._follow(pattern, known, declaration)

    def _follow(self, pattern: Axis, known: Sharding, declaration: Declaration) -> None:
        """A part of a model is divided as the whole is, though it may lack the weight or the node that says how."""
        self.followed.add((pattern, known))
        for place, window in enumerate(windows_of(known.parts) or ()):
            pattern.include(piece := self._new_pattern(), window)
            if known.copies:
                message = f"'{declaration.value.name}' cannot be sharded in the same way as in the whole model"
                self.demands[_Demand(piece, known.copies[place])] = GraphcError(message, declaration.span)

    def _new_pattern(self) -> Axis:
        return Axis(self.graph.ranks, self.doubts if self.may_copy else None)

    def settle_copies(self) -> None:
        """Give key heads their copies, and then check each size that needs some and each node that allows none."""
        for pattern, copies, _ in self.demands:
            if copies > 1:
                pattern.hold(copies)
        for pattern, extent in self.doubts:
            pattern.check(extent)
        for (pattern, copies, uncut), error in self.demands.items():
            if set(pattern.copies or [1]) != {copies} or (uncut and pattern.is_cut):
                raise error

    def _pattern_of(self, declaration: Declaration, axis: int) -> Axis:
        key = _ITERATION.sub(".", declaration.value.name), declaration.span, declaration.type, axis
        return self.patterns.get(key) or self.patterns.setdefault(key, self._new_pattern())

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
        self.work[node] = last.held[:count], division
        for value, made in zip(node.outputs, last.held[count:], strict=True):
            if made is not None and self.few.get(value.name) == 1:
                why = f"'{value.name}' is a single key head that each rank needs whole, but other nodes need it sharded"
                self._demand(_Demand(made.pattern, self.graph.ranks), node, why)
            elif made is not None:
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
            is_settled = any(y.name in self.few or y.name in self.graph.shardings for y in node.outputs)
            if any(edge % self.graph.ranks for edge in division.edges) and not is_settled:
                continue
            if held.value.name in self.gathered and any(x.name not in self.graph.weights for x in to_cut):
                continue  # a residual that is whole already stays so
            if self.graph.shardings and not division.summed and not is_settled:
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
        few = {place: n for place, n in division.key_heads.items() if is_few(n, self.graph.ranks) and n != 1}
        # One pattern for each number of key heads that need copies, and under None one for all other tensors.
        common: dict[Size | None, Axis] = {}
        for place, pattern in known.items():
            if place not in division.windows:
                common.setdefault(few.get(place), pattern)
        common = {heads: common.get(heads) or self._new_pattern() for heads in (None, *few.values())}
        for unit, count in division.units.items():
            common[None].require(Extent(count, str(node), unit, node.span))
        for place, count in division.key_heads.items():
            if axes[place] is not None:
                common[few.get(place)].require(Extent(count, str(node), "key heads", node.span))
        self._demand_copies(node, division, common)
        found: list[_Held | None] = []
        for place, (value, axis) in enumerate(zip(values, axes, strict=True)):
            if axis is None:
                found.append(None)
                continue
            if value.state and self.graph.state[value.state].shard is None and node.op.overwritten:
                raise GraphcError(f"{node}: its heads are sharded, so '{value.state}' needs `shard: {axis}`", node.span)
            pattern = known.get(place) or (self._new_pattern() if place in division.windows else common[few.get(place)])
            if place not in known:
                pattern.require(Extent(value.shape[axis], f"{node}: '{value.name}'", f"along axis {axis}", node.span))
            found.append(_Held(axis, pattern, value))
        for place, held in enumerate(found):
            shared = common[few.get(place)]
            for window in division.windows.get(place, (ALL,)) if held and held.pattern is not shared else ():
                assert held is not None
                shared.include(held.pattern, window)
        return found

    def _demand_copies(self, node: Node, division: Division, common: Mapping[Size | None, Axis]) -> None:
        ranks = self.graph.ranks
        if division.summed:
            why = "it sums over key heads that several ranks hold, which would count each of them more than once"
            self._demand(_Demand(common[None], 1), node, why)
        for heads, pattern in common.items():
            if isinstance(heads, int):
                why = f"its {heads} key heads on {ranks} ranks are joined or mixed with"
                self._demand(_Demand(pattern, ranks // heads), node, f"{why} a tensor that has another number of heads")
                why = f"with {heads} key heads on {ranks} ranks, each rank needs one contiguous range of query heads"
                why += ", but the query heads are in several parts or are mixed with the key heads"
                self._demand(_Demand(common[None], 1, uncut=True), node, why)

    def _demand(self, demand: _Demand, node: Node, why: str) -> None:
        if demand not in self.demands:
            self.demands[demand] = GraphcError(f"{node}: {why}", node.span)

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
            return f"{node}: {subject}, which does not match how {' and '.join(others)}"
        able = [str(axis) for axis in range(held.value.rank) if self._division(node, place, axis)]
        way_out = f"it can carry axis {' or '.join(able)}" if able else "it needs that tensor whole"
        return f"{node}: {subject}, which {node.op.name} cannot carry; {way_out}"


def _layout(held: _Held | None) -> str:
    return "whole" if held is None else f"sharded along axis {held.axis}"
