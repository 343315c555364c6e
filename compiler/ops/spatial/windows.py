"""Convolution and pooling over NCHW images."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar

from ... import dims
from ...dims import Size
from ...values import TensorType
from ..contract.attributes import Count, CountPair, Flag, NaturalPair
from ..contract.cases import Case, Rejects
from ..contract.checks import expect, expect_float, expect_layout, expect_shape, fixed
from ..contract.division import Division, first_only
from ..contract.mistakes import Mistake
from ..contract.op import Op, Product
from ..contract.tensors import Noise, Tensor, Torch
from ..products import product_error, product_mistakes

_WINOGRAD_TILE = 6
"""The side of the largest tile of results that Winograd kernels compute at once."""
_WINOGRAD_GAIN = 18
"""How much the transforms of such a tile multiply a rounding error. It was measured, for 3x3 filters."""


class Convolution(Op):
    operands, mixes, linear_in = ("x", "weight", "bias?"), True, (0,)

    def _terms(self, weight: dims.Shape) -> Size:
        """The number of products in one element of the result."""
        return dims.product(weight[1:])

    def kernel_error(
        self, torch: Torch, noise: Noise, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        typical = torch.clamp(self.compute(torch, x.square(), weight.square()), min=0).sqrt()
        per_channel = None if bias is None else bias.reshape(-1, *[1] * (x.ndim - 2))
        return product_error(torch, noise, y, typical, dims.substitute(self._terms(weight.shape), {}), per_channel)

    def as_product(self, x: TensorType, weight: TensorType, *_: TensorType) -> Product:
        return Product(self._terms(weight.shape), bias_axis=1)


class Correlation(Convolution):
    """A convolution that is not transposed."""

    if TYPE_CHECKING:  # each subclass declares it, after its other attributes
        groups: Count = 1

    def _correlated(
        self, x: TensorType, weight: TensorType, bias: TensorType | None, *geometry: tuple[int, ...]
    ) -> TensorType:
        """The type of the result. `geometry` is the stride, the padding and the dilation."""
        expect_float(x=x, weight=weight, bias=bias)
        (batch, channels, *image), groups = x.shape, self.groups
        filters, _, *kernel = (fixed(size, "weight", "a size of weight") for size in weight.shape)
        message = f"{groups} groups do not divide {channels} input and {filters} output channels"
        expect(channels % groups == 0 and filters % groups == 0, "groups", message)
        expect_shape("weight", weight, (filters, channels // groups, *kernel), "the channels of x")
        expect_shape("bias", bias, (filters,), "the output channels")
        axes = zip(image, kernel, *geometry, strict=True)
        return x.with_shape(batch, filters, *((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes))

    def divisions(self, *types: TensorType) -> Iterator[Division]:
        count = len(types)
        if self.groups > 1:
            yield Division((1, 0, 0)[:count], (1,), units={"groups": self.groups})
        else:
            yield Division((None, 0, 0)[:count], (1,))
            yield Division((1, 1, None)[:count], (None,), summed=True)
        yield from first_only([0], count)

    def on_one_rank(self, own: Division, outputs: Sequence[TensorType]) -> Op:
        return self.replace(groups=own.units["groups"]) if own.units else self


class Conv2d(Correlation):
    """2-D convolution of NCHW `x` with `weight` `[out, in / groups, kh, kw]`. The padding is zeros."""

    name = "conv2d"
    stride: CountPair = (1, 1)
    padding: NaturalPair = (0, 0)
    dilation: CountPair = (1, 1)
    groups: Count = 1
    cases = (
        Case("[n, 3, 8, 8]", "weight [4, 3, 3, 3]", "weight [4]", padding=1),
        Case("[n, 2, 9, 7]", "weight [5, 2, 3, 2]", stride=[2, 1], padding=[0, 2], dilation=[1, 2]),
        Case("[2, 4, 5, 5]", "weight [6, 2, 3, 3]", "weight [6]", groups=2),
        Case("[n, 3, 6, 6]", "weight [3, 1, 3, 3]", groups=3, stride=2, padding=1),
        Case("[1, 2, n + 2, 4]", "[3, 2, 3, 1]"),
        Rejects("[1, 3, 8, 8]", "[4, 2, 3, 3]", error="must be [4, 3, 3, 3]"),
        Rejects("[1, 1, 2, 2]", "[1, 1, 3, 3]", error="empty"),
    )

    def infer(self, x: TensorType, weight: TensorType, bias: TensorType | None = None) -> TensorType:
        expect_layout("x", x, "N", "C", "H", "W")
        expect_layout("weight", weight, "out", "in / groups", "kh", "kw")
        return self._correlated(x, weight, bias, self.stride, self.padding, self.dilation)

    def compute(self, torch: Torch, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.nn.functional.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def kernel_error(
        self, torch: Torch, noise: Noise, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        direct = super().kernel_error(torch, noise, y, x, weight, bias)
        if (self.stride, self.dilation) != ((1, 1), (1, 1)) or min(weight.shape[2:]) == 1 or not noise.step:
            return direct
        # A Winograd kernel mixes a whole tile of the image with the whole filter, so the largest pixel of a tile
        # leaves its error in all of the tile's results.
        functional, reach = torch.nn.functional, _WINOGRAD_TILE - 1
        filters = weight.square().sum((2, 3), keepdim=True)
        tiles = functional.conv2d(x.square(), filters, groups=self.groups).nan_to_num_(0, 0, 0)
        tiles = functional.pad(tiles, [reach + side for side in self.padding[::-1] for _ in range(2)])
        for axis in (2, 3):
            tiles = tiles.unfold(axis, weight.shape[axis] + 2 * reach, 1).amax(-1)
        return torch.hypot(direct, tiles.sqrt_() * (_WINOGRAD_GAIN * noise.of_sum(weight.shape[1])))

    def mistakes(self, *types: TensorType) -> Iterator[Mistake]:
        def padded(mode: str, shift: bool) -> Callable[..., Tensor]:
            def compute(torch: Torch, x: Tensor, *rest: Tensor) -> Tensor:
                pads = [side for size in self.padding[::-1] for side in ((0, 2 * size) if shift else (size, size))]
                return self.replace(padding=(0, 0)).compute(torch, torch.nn.functional.pad(x, pads, mode), *rest)

            return compute

        def channels_last(x: Tensor, w: Tensor, *bias: Tensor) -> tuple[Tensor, ...]:
            return x, w.reshape(len(w), *w.shape[2:], -1).permute(0, 3, 1, 2), *bias

        yield from product_mistakes(self, *types)
        yield self.with_operands("kernel", "the kernel flipped", lambda x, w, *bias: (x, w.flip(2, 3), *bias))
        yield self.with_operands("layout", "the weight read as channels-last", channels_last)
        if any(self.padding):
            yield Mistake("padding", "all of the padding at the end", padded("constant", shift=True))
            yield Mistake("padding", "the edge repeated as padding", padded("replicate", shift=False))


class Planar(Op):
    """An op that takes each plane of an NCHW image by itself."""

    operands = ("x",)

    def divisions(self, x: TensorType) -> Iterable[Division]:
        return first_only([0, 1])


class Pool2d(Planar):
    kernel: CountPair
    stride: CountPair | None = None
    padding: NaturalPair = (0, 0)
    ceil_mode: Flag = False
    cases: ClassVar[tuple[Case, ...]] = (
        Case("[n, 3, 8, 6]", kernel=2),
        Case("[n, 2, 7, 8]", kernel=[3, 2], stride=[2, 1], padding=1),
        Case("[2, 2, 6, 7]", kernel=3, stride=2, ceil_mode=True),
        Case("[1, 2, 5, 6]", kernel=[2, 3], stride=2, padding=1, ceil_mode=True),
        Case("[1, 2, 2 * n, 4]", kernel=2),
        Rejects("[1, 1, 4, 4]", kernel=2, padding=2, error="half the kernel"),
    )

    @property
    def strides(self) -> tuple[int, int]:
        return self.stride or self.kernel

    def resolve(self, x: TensorType) -> Op:
        return self.replace(stride=self.strides)

    def infer(self, x: TensorType) -> TensorType:
        expect_float(x=x)
        batch, channels, *image = expect_layout("x", x, "N", "C", "H", "W")
        return x.with_shape(batch, channels, *map(self._windows, image, self.kernel, self.strides, self.padding))

    def _windows(self, size: Size, kernel: int, stride: int, padding: int) -> Size:
        expect(2 * padding <= kernel, "padding", "padding may be at most half the kernel")
        if not self.ceil_mode:
            return (size + 2 * padding - kernel) // stride + 1
        # A window that would start in the trailing padding is dropped.
        return (size + min(2 * padding - kernel + stride, padding) - 1) // stride + 1


class MaxPool2d(Pool2d):
    """The largest element of each window. The padding is ignored. The default `stride` is `kernel`."""

    name, exact, piecewise_gradient = "max_pool2d", True, True

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        return torch.nn.functional.max_pool2d(x, self.kernel, self.stride, self.padding, ceil_mode=self.ceil_mode)

    def magnitude(self, x: float) -> float:
        return 1.5 * x

    def mistakes(self, x: TensorType) -> Iterator[Mistake]:
        average = AvgPool2d(**dict(self))

        def zero_padded(torch: Torch, x: Tensor) -> Tensor:
            at_edge = average.compute(torch, torch.ones_like(x)) < 1 - 1e-6
            return self.compute(torch, x).where(~at_edge, self.compute(torch, x).clamp(min=0))

        yield Mistake("function", "average pooling", average.compute)
        if any(self.padding):
            yield Mistake("padding", "padded with zeros, which can win", zero_padded)


class AvgPool2d(Pool2d):
    """The mean of each window. The default `stride` is `kernel`."""

    name, mixes, linear_in = "avg_pool2d", True, (0,)
    count_include_pad: Flag = True
    cases = (
        *Pool2d.cases,
        Case("[n, 2, 5, 6]", kernel=3, stride=2, padding=1, ceil_mode=True, count_include_pad=False),
    )

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        pool = torch.nn.functional.avg_pool2d
        return pool(x, self.kernel, self.stride, self.padding, self.ceil_mode, self.count_include_pad)

    def kernel_error(self, torch: Torch, noise: Noise, y: Tensor, x: Tensor) -> Tensor:
        terms = self.kernel[0] * self.kernel[1]
        summed = self.compute(torch, x.abs()) * (noise.of_sum(terms) + 0.7 * noise.operand / terms**0.5)
        return summed + y.abs() * noise.store  # the sum may be rounded

    def mistakes(self, x: TensorType) -> Iterator[Mistake]:
        says = f"the padding {'not ' * self.count_include_pad}counted in the mean"
        yield self.with_attributes("padding", says, count_include_pad=not self.count_include_pad)
        yield Mistake(
            "function", "max pooling", MaxPool2d(**{key: getattr(self, key) for key in Pool2d.model_fields}).compute
        )
