"""Writes to evenly spaced places that are known at import, as in an assignment to a slice."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ... import dims, ops
from ...dims import Shape, Size
from ...errors import GraphcError
from ...ir import Value
from ..recognise.indices import Ramp
from ..translate.builder import GraphBuilder


@dataclass(frozen=True)
class Span:
    """Evenly spaced places on an axis."""

    start: Size
    count: Size
    step: int = 1

    @property
    def stop(self) -> Size:
        return self.start + (self.count - 1) * self.step + 1


def box(x: Value, ramps: Sequence[Ramp | None], shape: Shape) -> list[Span] | None:
    """The slices that were assigned to, if each ramp of that shape runs along an axis of its own, in order."""
    spans, used = [], []
    for size, found in zip(x.shape, ramps, strict=False):
        if found is None:
            return None
        rising = [axis for axis, slope in enumerate(found.slopes) if slope]
        count, step = (shape[rising[0]], found.slopes[rising[0]]) if rising else (1, 1)
        if len(rising) > 1 or not isinstance(step, int) or step < 0:
            return None
        span = Span(found.offset, count, step)
        if dims.bounds(span.stop)[1] <= 0:
            span = Span(span.start + size, count, step)
        elif dims.bounds(span.start)[1] < 0 or (dims.bounds(span.start)[0] < 0 and span.stop != size):
            return None
        if dims.bounds(span.start)[1] < 0 or dims.bounds(size - span.stop)[1] < 0:
            raise GraphcError(f"an index is out of range for an axis of {size}")
        spans.append(span)
        used += rising
    return spans if used == [axis for axis, size in enumerate(shape) if size != 1] else None


def assigned(g: GraphBuilder, x: Value, spans: Sequence[Span], part: Value) -> Value:
    """`x` with `part` in those spans of its first axes."""
    part = g.reshape(part, *(span.count for span in spans), *x.shape[len(spans) :])
    partial = [(axis, span) for axis, span in enumerate(spans) if span != Span(0, x.shape[axis])]
    wholes = [x]
    for axis, span in partial[:-1]:
        wholes.append(g(ops.Slice(axis=axis, start=span.start, stop=span.stop, step=span.step), wholes[-1]))
        wholes[-1] = g.reshape(wholes[-1], *wholes[-1].type.with_axis(axis, span.count).shape)
    for (axis, span), whole in zip(partial[::-1], wholes[::-1], strict=False):
        part = _along(g, whole, axis, span, part)
    return part


def _along(g: GraphBuilder, x: Value, axis: int, span: Span, part: Value) -> Value:
    size = x.shape[axis]
    before, after = span.start, size - span.stop
    if span.step == 1 and all(rest == 0 or dims.bounds(rest)[0] > 0 for rest in (before, after)):
        head = [g.slice(x, axis, None, before)] if before != 0 else []
        tail = [g.slice(x, axis, span.stop)] if after != 0 else []
        return g.fit(g(ops.Concat(axis=axis), *head, part, *tail), axis, size)
    # What is left of `x` has gaps, or is empty at some sizes.
    if span.count == 1:
        return g(ops.Where(), g(ops.Equal(), g.positions(size, x.rank - 1 - axis), g.constant(before)), part, x)
    places = g.positions(size)
    steps = g(ops.Div(rounding="floor"), g(ops.Sub(), places, g.constant(before)), span.step)
    nearest = g(ops.Minimum(), g(ops.Maximum(), steps, 0), g.constant(span.count - 1))
    written = g(ops.Equal(), places, g(ops.Add(), g(ops.Mul(), nearest, span.step), g.constant(before)))
    sources = g(ops.Where(), written, g(ops.Add(), nearest, g.constant(size)), places)
    return g(ops.Gather(axis=axis), g(ops.Concat(axis=axis), x, part), sources)
