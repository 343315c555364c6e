"""The quantised products of the chosen experts, by GroupedMatmul."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ..... import dims, ops
from .....dtypes import BF16, F16, F32, I64
from .....ir import TensorType, Value
from ...lowering import HALF, Lowering, Rule, only
from ...sorted_rows import (
    MAX_EXPERTS,
    SortedDynamicLinear,
    SortedLinear,
    SortedWeightOnlyLinear,
    SortQuantized,
    SortRows,
    is_grouped,
    on_its_own_sorting,
)
from ..experts import by_every_expert, flat, grouped_matmul
from ..float32 import joined, parts
from ..int8 import from_int8, to_int8
from ..movement import take
from ..products import linear
from .linears import as_offset, need_half_result, widened_weight

_GROUPS_FIRST = ops.Transpose(perm=(2, 0, 1, 3))


def lower_sort_quantized(b: Lowering, op: SortQuantized, q: Value, scale: Value, ids: Value) -> tuple[Value, ...]:
    """MoeInitRouting has no int8, and two sortings may differ. So a row goes as floats, and carries its scale along."""
    width = q.shape[-1]
    terms = parts(b, b.reshape(scale, *scale.shape, 1))
    both = b(ops.Concat(axis=-1), from_int8(b, q, BF16), b(ops.Concat(axis=-1), *terms))
    rows, places, totals = b.apply(SortRows(experts=op.experts), both, ids)
    scale = joined(b, [b.narrow(rows, 2, width + place, 1) for place in range(len(terms))])
    return to_int8(b, b.narrow(rows, 2, 0, width)), scale, places, totals


def _with_bias(b: Lowering, y: Value, totals: Value, bias: Sequence[Value]) -> Value:
    """Each row's own bias is a float product with a column of ones."""
    if not bias:
        return y
    ones = b.full((y.shape[0], 1, 1), 1, y.dtype, "ones")
    return b(ops.Add(), y, grouped_matmul(b, ones, b.reshape(bias[0], *bias[0].shape, 1), totals))


def lower_sorted_dynamic_linear(
    b: Lowering, op: SortedDynamicLinear, q: Value, token_scale: Value, weight: Value, scale: Value, *rest: Value
) -> Value:
    """The kernel's own bias is an int32, so it is not used."""
    totals, *bias = rest
    factors = b.converted(scale, BF16 if op.dtype is BF16 else F32), b.reshape(token_scale, -1)
    y = grouped_matmul(b, q, weight, totals, dtype=op.dtype, kind="W8A8_TOKEN", factors=factors)
    return _with_bias(b, y, totals, bias)


def lower_sorted_weight_only_linear(
    b: Lowering, op: SortedWeightOnlyLinear, x: Value, weight: Value, scale: Value, zero: Value, *rest: Value
) -> Value:
    totals, *bias = rest
    groups, kind = scale.shape[2], f"W{op.bits}A16_CHANNEL"
    if weight.shape[2] % groups != 0:  # a group ends in the middle of a byte
        return b(SortedLinear(), x, widened_weight(b, op.bits, weight, scale, zero, x.dtype), totals, *bias)
    factors = b.converted(scale, x.dtype), as_offset(b, zero, x.dtype)
    if groups != 1:
        return _with_bias(b, _by_groups(b, kind, flat(b, x), weight, factors, totals), totals, bias)
    factors_by_channel = [b.reshape(each, *scale.shape[:2]) for each in factors]
    return grouped_matmul(b, x, weight, totals, *bias, kind=kind, factors=factors_by_channel)


def _by_groups(b: Lowering, kind: str, x: Value, weight: Value, factors: Sequence[Value], totals: Value) -> Value:
    """The kernel has zero points only by channel. So each group of each expert is an expert of its own.

    To subtract the zero points' share from a symmetric product would lose the small results beside a large activation.
    """
    experts, columns, groups = dims.concrete(factors[0].shape, {})
    height = x.shape[0]
    count = max(n for n in range(1, MAX_EXPERTS // experts + 1) if groups % n == 0)  # the groups in one kernel
    rows = b.transpose(b.reshape(x, height, groups, x.shape[1] // groups), 1, 0, 2)
    stacked = [b.prepared(_GROUPS_FIRST, b.reshape(each, experts, columns, groups, -1)) for each in (weight, *factors)]
    starts = b.host("starts", "integer_range", TensorType(I64, (count,)), start=0, step=height, count=count)
    totals = b.reshape(b(ops.Add(), b.reshape(starts, count, 1), totals), count * experts)
    ones, sums = b.full((1, count), 1, x.dtype, "ones"), []
    for start in range(0, groups, count):
        own = (
            stacked
            if count == groups
            else [b.prepared(ops.Slice(axis=0, start=start, stop=start + count), w) for w in stacked]
        )
        matrices = b.reshape(own[0], count * experts, columns, -1)
        by_channel = [b.reshape(each, count * experts, columns) for each in own[1:]]
        y = grouped_matmul(b, b.narrow(rows, 0, start, count), matrices, totals, kind=kind, factors=by_channel)
        sums.append(linear(b, ones, b.reshape(y, count, height * columns), transposed=False))
    total = sums[0] if len(sums) == 1 else functools.reduce(functools.partial(b, ops.Add()), map(b.widen, sums))
    return b.reshape(b.cast(total, x.dtype), height, columns)


def lower_expert_weight_only_linear(b: Lowering, op: ops.ExpertWeightOnlyLinear, *operands: Value) -> Value:
    if b.has("GroupedMatmul") and is_grouped(op, operands):
        return on_its_own_sorting(b, op, operands)
    x, weight, scale, zero, *rest = operands
    return b(ops.ExpertLinear(), x, widened_weight(b, op.bits, weight, scale, zero, x.dtype), *rest)


def lower_expert_dynamic_linear(b: Lowering, op: ops.ExpertDynamicLinear, *operands: Value) -> Value:
    """Beyond GroupedMatmul's limits, each choice gets a copy of its matrix, and the scales are applied in float32."""
    need_half_result(b, op.dtype)
    q, token_scale, weight, scale, ids, *bias = operands
    if not b.has("GroupedMatmul"):
        one, factors = ops.DynamicLinear(dtype=op.dtype), (weight, scale, *bias)
        return by_every_expert(b, q, weight, ids, lambda stacked: b(one, q, token_scale, *map(stacked, factors)))
    if is_grouped(op, operands):
        return on_its_own_sorting(b, op, operands)
    step = b.full((1,), 1 / 128, F16, "step")  # it is exact, and keeps a float16 sum from overflowing
    sums = b(ops.ExpertLinear(), *(from_int8(b, each, op.dtype, step) for each in (q, weight)), ids)
    y = b(ops.Mul(), b(ops.Mul(), b.widen(sums), 128**2), take(b, scale, ids, 0))
    y = b(ops.Mul(), y, b.reshape(token_scale, *(*token_scale.shape, 1, 1)[:3]))
    return b.cast(b(ops.Add(), y, b.widen(take(b, bias[0], ids, 0))) if bias else y, op.dtype)


RULES: dict[type[ops.Op], Rule] = {
    ops.ExpertDynamicLinear: lower_expert_dynamic_linear,
    ops.ExpertWeightOnlyLinear: only(HALF, lower_expert_weight_only_linear, "matrix product"),
    SortQuantized: lower_sort_quantized,
    SortedDynamicLinear: lower_sorted_dynamic_linear,
    SortedWeightOnlyLinear: lower_sorted_weight_only_linear,
}
