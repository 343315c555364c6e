"""The step that the targets share for a dtype that they have no kernel for."""

from __future__ import annotations

from collections.abc import Sequence

from ..builder import Builder, Values
from ..dtypes import DType
from ..ir import Node, literal


def compute_in(b: Builder, node: Node, dtypes: Sequence[DType]) -> Values | None:
    """The node on operands of these dtypes, with each result rounded once. None if the operands have them already."""
    pairs = list(zip(node.inputs, dtypes, strict=True))
    if all(value.dtype is dtype for value, dtype in pairs):
        return None
    operands = [literal(value.data, dtype) if value.is_literal else b.cast(value, dtype) for value, dtype in pairs]
    return [b.cast(new, old.dtype) for new, old in zip(b.apply(node.op, *operands), node.outputs, strict=True)]
