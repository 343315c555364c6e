"""Attention as formulas that store the scores: for a GPU, for float64, and for a query that would fill one lane."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from tvm import tirx

from ..building.module import Tensor
from ..formulas.dtypes import compute_type, scalar
from ..formulas.formula import Reduction, Scope
from ..formulas.scalars import higher
from ..formulas.shapes import Expr, Index, as_index, broadcast_index, smaller
from .scoring import Scoring


@dataclass(frozen=True)
class Attention:
    """q is `[batch, heads, queries, size]`, and k and v `[batch, kv heads, keys, size]`.

    `bias` is added to the scores. Query i sees the keys from `starts[i]` up to `stops[i]`; by default, all.
    With `kv_batches`, it takes them from that batch of k and v.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    scoring: Scoring
    causal: bool = False
    bias: Tensor | None = None
    starts: Tensor | None = None
    stops: Tensor | None = None
    kv_batches: Tensor | None = None

    @property
    def _options(self) -> tuple[Tensor | None, ...]:
        return self.bias, self.starts, self.stops, self.kv_batches

    @property
    def operands(self) -> list[Tensor]:
        return [self.q, self.k, self.v, *filter(None, self._options), *self.scoring.operands]

    @property
    def settings(self) -> Hashable:
        return self.scoring.settings, self.causal, *map(bool, self._options)

    @property
    def shape(self) -> tuple[Expr, ...]:
        """The result's: `[batch, queries, heads, size]`."""
        batch, heads, queries, _ = self.q.shape
        return batch, queries, heads, self.v.shape[3]

    def kv_head(self, head: Expr) -> Expr:
        return head // (self.q.shape[1] // self.k.shape[1])

    def kv_batch(self, scope: Scope, batch: Expr, query: Expr) -> Expr:
        return scope.read(self.kv_batches, [query]) if self.kv_batches else batch

    def visible(self, scope: Scope, query: Expr) -> tuple[Expr, Expr]:
        start = scope.read(self.starts, [query]) if self.starts else 0
        stop = scope.read(self.stops, [query]) if self.stops else self.k.shape[2]
        stop = smaller(stop, query + 1) if self.causal else stop
        return as_index(self.scoring.first_key(start, stop)), as_index(stop)


def attend_by_formulas(problem: Attention) -> Tensor:
    q, v = problem.q, problem.v
    weights, totals = _softmax(_scores(problem), problem.scoring.sinks)
    zero = scalar(0, q.dtype)

    def weighted(scope: Scope, index: Index, steps: Index) -> Expr:
        batch, query, head, at = index
        place = [problem.kv_batch(scope, batch, query), problem.kv_head(head), *steps, at]
        return scope.read(weights, [batch, head, query, *steps]) * scope.read(v, place)

    def normalise(scope: Scope, index: Index, value: Expr) -> Expr:
        total = scope.read(totals, [index[0], index[2], index[1]])
        return tirx.Select(tirx.EQ(total, zero), zero, value / total)

    reduction = Reduction("sum", weights.dtype, v.shape[2:3], weighted, False, normalise)
    operands = [weights, totals, v, *filter(None, [problem.kv_batches])]
    return q.module.compute("weighted_values", operands, problem.shape, q.dtype, reduction)


def _scores(problem: Attention) -> Tensor:
    q, k, bias, wide = problem.q, problem.k, problem.bias, compute_type(problem.q.dtype)

    def product(scope: Scope, index: Index, steps: Index) -> Expr:
        batch, head, query, key = index
        place = [problem.kv_batch(scope, batch, query), problem.kv_head(head), key, *steps]
        return scope.read(q, [batch, head, query, *steps]) * scope.read(k, place)

    def score(scope: Scope, index: Index, total: Expr) -> Expr:
        start, stop = problem.visible(scope, index[2])
        total = problem.scoring.capped(scope, total * scalar(problem.scoring.scale, wide))
        total = total + scope.read(bias, broadcast_index(index, bias.shape)).astype(wide) if bias else total
        return tirx.Select(tirx.And(start <= index[3], stop > index[3]), total, scalar(-math.inf, wide))

    reduction = Reduction("sum", wide, k.shape[3:], product, True, score)
    operands = [q, k, *filter(None, (bias, problem.starts, problem.stops, problem.kv_batches))]
    return q.module.compute("scores", operands, (*q.shape[:3], k.shape[2]), wide, reduction, problem.settings)


def _softmax(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """The weights relative to each row's peak, and their totals."""
    module, wide, rows, keys = scores.module, scores.dtype, scores.shape[:3], scores.shape[3:]

    def along_keys(tensor: Tensor) -> Callable[[Scope, Index, Index], Expr]:
        return lambda scope, index, steps: scope.read(tensor, [*index, *steps])

    def finish_peak(scope: Scope, index: Index, peak: Expr) -> Expr:
        peak = higher(peak, scope.read(sinks, [index[1]])) if sinks else peak
        return tirx.Select(peak > scalar(-math.inf, wide), peak, scalar(0, wide))

    reduction = Reduction("max", wide, keys, along_keys(scores), True, finish_peak)
    peaks = module.compute("score_peaks", [scores, sinks] if sinks else [scores], rows, wide, reduction)

    def weight(scope: Scope, index: Index) -> Expr:
        return scope.call("exp", scope.read(scores, index) - scope.read(peaks, index[:3]))

    def finish_total(scope: Scope, index: Index, total: Expr) -> Expr:
        return total + scope.call("exp", scope.read(sinks, [index[1]]) - scope.read(peaks, index)) if sinks else total

    weights = module.store(module.compute("weights", [scores, peaks], scores.shape, wide, weight))
    reduction = Reduction("sum", wide, keys, along_keys(weights), True, finish_total)
    operands = [weights, sinks, peaks] if sinks else [weights]
    return weights, module.compute("weight_totals", operands, rows, wide, reduction)
