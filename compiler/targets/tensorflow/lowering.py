"""Rewrites into what TensorFlow's kernels take, and into what leaves it less to do on each call."""

from __future__ import annotations

from ... import dims, ops
from ...builder import Builder
from ...dtypes import F64
from ...ir import Node, Value
from ...ops.elementwise.arithmetic import Binary
from ...ops.internal import MatmulAdd
from ...passes import node_pass
from ...passes.fuse import Flow, flow_pass
from .rules import MOST_AXES


def beyond_its_rule(node: Node) -> bool:
    """What must be in parts before the layout is chosen."""
    dtype = node.outputs[0].dtype
    match node.op:
        case ops.Conv1d() | ops.ConvTranspose2d() | ops.AdaptiveAvgPool2d() | ops.AdaptiveMaxPool2d():
            return True
        case ops.Resize() as op:
            return not op.factors(node.inputs[0].type) and (op.mode != "bilinear" or dtype is F64)
        case ops.Pad() as op:
            return op.mode in ("replicate", "circular")
        case ops.Mod() as op:
            return dtype.is_integer and op.rounding == "trunc"
        case ops.Rope() as op:
            return op.is_partial(*node.inputs)
        case ops.RmsNorm() as op:
            return op.plus_one
        case ops.Elu() as op:
            return op.alpha != 1
        case ops.LeakyRelu() | ops.Softplus():  # the slope is a float32, and the threshold is not torch's
            return dtype is F64
    return False


@node_pass
def expand_batch_norm(b: Builder, node: Node) -> Value | None:
    """One scale and one shift for each channel, which fold to constants and follow the image's layout."""
    if not isinstance(node.op, ops.BatchNorm):
        return None
    x, *statistics = node.inputs
    weight, bias, mean, var = map(b.widen, statistics)
    scale = b(ops.Mul(), weight, b(ops.Rsqrt(), b(ops.Add(), var, node.op.eps)))
    shift = b(ops.Sub(), bias, b(ops.Mul(), mean, scale))
    scale, shift = (b.reshape(value, x.shape[1], *[1] * (x.rank - 2)) for value in (scale, shift))
    return b.cast(b(ops.Add(), b(ops.Mul(), b.widen(x), scale), shift), x.dtype)


@node_pass
def within_five_axes(b: Builder, node: Node) -> Value | None:
    """Softmax and pad work along one axis at a time, with the axes before it and those after it as one each."""
    op = node.op
    if not isinstance(op, ops.Softmax | ops.Pad) or (x := node.inputs[0]).rank <= MOST_AXES:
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


@node_pass
def expand_operands(b: Builder, node: Node) -> Value | None:
    """An op on more axes than TensorFlow's kernels broadcast over gets operands of its own shape."""
    shape = node.outputs[0].shape
    if not isinstance(node.op, Binary | ops.Where) or len(shape) <= MOST_AXES:
        return None
    return b(node.op, *(b(ops.Expand(shape=shape), x) if x.rank and x.shape != shape else x for x in node.inputs))


@flow_pass
def store_weights_by_column(b: Builder, node: Node, flow: Flow) -> Value | None:
    """A linear layer's own weight is exported as `[in, out]`. One that is read elsewhere too is not stored twice."""
    if not isinstance(node.op, ops.Linear):
        return None
    x, weight, *bias = node.inputs
    if weight.name not in flow.graph.weights or flow.reads[weight.name] > 1:
        return None
    return b(MatmulAdd() if bias else ops.Matmul(), x, b.transpose(weight, 1, 0), *bias)
