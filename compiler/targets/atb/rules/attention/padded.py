"""Attention over padded sequences."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

from ..... import ops
from .....dtypes import BF16, BOOL, F16, I32, DType
from .....ir import TensorType, Value, literal
from ...lowering import Lowering
from ..products import linear
from .packed import MAX_HEAD_SIZE, head_sizes, self_attention
from .unfused import split_scale

_BLOCKING = {F16: (-65504.0, -61440.0), BF16: (-3e38, -2e38)}
"""What stands for -inf in a bias, and the lowest other entry. A block of keys that are all -inf could give NaN."""


class _Mask(NamedTuple):
    """A mask as SelfAttention takes it."""

    type: str
    table: Value
    blind: Value
    """The queries that see no key, as [B, S, H, 1]. What the kernel gives for them is not established."""


def lower_sdpa(b: Lowering, op: ops.Sdpa, q: Value, k: Value, v: Value, mask: Value | None = None) -> Value:
    batch, heads, queries, _ = q.shape
    if queries != k.shape[2] or max(head_sizes(b, k, v)) > MAX_HEAD_SIZE:
        return _masked_attention(b, op, q, k, v, mask)
    given = b.shared_by_layers(mask, (op.causal, q.type), partial(_kernel_mask, b, op, q, mask)) if mask else None
    lengths = b.host("lengths", "full", TensorType(I32, (batch,)), each_call=True, fill=queries)
    q, k, v = (b.reshape(b.transpose(x, 0, 2, 1, 3), batch * queries, x.shape[1], x.shape[3]) for x in (q, k, v))
    attended = self_attention(b, op, q, k, v, lengths, mask=given and given[:2])
    result = b.reshape(attended, batch, queries, heads, v.shape[2])
    return b.transpose(b(ops.Where(), given.blind, 0, result) if given else result, 0, 2, 1, 3)


def _kernel_mask(b: Lowering, op: ops.Sdpa, q: Value, mask: Value) -> _Mask:
    """A bool mask that all heads share is a table in which 1 blocks. Any other is a bias, as ALiBi's is."""
    batch, heads, size, _ = q.shape
    mask = b.reshape(b.tensor(mask), *(1,) * (4 - mask.rank), *mask.shape)
    hidden = b(ops.LogicalNot(), mask) if mask.dtype is BOOL else b(ops.Equal(), mask, -math.inf)
    if op.causal:
        hidden = b(ops.LogicalOr(), hidden, b.host("future", "causal_tile", TensorType(BOOL, (size, size)), size=size))
    blind = b.named(b(ops.Equal(), b.transpose(_keys_seen(b, hidden, q.dtype), 0, 2, 1, 3), 0), "blind")
    sequences = () if mask.shape[0] == 1 else (batch,)
    if mask.dtype is BOOL and mask.shape[1] == 1:
        hidden = b.reshape(hidden, *sequences, *hidden.shape[2:])
        kind, shape = "MASK_TYPE_NORM", (*sequences, size, size)
        table = b(ops.Where(), hidden, 1, b.full(hidden.shape[-1:], 0, q.dtype, "open"))
    else:
        blocking, lowest = _BLOCKING[q.dtype]
        bias = b.full((1,), 0, q.dtype, "open") if mask.dtype is BOOL else b(ops.Maximum(), mask, lowest)
        kind, shape = "MASK_TYPE_ALIBI", (*sequences, heads, size, size)
        table = b.reshape(b(ops.Where(), hidden, blocking, bias), *sequences, *hidden.shape[1:])
    return _Mask(kind, b.named(b(ops.Expand(shape=shape), table), "mask"), blind)


def _keys_seen(b: Lowering, hidden: Value, dtype: DType) -> Value:
    """A count for each row, which is 0 only if every key is hidden."""
    seen = b(ops.Where(), hidden, 0, b.full(hidden.shape[-1:], 1, dtype, "ones"))
    return b(ops.Sum(axes=(-1,), keepdims=True), seen)


def _masked_attention(b: Lowering, op: ops.Sdpa, q: Value, k: Value, v: Value, mask: Value | None) -> Value:
    """Two batched Linears. SelfAttention's masks are square, and its head size is limited."""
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
        seen = _keys_seen(b, b(ops.Equal(), b.tensor(mask), -math.inf), q.dtype)
        weights = b(ops.Where(), b(ops.Equal(), seen, 0), 0, weights)
    values = b.reshape(v, batch * kv_heads, keys, v.shape[3])
    return linear(b, b.reshape(weights, *products.shape), values, transposed=False)
