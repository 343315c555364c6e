"""The product of float activations and a weight of 8 or 4 bits."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from ...dtypes import I8, DType
from ...values import TensorType, Value
from ..contract.attributes import Count
from ..contract.cases import Case, Rejects
from ..contract.checks import expect, expect_float, expect_layout, expect_shape, fixed
from ..contract.division import Division, first_only
from ..contract.mistakes import Mistake
from ..contract.op import Builder, Op, Product
from ..contract.roles import BIAS, Codes, Role, WeightStep
from ..contract.tensors import Noise, Tensor, Torch
from ..elementwise.arithmetic import Mul, Sub
from ..elementwise.steps import Floor
from ..movement import Concat
from ..products import Linear, norm_of_terms, product_error
from .conventions import BYTES, OFFSETS, along_the_terms, first_for_all, scale_error
from .operands import expect_dtype, expect_scale

_NIBBLES, _ZEROS_OF_NIBBLES = Codes(-8, 7), Codes(-2, 2)


def _unpacked(torch: Torch, weight: Tensor, bits: int) -> Tensor:
    """One int8 for each value."""
    return weight if bits == 8 else torch.stack([weight << 4 >> 4, weight >> 4], -1).flatten(-2)


def _scaled(values: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    grouped = values.to(scale.dtype, copy=True).reshape(*scale.shape, -1)
    return grouped.sub_(zero[..., None]).mul_(scale[..., None]).flatten(1)


def dequantized(b: Builder, weight: Value, scale: Value, zero: Value, bits: int, dtype: DType) -> Value:
    """`(weight - zero) * scale` in a dtype that kernels compute in. The nibbles are taken apart by arithmetic."""
    *rows, groups = scale.shape
    columns, values = weight.shape[-1] * (8 // bits), b.cast(weight, dtype)
    if bits == 4:
        values = b.reshape(values, *weight.shape, 1)
        high = b(Floor(), b(Mul(), values, 1 / 16))
        low = b(Sub(), values, b(Mul(), high, 16))
        values = b(Concat(axis=-1), b(Sub(), low, b(Mul(), b(Floor(), b(Mul(), low, 1 / 8)), 16)), high)
    scale, zero = (b.reshape(b.cast(each, dtype), *rows, groups, 1) for each in (scale, zero))
    values = b(Mul(), b(Sub(), b.reshape(values, *rows, groups, columns // groups), zero), scale)
    return b.reshape(values, *rows, columns)


class WeightOnlyLinear(Op):
    """W8A16 or W4A16 linear layer: `x @ ((weight - zero) * scale).T + bias`. `bits` is 8 or 4.

    `weight` is int8 `[N, K]`. With 4 bits it is `[N, K / 2]`, and each byte holds two values in two's complement. The
    value with the even index is in the low 4 bits. `scale` and `zero` are `[N, G]`, for G equal groups along K. `zero`
    is int8. `scale` is float32, or has the dtype of `x`.
    """

    name, operands = "weight_only_linear", ("x", "weight", "scale", "zero", "bias?")
    mixes, linear_in, wide_operands, has_gradient = True, (0,), (2,), False
    bits: Count = 8
    cases = (
        Case("[n, 64]", "weight int8[32, 64]", "weight float32[32, 1]", "weight int8[32, 1]", "weight [32]"),
        Case("[b, n, 128]", "weight int8[16, 64]", "weight [16, 4]", "weight int8[16, 4]", bits=4),
        Rejects("[n, 8]", "int8[4, 8]", "[4, 1]", "int8[4, 1]", bits=4, error="must be [4, 4]"),
        Rejects("[n, 8]", "int8[4, 8]", "[4, 3]", "int8[4, 3]", error="3 groups"),
        Rejects("[n, 8]", "int8[4, 8]", "[4, 1]", "int8[4, 1]", bits=2, error="8 or 4"),
    )

    def infer(
        self, x: TensorType, weight: TensorType, scale: TensorType, zero: TensorType, bias: TensorType | None = None
    ) -> TensorType:
        expect(self.bits in (8, 4), "bits", f"bits must be 8 or 4, and is {self.bits}")
        expect_float(x=x, bias=bias)
        expect_dtype(I8, weight=weight, zero=zero)
        expect_scale(scale, x.dtype)
        expect(x.rank, "x", "x must have at least one axis")
        columns, in_a_byte = fixed(x.shape[-1], "x", "the last axis of x"), 8 // self.bits
        expect(columns % in_a_byte == 0, "x", f"with 4 bits the last axis of x must be even, and is {columns}")
        rows, _ = expect_layout("weight", weight, "N", "K" if self.bits == 8 else "K / 2")
        expect_shape("weight", weight, (rows, columns // in_a_byte), f"the last axis of x, at {self.bits} bits a value")
        groups = fixed(expect_layout("scale", scale, "N", "G")[1], "scale", "the number of groups")
        expect_shape("scale", scale, (rows, groups), "the rows of weight")
        expect(columns % groups == 0, "scale", f"scale has {groups} groups, which do not divide {columns} columns")
        expect_shape("zero", zero, scale.shape, "scale")
        expect_shape("bias", bias, (rows,), "the rows of weight")
        return x.with_axis(-1, rows)

    def compute(
        self, torch: Torch, x: Tensor, weight: Tensor, scale: Tensor, zero: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        return torch.nn.functional.linear(x, _scaled(_unpacked(torch, weight, self.bits), scale, zero), bias)

    def kernel_error(
        self, torch: Torch, noise: Noise, y: Tensor, x: Tensor, weight: Tensor, scale: Tensor, *rest: Tensor
    ) -> Tensor:
        """A kernel may round the scales, and then each weight, to the dtype of `x`. It may subtract the zeros last."""
        zero, bias = rest[0], rest[1] if len(rest) > 1 else None
        typical = norm_of_terms(x, _scaled(_unpacked(torch, weight, self.bits), scale, zero).T)
        of_scales = scale_error(noise, scale).amax(1)
        sums = (y if bias is None else y - bias).abs()
        of_groups = (sums if scale.shape[1] == 1 else torch.maximum(sums, typical)) * of_scales
        of_zeros = x.norm(dim=-1, keepdim=True) * (zero * scale).square().mean(1).sqrt() * noise.of_sum(x.shape[-1])
        own = product_error(torch, noise, y, typical, x.shape[-1], bias)
        return torch.hypot(torch.hypot(own, of_zeros), torch.hypot(of_groups, typical * of_scales))

    def decompose(
        self, b: Builder, x: Value, weight: Value, scale: Value, zero: Value, bias: Value | None = None
    ) -> Value:
        matrix = dequantized(b, weight, scale, zero, self.bits, x.dtype.wide)
        return b.cast(b(Linear(), b.widen(x), matrix, *([b.widen(bias)] if bias else [])), x.dtype)

    def as_product(self, x: TensorType, *_: TensorType) -> Product:
        return Product(x.shape[-1], column_axis=0, bias_operand=4)

    def roles(self, x: TensorType, *_: TensorType) -> Mapping[int, Role]:
        values, zeros = (BYTES, OFFSETS) if self.bits == 8 else (_NIBBLES, _ZEROS_OF_NIBBLES)
        return {1: BYTES, 2: WeightStep(x.shape[-1], values.rms), 3: zeros, 4: BIAS}

    def mistakes(
        self, x: TensorType, weight: TensorType, scale: TensorType, zero: TensorType, *bias: TensorType
    ) -> Iterator[Mistake]:
        def through(
            matrix: Callable[..., Tensor], linear: Callable[..., Tensor], torch: Torch, x: Tensor, *rest: Tensor
        ) -> Tensor:
            return linear(torch, x, matrix(_unpacked(torch, rest[0], self.bits), *rest[1:3]), *rest[3:])

        def reading(kind: str, says: str, change: Callable[..., tuple[Tensor, ...]]) -> Mistake:
            """`change` takes and gives the unpacked values, the scales and the zeros."""
            compute = partial(through, lambda *given: _scaled(*change(*given)), Linear().compute)
            return Mistake(kind, says, compute, mixes_columns=kind == "scale axis")

        def reordered(says: str, order: Callable[[Tensor], Tensor]) -> Mistake:
            return reading("nibble order", says, lambda w, s, z: (order(w.unflatten(1, (-1, 2))).flatten(1), s, z))

        def grouped(kind: str, says: str, change: Callable[[Tensor, int], Tensor]) -> Mistake:
            return reading(kind, says, lambda w, s, z: (w, change(s, w.shape[1]), change(z, w.shape[1])))

        rows, groups = scale.shape
        for mistake in Linear().mistakes(x, x.with_shape(rows, x.shape[-1]), *bias):
            yield replace(mistake, compute=partial(through, _scaled, mistake.compute))
        yield reading("offset", "the zero point with the wrong sign: added", lambda w, s, z: (w, s, -z.int()))
        yield reading("offset", "the zero point left out", lambda w, s, z: (w, s, 0 * z))
        yield reading("zero point", "the zero point one too low", lambda w, s, z: (w, s, z.int() - 1))
        yield reading("zero point", "the zero point one too high", lambda w, s, z: (w, s, z.int() + 1))
        if self.bits == 8:
            yield reading("sign", "the weight's bytes read as unsigned", lambda w, s, z: (w.short() % 256, s, z))
        else:
            yield reordered("the wrong nibble order: the high nibble first", lambda pairs: pairs.flip(2))
            yield reordered("the wrong nibble order: all low nibbles, and then all high ones", lambda pairs: pairs.mT)
            yield reading("sign", "the nibbles read as unsigned", lambda w, s, z: (w % 16, s, z))
            yield reading("sign", "the nibbles read as their values plus 8", lambda w, s, z: (w % 16 - 8, s, z))
            yield reading("zero point", "every value 8 too high", lambda w, s, z: (w + 8, s, z))
            yield reading("zero point", "every value 8 too low", lambda w, s, z: (w - 8, s, z))
        if groups != 1:
            says = "the wrong group: column k in group k % G"
            yield grouped("group", says, lambda steps, columns: steps.repeat(1, columns // steps.shape[1]))
            yield grouped("group", "the wrong group: the first for all", lambda steps, _: steps[:, :1])
            yield grouped("group", "the wrong group: the next one", lambda steps, _: steps.roll(-1, 1))
        if rows != 1 and groups != 1:
            says = "the scales on the wrong axis: read as [G, N]"
            yield grouped("scale axis", says, lambda steps, _: steps.reshape(steps.shape[::-1]).T)
        elif rows != 1:
            says = "the weight's scale on the wrong axis: along K"
            yield reading(
                "scale axis",
                says,
                lambda w, s, z: (w, along_the_terms(s, w.shape[1]).expand(w.shape), z.expand(w.shape)),
            )
            yield reading("scale axis", "the first channel's scale for all", lambda w, s, z: (w, first_for_all(s), z))

    def divisions(self, x: TensorType, weight: TensorType, scale: TensorType, *rest: TensorType) -> Iterator[Division]:
        count, last, by_group = 3 + len(rest), x.rank - 1, None if scale.shape[1] == 1 else 1
        yield Division((None, 0, 0, 0, 0)[:count], (last,))
        yield Division((last, 1, by_group, by_group, None)[:count], (None,), summed=True)
        yield from first_only(range(last), count)
