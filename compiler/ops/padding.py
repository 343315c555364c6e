"""Padding."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from ..dims import Size
from ..values import Guard, TensorType, Value
from .contract.attributes import Natural, Number, Word
from .contract.cases import Case, Rejects
from .contract.checks import at_least, expect
from .contract.division import Division, first_only
from .contract.mistakes import Mistake
from .contract.op import Builder, Op
from .contract.tensors import Array, Numpy, Tensor, Torch
from .movement import Concat, Expand, Movement, Slice

_NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class Pad(Movement):
    """Pads `x`. `pads` has one pair `[before, after]` for each axis.

    The mode `constant` fills with `value`. `reflect` mirrors `x` about its edge. `replicate` repeats the edge.
    `circular` wraps round to the other end of `x`.
    """

    name, repeats_elements = "pad", True
    pads: tuple[tuple[Natural, Natural], ...]
    value: Number = 0
    mode: Annotated[Literal["constant", "reflect", "replicate", "circular"], Word] = "constant"
    cases = (
        Case("[n, 3]", pads=[[0, 0], [1, 2]]),
        Case("[n, 2, 3]", pads=[[2, 1], [0, 1], [1, 0]], value=-math.inf),
        Case("int64[n]", pads=[[1, 1]], value=7),
        Case("[b, 2, n + 2, 4]", pads=[[0, 0], [0, 0], [2, 1], [3, 3]], mode="reflect"),
        Case("[n, 2, 3]", pads=[[2, 1], [0, 0], [0, 4]], mode="replicate"),
        Case("[2, 3, n + 1]", pads=[[0, 0], [3, 0], [1, 2]], mode="circular"),
        Rejects("[2, 3]", pads=[[1, 1]], error="each of the 2 axes"),
        Rejects("[3]", pads=[[3, 0]], mode="reflect", error="at least 4"),
        Rejects("[3]", pads=[[1, 0]], mode="reflect", value=2, error="constant mode"),
    )

    def resolve(self, x: TensorType) -> Op:
        expect(len(self.pads) == x.rank, "pads", f"pads needs one [before, after] for each of the {x.rank} axes")
        expect(self.mode == "constant" or self.value == 0, "value", "only the constant mode has a value")
        return self.replace(value=x.dtype.round(self.value))

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(*(size + sum(pair) for size, pair in zip(x.shape, self.pads, strict=True)))

    def guards(self, x: TensorType) -> Iterator[Guard]:
        for size, pair in zip(x.shape, self.pads, strict=True) if self.mode in ("reflect", "circular") else ():
            least = max(pair) + (self.mode == "reflect")
            message = f"{self.mode} padding by {max(pair)} needs an axis of at least {least}, and this is {size}"
            yield from at_least(size, least, "pads", message)

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        if self.mode != "constant":
            for axis, pair in enumerate(self.pads):
                places = torch.arange(x.shape[axis], dtype=torch.float64)[None, None]
                x = x.index_select(axis, torch.nn.functional.pad(places, pair, self.mode)[0, 0].long())
            return x
        result = x.new_full([size + sum(pair) for size, pair in zip(x.shape, self.pads, strict=True)], self.value)
        result[tuple(slice(before, before + size) for size, (before, _) in zip(x.shape, self.pads, strict=True))] = x
        return result

    def fold(self, np: Numpy, x: Array) -> Array:
        options = {"constant_values": self.value} if self.mode == "constant" else {"mode": _NUMPY_MODES[self.mode]}
        return np.pad(x, self.pads, **options) if self.pads else x

    def decompose(self, b: Builder, x: Value) -> Value | None:
        if self.mode == "constant":
            return None
        for axis, (before, after) in enumerate(self.pads):
            if before or after:
                head = [self._border(b, x, axis, before, leading=True)] if before else []
                tail = [self._border(b, x, axis, after, leading=False)] if after else []
                x = b(Concat(axis=axis), *head, x, *tail)
        return x

    def _border(self, b: Builder, x: Value, axis: int, width: int, *, leading: bool) -> Value:
        size = x.shape[axis]
        if self.mode == "reflect":
            start: Size = width if leading else size - 2
            return b(Slice(axis=axis, start=start, stop=start - width, step=-1, resolved=True), x)
        if self.mode == "circular":
            return b.narrow(x, axis, size - width if leading else 0, width)
        edge = b.narrow(x, axis, 0 if leading else size - 1, 1)
        return edge if width == 1 else b(Expand(shape=x.type.with_axis(axis, width).shape), edge)

    def mistakes(self, x: TensorType) -> Iterator[Mistake]:
        yield self.with_attributes("padding", "before and after swapped", pads=tuple(pair[::-1] for pair in self.pads))
        if self.value:
            yield self.with_attributes("padding", f"padded with 0 instead of {self.value}", value=0)
        if self.mode != "constant":
            yield self.with_attributes("padding", "padded with zeros", mode="constant")
        if self.mode in ("reflect", "circular"):
            yield self.with_attributes("padding", "the edge repeated as padding", mode="replicate")

    def divisions(self, x: TensorType) -> Iterable[Division]:
        return first_only(axis for axis, pair in enumerate(self.pads) if pair == (0, 0))
