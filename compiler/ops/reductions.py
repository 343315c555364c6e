"""Reductions, the running sum and the softmaxes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

from ..dtypes import BOOL, I64
from ..values import TensorType, Value
from .contract.attributes import Flag, Int, Ints
from .contract.cases import Case, Rejects
from .contract.checks import expect, expect_float, normal_axis
from .contract.division import Division, first_only, other_axes
from .contract.mistakes import Mistake, overflowed
from .contract.op import Builder, Op
from .contract.tensors import Accepted, Array, Candidate, Noise, Numpy, Tensor, Torch
from .creation import Arange
from .elementwise.arithmetic import Add, Div, Sub, Where
from .elementwise.logic import Greater
from .elementwise.unary import Exp, Log, Neg
from .padding import Pad


class Reduction(Op):
    operands = ("x",)
    axes: Ints | None = None
    keepdims: Flag = False
    cases: ClassVar[tuple[Case, ...]] = (
        Case("[n, 300]", axes=[-1]),
        Case("[2, n, 5]", axes=[0, 2], keepdims=True),
        Case("[n, 5]", axes=0),
        Case("[n, 5]"),
        Rejects("[2, 3]", axes=[2], error="out of range"),
        Rejects("[2, 3]", axes=[1, -1], error="twice"),
    )

    @property
    def reduced(self) -> tuple[int, ...]:
        """The resolved axes, ascending."""
        assert self.axes is not None
        return self.axes

    def resolve(self, x: TensorType) -> Op:
        axes = [normal_axis(axis, x, "axes") for axis in (range(x.rank) if self.axes is None else self.axes)]
        expect(len(set(axes)) == len(axes), "axes", "an axis is named twice")
        expect(axes, "axes", "there is no axis to reduce")
        return self.replace(axes=tuple(sorted(axes)))

    def infer(self, x: TensorType) -> TensorType:
        expect(x.dtype is not BOOL, "x", "x must not be bool; add a cast")
        sizes = [(1 if axis in self.reduced else size, axis) for axis, size in enumerate(x.shape)]
        return x.with_shape(*(size for size, axis in sizes if self.keepdims or axis not in self.reduced))

    def fold(self, np: Numpy, x: Array) -> Array:
        return getattr(x, self.name)(axis=self.axes, keepdims=self.keepdims)

    def _sum_error(self, torch: Torch, noise: Noise, total: Tensor, x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=self.axes, keepdim=self.keepdims)
        summed = torch.maximum(norm, total.abs()) * noise.of_sum(x.numel() // total.numel())
        return torch.hypot(summed, norm * (0.7 * noise.operand))

    def mistakes(self, x: TensorType) -> Iterator[Mistake]:
        axis = self.reduced[-1]
        says = f"the last element along axis {axis} left out"
        yield self.with_operands("tail", says, lambda x: (x.narrow(axis, 0, max(1, x.shape[axis] - 1)),))
        if x.dtype.is_float:
            other = Sum if isinstance(self, Mean) else Mean
            yield Mistake("function", f"{other.name} in place of {self.name}", other(**dict(self)).compute)

    def divisions(self, x: TensorType) -> Iterable[Division]:
        kept = [axis for axis in range(x.rank) if axis not in self.reduced]
        return (Division((axis,), (axis if self.keepdims else place,)) for place, axis in enumerate(kept))


class Sum(Reduction):
    """The sum over `axes`. The default is all axes. The result has the dtype of `x`."""

    name, mixes, linear_in = "sum", True, (0,)
    cases = (*Reduction.cases, Case("int32[n, 5]", axes=1))

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        return x.sum(self.axes, keepdim=self.keepdims, dtype=x.dtype)

    def kernel_error(self, torch: Torch, noise: Noise, y: Tensor, x: Tensor) -> Tensor:
        return self._sum_error(torch, noise, y, x)


class Mean(Reduction):
    """The mean over `axes`. The default is all axes."""

    name, mixes, linear_in = "mean", True, (0,)

    def infer(self, x: TensorType) -> TensorType:
        expect_float(x=x)
        return super().infer(x)

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        return x.mean(self.axes, keepdim=self.keepdims)

    def kernel_error(self, torch: Torch, noise: Noise, y: Tensor, x: Tensor) -> Tensor:
        count = math.prod(x.shape[axis] for axis in self.reduced)
        return self._sum_error(torch, noise, y * count, x) / count + y.abs() * noise.store  # the sum may be rounded


class Max(Reduction):
    """The largest element over `axes`. The default is all axes."""

    name, exact, piecewise_gradient = "max", True, True
    cases = (*Reduction.cases, Case("int32[n, 5]", axes=1))

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        return x.amax(self.reduced, keepdim=self.keepdims)


class Min(Reduction):
    """The smallest element over `axes`. The default is all axes."""

    name, exact, piecewise_gradient = "min", True, True
    cases = (Case("[2, n, 5]", axes=[0, 2], keepdims=True), Case("int32[n, 5]", axes=1))

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        return x.amin(self.reduced, keepdim=self.keepdims)

    def decompose(self, b: Builder, x: Value) -> Value:
        return _mirrored(b, b(Max(**dict(self)), _mirrored(b, x)))


def _mirrored(b: Builder, x: Value) -> Value:
    """`x` with its order reversed. The lowest integer has no negative, so integers are mirrored about -1/2."""
    return b(Neg(), x) if x.dtype.is_float else b(Sub(), -1, x)


class AlongAxis(Op):
    operands = ("x",)
    axis: Int = -1
    cases: ClassVar[tuple[Case, ...]] = (
        Case("[n, 300]"),
        Case("[2, n, 5]", axis=-2),
        Case("[n]", axis=0),
        Case("[n, 1]"),
        Rejects("[2, 3]", axis=2, error="out of range"),
    )

    def resolve(self, x: TensorType) -> Op:
        return self.replace(axis=normal_axis(self.axis, x))

    def infer(self, x: TensorType) -> TensorType:
        expect_float(x=x)
        return x

    def _shifted(self, b: Builder, x: Value) -> Value:
        wide = b.widen(x)
        return b(Sub(), wide, b(Max(axes=(self.axis,), keepdims=True), wide))

    def mistakes(self, x: TensorType) -> Iterator[Mistake]:
        for axis in range(x.rank):
            if axis != self.axis:
                yield self.with_attributes("axis", f"{self.name} along axis {axis} instead of {self.axis}", axis=axis)

    def divisions(self, x: TensorType) -> Iterable[Division]:
        return first_only(other_axes(x, self.axis))


class Argmax(AlongAxis):
    """The int64 index of the largest element along `axis`."""

    name = "argmax"

    @property
    def decides(self) -> bool:
        return True

    def ranked(self, x: Tensor) -> Tensor:
        """Floats of which the largest wins."""
        return x

    def close_call(self, torch: Torch, y: Tensor, margins: Sequence[Tensor], x: Tensor) -> Tensor:
        x, winner = self.ranked(x), y.unsqueeze(self.axis)
        return (x + margins[0]).scatter(self.axis, winner, (x - margins[0]).gather(self.axis, winner)).argmax(self.axis)

    def infer(self, x: TensorType) -> TensorType:
        expect(x.dtype is not BOOL, "x", "x must not be bool; add a cast")
        return TensorType(I64, x.shape[: self.axis] + x.shape[self.axis + 1 :])

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        return x.argmax(self.axis)

    def fold(self, np: Numpy, x: Array) -> Array:
        return x.argmax(self.axis)

    def mistakes(self, x: TensorType) -> Iterator[Mistake]:
        yield Mistake("function", "argmin", lambda torch, x: x.argmin(self.axis))

    def accepts(self, torch: Torch, candidate: Candidate, x: Tensor) -> Accepted | None:
        """Any element that could be the largest."""
        if not x.is_floating_point():
            return None
        x, (margin,), size = self.ranked(x), candidate.margins, x.shape[self.axis]
        could_win = x + margin >= (x - margin).amax(self.axis, keepdim=True)
        picked = candidate.values.long().clamp(0, size - 1)
        close = could_win.gather(self.axis, picked.unsqueeze(self.axis)).squeeze(self.axis)
        return Accepted(close & (picked == candidate.values), size > 1 and bool((margin > 0).any() and could_win.all()))

    def divisions(self, x: TensorType) -> Iterable[Division]:
        return (Division((axis,), (place,)) for place, axis in enumerate(other_axes(x, self.axis)))


class Argmin(Argmax):
    """The int64 index of the smallest element along `axis`."""

    name = "argmin"
    cases = (Case("[2, n, 5]", axis=-2),)

    def ranked(self, x: Tensor) -> Tensor:
        return -x

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        return x.argmin(self.axis)

    def fold(self, np: Numpy, x: Array) -> Array:
        return x.argmin(self.axis)

    def decompose(self, b: Builder, x: Value) -> Value:
        return b(Argmax(axis=self.axis), _mirrored(b, x))

    def mistakes(self, x: TensorType) -> Iterator[Mistake]:
        yield Mistake("function", "argmax", lambda torch, x: x.argmax(self.axis))


class Cumsum(AlongAxis):
    """The cumulative sum along `axis`. The result has the dtype of `x`."""

    name, mixes, linear_in = "cumsum", True, (0,)
    cases = (
        Case("[2, n, 5]", axis=1),
        Case("[n, 70]"),
        Case("int64[b, n]"),
        Rejects("bool[2]", error="must not be bool"),
    )

    def infer(self, x: TensorType) -> TensorType:
        expect(x.dtype is not BOOL, "x", "x must not be bool; add a cast")
        return x

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        return x.cumsum(self.axis, dtype=x.dtype)

    def fold(self, np: Numpy, x: Array) -> Array:
        return x.cumsum(self.axis)

    def kernel_error(self, torch: Torch, noise: Noise, y: Tensor, x: Tensor) -> Tensor:
        of_totals = (y.square() + x.square()) * noise.step**2  # every total so far was rounded
        return (of_totals + x.square() * (0.7 * noise.operand) ** 2).cumsum(self.axis).sqrt()

    def decompose(self, b: Builder, x: Value) -> Value:
        """Each step adds the totals from twice as far back as the last."""
        if not isinstance(size := x.shape[self.axis], int):
            return self.by_masked_sums(b, x)
        totals = b.widen(x)
        for shift in (1 << bit for bit in range((size - 1).bit_length())):
            pads = tuple((shift * (axis == self.axis), 0) for axis in range(x.rank))
            totals = b(Add(), totals, b(Pad(pads=pads), b.narrow(totals, self.axis, 0, size - shift)))
        return b.cast(totals, x.dtype)

    def by_masked_sums(self, b: Builder, x: Value) -> Value:
        """One sum for each element: quadratic work, but the same nodes for every length."""
        size, trailing = x.shape[self.axis], [1] * (x.rank - self.axis - 1)
        places = b(Arange(stop=size))
        later = b(Greater(), b.reshape(places, size, *trailing), b.reshape(places, size, 1, *trailing))
        terms = b(Where(), later, 0, b.reshape(x, *x.shape[: self.axis], 1, *x.shape[self.axis :]))
        return b(Sum(axes=(self.axis + 1,)), terms)

    def mistakes(self, x: TensorType) -> Iterator[Mistake]:
        yield from super().mistakes(x)
        yield Mistake("offset", "each element left out of its own sum", lambda torch, x: self.compute(torch, x) - x)


class Softmax(AlongAxis):
    """`exp(x)` divided by its sum along `axis`."""

    name, mixes, gradient_cancels = "softmax", True, True

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        return x.softmax(self.axis)

    def kernel_error(self, torch: Torch, noise: Noise, y: Tensor, x: Tensor) -> Tensor:
        distance = (x.amax(self.axis, keepdim=True) - x).nan_to_num(0, 0)
        own = noise.store + (3 + distance) * noise.step + noise.of_sum(x.shape[self.axis])
        return y * torch.hypot(own, (1 - y) * (0.7 * noise.operand))

    def decompose(self, b: Builder, x: Value) -> Value:
        weights = b(Exp(), self._shifted(b, x))
        return b.cast(b(Div(), weights, b(Sum(axes=(self.axis,), keepdims=True), weights)), x.dtype)

    def magnitude(self, x: float) -> float:
        return 0.2

    def mistakes(self, x: TensorType) -> Iterator[Mistake]:
        def unshifted(torch: Torch, scores: Tensor) -> Tensor:
            weights = overflowed(scores.exp(), getattr(torch, x.dtype.value))
            return weights / weights.sum(self.axis, keepdim=True)

        yield from super().mistakes(x)
        yield Mistake("overflow", f"{x.dtype} overflow in exp: the maximum is not subtracted", unshifted, rare=True)


class LogSoftmax(AlongAxis):
    """The logarithm of softmax. It does not underflow where softmax does."""

    name = "log_softmax"

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        return x.log_softmax(self.axis)

    def kernel_error(self, torch: Torch, noise: Noise, y: Tensor, x: Tensor) -> Tensor:
        return (3 + x.abs() + y.abs()) * noise.step + noise.of_sum(x.shape[self.axis])

    def decompose(self, b: Builder, x: Value) -> Value:
        shifted = self._shifted(b, x)
        total = b(Sum(axes=(self.axis,), keepdims=True), b(Exp(), shifted))
        return b.cast(b(Sub(), shifted, b(Log(), total)), x.dtype)
