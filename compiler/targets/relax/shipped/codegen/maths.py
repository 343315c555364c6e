"""The maths library on a CPU. float32 exp, tanh and erf are branch-free polynomials, so that they vectorise.

The coefficients are minimax fits, highest power first; exp, tanh and erf are within about one unit in the last place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tvm import tirx

from ..formulas.dtypes import number_like, reinterpret, type_of
from ..formulas.formula import Scope
from ..formulas.scalars import normal_cdf
from ..formulas.shapes import Expr

EXP = (0.00138146018, 0.00836871522, 0.0416683879, 0.166665206, 0.499999934, 1.0, 1.0)
TANH_NEAR_ZERO = (-0.00560391379, 0.0205517192, -0.0537141073, 0.133311528, -0.333332721)
ERF_NEAR_ZERO = (7.88912283e-05, -0.000802084227, 0.00518953545, -0.0268544446, 0.112836002, -0.376126271, 0.128379166)
LOG_ERFC_PAST_ONE = (
    0.000185574071,
    -0.00182616346,
    0.00989089223,
    -0.0415006884,
    -0.843118336,
    -2.63896682,
    -1.84960552,
)
POWER_OF_TWO = (0.000153533721, 0.00133988773, 0.00961843692, 0.0555033237, 0.240226477, 0.693147182, 1.0)
LOG_TWO_OF_NORMAL_TAIL = (
    -2.68823533e-06,
    3.78905424e-05,
    -0.000180277348,
    -0.000148644613,
    0.0070756916,
    -0.0525027737,
    -0.459206581,
    -1.15110528,
    -1.0,
)
"""Fitted for the absolute error of the tail, which is below 1e-8. It falls for every positive argument."""

LOG_TWO_HEAD = 45426 / 65536
"""ln 2 in few enough bits that its product with any exponent is exact."""
ROUNDING_SHIFT = 1.5 * 2**23
"""Adding this to a small float32 rounds it to an integer, which is left in the low bits."""
NEGLIGIBLE = -80.0
"""A score this far below the peak gets no weight, which keeps slow subnormal numbers out of attention."""
LEAST_NORMAL = -87.0
"""exp of this is just above the smallest normal float32."""

INSTRUCTIONS = ("sqrt", "fabs", "floor", "ceil", "trunc", "nearbyint")


def call(scope: Scope, function: str, *arguments: Expr) -> Expr:
    dtype = type_of(arguments[0])
    if function in INSTRUCTIONS:
        return _intrinsic(f"llvm.{function}", *arguments)
    if dtype == "float32" and function in POLYNOMIALS:
        return POLYNOMIALS[function](scope, *arguments)
    if function == "normal_cdf":
        return normal_cdf(scope, *arguments)
    return tirx.call_pure_extern(dtype, function + ("f" if dtype == "float32" else ""), *arguments)


def multiply_add(a: Expr, b: Expr, c: Expr) -> Expr:
    """a * b + c, as one instruction where the CPU has it."""
    return _intrinsic("llvm.fmuladd", a, b, c)


def _intrinsic(name: str, *arguments: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(str(arguments[0].ty.dtype), name, *arguments)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = number_like(coefficients[0], x)
    for coefficient in coefficients[1:]:
        total = multiply_add(total, x, number_like(coefficient, x))
    return total


def _at_most(scope: Scope, x: Expr, limit: float) -> Expr:
    return scope.let(tirx.Select(x > number_like(limit, x), number_like(limit, x), x))


def _split_exp(scope: Scope, x: Expr) -> tuple[Expr, Expr]:
    """exp(x) as a value near 1, and the bits of a float whose lowest ones hold the power of two to scale it by."""
    shifted = scope.let(multiply_add(x, number_like(1 / math.log(2), x), number_like(ROUNDING_SHIFT, x)))
    exponent = scope.let(shifted - number_like(ROUNDING_SHIFT, x))
    rest = multiply_add(exponent, number_like(-LOG_TWO_HEAD, x), x)
    rest = scope.let(multiply_add(exponent, number_like(LOG_TWO_HEAD - math.log(2), x), rest))
    return _polynomial(rest, EXP), reinterpret(shifted, "int32")


def _exp(scope: Scope, x: Expr) -> Expr:
    x = _at_most(scope, x, 89.0)
    # Arguments that underflow are replaced, not computed: arithmetic that ends in a subnormal is very slow.
    underflows = x < number_like(-104.0, x)
    value, bits = _split_exp(scope, scope.let(tirx.Select(underflows, number_like(0.0, x), x)))
    # The power of two is applied in two halves, since it can lie outside float32's range when the result does not.
    doubly_biased = scope.let(bits - number_like(0x4B400000 - 2 * 127, bits))
    half = scope.let(doubly_biased >> number_like(1, bits))
    for part in (half, doubly_biased - half):
        value = value * reinterpret(part << number_like(23, bits), "float32")
    return tirx.Select(underflows, number_like(0.0, x), value)


def _moderate_exp(scope: Scope, x: Expr) -> Expr:
    """For arguments from -87 to 87, and NaN."""
    value, bits = _split_exp(scope, x)
    return value * reinterpret((bits + number_like(127, bits)) << number_like(23, bits), "float32")


def softmax_weight(scope: Scope, gap: Expr, least: float = NEGLIGIBLE) -> Expr:
    """exp of a float32 score less its peak, or zero if that gap is below `least`."""
    gap = scope.let(gap)
    is_negligible, zero = gap < number_like(least, gap), number_like(0.0, gap)
    weight = _moderate_exp(scope, scope.let(tirx.Select(is_negligible, zero, gap)))
    return scope.let(tirx.Select(is_negligible, zero, weight))


def _tanh(scope: Scope, x: Expr) -> Expr:
    size, square, one = scope.let(_intrinsic("llvm.fabs", x)), scope.let(x * x), number_like(1.0, x)
    near = multiply_add(x * square, _polynomial(square, TANH_NEAR_ZERO), x)
    far = one - number_like(2.0, x) / (_moderate_exp(scope, _at_most(scope, size + size, 40.0)) + one)
    return tirx.Select(size < number_like(0.64, x), near, _intrinsic("llvm.copysign", far, x))


def _erf(scope: Scope, x: Expr) -> Expr:
    size, one = _at_most(scope, scope.let(_intrinsic("llvm.fabs", x)), 4.0), number_like(1.0, x)
    near = multiply_add(x, _polynomial(scope.let(x * x), ERF_NEAR_ZERO), x)
    far = one - _moderate_exp(scope, scope.let(_polynomial(scope.let(size - one), LOG_ERFC_PAST_ONE)))
    return tirx.Select(size < one, near, _intrinsic("llvm.copysign", far, x))


def _normal_cdf(scope: Scope, x: Expr) -> Expr:
    """One polynomial and one power of two, in half the instructions of `_erf`. The far tail is exactly zero."""
    power = scope.let(_polynomial(scope.let(_intrinsic("llvm.fabs", x)), LOG_TWO_OF_NORMAL_TAIL))
    least, shift = number_like(-127.0, x), number_like(ROUNDING_SHIFT + 127, x)
    power = scope.let(tirx.Select(power < least, least, power))
    shifted = scope.let(power + shift)
    bits = reinterpret(shifted, "int32")
    whole = reinterpret(bits << number_like(23, bits), "float32")
    tail = scope.let(_polynomial(scope.let(power - scope.let(shifted - shift)), POWER_OF_TWO) * whole)
    return tirx.Select(x < number_like(0.0, x), tail, number_like(1.0, x) - tail)


POLYNOMIALS = {"exp": _exp, "tanh": _tanh, "erf": _erf, "normal_cdf": _normal_cdf}
