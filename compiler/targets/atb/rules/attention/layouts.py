"""Where the queries and the keys of a call lie, and masks.

The host reads the lengths and gives small tables, by the functions of the same names in shipped/helpers.py. A mask is
made on the device, from a pair of limits for each row. Both are made once a call, for all the layers that need them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..... import ops
from .....dims import Shape, Size
from .....dtypes import BF16, F16, F32, I32, DType
from .....ir import TensorType, Value, literal
from ...lowering import Lowering
from ...ops import Param, Params

COPIED_BLOCK_SIZE = 16
_ADDED = {F16: -65504.0, BF16: -1e30}
"""What an additive mask blocks with. It is finite, because a kernel may meet a block of keys that are all blocked."""
_LIMITS = ("first", "last", "lower", "upper")

Layout = Mapping[str, Value]


class Sequences(NamedTuple):
    """The operands that say which keys a query has."""

    seq_len: Value | None
    """None for one new token in each sequence."""
    context_lens: Value
    block_tables: Value | None = None


def _layout(
    b: Lowering, kind: str, given: tuple[Value | None, ...], shapes: Callable[[], dict[str, Shape]], **params: Param
) -> Layout:
    """An operand that is None stands for a 1 for each sequence."""
    sources = [x and b.on_host(x, "lengths" if x.rank == 1 else "block tables") for x in given]

    def make() -> Layout:
        batch = next(x.shape[0] for x in given if x)
        operands = [x or b.full((batch,), 1, I32, "ones") for x in sources]
        types = {name: TensorType(F32 if name in _LIMITS else I32, shape) for name, shape in shapes().items()}
        return b.tables(kind, types, *operands, **params)

    return b.once((kind, *(x and x.name for x in sources), *params.values()), make)


def _limits(rows: Size, columns: Size) -> dict[str, Shape]:
    return dict(zip(_LIMITS, [(rows, 1), (rows, 1), (1, columns), (1, columns)], strict=True))


def band_limits(b: Lowering, seq_len: Value, window: int | None, sink: bool) -> Layout:
    def shapes() -> dict[str, Shape]:
        side = b.measured("longest")
        return _limits(side, side)

    return _layout(b, "band_limits", (seq_len,), shapes, window=window or 0, sink=sink)


def sink_tokens(b: Lowering, tokens: Size, seq_len: Value) -> Layout:
    (batch,) = seq_len.shape
    shapes: dict[str, Shape] = {
        "rows": (tokens + batch, 1),
        "lengths": (batch,),
        "slots": (batch,),
        "places": (tokens,),
    }
    return _layout(b, "sink_tokens", (seq_len,), lambda: shapes)


def token_contexts(b: Lowering, tokens: Size, sequences: Sequences) -> Layout:
    return _layout(b, "token_contexts", sequences[:2], lambda: {"owners": (tokens,), "lengths": (tokens,)})


def for_each_token(b: Lowering, table: Value, owners: Value) -> Value:
    """A host table with an entry for each sequence, as one with an entry for each token."""
    key = "for_each_token", table.name, owners.name
    return b.once(key, lambda: b.host("lengths", "taken", owners.type, table, owners, each_call=True))


def seen_blocks(b: Lowering, tokens: Size, sequences: Sequences, block_size: int, window: int | None) -> Layout:
    def shapes() -> dict[str, Shape]:
        (batch,), width = sequences.context_lens.shape, b.measured("table_width")
        return {"tables": (batch, width), "lengths": (batch,), **_limits(tokens, width * block_size)}

    return _layout(b, "seen_blocks", sequences, shapes, block_size=block_size, window=window or 0)


def copied_blocks(
    b: Lowering, tokens: Size, sequences: Sequences, block_size: int, window: int | None, sink: bool
) -> Layout:
    def shapes() -> dict[str, Shape]:
        (batch,), width = sequences.context_lens.shape, b.measured("table_width")
        tables: dict[str, Shape] = {"rows": (b.measured("copied_blocks"), COPIED_BLOCK_SIZE), "tables": (batch, width)}
        return {**tables, "lengths": (batch,), "slots": (batch,), **_limits(tokens, width * COPIED_BLOCK_SIZE)}

    return _layout(b, "copied_blocks", sequences, shapes, block_size=block_size, window=window or 0, sink=sink)


def query_tiles(
    b: Lowering, tokens: Size, sequences: Sequences, block_size: Size, window: int | None, causal: bool, sink: bool
) -> Layout:
    def shapes() -> dict[str, Shape]:
        tiles, width = b.measured("tiles"), b.measured("tile_width")
        height = b.measured("tile_height") if sequences.seq_len else 1
        tables: dict[str, Shape] = {"queries": (tiles, height), "rows": (tiles, width)}
        return {**tables, "slots": (tiles,), "places": (tokens,), **_limits(tiles * height, width)}

    given = sequences if sequences.block_tables else sequences[:2]
    return _layout(b, "query_tiles", given, shapes, block_size=block_size, window=window or 0, causal=causal, sink=sink)


def mask(b: Lowering, layout: Layout, dtype: DType, *, added: bool = True) -> Value:
    """A matrix that is 0 where a key is seen. It blocks with a large negative number if it is `added`, else with 1."""
    first, last, lower, upper = (layout[name] for name in _LIMITS)
    half = dtype if dtype.is_half else BF16

    def make() -> Value:
        blocked = b(ops.LogicalOr(), b(ops.Less(), upper, first), b(ops.Greater(), lower, last))
        zeros = b(ops.Expand(shape=blocked.shape), b.full(lower.shape, 0, half, "open"))
        params: Params = {"withMask": True, "value": [literal(_ADDED[half] if added else 1, half).data]}
        return b.cast(b.kernel("Fill", params, [zeros, blocked], zeros.type, label="mask"), dtype)

    return b.once(("mask", first.name, dtype, added), make)
