"""From floats to int8, and back."""

from __future__ import annotations

from pydantic import Field

from ...dtypes import F32, I8
from ...values import TensorType, Value
from ..contract.attributes import Dtype, Float
from ..contract.cases import Case, Rejects
from ..contract.checks import expect, expect_float, expect_shape
from ..contract.op import Builder, Op
from ..contract.tensors import Outputs, Tensor, Torch
from ..elementwise.arithmetic import Add, Clip, Div, Mul, Sub, Where
from ..elementwise.logic import Greater
from ..elementwise.steps import Round
from ..elementwise.unary import Abs
from ..reductions import Max
from .operands import expect_dtype, expect_float_result, expect_scale


def _expect_steps(name: str, x: TensorType, scale: TensorType, offset: TensorType | None) -> None:
    fits = scale.shape == (1,) or (0 < scale.rank <= x.rank and scale.shape == x.shape[-scale.rank :])
    message = f"scale has shape {list(scale.shape)}, but must be [1] or the last axes of {name} {list(x.shape)}"
    expect(x.rank, name, f"{name} must have at least one axis")
    expect(fits, "scale", message)
    expect_dtype(I8, offset=offset)
    expect_shape("offset", offset, scale.shape, "scale")


def _to_int8(torch: Torch, steps: Tensor) -> Tensor:
    return steps.round().clamp_(-128, 127).nan_to_num_(0).to(torch.int8)


def _as_int8(b: Builder, steps: Value) -> Value:
    return b.cast(b(Round(), b(Clip(min=-128, max=127), steps)), I8)


class Quantize(Op):
    """`x / scale + offset` as int8: rounded half to even, and kept from -128 to 127.

    `scale` is `[1]` or has the last axes of `x`. It is float32 or has the dtype of `x`. `offset` is int8, of its shape.
    """

    name, operands = "quantize", ("x", "scale", "offset?")
    cases = (
        Case("[n, 32]", "weight float32[1]", "weight int8[1]"),
        Case("[n, 2, 16]", "weight [2, 16]"),
        Rejects("[n, 8]", "float32[n]", error="the last axes of x"),
        Rejects("[n, 8]", "float32[1]", "int32[1]", error="offset must be int8"),
    )

    def infer(self, x: TensorType, scale: TensorType, offset: TensorType | None = None) -> TensorType:
        expect_float(x=x)
        expect_scale(scale, x.dtype)
        _expect_steps("x", x, scale, offset)
        return TensorType(I8, x.shape)

    def compute(self, torch: Torch, x: Tensor, scale: Tensor, offset: Tensor | None = None) -> Tensor:
        return _to_int8(torch, x / scale if offset is None else x / scale + offset)

    def decompose(self, b: Builder, x: Value, scale: Value, offset: Value | None = None) -> Value:
        steps = b(Div(), b.widen(x), b.cast(scale, x.dtype.wide))
        return _as_int8(b, steps if offset is None else b(Add(), steps, b.cast(offset, steps.dtype)))


class Dequantize(Op):
    """`(q - offset) * scale` in `dtype`. The operands are as those of `quantize`."""

    name, operands = "dequantize", ("q", "scale", "offset?")
    dtype: Dtype = Field(default="default", validate_default=True)
    cases = (
        Case("int8[n, 32]", "weight float32[1]", "weight int8[1]"),
        Case("int8[n, 2, 16]", "weight [2, 16]", dtype="default"),
        Rejects("[n, 8]", "float32[1]", error="q must be int8"),
    )

    def infer(self, q: TensorType, scale: TensorType, offset: TensorType | None = None) -> TensorType:
        expect_dtype(I8, q=q)
        expect_float_result(self.dtype)
        expect_scale(scale, self.dtype)
        _expect_steps("q", q, scale, offset)
        return TensorType(self.dtype, q.shape)

    def compute(self, torch: Torch, q: Tensor, scale: Tensor, offset: Tensor | None = None) -> Tensor:
        return (q if offset is None else q.int() - offset) * scale

    def decompose(self, b: Builder, q: Value, scale: Value, offset: Value | None = None) -> Value:
        wide = self.dtype.wide
        steps = b.cast(q, wide) if offset is None else b(Sub(), b.cast(q, wide), b.cast(offset, wide))
        return b.cast(b(Mul(), steps, b.cast(scale, wide)), self.dtype)


class QuantizePerToken(Op):
    """Each row of `x` as int8, and the float32 scale of each row: two outputs.

    The scale is the row's largest magnitude over `levels`, which is 127 or 127.5. A row of zeros gives zeros, and 0.
    """

    name, operands = "quantize_per_token", ("x",)
    levels: Float = 127.0
    cases = (
        Case("[n, 32]", outputs=2),
        Case("[b, n, 48]", levels=127.5, outputs=2),
        Rejects("[n, 8]", levels=128, outputs=2, error="127 or 127.5"),
    )

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        expect_float(x=x)
        expect(x.rank, "x", "x must have at least one axis")
        expect(self.levels in (127, 127.5), "levels", f"levels must be 127 or 127.5, and is {self.levels:g}")
        return TensorType(I8, x.shape), TensorType(F32, x.shape[:-1])

    def compute(self, torch: Torch, x: Tensor) -> Outputs:
        peak = x.abs().amax(-1)
        return _to_int8(torch, x / peak[..., None] * self.levels), peak / self.levels

    def decompose(self, b: Builder, x: Value) -> tuple[Value, ...]:
        wide = b.widen(x)
        peak = b(Max(axes=(-1,), keepdims=True), b(Abs(), wide))
        shares = b(Div(), wide, b(Where(), b(Greater(), peak, 0), peak, 1))
        scale = b.reshape(b.cast(b(Div(), peak, self.levels), F32), *x.shape[:-1])
        return _as_int8(b, b(Mul(), shares, self.levels)), scale
