"""Attention over paged caches that hold int8."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ...dtypes import F32, I8, I64
from ...values import TensorType, Value
from ..contract.cases import Case, Rejects
from ..contract.checks import expect_float, expect_shape, fixed
from ..contract.division import Division, by_heads
from ..contract.mistakes import Mistake
from ..contract.op import Builder
from ..contract.roles import Role, Step
from ..contract.tensors import Tensor, Torch
from ..creation import Arange
from ..elementwise.arithmetic import Mul, Where
from ..elementwise.logic import Less
from ..indexing import Gather
from ..transformer.attending import Problem, Windowed
from ..transformer.paged import ExtendAttention, Paged, PagedAttention, check_caches
from .conventions import BYTES, OFFSETS
from .operands import expect_dtype
from .quantizers import Dequantize

_CACHES = ("int8[9, 16, 2, 16]",) * 2
_TABLES = ("int32[b, 3]", "int32[b]")
_STEPS = ("weight float32[2, 2, 16]", "weight int8[2, 2, 16]")


class Int8Attention(Paged, Windowed):
    """`paged_attention` over int8 KV caches. A stored value `c` stands for `(c - zero) * scale`.

    `scales` is float32 `[2, Hk, D]`, and `zeros` is int8 `[2, Hk, D]`. Index 0 is for the keys, and index 1 is for the
    values. With `seq_len`, the op works like `extend_attention`. `window` and `softcap` work as in `attention`.
    """

    name = "int8_attention"
    operands = ("q", "k_cache", "v_cache", "block_tables", "context_lens", "scales", "zeros", "seq_len?")
    caches, wide_operands, has_gradient = (1, 2), (5,), False
    cases = (
        Case("[b, 4, 16]", *["state int8[9, 16, 2, 16]"] * 2, *_TABLES, *_STEPS),
        Case("[n, 4, 16]", *_CACHES, *_TABLES, *_STEPS, "int32[b]", scale=0.3, window=20, softcap=3),
        Rejects("[b, 4, 16]", *["[9, 16, 2, 16]"] * 2, *_TABLES, *_STEPS, error="k_cache must be int8"),
        Rejects("[b, 4, 16]", *_CACHES, *_TABLES, "float32[2, 32]", _STEPS[1], error="must be [2, 2, 16]"),
    )

    def infer(self, q: TensorType, k_cache: TensorType, v_cache: TensorType, *rest: TensorType) -> TensorType:
        tables, lengths, scales, zeros, *seq_len = rest
        expect_float(q=q)
        expect_dtype(I8, k_cache=k_cache, v_cache=v_cache, zeros=zeros)
        expect_dtype(F32, scales=scales)
        self._check_tables(q, tables, lengths, seq_len[0] if seq_len else None)
        check_caches(k_cache, v_cache)
        _block_size(k_cache)
        expect_shape("v_cache", v_cache, k_cache.shape, "k_cache")
        self._check_heads(q, k_cache, "k_cache", 2)
        for name, type in (("scales", scales), ("zeros", zeros)):
            expect_shape(name, type, (2, *k_cache.shape[2:]), "the two caches")
        return q

    def _sequences(self, torch: Torch, q: Tensor, k_cache: Any, v_cache: Any, *rest: Tensor) -> Iterator[Problem]:
        tables, lengths, scales, zeros, *seq_len = rest
        steps, middles = scales[:, :, None], zeros[:, :, None].to(q.dtype)
        for own_q, k, v in self._read(torch, q, (k_cache, v_cache), tables, lengths, seq_len[0] if seq_len else None):
            yield Problem(own_q, (k - middles[0]) * steps[0], (v - middles[1]) * steps[1])

    def over_floats(self, operands: int) -> PagedAttention | ExtendAttention:
        """The op that a node with that many operands would be if its caches held floats."""
        op = ExtendAttention if self._is_chunked(operands) else PagedAttention
        return op(scale=self.scale, window=self.window, softcap=self.softcap)

    def decompose(self, b: Builder, q: Value, k_cache: Value, v_cache: Value, *rest: Value) -> Value:
        """Only the blocks that the tables name become floats. They are a small cache of their own."""
        tables, lengths, scales, zeros, *seq_len = rest
        (batch, width), wide = tables.shape, b.widen(q)
        starts = b(Mul(), b(Arange(stop=width, dtype=I64)), _block_size(k_cache.type))
        is_read = b(Less(), starts, b.reshape(b.cast(lengths, I64), batch, 1))
        blocks = b.reshape(b(Where(), is_read, tables, 0), batch * width)
        caches = []
        for index, cache in enumerate((k_cache, v_cache)):
            scale, zero = (b.reshape(b.narrow(x, 0, index, 1), *x.shape[1:]) for x in (scales, zeros))
            caches.append(b(Dequantize(dtype=wide.dtype), b(Gather(), cache, blocks), scale, zero))
        in_order = b.reshape(b(Arange(stop=batch * width, dtype=tables.dtype)), batch, width)
        return b.cast(b(self.over_floats(3 + len(rest)), wide, *caches, in_order, lengths, *seq_len), q.dtype)

    def roles(self, *types: TensorType) -> Mapping[int, Role]:
        step = Step(BYTES.rms / self._level(types[0]).rms, of=None)
        return {**super().roles(*types), 1: BYTES, 2: BYTES, 5: step, 6: OFFSETS}

    def magnitude(self, q: float, k: float, v: float, *rest: float) -> float:
        return v * rest[2]

    def divisions(self, *types: TensorType) -> Iterator[Division]:
        axes = (1, 2, 2, None, None, 1, 1, None)[: len(types)]
        yield by_heads(axes, (1,), dict.fromkeys((1, 2, 5, 6), types[1].shape[2]))

    def mistakes(self, *types: TensorType) -> Iterator[Mistake]:
        def changed(kind: str, says: str, change: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> Mistake:
            return self.with_operands(kind, says, lambda *given: (*given[:5], *change(*given[5:7]), *given[7:]))

        yield from super().mistakes(*types)
        says = "the cache's offset with the wrong sign: the zero point added, where it is subtracted"
        yield changed("offset", says, lambda s, z: (s, -z.int()))
        yield changed("offset", "the cache's zero point left out", lambda s, z: (s, z * 0))
        yield changed("offset", "the zero points of the keys and the values swapped", lambda s, z: (s, z.flip(0)))
        yield changed("cache scale", "the scales of the keys and the values swapped", lambda s, z: (s.flip(0), z))
        says = "the scales and the zero points of the keys and the values swapped"
        yield changed("cache scale", says, lambda s, z: (s.flip(0), z.flip(0)))
        yield changed("cache scale", "the keys' scale for the values too", lambda s, z: (s[[0, 0]], z))
        yield changed("cache scale", "the cache's scales left out", lambda s, z: (s * 0 + 1, z))
        if types[1].shape[2] != 1:
            yield changed("scale axis", "the first head's scales for all", lambda s, z: (s[:, :1].expand_as(s), z))
            yield changed("scale axis", "the scales read as [D, Hk]", lambda s, z: (s.reshape(s.mT.shape).mT, z))


def _block_size(cache: TensorType) -> int:
    return fixed(cache.shape[1], "k_cache", "the block size")
