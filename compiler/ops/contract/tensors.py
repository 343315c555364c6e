"""The types that an op's methods compute with.

The compiler imports no framework. The golden hands in torch, and the constant folder hands in numpy.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

from ...dtypes import DType

if TYPE_CHECKING:
    from torch import Tensor as Tensor
else:
    Tensor = Any

Array: TypeAlias = Any
Torch: TypeAlias = ModuleType
Numpy: TypeAlias = ModuleType

Outputs: TypeAlias = tuple[Tensor, ...]

T = TypeVar("T")
PerOutput: TypeAlias = T | tuple[T, ...]
"""A tuple with one entry for each output, or a single item that stands for every output."""

ROUNDING = 0.43
"""The RMS relative error of one rounding, in units of the largest."""


def per_output(given: PerOutput[T], count: int) -> tuple[T, ...]:
    """What a method of an op gave, with one entry for each of `count` outputs."""
    entries = given if type(given) is tuple else (given,) * count
    assert len(entries) == count, f"{len(entries)} entries for {count} outputs"
    return entries  # type: ignore[return-value]


def as_argument(entries: list[T]) -> PerOutput[T]:
    """One entry for each output, as a method of an op takes them."""
    return entries[0] if len(entries) == 1 else tuple(entries)


@dataclass(frozen=True)
class Noise:
    """The RMS relative errors that an honest kernel may have."""

    store: float
    """One rounding to the stored dtype."""
    step: float
    """One step of the kernel's arithmetic."""
    operand: float = 0.0
    """The kernel's own copy of an operand: a fused kernel reads a tensor before it is rounded."""
    factor: float = 0.0
    """A factor that is shortened before it is multiplied, as in TF32."""
    smallest: float = 0.0
    """Below this size a stored number loses its digits, or is flushed to zero."""

    @classmethod
    def of(cls, dtype: DType) -> Noise:
        if not dtype.is_float:
            return cls(0.0, 0.0)
        return cls(ROUNDING * dtype.roundoff, ROUNDING * dtype.wide.roundoff, smallest=dtype.smallest_normal)

    def of_sum(self, terms: int) -> float:
        """The relative error of adding that many terms one after another."""
        return float(self.step * (1 + terms / 2) ** 0.5)


class Candidate(NamedTuple):
    """One integer output of a node, as the kernel under test gave it."""

    output: int
    """Its position among the node's outputs."""
    values: Tensor
    margins: list[Tensor]
    """For each operand, how far the kernel's own copy of it may be from the golden's."""


class Leeway(NamedTuple):
    """Which sets of choices a right kernel could make."""

    allows: Callable[[Tensor], Tensor]
    """True for each row of such a tensor of choices that is one of them."""
    rival: Tensor
    """For each row, the allowed set that is least like the golden's."""
    anything: bool = False
    """The margins are so wide that any set is allowed."""


class Accepted(NamedTuple):
    where: Tensor
    """True for each element of a Candidate that a right kernel could have given."""
    anything: bool = False
    """The margins are so wide that any result would be accepted."""
