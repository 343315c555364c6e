"""Positions that are known only at run time, and the slices and ranges of a known length that start at them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ... import dims, ops
from ...dims import Dim, Size
from ...dtypes import I64
from ...errors import GraphcError
from ...ir import Value
from ...ops.contract.tensors import Array
from ...ops.indexing import Lookup
from ...ops.movement import Movement
from ..translate.builder import GraphBuilder

_DEEPEST, _MOST_ELEMENTS = 12, 64
_ARITHMETIC = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}
_NOTE = "A slice that starts at a computed position must lie within its axis: the spec does not shorten it."


@dataclass(frozen=True)
class Offset:
    """A size, plus whole multiples of elements of tensors. A term's key is the tensor and a flat index into it."""

    terms: dict[tuple[Value, int], int]
    size: Size = 0

    def tensor(self, g: GraphBuilder) -> Value:
        total = g.constant(self.size, I64)
        for (value, index), factor in self.terms.items():
            element = value if value.type.numel == 1 else g.slice(g.reshape(value, -1), 0, index, index + 1)
            total = g(ops.Add(), g(ops.Mul(), g.cast(g.reshape(element), I64), factor), total)
        return total


Position = Size | Offset


def combined(*parts: tuple[int, Position]) -> Position:
    """The sum of the positions, each times its factor."""
    terms: dict[tuple[Value, int], int] = {}
    size: Size = 0
    for factor, part in parts:
        size += factor * (part.size if isinstance(part, Offset) else part)
        for key, own in part.terms.items() if isinstance(part, Offset) else ():
            terms[key] = terms.get(key, 0) + factor * own
    terms = {key: factor for key, factor in terms.items() if factor}
    return Offset(terms, size) if terms else size


def positions_in(g: GraphBuilder, value: Value, what: str) -> list[Any]:
    """The elements, flat, of an operand that holds bounds."""
    if g.is_fixed(value) or not _is_small(value):
        return g.numbers(value, what)
    return list(_elements(g, value, _DEEPEST).flat)


def as_tensor(g: GraphBuilder, position: Position) -> Value:
    return position.tensor(g) if isinstance(position, Offset) else g.constant(position, I64)


def run(g: GraphBuilder, start: Position | None, stop: Position | None, step: int = 1) -> Value:
    """The range between two positions, of which at least one is an Offset."""
    if start is None or stop is None or isinstance(length := combined((1, stop), (-1, start)), Offset):
        raise GraphcError("its length must be known at import, but depends on the values of the inputs")
    first, steps = as_tensor(g, start), g(ops.Arange(stop=length, step=step))
    return g.reshape(first, 1) if steps.shape == (1,) else g(ops.Add(), first, steps)


def sliced(g: GraphBuilder, x: Value, axis: int, start: Position | None, stop: Position | None, step: int = 1) -> Value:
    """As a Python slice."""
    if not isinstance(start, Offset) and not isinstance(stop, Offset):
        return g.slice(x, axis, start, stop, step)
    places = run(g, start, stop, step)
    if places.shape != (1,):
        g.note(_NOTE)
    return g(ops.Gather(axis=axis), x, places)


def rolled(g: GraphBuilder, x: Value, axis: int, shift: Position) -> Value:
    """`x` moved that far toward the end of the axis. What falls off comes back in front."""
    size = x.shape[axis]
    if isinstance(size, int) and isinstance(shift, int):
        cut = -shift % size
        return g(ops.Concat(axis=axis), g.slice(x, axis, cut), g.slice(x, axis, 0, cut)) if cut else x
    places = g(ops.Sub(), g.positions(size), as_tensor(g, shift))
    return g(ops.Gather(axis=axis), x, g(ops.Mod(rounding="floor"), places, g.constant(size, I64)))


def _is_small(value: Value) -> bool:
    return value.dtype.is_integer and not dims.symbols(*value.shape) and value.type.numel in range(_MOST_ELEMENTS)


def _elements(g: GraphBuilder, value: Value, depth: int) -> Array:
    if g.is_fixed(value) and (known := g.known(value)) is not None:
        return known.astype(object)
    node = g.producer(value)
    if node and depth and len(node.outputs) == 1 and not node.op.free_dims() and all(map(_is_small, node.inputs)):
        found = _result(node.op, [_elements(g, operand, depth - 1) for operand in node.inputs])
        if found is not None:
            return np.asarray(found, object).reshape(dims.concrete(value.shape, {}))
    shape = dims.concrete(value.shape, {})
    return np.array([Offset({(value, index): 1}) for index in range(int(np.prod(shape)))], object).reshape(shape)


def _result(op: ops.Op, operands: list[Array]) -> Any:
    if factors := _ARITHMETIC.get(op.name):
        return np.frompyfunc(lambda *parts: combined(*zip(factors, parts, strict=True)), len(factors), 1)(*operands)
    if isinstance(op, ops.Cast):
        return operands[0]
    plain = [not any(isinstance(item, Offset | Dim) for item in array.flat) for array in operands]
    if isinstance(op, ops.Mul) and any(plain):
        return np.frompyfunc(lambda *pair: combined(pair), 2, 1)(*(operands if plain[0] else operands[::-1]))
    if isinstance(op, Lookup):
        return op.fold(np, operands[0], operands[1].astype(np.int64)) if plain[1] else None
    return op.fold(np, *operands) if isinstance(op, Movement) else None
