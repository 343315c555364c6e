"""The types of scalar and vector expressions, and numbers of those types."""

from __future__ import annotations

from collections.abc import Sequence

import numpy
from tvm import tirx

from .shapes import Expr

HALF_TYPES = ("float16", "bfloat16")


def is_float(dtype: str) -> bool:
    return "float" in dtype


def compute_type(dtype: str) -> str:
    """The type that arithmetic on a stored type is done in."""
    return "float32" if dtype in HALF_TYPES else dtype


def type_of(value: Expr) -> str:
    """The element type of a scalar or vector expression."""
    return str(value.ty.dtype).partition("x")[0]


def lanes_of(value: Expr) -> int:
    return int(str(value.ty.dtype).partition("x")[2] or 1)


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def spread(value: Expr, lanes: int) -> Expr:
    return value if lanes == 1 else tirx.Broadcast(value, lanes)


def pick(lanes: Sequence[int], *vectors: Expr) -> Expr:
    """These lanes of the vectors, which are counted through from the first."""
    return tirx.Shuffle(vectors, [tirx.const(lane, "int32") for lane in lanes])


def even_and_odd_lanes(vector: Expr) -> list[Expr]:
    return [pick(range(first, lanes_of(vector), 2), vector) for first in (0, 1)]


def number_like(number: float, value: Expr) -> Expr:
    return spread(tirx.const(number, type_of(value)), lanes_of(value))


def scalar(number: float, dtype: str) -> Expr:
    """A number in a tensor's compute type; one beyond float32's range becomes infinite."""
    wide = compute_type(dtype)
    with numpy.errstate(over="ignore"):
        return tirx.const(numpy.array(number).astype(wide).item(), wide)


def convert(value: Expr, dtype: str) -> Expr:
    return value.astype(vector_type(dtype, lanes_of(value)))


def reinterpret(value: Expr, dtype: str) -> Expr:
    return tirx.reinterpret(vector_type(dtype, lanes_of(value)), value)


def reinterpret_all(value: Expr, dtype: str) -> Expr:
    """The same bits, cut into elements of another size."""
    size, other = (numpy.dtype(each).itemsize for each in (type_of(value), dtype))
    return tirx.reinterpret(vector_type(dtype, lanes_of(value) * size // other), value)
