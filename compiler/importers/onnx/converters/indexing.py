"""Ops that pick elements by their positions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .... import dims, ops
from ....dims import Dim, Size
from ....dtypes import I64
from ....ir import Value
from ....ops.contract.op import fixed, normal_axis
from ...recognise.indices import ramp
from ..draft import OnnxDraft
from .movement import cut, moved
from .table import require, rule


def _from_the_front(d: OnnxDraft, indices: Value, size: Size) -> Value:
    """ONNX counts a negative index from the end."""
    source = indices
    while node := d.made_by(source, ops.Reshape, ops.Expand, ops.Transpose, ops.Slice):
        source = node.inputs[0]
    if node := d.made_by(source, ops.Arange):
        if dims.bounds(node.op.start)[0] >= 0 and node.op.step > 0:
            return indices
    elif source.is_constant and np.min(source.data, initial=0) >= 0:
        return indices
    return d(ops.Where(), d(ops.Less(), indices, 0), d(ops.Add(), indices, d.constant(size, indices.dtype)), indices)


@rule("Gather", 1, 13)
def gather(d: OnnxDraft, table: Value, indices: Value, *, axis: int = 0) -> Value:
    if axis == 0 and table.rank and _reads_in_order(d, table, indices):
        return d.reshape(table, *indices.shape, *table.shape[1:])
    return d(ops.Gather(axis=axis), table, indices)


def _reads_in_order(d: OnnxDraft, table: Value, indices: Value) -> bool:
    """As transformers reads a mask, at `row * width + column`. Nothing else says how wide the mask must be."""
    if not isinstance(table.shape[0], Dim) or (found := ramp(d, indices)) is None or found.offset != 0:
        return False
    axes = [(size, step) for size, step in zip(indices.shape, found.slopes, strict=True) if size != 1]
    if len(axes) != 2 or axes[1][1] != 1 or not isinstance(axes[0][1], Dim):
        return False
    (rows, width), (columns, _) = axes
    d.free.equate(columns, width)
    if columns == width:
        d.free.equate(rows * width, table.shape[0])
    return columns == width and rows * width == table.shape[0]


@rule("GatherElements", 11, 13)
def gather_elements(d: OnnxDraft, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return d(ops.TakeAlong(axis=axis), x, indices)


@rule("GatherND", 11, 13)
def gather_nd(d: OnnxDraft, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    count = fixed(indices.shape[-1], "indices", "the length of an index")
    depth, outer = batch_dims + count, indices.shape[:-1]
    require(count and depth <= x.rank and batch_dims < indices.rank, f"{indices.type} does not index {x.type}")
    for axis in range(batch_dims):
        x = d.fit(x, axis, indices.shape[axis])
    columns = columns_of(d, indices, count)
    if depth == 1:
        return gather(d, x, d.reshape(columns[0], *outer))
    batch = dims.product(x.shape[:batch_dims])
    row = d.reshape(d.positions(batch), *x.shape[:batch_dims], *[1] * (len(outer) - batch_dims)) if batch_dims else None
    for column, size in zip(columns, x.shape[batch_dims:], strict=False):
        index = d.cast(d.reshape(_from_the_front(d, column, size), *outer), I64)
        row = index if row is None else d(ops.Add(), d(ops.Mul(), row, d.constant(size, I64)), index)
    assert row is not None
    return gather(d, d.reshape(x, dims.product(x.shape[:depth]), *x.shape[depth:]), row)


def columns_of(d: OnnxDraft, indices: Value, count: int) -> Sequence[Value]:
    joining = d.made_by(indices, ops.Concat)
    if joining and joining.op.axis == indices.rank - 1 and len(joining.inputs) == count:
        return list(joining.inputs)
    return cut(d, indices, indices.rank - 1, [1] * count)


@rule("OneHot", 11, 28)
def one_hot(d: OnnxDraft, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    count = d.number(depth, "depth")
    count = int(count) if isinstance(count, float) else count
    indices = d.unsqueeze(_from_the_front(d, d.cast(indices, I64), count), -1)
    off, on = (d.reshape(part) for part in cut(d, d.reshape(values, 2), 0, [1, 1]))
    hot = d(ops.Where(), d(ops.Equal(), indices, d.positions(count)), on, off)
    return moved(d, hot, hot.rank - 1, normal_axis(axis, hot.type))


@rule("Trilu", 14, 14)
def trilu(d: OnnxDraft, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    rows = d.positions(x.shape[-2], 1)
    if k is not None and not (k.is_literal and k.data == 0):
        rows = d(ops.Add(), rows, d.reshape(k))
    kept = d(ops.GreaterEqual() if upper else ops.LessEqual(), d.positions(x.shape[-1]), rows)
    return d(ops.Where(), kept, x, d.constant(0, x.dtype))
