"""The product of a few rows with packed weights, as in decoding, whose speed is that of reading the weights."""

from __future__ import annotations

import math
from functools import partial

from ..codegen.arrays import ITEM_BYTES, Array
from ..codegen.machine import SUMS_IN_FLIGHT
from ..codegen.maths import multiply_add
from ..codegen.program import Program
from ..formulas.dtypes import spread
from ..formulas.shapes import Expr, ceil_div, is_known, smaller
from .blocking import DEPTH_BLOCK
from .epilogue import Writer
from .panels import Panels
from .tile import Prefetch, Tile, unroll_for

FEW_ROWS = 16
PREFETCH_LINES = 4
STREAM_COSTS = {4: 1.0, 3: 1.03, 2: 1.2}
"""The time to read a byte, by the number of streams."""


def multiply(program: Program, left: Array, rows: Expr, panels: Panels, writer: Writer) -> None:
    """Half-precision weights are widened in registers, and never copied."""
    if left.dtype != "float32":
        left, narrow = program.scratch("left", (rows if is_known(rows) else FEW_ROWS) * panels.depth), left
        program.copy(left, 0, narrow, 0, rows * panels.depth)
    program.either(
        rows <= 1,
        partial(_one_row, program, left, panels, writer),
        partial(_several_rows, program, left, rows, panels, writer),
    )


def _cycles(program: Program, panels: Panels) -> Expr:
    return panels.count * panels.depth * (panels.width // program.lanes) * 2


def _one_row(program: Program, left: Array, panels: Panels, writer: Writer) -> None:
    """A core draws the most bandwidth from several long streams, so a task takes panels that lie far apart."""
    vectors, width, depth = panels.width // program.lanes, panels.width, panels.depth
    count, threads = panels.data.module.typical(panels.count), program.machine.threads
    costs = {n: cost for n, cost in STREAM_COSTS.items() if n * vectors <= program.machine.registers * 3 // 4}
    streams = min(costs, key=lambda n: ceil_div(ceil_div(count, n), threads) * n * costs[n])
    length = ceil_div(panels.count, streams)

    with program.tasks(length, _cycles(program, panels)) as task:
        starts = [program.let(smaller(task + n * length, panels.count - 1) * (depth * width)) for n in range(streams)]
        sums = program.scratch("sums", streams * width)
        program.fill(sums, 0, streams * width, 0)
        with program.loop(ceil_div(depth, DEPTH_BLOCK), "block") as block:
            first, tile = program.let(block * DEPTH_BLOCK), Tile(program, streams, vectors)
            panels.with_array(program, partial(_stream, tile, left, panels, starts, first))
            tile.add(sums, 0)
            tile.store(sums, 0)
        with program.loop(ceil_div(panels.count - task, length), "stream") as stream:
            writer.write(sums, stream * width, width, 0, program.let(task + stream * length), 0, 1)


def _stream(tile: Tile, left: Array, panels: Panels, starts: list[Expr], first: Expr, weights: Array) -> None:
    program, lanes, width = tile.program, tile.program.lanes, panels.width
    line = 64 // ITEM_BYTES[weights.dtype]
    unroll = math.gcd(panels.depth, ceil_div(line, width))
    with program.loop(smaller(DEPTH_BLOCK, panels.depth - first) // unroll, "round") as iteration:
        steps = [first + iteration * unroll + each for each in range(unroll)]
        for start in () if panels.stay_in_cache else starts:
            for offset in range(0, unroll * width, line):
                weights.prefetch(start + steps[0] * width + PREFETCH_LINES * line + offset, 1)
        for step in steps:
            factor = program.let(spread(left.load(step), lanes))
            for start, sums in zip(starts, tile.sums, strict=True):
                for vector, total in enumerate(sums):
                    column = weights.load(start + step * width + vector * lanes, lanes)
                    total.value = multiply_add(factor, column, total.value)


def _several_rows(program: Program, left: Array, rows: Expr, panels: Panels, writer: Writer) -> None:
    """Short tiles sweep a panel in turn, and share the fetching of the next."""
    vectors, depth, width = panels.width // program.lanes, panels.depth, panels.width
    height = max(4, SUMS_IN_FLIGHT // vectors)
    tiles, unroll = program.let(ceil_div(rows, height)), unroll_for(depth)

    with program.tasks(panels.count, _cycles(program, panels)) as panel, program.loop(tiles, "tile") as number:
        starts = [program.let(smaller(number * height + row, rows - 1) * depth) for row in range(height)]
        sums = program.scratch("sums", height * width)
        program.fill(sums, 0, height * width, 0)

        def accumulate(weights: Array) -> None:
            steps = ceil_div(unroll * width * ITEM_BYTES[weights.dtype], 64)
            upcoming = ((panel + 1) * depth + number * depth // tiles) * width
            prefetch = Prefetch(weights, upcoming, ceil_div(unroll * width, tiles * steps), steps)
            with program.loop(ceil_div(depth, DEPTH_BLOCK), "block") as block:
                first, tile = program.let(block * DEPTH_BLOCK), Tile(program, height, vectors)
                tile.accumulate(
                    smaller(DEPTH_BLOCK, depth - first),
                    lambda step, row: left.load(starts[row] + first + step),
                    weights,
                    (panel * depth + first) * width,
                    unroll,
                    None if panels.stay_in_cache else prefetch,
                )
                tile.add(sums, 0)
                tile.store(sums, 0)

        panels.with_array(program, accumulate)
        writer.write(sums, 0, width, 0, panel, number * height, program.let(smaller(height, rows - number * height)))
