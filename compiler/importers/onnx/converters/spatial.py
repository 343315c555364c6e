"""Convolution and pooling."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .... import dims, ops
from ....ir import Value
from ....ops.contract.checks import fixed
from ...common import pooling
from ...common.padding import padded
from ...common.pooling import Window
from ..builder import OnnxBuilder
from .elementwise import added
from .table import Ints, choose, converts, require, with_attributes_of


@dataclass(frozen=True, kw_only=True)
class _Sliding:
    """The attributes that convolutions and pools share."""

    auto_pad: str = "NOTSET"
    dilations: Ints = ()
    kernel_shape: Ints = ()
    pads: Ints = ()
    strides: Ints = ()

    def stated(self, x: Value, weight: Value | None = None) -> list[Window]:
        count, kernel = x.rank - 2, self.kernel_shape if weight is None else _kernel(weight, self.kernel_shape)
        choose("auto_pad", self.auto_pad, dict.fromkeys(("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")))
        require(self.auto_pad in ("NOTSET", "") or not any(self.pads), "it has both pads and auto_pad")
        strides, dilations = self.strides or [1] * count, self.dilations or [1] * count
        require(count > 0 and min((*kernel, *strides, *dilations)) > 0, f"its window does not fit {x.type}")
        pads = self.pads or [0] * 2 * count
        columns = kernel, strides, dilations, pads[:count], pads[count:]
        return [Window(*column) for _, *column in zip(range(count), *columns, strict=True)]

    def windows(self, g: OnnxBuilder, x: Value, weight: Value | None = None) -> list[Window]:
        windows = self.stated(x, weight)
        for axis, window in enumerate(windows) if self.auto_pad.startswith("SAME") else ():
            g.free.steady(0 if window.extent == 1 else (x.shape[axis + 2] - 1) % window.stride)
            windows[axis] = window.same(x.shape[axis + 2], odd_one_last=self.auto_pad == "SAME_UPPER")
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
    even = all(w.before == w.after for w in windows)
    shared = [max(w.before, 0) if even and isinstance(w.before, int) else 0 for w in windows]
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
        require(
            g.version >= 11,
            "before opset 11, ONNX runtimes disagree on the padding for output_shape or auto_pad SAME; "
            "export with opset 11 or later",
        )
        for axis, (size, window, extra) in enumerate(zip(x.shape[2:], windows, extras, strict=True)):
            wanted = output_shape[axis - len(windows)] if output_shape else size * window.stride
            total = fixed((size - 1) * window.stride + extra + window.extent - wanted, "x", "the padding")
            windows[axis] = window.padded_by(max(total, 0), odd_one_last=auto_pad == "SAME_UPPER")
            extras[axis] += max(-total, 0)
    x, flat = g.fit(x, 1, weight.shape[0]), len(windows) == 1
    if flat:
        x, weight = g.unsqueeze(x, 2), g.unsqueeze(weight, 2)
        windows, extras = [Window(1), *windows], [0, *extras]
    attributes = {"stride": [w.stride for w in windows], "dilation": [w.dilation for w in windows], "groups": group}
    ends = [(w.before, w.before - w.after + extra) for w, extra in zip(windows, extras, strict=True)]
    if all(
        dims.bounds(before)[0] >= 0 and more in range(w.stride) for w, (before, more) in zip(windows, ends, strict=True)
    ):
        attributes |= {"padding": [before for before, _ in ends], "output_padding": [more for _, more in ends]}
        y = g(ops.ConvTranspose2d.model_validate(attributes), x, weight, *filter(None, [bias]))
    else:
        y = g(ops.ConvTranspose2d.model_validate(attributes), x, weight)
        y = padded(g, y, [(-before, more - before) for before, more in ends])
        y = added(g, y, bias and g.unsqueeze(bias, 1, 2))
    return g.squeeze(y, 2) if flat else y


@converts("MaxPool", 1, 22)
@with_attributes_of(_Sliding)
def max_pool(g: OnnxBuilder, x: Value, *, ceil_mode: int = 0, storage_order: int = 0, **given: Any) -> Value:
    """`storage_order` bears only on the second output, which is not implemented."""
    sliding = _Sliding(**given)
    return pooling.max_pool(g, x, sliding.windows(g, x), sliding.rounds_up(ceil_mode))


@converts("AveragePool", 1, 22)
@with_attributes_of(_Sliding)
def average_pool(g: OnnxBuilder, x: Value, *, ceil_mode: int = 0, count_include_pad: int = 0, **given: Any) -> Value:
    sliding = _Sliding(**given)
    windows, rounds_up = sliding.windows(g, x), sliding.rounds_up(ceil_mode)
    if count_include_pad and rounds_up:
        agreed = any(w.pads != (0, 0) for w in windows) or all(w.dilation == 1 for w in windows)
        require(
            agreed,
            "with dilation and no padding, the onnx package and onnxruntime disagree on whether the average counts "
            "the elements that ceil_mode adds",
        )
    return pooling.average_pool(g, x, windows, rounds_up, bool(count_include_pad))


@converts("LpPool", 2, 22)
@with_attributes_of(_Sliding)
def lp_pool(g: OnnxBuilder, x: Value, *, ceil_mode: int = 0, p: int = 2, **given: Any) -> Value:
    sliding, powers = _Sliding(**given), g(ops.Pow(), g(ops.Abs(), g.widen(x)), p)
    total = pooling.sum_pool(g, powers, sliding.windows(g, x), sliding.rounds_up(ceil_mode))
    return g.cast(g(ops.Pow(), total, 1 / p), x.dtype)


@converts("GlobalLpPool", 2, 22)
def global_lp_pool(g: OnnxBuilder, x: Value, *, p: int = 2) -> Value:
    total = g(ops.Sum(axes=tuple(range(2, x.rank)), keepdims=True), g(ops.Pow(), g(ops.Abs(), g.widen(x)), p))
    return g.cast(g(ops.Pow(), total, 1 / p), x.dtype)


@converts("GlobalAveragePool", 1, 22)
def global_average_pool(g: OnnxBuilder, x: Value) -> Value:
    return g(ops.Mean(axes=tuple(range(2, x.rank)), keepdims=True), x)


@converts("GlobalMaxPool", 1, 22)
def global_max_pool(g: OnnxBuilder, x: Value) -> Value:
    return g(ops.Max(axes=tuple(range(2, x.rank)), keepdims=True), x)
