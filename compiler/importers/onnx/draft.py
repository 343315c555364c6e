"""The draft that the rules write to. It knows the node at hand, and makes free sizes agree where an op needs that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnx import TensorProto

from ... import dims, ops
from ...dims import Dim, Size
from ...dtypes import Scalar
from ...errors import GraphcError
from ...ir import Value
from ...ops.base import Op, normal_axis
from ..draft import SMALL, Draft
from .inputs import Inputs
from .tensors import Store

Subgraph = Callable[..., list[Any]]
"""A graph attribute, as a function from its inputs to its outputs."""


class OnnxDraft(Draft):
    def __init__(self, name: str, inputs: Inputs, store: Store) -> None:
        super().__init__(name)
        self.free, self._store, self._settled = inputs, store, False
        self.version = 0
        """The opset in which the node's op last changed."""
        self.results: Sequence[str] = ()
        """The names of the node's outputs. One that is left out is empty."""

    def emptied(self) -> Draft:
        """Once every node is in, the inputs are settled."""
        self._settled = True
        return super().emptied()

    def wants(self, output: int) -> bool:
        return any(self.results[output : output + 1])

    def tensor(self, tensor: TensorProto, label: str, *, initializer: bool) -> Value:
        """A few floats in a node are part of the arithmetic. Any others may have been learned."""
        array, dtype = self._store.read(tensor)
        return self.stored(label, array, dtype) if initializer or array.size > SMALL else self.constant(array, dtype)

    def number(self, value: Value, what: str) -> Any:
        numbers = self.numbers(value, what)
        if len(numbers) != 1:
            raise GraphcError(f"{what} must be one number, and is {value.type}")
        return numbers[0]

    def integer(self, value: Value, what: str) -> int:
        self.number(value, what)
        return self.ints(value, what)[0]

    def positions(self, count: Size, trailing: int = 0) -> Value:
        """0 to `count`, followed by that many axes of size 1."""
        return self.reshape(self(ops.Arange(stop=count)), count, *[1] * trailing)

    def fit(self, x: Value, axis: int, size: Size) -> Value:
        """`x` with that size on the axis, if narrowing the inputs or a check on each call can make it so."""
        if (gap := x.shape[axis] - size) == 0:
            return x
        self.free.equate(x.shape[axis], size)
        return x if dims.is_polynomial(gap) else self.reshape(x, *x.type.with_axis(axis % x.rank, size).shape)

    def common(self, sizes: Sequence[Size]) -> Size:
        """The size that these broadcast to."""
        others = [size for size in dict.fromkeys(sizes) if size != 1]
        if len(others) > 1 and any(self.free.sample(size) != 1 for size in others):
            for size in others:
                if self.free.sample(size) == 1:
                    self.free.equate(size, 1)
        return _simplest(others or [1])

    def broadcast(self, *values: Value, skip: int = 0) -> list[Value]:
        """The values, with sizes that broadcast on all but the last `skip` axes."""
        fitted = list(values)
        for axis in range(-max(value.rank for value in values), -skip):
            size = self.common([value.shape[axis] for value in fitted if value.rank >= -axis])
            fitted = [x if x.rank < -axis or x.shape[axis] == 1 else self.fit(x, axis, size) for x in fitted]
        return fitted

    def apply(self, op: Op, *operands: Value | Scalar) -> tuple[Value, ...]:
        values = [each for each in operands if isinstance(each, Value)]
        if len(values) > 1 and self.dims and not self._settled:
            agreed = iter(self._agreed(op, values))
            operands = tuple(next(agreed) if isinstance(each, Value) else each for each in operands)
        return super().apply(op, *operands)

    def _agreed(self, op: Op, values: list[Value]) -> list[Value]:
        first, second = values[:2]
        if op.takes_numbers:
            return self.broadcast(*values)
        if isinstance(op, ops.Concat) and len({value.rank for value in values}) == 1:
            for axis in set(range(first.rank)) - {normal_axis(op.axis, first.type)}:
                size = _simplest([value.shape[axis] for value in values])
                values = [self.fit(value, axis, size) for value in values]
        if isinstance(op, ops.Linear) and first.rank and second.rank:
            return [self.fit(first, -1, second.shape[-1]), *values[1:]]
        if isinstance(op, ops.Matmul) and first.rank and second.rank:
            return self.broadcast(self.fit(first, -1, second.shape[-2:][0]), second, skip=2)
        return values


def _simplest(sizes: Sequence[Size]) -> Size:
    return min(sizes, key=lambda size: (isinstance(size, Dim), not dims.is_polynomial(size), len(str(size))))
