"""The blocked matrix product behind linear layers, matmul and direct convolution.

A task owns a block of rows and a group of panels. For each block of depth it copies its rows to a float32
scratch that stays in the second-level cache, and sweeps register tiles over them panel by panel, while the next
panel is prefetched.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..codegen.arrays import Array
from ..codegen.machine import CACHE_LINE
from ..codegen.program import Program
from ..formulas.shapes import Expr, as_index, ceil_div, is_known, is_multiple, larger, round_up, smaller
from . import pairs
from .blocking import Blocking
from .epilogue import Writer
from .panels import Panels
from .tile import Prefetch, Tile, row_stride, unroll_for

FEW_PANELS = 32
"""With more panels, fetching the rows is too small a part of the work to be worth a prefetch."""


@dataclass(frozen=True)
class Rows:
    """The left-hand side. `copy(scratch, offset, batch, row, first, length)` fetches part of one row.

    `first` and `length` are multiples of `granule`, except at the end of the row.
    """

    count: Expr
    copy: Callable[[Array, Expr, Expr, Expr, Expr, Expr], None]
    granule: int = CACHE_LINE
    locate: Callable[[Expr, Expr], tuple[Array, Expr]] | None = None
    """For rows that lie whole in memory: the array and the offset of a batch's row. Such rows are prefetched."""


def multiply(
    program: Program,
    rows: Rows,
    panels: Panels,
    writer: Writer,
    batches: Expr = 1,
    panel_batch: Callable[[Expr], Expr] = lambda batch: batch,
    whole_rows: bool = False,
) -> None:
    """With `whole_rows`, one task sees all the columns of a row."""
    module, threads = panels.data.module, program.machine.threads
    blocking = Blocking.choose(rows.count, rows.granule, panels, writer.epilogue.window, whole_rows)
    units = program.let(ceil_div(rows.count, blocking.unit_rows))
    blocks = ceil_div(units, blocking.block_units)
    shared = math.gcd(threads, batches * blocking.groups) if is_known(batches, blocking.groups) else 1
    blocks = program.let(smaller(round_up(blocks, threads // shared), units))
    grid = (batches, blocking.groups, blocks)
    cycles = batches * rows.count * panels.count * (panels.depth + 16) * (panels.width // program.lanes) // 2
    is_ever_small = module.typical(cycles) < 2_000_000

    with program.tasks(batches * blocking.groups * blocks, cycles if is_ever_small else None) as task:
        batch, group, block = program.unravel(task, grid)
        first_unit = program.let(block * units // blocks)
        first_panel = program.let(group * panels.count // blocking.groups)
        _Task(
            program,
            blocking,
            rows,
            panels,
            writer,
            batch,
            first_row=program.let(first_unit * blocking.unit_rows),
            units=program.let((block + 1) * units // blocks - first_unit),
            first_panel=first_panel,
            panel_count=program.let((group + 1) * panels.count // blocking.groups - first_panel),
            batch_start=program.let(panel_batch(batch) * panels.count),
        ).run()


@dataclass
class _Task:
    program: Program
    blocking: Blocking
    rows: Rows
    panels: Panels
    writer: Writer
    batch: Expr
    first_row: Expr
    units: Expr
    first_panel: Expr
    panel_count: Expr
    batch_start: Expr

    def run(self) -> None:
        program, blocking, panels = self.program, self.blocking, self.panels
        capacity = blocking.block_rows
        self.stride = row_stride(blocking.depth_block)
        self.right = None if panels.is_plain else program.scratch("right", blocking.depth_block * panels.width)
        self.depth_blocks = larger(ceil_div(panels.depth, blocking.depth_block), 1)
        self.is_one_block = is_known(self.depth_blocks) and self.depth_blocks == 1
        held_panels = 1 if self.is_one_block else blocking.group_panels
        self.sums = program.scratch("sums", capacity * held_panels * panels.width)
        self.scaled: pairs.ScaledRows | None = None
        if isinstance(panels, pairs.PairedPanels):
            self.scaled = pairs.ScaledRows(program, panels, self.stride, capacity)
        self.left = self.scaled.staging if self.scaled else program.scratch("left", capacity * self.stride)
        self.tiles = program.let(self.units * (blocking.unit_rows // blocking.tile_rows))
        self.count = program.let(smaller(self.units * blocking.unit_rows, self.rows.count - self.first_row))
        self.writer.begin(capacity)
        with program.loop(self.depth_blocks, "pass") as block:
            first = program.let(block * blocking.depth_block)
            depth = blocking.depth_block
            if not is_multiple(panels.depth, depth):
                depth = program.let(smaller(depth, panels.depth - first))
            with program.loop(self.tiles, "tile") as number:
                with program.loop(blocking.tile_rows, "row") as step:
                    slot = program.let(number * blocking.tile_rows + step)
                    row = program.let(smaller(self.first_row + slot, self.rows.count - 1))
                    offset = program.let((step if self.scaled else slot) * self.stride)
                    self.rows.copy(self.left, offset, self.batch, row, first, depth)
                if self.scaled is not None:
                    self.scaled.pack(number, first, depth)
            with program.loop(self.panel_count, "panel") as panel:
                self._sweep(block, first, depth, panel)
        self.writer.end(self.first_row, self.count)

    def _sweep(self, block: Expr, first: Expr, depth: Expr, panel: Expr) -> None:
        """Multiply the copied rows by one depth block of one panel."""
        program, blocking, panels, width = self.program, self.blocking, self.panels, self.panels.width
        start = program.let(((self.batch_start + self.first_panel + panel) * panels.depth + first) * width)
        right, right_start = program.arrays[panels.data], start
        if self.right is not None:
            right, right_start = self.right, 0
            panels.with_array(program, lambda array: program.copy(right, 0, array, start, depth * width, width))
        unroll = pairs.UNROLL if self.scaled else unroll_for(panels.depth, blocking.depth_block)
        prefetch = self._prefetcher(start, depth, panel, unroll, self.tiles)
        own_panel, is_last = program.let(self.first_panel + panel), block + 1 >= self.depth_blocks
        held = 0 if self.is_one_block else program.let(panel * (blocking.block_rows * width))

        def one_tile(height: int, number: Expr) -> None:
            if self.scaled is not None:
                own_block = program.let(own_panel * self.depth_blocks + block)
                tile = self.scaled.multiply(number, depth, right, right_start, own_block, prefetch)
            else:
                corner = program.let(number * (blocking.tile_rows * self.stride))
                tile = Tile(program, height, width // program.lanes)
                tile.accumulate(
                    depth,
                    lambda step, row: self.left.load(corner + step + row * self.stride),
                    right,
                    right_start,
                    unroll,
                    prefetch,
                )
            place = held + number * (blocking.tile_rows * width)
            if not self.is_one_block:
                with program.when(block > 0):
                    tile.add(self.sums, place)
            tile.store(self.sums, place)

        with program.loop(self.tiles, "tile") as number:
            row = program.let(self.first_row + number * blocking.tile_rows)
            self._prefetch_rows(row, first + depth, is_last, panel)
            with program.when(is_last):
                self.writer.prefetch(width, self.batch, own_panel, row, blocking.tile_rows)
            program.either(
                blocking.last_tile_rows < blocking.tile_rows and self.rows.count - row <= blocking.last_tile_rows,
                partial(one_tile, blocking.last_tile_rows, number),
                partial(one_tile, blocking.tile_rows, number),
            )
        with program.when(is_last):
            self.writer.write(self.sums, held, width, self.batch, own_panel, self.first_row, self.count)

    def _prefetch_rows(self, row: Expr, next_step: Expr, is_last: Expr, panel: Expr) -> None:
        """The tile of each panel fetches a share of what takes the place of its rows, in the next pass or task."""
        program, blocking = self.program, self.blocking
        if self.rows.locate is None or not is_known(self.panels.count) or self.panels.count > FEW_PANELS:
            return
        lines = ceil_div(ceil_div(blocking.depth_block, CACHE_LINE), blocking.group_panels)
        wraps = is_last if self.is_one_block else is_last.astype("int64")
        first = program.let(next_step * (1 - wraps) + panel * (lines * CACHE_LINE))
        with (
            program.when(as_index(panel) * (lines * CACHE_LINE) < blocking.depth_block),
            program.loop(blocking.tile_rows, "row") as step,
        ):
            array, start = self.rows.locate(self.batch, row + wraps * self.count + step)
            for line in range(lines):
                array.prefetch(start + first + line * CACHE_LINE, 2)

    def _prefetcher(self, start: Expr, depth: Expr, panel: Expr, unroll: int, tiles: Expr) -> Prefetch | None:
        """Spreads the fetch of the next block of weights evenly over the iterations of all this block's tiles."""
        program, panels = self.program, self.panels
        array = program.arrays[panels.data]
        if panels.stay_in_cache:
            return None
        panel_size = panels.depth * panels.width
        wrap = (panel + 1) // self.panel_count * (depth * panels.width - self.panel_count * panel_size)
        upcoming, size = start + panel_size + wrap, unroll * panels.width
        typical_rows = min(panels.data.module.typical(self.rows.count), self.blocking.block_rows)
        typical_tiles = ceil_div(typical_rows, self.blocking.tile_rows)
        steps = min(8, ceil_div(size, CACHE_LINE * max(1, typical_tiles)))
        if panels.lost_bits is not None:
            shift = 1 - smaller(program.read(panels.lost_bits, []), 1).astype("int64")
            upcoming, size = upcoming >> shift, size // (shift + 1)
        return Prefetch(array, upcoming, ceil_div(size, tiles * steps), steps)
