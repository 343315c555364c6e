"""bfloat16, held as its bits in uint16. Ops widen it to float32 and round their result once.

TVM's own bfloat16 sums in 8 bits of precision, and how it is lowered differs from version to version.
"""

from typing import Any

import numpy as np
from tvm import relay

STORAGE = "uint16"
Array = Any  # an old numpy has no types for its arrays


def bits(array: Array) -> Array:
    """The storage of a bfloat16 array, or of float32 values that bfloat16 holds exactly."""
    if array.dtype == np.float32:
        return np.asarray(array.view(np.uint32) >> 16, STORAGE)
    return array.view(STORAGE)


def const(number: float) -> relay.Expr:
    return relay.const(bits(np.array(number, np.float32)), STORAGE)


def widen(x: relay.Expr) -> relay.Expr:
    return relay.reinterpret(relay.left_shift(relay.cast(x, "uint32"), _word(16)), "float32")


def narrow(x: relay.Expr) -> relay.Expr:
    """To the nearest, and ties to even. Rounding could carry a NaN into another number, so that is set apart."""
    word = relay.reinterpret(x, "uint32")
    odd = relay.bitwise_and(relay.right_shift(word, _word(16)), _word(1))
    rounded = relay.right_shift(word + odd + _word(0x7FFF), _word(16))
    is_nan = relay.greater(relay.bitwise_and(word, _word(0x7FFFFFFF)), _word(0x7F800000))
    return relay.cast(relay.where(is_nan, _word(0x7FC0), rounded), STORAGE)


def _word(number: int) -> relay.Expr:
    return relay.const(number, "uint32")
