"""Converters for convolutions, pools and batch normalisation, which all run in NCHW."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ... import dims, ops
from ...dims import Size
from ...errors import GraphcError
from ...ir import Value
from ..common import pooling
from ..common.padding import padded
from ..common.pooling import Window
from ..translate import composed
from .call import Call, converts
from .graph import Graph, Node
from .tensors import Order, Tensor

NCHW = (0, 3, 1, 2)
"""The axes of an NHWC tensor in that order."""
_OUT_IN_H_W = (3, 2, 0, 1)
_CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative")
Pads = list[tuple[Size, Size]]


def _order(c: Call) -> Order:
    return NCHW if c.choice("data_format", "NHWC", "NCHW") == "NHWC" else (0, 1, 2, 3)


def _pair(c: Call, name: str, order: Order) -> tuple[int, int]:
    numbers = c[name]
    if len(numbers) != 4 or min(numbers) < 1 or numbers[order[0]] != 1 or numbers[order[1]] != 1:
        raise GraphcError(f"{name}={numbers} is not implemented: it may act only on the height and the width")
    return numbers[order[2]], numbers[order[3]]


def _fixed(size: Size) -> int:
    if not isinstance(size, int):
        free = " and ".join(dims.symbols(size))
        raise GraphcError(f"its padding depends on {free}; give the input a fixed size with --input NAME=SHAPE")
    return size


def _same(size: Size, span: Size, stride: int, count: Size | None = None) -> tuple[Size, Size]:
    """SAME padding for windows that each cover `span`. A transposed convolution says how many there are."""
    window = Window(_fixed(span), stride)
    if count is None or span == 1:
        return window.same(size).pads
    return window.padded_by(max(_fixed((count - 1) * stride + span - size), 0)).pads


def _spans(kernel: Sequence[Size], dilation: Sequence[int]) -> list[Size]:
    return [(size - 1) * gap + 1 for size, gap in zip(kernel, dilation, strict=True)]


def _pads(c: Call, order: Order, *for_each_axis: Sequence[Any]) -> Pads:
    """`for_each_axis` are the arguments of `_same`."""
    kind = c.choice("padding", "VALID", "SAME", "EXPLICIT")
    if kind == "EXPLICIT":
        flat = c["explicit_paddings"]
        batch, channels, *pads = ((flat[2 * axis], flat[2 * axis + 1]) for axis in order)
        if any(batch + channels):
            raise GraphcError(f"explicit_paddings={flat} is not implemented")
        return pads
    return [_same(*each) if kind == "SAME" else (0, 0) for each in zip(*for_each_axis, strict=True)]


@converts(*_CONVOLUTIONS)
def _convolution(c: Call, x: Tensor, kernel: Tensor) -> Tensor:
    order = _order(c)
    stride, dilation = _pair(c, "strides", order), _pair(c, "dilations", order)
    pads = _pads(c, order, x.transposed(*order).shape[2:], _spans(kernel.shape[:2], dilation), stride)
    return _convolved(c, x, kernel, order, c.node.op, stride, dilation, pads)


def _convolved(
    c: Call, x: Tensor, kernel: Tensor, order: Order, kind: str, stride: Any, dilation: Any, pads: Pads
) -> Tensor:
    if kind == "DepthwiseConv2dNative":
        kernel = kernel.reshaped(*kernel.shape[:2], 1, -1)
    x, kernel = x.transposed(*order), kernel.transposed(*_OUT_IN_H_W)
    op: Any = ops.Conv2d
    # TensorFlow runs a convolution of one axis on an image of height 1.
    if line := x.shape[2] == kernel.shape[2] == 1 and x.shape[3] != 1 and not any(pads[0]):
        x, kernel = (each.reshaped(*each.shape[:2], each.shape[3]) for each in (x, kernel))
        op, stride, dilation, pads = ops.Conv1d, stride[1], dilation[1], pads[1:]
    even = tuple(min(a, b) if isinstance(a, int) and isinstance(b, int) else 0 for a, b in pads)
    image = padded(c.g, x.plain, [(a - both, b - both) for (a, b), both in zip(pads, even, strict=True)])
    groups = x.shape[1] // kernel.shape[1]
    op = op(stride=stride, dilation=dilation, padding=even[0] if line else even, groups=groups)
    y = c.held(c.g(op, image, kernel.laid(range(kernel.rank), "weight")))
    y = y.reshaped(*y.shape[:2], 1, y.shape[2]) if line else y
    return y.transposed(*map(order.index, range(4)))


def undo_space_to_batch(graph: Graph, node: Node) -> Node:
    """TensorFlow may dilate a convolution by moving space into the batch and back. This makes it one node again."""

    def before(node: Node | None, *kinds: str) -> Node | None:
        return graph.made_by(node.inputs[0], *kinds) if node and node.inputs else None

    if node.op != "BatchToSpaceND":
        return node
    squeeze = before(node, "Squeeze")
    convolution = before(squeeze or node, *_CONVOLUTIONS)
    start = before(before(convolution, "ExpandDims") if squeeze else convolution, "SpaceToBatchND")
    if convolution is None or start is None:
        return node
    inputs = (*start.inputs, *convolution.inputs[1:], *node.inputs[1:])
    return replace(node, op=f"Dilated{convolution.op}", inputs=inputs, attrs=convolution.attrs)


@converts(*(f"Dilated{kind}" for kind in _CONVOLUTIONS))
def _dilated(c: Call, x: Tensor, block: Tensor, padding: Tensor, kernel: Tensor, again: Tensor, crops: Tensor) -> Any:
    kind, gaps = c.node.op.removeprefix("Dilated"), c.ints(block, "the dilation")
    inner = Call(c.g, replace(c.node, op=kind))
    for name, value in {"padding": "VALID", "data_format": "NHWC", "strides": [1] * 4, "dilations": [1] * 4}.items():
        inner.choice(name, value)
    inner.refuse_unread()
    c.ignore(*c.node.attrs)
    flat = [_fixed(a - b) for a, b in zip(c.sizes(padding, "the padding"), c.sizes(crops, "the crops"), strict=True)]
    if gaps != c.ints(again, "the dilation") or x.rank != len(gaps) + 2 or min(flat) < 0:
        raise GraphcError("between SpaceToBatchND and BatchToSpaceND, only a dilated convolution is implemented")
    pads: Pads = list(zip(flat[::2], flat[1::2], strict=True))
    if len(gaps) == 2:
        return _convolved(c, x, kernel, NCHW, kind, (1, 1), gaps, pads)
    y = _convolved(c, x.reshaped(x.shape[0], 1, *x.shape[1:]), kernel, NCHW, kind, (1, 1), (1, *gaps), [(0, 0), *pads])
    return y.reshaped(y.shape[0], *y.shape[2:])


@converts("Conv2DBackpropInput")
def _transposed(c: Call, shape: Tensor, kernel: Tensor, x: Tensor) -> Tensor:
    order, sizes = _order(c), c.sizes(shape, "the output's shape")
    stride, dilation = _pair(c, "strides", order), _pair(c, "dilations", order)
    image, weight = x.laid(order), kernel.laid(_OUT_IN_H_W, "weight")
    groups = 1 if len(sizes) == 2 else sizes[order[1]] // weight.shape[1]
    sizes = sizes if len(sizes) == 2 else [sizes[axis] for axis in order[2:]]
    spans = _spans(weight.shape[2:], dilation)
    padding = [before for before, _ in _pads(c, order, sizes, spans, stride, image.shape[2:])]
    each_axis = zip(sizes, image.shape[2:], stride, spans, padding, strict=True)
    extra = [_fixed(size - (count - 1) * step - span + 2 * before) for size, count, step, span, before in each_axis]
    edges: dict[str, Any] = {"padding": padding, "output_padding": [max(count, 0) for count in extra]}
    op = ops.ConvTranspose2d(stride=stride, dilation=dilation, groups=groups, **edges)
    y = c.g(op, image, weight)
    for axis, count in enumerate(extra, 2):
        y = c.g.slice(y, axis, stop=count) if count < 0 else y
    return c.held(y, order)


@converts("MaxPool", "AvgPool")
def _pool(c: Call, x: Tensor) -> Tensor:
    """A spec pads both ends alike. SAME's odd element comes from `ceil_mode`, or from one window too many."""
    order, is_max = _order(c), c.node.op == "MaxPool"
    same = c.choice("padding", "VALID", "SAME", *["EXPLICIT"] * is_max) == "SAME"
    kernel, stride, image = _pair(c, "ksize", order), _pair(c, "strides", order), x.laid(order)
    pads = _pads(c, order, image.shape[2:], kernel, stride)
    pads = [(0, 1) if span == 2 and dims.symbols(*pair) else pair for span, pair in zip(kernel, pads, strict=True)]
    if dims.symbols(*pads[0], *pads[1]) or not x.dtype.is_float or (c["padding"] == "EXPLICIT"):
        return c.held(_pooled(c, image, kernel, stride, same), order)
    padding, surplus, ceil_mode = [], [], False
    for axis, (before, after), step in zip((2, 3), pads, stride, strict=True):
        padding.append(after if step == 1 else before)
        surplus += [axis] * (step == 1 and before != after)
        ceil_mode |= step > 1 and before != after
    options: dict[str, Any] = {"kernel": kernel, "padding": padding, "ceil_mode": ceil_mode}
    options["stride"] = None if stride == kernel else stride
    y = c.g(ops.MaxPool2d(**options) if is_max else ops.AvgPool2d(**options, count_include_pad=not same), image)
    for axis in surplus:
        y = c.g.slice(y, axis, 1)
    return c.held(y, order)


def _pooled(c: Call, image: Value, kernel: Sequence[int], stride: Sequence[int], same: bool) -> Value:
    windows = list(map(Window, kernel, stride))
    if same:
        windows = list(map(Window.same, windows, image.shape[2:]))
    elif c["padding"] == "EXPLICIT":
        windows = [replace(w, before=a, after=b) for w, (a, b) in zip(windows, _pads(c, _order(c)), strict=True)]
    if c.node.op.startswith("Max"):
        return pooling.max_pool(c.g, image, windows)
    return pooling.average_pool(c.g, image, windows, ceil_mode=False, count_padding=False)


@converts("MaxPool3D", "AvgPool3D")
def _pool_3d(c: Call, x: Tensor) -> Tensor:
    order = (0, 4, 1, 2, 3) if c.choice("data_format", "NDHWC", "NCDHW") == "NDHWC" else (0, 1, 2, 3, 4)
    kernel, stride = ([c[name][axis] for axis in order] for name in ("ksize", "strides"))
    if {*kernel[:2], *stride[:2]} != {1} or min(kernel + stride) < 1:
        raise GraphcError("its window may move only along the depth, the height and the width")
    same = c.choice("padding", "VALID", "SAME") == "SAME"
    return c.held(_pooled(c, x.laid(order), kernel[2:], stride[2:], same), order)


@converts("LRN")
def _local_response_norm(c: Call, x: Tensor) -> Tensor:
    numbers = 2 * c["depth_radius"] + 1, c["alpha"], c["beta"], c["bias"]
    return c.held(pooling.local_response_norm(c.g, x.own, x.held_axis(-1), *numbers), x.order)


@converts("ExtractImagePatches")
def _patches(c: Call, x: Tensor) -> Tensor:
    """One gather makes windows of the columns, and another of the rows."""
    kernel, stride, gaps = (_pair(c, name, NCHW) for name in ("ksizes", "strides", "rates"))
    g, spans = c.g, _spans(kernel, gaps)
    image = padded(g, x.plain, [*_pads(c, NCHW, x.shape[1:3], spans, stride), (0, 0)])
    for side in (1, 0):
        image = composed.windows(g, image, side + 1, spans[side], stride[side], gaps[side])
    n, rows, _, columns, _, depth = image.shape
    return c.held(image).transposed(0, 1, 3, 2, 4, 5).reshaped(n, rows, columns, kernel[0] * kernel[1] * depth)


def batch_norm(c: Call, x: Tensor, axis: int, eps: float, *parts: Tensor) -> Tensor:
    order = (0, axis, *(each for each in range(1, x.rank) if each != axis))
    roles = zip(parts, ("weight", "bias", "mean", "var"), strict=True)
    vectors = [part.reshaped(-1).laid([0], role) for part, role in roles]
    # With mixed precision the statistics are float32.
    wide: Value = c.g(ops.BatchNorm(eps=eps), c.g.cast(x.laid(order), vectors[0].dtype), *vectors)
    return c.held(c.g.cast(wide, x.dtype), order)


@converts("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def _fused_batch_norm(c: Call, x: Tensor, gain: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    order = _order(c)
    c.ignore("exponential_avg_factor")  # it changes only the other outputs
    if c["is_training"]:  # which is how Keras 2 runs a layer norm
        _, centred, inverse = composed.statistics(c.g, c.g.cast(x.laid(order), gain.dtype), (0, 2, 3), c["epsilon"])
        scaled = c.g(ops.Mul(), c.g(ops.Mul(), centred, inverse), _column(gain))
        return c.held(c.g.cast(c.g(ops.Add(), scaled, _column(bias)), x.dtype), order)
    return batch_norm(c, x, order[1], c["epsilon"], gain, bias, mean, variance)


def _column(vector: Tensor) -> Value:
    return vector.reshaped(-1, 1, 1).plain
