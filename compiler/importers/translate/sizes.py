"""Shape arithmetic: ops on small arrays of objects, whose elements are numbers or sizes in the free dims."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ... import dims
from ...dims import Dim, Size
from ...ops import Op
from ...ops.contract.tensors import Array
from ...ops.indexing import Lookup
from ...ops.movement import Movement

_Bounds = Callable[[Size], tuple[float, float]]


class _UndecidedError(Exception):
    """The result is no size, or depends on what the dims turn out to be."""


def compact(array: Array) -> Array:
    """As a plain array, unless it holds a free dim."""
    array = np.asarray(array)
    if array.dtype != object or any(isinstance(item, Dim) for item in array.flat):
        return array
    return np.array(array.tolist()).reshape(array.shape)


def evaluate(op: Op, operands: Sequence[Array], bounds: _Bounds) -> list[Array] | None:
    """The op's results, or None if they cannot be written as sizes."""
    name = op.name + (f" {op.rounding}" if hasattr(op, "rounding") else "")
    function = partial(_BY_BOUNDS[name], bounds) if name in _BY_BOUNDS else _ELEMENTWISE.get(name)
    try:
        if function is not None:
            return [compact(np.frompyfunc(function, len(operands), 1)(*map(_whole, operands)))]
    except (_UndecidedError, ZeroDivisionError):
        return None
    x, this = operands[0], op.__dict__
    chooser = x if name == "where" else operands[-1] if isinstance(op, Lookup) else None
    moves = isinstance(op, Movement) if chooser is None else chooser.dtype != object
    if moves and (moved := op.fold(np, *operands)) is not None:
        return [compact(moved)]
    if name == "cast" and this["to"].itemsize >= 4:
        return [x]
    if name == "flatten":
        return [x.reshape(*x.shape[: this["start_axis"]], -1)]
    if name == "split":
        return [compact(part) for part in np.split(x, np.cumsum(this["sizes"])[:-1], this["axis"])]
    if name == "sum":
        return [compact(x.sum(this["axes"], keepdims=this["keepdims"]))]
    return None


def _whole(array: Array) -> Array:
    items = array.astype(object).ravel().tolist()
    if any(isinstance(item, float) and not item.is_integer() for item in items):
        raise _UndecidedError
    return np.array([item if isinstance(item, Dim) else int(item) for item in items], object).reshape(array.shape)


def _comparing(holds: Callable[[Any, Any], bool]) -> Callable[[_Bounds, Size, Size], bool]:
    def compare(bounds: _Bounds, a: Size, b: Size) -> bool:
        low, high = bounds(a - b)
        answers = {holds(difference, 0) for difference in (low, high, min(max(0, low), high))}
        if len(answers) > 1:
            raise _UndecidedError
        return answers.pop()

    return compare


def truncated(bounds: _Bounds, a: Size, b: Size) -> Size:
    """`a / b` toward zero, for a positive `b`."""
    if b == 1 or bounds(a)[0] >= 0:
        return a // b
    return dims.maximum(a, 0) // b - dims.maximum(-a, 0) // b


def _toward_zero(bounds: _Bounds, a: Size, b: Size) -> Size:
    if bounds(b)[0] < 0:
        raise _UndecidedError
    return truncated(bounds, a, b)


def _exactly(a: Size, b: Size) -> Size:
    if b == 0 or (quotient := dims.exact_quotient(a, b)) is None:
        raise _UndecidedError
    return quotient


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **dict.fromkeys(("floor", "ceil", "round"), lambda size: size),
    "abs": lambda size: dims.maximum(size, -size),
    "maximum": dims.maximum,
    "minimum": dims.minimum,
    "div none": _exactly,
    "div floor": operator.floordiv,
    "mod floor": operator.mod,
}
_BY_BOUNDS: dict[str, Callable[[_Bounds, Size, Size], Any]] = {
    "div trunc": _toward_zero,
    "mod trunc": lambda bounds, a, b: a - b * _toward_zero(bounds, a, b),
    "equal": _comparing(operator.eq),
    "not_equal": _comparing(operator.ne),
    "less": _comparing(operator.lt),
    "less_equal": _comparing(operator.le),
    "greater": _comparing(operator.gt),
    "greater_equal": _comparing(operator.ge),
}
