"""Functions that a spec lacks, spelled so that results near 0 keep their digits. `emit` adds one node."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

from ... import ops

Operand = TypeVar("Operand")


def log1p(emit: Callable[..., Operand], x: Operand) -> Operand:
    """The quotient makes up for what was lost in `1 + x`."""
    total = emit(ops.Add(), x, 1)
    kept = emit(ops.Sub(), total, 1)
    corrected = emit(ops.Mul(), emit(ops.Log(), total), emit(ops.Div(), x, kept))
    as_it_is = emit(ops.LogicalOr(), emit(ops.Equal(), kept, 0), emit(ops.Equal(), kept, math.inf))
    return emit(ops.Where(), as_it_is, x, corrected)


def expm1(emit: Callable[..., Operand], x: Operand) -> Operand:
    return emit(ops.Mul(), emit(ops.Tanh(), emit(ops.Div(), x, 2)), emit(ops.Add(), emit(ops.Exp(), x), 1))
