"""ATen ops that reduce along axes."""

from __future__ import annotations

import functools
import math
from typing import Any

from ... import dims, ops
from ...dtypes import BOOL, I32
from ...ir import Value
from ...ops.reductions import Reduction
from ..translate import composed
from .table import CONVERTERS, Call, converts, only


def _axes(x: Value, axes: Any) -> tuple[int, ...]:
    return (axes,) if isinstance(axes, int) else tuple(axes or range(x.rank))


def _reduced(kind: type[Reduction], c: Call, x: Value, axes: Any = None, keepdims: bool = False) -> Value:
    x = c.tensor(x, I32 if c.dtype is BOOL else None)
    return c.g(kind(axes=_axes(x, axes), keepdims=keepdims), x) if x.rank else x


def _truth(kind: type[Reduction], c: Call, x: Value, axes: Any = None, keepdims: bool = False) -> Value:
    return _reduced(kind, c, c.tensor(x, BOOL), axes, keepdims)


def _position(kind: Any, c: Call, x: Value, axis: int | None, keepdims: bool) -> Value:
    x = c.tensor(x, I32 if x.dtype is BOOL else x.dtype)
    found = c.g(kind(axis=axis or 0), c.g.reshape(x, -1) if axis is None else x)
    return c.g.unsqueeze(found, *_axes(x, axis)) if keepdims else found


def _extreme(
    kind: type[Reduction], where: Any, pair: str, c: Call, x: Value, along: Any = None, keep: bool = False
) -> Any:
    if isinstance(along, Value):
        return CONVERTERS[pair](c, x, along)
    found = c.tensor(_reduced(kind, c, x, along, keep))
    return found if along is None else (found, _position(where, c, x, along, keep))


def _along(kind: Any, c: Call, x: Value, axis: int, _widens: bool = False) -> Value:
    return c.g(kind(axis=axis), c.tensor(x))


CONVERTERS |= {
    "sum": functools.partial(_reduced, ops.Sum),
    "mean": functools.partial(_reduced, ops.Mean),
    "amax": functools.partial(_reduced, ops.Max),
    "amin": functools.partial(_reduced, ops.Min),
    "any": functools.partial(_truth, ops.Max),
    "all": functools.partial(_truth, ops.Min),
    "argmax": functools.partial(_position, ops.Argmax),
    "argmin": functools.partial(_position, ops.Argmin),
    "max": functools.partial(_extreme, ops.Max, ops.Argmax, "maximum"),
    "min": functools.partial(_extreme, ops.Min, ops.Argmin, "minimum"),
    "cumsum": functools.partial(_along, ops.Cumsum),
    **dict.fromkeys(("softmax", "_softmax"), functools.partial(_along, ops.Softmax)),
    **dict.fromkeys(("log_softmax", "_log_softmax"), functools.partial(_along, ops.LogSoftmax)),
}


@converts("var")
def _variance(
    c: Call, x: Value, axes: Any = None, unbiased: Any = None, keepdim: bool = False, correction: Any = None
) -> Value:
    if isinstance(axes, bool):
        axes, unbiased = None, axes
    g, lost = c.g, next(each for each in (correction, unbiased, 1) if each is not None)
    wide = g.widen(x)
    centred = g(ops.Sub(), wide, g(ops.Mean(axes=_axes(x, axes), keepdims=True), wide))
    squares = g(ops.Mul(), centred, centred)
    if not lost:
        return c.tensor(g(ops.Mean(axes=_axes(x, axes), keepdims=keepdim), squares))
    count = g.constant(dims.product(x.shape[axis] for axis in _axes(x, axes)), wide.dtype)
    total = g(ops.Sum(axes=_axes(x, axes), keepdims=keepdim), squares)
    return c.tensor(g(ops.Div(), total, g(ops.Sub(), count, lost)))


@converts("var_mean")
def _variance_and_mean(
    c: Call, x: Value, axes: Any = None, unbiased: Any = None, keepdim: bool = False, correction: Any = None
) -> tuple[Value, Value]:
    mean = _reduced(ops.Mean, c, x, None if isinstance(axes, bool) else axes, keepdim)
    return _variance(c, x, axes, unbiased, keepdim, correction), mean


@converts("linalg_vector_norm")
def _norm(c: Call, x: Value, order: float, axes: Any, keepdims: bool) -> Value:
    g, x = c.g, c.g.widen(c.tensor(x))
    only(order != 0, "the norm of order 0")
    over = {"axes": _axes(x, axes), "keepdims": keepdims}
    if math.isinf(order):
        return g((ops.Max if order > 0 else ops.Min)(**over), g(ops.Abs(), x))  # type: ignore[arg-type]
    powers = g(ops.Mul(), x, x) if order == 2 else g(ops.Pow(), g(ops.Abs(), x), order)
    return g(ops.Pow(), g(ops.Sum(**over), powers), 1 / order)  # type: ignore[arg-type]


@converts("prod")
def _product(c: Call, x: Value, axis: int | None = None, keepdims: bool = False) -> Value:
    g, x = c.g, c.g.widen(c.tensor(x, I32 if c.dtype is BOOL else None))
    if axis is None or not x.rank:
        x, axis, keepdims = g.reshape(x, -1), 0, False
    y = composed.product(g, x, axis % x.rank)
    return g.unsqueeze(y, axis) if keepdims else y


@converts("topk")
def _top(c: Call, x: Value, count: int, axis: int, largest: bool, _sorted: bool) -> Any:
    only(isinstance(count, int), "a k that depends on a free dim")
    if count == 1:
        return CONVERTERS["max" if largest else "min"](c, x, axis, True)
    return composed.top_k(c.g, x, count, axis, largest=largest, first_wins=False)


@converts("_cdist_forward")
def _distances(c: Call, a: Value, b: Value, order: float, _mode: Any) -> Value:
    return _norm(c, c.g(ops.Sub(), c.g.unsqueeze(a, -2), c.g.unsqueeze(b, -3)), order, -1, False)


@converts("_safe_softmax")
def _safe_softmax(c: Call, x: Value, axis: int) -> Value:
    weights = _along(ops.Softmax, c, x, axis)
    return c.g(ops.Where(), composed.is_nan(c.g, weights), 0, weights)
