"""Attention, rope and the paged cache in ONNX's terms."""

from __future__ import annotations

import math

from ... import ops
from ...builder import Builder
from ...dims import Size
from ...dtypes import BOOL, I64
from ...errors import UnsupportedError
from ...ir import TensorType, Value, literal
from ...ops.contract.checks import fixed
from ...ops.transformer.attending import Windowed


class ScatterRows(ops.Op):
    """`table` with `rows` written at `indices` `[n, 2]`: a block, and a row of it."""

    name, operands = "scatter_rows", ("table", "indices", "rows")

    def infer(self, table: TensorType, indices: TensorType, rows: TensorType) -> TensorType:
        return table


class FusedAttention(ops.Sdpa):
    """ONNX's Attention. Its mask has rank 4 and whole rows, and leaves every query a key."""

    name = "fused_attention"

    @property
    def hint(self) -> str:
        return "sdpa"


class TiledAttention(ops.Attention):
    """Packed attention as `tiles.py` computes it. Its inner shapes depend on the lengths."""

    name = "tiled_attention"
    fused: bool = False

    @property
    def hint(self) -> str:
        return "attention"


class RotaryEmbedding(ops.Op):
    """ONNX's op of that name, on `[1, T, heads * D]` with tables `[1, T, D / 2]`."""

    name, operands = "rotary_embedding", ("x", "cos", "sin")
    heads: int
    interleaved: bool

    def infer(self, x: TensorType, cos: TensorType, sin: TensorType) -> TensorType:
        return x


def _positions(b: Builder, count: Size) -> Value:
    return b(ops.Arange(stop=count, dtype=I64))


def _attend(b: Builder, op: ops.Sdpa, q: Value, k: Value, v: Value, mask: Value | None, *, fused: bool) -> Value:
    """For a bool mask that leaves every query a key, and that does not go with `causal`."""
    if fused and op.factor > 0:  # the kernel takes the root of the scale, and 0 for the default
        if mask is not None:
            mask = b.reshape(mask, *[1] * (4 - mask.rank), *mask.shape)
            if mask.shape[2:] != (whole := (q.shape[2], k.shape[2])):
                mask = b(ops.Expand(shape=(-1, -1, *whole)), mask)
        return b(FusedAttention(scale=op.factor, causal=op.causal), q, k, v, *[mask] if mask else [])
    return op.decompose(b, q, k, v) if mask is None else _by_parts(b, op.factor, q, k, v, mask)


def _by_parts(
    b: Builder,
    scale: float,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    cap: float | None = None,
    sinks: Value | None = None,
) -> Value:
    (batch, heads, queries, _), kv_heads, keys = q.shape, k.shape[1], k.shape[2]
    grouped = b.reshape(b(ops.Mul(), b.widen(q), scale), batch, kv_heads, heads // kv_heads * queries, q.shape[3])
    scores = b.reshape(b(ops.Matmul(), grouped, b.transpose(b.widen(k), 0, 1, 3, 2)), batch, heads, queries, keys)
    if cap is not None:
        scores = b(ops.Mul(), b(ops.Tanh(), b(ops.Div(), scores, cap)), cap)
    if mask is not None:
        scores = b(ops.Add(), scores, b(ops.Where(), mask, literal(0, scores.dtype), literal(-math.inf, scores.dtype)))
    if sinks is not None:
        column = b(ops.Expand(shape=(batch, heads, queries, 1)), b.reshape(b.widen(sinks), heads, 1, 1))
        scores = b(ops.Concat(axis=3), scores, column)
    weights = b.reshape(b.narrow(b(ops.Softmax(), scores), 3, 0, keys), *grouped.shape[:3], keys)
    return b.cast(b.reshape(b(ops.Matmul(), weights, b.widen(v)), batch, heads, queries, v.shape[3]), q.dtype)


def _attend_tokens(
    b: Builder, op: Windowed, q: Value, k: Value, v: Value, mask: Value | None, sinks: Value | None, *, fused: bool
) -> Value:
    """On `[T, H, D]`. Without a mask, the op's own `causal` counts."""
    tokens = q.shape[0]
    q, k, v = (b.transpose(b.reshape(x, 1, *x.shape), 0, 2, 1, 3) for x in (q, k, v))
    causal = op.hides_future and mask is None
    if op.softcap is None and sinks is None:
        attended = _attend(b, ops.Sdpa(scale=op.factor, causal=causal), q, k, v, mask, fused=fused)
    else:
        mask = _up_to_diagonal(b, tokens, tokens) if causal else mask
        attended = _by_parts(b, op.factor, q, k, v, mask, op.softcap, sinks)
    return b.reshape(b.transpose(attended, 0, 2, 1, 3), tokens, q.shape[1], v.shape[3])


def _recent(b: Builder, last: Value, count: Size, window: int) -> Value:
    """For each query, which of `count` keys are among the `window` that end at its `last` key."""
    age = b(ops.Sub(), b.reshape(last, *last.shape, 1), _positions(b, count))
    return b(ops.LogicalAnd(), b(ops.Greater(), age, -1), b(ops.Less(), age, window))


def _ends(b: Builder, lengths: Value) -> Value:
    count = lengths.shape[0]
    return b(ops.Sum(axes=(1,)), b(ops.Where(), _up_to_diagonal(b, count, count), b.cast(lengths, I64), 0))


def _up_to_diagonal(b: Builder, rows: Size, columns: Size) -> Value:
    return b(ops.Less(), _positions(b, columns), b.reshape(b(ops.Add(), _positions(b, rows), 1), rows, 1))


def padded(b: Builder, op: ops.Sdpa, q: Value, k: Value, v: Value, mask: Value | None = None, *, fused: bool) -> Value:
    if mask is None:
        return _attend(b, op, q, k, v, None, fused=fused)
    if not fused or op.factor <= 0:
        return op.decompose(b, q, k, v, mask)
    queries, keys = q.shape[2], k.shape[2]
    bias = b(ops.Where(), mask, literal(0, q.dtype), literal(-math.inf, q.dtype)) if mask.dtype is BOOL else mask
    if op.causal:
        bias = b(ops.Where(), _up_to_diagonal(b, queries, keys), bias, -math.inf)
    bias = b.reshape(bias, *[1] * (4 - bias.rank), *bias.shape)
    blind = b(ops.Equal(), b(ops.Max(axes=(3,), keepdims=True), bias), -math.inf)
    attended = _attend(b, op.replace(causal=False), q, k, v, b(ops.Where(), blind, 0, bias), fused=True)
    return b(ops.Where(), blind, 0, attended)


def tiled(b: Builder, op: ops.Attention, q: Value, k: Value, v: Value, *rest: Value, fused: bool) -> Value:
    lengths, *sinks = rest
    fused = fused and op.factor > 0 and op.softcap is None and not sinks
    floats = [x if fused else b.widen(x) for x in (q, k, v, *sinks)]
    tiled_op = TiledAttention(scale=op.scale, causal=op.causal, window=op.window, softcap=op.softcap, fused=fused)
    return b.cast(b(tiled_op, *floats[:3], lengths, *floats[3:]), q.dtype)


def packed(
    b: Builder,
    op: ops.Attention,
    q: Value,
    k: Value,
    v: Value,
    lengths: Value,
    sinks: Value | None = None,
    *,
    fused: bool,
) -> Value:
    """One problem over all the tokens, with a mask that keeps each within its sequence."""
    tokens, (count,) = q.shape[0], lengths.shape
    mask = None
    if count != 1:
        ends = _ends(b, lengths)
        rows = b.reshape(_positions(b, tokens), tokens, 1)
        sequence = b(ops.Sum(axes=(1,)), b.cast(b(ops.Less(), rows, ends), I64))  # counted from the last one
        # A key after the query gets a number that no sequence has.
        keys = b(ops.Where(), b(ops.Greater(), _positions(b, tokens), rows), 0, sequence) if op.causal else sequence
        mask = b(ops.Equal(), b.reshape(sequence, tokens, 1), keys)
    if op.window is not None:
        recent = _recent(b, _positions(b, tokens), tokens, op.window)
        mask = recent if mask is None else b(ops.LogicalAnd(), mask, recent)
    return _attend_tokens(b, op, q, k, v, mask, sinks, fused=fused)


def _block_size(b: Builder, cache: Value) -> int:
    if not isinstance(block_size := cache.shape[1], int):
        raise UnsupportedError(f"{b.node}: the onnx target needs a fixed block size; use a param", b.node.span)
    return block_size


def _slots(b: Builder, cache: Value, tables: Value, lengths: Value, window: int | None) -> tuple[Value, Value, Value]:
    """The slots of the keys that each sequence's last token sees, their positions, and the lengths as a column.

    Past its context, a sequence reads its last row again, so no unused block or table entry is touched.
    """
    (batch, blocks), block_size = tables.shape, _block_size(b, cache)
    count = min(blocks * block_size, window) if window and isinstance(blocks, int) else blocks * block_size
    lengths, positions = b.reshape(b.cast(lengths, I64), batch, 1), _positions(b, count)
    if window is not None:
        positions = b(ops.Add(), positions, b(ops.Maximum(), b(ops.Sub(), lengths, window), 0))
    read = b(ops.Minimum(), positions, b(ops.Sub(), lengths, 1))
    entry = b(ops.Div(rounding="trunc"), read, block_size)
    starts = b.reshape(_positions(b, batch * blocks), batch, blocks)
    block = b(
        ops.Gather(), b.reshape(b.cast(tables, I64), -1), b(ops.Add(), b(ops.Slice(axis=1, stop=1), starts), entry)
    )
    return b(ops.Add(), b(ops.Mul(), b(ops.Sub(), block, entry), block_size), read), positions, lengths


def _rows(b: Builder, cache: Value, slots: Value) -> Value:
    return b(ops.Gather(), b.reshape(cache, -1, *cache.shape[2:]), slots)


def paged(b: Builder, op: ops.PagedAttention, q: Value, keys: Value, values: Value, *rest: Value, fused: bool) -> Value:
    (batch, heads, size), kv_heads, (tables, lengths, *sinks) = q.shape, keys.shape[2], rest
    slots, positions, lengths = _slots(b, keys, tables, lengths, op.window)
    k, v = (b.transpose(_rows(b, cache, slots), 0, 2, 1, 3) for cache in (keys, values))
    mask = b.reshape(b(ops.Less(), positions, lengths), batch, 1, 1, slots.shape[1])
    if op.softcap is None and not sinks:
        grouped = b.reshape(q, batch, kv_heads, heads // kv_heads, size)  # the heads of a kv head, as its queries
        attended = _attend(b, ops.Sdpa(scale=op.factor), grouped, k, v, mask, fused=fused)
    else:
        attended = _by_parts(b, op.factor, b.reshape(q, batch, heads, 1, size), k, v, mask, op.softcap, *sinks)
    return b.reshape(attended, batch, heads, v.shape[3])


def extend(
    b: Builder, op: ops.ExtendAttention, q: Value, keys: Value, values: Value, *rest: Value, fused: bool
) -> Value:
    """One problem over all the new tokens and all the tables' rows, with a mask that keeps each within its sequence."""
    tokens, (tables, lengths, seq_len, *sinks) = q.shape[0], rest
    slots, positions, _ = _slots(b, keys, tables, lengths, None)
    (batch, width), places, ends = slots.shape, _positions(b, tokens), _ends(b, seq_len)
    k, v = (_rows(b, cache, b.reshape(slots, batch * width)) for cache in (keys, values))
    sequence = b(ops.Sum(axes=(1,)), b.cast(b(ops.GreaterEqual(), b.reshape(places, tokens, 1), ends), I64))
    last = b(ops.Add(), places, b(ops.Gather(), b(ops.Sub(), b.cast(lengths, I64), ends), sequence))
    if op.window is None:
        seen = b(ops.LessEqual(), positions, b.reshape(last, tokens, 1))
    else:
        seen = _recent(b, last, width, op.window)
    own = b(ops.Equal(), b.reshape(sequence, tokens, 1, 1), b.reshape(_positions(b, batch), batch, 1))
    mask = b.reshape(b(ops.LogicalAnd(), own, b.reshape(seen, tokens, 1, width)), tokens, batch * width)
    return _attend_tokens(b, op, q, k, v, mask, sinks[0] if sinks else None, fused=fused)


def cache_write(b: Builder, *operands: Value) -> list[Value]:
    """A token with a negative slot repeats the write of another. If all are negative, row 0 is written as it is."""
    slots, (tokens,), count = b.cast(operands[-1], I64), operands[-1].shape, len(operands) // 2
    source = b(ops.Where(), b(ops.Less(), slots, 0), b(ops.Argmax(), slots), _positions(b, tokens))
    chosen = b(ops.Maximum(), b.reshape(b(ops.Gather(), slots, source), tokens, 1), 0)
    block_size = _block_size(b, operands[count])
    block = b(ops.Div(rounding="trunc"), chosen, block_size)
    indices = b(ops.Concat(axis=1), block, b(ops.Sub(), chosen, b(ops.Mul(), block, block_size)))
    picks = b(ops.Where(), b(ops.Less(), b(ops.Max(), slots), 0), 0, b(ops.Add(), source, 1))
    results = []
    for new, cache in zip(operands[:count], operands[count:-1], strict=True):
        first_row = b(ops.Slice(stop=1), b.reshape(b(ops.Slice(stop=1), cache), *cache.shape[1:]))
        results.append(b(ScatterRows(), cache, indices, b(ops.Gather(), b(ops.Concat(), first_row, new), picks)))
    return results


def rope(b: Builder, op: ops.Rope, q: Value, k: Value, cos: Value, sin: Value) -> list[Value]:
    """The kernel takes each angle once."""
    tokens, width = cos.shape
    interleaved = op.style == "interleaved"
    once = ops.Slice(axis=1, step=2) if interleaved else ops.Slice(axis=1, stop=width // 2)
    tables = [b.reshape(b(once, table), 1, tokens, width // 2) for table in (cos, sin)]
    results = []
    for x in (q, k):
        flat = b.reshape(b.cast(x, cos.dtype), 1, tokens, -1)
        heads = fixed(flat.shape[2] // width, "q", "the head count")
        rotated = b(RotaryEmbedding(heads=heads, interleaved=interleaved), flat, *tables)
        results.append(b.cast(b.reshape(rotated, *x.shape), x.dtype))
    return results
