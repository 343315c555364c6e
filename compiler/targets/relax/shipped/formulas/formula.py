"""Tensors as a kernel reads them, and the formulas that define those not yet in memory."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Literal, Protocol

from .shapes import Expr, Index, Shape


class Scope(Protocol):
    """What a formula is evaluated in: a CPU loop nest or a GPU compute stage."""

    def read(self, tensor: Operand, index: Index) -> Expr:
        """One element, in the tensor's compute type."""

    def let(self, value: Expr) -> Expr:
        """The same value, computed once however often it is used."""

    def choose(self, condition: Expr, then: Callable[[], Expr], otherwise: Callable[[], Expr]) -> Expr:
        """One of two values; the other is not evaluated, so it may be out of bounds."""

    def require(self, condition: Expr, message: str) -> None:
        """Fail the call with a ValueError unless the condition holds, on a device that can."""

    def rounded(self, value: Expr, dtype: str) -> Expr:
        """The value after a round trip through a stored type."""

    def call(self, function: str, *arguments: Expr) -> Expr:
        """A function of C's maths library, by its name there, or `normal_cdf`."""


@dataclass(frozen=True)
class Reduction:
    """A sum, maximum or minimum of `term(scope, index, step)` over every `step` within `extents`.

    `contiguous` says that memory runs along the last extent, and not along the last axis of the result.
    """

    kind: Literal["sum", "max", "min"]
    dtype: str
    extents: Shape
    term: Callable[[Scope, Index, Index], Expr]
    contiguous: bool
    finish: Callable[[Scope, Index, Expr], Expr] = lambda scope, index, total: total


@dataclass(frozen=True)
class Formula:
    """How to compute any element of a tensor. `settings` holds all that `definition` depends on but the operands."""

    name: str
    operands: tuple[Operand, ...]
    definition: Callable[[Scope, Index], Expr] | Reduction
    settings: Hashable = ()
    memory_axis: int | None = None
    """The axis along which the elements that it reads are consecutive, where that is not the last."""


@dataclass(eq=False)
class Operand:
    """All that a kernel knows of a tensor.

    While it has a `formula` it takes no memory: the kernels that read it compute its elements on the spot, which
    is how elementwise ops and data movement fuse. `Module.store` gives it memory.
    """

    shape: Shape
    dtype: str
    formula: Formula | None = None
    is_constant: bool = False
    """It depends on weights alone, so it is computed once, when they are bound."""
    is_state: bool = False
    """Its memory is overwritten in place, so nothing may put off reading it."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def memory_axis(self) -> int:
        """The axis along which it is quickest to read."""
        axis = self.formula.memory_axis if self.formula else None
        return self.rank - 1 if axis is None else axis

    @property
    def cost(self) -> int:
        """The number of formulas that reading one element evaluates."""
        return 1 + sum(operand.cost for operand in self.formula.operands) if self.formula else 0
