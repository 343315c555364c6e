"""Softmax along rows that lie in memory, in one kernel that takes each exponential once."""

from __future__ import annotations

import math
from operator import add

from ..building.module import Tensor
from ..codegen.arrays import Array
from ..codegen.maths import LEAST_NORMAL, softmax_weight
from ..codegen.program import Program
from ..formulas.dtypes import spread
from ..formulas.scalars import higher
from ..formulas.shapes import Expr, ceil_div, is_known, product, smaller

INTERLEAVED = 4
"""Vectors taken at once, as one wider vector: a single exponential is a long chain of dependent instructions."""
SUM_BLOCK = 16
"""Weights are added up this many steps at a time, which keeps a long row's rounding error small."""


def room_for_scores(program: Program, length: Expr) -> Expr:
    """`soften` writes past the end of its scores."""
    return length + INTERLEAVED * program.lanes


def soften(program: Program, scores: Array, start: Expr, length: Expr) -> tuple[Expr, Expr]:
    """Replace the scores by their weights relative to the peak, and return the weights' sum and the peak."""
    lanes = INTERLEAVED * program.lanes
    while is_known(length) and lanes >= 2 * max(length, 1):
        lanes //= 2
    nothing, steps = program.constant(-math.inf, lanes), program.let(ceil_div(length, lanes))
    scores.store(start + length, nothing)
    peaks, totals = program.variable(nothing), program.variable(program.constant(0, lanes))
    with program.loop(steps) as step:
        peaks.value = higher(peaks.value, program.let(scores.load(start + step * lanes, lanes)))
    peak = program.fold_lanes(peaks.value, higher)
    with program.loop(ceil_div(steps, SUM_BLOCK), "block") as block:
        subtotals = program.variable(program.constant(0, lanes))
        with program.loop(smaller(SUM_BLOCK, steps - block * SUM_BLOCK)) as step:
            at = program.let(start + (block * SUM_BLOCK + step) * lanes)
            weights = softmax_weight(program, scores.load(at, lanes) - spread(peak, lanes), LEAST_NORMAL)
            scores.store(at, weights)
            subtotals.value = subtotals.value + weights
        totals.value = totals.value + subtotals.value
    return program.fold_lanes(totals.value, add), peak


def softmax_of_rows(x: Tensor) -> Tensor:
    module, (*outer, length) = x.module, x.shape

    def body(program: Program, out: Array) -> None:
        with program.tasks(product(outer), product(x.shape) * 2) as row:
            scores = program.scratch("scores", room_for_scores(program, length))
            index = program.unravel(row, tuple(outer))
            with program.loop(length) as at:
                scores.store(at, program.read(x, [*index, at]))
            share = program.let(program.constant(1, 1) / soften(program, scores, 0, length)[0])
            program.each_vector(
                length, lambda at, lanes: out.store(row * length + at, scores.load(at, lanes) * spread(share, lanes))
            )

    return module.launch("softmax", [x], module.tensor(x.shape, x.dtype), body)
