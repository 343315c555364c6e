"""One rule for each op. A rule gets the op and an expression for each operand, and returns an expression."""

from __future__ import annotations

from typing import Any

from ... import ops
from ...dtypes import F32, F64, DType
from ...ir import Node
from ...ops.internal import Assign, Copy, MatmulAdd
from ...ops.reductions import Reduction
from ...ops.spatial.windows import Pool2d
from ...parallel.ops import AllGather, AllReduce, OwnSlice, Places
from ..codegen.context import Context, Rule, attention_options, direct
from ..codegen.python import call, listed, nested, number, quote

DEVICE = "self.anchor.device"


def bare(c: Context, position: int, tensor: str) -> str:
    """The operand as a Python number if it is one, for the functions that take either."""
    value = c.node.inputs[position]
    return number(value.data, F32 if value.is_wide_number else value.dtype) if value.is_literal else tensor


def widened(c: Context, function: str, *arguments: object, **options: object) -> str:
    if c.dtype.is_half:
        return c.helper("widened", function, *arguments, **options)
    return call(function, *arguments, **options)


def dtype(type: DType) -> str:
    return f"torch.{type}"


def unless(value: Any, default: Any) -> Any:
    """A pair as one number where both are alike, and None where it is the default."""
    value = value[0] if isinstance(value, tuple) and len(set(value)) == 1 else value
    return None if value == default else value


def infix(operator: str) -> Rule:
    return lambda c, op, a, b: f"{a} {operator} {bare(c, 1, b)}"


def lower_mul(c: Context, op: ops.Mul, a: str, b: str) -> str:
    return f"{b} * {bare(c, 0, a)}" if c.node.inputs[0].is_literal else f"{a} * {bare(c, 1, b)}"


def takes_wide_number(node: Node) -> bool:
    return isinstance(node.op, ops.Mul) or (node.op == ops.Div() and not node.inputs[0].is_literal)


def reduction(method: str) -> Rule:
    def lower(c: Context, op: Reduction, x: str) -> str:
        integer = c.dtype.is_integer and method == "sum"  # torch would widen it to int64
        return call(
            f"{x}.{method}", listed(op.reduced), keepdim=op.keepdims or None, dtype=f"{x}.dtype" if integer else None
        )

    return lower


def lower_pool(c: Context, op: Pool2d, x: str) -> str:
    stride = None if op.strides == op.kernel else unless(op.strides, None)
    options = {"stride": stride, "padding": unless(op.padding, 0), "ceil_mode": op.ceil_mode or None}
    counted = unless(op.count_include_pad, True) if isinstance(op, ops.AvgPool2d) else None
    return call(f"F.{op.name}", x, unless(op.kernel, None), **options, count_include_pad=counted)


def lower_div(c: Context, op: ops.Div, a: str, b: str) -> str:
    if not op.decides:
        return f"{a} / {bare(c, 1, b)}"
    mode = f'"{op.rounding}"'
    if c.dtype.is_half:  # torch would round the quotient to half precision before taking the floor
        return call("torch.div", f"{a}.float()", f"{b}.float()", rounding_mode=mode) + f".to({a}.dtype)"
    return call("torch.div", a, bare(c, 1, b), rounding_mode=mode)


def lower_clip(c: Context, op: ops.Clip, x: str) -> str:
    low, high = (None if bound is None else number(bound, c.dtype) for bound in (op.min, op.max))
    return call(f"{x}.clamp", min=low, max=high)


def lower_arange(c: Context, op: ops.Arange) -> str:
    if isinstance(op.start, float) or isinstance(op.step, float):
        steps = call("torch.arange", c.size(op.count), dtype="torch.float64", device=DEVICE)
        return f"({op.start} + {op.step} * {steps}).to({dtype(op.dtype)})"
    stop = c.size(op.start + op.count * op.step if isinstance(op.stop, float) else op.stop)
    return call("torch.arange", c.size(op.start), stop, op.step, device=DEVICE) + f".to({dtype(op.dtype)})"


def lower_slice(c: Context, op: ops.Slice, x: str) -> str:
    start, stop = op.span
    low, high = (start, stop) if op.step > 0 else (stop + 1, start + 1)
    lead, step = ":, " * op.axis, f":{abs(op.step)}" if abs(op.step) > 1 else ""
    span = f"{x}[{lead}{c.size(low) if low != 0 else ''}:{c.size(high)}"
    if op.step > 0:
        return f"{span}{step}]"
    return f"{span}].flip({op.axis})" + (f"[{lead}:{step}]" if step else "")  # torch has no negative step


def lower_gather(c: Context, op: ops.Gather, table: str, indices: str) -> str:
    picked = f"{table}[{':, ' * op.axis}{indices}]"
    return picked if c.node.inputs[1].rank else f"{picked}.clone()"  # one index gives a view, which state would change


def lower_pad(c: Context, op: ops.Pad, x: str) -> str:
    pads = [amount for pair in reversed(op.pads) for amount in pair]
    if op.mode != "constant":
        return call("F.pad", x, pads[:-4], mode=quote(op.mode))
    if c.dtype.is_integer and float(op.value) != op.value:  # F.pad takes its value as a float64
        return f"F.pad({x} - {op.value}, {pads}) + {op.value}"
    return call("F.pad", x, pads, value=number(op.value, c.dtype) if op.value else None)


def lower_take_along(c: Context, op: ops.TakeAlong, x: str, indices: str) -> str:
    wrapped = f"torch.where({indices} < 0, {indices} + {x}.shape[{op.axis}], {indices})"
    return f"{x}.gather({op.axis}, {wrapped}.long())"


def lower_convolution(c: Context, op: ops.Op, *operands: str) -> str:
    options = {key: unless(value, 0 if key.endswith("padding") else 1) for key, value in op}
    return widened(c, f"F.{op.name}", *operands, **options)


def lower_resize(c: Context, op: ops.Resize, x: str) -> str:
    options = {"mode": quote(op.mode.replace("_", "-")), "align_corners": op.align_corners or None}
    return widened(c, "F.interpolate", x, size=c.shape(op.size), **options)


def lower_cumsum(c: Context, op: ops.Cumsum, x: str) -> str:
    if c.dtype.is_half:  # on a GPU, the totals would be rounded at each step
        return f"{x}.float().cumsum({op.axis}).to({x}.dtype)"
    return call(f"{x}.cumsum", op.axis, dtype=f"{x}.dtype" if c.dtype.is_integer else None)


def lower_group_norm(c: Context, op: ops.GroupNorm, *operands: str) -> str:
    is_half = c.dtype.is_half  # the half-precision kernels round the statistics
    x, *affine = (f"{operand}.float()" if is_half else operand for operand in operands)
    normed = call("torch.group_norm", x, op.groups, *affine, eps=op.eps)
    return f"{normed}.to({operands[0]}.dtype)" if is_half else normed


def lower_rope(c: Context, op: ops.Rope, q: str, k: str, cos: str, sin: str) -> str:
    return ", ".join(c.helper("rope", x, cos, sin, interleaved=op.style == "interleaved" or None) for x in (q, k))


def attending(helper: str) -> Rule:
    return lambda c, op, *operands: c.helper(helper, *operands, **attention_options(op))


def lower_attention(c: Context, op: ops.Attention, *operands: str) -> str:
    return attending("packed_attention" if op.is_plain(*operands) else "windowed_attention")(c, op, *operands)


def lower_paged_attention(c: Context, op: ops.PagedAttention, *operands: str) -> str:
    if op.is_plain(*operands):
        return attending("paged_attention")(c, op, *operands)
    return attending("extend_attention")(c, op, *operands[:5], "None", *operands[5:])


def lower_rms_norm(c: Context, op: ops.RmsNorm, x: str, weight: str) -> str:
    if op.plus_one:
        weight = f"1 + {weight}.float()" if c.dtype.is_half else f"1 + {weight}"
    return c.helper("rms_norm", x, weight, eps=op.eps)


def lower_route(c: Context, op: ops.Route, *operands: str) -> str:
    groups = (op.groups, op.kept_groups, op.group_top) if op.limits_groups else None
    options = {"sigmoid": op.score == "sigmoid" or None, "groups": groups, "renormalize": op.renormalize or None}
    return c.helper("route", *operands, k=op.k, **options, scale=unless(op.scale, 1))


def beyond_its_rule(node: Node) -> bool:
    match node.op:
        case ops.Rope() as op:
            return op.is_partial(*node.inputs)
        case ops.Pad() as op if op.mode != "constant":  # F.pad takes the last axes of a float batch of channels
            x = node.inputs[0]
            return not (x.dtype.is_float and 3 <= x.rank <= 5 and op.pads[:2] == ((0, 0), (0, 0)))
        case ops.Resize() as op:  # in float64, torch finds other elements nearest
            return op.picks and node.inputs[0].dtype is F64
    return False


RULES: dict[type[ops.Op], Rule] = {
    ops.Add: infix("+"),
    ops.Sub: infix("-"),
    ops.Mul: lower_mul,
    ops.Div: lower_div,
    ops.Pow: infix("**"),
    ops.Equal: infix("=="),
    ops.Less: infix("<"),
    ops.Greater: infix(">"),
    ops.NotEqual: infix("!="),
    ops.LessEqual: infix("<="),
    ops.GreaterEqual: infix(">="),
    ops.LogicalAnd: infix("&"),
    ops.LogicalOr: infix("|"),
    ops.LogicalXor: infix("^"),
    ops.LogicalNot: lambda c, op, x: f"~{x}",
    ops.Mod: lambda c, op, a, b: widened(c, "torch.remainder" if op.rounding == "floor" else "torch.fmod", a, b),
    **{
        op: direct(f"torch.{op.name}")
        for op in (
            *(ops.Maximum, ops.Minimum, ops.Where, ops.Abs, ops.Exp, ops.Log, ops.Sqrt, ops.Rsqrt),
            *(ops.Sin, ops.Cos, ops.Erf, ops.Tanh, ops.Sigmoid, ops.Relu, ops.Floor, ops.Ceil, ops.Round, ops.Sign),
        )
    },
    ops.Neg: lambda c, op, x: f"-{x}",
    **{op: direct(f"F.{op.name}") for op in (ops.Silu, ops.Softplus, ops.Hardsigmoid, ops.Hardswish)},
    ops.LeakyRelu: lambda c, op, x: widened(c, "F.leaky_relu", x, negative_slope=op.slope),
    ops.Elu: lambda c, op, x: widened(c, "F.elu", x, alpha=unless(op.alpha, 1)),
    ops.Gelu: lambda c, op, x: call("F.gelu", x, approximate='"tanh"' if op.approximate == "tanh" else None),
    ops.Clip: lower_clip,
    ops.Cast: lambda c, op, x: f"{x}.to({dtype(op.to)})",
    ops.Constant: lambda c, op: call("torch.tensor", nested(op.value), dtype=dtype(op.dtype), device=DEVICE),
    ops.Arange: lower_arange,
    ops.Matmul: lambda c, op, a, b: widened(c, "torch.matmul", a, b),
    ops.Linear: lambda c, op, *operands: widened(c, "F.linear", *operands),
    MatmulAdd: lambda c, op, x, weight, bias: widened(c, "F.linear", x, f"{weight}.T", bias),
    **dict.fromkeys((ops.Conv1d, ops.Conv2d, ops.ConvTranspose2d), lower_convolution),
    **dict.fromkeys(
        (ops.AdaptiveAvgPool2d, ops.AdaptiveMaxPool2d),
        lambda c, op, x: widened(c, f"F.{op.name}", x, output_size=unless(op.size, None)),
    ),
    ops.Resize: lower_resize,
    ops.GroupNorm: lower_group_norm,
    ops.MaxPool2d: lower_pool,
    ops.AvgPool2d: lower_pool,
    ops.BatchNorm: lambda c, op, *operands: c.helper("batch_norm", *operands, eps=op.eps),
    ops.LayerNorm: lambda c, op, x, weight, *bias: call(
        "F.layer_norm", x, f"{weight}.shape", weight, *bias, eps=op.eps
    ),
    ops.RmsNorm: lower_rms_norm,
    ops.Softmax: lambda c, op, x: f"{x}.softmax({op.axis})",
    ops.LogSoftmax: lambda c, op, x: c.helper("fine_log_softmax", x, dim=op.axis),
    **dict.fromkeys((ops.Argmax, ops.Argmin), lambda c, op, x: f"{x}.{op.name}({op.axis})"),
    ops.TopK: lambda c, op, x: call(f"{x}.topk", op.k, op.axis),
    ops.Cumsum: lower_cumsum,
    ops.Sum: reduction("sum"),
    ops.Mean: reduction("mean"),
    ops.Max: reduction("amax"),
    ops.Min: reduction("amin"),
    ops.Identity: lambda c, op, x: x,
    ops.Reshape: lambda c, op, x: f"{x}.reshape({c.shape(op.shape)})",
    ops.Flatten: lambda c, op, x: f"{x}.flatten({op.start_axis})",
    ops.Expand: lambda c, op, x: f"{x}.expand({c.shape(op.shape)})",
    ops.Transpose: lambda c, op, x: f"{x}.permute({listed(op.perm)})",
    ops.Slice: lower_slice,
    ops.Split: lambda c, op, x: f"{x}.split({c.shape(op.sizes)}, {op.axis})" if op.parts > 1 else x,
    ops.Concat: lambda c, op, *parts: f"torch.cat({listed(parts)}, {op.axis})",
    ops.Gather: lower_gather,
    ops.TakeAlong: lower_take_along,
    ops.Pad: lower_pad,
    ops.Rope: lower_rope,
    ops.Attention: lower_attention,
    ops.Sdpa: attending("attend"),
    ops.PagedAttention: lower_paged_attention,
    ops.ExtendAttention: attending("extend_attention"),
    ops.LatentAttention: lambda c, op, *operands: c.helper(
        "latent_attention", *operands, scale=op.factor, value_size=op.value_size
    ),
    ops.LatentWrite: lambda c, op, *operands: c.helper("latent_write", *operands),
    ops.CacheWrite: lambda c, op, *operands: c.helper("cache_write", *operands),
    ops.CausalConv: lambda c, op, *operands: c.helper("causal_conv", *operands, block_size=op.block_size),
    ops.GatedDeltaRule: lambda c, op, *operands: c.helper(
        "gated_delta_rule", *operands, block_size=op.block_size, scale=op.factor, normalize=op.normalize or None
    ),
    ops.Route: lower_route,
    ops.ExpertLinear: lambda c, op, *operands: c.helper("expert_linear", *operands),
    ops.ExpertSum: lambda c, op, *operands: c.helper("expert_sum", *operands),
    ops.Quantize: lambda c, op, *operands: c.helper("quantize", *operands),
    ops.QuantizePerToken: lambda c, op, x: c.helper("quantize_per_token", x, levels=op.levels),
    **{
        op: lambda c, op, *operands: c.helper(op.name, *operands, dtype=dtype(op.dtype))
        for op in (ops.Dequantize, ops.StaticLinear, ops.DynamicLinear, ops.ExpertDynamicLinear)
    },
    **{
        op: lambda c, op, *operands: c.helper(op.name, *operands, bits=op.bits)
        for op in (ops.WeightOnlyLinear, ops.ExpertWeightOnlyLinear)
    },
    Copy: lambda c, op, x: f"{x}.clone(memory_format=torch.contiguous_format)",
    Assign: lambda c, op, state, x: f"{state}.copy_({x}.detach())",
    # The ops of a rank's graph. They call torch.distributed.
    AllReduce: lambda c, op, x: c.helper("all_reduce", x),
    AllGather: lambda c, op, x: c.helper("all_gather", x, op.axis, *map(listed, op.pattern)),
    OwnSlice: lambda c, op, x: call("ranks.own_slice", x, op.axis, *map(listed, op.pattern)),
    Places: lambda c, op: c.helper("places", op.parts, DEVICE),
}
