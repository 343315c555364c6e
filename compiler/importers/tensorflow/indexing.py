"""Converters for ops that read or write at places that a tensor holds."""

from __future__ import annotations

from collections.abc import Sequence

from ... import dims, ops
from ...dims import Shape
from ...dtypes import I64
from ...errors import GraphcError
from ...ir import Value
from ..common import offsets, writes
from .call import Call, converts
from .movement import strided
from .tensors import Tensor

_REDUCTIONS = {"Update": "", "Add": "add", "Sub": "add", "Max": "max", "Min": "min"}


def _fitted(c: Call, updates: Tensor, shape: Shape) -> Value:
    value = updates.plain
    for axis, size in enumerate(shape if updates.rank == len(shape) else ()):
        value = c.g.fit(value, axis, size)
    return c.g.expand(value, *shape)


def _written(c: Call, x: Value, indices: Tensor, updates: Tensor, reduce: str) -> Tensor:
    places = indices.plain if indices.rank > 1 else c.g.reshape(indices.plain, *indices.shape, 1)
    rows = _fitted(c, updates, (*places.shape[:-1], *x.shape[len(writes.columns_of(c.g, places, x)) :]))
    return c.held(writes.scattered_nd(c.g, x, places, rows, reduce))


@converts(*(f"TensorScatter{kind}" for kind in _REDUCTIONS))
def _scatter(c: Call, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    kind = c.node.op.removeprefix("TensorScatter")
    return _written(c, x.plain, indices, c.each(ops.Neg(), updates) if kind == "Sub" else updates, _REDUCTIONS[kind])


@converts("ScatterNd")
def _scatter_into_zeros(c: Call, indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    return _written(c, c.g.full(0, updates.dtype, *c.sizes(shape, "the shape")), indices, updates, "add")


@converts("GatherNd")
def _gather_nd(c: Call, x: Tensor, indices: Tensor) -> Tensor:
    g, table = c.g, x.plain
    columns = [g.squeeze(column, -1) for column in writes.columns_of(g, indices.plain, table)]
    sizes, row = x.shape[: len(columns)], x.shape[len(columns) :]
    places = columns[0] if len(columns) == 1 else writes.flat_places(g, columns, sizes)
    return c.held(g(ops.Gather(), g.reshape(table, dims.product(sizes), *row), places))


def _in_lines(c: Call, x: Tensor, lines: Sequence[Value | None], part: Value) -> Tensor:
    """Each line holds the places on one axis, or is None for the whole axis."""
    indices: list[writes.Index] = [
        axis if line is None else c.g.reshape(line, *line.shape, *[1] * (x.rank - 1 - axis))
        for axis, line in enumerate(lines)
    ]
    return c.held(writes.scattered(c.g, x.plain, indices, part))


@converts("TensorStridedSliceUpdate")
def _assign_slice(c: Call, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor, part: Tensor) -> Tensor:
    bounds, kept = strided(c, x, begin, end, strides)
    partial = {axis: bound for axis, bound in bounds.items() if bound != (None, None, 1)}
    lines = {axis: offsets.sliced(c.g, c.g.positions(x.shape[axis]), 0, *bound) for axis, bound in partial.items()}
    shape = [lines[axis].shape[0] if axis in lines else size for axis, size in enumerate(x.shape)]
    spread = _fitted(c, part, tuple(1 if axis is None else shape[axis] for axis in kept))
    return _in_lines(c, x, [lines.get(axis) for axis in range(x.rank)], c.g.reshape(spread, *shape))


def _clamped_lines(c: Call, x: Tensor, begin: Tensor, shape: Shape) -> list[Value | None]:
    """XLA moves a block that would stick out back inside."""
    g, starts, lines = c.g, offsets.positions_in(c.g, begin.plain, "the start"), list[Value | None]()
    if not len(starts) == len(shape) == x.rank:
        raise GraphcError(f"a block of {list(shape)} does not fit {x.type}")
    for start, count, size in zip(starts, shape, x.shape, strict=True):
        first = g(ops.Minimum(), g(ops.Maximum(), offsets.as_tensor(g, start), 0), g.constant(size - count, I64))
        lines.append(None if count == size else g(ops.Add(), first, g.positions(count)))
    return lines


@converts("XlaDynamicUpdateSlice")
def _assign_block(c: Call, x: Tensor, part: Tensor, begin: Tensor) -> Tensor:
    return _in_lines(c, x, _clamped_lines(c, x, begin, part.shape), part.plain)


@converts("XlaDynamicSlice")
def _block(c: Call, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    y = x.plain
    for axis, line in enumerate(_clamped_lines(c, x, begin, tuple(c.sizes(size, "the size")))):
        y = y if line is None else c.g(ops.Gather(axis=axis), y, line)
    return c.held(y)
