"""Normalisations."""

from __future__ import annotations

from onnx import TensorProto

from .... import dims, ops
from ....dtypes import F32, DType
from ....ir import Value
from ....ops.contract.op import fixed, normal_axis
from ..draft import OnnxDraft
from .elementwise import added, total
from .movement import padded
from .table import choose, require, rule


def _check_stash(stash_type: int) -> None:
    """A spec's norms compute in float32, or in float64 for that dtype, so no precision that is asked for is lost."""
    require(stash_type in (TensorProto.FLOAT, TensorProto.DOUBLE), f"stash_type {stash_type} is not implemented")


def _in_one_dtype(d: OnnxDraft, op: ops.Op, result: DType, *operands: Value) -> Value:
    dtypes = {operand.dtype for operand in operands}
    dtype = max([*dtypes, F32] if len(dtypes) > 1 else dtypes, key=lambda dtype: dtype.itemsize)
    return d.cast(d(op, *(d.cast(operand, dtype) for operand in operands)), result)


@rule("BatchNormalization", 7, 15)
def batch_norm(
    d: OnnxDraft,
    x: Value,
    *statistics: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    require(not training_mode and not any(d.results[1:]), "it is in training mode; export after eval()")
    require(spatial, "spatial 0 is not implemented")
    x = d.fit(x, 1, statistics[0].shape[0])
    return _in_one_dtype(d, ops.BatchNorm(eps=epsilon), x.dtype, x, *statistics)


@rule("InstanceNormalization", 6, 22)
def instance_norm(d: OnnxDraft, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    channels = fixed(scale.shape[0], "scale", "the channel count")
    return d(ops.GroupNorm(groups=channels, eps=epsilon), d.fit(x, 1, channels), scale, bias)


@rule("GroupNormalization", 18, 21)
def group_norm(
    d: OnnxDraft, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    _check_stash(stash_type)
    if d.version == 18:  # one scale and one bias for each group
        shape = num_groups, x.shape[1] // num_groups
        scale, bias = (d.reshape(d.expand(d.unsqueeze(each, 1), *shape), x.shape[1]) for each in (scale, bias))
    return d(ops.GroupNorm(groups=num_groups, eps=epsilon), x, scale, bias)


def _trailing(d: OnnxDraft, op: ops.Op, x: Value, axis: int, scale: Value, bias: Value | None = None) -> Value:
    """ONNX lets the scale and the bias broadcast. Those that are not as the spec's op wants them are applied after."""
    if scale.rank == x.rank - axis and 1 not in scale.shape:
        for each in range(-scale.rank, 0):
            x = d.fit(x, each, scale.shape[each])
    shape = x.shape[axis:]

    def fits(operand: Value) -> bool:
        return operand.shape[-len(shape) :] == shape and operand.type.numel == dims.product(shape)

    if not fits(scale):
        normed = d.cast(d(op, x, d.full(1, x.dtype, *shape)), scale.dtype)
        return added(d, d(ops.Mul(), normed, scale), bias)
    inside = [d.reshape(each, *shape) for each in (scale, bias) if each is not None and fits(each)]
    return added(d, _in_one_dtype(d, op, scale.dtype, x, *inside), None if len(inside) == 2 else bias)


@rule("LayerNormalization", 1, 17, foreign=True)
def layer_norm(
    d: OnnxDraft,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, ...]:
    _check_stash(stash_type)
    axis = normal_axis(axis, x.type)
    y = _trailing(d, ops.LayerNorm(eps=epsilon), x, axis, scale, bias)
    if not d.wants(1) and not d.wants(2):
        return (y,)
    require(stash_type == TensorProto.FLOAT, f"stash_type {stash_type} is not implemented for the statistics")
    wide, average = d.cast(x, F32), ops.Mean(axes=tuple(range(axis, x.rank)), keepdims=True)
    centred = d(ops.Sub(), wide, mean := d(average, wide))
    return y, mean, d(ops.Rsqrt(), d(ops.Add(), d(average, d(ops.Mul(), centred, centred)), epsilon))


@rule("RMSNormalization", 23, 23)
@rule("SimplifiedLayerNormalization", 1, 1, foreign=True)
def rms_norm(
    d: OnnxDraft, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    _check_stash(stash_type)
    return _trailing(d, ops.RmsNorm(eps=epsilon), x, normal_axis(axis, x.type), scale)


@rule("LpNormalization", 1, 22)
def lp_norm(d: OnnxDraft, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    wide, summed = d.cast(x, x.dtype.wide), ops.Sum(axes=(axis,), keepdims=True)
    squared = choose("p", p, {1: False, 2: True})
    norm = d(ops.Sqrt(), d(summed, d(ops.Mul(), wide, wide))) if squared else d(summed, d(ops.Abs(), wide))
    return d.cast(d(ops.Div(), wide, d(ops.Where(), d(ops.Equal(), norm, 0), 1, norm)), x.dtype)


@rule("LRN", 1, 13)
def local_response_norm(
    d: OnnxDraft, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    require(0 < size <= 64, f"size {size} is not implemented")
    dtype, x = x.dtype, d.cast(x, x.dtype.wide)
    squares = padded(d, d(ops.Mul(), x, x), [((size - 1) // 2, size // 2), *[(0, 0)] * (x.rank - 2)])
    around = total(d, *(d.slice(squares, 1, start, start + x.shape[1]) for start in range(size)))
    return d.cast(d(ops.Div(), x, d(ops.Pow(), d(ops.Add(), d(ops.Mul(), around, alpha / size), bias), beta)), dtype)
