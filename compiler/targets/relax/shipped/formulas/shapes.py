"""Arithmetic on sizes and indices, each of which is a Python integer or a symbolic expression."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import tvm
from tvm import tirx

Expr: TypeAlias = Any
"""A TIR expression, or a Python number where the value is known."""
Shape: TypeAlias = tuple[Expr, ...]
Index: TypeAlias = Sequence[Expr]


def as_index(value: Expr) -> Expr:
    return tirx.IntImm("int64", value) if isinstance(value, int) else value


def simplify(size: Expr) -> Expr:
    """The canonical form of a size, which is an `int` if no free dim is left in it."""
    if isinstance(size, int):
        return size
    simple = tvm.sym.Analyzer().simplify(size)
    return int(simple) if isinstance(simple, tirx.IntImm) else simple


def is_known(*sizes: Expr) -> bool:
    return all(isinstance(size, int) for size in sizes)


def equals(size: Expr, number: int) -> bool:
    return isinstance(size, int) and size == number


def is_multiple(size: Expr, factor: int) -> bool:
    return factor == 1 or (isinstance(size, int) and size % factor == 0)


def smaller(a: Expr, b: Expr) -> Expr:
    return min(a, b) if is_known(a, b) else tirx.min(a, b)


def larger(a: Expr, b: Expr) -> Expr:
    return max(a, b) if is_known(a, b) else tirx.max(a, b)


def clamped(position: Expr, size: Expr) -> Expr:
    """The nearest position that an axis of this size has."""
    return larger(smaller(position, size - 1), 0)


def ceil_div(a: Expr, b: Expr) -> Expr:
    return (a + (b - 1)) // b


def round_up(a: Expr, multiple: int) -> Expr:
    return ceil_div(a, multiple) * multiple


def product(sizes: Sequence[Expr]) -> Expr:
    return math.prod(sizes)


def ravel(index: Index, shape: Shape) -> Expr:
    """The offset of an element in a row-major array."""
    offset = 0
    for position, size in zip(index, shape, strict=True):
        offset = offset * size + position
    return offset


def unravel(offset: Expr, shape: Shape) -> list[Expr]:
    """The index of the element at an offset in a row-major array."""
    index = []
    for size in reversed(shape[1:]):
        # Offsets are never negative, so truncating division, which is cheaper, will do.
        divisor = larger(size, 1)
        index.append(offset % divisor if is_known(offset, size) else tirx.truncmod(offset, divisor))
        offset = offset // divisor if is_known(offset, size) else tirx.truncdiv(offset, divisor)
    return [offset, *reversed(index)] if shape else []


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    aligned = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(next((size for size in sizes if not equals(size, 1)), 1) for sizes in zip(*aligned, strict=True))


def broadcast_index(index: Index, shape: Shape) -> list[Expr]:
    """Where an operand of this shape is read to make the element at `index` of a broadcast result."""
    trailing = index[len(index) - len(shape) :]
    return [0 if equals(size, 1) else position for position, size in zip(trailing, shape, strict=True)]


def replaced(items: Sequence[Expr], axis: int, item: Expr) -> Shape:
    return (*items[:axis], item, *items[axis + 1 :])
