"""Element types, and rounding a Python number to one."""

from __future__ import annotations

import math
from enum import Enum

from .errors import GraphcError, suggest

Scalar = bool | int | float


class DType(str, Enum):
    """An element type. Its value is its name in specs, in torch and (bfloat16 apart) in numpy."""

    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    INT8 = "int8"
    INT32 = "int32"
    INT64 = "int64"
    BOOL = "bool"

    def __str__(self) -> str:
        return self.value

    @property
    def is_float(self) -> bool:
        return self in _FORMATS

    @property
    def is_half(self) -> bool:
        return self in (F16, BF16)

    @property
    def is_integer(self) -> bool:
        return self in (I8, I32, I64)

    @property
    def itemsize(self) -> int:
        return _BYTES[self]

    @property
    def wide(self) -> DType:
        """The type that a kernel computes in."""
        return F32 if self.is_half else self

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding."""
        return math.ldexp(1, -_FORMATS[self][0])

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1, 1 - _FORMATS[self][1])

    @property
    def largest(self) -> float:
        if self.is_float:
            return math.ldexp(2 - 2 * self.roundoff, _FORMATS[self][1])
        return 1 if self is BOOL else (1 << 8 * self.itemsize - 1) - 1

    @property
    def lowest(self) -> float:
        return 0 if self is BOOL else -self.largest - self.is_integer

    def holds(self, other: DType) -> bool:
        """Whether every value of that float dtype is a value of this one."""
        return self.roundoff <= other.roundoff and self.largest >= other.largest

    def overflows(self, number: Scalar) -> bool:
        """The number is too large for this float type."""
        try:
            self.round(number)
        except GraphcError:
            return True
        return False

    def has_value(self, number: float) -> bool:
        """This float type has exactly that value."""
        return math.isnan(number) or (not self.overflows(number) and self.round(number) == number)

    def round(self, number: Scalar) -> Scalar:
        """The nearest value of this type. A number that it cannot hold is an error."""
        if self is BOOL:
            if number not in (0, 1):
                raise GraphcError(f"{number} is not a bool")
            return bool(number)
        if self.is_integer:
            if not -self.largest - 1 <= number <= self.largest or number != int(number):
                raise GraphcError(f"{number} is not an {self}, and nothing is promoted implicitly")
            return int(number)
        if isinstance(number, float) and (self is F64 or not math.isfinite(number) or number == 0):
            return number
        if abs(number) <= min(2 * self.largest, F64.largest):
            exponent = math.frexp(max(abs(number), self.smallest_normal))[1]
            step = math.ldexp(self.roundoff, exponent)
            if abs(rounded := round(number / step) * step) <= self.largest:
                return rounded
        raise GraphcError(f"{number} overflows {self}, whose largest value is {self.largest:.6g}")


F16, BF16, F32, F64, I8, I32, I64, BOOL = DType

# Bits of precision, and the largest exponent.
_FORMATS = {F16: (11, 15), BF16: (8, 127), F32: (24, 127), F64: (53, 1023)}
_BYTES = {F16: 2, BF16: 2, F32: 4, F64: 8, I8: 1, I32: 4, I64: 8, BOOL: 1}
_SPELLINGS = {dtype.value: dtype for dtype in DType} | {
    **dict.fromkeys(("fp16", "f16", "half"), F16),
    **dict.fromkeys(("fp32", "f32", "float"), F32),
    **dict.fromkeys(("fp64", "f64", "double"), F64),
    "bf16": BF16,
    "long": I64,
}


def parse_dtype(word: object, default: DType | None = None) -> DType:
    """The dtype that a word names. `default` names the given one, and `wide` the one that its kernels compute in."""
    spelled = str(word).lower().removeprefix("torch.")
    if spelled in ("default", "wide") and default is not None:
        return default if spelled == "default" else default.wide
    if spelled not in _SPELLINGS:
        raise GraphcError(f"unknown dtype '{word}'" + suggest(word, (dtype.value for dtype in DType), list_up_to=8))
    return _SPELLINGS[spelled]
