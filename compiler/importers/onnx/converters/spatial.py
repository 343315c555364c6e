"""Convolution and pooling."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

from .... import ops
from ....dims import Size
from ....ir import Value
from ....ops.contract.checks import fixed
from ..builder import OnnxBuilder
from .elementwise import added
from .movement import padded
from .table import Ints, choose, converts, require, with_attributes_of

_MOST_TAPS = 64


@dataclass(frozen=True)
class _Window:
    """How a kernel moves along one axis."""

    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def shared(self) -> int:
        """The padding that both ends have."""
        return max(min(self.before, self.after), 0)

    def padded_by(self, total: int, auto_pad: str) -> _Window:
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return _Window(self.kernel, self.stride, self.dilation, before, total - before)


@dataclass(frozen=True, kw_only=True)
class _Sliding:
    """The attributes that convolutions and pools share."""

    auto_pad: str = "NOTSET"
    dilations: Ints = ()
    kernel_shape: Ints = ()
    pads: Ints = ()
    strides: Ints = ()

    def stated(self, x: Value, weight: Value | None = None) -> list[_Window]:
        count, kernel = x.rank - 2, self.kernel_shape if weight is None else _kernel(weight, self.kernel_shape)
        choose("auto_pad", self.auto_pad, dict.fromkeys(("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")))
        require(self.auto_pad in ("NOTSET", "") or not any(self.pads), "it has both pads and auto_pad")
        strides, dilations = self.strides or [1] * count, self.dilations or [1] * count
        require(count > 0 and min((*kernel, *strides, *dilations)) > 0, f"its window does not fit {x.type}")
        pads = self.pads or [0] * 2 * count
        columns = kernel, strides, dilations, pads[:count], pads[count:]
        return [_Window(*column) for _, *column in zip(range(count), *columns, strict=True)]

    def windows(self, g: OnnxBuilder, x: Value, weight: Value | None = None) -> list[_Window]:
        """SAME gets the padding that gives `ceil(size / stride)` positions. It depends on the size's remainder."""
        windows = self.stated(x, weight)
        for axis, window in enumerate(windows) if self.auto_pad.startswith("SAME") else ():
            left = 1 if window.extent == 1 else (x.shape[axis + 2] - 1) % window.stride + 1
            g.free.steady(left)
            total = max(window.extent - fixed(left, "x", "the remainder of a size"), 0)
            windows[axis] = window.padded_by(total, self.auto_pad)
        return windows

    def rounds_up(self, ceil_mode: int) -> bool:
        require(not ceil_mode or self.auto_pad != "VALID", "runtimes disagree on ceil_mode with auto_pad VALID")
        return bool(ceil_mode) and not self.auto_pad.startswith("SAME")


def _kernel(weight: Value, kernel_shape: Ints) -> list[int]:
    kernel = [fixed(size, "W", "a size of the kernel") for size in weight.shape[2:]]
    require(list(kernel_shape or kernel) == kernel, f"kernel_shape {list(kernel_shape)} does not fit W {weight.type}")
    require(len(kernel) <= 2, f"a spec has no {len(kernel)}-D convolution")
    return kernel


@converts("Conv", 1, 22)
@with_attributes_of(_Sliding)
def conv(g: OnnxBuilder, x: Value, weight: Value, bias: Value | None = None, *, group: int = 1, **given: Any) -> Value:
    windows = _Sliding(**given).windows(g, x, weight)
    x = g.fit(x, 1, weight.shape[1] * group)
    shared = [w.shared if all(w.before == w.after for w in windows) else 0 for w in windows]
    x = padded(g, x, [(w.before - both, w.after - both) for w, both in zip(windows, shared, strict=True)])
    stride, dilation = [w.stride for w in windows], [w.dilation for w in windows]
    op: ops.Op
    if len(windows) == 1:
        op = ops.Conv1d(stride=stride[0], padding=shared[0], dilation=dilation[0], groups=group)
    else:
        op = ops.Conv2d.model_validate({"stride": stride, "padding": shared, "dilation": dilation, "groups": group})
    return g(op, x, weight, *filter(None, [bias]))


@converts("ConvTranspose", 1, 22)
@with_attributes_of(_Sliding)
def conv_transpose(
    g: OnnxBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    output_padding: Ints = (),
    output_shape: Ints = (),
    **given: Any,
) -> Value:
    sliding = _Sliding(**given)
    windows, auto_pad = sliding.stated(x, weight), sliding.auto_pad
    extras = list(output_padding or [0] * len(windows))
    if output_shape or auto_pad.startswith("SAME"):
        require(g.version >= 11, "before version 11, runtimes disagree on the padding that it then has")
        for axis, (size, window, extra) in enumerate(zip(x.shape[2:], windows, extras, strict=True)):
            wanted = output_shape[axis - len(windows)] if output_shape else size * window.stride
            total = fixed((size - 1) * window.stride + extra + window.extent - wanted, "x", "the padding")
            windows[axis] = window.padded_by(max(total, 0), auto_pad)
            extras[axis] += max(-total, 0)
    x, flat = g.fit(x, 1, weight.shape[0]), len(windows) == 1
    if flat:
        x, weight = g.unsqueeze(x, 2), g.unsqueeze(weight, 2)
        windows, extras = [_Window(1, 1, 1, 0, 0), *windows], [0, *extras]
    attributes = {"stride": [w.stride for w in windows], "dilation": [w.dilation for w in windows], "groups": group}
    ends = [(w.before, w.before - w.after + extra) for w, extra in zip(windows, extras, strict=True)]
    if all(before >= 0 and 0 <= more < w.stride for w, (before, more) in zip(windows, ends, strict=True)):
        attributes |= {"padding": [before for before, _ in ends], "output_padding": [more for _, more in ends]}
        y = g(ops.ConvTranspose2d.model_validate(attributes), x, weight, *filter(None, [bias]))
    else:
        y = g(ops.ConvTranspose2d.model_validate(attributes), x, weight)
        y = padded(g, y, [(-before, more - before) for before, more in ends])
        y = added(g, y, bias and g.unsqueeze(bias, 1, 2))
    return g.squeeze(y, 2) if flat else y


def _pooled(g: OnnxBuilder, x: Value, windows: list[_Window], kind: type[ops.Op], **attributes: object) -> Value:
    """The spec's own op, on one or two axes and without dilation."""
    flat = len(windows) == 1
    windows = [_Window(1, 1, 1, 0, 0), *windows][-2:]
    attributes |= {"kernel": [w.kernel for w in windows], "stride": [w.stride for w in windows]}
    y = g(kind.model_validate({**attributes, "padding": [w.before for w in windows]}), g.unsqueeze(x, 2) if flat else x)
    return g.squeeze(y, 2) if flat else y


def _is_plain(x: Value, windows: list[_Window]) -> bool:
    return x.dtype.is_float and len(windows) <= 2 and all(w.extent == w.kernel for w in windows)


def _is_direct(x: Value, windows: list[_Window]) -> bool:
    return _is_plain(x, windows) and all(0 <= w.before == w.after <= w.kernel // 2 for w in windows)


def _counts(x: Value, windows: list[_Window], ceil_mode: int) -> list[Size]:
    """With ceil_mode a last, partial window counts, unless it would start past the data."""
    return [
        (size + w.before + (min(w.after - w.extent + w.stride, 0) - 1 if ceil_mode else w.after - w.extent)) // w.stride
        + 1
        for size, w in zip(x.shape[2:], windows, strict=True)
    ]


def _slide(g: OnnxBuilder, x: Value, windows: list[_Window], counts: list[Size], fill: float | None) -> Value:
    """The largest of each window, with `fill` around the data. For None, the mean with zeros around it."""
    pairs = []
    for size, count, w in zip(x.shape[2:], counts, windows, strict=True):
        needed = (count - 1) * w.stride + w.extent - w.before - size
        pairs.append((w.before, max(needed, 0) if isinstance(needed, int) else w.after + w.stride - 1))
    x = padded(g, x, pairs, value=fill or 0)
    if _is_plain(x, windows):
        bare = [_Window(w.kernel, w.stride, 1, 0, 0) for w in windows]
        x = _pooled(g, x, bare, ops.AvgPool2d if fill is None else ops.MaxPool2d)
        return reduce(lambda x, each: g.slice(x, each[0], 0, each[1]), enumerate(counts, 2), x)
    for axis, (count, w) in enumerate(zip(counts, windows, strict=True), 2):
        require(w.kernel <= _MOST_TAPS, f"a dilated or 3-D kernel of {w.kernel} is not implemented")
        span = (count - 1) * w.stride + 1
        taps = [g.slice(x, axis, start, start + span, w.stride) for start in range(0, w.extent, w.dilation)]
        x = reduce(lambda a, b: g(ops.Add() if fill is None else ops.Maximum(), a, b), taps)
    return x if fill is not None else g(ops.Div(), x, math.prod(w.kernel for w in windows))


@converts("MaxPool", 1, 22)
@with_attributes_of(_Sliding)
def max_pool(g: OnnxBuilder, x: Value, *, ceil_mode: int = 0, storage_order: int = 0, **given: Any) -> Value:
    """`storage_order` bears only on the second output, which is not implemented."""
    sliding = _Sliding(**given)
    windows, ceil_mode = sliding.windows(g, x), sliding.rounds_up(ceil_mode)
    if _is_direct(x, windows):
        return _pooled(g, x, windows, ops.MaxPool2d, ceil_mode=ceil_mode)
    lowest = -math.inf if x.dtype.is_float else -x.dtype.largest - 1
    return _slide(g, x, windows, _counts(x, windows, ceil_mode), lowest)


@converts("AveragePool", 1, 22)
@with_attributes_of(_Sliding)
def average_pool(g: OnnxBuilder, x: Value, *, ceil_mode: int = 0, count_include_pad: int = 0, **given: Any) -> Value:
    sliding = _Sliding(**given)
    windows, ceil_mode = sliding.windows(g, x), sliding.rounds_up(ceil_mode)
    pairs = [(w.before, w.after) for w in windows]
    if _is_direct(x, windows):
        counted = bool(count_include_pad) or not any(map(any, pairs))
        return _pooled(g, x, windows, ops.AvgPool2d, ceil_mode=ceil_mode, count_include_pad=counted)
    counts = _counts(x, windows, ceil_mode)
    if count_include_pad:
        agreed = not ceil_mode or any(map(any, pairs)) or all(w.dilation == 1 for w in windows)
        require(agreed, "dilated and unpadded, the onnx package counts what ceil_mode adds, and onnxruntime does not")
        x, windows = padded(g, x, pairs), [_Window(w.kernel, w.stride, w.dilation, 0, 0) for w in windows]
    mean = _slide(g, x, windows, counts, None)
    if not ceil_mode and not any(w.before or w.after for w in windows):
        return mean
    return g(ops.Div(), mean, _slide(g, g.full(1, x.dtype, 1, 1, *x.shape[2:]), windows, counts, None))


@converts("GlobalAveragePool", 1, 22)
def global_average_pool(g: OnnxBuilder, x: Value) -> Value:
    return g(ops.Mean(axes=tuple(range(2, x.rank)), keepdims=True), x)


@converts("GlobalMaxPool", 1, 22)
def global_max_pool(g: OnnxBuilder, x: Value) -> Value:
    return g(ops.Max(axes=tuple(range(2, x.rank)), keepdims=True), x)
