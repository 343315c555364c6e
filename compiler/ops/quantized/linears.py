"""Products of int8 activations and int8 weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from pydantic import Field

from ...dims import Size
from ...dtypes import BF16, F16, F32, I8, I32
from ...values import TensorType, Value
from ..contract.attributes import Dtype
from ..contract.cases import Case, Rejects
from ..contract.checks import expect, expect_layout, expect_shape
from ..contract.division import Division, first_only
from ..contract.mistakes import Mistake
from ..contract.op import Builder, Op, Product
from ..contract.roles import BIAS, Codes, Role, Step, WeightStep
from ..contract.tensors import Noise, Tensor, Torch
from ..elementwise.arithmetic import Add, Mul
from ..products import Linear, norm_of_terms
from .conventions import BYTES, STEPS, along_the_terms, first_for_all
from .operands import expect_dtype, expect_float_result

_EXACT_IN_FLOAT32 = 2**24
_CUT_SCALE = 2.0
"""Ascend may drop the low 13 bits of the scale of a float16 result. That errs as much as this many roundings."""


def _rows(q: TensorType, weight: TensorType, scale: TensorType) -> Size:
    expect_dtype(I8, q=q, weight=weight)
    expect_dtype(F32, scale=scale)
    expect(q.rank, "q", "q must have at least one axis")
    rows, _ = expect_layout("weight", weight, "N", "K")
    expect_shape("weight", weight, (rows, q.shape[-1]), "the last axis of q")
    expect_shape("scale", scale, (rows,), "the rows of weight")
    return rows


def _sums(q: Tensor, weight: Tensor, like: Tensor) -> Tensor:
    """In float64 these are exact, since no sum of int8 products comes near 2 ** 53."""
    wide = weight if weight.is_floating_point() else weight.to(like.dtype)
    return q.to(wide.dtype) @ wide.T


def _error_of_sums(noise: Noise, sums: Tensor, q: Tensor, weight: Tensor) -> Tensor:
    """Whole numbers add up without error. But transformers scales both factors first, and multiplies in float32."""
    typical = norm_of_terms(q.float(), weight.float().T)
    if not noise.store:  # the question is how much of the errors of `q` reaches each sum
        return typical * (0.7 * noise.operand)
    return sums.hypot(typical.to(sums.dtype)) * noise.of_sum(q.shape[-1])


def _weight_mistakes(op: Op, place: int, rows: Size) -> Iterator[Mistake]:
    """Those of reading the weight, which is the operand at that place, and its scale, which is the next."""

    def changed(kind: str, says: str, change: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> Mistake:
        return op.with_operands(kind, says, lambda *x: (*x[:place], *change(*x[place : place + 2]), *x[place + 2 :]))

    def by_columns(weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        return weight.double() * along_the_terms(scale, weight.shape[1]) / scale[:, None], scale

    def without_last(weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        return weight.index_fill(1, weight.new_tensor([-1]).long(), 0), scale

    yield changed("sign", "the weight's bytes read as unsigned", lambda w, s: (w.short() % 256, s))
    yield changed("layout", "the weight transposed: read as [K, N]", lambda w, s: (w.reshape(w.shape[::-1]).T, s))
    yield changed("tail", "the last term of each sum dropped", without_last)
    if rows != 1:
        for mistake in (
            changed("scale axis", "the weight's scale on the wrong axis: along K", by_columns),
            changed("scale axis", "the first channel's scale for all", lambda w, s: (w, first_for_all(s))),
        ):
            yield replace(mistake, mixes_columns=True)


def _of_the_offset(weight: Tensor, int_bias: Tensor) -> Tensor:
    """The part of `int_bias` that takes the input's offset out again: that multiple of the weight's row sums."""
    sums = weight.sum(1).double()
    return sums * (sums @ int_bias.double() / (sums @ sums).clamp(min=1)).round()


class StaticLinear(Op):
    """W8A8 linear layer with a static input scale: `(q @ weight.T + int_bias) * scale` in `dtype`.

    `q` is int8, and `weight` is int8 `[N, K]`. The integer sum in the brackets is exact. `scale` is float32 `[N]`, and
    is the input's scale times the weight's scale. `int_bias` is int32 `[N]`. It holds the layer's bias and the
    correction for the input's offset.
    """

    name, operands = "static_linear", ("q", "weight", "scale", "int_bias?")
    mixes, wide_operands, has_gradient = True, (2,), False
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
        sums = _sums(q, weight, scale)
        return (sums if int_bias is None else sums + int_bias) * scale

    def kernel_error(
        self, torch: Torch, noise: Noise, y: Tensor, q: Tensor, weight: Tensor, scale: Tensor, *int_bias: Tensor
    ) -> Tensor:
        sums = (y / scale).nan_to_num_(0, 0, 0) - sum(int_bias)
        of_sums = _error_of_sums(noise, sums, q, weight)
        for bias in int_bias:
            of_sums = of_sums + (bias.abs() > _EXACT_IN_FLOAT32) * bias.abs() * noise.step
        return torch.hypot(of_sums * scale, y * (noise.store * (_CUT_SCALE if self.dtype is F16 else 1)))

    def decompose(self, b: Builder, q: Value, weight: Value, scale: Value, int_bias: Value | None = None) -> Value:
        wide = self.dtype.wide
        sums = b(Linear(), b.cast(q, wide), b.cast(weight, wide))
        sums = sums if int_bias is None else b(Add(), sums, b.cast(int_bias, wide))
        return b.cast(b(Mul(), sums, b.cast(scale, wide)), self.dtype)

    def as_product(self, q: TensorType, *_: TensorType) -> Product:
        return Product(q.shape[-1], column_axis=0, bias_operand=3, bias_scale=2)

    def roles(self, q: TensorType, *_: TensorType) -> Mapping[int, Role]:
        terms = q.shape[-1]
        reach = int(STEPS * BYTES.rms * (terms if isinstance(terms, int) else 1) ** 0.5 / 2)
        return {0: BYTES, 1: BYTES, 2: WeightStep(terms, BYTES.rms), 3: Codes(-reach, reach)}

    def mistakes(
        self, q: TensorType, weight: TensorType, scale: TensorType, *int_bias: TensorType
    ) -> Iterator[Mistake]:
        def biased(kind: str, says: str, change: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Mistake:
            return self.with_operands(kind, says, lambda q, w, s, bias: (q, w, s, change(w, s, bias.double())))

        yield from _weight_mistakes(self, 1, weight.shape[0])
        if int_bias:
            yield biased("bias", "the bias left out", lambda w, s, bias: 0 * bias)
            yield biased("bias", "the bias counted twice", lambda w, s, bias: 2 * bias)
            yield biased("bias", "the bias added after the scale, not before it", lambda w, s, bias: bias / s)
            says = "the bias counted twice: the layer's float bias added, though int_bias holds it"
            twice = biased("bias", says, lambda w, s, bias: 2 * bias - _of_the_offset(w, bias))
            says = "the input's offset with the wrong sign in int_bias"
            signed = biased("offset", says, lambda w, s, bias: bias - 2 * _of_the_offset(w, bias))
            yield from (replace(mistake, mixes_columns=True) for mistake in (twice, signed))

    def divisions(self, q: TensorType, *others: TensorType) -> Iterator[Division]:
        count, last = 1 + len(others), q.rank - 1
        yield Division((None, 0, 0, 0)[:count], (last,))
        yield Division((last, 1, None, None)[:count], (None,), summed=True)
        yield from first_only(range(last), count)


class DynamicLinear(Op):
    """W8A8 linear layer with per-token scales: `q @ weight.T * scale * token_scale + bias` in `dtype`.

    The int8 `q` and `token_scale` are the outputs of `quantize_per_token`. `weight` is int8 `[N, K]`, and `scale` is
    float32 `[N]`. `bias` has the dtype `dtype`.
    """

    name, operands = "dynamic_linear", ("q", "token_scale", "weight", "scale", "bias?")
    mixes, wide_operands, has_gradient = True, (1, 3), False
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
        y = _sums(q, weight, scale) * scale * token_scale[..., None]
        return y if bias is None else y + bias

    def kernel_error(
        self, torch: Torch, noise: Noise, y: Tensor, q: Tensor, token_scale: Tensor, weight: Tensor, *rest: Tensor
    ) -> Tensor:
        """The product may be rounded before the bias is added, and for bfloat16 so may the scale."""
        scales, product = rest[0] * token_scale[..., None], y - sum(rest[1:])
        of_sums = _error_of_sums(noise, (product / scales).nan_to_num_(0, 0, 0), q, weight)
        roundings = len(rest[1:]) + (self.dtype is BF16)
        return torch.hypot(of_sums * scales, product * (roundings * noise.store**2 + 3 * noise.step**2) ** 0.5)

    def decompose(
        self, b: Builder, q: Value, token_scale: Value, weight: Value, scale: Value, bias: Value | None = None
    ) -> Value:
        wide = self.dtype.wide
        y = b(StaticLinear(dtype=wide), q, weight, scale)
        y = b(Mul(), y, b.reshape(b.cast(token_scale, wide), *token_scale.shape, 1))
        return b.cast(y if bias is None else b(Add(), y, b.widen(bias)), self.dtype)

    def as_product(self, q: TensorType, *_: TensorType) -> Product:
        return Product(q.shape[-1], column_axis=0, bias_operand=4, second_operand=2)

    def roles(self, q: TensorType, *_: TensorType) -> Mapping[int, Role]:
        scale = WeightStep(q.shape[-1], BYTES.rms, factors=(0, 1))
        return {0: BYTES, 1: Step(BYTES.rms, of=None), 2: BYTES, 3: scale, 4: BIAS}

    def mistakes(
        self, q: TensorType, token_scale: TensorType, weight: TensorType, *rest: TensorType
    ) -> Iterator[Mistake]:
        def by_token(says: str, change: Callable[[Tensor], Tensor]) -> Mistake:
            return self.with_operands("token scale", says, lambda q, scale, *others: (q, change(scale), *others))

        def bias_first(torch: Torch, q: Tensor, token_scale: Tensor, w: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
            return self.compute(torch, q, token_scale, w, scale) + bias * token_scale[..., None]

        yield from _weight_mistakes(self, 2, weight.shape[0])
        yield by_token("the per-token scale left out", lambda scale: scale.new_ones(scale.shape))
        if token_scale.numel != 1:
            yield by_token("the first token's scale for all", first_for_all)
        if len(rest) > 1:
            yield self.with_operands("bias", "the bias left out", lambda *given: given[:4])
            yield self.with_operands("bias", "the bias counted twice", lambda *given: (*given[:4], 2 * given[4]))
            yield Mistake("bias", "the bias added before the per-token scale", bias_first)

    def divisions(self, q: TensorType, *others: TensorType) -> Iterator[Division]:
        count, last = 1 + len(others), q.rank - 1
        yield Division((None, None, 0, 0, 0)[:count], (last,))
        yield Division((last, None, 1, None, None)[:count], (None,), summed=True)
        for axis in range(last):
            yield Division((axis, axis, None, None, None)[:count], (axis,))
