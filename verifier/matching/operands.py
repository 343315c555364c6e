"""Finds inputs, weights and state that have no names: each is the tensor from which the dump's next ones follow."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ...compiler.ir import Value, leading_to
from .fingerprints import NEAR
from .places import squeezed
from .pool import View
from .walk import Pins, Seen, State, Walk

_RELATED = 0.8
_LEAST_GAIN = 0.2
_MOST_AT_ONCE = 256
"""With more assignments than this, the operands are chosen one at a time."""


class Gain(NamedTuple):
    """How well the next nodes match the dump."""

    total: float
    is_near: bool
    is_close: bool
    """Some result equals a tensor of the dump but for rounding."""
    witnessed: frozenset[str]
    """The unknown operands that such a result depends on."""


class Operands:
    def __init__(self, walk: Walk, unknown: Sequence[Value], reach: int, *, only_sure: bool) -> None:
        """Until an operand is found, the walk uses its sampled values. With `only_sure`, it must be confirmed."""
        self._only_sure, self._work_left = only_sure, walk.budget
        self._walk, self._reach, self.unknown = walk, reach, {value.name: value for value in unknown}
        self._tried: set[str] = set()
        needed = leading_to(walk.nodes, [value.name for value in walk.graph.outputs.values()]) if unknown else ()
        self._idle = self.unknown.keys() - {value.name for node in needed for value in node.inputs}
        """Those that no output depends on, such as the slots of a prefill."""
        self.confirmed: set[str] = set()
        """Those from which a tensor of the dump follows, whether they were found or sampled."""

    def settle(self, state: State, *, again: bool = False) -> None:
        """Choose the unknown operands of the next node. The inputs work together, so they are chosen together."""
        walk, inputs = self._walk, self._walk.graph.inputs
        read = {value.name for value in walk.nodes[state.position].inputs}
        names = {name for name in read if name in self.unknown and name not in walk.pins and name not in self.confirmed}
        if not (names := names if again else names - self._tried):
            return
        self._tried |= names
        values = [v for v in self.unsettled() if v.name in names or (v.name in inputs and names & inputs.keys())]
        options = {value.name: self._options(value) for value in sorted(values, key=walk.pool.size, reverse=True)}
        groups = [options]
        if math.prod(map(len, options.values())) > _MOST_AT_ONCE and len(options) > 1:
            groups = [{name: views} for name, views in options.items() if name in names] * 2
        for group in groups:
            self._choose(state, {name: views for name, views in group.items() if views}, names)

    def _options(self, value: Value) -> list[View]:
        """Two inputs may be equal, as positions and slots often are. So a tensor that is taken stays an option."""
        pool, views = self._walk.pool, dict[int, View]()
        shape, is_input = squeezed(pool.shapes[value.name]), value.name in self._walk.graph.inputs
        for view in sorted(pool.fitting(value), key=lambda view: (not pool.is_spare(view), not pool.is_unused(view))):
            if not view.place.columns and not view.place.swapped and (is_input or squeezed(view.shape) == shape):
                views.setdefault(view.content, view)
        return list(views.values())

    def _choose(self, state: State, options: dict[str, list[View]], due: set[str]) -> None:
        """Look further and further ahead, and keep the assignments that match best so far."""
        walk = self._walk
        left = [dict(zip(options, views, strict=True)) for views in itertools.product(*options.values())]
        left.sort(key=lambda pins: -len({view.content for view in pins.values()}))
        rest, count = len(walk.nodes) - state.position, 1
        most = rest if options.keys() & walk.graph.inputs.keys() else min(rest, 2 * self._reach)
        while True:
            read, work = self._read_within(state, count, left)
            self._work_left -= work * (count > 1)
            base, gains = self._gain(state, {}, count), self._gains(state, left, sorted(read), count)
            best = max(gains, key=lambda gain: gain.total)
            least = best.total - _LEAST_GAIN if best.is_close or count == most else min(best.total, 0) - _LEAST_GAIN
            left = [pins for pins, gain in zip(left, gains, strict=False) if gain.total > least]
            chosen = left[[gain for gain in gains if gain.total > least].index(best)]
            agreed = {name for name in read if len({pins[name] for pins in left}) == 1}
            decided = agreed.union(*(best.witnessed, self._idle) * (count >= self._reach))
            is_decided = best.is_close and due & read <= decided
            if is_decided or count == most or (base.is_close and base.total > best.total + _LEAST_GAIN):
                break
            count = min(most, 4 * count, max(2 * self._reach, 2 * count))
            if self._read_within(state, count, left)[1] > self._work_left + walk.budget // 10:
                break
        if base.total > best.total + _LEAST_GAIN or not (best.is_close if self._only_sure else best.is_near):
            self.confirmed |= due & base.witnessed
            return
        self._tried |= read & decided - agreed if best.is_close else set()  # their ties make no difference
        for name in agreed | (due & read if best.total > base.total + _LEAST_GAIN else set()):
            walk.pin(name, chosen[name])
            self.confirmed |= {name} & best.witnessed

    def _read_within(self, state: State, count: int, left: Sequence[Pins]) -> tuple[set[str], int]:
        """The operands that so many nodes read, and the work of trying each assignment of those."""
        ahead = slice(state.position, state.position + count)
        read = left[0].keys() & {value.name for node in self._walk.nodes[ahead] for value in node.inputs}
        return read, len({tuple(pins[name] for name in read) for pins in left}) * sum(self._walk.costs[ahead])

    def _gains(self, state: State, left: Sequence[Pins], read: Sequence[str], count: int) -> list[Gain]:
        """Of each assignment. Only the right operands give a product's result, so the list ends at those."""
        node, known, gains = self._walk.nodes[state.position], dict[tuple[View, ...], Gain](), []
        is_final = count == 1 and bool(node.op.as_product(*node.input_types)) and len(read) == len(left[0])
        for pins in left:
            if (key := tuple(pins[name] for name in read)) not in known:
                known[key] = self._gain(state, pins, count)
            gains.append(known[key])
            if is_final and known[key].is_close:
                break
        return gains

    def _gain(self, state: State, pins: Pins, count: int) -> Gain:
        """A slice or an activation of the wrong tensor may be in the dump too. So a result counts only if it depends on
        a weight, or is one of the graph's. A node that cannot be computed counts against the pins."""
        graph, seen, witnessed = self._walk.graph, list[Seen](), set[str]()
        sources: dict[str, frozenset[str]] = {name: frozenset([name]) for name in self.unknown}
        weighted, penalty = set[str](), 0
        for node, found in self._walk.ahead(state, pins, count):
            read = frozenset[str]().union(*(sources.get(x.name, ()) for x in node.inputs))
            is_weighted = any(
                x.name in graph.weights or x.name in weighted or x.name in state.live for x in node.inputs
            )
            for each in found:
                sources[name := each.value.name] = read
                weighted |= {name} if is_weighted else set()
                if is_weighted or not graph.weights or name in graph.outputs:
                    seen.append(each)
                    witnessed |= read if each.is_close else set()
                penalty = penalty if each.limit else 2
        related = [max(each.distance, each.limit / 100) for each in seen if each.distance < _RELATED]
        total = sum(math.log(_RELATED / distance) for distance in related) - penalty
        return Gain(total, min(related, default=1) < NEAR, any(each.is_close for each in seen), frozenset(witnessed))

    def unsettled(self) -> list[Value]:
        return [value for name, value in self.unknown.items() if name not in self._walk.pins]

    def take_leftovers(self) -> bool:
        """An operand that no later tensor confirms is the only tensor of its shape that is left, if there is one."""
        walk, taken = self._walk, False
        values = [value for node in walk.nodes for value in node.outputs if walk.is_open(value)] + self.unsettled()
        shapes = Counter((walk.pool.shapes[value.name], value.dtype.is_float) for value in values)
        for value in (value for value in self.unsettled() if value.name not in self.confirmed and not self._only_sure):
            is_alone = shapes[walk.pool.shapes[value.name], value.dtype.is_float] == 1
            if is_alone and len(spare := walk.pool.spare(value)) == 1:
                walk.pin(value.name, spare[0])
                taken = True
        return taken
