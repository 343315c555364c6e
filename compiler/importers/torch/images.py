"""ATen's pools, and its ops that resize."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ... import dims, ops
from ...dims import Dim, Size
from ...ir import Value
from ...ops.contract.tensors import Array
from ..common import filters, pooling
from ..common.pooling import Window
from ..common.resizing import Axis, Method, adaptive_pool, resized, scaled_axis, scaled_size
from .table import Call, converts, fixed_sizes, name_of

_SMALL_IMAGE = 128
"""Up to this height plus width, torch has another kernel for the nearest element."""


def _bicubic_rows(rows: Array, each: Axis) -> Array:
    """The terms of its weights cancel, and which steps torch fuses depends on the CPU. So no formula gives them."""
    image = torch.from_numpy(rows)[None, :, None]
    result: Array = torch.ops.aten.upsample_bicubic2d(image, [1, each.new], False, None, each.scale)[0, :, 0].numpy()
    return result


_METHODS = {
    "nearest": Method("asymmetric"),
    "nearest_exact": Method("tf_half_pixel_for_nn"),
    **dict.fromkeys(("linear", "bilinear", "trilinear"), Method("half_pixel", filters.LINEAR)),
    "bicubic": Method("half_pixel", filters.cubic(-0.75), on_rows=_bicubic_rows),
    "bilinear_aa": Method("half_pixel", filters.LINEAR, antialias=True, exclude_outside=True),
    "bicubic_aa": Method(
        "half_pixel", filters.cubic(-0.5, nested=True, fused=True), antialias=True, exclude_outside=True
    ),
    "lanczos_aa": Method("half_pixel", filters.lanczos(3), antialias=True, exclude_outside=True),
}


def _count_of_axes(c: Call) -> int:
    return int(re.findall(r"(\d)d", name_of(c.node.target))[0])


def _batched(c: Call, x: Value) -> Value:
    """torch's pools also take one sample without its batch axis."""
    return x if x.rank == _count_of_axes(c) + 2 else c.g.unsqueeze(x, 0)


def _like(c: Call, x: Value, y: Value) -> Value:
    return y if y.rank == x.rank else c.g.squeeze(y, 0)


def _windows(c: Call, kernel: Any, stride: Any, padding: Any, dilation: Any = (1,)) -> list[Window]:
    count = _count_of_axes(c)
    given = (kernel, stride or kernel, dilation, padding, padding)
    return list(map(Window, *((fixed_sizes(sizes, "a window") * count)[:count] for sizes in given)))


@converts("max_pool2d", "max_pool2d_with_indices", "max_pool3d_with_indices")
def _max_pool(c: Call, x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Value:
    windows = _windows(c, kernel, stride, padding, dilation)
    return _like(c, x, pooling.max_pool(c.g, _batched(c, x), windows, ceil_mode))


@converts("avg_pool2d", "avg_pool3d")
def _avg_pool(c: Call, x: Value, kernel: Any, stride: Any, padding: Any, ceil: bool, pad: bool, divisor: Any) -> Value:
    g, image = c.g, _batched(c, x)
    if tuple(kernel) == image.shape[2:] and not any(padding) and divisor is None:
        return _adaptive(c, x, [1] * len(kernel))
    windows = _windows(c, kernel, stride, padding)
    if divisor is not None:
        return _like(c, x, g(ops.Div(), pooling.sum_pool(g, g.widen(image), windows, ceil), divisor))
    if windows[1:] != [Window(1)] * 2:
        return _like(c, x, pooling.average_pool(g, image, windows, ceil, pad))
    # Along the depth alone, which is how torch writes LocalResponseNorm.
    y = pooling.average_pool(g, g.reshape(image, *image.shape[:3], dims.product(x.shape[-2:])), windows[:2], ceil, pad)
    return g.reshape(y, *x.shape[:-3], y.shape[2], *x.shape[-2:])


@converts("adaptive_avg_pool2d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
@converts("adaptive_max_pool2d", "adaptive_max_pool3d")
def _adaptive(c: Call, x: Value, size: Sequence[Size]) -> Value:
    image, largest = _batched(c, x), "max" in name_of(c.node.target)
    sizes = (list(size) * 3)[: image.rank - 2]
    if image.rank == 4 and not dims.symbols(*sizes):
        kind = ops.AdaptiveMaxPool2d if largest else ops.AdaptiveAvgPool2d
        return _like(c, x, c.g(kind.model_validate({"size": sizes}), image))
    axes = [Axis(axis, image.shape[axis], new) for axis, new in enumerate(sizes, 2)]
    return _like(c, x, adaptive_pool(c.g, image, axes, largest=largest))


@converts(*(f"{name}{count}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for count in (1, 2, 3)))
@converts("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d")
@converts("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa")
def _resize(c: Call, x: Value, size: Sequence[Size] | None, *rest: Any) -> Value:
    """Without `align_corners` torch samples by a scale factor as it is given, and not by the ratio of the sizes."""
    kind = re.sub(r"_?upsample_|\dd", "", name_of(c.node.target))
    method = replace(_METHODS[kind], arithmetic="fused")
    align_corners, *scales = rest if method.filter else (False, *rest)
    factors = [each for scale in scales for each in (scale if isinstance(scale, list | tuple) else [scale])]
    olds, factors = x.shape[2:], [*factors, None, None][: x.rank - 2]
    news = size or list(map(scaled_size, olds, factors))
    # Some kernels pay no heed to the factor where an axis keeps its size, or where it doubles.
    whole = [1] if kind.endswith(("linear", "aa")) else []
    if kind == "nearest" and x.rank == 4 and dims.bounds(sum(news))[0] <= _SMALL_IMAGE:
        whole = [1, 2]
    axes = []
    for axis, (old, new, factor) in enumerate(zip(olds, news, factors, strict=True), 2):
        if align_corners or not factor or any(new == old * times for times in whole):
            axes.append(Axis(axis, old, new, between_corners=align_corners and method.antialias))
            continue
        axes.append(scaled_axis(x, axis, factor, new))
        if isinstance(old, Dim) and int(factor) in whole and 0 < factor % 1 < 0.5:
            c.g.note(
                f"When {old} is below {math.ceil(1 / (factor % 1))}, "
                f"torch's resize by {factor:g} may give a different result from the spec's."
            )
    aligned = align_corners and not method.antialias
    return resized(c.g, x, axes, replace(method, coordinates="align_corners", on_rows=None) if aligned else method)
