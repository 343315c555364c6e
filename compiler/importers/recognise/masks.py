"""Reads an attention mask as the conditions that a key must meet."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ...dims import Size
from ...dtypes import BOOL
from ...ir import Value
from ...ops import Cast, Expand, LogicalNot, Op, Reshape, Slice, Sub
from ..translate.builder import GraphBuilder
from .indices import Ramp, concrete, condition, uniform
from .tidying import only_adds_leading_axes

HIDES = -1e4
"""What is added to a score, or replaces it, at least, to take its key out of softmax."""


@dataclass(frozen=True)
class Mask:
    keeps: tuple[Value, ...]
    """Bool tensors, all of which must be true."""
    fill: float = -math.inf
    """The mildest of the numbers that it hides keys with."""

    def __and__(self, other: Mask) -> Mask:
        return Mask(self.keeps + other.keeps, max(self.fill, other.fill))


def read_mask(g: GraphBuilder, value: Value) -> Mask | None:
    """None for a bias that does more than hide keys."""
    value = _plain(g, value)
    node = g.made_by(value, Op)
    name = node.op.name if node else ""
    if name == ("logical_and" if value.dtype is BOOL else "add"):
        first, second = (read_mask(g, operand) for operand in node.inputs)
        return first and second and first & second
    if value.dtype is BOOL:
        return Mask((value,))
    if (array := concrete(g, value)) is not None:
        mildest = float(array.max(where=array != 0, initial=-math.inf))
        return Mask((g.constant(array == 0),), mildest) if mildest <= HIDES else None
    if name == "where":
        return _chosen(g, *node.inputs)
    if name == "mul":
        for flags, factor in (node.inputs, node.inputs[::-1]):
            fill = uniform(g, factor)
            if fill is not None and -math.inf < fill <= HIDES and (keep := _complement_of(g, flags)) is not None:
                return _hiding_with(g, fill, keep)
    if name == "reshape" and (inner := read_mask(g, node.inputs[0])):
        whole = [g.reshape(g.expand(keep, *node.inputs[0].shape), *value.shape) for keep in inner.keeps]
        return Mask(tuple(whole), inner.fill)
    return None


def _chosen(g: GraphBuilder, flags: Value, first: Value, second: Value) -> Mask | None:
    cast = g.made_by(flags, Cast)
    for keeps, other, fill in ((True, first, uniform(g, second)), (False, second, uniform(g, first))):
        if fill is not None and fill <= HIDES:
            # An older idiom leaves `1 - mask` where that is false, and so zero.
            is_zero = uniform(g, other) == 0 or (not keeps and cast and cast.inputs[0] is other)
            own = _hiding_with(g, fill, flags if keeps else negated(g, flags))
            rest = Mask(()) if is_zero else read_mask(g, other)
            return own and rest and own & rest
    return None


def _hiding_with(g: GraphBuilder, fill: float, keep: Value) -> Mask | None:
    return (mask := read_mask(g, keep)) and mask & Mask((), fill)


def _plain(g: GraphBuilder, value: Value) -> Value:
    """Without what broadcasting does anyway."""
    while (node := g.made_by(value, Expand, Reshape)) and (node.op.name == "expand" or only_adds_leading_axes(node)):
        value = node.inputs[0]
    return value


def _complement_of(g: GraphBuilder, value: Value) -> Value | None:
    """`mask` as bool, if the value is `1 - mask` and the mask was cast from bool or from integers."""
    if not (node := g.made_by(_plain(g, value), Sub)) or uniform(g, node.inputs[0]) != 1:
        return None
    flags = source = node.inputs[1]
    while moved := g.made_by(source, Reshape, Expand):
        source = moved.inputs[0]
    cast = g.made_by(source, Cast)
    if not cast or cast.inputs[0].dtype.is_float:
        return None
    return g.cast(cast.inputs[0] if source is flags else flags, BOOL)


def negated(g: GraphBuilder, hide: Value) -> Value:
    node = g.made_by(hide := _plain(g, hide), Op)
    if node and node.op.name == "cast" and (keep := _complement_of(g, node.inputs[0])) is not None:
        return keep
    if node and node.op.name == "equal" and uniform(g, node.inputs[1]) == 0:
        return g.cast(node.inputs[0], BOOL)
    return node.inputs[0] if node and node.op.name == "logical_not" else g(LogicalNot(), hide)


def is_causal(g: GraphBuilder, keep: Value, queries: Size, keys: Size) -> bool:
    """Whether it keeps exactly the keys up to each query's own position, at every size."""
    return keep.shape[-2:] == (queries, keys) and _triangle(g, keep) == 1


def _triangle(g: GraphBuilder, value: Value) -> int:
    """1 if it is nonzero on and below the diagonal alone, -1 if above it alone, else 0."""
    if value.rank < 2 or not g.is_fixed(value):
        return 0
    if (array := concrete(g, value)) is not None:
        lower = np.tri(array.shape[-2], array.shape[-1]) > 0
        return 1 if ((array != 0) == lower).all() else -1 if ((array != 0) != lower).all() else 0
    if found := condition(g, value):
        leading = (0,) * (value.rank - 2)
        return {Ramp((*leading, 1, -1), 0): 1, Ramp((*leading, -1, 1), -1): -1}.get(found, 0)
    if (node := g.producer(value)) is None or not node.inputs:
        return 0
    op, x = node.op, node.inputs[0]
    if isinstance(op, Slice) and op.step == 1 and (op.start == 0 or op.axis < value.rank - 2):
        return _triangle(g, x)
    if x.shape[-2:] != value.shape[-2:]:  # one row of a triangle, repeated, is no triangle
        return 0
    if op.name in ("reshape", "expand") or (op.name == "cast" and BOOL in (x.dtype, value.dtype)):
        return _triangle(g, x)
    if op.name == "logical_not" or (op.name == "equal" and uniform(g, node.inputs[1]) == 0):
        return -_triangle(g, x)
    if op.name == "not_equal" and uniform(g, node.inputs[1]) == 0:
        return _triangle(g, x)
    if op.name == "where" and None not in (numbers := [uniform(g, operand) for operand in node.inputs[1:]]):
        return (bool(numbers[0]) - bool(numbers[1])) * _triangle(g, x)
    return 0
