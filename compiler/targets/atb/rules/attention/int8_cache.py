"""Attention over int8 caches, by PagedAttention's TYPE_DEQUANT_FUSION."""

from __future__ import annotations

from ..... import ops
from .....dtypes import I32
from .....ir import TensorType, Value
from ...lowering import Lowering
from ..movement import take
from . import layouts
from .layouts import Sequences
from .packed import head_sizes
from .paged import fits, paged_kernel


def lower_int8_attention(b: Lowering, op: ops.Int8Attention, q: Value, k: Value, v: Value, *rest: Value) -> Value:
    """The kernel takes one query of a sequence, so each of several new tokens goes to it as a sequence of its own."""
    tables, lengths, scales, zeros, *seq_len = rest
    block, stored_zeros = b.fixed(k.shape[1], "block size"), b.at_load(zeros)
    if op.softcap or not stored_zeros or not fits(block, head_sizes(b, k, v), several=True):  # it has SPEC's limits
        widen = ops.Dequantize(dtype=q.dtype)
        caches = [b(widen, x, *(_half(b, each, place) for each in (scales, zeros))) for place, x in enumerate((k, v))]
        return b(op.over_floats(3 + len(rest)), q, *caches, tables, lengths, *seq_len)
    offsets = b.host("offsets", "negated", TensorType(I32, zeros.shape), stored_zeros)
    factors = [b.reshape(_half(b, each, place), -1) for place in (0, 1) for each in (scales, offsets)]
    given, mask = Sequences(seq_len[0] if seq_len else None, lengths, tables), None
    if op.window is None:
        tables = b.cast(tables, I32)
    else:
        layout = layouts.seen_blocks(b, q.shape[0], given, block, op.window)
        tables, lengths, mask = layout["tables"], layout["lengths"], layouts.mask(b, layout, q.dtype)
    if seq_len:
        tokens = layouts.token_contexts(b, q.shape[0], given)
        tables = take(b, tables, tokens["owners"], 0, label="tables")
        lengths = tokens["lengths"] if mask is None else layouts.for_each_token(b, lengths, tokens["owners"])
    elif mask is None:
        lengths = b.lengths(lengths)
    return paged_kernel(b, op, q, (k, v), tables, lengths, mask, factors=factors)


def _half(b: Lowering, both: Value, place: int) -> Value:
    """The `[Hk, D]` of the keys or of the values."""
    return b.reshape(b.prepared(ops.Slice(axis=0, start=place, stop=place + 1), both), *both.shape[1:])
