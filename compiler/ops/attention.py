"""Attention over packed, padded and paged sequences, and the write to a paged cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ..dtypes import BOOL, I64
from ..ir import TensorType, Value
from .attributes import Flag, Float
from .base import (
    Noise,
    Op,
    Tensor,
    Torch,
    broadcast,
    expect,
    expect_float,
    expect_index,
    expect_layout,
    expect_shape,
    fixed,
)
from .cases import Case, Rejects
from .creation import Arange
from .elementwise import Add, Mul, Where
from .logic import Equal, Greater
from .mistakes import Mistake
from .movement import Expand
from .products import Matmul
from .reductions import Max, Softmax
from .roles import BlockTable, ContextLengths, Lengths, Level, Mask, Role, Slots

if TYPE_CHECKING:
    from ..builder import Builder

SCORE_DEVIATION = 2.0
"""Sample data aims at scores with this spread, at which softmax is neither flat nor saturated."""
_ABSORBING = -1e20
_SMALL_SCORE_ERROR = 0.25
_SCORES_AT_ONCE = 1 << 23

# Queries [..., H, S, D], keys and values [..., Hk, L, D], and a term to add to the scores or None.
_Problem = tuple[Tensor, Tensor, Tensor, Tensor]


class _Attending(Op):
    """`softmax(scale * q @ k.T) @ v`, where head h reads kv head `h // (H / Hk)`. Subclasses supply the layout."""

    scale: Float | None = None
    dial = "scale"

    @property
    def factor(self) -> float:
        """The resolved scale."""
        assert self.scale is not None
        return self.scale

    def resolve(self, q: TensorType, *_: TensorType) -> Op:
        expect(q.rank, "q", "q must not be a scalar")
        size = fixed(q.shape[-1], "q", "the head size")
        expect(self.scale is None or math.isfinite(self.scale), "scale", "scale must be finite")
        return self.but(scale=size**-0.5 if self.scale is None else self.scale)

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

    def _problems(self, *torch_and_tensors: Any, **_: Any) -> Iterator[_Problem]:
        raise NotImplementedError

    def _join(self, torch: Torch, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, -2).transpose(0, 1)

    def _weights(self, q: Tensor, k: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        scores = q * self.factor @ _per_head(k, q).mT
        if bias is None:
            return scores, scores.softmax(-1)
        scores, blind = scores + bias, (bias == -math.inf).all(-1, keepdim=True)
        if not blind.any():
            return scores, scores.softmax(-1)
        return scores, scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)  # no NaN in the gradient either

    def compute(self, torch: Torch, *tensors: Tensor) -> Tensor:
        return self._solve(torch, self._problems(torch, *tensors))

    def _solve(self, torch: Torch, problems: Iterator[_Problem]) -> Tensor:
        return self._join(torch, [self._weights(q, k, bias)[1] @ _per_head(v, q) for q, k, v, bias in problems])

    def spread(self, torch: Torch, noise: Noise, y: Tensor, *tensors: Tensor) -> Tensor:
        """Scores, a scaled q and the probabilities may each be rounded; this carries that to the output."""
        parts = []
        for q, k, v, bias in self._problems(torch, *tensors):
            scores, weights = self._weights(q, k, bias)
            if bias is not None:  # a bias this large absorbs a whole row of scores, and their roundings with them
                top = bias.amax(-1, keepdim=True)
                scores = scores - top.where((top < _ABSORBING) & (top > -math.inf), 0)
            v, size = _per_head(v, q), q.shape[-1]
            typical = q.square().sum(-1, keepdim=True) * _per_head(k, q).square().mean((-2, -1), keepdim=True)
            per_square = 2 * noise.store**2 + noise.of_sum(size) ** 2
            squared = weights.square()
            moved = (weights * scores).nan_to_num_(0, 0, 0).square_().addcmul_(squared, typical * self.factor**2 / 2)
            if float(typical.max()) * size * self.factor**2 * per_square > _SMALL_SCORE_ERROR**2:
                moved = _far_moved(scores, ((scores.square() + typical * self.factor**2 / 2) * per_square).sqrt())
                moved /= per_square
            out, v_squared = weights @ v, v.square()
            # An error e in score j moves the output by e * p_j * (v_j - out).
            of_scores = moved @ v_squared - 2 * out * (moved @ v) + out.square() * moved.sum(-1, keepdim=True)
            of_sums = (squared @ v_squared + out.square()) * (noise.store**2 + noise.of_sum(k.shape[-2]) ** 2)
            parts.append((of_scores.clamp(min=0) * per_square + of_sums).sqrt())
        return self._join(torch, parts)

    def mistakes(self, q: TensorType, k: TensorType, *_: TensorType) -> Iterator[Mistake]:
        heads, size = fixed(q.shape[1], "q", "the head count"), fixed(q.shape[-1], "q", "the head size")
        for scale in dict.fromkeys((1.0, size**-0.5, 1 / size, (heads * size) ** -0.5)):
            if not math.isclose(scale, self.factor, rel_tol=1e-3):
                yield self.with_attributes("scale", f"scale {scale:.3g} instead of {self.factor:.3g}", scale=scale)
        yield self.with_attributes("scale", "every score 0, so that attention is uniform", scale=0.0)

        def tiled(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> _Problem:
            order = [head % k.shape[-3] for head in range(heads)]
            return q, k[..., order, :, :], v[..., order, :, :], bias

        yield self._altered("head order", "kv heads tiled: head h reads kv head h % Hk", tiled)
        if q == k:
            yield self.with_operands("operands", "q and k swapped", lambda q, k, *rest: (k, q, *rest))

    def _altered(self, kind: str, says: str, change: Callable[..., _Problem]) -> Mistake:
        def compute(torch: Torch, *tensors: Tensor) -> Tensor:
            return self._solve(torch, (change(*problem) for problem in self._problems(torch, *tensors)))

        return Mistake(kind, says, compute)

    def _mask_mistakes(self, causal: bool) -> Iterator[Mistake]:
        def early(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> _Problem:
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


def _per_head(kv: Tensor, q: Tensor) -> Tensor:
    group = q.shape[-3] // kv.shape[-3]
    return kv if group == 1 else kv.repeat_interleave(group, -3)


def _row_blocks(torch: Torch, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, causal: bool) -> Iterator[_Problem]:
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


class Attention(_Attending):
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

    def _problems(self, torch: Torch, q: Tensor, k: Tensor, v: Tensor, seq_len: Tensor) -> Iterator[_Problem]:
        lengths = seq_len.tolist()
        message = f"the lengths {lengths} must be positive and add up to the {len(q)} tokens"
        expect(sum(lengths) == len(q) and min(lengths) > 0, "seq_len", message)
        for sequence in zip(*(x.transpose(0, 1).split(lengths, 1) for x in (q, k, v)), strict=True):
            yield from _row_blocks(torch, sequence[0], sequence[1], sequence[2], None, self.causal)

    def roles(self, q: TensorType, *_: TensorType) -> Mapping[int, Role]:
        return {0: self._level(q), 1: self._level(q), 3: Lengths(q.shape[0])}

    def mistakes(self, *types: TensorType) -> Iterator[Mistake]:
        yield from (*super().mistakes(*types), *self._mask_mistakes(self.causal))
        says = "the packed sequences attend to one another"
        yield self.with_operands("sequences", says, lambda q, k, v, lengths: (q, k, v, lengths.sum()[None]))


class Sdpa(_Attending):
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

    def _problems(self, torch: Torch, q: Tensor, k: Tensor, v: Tensor, mask: Tensor = None) -> Iterator[_Problem]:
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
            return self.but(causal=False).compute(torch, q, k, v, kept)

        yield from (*super().mistakes(*types), *self._mask_mistakes(self.causal))
        if len(types) == 4:
            yield self.with_operands("mask", "the mask ignored", lambda q, k, v, mask: (q, k, v))
            if types[3].dtype is BOOL:
                yield self.with_operands("mask", "the mask inverted", lambda q, k, v, mask: (q, k, v, ~mask))
        elif self.causal:
            yield Mistake("mask", "the causal mask counted from the bottom right", from_the_end)


def _check_caches(k_cache: TensorType, v_cache: TensorType) -> None:
    expect_layout("k_cache", k_cache, "blocks", "block_size", "Hk", "D")
    expect_shape("v_cache", v_cache, (*k_cache.shape[:3], *v_cache.shape[-1:]), "k_cache")


class CacheWrite(Op):
    """Both caches `[blocks, block_size, Hk, D]`, with token t of `k` and `v` in row `slots[t]`.

    A negative slot is skipped.
    """

    name, operands = "cache_write", ("k", "v", "k_cache", "v_cache", "slots")
    exact, caches = True, (2, 3)
    cases = (
        Case("[n, 2, 16]", "[n, 2, 16]", "state [3, 16, 2, 16]", "state [3, 16, 2, 16]", "int32[n]", outputs=0),
        Case("[n, 1, 3]", "[n, 1, 5]", "state [5, 4, 1, 3]", "state [5, 4, 1, 5]", "int64[n]", outputs=0),
        Case("[n, 1, 16]", "[n, 1, 16]", "[2, 16, 1, 16]", "[2, 16, 1, 16]", "int32[n]", outputs=2),
        Rejects("[n, 2, 8]", "[n, 2, 8]", "[3, 4, 1, 8]", "[3, 4, 1, 8]", "int32[n]", outputs=2, error="[n, 1, 8]"),
    )

    def infer(
        self, k: TensorType, v: TensorType, k_cache: TensorType, v_cache: TensorType, slots: TensorType
    ) -> tuple[TensorType, ...]:
        expect_float(k=k, v=v, k_cache=k_cache, v_cache=v_cache)
        expect_index(slots=slots)
        _check_caches(k_cache, v_cache)
        (tokens,) = expect_layout("slots", slots, "T")
        expect_shape("k", k, (tokens, *k_cache.shape[2:]), "slots and k_cache")
        expect_shape("v", v, (tokens, *v_cache.shape[2:]), "slots and v_cache")
        return k_cache, v_cache

    def compute(self, torch: Torch, k: Tensor, v: Tensor, k_cache: Any, v_cache: Any, slots: Tensor) -> Tensor:
        last = int(slots.max())
        expect(last < k_cache.capacity, "slots", f"slot {last} is beyond the {k_cache.capacity} rows of the cache")
        kept = slots >= 0
        return k_cache.write(slots[kept], k[kept]), v_cache.write(slots[kept], v[kept])

    def roles(self, k: TensorType, v: TensorType, k_cache: TensorType, *_: TensorType) -> Mapping[int, Role]:
        return {4: Slots(*k_cache.shape[:2])}

    def carried(self, output: int, count: int) -> tuple[int, ...]:
        return output, output + 2

    def mistakes(self, k: TensorType, v: TensorType, *_: TensorType) -> Iterator[Mistake]:
        def placed(says: str, place: Callable[[Tensor, int], Tensor]) -> Mistake:
            def compute(torch: Torch, k: Tensor, v: Tensor, k_cache: Any, v_cache: Any, slots: Tensor) -> Tensor:
                return self.compute(torch, k, v, k_cache, v_cache, place(slots, k_cache.capacity))

            return Mistake("slots", says, compute)

        yield placed("a negative slot written, at the end of the cache", lambda slots, rows: slots % rows)
        yield placed("each row written one slot late", lambda slots, rows: slots.where(slots < 0, (slots + 1) % rows))
        yield placed("the cache left as it was", lambda slots, rows: slots * 0 - 1)
        if k == v:
            yield self.with_operands("operands", "k and v swapped", lambda k, v, *rest: (v, k, *rest))


class PagedAttention(_Attending):
    """One query `[B, H, D]` for each sequence, over the first `context_lens[b]` rows of its `block_tables[b]`."""

    name, operands = "paged_attention", ("q", "k_cache", "v_cache", "block_tables", "context_lens")
    caches = (1, 2)
    cases = (
        Case("[b, 4, 16]", "state [12, 16, 2, 16]", "state [12, 16, 2, 16]", "int32[b, 3]", "int32[b]"),
        Case("[b, 2, 32]", "[24, 16, 2, 32]", "[24, 16, 2, 32]", "int64[b, n]", "int64[b]", scale=0.3),
        Case("[b, 2, 5]", "[9, 3, 1, 5]", "[9, 3, 1, 4]", "int32[b, 2]", "int32[b]"),
        Rejects("[b, 2, 8]", "[4, 4, 2, 8]", "[4, 4, 2, 8]", "int32[b, 2]", "int32[n]", error="must be [b]"),
    )

    def infer(
        self, q: TensorType, k_cache: TensorType, v_cache: TensorType, tables: TensorType, lengths: TensorType
    ) -> TensorType:
        expect_float(q=q, k_cache=k_cache, v_cache=v_cache)
        expect_index(block_tables=tables, context_lens=lengths)
        batch, _, _ = expect_layout("q", q, "B", "H", "D")
        _check_caches(k_cache, v_cache)
        self._check_heads(q, k_cache, "k_cache", 2)
        expect_shape("block_tables", tables, (batch, expect_layout("block_tables", tables, "B", "n")[1]), "q")
        expect_shape("context_lens", lengths, (batch,), "q")
        return q.with_axis(2, v_cache.shape[3])

    def _problems(
        self, torch: Torch, q: Tensor, k_cache: Any, v_cache: Any, tables: Tensor, lengths: Tensor
    ) -> Iterator[_Problem]:
        blocks, block_size = k_cache.shape[:2]
        for query, table, length in zip(q, tables.long(), lengths.tolist(), strict=True):
            limit = len(table) * block_size
            expect(0 < length <= limit, "context_lens", f"a context length must be from 1 to {limit}, not {length}")
            positions = torch.arange(length)
            used = table[positions // block_size]
            expect(used.min() >= 0 and used.max() < blocks, "block_tables", f"a block is outside 0 to {blocks - 1}")
            k, v = (cache.read(used * block_size + positions % block_size).to(q.dtype) for cache in (k_cache, v_cache))
            yield query[:, None], k.transpose(0, 1), v.transpose(0, 1), None

    def roles(self, q: TensorType, cache: TensorType, _: TensorType, tables: TensorType, *rest: Any) -> dict[int, Role]:
        limit = ContextLengths(tables.shape[1] * cache.shape[1])
        return {0: self._level(q), 1: self._level(q), 3: BlockTable(cache.shape[0]), 4: limit}

    def mistakes(self, *types: TensorType) -> Iterator[Mistake]:
        def short(q: Tensor, k: Any, v: Any, tables: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
            return q, k, v, tables, (lengths - 1).clamp(min=1)

        def whole_blocks(q: Tensor, k: Any, v: Any, tables: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
            return q, k, v, tables, lengths + -lengths % k.shape[1]

        def in_order(q: Tensor, k: Any, v: Any, tables: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
            return q, k, v, (tables[:, :1] + tables.new_tensor(range(tables.shape[1]))) % k.shape[0], lengths

        yield from super().mistakes(*types)
        yield self.with_operands("context", "the newest token left out of the context", short)
        yield self.with_operands("context", "the last block read to its end", whole_blocks)
        yield self.with_operands("context", "a sequence's blocks taken to be consecutive", in_order)
