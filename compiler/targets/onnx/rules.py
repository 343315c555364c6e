"""One rule for each op. `op.Relu(x)` is one ONNX node, and a list among its operands is an int64 tensor."""

from __future__ import annotations

from ... import ops
from ...dims import Size
from ...dtypes import F32, F64, I64, DType
from ...ops.internal import MatmulAdd
from ...ops.norms import TrailingNorm
from ...ops.reductions import Reduction
from ...ops.spatial.windows import Pool2d
from ..codegen.context import Context, Rule, attention_options, direct
from ..codegen.python import call, listed, nested, quote
from ..codegen.tracing import literal, trailing_padding
from .attention import FusedAttention, RotaryEmbedding, ScatterRows, TiledAttention
from .quantized import DequantizedWeight, DequantizeLinear, IntegerProduct, QuantizeLinear

OLDEST_OPSET = 17
AXES_AS_INPUT_OPSET = 18
GELU_OPSET = 20
BLOCKS_OPSET = 21
FUSED_OPSET = NEWEST_OPSET = 23

_DTYPES = {F32: "FLOAT", F64: "DOUBLE"}
"""ONNX calls the others as graphc does, in capitals."""


def cast(c: Context, x: str, dtype: DType) -> str:
    c.helpers.add("TensorProto")
    return call("op.Cast", x, to=f"TensorProto.{_DTYPES.get(dtype, dtype.value.upper())}")


def lower_reduction(c: Context, op: Reduction, x: str) -> str:
    function, axes, keepdims = f"op.Reduce{op.name.title()}", listed(op.reduced), int(op.keepdims)
    if isinstance(op, ops.Sum) or c.settings["opset"] >= AXES_AS_INPUT_OPSET:
        return call(function, x, axes, keepdims=keepdims)
    return call(function, x, axes=axes, keepdims=keepdims)


def norm(name: str) -> Rule:
    def lower(c: Context, op: TrailingNorm, *operands: str) -> str:
        return call(f"op.{name}", *operands, axis=-c.node.inputs[1].rank, epsilon=float(op.eps))

    return lower


def lower_div(c: Context, op: ops.Div, a: str, b: str) -> str:
    quotient = call("op.Div", a, b)
    if c.dtype.is_integer:
        return quotient
    if op.rounding == "trunc":
        return f"op.Mul(op.Floor(op.Abs({quotient})), op.Sign({quotient}))"
    return call("op.Floor", quotient) if op.decides else quotient


def lower_relu(c: Context, op: ops.Relu, x: str) -> str:
    return call("op.Max", x, literal(c, 0)) if c.dtype is I64 else call("op.Relu", x)


def lower_clip(c: Context, op: ops.Clip, x: str) -> str:
    if op.min is None or op.max is None:  # a bound that Clip is not given is the largest finite number
        bound = op.max if op.min is None else op.min
        return call("op.Min" if op.min is None else "op.Max", x, literal(c, bound or 0))
    return call("op.Clip", x, literal(c, op.min), literal(c, op.max))


def lower_arange(c: Context, op: ops.Arange) -> str:
    def whole_numbers(*bounds: Size) -> str:
        return call("op.Range", *(c.helper("scalar", c.size(bound)) for bound in bounds))

    if isinstance(op.start, float) or isinstance(op.step, float):
        assert isinstance(op.start, int | float)
        steps = call("op.Mul", cast(c, whole_numbers(0, op.count, 1), F64), literal(c, op.step, F64))
        return cast(c, call("op.Add", steps, literal(c, op.start, F64)), op.dtype)
    numbers = whole_numbers(op.start, op.start + op.count * op.step if isinstance(op.stop, float) else op.stop, op.step)
    return numbers if op.dtype is I64 else cast(c, numbers, op.dtype)


def lower_convolution(c: Context, op: ops.Conv1d | ops.Conv2d | ops.ConvTranspose2d, *operands: str) -> str:
    padding, stride, dilation = ((n,) if isinstance(n, int) else n for n in (op.padding, op.stride, op.dilation))
    transposed = isinstance(op, ops.ConvTranspose2d)
    extra = op.output_padding if isinstance(op, ops.ConvTranspose2d) else ()
    return call(
        "op.ConvTranspose" if transposed else "op.Conv",
        *operands,
        kernel_shape=listed(c.node.inputs[1].shape[2:]),
        pads=listed(padding * 2) if any(padding) else None,
        strides=listed(stride) if max(stride) > 1 else None,
        dilations=listed(dilation) if max(dilation) > 1 else None,
        output_padding=listed(extra) if any(extra) else None,
        group=op.groups if op.groups > 1 else None,
    )


def lower_resize(c: Context, op: ops.Resize, x: str) -> str:
    image = c.node.inputs[0]
    if factors := op.factors(image.type):
        scales = c.helper("literal", [1, 1, *factors], quote(F32.value))
        return call("op.Resize", x, None, scales, mode=quote("nearest"))
    kept = (n if isinstance(n, int) else f"{c.helper('shape', x)}[{axis}]" for axis, n in enumerate(image.shape[:2]))
    return call(
        "op.Resize",
        *(x, None, None, listed([*kept, *map(c.size, op.size)])),
        mode=quote("linear" if op.mode == "bilinear" else "cubic"),
        coordinate_transformation_mode=quote("align_corners" if op.align_corners else "half_pixel"),
    )


def lower_pool(c: Context, op: Pool2d, x: str) -> str:
    """Runtimes disagree on the last window of ceil_mode, so it is written as more padding."""
    before, after = op.padding, trailing_padding(op)
    counted = isinstance(op, ops.AvgPool2d) and op.count_include_pad and any(before)
    if counted and after != before:  # the padding counts, but what ceil_mode adds beyond it does not
        x = call("op.Pad", x, listed((0, 0, *before) * 2))
        before, after, counted = (0, 0), (after[0] - before[0], after[1] - before[1]), False
    return call(
        "op.MaxPool" if isinstance(op, ops.MaxPool2d) else "op.AveragePool",
        x,
        kernel_shape=listed(op.kernel),
        strides=listed(op.strides),
        pads=listed((*before, *after)) if any(after) else None,
        count_include_pad=1 if counted else None,
    )


def lower_slice(c: Context, op: ops.Slice, x: str) -> str:
    assert op.start is not None
    if op.stop is None:
        c.helpers.add("END")
    stop = c.size(op.stop) if op.stop is not None else "END" if op.step > 0 else "-END"
    return call("op.Slice", x, f"[{c.size(op.start)}]", f"[{stop}]", [op.axis], [op.step])


def lower_split(c: Context, op: ops.Split, x: str) -> str:
    if op.parts == 1:
        return call("op.Identity", x)
    return call("op.Split", x, c.shape(op.sizes or ()), axis=op.axis, outputs=op.parts)


def lower_pad(c: Context, op: ops.Pad, x: str) -> str:
    if not op.pads:
        return call("op.Identity", x)
    pads = [pair[side] for side in (0, 1) for pair in op.pads]
    if op.mode != "constant":
        return call("op.Pad", x, pads, mode=quote("reflect" if op.mode == "reflect" else "edge"))
    return call("op.Pad", x, pads, literal(c, op.value))


def shipped(c: Context, op: ops.Op, *operands: str, **options: object) -> str:
    """A call of the function in `quantized.py` that has the op's name."""
    c.helpers.add("quantized")
    return call(f"quantized.{op.name}", *operands, **options)


def lower_dequantized_weight(c: Context, op: DequantizedWeight, *operands: str) -> str:
    columns, groups = c.node.outputs[0].shape[1], c.node.inputs[1].shape[1]
    blocks = c.settings["opset"] >= BLOCKS_OPSET
    return shipped(c, op, *operands, bits=op.bits, columns=columns, groups=groups, blocks=blocks or None)


def lower_tiled_attention(c: Context, op: TiledAttention, *operands: str) -> str:
    c.helpers.add("tiles")
    heads = f"({c.node.inputs[0].shape[1]}, {c.node.inputs[1].shape[1]})"
    options = {"heads": heads, "dtype": quote(c.dtype.value), **attention_options(op), "fused": op.fused or None}
    return call("tiles.attention", *operands, **options)


RULES: dict[type[ops.Op], Rule] = {
    **{
        op: direct(f"op.{op.__name__}")
        for op in (
            *(ops.Add, ops.Sub, ops.Mul, ops.Pow, ops.Equal, ops.Less, ops.Greater, ops.Where, ops.Identity),
            *(ops.Neg, ops.Abs, ops.Exp, ops.Log, ops.Sqrt, ops.Sin, ops.Cos, ops.Erf, ops.Tanh, ops.Sigmoid),
            *(ops.Floor, ops.Ceil, ops.Round, ops.Softplus),
        )
    },
    ops.Maximum: direct("op.Max"),
    ops.Minimum: direct("op.Min"),
    ops.LessEqual: direct("op.LessOrEqual"),
    ops.GreaterEqual: direct("op.GreaterOrEqual"),
    ops.LogicalAnd: direct("op.And"),
    ops.LogicalOr: direct("op.Or"),
    ops.LogicalXor: direct("op.Xor"),
    ops.LogicalNot: direct("op.Not"),
    ops.Div: lower_div,
    ops.Mod: lambda c, op, a, b: call("op.Mod", a, b, fmod=1 if op.rounding == "trunc" else None),
    ops.LeakyRelu: lambda c, op, x: call("op.LeakyRelu", x, alpha=float(op.slope)),
    ops.Elu: lambda c, op, x: call("op.Elu", x, alpha=float(op.alpha)),
    ops.Hardsigmoid: lambda c, op, x: call("op.HardSigmoid", x, alpha="1 / 6"),
    ops.Hardswish: direct("op.HardSwish"),
    ops.Relu: lower_relu,
    ops.Gelu: lambda c, op, x: call("op.Gelu", x, approximate=quote(op.approximate)),
    ops.Clip: lower_clip,
    ops.Cast: lambda c, op, x: cast(c, x, op.to),
    ops.Constant: lambda c, op: c.helper("literal", nested(op.value), quote(op.dtype.value)),
    ops.Arange: lower_arange,
    ops.Matmul: direct("op.MatMul"),
    ops.Linear: lambda c, op, *operands: call("op.Gemm", *operands, transB=1),
    MatmulAdd: direct("op.Gemm"),
    **dict.fromkeys((ops.Conv1d, ops.Conv2d, ops.ConvTranspose2d), lower_convolution),
    ops.Resize: lower_resize,
    ops.MaxPool2d: lower_pool,
    ops.AvgPool2d: lower_pool,
    ops.BatchNorm: lambda c, op, *operands: call("op.BatchNormalization", *operands, epsilon=float(op.eps)),
    ops.LayerNorm: norm("LayerNormalization"),
    ops.RmsNorm: norm("RMSNormalization"),
    ops.Softmax: lambda c, op, x: call("op.Softmax", x, axis=op.axis),
    ops.LogSoftmax: lambda c, op, x: call("op.LogSoftmax", x, axis=op.axis),
    ops.Argmax: lambda c, op, x: call("op.ArgMax", x, axis=op.axis, keepdims=0),
    ops.Argmin: lambda c, op, x: call("op.ArgMin", x, axis=op.axis, keepdims=0),
    ops.TopK: lambda c, op, x: call("op.TopK", x, [op.k], axis=op.axis, outputs=2),
    ops.Cumsum: lambda c, op, x: call("op.CumSum", x, literal(c, op.axis, I64)),
    **dict.fromkeys((ops.Sum, ops.Mean, ops.Max, ops.Min), lower_reduction),
    ops.Reshape: lambda c, op, x: call("op.Reshape", x, c.shape(op.shape)),
    ops.Expand: lambda c, op, x: call("op.Expand", x, c.shape(op.shape)),
    ops.Transpose: lambda c, op, x: call("op.Transpose", x, perm=listed(op.perm) if op.perm else None),
    ops.Slice: lower_slice,
    ops.Split: lower_split,
    ops.Concat: lambda c, op, *parts: call("op.Concat", *parts, axis=op.axis),
    ops.Gather: lambda c, op, table, indices: call("op.Gather", table, indices, axis=op.axis),
    ops.TakeAlong: lambda c, op, x, indices: call("op.GatherElements", x, indices, axis=op.axis),
    ops.Pad: lower_pad,
    **dict.fromkeys((QuantizeLinear, DequantizeLinear, IntegerProduct), shipped),
    DequantizedWeight: lower_dequantized_weight,
    TiledAttention: lower_tiled_attention,
    ScatterRows: direct("op.ScatterND"),
    FusedAttention: lambda c, op, *operands: call(
        "op.Attention", *operands, scale=float(op.factor), is_causal=1 if op.causal else None
    ),
    RotaryEmbedding: lambda c, op, *operands: call(
        "op.RotaryEmbedding", *operands, num_heads=op.heads, interleaved=1 if op.interleaved else None
    ),
}
