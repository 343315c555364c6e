"""Transposition, and with it the channels-last order in which images pass from one convolution to the next."""

from __future__ import annotations

from collections.abc import Sequence

from ..building.module import Tensor
from ..formulas.formula import Scope
from ..formulas.shapes import Expr, Index


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    axes = tuple(axis % x.rank for axis in order)

    def definition(scope: Scope, index: Index) -> Expr:
        return scope.read(x, [index[axes.index(axis)] for axis in range(x.rank)])

    def memory_axis() -> int | None:
        return axes.index(x.memory_axis) if axes else None

    shape = [x.shape[axis] for axis in axes]
    return x.module.compute("transpose", [x], shape, x.dtype, definition, axes, memory_axis=memory_axis)


def to_channels_last(x: Tensor) -> Tensor:
    """An NCHW image, or anything that broadcasts against one, in NHWC order."""
    if x.channels_last is not None:
        return x.channels_last
    if x.rank == 0:
        return x
    return transpose(x if x.rank == 4 else x.module.view(x, (1,) * (4 - x.rank) + x.shape), (0, 2, 3, 1))


def from_channels_last(image: Tensor) -> Tensor:
    """An NHWC image as NCHW. Nothing moves unless an op that cannot work channels-last reads it."""
    was_read = image.is_read
    result = transpose(image, (0, 3, 1, 2))
    result.channels_last, image.is_read = image, was_read
    return result
