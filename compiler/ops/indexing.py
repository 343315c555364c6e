"""Ops that pick elements by the values of a tensor."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import ClassVar

from ..dtypes import BOOL
from ..values import Guard, TensorType
from .contract.attributes import Int
from .contract.cases import Case, Rejects
from .contract.checks import at_least, expect, expect_index, normal_axis
from .contract.division import Division, other_axes
from .contract.mistakes import Mistake
from .contract.op import Op
from .contract.roles import Index, Role
from .contract.tensors import Array, Numpy, Tensor, Torch
from .movement import Movement


class Lookup(Movement):
    operands: ClassVar[tuple[str, ...]] = ("table", "indices")
    repeats_elements = True
    axis: Int = 0

    def resolve(self, table: TensorType, indices: TensorType) -> Op:
        return self.replace(axis=normal_axis(self.axis, table))

    def _check(self, table: Tensor | Array, indices: Tensor | Array) -> None:
        size = table.shape[self.axis]
        for index in (int(indices.min()), int(indices.max())):
            expect(-size <= index < size, "indices", f"index {index} is out of range for an axis of {size}")

    def roles(self, table: TensorType, indices: TensorType) -> Mapping[int, Role]:
        return {1: Index(table.shape[self.axis])}

    def mistakes(self, *_: TensorType) -> Iterator[Mistake]:
        yield self.with_operands("offset", "each index one too high", lambda t, i: (t, (i + 1) % t.shape[self.axis]))
        yield self.with_operands("indices", "a negative index taken as 0", lambda t, i: (t, i.clamp(min=0)))


class Gather(Lookup):
    """Looks up `indices` in `table` along `axis`, like `numpy.take`. A negative index counts from the end."""

    name = "gather"
    cases = (
        Case("weight [11, 4]", "int64[n]"),
        Case("[2, 6, 3]", "int32[n, 2]", axis=1),
        Case("[n, 4]", "int64[b]"),
        Case("[n, 4]", "int64[]", axis=-1),
        Case("int64[9]", "int64[n]"),
        Rejects("[4, 4]", "[2]", error="int32 or int64"),
    )

    def infer(self, table: TensorType, indices: TensorType) -> TensorType:
        expect_index(indices=indices)
        return table.with_shape(*table.shape[: self.axis], *indices.shape, *table.shape[self.axis + 1 :])

    def compute(self, torch: Torch, table: Tensor, indices: Tensor) -> Tensor:
        self._check(table, indices)
        rows = table.index_select(self.axis, indices.flatten().long() % table.shape[self.axis])
        return rows.reshape(table.shape[: self.axis] + indices.shape + table.shape[self.axis + 1 :])

    def fold(self, np: Numpy, table: Array, indices: Array) -> Array:
        self._check(table, indices)
        return table.take(indices, self.axis)

    @property
    def picks_along(self) -> int:
        return self.axis

    def divisions(self, table: TensorType, indices: TensorType) -> Iterator[Division]:
        if table.dtype is not BOOL and isinstance(table.shape[self.axis], int):
            yield Division((self.axis, None), (None,), summed=True)
        for axis in other_axes(table, self.axis):
            yield Division((axis, None), (axis if axis < self.axis else axis + indices.rank - 1,))
        yield from (Division((None, axis), (self.axis + axis,)) for axis in range(indices.rank))


class TakeAlong(Lookup):
    """Takes one element of `x` for each index, like `torch.gather`. A negative index counts from the end.

    `indices` has as many axes as `x`. On every axis except `axis`, `indices` must not be larger than `x`.
    """

    name, operands = "take_along", ("x", "indices")
    cases = (
        Case("[b, n]", "int64[b, n + 2]", axis=-1),
        Case("[n, 5, 4]", "int32[n, 2, 3]", axis=1),
        Rejects("[2, 3]", "int64[2]", error="2 axes"),
        Rejects("[2, 3]", "int64[2, 4]", error="larger than x"),
    )

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        expect_index(indices=indices)
        message = f"indices must have {x.rank} axes, as x has, and has shape {list(indices.shape)}"
        expect(indices.rank == x.rank, "indices", message)
        return x.with_shape(*indices.shape)

    def guards(self, x: TensorType, indices: TensorType) -> Iterator[Guard]:
        for axis, (size, count) in enumerate(zip(x.shape, indices.shape, strict=True)):
            message = f"on axis {axis}, indices {list(indices.shape)} must not be larger than x {list(x.shape)}"
            yield from at_least(size, count, "indices", message) if axis != self.axis else ()

    def compute(self, torch: Torch, x: Tensor, indices: Tensor) -> Tensor:
        self._check(x, indices)
        return x.gather(self.axis, indices.long() % x.shape[self.axis])

    def fold(self, np: Numpy, x: Array, indices: Array) -> Array:
        self._check(x, indices)
        read = tuple(slice(None if axis == self.axis else count) for axis, count in enumerate(indices.shape))
        return np.take_along_axis(x[read], indices, self.axis)
