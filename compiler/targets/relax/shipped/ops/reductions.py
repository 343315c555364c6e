"""Reductions, and the softmax and normalisations built on them. Half precision is widened first and rounded once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

from tvm import tirx

from ..building.module import Tensor
from ..formulas.dtypes import compute_type, is_float, number_like
from ..formulas.formula import Reduction, Scope
from ..formulas.shapes import Expr, Index, as_index, broadcast_index, product
from .elementwise import apply, broadcast, cast, widened
from .layer_norm import fits, layer_norm_of_rows
from .softmax import softmax_of_rows


def _reduce(
    name: str,
    kind: Literal["sum", "max", "min"],
    operands: Sequence[Tensor],
    axes: Sequence[int],
    dtype: str,
    term: Callable[..., Expr] = lambda scope, index, value: value,
    finish: Callable[[Scope, Expr], Expr] = lambda scope, total: total,
    settings: float = 0,
) -> Tensor:
    """Reduce `term(scope, index, *values)` over axes of the first operand, which stay, with a size of 1."""
    x = operands[0]
    axes = sorted({axis % x.rank for axis in axes}) if x.rank else []

    def read_term(scope: Scope, index: Index, steps: Index) -> Expr:
        at = [steps[axes.index(axis)] if axis in axes else index[axis] for axis in range(x.rank)]
        return term(scope, at, *(scope.read(each, broadcast_index(at, each.shape)) for each in operands))

    reduction = Reduction(
        kind,
        compute_type(dtype),
        tuple(x.shape[axis] for axis in axes),
        read_term,
        contiguous=x.rank - 1 in axes,
        finish=lambda scope, index, total: finish(scope, total),
    )
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return x.module.compute(name, operands, shape, dtype, reduction, (tuple(axes), settings))


def _count(x: Tensor, axes: Sequence[int]) -> Expr:
    return as_index(product([x.shape[axis] for axis in axes] if x.rank else [])).astype(compute_type(x.dtype))


def _mean(x: Tensor, axes: Sequence[int], dtype: str) -> Tensor:
    return _reduce("mean", "sum", [x], axes, dtype, finish=lambda scope, total: total / _count(x, axes))


def _squeeze(reduced: Tensor, axes: Sequence[int]) -> Tensor:
    dropped = {axis % max(reduced.rank, 1) for axis in axes}
    return reduced.module.view(reduced, [size for axis, size in enumerate(reduced.shape) if axis not in dropped])


def reduce(kind: Literal["sum", "mean", "max", "min"], x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    if x.dtype == "bool":
        return cast(reduce(kind, cast(x, "int8"), axes, keepdims), "bool")
    result = _mean(x, axes, x.dtype) if kind == "mean" else _reduce(kind, kind, [x], axes, x.dtype)
    return result if keepdims else _squeeze(result, axes)


def argmax(x: Tensor, axis: int) -> Tensor:
    """The first position of the maximum; NaN counts as the greatest."""
    x = x.module.store(cast(x, "int8") if x.dtype == "bool" else x)

    def position(scope: Scope, index: Index, value: Expr, peak: Expr) -> Expr:
        is_peak = tirx.Or(tirx.EQ(value, peak), tirx.isnan(value)) if is_float(x.dtype) else tirx.EQ(value, peak)
        return tirx.Select(is_peak, as_index(index[axis]), as_index(x.shape[axis]))

    peaks = _reduce("max", "max", [x], [axis], x.dtype)
    return _squeeze(_reduce("argmax", "min", [x, peaks], [axis], "int64", position), [axis])


def _softmax_statistics(x: Tensor, axis: int) -> list[Tensor]:
    x = x.module.store(x)
    wide = compute_type(x.dtype)
    peak = _reduce("max", "max", [x], [axis], wide)
    total = _reduce(
        "sum_exp", "sum", [x, peak], [axis], wide, lambda scope, at, value, top: scope.call("exp", value - top)
    )
    return [x, peak, total]


def softmax(x: Tensor, axis: int) -> Tensor:
    if x.module.machine.is_tiled(x.dtype) and x.rank and axis % x.rank == x.rank - 1:
        return softmax_of_rows(x)
    operands = _softmax_statistics(x, axis)
    return broadcast("softmax", operands, x.dtype, lambda scope, a, peak, total: scope.call("exp", a - peak) / total)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    x, peak, total = _softmax_statistics(x, axis)
    operands = [x, peak, apply("log", total)]
    return broadcast("log_softmax", operands, x.dtype, lambda scope, a, peak, log_total: a - peak - log_total)


def _inverse_deviation(operands: Sequence[Tensor], axes: Sequence[int], eps: float) -> Tensor:
    """1 / sqrt(mean((x - centre)^2) + eps), where the centre is the second operand, or else zero."""
    x = operands[0]

    def square(scope: Scope, index: Index, value: Expr, centre: Expr = None) -> Expr:
        value = value if centre is None else scope.let(value - centre)
        return value * value

    def finish(scope: Scope, total: Expr) -> Expr:
        return number_like(1, total) / scope.call("sqrt", total / _count(x, axes) + number_like(eps, total))

    return _reduce("inverse_deviation", "sum", operands, axes, compute_type(x.dtype), square, finish, eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float, plus_one: bool = False) -> Tensor:
    gain = apply("add", widened(weight), 1) if plus_one else weight
    scale = _inverse_deviation([x.module.store(x)], range(x.rank - weight.rank, x.rank), eps)
    return broadcast("rms_norm", [x, scale, gain], x.dtype, lambda scope, a, b, c: a * b * c)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    if fits(x, weight):
        return layer_norm_of_rows(x, weight, bias, eps)
    axes = range(x.rank - weight.rank, x.rank)
    x = x.module.store(x)
    mean = _mean(x, axes, compute_type(x.dtype))

    def element(scope: Scope, value: Expr, centre: Expr, scale: Expr, gain: Expr, shift: Expr = None) -> Expr:
        value = (value - centre) * scale * gain
        return value if shift is None else value + shift

    operands = [x, mean, _inverse_deviation([x, mean], axes, eps), weight, *([bias] if bias else [])]
    return broadcast("layer_norm", operands, x.dtype, element)


def batch_norm_scale(weight: Tensor, variance: Tensor, eps: float) -> Tensor:
    return apply("div", widened(weight), apply("sqrt", apply("add", widened(variance), eps)))


def batch_norm(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    def element(scope: Scope, value: Expr, centre: Expr, scale: Expr, shift: Expr) -> Expr:
        return (value - centre) * scale + shift

    per_channel = (x.shape[1], *[1] * (x.rank - 2))
    vectors = [x.module.view(vector, per_channel) for vector in (mean, batch_norm_scale(weight, variance, eps), bias)]
    return broadcast("batch_norm", [x, *vectors], x.dtype, element)
