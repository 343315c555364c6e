"""Reduces a graph to nodes that ONNX has at the opset, in dtypes that onnxruntime has kernels for."""

from __future__ import annotations

import math
from functools import partial

from ... import ops
from ...builder import Builder, Values, rewrite
from ...dims import Dim
from ...dtypes import BF16, BOOL, F16, F32, F64, I8, I32, I64, DType
from ...errors import GraphcError, UnsupportedError
from ...ir import Graph, Node, Value
from ...ops.elementwise.logic import Comparison
from ...ops.internal import MatmulAdd
from ...ops.transformer.paged import RowWrite
from ...passes import Pass, compute_in, decompose_for, decompose_where, named, node_pass, write_state_in_place
from ..base import Options
from ..codegen.tracing import count_from_the_end
from . import attention, integers, quantized
from .rules import FUSED_OPSET, GELU_OPSET, NEWEST_OPSET, OLDEST_OPSET, RULES

_ANY_DTYPE = (
    *(ops.Identity, ops.Reshape, ops.Flatten, ops.Transpose, ops.Slice, ops.Split, ops.Concat, ops.Gather),
    *(ops.TakeAlong, RowWrite, ops.Cast),
)
_NO_FLOAT64 = (ops.Conv1d, ops.Conv2d, ops.ConvTranspose2d, ops.AvgPool2d, ops.Erf)
_NO_INT8 = (ops.Pow, ops.Sum, ops.Cumsum, ops.TopK)
_ONLY_TO_FLOAT32 = (ops.LeakyRelu, ops.Elu, ops.Softplus, ops.Hardsigmoid, ops.Hardswish, ops.Resize)


def lowering(options: Options) -> list[Pass]:
    opset = options.settings["opset"]
    if not isinstance(opset, int) or not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise GraphcError(f"the opset must be from {OLDEST_OPSET} to {NEWEST_OPSET}, and is {opset!r}")
    if not isinstance(static := options.settings["static_shapes"], bool):
        raise GraphcError(f"the option static_shapes must be true or false, and is {static!r}")
    expand = partial(_expand, opset=opset, fused=options.fuse and opset >= FUSED_OPSET, static=static)
    return [
        round_what_is_shown,
        decompose_where(_beyond_its_rule),
        quantized.expand_quantized_ops,
        widen_to_kernel_dtypes,
        named("expand_for_opset", lambda graph: rewrite(graph, expand)),
        decompose_for("onnx", RULES),
        integers.expand_floor_division,
        write_state_in_place,
        count_from_the_end,
    ]


def _beyond_its_rule(node: Node) -> bool:
    match node.op:
        case ops.Sign() | ops.NotEqual() | ops.AdaptiveAvgPool2d() | ops.AdaptiveMaxPool2d():
            return True  # their parts depend on the dtype
        case ops.LatentAttention() | ops.Int8Attention():
            return True
        case ops.Rope() as op:
            return op.is_partial(*node.inputs)
        case ops.RmsNorm() as op:
            return op.plus_one
        case ops.Pad() as op:
            return op.mode == "circular"  # from opset 19 only
        case ops.Mod() as op:  # floats have only fmod, which takes integers through float64
            return node.inputs[0].dtype.is_float == (op.rounding == "floor")
        case ops.Resize() as op if op.picks and not op.factors(node.inputs[0].type):
            return True  # it rounds the coordinates otherwise
    return (isinstance(node.op, _ONLY_TO_FLOAT32) and node.inputs[0].dtype is F64) or quantized.needs_float64(node)


def round_what_is_shown(graph: Graph) -> Graph:
    """The readers of a float16 output get the very values that the caller sees.

    onnxruntime's CPU computes float16 nodes in float32 and hands the next node the unrounded result, so a node could
    not be judged from its exposed operands. It optimises casts away, but not a Concat of one tensor.
    """
    shown = {value.name for value in graph.results().values() if value.dtype is F16}
    shown &= {value.name for node in graph.nodes for value in node.inputs}

    def round_outputs(b: Builder, node: Node) -> Values | None:
        if isinstance(node.op, RowWrite) or not any(value.name in shown for value in node.outputs):
            return None
        results = b.apply(node.op, *node.inputs)
        return [b.reshape(b(ops.Concat(), x if x.rank else b.reshape(x, 1)), *x.shape) for x in results]

    return rewrite(graph, round_outputs)


def _kernel_dtype(op: ops.Op, dtype: DType) -> DType:
    if dtype is BF16 or (dtype is F16 and isinstance(op, ops.Div) and op.decides):  # the quotient is not rounded
        return F32
    no_kernel = isinstance(op, _NO_INT8) if dtype is I8 else dtype is BOOL and isinstance(op, Comparison | ops.Where)
    return I32 if no_kernel else dtype


@node_pass
def widen_to_kernel_dtypes(b: Builder, node: Node) -> Values | None:
    """Compute in a wider dtype, and round once, where there is no kernel for the node's own."""
    if isinstance(node.op, _ANY_DTYPE):
        return None
    kept = 1 if isinstance(node.op, ops.Where) else 0
    dtypes = [v.dtype if i < kept else _kernel_dtype(node.op, v.dtype) for i, v in enumerate(node.inputs)]
    return compute_in(b, node, dtypes)


def _expand(b: Builder, node: Node, *, opset: int, fused: bool, static: bool) -> Values | None:
    """Replace the nodes whose lowering depends on the opset or on their operands."""
    op, inputs = node.op, node.inputs
    if not inputs:
        return None
    x = inputs[0]
    if x.dtype is F64 and (isinstance(op, _NO_FLOAT64) or op == ops.Gelu()):
        raise UnsupportedError(f"{node}: onnxruntime has no float64 {op.name}; cast to float32 first", node.span)
    fused = fused and x.dtype is not F64
    match op:
        case ops.Attention():
            whole = static or inputs[3].shape == (1,)
            return (attention.packed if whole else attention.tiled)(b, op, *inputs, fused=fused)
        case ops.Sdpa():
            return attention.padded(b, op, *inputs, fused=fused)
        case ops.PagedAttention():
            return attention.paged(b, op, *inputs, fused=fused)
        case ops.ExtendAttention():
            return attention.extend(b, op, *inputs, fused=fused)
        case RowWrite():
            return attention.cache_write(b, *inputs)
        case ops.Rope() if fused and not any(isinstance(size, Dim) for v in inputs for size in v.shape[1:]):
            return attention.rope(b, op, *inputs)
        case ops.Gelu(approximate="tanh") if opset < GELU_OPSET or x.dtype is F64:
            return _tanh_gelu(b, x)
        case ops.LayerNorm() | ops.BatchNorm() if x.dtype is F64:  # the attribute epsilon is a float32
            return op.decompose(b, *inputs)
        case ops.Sum() if x.dtype is I64:
            return integers.total(b, op, x)
        case ops.Pow() if x.dtype is I64:
            return integers.power(b, *inputs)
        case MatmulAdd() if x.rank != 2:
            return b(ops.Add(), b(ops.Matmul(), *inputs[:2]), inputs[2])
    unfused = {ops.Linear: x.rank != 2, ops.RmsNorm: not fused, ops.Gelu: opset < GELU_OPSET}
    results: Values | None = op.decompose(b, *inputs) if unfused.get(type(op)) else None
    return results


def _tanh_gelu(b: Builder, x: Value) -> Value:
    """`(1 + tanh(u)) / 2` is `1 / (1 + exp(-2 * u))`, which does not cancel where x is negative."""
    wide, slope = b.widen(x), -2 * math.sqrt(2 / math.pi)
    exponent = b(ops.Mul(), wide, b(ops.Add(), b(ops.Mul(), b(ops.Mul(), wide, wide), 0.044715 * slope), slope))
    return b.cast(b(ops.Div(), wide, b(ops.Add(), b(ops.Exp(), exponent), 1)), x.dtype)
