"""A paged cache of one row for each token, which is both its key and its value, as in DeepSeek's MLA."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...values import TensorType, Value
from ..contract.attributes import Count
from ..contract.cases import Case, Rejects
from ..contract.checks import expect, expect_float, expect_index, expect_layout, expect_shape, fixed
from ..contract.division import Division, by_heads
from ..contract.mistakes import Mistake
from ..contract.op import Builder
from ..contract.tensors import Tensor, Torch
from .attending import Problem
from .paged import ExtendAttention, Paged, PagedAttention, RowWrite


def _check_cache(cache: TensorType) -> None:
    heads = expect_layout("cache", cache, "blocks", "block_size", "1", "D")[2]
    expect(heads == 1, "cache", f"a latent cache has one head, and this has {heads}")


class LatentWrite(RowWrite):
    """Writes token t of `x` `[T, 1, D]` to row `slots[t]` of `cache` `[blocks, block_size, 1, D]`.

    The result is the updated cache. A token with a negative slot is skipped.
    """

    name, operands = "latent_write", ("x", "cache", "slots")
    caches = overwritten = (1,)
    cases = (
        Case("[n, 1, 48]", "state [3, 16, 1, 48]", "int32[n]", outputs=0),
        Case("[n, 1, 5]", "[5, 4, 1, 5]", "int64[n]"),
        Rejects("[n, 2, 8]", "[3, 4, 2, 8]", "int32[n]", error="one head"),
    )

    def infer(self, x: TensorType, cache: TensorType, slots: TensorType) -> TensorType:
        expect_float(x=x, cache=cache)
        expect_index(slots=slots)
        _check_cache(cache)
        expect_shape("x", x, (*expect_layout("slots", slots, "T"), *cache.shape[2:]), "slots and cache")
        return cache


class LatentAttention(Paged):
    """Attention of `q` `[T, H, D]` over a paged latent cache, as in multi-head latent attention (MLA).

    Each row of the cache is a key. The first `value_size` columns of the row are the value. Without `seq_len`, each
    sequence has one query, as in `paged_attention`. With `seq_len`, the op works like `extend_attention`.
    """

    name, operands = "latent_attention", ("q", "cache", "block_tables", "context_lens", "seq_len?")
    caches = (1,)
    value_size: Count
    cases = (
        Case("[b, 4, 48]", "[9, 16, 1, 48]", "int32[b, 3]", "int32[b]", value_size=32),
        Case("[n, 4, 48]", "[9, 16, 1, 48]", "int32[b, 3]", "int32[b]", "int32[b]", value_size=32, scale=0.2),
        Rejects("[b, 2, 8]", "[4, 4, 1, 8]", "int32[b, 2]", "int32[b]", value_size=9, error="more than the 8"),
    )

    def infer(
        self, q: TensorType, cache: TensorType, tables: TensorType, lengths: TensorType, new: TensorType | None = None
    ) -> TensorType:
        expect_float(q=q, cache=cache)
        self._check_tables(q, tables, lengths, new)
        _check_cache(cache)
        self._check_heads(q, cache, "cache", 2)
        size = fixed(q.shape[2], "q", "the head size")
        expect(self.value_size <= size, "value_size", f"value_size {self.value_size} is more than the {size} columns")
        return q.with_axis(2, self.value_size)

    def _sequences(
        self, torch: Torch, q: Tensor, cache: Any, tables: Tensor, lengths: Tensor, seq_len: Tensor | None = None
    ) -> Iterator[Problem]:
        for own_q, rows in self._read(torch, q, (cache,), tables, lengths, seq_len):
            yield Problem(own_q, rows, rows[..., : self.value_size])

    def decompose(self, b: Builder, q: Value, cache: Value, *rest: Value) -> Value:
        """The result is cut to `value_size`, because cutting the cache would copy it."""
        op = (ExtendAttention if len(rest) == 3 else PagedAttention)(scale=self.scale)
        return b.narrow(b(op, q, cache, cache, *rest), 2, 0, self.value_size)

    def magnitude(self, q: float, cache: float, *_: float) -> float:
        return cache

    def mistakes(self, *types: TensorType) -> Iterator[Mistake]:
        size = self.value_size
        yield from super().mistakes(*types)
        if size != types[0].shape[2]:
            says = "the value taken from the last columns of a row"
            yield self._altered("latent", says, lambda p: p._replace(v=p.k[..., -size:]))
            says = "the columns after the value left out of the key"
            yield self._altered("latent", says, lambda p: p._replace(q=p.q[..., :size], k=p.v))

    def divisions(self, *types: TensorType) -> Iterator[Division]:
        yield by_heads((1, 2, *[None] * (len(types) - 2)), (1,), {1: 1})
