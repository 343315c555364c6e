"""Merges axes for the kernels of TensorFlow that take only a few."""

from __future__ import annotations

from ... import dims, ops
from ...builder import Builder
from ...ir import Node, Value
from ...passes import node_pass

_MOST_AXES = 5


@node_pass
def within_five_axes(b: Builder, node: Node) -> Value | None:
    """Softmax and pad work along one axis at a time, with the axes before it and those after it as one each."""
    op = node.op
    if not isinstance(op, ops.Softmax | ops.Pad) or (x := node.inputs[0]).rank <= _MOST_AXES:
        return None
    if isinstance(op, ops.Softmax):
        return _along(b, x, op.axis, op.replace(axis=1))
    for axis, pair in enumerate(op.pads):
        x = _along(b, x, axis, op.replace(pads=((0, 0), pair, (0, 0)))) if any(pair) else x
    return x if x is not node.inputs[0] else b(ops.Identity(), x)


def _along(b: Builder, x: Value, axis: int, op: ops.Op) -> Value:
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    result = b(op, b.reshape(x, dims.product(before), x.shape[axis], dims.product(after)))
    return b.reshape(result, *before, result.shape[1], *after)
