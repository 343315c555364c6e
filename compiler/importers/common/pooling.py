"""Every format's pools, along any number of axes after the batch and the channels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from ... import dims, ops
from ...dims import Size
from ...errors import GraphcError
from ...ir import Value
from ..translate.builder import GraphBuilder
from .padding import padded

_MOST_TAPS = 64


@dataclass(frozen=True)
class Window:
    """How a kernel moves along one axis."""

    kernel: int
    stride: int = 1
    dilation: int = 1
    before: Size = 0
    after: Size = 0

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def pads(self) -> tuple[Size, Size]:
        return self.before, self.after

    @property
    def unpadded(self) -> Window:
        return replace(self, before=0, after=0)

    def padded_by(self, total: Size, *, odd_one_last: bool = True) -> Window:
        before = total // 2 if odd_one_last else total - total // 2
        return replace(self, before=before, after=total - before)

    def same(self, size: Size, *, odd_one_last: bool = True) -> Window:
        """With the padding that gives `ceil(size / stride)` positions. It depends on the size's remainder."""
        total = self.extent - 1 - (size - 1) % self.stride
        if self.extent < self.stride:
            total = 0 if self.extent == 1 else dims.maximum(total, 0)
        return self.padded_by(total, odd_one_last=odd_one_last)

    def count(self, size: Size, ceil_mode: bool = False) -> Size:
        """With `ceil_mode` a last, partial window counts, unless it would start past the data."""
        room = dims.minimum(self.after - self.extent + self.stride, 0) - 1 if ceil_mode else self.after - self.extent
        return (size + self.before + room) // self.stride + 1


def max_pool(g: GraphBuilder, x: Value, windows: Sequence[Window], ceil_mode: bool = False) -> Value:
    if _is_direct(x, windows):
        return _pooled(g, x, windows, ops.MaxPool2d, ceil_mode=ceil_mode)
    lowest = -math.inf if x.dtype.is_float else -x.dtype.largest - 1
    return _slid(g, x, windows, _counts(x, windows, ceil_mode), lowest)


def average_pool(g: GraphBuilder, x: Value, windows: Sequence[Window], ceil_mode: bool, count_padding: bool) -> Value:
    """What `ceil_mode` adds beyond the padding is never counted."""
    has_padding = any(w.pads != (0, 0) for w in windows)
    if _is_direct(x, windows):
        counted = count_padding or not has_padding
        return _pooled(g, x, windows, ops.AvgPool2d, ceil_mode=ceil_mode, count_include_pad=counted)
    counts = _counts(x, windows, ceil_mode)
    if count_padding:
        x, windows = padded(g, x, [w.pads for w in windows]), [w.unpadded for w in windows]
    mean = _slid(g, x, windows, counts, None)
    if not ceil_mode and (count_padding or not has_padding):
        return mean
    return g(ops.Div(), mean, _slid(g, g.full(1, x.dtype, 1, 1, *x.shape[2:]), windows, counts, None))


def sum_pool(g: GraphBuilder, x: Value, windows: Sequence[Window], ceil_mode: bool = False) -> Value:
    mean = _slid(g, x, windows, _counts(x, windows, ceil_mode), None)
    return g(ops.Mul(), mean, math.prod(w.kernel for w in windows))


def local_response_norm(
    g: GraphBuilder, x: Value, axis: int, size: int, gain: float, power: float, bias: float
) -> Value:
    """`x / (bias + gain * s) ** power`, where `s` sums the squares of the `size` elements around each on that axis."""
    if not 0 < size <= _MOST_TAPS:
        raise GraphcError(f"a window of {size} is not implemented")
    wide = g.widen(x)
    squares = padded(g, g(ops.Mul(), wide, wide), [((size - 1) // 2, size // 2), *[(0, 0)] * (x.rank - 1 - axis)])
    shifted = (g.slice(squares, axis, start, start + x.shape[axis]) for start in range(size))
    around = reduce(lambda a, b: g(ops.Add(), a, b), shifted)
    return g.cast(g(ops.Div(), wide, g(ops.Pow(), g(ops.Add(), g(ops.Mul(), around, gain), bias), power)), x.dtype)


def _counts(x: Value, windows: Sequence[Window], ceil_mode: bool) -> list[Size]:
    return [w.count(size, ceil_mode) for size, w in zip(x.shape[2:], windows, strict=True)]


def _is_plain(x: Value, windows: Sequence[Window]) -> bool:
    return x.dtype.is_float and len(windows) <= 2 and all(w.extent == w.kernel for w in windows)


def _is_direct(x: Value, windows: Sequence[Window]) -> bool:
    return _is_plain(x, windows) and all(w.before == w.after in range(w.kernel // 2 + 1) for w in windows)


def _pooled(g: GraphBuilder, x: Value, windows: Sequence[Window], kind: type[ops.Op], **attributes: object) -> Value:
    """The spec's own op, on one or two axes and without dilation."""
    flat = len(windows) == 1
    windows = [Window(1), *windows][-2:]
    attributes |= {"kernel": [w.kernel for w in windows], "stride": [w.stride for w in windows]}
    y = g(kind.model_validate({**attributes, "padding": [w.before for w in windows]}), g.unsqueeze(x, 2) if flat else x)
    return g.squeeze(y, 2) if flat else y


def _slid(g: GraphBuilder, x: Value, windows: Sequence[Window], counts: Sequence[Size], fill: float | None) -> Value:
    """The largest of each window, with `fill` around the data. For None, the mean with zeros around it."""
    pads: list[tuple[Size, Size]] = []
    for size, count, w in zip(x.shape[2:], counts, windows, strict=True):
        needed = (count - 1) * w.stride + w.extent - w.before - size
        enough = w.after if count == w.count(size) else w.after + w.stride - 1
        pads.append((w.before, max(needed, 0) if isinstance(needed, int) else enough))
    x = padded(g, x, pads, value=fill or 0)
    if _is_plain(x, windows):
        x = _pooled(g, x, [w.unpadded for w in windows], ops.AvgPool2d if fill is None else ops.MaxPool2d)
        return reduce(lambda x, each: g.slice(x, each[0], 0, each[1]), enumerate(counts, 2), x)
    y = g.widen(x) if fill is None else x
    for axis, (count, w) in enumerate(zip(counts, windows, strict=True), 2):
        if w.kernel > _MOST_TAPS:
            raise GraphcError(f"a dilated or 3-D kernel of {w.kernel} is not implemented")
        span = (count - 1) * w.stride + 1
        taps = [g.slice(y, axis, start, start + span, w.stride) for start in range(0, w.extent, w.dilation)]
        y = reduce(lambda a, b: g(ops.Add() if fill is None else ops.Maximum(), a, b), taps)
    return y if fill is not None else g.cast(g(ops.Div(), y, math.prod(w.kernel for w in windows)), x.dtype)
