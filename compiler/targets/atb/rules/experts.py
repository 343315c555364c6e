"""The products of the chosen experts and their sum: MoeInitRouting, GroupedMatmul and MoeTokenUnpermute."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .... import dims, ops
from ....dtypes import BF16, I32, I64, DType
from ....ir import TensorType, Value
from ..lowering import HALF, Lowering, Rule, only
from ..ops import Param
from ..sorted_rows import RestoreRows, SortedLinear, SortedSum, SortRows, is_grouped, on_its_own_sorting
from .movement import positions, take
from .products import linear
from .ranking import from_each_row, place_of_true
from .routing import widened_once


def flat(b: Lowering, rows: Value) -> Value:
    """With one axis for all the choices."""
    return b.reshape(rows, dims.product(rows.shape[:2]), dims.product(rows.shape[2:]))


def lower_sort_rows(b: Lowering, op: SortRows, x: Value, ids: Value) -> tuple[Value, ...]:
    """An `x` with a row for each choice is taken as so many tokens of one choice."""
    count, ids = ids.type.numel, b.cast(ids, I32)
    if x.rank == 3:
        x, ids = flat(b, x), b.reshape(ids, count, 1)
    results = [x.type.with_axis(0, count), TensorType(I32, (count,)), TensorType(I32, (op.experts,))]
    params = {"topkNum": ids.shape[1], "expertNum": op.experts}
    rows, places, totals = b.kernels("MoeInitRouting", params, [x, ids], results)
    return rows, places, b.cast(totals, I64)


def grouped_matmul(
    b: Lowering,
    x: Value,
    weight: Value,
    totals: Value,
    *bias: Value,
    dtype: DType | None = None,
    kind: str | None = None,
    factors: Sequence[Value] = (),
) -> Value:
    """A matrix with a row for each choice. A quantised `kind` has two `factors`, and int8 rows need a `dtype`."""
    rows, dtype = flat(b, x), dtype or x.dtype
    params: dict[str, Param] = {"transposeB": True, "hasBias": bool(bias), **({"quantType": kind} if kind else {})}
    if dtype is BF16:
        params["outDataType"] = "ACL_BF16"
        bias = tuple(widened_once(b, each) for each in bias)
    result = TensorType(dtype, (rows.shape[0], weight.shape[1]))
    return b.kernel("GroupedMatmul", params, [rows, weight, *bias, *factors, totals], result)


def lower_sorted_sum(b: Lowering, op: SortedSum, rows: Value, places: Value, weights: Value) -> Value:
    result = op.infer(rows.type, places.type, weights.type)
    return b.kernel("MoeTokenUnpermute", {}, [flat(b, rows), places, weights], result)


def by_every_expert(b: Lowering, x: Value, weight: Value, ids: Value, product: Callable[..., Value]) -> Value:
    """Without GroupedMatmul: all experts multiply each row as one matrix, and the chosen results are kept.

    `product` takes a function that stacks the experts of a tensor.
    """
    rows, (experts, columns) = dims.product(x.shape[:-1]), weight.shape[:2]
    every = product(lambda each: b.reshape(each, experts * columns, *each.shape[2:]))
    return from_each_row(b, b.reshape(every, rows, experts, columns), b.reshape(ids, rows, ids.type.numel // rows))


def _by_one_row_for_each_expert(b: Lowering, x: Value, weight: Value, ids: Value, *bias: Value) -> Value:
    """No token chooses an expert twice, so an expert multiplies only one of a token's rows, and not all of them."""
    (tokens, choices), experts = ids.shape, weight.shape[0]
    numbers = b.reshape(positions(b, 0, experts, 1, experts), experts, 1)
    is_chosen = b(ops.Equal(), b.reshape(b.cast(ids, I64), tokens, 1, choices), b.converted(numbers, I64))
    rows = b.transpose(from_each_row(b, x, place_of_true(b, is_chosen)), 1, 0, 2)
    return from_each_row(b, b.transpose(linear(b, rows, weight, *bias), 1, 0, 2), ids)


def lower_expert_linear(b: Lowering, op: ops.ExpertLinear, x: Value, weight: Value, ids: Value, *bias: Value) -> Value:
    """Beyond GroupedMatmul's limits, each choice gets a copy of its matrix, for a batched Linear."""
    if not b.has("GroupedMatmul"):
        chooser = b.writers.get(ids.name)
        if x.rank == 3 and chooser and isinstance(chooser.op, ops.Route):
            return _by_one_row_for_each_expert(b, x, weight, ids, *bias)
        return by_every_expert(b, x, weight, ids, lambda stacked: linear(b, x, *map(stacked, (weight, *bias))))
    if is_grouped(op, operands := (x, weight, ids, *bias)):
        return on_its_own_sorting(b, op, operands)
    batch, depth = dims.product(x.shape[:-1]), x.shape[-1]
    columns = weight.shape[1] * (ids.shape[1] if x.rank == 2 else 1)
    matrices = b.reshape(take(b, weight, ids, 0), batch, columns, depth)
    biases = (b.reshape(take(b, widened_once(b, each), ids, 0), batch, columns) for each in bias)
    return linear(b, b.reshape(x, batch, 1, depth), matrices, *biases)


def lower_expert_sum(b: Lowering, op: ops.ExpertSum, y: Value, weights: Value) -> Value:
    """Rows that are not sorted need no table of places: the sum is a batched Linear."""
    return linear(b, b.reshape(weights, y.shape[0], 1, y.shape[1]), y, transposed=False)


RULES: dict[type[ops.Op], Rule] = {
    ops.ExpertLinear: only(HALF, lower_expert_linear, "matrix product"),
    ops.ExpertSum: only(HALF, lower_expert_sum),
    SortRows: lower_sort_rows,
    SortedLinear: lambda b, op, *operands: grouped_matmul(b, *operands),
    SortedSum: lower_sorted_sum,
    RestoreRows: lambda b, op, rows, places: take(b, flat(b, rows), places, 0),
}
