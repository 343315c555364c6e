"""Attention on a CPU, one block of keys at a time with a running softmax, so that the scores never reach memory.

Queries lie along the vector lanes. Both products are then register tiles over unpacked keys and values, and the
softmax needs no sums across lanes.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from operator import add

from tvm import tirx

from ..codegen.arrays import Array
from ..codegen.maths import multiply_add, softmax_weight
from ..codegen.program import Program, joined
from ..formulas.dtypes import spread
from ..formulas.scalars import higher
from ..formulas.shapes import Expr, ceil_div, round_up, smaller
from ..products.tile import Tile, row_stride, unroll_for
from .scoring import Scoring

BLOCK_ELEMENTS, FEWEST_KEYS, MOST_KEYS = 1 << 15, 96, 132
"""A block has as many keys as fit in that many elements with their values, within these bounds."""
TASK_QUERIES = 256
TASK_ELEMENTS = 1 << 17
"""The most that a task's queries and results may hold, so that wide heads stay in the cache too."""

Row = Callable[[Expr], Expr]
"""Reads one column of a query, a key or a value."""
Bias = Callable[[Expr, Expr], Expr]
"""Reads what is added to the score of a query and a key."""


class Source(ABC):
    """Queries that draw on the same keys and values. Each query and each key is known by its number."""

    @abstractmethod
    def query(self, query: Expr) -> Row: ...

    @abstractmethod
    def key(self, key: Expr) -> Row: ...

    @abstractmethod
    def value(self, key: Expr) -> Row: ...

    @abstractmethod
    def visible(self, query: Expr) -> tuple[Expr, Expr]:
        """Where the keys that a query sees start and stop. Neither bound falls from one query to the next."""

    @abstractmethod
    def head(self, query: Expr) -> Expr: ...

    @abstractmethod
    def result_start(self, query: Expr) -> Expr: ...

    def bias(self) -> Bias | None:
        return None

    def values_lie_in_keys(self) -> bool:
        """Whether a value is the first columns of its key."""
        return False


class Kernel:
    """Typically, `run_queries` share their keys, and there are `all_queries` in all. A task takes up to `capacity`."""

    def __init__(
        self,
        program: Program,
        scoring: Scoring,
        out: Array,
        key_size: int,
        value_size: int,
        run_queries: int,
        all_queries: int,
    ) -> None:
        self.program, self.scoring, self.out, machine = program, scoring, out, program.machine
        self.key_size, self.value_size = key_size, value_size
        self.key_stride, self.value_stride = row_stride(key_size), row_stride(value_size)
        self.vectors = 1 if run_queries <= machine.lanes else 2
        self.width = self.vectors * machine.lanes
        self.rows = machine.tile_rows(self.vectors)
        fitting_keys = BLOCK_ELEMENTS // max(key_size + value_size, 1)
        self.key_block = round_up(min(max(fitting_keys, FEWEST_KEYS), MOST_KEYS), self.rows)
        share, room = ceil_div(all_queries, 2 * machine.threads), TASK_ELEMENTS // max(key_size + value_size, 1)
        self.capacity = max(1, min(TASK_QUERIES, share, room) // self.width) * self.width

    def attend(self, source: Source, first: Expr, count: Expr) -> None:
        """Write the results of `count` queries from `first` on. Keys that none of them sees are not read."""
        program = self.program
        self.source, self.first, self.last = source, first, program.let(first + count - 1)
        panels = program.let(ceil_div(count, self.width))
        self._allocate(self.capacity)
        program.fill(self.results, 0, panels * (self.width * self.value_size), 0, self.width)
        self._load_queries(panels)
        start, stop = self._key_range(first, self.capacity)
        with program.loop(ceil_div(stop - start, self.key_block), "block") as step:
            first_key = program.let(start + step * self.key_block)
            keys = program.let(smaller(self.key_block, stop - first_key))
            self._load_keys(first_key, keys)
            with program.loop(panels, "panel") as panel:
                own_start, own_stop = self._key_range(first + panel * self.width, self.width)
                with program.when(tirx.And(own_start < first_key + keys, own_stop > first_key)):
                    own_keys = program.let(smaller(keys, own_stop - first_key))
                    self._score(panel, first_key, own_keys)
                    self._mask(panel, first_key, own_keys)
                    self._soften(panel, own_keys)
                    self._weigh(panel, own_keys)
        self._store(count)

    def _allocate(self, capacity: int) -> None:
        program = self.program
        self.queries = program.scratch("queries", capacity * self.key_size + program.lanes * self.width)
        self.keys = program.scratch("keys", (self.key_block + self.rows) * self.key_stride)
        if self.source.values_lie_in_keys():
            self.values, self.value_stride = self.keys, self.key_stride
        else:
            self.values = program.scratch("values", self.key_block * self.value_stride)
        self.scores = program.scratch("scores", (self.key_block + self.rows) * self.width)
        self.results = program.scratch("results", capacity * self.value_size + program.lanes * self.width)
        self.peaks, self.totals = program.scratch("peaks", capacity), program.scratch("totals", capacity)
        self.decays = program.scratch("decays", self.width)
        self.strip_stride = round_up(max(self.key_size, self.value_size), program.lanes)
        self.strip = program.scratch("staging", program.lanes * self.strip_stride)
        self.starts, self.stops = (program.scratch(name, capacity, "int32") for name in ("starts", "stops"))
        program.fill(self.peaks, 0, capacity, -math.inf)
        program.fill(self.totals, 0, capacity, 0)

    def _query(self, position: Expr) -> Expr:
        """Lanes past the last query repeat it."""
        return self.program.let(smaller(position, self.last))

    def _key_range(self, first: Expr, count: int) -> tuple[Expr, Expr]:
        """The keys that any of a run of queries sees."""
        start, _ = self.source.visible(self._query(first))
        _, stop = self.source.visible(self._query(first + count - 1))
        return self.program.let(start), self.program.let(stop)

    def _load_queries(self, panels: Expr) -> None:
        """A vector's worth of queries at a time is read row by row, and then transposed."""
        program, lanes = self.program, self.program.lanes
        with program.loop(panels, "panel") as panel, program.loop(self.vectors, "vector") as vector:
            with program.loop(lanes, "lane") as lane:
                slot = program.let(panel * self.width + vector * lanes + lane)
                query = self._query(self.first + slot)
                for array, bound in zip((self.starts, self.stops), self.source.visible(query), strict=True):
                    array.store(slot, bound.astype("int32"))
                if self.scoring.sinks:
                    # A sink is a key that has been seen already, and whose value is zero.
                    self.peaks.store(slot, program.read(self.scoring.sinks, [self.source.head(query)]))
                    self.totals.store(slot, program.constant(1, 1))
                self._copy_row(self.source.query(query), self.key_size, self.strip, lane * self.strip_stride)
            # What a ragged last square writes past this panel, the next one overwrites.
            with program.loop(ceil_div(self.key_size, lanes), "square") as square:
                rows = [self.strip.load(lane * self.strip_stride + square * lanes, lanes) for lane in range(lanes)]
                start = program.let((panel * self.key_size + square * lanes) * self.width + vector * lanes)
                for at, column in enumerate(program.transposed(rows)):
                    self.queries.store(start + at * self.width, column)

    def _copy_row(self, row: Row, size: int, to: Array, start: Expr) -> None:
        with self.program.loop(size) as at:
            to.store(start + at, row(at))

    def _load_keys(self, first: Expr, count: Expr) -> None:
        program, source = self.program, self.source
        with program.loop(round_up(count, self.rows), "key") as slot:
            key = program.let(first + smaller(slot, count - 1))
            self._copy_row(source.key(key), self.key_size, self.keys, slot * self.key_stride)
        if self.values is not self.keys:
            with program.loop(count, "key") as slot:
                self._copy_row(source.value(first + slot), self.value_size, self.values, slot * self.value_stride)

    def _score(self, panel: Expr, first_key: Expr, keys: Expr) -> None:
        program, bias = self.program, self.source.bias()
        with program.loop(ceil_div(keys, self.rows), "tile") as number:
            corner = program.let(number * (self.rows * self.key_stride))
            tile = Tile(program, self.rows, self.vectors)
            tile.accumulate(
                self.key_size,
                lambda step, row: self.keys.load(corner + step + row * self.key_stride),
                self.queries,
                panel * (self.key_size * self.width),
                unroll_for(self.key_size),
            )
            for total in (total for sums in tile.sums for total in sums):
                total.value = total.value * program.constant(self.scoring.scale, program.lanes)
            tile.store(self.scores, number * (self.rows * self.width))
        if self.scoring.softcap is not None:
            with program.loop(keys, "key") as key:
                scores = self.scores.load(key * self.width, self.width)
                self.scores.store(key * self.width, self.scoring.capped(program, scores))
        if bias is not None:
            with program.loop(keys, "key") as key, program.loop(self.width, "lane") as lane:
                query, offset = self._query(self.first + panel * self.width + lane), key * self.width + lane
                self.scores.store(offset, self.scores.load(offset) + bias(query, first_key + key))

    def _mask(self, panel: Expr, first_key: Expr, keys: Expr) -> None:
        """Most blocks are seen whole by every query of the panel, and need nothing."""
        program, lanes, first = self.program, self.program.lanes, self.program.let(panel * self.width)
        latest_start, earliest_stop = self.starts.load(first + self.width - 1), self.stops.load(first)
        is_cut = tirx.Or(latest_start.astype("int64") > first_key, earliest_stop.astype("int64") < first_key + keys)
        with program.when(is_cut), program.loop(self.vectors, "vector") as vector:
            start, stop = (program.let(each.load(first + vector * lanes, lanes)) for each in (self.starts, self.stops))
            with program.loop(keys, "key") as key:
                offset, position = key * self.width + vector * lanes, spread((first_key + key).astype("int32"), lanes)
                is_seen, nothing = tirx.And(position >= start, position < stop), program.constant(-math.inf, lanes)
                self.scores.store(offset, tirx.Select(is_seen, self.scores.load(offset, lanes), nothing))

    def _soften(self, panel: Expr, keys: Expr) -> None:
        """Turn scores into weights relative to the new peak, and note how much the earlier weights shrink."""
        program, width, first = self.program, self.width, self.program.let(panel * self.width)
        nothing, zero = program.constant(-math.inf, width), program.constant(0, width)
        # Two keys at a time, as one vector, interleave the long chains of their exponentials.
        pairs = program.let(ceil_div(keys, 2))
        self.scores.store(keys * width, nothing)
        peaks, totals = (program.variable(program.constant(number, 2 * width)) for number in (-math.inf, 0))
        with program.loop(pairs, "pair") as pair:
            peaks.value = higher(peaks.value, program.let(self.scores.load(pair * 2 * width, 2 * width)))
        earlier_peak = program.let(self.peaks.load(first, width))
        peak = program.let(higher(earlier_peak, program.fold_lanes(peaks.value, higher, width)))
        base = program.let(tirx.Select(peak > nothing, peak, zero))
        with program.loop(pairs, "pair") as pair:
            weights = softmax_weight(program, self.scores.load(pair * 2 * width, 2 * width) - joined(base, base))
            self.scores.store(pair * 2 * width, weights)
            totals.value = totals.value + weights
        decay, total = softmax_weight(program, earlier_peak - base), program.fold_lanes(totals.value, add, width)
        self.peaks.store(first, peak)
        self.decays.store(0, decay)
        self.totals.store(first, multiply_add(self.totals.load(first, width), decay, total))

    def _weigh(self, panel: Expr, keys: Expr) -> None:
        """Tiles of two heights cover the values' columns with nothing to spare."""
        tiles = ceil_div(self.value_size, self.rows)
        height, taller = divmod(self.value_size, max(tiles, 1))
        for rows, count, first in ((height + 1, taller, 0), (height, tiles - taller, taller * (height + 1))):
            if count:
                with self.program.loop(count, "tile") as number:
                    self._weigh_tile(panel, keys, self.program.let(first + number * rows), rows)

    def _weigh_tile(self, panel: Expr, keys: Expr, corner: Expr, rows: int) -> None:
        program, lanes = self.program, self.program.lanes
        tile = Tile(program, rows, self.vectors)
        tile.accumulate(keys, lambda key, row: self.values.load(corner + key * self.value_stride + row), self.scores, 0)
        start = program.let((panel * self.value_size + corner) * self.width)
        for row, sums in enumerate(tile.sums):
            for vector, total in enumerate(sums):
                offset = start + (row * self.width + vector * lanes)
                decay = self.decays.load(vector * lanes, lanes)
                self.results.store(offset, multiply_add(self.results.load(offset, lanes), decay, total.value))

    def _store(self, count: Expr) -> None:
        """A query that saw no key has a total of zero, and gives zeros."""
        program, lanes = self.program, self.program.lanes
        zero, one = program.constant(0, lanes), program.constant(1, lanes)
        with program.loop(ceil_div(count, lanes), "vector") as vector:
            slot = program.let(vector * lanes)
            total = program.let(self.totals.load(slot, lanes))
            divisor = program.let(tirx.Select(tirx.EQ(total, zero), one, total))
            source = program.let(slot // self.width * (self.value_size * self.width) + slot % self.width)
            with program.loop(ceil_div(self.value_size, lanes), "square") as square:
                columns = [self.results.load(source + (square * lanes + at) * self.width, lanes) for at in range(lanes)]
                for lane, row in enumerate(program.transposed([column / divisor for column in columns])):
                    self.strip.store(lane * self.strip_stride + square * lanes, row)
            with program.loop(smaller(lanes, count - slot), "lane") as lane:
                start = program.let(self.source.result_start(self.first + slot + lane))
                program.copy(self.out, start, self.strip, lane * self.strip_stride, self.value_size)
