"""Writes to places that are known at import."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .... import dims, ops
from ....dims import Shape, Size
from ....dtypes import I64
from ....ir import Value
from ....ops.contract.op import Array, fixed, normal_axis
from ...recognise.indices import Ramp, ramp
from ..draft import OnnxDraft
from .indexing import columns_of
from .table import require, rule


@dataclass(frozen=True)
class _Span:
    """Evenly spaced places on an axis."""

    start: Size
    count: Size
    step: int = 1

    @property
    def stop(self) -> Size:
        return self.start + (self.count - 1) * self.step + 1


def _box(x: Value, ramps: Sequence[Ramp | None], shape: Shape) -> list[_Span] | None:
    """The slices that were assigned to, if each ramp of that shape runs along an axis of its own, in order."""
    spans, used = [], []
    for size, found in zip(x.shape, ramps, strict=False):
        if found is None:
            return None
        rising = [axis for axis, slope in enumerate(found.slopes) if slope]
        count, step = (shape[rising[0]], found.slopes[rising[0]]) if rising else (1, 1)
        if len(rising) > 1 or not isinstance(step, int) or step < 0:
            return None
        span = _Span(found.offset, count, step)
        if dims.bounds(span.stop)[1] <= 0:
            span = _Span(span.start + size, count, step)
        elif dims.bounds(span.start)[1] < 0 or (dims.bounds(span.start)[0] < 0 and span.stop != size):
            return None
        outside = dims.bounds(span.start)[1] < 0 or dims.bounds(size - span.stop)[1] < 0
        require(not outside, f"an index is out of range for an axis of {size}")
        spans.append(span)
        used += rising
    return spans if used == [axis for axis, size in enumerate(shape) if size != 1] else None


def _assigned(d: OnnxDraft, x: Value, spans: Sequence[_Span], part: Value) -> Value:
    """`x` with `part` in those spans of its first axes."""
    part = d.reshape(part, *(span.count for span in spans), *x.shape[len(spans) :])
    partial = [(axis, span) for axis, span in enumerate(spans) if span != _Span(0, x.shape[axis])]
    wholes = [x]
    for axis, span in partial[:-1]:
        wholes.append(d(ops.Slice(axis=axis, start=span.start, stop=span.stop, step=span.step), wholes[-1]))
        wholes[-1] = d.reshape(wholes[-1], *wholes[-1].type.with_axis(axis, span.count).shape)
    for (axis, span), whole in zip(partial[::-1], wholes[::-1], strict=False):
        part = _along(d, whole, axis, span, part)
    return part


def _along(d: OnnxDraft, x: Value, axis: int, span: _Span, part: Value) -> Value:
    size = x.shape[axis]
    before, after = span.start, size - span.stop
    if span.step == 1 and all(rest == 0 or dims.bounds(rest)[0] > 0 for rest in (before, after)):
        head = [d.slice(x, axis, None, before)] if before != 0 else []
        tail = [d.slice(x, axis, span.stop)] if after != 0 else []
        return d.fit(d(ops.Concat(axis=axis), *head, part, *tail), axis, size)
    # What is left of `x` has gaps, or is empty at some sizes.
    if span.count == 1:
        return d(ops.Where(), d(ops.Equal(), d.positions(size, x.rank - 1 - axis), d.constant(before)), part, x)
    places = d.positions(size)
    steps = d(ops.Div(rounding="floor"), d(ops.Sub(), places, d.constant(before)), span.step)
    nearest = d(ops.Minimum(), d(ops.Maximum(), steps, 0), d.constant(span.count - 1))
    written = d(ops.Equal(), places, d(ops.Add(), d(ops.Mul(), nearest, span.step), d.constant(before)))
    sources = d(ops.Where(), written, d(ops.Add(), nearest, d.constant(size)), places)
    return d(ops.Gather(axis=axis), d(ops.Concat(axis=axis), x, part), sources)


def _known(d: OnnxDraft, indices: Value) -> Array:
    return np.array(d.ints(indices, "indices"), np.int64).reshape(dims.concrete(indices.shape, {}))


def _scattered(d: OnnxDraft, x: Value, updates: Value, places: tuple[Array, ...]) -> Value:
    """Fixed places make a scatter a gather, from the old rows followed by the new ones."""
    outer = [fixed(size, "data", "a size of the data") for size in x.shape[: len(places)]]
    row = x.shape[len(places) :]
    sources = np.arange(int(np.prod(outer))).reshape(outer)
    sources[places] = sources.size + np.arange(places[0].size).reshape(places[0].shape)
    rows = d(ops.Concat(), d.reshape(x, sources.size, *row), d.reshape(updates, places[0].size, *row))
    return d(ops.Gather(), rows, d.constant(sources, I64))


def _fitted(d: OnnxDraft, indices: Value, updates: Value, shape: Shape, reduction: str) -> Value:
    require(reduction == "none", f"reduction {reduction} is not implemented")
    require(indices.dtype.is_integer, f"indices must be integers, and is {indices.type}")
    require(updates.rank == len(shape), f"updates must be {list(shape)}, and is {updates.type}")
    for axis, size in enumerate(shape):
        updates = d.fit(updates, axis, size)
    require(updates.shape == shape, f"updates must be {list(shape)}, and is {updates.type}")
    return updates


@rule("ScatterND", 11, 18)
def scatter_nd(d: OnnxDraft, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    depth = fixed(indices.shape[-1], "indices", "the length of an index")
    require(0 < depth <= x.rank, f"{indices.type} does not index {x.type}")
    updates = _fitted(d, indices, updates, (*indices.shape[:-1], *x.shape[depth:]), reduction)
    if 0 in indices.shape:
        return x
    if spans := _box(x, [ramp(d, column) for column in columns_of(d, indices, depth)], indices.shape[:-1]):
        return _assigned(d, x, spans, updates)
    return _scattered(d, x, updates, tuple(np.moveaxis(_known(d, indices), -1, 0)))


@rule("ScatterElements", 11, 18)
def scatter_elements(
    d: OnnxDraft, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    axis = normal_axis(axis, x.type)
    require(indices.rank == x.rank, f"{indices.type} does not index {x.type}")
    updates = _fitted(d, indices, updates, indices.shape, reduction)
    if 0 in indices.shape:
        return x
    ramps: list[Ramp | None] = [
        Ramp(tuple(int(other == own and size != 1) for other in range(x.rank)), 0)
        for own, size in enumerate(indices.shape)
    ]
    ramps[axis] = ramp(d, indices)
    if spans := _box(x, ramps, indices.shape):
        return _assigned(d, x, spans, updates)
    known = _known(d, indices)
    places = list(np.indices(known.shape))
    places[axis] = known
    return _scattered(d, x, updates, tuple(places))
