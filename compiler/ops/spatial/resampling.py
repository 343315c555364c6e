"""Ops that bring an NCHW image to a given size."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from ... import dims
from ...dims import Dim, Size
from ...dtypes import F32, I64, DType
from ...values import TensorType, Value, literal
from ..contract.attributes import CountPair, Flag, SizePair, Word
from ..contract.cases import Case, Rejects
from ..contract.checks import expect, expect_float, expect_layout
from ..contract.mistakes import Mistake
from ..contract.op import Builder, Op
from ..contract.tensors import Noise, Tensor, Torch
from ..creation import Arange
from ..elementwise.arithmetic import Add, Div, Maximum, Minimum, Mul, Sub, Where
from ..elementwise.logic import Less
from ..elementwise.steps import Floor
from ..elementwise.unary import Abs
from ..indexing import Gather
from ..movement import Concat, Expand
from ..reductions import Max, Mean, Reduction, Sum
from .windows import AvgPool2d, MaxPool2d, Planar, Pool2d

CUBIC = -0.75
"""The slope of the bicubic kernel at a distance of 1."""


def _image_of(x: TensorType, size: dims.Shape) -> TensorType:
    expect_float(x=x)
    return x.with_shape(*expect_layout("x", x, "N", "C", "H", "W")[:2], *size)


class AdaptivePool2d(Planar):
    size: CountPair
    reduction: ClassVar[type[Reduction]]
    pool: ClassVar[type[Pool2d]]
    cases: ClassVar[tuple[Case, ...]] = (
        Case("[2, 3, n, b]", size=1),
        Case("[b, 2, n, 3]", size=[3, 4]),
        Rejects("[2, 3, 4]", size=1, error="[N, C, H, W]"),
    )

    def infer(self, x: TensorType) -> TensorType:
        return _image_of(x, self.size)

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        return getattr(torch.nn.functional, self.name)(x, self.size)

    def as_one_op(self, x: TensorType) -> Op | None:
        """The reduction or the plain pool that has the same windows, if there is one."""
        if self.size == (1, 1):
            return self.reduction(axes=(2, 3), keepdims=True)
        height, width = map(dims.exact_quotient, x.shape[2:], self.size)
        return self.pool(kernel=(height, width)) if isinstance(height, int) and isinstance(width, int) else None

    def decompose(self, b: Builder, x: Value) -> Value:
        if op := self.as_one_op(x.type):
            return b(op, x)
        y = x if self.exact else b.widen(x)
        for axis, (size, count) in enumerate(zip(x.shape[2:], self.size, strict=True), 2):
            spans = [(i * size // count, ((i + 1) * size + count - 1) // count) for i in range(count)]
            windows = [b.narrow(y, axis, start, stop - start) for start, stop in spans]
            y = b(Concat(axis=axis), *(b(self.reduction(axes=(axis,), keepdims=True), each) for each in windows))
        return b.cast(y, x.dtype)


class AdaptiveAvgPool2d(AdaptivePool2d):
    """Average pooling to the output size `size`.

    Along an axis of length H with n windows, window i spans `floor(i * H / n)` up to `ceil((i + 1) * H / n)`.
    """

    name, reduction, pool = "adaptive_avg_pool2d", Mean, AvgPool2d
    mixes, linear_in = True, (0,)

    def kernel_error(self, torch: Torch, noise: Noise, y: Tensor, x: Tensor) -> Tensor:
        terms = -(-x.shape[2] // y.shape[2]) * -(-x.shape[3] // y.shape[3])
        typical = (self.compute(torch, x.square()) / terms).sqrt()
        summed = torch.maximum(typical, y.abs()) * noise.of_sum(terms) + y.abs() * noise.store  # it may be rounded
        return torch.hypot(summed, typical * (0.7 * noise.operand))

    def mistakes(self, x: TensorType) -> Iterator[Mistake]:
        yield Mistake("function", "max pooling", AdaptiveMaxPool2d(size=self.size).compute)


class AdaptiveMaxPool2d(AdaptivePool2d):
    """Max pooling to the output size `size`, with the same windows as `adaptive_avg_pool2d`."""

    name, reduction, pool, exact = "adaptive_max_pool2d", Max, MaxPool2d, True
    piecewise_gradient = repeats_elements = True

    def magnitude(self, x: float) -> float:
        return 2 * x

    def mistakes(self, x: TensorType) -> Iterator[Mistake]:
        yield Mistake("function", "average pooling", AdaptiveAvgPool2d(size=self.size).compute)


class Resize(Planar):
    """Resizes NCHW `x` to `size`, like `torch.nn.functional.interpolate` without antialiasing.

    `size` can contain free dims.
    """

    name, mixes, linear_in = "resize", True, (0,)
    size: SizePair
    mode: Annotated[Literal["nearest", "nearest_exact", "bilinear", "bicubic"], Word] = "nearest"
    align_corners: Flag = False
    cases = (
        Case("[2, 3, n, b]", size=["2 * n", "3 * b"]),
        Case("[2, 2, n, 9]", size=[10, 4], mode="nearest_exact"),
        Case("[2, 2, n, 9]", size=["2 * n", 5], mode="bilinear"),
        Case("[n, 2, 5, 7]", size=[8, 4], mode="bicubic", align_corners=True),
        Rejects("[1, 1, 2, 2]", size=4, align_corners=True, error="bilinear or bicubic"),
        Rejects("[1, 1, 2, 2]", size=[0, 2], error="positive"),
    )

    @property
    def picks(self) -> bool:
        """Each element of the result is one of `x`."""
        return self.mode.startswith("nearest")

    def infer(self, x: TensorType) -> TensorType:
        expect(not (self.picks and self.align_corners), "align_corners", "align_corners needs bilinear or bicubic")
        expect(all(isinstance(size, Dim) or size > 0 for size in self.size), "size", "a size must be positive")
        return _image_of(x, self.size)

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        interpolate = torch.nn.functional.interpolate
        if not self.picks:
            return interpolate(x, self.size, mode=self.mode, align_corners=self.align_corners)
        for axis, count in enumerate(self.size, 2):
            # Which element is nearest depends on the dtype in which torch works it out, and models run in float32.
            places = torch.arange(x.shape[axis], dtype=torch.float32)[None, None, None]
            x = x.index_select(axis, interpolate(places, (1, count), mode=self.mode.replace("_", "-")).flatten().long())
        return x

    def kernel_error(self, torch: Torch, noise: Noise, y: Tensor, x: Tensor) -> Tensor | None:
        if self.picks:
            return None
        # A kernel rounds each coordinate, which moves the result by that much of the slope around it.
        nearby = self.replace(mode="bilinear").compute(torch, torch.nn.functional.max_pool2d(x.abs(), 3, 1, 1))
        rows, columns = (torch.linspace(1, x.shape[axis], y.shape[axis]) for axis in (2, 3))
        steps = (3 if self.mode == "bilinear" else 12) + torch.hypot(rows[:, None], columns)
        return nearby * (steps * noise.step + 0.25 * noise.operand)

    def factors(self, x: TensorType) -> list[int] | None:
        """How often each row and each column is repeated, if the op does no more than that."""
        quotients = [dims.exact_quotient(count, size) for count, size in zip(self.size, x.shape[2:], strict=True)]
        # With a float32 scale that is too small, torch takes some elements once more than the others.
        whole = [factor for factor in quotients if isinstance(factor, int) and F32.round(1 / factor) >= 1 / factor]
        return whole if self.picks and len(whole) == 2 else None

    def decompose(self, b: Builder, x: Value) -> Value:
        batch, channels, height, width = x.shape
        if factors := self.factors(x.type):
            cells = b.reshape(x, batch * channels * height, 1, width, 1)
            return b.reshape(b(Expand(shape=(-1, factors[0], -1, factors[1])), cells), batch, channels, *self.size)
        y = x if self.picks else b.widen(x)
        for axis, count in enumerate(self.size, 2):
            if count != y.shape[axis]:
                y = (self._picked if self.picks else self._blended)(b, y, axis, count)
        return b.cast(y, x.dtype)

    def _picked(self, b: Builder, x: Value, axis: int, count: Size) -> Value:
        places = b(Arange(stop=count, dtype=F32))
        places = places if self.mode == "nearest" else b(Add(), places, 0.5)
        return _read(b, x, axis, b(Mul(), places, _ratio(b, x.shape[axis], count, F32)))

    def _blended(self, b: Builder, x: Value, axis: int, count: Size) -> Value:
        size, dtype = x.shape[axis], x.dtype
        places = b.reshape(b(Arange(stop=count, dtype=dtype)), count, 1)
        if self.align_corners:
            places = b(Mul(), places, _ratio(b, size - 1, dims.maximum(count - 1, 1), dtype))
        else:
            places = b(Sub(), b(Mul(), b(Add(), places, 0.5), _ratio(b, size, count, dtype)), 0.5)
        reach = 1 if self.mode == "bilinear" else 2
        taps = b(Add(), b(Floor(), places), b(Arange(start=1 - reach, stop=1 + reach, dtype=dtype)))
        distance = b(Abs(), b(Sub(), places, taps))
        weights = b(Sub(), 1, distance) if self.mode == "bilinear" else _cubic(b, distance)
        weights = b.reshape(weights, *taps.shape, *[1] * (3 - axis))
        return b(Sum(axes=(axis + 1,)), b(Mul(), _read(b, x, axis, b(Maximum(), taps, 0)), weights))

    def mistakes(self, x: TensorType) -> Iterator[Mistake]:
        for mode in ("nearest", "nearest_exact", "bilinear", "bicubic"):
            if mode != self.mode:
                yield self.with_attributes("function", f"{mode} in place of {self.mode}", mode=mode)
        if not self.picks:
            says = f"the corners {'not ' * self.align_corners}aligned"
            yield self.with_attributes("offset", says, align_corners=not self.align_corners)


def _number(b: Builder, size: Size, dtype: DType) -> Value:
    return b(Arange(start=size, stop=size + 1, dtype=dtype)) if isinstance(size, Dim) else literal(size, dtype)


def _ratio(b: Builder, size: Size, count: Size, dtype: DType) -> Value:
    if isinstance(size, int) and isinstance(count, int):
        return literal(size / count, dtype)
    return b(Div(), _number(b, size, dtype), _number(b, count, dtype))


def _read(b: Builder, x: Value, axis: int, places: Value) -> Value:
    """`x` at float places, rounded down. The last element stands for those beyond it."""
    return b(Gather(axis=axis), x, b(Minimum(), b.cast(places, I64), _number(b, x.shape[axis] - 1, I64)))


def _cubic(b: Builder, distance: Value) -> Value:
    """Keys' kernel, in factors, which do not cancel near its zeros."""
    past_one, past_two = b(Sub(), distance, 1), b(Sub(), distance, 2)
    near = b(Sub(), b(Mul(), b(Sub(), b(Mul(), distance, CUBIC + 2), 1), distance), 1)
    far = b(Mul(), b(Mul(), past_two, past_two), CUBIC)
    return b(Mul(), past_one, b(Where(), b(Less(), distance, 1), near, far))
