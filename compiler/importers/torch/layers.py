"""The ATen ops of torch.nn's layers: products, convolutions, pools, norms and attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ... import dims, ops
from ...dims import Size
from ...ir import Value
from .table import Call, converts, fixed_sizes, only


def _pair(sizes: Sequence[int], what: str) -> Any:
    return (fixed_sizes(sizes, what) * 2)[:2] or None


def _batched(c: Call, x: Value, apply: Callable[[Value], Value]) -> Value:
    """torch's layers also take one sample without its batch axis."""
    return apply(x) if x.rank == 4 else c.g.squeeze(apply(c.g.unsqueeze(x, 0)), 0)


@converts("matmul", "mm", "bmm", "mv", "dot")
def _matmul(c: Call, a: Value, b: Value) -> Value:
    return c.g(ops.Matmul(), a, b)


@converts("addmm", "baddbmm")
def _add_product(c: Call, bias: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    product = c.g(ops.Mul(), _matmul(c, a, b), alpha)
    return product if beta == 0 else c.g(ops.Add(), product, c.g(ops.Mul(), bias, beta))


@converts("linear")
def _linear(c: Call, x: Value, weight: Value, bias: Value | None) -> Value:
    if weight.rank == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return c.g(ops.Linear(), x, weight, *filter(None, [bias]))
    product = _matmul(c, x, c.g.swap(weight, 0, -1))
    return product if bias is None else c.g(ops.Add(), product, bias)


@converts("convolution")
def _convolution(
    c: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    g = c.g
    only(weight.rank in (3, 4), "a convolution in 3-D")
    if weight.rank == 3 and not transposed:
        line = ops.Conv1d(stride=stride[0], padding=padding[0], dilation=dilation[0], groups=groups)
        return g(line, x, weight, *filter(None, [bias]))
    if weight.rank == 3:
        flat = (g.unsqueeze(x, 2), g.unsqueeze(weight, 2), bias, (1, *stride), (0, *padding), (1, *dilation))
        return g.squeeze(_convolution(c, *flat, True, (0, *output_padding), groups), 2)
    sizes = {"stride": stride, "padding": padding, "dilation": dilation}
    sizes |= {"output_padding": output_padding} if transposed else {}
    kind = ops.ConvTranspose2d if transposed else ops.Conv2d
    return g(kind(groups=groups, **{key: _pair(sizes[key], key) for key in sizes}), x, weight, *filter(None, [bias]))


@converts("max_pool2d", "max_pool2d_with_indices")
def _max_pool(c: Call, x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Value:
    only(set(dilation) == {1}, "a dilated pool")
    window = _pair(kernel, "a window"), _pair(stride, "a stride"), _pair(padding, "padding")
    op = ops.MaxPool2d(kernel=window[0], stride=window[1], padding=window[2], ceil_mode=ceil_mode)
    return _batched(c, x, lambda x: c.g(op, x))


@converts("avg_pool2d")
def _avg_pool(c: Call, x: Value, kernel: Any, stride: Any, padding: Any, ceil: bool, pad: bool, divisor: Any) -> Value:
    only(divisor is None, "divisor_override")
    if tuple(kernel) == x.shape[-2:] and not any(padding):
        return _adaptive_avg(c, x, (1, 1))
    window = _pair(kernel, "a window"), _pair(stride, "a stride"), _pair(padding, "padding")
    op = ops.AvgPool2d(kernel=window[0], stride=window[1], padding=window[2], ceil_mode=ceil, count_include_pad=pad)
    return _batched(c, x, lambda x: c.g(op, x))


@converts("avg_pool3d")
def _avg_pool_in_depth(c: Call, x: Value, kernel: Any, stride: Any, padding: Any, *options: Any) -> Value:
    """Along the depth alone, which is how torch writes LocalResponseNorm."""
    window = [(list(each) * 3)[:3] for each in (kernel, stride or kernel, padding)]
    only([each[1:] for each in window] == [[1, 1], [1, 1], [0, 0]], "a pool in 3-D")
    flat = c.g.reshape(x, *x.shape[:-2], dims.product(x.shape[-2:]))
    pooled = _avg_pool(c, flat, window[0][:2], window[1][:2], window[2][:2], *options)
    return c.g.reshape(pooled, *pooled.shape[:-1], *x.shape[-2:])


@converts("adaptive_avg_pool2d", "_adaptive_avg_pool2d")
def _adaptive_avg(c: Call, x: Value, size: Sequence[int]) -> Value:
    return _batched(c, x, lambda x: c.g(ops.AdaptiveAvgPool2d(size=_pair(size, "a size")), x))


@converts("adaptive_max_pool2d")
def _adaptive_max(c: Call, x: Value, size: Sequence[int]) -> Value:
    return _batched(c, x, lambda x: c.g(ops.AdaptiveMaxPool2d(size=_pair(size, "a size")), x))


_RESIZES = {"upsample_nearest": "nearest", "_upsample_nearest_exact": "nearest_exact", "upsample_linear": "bilinear"}
_RESIZES |= {"upsample_bilinear": "bilinear", "upsample_bicubic": "bicubic"}


@converts(*(f"{name}{count}d" for name in _RESIZES for count in (1, 2)))
def _resize(c: Call, x: Value, size: Sequence[Size] | None, *rest: Any) -> Value:
    mode: Any = _RESIZES[str(c.node.target).split(".")[1][:-2]]
    align_corners, *scales = (False, *rest) if mode.startswith("nearest") else rest
    factors = [each for scale in scales for each in (scale if isinstance(scale, list | tuple) else [scale]) if each]
    scaled = [_scaled(old, factor, align_corners) for old, factor in zip(x.shape[2:], factors, strict=False)]
    sizes = size or scaled
    if x.rank == 3:
        op = ops.Resize(size=(1, sizes[0]), mode=mode, align_corners=align_corners)
        return c.g.squeeze(c.g(op, c.g.unsqueeze(x, 2)), 2)
    return c.g(ops.Resize(size=(sizes[0], sizes[1]), mode=mode, align_corners=align_corners), x)


def _scaled(size: Size, factor: float, align_corners: bool) -> Size:
    """Without `align_corners` torch samples by the factor as given, and the spec's op by the ratio of the sizes."""
    if isinstance(size, int):
        only(align_corners or (size * factor) % 1 == 0, "a scale factor that gives no whole size")
        return int(size * factor)
    top, bottom = float(factor).as_integer_ratio()
    is_whole = dims.exact_quotient(size * top, bottom) is not None
    only(align_corners or is_whole, f"a scale factor of {factor} on the free size {size}")
    only(bottom <= 1024, f"a scale factor of {factor} on a free size")  # torch rounds its product, in floats
    return size * top // bottom


def _affine(c: Call, shape: Sequence[Size], weight: Value | None, bias: Value | None) -> list[Value]:
    return [c.tensor(each) for each in (weight or c.g.full(1, c.dtype, *shape), bias) if each]


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(c: Call, x: Value, weight: Any, bias: Any, mean: Value, var: Value, _: float, eps: float) -> Value:
    affine = _affine(c, mean.shape, weight, bias or c.g.full(0, c.dtype, *mean.shape))
    return c.g(ops.BatchNorm(eps=eps), x, *affine, c.tensor(mean), c.tensor(var))


@converts("_native_batch_norm_legit")
def _batch_norm_by_the_batch(c: Call, x: Value, weight: Any, bias: Any, _own: bool, _: float, eps: float) -> Value:
    """Without running statistics, each channel is normed over the whole batch."""
    g, (channels,) = c.g, fixed_sizes(x.shape[1:2], "a count of channels")
    by_channel = g.swap(x, 0, 1)
    whole = g.reshape(by_channel, 1, channels, dims.product(by_channel.shape[1:]))
    return g.swap(g.reshape(_group_norm(c, whole, channels, weight, bias, eps, False), *by_channel.shape), 0, 1)


@converts("instance_norm")
def _instance_norm(c: Call, x: Value, weight: Any, bias: Any, mean: Any, var: Any, own: bool, *rest: Any) -> Value:
    _, eps, _ = rest
    if not own:
        return _batch_norm(c, x, weight, bias, mean, var, 0, eps)
    return _group_norm(c, x, fixed_sizes(x.shape[1:2], "a count of channels")[0], weight, bias, eps, False)


@converts("group_norm")
def _group_norm(c: Call, x: Value, groups: int, weight: Any, bias: Any, eps: float, _cudnn: bool) -> Value:
    return c.g(ops.GroupNorm(groups=groups, eps=eps), x, *_affine(c, x.shape[1:2], weight, bias))


@converts("layer_norm", "native_layer_norm")
def _layer_norm(c: Call, x: Value, shape: Any, weight: Any, bias: Any, eps: float, _cudnn: bool = False) -> Value:
    return c.g(ops.LayerNorm(eps=eps), x, *_affine(c, shape, weight, bias))


@converts("native_group_norm")
def _native_group_norm(c: Call, x: Value, weight: Any, bias: Any, *sizes_groups_and_eps: Any) -> Value:
    *_, groups, eps = sizes_groups_and_eps
    return _group_norm(c, x, groups, weight, bias, eps, False)


@converts("rms_norm")
def _rms_norm(c: Call, x: Value, shape: Any, weight: Any, eps: float | None) -> Value:
    op = ops.RmsNorm(eps=2 * x.dtype.wide.roundoff if eps is None else eps)
    return c.g(op, x, *_affine(c, shape, weight, None))


@converts("scaled_dot_product_attention")
def _attention(
    c: Call,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    dropout: float,
    causal: bool,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Value:
    g = c.g
    only(dropout == 0, "attention with dropout")
    if isinstance(scale, Value):
        q, scale = g(ops.Mul(), q, c.tensor(scale)), 1
    leading = q.shape[:-2]

    def by_head(x: Value, batch: Sequence[Size]) -> Value:
        """All the axes before the heads as one."""
        x = g.reshape(x, *[1] * (max(q.rank, 3) - x.rank), *x.shape)
        if q.rank == 3:
            return g.unsqueeze(g.expand(x, *batch[:1] or x.shape[:1], *x.shape[1:]), 1)
        x = g.expand(x, *batch[: len(leading) - 1], *x.shape[-3:]) if batch else x
        return g.reshape(x, dims.product(x.shape[:-3]), *x.shape[-3:])

    masks = [each if q.rank == 4 else by_head(each, leading if q.rank > 4 else ()) for each in [mask] if each]
    attended = g(ops.Sdpa(scale=scale, causal=causal), *(by_head(x, leading) for x in (q, k, v)), *masks)
    return g.reshape(attended, *q.shape[:-1], v.shape[-1])
