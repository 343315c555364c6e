"""What several formats have as one op, and a spec writes in parts.

An elementwise function is given `emit`, which adds one node to operands of the importer's own kind.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from ... import ops
from ...dims import Size
from ...dtypes import I64
from ...ir import Value
from ...ops.contract.checks import fixed
from .builder import GraphBuilder

Operand = TypeVar("Operand")
_TIES_NOTE = "Among equal elements, the spec's topk may pick different ones. The original model picks the first."


def log1p(emit: Callable[..., Operand], x: Operand) -> Operand:
    """Results near 0 keep their digits, since the quotient makes up for what was lost in `1 + x`."""
    total = emit(ops.Add(), x, 1)
    kept = emit(ops.Sub(), total, 1)
    corrected = emit(ops.Mul(), emit(ops.Log(), total), emit(ops.Div(), x, kept))
    as_it_is = emit(ops.LogicalOr(), emit(ops.Equal(), kept, 0), emit(ops.Equal(), kept, math.inf))
    return emit(ops.Where(), as_it_is, x, corrected)


def expm1(emit: Callable[..., Operand], x: Operand) -> Operand:
    return emit(ops.Mul(), emit(ops.Tanh(), emit(ops.Div(), x, 2)), emit(ops.Add(), emit(ops.Exp(), x), 1))


def reciprocal(emit: Callable[..., Operand], x: Operand) -> Operand:
    return emit(ops.Div(), 1, x)


def tan(emit: Callable[..., Operand], x: Operand) -> Operand:
    return emit(ops.Div(), emit(ops.Sin(), x), emit(ops.Cos(), x))


def is_nan(emit: Callable[..., Operand], x: Operand) -> Operand:
    return emit(ops.NotEqual(), x, x)


def is_inf(emit: Callable[..., Operand], x: Operand) -> Operand:
    return emit(ops.Equal(), emit(ops.Abs(), x), math.inf)


def cumsum(g: GraphBuilder, x: Value, axis: int, *, exclusive: bool, reverse: bool) -> Value:
    step = -1 if reverse else 1
    x = g.slice(x, axis, step=step)
    if exclusive:
        x = g.slice(g(ops.Pad(pads=tuple((int(each == axis), 0) for each in range(x.rank))), x), axis, stop=-1)
    return g.slice(g(ops.Cumsum(axis=axis), x), axis, step=step)


def product(g: GraphBuilder, x: Value, axis: int) -> Value:
    """Over that axis, which is dropped. A spec has no such reduction, so halves are multiplied until one is left."""
    while (size := fixed(x.shape[axis], "x", "the axis of a product")) > 1:
        half = size // 2
        pairs = g(ops.Mul(), g.slice(x, axis, 0, half), g.slice(x, axis, half, 2 * half))
        x = g(ops.Concat(axis=axis), pairs, g.slice(x, axis, 2 * half)) if size % 2 else pairs
    return g.squeeze(x, axis) if size else g.full(1, x.dtype, *x.shape[:axis], *x.shape[axis + 1 :])


def cosh(emit: Callable[..., Operand], x: Operand) -> Operand:
    root = emit(ops.Exp(), emit(ops.Mul(), emit(ops.Abs(), x), 0.5))  # exp(x) itself overflows before the result does
    half = emit(ops.Mul(), emit(ops.Mul(), root, 0.5), root)
    return emit(ops.Add(), half, emit(ops.Div(), 0.25, half))


def sinh(emit: Callable[..., Operand], x: Operand) -> Operand:
    """A difference of exponentials would cancel near 0."""
    return emit(ops.Mul(), emit(ops.Tanh(), x), cosh(emit, x))


def statistics(g: GraphBuilder, x: Value, axes: Sequence[int], eps: float) -> tuple[Value, Value, Value]:
    """The mean over those axes, `x - mean`, and `1 / sqrt(variance + eps)`."""
    average = ops.Mean(axes=tuple(axes), keepdims=True)
    centred = g(ops.Sub(), x, mean := g(average, x))
    return mean, centred, g(ops.Rsqrt(), g(ops.Add(), g(average, g(ops.Mul(), centred, centred)), eps))


def windows(g: GraphBuilder, x: Value, axis: int, span: Size, stride: int, dilation: int = 1) -> Value:
    """That axis as two: the windows, and the elements of each."""
    starts = g(ops.Arange(stop=x.shape[axis] - span + 1, step=stride))
    places = g(ops.Add(), g.unsqueeze(starts, 1), g(ops.Arange(stop=span, step=dilation)))
    return g(ops.Gather(axis=axis), x, places)


def depth_to_space(g: GraphBuilder, x: Value, block: int, *, depth_first: bool = False) -> Value:
    """Each pixel's channels become a block. They are `[block, block, depth]`, or `[depth, block, block]`."""
    batch, channels, height, width = x.shape
    depth = channels // block**2
    apart = g.reshape(x, batch, *((depth, block, block) if depth_first else (block, block, depth)), height, width)
    spread = g.transpose(apart, *((0, 1, 4, 2, 5, 3) if depth_first else (0, 3, 4, 1, 5, 2)))
    return g.reshape(spread, batch, depth, height * block, width * block)


def space_to_depth(g: GraphBuilder, x: Value, block: int, *, depth_first: bool = False) -> Value:
    batch, channels, height, width = x.shape
    apart = g.reshape(x, batch, channels, height // block, block, width // block, block)
    stacked = g.transpose(apart, *((0, 1, 3, 5, 2, 4) if depth_first else (0, 3, 5, 1, 2, 4)))
    return g.reshape(stacked, batch, channels * block**2, *stacked.shape[4:])


def top_k(g: GraphBuilder, x: Value, k: int, axis: int, *, largest: bool, first_wins: bool) -> tuple[Value, Value]:
    """The `k` largest or smallest elements, best first, and their positions. NaN counts as the largest.

    With `first_wins` the source takes equal elements in order. Integers, which are often equal, then do so here too.
    """
    op, ranked = ops.TopK(k=k, axis=axis), x
    if not largest and x.dtype.is_float:
        ranked = g(ops.Where(), is_nan(g, x), -math.inf, g(ops.Neg(), x))
    elif not largest:
        ranked = g(ops.Sub(), -1, x)  # the lowest integer has no negative
    best, indices = g.apply(op, ranked)
    if first_wins and x.dtype.is_float:
        g.note(_TIES_NOTE)
    elif first_wins:
        # An element's key is how many of the best it reaches, and then how early it stands. No two keys are equal.
        axis, size = axis % x.rank, x.shape[axis]
        reaches = g(ops.GreaterEqual(), g.unsqueeze(ranked, axis), g.unsqueeze(best, axis + 1))
        level = g(ops.Mul(), g(ops.Sum(axes=(axis,)), g.cast(reaches, I64)), g.constant(size, I64))
        _, indices = g.apply(op, g(ops.Sub(), level, g.positions(size, x.rank - 1 - axis)))
    return best if largest else g(ops.TakeAlong(axis=axis), x, indices), indices
