"""The steps that the targets share to compute a node in a wider dtype than its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..builder import Builder, Values
from ..dtypes import DType
from ..ir import Node, literal
from .base import Pass, node_pass


def compute_in(b: Builder, node: Node, dtypes: Sequence[DType]) -> Values | None:
    """The node on operands of these dtypes, with each result rounded once. None if the operands have them already."""
    pairs = list(zip(node.inputs, dtypes, strict=True))
    if all(value.dtype is dtype for value, dtype in pairs):
        return None
    operands = [literal(value.data, dtype) if value.is_literal else b.cast(value, dtype) for value, dtype in pairs]
    return [b.cast(new, old.dtype) for new, old in zip(b.apply(node.op, *operands), node.outputs, strict=True)]


def widen_for_numbers(has_kernel: Callable[[Node], bool]) -> Pass:
    """A pass that computes in float32 each node with a number that half precision does not hold.

    It leaves those that the target has a kernel for.
    """

    @node_pass
    def widen_for_numbers(b: Builder, node: Node) -> Values | None:
        if not any(value.is_wide_number for value in node.inputs) or has_kernel(node):
            return None
        return compute_in(b, node, [value.dtype.wide for value in node.inputs])

    return widen_for_numbers
