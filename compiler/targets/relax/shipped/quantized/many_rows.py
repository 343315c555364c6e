"""A quantised layer on many rows, as in a prompt. Each lane of a register tile is one row of x.

The weights need no packed copy, since a tile reads them a word at a time. A slab of them is unpacked once for all the
rows, and stays in the second-level cache.
"""

from __future__ import annotations

from tvm import tirx

from ..codegen.arrays import Array
from ..codegen.maths import multiply_add
from ..formulas.dtypes import convert, reinterpret_all, spread
from ..formulas.shapes import Expr, ceil_div, smaller
from ..products.tile import Prefetch
from .arithmetic import WeightOnly
from .parts import Parts, inputs
from .task import Task, whole_steps

VECTORS = 2
LONGEST_RUN = 128
"""An int32 holds the sum of so many products of an int16 and a weight less its zero point."""
SLAB_BYTES = 1 << 17
SLAB_GRANULE = 16


class ManyRows:
    """A panel is the rows of one tile. A run of columns lies in one group, so its products are added as integers."""

    def __init__(self, task: Task) -> None:
        self.task, self.program, self.layer = task, task.program, task.layer
        program, layer, depth = task.program, task.layer, whole_steps(task.layer)
        self.group, self.dot = depth // layer.groups, layer.dot(program.lanes)
        self.step_lanes = layer.lanes_within(self.group)
        self.step = step = self.step_lanes * layer.in_word
        self.run = max(size for size in range(step, LONGEST_RUN + 1, step) if self.group % size == 0)
        self.runs, self.words = depth // self.run, self.run // self.dot.factors
        self.width, self.height = VECTORS * program.lanes, program.machine.registers // 4
        self.slab = min(max(SLAB_BYTES // (4 * self.words * self.runs) // SLAB_GRANULE, 1), 4) * SLAB_GRANULE

    def multiply(self) -> None:
        program, task, layer, slab = self.program, self.task, self.layer, self.slab
        self.parts = Parts(program, layer, self.width, self.words, self._slots, task.capacity // self.width, self.runs)
        panels = program.let(ceil_div(task.rows, self.width))
        with program.loop(panels, "panel") as panel:
            self._split(panel)
        self.weights = program.scratch("weights", self.runs * slab * self.words, "int32")
        self.scales = program.scratch("scales", self.runs * slab)
        self.sums = program.scratch("sums", slab * self.width, layer.sum_type)
        with program.loop(ceil_div(task.columns, slab), "slab") as number:
            first = program.let(number * slab)
            count = program.let(smaller(slab, task.columns - first))
            tiles = program.let(ceil_div(count, self.height))
            with program.loop(tiles * self.height, "column") as column:
                self._unpack(column, program.let(task.first_output + first + smaller(column, count - 1)))
            size = self.height * self.run * layer.bits // 8
            lines, upcoming = ceil_div(size, 128), (task.first_output + first + slab) * layer.weight.shape[1]
            prefetch = Prefetch(program.arrays[layer.weight], upcoming, ceil_div(size, lines * panels), lines)
            with program.loop(panels, "panel") as panel:
                with program.loop(slab * VECTORS) as vector:
                    self.sums.store(vector * program.lanes, spread(tirx.const(0, layer.sum_type), program.lanes))
                with self.parts.of_set(panel) as (part, run), program.loop(tiles, "tile") as tile:
                    prefetch.advance()
                    self._tile(part, run, program.let(tile * self.height))
                self._finish(panel, first, count)

    def _slots(self, vector: Expr) -> list[Expr]:
        """The columns that a word of unpacked weights stands for."""
        in_step = self.layer.in_word // self.dot.factors
        step, number, lane = self.program.unravel(vector, (self.run // self.step, in_step, self.step_lanes))
        first = step * self.step + lane * self.layer.in_word + number
        return [first + factor * in_step for factor in range(self.dot.factors)]

    def _split(self, panel: Expr) -> None:
        """Rows past the last repeat it."""
        program, task, lanes = self.program, self.task, self.program.lanes
        sources, limits = program.scratch("sources", self.width, "int64"), program.scratch("own", self.width, "int32")
        with program.loop(self.width, "lane") as lane:
            row = program.let(smaller(panel * self.width + lane, task.rows - 1))
            sources.store(lane, task.source(row))
            limits.store(lane, task.limits.load(row))
        with program.loop(self.runs, "run") as run:
            with program.loop(VECTORS, "vector") as vector, program.loop(self.run // lanes, "square") as square:
                at = program.let(run * self.run + square * lanes)
                rows = [inputs(program, self.layer, sources.load(vector * lanes + n), at, lanes) for n in range(lanes)]
                for number, column in enumerate(program.transposed(rows)):
                    self.parts.values.store((square * lanes + number) * self.width + vector * lanes, column)
            self.parts.add(run, limits.load(0, self.width))
        self.parts.end_set(panel)

    def _unpack(self, column: Expr, output: Expr) -> None:
        program, layer, lanes = self.program, self.layer, self.step_lanes
        with program.loop(self.runs, "run") as run:
            place, zero = program.let(run * self.slab + column), None
            if isinstance(layer, WeightOnly):
                group = [output, run // (self.group // self.run)]
                self.scales.store(place, program.read(layer.scale, group))
                zero = program.let(spread(program.read(layer.zero, group).astype("int16"), 2 * lanes))
            for at in range(0, self.run, self.step):
                for number, vector in enumerate(layer.unpacked(program, output, run * self.run + at, lanes)):
                    words = reinterpret_all(vector if zero is None else vector - zero, "int32")
                    self.weights.store(place * self.words + at // self.dot.factors + number * lanes, words)

    def _tile(self, part: Expr, run: Expr, top: Expr) -> None:
        """The loop is not unrolled, since LLVM would then reorder the sums and run out of registers."""
        program, lanes = self.program, self.program.lanes
        zero, place = spread(tirx.const(0, "int32"), lanes), program.let(run * self.slab + top)
        tile = [[program.variable(zero) for _ in range(VECTORS)] for _ in range(self.height)]
        with program.loop(self.words, "word") as word:
            rows = [self.parts.factors_of(part, word, vector * lanes, lanes) for vector in range(VECTORS)]
            for column, totals in enumerate(tile):
                weights = spread(self.weights.load((place + column) * self.words + word), lanes)
                weights = program.let(reinterpret_all(weights, self.dot.dtype))
                for total, factors in zip(totals, rows, strict=True):
                    total.value = self.dot.add_to(total.value, weights, factors)
        for column, totals in enumerate(tile):
            for vector, total in enumerate(totals):
                self._add(total, part, place + column, (top + column) * self.width + vector * lanes, vector * lanes)

    def _add(self, total: Array, part: Expr, place: Expr, offset: Expr, first: int) -> None:
        lanes = self.program.lanes
        before = self.sums.load(offset, lanes)
        if isinstance(self.layer, WeightOnly):
            value = convert(total.value, "float32") * self.parts.step_of(part, first, lanes)
            self.sums.store(offset, multiply_add(value, spread(self.scales.load(place), lanes), before))
        else:
            self.sums.store(offset, before + total.value)

    def _finish(self, panel: Expr, first: Expr, count: Expr) -> None:
        program, lanes = self.program, self.program.lanes
        by_row = program.scratch("by_row", self.width * self.slab, self.layer.sum_type)
        with program.loop(ceil_div(count, lanes), "square") as square, program.loop(VECTORS, "vector") as vector:
            columns = [self.sums.load((square * lanes + n) * self.width + vector * lanes, lanes) for n in range(lanes)]
            for number, row in enumerate(program.transposed(columns)):
                by_row.store((vector * lanes + number) * self.slab + square * lanes, row)
        with program.loop(smaller(self.width, self.task.rows - panel * self.width), "row") as row:
            self.task.finish(panel * self.width + row, first, count, by_row, row * self.slab)
