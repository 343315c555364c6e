"""Every format's writes into a tensor, at places that are known at import or only at run time.

A spec has no op that scatters. So each place of the tensor finds out which updates are aimed at it, and gathers them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ... import dims, ops
from ...dims import Shape, Size
from ...dtypes import BOOL, I32, I64
from ...errors import GraphcError
from ...ir import Value
from ..recognise.indices import Ramp, concrete, ramp, through_reshape
from ..translate import composed
from ..translate.builder import GraphBuilder
from .slices import assigned, box

Index = Value | int
"""The place of each update on one axis, as a tensor that broadcasts to the updates. A negative one counts from the end.

A number is an axis of the updates that runs along the whole of this one.
"""
_PAIRWISE: dict[str, ops.Op] = {"add": ops.Add(), "mean": ops.Add(), "mul": ops.Mul()}
_PAIRWISE |= {"max": ops.Maximum(), "min": ops.Minimum()}


def scattered(
    g: GraphBuilder, x: Value, indices: Sequence[Index], updates: Value, reduce: str = "", *, include_old: bool = True
) -> Value:
    """`x` with each update at its place. There is one index for each axis of `x`.

    Of several updates for one place the last one stays, unless they `reduce` by add, mean, mul, max or min.
    """
    if 0 in updates.shape:
        return x
    if reduce and reduce not in _PAIRWISE:
        raise GraphcError(f"a write that reduces by {reduce} is not implemented")
    if reduce and x.dtype is BOOL:
        counted = scattered(g, g.cast(x, I32), indices, g.cast(updates, I32), reduce, include_old=include_old)
        return g.cast(counted, BOOL)
    indices = [index if isinstance(index, int) else _narrowed(g, index, updates.rank) for index in indices]
    ramps = [_rising(index, updates.shape) if isinstance(index, int) else ramp(g, index) for index in indices]
    if not reduce and (spans := box(x, ramps, updates.shape)):
        return assigned(g, x, spans, updates)
    whole = _whole_axes(x, indices, ramps, updates.shape)
    if len(whole) == x.rank:
        lifted = scattered(
            g, g.unsqueeze(x, 0), [g.constant(0, I64), *indices], updates, reduce, include_old=include_old
        )
        return g.squeeze(lifted, 0)

    # The other axes become one, in `x` and in the updates.
    indexed = {axis: index for axis, index in enumerate(indices) if axis not in whole and isinstance(index, Value)}
    front = list(range(min(indexed)))
    back = [axis for axis in whole if axis not in front]
    own = (front, list(indexed), back)
    theirs = (
        [whole[a] for a in front],
        [a for a in range(updates.rank) if a not in whole.values()],
        [whole[a] for a in back],
    )
    places = flat_places(g, list(indexed.values()), [x.shape[axis] for axis in indexed])
    places = g.reshape(places, *[1] * (updates.rank - places.rank), *places.shape)
    places = g.expand(places, *(updates.shape[a] if a in theirs[1] else size for a, size in enumerate(places.shape)))
    flat, places, updates = _merged(g, x, *own), _merged(g, places, *theirs), _merged(g, updates, *theirs)
    if reduce:
        flat = _reduced(g, flat, len(front), places, updates, reduce, include_old)
    else:
        flat = _replaced(g, flat, len(front), places, updates)
    order = [axis for group in own for axis in group]
    return g.transpose(g.reshape(flat, *(x.shape[axis] for axis in order)), *map(order.index, range(x.rank)))


def scattered_nd(g: GraphBuilder, x: Value, indices: Value, updates: Value, reduce: str = "") -> Value:
    """The last axis of `indices` holds a place on each of the first axes of `x`."""
    columns, outer = columns_of(g, indices, x), indices.rank - 1
    rest = x.rank - len(columns)
    laid = [g.reshape(column, *indices.shape[:-1], *[1] * rest) for column in columns]
    return scattered(g, x, [*laid, *range(outer, outer + rest)], updates, reduce)


def scattered_along(
    g: GraphBuilder, x: Value, axis: int, index: Value, updates: Value, reduce: str = "", *, include_old: bool = True
) -> Value:
    """On the other axes each update keeps its own place."""
    indices: list[Index] = [
        own if size == x.shape[own] else g.positions(size, x.rank - 1 - own) for own, size in enumerate(updates.shape)
    ]
    indices[axis] = g.reshape(index, *index.shape, *[1] * (x.rank - 1 - axis)) if index.rank == 1 else index
    return scattered(g, x, indices, updates, reduce, include_old=include_old)


def filled_in_order(g: GraphBuilder, x: Value, mask: Value, rows: Value) -> Value:
    """`x` with the first rows, one after another, where the mask over its first axes is true."""
    counts = g(ops.Cumsum(axis=0), g.cast(g.reshape(mask, mask.type.numel), I64))
    taken = g(ops.Gather(), rows, g.reshape(g(ops.Maximum(), g(ops.Sub(), counts, 1), 0), *mask.shape))
    return g(ops.Where(), g.reshape(mask, *mask.shape, *[1] * (x.rank - mask.rank)), taken, x)


def columns_of(g: GraphBuilder, indices: Value, x: Value) -> Sequence[Value]:
    """The places on each of the first axes of `x`. They keep the last axis of `indices`, at size 1."""
    count = indices.shape[-1] if indices.rank else 0
    if not isinstance(count, int) or not 0 < count <= x.rank or not indices.dtype.is_integer:
        raise GraphcError(f"{indices.type} does not index {x.type}")
    joining = g.made_by(indices, ops.Concat)
    if joining and joining.op.axis == indices.rank - 1 and len(joining.inputs) == count:
        return list(joining.inputs)
    return [indices] if count == 1 else g.apply(ops.Split(axis=indices.rank - 1, sizes=(1,) * count), indices)


def flat_places(g: GraphBuilder, indices: Sequence[Value], sizes: Shape | list[Size]) -> Value:
    """The places on axes of those sizes, as places on their product. A gather checks each and wraps a negative one."""
    first, *others = (g(ops.Gather(), g.positions(size), index) for index, size in zip(indices, sizes, strict=True))
    for index, size in zip(others, sizes[1:], strict=True):
        first = g(ops.Add(), g(ops.Mul(), first, g.constant(size, I64)), index)
    return first


def _narrowed(g: GraphBuilder, index: Value, rank: int) -> Value:
    """At that rank, and at size 1 on the axes along which it only repeats."""
    shape = (*[1] * (rank - index.rank), *index.shape)
    if not (node := g.made_by(index, ops.Expand, ops.Reshape, ops.Transpose, ops.Cast)):
        return g.reshape(index, *shape)
    inner = _narrowed(g, node.inputs[0], node.inputs[0].rank)
    if isinstance(node.op, ops.Reshape):
        kept = through_reshape(node, inner.shape, 1)
        inner = index if kept is None else g.reshape(inner, *kept)
    elif not isinstance(node.op, ops.Expand):
        inner = index if inner.shape == node.inputs[0].shape else g(node.op, inner)
    return g.reshape(inner, *[1] * (rank - inner.rank), *inner.shape)


def _rising(axis: int, shape: Shape) -> Ramp:
    return Ramp(tuple(int(other == axis and size != 1) for other, size in enumerate(shape)), 0)


def _whole_axes(x: Value, indices: Sequence[Index], ramps: Sequence[Ramp | None], shape: Shape) -> dict[int, int]:
    """For each axis of `x` that one axis of the updates runs along from end to end, that axis."""
    whole = {axis: index for axis, index in enumerate(indices) if isinstance(index, int)}
    for axis, found in enumerate(ramps):
        for own, size in enumerate(shape):
            if 1 != size == x.shape[axis] and found == _rising(own, shape) and own not in whole.values():
                whole[axis] = own
    return dict(sorted(whole.items()))


def _merged(g: GraphBuilder, x: Value, front: list[int], middle: list[int], back: list[int]) -> Value:
    """The axes in that order, with the middle ones as one."""
    sizes = [[x.shape[axis] for axis in group] for group in (front, middle, back)]
    return g.reshape(g.transpose(x, *front, *middle, *back), *sizes[0], dims.product(sizes[1]), *sizes[2])


def _hits(g: GraphBuilder, size: Size, axis: int, places: Value) -> Value:
    """Whether each update is aimed at each place. The axis becomes two: the places, and then the updates."""
    return g(ops.Equal(), g.positions(size, places.rank - axis), g.unsqueeze(places, axis))


def _replaced(g: GraphBuilder, x: Value, axis: int, places: Value, updates: Value) -> Value:
    size, count, trailing = x.shape[axis], updates.shape[axis], x.rank - 1 - axis
    if count == 1:
        return g(ops.Where(), g(ops.Equal(), g.positions(size, trailing), places), updates, x)
    both = g(ops.Concat(axis=axis), x, updates)
    if places.type.numel == count:
        return g(ops.Gather(axis=axis), both, _sources(g, size, 0, g.reshape(places, count)))
    return g(ops.TakeAlong(axis=axis), both, g.expand(_sources(g, size, axis, places), *x.shape))


def _sources(g: GraphBuilder, size: Size, axis: int, places: Value) -> Value:
    """Where each place takes its value from, among the old values followed by the updates."""
    count, ones = places.shape[axis], [1] * (places.rank - 1 - axis)
    if isinstance(size, int) and (known := concrete(g, places)) is not None:
        shape = (*known.shape[:axis], size, *known.shape[axis + 1 :])
        sources = np.broadcast_to(np.arange(size).reshape(-1, *ones), shape).copy()
        np.put_along_axis(sources, known, size + np.arange(known.shape[axis]).reshape(-1, *ones), axis)
        return g.constant(sources, I64)
    old = g.reshape(g(ops.Arange(stop=size, dtype=I32)), size, 1, *ones)  # ATB chooses among no int64
    new = g.reshape(g(ops.Arange(start=size, stop=size + count, dtype=I32)), count, *ones)
    return g(ops.Max(axes=(axis + 1,)), g(ops.Where(), _hits(g, size, axis, places), new, old))


def _reduced(
    g: GraphBuilder, x: Value, axis: int, places: Value, updates: Value, reduce: str, include_old: bool
) -> Value:
    old, updates, hits = g.widen(x), g.widen(updates), _hits(g, x.shape[axis], axis, places)
    largest = math.inf if x.dtype.is_float else int(x.dtype.largest)
    neutral = {"mul": 1, "max": -largest - (not x.dtype.is_float), "min": largest}.get(reduce, 0)
    if neutral == 0 and x.dtype.is_float and set(places.shape[axis + 1 :]) == {1} != set(x.shape[axis + 1 :]):
        new = _summed_rows(g, axis, hits, updates)
    else:
        chosen = g(ops.Where(), hits, g.unsqueeze(updates, axis), g.constant(neutral, updates.dtype))
        kind = {"max": ops.Max, "min": ops.Min}.get(reduce, ops.Sum)
        new = composed.product(g, chosen, axis + 1) if reduce == "mul" else g(kind(axes=(axis + 1,)), chosen)
    new = g(_PAIRWISE[reduce], old, new) if include_old else new
    count = g(ops.Sum(axes=(axis + 1,)), g.cast(hits, I64))
    if reduce == "mean":
        divisor = g(ops.Add(), count, 1) if include_old else g(ops.Maximum(), count, 1)
        new = g(ops.Div(rounding="none" if x.dtype.is_float else "floor"), new, g.cast(divisor, new.dtype))
    return g.cast(new if include_old else g(ops.Where(), g(ops.Greater(), count, 0), new, old), x.dtype)


def _summed_rows(g: GraphBuilder, axis: int, hits: Value, updates: Value) -> Value:
    """As a product, which needs far less memory. What is not finite is counted apart, or it would reach every row."""
    choice = g.cast(g.reshape(hits, *hits.shape[: axis + 2]), updates.dtype)
    rows = g.reshape(updates, *updates.shape[: axis + 1], dims.product(updates.shape[axis + 1 :]))
    below, above = g(ops.Less(), rows, math.inf), g(ops.Greater(), rows, -math.inf)
    total = g(ops.Matmul(), choice, g(ops.Where(), g(ops.LogicalAnd(), below, above), rows, 0))
    for bounded, bound in ((below, math.inf), (above, -math.inf)):
        reached = g(ops.Greater(), g(ops.Matmul(), choice, g.cast(g(ops.LogicalNot(), bounded), rows.dtype)), 0)
        total = g(ops.Where(), reached, g(ops.Add(), total, bound), total)
    return g.reshape(total, *total.shape[: axis + 1], *updates.shape[axis + 1 :])
