"""Ops that pick elements by their positions."""

from __future__ import annotations

import numpy as np

from .... import dims, ops
from ....dims import Dim, Size
from ....dtypes import I64
from ....ir import Value
from ....ops.contract.checks import fixed, normal_axis
from ...common.writes import columns_of
from ...recognise.indices import ramp
from ..builder import OnnxBuilder
from .movement import cut, moved
from .table import converts, require


def _from_the_front(g: OnnxBuilder, indices: Value, size: Size) -> Value:
    """ONNX counts a negative index from the end."""
    source = indices
    while node := g.made_by(source, ops.Reshape, ops.Expand, ops.Transpose, ops.Slice):
        source = node.inputs[0]
    if node := g.made_by(source, ops.Arange):
        if dims.bounds(node.op.start)[0] >= 0 and node.op.step > 0:
            return indices
    elif source.is_constant and np.min(source.data, initial=0) >= 0:
        return indices
    return g(ops.Where(), g(ops.Less(), indices, 0), g(ops.Add(), indices, g.constant(size, indices.dtype)), indices)


@converts("Gather", 1, 13)
def gather(g: OnnxBuilder, table: Value, indices: Value, *, axis: int = 0) -> Value:
    if axis == 0 and table.rank and _reads_in_order(g, table, indices):
        return g.reshape(table, *indices.shape, *table.shape[1:])
    return g(ops.Gather(axis=axis), table, indices)


def _reads_in_order(g: OnnxBuilder, table: Value, indices: Value) -> bool:
    """As transformers reads a mask, at `row * width + column`. Nothing else says how wide the mask must be."""
    if not isinstance(table.shape[0], Dim) or (found := ramp(g, indices)) is None or found.offset != 0:
        return False
    axes = [(size, step) for size, step in zip(indices.shape, found.slopes, strict=True) if size != 1]
    if len(axes) != 2 or axes[1][1] != 1 or not isinstance(axes[0][1], Dim):
        return False
    (rows, width), (columns, _) = axes
    g.free.equate(columns, width)
    if columns == width:
        g.free.equate(rows * width, table.shape[0])
    return columns == width and rows * width == table.shape[0]


@converts("GatherElements", 11, 13)
def gather_elements(g: OnnxBuilder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return g(ops.TakeAlong(axis=axis), x, indices)


@converts("GatherND", 11, 13)
def gather_nd(g: OnnxBuilder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    count = fixed(indices.shape[-1], "indices", "the length of an index")
    depth, outer = batch_dims + count, indices.shape[:-1]
    require(count and depth <= x.rank and batch_dims < indices.rank, f"{indices.type} does not index {x.type}")
    for axis in range(batch_dims):
        x = g.fit(x, axis, indices.shape[axis])
    columns = columns_of(g, indices, x)
    if depth == 1:
        return gather(g, x, g.reshape(columns[0], *outer))
    batch = dims.product(x.shape[:batch_dims])
    row = g.reshape(g.positions(batch), *x.shape[:batch_dims], *[1] * (len(outer) - batch_dims)) if batch_dims else None
    for column, size in zip(columns, x.shape[batch_dims:], strict=False):
        index = g.cast(g.reshape(_from_the_front(g, column, size), *outer), I64)
        row = index if row is None else g(ops.Add(), g(ops.Mul(), row, g.constant(size, I64)), index)
    assert row is not None
    return gather(g, g.reshape(x, dims.product(x.shape[:depth]), *x.shape[depth:]), row)


@converts("OneHot", 11, 28)
def one_hot(g: OnnxBuilder, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    count = g.number(depth, "depth")
    count = int(count) if isinstance(count, float) else count
    indices = g.unsqueeze(_from_the_front(g, g.cast(indices, I64), count), -1)
    off, on = (g.reshape(part) for part in cut(g, g.reshape(values, 2), 0, [1, 1]))
    hot = g(ops.Where(), g(ops.Equal(), indices, g.positions(count)), on, off)
    return moved(g, hot, hot.rank - 1, normal_axis(axis, hot.type))


@converts("Trilu", 14, 14)
def trilu(g: OnnxBuilder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    rows = g.positions(x.shape[-2], 1)
    if k is not None and not (k.is_literal and k.data == 0):
        rows = g(ops.Add(), rows, g.reshape(k))
    kept = g(ops.GreaterEqual() if upper else ops.LessEqual(), g.positions(x.shape[-1]), rows)
    return g(ops.Where(), kept, x, g.constant(0, x.dtype))
