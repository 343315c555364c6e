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
from ..formulas.shapes import Expr, as_index, ceil_div, is_known, round_up, smaller
from ..products.experts import BLOCK_ROWS, TASK_COLUMNS, TILE_COLUMNS, each_group
from ..products.tile import row_stride
from .arithmetic import Arithmetic

PIECE_BYTES = 4096
"""How much of a row of weights is held unpacked."""
BLOCK_BYTES = 1 << 18
"""The size of the rows of x that are copied together, which stay in the second-level cache."""

Sums = list[list[Array]]
Reader = Callable[[Expr], list[Expr]]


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
        self.in_byte = layer.depth // layer.weight.shape[1]
        self.step_bytes = layer.step // self.in_byte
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

    def _outputs(self, tile: Expr) -> list[Expr]:
        """A tile's rows of weights. Those past the last repeat it."""
        columns = (self.first_column + tile * TILE_COLUMNS + column for column in range(TILE_COLUMNS))
        return [self.program.let(self.first_output + smaller(column, self.columns - 1)) for column in columns]

    def _copy_row(self, row: Expr, first: Expr, length: Expr) -> None:
        source, layer = self._source(row), self.layer
        with self.program.loop(length // layer.step, "step") as step:
            for number, vector in enumerate(layer.inputs(self.program, source, first + step * layer.step)):
                self.rows.store(row * self.stride + step * layer.step + number * layer.lanes, vector)

    def _readers(self, outputs: Sequence[Expr], first: Expr) -> list[Reader]:
        """For each row of weights, the vectors of a step, by its number in the run that starts at `first`."""

        def reader(output: Expr) -> Reader:
            unpack = self.layer.unpacker(self.program, output, first)
            start = self.program.let(output * self.layer.weight.shape[1] + first // self.in_byte)
            return lambda step: unpack(start + step * self.step_bytes)

        return [reader(output) for output in outputs]

    def _zeros(self) -> list[Array]:
        zero = spread(tirx.const(0, self.layer.sum_type), self.program.lanes)
        return [self.program.variable(zero) for _ in range(TILE_COLUMNS)]

    @contextmanager
    def _tile(self, height: int, top: Expr, tile: Expr) -> Iterator[Sums]:
        """Registers that start at zero, and are added to the task's sums in the end."""
        program = self.program
        sums = [self._zeros() for _ in range(height)]
        yield sums
        for number, row in enumerate(sums):
            square = program.transposed([program.fold_lanes(total.value, add, TILE_COLUMNS) for total in row])
            place = program.let((top + number) * self.width + tile * TILE_COLUMNS)
            self.sums.store(place, self.sums.load(place, TILE_COLUMNS) + reduce(add, square))

    def _one_row(self) -> None:
        """The next tile's weights are fetched row by row, or as one stream if a step reads less than a cache line."""
        program, layer = self.program, self.layer
        streams = TILE_COLUMNS if TILE_COLUMNS * self.step_bytes >= 64 else 1
        self._copy_row(0, 0, self.depth)
        with program.loop(self.tiles, "tile") as tile, self._tile(1, 0, tile) as (totals,):
            outputs = self._outputs(tile)
            ahead = program.variable(as_index((outputs[0] + TILE_COLUMNS) * layer.weight.shape[1]))
            with program.loop(self.depth // self.run, "run") as run:
                first = program.let(run * self.run)
                readers, sums = self._readers(outputs, first), self._zeros()
                with program.loop(self.run // layer.step, "step") as step:
                    for stream in range(streams):
                        program.arrays[layer.weight].prefetch(ahead.value + stream * layer.weight.shape[1], 2)
                    ahead.value = ahead.value + TILE_COLUMNS // streams * self.step_bytes
                    for read, part in zip(readers, sums, strict=True):
                        for number, vector in enumerate(read(step)):
                            inputs = self.rows.load(first + step * layer.step + number * layer.lanes, layer.lanes)
                            part.value = layer.add_products(part.value, vector, inputs)
                for output, total, part in zip(outputs, totals, sums, strict=True):
                    total.value = total.value + layer.scaled(program, output, first)(part.value)

    def _unpack(self, unpacked: Array, tile: Expr, start: Expr, length: Expr) -> None:
        """The vectors are laid out in the order in which a tile reads them, while the next tile's are fetched."""
        program, layer, outputs = self.program, self.layer, self._outputs(tile)
        with program.loop(length // self.run, "run") as run:
            first = program.let(start + run * self.run)
            readers, scalers = self._readers(outputs, first), [layer.scaled(program, each, first) for each in outputs]
            with program.loop(self.run // layer.step, "step") as step:
                place = program.let((run * self.run + step * layer.step) * TILE_COLUMNS)
                for column, (output, read, scaled) in enumerate(zip(outputs, readers, scalers, strict=True)):
                    ahead = (output + TILE_COLUMNS) * layer.weight.shape[1] + first // self.in_byte
                    program.arrays[layer.weight].prefetch(ahead + step * self.step_bytes, 2)
                    for number, vector in enumerate(read(step)):
                        unpacked.store(place + (number * TILE_COLUMNS + column) * layer.lanes, scaled(vector))

    def _several_rows(self) -> None:
        program, tall, short = self.program, self.height, ceil_div(self.height, 2)
        unpacked = program.scratch("unpacked", self.piece * TILE_COLUMNS, self.layer.factor_type)
        with program.loop(ceil_div(self.depth, self.piece), "piece") as piece:
            first = program.let(piece * self.piece)
            length = program.let(smaller(self.piece, self.depth - first))
            with program.loop(self.count, "row") as row:
                self._copy_row(row, first, length)
            with program.loop(self.tiles, "tile") as tile:
                self._unpack(unpacked, tile, first, length)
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
