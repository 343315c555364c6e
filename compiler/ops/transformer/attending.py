"""What all kinds of attention share: the meaning, the yardstick and the known mistakes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...dtypes import F32
from ...values import TensorType
from ..contract.attributes import CountLimit, Float, FloatLimit
from ..contract.checks import expect, expect_float, expect_shape, fixed
from ..contract.mistakes import Mistake
from ..contract.op import Op
from ..contract.roles import Between, Level
from ..contract.tensors import Noise, Outputs, Tensor, Torch
from ..products import Shorten, short_formats

SCORE_DEVIATION = 2.0
"""Sample data aims at scores with this spread, at which softmax is neither flat nor saturated."""
SINKS = Between(0, 2 * SCORE_DEVIATION)
"""Sinks of this size take a part of the total that is neither all nor nothing."""
_ABSORBING = -1e20
_MASKING = -9000
"""A bias below this is a mask, which hides a NaN or an infinity."""
_SMALL_SCORE_ERROR = 0.25
_SCORES_AT_ONCE = 1 << 23
_MANY_SCORES, _ORDINARY, _LARGEST_NARROW_SCORE = 1 << 16, 1e10, 300


class Problem(NamedTuple):
    """Queries `[..., H, S, D]`, and keys and values `[..., Hk, L, D]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    """A term to add to the scores."""
    sinks: Tensor | None = None
    """One more score for each head, whose value is zero."""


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

    @property
    def hides_future(self) -> bool:
        """A query sees no later key."""
        return True

    @property
    def key_window(self) -> int | None:
        """The number of keys that a query sees at most, its own included."""
        return None

    @property
    def score_cap(self) -> float | None:
        return None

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

    def _sequences(self, *torch_and_tensors: Any, **_: Any) -> Iterator[Problem]:
        """Each sequence, with no mask. Its queries belong to its last keys."""
        raise NotImplementedError

    def _problems(self, torch: Torch, /, *tensors: Any, **_: Any) -> Iterator[Problem]:
        for sequence in self._sequences(torch, *tensors):
            yield from self._masked(torch, sequence)

    def _masked(self, torch: Torch, sequence: Problem) -> Iterator[Problem]:
        prefix = sequence.k.shape[-2] - sequence.q.shape[-2]
        return row_blocks(torch, sequence, self.hides_future and sequence.q.shape[-2] > 1, self.key_window, prefix)

    def _join(self, torch: Torch, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, -2).transpose(0, 1)

    def _products(self, p: Problem) -> Tensor:
        return p.q * self.factor @ _per_head(p.k, p.q).mT

    def _capped(self, products: Tensor) -> Tensor:
        return products if self.score_cap is None else (products / self.score_cap).tanh() * self.score_cap

    def _weights(self, p: Problem) -> tuple[Tensor, Tensor]:
        """The scores and the probabilities. A sink is their last column."""
        scores = self._capped(self._products(p))
        if p.bias is not None:
            scores = scores + p.bias
            if not (p.k.sum() + p.q.sum()).isfinite():
                scores = scores.masked_fill((p.bias < _MASKING) & ~scores.isfinite(), -math.inf)
        scores = _with_sinks(scores, p.sinks)
        if p.bias is None or not (blind := (p.bias == -math.inf).all(-1, keepdim=True)).any():
            return scores, scores.softmax(-1)
        return scores, scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)  # no NaN in the gradient either

    def compute(self, torch: Torch, *tensors: Tensor) -> Tensor:
        return self._solve(torch, self._problems(torch, *tensors))

    def _solve(self, torch: Torch, problems: Iterator[Problem]) -> Tensor:
        parts = [_mixed(self._weights(p)[1][..., : p.k.shape[-2]], _per_head(p.v, p.q), p.bias) for p in problems]
        return self._join(torch, parts)

    def leaking(self, torch: Torch, *tensors: Tensor) -> Tensor | None:
        """Most kernels add the mask to the scores, and multiply the masked values by zero."""
        if self.caches:
            masked = (p for p in self._problems(torch, *tensors) if p.bias is not None)
            if all((p.k.sum() + p.v.sum()).isfinite() for p in masked):
                return None
        elif (tensors[1].sum() + tensors[2].sum()).isfinite():
            return None
        parts = []
        for p in self._problems(torch, *tensors):
            scores = self._capped(self._products(p))
            weights = _with_sinks(scores if p.bias is None else scores + p.bias, p.sinks).softmax(-1)
            parts.append(weights[..., : p.k.shape[-2]] @ _per_head(p.v, p.q))
        return self._join(torch, parts)

    def kernel_error(self, torch: Torch, noise: Noise, y: Tensor, *tensors: Tensor) -> Tensor:
        """Scores, a scaled q and the probabilities may each be rounded; this carries that to the output."""
        parts, rounding = [], max(noise.store, noise.operand, 2 * noise.factor)
        for p in self._problems(torch, *tensors):
            p = _in_precision(p, torch.float32 if self._fits_float32(p) else torch.float64)
            q, bias, (scores, weights) = p.q, p.bias, self._weights(p)
            k, v = (_per_head(x.nan_to_num(0, 0, 0), q) for x in (p.k, p.v))
            per_square, squared = 2 * rounding**2 + noise.of_sum(q.shape[-1]) ** 2, weights.square()
            typical = q.square() * (self.factor**2 / 2) @ k.square().mT  # of the terms of each score
            if (cap := self.score_cap) is not None:
                # The slope of the cap damps the error of a product. A tanh that is made of exp is off by a step of 1.
                products = self._products(p).nan_to_num_(0, 0, 0)
                typical = (typical + products.square()) * (1 - (products / cap).tanh().square()).square()
                typical += (cap * noise.step) ** 2 / (per_square or 1)
            if bias is not None:  # a bias this large absorbs a whole row of scores, and their roundings with them
                top = bias.amax(-1, keepdim=True)
                scores = scores - top.where((top < _ABSORBING) & (top > -math.inf), 0)
                typical.masked_fill_(bias == -math.inf, 0)
            if p.sinks is not None:
                typical, v = torch.nn.functional.pad(typical, (0, 1)), torch.nn.functional.pad(v, (0, 0, 0, 1))
            if 2 * float(typical.max()) * q.shape[-1] * per_square > _SMALL_SCORE_ERROR**2:
                moved = _far_moved(scores, ((scores.square() + typical) * per_square).sqrt()) / per_square
            else:
                moved = (weights * scores).nan_to_num_(0, 0, 0).square_().addcmul_(squared, typical)
            out, v_squared = weights @ v, v.square()
            # An error e in score j moves the output by e * p_j * (v_j - out).
            of_scores = moved @ v_squared - 2 * out * (moved @ v) + out.square() * moved.sum(-1, keepdim=True)
            of_sums = (squared @ v_squared + out.square()).double() * (rounding**2 + noise.of_sum(k.shape[-2]) ** 2)
            parts.append((of_scores.clamp(min=0).double() * per_square + of_sums).sqrt())
        return self._join(torch, parts)

    def _fits_float32(self, p: Problem) -> bool:
        """Whether it is large and has ordinary values. A yardstick needs few digits, but it sums many squares."""
        if p.q.shape[:-1].numel() * p.k.shape[-2] < _MANY_SCORES:
            return False
        q, k = (float(x.norm(dim=-1).max()) for x in (p.q, p.k))
        added = [float(x.nan_to_num(math.inf, math.inf, 0).abs().max()) for x in (p.bias, p.sinks) if x is not None]
        least, most = p.v.abs().aminmax()
        is_ordinary = q + k < _ORDINARY and 1 / _ORDINARY < least <= most < _ORDINARY
        return bool(is_ordinary) and abs(self.factor) * q * k + sum(added) < _LARGEST_NARROW_SCORE

    def recomputing_error(self, torch: Torch, noise: Noise, *tensors: Tensor) -> Tensor:
        """A fused kernel divides by the total of its forward pass, so the errors of its new scores do not cancel."""
        parts = []
        for p in self._problems(torch, *tensors):
            weights = self._weights(p)[1][..., : p.k.shape[-2]]
            sizes = (weights * self._capped(self._products(p))).nan_to_num_(0, 0, 0).norm(dim=-1, keepdim=True)
            parts.append(sizes.expand(*sizes.shape[:-1], p.v.shape[-1]) * noise.of_sum(p.q.shape[-1]))
        return self._join(torch, parts)[..., :1]

    def cancelling_terms(self, torch: Torch, weighted: Tensor, q: Tensor, *rest: Tensor) -> Outputs:
        # They are two sums over a head, rounded at each step. They reach q through the keys, and k through q.
        terms = weighted.norm(dim=-1, keepdim=True) * (self.factor * math.sqrt(weighted.shape[-1] / 4))
        # A key counts as much as the query attends to it, so padding and the unread rows of a cache do not count.
        keys = [
            self._weights(p)[1][..., : p.k.shape[-2]]
            @ _per_head(p.k.square().mean(-1, keepdim=True).nan_to_num_(0, 0, 0), p.q)
            for p in self._problems(torch, q, *rest)
        ]
        return terms * self._join(torch, keys).sqrt(), (terms * q).square().mean().sqrt()

    def mistakes(self, q: TensorType, k: TensorType, *_: TensorType) -> Iterator[Mistake]:
        heads, size = fixed(q.shape[1], "q", "the head count"), fixed(q.shape[-1], "q", "the head size")
        for scale in dict.fromkeys((1.0, size**-0.5, 1 / size, (heads * size) ** -0.5)):
            if not math.isclose(scale, self.factor, rel_tol=1e-3):
                yield self.with_attributes("scale", f"scale {scale:.3g} instead of {self.factor:.3g}", scale=scale)
        yield self.with_attributes("scale", "every score 0, so that attention is uniform", scale=0.0)

        def tiled(p: Problem) -> Problem:
            order = [head % p.k.shape[-3] for head in range(heads)]
            return p._replace(k=p.k[..., order, :, :], v=p.v[..., order, :, :])

        def shortening(says: str, short: Shorten) -> Mistake:
            return self._altered("precision", says, lambda p: p._replace(q=short(p.q), k=short(p.k), v=short(p.v)))

        yield self._altered("head order", "kv heads tiled: head h reads kv head h % Hk", tiled)
        if q.dtype is F32:
            yield from short_formats(shortening)
        if q == k:
            yield self.with_operands("operands", "q and k swapped", lambda q, k, *rest: (k, q, *rest))

    def _altered(self, kind: str, says: str, change: Callable[[Problem], Problem]) -> Mistake:
        def compute(torch: Torch, *tensors: Tensor) -> Tensor:
            return self._solve(torch, map(change, self._problems(torch, *tensors)))

        return Mistake(kind, says, compute)

    def _sees_next(self) -> Mistake:
        def early(p: Problem) -> Problem:
            return p if p.bias is None else p._replace(bias=p.bias[..., [0, *range(p.bias.shape[-1] - 1)]])

        return self._altered("mask", "the causal mask off by one: each token sees the next", early)

    def _mask_mistakes(self, causal: bool) -> Iterator[Mistake]:
        yield self.with_attributes("mask", "no causal mask" if causal else "a causal mask", causal=not causal)
        if causal:
            yield self._sees_next()


class Windowed(Attending):
    """Attention that may have a sliding window and a soft cap, and sinks as its last operand."""

    window: CountLimit = None
    softcap: FloatLimit = None

    @property
    def key_window(self) -> int | None:
        return self.window

    @property
    def score_cap(self) -> float | None:
        return self.softcap

    def is_plain(self, *operands: object) -> bool:
        """Whether a node with these operands has no window, no soft cap and no sinks."""
        return self.window is None and self.softcap is None and not self._has_sinks(len(operands))

    def _has_sinks(self, operands: int) -> bool:
        return "sinks?" in self.operands[:operands]

    def _check_sinks(self, q: TensorType, sinks: TensorType | None) -> None:
        expect_float(q=q, sinks=sinks)
        expect_shape("sinks", sinks, q.shape[1:2], "the heads of q")

    def mistakes(self, *types: TensorType) -> Iterator[Mistake]:
        yield from super().mistakes(*types)
        if self.window is not None:
            yield self.with_attributes("window", "the sliding window ignored", window=None)
            yield self.with_attributes("window", "the sliding window one key too long", window=self.window + 1)
            if self.window > 1:
                yield self.with_attributes("window", "the sliding window one key too short", window=self.window - 1)
        if self.softcap is not None:
            yield self.with_attributes("soft cap", "the soft cap left out", softcap=None)
            if self.factor:
                cap = self.softcap * abs(self.factor)
                yield self.with_attributes("soft cap", "the soft cap applied before the scale", softcap=cap)
        if self._has_sinks(len(types)):
            yield self.with_operands("sinks", "the sinks ignored", lambda *given: given[:-1])
            says = "the sinks multiplied by the scale"
            yield self.with_operands("sinks", says, lambda *given: (*given[:-1], given[-1] * self.factor))


def checked_lengths(seq_len: Tensor, tokens: int) -> list[int]:
    lengths: list[int] = seq_len.tolist()
    message = f"the lengths {lengths} must be positive and add up to the {tokens} tokens"
    expect(sum(lengths) == tokens and min(lengths) > 0, "seq_len", message)
    return lengths


def _in_precision(p: Problem, precision: Any) -> Problem:
    bias, sinks = (None if x is None else x.to(precision) for x in (p.bias, p.sinks))
    return Problem(p.q.to(precision), p.k.to(precision), p.v.to(precision), bias, sinks)


def _with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is None:
        return scores
    joined = scores.new_empty((*scores.shape[:-1], scores.shape[-1] + 1))
    joined[..., :-1], joined[..., -1] = scores, sinks[:, None]
    return joined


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


def row_blocks(torch: Torch, p: Problem, causal: bool, window: int | None = None, prefix: int = 0) -> Iterator[Problem]:
    """The problem in blocks of queries, so that long sequences fit in memory. `prefix` keys precede the first query."""
    queries, keys = p.q.shape[-2], p.k.shape[-2]
    step = max(1, _SCORES_AT_ONCE // (p.q.shape[:-2].numel() * keys))
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        block = None if p.bias is None else p.bias.expand(*p.bias.shape[:-2], queries, keys)[..., rows, :]
        if causal or window is not None:
            age = torch.arange(prefix, prefix + queries)[rows, None] - torch.arange(keys)
            hidden = ((age < 0) & causal) | (age >= min(window or keys + queries, keys + queries))
            block = torch.where(hidden, -math.inf, p.q.new_zeros(()) if block is None else block)
        yield p._replace(q=p.q[..., rows, :], bias=block)
