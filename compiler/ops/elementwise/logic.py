"""Comparisons, and the ops on their results."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from ...dtypes import BOOL
from ...values import TensorType, Value
from ..contract.cases import Case, Rejects
from ..contract.checks import broadcast, expect, expect_one_dtype
from ..contract.mistakes import Mistake
from ..contract.op import Builder
from ..contract.roles import Repeats, Role
from ..contract.tensors import Array, Numpy, Tensor, Torch
from .arithmetic import Binary, Elementwise


class Comparison(Binary):
    @property
    def decides(self) -> bool:
        return True

    def close_call(self, torch: Torch, y: Tensor, margins: Sequence[Tensor], a: Tensor, b: Tensor) -> Tensor:
        return y ^ ((a - b).abs() < margins[0] + margins[1])

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        expect_one_dtype(a=a, b=b)
        return TensorType(BOOL, broadcast("b", a.shape, b.shape))

    def mistakes(self, a: TensorType, b: TensorType) -> Iterator[Mistake]:
        yield Mistake("function", "the result inverted", lambda torch, a, b: ~self.compute(torch, a, b))
        if not isinstance(self, Equal | NotEqual):
            says = "true for equal operands too" if isinstance(self, Less | Greater) else "false for equal operands"
            yield Mistake("ties", says, lambda torch, a, b: self.compute(torch, a, b) ^ (a == b), rare=True)


class _OftenEqual(Comparison):
    def roles(self, a: TensorType, b: TensorType) -> Mapping[int, Role]:
        return dict.fromkeys((0, 1), Repeats())


class Equal(_OftenEqual):
    """`a == b`, as bool."""

    name, function = "equal", "equal"

    def compute(self, torch: Torch, a: Tensor, b: Tensor) -> Tensor:
        return a == b


class NotEqual(_OftenEqual):
    """`a != b`, as bool."""

    name, function = "not_equal", "not_equal"
    cases = (Case("[n, 1, 4]", "[3, 1]"), Case("int64[n, 5]", 1))

    def decompose(self, b: Builder, x: Value, y: Value) -> Value:
        return b(LogicalNot(), b(Equal(), x, y))


class Less(Comparison):
    """`a < b`, as bool."""

    name, function = "less", "less"


class Greater(Comparison):
    """`a > b`, as bool."""

    name, function = "greater", "greater"


class LessEqual(_OftenEqual):
    """`a <= b`, as bool."""

    name, function = "less_equal", "less_equal"
    cases = (Case("[n, 1, 4]", "[3, 1]"),)

    def decompose(self, b: Builder, x: Value, y: Value) -> Value:
        if x.dtype.is_float:  # with a NaN, neither this nor its opposite holds
            return b(LogicalOr(), b(Less(), x, y), b(Equal(), x, y))
        return b(LogicalNot(), b(Greater(), x, y))


class GreaterEqual(_OftenEqual):
    """`a >= b`, as bool."""

    name, function = "greater_equal", "greater_equal"
    cases = (Case("[n, 5]", 0.5),)

    def decompose(self, b: Builder, x: Value, y: Value) -> Value:
        return b(LessEqual(), y, x)


def _expect_bool(**operands: TensorType) -> None:
    for name, type in operands.items():
        expect(type.dtype is BOOL, name, f"{name} must be bool, and is {type.dtype}; add a cast")


class Logical(Binary):
    cases: ClassVar[tuple[Case, ...]] = (
        Case("bool[n, 1, 4]", "bool[3, 4]"),
        Rejects("bool[2]", "int64[2]", error="must be bool"),
    )

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        _expect_bool(a=a, b=b)
        return a.with_shape(*broadcast("b", a.shape, b.shape))

    def compute(self, torch: Torch, a: Tensor, b: Tensor) -> Tensor:
        return super().compute(torch, *torch.broadcast_tensors(a, b))  # torch 2.1 warns when it broadcasts `a` itself


class LogicalAnd(Logical):
    """True where both `a` and `b` are true."""

    name = function = "logical_and"


class LogicalOr(Logical):
    """True where at least one of `a` and `b` is true."""

    name = function = "logical_or"


class LogicalXor(Logical):
    """True where exactly one of `a` and `b` is true."""

    name = function = "logical_xor"

    def decompose(self, b: Builder, x: Value, y: Value) -> Value:
        return b(LogicalAnd(), b(LogicalOr(), x, y), b(LogicalNot(), b(LogicalAnd(), x, y)))


class LogicalNot(Elementwise):
    """True where `x` is false."""

    name, operands = "logical_not", ("x",)
    cases = (Case("bool[n, 5]"), Rejects("[2]", error="must be bool"))

    def infer(self, x: TensorType) -> TensorType:
        _expect_bool(x=x)
        return x

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        return ~x

    def fold(self, np: Numpy, x: Array) -> Array:
        return np.logical_not(x)

    def mistakes(self, x: TensorType) -> Iterator[Mistake]:
        yield Mistake("skipped", "logical_not not applied", lambda torch, x: x)
