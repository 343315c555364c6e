"""Converters for the ops that resize images."""

from __future__ import annotations

import numpy as np

from ... import ops
from ...dtypes import F32
from ...errors import GraphcError
from ..common import filters
from ..common.resizing import Axis, Method, by_area, resized
from ..recognise.indices import concrete, uniform
from .call import Call, converts
from .spatial import NCHW
from .tensors import Stored, Tensor

_CUBIC_GRID = 1024
"""TensorFlow reads the weights of a bicubic resize from a table with so many rows."""
_FILTERS = {
    **{f"lanczos{radius}": filters.lanczos(radius) for radius in (1, 3, 5)},
    "gaussian": filters.GAUSSIAN,
    "box": filters.BOX,
    "triangle": filters.LINEAR,
    "keyscubic": filters.cubic(-0.5),
    "mitchellcubic": filters.MITCHELL,
}


def _axes(c: Call, x: Tensor, size: Tensor) -> list[Axis]:
    height, width = c.sizes(size, "the size")
    return [Axis(2, x.shape[1], height), Axis(3, x.shape[2], width)]


def _coordinates(c: Call) -> str:
    if c["half_pixel_centers"] and c["align_corners"]:
        raise GraphcError("it cannot have both half_pixel_centers and align_corners")
    return "half_pixel" if c["half_pixel_centers"] else "align_corners" if c["align_corners"] else "asymmetric"


@converts("ResizeNearestNeighbor")
def _nearest(c: Call, x: Tensor, size: Tensor) -> Tensor:
    coordinates = _coordinates(c).replace("half_pixel", "tf_half_pixel_for_nn")
    rounding = "round_prefer_ceil" if coordinates == "align_corners" else "floor"
    method = Method(coordinates, rounding=rounding, arithmetic="multiply")
    return c.held(resized(c.g, x.laid(NCHW), _axes(c, x, size), method), NCHW)


@converts("ResizeBilinear", "ResizeBicubic")
def _interpolated(c: Call, x: Tensor, size: Tensor) -> Tensor:
    method = Method(coordinates := _coordinates(c), filters.LINEAR, arithmetic="multiply", from_first=True)
    if c.node.op == "ResizeBicubic":
        centred = coordinates == "half_pixel"
        cubic = filters.cubic(-0.5 if centred else -0.75)
        method = Method(coordinates, cubic, exclude_outside=centred, arithmetic="multiply", grid=_CUBIC_GRID)
    return c.held(resized(c.g, c.g.cast(x.laid(NCHW), F32), _axes(c, x, size), method), NCHW)


@converts("ResizeArea")
def _area(c: Call, x: Tensor, size: Tensor) -> Tensor:
    image = c.g.cast(x.laid(NCHW), F32)
    return c.held(by_area(c.g, image, _axes(c, x, size), align_corners=c["align_corners"]), NCHW)


@converts("ScaleAndTranslate")
def _filtered(c: Call, x: Tensor, size: Tensor, scale: Tensor, translation: Tensor) -> Tensor:
    """As `tf.image.resize` writes it, for antialiasing and for most of its methods."""
    axes, filter = _axes(c, x, size), _FILTERS[c.choice("kernel_type", *_FILTERS)]
    moved = translation.array.any() if isinstance(translation, Stored) else uniform(c.g, translation.plain) != 0
    if moved or not _is_ratio(c, scale, axes):
        raise GraphcError("only a scale that is the ratio of the sizes is implemented, and no translation")
    method = Method("half_pixel", filter, antialias=c["antialias"], exclude_outside=True, arithmetic="inverse")
    return c.held(resized(c.g, c.g.cast(x.laid(NCHW), F32), axes, method), NCHW)


def _is_ratio(c: Call, scale: Tensor, axes: list[Axis]) -> bool:
    sizes = [[each.new for each in axes], [each.old for each in axes]]
    if (quotient := c.g.made_by(scale.plain, ops.Div)) and all(c.g.known(x) is not None for x in quotient.inputs):
        return [c.g.numbers(x, "the scale") for x in quotient.inputs] == sizes
    known = scale.array if isinstance(scale, Stored) else concrete(c.g, scale.plain)
    fixed = known is not None and all(isinstance(size, int) for pair in sizes for size in pair)
    return fixed and np.array_equal(known, np.divide(*np.float32(sizes)))  # type: ignore[arg-type,misc]
