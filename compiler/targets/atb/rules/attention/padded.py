"""Attention over padded sequences."""

from __future__ import annotations

import math

from ..... import ops
from .....dtypes import BOOL, I32
from .....ir import TensorType, Value, literal
from ...lowering import Lowering
from ..products import linear
from .packed import MAX_HEAD_SIZE, head_sizes, self_attention
from .unfused import split_scale


def lower_sdpa(b: Lowering, op: ops.Sdpa, q: Value, k: Value, v: Value, mask: Value | None = None) -> Value:
    batch, heads, queries, _ = q.shape
    if mask is not None or queries != k.shape[2] or max(head_sizes(b, k, v)) > MAX_HEAD_SIZE:
        return _masked_attention(b, op, q, k, v, mask)
    lengths = b.host("lengths", "full", TensorType(I32, (batch,)), each_call=True, fill=queries)
    q, k, v = (b.reshape(b.transpose(x, 0, 2, 1, 3), batch * queries, x.shape[1], x.shape[3]) for x in (q, k, v))
    attended = self_attention(b, op, q, k, v, lengths)
    return b.transpose(b.reshape(attended, batch, queries, heads, v.shape[2]), 0, 2, 1, 3)


def _masked_attention(b: Lowering, op: ops.Sdpa, q: Value, k: Value, v: Value, mask: Value | None) -> Value:
    """Two batched Linears. SelfAttention takes no mask that differs by head, and leaves a fully masked row open."""
    batch, heads, queries, size = q.shape
    _, kv_heads, keys, _ = k.shape
    if mask is not None and mask.dtype is BOOL:
        mask = b(ops.Where(), mask, literal(0, q.dtype), literal(-math.inf, q.dtype))
    if op.causal:
        future = b.host("future", "future_mask", q.type.with_shape(queries, keys))
        mask = future if mask is None else b(ops.Add(), mask, future)
    power, rest = split_scale(op.factor)
    grouped = b.reshape(b(ops.Mul(), q, power), batch * kv_heads, heads // kv_heads * queries, size)
    products = linear(b, grouped, b.reshape(k, batch * kv_heads, keys, size))
    scores = b(ops.Mul(), b.widen(b.reshape(products, batch, heads, queries, keys)), rest)
    weights = b.cast(b(ops.Softmax(), scores if mask is None else b(ops.Add(), scores, b.widen(mask))), q.dtype)
    if mask is not None:
        blind = b(ops.Equal(), b(ops.Max(axes=(-1,), keepdims=True), b.tensor(mask)), -math.inf)
        weights = b(ops.Where(), blind, 0, weights)
    values = b.reshape(v, batch * kv_heads, keys, v.shape[3])
    return linear(b, b.reshape(weights, *products.shape), values, transposed=False)
