"""Normalisations."""

from __future__ import annotations

from onnx import TensorProto

from .... import dims, ops
from ....dtypes import F32, DType
from ....ir import Value
from ....ops.contract.checks import fixed, normal_axis
from ...common import pooling
from ...translate import composed
from ..builder import OnnxBuilder
from .elementwise import added
from .table import choose, converts, require


def _check_stash(stash_type: int) -> None:
    """A spec's norms compute in float32, or in float64 for that dtype, so no precision that is asked for is lost."""
    require(stash_type in (TensorProto.FLOAT, TensorProto.DOUBLE), f"stash_type {stash_type} is not implemented")


def _in_one_dtype(g: OnnxBuilder, op: ops.Op, result: DType, *operands: Value) -> Value:
    dtypes = {operand.dtype for operand in operands}
    dtype = max([*dtypes, F32] if len(dtypes) > 1 else dtypes, key=lambda dtype: dtype.itemsize)
    return g.cast(g(op, *(g.cast(operand, dtype) for operand in operands)), result)


@converts("BatchNormalization", 7, 15)
def batch_norm(
    g: OnnxBuilder,
    x: Value,
    *statistics: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    require(not training_mode and not any(g.results[1:]), "it is in training mode; export after eval()")
    require(spatial, "spatial 0 is not implemented")
    x = g.fit(x, 1, statistics[0].shape[0])
    return _in_one_dtype(g, ops.BatchNorm(eps=epsilon), x.dtype, x, *statistics)


@converts("InstanceNormalization", 6, 22)
def instance_norm(g: OnnxBuilder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    channels = fixed(scale.shape[0], "scale", "the channel count")
    return g(ops.GroupNorm(groups=channels, eps=epsilon), g.fit(x, 1, channels), scale, bias)


@converts("GroupNormalization", 18, 21)
def group_norm(
    g: OnnxBuilder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    _check_stash(stash_type)
    if g.version == 18:  # one scale and one bias for each group
        shape = num_groups, x.shape[1] // num_groups
        scale, bias = (g.reshape(g.expand(g.unsqueeze(each, 1), *shape), x.shape[1]) for each in (scale, bias))
    return g(ops.GroupNorm(groups=num_groups, eps=epsilon), x, scale, bias)


def _trailing(g: OnnxBuilder, op: ops.Op, x: Value, axis: int, scale: Value, bias: Value | None = None) -> Value:
    """ONNX lets the scale and the bias broadcast. Those that are not as the spec's op wants them are applied after."""
    if scale.rank == x.rank - axis and 1 not in scale.shape:
        for each in range(-scale.rank, 0):
            x = g.fit(x, each, scale.shape[each])
    shape = x.shape[axis:]

    def fits(operand: Value) -> bool:
        return operand.shape[-len(shape) :] == shape and operand.type.numel == dims.product(shape)

    if not fits(scale):
        normed = g.cast(g(op, x, g.full(1, x.dtype, *shape)), scale.dtype)
        return added(g, g(ops.Mul(), normed, scale), bias)
    inside = [g.reshape(each, *shape) for each in (scale, bias) if each is not None and fits(each)]
    return added(g, _in_one_dtype(g, op, scale.dtype, x, *inside), None if len(inside) == 2 else bias)


@converts("LayerNormalization", 1, 17, foreign=True)
def layer_norm(
    g: OnnxBuilder,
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
    y = _trailing(g, ops.LayerNorm(eps=epsilon), x, axis, scale, bias)
    if not g.wants(1) and not g.wants(2):
        return (y,)
    require(stash_type == TensorProto.FLOAT, f"stash_type {stash_type} is not implemented for the statistics")
    mean, _, inverse = composed.statistics(g, g.cast(x, F32), range(axis, x.rank), epsilon)
    return y, mean, inverse


@converts("RMSNormalization", 23, 23)
@converts("SimplifiedLayerNormalization", 1, 1, foreign=True)
def rms_norm(
    g: OnnxBuilder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    _check_stash(stash_type)
    return _trailing(g, ops.RmsNorm(eps=epsilon), x, normal_axis(axis, x.type), scale)


@converts("LpNormalization", 1, 22)
def lp_norm(g: OnnxBuilder, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    wide, summed = g.widen(x), ops.Sum(axes=(axis,), keepdims=True)
    squared = choose("p", p, {1: False, 2: True})
    norm = g(ops.Sqrt(), g(summed, g(ops.Mul(), wide, wide))) if squared else g(summed, g(ops.Abs(), wide))
    return g.cast(g(ops.Div(), wide, g(ops.Where(), g(ops.Equal(), norm, 0), 1, norm)), x.dtype)


@converts("LRN", 1, 13)
def local_response_norm(
    g: OnnxBuilder, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    return pooling.local_response_norm(g, x, 1, size, alpha / max(size, 1), beta, bias)
