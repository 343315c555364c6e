"""The sliding window behind pooling and depthwise convolution: channels on the lanes, and padding never stored."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

from ..building.module import Tensor
from ..codegen.arrays import Array
from ..codegen.machine import CACHE_LINE, SUMS_IN_FLIGHT
from ..codegen.program import Program
from ..formulas.shapes import Expr, Index, Shape, as_index, ceil_div, is_known, larger, product, ravel, smaller

Pair = tuple[int, int]
CACHED_IMAGE = 1 << 17
"""An image with fewer elements is likely to be in the cache already."""
WIDEST_UNROLLED = 9
"""A wider window is walked by a loop, one pixel of the result at a time."""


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
        cycles = product(shape) * (product(self.kernel) + 4) // program.lanes
        is_narrow = self.kernel[1] * self.dilation[1] <= WIDEST_UNROLLED
        in_runs = is_narrow and is_known(image.shape[2]) and shape[2] >= SUMS_IN_FLIGHT // 2
        with program.tasks(product(shape[:2]), cycles) as task:
            row = _Row(self, program, image, out, shape, program.unravel(task, shape[:2]))
            row.write_runs() if in_runs else row.write_pixels()


class _Row:
    """Writes one row of the result."""

    def __init__(self, window: Window, program: Program, image: Tensor, out: Array, shape: Shape, row: Index) -> None:
        self.window, self.program, self.image, self.out, self.shape, self.row = window, program, image, out, shape, row
        self.top, self.first_tap_row, self.tap_rows = self._taps(0, row[1])

    def write_runs(self) -> None:
        """Neighbouring results are made together, so each input and each tap is loaded once for all of them.

        The runs at the edges have code of their own, which leaves out the columns in the padding.
        """
        window, width = self.window, self.shape[2]
        length = ceil_div(width, ceil_div(width, SUMS_IN_FLIGHT))

        def reach(first: int) -> tuple[int, range]:
            """How many results a run has, and which columns from its corner on lie in the image."""
            count, corner = min(length, width - first), first * window.stride[1] - window.padding[1]
            span = (count - 1) * window.stride[1] + (window.kernel[1] - 1) * window.dilation[1] + 1
            return count, range(max(0, -corner), min(span, self.image.shape[2] - corner))

        for (count, columns), alike in groupby(range(0, width, length), reach):
            firsts = list(alike)
            with self.program.loop(len(firsts), "run") as run:
                self._run(self.program.let(firsts[0] + run * length), count, columns)

    def _run(self, first: Expr, count: int, columns: range) -> None:
        program, window, channels = self.program, self.window, self.shape[3]

        def visit(channel: Expr, lanes: int) -> None:
            self._prefetch(first * channels + channel * count, count * lanes)
            totals = [program.variable(program.constant(window.initial, lanes)) for _ in range(count)]
            with program.loop(self.tap_rows, "down") as down:
                start = self._source(down, first * window.stride[1] - window.padding[1], channel)
                first_tap = program.let((self.first_tap_row + down) * window.kernel[1])
                for column in columns:
                    value = program.let(program.arrays[self.image].load(start + column * channels, lanes))
                    for pixel, total in enumerate(totals):
                        tap, between = divmod(column - pixel * window.stride[1], window.dilation[1])
                        if not between and 0 <= tap < window.kernel[1]:
                            total.value = window.absorb(total.value, value, first_tap + tap, channel)
            for pixel, total in enumerate(totals):
                self._finish(total, first + pixel, channel)

        program.each_vector(channels, visit)

    def _prefetch(self, start: Expr, count: int) -> None:
        """Fetch a share of what the next row of the result needs. A run reads with a stride that hides the order."""
        (down, across), image = self.window.stride, self.program.arrays[self.image]
        if self.image.module.typical(product(self.image.shape)) < CACHED_IMAGE:
            return
        for row in range(down):
            upcoming = self._source(self.tap_rows - 1, 0, 0) + (1 + row) * product(self.image.shape[2:])
            for line in range(0, count * across, CACHE_LINE):
                image.prefetch(upcoming + start * across + line, 2)
        for line in range(0, count, CACHE_LINE):
            self.out.prefetch(ravel([self.row[0], self.row[1] + 1, 0, 0], self.shape) + start + line, 2)

    def write_pixels(self) -> None:
        program, group = self.program, SUMS_IN_FLIGHT * self.program.lanes
        groups, rest = divmod(self.shape[3], group)
        with program.loop(self.shape[2], "x") as x:
            if groups:
                with program.loop(groups, "group") as number:
                    self._channels(x, number * group, group)
            if rest:
                self._channels(x, groups * group, rest)

    def _channels(self, x: Expr, first: Expr, count: int) -> None:
        program, window = self.program, self.window
        pieces = [(first + at, min(program.lanes, count - at)) for at in range(0, count, program.lanes)]
        totals = [program.variable(program.constant(window.initial, lanes)) for _, lanes in pieces]
        left, first_column, columns = self._taps(1, x)
        with program.loop(self.tap_rows, "down") as down, program.loop(columns, "across") as across:
            start = self._source(down, left + across * window.dilation[1], 0)
            tap = program.let((self.first_tap_row + down) * window.kernel[1] + first_column + across)
            for (channel, lanes), total in zip(pieces, totals, strict=True):
                value = program.arrays[self.image].load(start + channel, lanes)
                total.value = window.absorb(total.value, value, tap, channel)
        for (channel, _), total in zip(pieces, totals, strict=True):
            self._finish(total, x, channel)

    def _source(self, down: Expr, x: Expr, channel: Expr) -> Expr:
        y = self.top + down * self.window.dilation[0]
        return self.program.let(ravel([self.row[0], y, x, channel], self.image.shape))

    def _finish(self, total: Array, x: Expr, channel: Expr) -> None:
        index = [*self.row, x, channel]
        offset = self.program.let(ravel(index, self.shape))
        self.out.store(offset, self.window.finish(total.value, index, offset))

    def _taps(self, axis: int, position: Expr) -> tuple[Expr, Expr, Expr]:
        """Along one axis: the first position within the image, its number in the window, and how many there are."""
        program, window, dilation = self.program, self.window, self.window.dilation[axis]
        corner = program.let(as_index(position * window.stride[axis] - window.padding[axis]))
        first = program.let(ceil_div(larger(0 - corner, 0), dilation))
        stop = smaller(ceil_div(self.image.shape[1 + axis] - corner, dilation), window.kernel[axis])
        return program.let(corner + first * dilation), first, program.let(stop - first)
