"""Convolution, pooling and resizing, which ATB lacks: Gather lays out the windows, and other kernels reduce them."""

from __future__ import annotations

import functools

from .... import ops
from ....dims import Size
from ....dtypes import F32, I32
from ....ir import TensorType, Value
from ....ops.spatial.windows import Pool2d
from ...codegen.python import quote
from ..lowering import FLOAT, HALF, Lowering, Rule
from ..ops import shape_source, size_source
from .movement import take
from .products import linear
from .reductions import largest, mean_of_last_axis


def _geometry(op: ops.Conv2d | Pool2d, x: Value, result: TensorType, kernel: tuple[Size, ...]) -> str:
    """The arguments of the generated file's `taps`."""
    stride, dilation = (op.stride, op.dilation) if isinstance(op, ops.Conv2d) else (op.strides, (1, 1))
    parts = {"image": x.shape[2:], "out": result.shape[2:], "kernel": kernel, "stride": stride, "padding": op.padding}
    return ", ".join(f"{key}={shape_source(sizes)}" for key, sizes in {**parts, "dilation": dilation}.items())


def _with_zero(b: Lowering, rows: Value) -> Value:
    """The rows with one zero after each, for the taps in the padding to read."""
    return b(ops.Concat(axis=1), rows, b.full((rows.shape[0], 1), 0, rows.dtype, "zero"))


def lower_conv2d(b: Lowering, op: ops.Conv2d, x: Value, weight: Value, bias: Value | None = None) -> Value:
    b.need("matrix product, which a convolution becomes", x, HALF)
    result, groups = op.infer(x.type, weight.type), op.groups
    batch, filters, height, width = result.shape
    places, terms = height * width, weight.type.numel // filters
    flat = b.reshape(x, batch * groups, x.type.numel // (batch * groups))
    source = f"windows({weight.shape[1]}, {_geometry(op, x, result, weight.shape[2:])})"
    windows = b.host("windows", source, TensorType(I32, (places, terms)))
    patches = take(b, _with_zero(b, flat) if any(op.padding) else flat, windows, 1, label="patches")
    if groups == 1:
        y = linear(b, patches, b.reshape(weight, filters, terms), bias)
        return b.reshape(b.transpose(y, 0, 2, 1), *result.shape)
    by_group = b.transpose(b.reshape(patches, batch, groups, places * terms), 1, 0, 2)
    share = filters // groups
    y = linear(
        b,
        b.reshape(by_group, groups, batch * places, terms),
        b.reshape(weight, groups, share, terms),
        bias and b.reshape(bias, groups, share),
    )
    return b.reshape(b.transpose(b.reshape(y, groups, batch, places, share), 1, 0, 3, 2), *result.shape)


def _planes(b: Lowering, op: Pool2d, x: Value) -> tuple[Value, TensorType, str]:
    """One row for each channel of each image, the type of the table of windows, and its geometry."""
    result = op.infer(x.type)
    table = TensorType(I32, (result.shape[2] * result.shape[3], op.kernel[0] * op.kernel[1]))
    return b.reshape(x, x.shape[0] * x.shape[1], x.shape[2] * x.shape[3]), table, _geometry(op, x, result, op.kernel)


def lower_max_pool2d(b: Lowering, op: ops.MaxPool2d, x: Value) -> Value:
    b.need("pooling", x, FLOAT)
    planes, table, geometry = _planes(b, op, x)
    windows = take(b, planes, b.host("windows", f"clamped_windows({geometry})", table), 1, label="patches")
    return b.reshape(largest(b, windows)[0], *op.infer(x.type).shape)


def lower_avg_pool2d(b: Lowering, op: ops.AvgPool2d, x: Value) -> Value:
    b.need("average pooling", x, HALF)
    planes, table, geometry = _planes(b, op, x)
    padded = _with_zero(b, planes) if any(op.padding) or op.ceil_mode else planes
    windows = take(b, padded, b.host("windows", f"windows(1, {geometry})", table), 1, label="patches")
    counts = f"window_sizes({op.count_include_pad}, {geometry})"
    return b.reshape(mean_of_last_axis(b, windows, counts, windows.shape[:2]), *op.infer(x.type).shape)


def lower_adaptive_avg_pool2d(b: Lowering, op: ops.AdaptiveAvgPool2d, x: Value) -> Value:
    b.need("average pooling", x, HALF)
    if plain := op.as_one_op(x.type):
        return b(plain, x)
    (height, width), (rows, columns) = x.shape[2:], op.size
    planes = _with_zero(b, b.reshape(x, x.shape[0] * x.shape[1], height * width))
    table = TensorType(I32, (rows * columns, (height // rows + 2) * (width // columns + 2)))
    source = f"adaptive_places({shape_source((height, width))}, {shape_source(op.size)})"
    windows = take(b, planes, b.host("windows", source, table), 1, label="patches")
    counts = f"({source} < {size_source(height * width)}).sum(1).float()"
    return b.reshape(mean_of_last_axis(b, windows, counts, windows.shape[:2]), *op.infer(x.type).shape)


def lower_resize(b: Lowering, op: ops.Resize, x: Value) -> Value:
    """One axis after the other. ATB multiplies no two float32 tensors, so each tap is divided by 1 / its weight."""
    b.need("resize", x, FLOAT)
    y = x if op.picks else b.widen(x)
    for axis, count in enumerate(op.size, 2):
        sizes = f"{size_source(x.shape[axis])}, {size_source(count)}"
        if op.picks:
            source = f"nearest_places({sizes}, {0.0 if op.mode == 'nearest' else 0.5})"
            y = take(b, y, b.host("places", source, TensorType(I32, (count,))), axis)
            continue
        terms, along = [], TensorType(F32, (count, *[1] * (3 - axis)))
        for tap in (0, 1) if op.mode == "bilinear" else (-1, 0, 1, 2):
            source = f"resize_tap({sizes}, {tap}, {quote(op.mode)}, {op.align_corners})"
            taken = take(b, y, b.host("places", f"{source}[0]", TensorType(I32, (count,))), axis)
            divisors = b.host("divisors", f"1 / {source}[1]", TensorType(F32, (count,)))
            terms.append(b(ops.Div(), taken, b.reshape(divisors, *along.shape)))
        y = functools.reduce(functools.partial(b, ops.Add()), terms)
    return b.cast(y, x.dtype)


RULES: dict[type[ops.Op], Rule] = {
    ops.Conv2d: lower_conv2d,
    ops.AdaptiveAvgPool2d: lower_adaptive_avg_pool2d,
    ops.Resize: lower_resize,
    ops.MaxPool2d: lower_max_pool2d,
    ops.AvgPool2d: lower_avg_pool2d,
}
