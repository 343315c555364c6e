"""Products of int8 activations and int8 weights."""

from __future__ import annotations

from pydantic import Field

from ...dims import Size
from ...dtypes import F32, I8, I32
from ...values import TensorType, Value
from ..contract.attributes import Dtype
from ..contract.cases import Case, Rejects
from ..contract.checks import expect, expect_layout, expect_shape
from ..contract.op import Builder, Op
from ..contract.tensors import Tensor, Torch
from ..elementwise.arithmetic import Add, Mul
from ..products import Linear
from .operands import expect_dtype, expect_float_result


def _rows(q: TensorType, weight: TensorType, scale: TensorType) -> Size:
    expect_dtype(I8, q=q, weight=weight)
    expect_dtype(F32, scale=scale)
    expect(q.rank, "q", "q must have at least one axis")
    rows, _ = expect_layout("weight", weight, "N", "K")
    expect_shape("weight", weight, (rows, q.shape[-1]), "the last axis of q")
    expect_shape("scale", scale, (rows,), "the rows of weight")
    return rows


def _sums(q: Tensor, weight: Tensor) -> Tensor:
    return q.double() @ weight.double().T


class StaticLinear(Op):
    """`(q @ weight.T + int_bias) * scale` in `dtype`, from int8 `q` and int8 `weight` `[N, K]`. The bracket is exact.

    `scale` is float32 `[N]`: the input's scale times the weight's. `int_bias` is int32 `[N]`, and holds the layer's
    bias and the input's offset.
    """

    name, operands = "static_linear", ("q", "weight", "scale", "int_bias?")
    dtype: Dtype = Field(default="default", validate_default=True)
    cases = (
        Case("int8[n, 64]", "weight int8[32, 64]", "weight float32[32]", "weight int32[32]"),
        Case("int8[b, n, 33]", "weight int8[5, 33]", "weight float32[5]", dtype="default"),
        Rejects("[n, 8]", "int8[4, 8]", "float32[4]", error="q must be int8"),
        Rejects("int8[n, 8]", "int8[4, 8]", "float32[4, 1]", error="must be [4]"),
    )

    def infer(
        self, q: TensorType, weight: TensorType, scale: TensorType, int_bias: TensorType | None = None
    ) -> TensorType:
        rows = _rows(q, weight, scale)
        expect_float_result(self.dtype)
        expect_dtype(I32, int_bias=int_bias)
        expect_shape("int_bias", int_bias, (rows,), "the rows of weight")
        return TensorType(self.dtype, (*q.shape[:-1], rows))

    def compute(self, torch: Torch, q: Tensor, weight: Tensor, scale: Tensor, int_bias: Tensor | None = None) -> Tensor:
        return (_sums(q, weight) if int_bias is None else _sums(q, weight) + int_bias) * scale

    def decompose(self, b: Builder, q: Value, weight: Value, scale: Value, int_bias: Value | None = None) -> Value:
        wide = self.dtype.wide
        sums = b(Linear(), b.cast(q, wide), b.cast(weight, wide))
        sums = sums if int_bias is None else b(Add(), sums, b.cast(int_bias, wide))
        return b.cast(b(Mul(), sums, b.cast(scale, wide)), self.dtype)


class DynamicLinear(Op):
    """`q @ weight.T * scale * token_scale + bias` in `dtype`, from int8 `q` and int8 `weight` `[N, K]`.

    `q` and `token_scale` are the outputs of `quantize_per_token`. `scale` is float32 `[N]`, and `bias` is in `dtype`.
    """

    name, operands = "dynamic_linear", ("q", "token_scale", "weight", "scale", "bias?")
    dtype: Dtype = Field(default="default", validate_default=True)
    cases = (
        Case("int8[n, 64]", "float32[n]", "weight int8[32, 64]", "weight float32[32]", "weight [32]"),
        Case("int8[b, n, 33]", "float32[b, n]", "weight int8[5, 33]", "weight float32[5]", dtype="default"),
        Rejects("int8[n, 8]", "float32[n, 1]", "int8[4, 8]", "float32[4]", error="must be [n]"),
    )

    def infer(
        self,
        q: TensorType,
        token_scale: TensorType,
        weight: TensorType,
        scale: TensorType,
        bias: TensorType | None = None,
    ) -> TensorType:
        rows = _rows(q, weight, scale)
        expect_float_result(self.dtype)
        expect_dtype(F32, token_scale=token_scale)
        expect_shape("token_scale", token_scale, q.shape[:-1], "the rows of q")
        expect_dtype(self.dtype, bias=bias)
        expect_shape("bias", bias, (rows,), "the rows of weight")
        return TensorType(self.dtype, (*q.shape[:-1], rows))

    def compute(
        self, torch: Torch, q: Tensor, token_scale: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        y = _sums(q, weight) * scale * token_scale[..., None]
        return y if bias is None else y + bias

    def decompose(
        self, b: Builder, q: Value, token_scale: Value, weight: Value, scale: Value, bias: Value | None = None
    ) -> Value:
        wide = self.dtype.wide
        y = b(StaticLinear(dtype=wide), q, weight, scale)
        y = b(Mul(), y, b.reshape(b.cast(token_scale, wide), *token_scale.shape, 1))
        return b.cast(y if bias is None else b(Add(), y, b.widen(bias)), self.dtype)
