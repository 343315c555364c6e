"""Ops that passes introduce for the targets that ask. No spec can name them, and the golden never runs them."""

from __future__ import annotations

from ..values import TensorType
from .contract.op import Op
from .products import Matmul


class Copy(Op):
    """`x` in storage of its own."""

    name, operands = "copy", ("x",)

    def infer(self, x: TensorType) -> TensorType:
        return x


class Assign(Op):
    """Overwrites the storage of `state` with `x`."""

    name, operands, overwritten = "assign", ("state", "x"), (0,)

    def infer(self, state: TensorType, x: TensorType) -> TensorType:
        return state


class MatmulAdd(Op):
    """`x @ weight + bias`, with `weight` as `[in, out]`."""

    name, operands = "matmul_add", ("x", "weight", "bias")

    def infer(self, x: TensorType, weight: TensorType, bias: TensorType) -> TensorType:
        return Matmul().infer(x, weight)


class Swiglu(Op):
    """`silu(gate) * up`, where the last axis of `x` holds `gate` and then `up`."""

    name, operands = "swiglu", ("x",)

    def infer(self, x: TensorType) -> TensorType:
        return x.with_axis(-1, x.shape[-1] // 2)
