"""The ops that only a rank's graph has. No spec can name them, and the golden never runs them."""

from __future__ import annotations

from ..dtypes import I32
from ..ir import Sharding, TensorType
from ..manifest import weighted_parts
from ..ops import Linear, Matmul, Op


class AllReduce(Op):
    """The sum of every rank's `x`."""

    name, operands = "all_reduce", ("x",)

    def infer(self, x: TensorType) -> TensorType:
        return x


class LinearAllReduce(Op):
    """The sum of every rank's product of `x` and a matrix, which is `[out, in]` if `transposed`."""

    name, operands = "linear_all_reduce", ("x", "weight")
    transposed: bool

    def infer(self, x: TensorType, weight: TensorType) -> TensorType:
        return (Linear() if self.transposed else Matmul()).infer(x, weight)


class _Dealt(Op):
    """An axis falls into runs in the proportions of `parts`, and each rank has its even share of every run."""

    parts: tuple[int, ...]
    ranks: int


class _AlongAxis(_Dealt):
    """Its attributes are those of a `Sharding`."""

    axis: int
    copies: tuple[int, ...] = ()

    @property
    def pattern(self) -> tuple[tuple[int, ...], ...]:
        """The parts, and the copies if there are any."""
        return (self.parts, self.copies) if self.copies else (self.parts,)


class AllGather(_AlongAxis):
    """The whole tensor, from every rank's slice. A share that several ranks hold comes from the first of them."""

    name, operands = "all_gather", ("x",)

    def infer(self, x: TensorType) -> TensorType:
        every = x.shape[self.axis] * self.ranks
        return x.with_axis(self.axis, every * sum(self.parts) // sum(weighted_parts(self.parts, self.copies)))


class OwnSlice(_AlongAxis):
    """This rank's slice of a whole tensor."""

    name, operands = "own_slice", ("x",)

    def infer(self, x: TensorType) -> TensorType:
        return x.with_axis(self.axis, Sharding(self.axis, self.parts, self.copies).own(x.shape[self.axis], self.ranks))


class Places(_Dealt):
    """For each entry of a whole axis, where it is in this rank's slice, or -1 if another rank has it."""

    name, operands = "places", ()

    def infer(self) -> TensorType:
        return TensorType(I32, (sum(self.parts),))
