"""Keeps the rows of a block of experts sorted by expert, from its first product to its weighted sum.

A sorted tensor has the shape `[T, k, ...]` of the one that it stands for, so a node that treats all rows alike needs no
change. The pass also restores the order after every node, and `drop_dead_nodes` removes that where nothing reads it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ... import dims, ops
from ...builder import Builder, Values, rewrite
from ...dims import Size
from ...dtypes import BOOL, I32, I64
from ...ir import Graph, Node, TensorType, Value
from ...ops.elementwise.arithmetic import Elementwise
from ...ops.internal import Swiglu
from .lowering import FLOAT, HALF

_MAX_EXPERTS, _MAX_WIDTH = 1024, 65535
"""GroupedMatmul's limits."""
_MAX_SUMMED = 512
"""MoeTokenUnpermute's limit."""


class SortRows(ops.Op):
    """The row of `x` for each choice, sorted by expert; where each choice's row is; and the running totals of rows."""

    name, operands = "sort_rows", ("x", "ids")
    experts: int

    def infer(self, x: TensorType, ids: TensorType) -> tuple[TensorType, ...]:
        return x.with_shape(*ids.shape, x.shape[-1]), TensorType(I32, (ids.numel,)), TensorType(I64, (self.experts,))


class SortedLinear(ops.Op):
    """`expert_linear` of sorted rows."""

    name, operands = "sorted_linear", ("rows", "weight", "totals", "bias?")

    def infer(self, rows: TensorType, weight: TensorType, *_: TensorType) -> TensorType:
        return rows.with_axis(-1, weight.shape[1])


class SortedSum(ops.Op):
    """`expert_sum` of sorted rows."""

    name, operands = "sorted_sum", ("rows", "places", "weights")

    def infer(self, rows: TensorType, places: TensorType, weights: TensorType) -> TensorType:
        return ops.ExpertSum().infer(rows, weights)


class RestoreRows(ops.Op):
    """Sorted rows in the order of the choices."""

    name, operands = "restore_rows", ("rows", "places")

    def infer(self, rows: TensorType, places: TensorType) -> TensorType:
        return rows


class Order(NamedTuple):
    """One sorting. ATB does not promise that two of the same ids agree."""

    ids: Value
    places: Value
    totals: Value


class Sorted(NamedTuple):
    rows: Value
    order: Order


def _within(size: Size, limit: int) -> bool:
    return isinstance(size, int) and size <= limit


def is_grouped(x: Value, weight: Value, ids: Value) -> bool:
    """GroupedMatmul takes an `expert_linear` of these operands."""
    limits = zip(weight.shape, (_MAX_EXPERTS, _MAX_WIDTH, _MAX_WIDTH), strict=True)
    return x.dtype in HALF and isinstance(ids.shape[1], int) and all(_within(*pair) for pair in limits)


def sorted_for(b: Builder, x: Value, weight: Value, ids: Value) -> Sorted:
    rows, places, totals = b.apply(SortRows(experts=dims.substitute(weight.shape[0], {})), x, ids)
    return Sorted(rows, Order(ids, places, totals))


def keep_rows_sorted(graph: Graph) -> Graph:
    if not any(isinstance(node.op, ops.ExpertLinear) for node in graph.nodes):
        return graph
    return rewrite(graph, _Sorter().rewritten)


class _Sorter:
    def __init__(self) -> None:
        self.known: dict[object, Sorted] = {}
        """The sorted form of a tensor, by its name and the call that has it."""

    def rewritten(self, b: Builder, node: Node) -> Values | None:
        forms = [self.known.get((value.name, node.scope)) for value in node.inputs]
        if isinstance(node.op, ops.ExpertLinear):
            return self._product(b, forms[0], *node.inputs)
        if isinstance(node.op, ops.ExpertSum):
            weights = node.inputs[1]
            if forms[0] and weights.dtype in HALF and _within(weights.shape[1], _MAX_SUMMED):
                return b(SortedSum(), forms[0].rows, forms[0].order.places, weights)
        elif len(orders := {form.order.places.name: form.order for form in forms if form}) == 1:
            (order,) = orders.values()
            if _treats_rows_alike(node, forms, order):
                operands = (form.rows if form else value for form, value in zip(forms, node.inputs, strict=True))
                return self._restored(b, b.apply(node.op, *operands), order)
        return None

    def _product(
        self, b: Builder, form: Sorted | None, x: Value, weight: Value, ids: Value, *bias: Value
    ) -> Values | None:
        """Products of the same rows, as separate gate and up weights are, share one sorting."""
        if not is_grouped(x, weight, ids):
            return None
        if not form or form.order.ids.name != ids.name or form.order.totals.shape != weight.shape[:1]:
            key = x.name, b.node.scope, ids.name, weight.shape[0]
            form = self.known[key] = self.known.get(key) or sorted_for(b, x, weight, ids)
        return self._restored(b, [b(SortedLinear(), form.rows, weight, form.order.totals, *bias)], form.order)

    def _restored(self, b: Builder, results: Sequence[Value], order: Order) -> list[Value]:
        for old, rows in zip(b.node.outputs, results, strict=True):
            self.known[old.name, b.node.scope] = Sorted(rows, order)
        return [b(RestoreRows(), rows, order.places) for rows in results]


def _treats_rows_alike(node: Node, forms: Sequence[Sorted | None], order: Order) -> bool:
    op, rank = node.op, node.outputs[0].rank
    if any(y.shape[:2] != order.ids.shape or y.dtype not in (*FLOAT, BOOL) or y.state for y in node.outputs):
        return False
    if isinstance(op, Elementwise):
        return all(
            x.rank == rank if form else all(size == 1 for size in x.shape[: max(x.rank - rank + 2, 0)])
            for form, x in zip(forms, node.inputs, strict=True)
        )
    if isinstance(op, ops.Slice | ops.Split | ops.Concat):
        return op.axis >= 2 and all(forms)
    return isinstance(op, Swiglu | ops.Identity | ops.Reshape) and min(rank, node.inputs[0].rank) > 2
