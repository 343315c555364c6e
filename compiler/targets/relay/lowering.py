"""Passes that bring nodes to the ranks and dtypes that Relay's CPU kernels take."""

from __future__ import annotations

from ... import dims, ops
from ...builder import Builder, Values
from ...dtypes import BF16, F16, F64
from ...ir import Node, Value
from ...ops.contract.checks import broadcast
from ...ops.movement import Movement
from ...ops.transformer.paged import Paged, RowWrite
from ...passes import compute_in, node_pass

_INEXACT_IN_HALF = (
    *(ops.Div, ops.Pow, ops.Exp, ops.Log, ops.Sqrt, ops.Rsqrt, ops.Sin, ops.Cos, ops.Erf, ops.Tanh, ops.Sigmoid),
    *(ops.Sum, ops.Mean, ops.Softmax, ops.LogSoftmax, ops.AvgPool2d, ops.Conv2d, ops.Matmul, ops.Attention, ops.Sdpa),
    *(ops.Mod, ops.Cumsum, ops.Resize),
)
"""TVM would round every step of these to float16. `linear` and attention over a cache widen only what they read."""

_TAKE_BFLOAT16 = (Movement, ops.Where, RowWrite, Paged, ops.Cast, ops.TopK)
"""A bfloat16 is held as its bits. These ops only move them, or convert them in their own rule."""


def beyond_its_rule(node: Node) -> bool:
    match node.op:
        case ops.Pad() as op:
            return op.mode != "constant"
        case ops.Mod() as op:
            return op.rounding == "floor" or node.inputs[0].dtype.is_integer
        case ops.Resize() as op:  # its coordinates are float32, and are divided by the size less one to align corners
            return op.picks or op.align_corners or node.inputs[0].dtype is F64
    return False


@node_pass
def compute_in_float32(b: Builder, node: Node) -> Values | None:
    """Each op that cannot work in half precision gets float32 operands, and its result is rounded once."""
    dtypes = {value.dtype for value in node.inputs}
    inexact = F16 in dtypes and isinstance(node.op, _INEXACT_IN_HALF)
    if not inexact and (BF16 not in dtypes or isinstance(node.op, _TAKE_BFLOAT16)):
        return None
    return compute_in(b, node, [value.dtype.wide for value in node.inputs])


@node_pass
def flatten_products(b: Builder, node: Node) -> Value | None:
    """Every product becomes a `linear` on a matrix, or a `matmul` of two equal batches of matrices."""
    if isinstance(node.op, ops.Linear):
        product = _dense(b, *node.inputs)
    elif not isinstance(node.op, ops.Matmul):
        return None
    else:
        x, y = node.inputs
        if y.rank > 2:
            product = _batched(b, x if x.rank > 1 else b.reshape(x, 1, *x.shape), y)
        else:
            product = _dense(b, x, b.transpose(y, 1, 0) if y.rank == 2 else b.reshape(y, 1, *y.shape))
    return b.reshape(product, *node.outputs[0].shape)


def _dense(b: Builder, x: Value, *weight_and_bias: Value) -> Value:
    return b(ops.Linear(), b.reshape(x, dims.product(x.shape[:-1]), x.shape[-1]), *weight_and_bias)


def _batched(b: Builder, x: Value, y: Value) -> Value:
    batch = broadcast("b", x.shape[:-2], y.shape[:-2])

    def stacked(matrices: Value) -> Value:
        size = matrices.shape[-2:]
        if dims.product(matrices.shape[:-2]) != dims.product(batch):
            matrices = b(ops.Expand(shape=(*batch, *size)), matrices)
        return b.reshape(matrices, dims.product(batch), *size)

    return b(ops.Matmul(), stacked(x), stacked(y))
