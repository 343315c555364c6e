"""What running on ranks adds to a product: the roundings of its partial sums, and the mistakes of dividing it.

The product's meaning stays the same, so the golden runs the graph unsharded.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count

import torch
from torch import Tensor

from ..compiler.ir import DividedWork, Node
from ..compiler.manifest import slices_of
from ..compiler.ops.contract.checks import expect
from ..compiler.ops.contract.mistakes import Mistake
from ..compiler.ops.contract.op import Op, Product
from ..compiler.ops.contract.tensors import Noise, Torch


@dataclass(frozen=True)
class DividedProduct:
    op: Op
    work: DividedWork
    product: Product

    @classmethod
    def of(cls, node: Node, op: Op) -> DividedProduct:
        product = op.as_product(*node.input_types)
        assert product is not None and node.divided is not None
        return cls(op, node.divided, product)

    @property
    def bias(self) -> int:
        """The position of the bias among the operands."""
        return self.product.bias_operand

    def kernel_error(self, _: Torch, noise: Noise, y: Tensor, *operands: Tensor) -> Tensor:
        """Each partial sum is rounded, and so is the running total after each but the last of the additions.

        The order of those is the collective's own, so a total of k partial sums is taken as the mean over all orders.
        """
        own: Tensor = self.op.kernel_error(torch, noise, y, *operands)
        n = self.work.ranks
        if not self.work.summed:
            return own
        shares = [
            bias / n for bias in operands[self.bias :] if self.product.bias_by_row
        ]  # as `parallel.rewrite` adds it
        total = squares = y.new_zeros(())
        for rank in range(n):
            part = self._alone(rank, torch, *operands[: self.bias], *shares)
            total, squares = total + part, squares + part.square()
        rounded = sum(((n - k) * squares + (k - 1) * total**2) * (k / (n * (n - 1))) for k in range(2, n)) + squares
        if self.product.bias_scale is not None and len(operands) > self.bias:  # no longer added to exact sums
            rounded = rounded + total**2 + (y - total) ** 2
        return (own.square() + rounded * noise.store**2).sqrt()

    def mistakes(self) -> Iterator[Mistake]:
        ranks, shardings, division = self.work
        if division.summed:
            for rank in range(ranks):
                says = f"the partial sum of rank {rank} alone: the all-reduce is missing"
                yield Mistake("all-reduce", says, partial(self._alone, rank))
            if len(shardings) > self.bias:
                says = f"the bias added on each of the {ranks} ranks, before the all-reduce"
                yield self.op.with_operands("bias", says, lambda *given: (*given[:-1], ranks * given[-1]))
        if (weight := shardings[self.product.second_operand]) and len(weight.parts) > 1 and not weight.copies:
            parts = ", ".join(map(str, weight.parts))
            says = f"the fused weight cut into {ranks} slices, instead of each part ({parts}) being cut separately"
            yield self.op.with_operands("shard", says, lambda a, *rest: (a, *map(self._cut_evenly, count(1), rest)))

    def _slice(self, position: int, x: Tensor, rank: int, *, evenly: bool = False) -> Tensor:
        sharding = self.work.operands[position]
        assert sharding is not None
        axis, parts, _ = sharding
        runs = slices_of([1] if evenly else parts, x.shape[axis], rank, self.work.ranks)
        pieces = [x.narrow(axis, run.start, len(run)) for run in runs]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)

    def _alone(self, rank: int, _: Torch, *operands: Tensor) -> Tensor:
        own = (self._slice(place, x, rank) if self.work.operands[place] else x for place, x in enumerate(operands))
        result = self.op.compute(torch, *own)
        assert isinstance(result, Tensor)
        return result

    def _cut_evenly(self, position: int, x: Tensor) -> Tensor:
        if (sharding := self.work.operands[position]) is None:
            return x
        result, (axis, parts, _), ranks = torch.empty_like(x), sharding, self.work.ranks
        expect(x.shape[axis] == sum(parts), "weight", "a block of the weight does not show where it is cut")
        for rank in range(ranks):
            places = [place for run in slices_of(parts, x.shape[axis], rank, ranks) for place in run]
            result.index_copy_(axis, torch.tensor(places), self._slice(position, x, rank, evenly=True))
        return result
