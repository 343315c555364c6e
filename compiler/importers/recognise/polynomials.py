"""Multiplies out a few elementwise nodes, so that a formula is recognised however it was bracketed."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

from ...dtypes import DType
from ...ir import Value
from ...ops import Sqrt
from ..translate.builder import GraphBuilder

Polynomial = dict[tuple[Value, ...], float]
"""The factor of each product of tensors. A `sqrt` that divides stands for its reciprocal."""
DEPTH = 5
_MOST_TERMS = 8
_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "pow")


def term(*values: Value) -> tuple[Value, ...]:
    return tuple(sorted(values, key=lambda value: value.name))


def nearby(g: GraphBuilder, values: Collection[Value], depth: int = DEPTH) -> Iterator[Value]:
    """The values, and what they are made of by arithmetic, the nearest first."""
    for _ in range(depth):
        yield from values
        nodes = [node for value in values if (node := g.producer(value)) and node.op.name in _ARITHMETIC]
        values = dict.fromkeys(value for node in nodes for value in node.inputs if not value.is_literal)


def expanded(g: GraphBuilder, value: Value, atoms: Collection[Value], depth: int = DEPTH) -> Polynomial:
    """The value in terms of the atoms, and of whatever else is not arithmetic."""
    if value.is_literal:
        return {(): value.data}
    node = g.producer(value)
    whole: Polynomial = {(value,): 1.0}
    if value in atoms or not depth or node is None or node.op.name not in _ARITHMETIC or node.op.decides:
        # A root that multiplies is kept apart from one that divides.
        return {(value, value): math.nan} if g.made_by(value, Sqrt) else whole
    name, last = node.op.name, node.inputs[-1]
    a, b = (expanded(g, operand, atoms, depth - 1) for operand in (node.inputs[0], last))
    if name in ("add", "sub"):
        sign = 1 if name == "add" else -1
        result = {key: a.get(key, 0) + sign * b.get(key, 0) for key in (*a, *b)}
    elif name in ("mul", "neg"):
        result = _product(a, b if name == "mul" else {(): -1})
    elif name == "div" and ((g.made_by(last, Sqrt) and last not in atoms) or (last.is_literal and last.data)):
        result = _product(a, {(): 1 / last.data} if last.is_literal else {(last,): 1})
    elif name == "pow" and last.is_literal and last.data in (2, 3):
        result = _product(a, a if last.data == 2 else _product(a, a))
    else:
        return whole
    return result if len(result) <= _MOST_TERMS else whole


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    result: Polynomial = {}
    for left, first in a.items():
        for right, second in b.items():
            result[term(*left, *right)] = result.get(term(*left, *right), 0) + first * second
    return result


def same(found: Polynomial, wanted: Polynomial, dtype: DType) -> bool:
    """The factors may differ by the rounding of the constants that they came from."""
    close = 3 * dtype.roundoff
    return found.keys() == wanted.keys() and all(math.isclose(found[key], wanted[key], rel_tol=close) for key in found)
