"""The ops that TensorFlow has no single call for. Images are NHWC. XLA takes all but `tiled_attention`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from quiet import tf

Tensor: TypeAlias = tf.Tensor
Size: TypeAlias = Any
"""A number, or a tensor where it is known only at run time."""
Pair = Sequence[int]
Result = TypeVar("Result")

HALF = (tf.float16, tf.bfloat16)
TILE = 128
CPU_GRADIENTS = False
"""Set it to differentiate on a CPU, where TensorFlow has no gradient for a dilated or grouped convolution."""


def literal(value: object, dtype: tf.DType) -> Tensor:
    return tf.constant(value, dtype)


def _once(make: Callable[[], Result], *key: Any) -> Result:
    """What `make` first gave for that key in this graph, so that all the layers of a model read one mask or table."""
    made: list[Result] = tf.compat.v1.get_collection_ref(tuple(x.name if tf.is_tensor(x) else x for x in key))
    if not made:
        made.append(make())
    return made[0]


def _shared(function: Callable[..., Result]) -> Callable[..., Result]:
    return functools.wraps(function)(lambda *arguments: _once(lambda: function(*arguments), function, *arguments))


@_shared
def shape(x: Tensor) -> list[Size]:
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]


def _reshape(x: Tensor, *sizes: Size) -> Tensor:
    """A single size that is known only at run time need not be read."""
    free = sum(not isinstance(size, int) for size in sizes)
    return tf.reshape(x, [size if isinstance(size, int) else -1 for size in sizes] if free == 1 else sizes)


def wide(x: Tensor) -> Tensor:
    return tf.cast(x, tf.float32) if x.dtype in HALF else x


def in_float32(function: Callable[..., Tensor], *tensors: Tensor, **options: object) -> Tensor:
    """A half-precision op computed in float32, and rounded once."""
    return tf.cast(function(*map(wide, tensors), **options), tensors[0].dtype)


def arange(count: Size, dtype: tf.DType, start: Size = 0, step: float = 1) -> Tensor:
    exact = tf.float64 if dtype.is_floating else tf.int64
    numbers = tf.cast(tf.range(count), exact)
    if step != 1:
        numbers *= step
    if tf.is_tensor(start) or start:
        numbers += tf.cast(start, exact) if tf.is_tensor(start) else start
    return tf.cast(numbers, dtype)


def take(table: Tensor, indices: Tensor, axis: int = 0, batch_dims: int = 0) -> Tensor:
    """A negative index counts from the end."""
    size = shape(table)[axis]
    wrapped = indices + (tf.cast(size, indices.dtype) if tf.is_tensor(size) else size)
    return tf.gather(table, tf.where(indices < 0, wrapped, indices), axis=axis, batch_dims=batch_dims)


def _swap_with_last(x: Tensor, axis: int) -> Tensor:
    last = x.shape.rank - 1
    return x if axis == last else tf.transpose(x, [{axis: last, last: axis}.get(i, i) for i in range(last + 1)])


def take_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """torch's gather: with `axis` last, the other axes are a batch."""
    last, sizes = x.shape.rank - 1, shape(indices)
    x = x[tuple(slice(None if each == axis else size) for each, size in enumerate(sizes))]
    return _swap_with_last(take(_swap_with_last(x, axis), _swap_with_last(indices, axis), last, last), axis)


def _sort_keys(x: Tensor) -> Tensor:
    """Integers in the order of the floats, with every NaN above infinity."""
    bits = tf.bitcast(wide(x), tf.int64 if x.dtype == tf.float64 else tf.int32)
    magnitude = tf.bitwise.bitwise_and(bits, bits.dtype.max)
    return tf.where((bits < 0) & ~tf.math.is_nan(x), -magnitude, magnitude)


def top_k(x: Tensor, k: Size, axis: int) -> Sequence[Tensor]:
    """The values and their int64 positions. `tf.math.top_k` takes only the last axis, and misplaces a NaN."""
    x, last = _swap_with_last(x, axis), x.shape.rank - 1
    indices = tf.math.top_k(_sort_keys(x) if x.dtype.is_floating else x, k).indices
    values = tf.gather(x, indices, axis=last, batch_dims=last)
    return _swap_with_last(values, axis), _swap_with_last(tf.cast(indices, tf.int64), axis)


def fmod(a: Tensor, b: Tensor) -> Tensor:
    """tf.truncatemod has no gradient."""
    rest = tf.math.floormod(tf.abs(a), tf.abs(b))
    return tf.where(a < 0, -rest, rest)


def silu(x: Tensor) -> Tensor:
    return x * tf.sigmoid(x)


def gelu(x: Tensor) -> Tensor:
    return x * 0.5 * (tf.math.erf(x * math.sqrt(0.5)) + 1)


def tanh_gelu(x: Tensor) -> Tensor:
    """`(1 + tanh(u)) / 2` is `sigmoid(2 * u)`, which does not cancel where x is negative."""
    return x * tf.sigmoid(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None, transpose_b: bool = False) -> Tensor:
    """`a @ b + bias`. Either factor may be a vector."""
    if b.shape.rank == 1:
        return tf.squeeze(matmul(a, b[:, None]), -1)
    if a.shape.rank != 2 and b.shape.rank == 2:  # one large product is faster than a batch of them
        *leading, depth = shape(a)
        product = matmul(tf.reshape(a, [-1, depth]), b, bias, transpose_b)
        return _reshape(product, *leading, shape(product)[1])
    if a.shape.rank == 1:
        return tf.squeeze(matmul(a[None], b), -2)
    product = tf.matmul(a, b, transpose_b=transpose_b)
    return product if bias is None else tf.nn.bias_add(product, bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return matmul(x, weight, bias, transpose_b=True)


def _spaced_out(filters: Tensor, dilation: Pair) -> Tensor:
    """The same filters for a dilation of 1, with zeros between their taps."""
    (height, width, *rest), (down, across) = shape(filters), dilation
    spaced = tf.pad(filters[:, None, :, None], [[0, 0], [0, down - 1], [0, 0], [0, across - 1], [0, 0], [0, 0]])
    spaced = tf.reshape(spaced, [height * down, width * across, *rest])
    return spaced[: (height - 1) * down + 1, : (width - 1) * across + 1]


def conv2d(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    stride: Pair = (1, 1),
    padding: Pair = (0, 0),
    dilation: Pair = (1, 1),
    groups: int = 1,
) -> Tensor:
    if CPU_GRADIENTS and dilation != (1, 1):
        filters, dilation = _spaced_out(filters, dilation), (1, 1)
    *kernel, depth, _ = shape(filters)
    if not any(padding):
        pads: str | list[list[int]] = "VALID"
    elif stride == (1, 1) and all(2 * p == d * (k - 1) for p, d, k in zip(padding, dilation, kernel, strict=True)):
        pads = "SAME"
    else:
        pads = [[0, 0], [padding[0]] * 2, [padding[1]] * 2, [0, 0]]
    if groups > 1 and depth == 1 and stride[0] == stride[1] and dilation == (1, 1):
        if isinstance(pads, list):  # oneDNN's fusion with the bias loses these, and then aborts the process
            x, pads = tf.pad(x, pads), "VALID"
        y = tf.nn.depthwise_conv2d(x, tf.reshape(filters, [*kernel, groups, -1]), [1, *stride, 1], pads)
    elif CPU_GRADIENTS and groups > 1:
        parts = zip(tf.split(x, groups, 3), tf.split(filters, groups, 3), strict=True)
        y = tf.concat([tf.nn.conv2d(part, own, stride, pads) for part, own in parts], 3)
    else:
        y = tf.nn.conv2d(x, filters, stride, pads, dilations=dilation)
        if groups > 1 and bias is not None:  # bias_add would be fused into a kernel that has no groups
            return y + bias
    return y if bias is None else tf.nn.bias_add(y, bias)


def _bordered(image: Tensor, pads: Sequence[Pair], value: float = 0) -> Tensor:
    return tf.pad(image, [[0, 0], *pads, [0, 0]], constant_values=literal(value, image.dtype))


def max_pool2d(x: Tensor, kernel: Pair, stride: Pair, pads: list[Pair] | None = None) -> Tensor:
    return tf.nn.max_pool2d(_bordered(x, pads, -math.inf) if pads else x, kernel, stride, "VALID")


def avg_pool2d(x: Tensor, kernel: Pair, stride: Pair, pads: list[Pair] | None = None, counted: Pair = (0, 0)) -> Tensor:
    """`counted` is how much of the padding, on each side of each axis, counts as elements."""
    means = tf.nn.avg_pool2d(_bordered(x, pads) if pads else x, kernel, stride, "VALID")
    if not pads or pads == [[pad, pad] for pad in counted]:
        return means
    counts = tf.ones([1, *(size + 2 * pad for size, pad in zip(shape(x)[1:3], counted, strict=True)), 1], x.dtype)
    rest = [[before - pad, after - pad] for (before, after), pad in zip(pads, counted, strict=True)]
    return means / tf.nn.avg_pool2d(_bordered(counts, rest), kernel, stride, "VALID")


def _trailing_mean(x: Tensor, weight: Tensor) -> Tensor:
    return tf.reduce_mean(x, list(range(-weight.shape.rank, 0)), keepdims=True)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * tf.math.rsqrt(_trailing_mean(tf.square(x), weight) + eps) * weight


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, eps: float) -> Tensor:
    y = rms_norm(x - _trailing_mean(x, weight), weight, eps)
    return y if bias is None else y + bias


@_shared
def _rope_table(table: Tensor, dtype: tf.DType, *pairs: int) -> Tensor:
    return tf.reshape(tf.cast(table, dtype), [-1, 1, *pairs])


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    tokens, size = shape(cos)
    pairs, axis = ([size // 2, 2], 3) if interleaved else ([2, size // 2], 2)

    def rotate(x: Tensor) -> Tensor:
        heads = _reshape(wide(x), tokens, math.prod(shape(x)[1:]) // size, *pairs)
        first, second = tf.split(heads, 2, axis)
        turned = tf.concat([-second, first], axis)
        rotated = heads * _rope_table(cos, heads.dtype, *pairs) + turned * _rope_table(sin, heads.dtype, *pairs)
        return tf.cast(_reshape(rotated, *shape(x)), x.dtype)

    return rotate(q), rotate(k)


def _bias(allowed: Tensor, dtype: tf.DType) -> Tensor:
    return tf.where(allowed, literal(0, dtype), literal(-math.inf, dtype))


def _not_future(queries: Size, keys: Size) -> Tensor:
    return tf.range(keys) <= tf.range(queries)[:, None]


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """A sink is one more score for each head of `[B, H, S, L]`."""
    if sinks is None:
        return tf.nn.softmax(scores)
    column = tf.zeros_like(scores[..., :1]) + wide(sinks)[:, None, None]
    return tf.nn.softmax(tf.concat([scores, column], 3))[..., :-1]


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    bias: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """On `[B, H, S, D]`. The heads that share a kv head are taken as more queries of it."""

    def products(queries: Tensor) -> Tensor:
        scores = tf.matmul(queries, k, transpose_b=True)
        return scores if softcap is None else tf.tanh(scores / softcap) * softcap

    q = q if scale == 1 else q * scale
    if q.shape[1] == k.shape[1] is not None:
        return tf.matmul(_softmax(products(q) if bias is None else products(q) + bias, sinks), v)
    (batch, heads, queries, size), (_, kv_heads, keys, _) = shape(q), shape(k)
    rows = heads // kv_heads * queries
    scores = products(_reshape(q, batch, kv_heads, rows, size))
    if bias is not None or sinks is not None:
        scores = _reshape(scores, batch, heads, queries, keys)
        weights = _reshape(_softmax(scores if bias is None else scores + bias, sinks), batch, kv_heads, rows, keys)
    else:
        weights = tf.nn.softmax(scores)
    return _reshape(tf.matmul(weights, v), batch, heads, queries, shape(v)[3])


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, scale: float, causal: bool = False
) -> Tensor:
    """On `[B, H, S, D]`. A fully masked row gives zeros."""
    dtype, (q, k, v) = q.dtype, map(wide, (q, k, v))
    bias = _bias(_not_future(shape(q)[2], shape(k)[2]), q.dtype) if causal else None
    if mask is None:
        return tf.cast(_attend(q, k, v, scale, bias), dtype)
    mask = _bias(mask, q.dtype) if mask.dtype == tf.bool else wide(mask)
    bias = tf.reshape(mask, [1] * (4 - mask.shape.rank) + shape(mask)) if bias is None else bias + mask
    blind = tf.equal(tf.reduce_max(bias, -1, keepdims=True), -math.inf)
    zero = literal(0, q.dtype)
    return tf.cast(tf.where(blind, zero, _attend(q, k, v, scale, tf.where(blind, zero, bias))), dtype)


def _owners(ends: Tensor, tokens: Size) -> Tensor:
    """The sequence of each packed token."""
    return tf.reduce_sum(tf.cast(tf.range(tokens)[:, None] >= ends, tf.int32), 1)


def _recent(keys: Tensor, queries: Tensor, window: int | None) -> Tensor:
    """For the positions of queries and of keys: whether the key is the query's own, or one of those just before it."""
    age = queries[:, None] - keys
    return age >= 0 if window is None else (age >= 0) & (age < min(window, tf.int32.max))


def _packed_bias(lengths: Tensor, tokens: Size, causal: bool, window: int | None, dtype: tf.DType) -> Tensor:
    sequence, positions = _owners(tf.cumsum(tf.cast(lengths, tf.int32)), tokens), tf.range(tokens)
    allowed = tf.equal(sequence[:, None], sequence)
    return _bias(allowed & _recent(positions, positions, window) if causal else allowed, dtype)


def _attend_tokens(q: Tensor, k: Tensor, v: Tensor, scale: float, *rest: Any) -> Tensor:
    """`_attend` on `[T, H, D]`."""
    queries, keys, values = (tf.expand_dims(tf.transpose(wide(x), [1, 0, 2]), 0) for x in (q, k, v))
    return tf.cast(tf.transpose(tf.squeeze(_attend(queries, keys, values, scale, *rest), 0), [1, 0, 2]), q.dtype)


def _wide_dtype(x: Tensor) -> tf.DType:
    return tf.float32 if x.dtype in HALF else x.dtype


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    sinks: Tensor | None = None,
    *,
    scale: float,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """On `[T, H, D]`: one problem over all the tokens, with a mask that keeps each within its sequence."""
    bias, form = None, (causal, window, _wide_dtype(q))
    if causal or lengths.shape[0] != 1:  # the same lengths mean the same number of tokens, so q is no part of the key
        bias = _once(lambda: _packed_bias(lengths, shape(q)[0], *form), lengths, *form)
    return _attend_tokens(q, k, v, scale, bias, softcap, sinks)


def _tiles(lengths: Tensor, tokens: Size, causal: bool, window: int | None, dtype: tf.DType) -> tuple[Tensor, ...]:
    """The queries of each tile, its keys, the bias of its scores, and each token's row among all the tiles."""
    lengths, positions = tf.cast(lengths, tf.int32), tf.range(tokens)
    ends = tf.cumsum(lengths)
    sequence = tf.searchsorted(ends, positions, "right")
    first_key, last_key = tf.gather(ends - lengths, sequence), positions if causal else tf.gather(ends - 1, sequence)
    if window is not None:
        first_key = tf.maximum(first_key, positions - (min(window, tf.int32.max) - 1))

    group = tf.where(tf.gather(lengths, sequence) < TILE, -1, sequence)  # short sequences share tiles
    opens = tf.equal(positions % TILE, 0) | tf.not_equal(group, tf.gather(group, tf.maximum(positions - 1, 0)))
    tile = tf.cumsum(tf.cast(opens, tf.int32)) - 1
    first, after = (tf.searchsorted(tile, tf.range(tile[-1] + 1), side) for side in ("left", "right"))

    rows = tf.minimum(TILE, tokens)
    queries = tf.minimum(first[:, None] + tf.range(rows), after[:, None] - 1)  # a tile repeats its last token
    low, high = tf.gather(first_key, queries), tf.gather(last_key, queries)
    keys = low[:, :1] + tf.range(tf.reduce_max(high[:, -1] - low[:, 0]) + 1)
    bias = _bias((keys[:, None] >= low[..., None]) & (keys[:, None] <= high[..., None]), dtype)
    return queries, tf.minimum(keys, high[:, -1:]), bias[:, None], tile * rows + positions - tf.gather(first, tile)


def tiled_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    sinks: Tensor | None = None,
    *,
    scale: float,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """`packed_attention` at a cost that is linear in the number of sequences. Its inner shapes depend on `lengths`.

    The tokens are cut into tiles. The queries of a tile are scored only against the run of keys that they can see. A
    long sequence shares no tile with its neighbours, so that run is about as long as the longest sequence.
    """
    form = causal, window, _wide_dtype(q)
    queries, keys, bias, places = _once(lambda: _tiles(lengths, shape(q)[0], *form), _tiles, lengths, *form)
    tiles = [
        tf.transpose(tf.gather(tf.transpose(wide(x), [1, 0, 2]), tokens, axis=1), [1, 0, 2, 3])
        for x, tokens in ((q, queries), (k, keys), (v, keys))
    ]
    attended = tf.transpose(_attend(tiles[0], tiles[1], tiles[2], scale, bias, softcap, sinks), [1, 0, 2, 3])
    rows = tf.reshape(attended, [shape(q)[1], -1, shape(v)[2]])
    return tf.cast(tf.transpose(tf.gather(rows, places, axis=1), [1, 0, 2]), q.dtype)


@_shared
def _context(tables: Tensor, lengths: Tensor, block_size: int, window: int | None) -> tuple[Tensor, Tensor]:
    """The block and the row of each key that a sequence's last token sees, and whether it is within the context.

    Past its context, a sequence reads its last row again, so no unused block or table entry is touched.
    """
    lengths, positions = tf.cast(lengths, tf.int32)[:, None], tf.range(shape(tables)[1] * block_size)
    if window is not None:
        positions = positions[:window] + tf.maximum(lengths - min(window, tf.int32.max), 0)
    read = tf.minimum(positions, lengths - 1)
    rows = tf.stack([tf.gather(tf.cast(tables, tf.int32), read // block_size, batch_dims=1), read % block_size], -1)
    return rows, positions < lengths


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    tables: Tensor,
    lengths: Tensor,
    sinks: Tensor | None = None,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    (batch, heads, size), (_, block_size, kv_heads, _) = shape(q), shape(k_cache)
    layout = (kv_heads, heads // kv_heads) if sinks is None else (heads, 1)
    queries = _reshape(wide(q), batch, *layout, size)
    rows, within = _context(tables, lengths, block_size, window)
    bias = _once(lambda: _bias(within, queries.dtype)[:, None, None], within, queries.dtype)
    k, v = (tf.transpose(wide(tf.gather_nd(cache, rows)), [0, 2, 1, 3]) for cache in (k_cache, v_cache))
    attended = _attend(queries, k, v, scale, bias, softcap, sinks)
    return tf.cast(_reshape(attended, batch, heads, shape(v_cache)[3]), q.dtype)


def _chunk_bias(
    lengths: Tensor, seq_len: Tensor, tokens: Size, width: Size, window: int | None, dtype: tf.DType
) -> Tensor:
    ends, columns = tf.cumsum(tf.cast(seq_len, tf.int32)), tf.range(shape(lengths)[0] * width)
    sequence = _owners(ends, tokens)
    positions = tf.range(tokens) + tf.gather(tf.cast(lengths, tf.int32) - ends, sequence)
    return _bias(tf.equal(sequence[:, None], columns // width) & _recent(columns % width, positions, window), dtype)


def extend_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    tables: Tensor,
    lengths: Tensor,
    seq_len: Tensor,
    sinks: Tensor | None = None,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """One problem over all the new tokens and all the tables' rows, with a mask that keeps each within its sequence."""
    block_size, form = shape(k_cache)[1], (window, _wide_dtype(q))
    rows, _ = _context(tables, lengths, block_size, None)
    k, v = (tf.gather_nd(cache, tf.reshape(rows, [-1, 2])) for cache in (k_cache, v_cache))
    bias = _once(lambda: _chunk_bias(lengths, seq_len, shape(q)[0], shape(rows)[1], *form), rows, seq_len, *form)
    return _attend_tokens(q, k, v, scale, bias, softcap, sinks)


@_shared
def _destinations(slots: Tensor, block_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """A token with a negative slot repeats the write of another. If all are negative, row 0 is written as it is."""
    source = tf.where(slots < 0, tf.argmax(slots, output_type=tf.int32), tf.range(shape(slots)[0]))
    chosen = tf.cast(tf.maximum(tf.gather(slots, source), 0), tf.int32)
    return source, tf.stack([chosen // block_size, chosen % block_size], 1), tf.reduce_max(slots) >= 0


def write_rows(new: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
    source, rows, writes = _destinations(slots, shape(cache)[1])
    return tf.tensor_scatter_nd_update(cache, rows, tf.where(writes, tf.gather(new, source), tf.gather_nd(cache, rows)))


def cache_write(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> list[Tensor]:
    return [write_rows(k, k_cache, slots), write_rows(v, v_cache, slots)]
