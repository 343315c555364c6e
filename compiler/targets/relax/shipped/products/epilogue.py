"""What happens to finished sums on their way to memory."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

from tvm import tirx

from ..building.module import Tensor
from ..codegen.arrays import ITEM_BYTES, Array
from ..codegen.maths import multiply_add
from ..codegen.program import Program, joined
from ..formulas import scalars
from ..formulas.dtypes import pick
from ..formulas.shapes import Expr, as_index, ceil_div, equals, is_multiple, smaller
from ..ops.elementwise import apply, cast, clip, widened
from ..ops.pooling import Pool
from ..ops.softmax import INTERLEAVED

INCREASING = (None, "relu", "sigmoid", "tanh")


@dataclass(frozen=True)
class Epilogue:
    """pool(activation(sum * scale + bias + residual)), or for a gated pair, activation(gate) * value.

    `scale` and `bias` have one value a column; `residual` has the result's shape.
    """

    scale: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    activation: scalars.Activation | None = None
    pool: Pool | None = None
    is_gated: bool = False

    def operands(self) -> list[Tensor]:
        return [tensor.module.store(tensor) for tensor in (self.scale, self.bias, self.residual) if tensor]

    @property
    def settings(self) -> Hashable:
        return bool(self.scale), bool(self.bias), bool(self.residual), self.activation, self.pool, self.is_gated

    @property
    def is_slow(self) -> bool:
        """Whether the activation takes a polynomial."""
        return self.activation in ("sigmoid", "silu", "tanh", "gelu", "gelu_tanh")

    @property
    def window(self) -> int:
        """How many rows of sums make one row of the result."""
        return self.pool.kernel[0] * self.pool.kernel[1] if self.pool else 1

    def finish(self, program: Program, sums: Sequence[Expr], column: Expr, offset: Expr, lanes: int) -> Expr:
        """The result at `offset` in memory, from one vector of sums for each place in the pooling window."""

        def greatest(values: Sequence[Expr]) -> Expr:
            """One instruction for each value passes over a NaN, so the NaNs are looked for apart."""
            if len(values) == 1:
                return values[0]
            values = [program.let(value) for value in values]
            peak = reduce(lambda a, b: program.let(scalars.higher(a, b)), values)
            return tirx.Select(reduce(tirx.Or, map(tirx.isnan, values)), program.constant(math.nan, lanes), peak)

        if self.pool and self.pool.kind == "max" and self.scale is None and self.activation in INCREASING:
            sums = [greatest(sums)]
        values = [self._one(program, total, column, offset, lanes) for total in sums]
        if self.pool and self.pool.kind == "avg":
            return reduce(add, values) / program.constant(len(values), lanes)
        return greatest(values)

    def _one(self, program: Program, value: Expr, column: Expr, offset: Expr, lanes: int) -> Expr:
        if self.scale:
            value = value * program.arrays[self.scale].load(column, lanes)
        if self.bias:
            value = value + program.arrays[self.bias].load(column, lanes)
        if self.residual:
            value = value + program.arrays[self.residual].load(offset, lanes)
        return program.let(scalars.activate(program, self.activation, program.let(value)) if self.activation else value)

    def as_ops(self, sums: Tensor, dtype: str) -> Tensor:
        """The same as separate ops, pooling and gating apart, for sums that a tiled kernel did not make."""
        for function, operand in (("mul", self.scale), ("add", self.bias), ("add", self.residual)):
            sums = apply(function, sums, widened(operand)) if operand else sums
        if isinstance(self.activation, scalars.Clip):
            return cast(clip(sums, self.activation.low, self.activation.high), dtype)
        return cast(apply(self.activation, sums) if self.activation else sums, dtype)


class Writer:
    """Writes panels of sums to a row-major result through an epilogue.

    Batches lie one after another, each of `rows` rows; or, as a convolution's groups do, side by side in each row.
    """

    def __init__(
        self, program: Program, epilogue: Epilogue, out: Array, rows: Expr, columns: Expr, side_by_side: int = 0
    ) -> None:
        self.program, self.epilogue, self.out = program, epilogue, out
        self.rows, self.columns, self.side_by_side = rows, columns, side_by_side

    def begin(self, capacity: int) -> None:
        """Called when a task starts on a block of up to `capacity` rows."""

    def end(self, first_row: Expr, count: Expr) -> None:
        """Called when a task has written all of its panels."""

    def write(
        self, sums: Array, start: Expr, width: int, batch: Expr, panel: Expr, first_row: Expr, count: Expr
    ) -> None:
        """Finish `count` rows of one panel, which lie in `sums` from `start`."""
        program, epilogue, window = self.program, self.epilogue, self.epilogue.window
        span, first = self._columns_of(width, batch, panel)
        is_whole = is_multiple(self.columns, span)
        length = span if is_whole else program.let(smaller(span, self.columns - panel * span))
        if is_whole and epilogue.is_slow and window == 1 and span & (span - 1) == 0:
            self._write_together(sums, start, width, batch, first, first_row, count)
            return
        with program.loop(count // window, "row") as step:
            row = program.let(first_row // window + step)
            row_start = self._row_start(batch, row)

            def visit(at: Expr, lanes: int) -> None:
                source, column = program.let(start + step * (window * width) + at), program.let(first + at)
                totals = [sums.load(source + place * width, lanes) for place in range(window)]
                value = epilogue.finish(program, totals, column, row_start + column, lanes)
                if epilogue.is_gated:
                    value = value * sums.load(source + span, lanes)
                self.put(row, row_start, column, value, lanes)

            program.each_vector(length, visit, self.columns)

    def _write_together(
        self, sums: Array, start: Expr, width: int, batch: Expr, first: Expr, first_row: Expr, count: Expr
    ) -> None:
        """Activate several rows as one vector, so that their long chains of dependent instructions overlap."""
        program, epilogue, lanes = self.program, self.epilogue, self.program.lanes
        span = width // 2 if epilogue.is_gated else width
        together = 1 if equals(count, 1) else max(1, INTERLEAVED * lanes // span)
        before, activation = replace(epilogue, activation=None), Epilogue(activation=epilogue.activation)
        with program.loop(ceil_div(count, together), "rows") as group:
            steps = [program.let(smaller(group * together + place, count - 1)) for place in range(together)]
            row_starts = [self._row_start(batch, first_row + step) for step in steps]
            parts = [
                before.finish(program, [sums.load(start + step * width, span)], first, row_start + first, span)
                for step, row_start in zip(steps, row_starts, strict=True)
            ]
            values = activation.finish(program, [joined(*parts)], 0, 0, together * span)
            for place, (step, row_start) in enumerate(zip(steps, row_starts, strict=True)):
                with program.when(as_index(group * together + place) < count) if place else nullcontext():
                    for at in range(0, span, lanes):
                        value = pick(range(place * span + at, place * span + at + lanes), values)
                        if epilogue.is_gated:
                            value = value * sums.load(start + step * width + span + at, lanes)
                        self.put(first_row + step, row_start, first + at, value, lanes)

    def prefetch(self, width: int, batch: Expr, panel: Expr, first_row: Expr, count: int) -> None:
        """Fetch what `write` will touch. Those lines lie a whole row apart, so the processor does not foresee them."""
        span, first = self._columns_of(width, batch, panel)
        residual, window = self.epilogue.residual, self.epilogue.window
        with self.program.loop(ceil_div(count, window), "row") as step:
            start = self._row_start(batch, first_row // window + step) + first
            for array in (self.out, *([self.program.arrays[residual]] if residual else [])):
                for line in range(0, span, 64 // ITEM_BYTES[array.dtype]):
                    array.prefetch(start + line, 2)

    def _columns_of(self, width: int, batch: Expr, panel: Expr) -> tuple[int, Expr]:
        """How many columns of the result a panel makes, and the first of them."""
        span = width // 2 if self.epilogue.is_gated else width
        return span, self.program.let(panel * span + (batch * self.columns if self.side_by_side else 0))

    def _row_start(self, batch: Expr, row: Expr) -> Expr:
        return self.program.let(
            (row * self.side_by_side if self.side_by_side else batch * self.rows + row) * self.columns
        )

    def put(self, row: Expr, row_start: Expr, column: Expr, value: Expr, lanes: int) -> None:
        self.out.store(row_start + column, value)


class ProjectingWriter(Writer):
    """Feeds each row straight into a second, narrow linear layer, so that the wide result never reaches memory."""

    def __init__(self, writer: Writer, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(writer.program, writer.epilogue, writer.out, writer.rows, writer.columns)
        self.weight, self.bias, self.outputs = weight, bias, weight.shape[0]

    def begin(self, capacity: int) -> None:
        # A task's rows are consecutive, so their remainders by the capacity are distinct.
        self.capacity = 1 << (capacity - 1).bit_length()
        size = self.capacity * self.outputs * self.program.lanes
        self.dots = self.program.scratch("dots", size)
        self.program.fill(self.dots, 0, size, 0)

    def prefetch(self, width: int, batch: Expr, panel: Expr, first_row: Expr, count: int) -> None:
        """The wide result is never written."""

    def _slot(self, row: Expr, output: Expr) -> Expr:
        return self.program.let((row % self.capacity * self.outputs + output) * self.program.lanes)

    def put(self, row: Expr, row_start: Expr, column: Expr, value: Expr, lanes: int) -> None:
        value = self.program.let(value)
        for output in range(self.outputs):
            slot = self._slot(row, output)
            factor = self.program.arrays[self.weight].load(output * self.columns + column, lanes)
            self.dots.store(slot, multiply_add(value, factor, self.dots.load(slot, lanes)))

    def end(self, first_row: Expr, count: Expr) -> None:
        program = self.program
        with program.loop(count, "row") as step, program.loop(self.outputs) as output:
            row = first_row + step
            total = program.fold_lanes(self.dots.load(self._slot(row, output), program.lanes), add)
            self.out.store(
                row * self.outputs + output, total + program.read(self.bias, [output]) if self.bias else total
            )
