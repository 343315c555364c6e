"""The CPU kernel of every quantised layer. It reads the weights where they lie, so `prepare` makes no copy of them.

A register tile holds dot products, with its vectors along the inputs of a few rows of weights. For one row of x the
weights are unpacked in registers. For more, a piece that fits the first-level cache is unpacked once for all of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from operator import add

from tvm import tirx

from ..building.module import Tensor
from ..codegen.arrays import ITEM_BYTES, Array
from ..codegen.program import Program
from ..formulas.dtypes import spread
from ..formulas.shapes import Expr, ceil_div, is_known, round_up, smaller
from ..products.experts import BLOCK_ROWS, TASK_COLUMNS, TILE_COLUMNS, each_group
from ..products.tile import row_stride
from .arithmetic import Arithmetic

PIECE_BYTES = 4096
"""How much of a row of weights is held unpacked."""
BLOCK_BYTES = 1 << 18
"""The size of the rows of x that are copied together, which stay in the second-level cache."""

Sums = list[list[Array]]


def fits_tiles(layer: Arithmetic, columns: Expr) -> bool:
    """No step may cross from one group into the next."""
    if not (layer.x.module.machine.is_tiled(layer.dtype) and is_known(columns, layer.depth, layer.groups)):
        return False
    has_whole_steps = layer.groups == 1 or layer.depth // layer.groups % layer.step == 0
    return bool(columns >= TILE_COLUMNS and layer.depth >= layer.step and has_whole_steps)


class Kernel:
    """Writes `results` rows, `fan_out` for each row of x. With `choices`, sorted by expert, each has its own expert.

    A task takes some columns of every chosen expert, so the cores have equal shares however the tokens choose.
    """

    def __init__(
        self, program: Program, layer: Arithmetic, columns: int, results: Expr, fan_out: Expr, choices: Tensor | None
    ) -> None:
        self.program, self.layer, self.columns = program, layer, columns
        self.results, self.fan_out, self.choices = results, fan_out, choices
        item = ITEM_BYTES[layer.factor_type]
        self.depth = layer.depth // layer.step * layer.step
        """The columns of x that fill whole steps."""
        self.group = self.depth // layer.groups
        most = PIECE_BYTES // item
        self.run = max(size for size in range(layer.step, most + 1, layer.step) if self.group % size == 0)
        """So many columns in a row have one scale."""
        runs = self.depth // self.run
        self.piece = ceil_div(runs, ceil_div(runs, most // self.run)) * self.run
        self.stride = row_stride(self.piece * item // 4) * 4 // item
        # An int16 product needs a register of its own before it is added.
        self.height = 6 if program.machine.registers > 16 else 2 if layer.factor_type == "int16" else 3
        self.capacity = min(BLOCK_ROWS, BLOCK_BYTES // item // self.stride) // self.height * self.height

    def write(self, out: Array) -> None:
        program, layer = self.program, self.layer
        tiles = ceil_div(self.columns, TILE_COLUMNS)
        shares = min(round_up(ceil_div(self.columns, TASK_COLUMNS), program.machine.threads), tiles)
        self.width = ceil_div(tiles, shares) * TILE_COLUMNS
        cycles = self.results * (self.columns * self.depth // program.lanes)
        is_ever_small = layer.x.module.typical(cycles) < 2_000_000 and self.columns * self.depth < 1 << 19
        with program.tasks(shares, cycles if is_ever_small else None) as share:
            self.rows = program.scratch("rows", max(self.capacity * self.stride, self.depth), layer.factor_type)
            self.sums = program.scratch("sums", self.capacity * self.width, layer.sum_type)
            self.first_column = program.let(share * tiles // shares * TILE_COLUMNS)
            self.tiles = program.let((share + 1) * tiles // shares - share * tiles // shares)
            with self._blocks() as (expert, self.first, self.count):
                self.first_output = program.let(expert * self.columns)
                with program.loop(self.count, "row") as row:
                    start = layer.first_sum(program, self._source(row), self.depth)
                    with program.loop(self.width) as column:
                        self.sums.store(row * self.width + column, start)
                program.either(self.count <= 1, self._one_row, self._several_rows)
                self._finish(out)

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
        with self.program.loop(ceil_div(end - start, self.capacity), "block") as block:
            first = self.program.let(start + block * self.capacity)
            yield first, self.program.let(smaller(self.capacity, end - first))

    def _result(self, row: Expr) -> Expr:
        return self.program.read(self.choices, [self.first + row]) if self.choices else self.first + row

    def _source(self, row: Expr) -> Expr:
        return self.program.let(self._result(row) // self.fan_out)

    def _output(self, tile: Expr, column: Expr) -> Expr:
        """Columns past the last repeat it."""
        own = smaller(self.first_column + tile * TILE_COLUMNS + column, self.columns - 1)
        return self.program.let(self.first_output + own)

    def _store(self, array: Array, start: Expr, vectors: Sequence[Expr]) -> None:
        for number, vector in enumerate(vectors):
            array.store(start + number * self.layer.lanes, vector)

    def _copy_row(self, row: Expr, first: Expr, length: Expr) -> None:
        source, step = self._source(row), self.layer.step
        with self.program.loop(length // step, "step") as number:
            vectors = self.layer.inputs(self.program, source, first + number * step)
            self._store(self.rows, row * self.stride + number * step, vectors)

    def _unpack(
        self, outputs: Sequence[Expr], first: Expr, length: Expr, visit: Callable[[int, Expr, list[Expr]], None]
    ) -> None:
        """Call `visit(column, position after first, vectors)` for each step, while the next tile's rows are fetched."""
        program, layer = self.program, self.layer
        weights, row_bytes = program.arrays[layer.weight], layer.weight.shape[1]
        in_byte = layer.depth // row_bytes
        with program.loop(length // self.run, "run") as run:
            at = program.let(first + run * self.run)
            unpackers = [layer.unpacker(program, output, at) for output in outputs]
            starts = [program.let(output * row_bytes + at // in_byte) for output in outputs]
            with program.loop(self.run // layer.step, "step") as step:
                for column, (unpack, start) in enumerate(zip(unpackers, starts, strict=True)):
                    offset = program.let(start + step * (layer.step // in_byte))
                    weights.prefetch(offset + TILE_COLUMNS * row_bytes, 2)
                    visit(column, run * self.run + step * layer.step, unpack(offset))

    @contextmanager
    def _tile(self, height: int, top: Expr, tile: Expr) -> Iterator[Sums]:
        """Registers that start at zero, and are added to the task's sums in the end."""
        program = self.program
        zero = spread(tirx.const(0, self.layer.sum_type), program.lanes)
        sums = [[program.variable(zero) for _ in range(TILE_COLUMNS)] for _ in range(height)]
        yield sums
        for number, row in enumerate(sums):
            square = program.transposed([program.fold_lanes(total.value, add, TILE_COLUMNS) for total in row])
            place = program.let((top + number) * self.width + tile * TILE_COLUMNS)
            self.sums.store(place, self.sums.load(place, TILE_COLUMNS) + reduce(add, square))

    def _one_row(self) -> None:
        program, layer = self.program, self.layer
        self._copy_row(0, 0, self.depth)
        with program.loop(self.tiles, "tile") as tile, self._tile(1, 0, tile) as (sums,):

            def multiply(column: int, at: Expr, vectors: list[Expr]) -> None:
                for number, vector in enumerate(vectors):
                    inputs = self.rows.load(at + number * layer.lanes, layer.lanes)
                    sums[column].value = layer.add_products(sums[column].value, vector, inputs)

            self._unpack([self._output(tile, column) for column in range(TILE_COLUMNS)], 0, self.depth, multiply)

    def _several_rows(self) -> None:
        program, tall, short = self.program, self.height, ceil_div(self.height, 2)
        unpacked = program.scratch("unpacked", self.piece * TILE_COLUMNS, self.layer.factor_type)

        def keep(column: int, at: Expr, vectors: list[Expr]) -> None:
            """The vectors are laid out in the order in which a tile reads them."""
            for number, vector in enumerate(vectors):
                unpacked.store(at * TILE_COLUMNS + (number * TILE_COLUMNS + column) * self.layer.lanes, vector)

        with program.loop(ceil_div(self.depth, self.piece), "piece") as piece:
            first = program.let(piece * self.piece)
            length = program.let(smaller(self.piece, self.depth - first))
            with program.loop(self.count, "row") as row:
                self._copy_row(row, first, length)
            with program.loop(self.tiles, "tile") as tile:
                self._unpack([self._output(tile, column) for column in range(TILE_COLUMNS)], first, length, keep)
                with program.loop(ceil_div(self.count, tall), "rows") as number:
                    top = program.let(number * tall)
                    multiply = partial(self._multiply, unpacked, length, top, tile)
                    program.either(self.count - top > short, partial(multiply, tall), partial(multiply, short))

    def _multiply(self, unpacked: Array, length: Expr, top: Expr, tile: Expr, height: int) -> None:
        """Rows past the last repeat it."""
        program, layer, lanes = self.program, self.layer, self.layer.lanes
        starts = [program.let(smaller(top + row, self.count - 1) * self.stride) for row in range(height)]
        with self._tile(height, top, tile) as sums, program.loop(length // lanes, "vector") as vector:
            inputs = [program.let(self.rows.load(start + vector * lanes, lanes)) for start in starts]
            for column in range(TILE_COLUMNS):
                weights = program.let(unpacked.load((vector * TILE_COLUMNS + column) * lanes, lanes))
                for row, each in zip(sums, inputs, strict=True):
                    row[column].value = layer.add_products(row[column].value, weights, each)

    def _finish(self, out: Array) -> None:
        """Add the columns of x that fill no step, and write the block's results."""
        program, layer = self.program, self.layer
        columns = program.let(smaller(self.tiles * TILE_COLUMNS, self.columns - self.first_column))
        with program.loop(self.count, "row") as row:
            source, start = self._source(row), program.let(self._result(row) * self.columns + self.first_column)
            with program.loop(columns, "column") as column:
                output = program.let(self.first_output + self.first_column + column)
                total = program.variable(self.sums.load(row * self.width + column))
                if layer.depth > self.depth:
                    with program.loop(layer.depth - self.depth, "rest") as rest:
                        total.value = total.value + layer.term(program, source, output, self.depth + rest)
                out.store(start + column, layer.finish(program, source, output, total.value))
