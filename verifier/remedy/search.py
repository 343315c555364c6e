"""Picks a small set of nodes, and a dtype for them, with which the golden neither overflows nor drifts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from ...compiler.dtypes import BF16, F16, F32, DType
from ...compiler.errors import GraphcError
from ...compiler.ir import Graph, Node, Value
from ...compiler.passes.node_patterns import matching_nodes
from ...compiler.precision import with_precision
from ...compiler.precision.plan import dtype_of
from ..judge.advice import MEMORY_LIMIT, NEAR, fits_in_memory, rounding_variances
from ..report.headline import MOST_DRIFT
from .limits import Limits
from .naming import in_every_round, pattern_of
from .runs import Runs

DTYPES = (F32, BF16, F16)
"""In the order in which they are tried. bfloat16 has the range that float16 lacks, and float16 three more bits."""
SLACK = 1.25
"""If no set meets the goal, a small one may leave this many times the error of the largest."""


class Found(NamedTuple):
    pattern: str
    dtype: DType
    nodes: tuple[str, ...]
    error: float


class Search:
    """It works on the nodes of the spec, and so never names a cast that an earlier `--precision` added."""

    def __init__(self, graph: Graph, runs: Runs, limits: Limits, goal: float) -> None:
        self._graph, self._plain = graph, graph.unmixed or graph
        self._runs, self._limits, self._goal = runs, limits, goal
        now = {node.name: dtype_of(node) for node in graph.nodes}
        self._dtypes = {node: own for node in self._plain.nodes if (own := now[node.name]) and own.is_half}
        """The nodes that run in half precision."""
        self._readers: dict[str, list[Node]] = {}
        self._writers: dict[str, list[Node]] = {}
        for node in self._dtypes:
            for value in node.inputs:
                self._readers.setdefault(value.name, []).append(node)
            for value in node.outputs:
                self._writers.setdefault(value.state or value.name, []).append(node)

    def best(self) -> Found | None:
        """That of the first dtype that mends it, and else the one that leaves the least error."""
        required, tried = self._overflowing(), []
        for dtype in DTYPES:
            if (found := self._in(dtype, required)) and self._limits.takes(found.pattern, dtype):
                if found.error <= MOST_DRIFT:
                    return found
                tried.append(found)
        return min(tried, key=lambda found: found.error, default=None)

    def _in(self, dtype: DType, required: set[Node]) -> Found | None:
        if not all(self._can_run(node, dtype) for node in required):
            return None
        least = self._try(required, dtype)
        if least and least.error <= self._goal:
            return least
        steps = [step for step in self._steps if all(self._can_run(node, dtype) for node in step)]
        steps = [step for step in steps if any(self._dtypes[node] is not dtype for node in step)]
        most = self._try(required.union(*steps), dtype)
        if most is None or (least and least.error <= SLACK * most.error):
            return least
        goal = max(self._goal, SLACK * most.error)
        return self._fewest(most, required, steps, min(goal, MOST_DRIFT) if most.error <= MOST_DRIFT else goal)

    def _fewest(self, best: Found, required: set[Node], steps: Sequence[set[Node]], goal: float) -> Found:
        """Take as few of the first steps as meet the goal. Then drop each line of the spec that is not needed."""

        def is_enough(nodes: set[Node]) -> bool:
            nonlocal best
            found = self._try(nodes, best.dtype)
            best = found if found and found.error <= goal else best
            return found is best

        if best.error > MOST_DRIFT and not best.error < self._runs.error(self._graph) / 2:
            return best  # the runs that are left are better spent on the next dtype
        too_few, enough = 0, len(steps)
        while enough - too_few > 1:
            count = min(2 * too_few + 1, (too_few + enough) // 2)
            too_few, enough = (too_few, count) if is_enough(required.union(*steps[:count])) else (count, enough)
        lines: dict[str, set[Node]] = {}
        for step in steps[:enough]:
            first = next(node for node in self._dtypes if node in step)
            lines.setdefault(in_every_round(first), set()).update(step)
        for line in reversed(list(lines)):
            if is_enough(required.union(*(nodes for other, nodes in lines.items() if other != line))):
                del lines[line]
        return best

    def _try(self, nodes: set[Node], dtype: DType) -> Found | None:
        if not nodes or self._runs.left <= 0:
            return None
        pattern = pattern_of(nodes, list(self._dtypes), lambda node: self._can_run(node, dtype))
        try:
            graph = with_precision(self._graph, {pattern: dtype})
        except GraphcError:  # a number of the spec overflows that dtype
            return None
        names = tuple(node.name for node in matching_nodes(self._plain, pattern) if node in self._dtypes)
        return Found(pattern, dtype, names, self._runs.error(graph))

    def _peak(self, values: Iterable[Value]) -> float:
        return max((self._runs.peaks.get(value.name, 0) for value in values), default=0)

    def _fullness(self, node: Node) -> float:
        """The share of its dtype's range that the node needs."""
        return self._peak((*node.inputs, *node.outputs)) / self._dtypes[node].largest

    def _can_run(self, node: Node, dtype: DType) -> bool:
        own = self._dtypes[node]
        room = math.inf if dtype.largest >= own.largest else dtype.largest / NEAR
        return self._peak((*node.inputs, *node.outputs)) <= room and self._limits.takes_node(node, dtype)

    def _overflowing(self) -> set[Node]:
        """The nodes that write or read a value that overflows. So it stays wide until a node makes it small again.

        Other data gives other peaks, so this goes on through the values beside them that are near overflow.
        """

        def beside(node: Node) -> Iterator[Node]:
            for value in (*node.inputs, *node.outputs):
                if NEAR * self._peak([value]) > self._dtypes[node].largest:
                    others = (*self._writers.get(value.state or value.name, ()), *self._readers.get(value.name, ()))
                    yield from (other for other in others if self._dtypes[other] is self._dtypes[node])

        lines = {in_every_round(node) for node in self._dtypes if self._fullness(node) > 1}
        near = (node for node in self._dtypes if NEAR * self._fullness(node) > 1)
        return self._spread([node for node in near if in_every_round(node) in lines], beside)

    @cached_property
    def _steps(self) -> list[set[Node]]:
        """For each rounding, the worst first, the nodes that must be wide to spare it: its writer and its readers."""
        data, variant = self._runs.data, self._runs.variant
        if not fits_in_memory(data.graph, variant):
            return []
        found = rounding_variances(data.graph, data.operands(variant), variant.sizes, MEMORY_LIMIT)
        variances = {node.name: variance for node, variance in found.items()}

        def step(writer: Node) -> set[Node]:
            def readers(node: Node) -> Iterator[Node]:
                for value in node.outputs if node is writer or node.op.exact else ():
                    yield from self._readers.get(value.name, ())

            return self._spread([writer], readers)

        rounding = (node for node in self._dtypes if variances.get(node.name))
        return [step(node) for node in sorted(rounding, key=lambda node: -variances[node.name])]

    def _spread(self, nodes: list[Node], following: Callable[[Node], Iterable[Node]]) -> set[Node]:
        """The nodes and all that follow from them. State changes its dtype only if all of its writers do."""
        found = set(nodes)
        for node in nodes:  # the list grows
            writers = (other for value in node.outputs if value.state for other in self._writers[value.state])
            nodes += (new := {*following(node), *writers} - found)
            found |= new
        return found
