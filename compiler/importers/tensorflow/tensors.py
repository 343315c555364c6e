"""A TensorFlow tensor, whose elements the spec may hold in another order of axes.

Transposes, and reshapes that only add or drop axes of size 1, cost no node until an op needs a certain order. So NCHW
is carried from one convolution to the next, and a kernel is stored as its reader wants it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ... import dims, ops
from ...dims import Shape, Size
from ...dtypes import DType
from ...errors import GraphcError
from ...ir import TensorType, Value
from ...ops.contract.checks import normal_axis
from ...ops.contract.tensors import Array
from ..translate.builder import GraphBuilder

Order = tuple[int, ...]
"""TensorFlow's axes, in the order in which the spec holds them."""


@dataclass(frozen=True, eq=False)
class Tensor:
    builder: GraphBuilder
    type: TensorType
    """As TensorFlow sees it."""
    order: Order

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.order)

    @property
    def plain(self) -> Value:
        return self.laid(range(self.rank))

    @property
    def own(self) -> Value:
        return self.laid(self.order)

    def axis(self, axis: int) -> int:
        return normal_axis(axis, self.type)

    def held_axis(self, axis: int) -> int:
        return self.order.index(self.axis(axis))

    def sizes(self, axes: Iterable[int]) -> Shape:
        return tuple(self.shape[axis] for axis in axes)

    def laid(self, order: Iterable[int], role: str = "") -> Value:
        """`role` makes a stored tensor a weight whatever its size, and names it if the graph does not."""
        raise NotImplementedError

    def transposed(self, *perm: int) -> Tensor:
        raise NotImplementedError

    def reshaped(self, *shape: Size) -> Tensor:
        raise NotImplementedError

    def with_rank(self, rank: int) -> Tensor:
        return self.reshaped(*[1] * (rank - self.rank), *self.shape)

    def _permuted(self, perm: Sequence[int]) -> TensorType:
        if sorted(perm) != list(range(self.rank)):
            raise GraphcError(
                f"it needs {len(perm)} axes in the order {list(perm)}, but the tensor has the shape {list(self.shape)}"
            )
        return self.type.with_shape(*self.sizes(perm))

    def _resized(self, shape: Sequence[Size]) -> TensorType:
        return ops.Reshape(shape=tuple(shape)).typed([self.type])[1][0]


@dataclass(frozen=True, eq=False)
class Computed(Tensor):
    value: Value
    """Its shape is that of `order`, but for axes of size 1."""

    def laid(self, order: Iterable[int], role: str = "") -> Value:
        order = tuple(order)
        wanted = self._permuted(order).shape
        if _long(self.shape, order) == _long(self.shape, self.order):
            return reshape(self.builder, self.value, wanted)
        return self.builder.transpose(self.own, *map(self.order.index, order))

    def transposed(self, *perm: int) -> Tensor:
        return replace(self, type=self._permuted(perm), order=tuple(map(perm.index, self.order)))

    def reshaped(self, *shape: Size) -> Tensor:
        if shape == self.shape:
            return self
        type = self._resized(shape)
        old, new = (_long(each, range(len(each))) for each in (self.shape, type.shape))
        if self.sizes(old) != tuple(type.shape[axis] for axis in new):
            return held(self.builder, reshape(self.builder, self.plain, shape))
        moved = iter(new[old.index(axis)] for axis in _long(self.shape, self.order))
        return replace(self, type=type, order=tuple(next(moved) if a in new else a for a in range(len(shape))))


@dataclass(frozen=True, eq=False)
class Stored(Tensor):
    """A float constant of the graph. It becomes a weight in each layout that is asked for."""

    array: Array
    label: str
    """Empty if the graph has no telling name for it."""
    made: dict[tuple[Any, ...], Value] = field(default_factory=dict)

    def laid(self, order: Iterable[int], role: str = "") -> Value:
        array = np.array(self.transposed(*order).array, order="C")
        key = (array.shape, hashlib.sha256(array.data).digest(), bool(role) or array.size > 1)
        label = self.label or f"{self.builder.path}.{role or 'weight'}".lstrip(".")
        if key not in self.made:
            self.made[key] = (self.builder.weight if role else self.builder.stored)(label, array, self.dtype)
        elif role:
            self.builder.labels[self.made[key].name] = label
        return self.made[key]

    def transposed(self, *perm: int) -> Stored:
        return replace(self, type=self._permuted(perm), array=self.array.transpose(perm))

    def reshaped(self, *shape: Size) -> Tensor:
        if dims.symbols(*shape):
            return held(self.builder, self.plain).reshaped(*shape)
        type = self._resized(shape)
        return replace(self, type=type, order=tuple(range(len(shape))), array=self.array.reshape(type.shape))


def held(builder: GraphBuilder, value: Value, order: Iterable[int] | None = None) -> Tensor:
    """The tensor whose axes `value` holds in that order."""
    order = tuple(range(value.rank) if order is None else order)
    type = value.type.with_shape(*(value.shape[order.index(axis)] for axis in range(value.rank)))
    return Computed(builder, type, order, value)


def stored(builder: GraphBuilder, array: Array, dtype: DType, label: str = "") -> Tensor:
    if not dtype.is_float or not array.shape or not array.size:
        return held(builder, builder.constant(array, dtype, label))
    return Stored(builder, TensorType(dtype, array.shape), tuple(range(array.ndim)), array, label)


def reshape(builder: GraphBuilder, value: Value, shape: Sequence[Size]) -> Value:
    return value if value.shape == tuple(shape) else builder.reshape(before_reshape(builder, value), *shape)


def before_reshape(builder: GraphBuilder, value: Value) -> Value:
    node = builder.producer(value)
    return node.inputs[0] if node and isinstance(node.op, ops.Reshape) else value


def common_order(tensors: Sequence[Tensor]) -> Order:
    """That of the operand which it would cost most to move."""
    rank = max(tensor.rank for tensor in tensors)
    plain = tuple(range(rank))
    rivals = [t for t in tensors if t.rank == rank and isinstance(t, Computed) and not t.builder.is_fixed(t.value)]
    leader = max(rivals, key=lambda t: (len(_long(t.shape, plain)), t.order != plain), default=None)
    return leader.order if leader else plain


def aligned(tensors: Sequence[Tensor]) -> tuple[Order, list[Value]]:
    """The operands in one order, so that they broadcast as they do in TensorFlow."""
    order = common_order(tensors)
    if order == tuple(sorted(order)):
        return order, [tensor.plain for tensor in tensors]
    return order, [tensor.with_rank(len(order)).laid(order) if tensor.rank else tensor.plain for tensor in tensors]


def _long(shape: Shape, order: Iterable[int]) -> list[int]:
    return [axis for axis in order if shape[axis] != 1]
