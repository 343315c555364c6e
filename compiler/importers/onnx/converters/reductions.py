"""Reductions, running sums and the softmaxes."""

from __future__ import annotations

import math
from collections.abc import Callable

from .... import dims, ops
from ....dtypes import BOOL, F64, I32
from ....ir import Value
from ....ops.contract.op import fixed, normal_axis
from ..draft import OnnxDraft
from .movement import joined, listed, padded
from .table import Ints, rule

_Over = Callable[[type[ops.Op], Value], Value]
"""Applies a reduction of the spec over the node's axes."""


def _reduction(op: str, last: int) -> Callable[[Callable[[OnnxDraft, Value, _Over], Value]], Callable[..., Value]]:
    def enter(compute: Callable[[OnnxDraft, Value, _Over], Value]) -> Callable[..., Value]:
        def convert(
            d: OnnxDraft,
            x: Value,
            given: Value | None = None,
            *,
            axes: Ints | None = None,
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Value:
            chosen = listed(d, given, axes, "axes") or (() if noop_with_empty_axes else range(x.rank))
            chosen = sorted({normal_axis(axis, x.type) for axis in chosen})
            simple = op != "ReduceLogSumExp"

            def over(kind: type[ops.Op], x: Value) -> Value:
                if kind is ops.Mul:
                    return _product(d, x, chosen, bool(keepdims))
                return (
                    d(kind.model_validate({"axes": chosen, "keepdims": bool(keepdims) or not simple}), x)
                    if chosen
                    else x
                )

            result = compute(d, x, over)
            return result if simple or keepdims else d.squeeze(result, *chosen)

        return rule(op, 1, last)(convert)

    return enter


def _product(d: OnnxDraft, x: Value, axes: Ints, keepdims: bool) -> Value:
    """By halves, as a spec has no such reduction. Exporters use it to count elements."""
    for axis in axes:
        while (size := fixed(x.shape[axis], "x", "the axis")) != 1:
            if not size:
                return d.full(
                    1,
                    x.dtype,
                    *(1 if each in axes else n for each, n in enumerate(x.shape) if keepdims or each not in axes),
                )
            first, second, odd = (
                d.slice(x, axis, part * (size // 2), stop) for part, stop in enumerate((size // 2, size // 2 * 2, size))
            )
            x = joined(d, [d(ops.Mul(), first, second), *[odd] * (size % 2)], axis)
    return x if keepdims else d.squeeze(x, *axes)


def _as_float(d: OnnxDraft, x: Value, compute: Callable[[Value], Value]) -> Value:
    """Half precision is widened and rounded once. Integers are truncated."""
    return d.cast(compute(d.cast(x, x.dtype.wide if x.dtype.is_float else F64)), x.dtype)


def _extreme(kind: type[ops.Op]) -> Callable[[OnnxDraft, Value, _Over], Value]:
    return lambda d, x, over: d.cast(over(kind, d.cast(x, I32) if x.dtype is BOOL else x), x.dtype)


_reduction("ReduceMax", 20)(_extreme(ops.Max))
_reduction("ReduceMin", 20)(_extreme(ops.Min))
_reduction("ReduceSum", 13)(lambda d, x, over: over(ops.Sum, x))
_reduction("ReduceProd", 18)(lambda d, x, over: over(ops.Mul, x))
_reduction("ReduceL1", 18)(lambda d, x, over: over(ops.Sum, d(ops.Abs(), x)))
_reduction("ReduceSumSquare", 18)(lambda d, x, over: over(ops.Sum, d(ops.Mul(), x, x)))
_reduction("ReduceLogSum", 28)(lambda d, x, over: _as_float(d, x, lambda x: d(ops.Log(), over(ops.Sum, x))))


@_reduction("ReduceMean", 18)
def mean(d: OnnxDraft, x: Value, over: _Over) -> Value:
    return over(ops.Mean, x) if x.dtype.is_float else _as_float(d, x, lambda x: over(ops.Mean, x))


@_reduction("ReduceL2", 18)
def length(d: OnnxDraft, x: Value, over: _Over) -> Value:
    return _as_float(d, x, lambda x: d(ops.Sqrt(), over(ops.Sum, d(ops.Mul(), x, x))))


@_reduction("ReduceLogSumExp", 28)
def log_sum_exp(d: OnnxDraft, x: Value, over: _Over) -> Value:
    def compute(x: Value) -> Value:
        top = over(ops.Max, x)
        top = d(ops.Where(), d(ops.Less(), d(ops.Abs(), top), math.inf), top, 0)
        return d(ops.Add(), d(ops.Log(), over(ops.Sum, d(ops.Exp(), d(ops.Sub(), x, top)))), top)

    return _as_float(d, x, compute)


def _position(kind: type[ops.Argmax | ops.Argmin]) -> Callable[..., Value]:
    def convert(d: OnnxDraft, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        found = d(kind(axis=axis), d.slice(x, axis, step=-1) if select_last_index else x)
        if select_last_index:
            found = d(ops.Sub(), d.constant(x.shape[axis] - 1), found)
        return d.unsqueeze(found, axis) if keepdims else found

    return convert


rule("ArgMax", 1, 13)(_position(ops.Argmax))
rule("ArgMin", 1, 13)(_position(ops.Argmin))


def _along_axis(op: str, compute: Callable[[OnnxDraft, Value, int], Value]) -> None:
    @rule(op, 1, 13)
    def convert(d: OnnxDraft, x: Value, *, axis: int | None = None) -> Value:
        """Before version 13 the op spans every axis from `axis` on."""
        axis = normal_axis((-1 if d.version >= 13 else 1) if axis is None else axis, x.type)
        if d.version >= 13 or axis == x.rank - 1:
            return compute(d, x, axis)
        return d.reshape(compute(d, d.reshape(x, *x.shape[:axis], dims.product(x.shape[axis:])), axis), *x.shape)


def _hardmax(d: OnnxDraft, x: Value, axis: int) -> Value:
    winner = d.unsqueeze(d(ops.Argmax(axis=axis), x), axis)
    return d.cast(d(ops.Equal(), winner, d.positions(x.shape[axis], x.rank - 1 - axis)), x.dtype)


_along_axis("Softmax", lambda d, x, axis: d(ops.Softmax(axis=axis), x))
_along_axis("LogSoftmax", lambda d, x, axis: d(ops.LogSoftmax(axis=axis), x))
_along_axis("Hardmax", _hardmax)


@rule("CumSum", 11, 14)
def cumsum(d: OnnxDraft, x: Value, along: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    axis, step = normal_axis(d.integer(along, "axis"), x.type), -1 if reverse else 1
    x = d.slice(x, axis, step=step)
    if exclusive:
        x = padded(d, x, [(1, -1) if each == axis else (0, 0) for each in range(x.rank)])
    return d.slice(d(ops.Cumsum(axis=axis), x), axis, step=step)
