"""Quantised products: the int8 Linear, W8A8MatMul, W8A16MatMul and W4A16MatMul."""

from __future__ import annotations

import math

from ..... import dims, ops
from .....dtypes import BF16, F16, F32, I64, DType
from .....ir import TensorType, Value
from ...lowering import HALF, Lowering, Rule, only
from ...ops import Params
from ...sorted_rows import MAX_WIDTH
from ..elementwise import ACL_NAMES
from ..int8 import from_int8
from ..products import linear

_GROUP_MULTIPLE = 32
_STEPS_OF_16 = 1.5 * 2**14
"""Beside it, a float16 has room only for multiples of 16."""


def _matrix(b: Lowering, x: Value) -> Value:
    return b.reshape(x, dims.product(x.shape[:-1]), x.shape[-1])


def need_half_result(b: Lowering, dtype: DType) -> None:
    b.need("result of an int8 product", TensorType(dtype, ()), HALF)


def as_offset(b: Lowering, zero: Value, dtype: DType) -> Value:
    """The kernels add their offset, where a zero point is subtracted."""
    if source := b.at_load(zero):
        return b.host("offset", "negated", TensorType(dtype, zero.shape), source)
    return b(ops.Neg(), from_int8(b, zero, dtype))


def _scaled_by_token(
    b: Lowering, dtype: DType, q: Value, token_scale: Value, weight: Value, scale: Value, *bias: Value
) -> Value:
    rows = _matrix(b, q)
    result = TensorType(dtype, (rows.shape[0], weight.shape[0]))
    operands = [rows, weight, scale, b.reshape(token_scale, rows.shape[0])]
    if not b.has("W8A8MatMul"):
        if bias and bias[0].dtype is not dtype:
            b.refuse("only W8A8MatMul takes an int_bias with a computed scale", "make the scale a weight")
        per_token: Params = {"hasBias": False, "outDataType": ACL_NAMES[dtype], "quantMode": "PER_TOKEN"}
        y = b.kernel("Linear", per_token, operands, result)
        return b(ops.Add(), y, *bias) if bias else y
    if b.fixed(rows.shape[1], "width of an int8 product") > MAX_WIDTH:
        b.refuse(f"W8A8MatMul takes at most {MAX_WIDTH} columns", "split the product, or use --tensor-parallel")
    params = {"transposeB": True, "hasBias": bool(bias), "isBF16": dtype is BF16, "hasPerTokenScale": True}
    return b.kernel("W8A8MatMul", params, [*operands, *bias], result)


def lower_dynamic_linear(b: Lowering, op: ops.DynamicLinear, *operands: Value) -> Value:
    need_half_result(b, op.dtype)
    return _scaled_by_token(b, op.dtype, *operands)


def lower_static_linear(
    b: Lowering, op: ops.StaticLinear, q: Value, weight: Value, scale: Value, *bias: Value
) -> Value:
    """For float16, Linear wants the bits of its scale in an int64, which only the host can make."""
    need_half_result(b, op.dtype)
    rows = _matrix(b, q)
    if op.dtype is not BF16:
        if not (source := b.at_load(scale)):
            return _scaled_by_token(b, op.dtype, rows, b.full(rows.shape[:1], 1, F32, "ones"), weight, scale, *bias)
        scale = b.host("scale_bits", "float_bits", TensorType(I64, scale.shape), source)
    params: Params = {"hasBias": bool(bias), "outDataType": ACL_NAMES[op.dtype]}
    return b.kernel(
        "Linear", params, [rows, weight, *bias, scale], TensorType(op.dtype, (rows.shape[0], weight.shape[0]))
    )


def _weight_only(b: Lowering, bits: int, x: Value, weight: Value, scale: Value, offset: Value, *bias: Value) -> Value:
    groups = scale.shape[1]
    params = {"transposeB": True, "hasBias": bool(bias), "quantGroupSize": 0 if groups == 1 else x.shape[1] // groups}
    operands = [x, weight, scale, offset, *(b.converted(each, F32) if x.dtype is BF16 else each for each in bias)]
    return b.kernel(f"W{bits}A16MatMul", params, operands, x.type.with_axis(1, weight.shape[0]))


def _nibbles_by_rounding(b: Lowering, weight: Value, dtype: DType) -> Value:
    """The multiple of 16 below a byte gives its high nibble, and the nearest multiple gives its low nibble."""
    whole = from_int8(b, b.reshape(weight, weight.type.numel, 1), F16)
    below, nearest = (
        b(ops.Add(), b(ops.Add(), b(ops.Add(), whole, shift), _STEPS_OF_16), -_STEPS_OF_16) for shift in (-7.5, 0.5)
    )
    return b.cast(b(ops.Concat(axis=1), b(ops.Sub(), whole, nearest), b(ops.Mul(), below, 1 / 16)), dtype)


def _nibbles(b: Lowering, weight: Value, dtype: DType) -> Value:
    """Only a product takes nibbles apart. So an identity matrix multiplies short runs of the weight."""
    if not b.has("W4A16MatMul"):
        return _nibbles_by_rounding(b, weight, dtype)
    run = math.gcd(b.fixed(weight.shape[-1], "width of a 4-bit weight"), 32)
    runs = b.reshape(weight, weight.type.numel // run, run)
    identity = b.host("identity", "identity", TensorType(dtype, (2 * run, 2 * run)), size=2 * run)
    scale, offset = (b.full((runs.shape[0], 1), fill, dtype, label) for fill, label in ((1, "ones"), (0, "zeros")))
    return b.transpose(_weight_only(b, 4, identity, runs, scale, offset), 1, 0)


def widened_weight(b: Lowering, bits: int, weight: Value, scale: Value, zero: Value, dtype: DType) -> Value:
    """`(weight - zero) * scale`, made anew in each call. Only the product with the scale rounds, as in the kernels."""
    values = from_int8(b, weight, dtype) if bits == 8 else _nibbles(b, weight, dtype)
    depth = weight.shape[-1] * (8 // bits)
    values = b.reshape(values, scale.type.numel, depth // scale.shape[-1])
    offset, scale = (b.reshape(x, -1, 1) for x in (as_offset(b, zero, dtype), b.converted(scale, dtype)))
    return b.reshape(b(ops.Mul(), b(ops.Add(), values, offset), scale), *weight.shape[:-1], depth)


def lower_weight_only_linear(
    b: Lowering, op: ops.WeightOnlyLinear, x: Value, weight: Value, scale: Value, zero: Value, *bias: Value
) -> Value:
    groups = scale.shape[1]
    if not b.has(f"W{op.bits}A16MatMul") or (groups != 1 and x.shape[-1] // groups % _GROUP_MULTIPLE != 0):
        return linear(b, x, widened_weight(b, op.bits, weight, scale, zero, x.dtype), *bias)
    factors = b.converted(scale, x.dtype), as_offset(b, zero, x.dtype)
    return _weight_only(b, op.bits, _matrix(b, x), weight, *factors, *bias)


RULES: dict[type[ops.Op], Rule] = {
    ops.StaticLinear: lower_static_linear,
    ops.DynamicLinear: lower_dynamic_linear,
    ops.WeightOnlyLinear: only(HALF, lower_weight_only_linear, "matrix product"),
}
