"""ATen ops that read or write elements at indices."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, cast

import torch

from ... import dims, ops
from ...dims import Size
from ...dtypes import BOOL, I64
from ...ir import Value
from ...ops.contract.checks import normal_axis
from ..common import offsets, writes
from ..common.slices import Span, assigned
from ..recognise.indices import concrete, ramp
from ..translate.builder import ENDLESS, GraphBuilder
from .table import CONVERTERS, Call, converts, name_of, only

_REDUCTIONS = {"sum": "add", "multiply": "mul", "prod": "mul", "amax": "max", "amin": "min"}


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
    g, part, axis = c.g, c.tensor(part), normal_axis(axis, x.type)
    if isinstance(start, Value) or isinstance(stop, Value):
        return writes.scattered_along(g, x, axis, offsets.run(g, c.position(start), c.position(stop), step), part)
    if part.shape == x.shape:
        return part
    stop = None if isinstance(stop, int) and stop >= ENDLESS else stop
    start = None if start is None else c.from_the_front(start, x.shape[axis])
    if step != 1 or 0 in part.shape:
        return writes.scattered_along(g, x, axis, g.slice(g.positions(x.shape[axis]), 0, start, stop, step), part)
    window, _ = ops.Slice(axis=axis, start=start, stop=stop).typed([x.type])
    assert isinstance(window, ops.Slice)
    (start, stop), size = window.span, x.shape[axis]
    if dims.symbols(start, stop) and any(rest != 0 and dims.bounds(rest)[0] < 1 for rest in (start, size - stop)):
        # At some sizes nothing is left on one side, as when a cache is filled to its end.
        return assigned(g, x, [*(Span(0, each) for each in x.shape[:axis]), Span(start, stop - start)], part)
    pieces = [g.slice(x, axis, 0, start)] if start != 0 else []
    return g(ops.Concat(axis=axis), *pieces, part, *([g.slice(x, axis, stop)] if stop != size else []))


@converts("select_scatter")
def _select_scatter(c: Call, x: Value, part: Value, axis: int, index: Any) -> Value:
    part = c.g.unsqueeze(c.tensor(part), axis)
    if isinstance(index, Value):
        return writes.scattered_along(c.g, x, normal_axis(axis, x.type), index, part)
    index = c.from_the_front(index, x.shape[axis])
    return _slice_scatter(c, x, part, axis, index, None if index == -1 else index + 1, 1)


@converts("index_put", "_unsafe_index_put")
def _index_put(c: Call, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool) -> Value:
    g, values = c.g, c.tensor(values)
    (axis, mask), *others = ((axis, index) for axis, index in enumerate(indices) if index is not None)
    if not others and mask.dtype is BOOL:
        written = _under_mask(g, x, axis, mask, values)
        return _under_mask(g, x, axis, mask, values, CONVERTERS["add"](c, x, written)) if accumulate else written
    given = _positions(c, indices)
    shape = functools.reduce(functools.partial(g, ops.Add()), (g.cast(index, I64) for index in given.values())).shape
    rest = [other for other in range(x.rank) if other not in given]
    first = axis if list(given) == list(range(axis, axis + len(given))) else 0  # axes that are apart go in front
    sizes = [x.shape[other] for other in rest]
    laid: dict[int, writes.Index] = {own: at + len(shape) * (at >= first) for at, own in enumerate(rest)}
    laid |= {own: g.reshape(index, *index.shape, *[1] * (len(rest) - first)) for own, index in given.items()}
    updates = _spread(g, values, *sizes[:first], *shape, *sizes[first:])
    return writes.scattered(g, x, [laid[own] for own in range(x.rank)], updates, "add" * accumulate)


def _spread(g: GraphBuilder, values: Value, *shape: Size) -> Value:
    """torch drops leading axes of size 1 that the place has no room for."""
    return g.expand(g.reshape(values, *values.shape[max(values.rank - len(shape), 0) :]), *shape)


def _under_mask(g: GraphBuilder, x: Value, axis: int, mask: Value, values: Value, whole: Value | None = None) -> Value:
    """`whole` has the shape of `x`, and stands for the values."""
    trailing = x.rank - axis - mask.rank
    if whole is not None or set(values.shape[: max(values.rank - trailing, 0)]) <= {1}:
        rows = whole or _spread(g, values, *x.shape[x.rank - trailing :])
        return g(ops.Where(), g.reshape(mask, *mask.shape, *[1] * trailing), rows, x)
    only(axis == 0, "assigning several rows through a mask that does not start at the first axis")
    return writes.filled_in_order(g, x, mask, _spread(g, values, values.shape[-trailing - 1], *x.shape[mask.rank :]))


@converts("masked_scatter")
def _masked_scatter(c: Call, x: Value, mask: Value, source: Value) -> Value:
    g, shape = c.g, c.g(ops.Where(), mask, x, x).shape
    return writes.filled_in_order(g, g.expand(x, *shape), g.expand(mask, *shape), g.reshape(source, source.type.numel))


@converts("scatter", "scatter_add", "scatter_reduce")
def _scatter(
    c: Call, x: Value, axis: int, index: Value, source: Any, reduce: str = "", include_self: bool = True
) -> Value:
    g, source = c.g, c.tensor(source)
    only(x.rank and index.rank, "a scatter with a 0-D tensor")
    for own, size in enumerate(index.shape if source.rank else ()):
        source = g.slice(source, own, 0, size)
    reduce = "add" if name_of(c.node.target) == "scatter_add" else _REDUCTIONS.get(reduce, reduce)
    updates = g.reshape(source, *index.shape) if source.rank else g.expand(source, *index.shape)
    return writes.scattered_along(g, x, normal_axis(axis, x.type), index, updates, reduce, include_old=include_self)


@converts("index_reduce")
def _index_reduce(
    c: Call, x: Value, axis: int, index: Value, source: Value, reduce: str, include_self: bool = True
) -> Value:
    axis, reduce = normal_axis(axis, x.type), _REDUCTIONS.get(reduce, reduce)
    return writes.scattered_along(c.g, x, axis, index, source, reduce, include_old=include_self)


@converts("put")
def _put(c: Call, x: Value, index: Value, source: Value, accumulate: bool) -> Value:
    flat, index, source = (c.g.reshape(each, each.type.numel) for each in (x, index, source))
    return c.g.reshape(writes.scattered(c.g, flat, [index], source, "add" * accumulate), *x.shape)


@converts("_local_scalar_dense", "item")
def _item(c: Call, x: Value) -> Any:
    """An integer that depends on the inputs stays a tensor, which only some ops take in place of a number."""
    if (array := concrete(c.g, x)) is not None:
        return array.item()
    only(x.dtype.is_integer, "a Python number that is taken from a tensor's values")
    return c.g.cast(c.g.reshape(x), I64)
