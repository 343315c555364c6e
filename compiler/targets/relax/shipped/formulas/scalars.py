"""What each elementwise op does to one value, or to one vector of values."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import gt, lt

from tvm import tirx

from .dtypes import is_float, lanes_of, number_like, scalar, spread, type_of
from .formula import Scope
from .shapes import Expr


def _extreme(beats: Callable[[Expr, Expr], Expr], scope: Scope, a: Expr, b: Expr) -> Expr:
    """The maximum or the minimum. It is NaN if either value is."""
    a, b = scope.let(a), scope.let(b)
    winner = tirx.Select(beats(a, b), a, b)
    return tirx.Select(tirx.isnan(a), a, winner) if is_float(type_of(a)) else winner


def higher(a: Expr, b: Expr) -> Expr:
    """The maximum in one instruction, for a softmax's peak: a NaN in `b` is passed over."""
    return tirx.Select(b > a, b, a)


def absolute(scope: Scope, x: Expr) -> Expr:
    return scope.call("fabs", x) if is_float(type_of(x)) else tirx.Select(x < number_like(0, x), negate(scope, x), x)


def negate(scope: Scope, x: Expr) -> Expr:
    return x * number_like(-1, x)


def _over_one_plus_exp(scope: Scope, numerator: Expr, x: Expr) -> Expr:
    return numerator / (number_like(1, x) + scope.call("exp", negate(scope, x)))


def hardsigmoid(scope: Scope, x: Expr) -> Expr:
    return (activate(scope, Clip(-3, 3), x) + number_like(3, x)) * number_like(1 / 6, x)


def normal_cdf(scope: Scope, x: Expr) -> Expr:
    """For a scope that has no faster form of it."""
    return number_like(0.5, x) * (number_like(1, x) + scope.call("erf", x * number_like(math.sqrt(0.5), x)))


def gelu(scope: Scope, x: Expr) -> Expr:
    return x * scope.call("normal_cdf", x)


def gelu_tanh(scope: Scope, x: Expr) -> Expr:
    """Uses (1 + tanh(u)) / 2 = sigmoid(2u), which does not cancel for negative x."""
    inner = x + number_like(0.044715, x) * x * x * x
    return _over_one_plus_exp(scope, x, inner * number_like(2 * math.sqrt(2 / math.pi), x))


def power(scope: Scope, base: Expr, exponent: Expr) -> Expr:
    if is_float(type_of(base)):
        return scope.call("pow", base, exponent)
    # Square and multiply. Past 2**6 only bases of 0, 1 and -1 stay in range, and for them the parity decides.
    one, two = number_like(1, base), number_like(2, base)
    odd = scope.let(tirx.floormod(exponent, two))
    beyond = tirx.Or(exponent < number_like(0, base), exponent > number_like(63, base))
    steps, square, total = scope.let(tirx.Select(beyond, two + odd, exponent)), base, one
    for bit in range(6):
        is_set = tirx.NE(steps & number_like(1 << bit, base), number_like(0, base))
        total = scope.let(total * tirx.Select(is_set, square, one))
        square = scope.let(square * square)
    is_fraction = tirx.And(exponent < number_like(0, base), tirx.NE(absolute(scope, base), one))
    return tirx.Select(is_fraction, number_like(0, base), total)


def _integer_quotient(scope: Scope, a: Expr, b: Expr) -> Expr:
    scope.require(tirx.NE(b, number_like(0, b)), "div: an integer is divided by zero")
    # The lowest integer over -1 overflows, which traps on x86.
    by_minus_one = scope.let(tirx.EQ(b, number_like(-1, b)))
    return tirx.Select(by_minus_one, negate(scope, a), tirx.truncdiv(a, tirx.Select(by_minus_one, negate(scope, b), b)))


def truncated_divide(scope: Scope, a: Expr, b: Expr) -> Expr:
    return scope.call("trunc", a / b) if is_float(type_of(a)) else _integer_quotient(scope, a, b)


def floor_divide(scope: Scope, a: Expr, b: Expr) -> Expr:
    """Python's `//`: for floats it floors the exact quotient, which the rounded one can overshoot."""
    zero, one = number_like(0, a), number_like(1, a)
    if is_float(type_of(a)):
        remainder = scope.let(scope.call("fmod", a, b))
        quotient = scope.let(scope.call("floor", (a - remainder) / b + number_like(0.5, a)))
    else:
        quotient = scope.let(_integer_quotient(scope, a, b))
        remainder = scope.let(a - quotient * b)
    signs_differ = tirx.Or(tirx.And(remainder < zero, b > zero), tirx.And(remainder > zero, b < zero))
    floored = tirx.Select(signs_differ, quotient - one, quotient)
    return tirx.Select(tirx.EQ(b, zero), a / b, floored) if is_float(type_of(a)) else floored


@dataclass(frozen=True)
class Clip:
    """An activation with bounds, such as ReLU6."""

    low: float | None
    high: float | None


Activation = str | Clip
"""A name in `FUNCTIONS`, or bounds."""


def activate(scope: Scope, activation: Activation, x: Expr) -> Expr:
    if not isinstance(activation, Clip):
        return FUNCTIONS[activation](scope, x)
    for bound, is_beyond in ((activation.low, tirx.LT), (activation.high, tirx.GT)):
        if bound is not None:
            limit = spread(scalar(bound, type_of(x)), lanes_of(x))
            x = scope.let(tirx.Select(is_beyond(x, limit), limit, x))
    return x


def _library(function: str) -> Callable[[Scope, Expr], Expr]:
    return lambda scope, x: scope.call(function, x)


COMPARISONS = {"equal": tirx.EQ, "less": tirx.LT, "greater": tirx.GT, "less_equal": tirx.LE, "greater_equal": tirx.GE}
FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{name: _library(name) for name in ("exp", "log", "sqrt", "sin", "cos", "erf", "tanh", "floor", "ceil")},
    "round": _library("nearbyint"),
    "mod_trunc": lambda scope, a, b: scope.call("fmod", a, b),
    "add": lambda scope, a, b: a + b,
    "sub": lambda scope, a, b: a - b,
    "mul": lambda scope, a, b: a * b,
    "div": lambda scope, a, b: a / b,
    "div_floor": floor_divide,
    "div_trunc": truncated_divide,
    "pow": power,
    "square": lambda scope, x: x * x,
    "cube": lambda scope, x: x * x * x,
    "maximum": partial(_extreme, gt),
    "minimum": partial(_extreme, lt),
    **{name: lambda scope, a, b, compare=compare: compare(a, b) for name, compare in COMPARISONS.items()},
    "logical_and": lambda scope, a, b: a & b,
    "logical_or": lambda scope, a, b: a | b,
    "logical_xor": lambda scope, a, b: a ^ b,
    "logical_not": lambda scope, x: x ^ number_like(1, x),
    "where": lambda scope, condition, a, b: tirx.Select(condition, a, b),
    "neg": negate,
    "abs": absolute,
    "rsqrt": lambda scope, x: number_like(1, x) / scope.call("sqrt", x),
    "relu": lambda scope, x: tirx.Select(x < number_like(0, x), number_like(0, x), x),
    "sigmoid": lambda scope, x: _over_one_plus_exp(scope, number_like(1, x), x),
    "silu": lambda scope, x: _over_one_plus_exp(scope, x, x),
    "hardsigmoid": hardsigmoid,
    "hardswish": lambda scope, x: x * hardsigmoid(scope, x),
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
}
