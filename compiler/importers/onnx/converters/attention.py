"""ONNX's Attention as one sdpa."""

from __future__ import annotations

import math

from onnx import TensorProto

from .... import ops
from ....dims import Size
from ....dtypes import BOOL
from ....ir import Value
from ...common.padding import padded
from ..builder import OnnxBuilder
from ..tensors import CODES
from .table import UseBodyError, converts, require


def heads_apart(g: OnnxBuilder, x: Value, heads: int) -> Value:
    """From `[B, S, H * D]` to `[B, H, S, D]`."""
    batch, tokens, width = x.shape
    return g.transpose(g.reshape(x, batch, tokens, heads, width // heads), 0, 2, 1, 3)


def heads_together(g: OnnxBuilder, x: Value) -> Value:
    batch, heads, tokens, width = x.shape
    return g.reshape(g.transpose(x, 0, 2, 1, 3), batch, tokens, heads * width)


def up_to(g: OnnxBuilder, queries: Size, keys: Size, offset: Size) -> Value:
    """The causal mask for queries that follow `offset` keys."""
    return g(ops.LessEqual(), g.positions(keys), g.unsqueeze(g(ops.Arange(start=offset, stop=offset + queries)), 1))


def attend(
    g: OnnxBuilder, q: Value, k: Value, v: Value, mask: Value | None, scale: float | None, causal: bool
) -> Value:
    k = g.fit(k, 0, q.shape[0])
    v = g.fit(g.fit(v, 0, q.shape[0]), 2, k.shape[2])
    for axis, size in zip(range(-1, -5, -1), (k.shape[2], *q.shape[2::-1]), strict=True):
        if mask is not None and mask.rank >= -axis and mask.shape[axis] != 1:
            mask = g.fit(mask, axis, size)
    return g(ops.Sdpa(scale=scale, causal=causal), q, k, v, *filter(None, [mask]))


@converts("Attention", 23, 25)
def attention(
    g: OnnxBuilder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = TensorProto.FLOAT,
) -> tuple[Value, ...]:
    special = softcap or g.wants(3) or lengths or (left_window_size, right_window_size) != (-1, -1)
    mixed = v.dtype is not q.dtype or (mask and mask.dtype not in (BOOL, q.dtype))
    if special or mixed or softmax_precision not in (TensorProto.FLOAT, CODES[q.dtype]):
        raise UseBodyError("it uses options that the sdpa op does not have")
    require((past_key is None) == (past_value is None), "it must have both past_key and past_value, or neither")
    if flat := q.rank == 3:
        require(q_num_heads > 0 and kv_num_heads > 0, "with 3-D inputs it needs q_num_heads and kv_num_heads")
        q, k, v = heads_apart(g, q, q_num_heads), heads_apart(g, k, kv_num_heads), heads_apart(g, v, kv_num_heads)
    if past_key and past_value:
        k, v = g(ops.Concat(axis=2), past_key, k), g(ops.Concat(axis=2), past_value, v)
    if mask is not None and mask.rank and isinstance(short := k.shape[2] - mask.shape[-1], int) and short > 0:
        if g.version > 23:  # from then on a short mask is padded, even one of a single key
            mask = padded(g, mask, [(0, short)], value=False if mask.dtype is BOOL else -math.inf)
        elif mask.shape[-1] != 1:
            raise UseBodyError("its mask is shorter than its keys")
    if is_causal and past_key and past_key.shape[2] != 0:
        kept, is_causal = up_to(g, q.shape[2], k.shape[2], past_key.shape[2]), 0
        if mask is not None:
            kept = g(ops.LogicalAnd(), kept, mask) if mask.dtype is BOOL else g(ops.Where(), kept, mask, -math.inf)
        mask = kept
    y = attend(g, q, k, v, mask, scale, bool(is_causal))
    return heads_together(g, y) if flat else y, k, v
