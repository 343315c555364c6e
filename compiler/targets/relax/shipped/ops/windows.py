"""The sliding window behind pooling and depthwise convolution: channels on the lanes, and padding never stored."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..building.module import Tensor
from ..codegen.arrays import Array
from ..codegen.machine import SUMS_IN_FLIGHT
from ..codegen.program import Program
from ..formulas.shapes import Expr, Index, Shape, as_index, ceil_div, is_known, larger, product, ravel, smaller

Pair = tuple[int, int]


def can_slide(image: Tensor) -> bool:
    return image.module.machine.is_tiled(image.dtype) and is_known(image.shape[3])


@dataclass(frozen=True)
class Window:
    """Each result starts at `initial`, and takes in each pixel under the window that lies within the image.

    `absorb(total, value, tap, channel)` is the next total, and `finish(total, index, offset)` the result.
    """

    kernel: Shape
    stride: Pair
    padding: Pair
    dilation: Pair
    initial: float
    absorb: Callable[[Expr, Expr, Expr, Expr], Expr]
    finish: Callable[[Expr, Index, Expr], Expr]

    def slide(self, program: Program, image: Tensor, out: Array, shape: Shape) -> None:
        """`image` and `shape`, which is the result's, are channels-last."""
        group = SUMS_IN_FLIGHT * program.lanes
        groups, rest = divmod(shape[3], group)
        cycles = product(shape) * (product(self.kernel) + 4) // program.lanes
        with program.tasks(product(shape[:2]), cycles) as task, program.loop(shape[2], "x") as x:
            pixel = [*program.unravel(task, shape[:2]), x]
            if groups:
                with program.loop(groups, "group") as number:
                    self._channels(program, image, out, shape, [*pixel, number * group], group)
            if rest:
                self._channels(program, image, out, shape, [*pixel, groups * group], rest)

    def _channels(self, program: Program, image: Tensor, out: Array, shape: Shape, index: Index, count: int) -> None:
        *pixel, first = index
        pieces = [(first + at, min(program.lanes, count - at)) for at in range(0, count, program.lanes)]
        totals = [program.variable(program.constant(self.initial, lanes)) for _, lanes in pieces]
        (top, first_row, rows), (left, first_column, columns) = (
            self._taps(program, axis, pixel[1 + axis], image.shape[1 + axis]) for axis in range(2)
        )
        with program.loop(rows, "down") as down, program.loop(columns, "across") as across:
            y, x = top + down * self.dilation[0], left + across * self.dilation[1]
            start = program.let(ravel([pixel[0], y, x, 0], image.shape))
            tap = program.let((first_row + down) * self.kernel[1] + first_column + across)
            for (channel, lanes), total in zip(pieces, totals, strict=True):
                total.value = self.absorb(total.value, program.arrays[image].load(start + channel, lanes), tap, channel)
        for (channel, _), total in zip(pieces, totals, strict=True):
            offset = program.let(ravel([*pixel, channel], shape))
            out.store(offset, self.finish(total.value, [*pixel, channel], offset))

    def _taps(self, program: Program, axis: int, position: Expr, size: Expr) -> tuple[Expr, Expr, Expr]:
        """Along one axis: the first position within the image, its number in the window, and how many there are."""
        corner, dilation = program.let(as_index(position * self.stride[axis] - self.padding[axis])), self.dilation[axis]
        first = program.let(ceil_div(larger(0 - corner, 0), dilation))
        stop = smaller(ceil_div(size - corner, dilation), self.kernel[axis])
        return program.let(corner + first * dilation), first, program.let(stop - first)
