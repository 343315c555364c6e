"""What happens to finished sums on their way to memory."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add

from ..building.module import Tensor
from ..codegen.arrays import Array
from ..codegen.maths import multiply_add
from ..codegen.program import Program
from ..formulas import scalars
from ..formulas.shapes import Expr, is_multiple, smaller
from ..ops.elementwise import apply, cast, clip, widened
from ..ops.pooling import Pool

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
    def window(self) -> int:
        """How many rows of sums make one row of the result."""
        return self.pool.kernel[0] * self.pool.kernel[1] if self.pool else 1

    def finish(self, program: Program, sums: Sequence[Expr], column: Expr, offset: Expr, lanes: int) -> Expr:
        """The result at `offset` in memory, from one vector of sums for each place in the pooling window."""

        def greatest(values: Sequence[Expr]) -> Expr:
            return reduce(partial(scalars.FUNCTIONS["maximum"], program), values)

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
        span = width // 2 if epilogue.is_gated else width
        first = program.let(panel * span)
        length = span if is_multiple(self.columns, span) else program.let(smaller(span, self.columns - first))
        with program.loop(count // window, "row") as step:
            row = program.let(first_row // window + step)
            if self.side_by_side:
                first = program.let(first + batch * self.columns)
                row_start = program.let(row * (self.side_by_side * self.columns))
            else:
                row_start = program.let((batch * self.rows + row) * self.columns)

            def visit(at: Expr, lanes: int) -> None:
                source, column = program.let(start + step * (window * width) + at), program.let(first + at)
                totals = [sums.load(source + place * width, lanes) for place in range(window)]
                value = epilogue.finish(program, totals, column, row_start + column, lanes)
                if epilogue.is_gated:
                    value = value * sums.load(source + span, lanes)
                self.put(row, row_start, column, value, lanes)

            program.each_vector(length, visit, self.columns)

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
