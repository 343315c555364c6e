"""Paged key and value caches: writing them in place, and attending over them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from operator import add

from tvm import tirx

from ..building.module import Tensor
from ..codegen.arrays import ITEM_BYTES, Array
from ..codegen.maths import multiply_add
from ..codegen.program import Program
from ..formulas.dtypes import compute_type, scalar, spread
from ..formulas.formula import Scope
from ..formulas.shapes import Expr, Index, as_index, ceil_div, clamped, is_known, product, ravel, smaller
from ..ops.elementwise import widened
from ..ops.softmax import room_for_scores, soften
from .contiguous import attend_by_formulas
from .flash import Attention


def write_cache(rows: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
    """Overwrite `cache`, which is `[blocks, block size, heads, size]`, at the slots that are not negative."""
    module = cache.module
    tokens, heads, size = rows.shape
    capacity = product(cache.shape[:2])

    def body(program: Program, out: Array) -> None:
        # Tasks divide the heads and not the tokens, so that of two tokens with one slot the later wins whole.
        across = size if program.machine.is_gpu else 1
        with program.tasks(heads * across, tokens * heads * size) as task, program.loop(tokens, "token") as token:
            slot = program.let(program.read(slots, [token]).astype("int64"))
            program.require(slot < capacity, "cache_write: a slot lies outside the cache")
            with program.when(tirx.And(slot >= 0, slot < capacity)), program.loop(size // across) as step:
                head, at = task // across, task % across + step
                out.store((slot * heads + head) * size + at, program.read(rows, [token, head, at]))

    if module.machine.is_gpu:
        module.store(rows)
    return module.launch("cache_write", [rows, module.store(slots)], cache, body, in_place=True)


def paged_attention(q: Tensor, keys: Tensor, values: Tensor, tables: Tensor, lengths: Tensor, scale: float) -> Tensor:
    module = q.module
    if not (module.machine.is_tiled(q.dtype) and is_known(q.shape[2], values.shape[3])):
        return _by_formulas(q, keys, values, tables, lengths, scale)
    q, dtype = widened(q), q.dtype
    operands = [module.store(operand) for operand in (q, keys, values, tables, lengths)]
    result = module.tensor((*q.shape[:2], values.shape[3]), dtype)

    def body(program: Program, out: Array) -> None:
        heads = _heads_per_task(q, keys)
        with program.tasks(product(q.shape[:2]) // heads) as task:
            _Heads(program, program.let(task * heads), heads, q, keys, tables, lengths).attend(values, scale, out)

    return module.launch("paged_attention", operands, result, body, scale)


def _heads_per_task(q: Tensor, keys: Tensor) -> int:
    """Heads with the same keys go together, as far as that leaves every core an even share."""
    if not is_known(q.shape[1], keys.shape[2]):
        return 1
    total, group = q.module.typical(product(q.shape[:2])), q.shape[1] // keys.shape[2]
    sizes = [size for size in range(1, group + 1) if group % size == 0]
    return min(sizes, key=lambda size: ceil_div(total // size, q.module.machine.threads) * (size + 0.5))


class _Heads:
    """Query heads of one sequence that share their keys. Their scores, one a token, stay in scratch memory."""

    def __init__(
        self, program: Program, first: Expr, count: int, q: Tensor, keys: Tensor, tables: Tensor, lengths: Tensor
    ) -> None:
        self.program, self.first, self.count, self.q, self.keys, self.tables = program, first, count, q, keys, tables
        self.sequence, head = program.unravel(first, q.shape[:2])
        self.kv_head = program.let(head // (q.shape[1] // keys.shape[2]))
        self.length = _context_length(program, lengths, self.sequence, tables.shape[1] * keys.shape[1])

    @contextmanager
    def _pages(self, cache: Tensor) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """Loop over the pages, and the heads within that, giving (head, first position, block, next block)."""
        program = self.program
        pages = program.let(ceil_div(self.length, cache.shape[1]))
        with program.loop(pages, "page") as page:
            block, upcoming = (
                _block_number(program, self.tables, self.sequence, number, cache.shape[0])
                for number in (page, smaller(page + 1, pages - 1))
            )
            with program.loop(self.count, "head") as head:
                yield head, program.let(page * cache.shape[1]), block, upcoming

    @contextmanager
    def _tokens(
        self, cache: Tensor, head: Expr, start: Expr, block: Expr, upcoming: Expr
    ) -> Iterator[tuple[Expr, Expr]]:
        """Loop over a page, giving (position, offset of its row). The heads share the fetching of the next page."""
        program, line = self.program, 64 // ITEM_BYTES[cache.dtype]
        lines = ceil_div(cache.shape[3], line * self.count)
        with program.loop(smaller(cache.shape[1], self.length - start), "token") as token:
            for number in range(lines):
                ahead = [upcoming, token, self.kv_head, (head * lines + number) * line]
                program.arrays[cache].prefetch(ravel(ahead, cache.shape), 2)
            yield start + token, program.let(ravel([block, token, self.kv_head, 0], cache.shape))

    def attend(self, values: Tensor, scale: float, out: Array) -> None:
        program, lanes, size = self.program, self.program.lanes, values.shape[3]
        stride = program.let(room_for_scores(program, self.length))
        scores, totals = program.scratch("scores", self.count * stride), program.scratch("totals", self.count)
        with self._pages(self.keys) as (head, *page), self._tokens(self.keys, head, *page) as (position, row):
            scores.store(head * stride + position, self._dot(head, row) * program.constant(scale, 1))
        with program.loop(self.count, "head") as head:
            total = soften(program, scores, head * stride, self.length)
            totals.store(head, tirx.Select(self.length > 0, total, program.constant(1, 1)))

        results = program.scratch("results", self.count * size)
        program.fill(results, 0, self.count * size, 0)
        pieces = [(start, min(lanes, size - start)) for start in range(0, size, lanes)]
        with self._pages(values) as (head, *page):
            sums = [program.variable(program.constant(0, width)) for _, width in pieces]
            with self._tokens(values, head, *page) as (position, row):
                weight = program.let(scores.load(head * stride + position))
                for (start, width), part in zip(pieces, sums, strict=True):
                    value = program.arrays[values].load(row + start, width)
                    part.value = multiply_add(spread(weight, width), value, part.value)
            for (start, width), part in zip(pieces, sums, strict=True):
                results.store(head * size + start, results.load(head * size + start, width) + part.value)
        with program.loop(self.count, "head") as head, program.loop(size) as at:
            out.store((self.first + head) * size + at, results.load(head * size + at) / totals.load(head))

    def _dot(self, head: Expr, row: Expr) -> Expr:
        program, lanes, size = self.program, self.program.lanes, self.q.shape[2]
        query, keys, start = program.arrays[self.q], program.arrays[self.keys], (self.first + head) * size
        # Wider vectors split the one long chain of sums into several.
        lanes *= next(factor for factor in (4, 2, 1) if size % (factor * lanes) == 0 or factor == 1)
        partial = program.constant(0, lanes)
        for at in range(0, size - lanes + 1, lanes):
            partial = multiply_add(query.load(start + at, lanes), keys.load(row + at, lanes), partial)
        total = program.fold_lanes(partial, add)
        for at in range(size // lanes * lanes, size):
            total = multiply_add(query.load(start + at), keys.load(row + at), total)
        return total


def _context_length(scope: Scope, lengths: Tensor, sequence: Expr, limit: Expr) -> Expr:
    length = scope.let(scope.read(lengths, [sequence]).astype("int64"))
    scope.require(
        tirx.And(length >= 0, length <= limit), "paged_attention: a context length does not fit the block table"
    )
    return length


def _block_number(scope: Scope, tables: Tensor, sequence: Expr, page: Expr, blocks: Expr) -> Expr:
    block = scope.let(scope.read(tables, [sequence, page]).astype("int64"))
    scope.require(tirx.And(block >= 0, block < blocks), "paged_attention: a block number lies outside the cache")
    return scope.let(clamped(block, blocks))


def _by_formulas(q: Tensor, keys: Tensor, values: Tensor, tables: Tensor, lengths: Tensor, scale: float) -> Tensor:
    """Gather each sequence's pages, and attend over them with the unused part masked."""
    module, (batch, heads, size) = q.module, q.shape
    blocks, block_size, kv_heads, _ = keys.shape
    limit, wide = tables.shape[1] * block_size, compute_type(q.dtype)

    def is_used(scope: Scope, sequence: Expr, position: Expr) -> Expr:
        return as_index(position) < _context_length(scope, lengths, sequence, limit)

    def gathered(cache: Tensor) -> Tensor:
        def definition(scope: Scope, index: Index) -> Expr:
            sequence, head, position, at = index

            def read() -> Expr:
                block = _block_number(scope, tables, sequence, position // block_size, blocks)
                return scope.read(cache, [block, position % block_size, head, at])

            return scope.choose(is_used(scope, sequence, position), read, lambda: scalar(0, wide))

        shape = (batch, kv_heads, limit, cache.shape[3])
        return module.store(module.compute("pages", [cache, tables, lengths], shape, q.dtype, definition))

    def bias(scope: Scope, index: Index) -> Expr:
        return tirx.Select(is_used(scope, index[0], index[3]), scalar(0, wide), scalar(-math.inf, wide))

    mask = module.compute("context_mask", [lengths], (batch, 1, 1, limit), wide, bias)
    problem = Attention(module.view(q, (batch, heads, 1, size)), gathered(keys), gathered(values), scale, bias=mask)
    return module.view(attend_by_formulas(problem), (batch, heads, values.shape[3]))
