"""Resize, and Upsample, which came before it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....dims import Size
from ....dtypes import F32
from ....ir import Value
from ....ops.contract.checks import fixed, normal_axis
from ...common import filters
from ...common.resizing import COORDINATES, ROUNDINGS, Axis, Method, resized, scaled_axis, scaled_size
from ..builder import OnnxBuilder
from .movement import sizes_in
from .table import Ints, choose, converts, require


def _filter(mode: str, slope: float = -0.75, antialias: int = 0) -> filters.Filter | None:
    cubic = filters.cubic(slope, nested=bool(antialias))
    return choose("mode", mode, {"nearest": None, "linear": filters.LINEAR, "cubic": cubic})


def _scaled(x: Value, axis: int, scale: float) -> Axis:
    require(0 < scale < math.inf, f"a scale of {scale} is not positive")
    return scaled_axis(x, axis, scale, scaled_size(x.shape[axis], scale, F32))


def _sized(x: Value, axes: Ints, sizes: Sequence[Size], policy: str) -> list[Axis]:
    asked = [Axis(axis, x.shape[axis], size, None) for axis, size in zip(axes, sizes, strict=True)]
    pick = choose("keep_aspect_ratio_policy", policy, {"stretch": None, "not_larger": min, "not_smaller": max})
    if pick is None:
        return asked
    pairs = [[fixed(size, "X", "to keep the aspect ratio, a size") for size in (each.old, each.new)] for each in asked]
    scale = pick(new / old for old, new in pairs)
    return [Axis(axis, old, int(scale * old + 0.5), scale) for axis, (old, _) in zip(axes, pairs, strict=True)]


@converts("Resize", 10, 19)
def resize(
    g: OnnxBuilder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    """`roi` and `extrapolation_value` bear only on tf_crop_and_resize, which is refused."""
    if g.version == 10:
        return upsample(g, x, roi, mode=mode)
    axes = [normal_axis(axis, x.type) for axis in axes or range(x.rank)]
    choose("coordinate_transformation_mode", coordinate_transformation_mode, dict.fromkeys(COORDINATES))
    choose("nearest_mode", nearest_mode, ROUNDINGS)
    filter = _filter(mode, cubic_coeff_a, antialias)
    method = Method(coordinate_transformation_mode, filter, nearest_mode, bool(antialias), bool(exclude_outside))
    if sizes is not None and sizes.type.numel:
        return resized(g, x, _sized(x, axes, sizes_in(g, sizes, "sizes"), keep_aspect_ratio_policy), method)
    require(scales, "it has neither scales nor sizes")
    factors = g.numbers(scales, "scales") if scales else []
    return resized(g, x, [_scaled(x, *pair) for pair in zip(axes, _plain(factors), strict=True)], method)


@converts("Upsample", 7, 9)
def upsample(
    g: OnnxBuilder, x: Value, given: Value | None = None, *, mode: str = "nearest", scales: Sequence[float] = ()
) -> Value:
    scales = scales if given is None else _plain(g.numbers(given, "scales"))
    require(
        min(scales) >= 1,
        "before opset 11, ONNX runtimes disagree on the result for a scale below 1; export with opset 11 or later",
    )
    axes = [_scaled(x, *pair) for pair in zip(range(x.rank), scales, strict=True)]
    return resized(g, x, axes, Method("asymmetric", _filter(mode)))


def _plain(scales: list[float]) -> list[float]:
    require(all(isinstance(scale, int | float) for scale in scales), f"scales must be fixed, and is {scales}")
    return scales
