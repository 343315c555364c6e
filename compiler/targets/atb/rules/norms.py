"""Normalisations."""

from __future__ import annotations

import math

from .... import ops
from ....dims import Size
from ....dtypes import F32, I32
from ....ir import TensorType, Value
from ..lowering import FLOAT, HALF, Lowering, Rule, only
from ..ops import Params
from .movement import take

_SMALLEST_EPSILON = 2e-38


def epsilon(b: Lowering, eps: float) -> float:
    if not _SMALLEST_EPSILON < eps < 1e38:
        b.refuse(f"ATB refuses an eps of {eps:g}", "use one above 2e-38")
    return eps


def lower_rms_norm(b: Lowering, op: ops.RmsNorm, x: Value, weight: Value) -> Value:
    width = weight.type.numel
    if x.dtype is F32:
        gain = b(ops.Add(), weight, 1) if op.plus_one else weight
        return _wide_rms_norm(b, op, b.reshape(x, x.type.numel // width, width), b.reshape(gain, width))
    rows, weight = b.reshape(x, *x.shape[: -weight.rank], width), b.reshape(weight, width)
    if width % 16 != 0:  # the kernel needs a multiple of 16, and a row that is repeated keeps its mean square
        places = _repeated(b, "repeated", width, 16 // math.gcd(width, 16) if isinstance(width, int) else 16)
        longer = b(op, take(b, rows, places, rows.rank - 1), take(b, weight, places, 0))
        return b.narrow(longer, rows.rank - 1, 0, width)
    norm: Params = {"epsilon": epsilon(b, op.eps), **({"modelType": "GEMMA_MODEL"} if op.plus_one else {})}
    return b.kernel("RmsNorm", {"layerType": "RMS_NORM_NORM", "normParam": norm}, [rows, weight], rows.type)


def _repeated(b: Lowering, label: str, width: Size, times: int) -> Value:
    return b.host(label, "positions_repeated", TensorType(I32, (times * width,)), count=width, times=times)


def _wide_rms_norm(b: Lowering, op: ops.RmsNorm, rows: Value, weight: Value) -> Value:
    """RmsNorm has no float32, and LayerNorm has. A row that is followed by its negative has a mean of 0.

    The kernel's mean is only near 0, which a small element would show. It cancels between the two halves.
    """
    width = weight.shape[0]
    twice = _repeated(b, "twice", width, 2)
    signs = b.host("signs", "signs", TensorType(F32, (2 * width,)), count=width)
    mirrored = b(ops.Div(), take(b, rows, twice, 1), signs)
    both = b(ops.LayerNorm(eps=op.eps), mirrored, take(b, weight, twice, 0))
    return b(ops.Mul(), b(ops.Sub(), b.narrow(both, 1, 0, width), b.narrow(both, 1, width, width)), 0.5)


def lower_layer_norm(b: Lowering, op: ops.LayerNorm, x: Value, weight: Value, bias: Value | None = None) -> Value:
    rows = x if x.rank > weight.rank else b.reshape(x, 1, *x.shape)
    axis = rows.rank - weight.rank
    norm = {"epsilon": epsilon(b, op.eps), "beginNormAxis": axis, "beginParamsAxis": axis}
    operands = [rows, weight, bias or b.full(weight.shape, 0, x.dtype, "bias")]
    return b.kernel("LayerNorm", {"layerType": "LAYER_NORM_NORM", "normParam": norm}, operands, rows.type)


def lower_group_norm(b: Lowering, op: ops.GroupNorm, x: Value, *affine: Value) -> Value:
    rows = op.rows(b, x)
    normed = b(ops.LayerNorm(eps=op.eps), rows, b.full(rows.shape[2:], 1, x.dtype, "ones"))
    return op.affine(b, b.reshape(normed, *x.shape), *affine)


def lower_batch_norm(b: Lowering, op: ops.BatchNorm, x: Value, *statistics: Value) -> Value:
    """The statistics are folded into one scale and one shift when the weights are loaded."""
    if computed := [value.name for value in statistics if not b.is_stored(value)]:
        b.refuse(f"ATB has no float32 root, so '{computed[0]}' must be known at load", "declare it under weights")
    factors = []
    for label, table in (("scale", "norm_scale"), ("shift", "norm_shift")):
        factor = b.host(label, table, statistics[0].type, *statistics, eps=op.eps)
        factors.append(b.reshape(factor, -1, *[1] * (x.rank - 2)))
    return b(ops.Add(), b(ops.Mul(), x, factors[0]), factors[1])


RULES: dict[type[ops.Op], Rule] = {
    ops.RmsNorm: only(FLOAT, lower_rms_norm),
    ops.LayerNorm: only(FLOAT, lower_layer_norm),
    ops.GroupNorm: only(HALF, lower_group_norm),
    ops.BatchNorm: only(HALF, lower_batch_norm),
}
