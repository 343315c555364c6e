"""The product of float activations and a weight of 8 or 4 bits."""

from __future__ import annotations

from ...dtypes import I8, DType
from ...values import TensorType, Value
from ..contract.attributes import Count
from ..contract.cases import Case, Rejects
from ..contract.checks import expect, expect_float, expect_layout, expect_shape, fixed
from ..contract.op import Builder, Op
from ..contract.tensors import Tensor, Torch
from ..elementwise.arithmetic import Mul, Sub
from ..elementwise.steps import Floor
from ..movement import Concat
from ..products import Linear
from .operands import expect_dtype, expect_scale


def unpacked(torch: Torch, weight: Tensor, bits: int) -> Tensor:
    """One int8 for each value."""
    return weight if bits == 8 else torch.stack([weight << 4 >> 4, weight >> 4], -1).flatten(-2)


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
    """`x @ ((weight - zero) * scale).T + bias`, from an int8 `weight` that holds values of `bits` bits: 8 or 4.

    `weight` is `[N, K]`, or `[N, K / 2]` with two values in a byte: two's complement, the even index in the low nibble.
    `scale` and the int8 `zero` are `[N, G]`, for G equal runs of K. `scale` is float32 or has the dtype of `x`.
    """

    name, operands = "weight_only_linear", ("x", "weight", "scale", "zero", "bias?")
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
        values = unpacked(torch, weight, self.bits).to(x.dtype).unflatten(1, (scale.shape[1], -1))
        return torch.nn.functional.linear(x, values.sub_(zero[..., None]).mul_(scale[..., None]).flatten(1), bias)

    def decompose(
        self, b: Builder, x: Value, weight: Value, scale: Value, zero: Value, bias: Value | None = None
    ) -> Value:
        matrix = dequantized(b, weight, scale, zero, self.bits, x.dtype.wide)
        return b.cast(b(Linear(), b.widen(x), matrix, *([b.widen(bias)] if bias else [])), x.dtype)
