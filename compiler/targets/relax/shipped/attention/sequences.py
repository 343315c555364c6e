"""Where the sequences lie, among tokens that are packed end to end."""

from __future__ import annotations

from tvm import tirx

from ..building.module import Tensor
from ..formulas.formula import Reduction, Scope
from ..formulas.shapes import Expr, Index, as_index, clamped


def sequence_ends(op: str, lengths: Tensor, tokens: Expr) -> Tensor:
    """The running sum of the lengths, checked."""
    zero, end = as_index(0), as_index(tokens)

    def length_so_far(scope: Scope, index: Index, steps: Index) -> Expr:
        length = scope.read(lengths, steps).astype("int64")
        scope.require(length >= 0, f"{op}: a sequence length is negative")
        return tirx.Select(as_index(steps[0]) <= index[0], length, zero)

    def check_total(scope: Scope, index: Index, total: Expr) -> Expr:
        is_last = as_index(index[0]) + 1 >= lengths.shape[0]
        scope.require(tirx.Or(tirx.Not(is_last), tirx.EQ(total, end)), f"{op}: the lengths do not sum to the tokens")
        return tirx.max(tirx.min(total, end), zero)

    reduction = Reduction("sum", "int64", lengths.shape, length_so_far, False, check_total)
    return lengths.module.compute("sequence_ends", [lengths], lengths.shape, "int64", reduction, (op, str(tokens)))


def sequence_bounds(ends: Tensor, tokens: Expr) -> tuple[Tensor, Tensor]:
    """For each token, where its sequence starts and stops."""
    module, zero, end = ends.module, as_index(0), as_index(tokens)

    def start(scope: Scope, index: Index, steps: Index) -> Expr:
        boundary = scope.read(ends, steps)
        return tirx.Select(boundary <= index[0], boundary, zero)

    def stop(scope: Scope, index: Index, steps: Index) -> Expr:
        boundary = scope.read(ends, steps)
        return tirx.Select(boundary > index[0], boundary, end)

    first = Reduction("max", "int64", ends.shape, start, False, lambda scope, at, total: tirx.max(total, zero))
    last = Reduction("min", "int64", ends.shape, stop, False, lambda scope, at, total: tirx.min(total, end))
    return (
        module.compute("sequence_starts", [ends], (tokens,), "int64", first),
        module.compute("sequence_stops", [ends], (tokens,), "int64", last),
    )


def sequence_numbers(ends: Tensor, tokens: Expr) -> Tensor:
    """For each token, which sequence it belongs to."""

    def is_earlier(scope: Scope, index: Index, steps: Index) -> Expr:
        return (scope.read(ends, steps) <= index[0]).astype("int64")

    count = Reduction(
        "sum", "int64", ends.shape, is_earlier, False, lambda scope, at, total: clamped(total, ends.shape[0])
    )
    return ends.module.compute("sequence_numbers", [ends], (tokens,), "int64", count)


def by_head(x: Tensor) -> Tensor:
    """`[tokens, heads, size]` as `[1, heads, tokens, size]`."""
    tokens, heads, size = x.shape
    return x.module.compute(
        "by_head", [x], (1, heads, tokens, size), x.dtype, lambda scope, at: scope.read(x, [at[2], at[1], at[3]])
    )
