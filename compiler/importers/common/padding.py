"""Every format's padding: a spec's `pad` where that says it, and else a gather along each axis."""

from __future__ import annotations

from collections.abc import Sequence

from ... import dims, ops
from ...dims import Size
from ...dtypes import I64, Scalar
from ...ir import Value
from ..translate.builder import GraphBuilder

Pads = Sequence[tuple[Size, Size]]
"""What comes before and after each of the last axes. A negative amount is cut off."""


def padded(g: GraphBuilder, x: Value, pads: Pads, mode: str = "constant", value: Scalar | Value = 0) -> Value:
    """`mode` is one of `pad`'s, or `symmetric`, which mirrors the edge too. What is cut off is still mirrored."""
    pads = _for_every_axis(x, pads)
    if isinstance(value, Value):
        border = g.full(0, I64, *(1 if pair == (0, 0) else size for size, pair in zip(x.shape, pads, strict=True)))
        return g(ops.Where(), g(ops.Equal(), padded(g, border, pads, value=1), 1), g.reshape(value), padded(g, x, pads))
    grown = []
    for axis, (before, after) in enumerate(pads):
        if isinstance(before, int) and isinstance(after, int) and _pad_does(mode, x.shape[axis], max(before, after)):
            grown.append((max(before, 0), max(after, 0)))
        else:
            x, pads[axis] = _gathered(g, x, axis, before, after, mode, value), (0, 0)
            grown.append((0, 0))
    if any(map(any, grown)):
        word = "replicate" if mode == "symmetric" else mode
        x = g(ops.Pad.model_validate({"pads": grown, "mode": word, "value": value if word == "constant" else 0}), x)
    return cropped(g, x, pads)


def padded_after_cropping(g: GraphBuilder, x: Value, pads: Pads, mode: str) -> Value:
    """As `padded`, but what is cut off is not mirrored or wrapped round."""
    grown = [(dims.maximum(before, 0), dims.maximum(after, 0)) for before, after in pads]
    return padded(g, cropped(g, x, pads), grown, mode)


def cropped(g: GraphBuilder, x: Value, pads: Pads) -> Value:
    """Without what the negative pads cut off."""
    for axis, (before, after) in enumerate(_for_every_axis(x, pads)):
        lost = dims.minimum(after, 0)
        stop = (lost or None) if isinstance(lost, int) else x.shape[axis] + lost
        x = g.slice(x, axis, dims.maximum(-before, 0), stop)
    return x


def _for_every_axis(x: Value, pads: Pads) -> list[tuple[Size, Size]]:
    return [*[(0, 0)] * (x.rank - len(pads)), *pads]


def _pad_does(mode: str, size: Size, widest: int) -> bool:
    if mode == "symmetric":
        return widest <= 1
    return mode in ("constant", "replicate") or not isinstance(size, int) or widest < size


def _gathered(g: GraphBuilder, x: Value, axis: int, before: Size, after: Size, mode: str, value: Scalar) -> Value:
    size = x.shape[axis]
    places, last = g(ops.Arange(start=-before, stop=size + after)), g.constant(size - 1, I64)
    if mode in ("constant", "replicate"):
        sources = g(ops.Minimum(), g(ops.Maximum(), places, 0), last)
    elif mode == "circular":
        sources = g(ops.Mod(rounding="floor"), places, g.constant(size, I64))
    else:
        period = 2 * size if mode == "symmetric" else dims.maximum(2 * size - 2, 1)
        forth = g(ops.Mod(rounding="floor"), places, g.constant(period, I64))
        sources = g(ops.Minimum(), forth, g(ops.Sub(), g.constant(period - (mode == "symmetric"), I64), forth))
    y = g(ops.Gather(axis=axis), x, sources)
    if mode != "constant":
        return y
    inside = g.reshape(g(ops.Equal(), sources, places), y.shape[axis], *[1] * (x.rank - 1 - axis))
    return g(ops.Where(), inside, y, g.constant(value, x.dtype))
