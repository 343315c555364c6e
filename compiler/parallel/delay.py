"""Moves an all-reduce behind a node that makes its operand smaller."""

from __future__ import annotations

from ..builder import Builder
from ..ir import Node, Value
from ..passes.fuse import Flow, flow_pass
from .ops import AllReduce


@flow_pass
def delay_all_reduce(b: Builder, node: Node, flow: Flow) -> Value | None:
    """Each rank takes the weighted sum of its own partial sums, so the ranks exchange one row for each token."""
    if node.op.takes_partial_sums and (total := flow.feeder(node, node.inputs[0], AllReduce)):
        return b(AllReduce(), b(node.op, *total.inputs, *node.inputs[1:]))
    return None
