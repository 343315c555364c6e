"""Ops that move data and compute nothing."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from tvm import tirx

from ..building.module import Tensor
from ..formulas.dtypes import scalar
from ..formulas.formula import Scope
from ..formulas.shapes import Expr, Index, as_index, broadcast_index, ceil_div, clamped, equals, product, replaced
from .images import from_channels_last, to_channels_last


def reshape(x: Tensor, shape: Sequence[Expr]) -> Tensor:
    return x.module.view(x, shape)


def flatten(x: Tensor, start_axis: int) -> Tensor:
    return reshape(x, (*x.shape[:start_axis], product(x.shape[start_axis:])))


def expand(x: Tensor, shape: Sequence[Expr]) -> Tensor:
    return x.module.compute(
        "expand", [x], shape, x.dtype, lambda scope, at: scope.read(x, broadcast_index(at, x.shape))
    )


def _part(name: str, x: Tensor, axis: int, start: Expr, length: Expr, step: int = 1) -> Tensor:
    axis %= x.rank

    def definition(scope: Scope, index: Index) -> Expr:
        return scope.read(x, replaced(index, axis, start + index[axis] * step))

    return x.module.compute(name, [x], replaced(x.shape, axis, length), x.dtype, definition, (axis, str(start), step))


def take_range(x: Tensor, axis: int, start: Expr, stop: Expr, step: int = 1) -> Tensor:
    """The positions `range(start, stop, step)` along an axis, all of which must exist."""
    return _part("slice", x, axis, start, ceil_div(stop - start if step > 0 else start - stop, abs(step)), step)


def split(x: Tensor, axis: int, sizes: Sequence[Expr]) -> list[Tensor]:
    starts = accumulate(sizes, initial=0)
    return [_part("split", x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def halves(weight: Tensor) -> list[Tensor]:
    return split(weight, 0, [weight.shape[0] // 2] * 2)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    axis %= first.rank
    if any(part.channels_last for part in parts):
        return from_channels_last(concat([to_channels_last(part) for part in parts], (0, 3, 1, 2)[axis]))
    starts = list(accumulate((part.shape[axis] for part in parts), initial=0))

    def among(scope: Scope, index: Index, low: int, high: int) -> Expr:
        if high - low == 1:
            return scope.read(parts[low], replaced(index, axis, index[axis] - starts[low]))
        middle = (low + high) // 2
        return scope.choose(
            as_index(index[axis]) < starts[middle],
            lambda: among(scope, index, low, middle),
            lambda: among(scope, index, middle, high),
        )

    shape = replaced(first.shape, axis, starts[-1])
    return first.module.compute(
        "concat", parts, shape, first.dtype, lambda scope, at: among(scope, at, 0, len(parts)), axis, reads_once=True
    )


def pad(x: Tensor, pads: Sequence[Sequence[Expr]], number: float = 0) -> Tensor:
    padded = [axis for axis, (before, after) in enumerate(pads) if not (equals(before, 0) and equals(after, 0))]
    if not padded:
        return x.module.copy(x) if x.is_state else x
    if x.channels_last is not None:
        return from_channels_last(pad(x.channels_last, [pads[axis] for axis in (0, 2, 3, 1)], number))

    def definition(scope: Scope, index: Index) -> Expr:
        source = [as_index(position - before) for position, (before, _) in zip(index, pads, strict=True)]
        inside = tirx.all(*(tirx.And(source[axis] >= 0, source[axis] < x.shape[axis]) for axis in padded))
        return scope.choose(
            inside, lambda: scope.read(x, source), lambda: scope.rounded(scalar(number, x.dtype), x.dtype)
        )

    shape = [before + size + after for size, (before, after) in zip(x.shape, pads, strict=True)]
    settings = (str(pads), repr(number))
    result = x.module.compute(
        "pad", [x], shape, x.dtype, definition, settings, reads_once=True, memory_axis=lambda: x.memory_axis
    )
    result.padded_from = (x, pads) if number == 0 and not x.is_state else None
    return result


def _positions(name: str, indices: Tensor, size: Expr) -> Tensor:
    """The indices, checked and counted from the front."""

    def checked(scope: Scope, index: Index) -> Expr:
        position = scope.let(scope.read(indices, index).astype("int64"))
        scope.require(tirx.And(position >= 0 - size, position < size), f"{name}: an index is out of range")
        return clamped(tirx.Select(position < 0, position + size, position), size)

    module = indices.module
    return module.store(module.compute("positions", [indices], indices.shape, "int64", checked, (name, str(size))))


def gather(table: Tensor, indices: Tensor, axis: int) -> Tensor:
    axis %= table.rank
    rows = _positions("gather", indices, table.shape[axis])

    def definition(scope: Scope, index: Index) -> Expr:
        end = axis + rows.rank
        return scope.read(table, [*index[:axis], scope.read(rows, index[axis:end]), *index[end:]])

    shape = (*table.shape[:axis], *rows.shape, *table.shape[axis + 1 :])
    return table.module.compute("gather", [table, rows], shape, table.dtype, definition, axis)


def take_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    axis %= x.rank
    positions = _positions("take_along", indices, x.shape[axis])

    def definition(scope: Scope, index: Index) -> Expr:
        return scope.read(x, replaced(index, axis, scope.read(positions, index)))

    return x.module.compute("take_along", [x, positions], positions.shape, x.dtype, definition, axis)
