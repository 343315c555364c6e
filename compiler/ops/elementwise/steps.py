"""Functions that jump: rounding to whole numbers, the sign and the remainder."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, ClassVar, Literal

from ...dtypes import BOOL
from ...values import TensorType, Value, literal
from ..contract.attributes import Word
from ..contract.cases import Case, Rejects
from ..contract.checks import expect, expect_float
from ..contract.mistakes import Mistake
from ..contract.op import Builder
from ..contract.roles import POSITIVE, Role
from ..contract.tensors import Array, Numpy, Tensor, Torch
from .arithmetic import Add, Binary, Div, Mul, Sub, Where
from .logic import Equal, Greater, Less, LogicalAnd, LogicalOr, LogicalXor, NotEqual
from .unary import Lookalikes, Neg, Unary


class Step(Unary):
    exact = True
    cases: ClassVar[tuple[Case, ...]] = (Case("[n, 37]"), Rejects("int32[2]", error="must be a float"))

    @property
    def decides(self) -> bool:
        return True

    def infer(self, x: TensorType) -> TensorType:
        expect_float(x=x)
        return x

    def close_call(self, torch: Torch, y: Tensor, margins: Sequence[Tensor], x: Tensor) -> Tensor:
        above, below = (self.compute(torch, x + sign * margins[0]) for sign in (1, -1))
        return torch.where(above != y, above, below)

    def fold(self, np: Numpy, x: Array) -> Array:
        return getattr(np, self.name)(x)


class Floor(Step):
    """`x` rounded down to a whole number."""

    name = "floor"
    lookalikes: ClassVar[Lookalikes] = {"rounded toward zero": lambda torch, x: x.trunc()}


class Ceil(Step):
    """`x` rounded up to a whole number."""

    name = "ceil"
    lookalikes: ClassVar[Lookalikes] = {"rounded down": lambda torch, x: x.floor()}

    def decompose(self, b: Builder, x: Value) -> Value:
        return b(Neg(), b(Floor(), b(Neg(), x)))


class Round(Step):
    """`x` rounded to the nearest whole number. A tie rounds to the even number."""

    name = "round"

    def decompose(self, b: Builder, x: Value) -> Value:
        below = b(Floor(), x)
        rest, half = b(Sub(), x, below), b(Mul(), below, 0.5)
        tie_goes_up = b(LogicalAnd(), b(Equal(), rest, 0.5), b(Less(), b(Floor(), half), half))
        return b(Where(), b(LogicalOr(), b(Greater(), rest, 0.5), tie_goes_up), b(Ceil(), x), below)

    def mistakes(self, x: TensorType) -> Iterator[Mistake]:
        yield from super().mistakes(x)
        yield Mistake("ties", "a half rounded away from zero", lambda _, x: (x + x.sign() / 2).trunc(), rare=True)


class Sign(Step):
    """1 where `x` is positive, -1 where `x` is negative, and 0 where `x` is zero or NaN."""

    name = "sign"
    cases = (Case("[n, 5]"), Rejects("bool[2]", error="must not be bool"))

    def infer(self, x: TensorType) -> TensorType:
        expect(x.dtype is not BOOL, "x", "x must not be bool; add a cast")
        return x

    def decompose(self, b: Builder, x: Value) -> Value:
        return b(Sub(), b.cast(b(Greater(), x, 0), x.dtype), b.cast(b(Less(), x, 0), x.dtype))

    def fold(self, np: Numpy, x: Array) -> Array:
        return (x > 0).astype(x.dtype) - (x < 0)

    def magnitude(self, x: float) -> float:
        return 1.0


class Mod(Binary):
    """The remainder of `div` with the same `rounding`. It has the sign of `b` with `floor`, and of `a` with `trunc`."""

    name = "mod"
    rounding: Annotated[Literal["floor", "trunc"], Word] = "floor"
    cases = (Case("[n, 5]", "[5]"), Case("[n, 5]", -0.3, rounding="trunc"), Case("int64[n, 5]", -3))

    @property
    def decides(self) -> bool:
        return True

    def compute(self, torch: Torch, a: Tensor, b: Tensor) -> Tensor:
        expect(b.is_floating_point() or b.all(), "b", "an integer is divided by zero")
        return torch.remainder(a, b) if self.rounding == "floor" else torch.fmod(a, b)

    def close_call(self, torch: Torch, y: Tensor, margins: Sequence[Tensor], a: Tensor, b: Tensor) -> Tensor:
        margin = margins[0] + margins[1] * (a / b).abs()
        above, below = (self.compute(torch, a + sign * margin, b) for sign in (1, -1))
        jumped_up, jumped_down = ((other - y).abs() > b.abs() / 2 for other in (above, below))
        return torch.where(jumped_up, above, torch.where(jumped_down, below, y))

    def fold(self, np: Numpy, a: Array, b: Array) -> Array:
        expect(b.dtype.kind == "f" or b.all(), "b", "an integer is divided by zero")
        return np.mod(a, b) if self.rounding == "floor" else np.fmod(a, b)

    def decompose(self, b: Builder, x: Value, y: Value) -> Value | None:
        """A float's remainder by truncation is exact, which no other op can give."""
        if x.dtype.is_integer:
            return b(Sub(), x, b(Mul(), b(Div(rounding=self.rounding), x, y), y))
        if self.rounding == "trunc":
            return None
        rest = b(Mod(rounding="trunc"), x, y)
        negative = literal(y.data < 0, BOOL) if y.is_literal else b(Less(), y, 0)
        wraps = b(LogicalAnd(), b(NotEqual(), rest, 0), b(LogicalXor(), b(Less(), rest, 0), negative))
        return b(Where(), wraps, b(Add(), rest, y), rest)

    def roles(self, a: TensorType, b: TensorType) -> Mapping[int, Role]:
        return {1: POSITIVE}

    def magnitude(self, a: float, b: float) -> float:
        return min(a, b)

    def mistakes(self, a: TensorType, b: TensorType) -> Iterator[Mistake]:
        other = "trunc" if self.rounding == "floor" else "floor"
        yield from super().mistakes(a, b)
        yield self.with_attributes("rounding", f"rounding by {other} instead of {self.rounding}", rounding=other)
