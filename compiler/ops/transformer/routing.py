"""The router of a mixture of experts."""

from __future__ import annotations

import math
from typing import Annotated, Literal

from ...dtypes import I32, I64
from ...values import TensorType, Value
from ..contract.attributes import Count, Finite, Flag, Word
from ..contract.cases import Case, Rejects
from ..contract.checks import expect, expect_float, expect_layout, expect_shape, fixed
from ..contract.op import Builder, Op
from ..contract.tensors import Outputs, Tensor, Torch
from ..creation import Arange
from ..elementwise.arithmetic import Add, Div, Mul, Where
from ..elementwise.logic import Equal, Greater
from ..elementwise.unary import Sigmoid
from ..indexing import TakeAlong
from ..reductions import Softmax, Sum
from ..selection import TopK

TINY_TOTAL = 1e-20
"""Added to the total that `renormalize` divides by, so that scores which are all 0 give weights of 0."""


class Route(Op):
    """The `k` experts with the best `score` for each row of `logits` `[T, E]`: their weights and their int64 ids.

    `bias` `[E]` is added to the scores for the choice only, and may be float32. With `groups`, only the experts of the
    best `kept_groups` can be chosen, and a group ranks by the sum of its `group_top` best. The weights are the scores,
    divided by their total if `renormalize`, times `scale`. A token's choices may come in any order.
    """

    name, operands = "route", ("logits", "bias?")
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
            **{"k": 4, "score": "sigmoid", "groups": 4, "kept_groups": 2, "group_top": 2},
            **{"renormalize": True, "scale": 2.5, "outputs": 2},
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

    def compute(self, torch: Torch, logits: Tensor, bias: Tensor | None = None) -> Outputs:
        scores = self._scores(logits)
        ids = self._chosen(scores if bias is None else scores + bias)
        return self._weights(scores, ids), ids

    def _scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1) if self.score == "softmax" else logits.sigmoid()

    def _weights(self, scores: Tensor, ids: Tensor) -> Tensor:
        weights = scores.gather(-1, ids)
        return self.scale * (weights / (weights.sum(-1, keepdim=True) + TINY_TOTAL) if self.renormalize else weights)

    def _chosen(self, merit: Tensor) -> Tensor:
        if self.limits_groups:
            grouped = merit.reshape(len(merit), self.groups, -1)
            losers = _best_first(grouped.topk(self.group_top).values.sum(-1))[:, self.kept_groups :]
            merit = grouped.scatter(1, losers[..., None].expand(-1, -1, grouped.shape[2]), -math.inf).flatten(1)
        return _best_first(merit)[:, : self.k]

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


def _best_first(merit: Tensor) -> Tensor:
    return merit.sort(dim=-1, descending=True, stable=True).indices
