"""Reads an attention mask as the conditions that a key must meet."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ...dims import Size
from ...dtypes import BOOL
from ...ir import Value
from ...ops import Cast, Expand, LogicalNot, Op, Reshape, Slice, Sub
from ..translate.draft import Draft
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


def read_mask(d: Draft, value: Value) -> Mask | None:
    """None for a bias that does more than hide keys."""
    value = _plain(d, value)
    node = d.made_by(value, Op)
    name = node.op.name if node else ""
    if name == ("logical_and" if value.dtype is BOOL else "add"):
        first, second = (read_mask(d, operand) for operand in node.inputs)
        return first and second and first & second
    if value.dtype is BOOL:
        return Mask((value,))
    if (array := concrete(d, value)) is not None:
        mildest = float(array.max(where=array != 0, initial=-math.inf))
        return Mask((d.constant(array == 0),), mildest) if mildest <= HIDES else None
    if name == "where":
        return _chosen(d, *node.inputs)
    if name == "mul":
        for flags, factor in (node.inputs, node.inputs[::-1]):
            fill = uniform(d, factor)
            if fill is not None and -math.inf < fill <= HIDES and (keep := _complement_of(d, flags)) is not None:
                return _hiding_with(d, fill, keep)
    if name == "reshape" and (inner := read_mask(d, node.inputs[0])):
        whole = [d.reshape(d.expand(keep, *node.inputs[0].shape), *value.shape) for keep in inner.keeps]
        return Mask(tuple(whole), inner.fill)
    return None


def _chosen(d: Draft, flags: Value, first: Value, second: Value) -> Mask | None:
    cast = d.made_by(flags, Cast)
    for keeps, other, fill in ((True, first, uniform(d, second)), (False, second, uniform(d, first))):
        if fill is not None and fill <= HIDES:
            # An older idiom leaves `1 - mask` where that is false, and so zero.
            is_zero = uniform(d, other) == 0 or (not keeps and cast and cast.inputs[0] is other)
            own = _hiding_with(d, fill, flags if keeps else negated(d, flags))
            rest = Mask(()) if is_zero else read_mask(d, other)
            return own and rest and own & rest
    return None


def _hiding_with(d: Draft, fill: float, keep: Value) -> Mask | None:
    return (mask := read_mask(d, keep)) and mask & Mask((), fill)


def _plain(d: Draft, value: Value) -> Value:
    """Without what broadcasting does anyway."""
    while (node := d.made_by(value, Expand, Reshape)) and (node.op.name == "expand" or only_adds_leading_axes(node)):
        value = node.inputs[0]
    return value


def _complement_of(d: Draft, value: Value) -> Value | None:
    """`mask` as bool, if the value is `1 - mask` and the mask was cast from bool or from integers."""
    if not (node := d.made_by(_plain(d, value), Sub)) or uniform(d, node.inputs[0]) != 1:
        return None
    flags = source = node.inputs[1]
    while moved := d.made_by(source, Reshape, Expand):
        source = moved.inputs[0]
    cast = d.made_by(source, Cast)
    if not cast or cast.inputs[0].dtype.is_float:
        return None
    return d.cast(cast.inputs[0] if source is flags else flags, BOOL)


def negated(d: Draft, hide: Value) -> Value:
    node = d.made_by(hide := _plain(d, hide), Op)
    if node and node.op.name == "cast" and (keep := _complement_of(d, node.inputs[0])) is not None:
        return keep
    if node and node.op.name == "equal" and uniform(d, node.inputs[1]) == 0:
        return d.cast(node.inputs[0], BOOL)
    return node.inputs[0] if node and node.op.name == "logical_not" else d(LogicalNot(), hide)


def is_causal(d: Draft, keep: Value, queries: Size, keys: Size) -> bool:
    """Whether it keeps exactly the keys up to each query's own position, at every size."""
    return keep.shape[-2:] == (queries, keys) and _triangle(d, keep) == 1


def _triangle(d: Draft, value: Value) -> int:
    """1 if it is nonzero on and below the diagonal alone, -1 if above it alone, else 0."""
    if value.rank < 2 or not d.is_fixed(value):
        return 0
    if (array := concrete(d, value)) is not None:
        lower = np.tri(array.shape[-2], array.shape[-1]) > 0
        return 1 if ((array != 0) == lower).all() else -1 if ((array != 0) != lower).all() else 0
    if found := condition(d, value):
        leading = (0,) * (value.rank - 2)
        return {Ramp((*leading, 1, -1), 0): 1, Ramp((*leading, -1, 1), -1): -1}.get(found, 0)
    if (node := d.producer(value)) is None or not node.inputs:
        return 0
    op, x = node.op, node.inputs[0]
    if isinstance(op, Slice) and op.step == 1 and (op.start == 0 or op.axis < value.rank - 2):
        return _triangle(d, x)
    if x.shape[-2:] != value.shape[-2:]:  # one row of a triangle, repeated, is no triangle
        return 0
    if op.name in ("reshape", "expand") or (op.name == "cast" and BOOL in (x.dtype, value.dtype)):
        return _triangle(d, x)
    if op.name == "logical_not" or (op.name == "equal" and uniform(d, node.inputs[1]) == 0):
        return -_triangle(d, x)
    if op.name == "not_equal" and uniform(d, node.inputs[1]) == 0:
        return _triangle(d, x)
    if op.name == "where" and None not in (numbers := [uniform(d, operand) for operand in node.inputs[1:]]):
        return (bool(numbers[0]) - bool(numbers[1])) * _triangle(d, x)
    return 0
