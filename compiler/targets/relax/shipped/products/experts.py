"""The linear layers of a mixture of experts, at the cost of the chosen experts alone.

The weights are not packed. They are most of such a model, and a packed copy would be made again by each module that
shares them. So a register tile here holds dot products, with its vectors along the inputs of a few rows of weights.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from ..building.module import Tensor
from ..codegen.arrays import ITEM_BYTES, Array
from ..codegen.maths import multiply_add
from ..codegen.program import Program, joined
from ..formulas.dtypes import compute_type, pick, spread
from ..formulas.formula import Reduction, Scope
from ..formulas.shapes import (
    Expr,
    Index,
    as_index,
    ceil_div,
    clamped,
    is_known,
    larger,
    product,
    round_up,
    smaller,
    unravel,
)
from .gemv import FEW_ROWS, PREFETCH_LINES
from .linear import STREAMED_WEIGHTS
from .panels import find_lost_bits, is_compact
from .tile import row_stride

TILE_COLUMNS = 4
TASK_COLUMNS = 1024
BLOCK_ELEMENTS = 1 << 16
"""The size of the rows that are copied together, which stay in the second-level cache."""
BLOCK_ROWS = 96


def expert_linear(x: Tensor, weight: Tensor, ids: Tensor, bias: Tensor | None = None) -> Tensor:
    """For each of `ids`, which is `[tokens, k]`, that expert's layer. x has a row for each token, or for each id."""
    module, (experts, columns, depth) = x.module, weight.shape
    x, weight, ids = map(module.store, (x, weight, ids))
    if not (module.machine.is_tiled(x.dtype) and is_known(columns, depth) and columns >= TILE_COLUMNS):
        return _dot_products(x, weight, ids, bias)
    is_streamed = module.typical(ids.shape[0]) <= FEW_ROWS and columns * depth >= STREAMED_WEIGHTS
    lost_bits = find_lost_bits([weight]) if is_streamed and weight.is_constant and x.dtype == "float32" else None
    compact, groups = lost_bits and _compact(weight, lost_bits), sorted_choices("expert_linear", ids, experts)

    def body(program: Program, out: Array) -> None:
        layer = _Layer(program, x, ids, groups, bias, out, *weight.shape)
        program.either(
            is_compact(program, lost_bits),
            lambda: layer.multiply(program.arrays[compact or weight]),
            lambda: layer.multiply(program.arrays[weight]),
        )

    operands = [x, weight, groups, *map(module.store, filter(None, (bias, compact, lost_bits)))]
    result = module.tensor((*ids.shape, columns), x.dtype)
    return module.launch("expert_linear", operands, result, body, bool(bias))


def expert_sum(y: Tensor, weights: Tensor) -> Tensor:
    """Each token's results `[tokens, k, size]`, weighted and added."""

    def term(scope: Scope, index: Index, steps: Index) -> Expr:
        return scope.read(y, [index[0], *steps, index[1]]) * scope.read(weights, [index[0], *steps])

    reduction = Reduction("sum", compute_type(y.dtype), y.shape[1:2], term, contiguous=False)
    return y.module.compute("expert_sum", [y, weights], (y.shape[0], y.shape[2]), y.dtype, reduction)


def _expert(scope: Scope, op: str, ids: Tensor, index: Index, experts: Expr) -> Expr:
    expert = scope.let(scope.read(ids, index).astype("int64"))
    scope.require(tirx.And(expert >= 0, expert < experts), f"{op}: an id is not the number of an expert")
    return scope.let(clamped(expert, experts))


def checked_ids(op: str, ids: Tensor, experts: Expr) -> Tensor:
    def definition(scope: Scope, index: Index) -> Expr:
        return _expert(scope, op, ids, index, experts)

    return ids.module.store(ids.module.compute("experts", [ids], ids.shape, "int64", definition, (op, str(experts))))


def _dot_products(x: Tensor, weight: Tensor, ids: Tensor, bias: Tensor | None) -> Tensor:
    module, (experts, columns, depth) = x.module, weight.shape
    checked = checked_ids("expert_linear", ids, experts)

    def term(scope: Scope, index: Index, steps: Index) -> Expr:
        row = [scope.read(checked, index[:2]), index[2]]
        return scope.read(x, [*index[: x.rank - 1], *steps]) * scope.read(weight, [*row, *steps])

    def finish(scope: Scope, index: Index, total: Expr) -> Expr:
        return total + scope.read(bias, [scope.read(checked, index[:2]), index[2]]) if bias else total

    reduction = Reduction("sum", compute_type(x.dtype), (depth,), term, True, finish)
    operands = [x, weight, checked, *filter(None, [bias])]
    return module.compute("expert_dot", operands, (*ids.shape, columns), x.dtype, reduction)


def _compact(weight: Tensor, lost_bits: Tensor) -> Tensor:
    """The weights as bfloat16, if that changes none. If it does, this memory is never touched."""
    module, (experts, columns, depth) = weight.module, weight.shape

    def body(program: Program, out: Array) -> None:
        with program.when(is_compact(program, lost_bits)), program.tasks(experts * columns) as row:
            program.copy(out, row * depth, program.arrays[weight], row * depth, depth)

    return module.launch("compact", [weight, lost_bits], module.tensor(weight.shape, "bfloat16"), body)


def sorted_choices(op: str, ids: Tensor, experts: Expr) -> Tensor:
    """A counting sort of the choices. The result holds where each expert's group ends, and then the groups."""
    module, choices = ids.module, product(ids.shape)

    def body(program: Program, out: Array) -> None:
        def advance(choice: Expr) -> Expr:
            expert = _expert(program, op, ids, unravel(choice, ids.shape), experts)
            place = program.let(out.load(expert))
            out.store(expert, place + 1)
            return place

        with program.loop(experts, "expert") as expert:
            out.store(expert, as_index(0))
        with program.loop(choices, "choice") as choice:
            advance(choice)
        start = program.variable(as_index(experts))
        with program.loop(experts, "expert") as expert:
            count = program.let(out.load(expert))
            out.store(expert, start.value)
            start.value = start.value + count
        with program.loop(choices, "choice") as choice:
            out.store(advance(choice), as_index(choice))

    return module.launch("expert_groups", [ids], module.tensor((experts + choices,), "int64"), body, op)


@contextmanager
def each_group(program: Program, groups: Tensor, experts: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Loop over what `sorted_choices` made, giving each expert, and where its group starts and ends."""
    start = program.variable(as_index(experts))
    with program.loop(experts, "expert") as expert:
        end = program.read(groups, [expert])
        yield expert, start.value, end
        start.value = end


@dataclass
class _Layer:
    """A task takes some columns of every chosen expert, so the cores have equal shares however the tokens choose."""

    program: Program
    x: Tensor
    ids: Tensor
    groups: Tensor
    bias: Tensor | None
    out: Array
    experts: Expr
    columns: int
    depth: int

    def multiply(self, weights: Array) -> None:
        program, machine = self.program, self.program.machine
        self.weights, self.stride = weights, row_stride(self.depth)
        # Each row of a tile needs one register for its inputs, beside those of its sums.
        self.heights = (3, 2) if machine.registers <= 16 else (6, 3)
        capacity = max(1, min(BLOCK_ROWS, BLOCK_ELEMENTS // self.stride) // self.heights[0]) * self.heights[0]
        tiles = ceil_div(self.columns, TILE_COLUMNS)
        shares = program.let(smaller(round_up(ceil_div(self.columns, TASK_COLUMNS), program.threads()), tiles))
        with program.tasks(shares, product(self.ids.shape) * (self.columns * self.depth // program.lanes)) as share:
            self.rows = program.scratch("rows", capacity * self.stride)
            first_tile, end_tile = (program.let(number * tiles // shares) for number in (share, share + 1))
            with (
                each_group(program, self.groups, self.experts) as (expert, start, end),
                program.loop(ceil_div(end - start, capacity), "block") as block,
            ):
                first = program.let(start + block * capacity)
                count = program.let(smaller(capacity, end - first))
                self._copy_rows(first, count)
                place = (expert, first_tile, program.let(end_tile - first_tile), first)
                program.either(count <= 1, partial(self._one_row, *place), partial(self._several_rows, *place, count))

    def _one_row(self, expert: Expr, first_tile: Expr, tiles: Expr, first: Expr) -> None:
        """A core draws the most bandwidth from several long streams, so a tile's rows of weights lie far apart."""
        program, lanes, weights = self.program, self.program.lanes, self.weights
        left = program.let(smaller(first_tile * TILE_COLUMNS, self.columns - tiles * TILE_COLUMNS))
        line, vectors = 64 // ITEM_BYTES[weights.dtype], self.depth // lanes
        unroll, totals = math.gcd(vectors, line // lanes), program.scratch("totals", TASK_COLUMNS)
        with program.loop(tiles, "tile") as tile:
            columns = [tile + stream * tiles for stream in range(TILE_COLUMNS)]
            starts = [program.let((expert * self.columns + larger(left + each, 0)) * self.depth) for each in columns]
            sums = [program.variable(program.constant(0, lanes)) for _ in columns]
            with program.loop(vectors // unroll, "round") as iteration:
                places = [(iteration * unroll + each) * lanes for each in range(unroll)]
                inputs = [program.let(self.rows.load(at, lanes)) for at in places]
                for start, total in zip(starts, sums, strict=True):
                    weights.prefetch(start + places[0] + PREFETCH_LINES * line, 1)
                    for at, each in zip(places, inputs, strict=True):
                        total.value = multiply_add(weights.load(start + at, lanes), each, total.value)
            results = program.let(program.each_sum(sums))
            for stream, column in enumerate(columns):
                totals.store(column, pick([stream], results))
        with program.loop(tiles, "tile") as tile:
            column = self._column(first_tile + tile)
            total = self._finished(totals.load(column - left, TILE_COLUMNS), 0, expert * self.columns + column)
            self.out.store(self._choice(first) * self.columns + column, total)

    def _several_rows(self, expert: Expr, first_tile: Expr, tiles: Expr, first: Expr, count: Expr) -> None:
        with self.program.loop(tiles, "column") as tile:
            column = self._column(first_tile + tile)
            self._sweep(self.program.let(expert * self.columns + column), column, first, count)

    def _column(self, tile: Expr) -> Expr:
        """A ragged last tile overlaps the one before."""
        return self.program.let(smaller(tile * TILE_COLUMNS, self.columns - TILE_COLUMNS))

    def _choice(self, place: Expr) -> Expr:
        return self.program.read(self.groups, [place])

    def _copy_rows(self, first: Expr, count: Expr) -> None:
        program, x = self.program, self.x
        with program.loop(count, "row") as row:
            source = program.let(self._choice(first + row) // (self.ids.shape[1] if x.rank == 2 else 1) * self.depth)
            program.copy(self.rows, row * self.stride, program.arrays[x], source, self.depth)

    def _sweep(self, weight_row: Expr, column: Expr, first: Expr, count: Expr) -> None:
        """Multiply the copied rows by one tile's rows of weights. The tiles share the fetching of the next ones."""
        program, (tall, short) = self.program, self.heights
        tiles = program.let(ceil_div(count, tall))
        pace = program.let(ceil_div(TILE_COLUMNS * program.lanes, tiles))
        ahead = program.variable(as_index((weight_row + TILE_COLUMNS) * self.depth))
        totals = program.scratch("totals", tall * TILE_COLUMNS)
        with program.loop(tiles, "tile") as number:
            top = program.let(number * tall)
            left = program.let(smaller(tall, count - top))
            tile = partial(self._tile, weight_row, top, left, totals, ahead, pace)
            program.either(left > short, partial(tile, tall), partial(tile, short))
            with program.loop(left, "row") as row:
                total = self._finished(totals.load(row * TILE_COLUMNS, TILE_COLUMNS), top + row, weight_row)
                self.out.store(self._choice(first + top + row) * self.columns + column, total)

    def _tile(
        self, weight_row: Expr, top: Expr, left: Expr, totals: Array, ahead: Array, pace: Expr, height: int
    ) -> None:
        """The dot products over the whole vectors of `height` rows. Rows past the `left` that exist repeat the last."""
        program, lanes, weights = self.program, self.program.lanes, self.weights
        sums = [[program.variable(program.constant(0, lanes)) for _ in range(TILE_COLUMNS)] for _ in range(height)]
        starts = [program.let((top + smaller(row, left - 1)) * self.stride) for row in range(height)]
        corner, line = program.let(weight_row * self.depth), 64 // ITEM_BYTES[weights.dtype]
        with program.loop(self.depth // lanes, "vector") as vector:
            for offset in range(0, TILE_COLUMNS * lanes, line):
                weights.prefetch(ahead.value + offset, 2)
            ahead.value = ahead.value + pace
            inputs = [program.let(self.rows.load(start + vector * lanes, lanes)) for start in starts]
            for column in range(TILE_COLUMNS):
                factor = program.let(weights.load(corner + vector * lanes + column * self.depth, lanes))
                for row, each in zip(sums, inputs, strict=True):
                    row[column].value = multiply_add(factor, each, row[column].value)
        for number, row in enumerate(sums):
            totals.store(number * TILE_COLUMNS, program.each_sum(row))

    def _finished(self, sums: Expr, row: Expr, weight_row: Expr) -> Expr:
        """One row's sums, with the inputs that fill no vector, and the bias."""
        program, rest = self.program, self.depth % self.program.lanes
        total = program.variable(sums)
        if rest:
            with program.loop(rest, "rest") as step:
                at = self.depth - rest + step
                factors = [self.weights.load((weight_row + column) * self.depth + at) for column in range(TILE_COLUMNS)]
                each = spread(self.rows.load(row * self.stride + at), TILE_COLUMNS)
                total.value = multiply_add(joined(*factors), each, total.value)
        return total.value + program.arrays[self.bias].load(weight_row, TILE_COLUMNS) if self.bias else total.value
