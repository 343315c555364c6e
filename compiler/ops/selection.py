"""The largest elements of a tensor, and where they are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from ..dtypes import BOOL, I64
from ..values import Guard, TensorType
from .contract.attributes import Count, Int
from .contract.cases import Case, Rejects
from .contract.checks import at_least, expect, normal_axis
from .contract.division import Division, first_only, other_axes
from .contract.mistakes import Mistake
from .contract.op import Op
from .contract.tensors import Accepted, Array, Candidate, Numpy, Outputs, Tensor, Torch


class TopK(Op):
    """The `k` largest elements along `axis`, in descending order. The second output holds their int64 indices.

    NaN counts as larger than any number. Equal elements can come in any order, and a target can pick any of them.
    """

    name, operands = "topk", ("x",)
    exact = open_ties = piecewise_gradient = True
    k: Count
    axis: Int = -1
    cases = (
        Case("[n, 64]", k=8, outputs=2),
        Case("[2, n + 2, 5]", k=3, axis=-2, outputs=2),
        Case("[300]", k=1, axis=0, outputs=2),
        Case("[n, 4]", k=4, outputs=2),
        Case("int32[n, 40]", k=5, outputs=2),
        Rejects("[2, 3]", k=4, outputs=2, error="at least 4"),
        Rejects("bool[2, 3]", k=1, outputs=2, error="must not be bool"),
    )

    @property
    def decides(self) -> bool:
        return True

    def resolve(self, x: TensorType) -> Op:
        return self.replace(axis=normal_axis(self.axis, x))

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        expect(x.dtype is not BOOL, "x", "x must not be bool; add a cast")
        values = x.with_axis(self.axis, self.k)
        return values, TensorType(I64, values.shape)

    def guards(self, x: TensorType) -> Iterable[Guard]:
        size = x.shape[self.axis]
        return at_least(size, self.k, "k", f"axis {self.axis} needs at least {self.k} elements, and has {size}")

    def compute(self, torch: Torch, x: Tensor) -> Outputs:
        return tuple(part.narrow(self.axis, 0, self.k) for part in self._sorted(x))

    def _sorted(self, x: Tensor) -> Outputs:
        return tuple(x.sort(dim=self.axis, descending=True, stable=True))

    def fold(self, np: Numpy, x: Array) -> tuple[Array, ...]:
        # numpy sorts only upwards. Sorting the mirror image keeps the first of equal elements first.
        ascending = np.flip(x, self.axis).argsort(self.axis, kind="stable")
        indices = x.shape[self.axis] - 1 - np.flip(ascending, self.axis).take(np.arange(self.k), self.axis)
        return np.take_along_axis(x, indices, self.axis), indices

    def close_call(self, torch: Torch, y: Outputs, margins: Sequence[Tensor], x: Tensor) -> Outputs:
        """In each run of elements that are too close to tell apart, every element takes the place of the one before."""
        values, order = (part.movedim(self.axis, -1) for part in self._sorted(x))
        margin = margins[0].expand(x.shape).movedim(self.axis, -1).gather(-1, order)
        apart = _above((values - margin)[..., :-1], (values + margin)[..., 1:])
        edge, places = apart.new_ones((*apart.shape[:-1], 1)), torch.arange(values.shape[-1])
        first_of_run = (places * torch.cat([edge, apart], -1)).cummax(-1).values
        turned = torch.where(torch.cat([apart, edge], -1), first_of_run, places + 1)[..., : self.k]
        return y[0], order.gather(-1, turned).movedim(-1, self.axis)

    def breaking_ties(self, torch: Torch, chance: Tensor, x: Tensor) -> Outputs:
        order = chance.argsort(self.axis)
        values, indices = self.compute(torch, x.gather(self.axis, order))
        return values, order.gather(self.axis, indices)

    def accepts(self, torch: Torch, candidate: Candidate, x: Tensor) -> Accepted:
        """An index that is given once, and whose element could have that rank."""
        (margin,), picked = candidate.margins, candidate.values.long().clamp(0, x.shape[self.axis] - 1)
        low, high = x - margin, x + margin
        lowest, highest = self.compute(torch, low)[0], self.compute(torch, high)[0]
        fits = ~_above(lowest, high.gather(self.axis, picked)) & ~_above(low.gather(self.axis, picked), highest)
        counts = picked.new_zeros(x.shape).scatter_add_(self.axis, picked, torch.ones_like(picked))
        overlap = high.amin(self.axis) >= low.amax(self.axis)
        anything = x.shape[self.axis] > 1 and bool((margin > 0).any() and overlap.all())
        return Accepted(fits & (counts.gather(self.axis, picked) == 1) & (picked == candidate.values), anything)

    def following(self, torch: Torch, y: Outputs, x: Tensor) -> Outputs:
        return x.gather(self.axis, y[1].long().clamp(0, x.shape[self.axis] - 1)), y[1]

    def mistakes(self, x: TensorType) -> Iterator[Mistake]:
        def ranked_by(kind: str, says: str, key: Callable[[Tensor], Tensor]) -> Mistake:
            return Mistake(kind, says, lambda torch, x: self.following(torch, self.compute(torch, key(x)), x))

        yield ranked_by("function", "the smallest elements instead of the largest", lambda x: -x)
        yield ranked_by("function", "the elements with the largest absolute values", lambda x: x.abs())
        if self.k > 1:
            says = "the results in ascending order"
            yield Mistake("order", says, lambda torch, x: tuple(y.flip(self.axis) for y in self.compute(torch, x)))

    def carried(self, output: int, count: int) -> Iterable[int]:
        return (0,) if output == 0 else ()

    def divisions(self, x: TensorType) -> Iterable[Division]:
        return first_only(other_axes(x, self.axis), outputs=2)


def _above(a: Tensor, b: Tensor) -> Tensor:
    return (a > b) | (a.isnan() & ~b.isnan())
