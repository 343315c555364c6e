"""Arithmetic, comparisons, activations and casts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce

from .... import ops
from ....dtypes import BOOL, F64, I32, I64
from ....ir import Value
from ...translate import composed
from ...translate.builder import Intent
from ..builder import OnnxBuilder
from ..symbolic import rounded
from ..tensors import dtype_of
from .table import choose, converts, require

_DIRECT: dict[str, tuple[Callable[[], ops.Op], int, int]] = {
    "Abs": (ops.Abs, 6, 13),
    "Add": (ops.Add, 7, 14),
    "And": (ops.LogicalAnd, 7, 7),
    "Cos": (ops.Cos, 7, 22),
    "Equal": (ops.Equal, 7, 19),
    "Erf": (ops.Erf, 9, 13),
    "Exp": (ops.Exp, 6, 13),
    "Greater": (ops.Greater, 7, 13),
    "GreaterOrEqual": (ops.GreaterEqual, 12, 16),
    "HardSwish": (ops.Hardswish, 14, 22),
    "Less": (ops.Less, 7, 13),
    "LessOrEqual": (ops.LessEqual, 12, 16),
    "Log": (ops.Log, 6, 13),
    "Mul": (ops.Mul, 7, 14),
    "Neg": (ops.Neg, 6, 13),
    "Not": (ops.LogicalNot, 1, 1),
    "Or": (ops.LogicalOr, 7, 7),
    "Relu": (ops.Relu, 6, 14),
    "Round": (ops.Round, 11, 22),
    "Sigmoid": (ops.Sigmoid, 6, 13),
    "Sign": (ops.Sign, 9, 13),
    "Sin": (ops.Sin, 7, 22),
    "Softplus": (ops.Softplus, 1, 22),
    "Sqrt": (ops.Sqrt, 6, 13),
    "Sub": (ops.Sub, 7, 14),
    "Tanh": (ops.Tanh, 6, 13),
    "Where": (ops.Where, 9, 16),
    "Xor": (ops.LogicalXor, 7, 7),
}


def _direct(op: Callable[[], ops.Op]) -> Callable[..., Value]:
    return lambda g, *operands: g(op(), *operands)


def _folding(op: Callable[[], ops.Op]) -> Callable[..., Value]:
    return lambda g, *operands: reduce(lambda a, b: g(op(), a, b), operands)


def _whole(op: ops.Op, g: OnnxBuilder, x: Value) -> Value:
    return g(op, x) if (sizes := rounded(g, x, op.name)) is None else g.constant(sizes, x.dtype)


for _name, (_op, _first, _last) in _DIRECT.items():
    converts(_name, _first, _last)(_direct(_op))
converts("Reciprocal", 6, 13)(composed.reciprocal)
converts("Tan", 7, 22)(composed.tan)
converts("IsNaN", 9, 20)(composed.is_nan)
converts("Floor", 6, 13)(partial(_whole, ops.Floor()))
converts("Ceil", 6, 13)(partial(_whole, ops.Ceil()))
converts("Max", 6, 13)(_folding(ops.Maximum))
converts("Min", 6, 13)(_folding(ops.Minimum))
total = converts("Sum", 6, 13)(_folding(ops.Add))


def scaled(g: OnnxBuilder, x: Value, factor: float) -> Value:
    return x if factor == 1 else g(ops.Mul(), x, factor)


def added(g: OnnxBuilder, x: Value, *others: Value | None) -> Value:
    return total(g, x, *filter(None, others))


@converts("Mean", 6, 13)
def mean(g: OnnxBuilder, *operands: Value) -> Value:
    return g(ops.Div(), total(g, *operands), len(operands))


@converts("Div", 7, 14)
def div(g: OnnxBuilder, a: Value, b: Value) -> Value:
    return g(ops.Div(rounding="none" if a.dtype.is_float else "trunc"), a, b)


@converts("Mod", 10, 28)
def mod(g: OnnxBuilder, a: Value, b: Value, *, fmod: int = 0) -> Value:
    return g(ops.Mod(rounding="trunc" if fmod else "floor"), a, b)


@converts("Pow", 7, 15)
def power(g: OnnxBuilder, x: Value, exponent: Value) -> Value:
    if x.dtype is exponent.dtype:
        return g(ops.Pow(), x, exponent)
    dtype = x.dtype.wide if x.dtype.is_float else F64 if exponent.dtype.is_float else x.dtype
    return g.cast(g(ops.Pow(), g.cast(x, dtype), g.cast(exponent, dtype)), x.dtype)


@converts("Cosh", 9, 22)
def cosh(g: OnnxBuilder, x: Value) -> Value:
    return composed.cosh(g, x)


@converts("Sinh", 9, 22)
def sinh(g: OnnxBuilder, x: Value) -> Value:
    return composed.sinh(g, x)


@converts("IsInf", 10, 20)
def is_inf(g: OnnxBuilder, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    if detect_negative and detect_positive:
        return composed.is_inf(g, x)
    if detect_negative or detect_positive:
        return g(ops.Equal(), x, math.inf if detect_positive else -math.inf)
    return g.full(False, BOOL, *x.shape)


@converts("Clip", 6, 13)
def clip(
    g: OnnxBuilder,
    x: Value,
    low: Value | None = None,
    high: Value | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Value:
    bounds = [bound for bound in (low, high) if bound is not None]
    if all(bound.is_constant for bound in bounds):
        min = min if low is None else g.number(low, "min")
        max = max if high is None else g.number(high, "max")
        return x if min is None and max is None else g(ops.Clip(min=min, max=max), x)
    x = x if low is None else g(ops.Maximum(), x, g.reshape(low))
    return x if high is None else g(ops.Minimum(), x, g.reshape(high))


@converts("LeakyRelu", 6, 16)
def leaky_relu(g: OnnxBuilder, x: Value, *, alpha: float = 0.01) -> Value:
    return g(ops.LeakyRelu(slope=alpha), x)


@converts("PRelu", 7, 16)
def prelu(g: OnnxBuilder, x: Value, slope: Value) -> Value:
    return g(ops.Where(), g(ops.Less(), x, 0), g(ops.Mul(), x, slope), x)


@converts("Elu", 6, 22)
def elu(g: OnnxBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    return g(ops.Elu(alpha=alpha), x)


@converts("Selu", 6, 22)
def selu(g: OnnxBuilder, x: Value, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Value:
    return scaled(g, elu(g, x, alpha=alpha), gamma)


@converts("HardSigmoid", 6, 22)
def hard_sigmoid(g: OnnxBuilder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    if math.isclose(alpha, 1 / 6, rel_tol=1e-7) and beta == 0.5 and x.dtype is not F64:
        return g(ops.Hardsigmoid(), x)
    return g(ops.Clip(min=0, max=1), g(ops.Add(), scaled(g, x, alpha), beta))


@converts("Gelu", 20, 20)
def gelu(g: OnnxBuilder, x: Value, *, approximate: str = "none") -> Value:
    return g(choose("approximate", approximate, {"none": ops.Gelu(), "tanh": ops.Gelu(approximate="tanh")}), x)


@converts("Swish", 24, 24)
def swish(g: OnnxBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    return g(ops.Silu(), x) if alpha == 1 else g(ops.Mul(), x, g(ops.Sigmoid(), scaled(g, x, alpha)))


@converts("Cast", 6, 28)
def cast(g: OnnxBuilder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """The last two attributes bear only on 8-bit floats, which a spec lacks."""
    dtype = dtype_of(to)
    if dtype is x.dtype and not g.is_fixed(x):
        return g.marked(x, Intent.UNKNOWN)
    sizes = rounded(g, x, "trunc") if dtype in (I32, I64) else None
    return g.cast(x, dtype) if sizes is None else g.constant(sizes, dtype)


@converts("CastLike", 15, 25)
def cast_like(g: OnnxBuilder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return g.marked(x, Intent.DEFAULT) if x.dtype is like.dtype and not g.is_fixed(x) else g.cast(x, like.dtype)


@converts("Dropout", 7, 22)
def dropout(
    g: OnnxBuilder,
    x: Value,
    rate: Value | None = None,
    training: Value | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> tuple[Value, ...]:
    if training is not None and g.number(training, "training_mode"):
        require(rate is not None and g.number(rate, "ratio") == 0, "it is in training mode; export after eval()")
    return (x, g.full(True, BOOL, *x.shape)) if g.version >= 12 else (x,)
