"""Convolution, pooling and resizing, which ATB lacks: Gather lays out the windows, and other kernels reduce them."""

from __future__ import annotations

import functools
from typing import Any

from .... import ops
from ....dims import Size
from ....dtypes import F32, I32
from ....ir import TensorType, Value
from ....ops.spatial.windows import Pool2d
from ..lowering import FLOAT, HALF, Lowering, Rule, only
from .movement import take
from .products import linear
from .reductions import largest, mean_of_last_axis


def _geometry(op: ops.Conv2d | Pool2d, x: Value, result: TensorType, kernel: tuple[Size, ...]) -> dict[str, Any]:
    """The params of a table of windows."""
    stride, dilation = (op.stride, op.dilation) if isinstance(op, ops.Conv2d) else (op.strides, (1, 1))
    parts = {"image": x.shape[2:], "out": result.shape[2:], "kernel": kernel, "stride": stride, "padding": op.padding}
    return {**parts, "dilation": dilation}


def _with_zero(b: Lowering, rows: Value) -> Value:
    """The rows with one zero after each, for the taps in the padding to read."""
    return b(ops.Concat(axis=1), rows, b.full((rows.shape[0], 1), 0, rows.dtype, "zero"))


def lower_conv2d(b: Lowering, op: ops.Conv2d, x: Value, weight: Value, bias: Value | None = None) -> Value:
    result, groups = op.infer(x.type, weight.type), op.groups
    batch, filters, height, width = result.shape
    places, terms = height * width, weight.type.numel // filters
    flat = b.reshape(x, batch * groups, x.type.numel // (batch * groups))
    geometry = _geometry(op, x, result, weight.shape[2:])
    windows = b.host("windows", "windows", TensorType(I32, (places, terms)), channels=weight.shape[1], **geometry)
    patches = take(b, _with_zero(b, flat) if any(op.padding) else flat, windows, 1, label="patches")
    if groups == 1:
        y = linear(b, patches, b.reshape(weight, filters, terms), bias)
        return b.transpose(y, 0, 2, 1)
    by_group = b.transpose(b.reshape(patches, batch, groups, places * terms), 1, 0, 2)
    share = filters // groups
    y = linear(
        b,
        b.reshape(by_group, groups, batch * places, terms),
        b.reshape(weight, groups, share, terms),
        bias and b.reshape(bias, groups, share),
    )
    return b.transpose(b.reshape(y, groups, batch, places, share), 1, 0, 3, 2)


def _planes(b: Lowering, op: Pool2d, x: Value) -> tuple[Value, TensorType, dict[str, Any]]:
    """One row for each channel of each image, the type of the table of windows, and its geometry."""
    result = op.infer(x.type)
    table = TensorType(I32, (result.shape[2] * result.shape[3], op.kernel[0] * op.kernel[1]))
    return b.reshape(x, x.shape[0] * x.shape[1], x.shape[2] * x.shape[3]), table, _geometry(op, x, result, op.kernel)


def lower_max_pool2d(b: Lowering, op: ops.MaxPool2d, x: Value) -> Value:
    planes, table, geometry = _planes(b, op, x)
    windows = take(b, planes, b.host("windows", "clamped_windows", table, **geometry), 1, label="patches")
    return largest(b, windows)[0]


def lower_avg_pool2d(b: Lowering, op: ops.AvgPool2d, x: Value) -> Value:
    planes, table, geometry = _planes(b, op, x)
    padded = _with_zero(b, planes) if any(op.padding) or op.ceil_mode else planes
    windows = take(b, padded, b.host("windows", "windows", table, channels=1, **geometry), 1, label="patches")
    geometry["count_padding"] = op.count_include_pad
    return mean_of_last_axis(b, windows, windows.shape[:2], "window_divisors", **geometry)


def lower_adaptive_avg_pool2d(b: Lowering, op: ops.AdaptiveAvgPool2d, x: Value) -> Value:
    if plain := op.as_one_op(x.type):
        return b(plain, x)
    (height, width), (rows, columns) = x.shape[2:], op.size
    planes = _with_zero(b, b.reshape(x, x.shape[0] * x.shape[1], height * width))
    table = TensorType(I32, (rows * columns, (height // rows + 2) * (width // columns + 2)))
    geometry: dict[str, Any] = {"image": (height, width), "out": op.size}
    windows = take(b, planes, b.host("windows", "adaptive_windows", table, **geometry), 1, label="patches")
    return mean_of_last_axis(b, windows, windows.shape[:2], "adaptive_divisors", area=height * width, **geometry)


def lower_resize(b: Lowering, op: ops.Resize, x: Value) -> Value:
    """One axis after the other. ATB multiplies no two float32 tensors, so each tap is divided by 1 / its weight."""
    y = x if op.picks else b.widen(x)
    for axis, count in enumerate(op.size, 2):
        places = TensorType(I32, (count,))
        sizes: dict[str, Any] = {"size": x.shape[axis], "count": count}
        if op.picks:
            offset = 0.0 if op.mode == "nearest" else 0.5
            y = take(b, y, b.host("places", "nearest_places", places, **sizes, offset=offset), axis)
            continue
        terms = []
        for tap in (0, 1) if op.mode == "bilinear" else (-1, 0, 1, 2):
            params: dict[str, Any] = sizes | {"tap": tap, "mode": op.mode, "align_corners": op.align_corners}
            taken = take(b, y, b.host("places", "tap_places", places, **params), axis)
            divisors = b.host("divisors", "tap_divisors", TensorType(F32, (count,)), **params)
            terms.append(b(ops.Div(), taken, b.reshape(divisors, count, *[1] * (3 - axis))))
        y = functools.reduce(functools.partial(b, ops.Add()), terms)
    return b.cast(y, x.dtype)


RULES: dict[type[ops.Op], Rule] = {
    ops.Conv2d: only(HALF, lower_conv2d, "matrix product, which a convolution becomes"),
    ops.AdaptiveAvgPool2d: only(HALF, lower_adaptive_avg_pool2d, "average pooling"),
    ops.Resize: only(FLOAT, lower_resize),
    ops.MaxPool2d: only(FLOAT, lower_max_pool2d, "pooling"),
    ops.AvgPool2d: only(HALF, lower_avg_pool2d, "average pooling"),
}
