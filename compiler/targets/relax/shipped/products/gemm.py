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
from ..codegen.machine import CACHE_LINE, SUMS_IN_FLIGHT, Machine
from ..codegen.program import Program
from ..formulas.shapes import Expr, ceil_div, is_known, is_multiple, larger, round_up, smaller
from . import pairs
from .epilogue import Writer
from .panels import Panels
from .tile import Prefetch, Tile, row_stride, unroll_for

DEPTH_BLOCK = 512
ROW_BLOCK_ELEMENTS = 4608
"""The size of a task's block of rows, for each lane of the machine's vectors: wider ones come with larger caches."""
CACHED_ROWS = 48
"""With weights that stay in the cache, a task has this many rows."""
GROUP_COLUMNS = 1024
SHORT_PRODUCT = 40
"""Up to this many tiles, the unused rows of the last are a noticeable share of the work."""
FEWEST_PAIRED_ROWS, FEWEST_PAIRED_STEPS, FEWEST_PAIRED_COLUMNS = 32, 96, 128
"""In a smaller product, checking and scaling the rows costs more than multiplying in pairs saves."""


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
        typical_rows = module.typical(rows.count)
        if isinstance(panels, pairs.PairedPanels):
            tile_rows = last_tile_rows = pairs.tile_rows(machine)
            depth_block = panels.depth_block
        else:
            tile_rows, last_tile_rows = tile_heights(machine, panels.width, typical_rows, is_known(rows.count))
            depth_block = _depth_block(panels, rows.granule)
        unit_rows = math.lcm(tile_rows, window)
        block_rows = (
            CACHED_ROWS if panels.stay_in_cache else min(ROW_BLOCK_ELEMENTS * machine.lanes // depth_block, 256)
        )
        group_panels = GROUP_COLUMNS // panels.width
        groups = ceil_div(panels.count, group_panels)
        if whole_rows:
            groups, group_panels = 1, panels.count
        elif not panels.stay_in_cache and typical_rows < machine.threads * block_rows:
            groups = smaller(round_up(groups, machine.threads), panels.count)
        if is_known(groups):
            group_panels = ceil_div(panels.count, groups)
        block_units = max(1, ceil_div(block_rows, unit_rows))
        return cls(tile_rows, last_tile_rows, unit_rows, block_units, depth_block, groups, group_panels)


def tile_heights(machine: Machine, width: int, rows: int, is_exact: bool = True) -> tuple[int, int]:
    """The rows of a tile, and those of the last tile, that waste the least on this many rows."""
    tallest, shortest = machine.tile_rows(width // machine.lanes), ceil_div(SUMS_IN_FLIGHT * machine.lanes, width)
    if not 0 < rows <= SHORT_PRODUCT * tallest:
        return tallest, tallest
    if is_exact and rows <= tallest:
        return rows, rows

    def last(height: int) -> int:
        return min(height, max(rows % height or height, shortest))

    heights = range(tallest, min(tallest, max(shortest, tallest * 2 // 3) + 1) - 1, -1) if is_exact else [tallest]
    height = min(heights, key=lambda height: (rows - 1) // height * height + last(height))
    return height, last(height)


def _depth_block(panels: Panels, granule: int) -> int:
    granules = ceil_div(panels.depth if is_known(panels.depth) else DEPTH_BLOCK, granule)
    return int(ceil_div(granules, ceil_div(granules, max(1, DEPTH_BLOCK // granule))) * granule)


def gains_from_pairs(machine: Machine, rows: int, depth: int, columns: int, granule: int = CACHE_LINE) -> bool:
    """Whether a product with constant weights should be multiplied in pairs. `granule` is as in `Rows`."""
    granule = math.lcm(granule, 2 * machine.lanes)
    fits = machine.tile_vectors(columns) == 2 and depth % granule == 0 and granule <= DEPTH_BLOCK
    is_large = rows >= FEWEST_PAIRED_ROWS and depth >= FEWEST_PAIRED_STEPS and columns >= FEWEST_PAIRED_COLUMNS
    return machine.has_spare_adders and fits and is_large


def prepared(panels: Panels, rows: Expr, granule: int = CACHE_LINE) -> Panels:
    """The panels, with what is needed to multiply them in pairs where that is faster."""
    module, width = panels.data.module, panels.width
    is_one_matrix = panels.data.is_constant and panels.data.shape[0] == 1 and panels.lost_bits is None
    sizes = (module.typical(rows), panels.depth, panels.count * width)
    if is_one_matrix and width == 2 * module.machine.lanes and gains_from_pairs(module.machine, *sizes, granule):
        return pairs.paired(panels, _depth_block(panels, math.lcm(granule, width)))
    return panels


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
        self.right = None if panels.is_plain else program.scratch("right", blocking.depth_block * panels.width)
        self.depth_blocks = larger(ceil_div(panels.depth, blocking.depth_block), 1)
        self.is_one_block = is_known(self.depth_blocks) and self.depth_blocks == 1
        self.sums = program.scratch(
            "sums", capacity * (1 if self.is_one_block else blocking.group_panels) * panels.width
        )
        self.scaled = None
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
        held = 0 if self.is_one_block else program.let(panel * (blocking.block_units * blocking.unit_rows * width))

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
            with program.when(is_last):
                self.writer.prefetch(width, self.batch, own_panel, row, blocking.tile_rows)
            program.either(
                blocking.last_tile_rows < blocking.tile_rows and self.rows.count - row <= blocking.last_tile_rows,
                partial(one_tile, blocking.last_tile_rows, number),
                partial(one_tile, blocking.tile_rows, number),
            )
        with program.when(is_last):
            self.writer.write(self.sums, held, width, self.batch, own_panel, self.first_row, self.count)

    def _prefetcher(self, start: Expr, depth: Expr, panel: Expr, unroll: int, tiles: Expr) -> Prefetch | None:
        """Spreads the fetch of the next block of weights evenly over the iterations of all this block's tiles."""
        program, panels = self.program, self.panels
        array = program.arrays[panels.data]
        if panels.stay_in_cache:
            return None
        panel_size = panels.depth * panels.width
        wrap = (panel + 1) // self.panel_count * (depth * panels.width - self.panel_count * panel_size)
        upcoming, size = start + panel_size + wrap, unroll * panels.width
        typical_rows = min(
            panels.data.module.typical(self.rows.count), self.blocking.block_units * self.blocking.unit_rows
        )
        typical_tiles = ceil_div(typical_rows, self.blocking.tile_rows)
        steps = min(8, ceil_div(size, CACHE_LINE * max(1, typical_tiles)))
        if panels.lost_bits is not None:
            shift = 1 - smaller(program.read(panels.lost_bits, []), 1).astype("int64")
            upcoming, size = upcoming >> shift, size // (shift + 1)
        return Prefetch(array, upcoming, ceil_div(size, tiles * steps), steps)
