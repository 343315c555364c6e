"""The router of a mixture of experts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Literal

from ...dtypes import BF16, F16, F32, I32, I64, DType
from ...values import TensorType, Value
from ..contract.attributes import Count, Finite, Flag, Word
from ..contract.cases import Case, Rejects
from ..contract.checks import expect, expect_float, expect_layout, expect_shape, fixed
from ..contract.mistakes import Mistake
from ..contract.op import Builder, Op
from ..contract.roles import Around, Role
from ..contract.tensors import ROUNDING, Leeway, Noise, Outputs, Tensor, Torch
from ..creation import Arange
from ..elementwise.arithmetic import Add, Div, Mul, Where
from ..elementwise.logic import Equal, Greater
from ..elementwise.unary import Sigmoid
from ..indexing import TakeAlong
from ..reductions import Softmax, Sum
from ..selection import TopK

TINY_TOTAL = 1e-20
"""Added to the total that `renormalize` divides by, so that scores which are all 0 give weights of 0."""
_SMALLEST_SCORE = F32.smallest_normal
_STEPS_OFF = 6
"""A score may be off by this many times the RMS error of its arithmetic."""


class Route(Op):
    """MoE router. Chooses the `k` experts with the highest scores for each row of `logits` `[T, E]`.

    The two outputs are the weights of those experts and their int64 ids. The scores are the softmax or the sigmoid of
    the logits, as `score` says. `bias` `[E]` is added to the scores only for the choice, and can be float32. With
    `groups`, only experts in the best `kept_groups` groups can be chosen. A group is ranked by the sum of its
    `group_top` highest scores. The weights are the chosen scores times `scale`. With `renormalize`, the chosen scores
    are first divided by their sum. The experts of a token can come in any order.
    """

    name, operands = "route", ("logits", "bias?")
    choices, mixes = 1, True
    k: Count
    score: Annotated[Literal["softmax", "sigmoid"], Word] = "softmax"
    groups: Count = 1
    kept_groups: Count = 1
    group_top: Count = 1
    renormalize: Flag = False
    scale: Finite = 1.0
    cases = (
        Case("[n, 8]", k=2, renormalize=True, outputs=2),
        Case("[n, 16]", k=3, score="softmax", groups=4, kept_groups=2, scale=4, outputs=2),
        Case(
            *("[n, 32]", "weight [32]"),
            k=4,
            score="sigmoid",
            groups=4,
            kept_groups=2,
            group_top=2,
            renormalize=True,
            scale=2.5,
            outputs=2,
        ),
        Rejects("[n, 4]", k=5, outputs=2, error="only 4 experts"),
        Rejects("[n, 8]", k=2, groups=3, outputs=2, error="3 equal groups"),
        Rejects("[n, 8]", k=3, groups=4, outputs=2, error="only 2 experts"),
        Rejects("[n, 8]", "[n, 8]", k=2, outputs=2, error="must be [8]"),
    )

    @property
    def limits_groups(self) -> bool:
        """Some groups lose."""
        return self.kept_groups < self.groups

    def infer(self, logits: TensorType, bias: TensorType | None = None) -> tuple[TensorType, ...]:
        expect_float(logits=logits, bias=None if bias and bias.dtype is logits.dtype.wide else bias)
        tokens, count = expect_layout("logits", logits, "T", "E")
        experts = fixed(count, "logits", "the number of experts")
        expect_shape("bias", bias, (experts,), "the experts of logits")
        size, left = divmod(experts, self.groups)
        expect(not left, "groups", f"{experts} experts do not make {self.groups} equal groups")
        message = f"kept_groups is {self.kept_groups}, but there are only {self.groups} groups"
        expect(self.kept_groups <= self.groups, "kept_groups", message)
        expect(self.group_top <= size, "group_top", f"group_top is {self.group_top}, but a group has {size} experts")
        among = size * self.kept_groups
        expect(self.k <= among, "k", f"k is {self.k}, but a token can choose among only {among} experts")
        return logits.with_shape(tokens, self.k), TensorType(I64, (tokens, self.k))

    @property
    def decides(self) -> bool:
        return True

    def compute(self, torch: Torch, logits: Tensor, bias: Tensor | None = None) -> Outputs:
        scores = self._scores(logits)
        merit = scores if bias is None else scores + bias
        ids = self._chosen(merit, self._group_totals(merit))
        return self._weights(scores, ids), ids

    def following(self, torch: Torch, y: Outputs, logits: Tensor, *bias: Tensor) -> Outputs:
        ids = y[1].long().clamp(0, logits.shape[1] - 1)
        return self._weights(self._scores(logits), ids), ids

    def _scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1) if self.score == "softmax" else logits.sigmoid()

    def _weights(self, scores: Tensor, ids: Tensor) -> Tensor:
        weights = scores.gather(-1, ids)
        return self.scale * (weights / (weights.sum(-1, keepdim=True) + TINY_TOTAL) if self.renormalize else weights)

    def _grouped(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), self.groups, -1)

    def _group_totals(self, merit: Tensor) -> Tensor:
        return self._grouped(merit).topk(self.group_top).values.sum(-1)

    def _kept(self, totals: Tensor) -> Tensor:
        return _marked(totals, _best_first(totals)[:, : self.kept_groups])

    def _chosen(self, merit: Tensor, totals: Tensor) -> Tensor:
        """`merit` is what experts are chosen by, and `totals` what groups are."""
        return _best_first(self._grouped(merit).where(self._kept(totals)[..., None], -math.inf).flatten(1))[:, : self.k]

    def _score_error(self, noise: Noise, logits: Tensor, scores: Tensor) -> Tensor:
        """The RMS error of the arithmetic, before a score is rounded."""
        if self.score == "sigmoid":
            return (3 * scores + 2) * noise.step
        distance = (logits.amax(-1, keepdim=True) - logits).nan_to_num(0, 0)
        return scores * ((3 + distance) * noise.step + noise.of_sum(logits.shape[1]))

    def kernel_error(
        self, torch: Torch, noise: tuple[Noise, ...], y: Outputs, logits: Tensor, *bias: Tensor
    ) -> tuple[Tensor, None]:
        """A kernel may round the scores, their total and the quotient."""
        own, scores, roundings = noise[0], self._scores(logits), 1 + 2 * self.renormalize + (self.scale != 1)
        error = self._score_error(own, logits, scores).gather(-1, y[1]) + _SMALLEST_SCORE * bool(own.step)
        if self.renormalize:
            error = torch.hypot(error, (y[0] / (self.scale or 1)) * error.norm(dim=-1, keepdim=True))
            error /= scores.gather(-1, y[1]).sum(-1, keepdim=True) + TINY_TOTAL
        relative = math.hypot(own.store * roundings**0.5, 0.7 * own.operand)
        return torch.hypot(error * self.scale, y[0] * relative), None

    def leeway(
        self, torch: Torch, noise: Noise, margins: Sequence[Tensor], logits: Tensor, bias: Tensor | None = None
    ) -> Leeway:
        """Each expert's merit lies in an interval, and so does each group's total."""
        scores, margin, rounding = self._scores(logits), margins[0], noise.store / ROUNDING
        if self.score == "sigmoid":
            low, high = (logits - margin).sigmoid(), (logits + margin).sigmoid()
        else:  # the errors of a softmax's total change all scores alike, which only matters beside a bias
            margin = margin if bias is None else margin + (scores * margin).sum(-1, keepdim=True)
            low, high = scores * (-margin).exp(), scores * margin.exp()
        slack = _STEPS_OFF * self._score_error(noise, logits, scores) + scores * rounding + noise.smallest
        if bias is not None:  # a kernel may first shift the bias, so that no merit is negative
            finite = bias.nan_to_num(0, 0, 0)
            slack = slack + margins[1] + (scores + 2 * (finite.abs() - finite.min().clamp(max=0))) * rounding
            low, high = low + bias, high + bias
        low, high = (low - slack).nan_to_num(-math.inf), (high + slack).nan_to_num(math.inf)
        least, most = self._group_totals(low), self._group_totals(high)

        def allows(ids: Tensor) -> Tensor:
            chosen = _marked(scores, ids.clamp(0, scores.shape[1] - 1))
            is_a_set = (chosen.sum(-1) == self.k) & ((ids >= 0) & (ids < scores.shape[1])).all(-1)
            passed_over = ~chosen & (low > high.where(chosen, math.inf).amin(-1, keepdim=True))
            # Some bar must part the kept groups from the others. The second axis tries each group's total as that bar.
            bars = most[..., None]
            must = self._grouped(chosen).any(-1)[:, None] | (least[:, None] > bars)
            may = ~self._grouped(passed_over).any(-1)[:, None] & (most[:, None] >= bars)
            fits = (may | ~must).all(-1) & (must.sum(-1) <= self.kept_groups) & (may.sum(-1) >= self.kept_groups)
            return is_a_set & fits.any(-1)

        merit = scores if bias is None else scores + bias
        totals = self._group_totals(merit)
        chosen = _marked(merit, self._chosen(merit, totals))
        rival = self._chosen(low.where(chosen, high), least.where(self._kept(totals), most))
        anything = self.k < scores.shape[1] and bool(margins[0].any() and (high.amin(-1) >= low.amax(-1)).all())
        return Leeway(allows, rival, anything)

    def decompose(self, b: Builder, logits: Value, bias: Value | None = None) -> tuple[Value, Value]:
        tokens, experts = logits.shape
        scores = b(Softmax() if self.score == "softmax" else Sigmoid(), b.widen(logits))
        merit = scores if bias is None else b(Add(), scores, b.widen(bias))
        if self.limits_groups:
            grouped = b.reshape(merit, tokens, self.groups, experts // self.groups)
            totals = b(Sum(axes=(2,)), b.apply(TopK(k=self.group_top), grouped)[0])
            winners = b.reshape(b.apply(TopK(k=self.kept_groups), totals)[1], tokens, 1, self.kept_groups)
            named = b(Equal(), winners, b.reshape(b(Arange(stop=self.groups)), self.groups, 1))
            kept = b(Greater(), b(Sum(axes=(2,), keepdims=True), b.cast(named, I32)), 0)
            merit = b.reshape(b(Where(), kept, grouped, -math.inf), tokens, experts)
        weights, ids = b.apply(TopK(k=self.k), merit)
        weights = weights if merit is scores else b(TakeAlong(axis=1), scores, ids)
        if self.renormalize:
            weights = b(Div(), weights, b(Add(), b(Sum(axes=(1,), keepdims=True), weights), TINY_TOTAL))
        return b.cast(weights if self.scale == 1 else b(Mul(), weights, self.scale), logits.dtype), ids

    def roles(self, logits: TensorType, *bias: TensorType) -> Mapping[int, Role]:
        """A bias as large as the differences between the scores would send every token to the same experts."""
        return {1: Around(0.0, 0.1 if self.score == "sigmoid" else 1 / fixed(logits.shape[1], "logits", "E"))}

    def magnitude(self, *_: float) -> tuple[float, float]:
        return abs(self.scale) * (self.k**-0.5 if self.renormalize else 0.5), 1.0

    def mistakes(self, logits: TensorType, *bias: TensorType) -> Iterator[Mistake]:
        def setting(kind: str, says: str, **attributes: object) -> Mistake:
            other = self.replace(**attributes)
            return Mistake(kind, says, other.compute, following=other.following)

        def choosing(kind: str, says: str, choose: Callable[..., Outputs]) -> Mistake:
            return Mistake(kind, says, lambda torch, *given: self.following(torch, choose(torch, *given), *given))

        def weighing(kind: str, says: str, weigh: Callable[..., Tensor]) -> Mistake:
            def following(torch: Torch, y: Outputs, *given: Tensor) -> Outputs:
                ids = self.following(torch, y, *given)[1]
                return weigh(ids, *given), ids

            def compute(torch: Torch, *given: Tensor) -> Outputs:
                return following(torch, self.compute(torch, *given), *given)

            return Mistake(kind, says, compute, following=following)

        def one_too_high(torch: Torch, *given: Tensor) -> Outputs:
            weights, ids = self.compute(torch, *given)
            return weights, (ids + 1) % given[0].shape[1]

        def from_one_lower(torch: Torch, y: Outputs, logits: Tensor, *bias: Tensor) -> Outputs:
            return self.following(torch, y, logits.roll(1, -1))

        other = "sigmoid" if self.score == "softmax" else "softmax"
        yield setting("function", f"scores by {other} instead of {self.score}", score=other)
        says = "the weights not renormalised" if self.renormalize else "the weights renormalised, which the spec omits"
        yield setting("renormalize", says, renormalize=not self.renormalize)
        if self.scale != 1:
            yield setting("scale", f"the scale of {self.scale:g} left out", scale=1.0)
            yield setting("scale", f"the scale of {self.scale:g} applied twice", scale=self.scale * self.scale)
        says = "the experts with the lowest scores"
        yield choosing("function", says, lambda torch, logits, *bias: self.compute(torch, -logits, *(-b for b in bias)))
        yield Mistake("expert", "each id one too high", one_too_high, following=from_one_lower)
        if bias:
            yield choosing("bias", "the bias left out of the choice", lambda torch, x, bias: self.compute(torch, x))
            says = "the bias added to the logits, and not to the scores"
            yield choosing("bias", says, lambda torch, x, bias: self.compute(torch, x + bias))
            says = "the bias added to the weights too, where it is for the choice only"
            yield weighing("bias", says, lambda ids, x, bias: self._weights(self._scores(x) + bias, ids))
        if self.limits_groups:
            yield choosing("groups", "the groups ignored", self.replace(kept_groups=self.groups).compute)
            size = fixed(logits.shape[1], "logits", "E") // self.groups
            for top in sorted({1, min(2, size), size} - {self.group_top}):
                says = f"each group ranked by its {top} best instead of its {self.group_top} best"
                yield choosing("groups", says, self.replace(group_top=top).compute)
        for dtype in () if logits.dtype.is_half else (F16, BF16):
            yield from self._in_half_precision(dtype)

    def _in_half_precision(self, dtype: DType) -> Iterator[Mistake]:
        def mistake(says: str, of_logits: bool, of_weights: bool) -> Mistake:
            def short(torch: Torch, x: Tensor, wanted: bool) -> Tensor:
                return x.to(getattr(torch, dtype.value)).to(x.dtype) if wanted else x

            def following(torch: Torch, y: Outputs, logits: Tensor, *bias: Tensor) -> Outputs:
                return short(torch, self.following(torch, y, short(torch, logits, of_logits))[0], of_weights), y[1]

            def compute(torch: Torch, logits: Tensor, *bias: Tensor) -> Outputs:
                return following(torch, self.compute(torch, short(torch, logits, of_logits), *bias), logits)

            return Mistake("precision", f"a router in half precision: {says} {dtype}", compute, following=following)

        yield mistake("the logits rounded to", True, False)
        yield (both := mistake("the logits and the weights rounded to", True, True))
        yield replace(both, says=f"a router in half precision: each step rounded to {dtype}", noise=dtype.value)


def _best_first(merit: Tensor) -> Tensor:
    return merit.sort(dim=-1, descending=True, stable=True).indices


def _marked(like: Tensor, places: Tensor) -> Tensor:
    """True at those places of each row."""
    return like.new_zeros(like.shape).scatter_(-1, places, 1) > 0
