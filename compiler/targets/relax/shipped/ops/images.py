"""Transposition, and with it the channels-last order in which images pass from one convolution to the next."""

from __future__ import annotations

from collections.abc import Sequence

from ..building.module import Tensor
from ..formulas.formula import Scope
from ..formulas.shapes import Expr, Index

TO_CHANNELS_LAST, FROM_CHANNELS_LAST = (0, 2, 3, 1), (0, 3, 1, 2)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    axes = tuple(axis % x.rank for axis in order)
    return from_channels_last(x) if axes == FROM_CHANNELS_LAST else _permuted(x, axes)


def _permuted(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """A transposition that undoes the one before it gives the tensor that the first one read."""
    if x.transposed_from is not None:
        source, earlier = x.transposed_from
        if all(earlier[axis] == position for position, axis in enumerate(axes)):
            return source

    def definition(scope: Scope, index: Index) -> Expr:
        return scope.read(x, [index[axes.index(axis)] for axis in range(x.rank)])

    def memory_axis() -> int | None:
        return axes.index(x.memory_axis) if axes else None

    shape = [x.shape[axis] for axis in axes]
    result = x.module.compute("transpose", [x], shape, x.dtype, definition, axes, memory_axis=memory_axis)
    result.transposed_from = None if x.is_state else (x, axes)
    return result


def to_channels_last(x: Tensor) -> Tensor:
    """An NCHW image, or anything that broadcasts against one, in NHWC order."""
    if x.rank == 0:
        return x
    return _permuted(x if x.rank == 4 else x.module.view(x, (1,) * (4 - x.rank) + x.shape), TO_CHANNELS_LAST)


def from_channels_last(image: Tensor) -> Tensor:
    """An NHWC image as NCHW. Nothing moves unless an op that cannot work channels-last reads it."""
    was_read = image.is_read
    result = _permuted(image, FROM_CHANNELS_LAST)
    image.is_read = was_read
    return result
