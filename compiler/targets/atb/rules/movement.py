"""Data movement. A kernel's parameters are fixed, so whatever depends on a free dim goes through Gather."""

from __future__ import annotations

from typing import Any

from .... import dims, ops
from ....dims import Dim, Size
from ....dtypes import BOOL, F16, F32, F64, I8, I32, I64
from ....ir import TensorType, Value
from ....ops.internal import Assign, Copy
from ..lowering import FLOAT, HALF, Lowering, Rule, only
from ..ops import Params, copy_of, passed_shape
from .elementwise import elewise
from .float32 import moved_in_parts
from .int8 import from_int8, to_int8

_SLICED = (*FLOAT, I8, BOOL, I32)


def take(b: Lowering, x: Value, indices: Value, axis: int, what: str = "gather", **more: Any) -> Value:
    """Gather, with indices that are known to be in range and not negative."""
    if x.dtype is BOOL:
        return b.cast(take(b, b.cast(x, F16), indices, axis, what, **more), BOOL)
    if x.dtype is I8:
        return to_int8(b, take(b, from_int8(b, x, F16), indices, axis, what, **more))
    b.need(what, x, (*FLOAT, I32, I64))
    flat = b.tensor(indices)
    taken = b.kernel("Gather", {"axis": axis}, [x, flat], ops.Gather(axis=axis).infer(x.type, flat.type), **more)
    return b.reshape(taken, *ops.Gather(axis=axis).infer(x.type, indices.type).shape)


def positions(b: Lowering, start: Size, stop: Size, step: Size, count: Size) -> Value:
    return b.host("positions", "positions", TensorType(I32, (count,)), start=start, stop=stop, step=step)


def _from_the_front(b: Lowering, indices: Value, size: Size) -> Value:
    """ATB does not promise to wrap a negative index, so index + size is looked up in 0..size-1, twice over."""
    if indices.is_literal and indices.data < 0:
        return b.reshape(positions(b, size + indices.data, size + indices.data + 1, 1, 1))
    if indices.is_constant and (indices.is_literal or indices.data.min() >= 0):
        return indices
    if isinstance(size, int) and b.at_load(indices):
        return b.prepared(ops.Mod(rounding="floor"), indices, size)
    offset = b.host("size", "tensor", TensorType(indices.dtype, (1,)), values=(size,))
    twice = b.host("wrap", "positions_repeated", TensorType(I32, (2 * size,)), count=size, times=2)
    shifted = b.kernel(
        "Elewise", {"elewiseType": "ELEWISE_ADD"}, [indices, offset], indices.type, label="shifted", shared=True
    )
    return take(b, twice, shifted, 0, label="wrapped", shared=True)


def lower_gather(b: Lowering, op: ops.Gather, table: Value, indices: Value) -> Value:
    return take(b, table, _from_the_front(b, indices, table.shape[op.axis]), op.axis)


def lower_take_along(b: Lowering, op: ops.TakeAlong, x: Value, indices: Value) -> Value:
    """The place of each element in the flattened `x` is that of the start of its line, and so many strides more."""
    size, stride = x.shape[op.axis], dims.product(x.shape[op.axis + 1 :])
    places = _from_the_front(b, indices, size)
    if isinstance(stride, int) and b.at_load(places):
        steps = b.prepared(ops.Mul(), b.converted(places, I32), stride)
    else:
        steps = take(b, positions(b, 0, size * stride, stride, size), places, 0)
    lines = indices.type.with_axis(op.axis, 1).shape
    starts = b.host("starts", "line_starts", TensorType(I32, lines), count=x.type.numel, whole=x.shape, lines=lines)
    return take(b, b.reshape(x, -1), b(ops.Add(), steps, starts), 0, op.name)


def lower_copy(b: Lowering, op: Copy, x: Value) -> Value:
    if x.dtype is F64 and b.is_stored(x):
        return b.host("copy", "copy", x.type, x)
    b.need("tensors", x, (*_SLICED, I64))
    tensor = b.tensor(x)
    return b(copy_of(tensor.type), tensor)


def lower_assign(b: Lowering, op: Assign, state: Value, x: Value) -> Value:
    x = b.reshape(x, *passed_shape(x.type))
    return b(copy_of(x.type, "assign").replace(results=(state.type,), overwrites=(1,), unread=1), x, state)


def lower_transpose(b: Lowering, op: ops.Transpose, x: Value) -> Value:
    moved = [axis for axis in op.perm if x.shape[axis] != 1]
    if moved == sorted(moved):  # no element moves, so it is only a reshape
        return x
    b.need("transpose", x, (*FLOAT, I8, BOOL, I32, I64))
    if x.dtype is F32:
        return moved_in_parts(b, op, x)
    return b.kernel("Transpose", {"perm": op.perm}, [x], op.infer(x.type))


def lower_slice(b: Lowering, op: ops.Slice, x: Value) -> Value:
    result, size = op.infer(x.type), x.shape[op.axis]
    (start, stop), count = op.span, result.shape[op.axis]
    offset = start - size if isinstance(start, Dim) else start  # a negative offset counts from the end
    length = -1 if stop == size and isinstance(count, Dim) else count
    if op.step != 1 or x.dtype not in _SLICED or isinstance(offset, Dim) or isinstance(length, Dim):
        return take(b, x, positions(b, start, stop, op.step, count), op.axis, "slice of this kind")
    offsets, sizes = [0] * x.rank, [-1] * x.rank
    offsets[op.axis], sizes[op.axis] = offset, length
    return b.kernel("Slice", {"offsets": offsets, "size": sizes}, [x], result)


def lower_split(b: Lowering, op: ops.Split, x: Value) -> Any:
    sizes = op.sizes or ()
    equal = len(set(sizes)) == 1
    if len(sizes) not in (2, 3) or x.dtype not in HALF or not (equal or all(isinstance(s, int) for s in sizes)):
        return op.decompose(b, x)
    params: Params = {"splitDim": op.axis, "splitNum": len(sizes), **({} if equal else {"splitSizes": sizes})}
    return b.kernels("Split", params, [x], op.infer(x.type))


def lower_concat(b: Lowering, op: ops.Concat, *parts: Value) -> Value:
    if len(parts) == 1:
        return parts[0]
    if parts[0].dtype is BOOL:
        return b.cast(b(op, *(b.cast(part, F16) for part in parts)), BOOL)
    b.need("concat", parts[0], FLOAT)
    if parts[0].dtype is F32:
        return moved_in_parts(b, op, *parts)
    middle = (len(parts) + 1) // 2
    halves = [b(op, *parts[:middle]), b(op, *parts[middle:])]
    return b.kernel("Concat", {"concatDim": op.axis}, halves, op.infer(*(half.type for half in halves)))


def lower_expand(b: Lowering, op: ops.Expand, x: Value) -> Value:
    if x.is_literal and op.shape:
        return b.full(op.shape, x.data, x.dtype)
    x = b.reshape(x, *(1,) * (len(op.shape) - x.rank), *x.shape)
    if x.dtype is BOOL and x.shape != op.shape:
        return elewise(b, "LOGICAL_OR", x, b.full(op.shape, False, BOOL))
    for axis, size in enumerate(op.shape):
        if size != x.shape[axis]:
            x = take(b, x, b.full((size,), 0, I32, "zeros"), axis, "expand")
    return x


def lower_pad(b: Lowering, op: ops.Pad, x: Value) -> Value:
    if padded := op.decompose(b, x):
        return padded
    for axis, pair in enumerate(op.pads):
        before, after = (
            [b.full(x.type.with_axis(axis, n).shape, op.value, x.dtype, "border")] if n else [] for n in pair
        )
        x = b(ops.Concat(axis=axis), *before, x, *after)
    return x


def lower_arange(b: Lowering, op: ops.Arange) -> Value:
    table = "float_range" if op.dtype.is_float else "integer_range"
    return b.host("arange", table, op.infer(), start=op.start, step=op.step, count=op.count)


RULES: dict[type[ops.Op], Rule] = {
    ops.Identity: lambda b, op, x: x,
    ops.Transpose: lower_transpose,
    ops.Slice: lower_slice,
    ops.Split: lower_split,
    ops.Concat: lower_concat,
    ops.Expand: lower_expand,
    ops.Gather: lower_gather,
    ops.TakeAlong: lower_take_along,
    ops.Pad: only((*FLOAT, BOOL), lower_pad),
    ops.Arange: lower_arange,
    ops.Constant: lambda b, op: b.host("constant", "tensor", op.infer(), values=op.value),
    Copy: lower_copy,
    Assign: only((*_SLICED, I64), lower_assign, "tensors"),
}
