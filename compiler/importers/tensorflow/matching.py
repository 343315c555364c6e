"""Patterns over a TensorFlow graph, written as arithmetic."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ..to_spec.spelling import shortest
from .graph import Graph, Port
from .tensors import Tensor

Found = dict[str, Port]
_COMMUTES = ("AddV2", "Mul", "Maximum", "SquaredDifference")


@dataclass(frozen=True)
class Pattern:
    """A node of the kind `op` over those operands. Without an op, any one of them, or anything if there are none."""

    op: str = ""
    operands: tuple[Pattern | float, ...] = ()
    name: str = ""
    """Every part with this name must be the same tensor."""

    def __call__(self, *operands: Pattern | float) -> Pattern:
        return Pattern(self.op, operands)

    def named(self, name: str) -> Pattern:
        return Pattern("", (self,), name)

    def __or__(self, other: Pattern) -> Pattern:
        return Pattern("", (self, other))

    def __add__(self, other: Pattern | float) -> Pattern:
        return Pattern("AddV2", (self, other))

    def __sub__(self, other: Pattern | float) -> Pattern:
        return Pattern("Sub", (self, other))

    def __mul__(self, other: Pattern | float) -> Pattern:
        return Pattern("Mul", (self, other))

    def __truediv__(self, other: Pattern | float) -> Pattern:
        return Pattern("RealDiv", (self, other))

    def __neg__(self) -> Pattern:
        return Pattern("Neg", (self,))


def number(x: Tensor) -> float | None:
    return shortest(x.plain.data) if not x.rank and x.plain.is_literal else None


@dataclass(frozen=True)
class Matcher:
    graph: Graph
    tensors: Mapping[Port, Tensor]

    def matches(self, pattern: Pattern | float, port: Port, found: Found) -> Iterator[Found]:
        if not isinstance(pattern, Pattern):
            x = self.tensors.get(port)
            if x and (value := number(x)) is not None and _is_near(value, pattern, x):
                yield found
            return
        if pattern.name:
            if found.get(pattern.name, port) != port:
                return
            found = {**found, pattern.name: port}
        if not pattern.op:
            if not pattern.operands:
                yield found
            for choice in pattern.operands:
                yield from self.matches(choice, port, found)
        elif (node := self.graph.producer(port)) and pattern.op == ("AddV2" if node.op == "Add" else node.op):
            ports = self.graph.operands(node)
            if len(ports) == len(pattern.operands):
                for each in [ports, ports[::-1]] if pattern.op in _COMMUTES else [ports]:
                    yield from self._all(list(zip(pattern.operands, each, strict=True)), found)

    def _all(self, pairs: list[tuple[Pattern | float, Port]], found: Found) -> Iterator[Found]:
        if not pairs:
            yield found
            return
        for partly in self.matches(*pairs[0], found):
            yield from self._all(pairs[1:], partly)


def _is_near(value: float, wanted: float, x: Tensor) -> bool:
    return math.isclose(value, wanted, rel_tol=max(2 * x.dtype.roundoff, 1e-7) if x.dtype.is_float else 0)
