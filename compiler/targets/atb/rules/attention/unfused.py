"""Attention from batched Linears and a Softmax, for what no fused kernel has, such as a soft cap.

Each tile of queries meets only the keys that it sees, so the cost follows the window and the longest sequence.
"""

from __future__ import annotations

import math

from ..... import ops
from .....dtypes import F16, F32
from .....ir import Value
from .....ops.transformer.attending import Windowed
from ...lowering import Lowering
from ..products import linear
from . import layouts
from .rows import gathered, with_sink_rows

_LARGEST_FLOAT16_CAP = 4096
"""Up to here, a score that overflows float16 is capped anyway, and a score over the cap keeps enough bits."""


def split_scale(scale: float) -> tuple[float, float]:
    """A power of two for q, which is exact and keeps the half-precision product from overflowing, and the rest."""
    rest, exponent = math.frexp(scale)
    return (2.0**exponent, rest) if -14 <= exponent < 0 else (1.0, scale)


def attend_unfused(
    b: Lowering,
    op: Windowed,
    q: Value,
    k: Value,
    v: Value,
    sequences: layouts.Sequences,
    sinks: Value | None,
    causal: bool = True,
) -> Value:
    """`k` and `v` are caches if `sequences` has block tables, and else packed tokens."""
    if q.dtype is F16 and (op.softcap or 0) > _LARGEST_FLOAT16_CAP:
        b.refuse(f"ATB's float16 tanh is too coarse for a soft cap above {_LARGEST_FLOAT16_CAP}", "use bfloat16")
    block_size = k.shape[1] if sequences.block_tables else 1
    layout = layouts.query_tiles(b, q.shape[0], sequences, block_size, op.window, causal, sinks is not None)
    (tiles, height), width = layout["queries"].shape, layout["rows"].shape[1]
    heads, kv_heads = q.shape[1], k.shape[-2]
    power, rest = split_scale(op.factor)

    def batched(x: Value) -> Value:
        """One matrix for each kv head of each tile. The query heads that share it lie one below the other."""
        rows = x.shape[1] * (x.shape[2] // kv_heads)
        return b.reshape(b.transpose(x, 0, 2, 1, 3), tiles * kv_heads, rows, x.shape[3])

    q = gathered(b, b(ops.Mul(), q, power), layout["queries"])
    k, v = (gathered(b, x, layout["rows"]) for x in (k, v))
    if sinks:
        k, v = with_sink_rows(b, k, v, layout["slots"])
    products = linear(b, batched(q), batched(k))
    scores = b(ops.Mul(), b.widen(b.reshape(products, tiles, heads, height, width)), rest / (op.softcap or 1))
    if op.softcap:  # TANH has no float32
        scores = b(ops.Mul(), b.widen(b(ops.Tanh(), b.cast(scores, q.dtype))), op.softcap)
    scores = b(ops.Add(), scores, b.reshape(layouts.mask(b, layout, F32), tiles, 1, height, width))
    if sinks:
        column = b(ops.Where(), b(ops.Less(), layout["lower"], 0), b.reshape(sinks, heads, 1), 0)
        scores = b(ops.Add(), scores, b.reshape(b.widen(column), heads, 1, width))
    weights = b.reshape(b.cast(b(ops.Softmax(), scores), q.dtype), *products.shape)
    mixed = b.reshape(linear(b, weights, batched(v), transposed=False), tiles, heads, height, v.shape[3])
    return gathered(b, b.transpose(mixed, 0, 2, 1, 3), layout["places"])
