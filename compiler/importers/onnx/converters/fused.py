"""The fused ops that onnxruntime's optimisers write, in the domain com.microsoft."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .... import ops
from ....dtypes import I32
from ....ir import Value
from ..builder import OnnxBuilder
from . import elementwise, products, spatial
from .attention import attend, heads_apart, heads_together
from .elementwise import added, scaled
from .movement import cut
from .table import MICROSOFT, Ints, choose, converts, require, with_attributes_of

_fused = partial(converts, first=1, last=1, domain=MICROSOFT)


@_fused("Gelu")
@_fused("BiasGelu")
def gelu(g: OnnxBuilder, x: Value, bias: Value | None = None) -> Value:
    return g(ops.Gelu(), added(g, x, bias))


@_fused("FastGelu")
def fast_gelu(g: OnnxBuilder, x: Value, bias: Value | None = None) -> Value:
    return g(ops.Gelu(approximate="tanh"), added(g, x, bias))


@_fused("QuickGelu")
def quick_gelu(g: OnnxBuilder, x: Value, *, alpha: float = 1.702) -> Value:
    return elementwise.swish(g, x, alpha=alpha)


@_fused("FusedMatMul")
def matmul(
    g: OnnxBuilder,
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
        x = g.transpose(x, *range(1, x.rank - 1), 0, x.rank - 1) if batch else x
        return g.swap(x, -1, -2) if last and x.rank > 1 else x

    return scaled(g, g(ops.Matmul(), turned(a, transBatchA, transA), turned(b, transBatchB, transB)), alpha)


def _activated(g: OnnxBuilder, x: Value, activation: str, numbers: Sequence[float | None]) -> Value:
    alpha, beta = (*numbers, None, None)[:2]
    given = {name: number for name, number in (("alpha", alpha), ("beta", beta)) if number is not None}
    choices: dict[str, Callable[[], Value]] = {
        "": lambda: x,
        "Relu": lambda: g(ops.Relu(), x),
        "Tanh": lambda: g(ops.Tanh(), x),
        "Sigmoid": lambda: g(ops.Sigmoid(), x),
        "Clip": lambda: elementwise.clip(g, x, min=alpha, max=beta),
        "LeakyRelu": lambda: elementwise.leaky_relu(g, x, alpha=given.get("alpha", 0.01)),
        "HardSigmoid": lambda: elementwise.hard_sigmoid(g, x, **given),
    }
    return choose("the activation", activation, choices)()


@_fused("FusedGemm")
@with_attributes_of(products.gemm)
def gemm(
    g: OnnxBuilder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    **given: Any,
) -> Value:
    y = products.gemm(g, a, b, c, **given)
    return _activated(g, y, activation, (activation_alpha, activation_beta))


@_fused("FusedConv")
@with_attributes_of(spatial.conv)
def conv(
    g: OnnxBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    skip: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **given: Any,
) -> Value:
    y = spatial.conv(g, x, weight, bias, **given)
    return _activated(g, added(g, y, skip), activation, activation_params)


@_fused("SkipLayerNormalization")
def skip_layer_norm(
    g: OnnxBuilder,
    x: Value,
    skip: Value,
    gain: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value | None, ...]:
    summed = added(g, x, bias, skip)
    return g(ops.LayerNorm(eps=epsilon), summed, gain, *filter(None, [shift])), None, None, summed


@_fused("SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    g: OnnxBuilder, x: Value, skip: Value, gain: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value | None, ...]:
    summed = added(g, x, bias, skip)
    return g(ops.RmsNorm(eps=epsilon), summed, gain), None, None, summed


@_fused("EmbedLayerNormalization")
def embed_layer_norm(
    g: OnnxBuilder,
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
    placed = g(ops.Gather(), places, positions) if positions else g.slice(places, 0, 0, ids.shape[1])
    summed = added(g, g(ops.Gather(), words, ids), placed, segments and kinds and g(ops.Gather(), kinds, segments))
    lengths = g(ops.Sum(axes=(1,)), g.cast(g(ops.Equal(), mask, 1), I32)) if mask and mask_index_type == 1 else None
    return g(ops.LayerNorm(eps=epsilon), summed, gain, shift), lengths, summed


def _attended(
    g: OnnxBuilder,
    parts: Sequence[Value],
    padding: Value | None,
    bias: Value | None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Value:
    """`padding` holds each sequence's length, or 1 for each key that counts. The others get a finite penalty."""
    q, k, v = (x if x.rank == 4 else heads_apart(g, x, num_heads) for x in parts)
    if padding is not None:
        if padding.rank == 1:
            g.free.equate(padding.shape[0], q.shape[0])
            require(padding.shape == q.shape[:1], "a mask given as start and end positions is not implemented")
            kept = g(ops.Less(), g.cast(g.positions(k.shape[2]), padding.dtype), g.unsqueeze(padding, 1))
        else:
            require(padding.rank <= 3, "a 4-D mask is not implemented")
            kept = g(ops.Greater(), padding, 0)
        kept = g.unsqueeze(kept, *range(1, 5 - kept.rank))
        bias = added(g, g(ops.Where(), kept, 0, g.constant(max(mask_filter_value, -q.dtype.largest), q.dtype)), bias)
    require(not unidirectional or q.shape[2] == k.shape[2], "unidirectional cross-attention is not implemented")
    return heads_together(g, attend(g, q, k, v, bias, scale or None, bool(unidirectional)))


@_fused("Attention")
@with_attributes_of(_attended)
def attention(
    g: OnnxBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    padding: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    *,
    qkv_hidden_sizes: Ints = (),
    **given: Any,
) -> Value:
    require(past is None, "the input past (a KV cache) is not implemented")
    parts = cut(g, added(g, g(ops.Matmul(), x, weight), bias), 2, qkv_hidden_sizes or [weight.shape[1] // 3] * 3)
    return _attended(g, parts, padding, score_bias, **given)


@_fused("MultiHeadAttention")
@with_attributes_of(_attended)
def multi_head_attention(
    g: OnnxBuilder,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    padding: Value | None = None,
    score_bias: Value | None = None,
    **given: Any,
) -> Value:
    parts = [q, k, v]
    require(all(x is not None and x.rank == 3 for x in parts), "packed or 4-D inputs are not implemented")
    if bias is not None:
        parts = [added(g, *pair) for pair in zip(parts, cut(g, bias, 0, [x.shape[2] for x in parts]), strict=True)]
    return _attended(g, parts, padding, score_bias, **given)
