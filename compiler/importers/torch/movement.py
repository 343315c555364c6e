"""ATen ops that make, rearrange or pick elements."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ... import dims, ops
from ...dims import Size
from ...dtypes import BOOL, I64
from ...ir import Value
from ...ops.base import normal_axis
from ..draft import ENDLESS
from ..rules.indices import concrete, ramp
from .table import Call, converts, fixed_sizes, only


@converts("clone", "alias", "detach", "lift_fresh_copy", "_to_copy")
def _same(c: Call, x: Value) -> Value:
    return c.tensor(x)


@converts("copy")
def _copy(c: Call, x: Value, source: Value) -> Value:
    return c.d.expand(c.tensor(source), *x.shape)


@converts("full")
def _full(c: Call, shape: Sequence[Size], value: Any) -> Value:
    return c.d.expand(c.tensor(value), *shape)


@converts("full_like", "fill")
def _full_like(c: Call, x: Value, value: Any) -> Value:
    return _full(c, x.shape, value)


@converts("empty", "empty_strided", "empty_permuted")
def _empty(c: Call, shape: Sequence[Size], _: Any = None) -> Value:
    return _full(c, shape, 0)


@converts("scalar_tensor")
def _scalar(c: Call, value: Any) -> Value:
    return c.tensor(value)


@converts("arange")
def _arange(c: Call, *bounds: Any) -> Value:
    only(not any(isinstance(bound, Value) for bound in bounds), "a bound that is a fraction of a free dim")
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return c.d(ops.Arange(start=start, stop=stop, step=step, dtype=c.dtype))


@converts("eye")
def _eye(c: Call, rows: Size, columns: Size | None = None) -> Value:
    down, across = (c.d(ops.Arange(stop=size)) for size in (rows, columns or rows))
    return c.d(ops.Equal(), c.d.unsqueeze(down, 1), across)


@converts("view", "reshape", "_unsafe_view")
def _reshape(c: Call, x: Value, shape: Sequence[Size]) -> Value:
    return c.d.reshape(x, *shape)


@converts("permute")
def _permute(c: Call, x: Value, perm: Sequence[int]) -> Value:
    return c.d.transpose(x, *perm)


@converts("expand")
def _expand(c: Call, x: Value, shape: Sequence[Size]) -> Value:
    return c.d.expand(x, *shape)


@converts("repeat")
def _repeat(c: Call, x: Value, repeats: Sequence[Size]) -> Value:
    return c.d.tile(c.d.reshape(x, *[1] * (len(repeats) - x.rank), *x.shape), *repeats)


@converts("unsqueeze")
def _unsqueeze(c: Call, x: Value, axis: int) -> Value:
    return c.d.unsqueeze(x, axis)


@converts("squeeze")
def _squeeze(c: Call, x: Value, axes: Any = None) -> Value:
    named = range(x.rank) if axes is None or not x.rank else [axes] if isinstance(axes, int) else axes
    return c.d.squeeze(x, *(axis for axis in named if x.shape[axis] == 1))


@converts("slice")
def _slice(c: Call, x: Value, axis: int, start: Size | None, stop: Size | None, step: int) -> Value:
    return c.d.slice(x, axis, start, stop, *fixed_sizes([step], "a step"))


@converts("select")
def _select(c: Call, x: Value, axis: int, index: Size) -> Value:
    return c.d.squeeze(c.d.slice(x, axis, index, None if index == -1 else index + 1), axis)


@converts("cat")
def _cat(c: Call, parts: Sequence[Value], axis: int) -> Value:
    return c.d(ops.Concat(axis=axis), *map(c.tensor, parts))


@converts("split_with_sizes")
def _split(c: Call, x: Value, sizes: Sequence[Size], axis: int) -> tuple[Value, ...]:
    return c.d.apply(ops.Split(axis=axis, sizes=tuple(sizes)), x)


@converts("flip")
def _flip(c: Call, x: Value, axes: Sequence[int]) -> Value:
    return functools.reduce(lambda x, axis: c.d.slice(x, axis, step=-1), axes, x)


@converts("roll")
def _roll(c: Call, x: Value, shifts: Sequence[int], axes: Sequence[int]) -> Value:
    y = x if axes else c.d.reshape(x, -1)
    for shift, axis in zip(shifts, axes or [0], strict=True):
        if (cut := -shift % y.shape[axis]) != 0:
            only(isinstance(cut, int), "a roll along a free dim")
            y = c.d(ops.Concat(axis=axis), c.d.slice(y, axis, cut), c.d.slice(y, axis, 0, cut))
    return c.d.reshape(y, *x.shape)


@converts("unfold")
def _unfold(c: Call, x: Value, axis: int, size: int, step: int) -> Value:
    d, axis = c.d, normal_axis(axis, x.type)
    starts = d(ops.Arange(stop=x.shape[axis] - size + 1, step=step))
    windows = d(ops.Gather(axis=axis), x, d(ops.Add(), d.unsqueeze(starts, 1), d(ops.Arange(stop=size))))
    return d.transpose(windows, *(each for each in range(x.rank + 1) if each != axis + 1), axis + 1)


@converts("constant_pad_nd")
def _constant_pad(c: Call, x: Value, pads: Sequence[int], value: Any) -> Value:
    return _pad(c, x, pads, "constant", value)


@converts("pad")
def _pad(c: Call, x: Value, pads: Sequence[Any], mode: Any, value: Any) -> Value:
    pairs = [(0, 0)] * (x.rank - len(pads) // 2) + list(zip(pads[-2::-2], pads[::-2], strict=True))
    for axis, (before, after) in enumerate(pairs):
        fixed_sizes((before, after), "padding")
        x = c.d.slice(x, axis, max(-before, 0), after if after < 0 else None)
    return c.d(ops.Pad(pads=tuple((max(a, 0), max(b, 0)) for a, b in pairs), mode=mode, value=value or 0), x)


@converts("embedding")
def _embedding(c: Call, table: Value, indices: Value, *_for_training: Any) -> Value:
    return c.d(ops.Gather(), table, indices)


@converts("index_select")
def _index_select(c: Call, x: Value, axis: int, indices: Value) -> Value:
    return c.d(ops.Gather(axis=axis), x, c.d.reshape(indices, indices.type.numel))


@converts("gather")
def _gather(c: Call, x: Value, axis: int, indices: Value) -> Value:
    axis = normal_axis(axis, x.type)
    for other, size in enumerate(indices.shape):
        x = x if other == axis else c.d.slice(x, other, 0, size)
    if all(size == 1 for other, size in enumerate(indices.shape) if other != axis):
        return c.d(ops.Gather(axis=axis), x, c.d.reshape(indices, indices.shape[axis]))
    return c.d(ops.TakeAlong(axis=axis), x, indices)


@converts("index", "_unsafe_index")
def _index(c: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    d, given = c.d, {axis: index for axis, index in enumerate(indices) if index is not None}
    only(all(index.dtype.is_integer for index in given.values()), "indexing by a mask, whose result has no fixed size,")
    axes = list(given)
    if axes != list(range(axes[0], axes[0] + len(axes))):
        x, axes = d.transpose(x, *axes, *(a for a in range(x.rank) if a not in given)), list(range(len(axes)))
    before, sizes, after = x.shape[: axes[0]], x.shape[axes[0] : axes[-1] + 1], x.shape[axes[-1] + 1 :]
    if len(axes) == 1:
        return d(ops.Gather(axis=axes[0]), x, *given.values())
    flat = d.constant(0, I64)
    for index, size in zip(given.values(), sizes, strict=True):
        length, index = d.constant(size, I64), d.cast(index, I64)
        found = ramp(d, index)
        if found is None or dims.bounds(found.extremes(index.shape)[0])[0] < 0:
            index = d(ops.Mod(rounding="floor"), index, length)
        flat = d(ops.Add(), d(ops.Mul(), flat, length), index)
    return d(ops.Gather(axis=axes[0]), d.reshape(x, *before, dims.product(sizes), *after), flat)


@converts("slice_scatter")
def _slice_scatter(c: Call, x: Value, part: Value, axis: int, start: Any, stop: Any, step: int) -> Value:
    d, part = c.d, c.tensor(part)
    if part.shape == x.shape:
        return part
    stop = None if isinstance(stop, int) and stop >= ENDLESS else stop
    window, _ = ops.Slice(axis=axis, start=start, stop=stop, step=step).typed([x.type])
    assert isinstance(window, ops.Slice)
    (start, stop), size = window.span, x.shape[axis]
    if step == 1:
        pieces = [d.slice(x, axis, 0, start)] if start != 0 else []
        return d(ops.Concat(axis=axis), *pieces, part, *([d.slice(x, axis, stop)] if stop != size else []))
    places = list(range(*fixed_sizes([size], "a strided write along an axis")))
    places[start:stop:step] = range(len(places), len(places) + len(places[start:stop:step]))
    return d(ops.Gather(axis=axis), d(ops.Concat(axis=axis), x, part), d.constant(places, I64))


@converts("select_scatter")
def _select_scatter(c: Call, x: Value, part: Value, axis: int, index: Size) -> Value:
    return _slice_scatter(c, x, c.d.unsqueeze(part, axis), axis, index, None if index == -1 else index + 1, 1)


@converts("index_put")
def _index_put(c: Call, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool) -> Value:
    mask = indices[0]
    by_mask = len(indices) == 1 and mask is not None and mask.dtype is BOOL and values.type.numel == 1
    only(by_mask and not accumulate, "a write at indices, other than of one number under a mask,")
    assert mask is not None
    mask = c.d.reshape(mask, *mask.shape, *[1] * (x.rank - mask.rank))
    return c.d(ops.Where(), mask, c.d.reshape(c.tensor(values)), x)


@converts("_local_scalar_dense", "item")
def _item(c: Call, x: Value) -> Any:
    array = concrete(c.d, x)
    only(array is not None, "a Python number that is taken from a tensor's values")
    return array.item()  # type: ignore[union-attr]
