"""One task of a quantised layer: some columns of the result, for a block of rows that have the same weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from ..building.module import Tensor
from ..codegen.arrays import Array
from ..codegen.program import Program
from ..formulas.shapes import Expr, as_index
from .arithmetic import Arithmetic
from .parts import INFINITY, magnitude, measure_row


def whole_steps(layer: Arithmetic) -> int:
    """How many columns of x the vectors take. The others are added one by one."""
    if layer.groups > 1:
        return int(layer.depth) if layer.lanes_within(layer.depth // layer.groups) else 0
    shortest = next(size for size in (16, 32, 64) if layer.lanes_within(size))
    return int(layer.depth) // shortest * shortest


@dataclass
class Task:
    """`row` counts the block's rows, and `column` the task's columns."""

    program: Program
    layer: Arithmetic
    traits: Tensor | None
    """Only a weight-only layer has them."""
    out: Array
    rows: Expr
    columns: Expr
    first_output: Expr
    source: Callable[[Expr], Expr]
    """Which row of x a row reads."""
    result_start: Callable[[Expr], Expr]
    """Where a row's first column lies in `out`."""
    capacity: int

    def measure_rows(self) -> None:
        program, layer = self.program, self.layer
        self.limits, self._peaks, self._offsets = (
            program.scratch(name, self.capacity, "int32") for name in ("limits", "peaks", "offsets")
        )
        with program.loop(self.rows, "row") as row:
            source = program.let(self.source(row))
            if self.traits:
                peak, limit = measure_row(program, layer, source, self.traits)
                self._peaks.store(row, peak)
                self.limits.store(row, limit)
            elif layer.dot(program.lanes).is_unsigned:
                total = program.variable(tirx.const(0, "int32"))
                with program.loop(whole_steps(layer)) as at:
                    total.value = total.value + program.read(layer.x, [source, at]).astype("int32")
                self._offsets.store(row, total.value * 128)

    def finish(self, row: Expr, first: Expr, count: Expr, sums: Array, start: Expr) -> None:
        """Write `count` columns of a row. Weights that were made unsigned were each 128 too high."""
        program, layer, done = self.program, self.layer, whole_steps(self.layer)
        source, result = program.let(self.source(row)), program.let(self.result_start(row) + first)
        is_unsigned = layer.dot(program.lanes).is_unsigned
        with program.loop(count, "column") as column:
            output, total = self.first_output + first + column, program.variable(sums.load(start + column))
            if is_unsigned:
                total.value = total.value - self._offsets.load(row)
            if layer.depth > done:
                with program.loop(layer.depth - done, "rest") as rest:
                    total.value = total.value + layer.term(program, source, output, done + rest)
            self.out.store(result + column, layer.finish(program, source, output, total.value))

    def redo_rows_that_are_not_finite(self) -> None:
        """No integer stands for infinity or NaN. A row's elements that equal such a peak decide all of its results."""
        program, layer = self.program, self.layer
        with program.loop(self.rows, "row") as row, program.when(self._peaks.load(row) >= INFINITY):
            source, peak = program.let(self.source(row)), program.let(self._peaks.load(row))
            places, count = program.scratch("places", layer.depth, "int64"), program.variable(as_index(0))
            with program.loop(layer.depth) as at:
                is_wanted = tirx.Or(peak <= INFINITY, count.value < 1)
                with program.when(tirx.And(magnitude(program.read(layer.x, [source, at])) >= peak, is_wanted)):
                    places.store(count.value, as_index(at))
                    count.value = count.value + 1
            with program.loop(self.columns, "column") as column:
                output, total = self.first_output + column, program.variable(program.constant(0, 1))
                with program.loop(count.value, "term") as term:
                    total.value = total.value + layer.term(program, source, output, program.let(places.load(term)))
                self.out.store(self.result_start(row) + column, layer.finish(program, source, output, total.value))
