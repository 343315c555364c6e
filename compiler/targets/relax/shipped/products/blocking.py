"""How a blocked product is cut into tasks, blocks and register tiles, and whether it is multiplied in pairs."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..codegen.machine import CACHE_LINE, SUMS_IN_FLIGHT, Machine
from ..formulas.shapes import Expr, ceil_div, is_known, round_up, smaller
from . import pairs
from .panels import CACHED_ELEMENTS, Panels

DEPTH_BLOCK = 512
ROW_BLOCK_ELEMENTS = 4608
"""The size of a task's block of rows, for each lane of the machine's vectors: wider ones come with larger caches."""
CACHED_ROWS, MOST_ROWS = 48, 256
"""The rows of a task where the weights stay in the cache, and the most where they do not."""
GROUP_COLUMNS = 1024
SHORT_PRODUCT = 40
"""Up to this many tiles, the unused rows of the last are a noticeable share of the work."""
FEWEST_PAIRED_ROWS, FEWEST_PAIRED_STEPS, FEWEST_PAIRED_COLUMNS = 32, 96, 128
"""In a smaller task, checking and scaling the rows costs more than multiplying in pairs saves."""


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

    @property
    def block_rows(self) -> int:
        return self.block_units * self.unit_rows

    @classmethod
    def choose(cls, rows: Expr, granule: int, panels: Panels, window: int, whole_rows: bool) -> Blocking:
        machine, typical_rows = panels.data.module.machine, panels.data.module.typical(rows)
        if isinstance(panels, pairs.PairedPanels):
            tile_rows = last_tile_rows = pairs.tile_rows(machine)
            depth_block = panels.depth_block
        else:
            tile_rows, last_tile_rows = _tile_heights(machine, panels.width, typical_rows, is_known(rows))
            depth_block = _depth_block(panels.depth, granule)
        unit_rows = math.lcm(tile_rows, window)
        block_rows = CACHED_ROWS if panels.stay_in_cache else _block_rows(machine, depth_block)
        group_panels = GROUP_COLUMNS // panels.width
        groups = ceil_div(panels.count, group_panels)
        if whole_rows:
            groups, group_panels = 1, panels.count
        elif not panels.stay_in_cache:
            groups = smaller(round_up(groups, _column_shares(machine, typical_rows, depth_block)), panels.count)
        if is_known(groups):
            group_panels = ceil_div(panels.count, groups)
        block_units = ceil_div(block_rows, unit_rows)
        return cls(tile_rows, last_tile_rows, unit_rows, block_units, depth_block, groups, group_panels)


def gains_from_pairs(machine: Machine, rows: int, depth: int, columns: int, granule: int) -> bool:
    """Whether a product with constant weights should be multiplied in pairs. `granule` is as in `gemm.Rows`."""
    granule = math.lcm(granule, 2 * machine.lanes)
    fits = machine.tile_vectors(columns) == 2 and depth % granule == 0 and granule <= DEPTH_BLOCK
    if not (machine.has_spare_adders and fits and rows >= FEWEST_PAIRED_ROWS and depth >= FEWEST_PAIRED_STEPS):
        return False
    if depth * columns > CACHED_ELEMENTS * machine.lanes:
        columns //= _column_shares(machine, rows, _depth_block(depth, granule))
    return columns >= FEWEST_PAIRED_COLUMNS


def prepared(panels: Panels, rows: Expr, granule: int = CACHE_LINE) -> Panels:
    """The panels, with what is needed to multiply them in pairs where that is faster."""
    module, width = panels.data.module, panels.width
    is_one_matrix = panels.data.is_constant and panels.data.shape[0] == 1 and panels.lost_bits is None
    sizes = (module.typical(rows), panels.depth, panels.count * width)
    if is_one_matrix and width == 2 * module.machine.lanes and gains_from_pairs(module.machine, *sizes, granule):
        return pairs.paired(panels, _depth_block(panels.depth, math.lcm(granule, width)))
    return panels


def _block_rows(machine: Machine, depth_block: int) -> int:
    return min(ROW_BLOCK_ELEMENTS * machine.lanes // depth_block, MOST_ROWS)


def _column_shares(machine: Machine, rows: int, depth_block: int) -> int:
    """Among how many threads the columns are divided. Each of those copies the same rows, so they are few."""
    blocks, threads = max(1, rows // _block_rows(machine, depth_block)), machine.threads
    return next(shares for shares in range(1, threads + 1) if threads % shares == 0 and shares * blocks >= threads)


def _depth_block(depth: Expr, granule: int) -> int:
    granules = ceil_div(depth if is_known(depth) else DEPTH_BLOCK, granule)
    return int(ceil_div(granules, ceil_div(granules, max(1, DEPTH_BLOCK // granule))) * granule)


def _tile_heights(machine: Machine, width: int, rows: int, is_exact: bool) -> tuple[int, int]:
    """The rows of a tile, and those of the last tile, that waste the least on this many rows."""
    tallest, shortest = machine.tile_rows(width // machine.lanes), ceil_div(SUMS_IN_FLIGHT * machine.lanes, width)
    if not 0 < rows <= SHORT_PRODUCT * tallest:
        return tallest, tallest
    if is_exact and rows <= tallest:
        return rows, rows

    def last(height: int) -> int:
        return int(min(height, max(rows % height or height, shortest)))

    lowest = min(tallest, max(shortest, tallest * 2 // 3) + 1) if is_exact else tallest
    height = min(range(tallest, lowest - 1, -1), key=lambda height: (rows - 1) // height * height + last(height))
    return height, last(height)
