"""Which work on weights and constants the host does once, at load. The torch target's rules do it."""

from __future__ import annotations

from ... import dims, ops
from ...dtypes import I8
from ...ir import Node
from ...ops.internal import Copy
from ...parallel.ops import AllGather, AllReduce, OwnSlice, Places
from ..torch import rules as torch_rules

_NO_GAIN = (ops.Identity, ops.Reshape, ops.Flatten, OwnSlice)
"""These need no kernel."""
_SMALL = 1 << 20
"""The bytes up to which a result is stored even if it is larger than its operands."""


def has_torch_rule(node: Node) -> bool:
    return type(node.op) in torch_rules.RULES and not torch_rules.beyond_its_rule(node)


def can_run_at_load(node: Node) -> bool:
    """Whether the host can compute the node once, if it holds the operands by then."""
    values = (*node.inputs, *node.outputs)
    return (
        has_torch_rule(node)
        and not isinstance(node.op, Copy | AllGather | AllReduce | Places)
        and not (node.op.free_dims() or any(value.state or dims.symbols(*value.shape) for value in values))
    )


def suits_load(node: Node) -> bool:
    """Whether the host can store the result, that saves a kernel, and it takes little more memory than the operands."""
    if isinstance(node.op, _NO_GAIN) or not can_run_at_load(node):
        return False
    read, written = (sum(value.type.nbytes({}) for value in values) for values in (node.inputs, node.outputs))
    is_packed = any(value.dtype is I8 for value in node.inputs)
    return written <= (read if is_packed else max(read, _SMALL))
