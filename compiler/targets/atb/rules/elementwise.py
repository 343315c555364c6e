"""Arithmetic, activations, comparisons, selection and casts."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from .... import ops
from ....dtypes import BF16, BOOL, F16, F32, I8, I32, I64, DType
from ....ir import TensorType, Value, literal
from ....ops.contract.checks import broadcast
from ....ops.internal import Swiglu
from ..lowering import FLOAT, HALF, Lowering, Rule, only
from ..ops import Host
from .float32 import moved_in_parts
from .int8 import from_int8

_MOVES = (ops.Identity, ops.Reshape, ops.Flatten, ops.Expand, ops.Transpose, ops.Slice)
ACL_NAMES = {F16: "ACL_FLOAT16", BF16: "ACL_BF16", F32: "ACL_FLOAT", I32: "ACL_INT32", I64: "ACL_INT64"}


def elewise(b: Lowering, kind: str, *operands: Value, dtype: DType | None = None, **params: Any) -> Value:
    result = TensorType(dtype or operands[0].dtype, broadcast("b", *(x.shape for x in operands)))
    label = dtype.value if dtype and kind == "CAST" else kind.lower()
    return b.kernel("Elewise", {"elewiseType": f"ELEWISE_{kind}", **params}, operands, result, label=label)


def activation(b: Lowering, kind: str, x: Value, result: TensorType | None = None, **params: Any) -> Value:
    return b.kernel(
        "Activation", {"activationType": f"ACTIVATION_{kind}", **params}, [x], result or x.type, label=kind.lower()
    )


def plain(kind: str, dtypes: Collection[DType], kernel: Rule = elewise) -> Rule:
    return only(dtypes, lambda b, op, *operands: kernel(b, kind, *operands))


def lower_sub(b: Lowering, op: ops.Sub, x: Value, y: Value) -> Value:
    if x.dtype is F32:
        return b(ops.Add(), x, b(ops.Neg(), y))
    wide = I64 if x.dtype is I32 else x.dtype
    return b.cast(elewise(b, "SUB", b.cast(x, wide), b.cast(y, wide)), x.dtype)


def lower_mul(b: Lowering, op: ops.Mul, x: Value, y: Value) -> Value:
    for tensor, factor in ((x, y), (y, x)):
        if factor.is_literal and tensor.dtype in FLOAT and math.isfinite(factor.data):
            # The factor is a value of the dtype already, so it does not matter whether ATB rounds it first.
            return elewise(b, "MULS", tensor, mulsParam={"varAttr": factor.data})
    b.need("mul of two tensors", x, FLOAT)
    if x.dtype is F32:  # MUL has no float32, and REALDIV has
        return b(ops.Div(), x, b(ops.Div(), 1, y))
    return elewise(b, "MUL", x, y)


def lower_div(b: Lowering, op: ops.Div, x: Value, y: Value) -> Value:
    if op.decides:
        b.refuse(f"ATB has no division with {op.rounding} rounding")
    b.need("div", x, FLOAT)
    return elewise(b, "REALDIV", x, y)


def lower_pow(b: Lowering, op: ops.Pow, x: Value, y: Value) -> Value:
    if not y.is_literal or y.data not in (-1, -0.5, 0.5, 1, 2):
        b.refuse("ATB has no pow, so the exponent must be the number -1, -0.5, 0.5, 1 or 2")
    if abs(y.data) == 0.5:
        return b(ops.Sqrt() if y.data > 0 else ops.Rsqrt(), x)
    return x if y.data == 1 else b(ops.Mul(), x, x) if y.data == 2 else b(ops.Div(), 1, x)


def lower_root(b: Lowering, op: ops.Sqrt | ops.Rsqrt, x: Value) -> Value:
    """ATB has no root. With h = log(x) / 2 it is sigmoid(h) / sigmoid(-h), which Heron's steps refine in float32."""
    wide = b.widen(x)
    half_log = b.cast(b(ops.Mul(), b(ops.Log(), wide), 0.5), x.dtype if x.dtype.is_half else BF16)
    root = b(ops.Div(), *(b.widen(b(ops.Sigmoid(), each)) for each in (half_log, b(ops.Neg(), half_log))))
    for _ in range({F16: 1, BF16: 2, F32: 3}[x.dtype]):  # each squares the error, which starts below 1/300 or 1/7
        root = b(ops.Mul(), b(ops.Add(), root, b(ops.Div(), wide, root)), 0.5)
    own_root = b(ops.LogicalOr(), b(ops.Equal(), x, 0), b(ops.Equal(), x, math.inf))  # the steps make NaN of these
    if isinstance(op, ops.Rsqrt):
        x, root = b(ops.Div(), 1, x), b(ops.Div(), 1, root)
    return lower_where(b, op, own_root, x, b.cast(root, x.dtype))


def lower_round(b: Lowering, op: ops.Round | ops.Floor, x: Value) -> Value:
    """Beside 2 ** 23, a float32 has no room for a fraction."""
    sign = b(ops.Where(), b(ops.Less(), b(ops.Div(), 1, x), 0), literal(-1, x.dtype), literal(1, x.dtype))  # of -0 too
    size = b(ops.Add(), b(ops.Add(), b.widen(b(ops.Mul(), x, sign)), 2**23), -(2**23))
    nearest = b(ops.Mul(), b.cast(size, x.dtype), sign)
    if isinstance(op, ops.Round):
        return nearest
    return b(ops.Sub(), nearest, b.cast(b(ops.Greater(), nearest, x), x.dtype))


def lower_neg(b: Lowering, op: ops.Neg, x: Value) -> Value:
    return elewise(b, "NEG", x) if x.dtype in HALF else b(ops.Mul(), x, -1) if x.dtype is F32 else b(ops.Sub(), 0, x)


def lower_relu(b: Lowering, op: ops.Op, x: Value) -> Value:
    return b.cast(activation(b, "RELU", b.widen(x) if x.dtype is F16 else x), x.dtype)  # there is no float16 RELU


def lower_abs(b: Lowering, op: ops.Abs, x: Value) -> Value:
    return b(ops.Add(), lower_relu(b, op, x), lower_relu(b, op, b(ops.Neg(), x)))


def lower_gelu(b: Lowering, op: ops.Gelu, x: Value) -> Value:
    return activation(b, "GELU", x, geluMode="TANH_MODE" if op.approximate == "tanh" else "NONE_MODE")


def comparison(kind: str) -> Rule:
    def lower(b: Lowering, op: ops.Op, x: Value, y: Value) -> Value:
        if x.dtype is BOOL:
            if kind == "EQUAL":
                return negation(b, b(ops.LogicalXor(), x, y))
            low, high = (x, y) if kind == "LESS" else (y, x)
            return b(ops.LogicalAnd(), negation(b, low), high)
        b.need("comparison", x, (*FLOAT, I32, I64))
        if x.dtype.is_integer:
            x, y = b.cast(x, I64), b.cast(y, I64)
            if kind == "EQUAL":
                return negation(b, elewise(b, "LOGICAL_OR", b(ops.Less(), x, y), b(ops.Greater(), x, y)))
        return elewise(b, kind, x, y, dtype=BOOL)

    return lower


def negation(b: Lowering, condition: Value) -> Value:
    return b(ops.LogicalNot(), condition)


def lower_where(b: Lowering, op: ops.Op, condition: Value, x: Value, y: Value) -> Value:
    """Masked fills and an add, which is what ATB's own Where does, though for float16 alone."""
    if x.dtype is BOOL:
        return b(ops.LogicalOr(), b(ops.LogicalAnd(), condition, x), b(ops.LogicalAnd(), negation(b, condition), y))
    b.need(op.name, x, (*FLOAT, I32))
    if x.dtype is F32:
        return moved_in_parts(b, ops.Where(), condition, x, y)
    shape = broadcast("b", condition.shape, x.shape, y.shape)

    def fill(tensor: Value, mask: Value, value: float) -> Value:
        whole = b(ops.Expand(shape=shape), tensor)
        return b.kernel("Fill", {"withMask": True, "value": [value]}, [whole, mask], whole.type)

    def fits(value: Value) -> bool:  # the parameter is a float32
        return value.is_literal and abs(value.data) < (math.inf if value.dtype.is_float else 1 << 24)

    if fits(x):
        return fill(y, condition, x.data)
    kept = fill(x, negation(b, condition), y.data if fits(y) else 0)
    return kept if fits(y) else b(ops.Add(), kept, fill(y, condition, 0))


def extreme(wins: ops.Op) -> Rule:
    def lower(b: Lowering, op: ops.Op, x: Value, y: Value) -> Value:
        x, y = (y, x) if x.is_literal else (x, y)
        takes_y = b(wins, y, x)
        if x.dtype.is_float and not y.is_literal:  # a NaN on either side comes through
            takes_y = elewise(b, "LOGICAL_OR", takes_y, negation(b, b(ops.Equal(), y, y)))
        return lower_where(b, op, takes_y, y, x)

    return only((*FLOAT, I32), lower)


def _cast_at_its_source(b: Lowering, x: Value, dtype: DType) -> Value | None:
    """CAST makes no float of an integer. One that was only moved, as a mask is, is converted as it is handed over."""
    is_input, writer = x.name in b.graph.inputs, b.writers.get(x.name)
    if is_input or b.is_stored(x):
        return b.host("floats", "cast", TensorType(dtype, x.shape), x, each_call=is_input)
    if writer is None or x.state:
        return None
    if isinstance(writer.op, Host):
        return b.host("floats", "cast", TensorType(dtype, x.shape), x, each_call=writer.op.each_call)
    if isinstance(writer.op, ops.Arange):
        return b(writer.op.replace(dtype=dtype))
    if isinstance(writer.op, _MOVES) and (converted := _cast_at_its_source(b, writer.inputs[0], dtype)):
        return b(writer.op, converted)
    return None


def lower_cast(b: Lowering, op: ops.Cast, x: Value) -> Value:
    pair = {x.dtype, op.to}
    if len(pair) == 1:
        return x
    if x.is_literal and pair == {I32, I64} and abs(x.data) < 1 << 31:
        return literal(x.data, op.to)
    if pair in ({F16, F32}, {BF16, F32}, {I32, I64}):
        return elewise(b, "CAST", x, dtype=op.to, outTensorType=ACL_NAMES[op.to])
    if pair == {F16, BF16}:
        return b.cast(b.widen(x), op.to)
    if op.to is BOOL:
        return negation(b, b(ops.Equal(), x, 0))
    if x.dtype is BOOL and op.to in ACL_NAMES:
        first = {F32: F16, I64: I32}.get(op.to, op.to)
        return b.cast(b(ops.Where(), x, literal(1, first), literal(0, first)), op.to)
    if x.dtype.is_integer and op.to in FLOAT and (converted := _cast_at_its_source(b, x, op.to)):
        return converted
    if x.dtype is I8 and op.to in FLOAT:
        return from_int8(b, x, op.to)
    return b.refuse(f"ATB has no cast from {x.dtype} to {op.to}", f"pass the tensor in as {op.to}")


RULES: dict[type[ops.Op], Rule] = {
    ops.Add: plain("ADD", (*FLOAT, I32, I64)),
    ops.Sub: only((*FLOAT, I32, I64), lower_sub),
    ops.Mul: lower_mul,
    ops.Div: lower_div,
    ops.Pow: lower_pow,
    ops.Neg: only((*FLOAT, I32, I64), lower_neg),
    ops.Abs: only(FLOAT, lower_abs),
    ops.Sin: plain("SIN", FLOAT),
    ops.Cos: plain("COS", FLOAT),
    ops.Tanh: plain("TANH", HALF),
    ops.Log: plain("LOG", FLOAT, activation),
    ops.Sigmoid: plain("SIGMOID", HALF, activation),
    ops.Silu: plain("SWISH", HALF, activation),
    ops.Hardswish: lambda b, op, x: b(ops.Mul(), x, b(ops.Hardsigmoid(), x)),
    **dict.fromkeys((ops.Sqrt, ops.Rsqrt), only(FLOAT, lower_root)),
    **dict.fromkeys((ops.Round, ops.Floor), only(HALF, lower_round)),
    ops.Relu: only(FLOAT, lower_relu),
    ops.Gelu: only(FLOAT, lower_gelu),
    Swiglu: only(FLOAT, lambda b, op, x: activation(b, "SWIGLU_FORWARD", x, op.infer(x.type)), "SwiGLU"),
    ops.Equal: comparison("EQUAL"),
    ops.Less: comparison("LESS"),
    ops.Greater: comparison("GREATER"),
    ops.LogicalAnd: plain("LOGICAL_AND", [BOOL]),
    ops.LogicalOr: plain("LOGICAL_OR", [BOOL]),
    ops.LogicalNot: plain("LOGICAL_NOT", [BOOL]),
    ops.Where: lower_where,
    ops.Maximum: extreme(ops.Greater()),
    ops.Minimum: extreme(ops.Less()),
    ops.Cast: lower_cast,
}
