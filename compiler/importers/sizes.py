"""Shape arithmetic: ops on small arrays of objects, whose elements are numbers or sizes in the free dims."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import dims
from ..dims import Dim, Size
from ..ops import Op
from ..ops.base import Array


class _UndecidedError(Exception):
    """The result is no size, or depends on what the dims turn out to be."""


def compact(array: Array) -> Array:
    """As a plain array, unless it holds a free dim."""
    array = np.asarray(array)
    if array.dtype != object or any(isinstance(item, Dim) for item in array.flat):
        return array
    return np.array(array.tolist()).reshape(array.shape)


def evaluate(op: Op, operands: Sequence[Array]) -> list[Array] | None:
    """The op's results, or None if they cannot be written as sizes."""
    name = op.name + (f" {op.rounding}" if hasattr(op, "rounding") else "")
    try:
        if name in _ELEMENTWISE:
            return [compact(np.frompyfunc(_ELEMENTWISE[name], len(operands), 1)(*map(_whole, operands)))]
    except (_UndecidedError, ZeroDivisionError):
        return None
    x, this = operands[0], op.__dict__
    chooser = {"where": x, "gather": operands[-1]}.get(name)
    if name in _MOVES or (chooser is not None and chooser.dtype != object):
        return [compact(op.fold(np, *operands))]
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


def _comparing(holds: Callable[[Any, Any], bool]) -> Callable[[Size, Size], bool]:
    def compare(a: Size, b: Size) -> bool:
        low, high = dims.bounds(a - b)
        answers = {holds(difference, 0) for difference in (low, high, min(max(0, low), high))}
        if len(answers) > 1:
            raise _UndecidedError
        return answers.pop()

    return compare


def _of_naturals(function: Callable[[Size, Size], Size]) -> Callable[[Size, Size], Size]:
    def apply(a: Size, b: Size) -> Size:
        if min(dims.bounds(a)[0], dims.bounds(b)[0]) < 0:
            raise _UndecidedError
        return function(a, b)

    return apply


def _exactly(a: Size, b: Size) -> Size:
    if b == 0 or (quotient := dims.exact_quotient(a, b)) is None:
        raise _UndecidedError
    return quotient


_MOVES = ("identity", "reshape", "expand", "transpose", "slice", "concat")
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **dict.fromkeys(("floor", "ceil", "round"), lambda size: size),
    "abs": lambda size: dims.maximum(size, -size),
    "maximum": dims.maximum,
    "minimum": dims.minimum,
    "div none": _exactly,
    "div floor": operator.floordiv,
    "div trunc": _of_naturals(operator.floordiv),
    "mod floor": operator.mod,
    "mod trunc": _of_naturals(operator.mod),
    "equal": _comparing(operator.eq),
    "not_equal": _comparing(operator.ne),
    "less": _comparing(operator.lt),
    "less_equal": _comparing(operator.le),
    "greater": _comparing(operator.gt),
    "greater_equal": _comparing(operator.ge),
}
