"""Paged caches: writing them in place, and finding a sequence's rows in them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from tvm import tirx

from ..building.module import Tensor
from ..codegen.arrays import Array
from ..codegen.program import Program
from ..formulas.dtypes import compute_type, scalar
from ..formulas.formula import Scope
from ..formulas.shapes import Expr, Index, as_index, clamped, is_known, product
from .scoring import Scoring
from .sequences import by_head, sequence_numbers
from .stored_scores import Attention, attend_by_formulas

KEYS, VALUES = 0, 1


def write_cache(rows: Tensor, cache: Tensor, slots: Tensor, op: str = "cache_write") -> Tensor:
    """Overwrite `cache`, which is `[blocks, block size, heads, size]`, at the slots that are not negative."""
    module = cache.module
    tokens, heads, size = rows.shape
    capacity = product(cache.shape[:2])

    def body(program: Program, out: Array) -> None:
        # Tasks divide the heads and not the tokens, so that of two tokens with one slot the later wins whole.
        across = size if program.machine.is_gpu else 1
        with program.tasks(heads * across, tokens * heads * size) as task, program.loop(tokens, "token") as token:
            slot = program.let(program.read(slots, [token]).astype("int64"))
            program.require(slot < capacity, f"{op}: a slot lies outside the cache")
            with program.when(tirx.And(slot >= 0, slot < capacity)), program.loop(size // across) as step:
                head, at = task // across, task % across + step
                out.store((slot * heads + head) * size + at, program.read(rows, [token, head, at]))

    if module.machine.is_gpu:
        module.store(rows)
    return module.launch(op, [rows, module.store(slots)], cache, body, in_place=True)


@dataclass(frozen=True)
class Steps:
    """A `c` in an int8 cache stands for `(c - zero) * scale`. Both are floats, and `[KEYS or VALUES, heads, size]`."""

    scales: Tensor
    zeros: Tensor


@dataclass(frozen=True)
class Paged:
    """Queries `[tokens, heads, size]` over caches. A value is the first `value_size` columns of a row of `values`.

    `lengths` counts each sequence's cached tokens, and its queries are the last of those. `ends` says where each
    sequence's queries end. Without it, each sequence has one.
    """

    op: str
    q: Tensor
    keys: Tensor
    values: Tensor
    value_size: Expr
    tables: Tensor
    lengths: Tensor
    scoring: Scoring
    ends: Tensor | None = None
    steps: Steps | None = None

    @property
    def is_tiled(self) -> bool:
        return self.q.module.machine.is_tiled(self.q.dtype) and is_known(self.q.shape[2], self.value_size)

    @property
    def _sequences(self) -> list[Tensor]:
        return [self.tables, self.lengths, *filter(None, [self.ends])]

    @property
    def _steps(self) -> list[Tensor]:
        return [self.steps.scales, self.steps.zeros] if self.steps else []

    @property
    def operands(self) -> list[Tensor]:
        return [self.q, self.keys, self.values, *self._sequences, *self.scoring.operands, *self._steps]

    @property
    def settings(self) -> Hashable:
        return self.op, self.scoring.settings, bool(self.ends)

    @property
    def shape(self) -> tuple[Expr, ...]:
        return *self.q.shape[:2], self.value_size

    @property
    def group(self) -> Expr:
        """How many query heads share a key head."""
        return self.q.shape[1] // self.keys.shape[2]

    @property
    def longest(self) -> Expr:
        return self.tables.shape[1] * self.keys.shape[1]

    def cache(self, side: int) -> Tensor:
        return (self.keys, self.values)[side]

    def restored(self, scope: Scope, stored: Expr, side: int, head: Expr, at: Expr) -> Expr:
        """The floats that what was read from a cache stands for."""
        if self.steps is None:
            return stored
        scale, zero = (scope.read(each, [side, head, at]) for each in self._steps)
        return (stored.astype(self.steps.scales.dtype) - zero) * scale

    def tokens(self, scope: Scope, sequence: Expr) -> tuple[Expr, Expr]:
        """Where a sequence's queries start and stop."""
        if self.ends is None:
            return as_index(sequence), as_index(sequence + 1)
        before = scope.read(self.ends, [clamped(sequence - 1, self.ends.shape[0])])
        return scope.let(tirx.Select(as_index(sequence) > 0, before, as_index(0))), scope.read(self.ends, [sequence])

    def length(self, scope: Scope, sequence: Expr) -> Expr:
        length = scope.let(scope.read(self.lengths, [sequence]).astype("int64"))
        fits = tirx.And(length >= 0, length <= self.longest)
        scope.require(fits, f"{self.op}: a context length does not fit the block table")
        if self.ends is not None:
            start, stop = self.tokens(scope, sequence)
            scope.require(length >= stop - start, f"{self.op}: a context length is less than the number of new tokens")
        return length

    def block(self, scope: Scope, sequence: Expr, page: Expr) -> Expr:
        block, blocks = scope.let(scope.read(self.tables, [sequence, page]).astype("int64")), self.keys.shape[0]
        scope.require(tirx.And(block >= 0, block < blocks), f"{self.op}: a block number lies outside the cache")
        return scope.let(clamped(block, blocks))

    def by_formulas(self) -> Tensor:
        """Gather each sequence's pages, and attend over them with the unused part masked."""
        module, tokens = self.q.module, self.q.shape[0]
        if self.ends is None:
            numbers = module.compute("own_numbers", [], (tokens,), "int64", lambda scope, at: as_index(at[0]))
        else:
            numbers = sequence_numbers(self.ends, tokens)

        def stop(scope: Scope, index: Index) -> Expr:
            sequence = scope.read(numbers, index)
            return self.length(scope, sequence) - (self.tokens(scope, sequence)[1] - 1 - index[0])

        operands, settings = [numbers, *self._sequences], (self.settings, str(self.longest))
        stops = module.store(module.compute("context_stops", operands, (tokens,), "int64", stop, settings))
        keys, values = self._gathered(KEYS, self.q.shape[2]), self._gathered(VALUES, self.value_size)
        problem = Attention(by_head(self.q), keys, values, self.scoring, stops=stops, kv_batches=numbers)
        return module.view(attend_by_formulas(problem), self.shape)

    def _gathered(self, side: int, size: Expr) -> Tensor:
        """`[sequences, heads, positions, size]`, with zeros where no query looks."""
        cache = self.cache(side)
        module, (_, block_size, heads, _) = cache.module, cache.shape
        dtype = compute_type(self.q.dtype) if self.steps else cache.dtype

        def definition(scope: Scope, index: Index) -> Expr:
            sequence, head, position, at = index
            length, (start, stop) = self.length(scope, sequence), self.tokens(scope, sequence)
            first = self.scoring.first_key(0, length - (stop - start) + 1)

            def read() -> Expr:
                block = self.block(scope, sequence, position // block_size)
                return self.restored(scope, scope.read(cache, [block, position % block_size, head, at]), side, head, at)

            is_seen = tirx.all(stop > start, as_index(position) >= first, as_index(position) < length)
            return scope.choose(is_seen, read, lambda: scalar(0, dtype))

        shape, operands = (self.tables.shape[0], heads, self.longest, size), [cache, *self._sequences, *self._steps]
        settings = (self.settings, side if self.steps else None)
        return module.store(module.compute("pages", operands, shape, dtype, definition, settings))
