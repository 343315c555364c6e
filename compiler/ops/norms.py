"""Normalisations."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import ClassVar

from .. import dims
from ..dtypes import F16
from ..values import TensorType, Value
from .contract.attributes import Count, Epsilon, Flag
from .contract.cases import Case, Rejects
from .contract.checks import expect, expect_float, expect_shape
from .contract.division import Division, first_only, other_axes
from .contract.mistakes import Mistake, overflowed
from .contract.op import Builder, Op
from .contract.roles import BIAS, GAIN, VARIANCE, Role
from .contract.tensors import Noise, Tensor, Torch
from .elementwise.arithmetic import Add, Mul, Sub
from .elementwise.unary import Rsqrt
from .reductions import Mean

_NEGLIGIBLE_EPS = 1e-9


def _rounded_before_gain(noise: Noise, scaled: Tensor, weight: Tensor) -> Tensor:
    """Some kernels round before they multiply by the weight, and may then flush. `scaled` is the product's size."""
    return (scaled * noise.store).where(scaled >= weight.abs() * noise.smallest, scaled / 2)


class Norm(Op):
    eps: Epsilon = 1e-5
    fittable_attribute = "eps"

    @property
    def _gain_offset(self) -> int:
        """The gain is the weight plus this."""
        return 0

    def mistakes(self, *_: TensorType) -> Iterator[Mistake]:
        for eps in (1e-3, 1e-5, 1e-6, 0.0):
            if abs(eps - self.eps) > _NEGLIGIBLE_EPS:
                yield self.with_attributes("eps", f"eps {eps:g} instead of {self.eps:g}", eps=eps)
        unit = 1 - self._gain_offset
        yield self.with_operands("weight", "the weight left out", lambda x, w, *rest: (x, w * 0 + unit, *rest))


class _SelfNorm(Norm):
    """A norm by the statistics of `x` itself, so that `weight` sets the size of the result."""

    def roles(self, *_: TensorType) -> Mapping[int, Role]:
        return {1: BIAS if self._gain_offset else GAIN, 2: BIAS}

    def magnitude(self, x: float, weight: float, bias: float = 0) -> float:
        return math.hypot(weight, self._gain_offset)


class TrailingNorm(_SelfNorm):
    """A norm over the trailing axes that `weight` covers."""

    centres: ClassVar[bool]

    def infer(self, x: TensorType, weight: TensorType, bias: TensorType | None = None) -> TensorType:
        expect_float(x=x, weight=weight, bias=bias)
        expect(weight.rank, "weight", "weight must have at least one axis")
        expect_shape("weight", weight, x.shape[-weight.rank :], f"the end of x {list(x.shape)}")
        expect_shape("bias", bias, weight.shape, "weight")
        return x

    def _mean(self, b: Builder, x: Value, weight: Value) -> Value:
        return b(Mean(axes=tuple(range(-weight.rank, 0)), keepdims=True), x)

    def _scale(self, b: Builder, x: Value, weight: Value) -> Value:
        inverse = b(Rsqrt(), b(Add(), self._mean(b, b(Mul(), x, x), weight), self.eps))
        return b(Mul(), b(Mul(), x, inverse), b.widen(weight))

    def mistakes(self, *types: TensorType) -> Iterator[Mistake]:
        def dividing_by(root: Callable[..., Tensor], centres: bool = self.centres) -> Callable[..., Tensor]:
            """The norm, with `root(torch, squares, total, count)` as its divisor."""

            def compute(torch: Torch, x: Tensor, weight: Tensor, bias: Tensor | int = 0) -> Tensor:
                total = partial(torch.sum, dim=tuple(range(-weight.ndim, 0)), keepdim=True)
                x = x - total(x) / weight.numel() if centres else x
                return x / root(torch, x.square(), total, weight.numel()) * (weight + self._gain_offset) + bias

            return compute

        yield from super().mistakes(*types)
        if self._gain_offset:
            yield self.with_attributes("weight", "the weight as the gain, without the 1", plus_one=False)
        else:
            yield self.with_operands("weight", "1 + weight as the gain", lambda x, w, *rest: (x, 1 + w, *rest))
        other = dividing_by(lambda _, squares, total, n: (total(squares) / n + self.eps).sqrt(), not self.centres)
        yield Mistake("norm", "the mean not subtracted" if self.centres else "the mean subtracted first", other)
        if self.eps > _NEGLIGIBLE_EPS:
            outside = dividing_by(lambda _, squares, total, n: (total(squares) / n).sqrt() + self.eps)
            yield Mistake("eps", "eps added outside the square root", outside)
        if self.centres:
            unbiased = dividing_by(lambda _, squares, total, n: (total(squares) / max(n - 1, 1) + self.eps).sqrt())
            yield Mistake("norm", "the variance divided by n - 1", unbiased)
        if len(types) == 3:
            yield self.with_operands("bias", "the bias left out", lambda x, weight, bias: (x, weight))
        if types[0].dtype is F16:
            each = dividing_by(lambda t, squares, total, n: (total(overflowed(squares, t.half)) / n + self.eps).sqrt())
            whole = dividing_by(lambda t, squares, total, n: (overflowed(total(squares), t.half) / n + self.eps).sqrt())
            yield Mistake("overflow", "float16 overflow in the sum of squares", whole, rare=True)
            yield Mistake(
                "overflow", "float16 overflow in the sum of squares: a square itself overflows", each, rare=True
            )

    def divisions(self, x: TensorType, weight: TensorType, *bias: TensorType) -> Iterable[Division]:
        return first_only(range(x.rank - weight.rank), 2 + len(bias))


class RmsNorm(TrailingNorm):
    """`x / sqrt(mean(x ** 2) + eps) * weight`, over the trailing axes that `weight` covers.

    With `plus_one`, the op multiplies by `1 + weight` instead. That sum is not rounded to half precision.
    """

    name, operands, centres = "rms_norm", ("x", "weight"), False
    added_weight = "smoothing bias"
    plus_one: Flag = False
    cases = (
        Case("[n, 64]", "weight [64]"),
        Case("[n, 3, 16]", "weight [16]", eps=0.1),
        Case("[n, 2, 16]", "weight [2, 16]"),
        Case("[1, 5]", "[5]"),
        Case("[n, 2, 32]", "weight [32]", plus_one=True),
        Rejects("[2, 8]", "[4]", error="must be [8]"),
        Rejects("[2, 8]", "[8]", epsilon=1e-6, error="did you mean 'eps'"),
    )

    @property
    def _gain_offset(self) -> int:
        return int(self.plus_one)

    def compute(self, torch: Torch, x: Tensor, weight: Tensor) -> Tensor:
        gain = 1 + weight if self.plus_one else weight
        return x / (x.square().mean(tuple(range(-weight.ndim, 0)), keepdim=True) + self.eps).sqrt() * gain

    def kernel_error(self, torch: Torch, noise: Noise, y: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        size, gain = y.abs(), weight + self._gain_offset
        return _rounded_before_gain(noise, size, gain) + size * (2 * noise.step + noise.of_sum(weight.numel()) / 2)

    def decompose(self, b: Builder, x: Value, weight: Value) -> Value:
        if self.plus_one:
            return b.cast(b(self.replace(plus_one=False), b.widen(x), b(Add(), b.widen(weight), 1)), x.dtype)
        return b.cast(self._scale(b, b.widen(x), weight), x.dtype)


class LayerNorm(TrailingNorm):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the trailing axes that `weight` covers."""

    name, operands, centres = "layer_norm", ("x", "weight", "bias?"), True
    cases = (
        Case("[n, 50]", "weight [50]", "weight [50]"),
        Case("[b, n, 16]", "weight [16]", eps=0.1),
        Case("[n, 3, 5]", "[3, 5]", "[3, 5]"),
        Case("[8]", "weight [8]"),
        Rejects("[2, 8]", "[8]", "[4]", error="must be [8]"),
    )

    def compute(self, torch: Torch, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.nn.functional.layer_norm(x, weight.shape, weight, bias, self.eps)

    def kernel_error(
        self, torch: Torch, noise: Noise, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        axes = tuple(range(-weight.ndim, 0))
        variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
        of_mean = ((mean.square() + variance / weight.numel()) / (variance + self.eps)).sqrt() * weight.abs()
        scaled = (y if bias is None else y - bias).abs()
        rounded = _rounded_before_gain(noise, scaled, weight).hypot(of_mean * noise.operand) + scaled * (2 * noise.step)
        return rounded + (scaled / 2 + of_mean) * noise.of_sum(weight.numel())

    def decompose(self, b: Builder, x: Value, weight: Value, bias: Value | None = None) -> Value:
        wide = b.widen(x)
        y = self._scale(b, b(Sub(), wide, self._mean(b, wide, weight)), weight)
        return b.cast(y if bias is None else b(Add(), y, b.widen(bias)), x.dtype)


class GroupNorm(_SelfNorm):
    """Normalises each of the `groups` channel groups of `x` `[N, C, ...]`. `weight` and `bias` are per channel."""

    name, operands = "group_norm", ("x", "weight", "bias?")
    groups: Count
    cases = (
        Case("[b, 6, n, 5]", "weight [6]", "weight [6]", groups=2),
        Case("[n, 3, 20]", "weight [3]", groups=3, eps=0.1),
        Rejects("[2, 6, 3]", "[6]", groups=4, error="do not divide"),
        Rejects("[2, 6, 3]", "[2]", groups=2, error="must be [6]"),
    )

    def infer(self, x: TensorType, weight: TensorType, bias: TensorType | None = None) -> TensorType:
        expect_float(x=x, weight=weight, bias=bias)
        expect(x.rank >= 2, "x", f"x must be [N, C, ...], and has shape {list(x.shape)}")
        expect(x.shape[1] % self.groups == 0, "groups", f"{self.groups} groups do not divide {x.shape[1]} channels")
        expect_shape("weight", weight, x.shape[1:2], "the channels of x")
        expect_shape("bias", bias, weight.shape, "weight")
        return x

    def compute(self, torch: Torch, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = x.reshape(len(x), self.groups, -1)
        y = torch.nn.functional.layer_norm(rows, rows.shape[2:], eps=self.eps).reshape(x.shape).movedim(1, -1) * weight
        return (y if bias is None else y + bias).movedim(-1, 1)

    def kernel_error(
        self, torch: Torch, noise: Noise, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        rows, per_channel = x.reshape(len(x), self.groups, -1), (-1, *[1] * (x.ndim - 2))
        variance, mean = torch.var_mean(rows, 2, correction=0, keepdim=True)
        of_mean = ((mean.square() + variance / rows.shape[2]) / (variance + self.eps)).sqrt()
        of_mean = of_mean.expand(rows.shape).reshape(x.shape) * weight.abs().reshape(per_channel)
        scaled = (y if bias is None else y - bias.reshape(per_channel)).abs()
        rounded = _rounded_before_gain(noise, scaled, weight.reshape(per_channel)).hypot(of_mean * noise.operand)
        rounded += (2 * scaled + y.abs()) * noise.step  # a kernel may fold the mean into the bias
        return rounded + (scaled / 2 + of_mean) * noise.of_sum(rows.shape[2])

    def decompose(self, b: Builder, x: Value, *affine: Value) -> Value:
        mean = Mean(axes=(2,), keepdims=True)
        rows = self.rows(b, b.widen(x))
        centred = b(Sub(), rows, b(mean, rows))
        inverse = b(Rsqrt(), b(Add(), b(mean, b(Mul(), centred, centred)), self.eps))
        return b.cast(self.affine(b, b.reshape(b(Mul(), centred, inverse), *x.shape), *map(b.widen, affine)), x.dtype)

    def rows(self, b: Builder, x: Value) -> Value:
        return b.reshape(x, x.shape[0], self.groups, dims.product(x.shape[1:]) // self.groups)

    def affine(self, b: Builder, x: Value, *weight_and_bias: Value) -> Value:
        for op, vector in zip((Mul(), Add()), weight_and_bias, strict=False):
            x = b(op, x, b.reshape(vector, x.shape[1], *[1] * (x.rank - 2)))
        return x

    def mistakes(self, *types: TensorType) -> Iterator[Mistake]:
        yield from super().mistakes(*types)
        if self.groups > 1:
            yield self.with_attributes("norm", "all the channels as one group", groups=1)
        if len(types) == 3:
            yield self.with_operands("bias", "the bias left out", lambda x, weight, bias: (x, weight))

    def divisions(self, *types: TensorType) -> Iterator[Division]:
        if self.groups > 1:
            yield Division((1, 0, 0)[: len(types)], (1,), units={"groups": self.groups})

    def on_one_rank(self, own: Division, outputs: Sequence[TensorType]) -> Op:
        return self.replace(groups=own.units["groups"])


class BatchNorm(Norm):
    """Batch norm for inference: `(x - mean) / sqrt(var + eps) * weight + bias`, with the channels on axis 1."""

    name, operands = "batch_norm", ("x", "weight", "bias", "mean", "var")
    not_learnt = (3, 4)
    cases = (
        Case("[n, 3, 4, 5]", *["weight [3]"] * 4),
        Case("[n, 6]", *["weight [6]"] * 4, eps=0.1),
        Case("[2, 3, n]", *["[3]"] * 4),
        Rejects("[2, 3]", "[3]", "[3]", "[3]", "[2]", error="var has shape [2]"),
    )

    def infer(self, x: TensorType, *statistics: TensorType) -> TensorType:
        named = dict(zip(self.operands[1:], statistics, strict=True))
        expect_float(x=x, **named)
        expect(x.rank >= 2, "x", f"x must be [N, C, ...], and has shape {list(x.shape)}")
        for name, type in named.items():
            expect_shape(name, type, x.shape[1:2], "the channels of x")
        return x

    def compute(self, torch: Torch, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor) -> Tensor:
        if mean.requires_grad or var.requires_grad:  # torch's op has no gradient for the statistics
            return ((x.movedim(1, -1) - mean) / (var + self.eps).sqrt() * weight + bias).movedim(-1, 1)
        return torch.batch_norm(x, weight, bias, mean, var, False, 0.0, self.eps, False)

    def kernel_error(self, torch: Torch, noise: Noise, y: Tensor, x: Tensor, *statistics: Tensor) -> Tensor:
        # Kernels fold the statistics into one rounded scale and one rounded shift.
        weight, bias, mean, var = (tensor.reshape(-1, *[1] * (x.ndim - 2)) for tensor in statistics)
        scale = weight / (var + self.eps).sqrt()
        return torch.hypot(1.4 * x * scale, torch.hypot(mean * scale, bias)) * (noise.store + noise.step)

    def decompose(self, b: Builder, x: Value, *statistics: Value) -> Value:
        weight, bias, mean, var = (b.reshape(b.widen(value), x.shape[1], *[1] * (x.rank - 2)) for value in statistics)
        scale = b(Mul(), weight, b(Rsqrt(), b(Add(), var, self.eps)))
        return b.cast(b(Add(), b(Mul(), b(Sub(), b.widen(x), mean), scale), bias), x.dtype)

    def roles(self, *_: TensorType) -> Mapping[int, Role]:
        return {1: GAIN, 2: BIAS, 3: BIAS, 4: VARIANCE}

    def mistakes(self, *types: TensorType) -> Iterator[Mistake]:
        def own_statistics(x: Tensor, weight: Tensor, bias: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
            channels = x.transpose(0, 1).flatten(1)
            return x, weight, bias, channels.mean(1), channels.var(1, correction=0)

        yield from super().mistakes(*types)
        yield self.with_operands("norm", "the batch's own statistics, as in training", own_statistics)
        yield self.with_operands("norm", "var taken as the deviation", lambda *given: (*given[:4], given[4].square()))

    def divisions(self, x: TensorType, *_: TensorType) -> Iterable[Division]:
        return Division((1, 0, 0, 0, 0), (1,)), *first_only(other_axes(x, 1), 5)
