"""Two-dimensional pooling."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from tvm import tirx

from ..building.module import Tensor
from ..codegen.arrays import Array
from ..codegen.program import Program
from ..formulas.dtypes import compute_type, is_float, lanes_of, scalar, spread
from ..formulas.formula import Reduction, Scope
from ..formulas.scalars import FUNCTIONS
from ..formulas.shapes import Expr, Index, as_index, larger, simplify, smaller
from .images import from_channels_last, to_channels_last
from .windows import Pair, Window, can_slide


@dataclass(frozen=True)
class Pool:
    kind: Literal["max", "avg"]
    kernel: Pair
    stride: Pair
    padding: Pair = (0, 0)
    ceil_mode: bool = False
    count_include_pad: bool = True

    @property
    def is_partition(self) -> bool:
        """Whether the windows are whole and lie side by side, as a convolution's epilogue needs."""
        return self.kernel == self.stride and self.padding == (0, 0) and not self.ceil_mode

    def output_size(self, size: Expr, axis: int) -> Expr:
        kernel, stride, padding = self.kernel[axis], self.stride[axis], self.padding[axis]
        if not self.ceil_mode:
            return simplify((size + (2 * padding - kernel)) // stride + 1)
        # A window may overhang the end, but must start within the image or the padding before it.
        return simplify((size + min(2 * padding - kernel + stride - 1, padding - 1)) // stride + 1)


def pool2d(x: Tensor, pool: Pool) -> Tensor:
    image = x.module.store(to_channels_last(x))
    batch, *sizes, channels = image.shape
    wide = compute_type(x.dtype)
    lowest = scalar(-math.inf, wide) if is_float(wide) else tirx.min_value(wide)

    def corner(index: Index) -> list[Expr]:
        return [as_index(index[1 + axis] * pool.stride[axis] - pool.padding[axis]) for axis in range(2)]

    def term(scope: Scope, index: Index, steps: Index) -> Expr:
        row, column = (start + step for start, step in zip(corner(index), steps, strict=True))
        return scope.choose(
            tirx.all(row >= 0, row < sizes[0], column >= 0, column < sizes[1]),
            lambda: scope.read(image, [index[0], row, column, index[3]]),
            lambda: lowest if pool.kind == "max" else scalar(0, wide),
        )

    def finish(scope: Scope, index: Index, total: Expr) -> Expr:
        if pool.kind == "max":
            return total
        count = 1
        for start, size, kernel, padding in zip(corner(index), sizes, pool.kernel, pool.padding, strict=True):
            margin = padding if pool.count_include_pad else 0
            count = count * (smaller(start + kernel, size + margin) - larger(start, -margin))
        return total / spread(as_index(count).astype(wide), lanes_of(total))

    def body(program: Program, out: Array) -> None:
        combine = FUNCTIONS["maximum" if pool.kind == "max" else "add"]
        Window(
            pool.kernel,
            pool.stride,
            pool.padding,
            dilation=(1, 1),
            initial=-math.inf if pool.kind == "max" else 0,
            absorb=lambda total, value, tap, channel: combine(program, total, value),
            finish=lambda total, index, offset: finish(program, index, total),
        ).slide(program, image, out, shape)

    name, shape = f"{pool.kind}_pool", (batch, pool.output_size(sizes[0], 0), pool.output_size(sizes[1], 1), channels)
    if can_slide(image):
        return from_channels_last(x.module.launch(name, [image], x.module.tensor(shape, x.dtype), body, pool))
    reduction = Reduction("max" if pool.kind == "max" else "sum", wide, pool.kernel, term, False, finish)
    return from_channels_last(x.module.compute(name, [image], shape, x.dtype, reduction, pool))
