"""One rule for each op. A rule gets the op and an expression for each operand, and returns a call of the kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ... import ops
from ...ir import Node
from ...ops.internal import Assign, Copy
from ...ops.reductions import Reduction
from ...ops.spatial.windows import Pool2d
from ...ops.transformer.attending import Windowed
from ..codegen.context import Context
from ..codegen.python import call, listed, number, quote
from .fusion import Fused, GatedLinear

Rule = Callable[..., str | list[str]]
"""A list has one call for each output."""


def kernel(function: str, *arguments: object, **options: object) -> str:
    return call(f"kernels.{function}", *arguments, **options)


def unless(value: Any, default: Any) -> Any:
    return None if value == default else value


def function_name(op: ops.Op) -> str:
    """The op's key in the library's table of elementwise functions, quoted."""
    if isinstance(op, ops.Gelu) and op.approximate == "tanh":
        return quote("gelu_tanh")
    return quote(f"{op.name}_{op.rounding}" if isinstance(op, ops.Div | ops.Mod) and op.decides else op.name)


def bounds(op: ops.Clip) -> list[str | None]:
    return [None if bound is None else number(bound) for bound in (op.min, op.max)]


def activation(op: ops.Op) -> str:
    return kernel("Clip", *bounds(op)) if isinstance(op, ops.Clip) else function_name(op)


def elementwise(c: Context, op: ops.Op, *operands: str) -> str:
    return kernel("apply", function_name(op), *operands)


def lower_pow(c: Context, op: ops.Pow, base: str, exponent: str) -> str:
    if c.node.inputs[1].is_literal and (name := {2: "square", 3: "cube"}.get(c.node.inputs[1].data)):
        return kernel("apply", quote(name), base)
    return elementwise(c, op, base, exponent)


def lower_arange(c: Context, op: ops.Arange) -> str:
    start = number(op.start) if isinstance(op.start, float) else c.size(op.start)
    return kernel("arange", "m", c.size(op.count), start, op.step, quote(op.dtype.value))


def lower_reduction(c: Context, op: Reduction, x: str) -> str:
    return kernel("reduce", quote(op.name), x, listed(op.reduced), keepdims=op.keepdims)


def lower_slice(c: Context, op: ops.Slice, x: str) -> str:
    start, stop = map(c.size, op.span)
    return kernel("take_range", x, axis=op.axis, start=start, stop=stop, step=unless(op.step, 1))


def lower_split(c: Context, op: ops.Split, x: str) -> str:
    return kernel("split", x, op.axis, c.shape(op.sizes or ())) if len(c.node.outputs) > 1 else x


def pool(op: Pool2d) -> str:
    is_average = isinstance(op, ops.AvgPool2d)
    return kernel(
        "Pool",
        quote("avg" if is_average else "max"),
        kernel=op.kernel,
        stride=op.strides,
        padding=unless(op.padding, (0, 0)),
        ceil_mode=op.ceil_mode or None,
        count_include_pad=unless(getattr(op, "count_include_pad", True), True),
    )


def lower_conv2d(c: Context, op: ops.Conv2d, *operands: str, **epilogue: object) -> str:
    sizes = {"stride": unless(op.stride, (1, 1)), "padding": unless(op.padding, (0, 0))}
    sizes |= {"dilation": unless(op.dilation, (1, 1)), "groups": unless(op.groups, 1)}
    return kernel("conv2d", *operands, **sizes, **epilogue)


def lower_fused(c: Context, op: Fused, *operands: str) -> str:
    named = dict(zip(op.keywords, operands, strict=True))

    def weight_and_bias(product: ops.Op, prefix: str = "") -> list[str]:
        weight = named[f"{prefix}weight"]
        weight = kernel("transpose", weight, [1, 0]) if isinstance(product, ops.Matmul) else weight
        return [weight, *filter(None, [named.get(f"{prefix}bias")])]

    arguments = [named["x"], *weight_and_bias(op.product)]
    middle = {"residual": named.get("residual"), "activation": op.activation and activation(op.activation)}
    if not isinstance(op.product, ops.Conv2d):
        return kernel(
            "linear", *arguments, **middle, head=op.head and kernel("Head", *weight_and_bias(op.head, "head_"))
        )
    statistics = map(named.get, ("norm_weight", "norm_bias", "mean", "variance"))
    norm = op.norm and kernel("BatchNorm", *statistics, eps=op.norm.eps)
    return lower_conv2d(c, op.product, *arguments, norm=norm, **middle, pool=op.pool and pool(op.pool))


def lower_gated_linear(c: Context, op: GatedLinear, x: str, *weights: str) -> str:
    if len(weights) == 1:
        weights = (f"*{kernel('halves', weights[0])}" + ("" if op.gate_first else "[::-1]"),)
    return kernel("gated_linear", x, *weights, activation=activation(op.activation))


def lower_rope(c: Context, op: ops.Rope, q: str, k: str, cos: str, sin: str) -> list[str]:
    return [kernel("rope", x, cos, sin, interleaved=op.style == "interleaved") for x in (q, k)]


def lower_cache_write(c: Context, op: ops.CacheWrite, k: str, v: str, keys: str, values: str, slots: str) -> list[str]:
    return [kernel("write_cache", k, keys, slots), kernel("write_cache", v, values, slots)]


def lower_attention(c: Context, op: Windowed, *operands: str) -> str:
    required = op.operands.index("sinks?")
    options = {"scale": op.factor, "causal": getattr(op, "causal", None), "window": op.window, "softcap": op.softcap}
    return kernel(op.name, *operands[:required], **options, sinks=next(iter(operands[required:]), None))


def lower_int8_attention(c: Context, op: ops.Int8Attention, *operands: str) -> str:
    return kernel("int8_attention", *operands, scale=op.factor, window=op.window, softcap=op.softcap)


def lower_quantized_linear(c: Context, op: ops.Op, *operands: str) -> str:
    """The experts' form of a layer is its kernel with `ids`."""
    named = {name.removesuffix("?"): operand for name, operand in zip(op.operands, operands, strict=False)}
    ids = named.pop("ids", None)
    if isinstance(op, ops.WeightOnlyLinear | ops.ExpertWeightOnlyLinear):
        return kernel("weight_only_linear", *named.values(), bits=op.bits, ids=ids)
    dtype = quote(c.node.outputs[0].dtype.value)
    return kernel(op.name.removeprefix("expert_"), *named.values(), dtype=dtype, ids=ids)


def lower_latent_attention(c: Context, op: ops.LatentAttention, *operands: str) -> str:
    return kernel("latent_attention", *operands, scale=op.factor, value_size=op.value_size)


def lower_sdpa(c: Context, op: ops.Sdpa, q: str, k: str, v: str, mask: str | None = None) -> str:
    return kernel("sdpa", q, k, v, mask, scale=op.factor, causal=op.causal)


def beyond_its_rule(node: Node) -> bool:
    match node.op:
        case ops.Pad() as op:
            return op.mode != "constant"
        case ops.Mod() as op:
            return op.rounding == "floor" or node.inputs[0].dtype.is_integer
    return False


RULES: dict[type[ops.Op], Rule] = {
    **dict.fromkeys(
        (
            *(ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Maximum, ops.Minimum, ops.Equal, ops.Less, ops.Greater),
            *(ops.Where, ops.Neg, ops.Abs, ops.Exp, ops.Log, ops.Sqrt, ops.Rsqrt, ops.Sin, ops.Cos, ops.Erf),
            *(ops.Tanh, ops.Sigmoid, ops.Relu, ops.Silu, ops.Gelu, ops.Hardsigmoid, ops.Hardswish),
            *(ops.LessEqual, ops.GreaterEqual, ops.LogicalAnd, ops.LogicalOr, ops.LogicalXor, ops.LogicalNot),
            *(ops.Floor, ops.Ceil, ops.Round, ops.Mod),
        ),
        elementwise,
    ),
    ops.Pow: lower_pow,
    ops.Clip: lambda c, op, x: kernel("clip", x, *bounds(op)),
    ops.Cast: lambda c, op, x: kernel("cast", x, quote(op.to.value)),
    ops.Arange: lower_arange,
    ops.Matmul: lambda c, op, a, b: kernel("matmul", a, b),
    ops.Linear: lambda c, op, *operands: kernel("linear", *operands),
    ops.Conv2d: lower_conv2d,
    Fused: lower_fused,
    GatedLinear: lower_gated_linear,
    **dict.fromkeys((ops.MaxPool2d, ops.AvgPool2d), lambda c, op, x: kernel("pool2d", x, pool(op))),
    ops.BatchNorm: lambda c, op, *operands: kernel("batch_norm", *operands, eps=op.eps),
    ops.LayerNorm: lambda c, op, x, weight, bias=None: kernel("layer_norm", x, weight, bias, eps=op.eps),
    ops.RmsNorm: lambda c, op, x, weight: kernel("rms_norm", x, weight, eps=op.eps, plus_one=op.plus_one or None),
    **dict.fromkeys((ops.Softmax, ops.LogSoftmax, ops.Argmax), lambda c, op, x: kernel(op.name, x, axis=op.axis)),
    **dict.fromkeys((ops.Sum, ops.Mean, ops.Max, ops.Min), lower_reduction),
    ops.Identity: lambda c, op, x: x,
    ops.Reshape: lambda c, op, x: kernel("reshape", x, c.shape(op.shape)),
    ops.Flatten: lambda c, op, x: kernel("flatten", x, op.start_axis),
    ops.Expand: lambda c, op, x: kernel("expand", x, c.shape(op.shape)),
    ops.Transpose: lambda c, op, x: kernel("transpose", x, listed(op.perm)),
    ops.Slice: lower_slice,
    ops.Split: lower_split,
    ops.Concat: lambda c, op, *parts: kernel("concat", listed(parts), axis=op.axis),
    ops.Gather: lambda c, op, table, indices: kernel("gather", table, indices, axis=op.axis),
    ops.TakeAlong: lambda c, op, x, indices: kernel("take_along", x, indices, axis=op.axis),
    ops.TopK: lambda c, op, x: kernel("topk", x, k=op.k, axis=op.axis),
    ops.Pad: lambda c, op, x: kernel("pad", x, listed(op.pads), number(op.value)),
    ops.Rope: lower_rope,
    **dict.fromkeys((ops.Attention, ops.PagedAttention, ops.ExtendAttention), lower_attention),
    ops.LatentAttention: lower_latent_attention,
    ops.Int8Attention: lower_int8_attention,
    ops.Sdpa: lower_sdpa,
    ops.CacheWrite: lower_cache_write,
    ops.LatentWrite: lambda c, op, *operands: kernel("write_cache", *operands, op=quote(op.name)),
    **dict.fromkeys((ops.ExpertLinear, ops.ExpertSum), lambda c, op, *operands: kernel(op.name, *operands)),
    **dict.fromkeys(
        (
            ops.StaticLinear,
            ops.DynamicLinear,
            ops.WeightOnlyLinear,
            ops.ExpertDynamicLinear,
            ops.ExpertWeightOnlyLinear,
        ),
        lower_quantized_linear,
    ),
    Copy: lambda c, op, x: call("m.copy", x),
    Assign: lambda c, op, state, x: call("m.assign", state, x),
}
