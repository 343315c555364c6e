"""Reductions, running sums and the softmaxes."""

from __future__ import annotations

import math
from collections.abc import Callable

from .... import dims, ops
from ....dtypes import BOOL, F64, I32
from ....ir import Value
from ....ops.contract.checks import normal_axis
from ...translate import composed
from ..builder import OnnxBuilder
from .movement import listed
from .table import Ints, converts

_Over = Callable[[type[ops.Op], Value], Value]
"""Applies a reduction of the spec over the node's axes."""


def _reduction(op: str, last: int, compute: Callable[[OnnxBuilder, Value, _Over], Value]) -> None:
    @converts(op, 1, last)
    def convert(
        g: OnnxBuilder,
        x: Value,
        given: Value | None = None,
        *,
        axes: Ints | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        chosen = listed(g, given, axes, "axes") or (() if noop_with_empty_axes else range(x.rank))
        chosen = sorted({normal_axis(axis, x.type) for axis in chosen})
        keep = bool(keepdims) or op == "ReduceLogSumExp"  # its largest element must broadcast against `x`

        def over(kind: type[ops.Op], x: Value) -> Value:
            if kind is ops.Mul:
                return _product(g, x, chosen, keep)
            return g(kind.model_validate({"axes": chosen, "keepdims": keep}), x) if chosen else x

        result = compute(g, x, over)
        return g.squeeze(result, *chosen) if keep and not keepdims else result


def _product(g: OnnxBuilder, x: Value, axes: Ints, keepdims: bool) -> Value:
    for axis in axes:
        x = g.unsqueeze(composed.product(g, x, axis), axis)
    return x if keepdims else g.squeeze(x, *axes)


def _as_float(g: OnnxBuilder, x: Value, compute: Callable[[Value], Value]) -> Value:
    """Half precision is widened and rounded once. Integers are truncated."""
    return g.cast(compute(g.widen(x) if x.dtype.is_float else g.cast(x, F64)), x.dtype)


def _extreme(kind: type[ops.Op]) -> Callable[[OnnxBuilder, Value, _Over], Value]:
    return lambda g, x, over: g.cast(over(kind, g.cast(x, I32) if x.dtype is BOOL else x), x.dtype)


def _mean(g: OnnxBuilder, x: Value, over: _Over) -> Value:
    return over(ops.Mean, x) if x.dtype.is_float else _as_float(g, x, lambda x: over(ops.Mean, x))


def _length(g: OnnxBuilder, x: Value, over: _Over) -> Value:
    return _as_float(g, x, lambda x: g(ops.Sqrt(), over(ops.Sum, g(ops.Mul(), x, x))))


def _log_sum_exp(g: OnnxBuilder, x: Value, over: _Over) -> Value:
    def compute(x: Value) -> Value:
        top = over(ops.Max, x)
        top = g(ops.Where(), g(ops.Less(), g(ops.Abs(), top), math.inf), top, 0)
        return g(ops.Add(), g(ops.Log(), over(ops.Sum, g(ops.Exp(), g(ops.Sub(), x, top)))), top)

    return _as_float(g, x, compute)


_reduction("ReduceMax", 20, _extreme(ops.Max))
_reduction("ReduceMin", 20, _extreme(ops.Min))
_reduction("ReduceSum", 13, lambda g, x, over: over(ops.Sum, x))
_reduction("ReduceProd", 18, lambda g, x, over: over(ops.Mul, x))
_reduction("ReduceL1", 18, lambda g, x, over: over(ops.Sum, g(ops.Abs(), x)))
_reduction("ReduceSumSquare", 18, lambda g, x, over: over(ops.Sum, g(ops.Mul(), x, x)))
_reduction("ReduceLogSum", 28, lambda g, x, over: _as_float(g, x, lambda x: g(ops.Log(), over(ops.Sum, x))))
_reduction("ReduceMean", 18, _mean)
_reduction("ReduceL2", 18, _length)
_reduction("ReduceLogSumExp", 28, _log_sum_exp)


def _position(kind: type[ops.Argmax | ops.Argmin]) -> Callable[..., Value]:
    def convert(g: OnnxBuilder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        found = g(kind(axis=axis), g.slice(x, axis, step=-1) if select_last_index else x)
        if select_last_index:
            found = g(ops.Sub(), g.constant(x.shape[axis] - 1), found)
        return g.unsqueeze(found, axis) if keepdims else found

    return convert


converts("ArgMax", 1, 13)(_position(ops.Argmax))
converts("ArgMin", 1, 13)(_position(ops.Argmin))


def _along_axis(op: str, compute: Callable[[OnnxBuilder, Value, int], Value]) -> None:
    @converts(op, 1, 13)
    def convert(g: OnnxBuilder, x: Value, *, axis: int | None = None) -> Value:
        """Before version 13 the op spans every axis from `axis` on."""
        axis = normal_axis((-1 if g.version >= 13 else 1) if axis is None else axis, x.type)
        if g.version >= 13 or axis == x.rank - 1:
            return compute(g, x, axis)
        return g.reshape(compute(g, g.reshape(x, *x.shape[:axis], dims.product(x.shape[axis:])), axis), *x.shape)


def _hardmax(g: OnnxBuilder, x: Value, axis: int) -> Value:
    winner = g.unsqueeze(g(ops.Argmax(axis=axis), x), axis)
    return g.cast(g(ops.Equal(), winner, g.positions(x.shape[axis], x.rank - 1 - axis)), x.dtype)


_along_axis("Softmax", lambda g, x, axis: g(ops.Softmax(axis=axis), x))
_along_axis("LogSoftmax", lambda g, x, axis: g(ops.LogSoftmax(axis=axis), x))
_along_axis("Hardmax", _hardmax)


@converts("CumSum", 11, 14)
def cumsum(g: OnnxBuilder, x: Value, along: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    axis = normal_axis(g.integer(along, "axis"), x.type)
    return composed.cumsum(g, x, axis, exclusive=bool(exclusive), reverse=bool(reverse))


@converts("TopK", 1, 24)
def top_k(
    g: OnnxBuilder, x: Value, K: Value | None = None, *, axis: int = -1, k: int = 0, largest: int = 1, sorted: int = 1
) -> tuple[Value, Value]:
    """Without `sorted` any order is right, so the sorted one is too."""
    count = k if K is None else g.integer(K, "k")
    return composed.top_k(g, x, count, axis, largest=bool(largest), first_wins=True)
