"""Copies of keys and values, and how a fused kernel is given sinks.

No kernel knows sinks, so each sequence gets one more key, whose value is zero. Every head gets more columns. A query
has its head's sink in them, the added key has `1 / scale`, and every other key has zeros. So the score of the added key
is the sink, and no mask has to differ by head.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..... import ops
from .....dims import Size
from .....ir import Value, literal
from .....ops.transformer.attending import Attending
from ...lowering import Lowering
from ...ops import Params
from ..movement import take

SINK_COLUMNS = 3
"""That many half-precision numbers add up to `1 / scale` as exactly as a float32 holds it."""
_LOWEST_SINK = -60000
"""It stands for a sink of -inf, whose product with zero would be NaN."""


def aligned(size: int) -> int:
    return -(-size // 16) * 16


def takes_sinks(op: Attending) -> bool:
    """Whether float16 holds `1 / scale`."""
    return 2e-5 < abs(op.factor) < 1e3


def gathered(b: Lowering, x: Value, rows: Value) -> Value:
    """These rows of a cache, or of packed tokens."""
    return take(b, b.reshape(x, -1, *x.shape[-2:]), rows, 0, label="rows")


def widened(b: Lowering, x: Value, size: int) -> Value:
    """With zeros after the columns of each head."""
    if x.shape[-1] == size:
        return x
    border = x.type.with_axis(-1, size - x.shape[-1])
    zeros = b.full((1, *border.shape[1:]), 0, x.dtype, "border")
    return b(ops.Concat(axis=-1), x, b(ops.Expand(shape=border.shape), zeros))


def written(b: Lowering, rows: Sequence[Value], caches: Sequence[Value], slots: Value) -> tuple[Value, ...]:
    """The caches, changed in place."""
    params: Params = {"kvCacheCfg": "K_CACHE_V_BYPASS"} if len(caches) == 1 else {}
    operands, overwrites = [*rows, *caches, slots], tuple(range(len(rows), 2 * len(rows)))
    types = [cache.type for cache in caches]
    return b.kernels("ReshapeAndCache", params, operands, types, label="cache", overwrites=overwrites)


def with_sink_rows(b: Lowering, k: Value, v: Value, slots: Value, scale: float | None = None) -> tuple[Value, ...]:
    """Writes the added keys and values to copies of rank 4. Without a scale the keys are zero, too."""
    terms, rest = [], 1 / scale if scale else 0.0
    for _ in range(SINK_COLUMNS if scale else 0):
        terms.append(literal(rest, k.dtype).data)
        rest -= terms[-1]

    def repeated(x: Value, ending: Sequence[float]) -> Value:
        type = x.type.with_shape(1, *x.shape[2:])
        row = b.host("sink_row", "zeros_then", type, count=x.shape[3] - len(ending), values=tuple(ending))
        return b(ops.Expand(shape=(*slots.shape, *x.shape[2:])), row)

    return written(b, [repeated(k, terms), repeated(v, ())], [k, v], slots)


def with_sink_columns(b: Lowering, q: Value, sinks: Value, size: Size) -> Value:
    tokens, heads, own = q.shape
    type = q.type.with_shape(1, heads, size - own)
    if b.is_stored(sinks):
        row = b.host("sink_columns", "sink_columns", type, sinks, lowest=_LOWEST_SINK)
    else:
        row = b(ops.Expand(shape=type.shape), b.reshape(b(ops.Maximum(), sinks, _LOWEST_SINK), 1, heads, 1))
    return b(ops.Concat(axis=2), q, b(ops.Expand(shape=(tokens, heads, size - own)), row))
