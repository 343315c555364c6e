"""The convolutions that a target may build from conv2d."""

from __future__ import annotations

from collections.abc import Iterator

from ... import dims
from ...values import TensorType, Value
from ..contract.attributes import Count, CountPair, Natural, NaturalPair
from ..contract.cases import Case, Rejects
from ..contract.checks import expect, expect_float, expect_layout, expect_shape, fixed
from ..contract.mistakes import Mistake
from ..contract.op import Builder
from ..contract.tensors import Tensor, Torch
from ..movement import Expand, Slice
from ..padding import Pad
from ..products import product_mistakes
from .windows import Conv2d, Convolution, Correlation


class Conv1d(Correlation):
    """1-D convolution of `x` `[N, C, L]` with `weight` `[out, in / groups, k]`. The padding is zeros."""

    name = "conv1d"
    stride: Count = 1
    padding: Natural = 0
    dilation: Count = 1
    groups: Count = 1
    cases = (
        Case("[b, 3, n]", "weight [5, 3, 3]", "weight [5]", padding=1),
        Case("[2, 4, n + 4]", "weight [6, 2, 3]", stride=2, dilation=2, groups=2),
        Rejects("[1, 3, 8]", "[4, 2, 3]", error="must be [4, 3, 3]"),
        Rejects("[1, 3, 8, 8]", "[4, 3, 3]", error="[N, C, L]"),
    )

    def infer(self, x: TensorType, weight: TensorType, bias: TensorType | None = None) -> TensorType:
        expect_layout("x", x, "N", "C", "L")
        expect_layout("weight", weight, "out", "in / groups", "k")
        return self._correlated(x, weight, bias, (self.stride,), (self.padding,), (self.dilation,))

    def compute(self, torch: Torch, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.nn.functional.conv1d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def decompose(self, b: Builder, x: Value, weight: Value, *bias: Value) -> Value:
        on_one_row = Conv2d(
            stride=(1, self.stride), padding=(0, self.padding), dilation=(1, self.dilation), groups=self.groups
        )
        y = b(on_one_row, *(b.reshape(each, *each.shape[:2], 1, each.shape[2]) for each in (x, weight)), *bias)
        return b.reshape(y, *y.shape[:2], y.shape[3])

    def mistakes(self, *types: TensorType) -> Iterator[Mistake]:
        yield from product_mistakes(self, *types)
        yield self.with_operands("kernel", "the kernel flipped", lambda x, w, *bias: (x, w.flip(2), *bias))


class ConvTranspose2d(Convolution):
    """Transposed 2-D convolution of NCHW `x` with `weight` `[in, out / groups, kh, kw]`."""

    name = "conv_transpose2d"
    stride: CountPair = (1, 1)
    padding: NaturalPair = (0, 0)
    output_padding: NaturalPair = (0, 0)
    dilation: CountPair = (1, 1)
    groups: Count = 1
    cases = (
        Case("[b, 3, n, 4]", "weight [3, 5, 4, 2]", "weight [5]", stride=2, padding=[1, 0]),
        Case("[n, 4, 3, 4]", "weight [4, 3, 3, 2]", stride=[2, 3], output_padding=[1, 2], dilation=[2, 1], groups=2),
        Rejects("[1, 3, 4, 4]", "[4, 3, 2, 2]", error="must be [3, 3, 2, 2]"),
        Rejects("[1, 3, 4, 4]", "[3, 3, 2, 2]", output_padding=1, error="less than"),
    )

    def infer(self, x: TensorType, weight: TensorType, bias: TensorType | None = None) -> TensorType:
        expect_float(x=x, weight=weight, bias=bias)
        batch, channels, *image = expect_layout("x", x, "N", "C", "H", "W")
        layout = expect_layout("weight", weight, "in", "out / groups", "kh", "kw")
        _, share, *kernel = (fixed(size, "weight", "a size of weight") for size in layout)
        expect_shape("weight", weight, (channels, share, *kernel), "the channels of x")
        expect(channels % self.groups == 0, "groups", f"{self.groups} groups do not divide {channels} input channels")
        expect_shape("bias", bias, (share * self.groups,), "the output channels")
        fits = all(n < max(s, d) for n, s, d in zip(self.output_padding, self.stride, self.dilation, strict=True))
        expect(fits, "output_padding", "output_padding must be less than the stride or the dilation")
        axes = zip(image, kernel, self.stride, self.padding, self.dilation, self.output_padding, strict=True)
        sizes = ((n - 1) * s - 2 * p + d * (k - 1) + 1 + extra for n, k, s, p, d, extra in axes)
        return x.with_shape(batch, share * self.groups, *sizes)

    def compute(self, torch: Torch, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.nn.functional.conv_transpose2d(x, weight, bias, **dict(self))

    def _terms(self, weight: dims.Shape) -> dims.Size:
        taps = ((size + step - 1) // step for size, step in zip(weight[2:], self.stride, strict=True))
        return weight[0] // self.groups * dims.product(taps)

    def decompose(self, b: Builder, x: Value, weight: Value, *bias: Value) -> Value:
        """One conv2d gives each place within a stride as a channel of its own, so no zero is put into the image."""
        (down, across), result = self.stride, self.infer(x.type, weight.type)
        batch, filters, *image = result.shape
        kernels = self._by_place(b, weight)
        biases = [b.reshape(b(Expand(shape=(filters, down * across)), b.reshape(each, -1, 1)), -1) for each in bias]
        height, width = dims.concrete(kernels.shape[2:], {})
        y = b(Conv2d(padding=(height - 1, width - 1), groups=self.groups), x, kernels, *biases)
        rows, columns = y.shape[2:]
        y = b.transpose(b.reshape(y, batch * filters, down, across, rows, columns), 0, 3, 1, 4, 2)
        y = b.reshape(y, batch, filters, rows * down, columns * across)
        return b.narrow(b.narrow(y, 2, self.padding[0], image[0]), 3, self.padding[1], image[1])

    def _by_place(self, b: Builder, weight: Value) -> Value:
        """The weight of that conv2d: `[out * places, in / groups, taps down, taps across]`."""
        (channels, share, height, width), (down, across) = weight.shape, self.stride
        w = weight
        if max(self.dilation) > 1:
            gaps = ((0, 0), (0, 0), (0, self.dilation[0] - 1), (0, 0), (0, self.dilation[1] - 1))
            w = b(Pad(pads=gaps), b.reshape(w, channels * share, height, 1, width, 1))
        w = b.reshape(w, channels * share, height * self.dilation[0], width * self.dilation[1])
        for axis, (size, step, gap) in enumerate(zip((height, width), self.stride, self.dilation, strict=True)):
            reach = gap * (size - 1) + 1 + max(self.output_padding[axis] - self.padding[axis], 0)
            length = (reach + step - 1) // step * step
            if (missing := fixed(length - w.shape[axis + 1], "weight", "a size of weight")) > 0:
                w = b(Pad(pads=tuple((0, missing * (each == axis + 1)) for each in range(3))), w)
            w = b.narrow(w, axis + 1, 0, length)
        rows, columns = w.shape[1] // down, w.shape[2] // across
        w = b.transpose(b.reshape(w, channels * share, rows, down, columns, across), 0, 2, 4, 1, 3)
        w = b(Slice(axis=3, step=-1), b.reshape(w, self.groups, channels // self.groups, -1, rows * columns))
        return b.reshape(b.transpose(w, 0, 2, 1, 3), -1, channels // self.groups, rows, columns)

    def mistakes(self, *types: TensorType) -> Iterator[Mistake]:
        yield from product_mistakes(self, *types)
        yield self.with_operands("kernel", "the kernel flipped", lambda x, w, *bias: (x, w.flip(2, 3), *bias))
        if types[1].shape[0] == types[1].shape[1]:
            says = "the weight read as [out, in]"
            yield self.with_operands("layout", says, lambda x, w, *bias: (x, w.transpose(0, 1), *bias))
