"""Quantising and dequantising, and the RmsNorm that gives int8."""

from __future__ import annotations

from collections import Counter

from ..... import ops
from .....builder import Builder, rewrite
from .....dtypes import BF16, F16, F32, I8
from .....ir import Graph, Node, TensorType, Value
from .....passes.fuse import Flow
from ...lowering import FLOAT, HALF, Lowering, Rule, only
from ...ops import Params
from ..int8 import from_int8, to_int8
from ..norms import epsilon

_NO_FRACTION = 1.5 * 2**23
"""Beside it, a float32 has no room for a fraction."""
_SMALLEST_NORMAL = 2.0**-126
_LONGEST_ROW = {F16: 26624, BF16: 7552}
"""The limit of ELEWISE_DYNAMIC_QUANT."""


class RmsNormQuantize(ops.Op):
    """`quantize` of an `rms_norm` and its smoothing bias, with no rounding between them."""

    name, operands = "rms_norm_quantize", ("x", "weight", "scale", "offset?", "bias?")
    eps: float
    has_offset: bool

    def infer(self, x: TensorType, *_: TensorType) -> TensorType:
        return TensorType(I8, x.shape)


def fuse_norm_quantize(graph: Graph) -> Graph:
    """An `rms_norm`, perhaps an `add` of a row, and a `quantize` with one scale become one node.

    A norm that several `quantize` nodes read, and nothing else, goes into each of them.
    """
    flow = Flow(graph)
    quantisers = Counter(node.inputs[0].name for node in graph.nodes if _has_one_scale(node))

    def fuse(b: Builder, node: Node) -> Value | None:
        if not _has_one_scale(node):
            return None
        y, scale, *offset = node.inputs
        norm, bias = flow.writers.get(y.name), list[Value]()
        if not norm or norm.scope != node.scope or y.state or flow.reads[y.name] != quantisers[y.name]:
            return None
        if isinstance(norm.op, ops.Add):
            add = norm
            for normed, row in (add.inputs, add.inputs[::-1]):
                if row.shape == y.shape[-1:] and (source := flow.feeder(add, normed, ops.RmsNorm)):
                    norm, bias = source, [row]
        if not isinstance(norm.op, ops.RmsNorm) or norm.op.plus_one:
            return None
        x, weight = norm.inputs
        if x.dtype not in HALF or x.shape != y.shape or weight.rank != 1 or x.shape[-1] % 16 != 0:
            return None
        return b(RmsNormQuantize(eps=norm.op.eps, has_offset=bool(offset)), x, weight, scale, *offset, *bias)

    return rewrite(graph, fuse) if quantisers else graph


def _has_one_scale(node: Node) -> bool:
    return isinstance(node.op, ops.Quantize) and node.inputs[1].shape == (1,)


def lower_rms_norm_quantize(
    b: Lowering, op: RmsNormQuantize, x: Value, weight: Value, scale: Value, *rest: Value
) -> Value:
    offset, *bias = rest if op.has_offset else (b.full((1,), 0, I8, "no_offset"), *rest)
    beta = bias[0] if bias else b.full(weight.shape, 0, x.dtype, "no_bias")
    norm: Params = {"epsilon": epsilon(b, op.eps), "quantType": "QUANT_INT8"}
    operands = [x, weight, beta, b.converted(scale, x.dtype), offset]
    return b.kernel("RmsNorm", {"layerType": "RMS_NORM_NORM", "normParam": norm}, operands, op.infer(x.type))


def _rounded(b: Lowering, steps: Value) -> Value:
    """float32 as int8. It is rounded first, because the kernel would round it to float16 before that."""
    return to_int8(b, b.cast(b(ops.Add(), b(ops.Add(), steps, _NO_FRACTION), -_NO_FRACTION), F16))


def lower_quantize(b: Lowering, op: ops.Quantize, x: Value, scale: Value, offset: Value | None = None) -> Value:
    if x.dtype in HALF:
        return to_int8(b, x, b.converted(scale, x.dtype), offset)
    steps = b(ops.Div(), x, scale)
    return _rounded(b, b(ops.Add(), steps, b.converted(offset, F32)) if offset else steps)


def lower_dequantize(b: Lowering, op: ops.Dequantize, q: Value, scale: Value, offset: Value | None = None) -> Value:
    """The kernel has only float16, so any other scale is applied in float32."""
    if scale.dtype is F16:
        return from_int8(b, q, op.dtype, scale, offset)
    b.need(op.name, TensorType(op.dtype, q.shape), FLOAT)
    divisor = b.prepared(ops.Div(), 1, b.converted(scale, F32))  # MUL has no float32
    return b.cast(b(ops.Div(), from_int8(b, q, F32, offset=offset), divisor), op.dtype)


def _scale_by_elewise(b: Lowering, rows: Value) -> Value:
    """Only the scale of ELEWISE_DYNAMIC_QUANT is used, because its float16 factor overflows for a row of small values.

    A row that is too long for the kernel goes in equal pieces.
    """
    width = b.fixed(rows.shape[-1], "width of a quantised row")
    count = next(n for n in range(1, width + 1) if width % n == 0 and width // n <= _LONGEST_ROW[rows.dtype])
    pieces = b.reshape(rows, rows.type.numel // width * count, width // count)
    results = ops.QuantizePerToken().infer(pieces.type)
    _, scales = b.kernels("Elewise", {"elewiseType": "ELEWISE_DYNAMIC_QUANT"}, [pieces], results, label="peak")
    return b.reshape(scales if count == 1 else b(ops.Max(axes=(1,)), b.reshape(scales, -1, count)), *rows.shape[:-1])


def lower_quantize_per_token(b: Lowering, op: ops.QuantizePerToken, x: Value) -> tuple[Value, ...]:
    """DynamicQuant has only 127 levels. For others, its scale still tells each row's largest magnitude."""
    rows = x if x.rank > 1 else b.reshape(x, 1, *x.shape)
    if x.dtype is F32:
        peak = b(ops.Max(axes=(-1,)), b(ops.Abs(), rows))
    elif not b.has("DynamicQuant"):
        peak = b.widen(b.cast(b(ops.Mul(), _scale_by_elewise(b, rows), 127), x.dtype))
    else:
        q, scale = b.kernels("DynamicQuant", {}, [rows], op.infer(rows.type))
        if op.levels == 127:
            return q, scale
        peak = b.widen(b.cast(b(ops.Mul(), scale, 127), x.dtype))
    scale = b(ops.Div(), peak, op.levels)
    divisor = b(ops.Add(), scale, _SMALLEST_NORMAL)  # so that a row of zeros gives zeros
    return _rounded(b, b(ops.Div(), b.widen(rows), b.reshape(divisor, *scale.shape, 1))), scale


RULES: dict[type[ops.Op], Rule] = {
    ops.Quantize: only(FLOAT, lower_quantize),
    ops.Dequantize: lower_dequantize,
    ops.QuantizePerToken: only(FLOAT, lower_quantize_per_token),
    RmsNormQuantize: lower_rms_norm_quantize,
}
