"""The write to a paged cache, and attention over one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ...values import TensorType
from ..contract.cases import Case, Rejects
from ..contract.checks import expect, expect_float, expect_index, expect_layout, expect_shape
from ..contract.division import Division, head_axis
from ..contract.mistakes import Mistake
from ..contract.op import Op
from ..contract.roles import BlockTable, ContextLengths, Role, Slots
from ..contract.tensors import Tensor, Torch
from .attention import Attending, Problem


def _check_caches(k_cache: TensorType, v_cache: TensorType) -> None:
    expect_layout("k_cache", k_cache, "blocks", "block_size", "Hk", "D")
    expect_shape("v_cache", v_cache, (*k_cache.shape[:3], *v_cache.shape[-1:]), "k_cache")


class CacheWrite(Op):
    """Both caches `[blocks, block_size, Hk, D]`, with token t of `k` and `v` in row `slots[t]`.

    A negative slot is skipped.
    """

    name, operands = "cache_write", ("k", "v", "k_cache", "v_cache", "slots")
    exact, never_gathers = True, True
    caches = overwritten = (2, 3)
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

    def compute(self, torch: Torch, k: Tensor, v: Tensor, k_cache: Any, v_cache: Any, slots: Tensor) -> tuple[Any, Any]:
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
            def compute(
                torch: Torch, k: Tensor, v: Tensor, k_cache: Any, v_cache: Any, slots: Tensor
            ) -> tuple[Any, Any]:
                return self.compute(torch, k, v, k_cache, v_cache, place(slots, k_cache.capacity))

            return Mistake("slots", says, compute)

        yield placed("a negative slot written, at the end of the cache", lambda slots, rows: slots % rows)
        yield placed("each row written one slot late", lambda slots, rows: slots.where(slots < 0, (slots + 1) % rows))
        yield placed("the cache left as it was", lambda slots, rows: slots * 0 - 1)
        if k == v:
            yield self.with_operands("operands", "k and v swapped", lambda k, v, *rest: (v, k, *rest))

    def divisions(self, *_: TensorType) -> Iterator[Division]:
        yield Division((1, 1, 2, 2, None), (2, 2))


class PagedAttention(Attending):
    """One query `[B, H, D]` for each sequence, over the first `context_lens[b]` rows of its `block_tables[b]`."""

    name, operands = "paged_attention", ("q", "k_cache", "v_cache", "block_tables", "context_lens")
    caches, gradient_cancels = (1, 2), False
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
    ) -> Iterator[Problem]:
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

    def divisions(self, q: TensorType, k_cache: TensorType, v_cache: TensorType, *_: TensorType) -> Iterator[Division]:
        yield Division((1, head_axis(k_cache, 2), head_axis(v_cache, 2), None, None), (1,))
