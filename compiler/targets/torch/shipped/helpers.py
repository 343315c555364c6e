"""The functions that `model.py` gets if it calls them. Their bodies may use only what its template imports."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ranks
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn


def parameter(shape: Sequence[int], dtype: torch.dtype, mean: float = 0.0, std: float = 1.0) -> nn.Parameter:
    tensor = torch.empty(shape, dtype=dtype)
    if not tensor.is_meta:
        tensor = tensor.normal_(mean, std) if dtype.is_floating_point else tensor.zero_()
    return nn.Parameter(tensor, requires_grad=dtype.is_floating_point)


def constant(name: str, dtype: torch.dtype) -> Tensor:
    """A tensor that was folded at build time."""
    with torch.device("cpu"):
        return load_file(Path(__file__).with_name("constants.safetensors"))[name].to(dtype)


def widened(function: Callable[..., Tensor], *tensors: Tensor, **options: object) -> Tensor:
    """On a CPU, a half-precision kernel in float32, rounded once: the native ones are slow, and some round early."""
    x = tensors[0]
    few_rows = function is F.linear and x.numel() <= 4 * x.shape[-1] and tensors[1].is_contiguous()
    if x.device.type != "cpu" or few_rows:
        return function(*tensors, **options)
    return function(*(tensor.float() for tensor in tensors), **options).to(x.dtype)


def fine_log_softmax(x: Tensor, dim: int) -> Tensor:
    """torch's own rounds a log-probability near 0 to 0. Here the largest term's 1 is added by log1p."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    top, at = wide.detach().max(dim, keepdim=True)
    shifted = wide - top
    others = shifted.exp().scatter(dim, at, shifted.gather(dim, at).expm1())
    return (shifted - others.sum(dim, keepdim=True).log1p()).to(x.dtype)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    scale = torch.rsqrt(wide.square().mean(list(range(-weight.ndim, 0)), keepdim=True) + eps)
    return (wide * scale * weight).to(x.dtype)


def batch_norm(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, eps: float) -> Tensor:
    """The inference form. Statistics that are weights take no gradient, so training leaves them as they are."""
    mean, var = (given.detach() if isinstance(given, torch.nn.Parameter) else given for given in (mean, var))
    if mean.requires_grad or var.requires_grad:  # torch's op has no gradient for them
        wide = torch.promote_types(x.dtype, torch.float32)
        normed = (x.movedim(1, -1).to(wide) - mean) / (var.to(wide) + eps).sqrt()
        return (normed * weight + bias).movedim(-1, 1).to(x.dtype)
    return torch.batch_norm(x, weight, bias, mean, var, False, 0.0, eps, True)


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    tokens, size = cos.shape
    pairs, axis = ((size // 2, 2), 3) if interleaved else ((2, size // 2), 2)
    heads = x.reshape(tokens, -1, *pairs).to(torch.promote_types(x.dtype, torch.float32))
    first, second = heads.unbind(axis)
    turned = torch.stack([-second, first], axis)
    rotated = heads * cos.reshape(tokens, 1, *pairs) + turned * sin.reshape(tokens, 1, *pairs)
    return rotated.reshape(x.shape).to(x.dtype)


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, scale: float, causal: bool = False
) -> Tensor:
    """Attention on [batch, heads, tokens, size]. A fully masked row gives zeros."""
    dtype = q.dtype
    if q.device.type == "cpu" and dtype.itemsize == 2:  # the native half-precision kernel is slow
        q, k, v = q.float(), k.float(), v.float()
    if k.shape[1] != q.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if scale <= 0:  # the fused kernels mask before they scale
        q, scale = q * scale, 1.0
    if mask is None:
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale).to(dtype)
    bias = q.new_zeros(q.shape[2], k.shape[2])
    if causal:
        bias = torch.full_like(bias, float("-inf")).triu(1)
    bias = torch.where(mask, bias, float("-inf")) if mask.dtype == torch.bool else bias + mask
    blind = bias.isneginf().all(-1, keepdim=True)
    attended = F.scaled_dot_product_attention(q, k, v, bias.masked_fill(blind, 0), scale=scale)
    return attended.masked_fill(blind, 0).to(dtype)


def packed_attention(q: Tensor, k: Tensor, v: Tensor, seq_len: Tensor, *, scale: float, causal: bool = False) -> Tensor:
    """Attention on [tokens, heads, size], within each of the sequences that are packed end to end."""
    sequences = zip(*(x.transpose(0, 1)[None].split(seq_len.tolist(), 2) for x in (q, k, v)))  # type: ignore[no-untyped-call]
    return torch.cat([attend(*sequence, scale=scale, causal=causal)[0].transpose(0, 1) for sequence in sequences])


def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_tables: Tensor, context_lens: Tensor, *, scale: float
) -> Tensor:
    rows = []
    for query, table, length in zip(q, block_tables, context_lens.tolist()):
        blocks = table[: -(-length // k_cache.shape[1])]
        k, v = (cache[blocks].flatten(0, 1)[None, :length].transpose(1, 2) for cache in (k_cache, v_cache))
        grouped = query.reshape(1, k.shape[1], -1, query.shape[-1])  # the heads that share a kv head, as its queries
        rows.append(attend(grouped, k, v, scale=scale).flatten(0, 2))
    return torch.stack(rows)


def attend_in_sequence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None = None,
    *,
    scale: float,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """On [tokens, heads, size]. The queries belong to the last keys. A block of them reads only those it sees."""
    wide, group, parts = torch.promote_types(q.dtype, torch.float32), q.shape[1] // k.shape[1], []
    for start in range(0, len(q), 256):
        block, place = q[start : start + 256], len(k) - len(q) + start
        first, stop = max(place + 1 - window, 0) if window else 0, place + len(block) if causal else len(k)
        keys, values = (x[first:stop].transpose(0, 1).to(wide) for x in (k, v))
        grouped = block.transpose(0, 1).reshape(k.shape[1], group * len(block), -1)  # the heads that share a kv head
        scores = (grouped.to(wide) * scale @ keys.mT).view(q.shape[1], len(block), -1)
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        if causal and len(block) > 1:
            seen = torch.ones_like(scores[0], dtype=torch.bool).tril(place - first)
            seen = seen.triu(place - first + 1 - window) if window else seen
            scores = scores.masked_fill(~seen, float("-inf"))
        if sinks is not None:
            scores = torch.cat([scores, sinks.to(wide)[:, None, None].expand(-1, len(block), 1)], 2)
        weights = scores.softmax(2)[..., : stop - first].reshape(*grouped.shape[:2], -1)
        parts.append((weights @ values).view(q.shape[1], len(block), -1).transpose(0, 1))
    return torch.cat(parts).to(q.dtype)


def windowed_attention(
    q: Tensor, k: Tensor, v: Tensor, seq_len: Tensor, sinks: Tensor | None = None, **options: Any
) -> Tensor:
    """Attention within each of the packed sequences, with a window, a soft cap or sinks."""
    sequences = zip(*(torch.split(x, seq_len.tolist()) for x in (q, k, v)))
    return torch.cat([attend_in_sequence(own_q, own_k, own_v, sinks, **options) for own_q, own_k, own_v in sequences])


def cached_sequences(
    q: Tensor,
    caches: Sequence[Tensor],
    block_tables: Tensor,
    context_lens: Tensor,
    seq_len: Tensor | None,
    window: int | None = None,
) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Each sequence's queries, and the rows that they see of each cache. Without `seq_len`, each has one query."""
    size, sequences = caches[0].shape[1], torch.split(q, 1 if seq_len is None else seq_len.tolist())
    for queries, table, length in zip(sequences, block_tables, context_lens.tolist()):
        if length < len(queries):
            raise ValueError(f"a context length is {length}, but must count the {len(queries)} new tokens too")
        first = max(length - len(queries) + 1 - window, 0) if window else 0
        blocks = table[first // size : -(-length // size)]
        yield queries, [cache[blocks].flatten(0, 1)[first % size :][: length - first] for cache in caches]


def extend_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_tables: Tensor,
    context_lens: Tensor,
    seq_len: Tensor | None,
    sinks: Tensor | None = None,
    **options: Any,
) -> Tensor:
    sequences = cached_sequences(q, (k_cache, v_cache), block_tables, context_lens, seq_len, options.get("window"))
    return torch.cat([attend_in_sequence(own, k, v, sinks, causal=True, **options) for own, (k, v) in sequences])


def latent_attention(
    q: Tensor,
    cache: Tensor,
    block_tables: Tensor,
    context_lens: Tensor,
    seq_len: Tensor | None = None,
    *,
    scale: float,
    value_size: int,
) -> Tensor:
    """A row of the cache is the key, and its first columns are the value."""
    parts = []
    for queries, (rows,) in cached_sequences(q, (cache,), block_tables, context_lens, seq_len):
        parts.append(attend_in_sequence(queries, rows, rows[..., :value_size], scale=scale, causal=True))
    return torch.cat(parts)


def latent_write(x: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
    """Writes in place, and skips negative slots. The cache stays out of the autograd graph."""
    kept = slots >= 0
    cache[slots[kept] // cache.shape[1], slots[kept] % cache.shape[1]] = x[kept].detach()
    return cache


def cache_write(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Writes in place, and skips negative slots. The caches stay out of the autograd graph."""
    kept = slots >= 0
    blocks, offsets = slots[kept] // k_cache.shape[1], slots[kept] % k_cache.shape[1]
    k_cache[blocks, offsets] = k[kept].detach()
    v_cache[blocks, offsets] = v[kept].detach()
    return k_cache, v_cache


def read_states(state: Tensor, seq_len: Tensor, context: Sequence[Tensor], block_size: int) -> Tensor:
    """Each sequence's entry, from the block of its last cached token. `context` is block_tables and context_lens."""
    starts = state.new_zeros(len(seq_len), *state.shape[1:])
    if context:
        cached = context[1].long() - seq_len
        if (cached < 0).any():
            raise ValueError(f"the context lengths {context[1].tolist()} must count the new tokens too")
        begun = cached.nonzero()[:, 0]
        starts[begun] = state[context[0][begun, (cached[begun] - 1) // block_size]]
    return starts


def write_states(state: Tensor, ends: Tensor, slots: Tensor, seq_len: Tensor, block_size: int) -> Tensor:
    """Writes in place, at the block of each sequence's last slot. The state stays out of the autograd graph."""
    last = slots[seq_len.cumsum(0) - 1]
    state[last[last >= 0] // block_size] = ends[last >= 0].detach().to(state.dtype)
    return state


def causal_conv(
    x: Tensor, weight: Tensor, state: Tensor, slots: Tensor, seq_len: Tensor, *context: Tensor, block_size: int
) -> tuple[Tensor, Tensor]:
    """All sequences at once: each is laid behind the rows that the state kept of it."""
    kept, wide = state.shape[1], torch.promote_types(x.dtype, torch.float32)
    pairs = zip(read_states(state, seq_len, context, block_size), torch.split(x, seq_len.tolist()))
    sequences = [torch.cat(pair) for pair in pairs]
    rows, taps = torch.cat(sequences).to(wide), weight.T.contiguous().to(wide)
    y = rows[kept:] * taps[kept]
    for tap in range(kept):
        y = y.addcmul(rows[tap : tap - kept], taps[tap])
    places = torch.arange(len(x), device=x.device) + kept * torch.repeat_interleave(seq_len.long())
    ends = torch.stack([sequence[-kept:] for sequence in sequences])
    return y[places].to(x.dtype), write_states(state, ends, slots, seq_len, block_size)


def delta_rule_chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """On [..., tokens, size]. What the tokens add to the state is the solution of a triangular system."""
    if q.shape[-2] == 1:
        state = state * log_decay.exp()
        state = state.addcmul(k.mT, beta * (v - k @ state))
        return q @ state, state
    # The decay between two tokens is summed afresh. A difference of running totals would lose its digits.
    between = log_decay.expand(*q.shape[:-1], q.shape[-2]).tril(-1).cumsum(-2).exp().tril()
    from_start = log_decay.cumsum(-2).exp()
    overlaps, wanted = beta * (k @ k.mT) * between, beta * (v - from_start * (k @ state))
    changes = torch.linalg.solve_triangular(overlaps, wanted, upper=False, unitriangular=True)
    y = from_start * (q @ state) + (q @ k.mT * between) @ changes
    return y, from_start[..., -1:, :] * state + (k.mT * between[..., -1:, :]) @ changes


def gated_delta_rule(
    *operands: Tensor, block_size: int, scale: float, normalize: bool = False
) -> tuple[Tensor, Tensor]:
    """A prompt goes in chunks of 64 tokens. If each sequence has one token, they all take their step together."""
    q, k, v, log_decay, beta, state, slots, seq_len, *context = operands
    wide = torch.promote_types(v.dtype, torch.float32)
    q, k = q.to(wide), k.to(wide)
    if normalize:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q * scale, k))
    tokens = [x.to(wide) for x in (q, k, v, log_decay[..., None], beta[..., None])]
    starts = read_states(state, seq_len, context, block_size).to(wide)
    if len(v) == len(seq_len):
        y, ends = delta_rule_chunk(starts, *(x[:, :, None] for x in tokens))
        return y[:, :, 0].to(v.dtype), write_states(state, ends, slots, seq_len, block_size)
    parts, finals = [], []
    for current, *own in zip(starts, *(torch.split(x.transpose(0, 1), seq_len.tolist(), 1) for x in tokens)):
        for chunk in zip(*(torch.split(x, 64, 1) for x in own)):
            y, current = delta_rule_chunk(current, *chunk)
            parts.append(y.transpose(0, 1))
        finals.append(current)
    return torch.cat(parts).to(v.dtype), write_states(state, torch.stack(finals), slots, seq_len, block_size)


def route(
    logits: Tensor,
    bias: Tensor | None = None,
    *,
    k: int,
    sigmoid: bool = False,
    groups: tuple[int, int, int] | None = None,
    renormalize: bool = False,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The weights and ids of each token's k experts. `groups` is their number, how many are kept, and how many of
    a group's best experts rank it."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    scores = wide.sigmoid() if sigmoid else wide.softmax(-1)
    merit = scores if bias is None else scores + bias
    if groups is not None:
        count, kept, top = groups
        grouped = torch.unflatten(merit, 1, (count, -1))
        losers = grouped.topk(top).values.sum(-1).topk(count - kept, largest=False).indices
        merit = grouped.scatter(1, losers[..., None].expand(-1, -1, grouped.shape[2]), float("-inf")).flatten(1)
    ids = merit.topk(k).indices
    weights = scores.gather(1, ids)
    if renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return (weights * scale).to(logits.dtype), ids


def by_expert(product: Callable[..., Tensor], rows: Sequence[Tensor], stacked: Sequence[Any], ids: Tensor) -> Tensor:
    """One product for each expert that was chosen, on the rows that chose it."""
    experts, order = ids.flatten().sort()
    used, counts = experts.unique_consecutive(return_counts=True)  # type: ignore[no-untyped-call]
    picked = [x[order // ids.shape[1]] if rows[0].ndim == 2 else x.flatten(0, 1)[order] for x in rows]
    results = []
    for expert, *parts in zip(used.tolist(), *(x.split(counts.tolist()) for x in picked)):  # type: ignore[no-untyped-call]
        if not 0 <= expert < len(stacked[0]):
            raise IndexError(f"expert {expert} is outside 0 to {len(stacked[0]) - 1}")
        results.append(product(*parts, *(each[expert] for each in stacked if each is not None)))
    return torch.cat(results)[order.argsort()].reshape(*ids.shape, -1)


def expert_linear(x: Tensor, weight: Tensor, ids: Tensor, bias: Tensor | None = None) -> Tensor:
    product = (lambda *own: widened(F.linear, *own)) if x.itemsize == 2 else F.linear
    return by_expert(product, [x], [weight, bias], ids)


def expert_sum(y: Tensor, weights: Tensor) -> Tensor:
    wide = torch.promote_types(y.dtype, torch.float32)
    return (y.to(wide) * weights.to(wide)[..., None]).sum(1).to(y.dtype)


def quantize(x: Tensor, scale: Tensor, offset: Tensor | int = 0) -> Tensor:
    steps = x.to(torch.promote_types(x.dtype, torch.float32)) / scale + offset
    return steps.round().clamp(-128, 127).to(torch.int8)


def dequantize(q: Tensor, scale: Tensor, offset: Tensor | int = 0, *, dtype: torch.dtype) -> Tensor:
    return ((q.to(torch.promote_types(dtype, torch.float32)) - offset) * scale).to(dtype)


def quantize_per_token(x: Tensor, levels: float) -> tuple[Tensor, Tensor]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    peak = wide.abs().amax(-1, keepdim=True)
    steps = wide / peak.masked_fill(peak == 0, 1) * levels
    return steps.round().clamp(-128, 127).to(torch.int8), (peak[..., 0] / levels).float()


def row_blocks(weight: Tensor) -> list[slice]:
    """A weight stays packed. It is widened a million bytes at a time, while it is multiplied."""
    count = max(1, 2**20 // weight.shape[1])
    return [slice(start, start + count) for start in range(0, len(weight), count)]


def integer_product(q: Tensor, weight: Tensor) -> Tensor:
    """Exact `q @ weight.T`. float32 holds a sum of 1,024 products of int8 exactly, and is fast on every device."""
    parts, blocks = q.float().split(1024, -1), []  # type: ignore[no-untyped-call]
    for rows in row_blocks(weight):
        columns = weight[rows].split(1024, -1)  # type: ignore[no-untyped-call]
        blocks.append(torch.stack([F.linear(a, b.float()).int() for a, b in zip(parts, columns)]).sum(0))
    return torch.cat(blocks, -1)


def static_linear(q: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | int = 0, *, dtype: torch.dtype) -> Tensor:
    return ((integer_product(q, weight) + bias).to(torch.promote_types(dtype, torch.float32)) * scale).to(dtype)


def dynamic_linear(
    q: Tensor, token_scale: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | int = 0, *, dtype: torch.dtype
) -> Tensor:
    sums = integer_product(q, weight).to(torch.promote_types(dtype, torch.float32))
    return (sums * scale * token_scale[..., None] + bias).to(dtype)


def weight_only_linear(
    x: Tensor, weight: Tensor, scale: Tensor, zero: Tensor, bias: Tensor | int = 0, *, bits: int
) -> Tensor:
    wide, blocks = x.to(torch.promote_types(x.dtype, torch.float32)), []
    for rows in row_blocks(weight):
        values = weight[rows]
        if bits == 4:
            values = torch.stack([((values & 15) ^ 8) - 8, values >> 4], -1)
        values = values.reshape(len(values), scale.shape[1], -1).to(wide.dtype)
        blocks.append(F.linear(wide, ((values - zero[rows, :, None]) * scale[rows, :, None]).flatten(1)))
    return (torch.cat(blocks, -1) + bias).to(x.dtype)


def expert_dynamic_linear(
    q: Tensor, token_scale: Tensor, weight: Tensor, scale: Tensor, ids: Tensor, *bias: Tensor, dtype: torch.dtype
) -> Tensor:
    return by_expert(lambda *own: dynamic_linear(*own, dtype=dtype), [q, token_scale], [weight, scale, *bias], ids)


def expert_weight_only_linear(
    x: Tensor, weight: Tensor, scale: Tensor, zero: Tensor, ids: Tensor, *bias: Tensor, bits: int
) -> Tensor:
    return by_expert(lambda *own: weight_only_linear(*own, bits=bits), [x], [weight, scale, zero, *bias], ids)


def all_reduce(x: Tensor) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


def all_gather(x: Tensor, axis: int, parts: Sequence[int], copies: Sequence[int] = ()) -> Tensor:
    slices = [x.new_empty(x.shape) for _ in range(ranks.COUNT)]
    dist.all_gather(slices, x.contiguous())
    return ranks.joined(slices, axis, parts, copies)


@functools.cache
def places(parts: tuple[int, ...], device: torch.device) -> Tensor:
    return ranks.places(parts).to(device)
