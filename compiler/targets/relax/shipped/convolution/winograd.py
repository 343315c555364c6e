"""3x3 convolution by Winograd's method, which needs 2.25 (2x2 tiles) or 4 (4x4 tiles) times fewer multiplications.

A task transforms a block of input tiles, multiplies by the transformed filters at each point of the transform,
and transforms back, all in the second-level cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
from tvm import tirx

from ..building.module import Module, Tensor
from ..codegen.arrays import Array
from ..codegen.machine import CACHE_LINE, SUMS_IN_FLIGHT, Machine
from ..codegen.maths import multiply_add
from ..codegen.program import Program
from ..formulas.formula import Reduction, Scope
from ..formulas.shapes import Expr, Index, Shape, as_index, ceil_div, is_multiple, product, ravel, round_up, smaller
from ..ops.windows import Pair
from ..products.epilogue import Epilogue
from ..products.tile import Prefetch, Tile, row_stride, unroll_for

POINTS = {2: (0, 1, -1), 4: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)}
"""Interpolation points. Those for 4x4 tiles have under half the rounding error of the usual 1 and 2."""
FEWEST_CHANNELS = {2: 16, 4: 64}
"""With fewer channels the transforms cost more than they save (2x2), or dominate the rounding error (4x4)."""
SUM_BLOCK = 32
"""4x4 tiles magnify the error of the sums, so these are taken in blocks."""
FEWEST_TILES, MOST_TILES = 24, 48
BLOCK_ELEMENTS = 8192
"""For each lane of the machine's vectors, the size of a task's transformed input."""


def best_tile_size(module: Module, shape: Shape, channels: int) -> int | None:
    """The fastest tile size for a result of this shape, or None if direct convolution is faster."""
    batch, height, width, _ = map(module.typical, shape)
    # Reading a weight from memory takes about as long as multiplying this many rows by it; the two overlap in part.
    rows_per_read = module.machine.lanes * module.machine.threads // 2
    costs: dict[int | None, float] = {None: 9 * math.hypot(round_up(batch * height * width, 6), rows_per_read)}
    for size in POINTS:
        if channels >= FEWEST_CHANNELS[size]:
            tiles = round_up(batch * ceil_div(height, size) * ceil_div(width, size), 6)
            costs[size] = (size + 2) ** 2 * math.hypot(tiles * 1.3, rows_per_read)
    return min(costs, key=costs.__getitem__)


def _tile_rows(machine: Machine, vectors: int, tiles: int) -> int:
    """The height of a register tile. A lower one loads more for each multiply-add, but may leave fewer rows unused."""
    tallest = machine.tile_rows(vectors)
    heights = range(tallest, min(tallest, ceil_div(SUMS_IN_FLIGHT, vectors)) - 1, -1)
    return min(heights, key=lambda rows: ceil_div(tiles, rows) * (rows + 0.25))


def transforms(size: int) -> tuple[Any, Any, Any]:
    """The input, filter and output transforms of Toom-Cook multiplication at `POINTS` and infinity."""
    points = numpy.array(POINTS[size], dtype="float64")

    def powers(count: int) -> Any:
        return numpy.vstack([points[:, None] ** numpy.arange(count), numpy.eye(count)[-1]])

    others = [numpy.delete(points, number) for number in range(len(points))]
    inputs = numpy.array([*([*numpy.poly(roots)[::-1], 0] for roots in others), numpy.poly(points)[::-1]])
    divisors = numpy.array([*((point - roots).prod() for point, roots in zip(points, others, strict=True)), 1])
    return inputs, powers(3) / divisors[:, None], powers(size).T


def convolve(image: Tensor, weight: Tensor, padding: Pair, size: int, epilogue: Epilogue, shape: Shape) -> Tensor:
    """`image` is channels-last and unpadded; `shape` is the result's, after any pooling."""
    module = image.module
    filters = _transform_filters(weight, size, module.machine.tile_vectors(weight.shape[0]) * module.machine.lanes)

    def body(program: Program, out: Array) -> None:
        _Kernel(program, image, filters, padding, size, epilogue, shape, out).run()

    operands = [module.store(image), filters, *epilogue.operands()]
    return module.launch("winograd", operands, module.tensor(shape, image.dtype), body, (padding, epilogue.settings))


def _transform_filters(weight: Tensor, size: int, width: int) -> Tensor:
    """`[panels, points, channels, width]`, computed in float64 and rounded once."""
    module, (filters, channels) = weight.module, weight.shape[:2]
    matrix = transforms(size)[1]
    factors = module.literal(numpy.kron(matrix, matrix).reshape(-1, 3, 3), "float64")

    def term(scope: Scope, index: Index, steps: Index) -> Expr:
        panel, point, channel, lane = index
        tap = scope.read(weight, [smaller(panel * width + lane, filters - 1), channel, *steps])
        return tap.astype("float64") * scope.read(factors, [point, *steps])

    reduction = Reduction("sum", "float64", (3, 3), term, False, lambda scope, index, total: total.astype("float32"))
    shape = (ceil_div(filters, width), (size + 2) ** 2, channels, width)
    return module.compute("winograd_filters", [weight, factors], shape, "float32", reduction)


@dataclass
class _Kernel:
    program: Program
    image: Tensor
    filters: Tensor
    padding: Pair
    size: int
    epilogue: Epilogue
    shape: Shape
    out: Array

    def run(self) -> None:
        program, machine = self.program, self.program.machine
        panels, self.points, self.channels, self.width = self.filters.shape
        self.window = self.epilogue.pool.kernel if self.epilogue.pool else (1, 1)
        self.grid = (self.shape[0], *(ceil_div(self.shape[1 + axis] * self.window[axis], self.size) for axis in (0, 1)))
        typical_tiles = self.image.module.typical(product(self.grid))
        self.rows = _tile_rows(machine, self.width // machine.lanes, typical_tiles)
        self.stride = row_stride(self.channels)
        fitting_tiles = BLOCK_ELEMENTS * machine.lanes // (self.points * self.channels)
        block_units = min(max(fitting_tiles, FEWEST_TILES), MOST_TILES) // self.rows
        self.input_plane = row_stride(block_units * self.rows * self.stride)
        self.sum_plane = block_units * self.rows * self.width + CACHE_LINE

        tiles = program.let(product(self.grid))
        units = program.let(ceil_div(tiles, self.rows))
        has_few_tiles = typical_tiles < machine.threads * block_units * self.rows
        groups = min(panels, machine.threads) if has_few_tiles else 1
        self.typical_units = max(1, min(block_units, typical_tiles // self.rows))
        blocks = program.let(smaller(round_up(ceil_div(units, block_units), machine.threads // groups), units))
        with program.tasks(groups * blocks) as task:
            group, block = program.unravel(task, (groups, blocks))
            first_tile = program.let(block * units // blocks * self.rows)
            own_units = program.let((block + 1) * units // blocks - block * units // blocks)
            self.inputs = program.scratch("inputs", self.points * self.input_plane)
            self.sums = program.scratch("sums", self.points * self.sum_plane)
            with program.loop(own_units * self.rows, "tile") as slot:
                self._transform_input(slot, program.let(smaller(first_tile + slot, tiles - 1)))
            first_panel = program.let(group * panels // groups)
            with program.loop((group + 1) * panels // groups - first_panel, "panel") as step:
                self._multiply(first_panel + step, own_units)
                with program.loop(smaller(own_units * self.rows, tiles - first_tile), "tile") as slot:
                    self._transform_output(slot, first_tile + slot, first_panel + step)

    def _mix(self, matrix: Any, values: Sequence[Expr], lanes: int) -> list[Expr]:
        """The product of a constant matrix with a column of vectors."""
        values, results = [self.program.let(value) for value in values], []
        for row in matrix:
            terms = [(float(factor), value) for factor, value in zip(row, values, strict=True) if factor]
            (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
            total = total if factor == 1 else total * self.program.constant(factor, lanes)
            for factor, value in rest:
                total = multiply_add(value, self.program.constant(factor, lanes), total)
            results.append(total)
        return results

    def _transform(
        self, matrix: Any, lanes: int, read: Callable[[int, Expr], Expr], write: Callable[[Expr, int, Expr], None]
    ) -> None:
        """matrix @ tile @ matrix.T, where `read` and `write` take (row, column)."""
        program, (outputs, span) = self.program, matrix.shape
        halfway = program.scratch("halfway", outputs * span * program.lanes)
        with program.loop(span, "column") as column:
            for row, value in enumerate(self._mix(matrix, [read(row, column) for row in range(span)], lanes)):
                halfway.store((row * span + column) * program.lanes, value)
        with program.loop(outputs, "row") as line:
            values = [halfway.load((line * span + column) * program.lanes, lanes) for column in range(span)]
            for column, value in enumerate(self._mix(matrix, values, lanes)):
                write(line, column, value)

    def _transform_input(self, slot: Expr, tile: Expr) -> None:
        program, image, span = self.program, self.image, self.size + 2
        number, tile_y, tile_x = program.unravel(tile, self.grid)
        top, left = tile_y * self.size - self.padding[0], tile_x * self.size - self.padding[1]

        def visit(channel: Expr, lanes: int) -> None:
            def read(row: int, column: Expr) -> Expr:
                y, x = program.let(as_index(top + row)), program.let(as_index(left + column))
                value = program.variable(program.constant(0, lanes))
                with program.when(tirx.all(y >= 0, y < image.shape[1], x >= 0, x < image.shape[2])):
                    value.value = program.arrays[image].load(ravel([number, y, x, channel], image.shape), lanes)
                return value.value

            def write(row: Expr, column: int, value: Expr) -> None:
                self.inputs.store((row * span + column) * self.input_plane + slot * self.stride + channel, value)

            self._transform(transforms(self.size)[0], lanes, read, write)

        program.each_vector(self.channels, visit)

    def _multiply(self, panel: Expr, units: Expr) -> None:
        program, filters = self.program, self.program.arrays[self.filters]
        block = SUM_BLOCK if self.size == 4 else 8 * SUM_BLOCK
        unroll, plane = unroll_for(self.channels), self.channels * self.width
        steps = min(8, ceil_div(unroll * self.width, CACHE_LINE * self.typical_units))
        prefetch = Prefetch(filters, 0, ceil_div(unroll * self.width, units * steps), steps)
        with program.loop(self.points, "point") as point, program.loop(ceil_div(self.channels, block), "part") as part:
            depth = block if is_multiple(self.channels, block) else smaller(block, self.channels - part * block)
            start = program.let((panel * self.points + point) * plane + part * block * self.width)
            prefetch.position.value = as_index(start + block * self.width)
            with program.loop(units, "unit") as unit:
                corner = program.let(point * self.input_plane + unit * (self.rows * self.stride) + part * block)
                tile = Tile(program, self.rows, self.width // program.lanes)
                tile.accumulate(
                    depth,
                    lambda step, row: self.inputs.load(corner + step + row * self.stride),
                    filters,
                    start,
                    unroll,
                    prefetch,
                )
                held = point * self.sum_plane + unit * (self.rows * self.width)
                with program.when(part > 0):
                    tile.add(self.sums, held)
                tile.store(self.sums, held)

    def _transform_output(self, slot: Expr, tile: Expr, panel: Expr) -> None:
        program, size, (_, height, width, filters) = self.program, self.size, self.shape
        number, tile_y, tile_x = program.unravel(tile, self.grid)
        down, across = size // self.window[0], size // self.window[1]

        def visit(at: Expr, lanes: int) -> None:
            pixels = program.scratch("pixels", size * size * program.lanes)
            self._transform(
                transforms(size)[2],
                lanes,
                lambda row, column: self.sums.load(
                    (row * (size + 2) + column) * self.sum_plane + slot * self.width + at, lanes
                ),
                lambda row, column, value: pixels.store((row * size + column) * program.lanes, value),
            )
            with (
                program.loop(smaller(down, height - tile_y * down), "y") as y,
                program.loop(smaller(across, width - tile_x * across), "x") as x,
            ):
                corner = y * self.window[0] * size + x * self.window[1]
                places = [
                    corner + row * size + column for row in range(self.window[0]) for column in range(self.window[1])
                ]
                channel = panel * self.width + at
                offset = program.let(ravel([number, tile_y * down + y, tile_x * across + x, channel], self.shape))
                sums = [pixels.load(place * program.lanes, lanes) for place in places]
                self.out.store(offset, self.epilogue.finish(program, sums, channel, offset, lanes))

        length = self.width if is_multiple(filters, self.width) else smaller(self.width, filters - panel * self.width)
        program.each_vector(length, visit, filters)
