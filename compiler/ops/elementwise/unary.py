"""Functions of one element: signs, roots, exponentials and the plain activations."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import ClassVar

from ...dtypes import BOOL
from ...values import TensorType, Value
from ..contract.cases import Case, Rejects
from ..contract.checks import expect, expect_float
from ..contract.mistakes import Mistake
from ..contract.op import Builder
from ..contract.roles import POSITIVE, Role
from ..contract.tensors import Array, Noise, Numpy, Tensor, Torch
from .arithmetic import Div, Elementwise, Maximum

Lookalikes = Mapping[str, Callable[[Torch, Tensor], Tensor]]


class Unary(Elementwise):
    """An op that torch has under the same name."""

    operands: ClassVar[tuple[str, ...]] = ("x",)
    gain: ClassVar[float] = 1.0
    """The RMS of the result where that of x is 1."""
    lookalikes: ClassVar[Lookalikes] = {}
    """The functions that ports put in its place."""

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        return getattr(torch, self.name)(x)

    def magnitude(self, x: float) -> float:
        return self.gain * x

    def mistakes(self, x: TensorType) -> Iterator[Mistake]:
        yield Mistake("skipped", f"{self.name} not applied", lambda torch, x: x)
        for says, function in self.lookalikes.items() if x.dtype.is_float else ():
            yield Mistake("function", says, function)


class _Signed(Unary):
    exact = True
    cases = (Case("[n, 5]"), Case("[]"), Case("int64[n]"), Rejects("bool[2]", error="must not be bool"))

    def infer(self, x: TensorType) -> TensorType:
        expect(x.dtype is not BOOL, "x", "x must not be bool; add a cast")
        return x


class Neg(_Signed):
    """`-x`."""

    name = "neg"

    def fold(self, np: Numpy, x: Array) -> Array:
        return -x


class Abs(_Signed):
    """`|x|`."""

    name, piecewise_gradient = "abs", True

    def fold(self, np: Numpy, x: Array) -> Array:
        return np.abs(x)


class Relu(_Signed):
    """`max(x, 0)`."""

    name, gain, piecewise_gradient = "relu", 0.7, True
    lookalikes: ClassVar[Lookalikes] = {"leaky ReLU": lambda torch, x: torch.nn.functional.leaky_relu(x)}

    def decompose(self, b: Builder, x: Value) -> Value:
        return b(Maximum(), x, 0)


class Smooth(Unary):
    """A function that kernels approximate to a few steps of float32, relatively or, near its zeros, absolutely."""

    absolute: ClassVar[float] = 0.0
    cases: ClassVar[tuple[Case, ...]] = (
        Case("[n, 37]"),
        Case("[2, 1, n, 3]"),
        Case("[]"),
        Rejects("int32[2]", error="must be a float"),
    )

    def infer(self, x: TensorType) -> TensorType:
        expect_float(x=x)
        return x

    def kernel_error(self, torch: Torch, noise: Noise, y: Tensor, x: Tensor) -> Tensor:
        return self._own_error(noise, y, x) + self._of_operand(torch, noise, y, x)

    def _own_error(self, noise: Noise, y: Tensor, x: Tensor) -> Tensor:
        return (3 * y.abs() + self.absolute) * noise.step

    def _of_operand(self, torch: Torch, noise: Noise, y: Tensor, x: Tensor) -> Tensor | float:
        """Where the function is steep and its result small, an operand that was not yet rounded shows."""
        if noise.operand <= noise.step:
            return 0.0
        moved = (self.compute(torch, x * (1 + noise.operand)) - y).abs_().nan_to_num_(0, 0, 0)
        return (moved.clamp_(max=noise.operand) - y.abs() * (1.5 * noise.operand)).clamp_(min=0)

    def fold(self, np: Numpy, x: Array) -> Array | None:
        return getattr(np, self.name)(x)


class _OfPositive(Smooth):
    def roles(self, x: TensorType) -> Mapping[int, Role]:
        return {0: POSITIVE}

    def magnitude(self, x: float) -> float:
        return 1.0


class _Bounded(Smooth):
    absolute = 2.0

    def magnitude(self, x: float) -> float:
        return min(x, 0.7)


class Exp(Smooth):
    """`e ** x`."""

    name, gain = "exp", 2.7
    lookalikes: ClassVar[Lookalikes] = {"2 ** x": lambda torch, x: x.exp2()}

    def _own_error(self, noise: Noise, y: Tensor, x: Tensor) -> Tensor:
        return y * (3 + x.abs()) * noise.step


class Log(_OfPositive):
    """The natural logarithm."""

    name, absolute = "log", 1.0
    lookalikes: ClassVar[Lookalikes] = {"the logarithm to base 2": lambda torch, x: x.log2()}


class Sqrt(_OfPositive):
    """The square root."""

    name = "sqrt"


class Rsqrt(_OfPositive):
    """`1 / sqrt(x)`."""

    name = "rsqrt"
    lookalikes: ClassVar[Lookalikes] = {"sqrt, without the reciprocal": lambda torch, x: x.sqrt()}

    def fold(self, np: Numpy, x: Array) -> Array:
        return 1 / np.sqrt(x)

    def decompose(self, b: Builder, x: Value) -> Value:
        return b.cast(b(Div(), 1, b(Sqrt(), b.widen(x))), x.dtype)


class Sin(_Bounded):
    """The sine."""

    name = "sin"
    lookalikes: ClassVar[Lookalikes] = {"cos in place of sin": lambda torch, x: x.cos()}


class Cos(_Bounded):
    """The cosine."""

    name = "cos"
    lookalikes: ClassVar[Lookalikes] = {"sin in place of cos": lambda torch, x: x.sin()}


class Tanh(_Bounded):
    """The hyperbolic tangent."""

    name = "tanh"


class Erf(_Bounded):
    """The error function."""

    name = "erf"

    def fold(self, np: Numpy, x: Array) -> Array:
        return np.vectorize(math.erf, otypes=["float64"])(x)


class Sigmoid(_Bounded):
    """`1 / (1 + exp(-x))`."""

    name = "sigmoid"
    lookalikes: ClassVar[Lookalikes] = {"hard sigmoid": lambda torch, x: torch.nn.functional.hardsigmoid(x)}

    def fold(self, np: Numpy, x: Array) -> Array:
        return 1 / (1 + np.exp(-x))
