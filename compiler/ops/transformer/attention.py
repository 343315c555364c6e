"""Attention over packed and padded sequences."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ...dtypes import BOOL, F32, I64
from ...values import TensorType, Value
from ..contract.attributes import Flag, Float
from ..contract.cases import Case, Rejects
from ..contract.checks import broadcast, expect, expect_float, expect_index, expect_layout, expect_shape, fixed
from ..contract.division import Division, aligned, head_axis
from ..contract.mistakes import Mistake
from ..contract.op import Builder, Op
from ..contract.roles import Lengths, Level, Mask, Role
from ..contract.tensors import Noise, Outputs, Tensor, Torch
from ..creation import Arange
from ..elementwise.arithmetic import Add, Mul, Where
from ..elementwise.logic import Equal, Greater
from ..movement import Expand
from ..products import Matmul, Shorten, short_formats
from ..reductions import Max, Softmax

SCORE_DEVIATION = 2.0
"""Sample data aims at scores with this spread, at which softmax is neither flat nor saturated."""
_ABSORBING = -1e20
_MASKING = -9000
"""A bias below this is a mask, which hides a NaN or an infinity."""
_SMALL_SCORE_ERROR = 0.25
_SCORES_AT_ONCE = 1 << 23

# Queries [..., H, S, D], keys and values [..., Hk, L, D], and a term to add to the scores or None.
Problem = tuple[Tensor, Tensor, Tensor, Tensor | None]


class Attending(Op):
    """`softmax(scale * q @ k.T) @ v`, where head h reads kv head `h // (H / Hk)`. Subclasses supply the layout."""

    scale: Float | None = None
    fittable_attribute, cost, never_gathers, gradient_cancels = "scale", 20, True, True
    mixes = True

    @property
    def factor(self) -> float:
        """The resolved scale."""
        assert self.scale is not None
        return self.scale

    def resolve(self, q: TensorType, *_: TensorType) -> Op:
        expect(q.rank, "q", "q must not be a scalar")
        size = fixed(q.shape[-1], "q", "the head size")
        expect(self.scale is None or math.isfinite(self.scale), "scale", "scale must be finite")
        return self.replace(scale=size**-0.5 if self.scale is None else self.scale)

    def _check_heads(self, q: TensorType, k: TensorType, name: str, axis: int) -> None:
        heads, kv_heads = fixed(q.shape[1], "q", "the head count"), fixed(k.shape[axis], name, "the head count")
        expect(heads % kv_heads == 0, name, f"the {kv_heads} heads of {name} do not divide the {heads} heads of q")
        expect(q.shape[-1] == k.shape[-1], name, f"{name} has head size {k.shape[-1]}, but q has {q.shape[-1]}")

    def _level(self, q: TensorType) -> Level:
        unit_scores = abs(self.factor) * math.sqrt(fixed(q.shape[-1], "q", "the head size"))
        return Level(math.sqrt(SCORE_DEVIATION / unit_scores) if unit_scores else 1.0)

    def magnitude(self, q: float, k: float, v: float, *_: float) -> float:
        # A mean of alike tokens is as large as they are. Counting on less would make the next weight so large that
        # the mean drowns each token's own part, and deep layers would see one token many times over.
        return v

    def _problems(self, *torch_and_tensors: Any, **_: Any) -> Iterator[Problem]:
        raise NotImplementedError

    def _join(self, torch: Torch, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, -2).transpose(0, 1)

    def _weights(self, q: Tensor, k: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        scores = q * self.factor @ _per_head(k, q).mT
        if bias is None:
            return scores, scores.softmax(-1)
        scores, blind = scores + bias, (bias == -math.inf).all(-1, keepdim=True)
        if not (k.sum() + q.sum()).isfinite():
            scores = scores.masked_fill((bias < _MASKING) & ~scores.isfinite(), -math.inf)
        if not blind.any():
            return scores, scores.softmax(-1)
        return scores, scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)  # no NaN in the gradient either

    def compute(self, torch: Torch, *tensors: Tensor) -> Tensor:
        return self._solve(torch, self._problems(torch, *tensors))

    def _solve(self, torch: Torch, problems: Iterator[Problem]) -> Tensor:
        parts = [_mixed(self._weights(q, k, bias)[1], _per_head(v, q), bias) for q, k, v, bias in problems]
        return self._join(torch, parts)

    def leaking(self, torch: Torch, *tensors: Tensor) -> Tensor | None:
        """Most kernels add the mask to the scores, and multiply the masked values by zero."""
        if self.caches or (tensors[1].sum() + tensors[2].sum()).isfinite():
            return None
        parts = []
        for q, k, v, bias in self._problems(torch, *tensors):
            scores = q * self.factor @ _per_head(k, q).mT
            parts.append((scores if bias is None else scores + bias).softmax(-1) @ _per_head(v, q))
        return self._join(torch, parts)

    def kernel_error(self, torch: Torch, noise: Noise, y: Tensor, *tensors: Tensor) -> Tensor:
        """Scores, a scaled q and the probabilities may each be rounded; this carries that to the output."""
        parts, rounding = [], max(noise.store, noise.operand, 2 * noise.factor)
        for q, k, v, bias in self._problems(torch, *tensors):
            scores, weights = self._weights(q, k, bias)
            k, v = (_per_head(x.nan_to_num(0, 0, 0), q) for x in (k, v))
            typical = q.square() * (self.factor**2 / 2) @ k.square().mT  # of the terms of each score
            if bias is not None:  # a bias this large absorbs a whole row of scores, and their roundings with them
                top = bias.amax(-1, keepdim=True)
                scores = scores - top.where((top < _ABSORBING) & (top > -math.inf), 0)
                typical.masked_fill_(bias == -math.inf, 0)
            per_square, squared = 2 * rounding**2 + noise.of_sum(q.shape[-1]) ** 2, weights.square()
            if 2 * float(typical.max()) * q.shape[-1] * per_square > _SMALL_SCORE_ERROR**2:
                moved = _far_moved(scores, ((scores.square() + typical) * per_square).sqrt()) / per_square
            else:
                moved = (weights * scores).nan_to_num_(0, 0, 0).square_().addcmul_(squared, typical)
            out, v_squared = weights @ v, v.square()
            # An error e in score j moves the output by e * p_j * (v_j - out).
            of_scores = moved @ v_squared - 2 * out * (moved @ v) + out.square() * moved.sum(-1, keepdim=True)
            of_sums = (squared @ v_squared + out.square()) * (rounding**2 + noise.of_sum(k.shape[-2]) ** 2)
            parts.append((of_scores.clamp(min=0) * per_square + of_sums).sqrt())
        return self._join(torch, parts)

    def recomputing_error(self, torch: Torch, noise: Noise, *tensors: Tensor) -> Tensor:
        """A fused kernel divides by the total of its forward pass, so the errors of its new scores do not cancel."""
        parts = []
        for q, k, v, bias in self._problems(torch, *tensors):
            weights = self._weights(q, k, bias)[1]
            sizes = (weights * (q * self.factor @ _per_head(k, q).mT)).nan_to_num_(0, 0, 0).norm(dim=-1, keepdim=True)
            parts.append(sizes.expand(*sizes.shape[:-1], v.shape[-1]) * noise.of_sum(q.shape[-1]))
        return self._join(torch, parts)[..., :1]

    def cancelling_terms(self, weighted: Tensor, q: Tensor, k: Tensor, *_: Tensor) -> Outputs:
        # They are two sums over a head, rounded at each step. They reach q through the keys, and k through q.
        terms = weighted.norm(dim=-1, keepdim=True) * (self.factor * math.sqrt(weighted.shape[-1] / 4))
        return terms * k.square().mean().sqrt(), (terms * q).square().mean().sqrt()

    def mistakes(self, q: TensorType, k: TensorType, *_: TensorType) -> Iterator[Mistake]:
        heads, size = fixed(q.shape[1], "q", "the head count"), fixed(q.shape[-1], "q", "the head size")
        for scale in dict.fromkeys((1.0, size**-0.5, 1 / size, (heads * size) ** -0.5)):
            if not math.isclose(scale, self.factor, rel_tol=1e-3):
                yield self.with_attributes("scale", f"scale {scale:.3g} instead of {self.factor:.3g}", scale=scale)
        yield self.with_attributes("scale", "every score 0, so that attention is uniform", scale=0.0)

        def tiled(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Problem:
            order = [head % k.shape[-3] for head in range(heads)]
            return q, k[..., order, :, :], v[..., order, :, :], bias

        def shortening(says: str, short: Shorten) -> Mistake:
            return self._altered("precision", says, lambda q, k, v, bias: (short(q), short(k), short(v), bias))

        yield self._altered("head order", "kv heads tiled: head h reads kv head h % Hk", tiled)
        if q.dtype is F32:
            yield from short_formats(shortening)
        if q == k:
            yield self.with_operands("operands", "q and k swapped", lambda q, k, *rest: (k, q, *rest))

    def _altered(self, kind: str, says: str, change: Callable[..., Problem]) -> Mistake:
        def compute(torch: Torch, *tensors: Tensor) -> Tensor:
            return self._solve(torch, (change(*problem) for problem in self._problems(torch, *tensors)))

        return Mistake(kind, says, compute)

    def _mask_mistakes(self, causal: bool) -> Iterator[Mistake]:
        def early(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Problem:
            return q, k, v, bias[..., [0, *range(bias.shape[-1] - 1)]]

        yield self.with_attributes("mask", "no causal mask" if causal else "a causal mask", causal=not causal)
        if causal:
            yield self._altered("mask", "the causal mask off by one: each token sees the next", early)


def _far_moved(scores: Tensor, errors: Tensor) -> Tensor:
    """The squared change of each probability. An error e in its score multiplies it by exp(e), and not 1 + e."""
    # Its gap to the largest score also has that score's error. Without that, this is the log of expm1(2 * e) / 2.
    of_gap = errors.hypot(errors.gather(-1, scores.argmax(-1, keepdim=True)))
    factors = 2 * of_gap + (-(-2 * errors).expm1() / 2).log()
    return (2 * (scores.log_softmax(-1) + factors).clamp(max=0)).exp().nan_to_num_(0, 0, 0)


def _mixed(weights: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    """`weights @ v`, where a NaN or an infinity in `v` reaches only the queries that see it."""
    if bias is None or v.sum().isfinite():
        return weights @ v
    seen = (bias >= _MASKING).expand(weights.shape).to(v.dtype)
    return (weights @ v).where(seen @ (~v.isfinite()).to(v.dtype) > 0, weights @ v.nan_to_num(0, 0, 0))


def _per_head(kv: Tensor, q: Tensor) -> Tensor:
    group = q.shape[-3] // kv.shape[-3]
    return kv if group == 1 else kv.repeat_interleave(group, -3)


def _row_blocks(torch: Torch, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool) -> Iterator[Problem]:
    """The problem in blocks of queries, so that long sequences fit in memory."""
    queries, keys = q.shape[-2], k.shape[-2]
    step = max(1, _SCORES_AT_ONCE // (q.shape[:-2].numel() * keys))
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        block = None if bias is None else bias.expand(*bias.shape[:-2], queries, keys)[..., rows, :]
        if causal:
            future = torch.arange(keys) > torch.arange(queries)[rows, None]
            block = torch.where(future, -math.inf, q.new_zeros(()) if block is None else block)
        yield q[..., rows, :], k, v, block


class Attention(Attending):
    """Attention of `q` `[T, H, D]` over `k` and `v` `[T, Hk, D]`, for sequences packed end to end.

    `seq_len` `[B]` holds their lengths, and `scale` defaults to `1 / sqrt(D)`. Head h reads kv head `h // (H / Hk)`.
    """

    name, operands = "attention", ("q", "k", "v", "seq_len")
    causal: Flag = False
    cases = (
        Case("[n, 2, 16]", "[n, 2, 16]", "[n, 2, 16]", "int32[b]"),
        Case("[n, 6, 16]", "[n, 2, 16]", "[n, 2, 16]", "int32[b]", causal=True),
        Case("[n, 2, 5]", "[n, 1, 5]", "[n, 1, 3]", "int64[b]", scale=1),
        Case("[300, 2, 32]", "[300, 2, 32]", "[300, 2, 32]", "int32[2]", causal=True),
        Rejects("[n, 3, 8]", "[n, 2, 8]", "[n, 2, 8]", "int32[b]", error="do not divide"),
        Rejects("[n, 16]", "[n, 16]", "[n, 16]", "int32[b]", error="[T, H, D]"),
    )

    def infer(self, q: TensorType, k: TensorType, v: TensorType, seq_len: TensorType) -> TensorType:
        expect_float(q=q, k=k, v=v)
        expect_index(seq_len=seq_len)
        expect_layout("q", q, "T", "H", "D")
        expect_layout("k", k, "T", "Hk", "D")
        expect_layout("seq_len", seq_len, "B")
        self._check_heads(q, k, "k", 1)
        expect_shape("k", k, (q.shape[0], *k.shape[1:]), "the tokens of q")
        expect_shape("v", v, (*k.shape[:2], *v.shape[-1:]), "k")
        return q.with_axis(2, v.shape[2])

    def _problems(self, torch: Torch, q: Tensor, k: Tensor, v: Tensor, seq_len: Tensor) -> Iterator[Problem]:
        lengths = seq_len.tolist()
        message = f"the lengths {lengths} must be positive and add up to the {len(q)} tokens"
        expect(sum(lengths) == len(q) and min(lengths) > 0, "seq_len", message)
        for sequence in zip(*(torch.split(x.transpose(0, 1), lengths, 1) for x in (q, k, v)), strict=True):
            yield from _row_blocks(torch, sequence[0], sequence[1], sequence[2], None, self.causal)

    def roles(self, q: TensorType, *_: TensorType) -> Mapping[int, Role]:
        return {0: self._level(q), 1: self._level(q), 3: Lengths(q.shape[0])}

    def mistakes(self, *types: TensorType) -> Iterator[Mistake]:
        yield from (*super().mistakes(*types), *self._mask_mistakes(self.causal))
        says = "the packed sequences attend to one another"
        yield self.with_operands("sequences", says, lambda q, k, v, lengths: (q, k, v, lengths.sum()[None]))

    def divisions(self, q: TensorType, k: TensorType, v: TensorType, seq_len: TensorType) -> Iterator[Division]:
        yield Division((1, head_axis(k, 1), head_axis(v, 1), None), (1,))


class Sdpa(Attending):
    """torch's scaled_dot_product_attention on `[B, H, S, D]`, fewer kv heads included.

    `mask` is bool (true keeps) or is added to the scores. `causal` counts from the top left and may go with a mask.
    A fully masked row gives zeros.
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
        return _row_blocks(torch, q, k, v, mask, self.causal)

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
        yield Division((1, head_axis(k, 1), head_axis(v, 1), *(aligned(x.shape, 3) for x in mask)), (1,))
        yield Division((0, 0, 0, *(aligned(x.shape, 4) for x in mask)), (0,))
