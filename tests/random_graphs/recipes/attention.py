"""Attention, rope and paged caches."""

from random_graphs.operands import FLOATS, any_size, fixed_size, index_dtype, is_fixed, like, special, subject
from random_graphs.recipes.layers import divisor

from graphc.compiler.dtypes import BOOL, F32, I8
from graphc.compiler.ir import TensorType

SCALES = (1, 0.3, -0.5)


def head_size(d):
    return d.dice.pick((16, 32) if d.style.for_atb else (2, 4, 16, 1, 5, 6, 17, 32))


def value_size(d, q):
    return head_size(d) if d.dice.chance(20) else q.shape[-1]


def heads(d):
    """[T, H, D]"""

    def shape():
        return any_size(d, True, 70), d.dice.pick((1, 2, 3, 4)), head_size(d)

    return subject(d, FLOATS, [3], lambda x: is_fixed(*x.shape[1:]), shape)


def lengths_of(d, tokens):
    """seq_len"""
    batch = any_size(d)
    batch = batch if d.size(batch) <= d.size(tokens) else 1
    d.has_guards = True  # there must be a token for each sequence
    return d.declare("inputs", TensorType(index_dtype(d), (batch,)), False)


def sinks(d, q):
    return [like(d, q.dtype, q.shape[1])] if d.dice.chance(25) else []


def limits(d, causal=True):
    return d.dice.maybe(25, softcap=(2, 50, 0.5)) | (d.dice.maybe(30, window=(3, 1, 2, 17, 1000)) if causal else {})


def attention(d, op):
    q = heads(d)
    tokens, count, size = q.shape
    shared = divisor(d, count)
    k, v = like(d, q.dtype, tokens, shared, size), like(d, q.dtype, tokens, shared, value_size(d, q))
    options = d.dice.maybe(40, causal=[True], scale=SCALES)
    d.node(op, q, k, v, lengths_of(d, tokens), *sinks(d, q), **options, **limits(d, "causal" in options))


def sdpa(d, op):
    def shape():
        return any_size(d), d.dice.pick((1, 2, 3, 4)), any_size(d, True), head_size(d)

    q = subject(d, FLOATS, [4], lambda x: is_fixed(x.shape[1], x.shape[3]), shape)
    batch, count, queries, size = q.shape
    layout = batch, divisor(d, count), any_size(d, True) if d.dice.chance(50) else queries
    k, v = like(d, q.dtype, *layout, size), like(d, q.dtype, *layout, value_size(d, q))
    mask = []
    if d.dice.chance(50):
        sizes = [1 if d.dice.chance(30) else size for size in (batch, count, queries, layout[2])]
        mask = [special(d, d.dice.pick((BOOL, q.dtype)), *sizes[d.dice.pick((0, 0, 2, 1, 3, 4)) :])]
    d.node(op, q, k, v, *mask, **d.dice.maybe(40, causal=[True], scale=SCALES))


def rope(d, op):
    def shape():
        tokens, count, size = any_size(d, True, 70), fixed_size(d), d.dice.pick((16, 32, 2, 4, 6))
        return (tokens, count * size) if d.dice.chance(40) else (tokens, count, size)

    q = subject(d, FLOATS, [2, 3], lambda x: is_fixed(x.shape[-1]) and x.shape[-1] % 2 == 0, shape)
    tokens, size = q.shape[0], q.shape[-1] if q.rank == 3 else 2 * divisor(d, q.shape[1] // 2)
    if q.rank == 3 and d.dice.chance(30):  # the rest of each head passes
        size = 2 * d.dice.between(1, size // 2)
    count = d.dice.between(1, 3)
    k = like(
        d, q.dtype, tokens, *([count * size] if d.dice.chance(40) else [count, d.dice.pick((size, size, size + 16))])
    )
    dtype = F32 if d.dice.chance(30) else q.dtype
    tables = [special(d, dtype, tokens, size) for _ in range(2)]
    d.node(op, q, k, *tables, **d.dice.maybe(style=["interleaved"]))


def caches(d, dtype, count, sizes):
    layout = d.dice.between(1, 6), 16 if d.style.for_atb else d.dice.pick((2, 1, 3, 16)), count
    section = "inputs" if d.dice.chance(15) else "state"
    return [d.declare(section, TensorType(dtype, (*layout, size))) for size in sizes]


def cache_write(d, op="cache_write"):
    k = heads(d)
    v = like(d, k.dtype, *k.shape[:2], value_size(d, k))
    pair = caches(d, k.dtype, k.shape[1], (k.shape[2], v.shape[2]))
    in_place = pair[0].is_state and not d.dice.chance(15)
    return k, d.node(op, k, v, *pair, special(d, index_dtype(d), k.shape[0]), into=pair * in_place)


def latent_write(d, op="latent_write"):
    x = like(d, d.dice.pick(FLOATS), any_size(d, True), 1, head_size(d))
    (cache,) = caches(d, x.dtype, 1, x.shape[2:])
    d.node(op, x, cache, special(d, index_dtype(d), x.shape[0]), into=[cache] * cache.is_state)


def context(d, q, cache, chunked):
    """block_tables and context_lens, and for a chunk seq_len. Each table has room for all the new tokens."""
    new = [lengths_of(d, q.shape[0])] if chunked else []
    batch, dtype = (new[0] if new else q).shape[0], index_dtype(d)
    if not chunked:
        width = any_size(d)
    elif is_fixed(q.shape[0]):
        width = q.shape[0] // cache.shape[1] + d.dice.between(1, 3)
    else:
        width = q.shape[0]
    return special(d, dtype, batch, width), d.declare("inputs", TensorType(dtype, (batch,)), False), *new


def paged_attention(d, op="paged_attention", q=None, pair=None):
    q = q or heads(d)
    pair = pair or caches(d, q.dtype, divisor(d, q.shape[1]), (q.shape[2], value_size(d, q)))
    tables = context(d, q, pair[0], op == "extend_attention")
    d.node(op, q, *pair, *tables, *sinks(d, q), **d.dice.maybe(30, scale=SCALES), **limits(d))


def latent_attention(d, op):
    q = heads(d)
    (cache,) = caches(d, q.dtype, 1, q.shape[2:])
    size = 16 if d.style.for_atb and q.shape[2] >= 16 else d.dice.between(1, q.shape[2])
    d.node(op, q, cache, *context(d, q, cache, d.dice.chance(50)), value_size=size, **d.dice.maybe(30, scale=SCALES))


def int8_attention(d, op):
    """Half of the time, new keys and values are quantised and written first."""
    q = heads(d)
    row = divisor(d, q.shape[1]), q.shape[2]
    pair = caches(d, I8, row[0], row[1:] * 2)
    scales, zeros = (special(d, dtype, 2, *row) for dtype in (F32, I8))
    if d.dice.chance(50):
        new = [d.node("quantize", like(d, q.dtype, q.shape[0], *row), special(d, F32, *row)) for _ in range(2)]
        pair = d.node("cache_write", *new, *pair, special(d, index_dtype(d), q.shape[0]), into=pair * pair[0].is_state)
    tables, lengths, *seq_len = context(d, q, pair[0], d.dice.chance(40))
    d.node(op, q, *pair, tables, lengths, scales, zeros, *seq_len, **d.dice.maybe(30, scale=SCALES), **limits(d))


def decoding_step(d):
    k, pair = cache_write(d)
    q = like(d, k.dtype, k.shape[0], k.shape[1] * d.dice.between(1, 2), k.shape[2])
    paged_attention(d, d.dice.pick(("paged_attention", "extend_attention")), q, pair)


RECIPES = {recipe.__name__: recipe for recipe in (attention, sdpa, rope, cache_write, paged_attention, int8_attention)}
RECIPES |= {"extend_attention": paged_attention, "latent_write": latent_write, "latent_attention": latent_attention}
IDIOMS = [decoding_step]
