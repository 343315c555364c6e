"""What every kind of attention does to the products of its queries and keys."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from ..building.module import Tensor
from ..formulas.dtypes import number_like
from ..formulas.formula import Scope
from ..formulas.shapes import Expr, larger


@dataclass(frozen=True)
class Scoring:
    """A query sees its last `window` keys, and `softcap` bounds the scores with a tanh.

    `sinks` holds one more score for each head. It counts in the softmax's total, and has no value.
    """

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None

    @property
    def operands(self) -> list[Tensor]:
        return [self.sinks] if self.sinks else []

    @property
    def settings(self) -> Hashable:
        return self.scale, self.window, self.softcap, bool(self.sinks)

    def capped(self, scope: Scope, score: Expr) -> Expr:
        if self.softcap is None:
            return score
        cap = number_like(self.softcap, score)
        return cap * scope.call("tanh", score / cap)

    def first_key(self, start: Expr, stop: Expr) -> Expr:
        """Of the keys from `start` up to `stop`, the first in the window."""
        return start if self.window is None else larger(start, stop - self.window)
