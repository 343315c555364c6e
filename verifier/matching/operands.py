"""Finds inputs, weights and state that have no names: each is the tensor from which the dump's next ones follow."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ...compiler.ir import Value
from .fingerprints import NEAR
from .places import squeezed
from .pool import View
from .walk import Pins, State, Walk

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


class Operands:
    def __init__(self, walk: Walk, unknown: Sequence[Value], reach: int, *, only_sure: bool) -> None:
        """Until an operand is found, the walk uses its sampled values. With `only_sure`, it must be confirmed."""
        self._only_sure, self._work_left = only_sure, walk.budget
        self._walk, self._reach, self.unknown = walk, reach, {value.name: value for value in unknown}
        self._tried: set[str] = set()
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
            read = options.keys() & {x.name for node in walk.nodes[state.position :][:count] for x in node.inputs}
            self._work_left -= (count > 1) * len(left) * sum(walk.costs[state.position :][:count])
            base, gains = self._gain(state, {}, count), self._gains(state, left, sorted(read), count)
            best = max(gains)
            if best.is_near or best.total > min(gains).total + 1:
                left = [pins for pins, gain in zip(left, gains, strict=False) if gain.total > best.total - _LEAST_GAIN]
            agreed = {name for name in read if len({pins[name] for pins in left}) == 1}
            is_decided = best.is_close and (due & read <= agreed or count >= 2 * self._reach)
            if is_decided or count == most or (base.is_close and base.total > best.total + _LEAST_GAIN):
                break
            count = min(most, 4 * count, max(2 * self._reach, 2 * count))
            if len(left) * sum(walk.costs[state.position :][:count]) > self._work_left + walk.budget // 10:
                break
        if base.total > best.total + _LEAST_GAIN or not (best.is_close if self._only_sure else best.is_near):
            self.confirmed |= due if base.is_close else set()
            return
        self._tried |= read if best.is_close and count >= self._reach else set()  # a tie so far on makes no difference
        for name in agreed | (due & read if best.total > base.total + _LEAST_GAIN else set()):
            walk.pin(name, left[0][name])
            self.confirmed |= {name} if best.is_close else set()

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
        """A node that cannot be computed counts against the pins."""
        seen = [each for _, found in self._walk.ahead(state, pins, count) for each in found]
        related = [max(each.distance, each.limit / 100) for each in seen if each.distance < _RELATED]
        total = sum(math.log(_RELATED / distance) for distance in related) - 2 * any(not each.limit for each in seen)
        return Gain(total, min(related, default=1) < NEAR, any(each.is_close for each in seen))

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
