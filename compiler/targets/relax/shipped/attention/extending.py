"""Attention of several new tokens over a paged cache, and attention over a latent cache.

The heads that share a key head count as so many more queries. So one token of a latent model fills the vector lanes,
and the cache is read once for all its heads.
"""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from ..building.module import Tensor
from ..codegen.arrays import Array
from ..codegen.program import Program
from ..formulas.shapes import Expr, as_index, ceil_div, larger, ravel, smaller
from . import flash
from .paging import KEYS, VALUES, Paged
from .scoring import Scoring
from .sequences import sequence_ends


def extend_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: Tensor,
    lengths: Tensor,
    new_tokens: Tensor,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal. The new tokens are in the caches already, and `lengths` counts them."""
    op, scoring = "extend_attention", Scoring(scale, window, softcap, sinks)
    ends = sequence_ends(op, new_tokens, q.shape[0])
    return attend_several_queries(Paged(op, q, keys, values, values.shape[3], tables, lengths, scoring, ends))


def latent_attention(
    q: Tensor,
    cache: Tensor,
    tables: Tensor,
    lengths: Tensor,
    new_tokens: Tensor | None = None,
    *,
    scale: float,
    value_size: int,
) -> Tensor:
    """A row of the cache is a key, and its first columns are the value. By default each sequence has one query."""
    op = "latent_attention"
    ends = new_tokens and sequence_ends(op, new_tokens, q.shape[0])
    return attend_several_queries(Paged(op, q, cache, cache, value_size, tables, lengths, Scoring(scale), ends))


def attend_several_queries(problem: Paged) -> Tensor:
    if not problem.is_tiled:
        return problem.by_formulas()
    module, group, kv_heads, sequences = problem.q.module, problem.group, problem.keys.shape[2], problem.tables.shape[0]
    queries = problem.q.shape[0] * group

    def body(program: Program, out: Array) -> None:
        total = module.typical(kv_heads * queries)
        run = min(ceil_div(module.typical(queries), max(module.typical(sequences), 1)), total // module.machine.threads)
        kernel = flash.Kernel(program, problem.scoring, out, problem.q.shape[2], problem.value_size, run, total)
        blocks = ceil_div(queries, kernel.capacity)
        with program.tasks(kv_heads * blocks) as task:
            kv_head, turn = map(as_index, program.unravel(task, (kv_heads, blocks)))
            # Later queries see more keys, so blocks are taken from both ends in turn, for each core to get its share.
            low = program.let(tirx.Select(turn % 2 > 0, blocks - 1 - turn // 2, turn // 2) * kernel.capacity)
            with program.loop(sequences, "sequence") as sequence:
                start, stop = problem.tokens(program, sequence)
                first = program.let(larger(low, start * group))
                count = program.let(smaller(low + kernel.capacity, stop * group) - first)
                with program.when(count > 0):
                    shift = program.let(problem.length(program, sequence) - stop)
                    kernel.attend(_Sequence(program, problem, sequence, kv_head, shift), first, count)

    operands = [module.store(operand) for operand in problem.operands]
    return module.launch(problem.op, operands, module.tensor(problem.shape, problem.q.dtype), body, problem.settings)


@dataclass
class _Sequence(flash.Source):
    """One key head of one sequence. The queries go token by token, and within a token head by head."""

    program: Program
    problem: Paged
    sequence: Expr
    kv_head: Expr
    shift: Expr
    """A token's position in its sequence, less its position among the packed tokens."""

    def _row(self, tensor: Tensor, index: list[Expr]) -> flash.Row:
        start = self.program.let(ravel([*index, 0], tensor.shape))
        return lambda at: self.program.arrays[tensor].load(start + at)

    def _cached(self, side: int, position: Expr) -> flash.Row:
        cache = self.problem.cache(side)
        block = self.problem.block(self.program, self.sequence, position // cache.shape[1])
        row = self._row(cache, [block, position % cache.shape[1], self.kv_head])
        return lambda at: self.problem.restored(self.program, row(at), side, self.kv_head, at)

    def query(self, query: Expr) -> flash.Row:
        return self._row(self.problem.q, [query // self.problem.group, self.head(query)])

    def key(self, key: Expr) -> flash.Row:
        return self._cached(KEYS, key)

    def value(self, key: Expr) -> flash.Row:
        return self._cached(VALUES, key)

    def visible(self, query: Expr) -> tuple[Expr, Expr]:
        stop = self.program.let(query // self.problem.group + self.shift + 1)
        return as_index(self.problem.scoring.first_key(0, stop)), stop

    def head(self, query: Expr) -> Expr:
        return self.kv_head * self.problem.group + query % self.problem.group

    def result_start(self, query: Expr) -> Expr:
        return ravel([query // self.problem.group, self.head(query), 0], self.problem.shape)

    def values_lie_in_keys(self) -> bool:
        return self.problem.values is self.problem.keys and not self.problem.steps
