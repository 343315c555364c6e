"""ATen ops that read or write elements at indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch

from ... import dims, ops
from ...dims import Size
from ...dtypes import BOOL, I64
from ...ir import Value
from ...ops.contract.checks import normal_axis
from ..recognise.indices import concrete, ramp
from ..translate.builder import ENDLESS, GraphBuilder
from .table import Call, converts, fixed_sizes, only


@converts("embedding")
def _embedding(c: Call, table: Value, indices: Value, *_for_training: Any) -> Value:
    return c.g(ops.Gather(), table, indices)


@converts("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    c: Call,
    table: Value,
    indices: Value,
    offsets: Value,
    _scale_grad: bool,
    mode: int,
    _sparse: bool,
    weights: Value | None,
    with_last_offset: bool,
    padding: int,
) -> Value:
    g, starts = c.g, ramp(c.g, offsets)
    bags = offsets.shape[0]
    length = dims.exact_quotient(indices.shape[0], bags)
    even = starts is not None and starts.offset == 0 and (bags == 1 or starts.slopes == (length,))
    only(even and not with_last_offset, "a bag that is not a row of a 2-D input")
    only(padding < 0, "a bag with a padding index")
    assert length is not None
    rows = g(ops.Gather(), table, g.reshape(indices, bags, length))
    if weights is not None:
        rows = g(ops.Mul(), rows, g.reshape(weights, bags, length, 1))
    return g((ops.Sum, ops.Mean, ops.Max)[mode](axes=(1,)), rows)


@converts("index_select")
def _index_select(c: Call, x: Value, axis: int, indices: Value) -> Value:
    return c.g(ops.Gather(axis=axis), x, c.g.reshape(indices, indices.type.numel))


@converts("gather")
def _gather(c: Call, x: Value, axis: int, indices: Value) -> Value:
    axis = normal_axis(axis, x.type)
    for other, size in enumerate(indices.shape):
        x = x if other == axis else c.g.slice(x, other, 0, size)
    if all(size == 1 for other, size in enumerate(indices.shape) if other != axis):
        return c.g(ops.Gather(axis=axis), x, c.g.reshape(indices, indices.shape[axis]))
    return c.g(ops.TakeAlong(axis=axis), x, indices)


def _positions(c: Call, indices: Sequence[Value | None]) -> dict[int, Value]:
    """The integer indices of each axis that has some."""
    kinds = {node.meta["val"].dtype for node in cast(Any, c.node.args[1]) if node is not None}
    only(kinds.isdisjoint((torch.bool, torch.uint8)), "indexing by a mask, whose result has no fixed size,")
    return {axis: index for axis, index in enumerate(indices) if index is not None}


@converts("index", "_unsafe_index")
def _index(c: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    g, given = c.g, _positions(c, indices)
    axes = list(given)
    if axes != list(range(axes[0], axes[0] + len(axes))):
        x, axes = g.transpose(x, *axes, *(a for a in range(x.rank) if a not in given)), list(range(len(axes)))
    before, sizes, after = x.shape[: axes[0]], x.shape[axes[0] : axes[-1] + 1], x.shape[axes[-1] + 1 :]
    if len(axes) == 1:
        return g(ops.Gather(axis=axes[0]), x, *given.values())
    flat = g.constant(0, I64)
    for index, size in zip(given.values(), sizes, strict=True):
        length, index = g.constant(size, I64), g.cast(index, I64)
        found = ramp(g, index)
        if found is None or dims.bounds(found.extremes(index.shape)[0])[0] < 0:
            index = g(ops.Mod(rounding="floor"), index, length)
        flat = g(ops.Add(), g(ops.Mul(), flat, length), index)
    return g(ops.Gather(axis=axes[0]), g.reshape(x, *before, dims.product(sizes), *after), flat)


@converts("slice_scatter")
def _slice_scatter(c: Call, x: Value, part: Value, axis: int, start: Any, stop: Any, step: int) -> Value:
    g, part = c.g, c.tensor(part)
    if part.shape == x.shape:
        return part
    stop = None if isinstance(stop, int) and stop >= ENDLESS else stop
    window, _ = ops.Slice(axis=axis, start=start, stop=stop, step=step).typed([x.type])
    assert isinstance(window, ops.Slice)
    (start, stop), size = window.span, x.shape[axis]
    if step == 1:
        pieces = [g.slice(x, axis, 0, start)] if start != 0 else []
        return g(ops.Concat(axis=axis), *pieces, part, *([g.slice(x, axis, stop)] if stop != size else []))
    fixed_sizes((start, stop), "a strided write")
    return _overwritten(g, x, part, axis, slice(start, stop, step))


@converts("select_scatter")
def _select_scatter(c: Call, x: Value, part: Value, axis: int, index: Size) -> Value:
    index = c.from_the_front(index, x.shape[axis])
    return _slice_scatter(c, x, c.g.unsqueeze(part, axis), axis, index, None if index == -1 else index + 1, 1)


@converts("index_put")
def _index_put(c: Call, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool) -> Value:
    only(not accumulate, "a write that accumulates")
    g, values = c.g, c.tensor(values)
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    (axis, mask), *others = given.items()
    if not others and mask.dtype is BOOL and values.type.numel == 1:
        mask = g.reshape(mask, *mask.shape, *[1] * (x.rank - axis - mask.rank))
        return g(ops.Where(), mask, g.reshape(values), x)
    given = _positions(c, indices)
    arrays: list[Any] = [concrete(g, index) for index in given.values()]
    only(all(array is not None for array in arrays), "a write at indices that are known only at run time")
    only(list(given) == list(range(axis, axis + len(given))), "a write at indices on axes that are apart")
    before, after = x.shape[:axis], x.shape[axis + len(given) :]
    sizes = fixed_sizes(x.shape[axis : axis + len(given)], "a write along an axis")
    written = np.ravel_multi_index(np.broadcast_arrays(*arrays), sizes, mode="wrap")
    part = g.reshape(g.expand(values, *before, *written.shape, *after), *before, written.size, *after)
    flat = g.reshape(x, *before, dims.product(sizes), *after)
    return g.reshape(_overwritten(g, flat, part, axis, written.ravel()), *x.shape)


def _overwritten(g: GraphBuilder, x: Value, part: Value, axis: int, written: Any) -> Value:
    """`x` with the entries of `part` at those places of a fixed axis."""
    places = np.arange(*fixed_sizes([x.shape[axis]], "a strided write along an axis"))
    places[written] = np.arange(len(places[written])) + len(places)
    return g(ops.Gather(axis=axis), g(ops.Concat(axis=axis), x, part), g.constant(places, I64))


@converts("scatter")
def _scatter(c: Call, x: Value, axis: int, index: Value, source: Any) -> Value:
    """One element of each line along the axis, as a one-hot coding writes."""
    g, axis = c.g, normal_axis(axis, x.type)
    source = c.tensor(source)
    one_each = index.shape == x.type.with_axis(axis, 1).shape and source.shape in ((), index.shape)
    only(one_each, "a scatter of other than one element to each line")
    line = g.positions(x.shape[axis], x.rank - axis - 1)
    return g(ops.Where(), g(ops.Equal(), line, g.cast(index, I64)), source, x)


@converts("_local_scalar_dense", "item")
def _item(c: Call, x: Value) -> Any:
    array = concrete(c.g, x)
    only(array is not None, "a Python number that is taken from a tensor's values")
    return array.item()  # type: ignore[union-attr]
