"""Writes to places that are known at import."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .... import dims, ops
from ....dims import Shape, Size
from ....dtypes import I64
from ....ir import Value
from ....ops.contract.checks import fixed, normal_axis
from ....ops.contract.tensors import Array
from ...recognise.indices import Ramp, ramp
from ..builder import OnnxBuilder
from .indexing import columns_of
from .table import converts, require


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


def _assigned(g: OnnxBuilder, x: Value, spans: Sequence[_Span], part: Value) -> Value:
    """`x` with `part` in those spans of its first axes."""
    part = g.reshape(part, *(span.count for span in spans), *x.shape[len(spans) :])
    partial = [(axis, span) for axis, span in enumerate(spans) if span != _Span(0, x.shape[axis])]
    wholes = [x]
    for axis, span in partial[:-1]:
        wholes.append(g(ops.Slice(axis=axis, start=span.start, stop=span.stop, step=span.step), wholes[-1]))
        wholes[-1] = g.reshape(wholes[-1], *wholes[-1].type.with_axis(axis, span.count).shape)
    for (axis, span), whole in zip(partial[::-1], wholes[::-1], strict=False):
        part = _along(g, whole, axis, span, part)
    return part


def _along(g: OnnxBuilder, x: Value, axis: int, span: _Span, part: Value) -> Value:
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


def _known(g: OnnxBuilder, indices: Value) -> Array:
    return np.array(g.ints(indices, "indices"), np.int64).reshape(dims.concrete(indices.shape, {}))


def _scattered(g: OnnxBuilder, x: Value, updates: Value, places: tuple[Array, ...]) -> Value:
    """Fixed places make a scatter a gather, from the old rows followed by the new ones."""
    outer = [fixed(size, "data", "a size of the data") for size in x.shape[: len(places)]]
    row = x.shape[len(places) :]
    sources = np.arange(int(np.prod(outer))).reshape(outer)
    sources[places] = sources.size + np.arange(places[0].size).reshape(places[0].shape)
    rows = g(ops.Concat(), g.reshape(x, sources.size, *row), g.reshape(updates, places[0].size, *row))
    return g(ops.Gather(), rows, g.constant(sources, I64))


def _fitted(g: OnnxBuilder, indices: Value, updates: Value, shape: Shape, reduction: str) -> Value:
    require(reduction == "none", f"reduction {reduction} is not implemented")
    require(indices.dtype.is_integer, f"indices must be integers, and is {indices.type}")
    require(updates.rank == len(shape), f"updates must be {list(shape)}, and is {updates.type}")
    for axis, size in enumerate(shape):
        updates = g.fit(updates, axis, size)
    require(updates.shape == shape, f"updates must be {list(shape)}, and is {updates.type}")
    return updates


@converts("ScatterND", 11, 18)
def scatter_nd(g: OnnxBuilder, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    depth = fixed(indices.shape[-1], "indices", "the length of an index")
    require(0 < depth <= x.rank, f"{indices.type} does not index {x.type}")
    updates = _fitted(g, indices, updates, (*indices.shape[:-1], *x.shape[depth:]), reduction)
    if 0 in indices.shape:
        return x
    if spans := _box(x, [ramp(g, column) for column in columns_of(g, indices, depth)], indices.shape[:-1]):
        return _assigned(g, x, spans, updates)
    return _scattered(g, x, updates, tuple(np.moveaxis(_known(g, indices), -1, 0)))


@converts("ScatterElements", 11, 18)
def scatter_elements(
    g: OnnxBuilder, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    axis = normal_axis(axis, x.type)
    require(indices.rank == x.rank, f"{indices.type} does not index {x.type}")
    updates = _fitted(g, indices, updates, indices.shape, reduction)
    if 0 in indices.shape:
        return x
    ramps: list[Ramp | None] = [
        Ramp(tuple(int(other == own and size != 1) for other in range(x.rank)), 0)
        for own, size in enumerate(indices.shape)
    ]
    ramps[axis] = ramp(g, indices)
    if spans := _box(x, ramps, indices.shape):
        return _assigned(g, x, spans, updates)
    known = _known(g, indices)
    places = list(np.indices(known.shape))
    places[axis] = known
    return _scattered(g, x, updates, tuple(places))
