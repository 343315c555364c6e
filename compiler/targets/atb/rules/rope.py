"""Rotary position embedding."""

from __future__ import annotations

from collections.abc import Sequence

from .... import dims, ops
from ....dtypes import BF16, I32
from ....ir import TensorType, Value
from ..lowering import HALF, Lowering, Rule, only
from ..ops import Host
from .movement import take

_MAX_HEAD_SIZE = 4096


def lower_rope(b: Lowering, op: ops.Rope, q: Value, k: Value, cos: Value, sin: Value) -> Sequence[Value]:
    if op.is_partial(q, k, cos):
        return op.decompose(b, q, k, cos, sin)
    tokens, size = cos.shape[0], b.fixed(cos.shape[1], "head size")
    if size > _MAX_HEAD_SIZE:
        b.refuse(f"ATB's Rope takes a head size of at most {_MAX_HEAD_SIZE}, and this is {size}")
    widths = [b.fixed(dims.product(x.shape[1:]), "head count") for x in (q, k)]
    if q.dtype is BF16:  # a float32 table goes with float16 only
        cos, sin = _as_bfloat16(b, cos), _as_bfloat16(b, sin)
    if size < 16 or widths[0] % 16 or widths[1] % 16:
        return _on_wider_heads(b, op, q, k, cos, sin, size)
    rows = [b.reshape(x, tokens, width) for x, width in zip((q, k), widths, strict=True)]
    count = b.host("token_count", "tensor", TensorType(I32, (1,)), values=(tokens,))
    params = {"rotaryCoeff": 2 if op.style == "half" else size}

    def rotated(*pair: Value) -> tuple[Value, ...]:
        return b.kernels("Rope", params, [*pair, cos, sin, count], [x.type for x in pair], label="rotated")

    # The kernel needs a whole number of heads of q for each head of k.
    return [rotated(x, x)[0] for x in rows] if widths[0] % widths[1] else rotated(*rows)


def _as_bfloat16(b: Lowering, table: Value) -> Value:
    """A table from the host is converted there, once for all the layers."""
    writer = b.writers.get(table.name)
    if table.dtype is BF16 or writer is None or not isinstance(writer.op, Host):
        return b.cast(table, BF16)
    return b.host("rounded", "cast", TensorType(BF16, table.shape), table, each_call=writer.op.each_call)


def _on_wider_heads(b: Lowering, op: ops.Rope, q: Value, k: Value, cos: Value, sin: Value, size: int) -> list[Value]:
    """Repeats pairs of columns until a head is a multiple of 16 wide, and drops them afterwards."""
    pairs, count = size // 2, -(-size // 16) * 8
    if op.style == "half":
        spread = [side * pairs + pair % pairs for side in (0, 1) for pair in range(count)]
    else:
        spread = [column % size for column in range(2 * count)]

    def columns(x: Value, label: str, values: Sequence[int]) -> Value:
        return take(b, x, b.host(label, "tensor", TensorType(I32, (len(values),)), values=tuple(values)), x.rank - 1)

    heads = (b.reshape(x, x.shape[0], -1, size) for x in (q, k))
    results = b.apply(op, *(columns(x, "spread", spread) for x in (*heads, cos, sin)))
    return [columns(x, "kept", [spread.index(column) for column in range(size)]) for x in results]


RULES: dict[type[ops.Op], Rule] = {ops.Rope: only(HALF, lower_rope)}
