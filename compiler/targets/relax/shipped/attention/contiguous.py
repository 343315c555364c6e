"""Packed and batched attention."""

from __future__ import annotations

import math

from tvm import tirx

from ..building.module import Tensor
from ..formulas.dtypes import compute_type, scalar
from ..formulas.formula import Reduction, Scope
from ..formulas.shapes import Expr, Index, as_index, broadcast_index, equals, is_known
from ..ops.elementwise import broadcast
from ..ops.images import transpose
from . import flash
from .flash import Attention

CHEAP_TO_READ = 3
"""The kernel reads keys and values once for each block of queries, so a costlier formula is stored first."""


def attention(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, scale: float, causal: bool) -> Tensor:
    """Over sequences packed end to end; q, k and v are `[tokens, heads, size]`."""
    starts, stops = _sequence_bounds(lengths, q.shape[0])
    result = attend(Attention(_by_head(q), _by_head(k), _by_head(v), scale, causal, starts=starts, stops=stops))
    return q.module.view(result, result.shape[1:])


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """Over `[batch, heads, tokens, size]`. A mask is added to the scores, or if boolean, says which to keep."""
    if mask is not None and mask.dtype == "bool":
        wide = compute_type(q.dtype)
        mask = broadcast(
            "mask", [mask], wide, lambda scope, keep: tirx.Select(keep, scalar(0, wide), scalar(-math.inf, wide))
        )
    return transpose(attend(Attention(q, k, v, scale, causal, mask)), (0, 2, 1, 3))


def attend(problem: Attention) -> Tensor:
    module, dtype = problem.q.module, problem.q.dtype
    is_one_query = equals(problem.q.shape[2], 1)
    if is_one_query or not (module.machine.is_tiled(dtype) and is_known(problem.k.shape[3], problem.v.shape[3])):
        return attend_by_formulas(problem)
    for operand in problem.operands:
        if operand.cost > CHEAP_TO_READ:
            module.store(operand)
    return module.launch(
        "attention",
        problem.operands,
        module.tensor(problem.shape, dtype),
        lambda program, out: flash.Kernel(program, problem, out).run(),
        problem.settings,
    )


def attend_by_formulas(problem: Attention) -> Tensor:
    """For a GPU, for float64, and for a single query, which would fill one lane. This one does store the scores."""
    q, k, v, bias = problem.q, problem.k, problem.v, problem.bias
    module, wide = q.module, compute_type(q.dtype)
    rows, keys = q.shape[:3], k.shape[2:3]
    nothing, zero = scalar(-math.inf, wide), scalar(0, wide)

    def product(scope: Scope, index: Index, steps: Index) -> Expr:
        batch, head, query, key = index
        return scope.read(q, [batch, head, query, *steps]) * scope.read(k, [batch, problem.kv_head(head), key, *steps])

    def score(scope: Scope, index: Index, total: Expr) -> Expr:
        start, stop = problem.visible(scope, index[2])
        total = total * scalar(problem.scale, wide)
        total = total + scope.read(bias, broadcast_index(index, bias.shape)).astype(wide) if bias else total
        return tirx.Select(tirx.And(start <= index[3], stop > index[3]), total, nothing)

    reduction = Reduction("sum", wide, k.shape[3:], product, True, score)
    operands = [operand for operand in problem.operands if operand is not v or v in (q, k)]
    scores = module.compute("scores", operands, (*rows, *keys), wide, reduction, problem.settings)

    def read_score(scope: Scope, index: Index, steps: Index) -> Expr:
        return scope.read(scores, [*index, *steps])

    reduction = Reduction(
        "max", wide, keys, read_score, True, lambda scope, at, peak: tirx.Select(peak > nothing, peak, zero)
    )
    peaks = module.compute("score_peaks", [scores], rows, wide, reduction)

    def weight(scope: Scope, index: Index) -> Expr:
        return scope.call("exp", scope.read(scores, index) - scope.read(peaks, index[:3]))

    weights = module.store(module.compute("weights", [scores, peaks], scores.shape, wide, weight))
    reduction = Reduction("sum", wide, keys, lambda scope, at, steps: scope.read(weights, [*at, *steps]), True)
    totals = module.compute("weight_totals", [weights], rows, wide, reduction)

    def weighted(scope: Scope, index: Index, steps: Index) -> Expr:
        batch, query, head, at = index
        return scope.read(weights, [batch, head, query, *steps]) * scope.read(
            v, [batch, problem.kv_head(head), *steps, at]
        )

    def normalise(scope: Scope, index: Index, value: Expr) -> Expr:
        total = scope.read(totals, [index[0], index[2], index[1]])
        return tirx.Select(tirx.EQ(total, zero), zero, value / total)

    reduction = Reduction("sum", wide, keys, weighted, False, normalise)
    return module.compute("weighted_values", [weights, totals, v], problem.shape, q.dtype, reduction)


def _by_head(x: Tensor) -> Tensor:
    tokens, heads, size = x.shape
    return x.module.compute(
        "by_head", [x], (1, heads, tokens, size), x.dtype, lambda scope, at: scope.read(x, [at[2], at[1], at[3]])
    )


def _sequence_bounds(lengths: Tensor, tokens: Expr) -> tuple[Tensor, Tensor]:
    """For each token, where its sequence starts and stops."""
    module, zero, end = lengths.module, as_index(0), as_index(tokens)

    def length_so_far(scope: Scope, index: Index, steps: Index) -> Expr:
        length = scope.read(lengths, steps).astype("int64")
        scope.require(length >= 0, "attention: a sequence length is negative")
        return tirx.Select(as_index(steps[0]) <= index[0], length, zero)

    def check_total(scope: Scope, index: Index, total: Expr) -> Expr:
        is_last = as_index(index[0]) + 1 >= lengths.shape[0]
        scope.require(
            tirx.Or(tirx.Not(is_last), tirx.EQ(total, end)), "attention: the lengths do not sum to the tokens"
        )
        return tirx.max(tirx.min(total, end), zero)

    reduction = Reduction("sum", "int64", lengths.shape, length_so_far, False, check_total)
    ends = module.compute("sequence_ends", [lengths], lengths.shape, "int64", reduction, str(tokens))

    def start(scope: Scope, index: Index, steps: Index) -> Expr:
        boundary = scope.read(ends, steps)
        return tirx.Select(boundary <= index[0], boundary, zero)

    def stop(scope: Scope, index: Index, steps: Index) -> Expr:
        boundary = scope.read(ends, steps)
        return tirx.Select(boundary > index[0], boundary, end)

    first = Reduction("max", "int64", ends.shape, start, False, lambda scope, at, total: tirx.max(total, zero))
    last = Reduction("min", "int64", ends.shape, stop, False, lambda scope, at, total: tirx.min(total, end))
    return (
        module.compute("sequence_starts", [ends], (tokens,), "int64", first),
        module.compute("sequence_stops", [ends], (tokens,), "int64", last),
    )
