"""Attention of one query for each sequence, read from the paged caches where they lie."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from operator import add

from tvm import tirx

from ..building.module import Tensor
from ..codegen.arrays import ITEM_BYTES, Array
from ..codegen.maths import multiply_add
from ..codegen.program import Program
from ..formulas.dtypes import spread
from ..formulas.shapes import Expr, ceil_div, equals, is_known, larger, product, ravel, smaller
from ..ops.elementwise import widened
from ..ops.softmax import room_for_scores, soften
from .paging import KEYS, VALUES, Paged
from .scoring import Scoring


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
    problem = replace(problem, q=widened(q))

    def body(program: Program, out: Array) -> None:
        heads = _heads_per_task(q, problem.keys)
        with program.tasks(product(q.shape[:2]) // heads) as task:
            _Heads(program, problem, program.let(task * heads), heads).attend(out)

    operands = [module.store(operand) for operand in problem.operands]
    return module.launch(problem.op, operands, module.tensor(problem.shape, q.dtype), body, problem.settings)


def _heads_per_task(q: Tensor, keys: Tensor) -> int:
    """Heads with the same keys go together, as far as that leaves every core an even share."""
    if not is_known(q.shape[1], keys.shape[2]):
        return 1
    total, group = q.module.typical(product(q.shape[:2])), q.shape[1] // keys.shape[2]
    sizes = [size for size in range(1, group + 1) if group % size == 0]
    return min(sizes, key=lambda size: ceil_div(total // size, q.module.machine.threads) * (size + 0.5))


class _Heads:
    """Query heads of one sequence that share their keys. Their scores, one a token, stay in scratch memory."""

    def __init__(self, program: Program, problem: Paged, first: Expr, count: int) -> None:
        self.program, self.problem, self.first, self.count = program, problem, first, count
        self.sequence, self.first_head = program.unravel(first, problem.q.shape[:2])
        self.kv_head = program.let(self.first_head // problem.group)
        self.stop = problem.length(program, self.sequence)
        self.start = program.let(problem.scoring.first_key(0, self.stop))

    @contextmanager
    def _pages(self, cache: Tensor) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """Loop over the window's pages, and the heads within that, giving (head, first position, block, next block)."""
        program = self.program
        skipped = 0 if equals(self.start, 0) else program.let(self.start // cache.shape[1])
        pages = program.let(ceil_div(self.stop, cache.shape[1]))
        with program.loop(pages - skipped, "page") as step:
            page = skipped + step
            block, upcoming = (
                self.problem.block(program, self.sequence, number) for number in (page, smaller(page + 1, pages - 1))
            )
            with program.loop(self.count, "head") as head:
                yield head, program.let(page * cache.shape[1]), block, upcoming

    @contextmanager
    def _tokens(
        self, cache: Tensor, head: Expr, start: Expr, block: Expr, upcoming: Expr
    ) -> Iterator[tuple[Expr, Expr]]:
        """Loop over a page, giving (place in the window, offset of its row). The heads share fetching the next page."""
        program, line = self.program, 64 // ITEM_BYTES[cache.dtype]
        lines = ceil_div(cache.shape[3], line * self.count)
        skipped = 0 if equals(self.start, 0) else program.let(larger(self.start - start, 0))
        with program.loop(smaller(cache.shape[1], self.stop - start) - skipped, "token") as step:
            token = skipped + step
            for number in range(lines):
                ahead = [upcoming, token, self.kv_head, (head * lines + number) * line]
                program.arrays[cache].prefetch(ravel(ahead, cache.shape), 2)
            yield start + token - self.start, program.let(ravel([block, token, self.kv_head, 0], cache.shape))

    def attend(self, out: Array) -> None:
        program, lanes, scoring = self.program, self.program.lanes, self.problem.scoring
        keys, values, size = self.problem.keys, self.problem.values, self.problem.value_size
        seen = program.let(self.stop - self.start)
        length = seen + 1 if scoring.sinks else seen
        stride = program.let(room_for_scores(program, length))
        scores, totals = program.scratch("scores", self.count * stride), program.scratch("totals", self.count)
        with self._pages(keys) as (head, *page), self._tokens(keys, head, *page) as (position, row):
            scores.store(head * stride + position, self._dot(head, row) * program.constant(scoring.scale, 1))
        with program.loop(self.count, "head") as head:
            if scoring.softcap is not None:
                with program.loop(seen) as at:
                    scores.store(head * stride + at, scoring.capped(program, scores.load(head * stride + at)))
            if scoring.sinks:
                scores.store(head * stride + seen, program.read(scoring.sinks, [self.first_head + head]))
            total = soften(program, scores, head * stride, length)
            totals.store(head, tirx.Select(seen > 0, total, program.constant(1, 1)))

        results = program.scratch("results", self.count * size)
        program.fill(results, 0, self.count * size, 0)
        pieces = [(start, min(lanes, size - start)) for start in range(0, size, lanes)]
        with self._pages(values) as (head, *page):
            sums = [program.variable(program.constant(0, width)) for _, width in pieces]
            with self._tokens(values, head, *page) as (position, row):
                weight = program.let(scores.load(head * stride + position))
                for (start, width), part in zip(pieces, sums, strict=True):
                    value = self._cached(VALUES, row, start, width)
                    part.value = multiply_add(spread(weight, width), value, part.value)
            for (start, width), part in zip(pieces, sums, strict=True):
                results.store(head * size + start, results.load(head * size + start, width) + part.value)
        with program.loop(self.count, "head") as head, program.loop(size) as at:
            out.store((self.first + head) * size + at, results.load(head * size + at) / totals.load(head))

    def _cached(self, side: int, row: Expr, at: int, lanes: int = 1) -> Expr:
        stored = self.program.arrays[self.problem.cache(side)].load(row + at, lanes)
        return self.problem.restored(self.program, stored, side, self.kv_head, at)

    def _dot(self, head: Expr, row: Expr) -> Expr:
        program, lanes, size = self.program, self.program.lanes, self.problem.q.shape[2]
        query, start = program.arrays[self.problem.q], (self.first + head) * size
        # Wider vectors split the one long chain of sums into several.
        lanes *= next(factor for factor in (4, 2, 1) if size % (factor * lanes) == 0 or factor == 1)
        partial = program.constant(0, lanes)
        for at in range(0, size - lanes + 1, lanes):
            partial = multiply_add(query.load(start + at, lanes), self._cached(KEYS, row, at, lanes), partial)
        total = program.fold_lanes(partial, add)
        for at in range(size // lanes * lanes, size):
            total = multiply_add(query.load(start + at), self._cached(KEYS, row, at), total)
        return total
