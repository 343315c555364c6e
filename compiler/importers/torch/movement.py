"""ATen ops that make or rearrange elements."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from ... import dims, ops
from ...dims import Dim, Size
from ...ir import Value
from ...ops.contract.checks import normal_axis
from ..common import offsets
from ..common.padding import padded, padded_after_cropping
from ..translate import composed
from .table import Call, converts, fixed_sizes, only


@converts("clone", "alias", "detach", "lift_fresh_copy", "_to_copy", "scalar_tensor")
def _same(c: Call, x: Any) -> Value:
    return c.tensor(x)


@converts("full")
def _full(c: Call, shape: Sequence[Size], value: Any) -> Value:
    return c.g.expand(c.tensor(value), *shape)


@converts("full_like", "fill", "copy")
def _full_like(c: Call, x: Value, value: Any) -> Value:
    return _full(c, x.shape, value)


@converts("empty", "empty_strided", "empty_permuted")
def _empty(c: Call, shape: Sequence[Size], _: Any = None) -> Value:
    return _full(c, shape, 0)


@converts("arange")
def _arange(c: Call, *bounds: Any) -> Value:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if tensors := [bound for bound in bounds if isinstance(bound, Value)]:
        only(all(bound.dtype.is_integer for bound in tensors), "a bound that is a fraction of a free dim")
        whole = isinstance(step, int) and not any(isinstance(bound, float) for bound in bounds)
        only(whole, "a range with a computed bound, together with a float bound or a step that is not a fixed integer,")
        return offsets.run(c.g, c.position(start), c.position(stop), step)
    return c.g(ops.Arange(start=start, stop=stop, step=step, dtype=c.dtype))


@converts("eye")
def _eye(c: Call, rows: Size, columns: Size | None = None) -> Value:
    down, across = (c.g(ops.Arange(stop=size)) for size in (rows, columns or rows))
    return c.g(ops.Equal(), c.g.unsqueeze(down, 1), across)


@converts("view", "reshape", "_unsafe_view")
def _reshape(c: Call, x: Value, shape: Sequence[Size]) -> Value:
    return c.g.reshape(x, *shape)


@converts("permute")
def _permute(c: Call, x: Value, perm: Sequence[int]) -> Value:
    return c.g.transpose(x, *perm)


@converts("expand")
def _expand(c: Call, x: Value, shape: Sequence[Size]) -> Value:
    return c.g.expand(x, *shape)


@converts("repeat")
def _repeat(c: Call, x: Value, repeats: Sequence[Size]) -> Value:
    return c.g.tile(c.g.reshape(x, *[1] * (len(repeats) - x.rank), *x.shape), *repeats)


@converts("unsqueeze")
def _unsqueeze(c: Call, x: Value, axis: int) -> Value:
    return c.g.unsqueeze(x, axis)


@converts("squeeze")
def _squeeze(c: Call, x: Value, axes: Any = None) -> Value:
    named = range(x.rank) if axes is None or not x.rank else [axes] if isinstance(axes, int) else axes
    return c.g.squeeze(x, *(axis for axis in named if x.shape[axis] == 1))


@converts("slice")
def _slice(c: Call, x: Value, axis: int, start: Size | None, stop: Size | None, step: int) -> Value:
    start = None if start is None else c.from_the_front(start, x.shape[axis])
    return offsets.sliced(c.g, x, axis, c.position(start), c.position(stop), *fixed_sizes([step], "a step"))


@converts("select")
def _select(c: Call, x: Value, axis: int, index: Any) -> Value:
    if isinstance(index, Value):
        return c.g(ops.Gather(axis=axis), x, index)
    index = c.from_the_front(index, x.shape[axis])
    return c.g.squeeze(c.g.slice(x, axis, index, None if index == -1 else index + 1), axis)


@converts("cat")
def _cat(c: Call, parts: Sequence[Value], axis: int) -> Value:
    return c.g(ops.Concat(axis=axis), *map(c.tensor, parts))


@converts("split_with_sizes")
def _split(c: Call, x: Value, sizes: Sequence[Size], axis: int) -> tuple[Value, ...]:
    if 0 in sizes:
        ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return tuple(c.g.slice(x, axis, start, stop) for start, stop in ends)
    return c.g.apply(ops.Split(axis=axis, sizes=tuple(sizes)), x)


@converts("flip")
def _flip(c: Call, x: Value, axes: Sequence[int]) -> Value:
    return functools.reduce(lambda x, axis: c.g.slice(x, axis, step=-1), axes, x)


@converts("roll")
def _roll(c: Call, x: Value, shifts: Sequence[int], axes: Sequence[int]) -> Value:
    y = x if axes else c.g.reshape(x, -1)
    for shift, axis in zip(shifts, axes or [0], strict=True):
        y = offsets.rolled(c.g, y, axis, c.position(shift))
    return c.g.reshape(y, *x.shape)


@converts("diagonal")
def _diagonal(c: Call, x: Value, offset: int, first: int, second: int) -> Value:
    g, pair = c.g, (normal_axis(first, x.type), normal_axis(second, x.type))
    x = g.transpose(x, *(axis for axis in range(x.rank) if axis not in pair), *pair)
    x = g.slice(x, -1, offset) if offset >= 0 else g.slice(x, -2, -offset)
    rows, columns = x.shape[-2:]
    places = g(ops.Mul(), g(ops.Arange(stop=dims.minimum(rows, columns))), g.constant(columns + 1))
    return g(ops.Gather(axis=-1), g.reshape(x, *x.shape[:-2], rows * columns), places)


@converts("unfold")
def _unfold(c: Call, x: Value, axis: int, size: int, step: int) -> Value:
    g, axis = c.g, normal_axis(axis, x.type)
    windows = composed.windows(g, x, axis, size, step)
    return g.transpose(windows, *(each for each in range(x.rank + 1) if each != axis + 1), axis + 1)


@converts("constant_pad_nd")
def _constant_pad(c: Call, x: Value, pads: Sequence[int], value: Any) -> Value:
    return _pad(c, x, pads, "constant", value)


@converts("pad")
def _pad(c: Call, x: Value, pads: Sequence[Any], mode: Any, value: Any) -> Value:
    pairs = list(zip(pads[-2::-2], pads[::-2], strict=True))
    if mode == "circular":
        return padded_after_cropping(c.g, x, pairs, mode)
    return padded(c.g, x, pairs, mode, c.tensor(value) if isinstance(value, Value | Dim) else value or 0)


@converts(*(f"{kind}_pad{count}d" for kind in ("reflection", "replication") for count in (1, 2, 3)))
def _pad_by_name(c: Call, x: Value, pads: Sequence[Any]) -> Value:
    return _pad(c, x, pads, "reflect" if "reflection" in str(c.node.target) else "replicate", 0)
