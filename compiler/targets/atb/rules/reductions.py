"""Reductions and softmaxes, each along a last axis.

A sum is a Linear with a constant row, since Reduce does not say how wide its accumulator is. A maximum is a Sort
that keeps one element, since Reduce has none for float16. An interface without those compares the elements instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .... import dims, ops
from ....dtypes import F32, I32, I64
from ....ir import TensorType, Value
from ..lowering import FLOAT, HALF, Lowering, Rule, only
from .float32 import sum_in_parts
from .products import linear
from .ranking import largest_by_comparing


def as_rows(b: Lowering, x: Value, axes: Sequence[int]) -> Value:
    """A matrix with one row for each result."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    return b.reshape(
        b.transpose(x, *kept, *axes), *(dims.product(x.shape[axis] for axis in group) for group in (kept, axes))
    )


def largest(b: Lowering, x: Value, count: int = 1) -> tuple[Value, ...]:
    """That many of the largest elements along the last axis, largest first, and their int32 positions."""
    b.need("maximum along an axis", x, FLOAT)
    if not b.has("Sort"):
        return largest_by_comparing(b, x, count)
    kept = x.type.with_axis(-1, count)
    return b.kernels("Sort", {"num": [count]}, [x], [kept, TensorType(I32, kept.shape)])


def _swap_with_last(x: Value, axis: int) -> list[int]:
    """The permutation that makes the axis the last one. It is its own inverse."""
    perm = list(range(x.rank))
    perm[axis], perm[-1] = perm[-1], perm[axis]
    return perm


def mean_of_last_axis(b: Lowering, x: Value, shape: dims.Shape, kind: str, **params: Any) -> Value:
    """Sums over the last axis, in `shape`, divided by that kind of float32 table.

    The terms are scaled by a power of two, which is exact, so that no sum overflows. The table is scaled alike.
    """
    terms = x.shape[-1]
    row = b.host("share", "share_row", x.type.with_shape(1, terms), terms=terms)
    divisors = b.host("counts", kind, TensorType(F32, shape[-1:]), terms=terms, **params)
    return b.cast(b(ops.Div(), b.widen(b.reshape(linear(b, x, row), *shape)), divisors), x.dtype)


def lower_sum(b: Lowering, op: ops.Sum, x: Value) -> Value:
    if x.dtype is F32:
        return sum_in_parts(b, x, op.reduced)
    rows = as_rows(b, x, op.reduced)
    return linear(b, rows, b.full((1, rows.shape[1]), 1, x.dtype, "ones"))


def lower_mean(b: Lowering, op: ops.Mean, x: Value) -> Value:
    if x.dtype is F32:
        terms = dims.product(x.shape[axis] for axis in op.reduced)
        count = b.host("count", "tensor", x.type.with_shape(1), values=(terms,))
        return b(ops.Div(), sum_in_parts(b, x, op.reduced), count)
    rows = as_rows(b, x, op.reduced)
    return mean_of_last_axis(b, rows, (rows.shape[0], 1), "mean_divisor")


def lower_max(b: Lowering, op: ops.Max, x: Value) -> Value:
    rows = as_rows(b, x, op.reduced)
    if x.dtype.is_float:
        return largest(b, rows)[0]
    if not b.has("Reduce"):
        return largest_by_comparing(b, rows, 1)[0]
    return b.kernel("Reduce", {"reduceType": "REDUCE_MAX", "axis": [1]}, [rows], rows.type.with_shape(rows.shape[0]))


def lower_topk(b: Lowering, op: ops.TopK, x: Value) -> tuple[Value, Value]:
    perm = _swap_with_last(x, op.axis)
    values, positions = (b.transpose(y, *perm) for y in largest(b, b.transpose(x, *perm), op.k))
    return values, b.cast(positions, I64)


def lower_log_softmax(b: Lowering, op: ops.LogSoftmax, x: Value) -> Value:
    """The largest probability is 1 over the sum of the shifted exponentials, so no logarithm underflows."""
    perm = _swap_with_last(x, op.axis)
    wide = b.widen(b.transpose(x, *perm))
    shifted = b(ops.Sub(), wide, largest(b, wide)[0])
    result = b(ops.Add(), shifted, b(ops.Log(), largest(b, b(ops.Softmax(), wide))[0]))
    return b.transpose(b.cast(result, x.dtype), *perm)


RULES: dict[type[ops.Op], Rule] = {
    ops.Sum: only(FLOAT, lower_sum),
    ops.Mean: only(FLOAT, lower_mean),
    ops.Max: only((*FLOAT, I32), lower_max),
    ops.Argmax: lambda b, op, x: b.cast(largest(b, as_rows(b, x, [op.axis]))[1], I64),
    ops.TopK: only(FLOAT, lower_topk),
    ops.Cumsum: only(HALF, lambda b, op, x: op.by_masked_sums(b, x)),
    ops.Softmax: only(FLOAT, lambda b, op, x: b.kernel("Softmax", {"axes": [op.axis]}, [x], x.type)),
    ops.LogSoftmax: only(FLOAT, lower_log_softmax),
}
