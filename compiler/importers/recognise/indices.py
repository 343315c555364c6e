"""Proves what tensors that hold only positions are, at every size of the free dims."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from ... import dims
from ...dims import Shape, Size
from ...dtypes import BOOL, Scalar
from ...ir import Node, Value
from ...ops import Arange, Concat, Expand, Gather, Reshape, Slice, Transpose
from ...ops.contract.tensors import Array
from ...ops.indexing import Lookup
from ..translate.builder import GraphBuilder

_DEEPEST = 32
_LARGEST = 1 << 24
_AT_LEAST_ZERO = {"greater_equal": (1, 0), "greater": (1, -1), "less_equal": (-1, 0), "less": (-1, -1)}


@dataclass(frozen=True)
class Ramp:
    """A tensor whose element at `index` is `offset + sum(slopes * index)`. An axis of size 1 has slope 0."""

    slopes: tuple[Size, ...]
    offset: Size

    def widened(self, rank: int) -> Ramp:
        return Ramp((0,) * (rank - len(self.slopes)) + self.slopes, self.offset)

    def times(self, factor: Size) -> Ramp:
        return Ramp(tuple(slope * factor for slope in self.slopes), self.offset * factor)

    def plus(self, other: Ramp) -> Ramp:
        return Ramp(tuple(a + b for a, b in zip(self.slopes, other.slopes, strict=True)), self.offset + other.offset)

    def extremes(self, shape: Shape) -> tuple[Size, Size]:
        low = high = self.offset
        for slope, size in zip(self.slopes, shape, strict=True):
            if dims.bounds(slope)[0] >= 0:
                high += slope * (size - 1)
            else:
                low += slope * (size - 1)
        return low, high


def ramp(g: GraphBuilder, value: Value, depth: int = _DEEPEST) -> Ramp | None:
    if not g.is_fixed(value) or not value.dtype.is_integer or not depth:
        return None
    if (node := g.producer(value)) is None:
        return _measured(np.asarray(value.data))
    parts = [part for operand in node.inputs if (part := ramp(g, operand, depth - 1)) is not None]
    found = _of_parts(node, parts) if len(parts) == len(node.inputs) else None
    if found is None or any(low < 0 < high for low, high in map(dims.bounds, found.slopes)):
        return None if (array := concrete(g, value)) is None else _measured(array)
    return Ramp(tuple(slope * (size != 1) for slope, size in zip(found.slopes, value.shape, strict=True)), found.offset)


def _of_parts(node: Node, parts: list[Ramp]) -> Ramp | None:
    op, result = node.op, node.outputs[0]
    if isinstance(op, Arange):
        return None if isinstance(op.start, float) else Ramp((int(op.step),), op.start)
    if isinstance(op, Transpose):
        return Ramp(tuple(parts[0].slopes[axis] for axis in op.perm), parts[0].offset)
    if isinstance(op, Slice):
        slopes, step = parts[0].slopes, parts[0].slopes[op.axis]
        return Ramp((*slopes[: op.axis], step * op.step, *slopes[op.axis + 1 :]), parts[0].offset + step * op.span[0])
    if isinstance(op, Reshape):
        kept = through_reshape(node, parts[0].slopes, 0)
        return None if kept is None else Ramp(kept, parts[0].offset)
    if isinstance(op, Concat):
        return _joined(op.axis, parts, [value.shape[op.axis] for value in node.inputs])
    parts = [part.widened(result.rank) for part in parts]
    if op.name == "expand" or (op.name == "cast" and result.dtype.itemsize >= 4):
        return parts[0]
    if op.name in ("add", "sub"):
        return parts[0].plus(parts[1].times(1 if op.name == "add" else -1))
    if op.name == "mul":
        for part, factor in (parts, parts[::-1]):
            if not any(factor.slopes):
                return part.times(factor.offset)
    return None


def through_reshape(node: Node, of_axes: Shape, of_ones: Size) -> Shape | None:
    """What goes with each axis of the operand, for those of the result, if only axes of size 1 come and go."""
    shape = node.outputs[0].shape
    axes = [pair for pair in zip(node.inputs[0].shape, of_axes, strict=True) if pair[0] != 1]
    if [size for size, _ in axes] != [size for size in shape if size != 1]:
        return None
    return tuple(of_ones if size == 1 else axes.pop(0)[1] for size in shape)


def _joined(axis: int, parts: list[Ramp], lengths: list[Size]) -> Ramp | None:
    """The ramp of which each part is the next stretch."""
    slopes = list(parts[0].slopes)
    slopes[axis] = next((part.slopes[axis] for part in parts if part.slopes[axis]), 0)
    for part, length, start in zip(parts, lengths, itertools.accumulate(lengths, initial=0), strict=False):
        own = (*slopes[:axis], slopes[axis] * (length != 1), *slopes[axis + 1 :])
        if part != Ramp(own, parts[0].offset + slopes[axis] * start):
            return None
    return Ramp(tuple(slopes), parts[0].offset)


def _measured(array: Array) -> Ramp | None:
    steps = [np.diff(array.astype(np.int64), axis=axis) for axis in range(array.ndim)]
    if not array.size or any(step.size and step.min() != step.max() for step in steps):
        return None
    return Ramp(tuple(int(step.flat[0]) if step.size else 0 for step in steps), int(array.flat[0]))


def concrete(g: GraphBuilder, value: Value) -> Array | None:
    """The elements of a tensor that is the same in every run."""
    count = value.type.numel
    array = g.known(value) if g.is_fixed(value) and isinstance(count, int) and 0 < count <= _LARGEST else None
    return None if array is None or array.dtype == object else array


def condition(g: GraphBuilder, value: Value) -> Ramp | None:
    """For a comparison of positions, a ramp that is not negative exactly where it is true."""
    node = g.producer(value)
    if node is None or node.op.name not in _AT_LEAST_ZERO:
        return None
    a, b = (ramp(g, operand) for operand in node.inputs)
    if a is None or b is None:
        return None
    sign, shift = _AT_LEAST_ZERO[node.op.name]
    difference = a.widened(value.rank).plus(b.widened(value.rank).times(-1)).times(sign)
    fixed_slopes = all(isinstance(slope, int) for slope in difference.slopes)
    return Ramp(difference.slopes, difference.offset + shift) if fixed_slopes else None


def uniform(g: GraphBuilder, value: Value) -> Scalar | None:
    """The number that every element is, if there is one."""
    if value.is_literal:
        return value.data  # type: ignore[no-any-return]
    if not g.is_fixed(value):
        return None
    if node := g.made_by(value, Expand):
        return uniform(g, node.inputs[0])
    array = concrete(g, value)
    return None if array is None or (array != array.flat[0]).any() else array.flat[0].item()


def uniform_values(g: GraphBuilder, node: Node) -> Value | None:
    """What is one number at every size, as that number expanded."""
    op, result = node.op, node.outputs[0]
    if len(node.outputs) > 1 or not node.inputs or not all(map(g.is_fixed, node.inputs)):
        return None
    if isinstance(op, Expand) and node.inputs[0].is_literal:
        return None
    numbers = [uniform(g, value) for value in node.inputs]
    number: Scalar | None = None
    if isinstance(op, Lookup) or (op.view and op.exact):
        number = numbers[0]
    elif op.name in ("cumsum", "sum") and numbers[0] == 0:
        number = 0
    elif op.takes_numbers:
        if None not in numbers:
            scalars = [x if x.is_literal else g.constant(n, x.dtype) for n, x in zip(numbers, node.inputs, strict=True)]
            number = g(op, *scalars).data
        elif result.dtype is BOOL and (found := condition(g, g.unfolded(op, *node.inputs))):
            low, high = found.extremes(result.shape)
            number = True if dims.bounds(low)[0] >= 0 else False if dims.bounds(high)[1] < 0 else None
        elif op.name == "sub" and (found := ramp(g, g.unfolded(op, *node.inputs))) and not any(found.slopes):
            number = found.offset if isinstance(found.offset, int) else None
    return None if number is None else g.full(number, result.dtype, *result.shape)


def gather_as_slice(g: GraphBuilder, node: Node) -> Value | None:
    """Evenly spaced entries, such as the first rows of a table of positions."""
    if not isinstance(op := node.op, Gather) or (found := ramp(g, node.inputs[1])) is None:
        return None
    table, indices = node.inputs
    rising = [axis for axis, slope in enumerate(found.slopes) if slope]
    low, high = found.extremes(indices.shape)
    length = table.shape[op.axis]
    if dims.bounds(high)[1] < 0:
        low, high = low + length, high + length
    step = found.slopes[rising[-1]] if rising else 1
    in_order = all(found.slopes[a] == found.slopes[b] * indices.shape[b] for a, b in itertools.pairwise(rising))
    if not in_order or not isinstance(step, int) or step < 1:
        return None
    # A spec's fixed bound would stop at the end of a short axis, where the gather is an error.
    least_room, most_room = dims.bounds(length - 1 - high)
    if dims.bounds(low)[0] < 0 or (most_room if isinstance(high, dims.Dim) else least_room) < 0:
        return None
    exact = Slice(axis=op.axis, start=low, stop=high + 1, step=step, resolved=True)
    rows = table if (low, high + 1, step) == (0, length, 1) else g(exact, table)
    kept = [size if axis in rising else 1 for axis, size in enumerate(indices.shape)]
    shape = (*table.shape[: op.axis], *kept, *table.shape[op.axis + 1 :])
    return g.expand(g.reshape(rows, *shape), *node.outputs[0].shape)
