"""The wrong conventions that ports of an op are known to follow.

The audit plants them to find what a verification cannot see, and a failure is compared with them to name its cause.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Mistake:
    kind: str
    """A word or two that related mistakes share, such as `scale`."""
    says: str
    """What the wrong kernel does, such as `scale 1 instead of 0.088`."""
    compute: Callable[..., Any]
    """In place of the op's `compute`, with the same arguments."""
    rare: bool = False
    """It changes the result only on some data, so an unchanged result does not show that it is harmless."""
    noise: str | None = None
    """It adds roundings to this dtype, which two kernels would not make alike."""
    of_device: bool = False
    """It is a setting of a device, such as TF32, so every node that can make it does."""
    mixes_columns: bool = False
    """A column of the result reads the operands of other columns, so a large matrix cannot be taken in blocks."""
    drops: int | None = None
    """The position of an operand that should have been added, and is left out."""
    following: Callable[..., Any] | None = None
    """In place of the `following` of an op with `choices`, if the mistake changes the other outputs."""


def overflowed(x: Any, dtype: Any) -> Any:
    """`x`, but infinite where the torch dtype cannot hold it."""
    stored = x.to(dtype)
    return x.where(stored.isfinite(), stored.to(x.dtype))
