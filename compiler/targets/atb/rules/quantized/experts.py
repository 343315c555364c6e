"""The quantised products of the chosen experts, by GroupedMatmul."""

from __future__ import annotations

from ..... import ops
from .....dtypes import BF16, F16, F32
from .....ir import Value
from ...lowering import HALF, Lowering, Rule, only
from ...sorted_rows import (
    SortedDynamicLinear,
    SortedLinear,
    SortedWeightOnlyLinear,
    SortQuantized,
    SortRows,
    is_grouped,
    on_its_own_sorting,
)
from ..experts import flat, grouped_matmul
from ..float32 import joined, parts
from ..int8 import from_int8, to_int8
from ..movement import take
from .linears import GROUP_MULTIPLE, as_offset, need_half_result, widened_weight


def lower_sort_quantized(b: Lowering, op: SortQuantized, q: Value, scale: Value, ids: Value) -> tuple[Value, ...]:
    """MoeInitRouting has no int8, and two sortings may differ. So a row goes as floats, and carries its scale along."""
    width = q.shape[-1]
    terms = parts(b, b.reshape(scale, *scale.shape, 1))
    both = b(ops.Concat(axis=-1), from_int8(b, q, BF16), b(ops.Concat(axis=-1), *terms))
    rows, places, totals = b.apply(SortRows(experts=op.experts), both, ids)
    scale = joined(b, [b.narrow(rows, 2, width + place, 1) for place in range(len(terms))])
    return to_int8(b, b.narrow(rows, 2, 0, width)), scale, places, totals


def lower_sorted_dynamic_linear(
    b: Lowering, op: SortedDynamicLinear, q: Value, token_scale: Value, weight: Value, scale: Value, *rest: Value
) -> Value:
    """The kernel's own bias is an int32. A float bias is a product of its own, with a column of ones."""
    totals, *bias = rest
    factors = b.converted(scale, BF16 if op.dtype is BF16 else F32), b.reshape(token_scale, -1)
    y = grouped_matmul(b, q, weight, totals, dtype=op.dtype, kind="W8A8_TOKEN", factors=factors)
    if not bias:
        return y
    ones = b.full((*q.shape[:2], 1), 1, op.dtype, "ones")
    return b(ops.Add(), y, grouped_matmul(b, ones, b.reshape(bias[0], *scale.shape, 1), totals))


def lower_sorted_weight_only_linear(
    b: Lowering, op: SortedWeightOnlyLinear, x: Value, weight: Value, scale: Value, zero: Value, *rest: Value
) -> Value:
    """The kernel has groups only for 4 bits, and only without zero points.

    What the zero points take away is then a small float product, of the sums of each row's groups.
    """
    totals, *bias = rest
    (experts, columns, groups), kind = scale.shape, f"W{op.bits}A16_CHANNEL"
    size = x.shape[-1] // groups
    if groups != 1 and (op.bits == 8 or size % GROUP_MULTIPLE != 0):
        return b(SortedLinear(), x, widened_weight(b, op.bits, weight, scale, zero, x.dtype), totals, *bias)
    scale, offset = b.converted(scale, x.dtype), as_offset(b, zero, x.dtype)
    if groups == 1:
        factors = [b.reshape(each, experts, columns) for each in (scale, offset)]
        return grouped_matmul(b, x, weight, totals, *bias, kind=kind, factors=factors)
    by_group = b.prepared(ops.Transpose(perm=(0, 2, 1)), scale)
    y = grouped_matmul(b, x, weight, totals, kind=kind, factors=(by_group, b.full(by_group.shape, 0, x.dtype, "zeros")))
    sums = b.reshape(b(ops.Sum(axes=(2,)), b.reshape(flat(b, x), -1, groups, size)), *x.shape[:2], groups)
    return b(ops.Add(), y, grouped_matmul(b, sums, b.prepared(ops.Mul(), offset, scale), totals, *bias))


def lower_expert_weight_only_linear(b: Lowering, op: ops.ExpertWeightOnlyLinear, *operands: Value) -> Value:
    if is_grouped(op, operands):
        return on_its_own_sorting(b, op, operands)
    x, weight, scale, zero, *rest = operands
    return b(ops.ExpertLinear(), x, widened_weight(b, op.bits, weight, scale, zero, x.dtype), *rest)


def lower_expert_dynamic_linear(b: Lowering, op: ops.ExpertDynamicLinear, *operands: Value) -> Value:
    """Beyond GroupedMatmul's limits, each choice gets a copy of its matrix, and the scales are applied in float32."""
    need_half_result(b, op.dtype)
    if is_grouped(op, operands):
        return on_its_own_sorting(b, op, operands)
    q, token_scale, weight, scale, ids, *bias = operands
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
