"""What running on ranks adds to a product for the verifier: the roundings of its partial sums, and its mistakes.

Its meaning stays the op's own, so the golden runs the graph unsharded.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..ir import Graph, Node, TensorType
from ..manifest import slices_of
from ..ops.contract.mistakes import Mistake
from ..ops.contract.op import Noise, Op, Tensor, Torch, expect

if TYPE_CHECKING:
    from .plan import Step


class _OnRanks(Op):
    """Stands in front of the product's own class."""

    ranks: int
    division: Any

    def _slice(self, torch: Torch, position: int, x: Tensor, rank: int, *, evenly: bool = False) -> Tensor:
        axis, parts = self.division.operands[position]
        runs = slices_of([1] if evenly else parts, x.shape[axis], rank, self.ranks)
        pieces = [x.narrow(axis, run.start, len(run)) for run in runs]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)

    def spread(self, torch: Torch, noise: Noise, y: Tensor, *operands: Tensor) -> Tensor:
        """Each partial sum is rounded, and so is the running total after each but the last of the additions.

        The order of those is the collective's own, so a total of k partial sums is taken as the mean over all orders.
        """
        own, n = super().spread(torch, noise, y, *operands), self.ranks
        if not self.division.summed:
            return own
        total = squares = 0
        for rank in range(n):
            partial = self._alone(rank, torch, *operands[:2])
            total, squares = total + partial, squares + partial.square()
        rounded = sum(((n - k) * squares + (k - 1) * total**2) * (k / (n * (n - 1))) for k in range(2, n)) + squares
        return (own.square() + rounded * noise.store**2).sqrt()

    def mistakes(self, *types: TensorType) -> Iterator[Mistake]:
        if self.division.summed:
            for rank in range(self.ranks):
                says = f"the partial sum of rank {rank} alone: the all-reduce is missing"
                yield Mistake("all-reduce", says, functools.partial(self._alone, rank))
            if len(types) == 3:
                says = f"the bias added on each of the {self.ranks} ranks, before the all-reduce"
                yield self.with_operands("bias", says, lambda a, b, bias: (a, b, self.ranks * bias))
        if (weight := self.division.operands[1]) and len(weight.parts) > 1:
            parts = ", ".join(map(str, weight.parts))
            says = f"the weight cut into {self.ranks} runs, where each of its parts ({parts}) should be cut"
            yield Mistake("shard", says, self._cut_evenly)
        yield from super().mistakes(*types)

    def _alone(self, rank: int, torch: Torch, a: Tensor, b: Tensor, *bias: Tensor) -> Tensor:
        return self.compute(torch, self._slice(torch, 0, a, rank), self._slice(torch, 1, b, rank), *bias)

    def _cut_evenly(self, torch: Torch, a: Tensor, b: Tensor, *bias: Tensor) -> Tensor:
        def miscut(position: int, x: Tensor) -> Tensor:
            if (sharding := self.division.operands[position]) is None:
                return x
            result, (axis, parts) = torch.empty_like(x), sharding
            expect(x.shape[axis] == sum(parts), "weight", "a block of the weight does not show where it is cut")
            for rank in range(self.ranks):
                places = [place for run in slices_of(parts, x.shape[axis], rank, self.ranks) for place in run]
                result.index_copy_(axis, torch.tensor(places), self._slice(torch, position, x, rank, evenly=True))
            return result

        return self.compute(torch, a, miscut(1, b), *(miscut(2, x) for x in bias))


@functools.cache
def _on_ranks(kind: type[Op]) -> type[Op]:
    members = {"__module__": __name__, "name": kind.name, "internal": (*kind.internal, "ranks", "division")}
    return type(kind.__name__, (_OnRanks, kind), members)


def plain(op: Op) -> Op:
    """The op as the spec has it."""
    if not isinstance(op, _OnRanks):
        return op
    kind: type[Op] = type(op).__bases__[1]
    return kind.model_construct(**{key: getattr(op, key) for key in kind.model_fields})


def with_yardsticks(graph: Graph, steps: Mapping[Node, Step]) -> Graph:
    """The graph, with the products that are divided among the ranks marked as such."""

    def marked(node: Node) -> Node:
        if node not in steps or node.op.name not in ("linear", "matmul", "conv1d", "conv2d"):
            return node if (op := plain(node.op)) is node.op else replace(node, op=op)
        op = plain(node.op)
        return replace(
            node, op=_on_ranks(type(op)).model_construct(**dict(op), ranks=graph.ranks, division=steps[node])
        )

    return replace(graph, nodes=tuple(map(marked, graph.nodes)))
