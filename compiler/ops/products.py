"""Matrix products."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from ..dtypes import BF16, F16, F32, DType
from ..ir import TensorType, Value
from .contract.cases import Case, Rejects
from .contract.mistakes import Mistake
from .contract.op import (
    Array,
    Noise,
    Numpy,
    Op,
    Tensor,
    Torch,
    broadcast,
    expect,
    expect_float,
    expect_layout,
    expect_shape,
)
from .contract.roles import BIAS, Factor, Role
from .elementwise.arithmetic import Add

if TYPE_CHECKING:
    from ..builder import Builder


def product_spread(torch: Torch, noise: Noise, y: Tensor, typical: Tensor, terms: int, bias: Tensor = None) -> Tensor:
    """The error of `terms` products summed in turn, where `typical` is the size of a sum of such terms."""
    summed = torch.maximum(typical, y.abs())
    if bias is None:
        return summed.mul_(noise.of_sum(terms))
    # The sum may start from the bias, or be rounded before the bias is added.
    return torch.maximum(summed, bias.abs()) * noise.of_sum(terms) + (y - bias).abs() * noise.store


def product_mistakes(op: Op, types: tuple[TensorType, ...], axes: tuple[int, int] | None) -> Iterator[Mistake]:
    """Those of any sum of products. `axes` are the axes of the two factors that are summed over, if one each."""
    dtype = types[0].dtype

    def terms(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
        return x.narrow(axis, start, min(stop, x.shape[axis]) - start)

    def summing(spans: Callable[[int], list[tuple[int, int]]], stored: DType | None = None) -> Callable[..., Tensor]:
        def compute(torch: Torch, a: Tensor, b: Tensor, *bias: Tensor) -> Tensor:
            assert axes is not None
            total = None
            for span in spans(a.shape[axes[0]]):
                part = op.compute(torch, terms(a, axes[0], *span), terms(b, axes[1], *span), *bias[: total is None])
                total = part if total is None else part + total
                total = total.to(getattr(torch, stored.value)) if stored else total
            return total

        return compute

    def rounded_to(bits: int) -> Callable[..., tuple[Tensor, ...]]:
        def short(x: Tensor) -> Tensor:
            fraction, exponent = x.frexp()
            return (fraction * 2**bits).round().ldexp(exponent - bits)

        return lambda a, b, *bias: (short(a), short(b), *bias)

    if len(types) == 3:
        yield op.with_operands("bias", "the bias left out", lambda a, b, bias: (a, b))
        yield op.with_operands("bias", "the bias added twice", lambda a, b, bias: (a, b, 2 * bias))
    if dtype is F32:
        yield op.with_operands("precision", "the factors rounded to 11 bits, as TF32 or float16", rounded_to(11))
        yield op.with_operands("precision", "the factors rounded to bfloat16", rounded_to(8))
    if axes is not None:
        yield Mistake("tail", "the last term of each sum dropped", summing(lambda n: [(0, n - 1)]))
        yield Mistake("tail", "the terms after the last whole 16 dropped", summing(lambda n: [(0, n // 16 * 16 or n)]))
        narrow = BF16 if dtype is BF16 else F16
        by_tiles = summing(lambda n: [(start, start + 16) for start in range(0, n, 16)], narrow)
        yield Mistake("accumulator", f"a {narrow} accumulator", by_tiles, noise=narrow.value)


class Matmul(Op):
    """`a @ b`, with broadcast batch axes and vectors as in torch."""

    name, operands = "matmul", ("a", "b")
    cases = (
        Case("[n, 33]", "weight [33, 5]"),
        Case("[b, n, 8]", "[8, 5]"),
        Case("[b, 2, n, 8]", "[b, 2, 8, n]"),
        Case("[2, 1, n, 8]", "[3, 8, 4]"),
        Case("[n, 8]", "[2, 8, 3]"),
        Case("[8]", "[n, 8, 3]"),
        Case("[n, 8]", "[8]"),
        Case("[n]", "[n]"),
        Rejects("[2, 3]", "[4, 5]", error="3 columns"),
    )

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        expect_float(a=a, b=b)
        expect(a.rank and b.rank, "b" if a.rank else "a", "a matrix product takes no scalar; use mul")
        rows = b.shape[-2:][0]
        message = f"a {list(a.shape)} has {a.shape[-1]} columns, but b {list(b.shape)} has {rows} rows"
        expect(a.shape[-1] == rows, "b", message)
        return a.with_shape(*broadcast("b", a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:])

    def compute(self, torch: Torch, a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    def spread(self, torch: Torch, noise: Noise, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
        terms = a.shape[-1]
        typical = a.norm(dim=-1, keepdim=True) @ b.norm(dim=-min(b.ndim, 2), keepdim=True) / terms**0.5
        return product_spread(torch, noise, y, typical, terms)

    def fold(self, np: Numpy, a: Array, b: Array) -> Array:
        return a @ b

    def roles(self, a: TensorType, b: TensorType) -> Mapping[int, Role]:
        return dict.fromkeys((0, 1), Factor(a.shape[-1]))

    def mistakes(self, a: TensorType, b: TensorType) -> Iterator[Mistake]:
        yield from product_mistakes(self, (a, b), (-1, -min(b.rank, 2)))
        if b.rank > 1 and b.shape[-1] == b.shape[-2]:
            yield self.with_operands("layout", "b transposed", lambda a, b: (a, b.mT))


class Linear(Op):
    """`x @ weight.T + bias`, with `weight` as `[out, in]`."""

    name, operands = "linear", ("x", "weight", "bias?")
    cases = (
        Case("[n, 33]", "weight [5, 33]"),
        Case("[b, n, 16]", "weight [24, 16]", "weight [24]"),
        Case("[2, 3, n, 8]", "[1, 8]", "[1]"),
        Case("[8]", "weight [3, 8]", "weight [3]"),
        Case("[1, 2048]", "weight [40, 2048]"),
        Rejects("[2, 8]", "[8, 4]", error="use matmul"),
        Rejects("[2, 8]", "[4, 8]", "[8]", error="must be [4]"),
    )

    def infer(self, x: TensorType, weight: TensorType, bias: TensorType | None = None) -> TensorType:
        expect_float(x=x, weight=weight, bias=bias)
        expect(x.rank, "x", "x must have at least one axis")
        rows, _ = expect_layout("weight", weight, "out", "in")
        hint = " (for a weight stored as [in, out], use matmul)" if rows == x.shape[-1] else ""
        expect_shape("weight", weight, (rows, x.shape[-1]), "the last axis of x" + hint)
        expect_shape("bias", bias, (rows,), "the rows of weight")
        return x.with_axis(-1, rows)

    def compute(self, torch: Torch, x: Tensor, weight: Tensor, bias: Tensor = None) -> Tensor:
        return torch.nn.functional.linear(x, weight, bias)

    def spread(self, torch: Torch, noise: Noise, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor = None) -> Tensor:
        terms = x.shape[-1]
        typical = x.norm(dim=-1, keepdim=True) / terms**0.5 * weight.norm(dim=1)
        return product_spread(torch, noise, y, typical, terms, bias)

    def decompose(self, b: Builder, x: Value, weight: Value, bias: Value | None = None) -> Value:
        y = b(Matmul(), x, b.transpose(weight, 1, 0))
        return y if bias is None else b(Add(), y, bias)

    def roles(self, x: TensorType, *_: TensorType) -> Mapping[int, Role]:
        return {0: Factor(x.shape[-1]), 1: Factor(x.shape[-1]), 2: BIAS}

    def mistakes(self, *types: TensorType) -> Iterator[Mistake]:
        yield from product_mistakes(self, types, (-1, -1))
        says = "the weight transposed: read as [in, out]"
        yield self.with_operands("layout", says, lambda x, w, *bias: (x, w.reshape(w.shape[::-1]).T, *bias))
