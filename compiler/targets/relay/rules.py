"""One rule for each op. A rule gets the op and an expression for each operand, and returns an expression."""

from __future__ import annotations

from ... import dims, ops
from ...dims import Shape
from ...dtypes import BF16, BOOL, F16, F32, F64, DType, Scalar
from ...ops.internal import Assign, Copy
from ...ops.reductions import Reduction
from ...ops.spatial.resampling import CUBIC
from ...ops.spatial.windows import Pool2d
from ...ops.transformer.attending import Attending
from ..codegen.context import Context, Rule, attention_options, direct
from ..codegen.python import call, listed, nested, number, quote


def checks(c: Context) -> str:
    """An expression for the object through which the node checks its operands at run time."""
    return call("scope.checks", quote(c.node.op.name), quote(c.node.name))


def const(value: Scalar, dtype: DType) -> str:
    if dtype is BF16:
        return call("bfloat16.const", number(value, F32))
    return call("relay.const", number(value, dtype), quote(dtype.value))


def table(values: str, dtype: DType) -> str:
    """A constant from an expression for numbers."""
    if dtype is BF16:
        return cast(table(values, F32), F32, BF16)
    return call("relay.const", call("np.array", values, quote(dtype.value)), quote(dtype.value))


def cast(x: str, source: DType, to: DType) -> str:
    if source is to:
        return x
    if source is BF16:
        return cast(call("bfloat16.widen", x), F32, to)
    if to is BF16:
        return call("bfloat16.narrow", cast(x, source, F32))
    if (source, to) == (F64, F16):  # TVM's routine for this has another calling convention than a recent LLVM's
        x = cast(x, F64, F32)
    return call("relay.cast", x, quote(to.value))


def along_axis(function: str) -> Rule:
    return lambda c, op, x: call(function, x, axis=op.axis)


def lower_reduction(c: Context, op: Reduction, x: str) -> str:
    options = {"axis": listed(op.reduced), "keepdims": op.keepdims or None}
    if isinstance(op, ops.Max) and c.dtype.is_float:
        return c.helper("largest", x, quote(c.dtype.value), **options)
    return call(f"relay.{op.name}", x, **options)


def lower_extreme(c: Context, op: ops.Op, *operands: str) -> str:
    """Relay's own passes over a NaN."""
    result = call(f"relay.{op.name}", *operands)
    for value, x in zip(c.node.inputs, operands, strict=True):
        if value.dtype.is_float and not value.is_literal:
            result = call("relay.where", call("relay.isnan", x), x, result)
    return result


def lower_div(c: Context, op: ops.Div, a: str, b: str) -> str:
    if c.dtype.is_float:
        quotient = call("relay.divide", a, b)
        return call(f"relay.{op.rounding}", quotient) if op.decides else quotient
    divisor = c.node.inputs[1]
    if not divisor.is_literal or divisor.data in (0, -1):
        return c.helper("divide_integers", checks(c), a, b, quote(c.dtype.value), floor=op.rounding == "floor")
    return call("relay.floor_divide" if op.rounding == "floor" else "relay.divide", a, b)


def lower_pow(c: Context, op: ops.Pow, a: str, b: str) -> str:
    if c.dtype.is_float:
        return call("relay.power", a, b)
    return c.helper("integer_power", checks(c), a, b, quote(c.dtype.value))


def lower_arange(c: Context, op: ops.Arange) -> str:
    values = f"{'' if op.step == 1 else f'{op.step} * '}np.arange({c.size(op.count)})"
    return table(values if op.start == 0 else f"{c.size(op.start)} + {values}", op.dtype)


def lower_slice(c: Context, op: ops.Slice, x: str) -> str:
    start, stop = op.span
    if op.step < 0:  # counted from the end, since -1 would mean the last element
        stop = stop - c.node.inputs[0].shape[op.axis]
    return call("relay.strided_slice", x, c.shape((start,)), c.shape((stop,)), [op.step], axes=[op.axis])


def lower_gather(c: Context, op: ops.Gather, table: str, indices: str) -> str:
    return c.helper("gather", checks(c), table, indices, axis=op.axis, size=c.size(c.node.inputs[0].shape[op.axis]))


def lower_take_along(c: Context, op: ops.TakeAlong, x: str, indices: str) -> str:
    size = c.node.inputs[0].shape[op.axis]
    read = c.node.inputs[1].type.with_axis(op.axis, size).shape
    if read != c.node.inputs[0].shape:
        x = call("relay.strided_slice", x, [0] * len(read), c.shape(read))
    return c.helper("take_along", checks(c), x, indices, axis=op.axis, size=c.size(size))


def lower_topk(c: Context, op: ops.TopK, x: str) -> str:
    """`relay.topk` misplaces a NaN, so floats are ranked as integers."""
    keys = x
    if c.dtype.is_float:
        keys = c.helper("sort_keys", cast(x, c.dtype, c.dtype.wide), quote("int64" if c.dtype is F64 else "int32"))
    return c.helper("top_by_keys", x, keys, k=op.k, axis=op.axis)


def lower_resize(c: Context, op: ops.Resize, x: str) -> str:
    options = {"method": quote("linear")} if op.mode == "bilinear" else {"method": quote("cubic"), "cubic_alpha": CUBIC}
    centres = quote("half_pixel")
    return call("relay.image.resize2d", x, c.shape(op.size), coordinate_transformation_mode=centres, **options)


def lower_linear(c: Context, op: ops.Linear, x: str, weight: str, bias: str | None = None) -> str:
    if c.dtype.is_half:
        return c.helper("half_linear", x, weight, *([bias] if bias else []))
    product = call("relay.nn.dense", x, weight)
    return call("relay.nn.bias_add", product, bias) if bias else product


def lower_conv2d(c: Context, op: ops.Conv2d, x: str, weight: str, bias: str | None = None) -> str:
    filters, _, *kernel = c.node.inputs[1].shape
    sizes = {"strides": (op.stride, (1, 1)), "padding": (op.padding, (0, 0)), "dilation": (op.dilation, (1, 1))}
    options = {key: given for key, (given, default) in sizes.items() if given != default}
    groups = op.groups if op.groups > 1 else None
    result = call("relay.nn.conv2d", x, weight, channels=filters, kernel_size=tuple(kernel), groups=groups, **options)
    return call("relay.nn.bias_add", result, bias) if bias else result


def lower_pool(c: Context, op: Pool2d, x: str) -> str:
    """Relay's own `ceil_mode` keeps a window that starts in the padding, so the overhang becomes more padding."""
    counted = op.count_include_pad if isinstance(op, ops.AvgPool2d) else None
    before: Shape = op.padding
    after: Shape = op.padding
    if op.ceil_mode:
        axes = zip(c.node.inputs[0].shape[2:], c.node.outputs[0].shape[2:], op.kernel, op.strides, before, strict=True)
        after = tuple(
            dims.maximum((count - 1) * step + width - size - pad, pad) for size, count, width, step, pad in axes
        )
    if counted and after != before:  # the padding counts, but the overhang does not
        x = call("relay.nn.pad", x, [(0, 0), (0, 0), *((pad, pad) for pad in before)]) if any(before) else x
        before, after, counted = (0, 0), tuple(end - pad for end, pad in zip(after, before, strict=True)), False
    padding = c.shape((*before, *after)) if any(pad != 0 for pad in (*before, *after)) else None
    options = {"pool_size": op.kernel, "strides": op.strides, "padding": padding, "count_include_pad": counted}
    return call(f"relay.nn.{op.name}", x, **options)


def _layout(c: Context, op: Attending, heads_axis: int, *sinks: str) -> dict[str, object]:
    """What every attention helper takes."""
    q, k = c.node.inputs[:2]
    options = attention_options(op)
    return {
        "heads": f"({q.shape[1]}, {k.shape[heads_axis]})",
        "scale": options.pop("scale"),
        "dtype": quote(c.dtype.wide.value),
        **options,
        "sinks": cast(sinks[0], c.dtype, c.dtype.wide) if sinks else None,
    }


def lower_attention(c: Context, op: ops.Attention, *operands: str) -> str:
    tokens, sequences = c.size(c.node.inputs[0].shape[0]), c.size(c.node.inputs[3].shape[0])
    layout = _layout(c, op, 1, *operands[4:])
    return c.helper("packed_attention", checks(c), *operands[:4], tokens, sequences, **layout)


def lower_sdpa(c: Context, op: ops.Sdpa, q: str, k: str, v: str, mask: str | None = None) -> str:
    (batch, _, queries, _), keys = c.node.inputs[0].shape, c.node.inputs[1].shape[2]
    masks = {} if mask is None else {"bias" if c.node.inputs[3].dtype.is_float else "keep": mask}
    sizes = map(c.size, (batch, queries, keys))
    return c.helper("attend", q, k, v, *sizes, **_layout(c, op, 1), **masks, may_be_blind=bool(masks) or None)


def lower_cached_attention(c: Context, op: ops.PagedAttention | ops.ExtendAttention, *operands: str) -> str:
    q, cache, _, tables, *_ = c.node.inputs
    count, tokens = len(op.operands) - 1, [c.size(q.shape[0])] if isinstance(op, ops.ExtendAttention) else []
    sizes = *tokens, c.shape(tables.shape), c.shape(cache.shape[:2])
    layout, widen = _layout(c, op, 2, *operands[count:]), "bfloat16.widen" if c.dtype is BF16 else None
    attended = c.helper(op.name, checks(c), *operands[:count], *sizes, **layout, widen=widen)
    return cast(attended, c.dtype.wide, c.dtype)


def lower_cache_write(c: Context, op: ops.CacheWrite | ops.LatentWrite, *operands: str) -> str:
    *_, cache, slots = c.node.inputs
    return c.helper(op.name, "scope", checks(c), *operands, c.size(slots.shape[0]), c.shape(cache.shape[:2]))


RULES: dict[type[ops.Op], Rule] = {
    **{
        op: direct(f"relay.{op.name}")
        for op in (
            *(ops.Add, ops.Equal, ops.Less, ops.Greater, ops.Where, ops.Abs, ops.Exp),
            *(ops.Log, ops.Sqrt, ops.Rsqrt, ops.Sin, ops.Cos, ops.Erf, ops.Tanh, ops.Sigmoid),
            *(ops.LessEqual, ops.GreaterEqual, ops.LogicalAnd, ops.LogicalOr, ops.LogicalXor),
            *(ops.Floor, ops.Ceil, ops.Mod),
        )
    },
    **dict.fromkeys((ops.Maximum, ops.Minimum), lower_extreme),
    # TVM would turn `not a < b` into `a >= b`, which a NaN makes false.
    ops.LogicalNot: lambda c, op, x: call("relay.logical_xor", x, const(True, BOOL)),
    ops.Sub: direct("relay.subtract"),
    ops.Mul: direct("relay.multiply"),
    ops.Div: lower_div,
    ops.Pow: lower_pow,
    ops.Neg: direct("relay.negative"),
    ops.Relu: direct("relay.nn.relu"),
    ops.Cast: lambda c, op, x: cast(x, c.dtype, op.to),
    ops.Constant: lambda c, op: table(nested(op.value), op.dtype),
    ops.Arange: lower_arange,
    # The CPU's schedule is written for a transposed second operand, and is many times slower without.
    ops.Matmul: lambda c, op, a, b: call("relay.nn.batch_matmul", a, call("relay.transpose", b, [0, 2, 1])),
    ops.Linear: lower_linear,
    ops.Conv2d: lower_conv2d,
    ops.MaxPool2d: lower_pool,
    ops.AvgPool2d: lower_pool,
    ops.Resize: lower_resize,
    ops.Cumsum: along_axis("relay.cumsum"),
    ops.Softmax: along_axis("relay.nn.softmax"),
    ops.LogSoftmax: along_axis("relay.nn.log_softmax"),
    ops.Argmax: lambda c, op, x: c.helper("argmax", x, axis=op.axis),
    ops.TopK: lower_topk,
    ops.Sum: lower_reduction,
    ops.Mean: lower_reduction,
    ops.Max: lower_reduction,
    ops.Identity: lambda c, op, x: x,
    ops.Reshape: lambda c, op, x: call("relay.reshape", x, c.shape(op.shape)),
    ops.Expand: lambda c, op, x: call("relay.broadcast_to", x, c.shape(op.shape)),
    ops.Transpose: lambda c, op, x: call("relay.transpose", x, listed(op.perm)),
    ops.Slice: lower_slice,
    ops.Concat: lambda c, op, *parts: call("relay.concatenate", listed(parts), axis=op.axis),
    ops.Gather: lower_gather,
    ops.TakeAlong: lower_take_along,
    ops.Pad: lambda c, op, x: call("relay.nn.pad", x, listed(op.pads), const(op.value, c.dtype)) if op.pads else x,
    ops.Attention: lower_attention,
    ops.Sdpa: lower_sdpa,
    **dict.fromkeys((ops.PagedAttention, ops.ExtendAttention), lower_cached_attention),
    **dict.fromkeys((ops.CacheWrite, ops.LatentWrite), lower_cache_write),
    # Relay's values never change, so a name for one is as good as a copy.
    Copy: lambda c, op, x: x,
    Assign: lambda c, op, state, x: x,
}
