"""The largest elements of each row without Sort, from comparisons, Linear and Gather.

In a short row, every element is compared with every other. The number of elements that beat it is its rank. A long row
is cut into short groups, whose winners then meet in the same way. NaN is the largest, and the first of equals wins.
"""

from __future__ import annotations

import math

from .... import dims, ops
from ....dtypes import F16, I32
from ....ir import TensorType, Value
from ..lowering import Lowering
from .int8 import from_int8
from .movement import positions, take
from .products import linear

_SMALLEST_GROUP = 16
_FREE_ROUNDS = 2
"""A row whose length is a free dim is cut into groups this often."""
_FREE_DIGITS = 20
"""No tensor holds all pairs of a row whose positions have more binary digits."""
_MAX_COUNT = 2048
"""A rank is a float16, which holds the whole numbers up to here."""


def total(b: Lowering, x: Value, count: int) -> Value:
    """The sum of a short last axis of `count` elements, by adding its halves. It takes float32 and int32."""
    if count == 1:
        return x
    axis, half = x.rank - 1, count // 2
    found = total(b, b(ops.Add(), b.narrow(x, axis, 0, half), b.narrow(x, axis, half, half)), half)
    return b(ops.Add(), found, b.narrow(x, axis, count - 1, 1)) if count % 2 else found


def from_each_row(b: Lowering, x: Value, places: Value) -> Value:
    """Each row's own entries of axis 1."""
    return b.kernel("Gather", {"axis": 1, "batchDims": 1}, [x, places], x.type.with_axis(1, places.shape[1]))


def place_of_true(b: Lowering, marks: Value) -> Value:
    """The int32 position of the one true element along the last axis, or 0 if there is none.

    ATB makes no integer of a float. So a Linear finds the binary digits of the position, which choose powers of two.
    """
    size, rows = marks.shape[-1], dims.product(marks.shape[:-1])
    count = max((size - 1).bit_length(), 1) if isinstance(size, int) else _FREE_DIGITS
    table = b.host("digits", "binary_digits", TensorType(F16, (count, size)), size=size, count=count)
    digits = linear(b, from_int8(b, b.reshape(marks, rows, size), F16), table)
    powers = b.host("powers", "tensor", TensorType(I32, (count,)), values=tuple(1 << n for n in range(count)))
    return b.reshape(total(b, b(ops.Where(), b(ops.Equal(), digits, 0), 0, powers), count), *marks.shape[:-1])


def _by_all_pairs(b: Lowering, x: Value, count: int) -> Value:
    rows, size = x.shape
    own, other = (rows, size, 1), (rows, 1, size)
    above = b(ops.Greater(), b.reshape(x, *other), b.reshape(x, *own))
    if x.dtype.is_float:
        is_number = b(ops.Equal(), x, x)
        is_nan = b.reshape(b(ops.LogicalNot(), is_number), *other)
        above = b(ops.LogicalOr(), above, b(ops.LogicalAnd(), is_nan, b.reshape(is_number, *own)))
    earlier = b.host("earlier", "earlier_places", above.type.with_shape(size, size), size=size)
    not_below = b(ops.LogicalNot(), b.transpose(above, 0, 2, 1))
    beaten = b(ops.LogicalOr(), above, b(ops.LogicalAnd(), not_below, earlier))
    ranks = b(ops.Sum(axes=(2,)), from_int8(b, beaten, F16))
    wanted = b.host("ranks", "float_range", TensorType(F16, (count,)), start=0, step=1, count=count)
    return place_of_true(b, b(ops.Equal(), b.reshape(ranks, *other), b.reshape(wanted, count, 1)))


def _best_places(b: Lowering, x: Value, count: int, rounds: int = 0) -> Value:
    (rows, size), width = x.shape, max(_SMALLEST_GROUP, 4 * count)
    if size <= 2 * width if isinstance(size, int) else rounds == _FREE_ROUNDS:
        return _by_all_pairs(b, x, count)
    groups = -(-size // width) if isinstance(size, int) else size // width + 1
    whole = groups * width
    if whole != size and count == 1:  # the last element is repeated, and its copies lose to it
        x = take(b, x, b.host("filled", "clamped_positions", TensorType(I32, (whole,)), count=whole, last=size - 1), 1)
    elif whole != size:
        x = b(ops.Concat(axis=1), x, b.full((rows, whole - size), -math.inf, x.dtype, "losers"))
    within = b.reshape(_by_all_pairs(b, b.reshape(x, rows * groups, width), count), rows, groups, count)
    starts = b.reshape(positions(b, 0, whole, width, groups), groups, 1)
    winners = b.reshape(b(ops.Add(), within, starts), rows, groups * count)
    return from_each_row(b, winners, _best_places(b, from_each_row(b, x, winners), count, rounds + 1))


def largest_by_comparing(b: Lowering, x: Value, count: int) -> tuple[Value, Value]:
    """That many of the largest elements along the last axis, largest first, and their int32 positions."""
    if count > _MAX_COUNT:
        b.refuse(f"without Sort, at most {_MAX_COUNT} elements can be ranked", "use --atb-api libatb_torch")
    rows = b.reshape(x, dims.product(x.shape[:-1]), x.shape[-1])
    places = _best_places(b, rows, count)
    return b.reshape(from_each_row(b, rows, places), *x.shape[:-1], count), b.reshape(places, *x.shape[:-1], count)
