"""The fused ops that onnxruntime's optimisers write, in the domain com.microsoft."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .... import ops
from ....dtypes import I32
from ....ir import Value
from ..draft import OnnxDraft
from . import elementwise, products, spatial
from .attention import attend, heads_apart, heads_together
from .elementwise import added, scaled
from .movement import cut
from .table import MICROSOFT, Ints, choose, require, rule

_fused = partial(rule, first=1, last=1, domain=MICROSOFT)


@_fused("Gelu")
@_fused("BiasGelu")
def gelu(d: OnnxDraft, x: Value, bias: Value | None = None) -> Value:
    return d(ops.Gelu(), added(d, x, bias))


@_fused("FastGelu")
def fast_gelu(d: OnnxDraft, x: Value, bias: Value | None = None) -> Value:
    return d(ops.Gelu(approximate="tanh"), added(d, x, bias))


@_fused("QuickGelu")
def quick_gelu(d: OnnxDraft, x: Value, *, alpha: float = 1.702) -> Value:
    return elementwise.swish(d, x, alpha=alpha)


@_fused("FusedMatMul")
def matmul(
    d: OnnxDraft,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def turned(x: Value, batch: int, last: int) -> Value:
        x = d.transpose(x, *range(1, x.rank - 1), 0, x.rank - 1) if batch else x
        return d.swap(x, -1, -2) if last and x.rank > 1 else x

    return scaled(d, d(ops.Matmul(), turned(a, transBatchA, transA), turned(b, transBatchB, transB)), alpha)


def _activated(d: OnnxDraft, x: Value, activation: str, numbers: Sequence[float | None]) -> Value:
    alpha, beta = (*numbers, None, None)[:2]
    given = {name: number for name, number in (("alpha", alpha), ("beta", beta)) if number is not None}
    choices: dict[str, Callable[[], Value]] = {
        "": lambda: x,
        "Relu": lambda: d(ops.Relu(), x),
        "Tanh": lambda: d(ops.Tanh(), x),
        "Sigmoid": lambda: d(ops.Sigmoid(), x),
        "Clip": lambda: elementwise.clip(d, x, min=alpha, max=beta),
        "LeakyRelu": lambda: elementwise.leaky_relu(d, x, alpha=given.get("alpha", 0.01)),
        "HardSigmoid": lambda: elementwise.hard_sigmoid(d, x, **given),
    }
    return choose("the activation", activation, choices)()


@_fused("FusedGemm")
def gemm(
    d: OnnxDraft,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
) -> Value:
    y = products.gemm(d, a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(d, y, activation, (activation_alpha, activation_beta))


@_fused("FusedConv")
def conv(
    d: OnnxDraft,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    skip: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    y = spatial.conv(d, x, weight, bias, auto_pad=auto_pad, group=group, **window)
    return _activated(d, added(d, y, skip), activation, activation_params)


@_fused("SkipLayerNormalization")
def skip_layer_norm(
    d: OnnxDraft,
    x: Value,
    skip: Value,
    gain: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value | None, ...]:
    summed = added(d, x, bias, skip)
    return d(ops.LayerNorm(eps=epsilon), summed, gain, *filter(None, [shift])), None, None, summed


@_fused("SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    d: OnnxDraft, x: Value, skip: Value, gain: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value | None, ...]:
    summed = added(d, x, bias, skip)
    return d(ops.RmsNorm(eps=epsilon), summed, gain), None, None, summed


@_fused("EmbedLayerNormalization")
def embed_layer_norm(
    d: OnnxDraft,
    ids: Value,
    segments: Value | None,
    words: Value,
    places: Value,
    kinds: Value | None,
    gain: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value | None, ...]:
    placed = d(ops.Gather(), places, positions) if positions else d.slice(places, 0, 0, ids.shape[1])
    summed = added(d, d(ops.Gather(), words, ids), placed, segments and kinds and d(ops.Gather(), kinds, segments))
    lengths = d(ops.Sum(axes=(1,)), d.cast(d(ops.Equal(), mask, 1), I32)) if mask and mask_index_type == 1 else None
    return d(ops.LayerNorm(eps=epsilon), summed, gain, shift), lengths, summed


def _attended(d: OnnxDraft, parts: Sequence[Value], padding: Value | None, bias: Value | None, **given: Any) -> Value:
    """`padding` holds each sequence's length, or 1 for each key that counts. The others get a finite penalty."""
    q, k, v = (x if x.rank == 4 else heads_apart(d, x, given["heads"]) for x in parts)
    if padding is not None:
        if padding.rank == 1:
            d.free.equate(padding.shape[0], q.shape[0])
            require(padding.shape == q.shape[:1], "a mask of starts and ends is not implemented")
            kept = d(ops.Less(), d.cast(d.positions(k.shape[2]), padding.dtype), d.unsqueeze(padding, 1))
        else:
            require(padding.rank <= 3, "a 4-D mask is not implemented")
            kept = d(ops.Greater(), padding, 0)
        kept = d.unsqueeze(kept, *range(1, 5 - kept.rank))
        bias = added(d, d(ops.Where(), kept, 0, d.constant(max(given["penalty"], -q.dtype.largest), q.dtype)), bias)
    require(not given["causal"] or q.shape[2] == k.shape[2], "unidirectional cross-attention is not implemented")
    return heads_together(d, attend(d, q, k, v, bias, given["scale"] or None, bool(given["causal"])))


@_fused("Attention")
def attention(
    d: OnnxDraft,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    padding: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: Ints = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Value:
    require(past is None, "past is not implemented")
    parts = cut(d, added(d, d(ops.Matmul(), x, weight), bias), 2, qkv_hidden_sizes or [weight.shape[1] // 3] * 3)
    return _attended(
        d, parts, padding, score_bias, heads=num_heads, penalty=mask_filter_value, scale=scale, causal=unidirectional
    )


@_fused("MultiHeadAttention")
def multi_head_attention(
    d: OnnxDraft,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    padding: Value | None = None,
    score_bias: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Value:
    parts = [q, k, v]
    require(all(x is not None and x.rank == 3 for x in parts), "packed or 4-D inputs are not implemented")
    if bias is not None:
        parts = [added(d, *pair) for pair in zip(parts, cut(d, bias, 0, [x.shape[2] for x in parts]), strict=True)]
    return _attended(
        d, parts, padding, score_bias, heads=num_heads, penalty=mask_filter_value, scale=scale, causal=unidirectional
    )
