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

from ..building.module import Module
from ..codegen.arrays import Array
from ..codegen.machine import CACHE_LINE, SUMS_IN_FLIGHT
from ..codegen.program import Program
from ..formulas.shapes import Expr, ceil_div, is_known, is_multiple, larger, round_up, smaller
from .epilogue import Writer
from .panels import Panels
from .tile import Prefetch, Tile, row_stride, unroll_for

DEPTH_BLOCK = 512
ROW_BLOCK_ELEMENTS = 3072
"""The size of a task's block of rows, for each lane of the machine's vectors: wider ones come with larger caches."""
GROUP_COLUMNS = 1024
SHORT_PRODUCT = 20
"""Up to this many tiles, the unused rows of the last are a noticeable share of the work."""


@dataclass(frozen=True)
class Rows:
    """The left-hand side. `copy(scratch, offset, batch, row, first, length)` fetches part of one row.

    `first` and `length` are multiples of `granule`, except at the end of the row.
    """

    count: Expr
    copy: Callable[[Array, Expr, Expr, Expr, Expr, Expr], None]
    granule: int = CACHE_LINE


@dataclass(frozen=True)
class Blocking:
    tile_rows: int
    last_tile_rows: int
    """With few rows, a shorter tile takes the last of them if they fit."""
    unit_rows: int
    """The fewest rows that make whole tiles and whole pooling windows."""
    block_units: int
    depth_block: int
    groups: Expr
    group_panels: int

    @classmethod
    def choose(cls, module: Module, rows: Rows, panels: Panels, window: int, whole_rows: bool) -> Blocking:
        machine = module.machine
        tile_rows = machine.tile_rows(panels.width // machine.lanes)
        if is_known(rows.count):
            tile_rows = ceil_div(rows.count, ceil_div(rows.count, tile_rows))
        last_tile_rows = ceil_div(SUMS_IN_FLIGHT * machine.lanes, panels.width)
        typical_rows = module.typical(rows.count)
        if typical_rows > SHORT_PRODUCT * tile_rows or not 0 < typical_rows % tile_rows <= last_tile_rows:
            last_tile_rows = tile_rows
        unit_rows = math.lcm(tile_rows, window)
        depth = panels.depth if is_known(panels.depth) else DEPTH_BLOCK
        granules = ceil_div(depth, rows.granule)
        depth_block = ceil_div(granules, ceil_div(granules, max(1, DEPTH_BLOCK // rows.granule))) * rows.granule
        block_rows = 48 if panels.stay_in_cache else ROW_BLOCK_ELEMENTS * machine.lanes // depth_block
        group_panels = GROUP_COLUMNS // panels.width
        groups = ceil_div(panels.count, group_panels)
        if whole_rows:
            groups, group_panels = 1, panels.count
        elif not panels.stay_in_cache:
            groups = smaller(round_up(groups, machine.threads), panels.count)
        if is_known(groups):
            group_panels = ceil_div(panels.count, groups)
        block_units = max(1, min(block_rows, 256) // unit_rows)
        return cls(tile_rows, last_tile_rows, unit_rows, block_units, depth_block, groups, group_panels)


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
    blocking = Blocking.choose(module, rows, panels, writer.epilogue.window, whole_rows)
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
        capacity = blocking.block_units * blocking.unit_rows
        self.stride = row_stride(blocking.depth_block)
        self.left = program.scratch("left", capacity * self.stride)
        self.right = None if panels.is_plain else program.scratch("right", blocking.depth_block * panels.width)
        self.depth_blocks = larger(ceil_div(panels.depth, blocking.depth_block), 1)
        self.is_one_block = is_known(self.depth_blocks) and self.depth_blocks == 1
        held_rows = blocking.unit_rows if self.is_one_block else capacity * blocking.group_panels
        self.sums = program.scratch("sums", held_rows * panels.width)
        self.writer.begin(capacity)
        with program.loop(self.depth_blocks, "pass") as block:
            first = program.let(block * blocking.depth_block)
            depth = blocking.depth_block
            if not is_multiple(panels.depth, depth):
                depth = program.let(smaller(depth, panels.depth - first))
            with program.loop(self.units * blocking.unit_rows, "row") as step:
                row = program.let(smaller(self.first_row + step, self.rows.count - 1))
                self.rows.copy(self.left, program.let(step * self.stride), self.batch, row, first, depth)
            with program.loop(self.panel_count, "panel") as panel:
                self._sweep(block, first, depth, panel)
        self.writer.end(self.first_row, smaller(self.units * blocking.unit_rows, self.rows.count - self.first_row))

    def _sweep(self, block: Expr, first: Expr, depth: Expr, panel: Expr) -> None:
        """Multiply the copied rows by one depth block of one panel."""
        program, blocking, panels, width = self.program, self.blocking, self.panels, self.panels.width
        start = program.let(((self.batch_start + self.first_panel + panel) * panels.depth + first) * width)
        right, right_start = program.arrays[panels.data], start
        if self.right is not None:
            right, right_start = self.right, 0
            panels.with_array(program, lambda array: program.copy(right, 0, array, start, depth * width, width))
        unroll = unroll_for(panels.depth, blocking.depth_block)
        unit_tiles = blocking.unit_rows // blocking.tile_rows
        prefetch = self._prefetcher(start, depth, panel, unroll, self.units * unit_tiles)

        def one_tile(height: int, number: Expr, held: Expr) -> None:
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
            if not self.is_one_block:
                with program.when(block > 0):
                    tile.add(self.sums, held)
            tile.store(self.sums, held)

        with program.loop(self.units, "unit") as unit:
            first_held = (panel * blocking.block_units + unit) * blocking.unit_rows * width
            held = 0 if self.is_one_block else program.let(first_held)
            with program.loop(unit_tiles, "tile") as part:
                number = program.let(unit * unit_tiles + part)
                place = (number, held + part * (blocking.tile_rows * width))
                remaining = self.rows.count - self.first_row - number * blocking.tile_rows
                program.either(
                    blocking.last_tile_rows < blocking.tile_rows and remaining <= blocking.last_tile_rows,
                    partial(one_tile, blocking.last_tile_rows, *place),
                    partial(one_tile, blocking.tile_rows, *place),
                )
            with program.when(block + 1 >= self.depth_blocks):
                row = program.let(self.first_row + unit * blocking.unit_rows)
                count = program.let(smaller(blocking.unit_rows, self.rows.count - row))
                self.writer.write(self.sums, held, width, self.batch, self.first_panel + panel, row, count)

    def _prefetcher(self, start: Expr, depth: Expr, panel: Expr, unroll: int, tiles: Expr) -> Prefetch | None:
        """Spreads the fetch of the next block of weights evenly over the iterations of all this block's tiles."""
        program, panels = self.program, self.panels
        array = program.arrays[panels.data]
        if panels.stay_in_cache:
            return None
        panel_size = panels.depth * panels.width
        wrap = (panel + 1) // self.panel_count * (depth * panels.width - self.panel_count * panel_size)
        upcoming, size = start + panel_size + wrap, unroll * panels.width
        typical_tiles = ceil_div(panels.data.module.typical(self.rows.count), self.blocking.tile_rows)
        steps = min(8, ceil_div(size, CACHE_LINE * max(1, typical_tiles)))
        if panels.lost_bits is not None:
            shift = 1 - smaller(program.read(panels.lost_bits, []), 1).astype("int64")
            upcoming, size = upcoming >> shift, size // (shift + 1)
        return Prefetch(array, upcoming, ceil_div(size, tiles * steps), steps)
