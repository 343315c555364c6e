"""Attention, rope and the paged cache in ONNX's terms. No shape depends on data, which converters cannot follow."""

from __future__ import annotations

import math

from ... import ops
from ...builder import Builder
from ...dims import Size
from ...dtypes import BOOL, I64
from ...errors import UnsupportedError
from ...ir import TensorType, Value, literal
from ...ops.contract.checks import fixed


class ScatterRows(ops.Op):
    """`table` with `rows` written at `indices` `[n, 1]`."""

    name, operands = "scatter_rows", ("table", "indices", "rows")

    def infer(self, table: TensorType, indices: TensorType, rows: TensorType) -> TensorType:
        return table


class FusedAttention(ops.Sdpa):
    """ONNX's Attention. Its mask has rank 4 and whole rows, and leaves every query a key."""

    name = "fused_attention"

    @property
    def hint(self) -> str:
        return "sdpa"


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
    if mask is None:
        return op.decompose(b, q, k, v)
    (batch, heads, queries, _), kv_heads, keys = q.shape, k.shape[1], k.shape[2]
    grouped = b.reshape(b(ops.Mul(), b.widen(q), op.factor), batch, kv_heads, heads // kv_heads * queries, q.shape[3])
    scores = b.reshape(b(ops.Matmul(), grouped, b.transpose(b.widen(k), 0, 1, 3, 2)), batch, heads, queries, keys)
    bias = b(ops.Where(), mask, literal(0, scores.dtype), literal(-math.inf, scores.dtype))
    weights = b.reshape(b(ops.Softmax(), b(ops.Add(), scores, bias)), *grouped.shape[:3], keys)
    return b.cast(b.reshape(b(ops.Matmul(), weights, b.widen(v)), batch, heads, queries, v.shape[3]), q.dtype)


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


def packed(b: Builder, op: ops.Attention, q: Value, k: Value, v: Value, lengths: Value, *, fused: bool) -> Value:
    """One problem over all the tokens, with a mask that keeps each within its sequence."""
    tokens, (count,) = q.shape[0], lengths.shape
    mask = None
    if count != 1:
        running = b(ops.Where(), _up_to_diagonal(b, count, count), b.cast(lengths, I64), 0)
        ends = b(ops.Sum(axes=(1,)), running)
        rows = b.reshape(_positions(b, tokens), tokens, 1)
        sequence = b(ops.Sum(axes=(1,)), b.cast(b(ops.Less(), rows, ends), I64))  # counted from the last one
        # A key after the query gets a number that no sequence has.
        keys = b(ops.Where(), b(ops.Greater(), _positions(b, tokens), rows), 0, sequence) if op.causal else sequence
        mask = b(ops.Equal(), b.reshape(sequence, tokens, 1), keys)
    q, k, v = (b.transpose(b.reshape(x, 1, *x.shape), 0, 2, 1, 3) for x in (q, k, v))
    attended = _attend(b, ops.Sdpa(scale=op.factor, causal=op.causal and mask is None), q, k, v, mask, fused=fused)
    return b.reshape(b.transpose(attended, 0, 2, 1, 3), tokens, q.shape[1], v.shape[3])


def paged(
    b: Builder,
    op: ops.PagedAttention,
    q: Value,
    keys: Value,
    values: Value,
    tables: Value,
    lengths: Value,
    *,
    fused: bool,
) -> Value:
    """Past its context, a sequence reads its last row again, so no unused block or table entry is touched."""
    (batch, heads, size), kv_heads, blocks = q.shape, keys.shape[2], tables.shape[1]
    block_size = keys.shape[1]
    if not isinstance(block_size, int):
        raise UnsupportedError(f"{b.node}: the onnx target needs a fixed block size; use a param", b.node.span)
    lengths, positions = b.reshape(b.cast(lengths, I64), batch, 1), _positions(b, blocks * block_size)
    read = b(ops.Minimum(), positions, b(ops.Sub(), lengths, 1))
    entry = b(ops.Div(rounding="trunc"), read, block_size)
    starts = b.reshape(_positions(b, batch * blocks), batch, blocks)
    block = b(
        ops.Gather(), b.reshape(b.cast(tables, I64), -1), b(ops.Add(), b(ops.Slice(axis=1, stop=1), starts), entry)
    )
    slots = b(ops.Add(), b(ops.Mul(), b(ops.Sub(), block, entry), block_size), read)
    k, v = (b.transpose(b(ops.Gather(), b.reshape(c, -1, *c.shape[2:]), slots), 0, 2, 1, 3) for c in (keys, values))
    mask = b.reshape(b(ops.Less(), positions, lengths), batch, 1, 1, blocks * block_size)
    grouped = b.reshape(q, batch, kv_heads, heads // kv_heads, size)  # the heads that share a kv head, as its queries
    return b.reshape(_attend(b, ops.Sdpa(scale=op.factor), grouped, k, v, mask, fused=fused), batch, heads, v.shape[3])


def cache_write(b: Builder, k: Value, v: Value, k_cache: Value, v_cache: Value, slots: Value) -> list[Value]:
    """A token with a negative slot repeats the write of another. If all are negative, row 0 is written as it is."""
    slots, (tokens,) = b.cast(slots, I64), slots.shape
    source = b(ops.Where(), b(ops.Less(), slots, 0), b(ops.Argmax(), slots), _positions(b, tokens))
    chosen = b.reshape(b(ops.Gather(), slots, source), tokens, 1)
    indices = b(ops.Maximum(), chosen, 0)
    picks = b(ops.Where(), b(ops.Less(), b(ops.Max(), slots), 0), 0, b(ops.Add(), source, 1))
    results = []
    for new, cache in ((k, k_cache), (v, v_cache)):
        table = b.reshape(cache, -1, *cache.shape[2:])
        rows = b(ops.Gather(), b(ops.Concat(), b(ops.Slice(stop=1), table), new), picks)
        results.append(b.reshape(b(ScatterRows(), table, indices, rows), *cache.shape))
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
