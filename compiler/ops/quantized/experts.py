"""The quantised products of the chosen experts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import Field

from ...values import TensorType, Value
from ..contract.attributes import Count, Dtype
from ..contract.cases import Case, Rejects
from ..contract.checks import expect, expect_index, expect_layout, expect_shape, fixed
from ..contract.division import Division
from ..contract.mistakes import Mistake
from ..contract.op import Builder, Op, Product
from ..contract.roles import Choices, Role
from ..contract.tensors import Noise, Tensor, Torch
from ..elementwise.arithmetic import Add, Mul
from ..indexing import Gather
from ..transformer.experts import ExpertLinear, expert_mistakes
from .linears import DynamicLinear
from .weight_only import WeightOnlyLinear, dequantized


class _OfExperts(Op):
    """The op `one`, by each of a token's experts.

    Its operands are the rows, then the weight and its steps with a first axis of experts, the ids, and a bias.
    """

    mixes, has_gradient = True, False

    @property
    def one(self) -> Op:
        raise NotImplementedError

    @property
    def _places(self) -> tuple[int, int]:
        """Those of the weight and of the ids."""
        return self.operands.index("weight"), self.operands.index("ids")

    def _own_types(self, *types: TensorType) -> list[TensorType]:
        """Those of the operands of `one`."""
        first, last = self._places
        name, x, ids = self.operands[0], types[0], types[last]
        expect_index(ids=ids)
        expect_layout("ids", ids, "T", "k")
        expect(x.rank in (2, 3), name, f"{name} must be [T, K] or [T, k, K], and has shape {list(x.shape)}")
        expect_shape(name, x, (*ids.shape[: x.rank - 1], x.shape[-1]), "ids")
        experts = fixed(expect_layout("weight", types[first], "E", "N", "K")[0], "weight", "the number of experts")
        stacked = {key.rstrip("?"): type for key, type in zip(self.operands[first:], types[first:], strict=False)}
        del stacked["ids"]
        for key, type in stacked.items():
            expect_shape(key, type, (experts, *type.shape[1:]), "the experts of weight")
        return [*types[:first], *(type.with_shape(*type.shape[1:]) for type in stacked.values())]

    def infer(self, *types: TensorType) -> TensorType:
        first, last = self._places
        (result,) = self.one.typed(self._own_types(*types))[1]
        return result.with_shape(*types[last].shape, types[first].shape[1])

    def _by_expert(self, *tensors: Tensor) -> Iterator[tuple[tuple[Tensor, ...], list[Tensor]]]:
        """For each expert that was chosen: the places of its choices, and the operands of `one`."""
        first, last = self._places
        rows, ids, stacked = tensors[:first], tensors[last], (*tensors[first:last], *tensors[last + 1 :])
        for expert in sorted(set(ids.flatten().tolist())):
            expect(0 <= expert < len(stacked[0]), "ids", f"expert {expert} is outside 0 to {len(stacked[0]) - 1}")
            places = (ids == expert).nonzero().unbind(1)
            own = [x[expert].to(rows[-1].dtype) if x.is_floating_point() else x[expert] for x in stacked]
            yield places, [*(x[places[: rows[0].ndim - 1]] for x in rows), *own]

    def _each(self, one: Callable[..., Any], torch: Torch, *tensors: Tensor) -> Tensor:
        first, last = self._places
        y = tensors[first - 1].new_zeros((*tensors[last].shape, tensors[first].shape[1]))
        for places, operands in self._by_expert(*tensors):
            y[places] = one(torch, *operands).to(y.dtype)
        return y

    def compute(self, torch: Torch, *tensors: Tensor) -> Tensor:
        return self._each(self.one.compute, torch, *tensors)

    def kernel_error(self, torch: Torch, noise: Noise, y: Tensor, *tensors: Tensor) -> Tensor:
        error = torch.zeros_like(y)
        for places, operands in self._by_expert(*tensors):
            error[places] = self.one.kernel_error(torch, noise, y[places], *operands).to(y.dtype)
        return error

    def as_product(self, x: TensorType, *_: TensorType) -> Product:
        first, last = self._places
        return Product(x.shape[-1], bias_operand=last + 1, bias_by_row=True, second_operand=first)

    def roles(self, *types: TensorType) -> Mapping[int, Role]:
        first, last = self._places
        roles = self.one.roles(*self._own_types(*types))
        return {**roles, last: Choices(types[first].shape[0]), last + 1: roles[last]}

    def mistakes(self, *types: TensorType) -> Iterator[Mistake]:
        place = self.operands.index("scale")
        for mistake in self.one.mistakes(*self._own_types(*types)):
            yield replace(mistake, compute=partial(self._each, mistake.compute))
        yield from expert_mistakes(self, *types)
        yield self.with_operands(
            "scale axis",
            "the scales of expert 0 for every expert",
            lambda *x: (*x[:place], x[place][:1].expand_as(x[place]), *x[place + 1 :]),
        )

    def divisions(self, *types: TensorType) -> Iterator[Division]:
        """Those of `one` that cut its weight."""
        first, last = self._places
        for division in self.one.divisions(*self._own_types(*types)):
            if division.inputs[first] is not None:
                axes = [None if axis is None else axis + 1 for axis in division.inputs[first:]]
                axes.insert(last - first, None)
                outputs = (None if division.summed else 2,)
                yield replace(division, inputs=(*division.inputs[:first], *axes), outputs=outputs)


class ExpertDynamicLinear(_OfExperts):
    """Applies `dynamic_linear` with each expert that `ids` chooses for a token, like `expert_linear`.

    `q` is `[T, K]` or `[T, k, K]`. `weight` is `[E, N, K]`. `scale` and `bias` are `[E, N]`. The result is `[T, k, N]`
    in `dtype`.
    """

    name, operands = "expert_dynamic_linear", ("q", "token_scale", "weight", "scale", "ids", "bias?")
    wide_operands = (1, 3)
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

    @property
    def one(self) -> Op:
        return DynamicLinear(dtype=self.dtype)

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


class ExpertWeightOnlyLinear(_OfExperts):
    """Applies `weight_only_linear` with each expert that `ids` chooses for a token, like `expert_linear`.

    `x` is `[T, K]` or `[T, k, K]`. `weight`, `scale`, `zero` and `bias` have an extra first axis of E experts. The
    result is `[T, k, N]`.
    """

    name, operands = "expert_weight_only_linear", ("x", "weight", "scale", "zero", "ids", "bias?")
    linear_in, wide_operands, read_in_part = (0,), (2,), (2,)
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

    @property
    def one(self) -> Op:
        return WeightOnlyLinear(bits=self.bits)

    def decompose(
        self, b: Builder, x: Value, weight: Value, scale: Value, zero: Value, ids: Value, bias: Value | None = None
    ) -> Value:
        matrices = dequantized(b, weight, scale, zero, self.bits, x.dtype.wide)
        return b.cast(b(ExpertLinear(), b.widen(x), matrices, ids, *([b.widen(bias)] if bias else [])), x.dtype)
