"""Constants, shapes, and the ops that rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx import TensorProto

from .... import dims, ops
from ....dims import Dim, Size
from ....dtypes import F32, I64
from ....ir import Value
from ....ops.contract.checks import fixed, normal_axis
from ...common import offsets
from ...common.padding import padded, padded_after_cropping
from ...recognise.indices import concrete
from ...translate import composed
from ...translate.builder import ENDLESS
from ..builder import OnnxBuilder
from ..tensors import dtype_of
from .table import Ints, choose, converts, require

_BORDERS = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_DEPTH_FIRST = {"DCR": False, "CRD": True}


def listed(g: OnnxBuilder, operand: Value | None, attribute: Ints | None, what: str) -> list[int] | None:
    """Whole numbers that were an attribute in older versions, and are an input in newer ones."""
    return g.ints(operand, what) if operand is not None else None if attribute is None else list(attribute)


def sizes_in(g: OnnxBuilder, operand: Value, what: str) -> list[Size]:
    require(operand.dtype.is_integer, f"{what} must be integers, and is {operand.type}")
    return g.numbers(operand, what)


def moved(g: OnnxBuilder, x: Value, source: int, target: int) -> Value:
    perm = [axis for axis in range(x.rank) if axis != source]
    return g.transpose(x, *perm[:target], source, *perm[target:])


def joined(g: OnnxBuilder, parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else g(ops.Concat(axis=axis), *parts)


@converts("Identity", 1, 25)
def identity(g: OnnxBuilder, x: Any) -> Any:
    return x


@converts("Constant", 1, 25)
def constant(
    g: OnnxBuilder,
    *,
    value: TensorProto | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Value:
    given = [each for each in (value, value_float, value_floats, value_int, value_ints) if each is not None]
    require(len(given) == 1, "it must have exactly one value attribute")
    if value is not None:
        return g.tensor(value, g.results[0], initializer=False)
    return g.constant(given[0], F32 if value_int is None and value_ints is None else I64)


@converts("ConstantOfShape", 9, 25)
def constant_of_shape(g: OnnxBuilder, shape: Value, *, value: TensorProto | None = None) -> Value:
    fill = g.constant(0, F32) if value is None else g.reshape(g.tensor(value, "", initializer=False))
    return g.expand(fill, *_natural(sizes_in(g, shape, "the shape")))


@converts("Shape", 1, 25)
def shape_of(g: OnnxBuilder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return g.measured(x.shape[start:end])


@converts("Size", 1, 25)
def size_of(g: OnnxBuilder, x: Value) -> Value:
    return g.reshape(g.measured([x.type.numel]))


@converts("Range", 11, 27)
def arange(g: OnnxBuilder, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    require(stash_type == TensorProto.FLOAT or not start.dtype.is_half, f"stash_type {stash_type} is not implemented")
    if start.dtype.is_integer and not g.is_fixed(start):
        (first,), (stop,) = offsets.positions_in(g, start, "start"), offsets.positions_in(g, limit, "limit")
        return g.cast(offsets.run(g, first, stop, g.integer(delta, "delta")), start.dtype)
    first, stop, step = g.number(start, "start"), g.number(limit, "limit"), g.number(delta, "delta")
    return g(ops.Arange(start=first, stop=stop, step=step, dtype=start.dtype))


@converts("EyeLike", 9, 22)
def eye_like(g: OnnxBuilder, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    rows, columns = x.shape
    diagonal = g(ops.Equal(), g(ops.Add(), g.positions(rows, 1), k), g.positions(columns))
    return g.cast(diagonal, x.dtype if dtype is None else dtype_of(dtype))


@converts("Reshape", 5, 25)
def reshape(g: OnnxBuilder, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    asked = sizes_in(g, shape, "the shape")
    sizes = [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(asked)]
    if -1 not in sizes and (count := dims.product(sizes)) != x.type.numel:
        g.free.equate(count, x.type.numel)
        free = [[size for size in each if isinstance(size, Dim)] for each in (x.shape, sizes)]
        if dims.is_polynomial(count - x.type.numel) and len(free[0]) == len(free[1]):
            for old, new in zip(*free, strict=True):  # the sizes were taken from another input
                g.free.equate(old, new)
    return g.reshape(x, *sizes)


@converts("Flatten", 1, 25)
def flatten(g: OnnxBuilder, x: Value, *, axis: int = 1) -> Value:
    require(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for shape {list(x.shape)}")
    if axis == 1 and x.rank > 2:
        return g(ops.Flatten(), x)
    return g.reshape(x, dims.product(x.shape[:axis]), dims.product(x.shape[axis:]))


@converts("Squeeze", 1, 25)
def squeeze(g: OnnxBuilder, x: Value, given: Value | None = None, *, axes: Ints | None = None) -> Value:
    if not (chosen := listed(g, given, axes, "axes")):
        chosen = [axis for axis, size in enumerate(x.shape) if size == 1]
        for name in dims.symbols(*x.shape):
            g.note(
                f"A Squeeze without axes would remove the free dim {name} when its size is 1. "
                "The spec always keeps that axis."
            )
    for axis in chosen:
        x = g.fit(x, normal_axis(axis, x.type), 1)
    return g.squeeze(x, *chosen)


@converts("Unsqueeze", 1, 25)
def unsqueeze(g: OnnxBuilder, x: Value, given: Value | None = None, *, axes: Ints | None = None) -> Value:
    return g.unsqueeze(x, *listed(g, given, axes, "axes") or ())


@converts("Transpose", 1, 25)
def transpose(g: OnnxBuilder, x: Value, *, perm: Ints | None = None) -> Value:
    return g.transpose(x, *(reversed(range(x.rank)) if perm is None else perm))


@converts("Concat", 4, 13)
def concat(g: OnnxBuilder, *parts: Value, axis: int) -> Value:
    return joined(g, parts, axis)


@converts("Expand", 8, 13)
def expand(g: OnnxBuilder, x: Value, shape: Value) -> Value:
    sizes = _natural(sizes_in(g, shape, "the shape"))
    sizes = [*x.shape[: max(x.rank - len(sizes), 0)], *sizes]
    for axis in range(-x.rank, 0):
        if 1 not in (sizes[axis], x.shape[axis]):
            g.common([sizes[axis], x.shape[axis]])
            x = g.fit(x, axis, sizes[axis])
        elif sizes[axis] == 1:
            sizes[axis] = x.shape[axis]
    return g.expand(x, *sizes)


@converts("Tile", 6, 13)
def tile(g: OnnxBuilder, x: Value, repeats: Value) -> Value:
    return g.tile(x, *_natural(sizes_in(g, repeats, "repeats")))


@converts("Slice", 1, 13)
def slice_(
    g: OnnxBuilder,
    x: Value,
    *given: Value | None,
    starts: Sequence[Size] = (),
    ends: Sequence[Size] = (),
    axes: Ints | None = None,
) -> Value:
    first, last, along, strides = (*given, None, None, None, None)[:4]
    if first is not None and last is not None:
        require(
            first.dtype.is_integer and last.dtype.is_integer, f"starts and ends must be integers, and not {first.dtype}"
        )
        starts, ends = offsets.positions_in(g, first, "starts"), offsets.positions_in(g, last, "ends")
    axes = listed(g, along, axes, "axes") or range(len(starts))
    for axis, start, end, step in zip(
        axes, starts, ends, listed(g, strides, None, "steps") or [1] * len(axes), strict=True
    ):
        size = x.shape[normal_axis(axis, x.type)]
        step = max(min(step, ENDLESS), -ENDLESS)  # a larger one takes the same element, and overflows a stride
        if step < 0 and end in (2**31 - 1, 2**63 - 1):
            end = -ENDLESS  # to onnxruntime these mean no end, in either direction
        if step < 0 and isinstance(start, int) and start < -1:  # before the front, Python would take no element
            start = dims.maximum(start + size, 0) if start > -ENDLESS else 0
        if step > 0 and isinstance(size, Dim) and isinstance(end, int) and -(2**31) < end < 0:
            end += size  # were that negative the result would be empty, so it need not be clamped
        beyond = isinstance(end, Dim) and dims.bounds(end - size)[0] >= 0 and step > 0
        x = offsets.sliced(g, x, axis, start, None if beyond else end, step)
    return x


@converts("Split", 2, 18)
def split_(
    g: OnnxBuilder,
    x: Value,
    given: Value | None = None,
    *,
    axis: int = 0,
    split: Sequence[Size] | None = None,
    num_outputs: int | None = None,
) -> tuple[Value, ...]:
    axis, count = normal_axis(axis, x.type), num_outputs or len(g.results)
    require(count == len(g.results), f"num_outputs is {count}, and it has {len(g.results)} outputs")
    if not (sizes := split if given is None else sizes_in(g, given, "split")):
        if num_outputs is None:
            g.free.equate(x.shape[axis] % count, 0)
        part = (x.shape[axis] + (count - 1 if num_outputs else 0)) // count
        sizes = [*[part] * (count - 1), x.shape[axis] - part * (count - 1) if num_outputs else part]
    return cut(g, x, axis, sizes)


def cut(g: OnnxBuilder, x: Value, axis: int, sizes: Sequence[Size]) -> tuple[Value, ...]:
    x = g.fit(x, axis, sum(_natural(sizes)))
    if 0 in sizes or len(sizes) == 1:
        require(x.shape[axis] == sum(sizes), f"the parts {list(sizes)} do not add up to the axis of {x.shape[axis]}")
        return tuple(g.slice(x, axis, sum(sizes[:index]), sum(sizes[: index + 1])) for index in range(len(sizes)))
    return g.apply(ops.Split(axis=axis, sizes=tuple(sizes)), x)


@converts("Pad", 2, 25)
def pad(
    g: OnnxBuilder,
    x: Value,
    given: Value | None = None,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
    pads: Ints | None = None,
    value: float = 0,
) -> Value:
    for amount in sizes_in(g, given, "pads") if given else ():
        g.free.steady(amount)
    amounts: Sequence[Size] = sizes_in(g, given, "pads") if given else pads or []
    along = range(x.rank) if axes is None else [normal_axis(axis, x.type) for axis in g.ints(axes, "axes")]
    by_axis = dict(zip(along, zip(amounts[: len(along)], amounts[len(along) :], strict=True), strict=True))
    pairs = [by_axis.get(axis, (0, 0)) for axis in range(x.rank)]
    if mode != "constant":
        return padded_after_cropping(g, x, pairs, choose("mode", mode, _BORDERS))
    if fill is None or not fill.type.numel:
        return padded(g, x, pairs, value=value)
    return padded(g, x, pairs, value=g.number(fill, "constant_value") if concrete(g, fill) is not None else fill)


@converts("DepthToSpace", 1, 28)
def depth_to_space(g: OnnxBuilder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    fixed(x.shape[1], "x", "the channel count")
    return composed.depth_to_space(g, x, blocksize, depth_first=choose("mode", mode, _DEPTH_FIRST))


@converts("SpaceToDepth", 1, 28)
def space_to_depth(g: OnnxBuilder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    for size in x.shape[2:]:
        g.free.equate(size % blocksize, 0)
    return composed.space_to_depth(g, x, blocksize, depth_first=choose("mode", mode, _DEPTH_FIRST))


def _natural(sizes: Sequence[Size]) -> list[Size]:
    require(all(isinstance(size, Dim) or size >= 0 for size in sizes), f"{list(sizes)} holds a negative size")
    return list(sizes)
