"""The register tile, the inner loop of every matrix product, convolution and attention on a CPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import tvm
from tvm import tirx

from ..codegen.arrays import ITEM_BYTES, Array
from ..codegen.machine import CACHE_LINE
from ..codegen.maths import multiply_add
from ..codegen.program import Program
from ..formulas.dtypes import spread
from ..formulas.shapes import Expr, as_index, ceil_div, is_multiple, smaller

_IN_PLACE = """
define <8 x float> @multiply_add_in_place(<8 x float> %a, <8 x float> %b, <8 x float> %c) "target-features"="+fma" {
  %y = call <8 x float> asm "vfmadd231ps $2, $1, $0", "=x,x,x,0"(<8 x float> %a, <8 x float> %b, <8 x float> %c) #0
  ret <8 x float> %y
}
attributes #0 = { nounwind memory(none) }
"""


class Prefetch:
    """Fetches an array into the second-level cache from `start` on, at `pace` elements a step, `steps` at a time."""

    def __init__(self, array: Array, start: Expr, pace: Expr, steps: int) -> None:
        self.array, self.steps = array, steps
        self.position = array.memory.variable(as_index(start))
        self.pace = array.memory.let(smaller(pace, 4 * CACHE_LINE // ITEM_BYTES[array.dtype]))

    def advance(self) -> None:
        for _ in range(self.steps):
            self.array.prefetch(self.position.value, 2)
            self.position.value = self.position.value + self.pace


class Tile:
    """`rows` by `vectors` vector registers of float32 sums, which start at zero."""

    def __init__(self, program: Program, rows: int, vectors: int) -> None:
        self.program = program
        self.vectors = vectors
        zero = program.constant(0, program.lanes)
        self.sums = [[program.variable(zero) for _ in range(vectors)] for _ in range(rows)]

    def accumulate(
        self,
        depth: Expr,
        left: Callable[[Expr, int], Expr],
        right: Array,
        right_start: Expr,
        unroll: int = 1,
        prefetch: Prefetch | None = None,
    ) -> None:
        """Add the product of `left(step, row)` and a panel of `depth` rows; `unroll` must divide `depth`."""
        program, lanes = self.program, self.program.lanes
        right_start = program.let(right_start)
        with program.loop(depth // unroll, "round") as iteration:
            if prefetch is not None:
                prefetch.advance()
            for part in range(unroll):
                step = program.let(iteration * unroll + part)
                start = program.let(right_start + step * (self.vectors * lanes))
                columns = [program.let(right.load(start + vector * lanes, lanes)) for vector in range(self.vectors)]
                for row, sums in enumerate(self.sums):
                    factor = program.let(spread(left(step, row), lanes))
                    for total, column in zip(sums, columns, strict=True):
                        total.value = multiply_add(factor, column, total.value)

    def _cells(self, start: Expr) -> list[tuple[Expr, Array]]:
        start = self.program.let(start)
        registers = [total for sums in self.sums for total in sums]
        return [(start + number * self.program.lanes, total) for number, total in enumerate(registers)]

    def add(self, array: Array, start: Expr) -> None:
        """Add in a tile that `store` wrote earlier."""
        for offset, total in self._cells(start):
            total.value = total.value + array.load(offset, self.program.lanes)

    def store(self, array: Array, start: Expr) -> None:
        for offset, total in self._cells(start):
            array.store(offset, total.value)


def multiply_add_in_place(program: Program) -> Callable[[Expr, Expr, Expr], Expr]:
    """A `multiply_add` whose result stays in the register of the sum.

    Where both factors are temporaries, LLVM puts the result in one of their registers. The sums then wander, and a tile
    that needs all 16 registers of AVX2 spills. So the instruction is written out for that case.
    """
    if (program.lanes, program.machine.registers) != (8, 16):
        return multiply_add
    program.emit(tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(_IN_PLACE), tirx.Evaluate(0)))
    return partial(tirx.call_pure_extern, "float32x8", "multiply_add_in_place")


def unroll_for(*depths: Expr) -> int:
    return next(unroll for unroll in (4, 2, 1) if all(is_multiple(depth, unroll) for depth in depths))


def row_stride(length: int) -> int:
    """An odd number of cache lines between rows spreads a tile's rows over the cache's sets."""
    return int(ceil_div(length, CACHE_LINE) | 1) * CACHE_LINE
