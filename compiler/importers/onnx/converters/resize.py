"""Resize, as the spec's op where it means the same, and else as a weighted gather along each axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from .... import ops
from ....dims import Size
from ....dtypes import I64
from ....ir import Value
from ....ops.contract.checks import fixed, normal_axis
from ....ops.contract.tensors import Array
from ..builder import OnnxBuilder
from .movement import sizes_in
from .table import Ints, choose, converts, require

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_CENTRED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")


@dataclass(frozen=True)
class _Axis:
    axis: int
    old: Size
    new: Size
    scale: float | None
    """None where it is `new / old`."""


@dataclass(frozen=True)
class _Method:
    mode: str
    coordinates: str
    rounding: str
    cubic: float = -0.75
    exclude_outside: int = 0
    antialias: int = 0

    def as_op(self, axes: Sequence[_Axis]) -> dict[str, object] | None:
        """The attributes of the spec's op that does the same."""
        uneven = any(each.scale is not None for each in axes) and self.coordinates != "align_corners"
        if uneven or self.antialias or self.exclude_outside:
            return None
        centred = self.coordinates in _CENTRED
        if self.coordinates == "pytorch_half_pixel" and any(each.new == 1 != each.old for each in axes):
            return None
        if self.mode == "nearest":
            whole = all(each.new % each.old == 0 for each in axes)
            if (self.coordinates, self.rounding) == ("asymmetric", "floor"):
                return {"mode": "nearest"}
            rounds = self.rounding == "round_prefer_ceil" or (whole and self.rounding == "round_prefer_floor")
            return {"mode": "nearest_exact"} if centred and rounds else None
        if (centred or self.coordinates == "align_corners") and (self.mode == "linear" or self.cubic == -0.75):
            return {"mode": f"bi{self.mode}", "align_corners": not centred}
        return None

    def places(self, old: int, new: int, scale: np.float32) -> Array:
        """Where in the input each element of the output lies. Runtimes take it in float32, which settles ties."""
        steps, half = np.arange(new, dtype=np.float32), np.float32(0.5)
        centres = (steps + half) / scale - half
        offset = old * half * (np.float32(1) - np.float32(new) / (scale * np.float32(old)))
        choices: dict[str, Array] = {
            "half_pixel": centres,
            "half_pixel_symmetric": offset + (steps.astype(np.float64) + 0.5) / scale - 0.5,
            "pytorch_half_pixel": centres * (new > 1),
            "align_corners": steps * (old - 1) / max(new - 1, 1),
            "asymmetric": steps / scale,
            "tf_half_pixel_for_nn": (steps + half) / scale,
        }
        return choose("coordinate_transformation_mode", self.coordinates, choices).astype(np.float32)

    def weights(self, taps: Array, places: Array, squeeze: np.float32) -> Array:
        """In float32 and in the order that runtimes take, since their rounding here outweighs that of the sum."""
        distance = np.abs((taps - (places + 0.5) + 0.5) * squeeze if self.antialias else taps - places)
        if self.mode == "linear":
            return np.maximum(1 - distance, 0)
        slope = self.cubic
        near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
        if self.antialias:
            far = (((distance - 5) * distance + 8) * distance - 4) * slope
        else:
            far = ((slope * distance - 5 * slope) * distance + 8 * slope) * distance - 4 * slope
        return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _along(g: OnnxBuilder, x: Value, each: _Axis, method: _Method) -> Value:
    old, new = (fixed(size, "X", "for this way of resizing, a size") for size in (each.old, each.new))
    scale = np.float32(new / old if each.scale is None else each.scale)
    places, gather = method.places(old, new, scale), ops.Gather(axis=each.axis)
    if method.mode == "nearest":
        nearest = choose("nearest_mode", method.rounding, _ROUNDINGS)(places)
        return g(gather, x, g.constant(nearest.clip(0, old - 1), I64))
    squeeze = np.float32(min(float(scale), 1) if method.antialias else 1)
    reach = math.ceil((1 if method.mode == "linear" else 2) / squeeze)
    taps = np.floor(places)[:, None] + np.arange(1 - reach, reach + 1, dtype=np.float32)
    weights = method.weights(taps, places[:, None], squeeze).astype(np.float64)
    if method.exclude_outside:
        weights *= (taps >= 0) & (taps < old)
    if method.exclude_outside or method.antialias:
        weights /= weights.sum(1, keepdims=True)
    weights = weights.reshape(*taps.shape, *[1] * (x.rank - 1 - each.axis))
    require(x.dtype.is_float, f"interpolating {x.dtype} is not implemented")
    picked = g(gather, x, g.constant(taps.clip(0, old - 1), I64))
    return g(ops.Sum(axes=(each.axis + 1,)), g(ops.Mul(), picked, g.constant(weights, x.dtype)))


def _scaled(g: OnnxBuilder, x: Value, axis: int, scale: float) -> _Axis:
    require(0 < scale < math.inf, f"a scale of {scale} is not positive")
    old, ratio = x.shape[axis], Fraction(scale)
    if isinstance(old, int):
        new = int(np.float32(old) * np.float32(scale))  # as runtimes have it: 0.7 is a little less, yet 10 become 7
        return _Axis(axis, old, new, None if new == old * ratio else scale)
    g.free.equate(old * ratio.numerator % ratio.denominator, 0)
    whole = old * ratio.numerator % ratio.denominator == 0
    return _Axis(axis, old, old * ratio.numerator // ratio.denominator, None if whole else scale)


def _sized(x: Value, axes: Ints, sizes: Sequence[Size], policy: str) -> list[_Axis]:
    asked = [_Axis(axis, x.shape[axis], size, None) for axis, size in zip(axes, sizes, strict=True)]
    pick = choose("keep_aspect_ratio_policy", policy, {"stretch": None, "not_larger": min, "not_smaller": max})
    if pick is None:
        return asked
    pairs = [[fixed(size, "X", "to keep the aspect ratio, a size") for size in (each.old, each.new)] for each in asked]
    scale = pick(new / old for old, new in pairs)
    return [_Axis(axis, old, int(scale * old + 0.5), scale) for axis, (old, _) in zip(axes, pairs, strict=True)]


def _resized(g: OnnxBuilder, x: Value, axes: Sequence[_Axis], method: _Method) -> Value:
    choose("mode", method.mode, dict.fromkeys(("nearest", "linear", "cubic")))
    moves = method.coordinates not in (*_CENTRED, "align_corners", "asymmetric")
    changed = [each for each in axes if each.new != each.old or each.scale is not None or moves]
    if not changed:
        return x
    if x.rank in (3, 4) and x.dtype.is_float and min(each.axis for each in changed) >= 2:
        sizes = {each.axis: each.new for each in changed}
        if (attributes := method.as_op(changed)) is not None:
            size = [1, *(sizes.get(axis, x.shape[axis]) for axis in range(2, x.rank))][-2:]
            y = g(ops.Resize.model_validate({**attributes, "size": size}), x if x.rank == 4 else g.unsqueeze(x, 2))
            return y if x.rank == 4 else g.squeeze(y, 2)
    for each in changed:
        x = _along(g, x, each, method)
    return x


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
    method = _Method(mode, coordinate_transformation_mode, nearest_mode, cubic_coeff_a, exclude_outside, antialias)
    if sizes is not None and sizes.type.numel:
        return _resized(g, x, _sized(x, axes, sizes_in(g, sizes, "sizes"), keep_aspect_ratio_policy), method)
    require(scales, "it has neither scales nor sizes")
    factors = g.numbers(scales, "scales") if scales else []
    return _resized(g, x, [_scaled(g, x, *pair) for pair in zip(axes, _plain(factors), strict=True)], method)


@converts("Upsample", 7, 9)
def upsample(
    g: OnnxBuilder, x: Value, given: Value | None = None, *, mode: str = "nearest", scales: Sequence[float] = ()
) -> Value:
    scales = scales if given is None else _plain(g.numbers(given, "scales"))
    require(min(scales) >= 1, "before version 11, runtimes disagree on how it shrinks")
    axes = [_scaled(g, x, *pair) for pair in zip(range(x.rank), scales, strict=True)]
    return _resized(g, x, axes, _Method(mode, "asymmetric", "floor"))


def _plain(scales: list[float]) -> list[float]:
    require(all(isinstance(scale, int | float) for scale in scales), f"scales must be fixed, and is {scales}")
    return scales
