"""The product of a few rows with packed weights, as in decoding, whose speed is that of reading the weights."""

from __future__ import annotations

from functools import partial, reduce
from operator import add

from tvm import tirx

from ..codegen.arrays import ITEM_BYTES, Array
from ..codegen.machine import SUMS_IN_FLIGHT
from ..codegen.maths import multiply_add
from ..codegen.program import Program
from ..formulas.dtypes import spread
from ..formulas.shapes import Expr, as_index, ceil_div, is_known, smaller
from .epilogue import Writer
from .gemm import DEPTH_BLOCK
from .panels import Panels
from .tile import Prefetch, Tile, unroll_for

FEW_ROWS = 16
PREFETCH_BYTES = 1024


def multiply(program: Program, left: Array, rows: Expr, panels: Panels, writer: Writer) -> None:
    """One task a panel. Half-precision weights are widened in registers, and never copied."""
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
    """A core draws more bandwidth from several streams, so a panel is read in parts at once."""
    vectors = panels.width // program.lanes
    streams = next(count for count in (4, 2, 1) if panels.depth % count == 0 and count * vectors <= 8)

    with program.tasks(panels.count, _cycles(program, panels)) as panel:
        tile = Tile(program, streams, vectors)
        panels.with_array(program, lambda array: _stream(tile, left, panels, array, panel))
        sums = program.scratch("sums", panels.width)
        for vector, parts in enumerate(zip(*tile.sums, strict=True)):
            sums.store(vector * program.lanes, reduce(add, (part.value for part in parts)))
        writer.write(sums, 0, panels.width, 0, panel, 0, 1)


def _stream(tile: Tile, left: Array, panels: Panels, weights: Array, panel: Expr) -> None:
    program, lanes, width = tile.program, tile.program.lanes, panels.width
    length = panels.depth // len(tile.sums)
    item_bytes = ITEM_BYTES[weights.dtype]
    ahead = max(1, PREFETCH_BYTES // item_bytes // width)
    with program.loop(length, "step") as step:
        # Near its end a stream looks ahead into its own part of the next panel.
        skip = tirx.Select(as_index(step) < length - ahead, as_index(ahead), as_index(ahead + panels.depth - length))
        lead = program.let(skip * width)
        for stream, sums in enumerate(tile.sums):
            start = program.let((panel * panels.depth + stream * length + step) * width)
            for line in () if panels.stay_in_cache else range(0, width, 64 // item_bytes):
                weights.prefetch(start + lead + line, 1)
            factor = program.let(spread(left.load(stream * length + step), lanes))
            for vector, total in enumerate(sums):
                total.value = multiply_add(factor, weights.load(start + vector * lanes, lanes), total.value)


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
