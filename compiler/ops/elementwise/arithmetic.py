"""Arithmetic, selection and casts, with broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, ClassVar, Literal

from ...dtypes import BOOL, DType, Scalar
from ...values import TensorType, Value, literal
from ..contract.attributes import Dtype, Number, Word
from ..contract.cases import Case, Rejects
from ..contract.checks import broadcast, expect, expect_one_dtype
from ..contract.division import Division, elementwise
from ..contract.mistakes import Mistake
from ..contract.op import Builder, Op
from ..contract.roles import POSITIVE, Role
from ..contract.tensors import Array, Noise, Numpy, Tensor, Torch


class Elementwise(Op):
    takes_numbers = True

    def divisions(self, *types: TensorType) -> Iterable[Division]:
        return elementwise(*types)


class Binary(Elementwise):
    """An op that torch and numpy both have, under the name `function`."""

    operands = ("a", "b")
    function: ClassVar[str]
    cases: ClassVar[tuple[Case, ...]] = (
        Case("[n, 5]", "[n, 5]"),
        Case("[n, 1, 4]", "[3, 1]"),
        Case("[n, 5]", 1.5),
        Case(2, "[n, 5]"),
        Case("[]", "[]"),
        Case("int64[n, 3]", "int64[3]"),
        Case("int32[n]", 3),
        Rejects("[n, 5]", "[4]", error="do not broadcast"),
        Rejects("float16[2]", "float32[2]", error="add a cast"),
        Rejects("int32[2]", 0.5, error="not an int32"),
    )
    scales: ClassVar[bool] = False
    """Beside half precision, a number stays a float32, as it does in torch. For other ops torch rounds it first."""

    def number(self, number: Scalar, dtype: DType) -> Value:
        too_large = dtype.is_half and dtype.overflows(number)
        if too_large and self.exact:  # the result is an operand, so it is the same whichever is rounded
            return literal(math.inf if number > 0 else -math.inf, dtype)
        return literal(number, dtype, wide=self.scales or too_large)

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        expect_one_dtype(a=a, b=b)
        expect(a.dtype is not BOOL, "a", "there is no arithmetic on bool; add a cast, or use where")
        return a.with_shape(*broadcast("b", a.shape, b.shape))

    def compute(self, torch: Torch, a: Tensor, b: Tensor) -> Tensor:
        return getattr(torch, self.function)(a, b)

    def fold(self, np: Numpy, a: Array, b: Array) -> Array:
        return getattr(np, self.function)(a, b)

    def magnitude(self, a: float, b: float) -> float:
        return max(a, b)

    def mistakes(self, a: TensorType, b: TensorType) -> Iterator[Mistake]:
        def without(position: int, word: str) -> Mistake:
            return Mistake(
                "operands",
                f"the {word} operand left out",
                lambda torch, a, b: torch.broadcast_tensors(a, b)[1 - position],
                drops=position if isinstance(self, Add) else None,
            )

        yield from (without(1, "second"), without(0, "first"))
        if isinstance(self, Sub | Div | Pow) and a.dtype.is_float:
            yield self.with_operands("operands", "the operands swapped", lambda a, b: (b, a))


class _Additive(Binary):
    def kernel_error(self, torch: Torch, noise: Noise, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
        # A fused kernel adds an operand that it has not rounded yet, which shows where the two cancel.
        return torch.maximum(a.abs(), b.abs()) * (0.7 * noise.operand)

    def magnitude(self, a: float, b: float) -> float:
        return math.hypot(a, b)


class Add(_Additive):
    """`a + b`."""

    name, function = "add", "add"


class Sub(_Additive):
    """`a - b`."""

    name, function = "sub", "subtract"


class Mul(Binary):
    """`a * b`."""

    name, function, scales = "mul", "multiply", True

    def magnitude(self, a: float, b: float) -> float:
        return a * b


class Div(Binary):
    """`a / b`. With `rounding`, `floor` rounds down and `trunc` rounds toward zero. Integers need one of the two."""

    name, scales = "div", True
    rounding: Annotated[Literal["none", "floor", "trunc"], Word] = "none"
    cases = (
        Case("[n, 5]", "[5]"),
        Case("[n, 5]", 3),
        Case(1, "[n, 5]"),
        Case("[n, 5]", "[5]", rounding="floor"),
        Case("[n, 5]", "[5]", rounding="trunc"),
        Case("int64[n, 5]", -3, rounding="floor"),
        Case("int32[n, 5]", "int32[5]", rounding="trunc"),
        Rejects("int64[2]", "int64[2]", error="floor or trunc"),
    )

    @property
    def decides(self) -> bool:
        return self.rounding != "none"

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        result = super().infer(a, b)
        expect(a.dtype.is_float or self.decides, "a", "to divide integers, set rounding to floor or trunc")
        return result

    def compute(self, torch: Torch, a: Tensor, b: Tensor) -> Tensor:
        expect(b.is_floating_point() or b.all(), "b", "an integer is divided by zero")
        return torch.div(a, b, rounding_mode=self.rounding if self.decides else None)

    def kernel_error(self, torch: Torch, noise: Noise, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
        if not self.decides:
            return y.abs() * (2 * noise.step)  # times a rounded reciprocal
        quotient = a / b  # just under a whole number, it may round up to it before the floor is taken
        gap = (quotient - quotient.round()).abs()
        return ((a.fmod(b) != 0) & (gap < 5 * noise.step * quotient.abs())).to(y.dtype)

    def close_call(self, torch: Torch, y: Tensor, margins: Sequence[Tensor], a: Tensor, b: Tensor) -> Tensor:
        margin = margins[0] + margins[1] * (a / b).abs()
        above, below = (self.compute(torch, a + sign * margin, b) for sign in (1, -1))
        return torch.where(above != y, above, below)

    def fold(self, np: Numpy, a: Array, b: Array) -> Array:
        expect(b.dtype.kind == "f" or b.all(), "b", "an integer is divided by zero")
        if self.rounding == "trunc":
            return np.trunc(a / b) if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b
        return a // b if self.decides else a / b

    def roles(self, a: TensorType, b: TensorType) -> Mapping[int, Role]:
        return {1: POSITIVE}

    def magnitude(self, a: float, b: float) -> float:
        return a / b if b else a

    def mistakes(self, a: TensorType, b: TensorType) -> Iterator[Mistake]:
        yield from super().mistakes(a, b)
        if self.decides:
            other = "trunc" if self.rounding == "floor" else "floor"
            yield self.with_attributes("rounding", f"rounding by {other} instead of {self.rounding}", rounding=other)


class Pow(Binary):
    """`a ** b`."""

    name = "pow"
    cases = (Case("[n, 5]", 2), Case("[n, 5]", -0.5), Case("[n, 5]", "[5]"), Case(2, "[n]"), Case("int64[n]", 3))

    def compute(self, torch: Torch, a: Tensor, b: Tensor) -> Tensor:
        expect(b.is_floating_point() or (b >= 0).all(), "b", "an integer is raised to a negative power")
        return torch.pow(a, b)

    def kernel_error(self, torch: Torch, noise: Noise, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return y.abs() * (3 + (b * a.abs().log()).abs().nan_to_num(0, 0)) * noise.step

    def fold(self, np: Numpy, a: Array, b: Array) -> Array:
        expect(b.dtype.kind == "f" or (b >= 0).all(), "b", "an integer is raised to a negative power")
        return np.power(a, b)

    def roles(self, a: TensorType, b: TensorType) -> Mapping[int, Role]:
        return {0: POSITIVE} if a.dtype.is_float else {1: POSITIVE}


class Maximum(Binary):
    """The larger of `a` and `b`."""

    name, function, exact, piecewise_gradient = "maximum", "maximum", True, True

    def first_wins_ties(self) -> Callable[..., Tensor]:
        return lambda torch, a, b: torch.where(a >= b, a, b)


class Minimum(Binary):
    """The smaller of `a` and `b`."""

    name, function, exact, piecewise_gradient = "minimum", "minimum", True, True

    def first_wins_ties(self) -> Callable[..., Tensor]:
        return lambda torch, a, b: torch.where(a <= b, a, b)


class Where(Elementwise):
    """`a` where `cond` is true, else `b`."""

    name, operands, exact, piecewise_gradient = "where", ("cond", "a", "b"), True, True
    cases = (
        Case("bool[n, 4]", "[n, 4]", "[n, 4]"),
        Case("bool[n, 1]", "[4]", "[1]"),
        Case("bool[n, 4]", "[n, 4]", -math.inf),
        Case("bool[n]", 1, 0),
        Case("bool[n]", "int32[n]", 7),
        Rejects("[2]", "[2]", "[2]", error="must be bool"),
    )

    def infer(self, cond: TensorType, a: TensorType, b: TensorType) -> TensorType:
        expect(cond.dtype is BOOL, "cond", f"cond must be bool, and is {cond.dtype}")
        expect_one_dtype(a=a, b=b)
        return a.with_shape(*broadcast("b", cond.shape, a.shape, b.shape))

    def compute(self, torch: Torch, cond: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return torch.where(cond, a, b)

    def fold(self, np: Numpy, cond: Array, a: Array, b: Array) -> Array:
        return np.where(cond, a, b)

    def magnitude(self, cond: float, a: float, b: float) -> float:
        return a if 0 < a < 100 else b

    def mistakes(self, *_: TensorType) -> Iterator[Mistake]:
        yield self.with_operands("operands", "the two branches swapped", lambda cond, a, b: (cond, b, a))


class Clip(Elementwise):
    """`x` clamped to the range from `min` to `max`. Each bound is optional."""

    name, operands, exact, piecewise_gradient = "clip", ("x",), True, True
    min: Number | None = None
    max: Number | None = None
    cases = (
        Case("[n, 5]", min=-0.3, max=0.7),
        Case("[n, 5]", max=0),
        Case("[n]", min=0.1, max="inf"),
        Case("int64[n]", min=-2, max=3),
        Rejects("[2]", error="needs min, max or both"),
    )

    def resolve(self, x: TensorType) -> Op:
        expect(x.dtype is not BOOL, "x", "x must not be bool")
        expect(self.min is not None or self.max is not None, "x", "clip needs min, max or both")
        low = None if self.min is None or self.min < -x.dtype.largest - 1 else x.dtype.round(self.min)
        high = None if self.max is None or self.max > x.dtype.largest else x.dtype.round(self.max)
        if low is None and high is None:
            low = -math.inf if x.dtype.is_float else int(-x.dtype.largest - 1)
        return self.replace(min=low, max=high)

    def infer(self, x: TensorType) -> TensorType:
        return x

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        return torch.clamp(x, self.min, self.max)

    def fold(self, np: Numpy, x: Array) -> Array:
        return np.clip(x, self.min, self.max)

    def decompose(self, b: Builder, x: Value) -> Value:
        raised = x if self.min is None else b(Maximum(), x, self.min)
        return raised if self.max is None else b(Minimum(), raised, self.max)

    def mistakes(self, x: TensorType) -> Iterator[Mistake]:
        yield Mistake("skipped", "clip not applied", lambda torch, x: x)


class Cast(Elementwise):
    """Converts `x` to the dtype `to`. A float that becomes an integer is rounded toward zero."""

    name, operands, view = "cast", ("x",), True
    to: Dtype
    cases = (
        Case("[n, 5]", to="float32"),
        Case("float32[n, 5]", to="default"),
        Case("float16[n]", to="bfloat16"),
        Case("[n, 5]", to="int32"),
        Case("int64[n]", to="default"),
        Case("int64[n]", to="int32"),
        Case("bool[n]", to="default"),
        Case("int32[n]", to="bool"),
        Rejects("[2]", to="flaot16", error="did you mean 'float16'"),
    )

    @property
    def hint(self) -> str:
        return self.to.value

    @property
    def decides(self) -> bool:
        return not self.to.is_float

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.to, x.shape)

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        if self.to.is_float:
            return x if x.is_floating_point() else x.double()
        return x.to(getattr(torch, self.to.value))

    def close_call(self, torch: Torch, y: Tensor, margins: Sequence[Tensor], x: Tensor) -> Tensor:
        if self.to is BOOL:
            return y ^ (x.abs() < margins[0])
        above, below = (self.compute(torch, x + sign * margins[0]) for sign in (1, -1))
        return torch.where(above != y, above, below)

    def fold(self, np: Numpy, x: Array) -> Array:
        return x.astype("float64" if self.to.is_float else self.to.value)

    def moves_axis(self, axis: int) -> int:
        return axis

    def carried(self, output: int, count: int) -> Iterable[int]:
        return (0,)

    def mistakes(self, x: TensorType) -> Iterator[Mistake]:
        if x.dtype.is_float and self.to.is_integer:
            yield self.with_operands("rounding", "rounded to the nearest, not toward zero", lambda x: (x.round(),))
            yield self.with_operands("rounding", "rounded down, not toward zero", lambda x: (x.floor(),))
