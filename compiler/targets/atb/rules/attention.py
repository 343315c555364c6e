"""Rope, attention and the paged cache."""

from __future__ import annotations

import math

from .... import dims, ops
from ....dims import Size
from ....dtypes import BF16, BOOL, F16, I32
from ....ir import TensorType, Value, literal
from ..lowering import HALF, Lowering, Rule, only
from ..ops import Param
from .products import linear

_MAX_HEAD_SIZE = 576


def _fixed(b: Lowering, size: Size, what: str) -> int:
    if not isinstance(size, int):
        b.refuse(f"ATB needs a fixed {what}, and {size} is free at run time", "make it a param")
    return size


def _head_sizes(b: Lowering, k: Value, v: Value) -> tuple[int, int]:
    sizes = _fixed(b, k.shape[-1], "head size"), _fixed(b, v.shape[-1], "head size")
    if max(sizes) > _MAX_HEAD_SIZE:
        b.refuse(f"ATB takes a head size of at most {_MAX_HEAD_SIZE}, and this is {max(sizes)}")
    return sizes


def lower_rope(b: Lowering, op: ops.Rope, q: Value, k: Value, cos: Value, sin: Value) -> tuple[Value, ...]:
    tokens, size = cos.shape[0], _fixed(b, cos.shape[1], "head size")
    widths = [_fixed(b, dims.product(x.shape[1:]), "head count") for x in (q, k)]
    if not 16 <= size <= 4096 or widths[1] % 16 or widths[0] % widths[1]:
        cause = "ATB's Rope needs a head size from 16 to 4096, rows of k that are a multiple of 16 wide, and rows of q"
        b.refuse(f"{cause} a multiple of those; these are {size}, {widths[1]} and {widths[0]}", "change the head size")
    rows = [b.reshape(x, tokens, width) for x, width in zip((q, k), widths, strict=True)]
    # A float32 table goes with float16 only.
    tables = [b.cast(table, BF16) if q.dtype is BF16 else table for table in (cos, sin)]
    count = b.host("token_count", "tensor", TensorType(I32, (1,)), values=(tokens,))
    params = {"rotaryCoeff": 2 if op.style == "half" else size}
    return b.kernels("Rope", params, [*rows, *tables, count], [x.type for x in rows], label="rotated")


def _self_attention(b: Lowering, op: ops.Attention | ops.Sdpa, q: Value, k: Value, v: Value, lengths: Value) -> Value:
    _head_sizes(b, k, v)
    params: dict[str, Param] = {
        "headNum": q.shape[1],
        "kvHeadNum": k.shape[1],
        "qkScale": op.factor,
        "calcType": "PA_ENCODER",
    }
    if q.dtype is F16:  # the default kernel holds the scores in float16, where they can overflow
        params["kernelType"] = "KERNELTYPE_HIGH_PRECISION"
    operands = [q, k, v]
    if op.causal:
        # In both kernels that are used, 1 blocks. A 128 x 128 tile with isTriuMask serves every length.
        params |= {"maskType": "MASK_TYPE_NORM", "isTriuMask": 1}
        operands.append(b.host("causal_mask", "causal_tile", q.type.with_shape(128, 128), size=128))
    result = q.type.with_axis(2, v.shape[2])
    return b.kernel("SelfAttention", params, [*operands, lengths], result, label="attention", bound=(len(operands),))


def lower_attention(b: Lowering, op: ops.Attention, q: Value, k: Value, v: Value, seq_len: Value) -> Value:
    return _self_attention(b, op, q, k, v, b.lengths(seq_len))


def lower_sdpa(b: Lowering, op: ops.Sdpa, q: Value, k: Value, v: Value, mask: Value | None = None) -> Value:
    batch, heads, queries, _ = q.shape
    if mask is not None or queries != k.shape[2]:
        return _masked_attention(b, op, q, k, v, mask)
    lengths = b.host("lengths", "full", TensorType(I32, (batch,)), each_call=True, fill=queries)
    q, k, v = (b.reshape(b.transpose(x, 0, 2, 1, 3), batch * queries, x.shape[1], x.shape[3]) for x in (q, k, v))
    attended = _self_attention(b, op, q, k, v, lengths)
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
    # The scale's power of two goes on q, which is exact and keeps the half-precision product from overflowing.
    rest, exponent = math.frexp(op.factor)
    exponent, rest = (exponent, rest) if -14 <= exponent < 0 else (0, op.factor)
    grouped = b.reshape(b(ops.Mul(), q, 2.0**exponent), batch * kv_heads, heads // kv_heads * queries, size)
    products = linear(b, grouped, b.reshape(k, batch * kv_heads, keys, size))
    scores = b(ops.Mul(), b.widen(b.reshape(products, batch, heads, queries, keys)), rest)
    weights = b.cast(b(ops.Softmax(), scores if mask is None else b(ops.Add(), scores, b.widen(mask))), q.dtype)
    if mask is not None:
        blind = b(ops.Equal(), b(ops.Max(axes=(-1,), keepdims=True), b.tensor(mask)), -math.inf)
        weights = b(ops.Where(), blind, 0, weights)
    values = b.reshape(v, batch * kv_heads, keys, v.shape[3])
    return linear(b, b.reshape(weights, *products.shape), values, transposed=False)


def lower_cache_write(
    b: Lowering, op: ops.CacheWrite, k: Value, v: Value, k_cache: Value, v_cache: Value, slots: Value
) -> tuple[Value, ...]:
    operands = [k, v, k_cache, v_cache, b.cast(slots, I32)]
    return b.kernels("ReshapeAndCache", {}, operands, [k_cache.type, v_cache.type], label="cache", overwrites=(2, 3))


def lower_paged_attention(
    b: Lowering, op: ops.PagedAttention, q: Value, k_cache: Value, v_cache: Value, tables: Value, lengths: Value
) -> Value:
    size, block = max(_head_sizes(b, k_cache, v_cache)), _fixed(b, k_cache.shape[1], "block size")
    limit = 16384 // size // 16 * 16 if size <= 256 else 128
    if block % 16 or (block > limit and not (size == 256 and block % 128 == 0)):
        way_out = f"at this head size, use a multiple of 16 up to {limit}"
        b.refuse(f"ATB's PagedAttention cannot take a block size of {block}", way_out)
    params = {"headNum": q.shape[1], "kvHeadNum": k_cache.shape[2], "qkScale": op.factor}
    operands = [q, k_cache, v_cache, b.cast(tables, I32), b.lengths(lengths)]
    return b.kernel(
        "PagedAttention", params, operands, q.type.with_axis(2, v_cache.shape[3]), label="attention", bound=(4,)
    )


RULES: dict[type[ops.Op], Rule] = {
    ops.Rope: only(HALF, lower_rope),
    ops.Attention: only(HALF, lower_attention),
    ops.Sdpa: only(HALF, lower_sdpa, "attention"),
    ops.CacheWrite: only(HALF, lower_cache_write),
    ops.PagedAttention: only(HALF, lower_paged_attention),
}
