"""Attention over packed and padded sequences."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from ...dtypes import BOOL, I64
from ...values import TensorType, Value
from ..contract.attributes import Flag
from ..contract.cases import Case, Rejects
from ..contract.checks import broadcast, expect, expect_float, expect_index, expect_layout, expect_shape
from ..contract.division import Division, aligned, by_heads
from ..contract.mistakes import Mistake
from ..contract.op import Builder
from ..contract.roles import Lengths, Mask, Role
from ..contract.tensors import Tensor, Torch
from ..creation import Arange
from ..elementwise.arithmetic import Add, Mul, Where
from ..elementwise.logic import Equal, Greater
from ..movement import Expand
from ..products import Matmul
from ..reductions import Max, Softmax
from .attending import SINKS, Attending, Problem, Windowed, checked_lengths, row_blocks


class Attention(Windowed):
    """Attention over packed sequences. `q` is `[T, H, D]`, and `k` and `v` are `[T, Hk, D]`.

    `seq_len` `[B]` holds the length of each sequence. The default `scale` is `1 / sqrt(D)`. Query head h reads KV head
    `h // (H / Hk)`. `v` can have a different head size. `window` is a sliding window, and needs `causal`: a query sees
    the last `window` keys, including its own. `softcap` c replaces each scaled score s by `c * tanh(s / c)`. The value
    `inf` turns `window` or `softcap` off. `sinks` `[H]` adds one more score to the softmax of each head. The value
    vector of that score is zero.
    """

    name, operands = "attention", ("q", "k", "v", "seq_len", "sinks?")
    causal: Flag = False
    cases = (
        Case("[n, 2, 16]", "[n, 2, 16]", "[n, 2, 16]", "int32[b]"),
        Case("[n, 6, 16]", "[n, 2, 16]", "[n, 2, 16]", "int32[b]", causal=True),
        Case("[n, 2, 5]", "[n, 1, 5]", "[n, 1, 3]", "int64[b]", scale=1),
        Case("[300, 2, 32]", "[300, 2, 32]", "[300, 2, 32]", "int32[2]", causal=True),
        Case("[n, 4, 16]", "[n, 2, 16]", "[n, 2, 16]", "int32[2]", causal=True, window=3),
        Case("[n, 4, 16]", "[n, 2, 16]", "[n, 2, 32]", "int32[2]", "weight [4]", causal=True, window=2, softcap=3),
        Rejects("[n, 2, 8]", "[n, 2, 8]", "[n, 2, 8]", "int32[b]", window=4, error="needs causal"),
        Rejects("[n, 2, 8]", "[n, 2, 8]", "[n, 2, 8]", "int32[b]", softcap=0, error="must be above 0"),
        Rejects("[n, 2, 8]", "[n, 1, 8]", "[n, 1, 8]", "int32[b]", "[1]", error="must be [2]"),
        Rejects("[n, 3, 8]", "[n, 2, 8]", "[n, 2, 8]", "int32[b]", error="do not divide"),
        Rejects("[n, 16]", "[n, 16]", "[n, 16]", "int32[b]", error="[T, H, D]"),
    )

    @property
    def hides_future(self) -> bool:
        return self.causal

    def infer(
        self, q: TensorType, k: TensorType, v: TensorType, seq_len: TensorType, sinks: TensorType | None = None
    ) -> TensorType:
        expect(self.window is None or self.causal, "window", "a window needs causal: true")
        expect_float(q=q, k=k, v=v)
        expect_index(seq_len=seq_len)
        expect_layout("q", q, "T", "H", "D")
        expect_layout("k", k, "T", "Hk", "D")
        expect_layout("seq_len", seq_len, "B")
        self._check_heads(q, k, "k", 1)
        expect_shape("k", k, (q.shape[0], *k.shape[1:]), "the tokens of q")
        expect_shape("v", v, (*k.shape[:2], *v.shape[-1:]), "k")
        self._check_sinks(q, sinks)
        return q.with_axis(2, v.shape[2])

    def _sequences(
        self, torch: Torch, q: Tensor, k: Tensor, v: Tensor, seq_len: Tensor, sinks: Tensor | None = None
    ) -> Iterator[Problem]:
        lengths = checked_lengths(seq_len, len(q))
        for own_q, own_k, own_v in zip(*(torch.split(x.transpose(0, 1), lengths, 1) for x in (q, k, v)), strict=True):
            yield Problem(own_q, own_k, own_v, sinks=sinks)

    def roles(self, q: TensorType, *_: TensorType) -> Mapping[int, Role]:
        return {0: self._level(q), 1: self._level(q), 3: Lengths(q.shape[0]), 4: SINKS}

    def mistakes(self, *types: TensorType) -> Iterator[Mistake]:
        yield from (*super().mistakes(*types), *self._mask_mistakes(self.causal))
        says = "the packed sequences attend to one another"
        yield self.with_operands("sequences", says, lambda *given: (*given[:3], given[3].sum()[None], *given[4:]))

    def divisions(self, q: TensorType, k: TensorType, v: TensorType, *rest: TensorType) -> Iterator[Division]:
        yield by_heads((1, 1, 1, *(None, 0)[: len(rest)]), (1,), {1: k.shape[1], 2: v.shape[1]})


class Sdpa(Attending):
    """torch's `scaled_dot_product_attention` on `[B, H, S, D]`. `k` and `v` can have fewer heads than `q`.

    A bool `mask` keeps the positions where it is true. A float `mask` is added to the scores. The `causal` mask is
    aligned at the top left, and can be combined with `mask`. A fully masked row gives zeros.
    """

    name, operands = "sdpa", ("q", "k", "v", "mask?")
    causal: Flag = False
    cases = (
        Case("[b, 2, n, 16]", "[b, 2, n, 16]", "[b, 2, n, 16]"),
        Case("[b, 4, n, 16]", "[b, 2, n, 16]", "[b, 2, n, 16]", causal=True),
        Case("[2, 2, 3, 8]", "[2, 2, n, 8]", "[2, 2, n, 4]", causal=True, scale=0.5),
        Case("[b, 2, n, 8]", "[b, 2, n, 8]", "[b, 2, n, 8]", "bool[b, 1, 1, n]"),
        Case("[b, 2, n, 8]", "[b, 1, n, 8]", "[b, 1, n, 8]", "[n, n]", causal=True),
        Case("[4, 2, 5, 8]", "[4, 2, 2, 8]", "[4, 2, 2, 8]", "bool[4, 2, 5, 2]", causal=True),
        Rejects("[1, 2, 4, 8]", "[1, 2, 4, 8]", "[1, 2, 4, 8]", "bool[3, 4]", error="do not broadcast"),
    )

    @property
    def hides_future(self) -> bool:
        return self.causal

    def infer(self, q: TensorType, k: TensorType, v: TensorType, mask: TensorType | None = None) -> TensorType:
        expect_float(q=q, k=k, v=v)
        expect_layout("q", q, "B", "H", "S", "D")
        expect_layout("k", k, "B", "Hk", "L", "D")
        self._check_heads(q, k, "k", 1)
        expect_shape("k", k, (q.shape[0], *k.shape[1:]), "the batch of q")
        expect_shape("v", v, (*k.shape[:3], *v.shape[-1:]), "k")
        if mask is not None:
            expect(mask.dtype in (BOOL, q.dtype), "mask", f"mask must be bool or {q.dtype}, and is {mask.dtype}")
            scores = (*q.shape[:3], k.shape[2])
            message = f"mask {list(mask.shape)} is larger than the scores {list(scores)}"
            expect(broadcast("mask", scores, mask.shape) == scores, "mask", message)
        return q.with_axis(3, v.shape[3])

    def _problems(self, torch: Torch, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Iterator[Problem]:
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, q.new_zeros(()), -math.inf)
        return row_blocks(torch, Problem(q, k, v, mask), self.causal)

    def _join(self, torch: Torch, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, -2)

    def decompose(self, b: Builder, q: Value, k: Value, v: Value, mask: Value | None = None) -> Value:
        batch, heads, queries, _ = q.shape
        _, kv_heads, keys, _ = k.shape

        def per_head(x: Value) -> Value:
            if heads == kv_heads:
                return b.widen(x)
            grouped = b.reshape(b.widen(x), batch, kv_heads, 1, keys, x.shape[3])
            repeated = b(Expand(shape=(-1, -1, heads // kv_heads, -1, -1)), grouped)
            return b.reshape(repeated, batch, heads, keys, x.shape[3])

        scores = b(Mul(), b(Matmul(), b.widen(q), b.transpose(per_head(k), 0, 1, 3, 2)), self.factor)
        if mask is not None:
            scores = b(Where(), mask, scores, -math.inf) if mask.dtype is BOOL else b(Add(), scores, b.widen(mask))
        if self.causal:
            rows = b.reshape(b(Arange(stop=queries, dtype=I64)), queries, 1)
            scores = b(Where(), b(Greater(), b(Arange(stop=keys, dtype=I64)), rows), -math.inf, scores)
        weights = b(Softmax(), scores)
        if mask is not None:
            weights = b(Where(), b(Equal(), b(Max(axes=(3,), keepdims=True), scores), -math.inf), 0, weights)
        return b.cast(b(Matmul(), weights, per_head(v)), q.dtype)

    def roles(self, q: TensorType, *_: TensorType) -> Mapping[int, Role]:
        return {0: self._level(q), 1: self._level(q), 3: Mask()}

    def mistakes(self, *types: TensorType) -> Iterator[Mistake]:
        def from_the_end(torch: Torch, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            kept = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
            return self.replace(causal=False).compute(torch, q, k, v, kept)

        yield from (*super().mistakes(*types), *self._mask_mistakes(self.causal))
        if len(types) == 4:
            yield self.with_operands("mask", "the mask ignored", lambda q, k, v, mask: (q, k, v))
            if types[3].dtype is BOOL:
                yield self.with_operands("mask", "the mask inverted", lambda q, k, v, mask: (q, k, v, ~mask))
        elif self.causal:
            yield Mistake("mask", "the causal mask counted from the bottom right", from_the_end)

    def divisions(self, q: TensorType, k: TensorType, v: TensorType, *mask: TensorType) -> Iterator[Division]:
        yield by_heads((1, 1, 1, *(aligned(x.shape, 3) for x in mask)), (1,), {1: k.shape[1], 2: v.shape[1]})
        yield Division((0, 0, 0, *(aligned(x.shape, 4) for x in mask)), (0,))
