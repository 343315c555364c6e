"""Converters for ops that make tensors, ask for their shapes, or move their elements."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ... import dims, ops
from ...dims import Shape
from ...dtypes import BOOL, F32, I64
from ...errors import GraphcError
from ...ops.contract.checks import broadcast
from ..common import offsets
from ..common.offsets import Position, combined
from ..common.padding import padded
from ..recognise.indices import concrete
from ..translate import composed
from .call import CONVERTERS, Call, converts
from .tensors import Tensor, common_order, reshape

Bounds = dict[int, tuple[Position | None, Position | None, int]]
"""The start, the stop and the step on some axes."""


def _sizes(c: Call, sizes: Any) -> Tensor:
    return c.constant(np.array(sizes, object), c.dtype("out_type"))


_SHORT: dict[str, Callable[..., Any]] = {
    "Shape": lambda c, x: _sizes(c, x.shape),
    "ShapeN": lambda c, *tensors: [_sizes(c, x.shape) for x in tensors],
    "Size": lambda c, x: _sizes(c, x.type.numel),
    "Rank": lambda c, x: c.held(c.g.constant(np.int32(x.rank))),
    "ZerosLike": lambda c, x: c.held(c.g.full(0, x.dtype, *x.sizes(x.order)), x.order),
    "OnesLike": lambda c, x: c.held(c.g.full(1, x.dtype, *x.sizes(x.order)), x.order),
    "Fill": lambda c, shape, x: c.held(c.g.expand(x.plain, *c.sizes(shape, "the shape"))),
    "BroadcastTo": lambda c, x, shape: c.held(c.g.expand(x.plain, *c.sizes(shape, "the shape"))),
    "Reshape": lambda c, x, shape: x.reshaped(*c.sizes(shape, "the shape")),
    "Transpose": lambda c, x, perm: x.transposed(*map(x.axis, c.ints(perm, "the order of axes"))),
    "ExpandDims": lambda c, x, axis: _unsqueezed(x, c.one(axis, "the axis")),
    "ConcatV2": lambda c, *operands: _joined(c, operands[:-1], c.one(operands[-1], "the axis")),
    "Concat": lambda c, axis, *parts: _joined(c, parts, c.one(axis, "the axis")),
    "Pack": lambda c, *parts: _joined(c, tuple(_unsqueezed(x, c["axis"]) for x in parts), c["axis"]),
    "Split": lambda c, axis, x: _split(c, x, c.one(axis, "the axis"), None, c["num_split"]),
    "Unpack": lambda c, x: [_without(part, {x.axis(c["axis"])}) for part in _split(c, x, c["axis"], None, c["num"])],
    "Gather": lambda c, table, indices: gathered(c, table, indices, 0),
}
CONVERTERS.update(_SHORT)


def _unsqueezed(x: Tensor, axis: int) -> Tensor:
    axis = x.with_rank(x.rank + 1).axis(axis)
    return x.reshaped(*x.shape[:axis], 1, *x.shape[axis:])


def _without(x: Tensor, axes: set[int]) -> Tensor:
    return x.reshaped(*(size for axis, size in enumerate(x.shape) if axis not in axes))


@converts("BroadcastArgs")
def _broadcast_shape(c: Call, first: Tensor, second: Tensor) -> Tensor:
    shapes = (tuple(c.sizes(shape, "the shape")) for shape in (first, second))
    return c.constant(np.array(broadcast("shape", *shapes), object), first.dtype)


@converts("Squeeze")
def _squeeze(c: Call, x: Tensor) -> Tensor:
    axes = {x.axis(axis) for axis in c["squeeze_dims"]}
    if not axes and dims.symbols(*x.shape):
        note = (
            f"{c.node.name} squeezes every axis of size 1. "
            "The spec keeps the axes of free dims, even when their size is 1."
        )
        c.g.notes.append(note)
    return _without(x, axes or {axis for axis, size in enumerate(x.shape) if size == 1})


def _joined(c: Call, parts: tuple[Tensor, ...], axis: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    order = common_order(parts)
    return c.held(c.g(ops.Concat(axis=order.index(parts[0].axis(axis))), *(x.laid(order) for x in parts)), order)


def _split(c: Call, x: Tensor, axis: int, sizes: Shape | None, count: int) -> list[Tensor]:
    op = ops.Split(axis=x.held_axis(axis), sizes=sizes, parts=count)
    return [c.held(part, x.order) for part in c.g.apply(op, x.own)]


@converts("SplitV")
def _split_v(c: Call, x: Tensor, given: Tensor, axis: Tensor) -> list[Tensor]:
    along, sizes = x.axis(c.one(axis, "the axis")), c.sizes(given, "the sizes")
    rest = x.shape[along] - sum(sizes) - 1
    return _split(c, x, along, tuple(rest if size == -1 else size for size in sizes), c["num_split"])


def _sliced(c: Call, x: Tensor, bounds: Bounds) -> Tensor:
    value = x.own
    for axis, (start, stop, step) in bounds.items():
        value = offsets.sliced(c.g, value, x.held_axis(axis), start, stop, step)
    return c.held(value, x.order)


@converts("Slice")
def _slice(c: Call, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    pairs = zip(offsets.positions_in(c.g, begin.plain, "the start"), c.sizes(size, "the size"), strict=True)
    spans = ((start, None if count == -1 else combined((1, start), (1, count)), 1) for start, count in pairs)
    return _sliced(c, x, dict(enumerate(spans)))


@converts("ReverseV2")
def _reverse(c: Call, x: Tensor, axes: Tensor) -> Tensor:
    return _sliced(c, x, dict.fromkeys(c.ints(axes, "the axes"), (None, None, -1)))


@converts("Roll")
def _roll(c: Call, x: Tensor, shifts: Tensor, axes: Tensor) -> Tensor:
    for shift, axis in zip(offsets.positions_in(c.g, shifts.plain, "the shift"), c.ints(axes, "the axes"), strict=True):
        x = c.held(offsets.rolled(c.g, x.own, x.held_axis(axis), shift), x.order)
    return x


@converts("StridedSlice")
def _strided_slice(c: Call, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor) -> Tensor:
    bounds, kept = strided(c, x, begin, end, strides)
    y = _sliced(c, x, bounds)
    return y.reshaped(*(1 if axis is None else y.shape[axis] for axis in kept))


def strided(c: Call, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor) -> tuple[Bounds, list[int | None]]:
    """What a strided slice takes, and the axis that each of the result's comes from. A new one has None."""
    starts, stops = offsets.positions_in(c.g, begin.plain, "the start"), offsets.positions_in(c.g, end.plain, "the end")
    entries = list(zip(starts, stops, c.ints(strides, "the step"), strict=True))
    open_start, open_end, ellipsis, new, shrunk = (
        {index for index in range(len(entries)) if c[f"{name}_mask"] >> index & 1}
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )
    skipped = x.rank - (len(entries) - len(ellipsis | new))
    bounds: Bounds = {}
    kept: list[int | None] = []
    axis = 0
    for index, (start, stop, step) in enumerate(entries):
        if index in ellipsis:
            kept += range(axis, axis + skipped)
            axis += skipped
        elif index in new:
            kept.append(None)
        elif index in shrunk:
            bounds[axis], axis = (start, None if start == -1 else combined((1, start), (1, 1)), 1), axis + 1
        else:
            kept.append(axis)
            bounds[axis] = (None if index in open_start else start, None if index in open_end else stop, step)
            axis += 1
    return bounds, [*kept, *range(axis, x.rank)]


@converts("Pad", "PadV2", "MirrorPad")
def _pad(c: Call, x: Tensor, paddings: Tensor, value: Tensor | None = None) -> Tensor:
    flat = c.sizes(paddings, "the padding")
    pairs = list(zip(flat[::2], flat[1::2], strict=True))
    mode = c.choice("mode", "REFLECT", "SYMMETRIC").lower() if c.node.op == "MirrorPad" else "constant"
    if not any(flat):
        return x
    # A convolution is likely to come next, and takes the padded image as it is.
    order = (0, 3, 1, 2) if x.rank == 4 and x.order == (0, 1, 2, 3) and not any(pairs[0] + pairs[3]) else x.order
    fill = 0 if value is None else value.plain if (known := concrete(c.g, value.plain)) is None else known.item()
    return c.held(padded(c.g, x.laid(order), [pairs[axis] for axis in order], mode, fill), order)


@converts("Tile")
def _tile(c: Call, x: Tensor, multiples: Tensor) -> Tensor:
    counts = c.sizes(multiples, "the repeats")
    return c.held(c.g.tile(x.own, *(counts[axis] for axis in x.order)), x.order)


@converts("Range")
def _range(c: Call, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    if start.dtype.is_integer and not c.g.is_fixed(start.plain):
        first, stop = (offsets.positions_in(c.g, each.plain, "the bounds of a range")[0] for each in (start, limit))
        return c.held(c.g.cast(offsets.run(c.g, first, stop, c.one(delta, "the step")), start.dtype))
    first, stop, step = (c.sizes(each, "the bounds of a range")[0] for each in (start, limit, delta))
    if start.dtype is F32 and step and not dims.symbols(first, stop, step):
        # TensorFlow counts in float32, where 0.3 / 0.1 is 3 and not a little more.
        count = float(np.ceil((np.float32(stop) - np.float32(first)) / np.float32(step)))
        if math.isfinite(count) and count != math.ceil((stop - first) / step):
            stop = first + (count - 0.5) * step
    return c.held(c.g(ops.Arange(start=first, stop=stop, step=step, dtype=start.dtype)))


def gathered(c: Call, table: Tensor, indices: Tensor, axis: int) -> Tensor:
    rows = table.laid(range(table.rank), "weight")
    return c.held(c.g(ops.Gather(axis=table.axis(axis)), rows, indices.plain))


@converts("GatherV2")
def _gather(c: Call, table: Tensor, indices: Tensor, axis: Tensor) -> Tensor:
    along = table.axis(c.one(axis, "the axis"))
    shared = c.choice("batch_dims", *range(-indices.rank, indices.rank + 1))
    shared += indices.rank * (shared < 0)
    if shared == 0:
        return gathered(c, table, indices, along)
    if shared > along:
        raise GraphcError(f"batch_dims={shared} must not be above the axis, {along}")
    front, picks, rest = table.shape[:along], indices.shape[shared:], table.shape[along + 1 :]
    count = dims.product(picks)
    flat = indices.reshaped(*indices.shape[:shared], *[1] * (along - shared), count, *[1] * len(rest))
    taken = c.g(ops.TakeAlong(axis=along), table.plain, c.g.expand(flat.plain, *front, count, *rest))
    return c.held(taken).reshaped(*front, *picks, *rest)


@converts("OneHot")
def _one_hot(c: Call, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor) -> Tensor:
    axis = indices.rank if c["axis"] == -1 else c["axis"]
    classes = c.held(c.g(ops.Arange(stop=c.sizes(depth, "the depth")[0], dtype=indices.dtype)))
    hits = c.each(ops.Equal(), _unsqueezed(indices, axis), classes.reshaped(-1, *[1] * (indices.rank - axis)))
    return c.each(ops.Where(), hits, on, off)


@converts("MatrixBandPart")
def _band(c: Call, x: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    rows, columns = (c.g(ops.Arange(stop=size, dtype=I64)) for size in x.sizes(map(x.axis, (-2, -1))))
    rows, value = reshape(c.g, rows, (-1, 1)), x.plain
    for width, near, far in ((lower, columns, rows), (upper, rows, columns)):
        if (count := c.one(width, "the width of the band")) >= 0:
            inside = c.g(ops.LessEqual(), far, c.g(ops.Add(), near, count) if count else near)
            keep = (ops.LogicalAnd(), inside, value) if x.dtype is BOOL else (ops.Where(), inside, value, 0)
            value = c.g(*keep)
    return c.held(value)


@converts("MatrixDiagV3")
def _diagonal_matrix(c: Call, x: Tensor, offset: Tensor, rows: Tensor, columns: Tensor, fill: Tensor) -> Tensor:
    c.ignore("align")  # of the diagonals beside the main one
    size, sides = x.shape[x.axis(-1)], [*c.sizes(rows, "the size"), *c.sizes(columns, "the size")]
    if any(c.ints(offset, "the diagonal")) or any(side not in (-1, size) for side in sides):
        raise GraphcError("only the main diagonal of a square matrix is implemented")
    places = c.held(c.g(ops.Arange(stop=size, dtype=I64)))
    return c.each(ops.Where(), c.each(ops.Equal(), _unsqueezed(places, 1), places), _unsqueezed(x, -1), fill)


@converts("DepthToSpace", "SpaceToDepth")
def _blocks(c: Call, x: Tensor) -> Tensor:
    order = (0, 3, 1, 2) if c.choice("data_format", "NHWC", "NCHW") == "NHWC" else (0, 1, 2, 3)
    if (block := c["block_size"]) < 2:
        raise GraphcError(f"block_size={block} must be at least 2")
    move = composed.depth_to_space if c.node.op == "DepthToSpace" else composed.space_to_depth
    return c.held(move(c.g, x.laid(order), block), order)
