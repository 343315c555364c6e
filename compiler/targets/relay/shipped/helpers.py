"""The functions that `model.py` gets if it calls them. Their bodies may use only what its template imports."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scope import Checks, Scope
from tvm import relay
from tvm.relay import Expr


def half_linear(x: Expr, weight: Expr, bias: Expr | None = None) -> Expr:
    """Sums in float32 and rounds once. The weight is read as float16."""
    product = relay.nn.dense(relay.cast(x, "float32"), weight, out_dtype="float32")
    return relay.cast(product if bias is None else product + relay.cast(bias, "float32"), "float16")


def largest(x: Expr, dtype: str, **reduction: object) -> Expr:
    """`relay.max` starts from the lowest finite number, so it never gives -inf."""
    lowest = relay.const(float("-inf"), dtype)
    return relay.where(relay.any(relay.greater(x, lowest), **reduction), relay.max(x, **reduction), lowest)


def argmax(x: Expr, axis: int) -> Expr:
    """`relay.argmax` gives int32, and -1 where nothing exceeds the lowest finite number."""
    return relay.cast(relay.maximum(relay.argmax(x, axis=axis), relay.const(0)), "int64")


def sort_keys(x: Expr, integer: str) -> Expr:
    """Integers of the floats' width and in their order, with every NaN above infinity."""
    bits, zero = relay.reinterpret(x, integer), relay.const(0, integer)
    magnitude = relay.bitwise_and(bits, relay.const(np.iinfo(integer).max, integer))
    signed = relay.where(relay.less(bits, zero), relay.negative(magnitude), magnitude)
    return relay.where(relay.isnan(x), magnitude, signed)


def top_by_keys(x: Expr, keys: Expr, k: int, axis: int) -> tuple[Expr, Expr]:
    """The elements of `x` with the `k` largest keys, and their positions."""
    indices = relay.topk(keys, k, axis, ret_type="indices")
    return relay.gather(x, axis, indices), relay.cast(indices, "int64")


def gather(checks: Checks, table: Expr, indices: Expr, axis: int, size: int) -> Expr:
    checks.within(indices, -size, size - 1, "an index")
    return relay.take(table, relay.cast(indices, "int32"), axis=axis, mode="wrap")


def take_along(checks: Checks, x: Expr, indices: Expr, axis: int, size: int) -> Expr:
    """`relay.gather` reads wherever an index points, so each is brought into range."""
    checks.within(indices, -size, size - 1, "an index")
    return relay.gather(x, axis, relay.floor_mod(relay.cast(indices, "int32"), relay.const(size)))


def divide_integers(checks: Checks, a: Expr, b: Expr, dtype: str, floor: bool) -> Expr:
    """The processor traps on a divisor of 0, and on the lowest integer over -1. Neither reaches it."""
    zero, one, minus_one = (relay.const(number, dtype) for number in (0, 1, -1))
    checks.require(relay.not_equal(b, zero), "an integer is divided by zero")
    negates = relay.equal(b, minus_one)
    divisor = relay.where(relay.logical_or(relay.equal(b, zero), negates), one, b)
    return relay.where(negates, relay.negative(a), (relay.floor_divide if floor else relay.divide)(a, divisor))


def integer_power(checks: Checks, base: Expr, exponent: Expr, dtype: str) -> Expr:
    """A product of up to 63 factors. With more, only the powers of -1, 0 and 1 fit, and for those parity decides."""
    zero, one, most = (relay.const(number, dtype) for number in (0, 1, 62))
    checks.require(relay.greater_equal(exponent, zero), "an integer is raised to a negative power")
    count = relay.minimum(exponent, most + relay.bitwise_and(exponent, one))
    used = relay.less(relay.const(np.arange(63), dtype), relay.expand_dims(count, -1))
    return relay.prod(relay.where(used, relay.expand_dims(base, -1), one), axis=-1)


def attend(
    q: Expr,
    k: Expr,
    v: Expr,
    batch: int,
    queries: int,
    keys: int,
    *,
    heads: Any,
    scale: float,
    dtype: str,
    causal: bool = False,
    keep: Expr | None = None,
    bias: Expr | None = None,
    may_be_blind: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Expr | None = None,
) -> Expr:
    """Attention on [batch, heads, tokens, size]. The heads that share a kv head are stacked as its queries."""
    heads, kv_heads = heads
    stacked = [batch * kv_heads, heads // kv_heads * queries, -1]
    k = relay.reshape(k, [batch * kv_heads, keys, -1])
    v = relay.reshape(relay.transpose(v, [0, 1, 3, 2]), [batch * kv_heads, -1, keys])
    scores = relay.nn.batch_matmul(relay.reshape(q, stacked), k)
    scores = relay.reshape(scores, [batch, heads, queries, keys]) * relay.const(scale, dtype)
    hidden = relay.const(float("-inf"), dtype)
    if softcap is not None:
        scores = relay.tanh(scores / relay.const(softcap, dtype)) * relay.const(softcap, dtype)
    if bias is not None:
        scores = scores + bias
    if keep is not None:
        scores = relay.where(keep, scores, hidden)
    if causal:
        rows, columns = relay.const(np.arange(queries)[:, None], "int32"), relay.const(np.arange(keys), "int32")
        scores = relay.where(relay.less_equal(columns, rows), scores, hidden)
        if window is not None and window < queries:
            scores = relay.where(relay.less(rows - columns, relay.const(window)), scores, hidden)
    if sinks is None:
        weights = relay.nn.softmax(scores)
    else:  # one more score for each head
        column = relay.broadcast_to(relay.reshape(sinks, [heads, 1, 1]), [batch, heads, queries, 1])
        weights = relay.strided_slice(relay.nn.softmax(relay.concatenate([scores, column], 3)), [0], [keys], axes=[3])
    if may_be_blind:  # a fully masked row gives zeros
        blind = relay.all(relay.equal(scores, hidden), axis=-1, keepdims=True)
        weights = relay.where(blind, relay.const(0, dtype), weights)
    attended = relay.nn.batch_matmul(relay.reshape(weights, stacked), v)
    return relay.reshape(attended, [batch, heads, queries, -1])


def sequence_of(seq_len: Expr, tokens: int) -> tuple[Expr, Expr]:
    """The sequence of each packed token, and where each sequence ends."""
    ends = relay.cumsum(relay.cast(seq_len, "int32"), axis=0)
    past = relay.greater_equal(relay.const(np.arange(tokens)[:, None], "int32"), ends)
    return relay.sum(relay.cast(past, "int32"), axis=1), ends


def tiled_attention(
    q: Expr,
    k: Expr,
    v: Expr,
    seq_len: Expr,
    tokens: int,
    sequences: int,
    longest: int,
    *,
    causal: bool = False,
    window: int | None = None,
    **options: Any,
) -> Expr:
    """The tokens are cut into tiles, and the queries of a tile are scored only against the run of keys that they see.

    A long sequence shares no tile with its neighbours, so that run is about as long as the `longest` sequence.
    """
    size, one = 128, relay.const(1)
    count = -(-tokens // size) + min(sequences - 1, 2 * (tokens // size))  # enough for any lengths
    width = min(tokens, max(longest, 3 * size), window + size if window else tokens)

    def numbers(stop: int) -> Expr:
        return relay.const(np.arange(stop), "int32")

    def take(x: Expr, indices: Expr) -> Expr:
        return relay.annotation.stop_fusion(relay.take(x, indices, axis=0, mode="clip"))

    def how_many(holds: Expr) -> Expr:
        return relay.sum(relay.cast(holds, "int32"), axis=1, keepdims=True)

    (sequence, ends), positions, lengths = sequence_of(seq_len, tokens), numbers(tokens), relay.cast(seq_len, "int32")
    first_key, last_key = take(ends - lengths, sequence), positions if causal else take(ends - one, sequence)
    if window is not None and window < tokens:
        first_key = relay.maximum(first_key, positions - relay.const(window - 1))

    is_short = relay.less(take(lengths, sequence), relay.const(size))
    group = relay.where(is_short, relay.const(-1), sequence)  # short sequences share tiles
    changes = relay.not_equal(group, take(group, positions - one))
    opens = relay.logical_or(relay.const(np.arange(tokens) % size == 0), changes)
    tile, tiles = relay.cumsum(relay.cast(opens, "int32"), axis=0) - one, relay.expand_dims(numbers(count), 1)
    first, last = how_many(relay.less(tile, tiles)), how_many(relay.less_equal(tile, tiles)) - one

    queries = relay.minimum(first + numbers(size), last)  # a tile repeats its last token
    keys = take(first_key, first) + numbers(width)
    columns = relay.reshape(keys, [count, 1, 1, width])
    low, high = (relay.reshape(take(x, queries), [count, 1, size, 1]) for x in (first_key, last_key))
    keep = relay.logical_and(relay.greater_equal(columns, low), relay.less_equal(columns, high))
    keys = relay.minimum(keys, take(last_key, last))
    q, k, v = (relay.transpose(take(x, rows), [0, 2, 1, 3]) for x, rows in ((q, queries), (k, keys), (v, keys)))
    attended = relay.transpose(attend(q, k, v, count, size, width, keep=keep, **options), [0, 2, 1, 3])
    places = tile * relay.const(size) + positions - take(relay.reshape(first, [-1]), tile)
    return take(relay.reshape(attended, [-3, 0, 0]), places)


def packed_attention(
    checks: Checks, q: Expr, k: Expr, v: Expr, seq_len: Expr, tokens: int, sequences: int, **options: Any
) -> Expr:
    """Attention on [tokens, heads, size], masked to each of the sequences that are packed end to end."""
    checks.within(seq_len, 1, tokens, "a length")
    checks.adds_up(seq_len, tokens, "the lengths")
    if longest := checks.longest(seq_len, tokens):
        return tiled_attention(q, k, v, seq_len, tokens, sequences, longest, **options)
    q, k, v = (relay.expand_dims(relay.transpose(x, [1, 0, 2]), 0) for x in (q, k, v))
    keep = None
    if sequences > 1:
        sequence, _ = sequence_of(seq_len, tokens)
        keep = relay.equal(relay.expand_dims(sequence, 1), sequence)
    attended = attend(q, k, v, 1, tokens, tokens, keep=keep, **options)
    return relay.transpose(relay.squeeze(attended, [0]), [1, 0, 2])


def cached_rows(
    checks: Checks,
    k_cache: Expr,
    v_cache: Expr,
    tables: Expr,
    lengths: Expr,
    table_shape: Sequence[int],
    cache_shape: Sequence[int],
    kv_heads: int,
    dtype: str,
    widen: Callable[[Expr], Expr],
) -> tuple[Expr, Expr, Expr]:
    """Keys and values [batch, heads, rows, size] from every block of each table, and which rows are in the context."""
    (batch, width), (blocks, block_size) = table_shape, cache_shape
    keys = width * block_size
    checks.within(lengths, 1, keys, "a context length")
    lengths = relay.reshape(relay.cast(lengths, "int32"), [batch, 1])
    used = relay.less(relay.const(np.arange(width) * block_size, "int32"), lengths)
    checks.within(tables, 0, blocks - 1, "a block", used)
    keep = relay.less(relay.const(np.arange(keys), "int32"), lengths)

    def rows(cache: Expr) -> Expr:
        gathered = relay.take(cache, relay.cast(tables, "int32"), axis=0, mode="clip")
        return widen(relay.transpose(relay.reshape(gathered, [batch, keys, kv_heads, -1]), [0, 2, 1, 3]))

    # A row beyond the context may hold anything, and 0 * NaN is NaN.
    v = relay.where(relay.reshape(keep, [batch, 1, keys, 1]), rows(v_cache), relay.const(0, dtype))
    return rows(k_cache), v, keep


def paged_attention(
    checks: Checks,
    q: Expr,
    k_cache: Expr,
    v_cache: Expr,
    tables: Expr,
    lengths: Expr,
    table_shape: Sequence[int],
    cache_shape: Sequence[int],
    *,
    heads: Sequence[int],
    dtype: str,
    widen: Callable[[Expr], Expr] | None = None,
    window: int | None = None,
    **options: Any,
) -> Expr:
    """The rows of each table are widened to `dtype`, and those beyond the context or the window are masked."""
    widen = widen or (lambda x: relay.cast(x, dtype))
    batch, keys = table_shape[0], table_shape[1] * cache_shape[1]
    k, v, keep = cached_rows(
        checks, k_cache, v_cache, tables, lengths, table_shape, cache_shape, heads[1], dtype, widen
    )
    if window is not None and window < keys:
        ends = relay.reshape(relay.cast(lengths, "int32"), [batch, 1])
        keep = relay.logical_and(keep, relay.greater_equal(relay.const(np.arange(keys) + window, "int32"), ends))
    q, keep = relay.expand_dims(widen(q), 2), relay.reshape(keep, [batch, 1, 1, keys])
    return relay.squeeze(attend(q, k, v, batch, 1, keys, heads=heads, dtype=dtype, keep=keep, **options), [2])


def extend_attention(
    checks: Checks,
    q: Expr,
    k_cache: Expr,
    v_cache: Expr,
    tables: Expr,
    lengths: Expr,
    seq_len: Expr,
    tokens: int,
    table_shape: Sequence[int],
    cache_shape: Sequence[int],
    *,
    heads: Sequence[int],
    dtype: str,
    widen: Callable[[Expr], Expr] | None = None,
    window: int | None = None,
    **options: Any,
) -> Expr:
    """One problem over all the new tokens and all the tables' rows, with a mask that keeps each within its sequence."""
    widen = widen or (lambda x: relay.cast(x, dtype))
    width = table_shape[1] * cache_shape[1]
    keys = table_shape[0] * width
    checks.within(seq_len, 1, tokens, "a length")
    checks.adds_up(seq_len, tokens, "the lengths")
    counted = relay.greater_equal(relay.cast(lengths, "int64"), relay.cast(seq_len, "int64"))
    checks.require(counted, "a context length must count the new tokens too")
    k, v, _ = cached_rows(checks, k_cache, v_cache, tables, lengths, table_shape, cache_shape, heads[1], dtype, widen)
    k, v = (relay.reshape(relay.transpose(x, [1, 0, 2, 3]), [1, heads[1], keys, -1]) for x in (k, v))
    sequence, ends = sequence_of(seq_len, tokens)
    shifts = relay.take(relay.cast(lengths, "int32") - ends, sequence, axis=0, mode="clip")
    positions = relay.expand_dims(relay.const(np.arange(tokens), "int32") + shifts, 1)
    age = positions - relay.const(np.arange(keys) % width, "int32")
    recent = relay.logical_and(
        relay.greater_equal(age, relay.const(0)), relay.less(age, relay.const(min(window or width, width)))
    )
    own = relay.equal(relay.expand_dims(sequence, 1), relay.const(np.arange(keys) // width, "int32"))
    q, keep = relay.expand_dims(relay.transpose(widen(q), [1, 0, 2]), 0), relay.logical_and(own, recent)
    attended = attend(q, k, v, 1, tokens, keys, heads=heads, dtype=dtype, keep=keep, **options)
    return relay.transpose(relay.squeeze(attended, [0]), [1, 0, 2])


def row_writer(
    scope: Scope, checks: Checks, slots: Expr, tokens: int, cache_shape: Sequence[int]
) -> Callable[[Expr, Expr], Expr]:
    """What makes a cache anew: a row takes the token whose slot it is, or else stays. Negative slots go to a spare."""
    capacity = cache_shape[0] * cache_shape[1]
    checks.within(slots, None, capacity - 1, "a slot")
    rows, zero, spare = relay.cast(slots, "int64"), relay.const(0, "int64"), relay.const(capacity, "int64")
    rows = relay.cast(relay.where(relay.less(rows, zero), spare, relay.minimum(rows, spare)), "int32")
    nobody, numbers = relay.const(np.full(capacity + 1, -1), "int32"), relay.const(np.arange(tokens), "int32")
    writers = relay.scatter_nd(nobody, relay.expand_dims(rows, 0), numbers)
    writers = relay.reshape(relay.strided_slice(writers, [0], [capacity]), cache_shape)
    written = relay.reshape(relay.greater_equal(writers, relay.const(0)), [*cache_shape, 1, 1])

    def write(new: Expr, cache: Expr) -> Expr:
        result = relay.where(written, relay.take(new, writers, axis=0, mode="clip"), cache)
        scope.row_writes[result] = cache, slots, new
        return result

    return write


def cache_write(
    scope: Scope, checks: Checks, k: Expr, v: Expr, k_cache: Expr, v_cache: Expr, slots: Expr, *sizes: Any
) -> tuple[Expr, Expr]:
    write = row_writer(scope, checks, slots, *sizes)
    return write(k, k_cache), write(v, v_cache)


def latent_write(scope: Scope, checks: Checks, x: Expr, cache: Expr, slots: Expr, *sizes: Any) -> Expr:
    return row_writer(scope, checks, slots, *sizes)(x, cache)
