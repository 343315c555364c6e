"""The paged caches: ReshapeAndCache and PagedAttention."""

from __future__ import annotations

from collections.abc import Sequence

from ..... import ops
from .....builder import Values
from .....dtypes import I32
from .....ir import Value
from .....ops.transformer.attending import Attending, Windowed
from ...lowering import Lowering
from ...ops import Param
from ..movement import take
from . import layouts
from .layouts import Layout, Sequences
from .packed import MAX_HEAD_SIZE, head_sizes
from .rows import SINK_COLUMNS, aligned, gathered, takes_sinks, widened, with_sink_columns, with_sink_rows, written
from .unfused import attend_unfused

_BLOCK_ELEMENTS = 16384


def lower_cache_write(b: Lowering, op: ops.CacheWrite | ops.LatentWrite, *operands: Value) -> Values:
    count = len(op.caches)
    return written(b, operands[:count], operands[count:-1], b.cast(operands[-1], I32))


def fits(block: int, sizes: Sequence[int], several: bool) -> bool:
    """Whether the kernel takes these caches, for one query of each sequence or for `several`."""
    size = max(sizes)
    if block % 16 or size > MAX_HEAD_SIZE:
        return False
    if several:
        return min(sizes) == size <= 256 and size * block <= _BLOCK_ELEMENTS
    return block <= 128 if size > 256 else size * block <= _BLOCK_ELEMENTS or (size == 256 and block % 128 == 0)


def paged_kernel(
    b: Lowering,
    op: Attending,
    q: Value,
    caches: Sequence[Value],
    tables: Value,
    lengths: Value,
    mask: Value | None = None,
    seq_len: Value | None = None,
    factors: Sequence[Value] = (),
) -> Value:
    """Int8 caches have `factors`: the scale and the offset of the keys, and those of the values."""
    if isinstance(op, ops.LatentAttention) and len(caches) == 1 and not b.has("PagedAttention.mlaVHeadSize"):
        return b.narrow(paged_kernel(b, op, q, (*caches, *caches), tables, lengths), 2, 0, op.value_size)
    params: dict[str, Param] = {"headNum": q.shape[1], "kvHeadNum": caches[0].shape[2], "qkScale": op.factor}
    operands, value_size = [q, *caches, tables, lengths], caches[-1].shape[3]
    bound = [len(operands) - 1]
    if isinstance(op, ops.LatentAttention) and len(caches) == 1:
        params["mlaVHeadSize"] = value_size = op.value_size
    if mask and seq_len:
        params |= {"maskType": "MASK_TYPE_SPEC", "calcType": "CALC_TYPE_SPEC"}
        operands += [mask, b.lengths(seq_len)]
        bound.append(len(operands) - 1)
    elif mask:
        params["maskType"] = "MASK_TYPE_NORM"
        operands.append(b.reshape(mask, mask.shape[0], 1, mask.shape[1]))
    if factors:
        params |= {"quantType": "TYPE_DEQUANT_FUSION", "hasQuantOffset": True}
        operands += factors
    result = q.type.with_axis(2, value_size)
    return b.kernel("PagedAttention", params, operands, result, label="attention", bound=tuple(bound))


def _attend(b: Lowering, op: Windowed, q: Value, k: Value, v: Value, given: Sequences, sinks: Value | None) -> Value:
    """On the caches themselves if the kernel takes them, else on a copy of the rows that are seen, else unfused."""
    seq_len, lengths, tables = given
    sizes, block, several = head_sizes(b, k, v), b.fixed(k.shape[1], "block size"), seq_len is not None
    if not (op.softcap or sinks) and fits(block, sizes, several):
        if tables and not several and op.window is None:
            return paged_kernel(b, op, q, (k, v), b.cast(tables, I32), b.lengths(lengths))
        layout = layouts.seen_blocks(b, q.shape[0], given, block, op.window)
        return paged_kernel(
            b, op, q, (k, v), layout["tables"], layout["lengths"], layouts.mask(b, layout, q.dtype), seq_len
        )
    sizes = aligned(sizes[0] + SINK_COLUMNS) if sinks else sizes[0], sizes[1]
    sizes = (max(sizes), max(sizes)) if several else sizes
    if op.softcap or (sinks and not takes_sinks(op)) or not fits(layouts.COPIED_BLOCK_SIZE, sizes, several):
        return attend_unfused(b, op, q, k, v, given, sinks)
    layout = layouts.copied_blocks(b, q.shape[0], given, block, op.window, sinks is not None)
    return b.narrow(_on_a_copy(b, op, q, k, v, layout, sizes, seq_len, sinks), 2, 0, v.shape[3])


def _on_a_copy(
    b: Lowering,
    op: Windowed,
    q: Value,
    k: Value,
    v: Value,
    layout: Layout,
    sizes: tuple[int, int],
    seq_len: Value | None,
    sinks: Value | None,
) -> Value:
    """The copy has heads of these `sizes`. It starts at the window, so one query needs no mask."""
    k, v = (widened(b, gathered(b, x, layout["rows"]), size) for x, size in zip((k, v), sizes, strict=True))
    if sinks:
        k, v = with_sink_rows(b, k, v, layout["slots"], op.factor)
    q = with_sink_columns(b, q, sinks, sizes[0]) if sinks else widened(b, q, sizes[0])
    mask = seq_len and layouts.mask(b, layout, q.dtype)
    return paged_kernel(b, op, q, (k, v), layout["tables"], layout["lengths"], mask, seq_len)


def lower_paged_attention(b: Lowering, op: ops.PagedAttention, q: Value, k: Value, v: Value, *rest: Value) -> Value:
    tables, lengths, *sinks = rest
    return _attend(b, op, q, k, v, Sequences(None, lengths, tables), next(iter(sinks), None))


def lower_extend_attention(b: Lowering, op: ops.ExtendAttention, q: Value, k: Value, v: Value, *rest: Value) -> Value:
    tables, lengths, seq_len, *sinks = rest
    return _attend(b, op, q, k, v, Sequences(seq_len, lengths, tables), next(iter(sinks), None))


def lower_latent_attention(b: Lowering, op: ops.LatentAttention, q: Value, cache: Value, *rest: Value) -> Value:
    """SPEC needs equal head sizes, so each of several new tokens goes to the kernel as a sequence of its own."""
    if not fits(b.fixed(cache.shape[1], "block size"), head_sizes(b, cache, cache), several=False):
        return op.decompose(b, q, cache, *rest)
    tables, lengths, *seq_len = rest
    tables = b.cast(tables, I32)
    if not seq_len:
        return paged_kernel(b, op, q, (cache,), tables, b.lengths(lengths))
    layout = layouts.token_contexts(b, q.shape[0], Sequences(seq_len[0], lengths))
    return paged_kernel(b, op, q, (cache,), take(b, tables, layout["owners"], 0, label="tables"), layout["lengths"])
