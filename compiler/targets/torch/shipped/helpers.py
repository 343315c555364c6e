"""The functions that `model.py` gets if it calls them. Their bodies may use only what its template imports."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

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
    mean, var = (given.detach() if isinstance(given, nn.Parameter) else given for given in (mean, var))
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


def cache_write(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Writes in place, and skips negative slots. The caches stay out of the autograd graph."""
    kept = slots >= 0
    blocks, offsets = slots[kept] // k_cache.shape[1], slots[kept] % k_cache.shape[1]
    k_cache[blocks, offsets] = k[kept].detach()
    v_cache[blocks, offsets] = v[kept].detach()
    return k_cache, v_cache


def all_reduce(x: Tensor) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


def all_gather(x: Tensor, axis: int, parts: Sequence[int]) -> Tensor:
    slices = [x.new_empty(x.shape) for _ in range(ranks.COUNT)]
    dist.all_gather(slices, x.contiguous())
    return ranks.joined(slices, axis, parts)


@functools.cache
def places(parts: tuple[int, ...], device: torch.device) -> Tensor:
    return ranks.places(parts).to(device)
