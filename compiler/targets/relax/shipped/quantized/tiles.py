"""The CPU kernel of every quantised layer. It reads the weights where they lie, so `prepare` makes no copy of them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from ..building.module import Tensor
from ..codegen.arrays import Array
from ..codegen.program import Program
from ..formulas.shapes import Expr, as_index, ceil_div, is_known, round_up, smaller
from ..products.experts import each_group
from .arithmetic import Arithmetic
from .few_rows import STREAMS, FewRows
from .many_rows import SLAB_GRANULE, VECTORS, ManyRows
from .task import Task, whole_steps

TASK_COLUMNS = 2048
"""Each task splits the rows of x for itself, so tasks are few and wide."""
BLOCK_PANELS = 8


def fits_tiles(layer: Arithmetic, columns: Expr) -> bool:
    if not (layer.x.module.machine.is_tiled(layer.dtype) and is_known(columns, layer.depth, layer.groups)):
        return False
    return bool(columns >= STREAMS and whole_steps(layer))


@dataclass
class Kernel:
    """Writes `results` rows, `fan_out` for each row of x. With `choices`, sorted by expert, each has its own expert.

    A task takes some columns of every chosen expert, so the cores have equal shares however the tokens choose.
    """

    program: Program
    layer: Arithmetic
    columns: int
    results: Expr
    fan_out: Expr
    choices: Tensor | None
    traits: Tensor | None

    def write(self, out: Array) -> None:
        program = self.program
        self.panel = VECTORS * program.lanes
        self.capacity, self.few = BLOCK_PANELS * self.panel, self.panel * 5 // 8
        granules = ceil_div(self.columns, SLAB_GRANULE)
        fewest = ceil_div(self.columns, TASK_COLUMNS)
        shares = program.let(smaller(round_up(fewest, program.threads()), granules))
        cycles = self.results * (self.columns * self.layer.depth // program.lanes)
        with program.tasks(shares, cycles if is_known(cycles) else None) as share, self._blocks() as block:
            start, end = (program.let(number * granules // shares * SLAB_GRANULE) for number in (share, share + 1))
            expert, first, rows = block

            def result(row: Expr) -> Expr:
                return program.read(self.choices, [first + row]) if self.choices else as_index(first + row)

            task = Task(
                program,
                self.layer,
                self.traits,
                out,
                rows,
                columns=program.let(smaller(end, self.columns) - start),
                first_output=program.let(expert * self.columns + start),
                source=lambda row: result(row) // self.fan_out,
                result_start=lambda row: result(row) * self.columns + start,
                capacity=self.capacity,
            )
            task.measure_rows()
            program.either(
                (is_known(self.results) and self.results <= self.few) or rows <= self.few,
                FewRows(task, self.few, ceil_div(granules, fewest) * SLAB_GRANULE).multiply,
                ManyRows(task).multiply,
            )
            if self.traits:
                task.redo_rows_that_are_not_finite()

    @contextmanager
    def _blocks(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Loop over the blocks of rows that have one expert, giving (expert, first, count)."""
        if self.choices is None:
            with self._cut(0, self.results) as block:
                yield 0, *block
            return
        experts = self.layer.weight.shape[0] // self.columns
        with each_group(self.program, self.choices, experts) as (expert, start, end), self._cut(start, end) as block:
            yield expert, *block

    @contextmanager
    def _cut(self, start: Expr, end: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Last rows that would leave a panel nearly empty are a block of their own."""
        program, count = self.program, self.program.let(as_index(end - start))
        rest = program.let(tirx.Select(count % self.panel <= self.few // 2, count % self.panel, as_index(0)))
        blocks = program.let(ceil_div(count - rest, self.capacity))
        with program.loop(blocks + smaller(rest, 1), "block") as block:
            first = program.let(smaller(block * self.capacity, count - rest))
            rows = tirx.Select(block < blocks, smaller(self.capacity, count - rest - first), rest)
            yield program.let(start + first), program.let(rows)
