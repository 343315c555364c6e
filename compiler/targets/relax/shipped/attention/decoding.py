"""Attention of one query for each sequence, read from the paged caches where they lie."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from ..building.module import Tensor
from ..codegen.arrays import ITEM_BYTES, Array
from ..codegen.maths import LEAST_NORMAL, multiply_add, softmax_weight
from ..codegen.program import Program, joined
from ..formulas.dtypes import convert, spread
from ..formulas.scalars import higher
from ..formulas.shapes import Expr, ceil_div, is_known, larger, product, ravel, smaller
from ..ops.softmax import room_for_scores, soften
from ..products.tile import Prefetch
from .paging import KEYS, VALUES, Paged
from .scoring import Scoring

TILE = 4
"""For each of its heads, a register tile has the scores of so many tokens, or so many vectors of the result."""
TASKS_A_THREAD = 4
LOWEST = -(2 - 2**-23) * 2.0**127


def paged_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: Tensor,
    lengths: Tensor,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    scoring = Scoring(scale, window, softcap, sinks)
    return attend_one_query(Paged("paged_attention", q, keys, values, values.shape[3], tables, lengths, scoring))


def attend_one_query(problem: Paged) -> Tensor:
    module, q = problem.q.module, problem.q
    if not problem.is_tiled:
        return problem.by_formulas()

    heads = q.shape[1] if is_known(q.shape[1], problem.group) else 1
    sets = q.shape[0] * (q.shape[1] // heads)

    def body(program: Program, out: Array) -> None:
        threads = program.threads()
        pieces = program.let(smaller(threads, ceil_div(TASKS_A_THREAD * threads, larger(sets, 1))))
        partials = program.scratch("partials", product(q.shape[:2]) * pieces * (problem.value_size + 2))
        with program.tasks(pieces * sets) as task:
            piece, number = program.unravel(task, (pieces, sets))
            _Heads(program, problem, program.let(number * heads), heads, piece, pieces).attend(partials)
        with program.tasks(product(q.shape[:2]), product(problem.shape) * pieces) as head:
            _merge(program, problem, partials, head, pieces, out)

    operands = [module.store(operand) for operand in problem.operands]
    return module.launch(problem.op, operands, module.tensor(problem.shape, q.dtype), body, problem.settings)


def _merge(program: Program, problem: Paged, partials: Array, head: Expr, pieces: Expr, out: Array) -> None:
    """For each piece of the context, `partials` has a head's weighted values, the sum of the weights, and the peak."""
    size, sinks = problem.value_size, problem.scoring.sinks
    first = program.let(head * pieces * (size + 2))
    sink = program.read(sinks, [head % problem.q.shape[1]]) if sinks else program.constant(-math.inf, 1)
    peak = program.variable(sink)
    with program.loop(pieces, "piece") as piece:
        peak.value = higher(peak.value, program.let(partials.load(first + piece * (size + 2) + size + 1)))
    total = program.variable(softmax_weight(program, sink - peak.value, LEAST_NORMAL))
    with program.loop(pieces, "piece") as piece:
        own_total, own_peak = (program.let(partials.load(first + piece * (size + 2) + size + n)) for n in (0, 1))
        share = softmax_weight(program, own_peak - peak.value, LEAST_NORMAL)
        partials.store(first + piece * (size + 2) + size, share)
        total.value = multiply_add(share, own_total, total.value)

    def write(at: Expr, lanes: int) -> None:
        value = program.variable(program.constant(0, lanes))
        with program.loop(pieces, "piece") as piece:
            start = first + piece * (size + 2)
            share = spread(partials.load(start + size), lanes)
            value.value = multiply_add(share, partials.load(start + at, lanes), value.value)
        out.store(head * size + at, value.value / spread(total.value, lanes))

    program.each_vector(size, write)


class _Heads:
    """The query heads of one sequence, over one piece of the context. The heads of a tile share their keys.

    So each page of the cache is read once and in order, and the cores have even shares however few the heads are.
    """

    def __init__(self, program: Program, problem: Paged, first: Expr, count: int, piece: Expr, pieces: Expr) -> None:
        self.program, self.problem, self.first, self.count = program, problem, first, count
        self.sequence, self.first_head = program.unravel(first, problem.q.shape[:2])
        group = problem.group if count > 1 else 1
        self.height = max(n for n in range(1, program.machine.registers // (TILE + 1) + 1) if group % n == 0)
        self.length = stop = problem.length(program, self.sequence)
        start = program.let(problem.scoring.first_key(0, stop))
        self.start, self.stop = (program.let(start + (stop - start) * n // pieces) for n in (piece, piece + 1))
        self.partial_stride = pieces * (problem.value_size + 2)
        self.first_partial = program.let(first * self.partial_stride + piece * (problem.value_size + 2))

    @contextmanager
    def _pages(self, cache: Tensor) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """Loop over the piece's pages, giving (place in the piece, tokens, first row, first row of the next page)."""
        program, size = self.program, cache.shape[1]
        skipped, pages = program.let(self.start // size), program.let(ceil_div(self.stop, size))
        with program.when(self.stop > self.start), program.loop(pages - skipped, "page") as step:
            page = skipped + step
            block, upcoming = (
                self.problem.block(program, self.sequence, n) for n in (page, smaller(page + 1, pages - 1))
            )
            start = program.let(larger(page * size, self.start))
            yield (
                program.let(start - self.start),
                program.let(smaller(page * size + size, self.stop) - start),
                program.let(ravel([block, start - page * size, 0, 0], cache.shape)),
                program.let(ravel([upcoming, 0, 0, 0], cache.shape)),
            )

    @contextmanager
    def _tiles_of_heads(self) -> Iterator[tuple[list[Expr], Expr]]:
        """Loop over the tiles, giving (their heads, their key head)."""
        with self.program.loop(self.count // self.height, "heads") as number:
            yield [number * self.height + n for n in range(self.height)], self._kv_head(number * self.height)

    def _kv_head(self, head: Expr) -> Expr:
        return self.program.let((self.first_head + head) // self.problem.group)

    def _fetcher(self, cache: Tensor, upcoming: Expr, calls: int) -> Prefetch:
        """Fetches the next page from start to end, if it is advanced so many times for each token and tile of heads."""
        size = ceil_div(product(cache.shape[2:]), self.count // self.height * calls)
        lines = ceil_div(cache.module.typical(size) * ITEM_BYTES[cache.dtype], 64)
        return Prefetch(self.program.arrays[cache], upcoming, ceil_div(size, lines), lines)

    def attend(self, partials: Array) -> None:
        program, scoring, size = self.program, self.problem.scoring, self.problem.value_size
        seen = program.let(self.stop - self.start)
        self.stride = program.let(room_for_scores(program, seen + 1))
        self.scores = scores = program.scratch("scores", self.count * self.stride)
        self._score()
        with program.loop(self.count, "head") as head:
            start, place = program.let(head * self.stride), self.first_partial + head * self.partial_stride
            if scoring.softcap is not None:
                with program.loop(seen) as at:
                    scores.store(start + at, scoring.capped(program, scores.load(start + at)))
            # This last score keeps the peak finite. Its weight counts only in an empty context, which gives zeros.
            scores.store(start + seen, program.constant(LOWEST, 1))
            total, peak = soften(program, scores, start, seen + 1)
            is_unseen = tirx.And(peak <= program.constant(LOWEST, 1), self.length > 0)
            partials.store(place + size, tirx.Select(is_unseen, program.constant(0, 1), total))
            partials.store(place + size + 1, peak)
        results = self._weigh_values()
        with program.loop(self.count, "head") as head:
            place = self.first_partial + head * self.partial_stride
            self._copy_scaled(VALUES, head, partials, place, results, head * size)

    def _score(self) -> None:
        """Tokens past the last of a page repeat it. The next page then overwrites their scores."""
        program, lanes, keys, size = self.program, self.program.lanes, self.problem.keys, self.problem.q.shape[2]
        query, stride = program.scratch("query", self.count * size), product(keys.shape[2:])
        with program.loop(self.count, "head") as head:
            source = program.arrays[self.problem.q]
            self._copy_scaled(KEYS, head, query, head * size, source, (self.first + head) * size)
        with self._pages(keys) as (position, tokens, first, upcoming):
            fetcher = self._fetcher(keys, upcoming, 1)
            with program.loop(ceil_div(tokens, TILE), "tile") as tile, self._tiles_of_heads() as (own, kv_head):
                rows = [program.let(first + smaller(tile * TILE + n, tokens - 1) * stride) for n in range(TILE)]
                sums = [[program.variable(program.constant(0, lanes)) for _ in rows] for _ in own]
                for _ in rows:
                    fetcher.advance()

                def visit(at: Expr, width: int) -> None:
                    queries = [self._padded(query.load(head * size + at, width), width) for head in own]
                    for token, row in enumerate(rows):
                        key = self._padded(self._cached(KEYS, row, kv_head, at, width), width)
                        for totals, each in zip(sums, queries, strict=True):
                            totals[token].value = multiply_add(each, key, totals[token].value)

                program.each_vector(size, visit)
                for head, totals in zip(own, sums, strict=True):
                    scaled = program.each_sum(totals) * program.constant(self.problem.scoring.scale, TILE)
                    self.scores.store(head * self.stride + position + tile * TILE, scaled)

    def _weigh_values(self) -> Array:
        program, lanes, values, size = self.program, self.program.lanes, self.problem.values, self.problem.value_size
        results, stride = program.scratch("results", self.count * size), product(values.shape[2:])
        program.fill(results, 0, self.count * size, 0)
        vectors = [(at, min(lanes, size - at)) for at in range(0, size, lanes)]
        with self._pages(values) as (position, tokens, first, upcoming):
            fetcher = self._fetcher(values, upcoming, ceil_div(len(vectors), TILE))
            with self._tiles_of_heads() as (own, kv_head):
                for tile in (vectors[n : n + TILE] for n in range(0, len(vectors), TILE)):
                    sums = [[program.variable(program.constant(0, width)) for _ in own] for _, width in tile]
                    with program.loop(tokens, "token") as token:
                        fetcher.advance()
                        weights = [program.let(self.scores.load(head * self.stride + position + token)) for head in own]
                        for (at, width), totals in zip(tile, sums, strict=True):
                            value = program.let(self._cached(VALUES, first + token * stride, kv_head, at, width))
                            for total, weight in zip(totals, weights, strict=True):
                                total.value = multiply_add(spread(weight, width), value, total.value)
                    for (at, width), totals in zip(tile, sums, strict=True):
                        for head, total in zip(own, totals, strict=True):
                            results.store(head * size + at, results.load(head * size + at, width) + total.value)
        return results

    def _cached(self, side: int, row: Expr, kv_head: Expr, at: Expr, lanes: int) -> Expr:
        """The scales of an int8 cache are left to `_copy_scaled`, which applies them once to a query or a result."""
        cache, steps = self.problem.cache(side), self.problem.steps
        stored = self.program.arrays[cache].load(row + kv_head * cache.shape[3] + at, lanes)
        return convert(stored, "float32") - self._own(steps.zeros, side, kv_head, at, lanes) if steps else stored

    def _own(self, table: Tensor, side: int, kv_head: Expr, at: Expr, lanes: int) -> Expr:
        return self.program.arrays[table].load(ravel([side, kv_head, at], table.shape), lanes)

    def _copy_scaled(self, side: int, head: Expr, to: Array, to_start: Expr, source: Array, start: Expr) -> None:
        steps, kv_head = self.problem.steps, self._kv_head(head)

        def visit(at: Expr, lanes: int) -> None:
            value = source.load(start + at, lanes)
            to.store(to_start + at, value * self._own(steps.scales, side, kv_head, at, lanes) if steps else value)

        self.program.each_vector(self.problem.q.shape[2] if side == KEYS else self.problem.value_size, visit)

    def _padded(self, vector: Expr, width: int) -> Expr:
        missing = self.program.lanes - width
        return self.program.let(joined(vector, self.program.constant(0, missing)) if missing else vector)
