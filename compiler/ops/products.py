"""Matrix products."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from ..dtypes import BF16, F16, F32, DType
from ..values import TensorType, Value
from .contract.cases import Case, Rejects
from .contract.checks import broadcast, expect, expect_float, expect_layout, expect_shape
from .contract.division import Division, aligned, first_only
from .contract.mistakes import Mistake
from .contract.op import Builder, Op, Product
from .contract.tensors import Array, Noise, Numpy, Tensor, Torch
from .elementwise.arithmetic import Add

Shorten = Callable[[Tensor], Tensor]
_SMALL_MATRIX = 1 << 16
_CUT_BIAS = 2.3
"""Factors that are truncated make every product too small, by this many times the error of rounding them."""
_SHORT_FORMATS = (("TF32", 11), ("HF32", 12))
"""The significant bits that NVIDIA's and Ascend's matrix units may keep of a float32 factor."""


def product_error(
    torch: Torch, noise: Noise, y: Tensor, typical: Tensor, terms: int, bias: Tensor | None = None
) -> Tensor:
    """The error of `terms` products summed in turn, where `typical` is the L2 norm of those products."""
    if not (noise.step or noise.store or noise.factor):
        return typical.expand(y.shape) * (0.7 * noise.operand)
    error = torch.maximum(typical, y.abs())
    if bias is None:
        error *= noise.of_sum(terms)
    else:  # the sum may start from the bias, or be rounded before the bias is added
        y = y - bias
        error = torch.maximum(error, bias.abs()) * noise.of_sum(terms) + y.abs() * noise.store
    if noise.factor:
        error = torch.hypot(error, torch.hypot(typical, _CUT_BIAS * y) * noise.factor)
    return torch.hypot(error, typical * (0.7 * noise.operand)) if noise.operand else error


def norm_of_terms(a: Tensor, b: Tensor) -> Tensor:
    """The L2 norm of the products that each element of `a @ b` sums.

    That takes a second product. For a large matrix it is estimated, unless `a` has outliers or many zeros.
    """
    if b.ndim == 2 and b.numel() > _SMALL_MATRIX:
        terms, norms = a.shape[-1], a.norm(dim=-1, keepdim=True)
        even = (a.norm(p=1, dim=-1, keepdim=True) >= 0.3 * terms**0.5 * norms).all()
        if even and a.count_nonzero() > 0.9 * a.numel():
            return norms / terms**0.5 * b.norm(dim=0)
    return (a.square() @ b.square()).sqrt_()


def _shortened(x: Tensor, bits: int, *, cut: bool = False) -> Tensor:
    fraction, exponent = x.frexp()
    scaled = fraction * 2**bits
    return (scaled.trunc() if cut else scaled.round()).ldexp(exponent - bits)


def short_formats(mistake: Callable[[str, Shorten], Mistake]) -> Iterator[Mistake]:
    """`mistake(says, shorten)` for each way in which a device shortens float32 factors."""
    for name, bits in _SHORT_FORMATS:
        for how, cut in (("rounded", False), ("truncated", True)):
            says = f"the factors {how} to {bits} bits, as {name}{' or float16' * (bits == 11 and not cut)}"
            yield replace(mistake(says, partial(_shortened, bits=bits, cut=cut)), of_device=True)


def product_mistakes(op: Op, *types: TensorType) -> Iterator[Mistake]:
    """Those of any sum of products."""
    product = op.as_product(*types)
    dtype, axes = types[0].dtype, product.summed_axes if product else None

    def terms(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
        return x.narrow(axis, start, min(stop, x.shape[axis]) - start)

    def summing(spans: Callable[[int], list[tuple[int, int]]], stored: DType | None = None) -> Callable[..., Tensor]:
        def compute(torch: Torch, a: Tensor, b: Tensor, *bias: Tensor) -> Tensor:
            assert axes is not None
            total: Any = None
            for span in spans(a.shape[axes[0]]):
                part: Any = op.compute(
                    torch, terms(a, axes[0], *span), terms(b, axes[1], *span), *bias[: total is None]
                )
                total = part if total is None else part + total
                total = total.to(getattr(torch, stored.value)) if stored else total
            return total

        return compute

    def shortening(says: str, short: Shorten) -> Mistake:
        return op.with_operands("precision", says, lambda a, b, *bias: (short(a), short(b), *bias))

    if len(types) == 3:
        yield op.with_operands("bias", "the bias left out", lambda a, b, bias: (a, b))
        yield op.with_operands("bias", "the bias added twice", lambda a, b, bias: (a, b, 2 * bias))
    if dtype is F32:
        yield from short_formats(shortening)
        yield shortening("the factors rounded to bfloat16", partial(_shortened, bits=8))
    if axes is not None:
        yield Mistake("tail", "the last term of each sum dropped", summing(lambda n: [(0, n - 1)]))
        yield Mistake("tail", "the terms after the last whole 16 dropped", summing(lambda n: [(0, n // 16 * 16 or n)]))
        narrow = BF16 if dtype is BF16 else F16
        by_tiles = summing(lambda n: [(start, start + 16) for start in range(0, n, 16)], narrow)
        yield Mistake("accumulator", f"a {narrow} accumulator", by_tiles, noise=narrow.value)


class Matmul(Op):
    """`a @ b`. Batch axes are broadcast, and vectors are treated as in `torch.matmul`."""

    name, operands, mixes, linear_in = "matmul", ("a", "b"), True, (0,)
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

    def kernel_error(self, torch: Torch, noise: Noise, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return product_error(torch, noise, y, norm_of_terms(a, b), a.shape[-1])

    def fold(self, np: Numpy, a: Array, b: Array) -> Array:
        return a @ b

    def as_product(self, a: TensorType, b: TensorType) -> Product:
        return Product(a.shape[-1], (-1, -min(b.rank, 2)), 1 if b.rank == 2 else None)

    def mistakes(self, a: TensorType, b: TensorType) -> Iterator[Mistake]:
        yield from product_mistakes(self, a, b)
        if b.rank > 1 and b.shape[-1] == b.shape[-2]:
            yield self.with_operands("layout", "b transposed", lambda a, b: (a, b.mT))

    def divisions(self, a: TensorType, b: TensorType) -> Iterator[Division]:
        batch = max(a.rank, b.rank, 2) - 2
        yield Division((a.rank - 1, max(b.rank - 2, 0)), (None,), summed=True)
        if a.rank > 1:
            yield Division((a.rank - 2, None), (batch,))
        if b.rank > 1:
            yield Division((None, b.rank - 1), (batch + (a.rank > 1),))
        for axis in range(batch):
            yield Division(tuple(aligned(x.shape[:-2], batch - axis) for x in (a, b)), (axis,))


class Linear(Op):
    """`x @ weight.T + bias`. `weight` is `[out, in]`."""

    name, operands, mixes, linear_in = "linear", ("x", "weight", "bias?"), True, (0,)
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

    def compute(self, torch: Torch, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.nn.functional.linear(x, weight, bias)

    def kernel_error(
        self, torch: Torch, noise: Noise, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        return product_error(torch, noise, y, norm_of_terms(x, weight.T), x.shape[-1], bias)

    def decompose(self, b: Builder, x: Value, weight: Value, bias: Value | None = None) -> Value:
        y = b(Matmul(), x, b.transpose(weight, 1, 0))
        return y if bias is None else b(Add(), y, bias)

    def as_product(self, x: TensorType, *_: TensorType) -> Product:
        return Product(x.shape[-1], (-1, -1), 0)

    def mistakes(self, *types: TensorType) -> Iterator[Mistake]:
        yield from product_mistakes(self, *types)
        says = "the weight transposed: read as [in, out]"
        yield self.with_operands("layout", says, lambda x, w, *bias: (x, w.reshape(w.shape[::-1]).T, *bias))

    def divisions(self, x: TensorType, *weights: TensorType) -> Iterator[Division]:
        count, last = 1 + len(weights), x.rank - 1
        yield Division((None, 0, 0)[:count], (last,))
        yield Division((last, 1, None)[:count], (None,), summed=True)
        yield from first_only(range(last), count)
