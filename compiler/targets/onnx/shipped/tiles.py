"""Attention over packed sequences, at a cost that is linear in their number. It is the same for every model.

The tokens are cut into tiles. The queries of a tile are scored only against the run of keys that they can see. A long
sequence shares no tile with its neighbours, so that run is about as long as the longest sequence.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from builder import Tensor, literal, op, scalar, shape
from onnx import TensorProto

TILE = 128


class Tiles(NamedTuple):
    queries: Tensor
    """`[tiles, rows]`: the token in each row. A tile that is not full repeats its last token."""
    keys: Tensor
    """`[tiles, width]`: the tokens that the queries of a tile are scored against."""
    seen: Tensor
    """`[tiles, 1, rows, width]`: whether the query sees the key."""
    places: Tensor
    """`[tokens]`: the row of each token, counted over all the tiles."""


_made = weakref.WeakKeyDictionary[Tensor, dict[object, Any]]()


def _once(owner: Tensor, key: object, make: Callable[[], Any]) -> Any:
    """All the layers of a model read one copy of the tiles."""
    made = _made.setdefault(owner, {})
    if key not in made:
        made[key] = make()
    return made[key]


def _number(value: int) -> Tensor:
    return literal(value, "int64")


def _range(count: Tensor) -> Any:
    return op.Range(_number(0), count, _number(1))


def _column(x: Tensor) -> Any:
    return op.Unsqueeze(x, [-1])


def _count(holds: Tensor) -> Any:
    return op.ReduceSum(op.Cast(holds, to=TensorProto.INT64), [1], keepdims=0)


def _last(x: Tensor) -> Any:
    return op.Gather(x, _number(-1))


def _tiles(lengths: Tensor, tokens: Tensor, causal: bool, window: int | None) -> Tiles:
    zero, one, size, positions = _number(0), _number(1), _number(TILE), _range(tokens)
    lengths = op.Cast(lengths, to=TensorProto.INT64)
    ends = op.CumSum(lengths, zero)
    sequence = _count(op.GreaterOrEqual(_column(positions), ends))
    first_key = op.Gather(op.Sub(ends, lengths), sequence)
    last_key = positions if causal else op.Sub(op.Gather(ends, sequence), one)
    if window is not None:
        first_key = op.Max(first_key, op.Sub(positions, _number(min(window, 2**31) - 1)))

    group = op.Where(op.Less(op.Gather(lengths, sequence), size), _number(-1), sequence)  # short sequences share tiles
    continues = op.Equal(group, op.Gather(group, op.Sub(positions, one)))
    opens = op.Or(op.Equal(op.Mod(positions, size), zero), op.Not(continues))
    tile = op.Sub(op.CumSum(op.Cast(opens, to=TensorProto.INT64), zero), one)
    numbers = _column(_range(op.Add(_last(tile), one)))
    first, last = _count(op.Less(tile, numbers)), op.Sub(_count(op.LessOrEqual(tile, numbers)), one)

    rows, start = op.Min(size, tokens), op.Gather(first_key, first)
    queries = op.Min(op.Add(_column(first), _range(rows)), _column(last))
    spans = op.Sub(op.Gather(last_key, last), start)
    keys = op.Add(_column(start), _range(op.Add(op.Gather(spans, op.ArgMax(spans, keepdims=0)), one)))
    columns, (low, high) = op.Unsqueeze(keys, [1]), (_column(op.Gather(x, queries)) for x in (first_key, last_key))
    seen = op.And(op.GreaterOrEqual(columns, low), op.LessOrEqual(columns, high))
    places = op.Add(op.Mul(tile, rows), op.Sub(positions, op.Gather(first, tile)))
    return Tiles(queries, op.Min(keys, _column(op.Gather(last_key, last))), op.Unsqueeze(seen, [1]), places)


def _bias(seen: Tensor, dtype: str) -> Any:
    return op.Unsqueeze(op.Where(seen, literal(0, dtype), literal(-math.inf, dtype)), [1])


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    sinks: Tensor | None = None,
    *,
    heads: tuple[int, int],
    dtype: str,
    scale: float,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    fused: bool = False,
) -> Any:
    """On `[T, H, D]`. `heads` counts those of q and those of k. With `fused`, it uses ONNX's Attention."""
    tiles = _once(lengths, (causal, window), lambda: _tiles(lengths, scalar(shape(q)[0]), causal, window))
    sources = (q, tiles.queries), (k, tiles.keys), (v, tiles.keys)
    if fused:
        q, k, v = (op.Transpose(op.Gather(x, tokens), perm=[0, 2, 1, 3]) for x, tokens in sources)
        attended = op.Transpose(op.Attention(q, k, v, tiles.seen, scale=float(scale)), perm=[0, 2, 1, 3])
    else:  # on [tiles, kv heads, heads of a kv head, tokens, size]
        kv_heads, group = heads[1], heads[0] // heads[1]
        q, k, v = (
            op.Gather(op.Reshape(x, [0, kv_heads, count, -1]), tokens)
            for (x, tokens), count in zip(sources, (group, 1, 1), strict=True)
        )
        q = op.Transpose(op.Mul(q, literal(scale, dtype)), perm=[0, 2, 3, 1, 4])
        scores = op.MatMul(q, op.Transpose(k, perm=[0, 2, 3, 4, 1]))
        if softcap is not None:
            scores = op.Mul(op.Tanh(op.Div(scores, literal(softcap, dtype))), literal(softcap, dtype))
        scores = op.Add(scores, _once(tiles.seen, dtype, lambda: _bias(tiles.seen, dtype)))
        if sinks is None:
            weights = op.Softmax(scores)
        else:  # one more score for each head
            column = op.Expand(op.Reshape(sinks, [kv_heads, group, 1, 1]), [shape(q)[0], 1, 1, shape(q)[3], 1])
            weights = op.Slice(op.Softmax(op.Concat(scores, column, axis=4)), [0], [-1], [4])
        attended = op.Transpose(op.MatMul(weights, op.Transpose(v, perm=[0, 2, 3, 1, 4])), perm=[0, 3, 1, 2, 4])
    return op.Reshape(op.Gather(op.Flatten(attended, axis=2), tiles.places), [0, heads[0], -1])
