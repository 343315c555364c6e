"""Attention on a CPU, one block of keys at a time with a running softmax, so that the scores never reach memory.

Queries lie along the vector lanes. Both products are then register tiles over unpacked keys and values, and the
softmax needs no sums across lanes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from operator import add

from tvm import tirx

from ..building.module import Tensor
from ..codegen.arrays import Array
from ..codegen.maths import multiply_add, softmax_weight
from ..codegen.program import Program, joined
from ..formulas.dtypes import spread
from ..formulas.formula import Scope
from ..formulas.scalars import higher
from ..formulas.shapes import Expr, as_index, broadcast_index, ceil_div, ravel, round_up, smaller
from ..products.tile import Tile, row_stride, unroll_for

KEY_BLOCK = 96
TASK_QUERIES = 256


@dataclass(frozen=True)
class Attention:
    """q is `[batch, heads, queries, size]`, and k and v `[batch, kv heads, keys, size]`.

    `bias` is added to the scores. Query i sees the keys from `starts[i]` up to `stops[i]`; by default, all.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    causal: bool = False
    bias: Tensor | None = None
    starts: Tensor | None = None
    stops: Tensor | None = None

    @property
    def operands(self) -> list[Tensor]:
        return [tensor for tensor in (self.q, self.k, self.v, self.bias, self.starts, self.stops) if tensor]

    @property
    def settings(self) -> tuple[float, bool, bool, bool]:
        return self.scale, self.causal, bool(self.bias), bool(self.starts)

    @property
    def shape(self) -> tuple[Expr, ...]:
        """The result's: `[batch, queries, heads, size]`."""
        batch, heads, queries, _ = self.q.shape
        return batch, queries, heads, self.v.shape[3]

    def kv_head(self, head: Expr) -> Expr:
        return head // (self.q.shape[1] // self.k.shape[1])

    def visible(self, scope: Scope, query: Expr) -> tuple[Expr, Expr]:
        start = scope.read(self.starts, [query]) if self.starts else 0
        stop = scope.read(self.stops, [query]) if self.stops else self.k.shape[2]
        return as_index(start), as_index(smaller(stop, query + 1) if self.causal else stop)


class Kernel:
    def __init__(self, program: Program, problem: Attention, out: Array) -> None:
        self.program, self.problem, self.out = program, problem, out
        machine, module = program.machine, problem.q.module
        typical_batch, typical_heads, typical_queries = map(module.typical, problem.q.shape[:3])
        self.vectors = 1 if typical_queries <= machine.lanes else 2
        self.width = self.vectors * machine.lanes
        self.rows = machine.tile_rows(self.vectors)
        share = ceil_div(typical_batch * typical_heads * typical_queries, 2 * machine.threads)
        self.panels = max(1, min(TASK_QUERIES, share) // self.width)
        self.key_size, self.value_size = problem.k.shape[3], problem.v.shape[3]
        self.key_stride, self.value_stride = row_stride(self.key_size), row_stride(self.value_size)

    def run(self) -> None:
        program, problem, capacity = self.program, self.problem, self.panels * self.width
        batch, heads, queries, _ = problem.q.shape
        grid = (batch, heads, ceil_div(queries, capacity))
        with program.tasks(batch * heads * grid[2]) as task:
            self.batch, self.head, block = program.unravel(task, grid)
            self.first = program.let(block * capacity)
            count = program.let(smaller(capacity, queries - self.first))
            panels = program.let(ceil_div(count, self.width))
            self._allocate(capacity)
            self._load_queries(panels)
            start, stop = self._key_range(self.first, capacity)
            with program.loop(ceil_div(stop - start, KEY_BLOCK), "block") as step:
                first_key = program.let(start + step * KEY_BLOCK)
                keys = program.let(smaller(KEY_BLOCK, stop - first_key))
                self._load_keys(first_key, keys)
                with program.loop(panels, "panel") as panel:
                    own_start, own_stop = self._key_range(self.first + panel * self.width, self.width)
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
        self.keys = program.scratch("keys", (KEY_BLOCK + self.rows) * self.key_stride)
        self.values = program.scratch("values", KEY_BLOCK * self.value_stride)
        self.scores = program.scratch("scores", (KEY_BLOCK + self.rows) * self.width)
        self.results = program.scratch("results", capacity * self.value_size + program.lanes * self.width)
        self.peaks, self.totals = program.scratch("peaks", capacity), program.scratch("totals", capacity)
        self.decays = program.scratch("decays", self.width)
        self.strip_stride = round_up(max(self.key_size, self.value_size), program.lanes)
        self.strip = program.scratch("staging", program.lanes * self.strip_stride)
        self.starts, self.stops = (program.scratch(name, capacity, "int32") for name in ("starts", "stops"))
        program.fill(self.results, 0, capacity * self.value_size, 0)
        program.fill(self.peaks, 0, capacity, -math.inf)
        program.fill(self.totals, 0, capacity, 0)

    def _query(self, position: Expr) -> Expr:
        """Lanes past the last query repeat it."""
        return self.program.let(smaller(position, self.problem.q.shape[2] - 1))

    def _key_range(self, first: Expr, count: int) -> tuple[Expr, Expr]:
        """The keys that any of a run of queries sees. Neither bound falls from one query to the next."""
        start, _ = self.problem.visible(self.program, self._query(first))
        _, stop = self.problem.visible(self.program, self._query(first + count - 1))
        return self.program.let(start), self.program.let(stop)

    def _load_queries(self, panels: Expr) -> None:
        """A vector's worth of queries at a time is read row by row, and then transposed."""
        program, lanes = self.program, self.program.lanes
        with program.loop(panels, "panel") as panel, program.loop(self.vectors, "vector") as vector:
            with program.loop(lanes, "lane") as lane:
                slot = program.let(panel * self.width + vector * lanes + lane)
                query = self._query(self.first + slot)
                for array, bound in zip((self.starts, self.stops), self.problem.visible(program, query), strict=True):
                    array.store(slot, bound.astype("int32"))
                with program.loop(self.key_size) as at:
                    value = program.read(self.problem.q, [self.batch, self.head, query, at])
                    self.strip.store(lane * self.strip_stride + at, value)
            # What a ragged last square writes past this panel, the next one overwrites.
            with program.loop(ceil_div(self.key_size, lanes), "square") as square:
                rows = [self.strip.load(lane * self.strip_stride + square * lanes, lanes) for lane in range(lanes)]
                start = program.let((panel * self.key_size + square * lanes) * self.width + vector * lanes)
                for at, column in enumerate(program.transposed(rows)):
                    self.queries.store(start + at * self.width, column)

    def _load_keys(self, first: Expr, count: Expr) -> None:
        program, problem = self.program, self.problem
        head = program.let(problem.kv_head(self.head))
        with program.loop(round_up(count, self.rows), "key") as slot:
            key = program.let(first + smaller(slot, count - 1))
            with program.loop(self.key_size) as at:
                self.keys.store(slot * self.key_stride + at, program.read(problem.k, [self.batch, head, key, at]))
        with program.loop(count, "key") as slot, program.loop(self.value_size) as at:
            value = program.read(problem.v, [self.batch, head, first + slot, at])
            self.values.store(slot * self.value_stride + at, value)

    def _score(self, panel: Expr, first_key: Expr, keys: Expr) -> None:
        program, bias = self.program, self.problem.bias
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
                total.value = total.value * program.constant(self.problem.scale, program.lanes)
            tile.store(self.scores, number * (self.rows * self.width))
        if bias is not None:
            with program.loop(keys, "key") as key, program.loop(self.width, "lane") as lane:
                index = [self.batch, self.head, self._query(self.first + panel * self.width + lane), first_key + key]
                offset = key * self.width + lane
                self.scores.store(
                    offset, self.scores.load(offset) + program.read(bias, broadcast_index(index, bias.shape))
                )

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
        program, lanes, shape = self.program, self.program.lanes, self.problem.shape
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
                start = program.let(ravel([self.batch, self.first + slot + lane, self.head, 0], shape))
                program.copy(self.out, start, self.strip, lane * self.strip_stride, self.value_size)
