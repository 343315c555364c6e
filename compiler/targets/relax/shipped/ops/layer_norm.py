"""Layer norm along rows that lie in memory, in one kernel that reads each row from memory once."""

from __future__ import annotations

from collections.abc import Callable
from operator import add

from ..building.module import Tensor
from ..codegen.arrays import Array
from ..codegen.maths import multiply_add
from ..codegen.program import Program
from ..formulas.dtypes import spread
from ..formulas.shapes import Expr, ceil_div, is_known, is_multiple, product, smaller

BLOCK_ELEMENTS = 2048
"""Each step is taken for a block of rows before the next step, so that short rows do not wait for their own sums."""
LONGEST_ROW = 1 << 14


def fits(x: Tensor, weight: Tensor) -> bool:
    machine, length = x.module.machine, product(weight.shape)
    is_row = is_known(length) and 0 < length <= LONGEST_ROW
    return machine.is_tiled(x.dtype) and is_row and is_multiple(length, machine.lanes)


def layer_norm_of_rows(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    module, length, rows = x.module, product(weight.shape), product(x.shape[: x.rank - weight.rank])
    block_rows = ceil_div(BLOCK_ELEMENTS, length)

    def body(program: Program, out: Array) -> None:
        source, lanes = program.arrays[x], program.lanes
        wide = next(count * lanes for count in (4, 2, 1) if length % (count * lanes) == 0)

        def mean(row: Expr, absorb: Callable[[Expr, Expr], Expr]) -> Expr:
            total = program.variable(program.constant(0, wide))
            with program.loop(length // wide) as step:
                total.value = absorb(total.value, source.load(row * length + step * wide, wide))
            return program.fold_lanes(total.value, add) / program.constant(length, 1)

        with program.tasks(ceil_div(rows, block_rows), product(x.shape) // 2) as task:
            first = program.let(task * block_rows)
            count = program.let(smaller(block_rows, rows - first))
            centres, scales = program.scratch("centres", block_rows), program.scratch("scales", block_rows)
            with program.loop(count, "row") as row:
                centres.store(row, mean(first + row, add))
            with program.loop(count, "row") as row:
                centre = program.let(spread(centres.load(row), wide))
                variance = mean(first + row, lambda total, value: multiply_add(value - centre, value - centre, total))
                scales.store(row, program.constant(1, 1) / program.call("sqrt", variance + program.constant(eps, 1)))
            with program.loop(count, "row") as row:
                centre, scale = (program.let(spread(each.load(row), wide)) for each in (centres, scales))
                with program.loop(length // wide) as step:
                    offset = program.let((first + row) * length + step * wide)
                    value = (source.load(offset, wide) - centre) * scale
                    value = value * program.arrays[weight].load(step * wide, wide)
                    out.store(offset, value + program.arrays[bias].load(step * wide, wide) if bias else value)

    operands = [module.store(tensor) for tensor in (x, weight, bias) if tensor]
    return module.launch("layer_norm_of_rows", operands, module.tensor(x.shape, x.dtype), body, eps)
