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
from ...dtypes import BOOL, I8, I32, I64, DType
from ...ir import Graph, Node, TensorType, Value
from ...ops.elementwise.arithmetic import Elementwise
from ...ops.internal import Swiglu
from .lowering import FLOAT, HALF

MAX_EXPERTS, MAX_WIDTH = 1024, 65535
"""GroupedMatmul's limits."""
_MAX_SUMMED = 512
"""MoeTokenUnpermute's limit."""
_PRODUCTS = (ops.ExpertLinear, ops.ExpertDynamicLinear, ops.ExpertWeightOnlyLinear)


class SortRows(ops.Op):
    """The row of `x` for each choice, sorted by expert; where each choice's row is; and the running totals of rows."""

    name, operands = "sort_rows", ("x", "ids")
    experts: int

    def infer(self, x: TensorType, ids: TensorType) -> tuple[TensorType, ...]:
        return x.with_shape(*ids.shape, x.shape[-1]), TensorType(I32, (ids.numel,)), TensorType(I64, (self.experts,))


class SortQuantized(ops.Op):
    """`sort_rows` of int8 rows, and of their scales."""

    name, operands = "sort_quantized", ("q", "token_scale", "ids")
    experts: int

    def infer(self, q: TensorType, token_scale: TensorType, ids: TensorType) -> tuple[TensorType, ...]:
        rows, *order = SortRows(experts=self.experts).infer(q, ids)
        return rows, token_scale.with_shape(*ids.shape), *order


class SortedLinear(ops.Op):
    """`expert_linear` of sorted rows."""

    name, operands = "sorted_linear", ("rows", "weight", "totals", "bias?")

    def infer(self, rows: TensorType, weight: TensorType, *_: TensorType) -> TensorType:
        return rows.with_axis(-1, weight.shape[1])


class SortedDynamicLinear(ops.Op):
    """`expert_dynamic_linear` of sorted rows."""

    name, operands = "sorted_dynamic_linear", ("rows", "token_scale", "weight", "scale", "totals", "bias?")
    dtype: DType

    def infer(self, rows: TensorType, token_scale: TensorType, weight: TensorType, *_: TensorType) -> TensorType:
        return TensorType(self.dtype, (*rows.shape[:2], weight.shape[1]))


class SortedWeightOnlyLinear(ops.Op):
    """`expert_weight_only_linear` of sorted rows."""

    name, operands = "sorted_weight_only_linear", ("rows", "weight", "scale", "zero", "totals", "bias?")
    bits: int

    def infer(self, *types: TensorType) -> TensorType:
        return SortedLinear().infer(*types)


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


class _Product(NamedTuple):
    """The operands of a product of experts, by what they are."""

    rows: Sequence[Value]
    """`x`, or `q` and its scale."""
    weights: Sequence[Value]
    ids: Value
    bias: Sequence[Value]

    @classmethod
    def of(cls, op: ops.Op, operands: Sequence[Value]) -> _Product:
        weight, ids = op.operands.index("weight"), op.operands.index("ids")
        return cls(operands[:weight], operands[weight:ids], operands[ids], operands[ids + 1 :])

    @property
    def experts(self) -> int:
        return dims.concrete(self.weights[0].shape[:1], {})[0]

    def sort(self, b: Builder, rows: Sequence[Value]) -> list[Sorted]:
        sorting = SortRows if len(rows) == 1 else SortQuantized
        *results, places, totals = b.apply(sorting(experts=self.experts), *rows, self.ids)
        return [Sorted(each, Order(self.ids, places, totals)) for each in results]

    def can_use(self, forms: Sequence[Sorted | None]) -> list[Sorted]:
        """The forms if they all are in one order, and that is an order of these ids. Otherwise none."""
        found = [form for form in forms if form and form.order.ids.name == self.ids.name]
        alike = len(found) == len(forms) and len({form.order.places.name for form in found}) == 1
        return found if alike and found[0].order.totals.shape == (self.experts,) else []

    def multiply(self, b: Builder, op: ops.Op, forms: Sequence[Sorted]) -> Value:
        sorted_op: ops.Op = SortedLinear()
        if isinstance(op, ops.ExpertDynamicLinear):
            sorted_op = SortedDynamicLinear(dtype=op.dtype)
        elif isinstance(op, ops.ExpertWeightOnlyLinear):
            sorted_op = SortedWeightOnlyLinear(bits=op.bits)
        return b(sorted_op, *(form.rows for form in forms), *self.weights, forms[0].order.totals, *self.bias)


def is_grouped(op: ops.Op, operands: Sequence[Value]) -> bool:
    """GroupedMatmul takes this product of experts."""
    (x, *_), (weight, *_), ids, _ = _Product.of(op, operands)
    limits = zip((*weight.shape[:2], x.shape[-1]), (MAX_EXPERTS, MAX_WIDTH, MAX_WIDTH), strict=True)
    dtype = op.dtype if isinstance(op, ops.ExpertDynamicLinear) else x.dtype
    return dtype in HALF and isinstance(ids.shape[1], int) and all(_within(*pair) for pair in limits)


def on_its_own_sorting(b: Builder, op: ops.Op, operands: Sequence[Value]) -> Value:
    """A product that `is_grouped`, from and to the order of the choices."""
    product = _Product.of(op, operands)
    forms = product.sort(b, product.rows)
    return b(RestoreRows(), product.multiply(b, op, forms), forms[0].order.places)


def keep_rows_sorted(graph: Graph) -> Graph:
    if not any(isinstance(node.op, _PRODUCTS) for node in graph.nodes):
        return graph
    return rewrite(graph, _Sorter().rewritten)


class _Sorter:
    def __init__(self) -> None:
        self.known: dict[object, Sorted] = {}
        """The sorted form of a tensor, by its name and the call that has it."""
        self.sortings: dict[object, list[Sorted]] = {}
        """Products of the same rows, as separate gate and up weights are, share one sorting."""
        self.quantisers: dict[object, Node] = {}
        """Each `quantize_per_token`, by the names of its outputs and its call."""

    def rewritten(self, b: Builder, node: Node) -> Values | None:
        if isinstance(node.op, _PRODUCTS):
            if not is_grouped(node.op, node.inputs):
                return None
            product = _Product.of(node.op, node.inputs)
            rows = self._sorted(b, product, product.rows)
            return self._restored(b, [product.multiply(b, node.op, rows)], rows[0].order)
        if isinstance(node.op, ops.QuantizePerToken) and node.inputs[0].dtype in FLOAT:
            self.quantisers[tuple(y.name for y in node.outputs), node.scope] = node
        forms = [self.known.get((value.name, node.scope)) for value in node.inputs]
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

    def _sorted(self, b: Builder, product: _Product, rows: Sequence[Value]) -> list[Sorted]:
        """ATB sorts only floats, so rows are quantised after their sorting where that is possible."""
        names, scope = tuple(x.name for x in rows), b.node.scope
        if forms := product.can_use([self.known.get((name, scope)) for name in names]):
            return forms
        key = names, scope, product.ids.name, product.experts
        if key not in self.sortings:
            if quantiser := self.quantisers.get((names, scope)):
                ((floats, order),) = self._sorted(b, product, quantiser.inputs)
                self.sortings[key] = [Sorted(each, order) for each in b.apply(quantiser.op, floats)]
            else:
                self.sortings[key] = product.sort(b, rows)
        return self.sortings[key]

    def _restored(self, b: Builder, results: Sequence[Value], order: Order) -> list[Value]:
        for old, rows in zip(b.node.outputs, results, strict=True):
            self.known[old.name, b.node.scope] = Sorted(rows, order)
        return [b(RestoreRows(), rows, order.places) for rows in results]


def _treats_rows_alike(node: Node, forms: Sequence[Sorted | None], order: Order) -> bool:
    op, rank = node.op, node.outputs[0].rank
    if any(y.shape[:2] != order.ids.shape or y.dtype not in (*FLOAT, BOOL, I8) or y.state for y in node.outputs):
        return False
    if isinstance(op, Elementwise | ops.Quantize | ops.Dequantize):
        return all(
            x.rank == rank if form else all(size == 1 for size in x.shape[: max(x.rank - rank + 2, 0)])
            for form, x in zip(forms, node.inputs, strict=True)
        )
    if isinstance(op, ops.Slice | ops.Split | ops.Concat):
        return op.axis >= 2 and all(forms)
    if isinstance(op, Swiglu | ops.QuantizePerToken):
        return node.inputs[0].rank > 2
    return isinstance(op, ops.Identity | ops.Reshape)
