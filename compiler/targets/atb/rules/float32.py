"""float32 from the kernels that take only half precision. Half of a float32 is the exact sum of three bfloat16."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .... import dims, ops
from ....dtypes import BF16, F32
from ....ir import Value, literal
from ..lowering import Lowering


def parts(b: Lowering, x: Value) -> list[Value]:
    """The three terms of `x / 2`, largest first. `x` itself could overflow when it is rounded."""
    if x.is_literal:
        rest, found = x.data / 2, []
        for _ in range(3):
            found.append(literal(rest, BF16))
            rest = rest - found[-1].data if math.isfinite(rest) else 0.0
        return found
    half = b(ops.Mul(), x, 0.5)
    first = b.cast(half, BF16)
    second = b.cast(remainder := b(ops.Sub(), half, b.widen(first)), BF16)
    return [first, second, b.cast(b(ops.Sub(), remainder, b.widen(second)), BF16)]


def without_nan(b: Lowering, terms: Sequence[Value]) -> list[Value]:
    """An infinity leaves NaN in the later terms. A NaN of the whole stays in the first."""
    if terms[0].is_literal:
        return list(terms)
    is_number = b(ops.Equal(), terms[1], terms[1])
    return [terms[0], *(b(ops.Where(), is_number, term, 0) for term in terms[1:])]


def joined(b: Lowering, terms: Sequence[Value]) -> Value:
    first, second, third = map(b.widen, terms)
    return b(ops.Mul(), b(ops.Add(), b(ops.Add(), first, second), third), 2)


def moved_in_parts(b: Lowering, op: ops.Op, *operands: Value) -> Value:
    """For an op that only moves or selects elements."""
    split = [without_nan(b, parts(b, x)) if x.dtype is F32 else [x] * 3 for x in operands]
    return joined(b, [b(op, *alike) for alike in zip(*split, strict=True)])


def sum_in_parts(b: Lowering, x: Value, axes: Sequence[int]) -> Value:
    """Linear adds in float32 and rounds the total. Adding again, less the totals so far, gives what was lost."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    height = dims.product(x.shape[axis] for axis in kept)
    columns = [b.reshape(b.transpose(each, *kept, *axes), height, -1) for each in without_nan(b, parts(b, x))]
    rows, totals = b(ops.Concat(axis=1), *columns), list[Value]()
    for _ in range(3):
        rows = b(ops.Concat(axis=1), rows, b(ops.Neg(), totals[-1])) if totals else rows
        totals.append(b(ops.Sum(axes=(1,), keepdims=True), rows))
    return joined(b, without_nan(b, totals))
