"""The ATen ops of torch.nn's layers: products, convolutions, norms and attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ... import dims, ops
from ...dims import Size
from ...ir import Value
from .table import Call, converts, fixed_sizes, only


def _pair(sizes: Sequence[int], what: str) -> Any:
    return (fixed_sizes(sizes, what) * 2)[:2] or None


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
