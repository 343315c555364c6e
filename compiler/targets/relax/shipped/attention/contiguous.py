"""Packed and batched attention."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tvm import tirx

from ..building.module import Tensor
from ..codegen.arrays import Array
from ..codegen.program import Program
from ..formulas.dtypes import compute_type, scalar
from ..formulas.shapes import Expr, broadcast_index, ceil_div, equals, is_known, ravel, smaller
from ..ops.elementwise import broadcast
from ..ops.images import transpose
from . import flash
from .scoring import Scoring
from .sequences import by_head, sequence_bounds, sequence_ends
from .stored_scores import Attention, attend_by_formulas

CHEAP_TO_READ = 3
"""The kernel reads keys and values once for each block of queries, so a costlier formula is stored first."""


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    scale: float,
    causal: bool,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Over sequences packed end to end; q, k and v are `[tokens, heads, size]`."""
    starts, stops = sequence_bounds(sequence_ends("attention", lengths, q.shape[0]), q.shape[0])
    scoring = Scoring(scale, window, softcap, sinks)
    result = _attend(Attention(by_head(q), by_head(k), by_head(v), scoring, causal, starts=starts, stops=stops))
    return q.module.view(result, result.shape[1:])


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """Over `[batch, heads, tokens, size]`. A mask is added to the scores, or if boolean, says which to keep."""
    if mask is not None and mask.dtype == "bool":
        wide = compute_type(q.dtype)
        mask = broadcast(
            "mask", [mask], wide, lambda scope, keep: tirx.Select(keep, scalar(0, wide), scalar(-math.inf, wide))
        )
    return transpose(_attend(Attention(q, k, v, Scoring(scale), causal, mask)), (0, 2, 1, 3))


def _attend(problem: Attention) -> Tensor:
    module, dtype, sizes = problem.q.module, problem.q.dtype, (problem.k.shape[3], problem.v.shape[3])
    batch, heads, queries, _ = problem.q.shape
    if equals(queries, 1) or not (module.machine.is_tiled(dtype) and is_known(*sizes)):
        return attend_by_formulas(problem)
    for operand in problem.operands:
        if operand.cost > CHEAP_TO_READ:
            module.store(operand)

    def body(program: Program, out: Array) -> None:
        typical = module.typical(queries), module.typical(batch * heads * queries)
        kernel = flash.Kernel(program, problem.scoring, out, *sizes, *typical)
        grid = (batch, heads, ceil_div(queries, kernel.capacity))
        with program.tasks(batch * heads * grid[2]) as task:
            own_batch, head, block = program.unravel(task, grid)
            first = program.let(block * kernel.capacity)
            source = _Head(program, problem, own_batch, head, program.let(problem.kv_head(head)))
            kernel.attend(source, first, program.let(smaller(kernel.capacity, queries - first)))

    return module.launch("attention", problem.operands, module.tensor(problem.shape, dtype), body, problem.settings)


@dataclass
class _Head(flash.Source):
    """One head of one batch."""

    program: Program
    problem: Attention
    batch: Expr
    own_head: Expr
    kv_head: Expr

    def _row(self, tensor: Tensor, head: Expr, position: Expr) -> flash.Row:
        return lambda at: self.program.read(tensor, [self.batch, head, position, at])

    def query(self, query: Expr) -> flash.Row:
        return self._row(self.problem.q, self.own_head, query)

    def key(self, key: Expr) -> flash.Row:
        return self._row(self.problem.k, self.kv_head, key)

    def value(self, key: Expr) -> flash.Row:
        return self._row(self.problem.v, self.kv_head, key)

    def visible(self, query: Expr) -> tuple[Expr, Expr]:
        return self.problem.visible(self.program, query)

    def head(self, query: Expr) -> Expr:
        return self.own_head

    def result_start(self, query: Expr) -> Expr:
        return ravel([self.batch, query, self.own_head, 0], self.problem.shape)

    def bias(self) -> flash.Bias | None:
        if (bias := self.problem.bias) is None:
            return None
        return lambda *pair: self.program.read(bias, broadcast_index([self.batch, self.own_head, *pair], bias.shape))
