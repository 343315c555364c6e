"""Activations that are made of other ops."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from ...values import TensorType, Value
from ..contract.attributes import Finite, Word
from ..contract.cases import Case, Rejects
from ..contract.mistakes import Mistake
from ..contract.op import Builder
from ..contract.tensors import Array, Noise, Numpy, Tensor, Torch
from .arithmetic import Add, Clip, Div, Minimum, Mul, Sub, Where
from .logic import Greater
from .unary import Erf, Exp, Log, Lookalikes, Sigmoid, Smooth, Tanh

_SOFTPLUS_IS_LINEAR = 20


class _Activation(Smooth):
    """One that torch.nn.functional has under the same name. On constants, its decomposition is folded."""

    gain = 0.7
    cases: ClassVar[tuple[Case, ...]] = (Case("[n, 137]"), Rejects("int32[2]", error="must be a float"))

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        return getattr(torch.nn.functional, self.name)(x, *(value for _, value in self))

    def fold(self, np: Numpy, x: Array) -> None:
        return None


class LeakyRelu(_Activation):
    """`x` where it is positive, else `slope * x`."""

    name, piecewise_gradient = "leaky_relu", True
    lookalikes: ClassVar[Lookalikes] = {"plain ReLU": lambda torch, x: x.relu()}
    slope: Finite = 0.01
    fittable_attribute = "slope"
    cases = (Case("[n, 37]", slope=0.3), Rejects("[2]", slope="inf", error="finite"))

    def decompose(self, b: Builder, x: Value) -> Value:
        return b(Where(), b(Greater(), x, 0), x, b.cast(b(Mul(), b.widen(x), self.slope), x.dtype))

    def mistakes(self, x: TensorType) -> Iterator[Mistake]:
        yield from super().mistakes(x)
        for slope in sorted({0.01, 0.2} - {self.slope}):
            yield self.with_attributes("slope", f"slope {slope:g} instead of {self.slope:g}", slope=slope)


class Elu(_Activation):
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""

    name, piecewise_gradient = "elu", True
    lookalikes: ClassVar[Lookalikes] = {"ReLU in place of ELU": lambda torch, x: x.relu()}
    alpha: Finite = 1
    fittable_attribute = "alpha"
    cases = (Case("[n, 37]", alpha=1.3),)

    def _own_error(self, noise: Noise, y: Tensor, x: Tensor) -> Tensor:
        return (3 * y.abs() + (x < 0) * 2 * abs(self.alpha)) * noise.step  # most kernels subtract 1 from a rounded exp

    def decompose(self, b: Builder, x: Value) -> Value:
        below = b(Sub(), b(Exp(), b.widen(b(Minimum(), x, 0))), 1)
        below = below if self.alpha == 1 else b(Mul(), below, self.alpha)
        return b(Where(), b(Greater(), x, 0), x, b.cast(below, x.dtype))


class Softplus(_Activation):
    """`log(1 + exp(x))`. Where `x` is above 20, the result is `x`."""

    name, absolute = "softplus", 1.0
    lookalikes: ClassVar[Lookalikes] = {"ReLU in place of softplus": lambda torch, x: x.relu()}

    def decompose(self, b: Builder, x: Value) -> Value:
        curved = b(Log(), b(Add(), b(Exp(), b.widen(b(Minimum(), x, _SOFTPLUS_IS_LINEAR))), 1))
        return b(Where(), b(Greater(), x, _SOFTPLUS_IS_LINEAR), x, b.cast(curved, x.dtype))


class Hardsigmoid(_Activation):
    """`x / 6 + 1 / 2`, clamped to the range from 0 to 1."""

    name, absolute, piecewise_gradient = "hardsigmoid", 1.0, True
    lookalikes: ClassVar[Lookalikes] = {
        "a slope of 0.2, as in ONNX": lambda torch, x: (x * 0.2 + 0.5).clamp(0, 1),
        "sigmoid in place of hard sigmoid": lambda torch, x: x.sigmoid(),
    }

    def decompose(self, b: Builder, x: Value) -> Value:
        return b.cast(b(Div(), b(Add(), b.widen(b(Clip(min=-3, max=3), x)), 3), 6), x.dtype)

    def magnitude(self, x: float) -> float:
        return 0.55


class _Gated(_Activation):
    """`x` times a gate from 0 to 1. Some kernels round the gate."""

    gain = 0.6
    cases: ClassVar[tuple[Case, ...]] = Smooth.cases

    def _own_error(self, noise: Noise, y: Tensor, x: Tensor) -> Tensor:
        return y.abs() * noise.store + x.abs() * (2 * noise.step)


class Silu(_Gated):
    """`x * sigmoid(x)`."""

    name = "silu"
    lookalikes: ClassVar[Lookalikes] = {
        "GELU in place of SiLU": lambda torch, x: torch.nn.functional.gelu(x),
        "sigmoid, without the factor x": lambda torch, x: x.sigmoid(),
        "hard swish": lambda torch, x: torch.nn.functional.hardswish(x),
    }

    def decompose(self, b: Builder, x: Value) -> Value:
        wide = b.widen(x)
        return b.cast(b(Mul(), wide, b(Sigmoid(), wide)), x.dtype)


class Gelu(_Gated):
    """`x` times the standard normal CDF of `x`. `approximate: tanh` selects the tanh approximation."""

    name = "gelu"
    lookalikes: ClassVar[Lookalikes] = {
        "quick GELU, x * sigmoid(1.702 x)": lambda torch, x: x * (1.702 * x).sigmoid(),
        "SiLU in place of GELU": lambda torch, x: torch.nn.functional.silu(x),
    }
    approximate: Annotated[Literal["none", "tanh"], Word] = "none"
    cases = (Case("[n, 37]"), Case("[n, 37]", approximate="tanh"), Rejects("[2]", approximate="tan", error="'tanh'"))

    def compute(self, torch: Torch, x: Tensor) -> Tensor:
        return torch.nn.functional.gelu(x, approximate=self.approximate)

    def _own_error(self, noise: Noise, y: Tensor, x: Tensor) -> Tensor:
        # Some kernels round erf or tanh, and then add 1 to it.
        return super()._own_error(noise, y, x) + (x.clamp(max=0) * (-0.35 * noise.store)).minimum(y.abs())

    def decompose(self, b: Builder, x: Value) -> Value:
        wide = b.widen(x)
        if self.approximate == "none":
            gate = b(Erf(), b(Mul(), wide, math.sqrt(0.5)))
        else:
            cubic = b(Mul(), wide, b(Add(), b(Mul(), b(Mul(), wide, wide), 0.044715), 1))
            gate = b(Tanh(), b(Mul(), cubic, math.sqrt(2 / math.pi)))
        return b.cast(b(Mul(), b(Mul(), wide, 0.5), b(Add(), gate, 1)), x.dtype)

    def mistakes(self, x: TensorType) -> Iterator[Mistake]:
        says, other = ("tanh GELU", "tanh") if self.approximate == "none" else ("exact GELU, with erf", "none")
        yield from (self.with_attributes("function", says, approximate=other), *super().mistakes(x))


class Hardswish(_Gated):
    """`x * hardsigmoid(x)`."""

    name, piecewise_gradient, cases = "hardswish", True, _Activation.cases
    lookalikes: ClassVar[Lookalikes] = {"SiLU in place of hard swish": lambda torch, x: torch.nn.functional.silu(x)}

    def decompose(self, b: Builder, x: Value) -> Value:
        wide = b.widen(x)
        return b.cast(b(Mul(), wide, b(Hardsigmoid(), wide)), x.dtype)
