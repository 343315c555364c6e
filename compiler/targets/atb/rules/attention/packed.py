"""Packed sequences, by SelfAttention."""

from __future__ import annotations

from ..... import ops
from .....dtypes import F16
from .....ir import Value
from ...lowering import Lowering
from ...ops import Param
from ..movement import take
from . import layouts
from .rows import SINK_COLUMNS, aligned, gathered, takes_sinks, widened, with_sink_columns, with_sink_rows
from .unfused import attend_unfused

MAX_HEAD_SIZE = 576


def head_sizes(b: Lowering, k: Value, v: Value) -> tuple[int, int]:
    return b.fixed(k.shape[-1], "head size"), b.fixed(v.shape[-1], "head size")


def _causal_mask(b: Lowering, k: Value, v: Value, seq_len: Value, window: int | None, sink: bool) -> Value:
    """In both kernels that are used, 1 blocks. At most head sizes, a 128 x 128 tile serves every length."""
    sizes = head_sizes(b, k, v)
    if window is None and (max(sizes) <= 128 or sizes == (256, 256)):
        return b.host("causal_mask", "causal_tile", k.type.with_shape(128, 128), size=128)
    return layouts.mask(b, layouts.band_limits(b, seq_len, window, sink), k.dtype, added=False)


def self_attention(
    b: Lowering,
    op: ops.Attention | ops.Sdpa,
    q: Value,
    k: Value,
    v: Value,
    seq_len: Value,
    longer: Value | None = None,
    mask: tuple[str, Value] | None = None,
) -> Value:
    """`longer` holds the lengths if each sequence has been given a first token for the sinks.

    `mask` has a mask type and a mask, which then holds any causal part too.
    """
    params: dict[str, Param] = {
        "headNum": q.shape[1],
        "kvHeadNum": k.shape[1],
        "qkScale": op.factor,
        "calcType": "PA_ENCODER",
    }
    if q.dtype is F16:  # the default kernel holds the scores in float16, where they can overflow
        params["kernelType"] = "KERNELTYPE_HIGH_PRECISION"
    operands, lengths = [q, k, v], longer or b.lengths(seq_len)
    if mask:
        params["maskType"] = mask[0]
        operands.append(mask[1])
    elif op.causal:
        params |= {"maskType": "MASK_TYPE_NORM", "isTriuMask": int(op.key_window is None)}
        operands.append(_causal_mask(b, k, v, seq_len, op.key_window, longer is not None))
    result = q.type.with_axis(2, v.shape[2])
    return b.kernel("SelfAttention", params, [*operands, lengths], result, label="attention", bound=(len(operands),))


def lower_attention(
    b: Lowering, op: ops.Attention, q: Value, k: Value, v: Value, seq_len: Value, sinks: Value | None = None
) -> Value:
    size, value_size = head_sizes(b, k, v)
    size = aligned(size + SINK_COLUMNS) if sinks else size
    if op.softcap or max(size, value_size) > MAX_HEAD_SIZE or (sinks and not takes_sinks(op)):
        return attend_unfused(b, op, q, k, v, layouts.Sequences(seq_len, seq_len), sinks, causal=op.causal)
    if sinks is None:
        return self_attention(b, op, q, k, v, seq_len)
    layout = layouts.sink_tokens(b, q.shape[0], seq_len)
    rows = layout["rows"]
    q = gathered(b, with_sink_columns(b, q, sinks, size), rows)
    k, v = with_sink_rows(b, widened(b, gathered(b, k, rows), size), gathered(b, v, rows), layout["slots"], op.factor)
    q, k, v = (b.reshape(x, x.shape[0], *x.shape[2:]) for x in (q, k, v))
    return take(b, self_attention(b, op, q, k, v, seq_len, layout["lengths"]), layout["places"], 0)
