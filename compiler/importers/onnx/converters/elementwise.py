"""Arithmetic, comparisons, activations and casts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

from .... import ops
from ....dtypes import BOOL, F64, I32, I64
from ....ir import Value
from ..draft import OnnxDraft
from ..tensors import dtype_of
from .symbolic import rounded
from .table import choose, require, rule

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
    return lambda d, *operands: d(op(), *operands)


def _folding(op: Callable[[], ops.Op]) -> Callable[..., Value]:
    return lambda d, *operands: reduce(lambda a, b: d(op(), a, b), operands)


for _name, (_op, _first, _last) in _DIRECT.items():
    rule(_name, _first, _last)(_direct(_op))
rule("Max", 6, 13)(_folding(ops.Maximum))
rule("Min", 6, 13)(_folding(ops.Minimum))
total = rule("Sum", 6, 13)(_folding(ops.Add))


def scaled(d: OnnxDraft, x: Value, factor: float) -> Value:
    return x if factor == 1 else d(ops.Mul(), x, factor)


def added(d: OnnxDraft, x: Value, *others: Value | None) -> Value:
    return total(d, x, *filter(None, others))


@rule("Mean", 6, 13)
def mean(d: OnnxDraft, *operands: Value) -> Value:
    return d(ops.Div(), total(d, *operands), len(operands))


@rule("Div", 7, 14)
def div(d: OnnxDraft, a: Value, b: Value) -> Value:
    return d(ops.Div(rounding="none" if a.dtype.is_float else "trunc"), a, b)


@rule("Mod", 10, 28)
def mod(d: OnnxDraft, a: Value, b: Value, *, fmod: int = 0) -> Value:
    return d(ops.Mod(rounding="trunc" if fmod else "floor"), a, b)


@rule("Pow", 7, 15)
def power(d: OnnxDraft, x: Value, exponent: Value) -> Value:
    if x.dtype is exponent.dtype:
        return d(ops.Pow(), x, exponent)
    dtype = x.dtype.wide if x.dtype.is_float else F64 if exponent.dtype.is_float else x.dtype
    return d.cast(d(ops.Pow(), d.cast(x, dtype), d.cast(exponent, dtype)), x.dtype)


@rule("Floor", 6, 13)
def floor(d: OnnxDraft, x: Value) -> Value:
    return d(ops.Floor(), x) if (sizes := rounded(d, x, "floor")) is None else d.constant(sizes, x.dtype)


@rule("Ceil", 6, 13)
def ceil(d: OnnxDraft, x: Value) -> Value:
    return d(ops.Ceil(), x) if (sizes := rounded(d, x, "ceil")) is None else d.constant(sizes, x.dtype)


@rule("Reciprocal", 6, 13)
def reciprocal(d: OnnxDraft, x: Value) -> Value:
    return d(ops.Div(), 1, x)


@rule("Tan", 7, 22)
def tan(d: OnnxDraft, x: Value) -> Value:
    return d(ops.Div(), d(ops.Sin(), x), d(ops.Cos(), x))


@rule("Cosh", 9, 22)
def cosh(d: OnnxDraft, x: Value) -> Value:
    root = d(ops.Exp(), d(ops.Mul(), d(ops.Abs(), x), 0.5))  # exp(x) itself overflows before the result does
    half = d(ops.Mul(), d(ops.Mul(), root, 0.5), root)
    return d(ops.Add(), half, d(ops.Div(), 0.25, half))


@rule("Sinh", 9, 22)
def sinh(d: OnnxDraft, x: Value) -> Value:
    """A difference of exponentials would cancel near 0."""
    return d(ops.Mul(), d(ops.Tanh(), x), cosh(d, x))


@rule("IsNaN", 9, 20)
def is_nan(d: OnnxDraft, x: Value) -> Value:
    return d(ops.NotEqual(), x, x)


@rule("IsInf", 10, 20)
def is_inf(d: OnnxDraft, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    if detect_negative and detect_positive:
        return d(ops.Equal(), d(ops.Abs(), x), math.inf)
    if detect_negative or detect_positive:
        return d(ops.Equal(), x, math.inf if detect_positive else -math.inf)
    return d.full(False, BOOL, *x.shape)


@rule("Clip", 6, 13)
def clip(
    d: OnnxDraft,
    x: Value,
    low: Value | None = None,
    high: Value | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Value:
    bounds = [bound for bound in (low, high) if bound is not None]
    if all(bound.is_constant for bound in bounds):
        min = min if low is None else d.number(low, "min")
        max = max if high is None else d.number(high, "max")
        return x if min is None and max is None else d(ops.Clip(min=min, max=max), x)
    x = x if low is None else d(ops.Maximum(), x, d.reshape(low))
    return x if high is None else d(ops.Minimum(), x, d.reshape(high))


@rule("LeakyRelu", 6, 16)
def leaky_relu(d: OnnxDraft, x: Value, *, alpha: float = 0.01) -> Value:
    return d(ops.LeakyRelu(slope=alpha), x)


@rule("PRelu", 7, 16)
def prelu(d: OnnxDraft, x: Value, slope: Value) -> Value:
    return d(ops.Where(), d(ops.Less(), x, 0), d(ops.Mul(), x, slope), x)


@rule("Elu", 6, 22)
def elu(d: OnnxDraft, x: Value, *, alpha: float = 1.0) -> Value:
    return d(ops.Elu(alpha=alpha), x)


@rule("Selu", 6, 22)
def selu(d: OnnxDraft, x: Value, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Value:
    return scaled(d, elu(d, x, alpha=alpha), gamma)


@rule("HardSigmoid", 6, 22)
def hard_sigmoid(d: OnnxDraft, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    if math.isclose(alpha, 1 / 6, rel_tol=1e-7) and beta == 0.5 and x.dtype is not F64:
        return d(ops.Hardsigmoid(), x)
    return d(ops.Clip(min=0, max=1), d(ops.Add(), scaled(d, x, alpha), beta))


@rule("Gelu", 20, 20)
def gelu(d: OnnxDraft, x: Value, *, approximate: str = "none") -> Value:
    return d(choose("approximate", approximate, {"none": ops.Gelu(), "tanh": ops.Gelu(approximate="tanh")}), x)


@rule("Swish", 24, 24)
def swish(d: OnnxDraft, x: Value, *, alpha: float = 1.0) -> Value:
    return d(ops.Silu(), x) if alpha == 1 else d(ops.Mul(), x, d(ops.Sigmoid(), scaled(d, x, alpha)))


@rule("Cast", 6, 28)
def cast(d: OnnxDraft, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """The last two attributes bear only on 8-bit floats, which a spec lacks."""
    dtype = dtype_of(to)
    sizes = rounded(d, x, "trunc") if dtype in (I32, I64) else None
    return d.cast(x, dtype) if sizes is None else d.constant(sizes, dtype)


@rule("CastLike", 15, 25)
def cast_like(d: OnnxDraft, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return d.cast(x, like.dtype)


@rule("Dropout", 7, 22)
def dropout(
    d: OnnxDraft,
    x: Value,
    rate: Value | None = None,
    training: Value | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> tuple[Value, ...]:
    if training is not None and d.number(training, "training_mode"):
        require(rate is not None and d.number(rate, "ratio") == 0, "it is in training mode; export after eval()")
    return (x, d.full(True, BOOL, *x.shape)) if d.version >= 12 else (x,)
