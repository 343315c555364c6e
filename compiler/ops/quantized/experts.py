"""The quantised products of the chosen experts."""

from __future__ import annotations

from pydantic import Field

from ...values import TensorType, Value
from ..contract.attributes import Count, Dtype
from ..contract.cases import Case, Rejects
from ..contract.checks import expect, expect_index, expect_layout, expect_shape, fixed
from ..contract.op import Builder, Op
from ..contract.tensors import Tensor, Torch
from ..elementwise.arithmetic import Add, Mul
from ..indexing import Gather
from ..transformer.experts import ExpertLinear
from .linears import DynamicLinear
from .weight_only import WeightOnlyLinear, dequantized


def _of_one_expert(x: TensorType, ids: TensorType, name: str, **stacked: TensorType | None) -> list[TensorType]:
    """The types of one expert's share of the stacked operands. The first of those is the weight."""
    expect_index(ids=ids)
    expect_layout("ids", ids, "T", "k")
    expect(x.rank in (2, 3), name, f"{name} must be [T, K] or [T, k, K], and has shape {list(x.shape)}")
    expect_shape(name, x, (*ids.shape[: x.rank - 1], x.shape[-1]), "ids")
    given = {key: type for key, type in stacked.items() if type is not None}
    experts = fixed(expect_layout("weight", given["weight"], "E", "N", "K")[0], "weight", "the number of experts")
    for key, type in given.items():
        expect_shape(key, type, (experts, *type.shape[1:]), "the experts of weight")
    return [type.with_shape(*type.shape[1:]) for type in given.values()]


def _each(one: Op, torch: Torch, rows: list[Tensor], stacked: list[Tensor], ids: Tensor) -> Tensor:
    y = torch.zeros((*ids.shape, stacked[0].shape[1]), dtype=torch.float64)
    for expert in ids.unique().tolist():
        expect(0 <= expert < len(stacked[0]), "ids", f"expert {expert} is outside 0 to {len(stacked[0]) - 1}")
        places = (ids == expert).nonzero().unbind(1)
        y[places] = one.compute(
            torch, *(x[places[: rows[0].ndim - 1]] for x in rows), *(w[expert] for w in stacked)
        ).double()
    return y


class ExpertDynamicLinear(Op):
    """`dynamic_linear` by each of a token's experts, as in `expert_linear`: `[T, k, N]` in `dtype`.

    `q` is `[T, K]` or `[T, k, K]`. `weight` is `[E, N, K]`, and `scale` and `bias` are `[E, N]`.
    """

    name, operands = "expert_dynamic_linear", ("q", "token_scale", "weight", "scale", "ids", "bias?")
    dtype: Dtype = Field(default="default", validate_default=True)
    cases = (
        Case("int8[n, 32]", "float32[n]", "weight int8[4, 48, 32]", "weight float32[4, 48]", "int64[n, 2]"),
        Case(
            "int8[n, 3, 32]",
            "float32[n, 3]",
            "weight int8[6, 32, 32]",
            "weight float32[6, 32]",
            "int32[n, 3]",
            "weight [6, 32]",
            dtype="default",
        ),
        Rejects(
            "int8[n, 8]", "float32[n]", "int8[4, 6, 8]", "float32[6]", "int64[n, 2]", error="the experts of weight"
        ),
    )

    def infer(
        self,
        q: TensorType,
        token_scale: TensorType,
        weight: TensorType,
        scale: TensorType,
        ids: TensorType,
        bias: TensorType | None = None,
    ) -> TensorType:
        own = _of_one_expert(q, ids, "q", weight=weight, scale=scale, bias=bias)
        return DynamicLinear(dtype=self.dtype).infer(q, token_scale, *own).with_shape(*ids.shape, weight.shape[1])

    def compute(
        self, torch: Torch, q: Tensor, token_scale: Tensor, weight: Tensor, scale: Tensor, ids: Tensor, *bias: Tensor
    ) -> Tensor:
        return _each(DynamicLinear(dtype=self.dtype), torch, [q, token_scale], [weight, scale, *bias], ids)

    def decompose(
        self,
        b: Builder,
        q: Value,
        token_scale: Value,
        weight: Value,
        scale: Value,
        ids: Value,
        bias: Value | None = None,
    ) -> Value:
        wide = self.dtype.wide
        y = b(
            Mul(), b(ExpertLinear(), b.cast(q, wide), b.cast(weight, wide), ids), b.cast(b(Gather(), scale, ids), wide)
        )
        y = b(Mul(), y, b.reshape(b.cast(token_scale, wide), *(*token_scale.shape, 1, 1)[:3]))
        return b.cast(y if bias is None else b(Add(), y, b.widen(b(Gather(), bias, ids))), self.dtype)


class ExpertWeightOnlyLinear(Op):
    """`weight_only_linear` by each of a token's experts, as in `expert_linear`: `[T, k, N]`.

    `x` is `[T, K]` or `[T, k, K]`. `weight`, `scale`, `zero` and `bias` have a first axis of E experts.
    """

    name, operands = "expert_weight_only_linear", ("x", "weight", "scale", "zero", "ids", "bias?")
    bits: Count = 8
    cases = (
        Case("[n, 64]", "weight int8[4, 32, 32]", "weight [4, 32, 2]", "weight int8[4, 32, 2]", "int64[n, 2]", bits=4),
        Case(
            "[n, 3, 32]",
            "weight int8[6, 32, 32]",
            "weight float32[6, 32, 1]",
            "weight int8[6, 32, 1]",
            "int32[n, 3]",
            "weight [6, 32]",
        ),
        Rejects("[n, 3, 8]", "int8[4, 6, 8]", "[4, 6, 1]", "int8[4, 6, 1]", "int64[n, 2]", error="must be [n, 2, 8]"),
    )

    def infer(
        self,
        x: TensorType,
        weight: TensorType,
        scale: TensorType,
        zero: TensorType,
        ids: TensorType,
        bias: TensorType | None = None,
    ) -> TensorType:
        own = _of_one_expert(x, ids, "x", weight=weight, scale=scale, zero=zero, bias=bias)
        return WeightOnlyLinear(bits=self.bits).infer(x, *own).with_shape(*ids.shape, weight.shape[1])

    def compute(
        self, torch: Torch, x: Tensor, weight: Tensor, scale: Tensor, zero: Tensor, ids: Tensor, *bias: Tensor
    ) -> Tensor:
        return _each(WeightOnlyLinear(bits=self.bits), torch, [x], [weight, scale, zero, *bias], ids)

    def decompose(
        self, b: Builder, x: Value, weight: Value, scale: Value, zero: Value, ids: Value, bias: Value | None = None
    ) -> Value:
        matrices = dequantized(b, weight, scale, zero, self.bits, x.dtype.wide)
        return b.cast(b(ExpertLinear(), b.widen(x), matrices, ids, *([b.widen(bias)] if bias else [])), x.dtype)
