"""Products with fewer multiplications, for processors whose adders work beside their multipliers.

Two steps of a dot product take one multiply-add and two additions, by Winograd's identity for inner products:

    x0 * w0 + x1 * w1 = (x0 + w1) * (w0 + x1) - x0 * x1 - w0 * w1

The last two terms depend on the row alone or on the column alone, so their sums are taken once. A tile uses the
identity for half of its sums, which keeps both kinds of unit busy. Every second use negates x1 and w1, so that the
extra terms cancel and do not pile up.

The identity is as accurate as the plain sum only if x and w have about the same size. So each row is first scaled by a
power of two. The weights are checked when they are packed, and the rows on every call. A tile takes the plain sum
unless all its rows and columns pass. NaN, infinity, rows with massive values and sparse weights do not pass.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from operator import add, sub

from tvm import tirx

from ..building.module import Tensor
from ..codegen.arrays import Array
from ..codegen.machine import Machine
from ..codegen.maths import multiply_add
from ..codegen.program import Program
from ..formulas.dtypes import convert, even_and_odd_lanes, number_like, pick, reinterpret, spread
from ..formulas.shapes import Expr, ceil_div, smaller
from ..ops.elementwise import apply
from ..ops.reductions import reduce
from .panels import Panels
from .tile import Prefetch, Tile, multiply_add_in_place

PATTERN = ((0, add), (1, add), (0, sub), (1, sub))
"""For each pair of steps in turn: the vector of the tile that uses the identity, and the sign."""
UNROLL = 2 * len(PATTERN)
RMS_OVER_MEAN = 1.25
"""Of the absolute values of a normal distribution."""
USUAL_EXTRA = 0.5
"""The sum of squares of the extra terms over that of the true terms, for normal numbers."""
MOST_EXTRA = 3.0
"""The limit of that ratio, for a row and for a column."""
MOST_OVER_MEAN = 12.0
"""The limit where a row's size is its mean absolute value. That discounts outliers, which may meet small weights."""
LEAST_OF_ROW = 0.15
"""This much is added to a row's extra terms, so that a row of one massive value does not pass for having none."""
MOST_SMALL = {1 / 4: 0.36, 1 / 64: 1 / 16}
"""For a fraction of the usual size of a weight, the largest share of a column that may be smaller."""
RANGE = 2.0**20
"""Rows and weights must have an RMS within this factor of 1, so that their fourth powers fit float32."""


@dataclass(frozen=True, kw_only=True)
class PairedPanels(Panels):
    level: Tensor
    """The usual size of a weight."""
    step_levels: Tensor
    """For each step of depth, the usual size of its weights over `level`."""
    extras: Tensor
    """`[panels, depth blocks, width]`: the sum of each column's extra terms, or NaN if the block does not pass."""
    depth_block: int

    @property
    def operands(self) -> list[Tensor]:
        return [*super().operands, self.level, self.step_levels, self.extras]


def tile_rows(machine: Machine) -> int:
    """Four registers hold two steps of weights, and two hold two steps of a row."""
    return min(machine.tile_rows(2), (machine.registers - 6) // 2)


def paired(panels: Panels, depth_block: int) -> PairedPanels:
    """The panels are two vectors wide. Their depth and `depth_block` are multiples of that width."""
    data, module, width, blocks = panels.data, panels.data.module, panels.width, ceil_div(panels.depth, depth_block)

    def write_sizes(program: Program, out: Array) -> None:
        with program.tasks(panels.depth) as step:
            total = program.variable(program.constant(0, width))
            with program.loop(panels.count, "panel") as panel:
                weights = program.arrays[data].load((panel * panels.depth + step) * width, width)
                total.value = total.value + program.call("fabs", weights)
            factor = program.constant(RMS_OVER_MEAN / (panels.count * width), 1)
            out.store(step, program.fold_lanes(total.value, add) * factor)

    sizes = module.launch("weight_sizes", [data], module.tensor([panels.depth], "float32"), write_sizes)
    level = reduce("mean", sizes, [0], keepdims=False)

    def write_extras(program: Program, out: Array) -> None:
        with program.tasks(panels.count) as panel, program.loop(blocks, "block") as block:
            first = program.let(block * depth_block)
            depth = program.let(smaller(depth_block, panels.depth - first))
            extras = _column_extras(program, data, sizes, program.read(level, []), panel, first, depth)
            out.store((panel * blocks + block) * width, extras)

    extras = module.tensor([panels.count, blocks, width], "float32")
    extras = module.launch("weight_extras", [data, sizes, level], extras, write_extras, depth_block)
    step_levels = module.store(apply("div", sizes, level))
    return PairedPanels(data, level=level, step_levels=step_levels, extras=extras, depth_block=depth_block)


def _column_extras(
    program: Program, data: Tensor, sizes: Tensor, level: Expr, panel: Expr, first: Expr, depth: Expr
) -> Expr:
    (_, _, all_steps, width), constant = data.shape, program.constant
    zero, one = constant(0, width), constant(1, width)
    total, squares = program.variable(convert(zero, "float64")), program.variable(zero)
    small = {fraction: program.variable(zero) for fraction in MOST_SMALL}
    signs = program.scratch("signs", len(PATTERN) * width)
    program.fill(signs, 0, len(PATTERN) * width, 0)
    for number, (vector, sign) in enumerate(PATTERN):
        signs.store(number * width + vector * program.lanes, constant(sign(0, 1), program.lanes))
    with program.loop(depth // 2, "pair") as pair:
        term = signs.load(pair % len(PATTERN) * width, width)
        both = one
        for step in (first + pair * 2, first + pair * 2 + 1):
            weights = program.let(program.arrays[data].load((panel * all_steps + step) * width, width))
            term, both = convert(term, "float64") * convert(weights, "float64"), program.let(both * weights)
            for fraction, count in small.items():
                limit = spread(program.read(sizes, [step]) * constant(fraction, 1), width)
                count.value = count.value + tirx.Select(program.call("fabs", weights) < limit, one, zero)
        total.value, squares.value = total.value + term, multiply_add(both, both, squares.value)
    extras, steps = program.let(convert(total.value, "float32")), spread(_as_float(depth), width)
    passes = _is_small(_size(squares.value, extras) / steps, spread(level, width), MOST_EXTRA)
    for fraction, count in small.items():
        passes = tirx.And(passes, count.value <= steps * constant(MOST_SMALL[fraction], width))
    poison = program.fold_lanes(tirx.Select(passes, zero, constant(math.nan, width)), add)
    return extras + spread(poison, width)


def _size(squares: Expr, total: Expr) -> Expr:
    """Of some extra terms. Their sum counts too, since it is in every partial sum of the tile."""
    return multiply_add(total * number_like(1 / 5, total), total, squares)


def _is_small(size: Expr, level: Expr, most: float) -> Expr:
    """Whether extra terms of this size for each step are small beside factors at this level. It is false for NaN."""
    is_in_range = tirx.And(level > number_like(1 / RANGE, level), level < number_like(RANGE, level))
    return tirx.And(size <= level * level * (level * level) * number_like(most, level), is_in_range)


def _as_float(count: Expr) -> Expr:
    return tirx.const(count, "float32") if isinstance(count, int) else count.astype("float32")


class ScaledRows:
    """A task's block of rows. Those of one tile are copied to `staging`, each `stride` after the one before.

    `pack` then moves them to `left`, where they take turns, so that a tile reads one stream.
    """

    def __init__(self, program: Program, panels: PairedPanels, stride: int, capacity: int) -> None:
        self.program, self.panels, self.stride = program, panels, stride
        self.height = tile_rows(program.machine)
        self.staging = program.scratch("staging", self.height * stride)
        self.left = program.scratch("left", capacity * panels.depth_block)
        self.passes = program.scratch("passes", capacity // self.height, "bool")
        self.scales, self.inverses = program.scratch("scales", self.height), program.scratch("inverses", capacity)
        self.extras = program.scratch("extras", capacity * 2)

    def pack(self, tile: Expr, first: Expr, depth: Expr) -> None:
        """The staged rows hold `depth` steps from `first` on. They are scaled only if they all pass."""
        program, one = self.program, self.program.constant(1, 1)
        passes = program.variable(tirx.const(1, "int32"))
        with program.loop(self.height, "row") as row:
            passes.value = passes.value & self._measure(row, tile * self.height + row, first, depth).astype("int32")
        self.passes.store(tile, passes.value > 0)
        scales = [program.let(tirx.Select(passes.value > 0, self.scales.load(row), one)) for row in range(self.height)]
        for row, scale in enumerate(scales):
            self.inverses.store(tile * self.height + row, one / scale)
        with program.loop(depth // UNROLL, "round") as iteration:
            for row, scale in enumerate(scales):
                values = self.staging.load(row * self.stride + iteration * UNROLL, UNROLL) * spread(scale, UNROLL)
                self.left.store(self._round_start(tile, iteration) + row * UNROLL, values)

    def _round_start(self, tile: Expr, iteration: Expr) -> Expr:
        return (tile * self.panels.depth_block + iteration * UNROLL) * self.height

    def _measure(self, row: Expr, slot: Expr, first: Expr, depth: Expr) -> Expr:
        """An element counts by the size of the weights that it meets, since the true terms have that size."""
        program, width, constant = self.program, self.panels.width, self.program.constant
        sizes, squares = (program.variable(constant(0, width)) for _ in range(2))
        extras, extra_squares = (program.variable(constant(0, width // 2)) for _ in range(2))
        with program.loop(depth // width) as step:
            values = program.let(self.staging.load(row * self.stride + step * width, width))
            terms = program.let(values * program.arrays[self.panels.step_levels].load(first + step * width, width))
            sizes.value = sizes.value + program.call("fabs", terms)
            squares.value = multiply_add(terms, terms, squares.value)
            even, odd = even_and_odd_lanes(values)
            both = program.let(even * odd)
            extras.value, extra_squares.value = extras.value + both, multiply_add(both, both, extra_squares.value)
        steps = _as_float(depth)
        share = program.let(constant(1, 1) / steps)
        mean, mean_square = (program.let(program.fold_lanes(each.value, add) * share) for each in (sizes, squares))
        by_place = program.fold_lanes(extras.value, add, len(PATTERN))
        by_vector = program.let(pick((0, 1), by_place) - pick((2, 3), by_place))

        total = program.fold_lanes(program.call("fabs", by_vector), add)
        size = _size(program.fold_lanes(extra_squares.value, add), total) * share
        size = program.let(multiply_add(mean_square * constant(LEAST_OF_ROW, 1), mean_square, size))

        # The error is least where the extra terms of the row are as large as those of the columns.
        ideal = program.call("sqrt", program.call("sqrt", constant(4 * USUAL_EXTRA, 1) / size))
        bits = reinterpret(ideal * program.read(self.panels.level, []), "int32")
        scale = program.let(reinterpret(bits & tirx.const(0x7F800000, "int32"), "float32"))
        self.scales.store(row, scale)
        self.extras.store(slot * 2, by_vector * spread(scale * scale, 2))
        return tirx.all(
            size <= mean_square * mean_square * constant(MOST_EXTRA, 1),
            _is_small(size, program.let(mean * constant(RMS_OVER_MEAN, 1)), MOST_OVER_MEAN),
            scale > constant(1 / RANGE, 1),
            scale < constant(RANGE, 1),
        )

    def multiply(
        self, number: Expr, depth: Expr, right: Array, start: Expr, block: Expr, prefetch: Prefetch | None
    ) -> Tile:
        """The product of one tile of rows with a block of weights. `block` counts the blocks of all panels."""
        program, lanes, extras = self.program, self.program.lanes, self.program.arrays[self.panels.extras]
        tile, slot = Tile(program, self.height, 2), program.let(number * self.height)

        def left(iteration: Expr, step: Expr, row: int) -> Expr:
            return self.left.load(self._round_start(number, iteration) + step + row * UNROLL)

        def plainly() -> None:
            with program.loop(depth // UNROLL, "round") as iteration:
                own_start = start + iteration * (UNROLL * 2 * lanes)
                tile.accumulate(UNROLL, partial(left, iteration), right, own_start, UNROLL, prefetch)

        def in_pairs() -> None:
            accumulate = multiply_add_in_place(program)
            for row, sums in enumerate(tile.sums):
                for vector, total in enumerate(sums):
                    of_row = spread(self.extras.load((slot + row) * 2 + vector), lanes)
                    total.value = total.value - extras.load((block * 2 + vector) * lanes, lanes) - of_row
            with program.loop(depth // UNROLL, "round") as iteration:
                if prefetch is not None:
                    prefetch.advance()
                for place, (vector, sign) in enumerate(PATTERN):
                    step = program.let(iteration * UNROLL + place * 2)
                    weights = [program.let(right.load(start + (step * 2 + at) * lanes, lanes)) for at in range(4)]
                    (w0, w1), plain = weights[vector::2], weights[1 - vector :: 2]
                    for row, sums in enumerate(tile.sums):
                        x0, x1 = (program.let(spread(left(iteration, place * 2 + at, row), lanes)) for at in range(2))
                        other = sums[1 - vector]
                        other.value = multiply_add(x1, plain[1], multiply_add(x0, plain[0], other.value))
                        sums[vector].value = accumulate(sign(x0, w1), sign(w0, x1), sums[vector].value)

        passes = tirx.And(self.passes.load(number), tirx.Not(tirx.isnan(extras.load(block * 2 * lanes))))
        program.either(passes, in_pairs, plainly)
        for row, sums in enumerate(tile.sums):
            for total in sums:
                total.value = total.value * spread(self.inverses.load(slot + row), lanes)
        return tile
