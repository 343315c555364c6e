"""One rule for each op. `tf` is TensorFlow, and `ops` is the artifact's module of what TensorFlow has no op for."""

from __future__ import annotations

from ... import ops
from ...dtypes import BF16, BOOL, F16, I8, DType
from ...ops.internal import MatmulAdd
from ...ops.reductions import Reduction
from ...ops.spatial.windows import Pool2d
from ..codegen.context import Context, Rule, attention_options, direct
from ..codegen.python import call, listed, nested, quote
from ..codegen.tracing import literal, trailing_padding

MOST_AXES = 5
"""Over more axes, TensorFlow's kernels may refuse to broadcast, to pad or to take a softmax."""


def dtype(type: DType) -> str:
    return f"tf.{type}"


def rounded_once(c: Context, function: str, *arguments: object, **options: object) -> str:
    """For a kernel that would round at each step in half precision."""
    if c.dtype.is_half:
        return call("ops.in_float32", function, *arguments, **options)
    return call(function, *arguments, **options)


def composite(function: str) -> Rule:
    return lambda c, op, *operands: rounded_once(c, function, *operands)


def binary(function: str, operator: str | None = None) -> Rule:
    """On a CPU, the gradient of a broadcast float16 operand would be summed in float16."""

    def lower(c: Context, op: ops.Op, a: str, b: str) -> str:
        (result,) = c.node.outputs
        broadcast = any(not x.is_literal and x.shape != result.shape for x in c.node.inputs)
        if broadcast and result.dtype is F16 and not c.settings["device"].startswith("cuda"):
            return rounded_once(c, function, a, b)
        return f"{a} {operator} {b}" if operator else call(function, a, b)

    return lower


def lower_comparison(c: Context, op: ops.Op, *operands: str) -> str:
    unordered = c.dtype is BOOL
    return call(f"tf.{op.name}", *(call("tf.cast", x, "tf.int32") if unordered else x for x in operands))


def lower_reduction(c: Context, op: Reduction, x: str) -> str:
    function, options = f"tf.reduce_{op.name}", {"axis": listed(op.reduced), "keepdims": op.keepdims or None}
    return call(function, x, **options) if op.exact else rounded_once(c, function, x, **options)


def attending(function: str) -> Rule:
    return lambda c, op, *operands: call(function, *operands, **attention_options(op))


def lower_packed_attention(c: Context, op: ops.Attention, *operands: str) -> str:
    """XLA would compile the tiles again for each set of lengths."""
    whole = c.settings["xla"] or c.node.inputs[3].shape == (1,)
    return call(f"ops.{'packed' if whole else 'tiled'}_attention", *operands, **attention_options(op))


def lower_div(c: Context, op: ops.Div, a: str, b: str) -> str:
    function = {"none": "tf.realdiv", "floor": "tf.math.floordiv", "trunc": "tf.truncatediv"}[op.rounding]
    return rounded_once(c, function, a, b)


def lower_product(c: Context, op: ops.Matmul | ops.Linear | MatmulAdd, *operands: str) -> str:
    """The float16 kernel adds in float32. The bfloat16 one does not."""
    function = "ops.linear" if isinstance(op, ops.Linear) else "ops.matmul"
    return rounded_once(c, function, *operands) if c.dtype is BF16 else call(function, *operands)


def lower_conv2d(c: Context, op: ops.Conv2d, *operands: str) -> str:
    options = op.model_dump(exclude_defaults=True)
    if c.settings["device"].startswith("cuda"):  # cuDNN adds in float32
        return call("ops.conv2d", *operands, **options)
    return rounded_once(c, "ops.conv2d", *operands, **options)


def lower_pool(c: Context, op: Pool2d, x: str) -> str:
    before, after = op.padding, trailing_padding(op)
    pads = listed(map(listed, zip(before, after, strict=True))) if any(after) else None
    if isinstance(op, ops.MaxPool2d):
        return call("ops.max_pool2d", x, op.kernel, op.strides, pads=pads)
    assert isinstance(op, ops.AvgPool2d)
    counted = before if op.count_include_pad and any(before) else None
    return rounded_once(c, "ops.avg_pool2d", x, kernel=op.kernel, stride=op.strides, pads=pads, counted=counted)


def lower_resize(c: Context, op: ops.Resize, x: str) -> str:
    """On NHWC."""
    function = "tf.compat.v1.image." + ("resize_nearest_neighbor" if op.picks else "resize_bilinear")
    centres = {"align_corners" if op.align_corners else "half_pixel_centers": True}
    return rounded_once(c, function, x, size=c.shape(op.size), **centres)


def lower_arange(c: Context, op: ops.Arange) -> str:
    return call("ops.arange", c.size(op.count), dtype(op.dtype), start=c.size(op.start), step=op.step)


def lower_cumsum(c: Context, op: ops.Cumsum, x: str) -> str:
    if c.dtype is I8:  # XLA has no kernel for it
        return f"tf.cast(tf.cumsum(tf.cast({x}, tf.int32), axis={op.axis}), tf.int8)"
    return rounded_once(c, "tf.cumsum", x, axis=op.axis)


def lower_expand(c: Context, op: ops.Expand, x: str) -> str:
    if len(op.shape) <= MOST_AXES:
        return call("tf.broadcast_to", x, c.shape(op.shape))
    own = c.node.inputs[0].shape
    added = len(op.shape) - len(own)
    copies = tuple(size if old == 1 else 1 for old, size in zip((1,) * added + own, op.shape, strict=True))
    return call("tf.tile", f"{x}[{'None, ' * added}...]" if added else x, c.shape(copies))


def lower_slice(c: Context, op: ops.Slice, x: str) -> str:
    start, stop = ("" if bound is None else c.size(bound) for bound in (op.start, op.stop))
    return f"{x}[{':, ' * op.axis}{start}:{stop}{f':{op.step}' if op.step != 1 else ''}]"


def lower_split(c: Context, op: ops.Split, x: str) -> str:
    if op.parts == 1:
        return call("tf.identity", x)
    return call("tf.split", x, op.parts if len(set(op.sizes or ())) == 1 else c.shape(op.sizes or ()), op.axis)


def lower_pad(c: Context, op: ops.Pad, x: str) -> str:
    if not op.pads:
        return call("tf.identity", x)
    if op.mode == "reflect":
        return call("tf.pad", x, listed(map(listed, op.pads)), quote("REFLECT"))
    return call("tf.pad", x, listed(map(listed, op.pads)), constant_values=literal(c, op.value) if op.value else None)


RULES: dict[type[ops.Op], Rule] = {
    ops.Add: binary("tf.add", "+"),
    ops.Sub: binary("tf.subtract", "-"),
    ops.Mul: binary("tf.multiply", "*"),
    ops.Div: lower_div,
    ops.Pow: composite("tf.pow"),
    ops.Equal: direct("tf.equal"),
    ops.NotEqual: direct("tf.not_equal"),
    **dict.fromkeys((ops.Less, ops.Greater, ops.LessEqual, ops.GreaterEqual), lower_comparison),
    **{op: direct(f"tf.math.{op.name}") for op in (ops.LogicalAnd, ops.LogicalOr, ops.LogicalXor, ops.LogicalNot)},
    **{op: composite(f"tf.math.{op.name}") for op in (ops.Floor, ops.Ceil, ops.Round, ops.Softplus)},
    ops.Mod: lambda c, op, a, b: rounded_once(c, "tf.math.floormod" if op.rounding == "floor" else "ops.fmod", a, b),
    ops.LeakyRelu: lambda c, op, x: rounded_once(c, "tf.nn.leaky_relu", x, alpha=float(op.slope)),
    ops.Elu: composite("tf.nn.elu"),
    **{op: binary(f"tf.{op.name}") for op in (ops.Maximum, ops.Minimum)},
    **{op: direct(f"tf.{op.name}") for op in (ops.Where, ops.Identity, ops.Abs)},
    **{op: direct(f"tf.math.{op.name}") for op in (ops.Exp, ops.Log, ops.Sqrt, ops.Sin, ops.Cos, ops.Erf, ops.Tanh)},
    ops.Neg: lambda c, op, x: f"-{x}",
    ops.Relu: direct("tf.nn.relu"),
    ops.Rsqrt: composite("tf.math.rsqrt"),
    ops.Sigmoid: composite("tf.sigmoid"),
    ops.Silu: composite("ops.silu"),
    ops.Gelu: lambda c, op, x: rounded_once(c, "ops.tanh_gelu" if op.approximate == "tanh" else "ops.gelu", x),
    ops.Cast: lambda c, op, x: call("tf.cast", x, dtype(op.to)),
    ops.Constant: lambda c, op: c.helper("literal", nested(op.value), quote(op.dtype.value)),
    ops.Arange: lower_arange,
    ops.Matmul: lower_product,
    ops.Linear: lower_product,
    MatmulAdd: lower_product,
    ops.Conv2d: lower_conv2d,
    ops.MaxPool2d: lower_pool,
    ops.AvgPool2d: lower_pool,
    ops.Resize: lower_resize,
    ops.LayerNorm: lambda c, op, *operands: rounded_once(c, "ops.layer_norm", *operands, eps=float(op.eps)),
    ops.RmsNorm: lambda c, op, *operands: rounded_once(c, "ops.rms_norm", *operands, eps=float(op.eps)),
    ops.Softmax: lambda c, op, x: rounded_once(c, "tf.nn.softmax", x, axis=op.axis),
    ops.LogSoftmax: lambda c, op, x: rounded_once(c, "tf.nn.log_softmax", x, axis=op.axis),
    **dict.fromkeys((ops.Argmax, ops.Argmin), lambda c, op, x: call(f"tf.{op.name}", x, op.axis)),
    ops.TopK: lambda c, op, x: call("ops.top_k", x, op.k, op.axis),
    ops.Cumsum: lower_cumsum,
    **dict.fromkeys((ops.Sum, ops.Mean, ops.Max, ops.Min), lower_reduction),
    ops.Reshape: lambda c, op, x: call("tf.reshape", x, c.shape(op.shape)),
    ops.Expand: lower_expand,
    ops.Transpose: lambda c, op, x: call("tf.transpose", x, listed(op.perm)) if op.perm else call("tf.identity", x),
    ops.Slice: lower_slice,
    ops.Split: lower_split,
    ops.Concat: lambda c, op, *parts: call("tf.concat", listed(parts), op.axis),
    ops.Gather: lambda c, op, table, indices: call("ops.take", table, indices, axis=op.axis or None),
    ops.TakeAlong: lambda c, op, x, indices: call("ops.take_along", x, indices, op.axis),
    ops.Pad: lower_pad,
    ops.Rope: lambda c, op, *operands: call("ops.rope", *operands, interleaved=op.style == "interleaved" or None),
    ops.Attention: lower_packed_attention,
    ops.Sdpa: attending("ops.attention"),
    ops.PagedAttention: attending("ops.paged_attention"),
    ops.ExtendAttention: attending("ops.extend_attention"),
    ops.CacheWrite: direct("ops.cache_write"),
    ops.LatentWrite: direct("ops.write_rows"),
}
