"""From floats to int8, and back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from pydantic import Field

from ...dtypes import F16, F32, I8, DType
from ...values import TensorType, Value
from ..contract.attributes import Dtype, Float
from ..contract.cases import Case, Rejects
from ..contract.checks import expect, expect_float, expect_shape
from ..contract.division import Division, elementwise, first_only
from ..contract.mistakes import Mistake
from ..contract.op import Builder, Op
from ..contract.roles import Role, Step
from ..contract.tensors import Accepted, Candidate, Noise, Outputs, Tensor, Torch
from ..elementwise.arithmetic import Add, Clip, Div, Mul, Sub, Where
from ..elementwise.logic import Greater
from ..elementwise.steps import Round
from ..elementwise.unary import Abs
from ..reductions import Max
from .conventions import BYTES, OFFSETS, STEPS, first_for_all, scale_error
from .operands import expect_dtype, expect_float_result, expect_scale

_ROUNDINGS = 4
"""Of a quotient in float32: a reciprocal that is itself a little off, the product, and one to spare."""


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


def _step_mistakes(op: Op, scale: TensorType, has_offset: bool) -> Iterator[Mistake]:
    def by_rows(x: Tensor, *steps: Tensor) -> list[Tensor]:
        """Each scale serves a run of neighbours, where the scales should take turns."""
        return [x, *(each.flatten().repeat_interleave(x.numel() // each.numel()).view(x.shape) for each in steps)]

    if has_offset:
        yield op.with_operands("offset", "the offset with the wrong sign", lambda x, s, offset: (x, s, -offset.int()))
        yield op.with_operands("offset", "the offset left out", lambda x, s, offset: (x, s))
    yield op.with_operands("scale", "the scale's reciprocal in its place", lambda x, s, *offset: (x, 1 / s, *offset))
    if scale.numel != 1:
        yield op.with_operands("scale axis", "the scale on the wrong axis: along the tokens", by_rows)
        yield op.with_operands("scale axis", "the first scale for all", lambda x, s, *o: (x, first_for_all(s), *o))


class _Quantizer(Op):
    """Its first result is the nearest int8 to a number of steps. Near a half, either neighbour is right."""

    rounds, has_gradient = True, False

    @property
    def decides(self) -> bool:
        return True

    def _steps(self, *tensors: Tensor) -> Tensor:
        raise NotImplementedError

    def _reach(self, margins: Sequence[Tensor], *tensors: Tensor) -> Tensor:
        """How many steps the margins of the operands are worth."""
        raise NotImplementedError

    def _results(self, q: Tensor, *tensors: Tensor) -> Tensor | Outputs:
        return q

    def compute(self, torch: Torch, *tensors: Tensor) -> Tensor | Outputs:
        return self._results(_to_int8(torch, self._steps(*tensors)), *tensors)

    def close_call(
        self, torch: Torch, y: Tensor | Outputs, margins: Sequence[Tensor], *tensors: Tensor
    ) -> Tensor | Outputs:
        """The other neighbour, however wide the margins are."""
        steps = self._steps(*tensors)
        nearest = steps.round()
        is_near = 0.5 - (steps - nearest).abs() <= self._reach(margins, *tensors)
        other = _to_int8(torch, nearest + is_near * torch.where(steps < nearest, -1, 1))
        return (other, *y[1:]) if isinstance(y, tuple) else other

    def extremes(self, torch: Torch, margins: Sequence[Tensor], *tensors: Tensor) -> tuple[Tensor, Tensor]:
        """NaN has no int8, so any value stands for it. The zeros of a row that has no scale are not NaN."""
        steps, reach = self._steps(*tensors), self._reach(margins, *tensors).nan_to_num(0, 256)
        low, high = (_to_int8(torch, steps + sign * reach) for sign in (-1, 1))
        return low.masked_fill_(steps.isnan(), -128), high.masked_fill_(steps.isnan(), 127)

    def accepts(self, torch: Torch, candidate: Candidate, *tensors: Tensor) -> Accepted:
        low, high = self.extremes(torch, candidate.margins, *tensors)
        anything = (low == -128) & (high == 127)
        return Accepted((low <= candidate.values) & (candidate.values <= high), bool(anything.all()))

    def _rounding_mistakes(self) -> Iterator[Mistake]:
        def rounding(kind: str, says: str, change: Callable[[Tensor], Tensor]) -> Mistake:
            def compute(torch: Torch, *tensors: Tensor) -> Tensor | Outputs:
                return self._results(_to_int8(torch, change(self._steps(*tensors))), *tensors)

            return Mistake(kind, says, compute, rare=kind == "saturation")

        yield rounding("rounding", "truncation instead of rounding", lambda steps: steps.trunc())
        yield rounding("rounding", "rounding down instead of to the nearest", lambda steps: steps.floor())
        yield rounding("saturation", "wrap-around instead of saturation", lambda s: (s.round() + 128) % 256 - 128)


class Quantize(_Quantizer):
    """Quantises `x` to int8: `x / scale + offset`, rounded half to even, and clamped to the range from -128 to 127.

    The shape of `scale` is `[1]`, or the last axes of `x`. `scale` is float32, or has the dtype of `x`. `offset` is
    int8, and has the shape of `scale`.
    """

    name, operands, wide_operands = "quantize", ("x", "scale", "offset?"), (1,)
    cases = (
        Case("[n, 128]", "weight float32[1]", "weight int8[1]"),
        Case("[n, 2, 16]", "weight [2, 16]"),
        Rejects("[n, 8]", "float32[n]", error="the last axes of x"),
        Rejects("[n, 8]", "float32[1]", "int32[1]", error="offset must be int8"),
    )

    def infer(self, x: TensorType, scale: TensorType, offset: TensorType | None = None) -> TensorType:
        expect_float(x=x)
        expect_scale(scale, x.dtype)
        _expect_steps("x", x, scale, offset)
        return TensorType(I8, x.shape)

    def _steps(self, *tensors: Tensor) -> Tensor:
        x, scale, *offset = tensors
        return x / scale + offset[0] if offset else x / scale

    def unclipped(self, torch: Torch, *tensors: Tensor) -> Tensor:
        return self._steps(*tensors)

    def _reach(self, margins: Sequence[Tensor], *tensors: Tensor) -> Tensor:
        x, scale = (each.abs() for each in tensors[:2])
        reach = (margins[0] + (margins[1] * x / scale if margins[1].any() else 0)) / scale
        return reach + margins[2] if len(margins) > 2 else reach

    def drift(self, torch: Torch, dtype: DType, x: Tensor, scale: Tensor, offset: Tensor | None = None) -> Tensor:
        """Ascend holds the scale in the dtype of `x`. In half precision, it rounds the quotient and the sum to float16.

        For float16 it rounds the scale's reciprocal too.
        """
        size, total = x.abs(), (x if offset is None else x + offset * scale).abs()
        shares = torch.full_like(scale, _ROUNDINGS * dtype.wide.roundoff)
        if dtype.is_half:
            shares += (scale / scale.to(getattr(torch, dtype.value)) - 1).abs().nan_to_num(0, 0)
            shares += F16.roundoff * (2 if dtype is F16 else 1)
        of_sum = 0 if offset is None else (F16 if dtype.is_half else dtype).roundoff
        return (size * shares + total * of_sum).nan_to_num_(0, 0)

    def decompose(self, b: Builder, x: Value, scale: Value, offset: Value | None = None) -> Value:
        steps = b(Div(), b.widen(x), b.cast(scale, x.dtype.wide))
        return _as_int8(b, steps if offset is None else b(Add(), steps, b.cast(offset, steps.dtype)))

    def roles(self, *_: TensorType) -> Mapping[int, Role]:
        return {1: Step(STEPS), 2: OFFSETS}

    def magnitude(self, *_: float) -> float:
        return STEPS

    def mistakes(self, x: TensorType, scale: TensorType, *offset: TensorType) -> Iterator[Mistake]:
        def from_minus_127(torch: Torch, *tensors: Tensor) -> Tensor:
            return _to_int8(torch, self._steps(*tensors)).clamp_(min=-127)

        yield from _step_mistakes(self, scale, bool(offset))
        yield from self._rounding_mistakes()
        yield Mistake("saturation", "saturation at -127, as with ASDOPS_QUANT_MIN_NEG_127", from_minus_127, rare=True)

    def divisions(self, *types: TensorType) -> Iterable[Division]:
        return elementwise(*types)


class QuantizePerToken(_Quantizer):
    """Quantises each row of `x` to int8. The two outputs are the int8 tensor and the float32 scale of each row.

    The scale is the largest magnitude in the row, divided by `levels`. `levels` is 127 or 127.5. A row of zeros gives
    zeros and a scale of 0.
    """

    name, operands, wide_outputs = "quantize_per_token", ("x",), (1,)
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

    def _steps(self, *tensors: Tensor) -> Tensor:
        return tensors[0] / _divisor(tensors[0]) * self.levels

    def _results(self, q: Tensor, *tensors: Tensor) -> Outputs:
        return q, tensors[0].abs().amax(-1) / self.levels

    def _reach(self, margins: Sequence[Tensor], *tensors: Tensor) -> Tensor:
        size, peak = tensors[0].abs(), _divisor(tensors[0])
        of_peak = ((size + margins[0]).amax(-1, keepdim=True) / peak - 1).clamp_(min=0)
        return (margins[0] + size * of_peak) / peak * self.levels

    def drift(self, torch: Torch, dtype: DType, x: Tensor) -> Tensor:
        """One of Ascend's kernels rounds the product to float16, and for float16 the factor too.

        A margin moves the row's peak as well as the element, so this is half of the whole.
        """
        share = _ROUNDINGS * F32.roundoff
        share += dtype.is_half * F16.roundoff * (2 if dtype is F16 else 1)
        return (x.abs() * (share / 2)).nan_to_num_(0, 0)

    def kernel_error(self, torch: Torch, noise: tuple[Noise, ...], y: Outputs, x: Tensor) -> tuple[None, Tensor]:
        return None, y[1] * (2 * noise[1].step)

    def decompose(self, b: Builder, x: Value) -> tuple[Value, ...]:
        wide = b.widen(x)
        peak = b(Max(axes=(-1,), keepdims=True), b(Abs(), wide))
        shares = b(Div(), wide, b(Where(), b(Greater(), peak, 0), peak, 1))
        scale = b.reshape(b.cast(b(Div(), peak, self.levels), F32), *x.shape[:-1])
        return _as_int8(b, b(Mul(), shares, self.levels)), scale

    def magnitude(self, x: float) -> tuple[float, ...]:
        return STEPS, x / STEPS

    def mistakes(self, x: TensorType) -> Iterator[Mistake]:
        def by_peak(says: str, find: Callable[[Tensor], Tensor]) -> Mistake:
            def compute(torch: Torch, x: Tensor) -> Outputs:
                scale = find(x).expand(x.shape[:-1]) / self.levels
                return _to_int8(torch, x / scale[..., None]), scale

            return Mistake("token scale", says, compute)

        other = 254.5 - self.levels
        yield self.with_attributes("levels", f"{other:g} levels instead of {self.levels:g}", levels=other)
        yield from (m for m in self._rounding_mistakes() if m.kind != "saturation" or self.levels > 127)
        yield by_peak("the scale from the largest value, not the largest magnitude", lambda x: x.amax(-1))
        if x.numel != x.shape[-1]:
            yield by_peak("one scale for the whole tensor, not one for each token", lambda x: x.abs().max())

    def divisions(self, x: TensorType) -> Iterable[Division]:
        """A row needs its own peak, so a sharded last axis is gathered."""
        return first_only(range(x.rank - 1), outputs=2)


def _divisor(x: Tensor) -> Tensor:
    """The largest magnitude in each row, or 1 for a row of zeros."""
    peak = x.abs().amax(-1, keepdim=True)
    return peak.masked_fill_(peak == 0, 1)


class Dequantize(Op):
    """`(q - offset) * scale` in `dtype`. `scale` and `offset` follow the rules of `quantize`."""

    name, operands, wide_operands, has_gradient = "dequantize", ("q", "scale", "offset?"), (1,), False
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

    def kernel_error(self, torch: Torch, noise: Noise, y: Tensor, q: Tensor, scale: Tensor, *_: Tensor) -> Tensor:
        return y.abs() * scale_error(noise, scale)

    def decompose(self, b: Builder, q: Value, scale: Value, offset: Value | None = None) -> Value:
        wide = self.dtype.wide
        steps = b.cast(q, wide) if offset is None else b(Sub(), b.cast(q, wide), b.cast(offset, wide))
        return b.cast(b(Mul(), steps, b.cast(scale, wide)), self.dtype)

    def roles(self, *_: TensorType) -> Mapping[int, Role]:
        return {0: BYTES, 1: Step(BYTES.rms, of=None), 2: OFFSETS}

    def magnitude(self, q: float, scale: float, *_: float) -> float:
        return q * scale

    def mistakes(self, q: TensorType, scale: TensorType, *offset: TensorType) -> Iterator[Mistake]:
        yield from _step_mistakes(self, scale, bool(offset))
        if offset:
            says = "the offset subtracted in int8, which wraps around"
            yield Mistake("saturation", says, lambda torch, q, scale, offset: (q - offset) * scale, rare=True)

    def divisions(self, *types: TensorType) -> Iterable[Division]:
        return elementwise(*types)
