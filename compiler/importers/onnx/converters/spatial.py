"""Convolution and pooling."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

from .... import ops
from ....dims import Size
from ....ir import Value
from ....ops.contract.op import fixed
from ..builder import OnnxBuilder
from .elementwise import added
from .movement import padded
from .table import Ints, choose, converts, require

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


def _windows(x: Value, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str) -> list[_Window]:
    count = x.rank - 2
    choose("auto_pad", auto_pad, dict.fromkeys(("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")))
    require(auto_pad in ("NOTSET", "") or not any(pads), "it has both pads and auto_pad")
    require(count > 0 and min((*kernel, *strides, *dilations), default=0) > 0, f"its window does not fit {x.type}")
    pads = pads or [0] * 2 * count
    columns = kernel, strides or [1] * count, dilations or [1] * count, pads[:count], pads[count:]
    return [_Window(*column) for _, *column in zip(range(count), *columns, strict=True)]


def _same(g: OnnxBuilder, x: Value, windows: list[_Window], auto_pad: str) -> list[_Window]:
    """With the padding that gives `ceil(size / stride)` positions. It depends on the size's remainder."""
    if not auto_pad.startswith("SAME"):
        return windows
    result = []
    for size, window in zip(x.shape[2:], windows, strict=True):
        left = 1 if window.extent == 1 else (size - 1) % window.stride + 1
        g.free.steady(left)
        result.append(window.padded_by(max(window.extent - fixed(left, "x", "the remainder of a size"), 0), auto_pad))
    return result


def _kernel(weight: Value, kernel_shape: Ints) -> list[int]:
    kernel = [fixed(size, "W", "a size of the kernel") for size in weight.shape[2:]]
    require(list(kernel_shape or kernel) == kernel, f"kernel_shape {list(kernel_shape)} does not fit W {weight.type}")
    require(len(kernel) <= 2, f"a spec has no {len(kernel)}-D convolution")
    return kernel


@converts("Conv", 1, 22)
def conv(
    g: OnnxBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    windows = _same(g, x, _windows(x, _kernel(weight, kernel_shape), strides, dilations, pads, auto_pad), auto_pad)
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
def conv_transpose(
    g: OnnxBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    windows = _windows(x, _kernel(weight, kernel_shape), strides, dilations, pads, auto_pad)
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
        x, weight, windows, extras = (
            g.unsqueeze(x, 2),
            g.unsqueeze(weight, 2),
            [_Window(1, 1, 1, 0, 0), *windows],
            [0, *extras],
        )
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
def max_pool(
    g: OnnxBuilder,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> Value:
    """`storage_order` bears only on the second output, which is not implemented."""
    windows = _same(g, x, _windows(x, kernel_shape, strides, dilations, pads, auto_pad), auto_pad)
    ceil_mode = _ceil_mode(ceil_mode, auto_pad)
    if _is_direct(x, windows):
        return _pooled(g, x, windows, ops.MaxPool2d, ceil_mode=bool(ceil_mode))
    lowest = -math.inf if x.dtype.is_float else -x.dtype.largest - 1
    return _slide(g, x, windows, _counts(x, windows, ceil_mode), lowest)


@converts("AveragePool", 1, 22)
def average_pool(
    g: OnnxBuilder,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    windows = _same(g, x, _windows(x, kernel_shape, strides, dilations, pads, auto_pad), auto_pad)
    ceil_mode, pairs = _ceil_mode(ceil_mode, auto_pad), [(w.before, w.after) for w in windows]
    if _is_direct(x, windows):
        counted = bool(count_include_pad) or not any(map(any, pairs))
        return _pooled(g, x, windows, ops.AvgPool2d, ceil_mode=bool(ceil_mode), count_include_pad=counted)
    counts = _counts(x, windows, ceil_mode)
    if count_include_pad:
        agreed = not ceil_mode or any(map(any, pairs)) or all(w.dilation == 1 for w in windows)
        require(agreed, "dilated and unpadded, the onnx package counts what ceil_mode adds, and onnxruntime does not")
        x, windows = padded(g, x, pairs), [_Window(w.kernel, w.stride, w.dilation, 0, 0) for w in windows]
    mean = _slide(g, x, windows, counts, None)
    if not ceil_mode and not any(w.before or w.after for w in windows):
        return mean
    return g(ops.Div(), mean, _slide(g, g.full(1, x.dtype, 1, 1, *x.shape[2:]), windows, counts, None))


def _ceil_mode(ceil_mode: int, auto_pad: str) -> int:
    require(not ceil_mode or auto_pad != "VALID", "runtimes disagree on ceil_mode with auto_pad VALID")
    return ceil_mode and not auto_pad.startswith("SAME")


@converts("GlobalAveragePool", 1, 22)
def global_average_pool(g: OnnxBuilder, x: Value) -> Value:
    return g(ops.Mean(axes=tuple(range(2, x.rank)), keepdims=True), x)


@converts("GlobalMaxPool", 1, 22)
def global_max_pool(g: OnnxBuilder, x: Value) -> Value:
    return g(ops.Max(axes=tuple(range(2, x.rank)), keepdims=True), x)
