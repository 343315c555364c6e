"""The write to a paged cache, and attention over one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ...dims import Size
from ...dtypes import I8, I64
from ...values import Guard, TensorType, Value
from ..contract.cases import Case, Rejects
from ..contract.checks import (
    at_least,
    expect,
    expect_float,
    expect_index,
    expect_layout,
    expect_one_dtype,
    expect_shape,
)
from ..contract.division import Division, by_heads
from ..contract.mistakes import Mistake
from ..contract.op import Builder, Op
from ..contract.roles import BlockTable, Codes, ContextLengths, Lengths, Role, Slots
from ..contract.tensors import Tensor, Torch, as_argument
from ..creation import Arange
from ..elementwise.arithmetic import Add, Sub
from ..elementwise.logic import GreaterEqual
from ..indexing import Gather
from ..reductions import Cumsum, Sum
from .attending import SINKS, Attending, Problem, Windowed, checked_lengths


def check_caches(k_cache: TensorType, v_cache: TensorType) -> None:
    expect_layout("k_cache", k_cache, "blocks", "block_size", "Hk", "D")
    expect_shape("v_cache", v_cache, (*k_cache.shape[:3], *v_cache.shape[-1:]), "k_cache")


class RowWrite(Op):
    """Writes a row for each token to each of its caches. The operands are the rows, the caches, and the slots."""

    exact, never_gathers = True, True

    def compute(self, torch: Torch, *operands: Any) -> Any:
        slots, capacity = operands[-1], operands[-2].capacity
        last, kept = int(slots.max()), slots >= 0
        expect(last < capacity, "slots", f"slot {last} is beyond the {capacity} rows of the cache")
        return as_argument([operands[at].write(slots[kept], operands[i][kept]) for i, at in enumerate(self.caches)])

    def roles(self, *types: TensorType) -> Mapping[int, Role]:
        blocks, block_size = types[-2].shape[:2]
        return {len(types) - 1: Slots(blocks, block_size)}

    def carried(self, output: int, count: int) -> tuple[int, ...]:
        return output, self.caches[output]

    def mistakes(self, *_: TensorType) -> Iterator[Mistake]:
        def placed(says: str, place: Callable[[Tensor, int], Tensor]) -> Mistake:
            return self.with_operands("slots", says, lambda *given: (*given[:-1], place(given[-1], given[-2].capacity)))

        yield placed("a negative slot written, at the end of the cache", lambda slots, rows: slots % rows)
        yield placed("each row written one slot late", lambda slots, rows: slots.where(slots < 0, (slots + 1) % rows))
        yield placed("the cache left as it was", lambda slots, rows: slots * 0 - 1)


class CacheWrite(RowWrite):
    """Writes token t of `k` and `v` to row `slots[t]` of the paged KV caches, and returns both caches.

    Each cache is `[blocks, block_size, Hk, D]`. A token with a negative slot is skipped. `k`, `v` and the caches have
    the same dtype: a float dtype, or int8 for `int8_attention`.
    """

    name, operands = "cache_write", ("k", "v", "k_cache", "v_cache", "slots")
    caches = overwritten = (2, 3)
    cases = (
        Case("[n, 2, 16]", "[n, 2, 16]", "state [3, 16, 2, 16]", "state [3, 16, 2, 16]", "int32[n]", outputs=0),
        Case("[n, 1, 3]", "[n, 1, 5]", "state [5, 4, 1, 3]", "state [5, 4, 1, 5]", "int64[n]", outputs=0),
        Case("[n, 1, 16]", "[n, 1, 16]", "[2, 16, 1, 16]", "[2, 16, 1, 16]", "int32[n]", outputs=2),
        Case(*["int8[n, 2, 32]"] * 2, *["state int8[3, 16, 2, 32]"] * 2, "int32[n]", outputs=0),
        Rejects("[n, 2, 8]", "[n, 2, 8]", "[3, 4, 1, 8]", "[3, 4, 1, 8]", "int32[n]", outputs=2, error="[n, 1, 8]"),
    )

    def infer(
        self, k: TensorType, v: TensorType, k_cache: TensorType, v_cache: TensorType, slots: TensorType
    ) -> tuple[TensorType, ...]:
        expect(k.dtype.is_float or k.dtype is I8, "k", f"k must be a float or int8 tensor, and is {k}; add a cast")
        expect_one_dtype(k=k, v=v, k_cache=k_cache, v_cache=v_cache)
        expect_index(slots=slots)
        check_caches(k_cache, v_cache)
        (tokens,) = expect_layout("slots", slots, "T")
        expect_shape("k", k, (tokens, *k_cache.shape[2:]), "slots and k_cache")
        expect_shape("v", v, (tokens, *v_cache.shape[2:]), "slots and v_cache")
        return k_cache, v_cache

    def roles(self, *types: TensorType) -> Mapping[int, Role]:
        return {**super().roles(*types), **dict.fromkeys(range(4) if types[0].dtype is I8 else (), Codes(-128, 127))}

    def mistakes(self, *types: TensorType) -> Iterator[Mistake]:
        yield from super().mistakes(*types)
        if types[0] == types[1]:
            yield self.with_operands("operands", "k and v swapped", lambda k, v, *rest: (v, k, *rest))

    def divisions(self, k: TensorType, v: TensorType, *_: TensorType) -> Iterator[Division]:
        heads = dict.fromkeys((0, 2, 5), k.shape[1]) | dict.fromkeys((1, 3, 6), v.shape[1])
        yield by_heads((1, 1, 2, 2, None), (2, 2), heads)


class Paged(Attending):
    """Attention over caches. The operands are q, the caches, block_tables, context_lens, and then others."""

    def _check_tables(self, q: TensorType, tables: TensorType, lengths: TensorType, seq_len: TensorType | None) -> None:
        expect_index(block_tables=tables, context_lens=lengths)
        if seq_len is None:
            batch, source = expect_layout("q", q, "B", "H", "D")[0], "q"
        else:
            expect_index(seq_len=seq_len)
            expect_layout("q", q, "T", "H", "D")
            batch, source = expect_layout("seq_len", seq_len, "B")[0], "seq_len"
        expect_shape("block_tables", tables, (batch, expect_layout("block_tables", tables, "B", "n")[1]), source)
        expect_shape("context_lens", lengths, (batch,), source)

    def guards(self, *types: TensorType) -> Iterator[Guard]:
        if self._is_chunked(len(types)):
            tokens, rows = types[0].shape[0], types[self.caches[-1] + 1].numel * types[1].shape[1]
            message = f"the {tokens} new tokens must fit in the {rows} rows that block_tables names"
            yield from at_least(rows, tokens, "block_tables", message)

    def _read(
        self, torch: Torch, q: Tensor, caches: Sequence[Any], tables: Tensor, lengths: Tensor, seq_len: Tensor | None
    ) -> Iterator[list[Tensor]]:
        """For each sequence, its queries and its rows of each cache, with the heads first."""
        blocks, block_size = caches[0].shape[:2]
        counts = [1] * len(q) if seq_len is None else checked_lengths(seq_len, len(q))
        for queries, table, length in zip(torch.split(q, counts), tables.long(), lengths.tolist(), strict=True):
            least, limit = len(queries), len(table) * block_size
            message = f"a context length counts the new tokens, so it must be from {least} to {limit}, not {length}"
            expect(least <= length <= limit, "context_lens", message)
            positions = torch.arange(length)
            used = table[positions // block_size]
            expect(used.min() >= 0 and used.max() < blocks, "block_tables", f"a block is outside 0 to {blocks - 1}")
            rows = (cache.read(used * block_size + positions % block_size).to(q.dtype) for cache in caches)
            yield [x.transpose(0, 1) for x in (queries, *rows)]

    @property
    def _seq_len_at(self) -> int:
        """The position of seq_len, which is past the operands if the op has none."""
        return [*(name.rstrip("?") for name in self.operands), "seq_len"].index("seq_len")

    def _is_chunked(self, operands: int) -> bool:
        """Whether a node with that many operands has seq_len."""
        return self._seq_len_at < operands

    def roles(self, *types: TensorType) -> Mapping[int, Role]:
        q, at, (blocks, block_size) = types[0], self.caches[-1] + 1, types[1].shape[:2]
        tables = (BlockTable(blocks, block_size), ContextLengths(types[at].shape[1] * block_size))
        named = {"seq_len": Lengths(q.shape[0]), "sinks": SINKS}
        rest = {place: role for place, name in enumerate(self.operands) if (role := named.get(name.rstrip("?")))}
        return {0: self._level(q), 1: self._level(q), **dict(enumerate(tables, at)), **rest}

    def mistakes(self, *types: TensorType) -> Iterator[Mistake]:
        at, chunked = self.caches[-1] + 1, self._is_chunked(len(types))

        def with_lengths(says: str, change: Callable[[Tensor, Tensor, int], Tensor]) -> Mistake:
            def operands(*given: Tensor) -> tuple[Tensor, ...]:
                lengths, block_size = given[at + 1], given[1].shape[1]
                new = given[self._seq_len_at] if chunked else lengths * 0 + 1
                changed = change(lengths, new, block_size).maximum(new).clamp(max=given[at].shape[1] * block_size)
                return *given[: at + 1], changed, *given[at + 2 :]

            return self.with_operands("context", says, operands)

        def in_order(*given: Tensor) -> tuple[Tensor, ...]:
            tables = given[at][:, :1] + given[at].new_tensor(range(given[at].shape[1]))
            return *given[:at], tables % given[1].shape[0], *given[at + 1 :]

        def alone(torch: Torch, *tensors: Tensor) -> Tensor:
            own = (
                p._replace(k=p.k[:, -p.q.shape[1] :], v=p.v[:, -p.q.shape[1] :])
                for p in self._sequences(torch, *tensors)
            )
            return self._solve(torch, (block for sequence in own for block in self._masked(torch, sequence)))

        yield from super().mistakes(*types)
        yield with_lengths("the newest token left out of the context", lambda lengths, new, size: lengths - 1)
        yield with_lengths("the last block read to its end", lambda lengths, new, size: lengths + -lengths % size)
        yield self.with_operands("context", "a sequence's blocks taken to be consecutive", in_order)
        if chunked:
            yield Mistake("context", "the cached prefix ignored: the new tokens see only one another", alone)
            yield with_lengths("the causal mask counted from the top left", lambda lengths, new, size: new)
            yield with_lengths("the new tokens added to context_lens again", lambda lengths, new, size: lengths + new)
            yield self._altered("mask", "no mask on the new tokens", lambda p: p._replace(bias=None))
            yield self._sees_next()


class _TwoCaches(Paged, Windowed):
    caches = (1, 2)

    def infer(self, q: TensorType, k_cache: TensorType, v_cache: TensorType, *rest: TensorType) -> TensorType:
        named = dict(zip(self.operands[3:], rest, strict=False))
        expect_float(q=q, k_cache=k_cache, v_cache=v_cache)
        self._check_tables(q, rest[0], rest[1], named.get("seq_len"))
        check_caches(k_cache, v_cache)
        self._check_heads(q, k_cache, "k_cache", 2)
        self._check_sinks(q, named.get("sinks?"))
        return q.with_axis(2, v_cache.shape[3])

    def _sequences(self, torch: Torch, q: Tensor, k_cache: Any, v_cache: Any, *rest: Tensor) -> Iterator[Problem]:
        named = dict(zip(self.operands[3:], rest, strict=False))
        for own_q, k, v in self._read(torch, q, (k_cache, v_cache), rest[0], rest[1], named.get("seq_len")):
            yield Problem(own_q, k, v, sinks=named.get("sinks?"))

    def divisions(self, *types: TensorType) -> Iterator[Division]:
        rest = (0 if name == "sinks?" else None for name in self.operands[3 : len(types)])
        yield by_heads((1, 2, 2, *rest), (1,), {1: types[1].shape[2], 2: types[2].shape[2]})


class PagedAttention(_TwoCaches):
    """Decode attention over the paged KV caches. `q` `[B, H, D]` has one query for each sequence.

    Sequence b reads the first `context_lens[b]` rows of the blocks in `block_tables[b]`. The query belongs to the last
    of those rows. `window`, `softcap` and `sinks` work as in `attention`.
    """

    name, operands = "paged_attention", ("q", "k_cache", "v_cache", "block_tables", "context_lens", "sinks?")
    cases = (
        Case("[b, 4, 16]", "state [12, 16, 2, 16]", "state [12, 16, 2, 16]", "int32[b, 3]", "int32[b]"),
        Case("[b, 2, 32]", "[24, 16, 2, 32]", "[24, 16, 2, 32]", "int64[b, n]", "int64[b]", scale=0.3),
        Case("[b, 2, 5]", "[9, 3, 1, 5]", "[9, 3, 1, 4]", "int32[b, 2]", "int32[b]"),
        Case("[b, 4, 16]", *["[9, 16, 2, 16]"] * 2, "int32[b, 3]", "int32[b]", window=5),
        Case("[b, 4, 16]", *["[9, 16, 2, 16]"] * 2, "int32[b, 3]", "int32[b]", "weight [4]", window=20, softcap=3),
        Rejects("[b, 2, 8]", "[4, 4, 2, 8]", "[4, 4, 2, 8]", "int32[b, 2]", "int32[n]", error="must be [b]"),
        Rejects("[b, 2, 8]", *["[4, 4, 2, 8]"] * 2, "int32[b, 2]", "int32[b]", window=0, error="must be above 0"),
    )


class ExtendAttention(_TwoCaches):
    """Causal attention of several new tokens of each sequence over the paged KV caches, as in chunked prefill.

    `q` `[T, H, D]` holds the packed new tokens, and `seq_len` `[B]` counts them for each sequence. Their keys and
    values must already be in the caches, at the end of the `context_lens[b]` rows of sequence b. `window`, `softcap`
    and `sinks` work as in `attention`.
    """

    name = "extend_attention"
    operands = ("q", "k_cache", "v_cache", "block_tables", "context_lens", "seq_len", "sinks?")
    cases = (
        Case("[n, 4, 16]", *["[12, 16, 2, 16]"] * 2, "int32[b, 3]", "int32[b]", "int32[b]"),
        Case("[n, 2, 5]", "[9, 3, 1, 5]", "[9, 3, 1, 4]", "int64[b, n]", "int64[b]", "int64[b]", scale=0.3, window=4),
        Case("[n, 4, 16]", *["[9, 16, 2, 16]"] * 2, "int32[b, 3]", *["int32[b]"] * 2, "[4]", window=20, softcap=3),
        Rejects("[n, 2, 8]", *["[4, 4, 2, 8]"] * 2, "int32[n, 2]", "int32[n]", "int32[b]", error="must be [b, 2]"),
    )

    def decompose(self, b: Builder, q: Value, k_cache: Value, v_cache: Value, *rest: Value) -> Value:
        paged = PagedAttention(scale=self.scale, window=self.window, softcap=self.softcap)
        return b(paged, q, k_cache, v_cache, *per_token(b, q.shape[0], *rest[:3]), *rest[3:])


def per_token(b: Builder, tokens: Size, tables: Value, lengths: Value, seq_len: Value) -> tuple[Value, Value]:
    """A block table and a context length for each new token, as if it were a sequence of its own."""
    places, ends = b(Arange(stop=tokens, dtype=I64)), b(Cumsum(axis=0), b.cast(seq_len, I64))
    owners = b(Sum(axes=(1,)), b.cast(b(GreaterEqual(), b.reshape(places, tokens, 1), ends), I64))
    shifts = b(Add(), b(Sub(), b.cast(lengths, I64), ends), 1)
    return b(Gather(), tables, owners), b.cast(b(Add(), b(Gather(), shifts, owners), places), lengths.dtype)
