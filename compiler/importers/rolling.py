"""Finds consecutive blocks of nodes that differ only in their weights."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..ir import Node, Value
from .draft import Draft

_LINES_OF_A_CALL = 6
"""What `graphs` and a call add to a spec. Fewer saved lines are not worth a `repeat`."""


@dataclass(frozen=True, eq=False)
class Loop:
    rounds: Sequence[Sequence[Node]]
    carried: Sequence[Sequence[Value]]
    """For each tensor that is handed on: its value before the first round, and after each one."""
    shared: Sequence[Value]
    """What every round reads."""
    weights: Sequence[Sequence[Value]]
    """For each weight of the block, that of each round."""

    @property
    def saving(self) -> int:
        return (len(self.rounds) - 1) * (len(self.rounds[0]) + len(self.weights)) - _LINES_OF_A_CALL

    @property
    def merit(self) -> tuple[int, int, int]:
        """Of loops that save as much, the best is the one whose rounds are whole modules."""
        levels = zip(*(node.name.split(".") for node in self.rounds[0] if node.name), strict=False)
        shared = itertools.takewhile(lambda words: len(set(words)) == 1, levels)
        return self.saving, len(list(shared)), -len(self.carried)


def rolled(draft: Draft) -> list[Node | Loop]:
    """The live nodes in running order, with loops in place of some."""
    nodes = _hoisted(draft)
    return _Roller(draft, nodes).items(0, len(nodes))


def _hoisted(draft: Draft) -> list[Node]:
    """Masks and positions first. An exporter makes them where they are first read, inside the first block."""
    first = [value.name for value in list(draft.inputs.values())[:1] if value.dtype.is_float]
    main, nodes = {*draft.weights, *first}, draft.live_nodes()
    for node in nodes:
        if any(value.name in main for value in node.inputs):
            main.update(value.name for value in node.outputs)
    masks = Counter(value.name for node in nodes if node.op.name == "sdpa" for value in node.inputs[3:])
    early = {name for name, count in masks.items() if count > 1}
    for node in reversed(nodes):
        if any(value.name in early or value.name not in main for value in node.outputs):
            early.update(value.name for value in (*node.inputs, *node.outputs))
    return sorted(nodes, key=lambda node: node.outputs[0].name not in early)


class _Roller:
    def __init__(self, draft: Draft, nodes: list[Node]) -> None:
        self._draft, self._nodes = draft, nodes
        self._writers = {v.name: (index, slot) for index, n in enumerate(nodes) for slot, v in enumerate(n.outputs)}
        self._last_read = {value.name: index for index, node in enumerate(nodes) for value in node.inputs}
        self._last_read |= {value.name: len(nodes) for value in draft.outputs.values()}
        kinds: dict[object, int] = {}
        looks = ((repr(n.op), *((v.type, v.is_literal and v.name) for v in n.inputs)) for n in nodes)
        self._kinds = np.array([kinds.setdefault(look, len(kinds)) for look in looks])

    def items(self, low: int, high: int) -> list[Node | Loop]:
        best: tuple[int, Loop] | None = None
        for first, period, end in sorted(self._runs(low, high), key=lambda run: run[0] + run[1] - run[2]):
            for start in range(first, end - 2 * period + 1):
                most = (end - start) // period
                if best and (most - 1) * period < (len(best[1].rounds) - 1) * len(best[1].rounds[0]):
                    break
                loop = self._loop(start, period, most)
                if loop and loop.saving >= 0 and (best is None or loop.merit > best[1].merit):
                    best = start, loop
        if best is None:
            return list(self._nodes[low:high])
        start, loop = best
        return [*self.items(low, start), loop, *self.items(start + sum(map(len, loop.rounds)), high)]

    def _runs(self, low: int, high: int) -> Iterator[tuple[int, int, int]]:
        """`(first, period, end)` of each stretch in which the nodes look alike at least twice over."""
        kinds = self._kinds[low:high]
        for period in range(1, len(kinds) // 2 + 1):
            edges = np.flatnonzero(np.diff(kinds[period:] == kinds[:-period], prepend=False, append=False))
            for first, end in edges.reshape(-1, 2)[np.diff(edges)[::2] >= period].tolist():
                yield low + first, period, low + end + period

    def _loop(self, start: int, period: int, most: int) -> Loop | None:
        """The longest loop that starts there."""
        loop, found = None, 0
        for count in range(2, most + 1):
            # The first two rounds set the wiring, so each further one is checked with the one before it alone.
            pair = self._wired(start + (count - 2) * period, period, 2)
            if pair is None or (loop and not self._continues(loop, pair)):
                break
            loop, found = pair, count
        while found >= 2:
            if whole := self._wired(start, period, found):
                return whole
            found -= 1
        return None

    @staticmethod
    def _continues(before: Loop, after: Loop) -> bool:
        handed = [values[1:] for values in before.carried] == [values[:2] for values in after.carried]
        return handed and before.shared == after.shared

    def _wired(self, start: int, period: int, count: int) -> Loop | None:
        """The loop of these rounds, if each reads its tensors as the others do and keeps the rest to itself."""
        rounds = [self._nodes[start + index * period :][:period] for index in range(count)]
        carried: dict[tuple[int, int], tuple[Value, ...]] = {}
        shared: dict[Value, None] = {}
        weights: dict[str, tuple[Value, ...]] = {}
        for alike in zip(*rounds, strict=True):
            for values in zip(*(node.inputs for node in alike), strict=True):
                written = [self._writers.get(value.name, (-1, 0)) for value in values]
                places = [(at - start - index * period, slot) for index, (at, slot) in enumerate(written)]
                if values[0].is_literal or (places[0][0] >= 0 and len(set(places)) == 1):
                    continue
                if all(value is values[0] for value in values) and places[0][0] < 0:
                    shared[values[0]] = None
                elif all(value.name in self._draft.weights for value in values):
                    if weights.setdefault(values[0].name, values) != values:
                        return None
                elif places[0][0] < 0 and len(set(places[1:])) == 1 and -period <= places[1][0] < 0:
                    at, slot = places[1]
                    handed = (*values, rounds[-1][at].outputs[slot])
                    if carried.setdefault(places[1], handed) != handed:
                        return None
                else:
                    return None
        handed_on = {value.name for values in carried.values() for value in values[1:]}
        for index, nodes in enumerate(rounds):
            for value in (value for node in nodes for value in node.outputs):
                reach = (self._last_read.get(value.name, start) - start) // period - index
                if reach > 0 and (value.name not in handed_on or (reach > 1 and index < count - 1)):
                    return None
        firsts = [values[0] for values in (*carried.values(), *weights.values())] + list(shared)
        if not carried or len(set(firsts)) < len(firsts):
            return None
        return Loop(rounds, list(carried.values()), list(shared), list(weights.values()))
