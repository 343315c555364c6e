"""Arithmetic on a builder's values with Python's operators. Each step is one node, and so is rounded by itself."""

from __future__ import annotations

from dataclasses import dataclass

from ... import ops
from ...dims import Dim
from ...ir import Value
from ..translate.builder import GraphBuilder


@dataclass(frozen=True, eq=False)
class Term:
    """A number or a size beside it takes its dtype."""

    g: GraphBuilder
    value: Value

    def __add__(self, other: Operand) -> Term:
        return self.of(ops.Add(), self, other)

    def __sub__(self, other: Operand) -> Term:
        return self.of(ops.Sub(), self, other)

    def __rsub__(self, other: Operand) -> Term:
        return self.of(ops.Sub(), other, self)

    def __mul__(self, other: Operand) -> Term:
        return self.of(ops.Mul(), self, other)

    def __truediv__(self, other: Operand) -> Term:
        return self.of(ops.Div(), self, other)

    def __floordiv__(self, other: Operand) -> Term:
        return self.of(ops.Div(rounding="floor"), self, other)

    def __lt__(self, other: Operand) -> Term:
        return self.of(ops.Less(), self, other)

    def __abs__(self) -> Term:
        return self.through(ops.Abs())

    def through(self, op: ops.Op) -> Term:
        return self if isinstance(op, ops.Cast) and op.to is self.value.dtype else self.of(op, self)

    def at_least(self, other: Operand) -> Term:
        return self.of(ops.Maximum(), self, other)

    def at_most(self, other: Operand) -> Term:
        return self.of(ops.Minimum(), self, other)

    def where(self, condition: Term, other: Operand) -> Term:
        """Itself where the condition holds, and `other` elsewhere."""
        return self.of(ops.Where(), condition, self, other)

    def of(self, op: ops.Op, *operands: Operand) -> Term:
        g, dtype = self.g, self.value.dtype
        return Term(g, g(op, *(each.value if isinstance(each, Term) else g.constant(each, dtype) for each in operands)))


Operand = Term | Dim | float
