"""Finds consecutive blocks of nodes that differ only in their weights."""

from __future__ import annotations

import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...ir import Node, Value
from ..translate.builder import GraphBuilder

_LINES_OF_A_CALL = 6
"""What `graphs` and a call add to a spec. Fewer saved lines are not worth a `repeat`."""


@dataclass(frozen=True, eq=False)
class Loop:
    iterations: Sequence[Sequence[Node]]
    carried: Sequence[Sequence[Value]]
    """For each tensor that is handed on: its value before the first iteration, and after each one."""
    shared: Sequence[Value]
    """What every iteration reads."""
    weights: Sequence[Sequence[Value]]
    """For each weight of the block, that of each iteration."""

    @property
    def length(self) -> int:
        return len(self.iterations) * len(self.iterations[0])

    @property
    def saving(self) -> int:
        return (len(self.iterations) - 1) * (len(self.iterations[0]) + len(self.weights)) - _LINES_OF_A_CALL

    @functools.cached_property
    def merit(self) -> tuple[int, int, int]:
        """Of loops that save as much, the best is the one whose iterations are whole modules."""
        levels = zip(*(node.name.split(".") for node in self.iterations[0] if node.name), strict=False)
        shared = itertools.takewhile(lambda words: len(set(words)) == 1, levels)
        return self.saving, len(list(shared)), -len(self.carried)


class _Run(NamedTuple):
    """A stretch in which the nodes look alike at least twice over."""

    first: int
    period: int
    end: int


def rolled(builder: GraphBuilder) -> list[Node | Loop]:
    """The live nodes in running order, with loops in place of some."""
    return _Roller(builder, _hoisted(builder)).items()


def _hoisted(builder: GraphBuilder) -> list[Node]:
    """Masks and positions first. An exporter makes them where they are first read, inside the first block."""
    first = [value.name for value in list(builder.inputs.values())[:1] if value.dtype.is_float]
    main, nodes = {*builder.weights, *first}, builder.live_nodes()
    for node in nodes:
        if any(value.name in main for value in node.inputs):
            main.update(value.name for value in node.outputs)
    masks = Counter(value.name for node in nodes if node.op.name == "sdpa" for value in node.inputs[3:])
    early = {name for name, count in masks.items() if count > 1} | _common_to_blocks(builder, nodes)
    for node in reversed(nodes):
        if any(value.name in early or value.name not in main for value in node.outputs):
            early.update(value.name for value in (*node.inputs, *node.outputs))
    return sorted(nodes, key=lambda node: node.outputs[0].name not in early)


def _common_to_blocks(builder: GraphBuilder, nodes: Sequence[Node]) -> set[str]:
    """What is made of weights alone and is read by modules that differ only in a number, as a shared table is."""
    varying = {value.name for value in builder.inputs.values()}
    readers: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for node in nodes:
        if any(value.name in varying for value in node.inputs):
            varying.update(value.name for value in node.outputs)
        for value in node.inputs:
            if value.name not in varying:
                readers[value.name, re.sub(r"\d+", "", node.name)].add(node.name)
    return {name for (name, _), paths in readers.items() if len(paths) > 1}


class _Roller:
    def __init__(self, builder: GraphBuilder, nodes: list[Node]) -> None:
        self._builder, self._nodes = builder, nodes
        self._writers = {v.name: (index, slot) for index, n in enumerate(nodes) for slot, v in enumerate(n.outputs)}
        self._last_read = {value.name: index for index, node in enumerate(nodes) for value in node.inputs}
        self._last_read |= {value.name: len(nodes) for value in builder.outputs.values()}
        self._reach = np.array([max(self._last_read.get(v.name, 0) for v in node.outputs) for node in nodes])
        """For each node, the last one that reads from it."""
        kinds: dict[object, int] = {}
        looks = ((repr(n.op), *((v.type, v.is_literal and v.name) for v in n.inputs + n.outputs)) for n in nodes)
        self._kinds = np.array([kinds.setdefault(look, len(kinds)) for look in looks])
        self._longest = functools.cache(self._loop)

    def items(self) -> list[Node | Loop]:
        """The best loop is taken, and then the best ones before and after it."""
        loops: dict[int, Loop] = {}
        pending = [list(self._runs())]
        while pending:
            best, runs = self._best(pending.pop())
            if best is not None:
                start, loop = best
                loops[start], stop = loop, start + loop.length
                pending.append([_Run(first, period, min(end, start)) for first, period, end in runs if first < start])
                pending.append([_Run(max(first, stop), period, end) for first, period, end in runs if end > stop])
        items: list[Node | Loop] = []
        index = 0
        while index < len(self._nodes):
            items.append(loops.get(index, self._nodes[index]))
            index += loops[index].length if index in loops else 1
        return items

    def _best(self, runs: Sequence[_Run]) -> tuple[tuple[int, Loop] | None, list[_Run]]:
        """The best loop with its start, and the runs that may hold another."""
        best: tuple[int, Loop] | None = None
        promising = []
        for run in sorted(runs, key=lambda run: (run.first + run.period - run.end, run.period)):
            first, period, end = run
            is_barren = True
            for start in range(first, end - 2 * period + 1):
                most = (end - start) // period
                if best and (most - 1) * period < best[1].length - len(best[1].iterations[0]):
                    is_barren = False
                    break
                if (loop := self._longest(start, period, most)) and loop.saving >= 0:
                    is_barren = False
                    if best is None or loop.merit > best[1].merit:
                        best = start, loop
            if not is_barren:
                promising.append(run)
        return best, promising

    def _runs(self) -> Iterator[_Run]:
        kinds = self._kinds
        for period in range(1, len(kinds) // 2 + 1):
            edges = np.flatnonzero(np.diff(kinds[period:] == kinds[:-period], prepend=False, append=False))
            for first, end in edges.reshape(-1, 2)[np.diff(edges)[::2] >= period].tolist():
                yield _Run(first, period, end + period)

    def _loop(self, start: int, period: int, most: int) -> Loop | None:
        """The longest loop that starts there."""
        if self._reach[start : start + period].max() >= start + 2 * period:
            return None  # the quick way out for a deep model whose every block is read from outside
        loop, found = None, 0
        for count in range(2, most + 1):
            # The first two iterations set the wiring, so each further one is checked with the one before it alone.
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
        """The loop of these iterations, if each reads its tensors as the others do and keeps the rest to itself."""
        iterations = [self._nodes[at : at + period] for at in range(start, start + count * period, period)]
        carried: dict[tuple[int, int], tuple[Value, ...]] = {}
        shared: dict[Value, None] = {}
        weights: dict[str, tuple[Value, ...]] = {}
        for alike in zip(*iterations, strict=True):
            for values in zip(*(node.inputs for node in alike), strict=True):
                written = [self._writers.get(value.name, (-1, 0)) for value in values]
                places = [(at - start - index * period, slot) for index, (at, slot) in enumerate(written)]
                if values[0].is_literal or (places[0][0] >= 0 and len(set(places)) == 1):
                    continue
                if all(value is values[0] for value in values) and places[0][0] < 0:
                    shared[values[0]] = None
                elif all(value.name in self._builder.weights for value in values):
                    if weights.setdefault(values[0].name, values) != values:
                        return None
                elif places[0][0] < 0 and len(set(places[1:])) == 1 and -period <= places[1][0] < 0:
                    at, slot = places[1]
                    handed = (*values, iterations[-1][at].outputs[slot])
                    if carried.setdefault(places[1], handed) != handed:
                        return None
                else:
                    return None
        handed_on = {value.name for values in carried.values() for value in values[1:]}
        for index, nodes in enumerate(iterations):
            for value in (value for node in nodes for value in node.outputs):
                reach = (self._last_read.get(value.name, start) - start) // period - index
                if reach > 0 and (value.name not in handed_on or (reach > 1 and index < count - 1)):
                    return None
        firsts = [values[0] for values in (*carried.values(), *weights.values())] + list(shared)
        if not carried or len(set(firsts)) < len(firsts):
            return None
        return Loop(iterations, list(carried.values()), list(shared), list(weights.values()))
