"""Converters for elementwise ops and reductions, which keep whatever order of axes their operands have."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ... import dims, ops
from ...dtypes import BOOL, F32, F64, I32
from ..translate import composed
from .call import CONVERTERS, Call, converts
from .graph import Graph, Node, Port, library
from .products import with_bias
from .tensors import Tensor

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_SAME_NAME = """Abs Neg Exp Log Sqrt Rsqrt Sin Cos Tanh Sigmoid Erf Relu Elu Softplus Floor Ceil Round Sign Sub Mul Pow
Maximum Minimum Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr LogicalNot"""
_ONE_OP: dict[str, ops.Op] = {
    **{name: getattr(ops, name)() for name in _SAME_NAME.split()},
    "Rint": ops.Round(),
    "Relu6": ops.Clip(min=0, max=6),
    "RealDiv": ops.Div(),
    "TruncateDiv": ops.Div(rounding="trunc"),
    "FloorMod": ops.Mod(rounding="floor"),
    "TruncateMod": ops.Mod(rounding="trunc"),
    "Mod": ops.Mod(rounding="trunc"),
}


def _one_op(c: Call, *operands: Tensor) -> Tensor:
    return c.each(_ONE_OP[c.node.op], *operands)


def _square(c: Call, x: Tensor) -> Tensor:
    return c.each(ops.Mul(), x, x)


_COMPOSED: dict[str, Callable[..., Tensor]] = {
    "Square": _square,
    "SquaredDifference": lambda c, a, b: _square(c, c.each(ops.Sub(), a, b)),
    "Reciprocal": lambda c, x: composed.reciprocal(c.each, x),
    "Log1p": lambda c, x: composed.log1p(c.each, x),
    "Expm1": lambda c, x: composed.expm1(c.each, x),
    "Erfc": lambda c, x: c.each(ops.Sub(), 1, c.each(ops.Erf(), x)),
    "Softsign": lambda c, x: c.each(ops.Div(), x, c.each(ops.Add(), c.each(ops.Abs(), x), 1)),
    "Selu": lambda c, x: c.each(ops.Mul(), c.each(ops.Elu(alpha=_SELU_ALPHA), x), _SELU_SCALE),
    "LeakyRelu": lambda c, x: c.each(ops.LeakyRelu(slope=c["alpha"]), x),
    "Div": lambda c, a, b: c.each(ops.Div(rounding="none" if a.dtype.is_float else "trunc"), a, b),
    "DivNoNan": lambda c, a, b: c.each(ops.Div(), *_apart_from_zero(c, a, b)),
    "ClipByValue": lambda c, x, low, high: c.each(ops.Maximum(), c.each(ops.Minimum(), x, high), low),
    "AddN": lambda c, *terms: functools.reduce(functools.partial(c.each, ops.Add()), terms),
    "IsNan": lambda c, x: composed.is_nan(c.each, x),
    "IsInf": lambda c, x: composed.is_inf(c.each, x),
    "IsFinite": lambda c, x: c.each(ops.Less(), c.each(ops.Abs(), x), math.inf),
    "MulNoNan": lambda c, a, b: c.each(ops.Where(), c.each(ops.Equal(), b, 0), 0, c.each(ops.Mul(), a, b)),
    "Tan": lambda c, x: composed.tan(c.each, x),
    "Sinh": lambda c, x: composed.sinh(c.each, x),
    "Cosh": lambda c, x: composed.cosh(c.each, x),
    "SelectV2": lambda c, cond, a, b: c.each(ops.Where(), cond, a, b),
}
CONVERTERS.update(dict.fromkeys(_ONE_OP, _one_op) | _COMPOSED)


def _apart_from_zero(c: Call, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    is_zero = c.each(ops.Equal(), b, 0)
    return c.each(ops.Where(), is_zero, 0, a), c.each(ops.Where(), is_zero, 1, b)


@converts("FloorDiv")
def _floor_div(c: Call, a: Tensor, b: Tensor) -> Tensor:
    """TensorFlow takes the floor of the rounded quotient: its `1 // 0.1` is 10, where that of `div` is 9."""
    if a.dtype.is_float:
        return c.each(ops.Floor(), c.each(ops.Div(), a, b))
    return c.each(ops.Div(rounding="floor"), a, b)


@converts("Equal", "NotEqual")
def _equality(c: Call, a: Tensor, b: Tensor) -> Tensor:
    c.ignore("incompatible_shape_error")  # shapes that do not fit are refused either way
    return _one_op(c, a, b)


@converts("Add", "AddV2")
def _add(c: Call, a: Tensor, b: Tensor) -> Tensor:
    for x, bias, alone in zip((a, b), (b, a), c.sole_reader, strict=True):
        if alone and (biased := with_bias(c, x, bias)):
            return biased
    return c.each(ops.Add(), a, b)


@converts("BiasAdd")
def _bias_add(c: Call, x: Tensor, bias: Tensor) -> Tensor:
    first = c.choice("data_format", "NHWC", "NCHW") == "NCHW"
    return _add(c, x, bias.reshaped(-1, *[1] * (x.rank - 2)) if first else bias)


@converts("Select")
def _select(c: Call, cond: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """A vector picks whole rows."""
    return c.each(ops.Where(), cond.reshaped(*cond.shape, *[1] * (a.rank - cond.rank)), a, b)


@converts("Bucketize")
def _bucketize(c: Call, x: Tensor) -> Tensor:
    """The count of boundaries that are not above `x`."""
    boundaries, dtype = np.float32(c["boundaries"]), F64 if x.dtype is F64 else F32
    column = c.held(c.g.cast(x.plain, dtype)).reshaped(*x.shape, 1)
    above = c.each(ops.Greater(), c.constant(boundaries, dtype), column)
    count = c.g(ops.Sum(axes=(-1,)), c.each(ops.Cast(to=I32), above).plain)
    return c.each(ops.Sub(), boundaries.size, c.held(count))


@converts("Cast")
def _cast(c: Call, x: Tensor) -> Tensor:
    return x if (to := c.dtype("DstT")) is x.dtype else c.each(ops.Cast(to=to), x)


def _reduced(c: Call, x: Tensor, axes: list[int], keep: bool, op: Callable[..., ops.Op]) -> Tensor:
    """`op` takes the axes as `x` is held."""
    if not (gone := sorted({x.axis(axis) for axis in axes})):
        return x
    value = c.g(op(tuple(sorted(map(x.held_axis, gone)))), x.own)
    left = [axis for axis in x.order if keep or axis not in gone]
    return c.held(value, map(sorted(left).index, left))


@converts("Sum", "Mean", "Max", "Min", "All", "Any")
def _reduction(c: Call, x: Tensor, axes: Tensor) -> Tensor:
    whole_mean = c.node.op == "Mean" and x.dtype.is_integer
    kind: Any = ops.Sum if whole_mean else getattr(ops, {"All": "Min", "Any": "Max"}.get(c.node.op, c.node.op))
    numbers, keep = c.each(ops.Cast(to=I32), x) if x.dtype is BOOL else x, c["keep_dims"]
    along = c.ints(axes, "the axes")
    result = _reduced(c, numbers, along, keep, lambda held: kind(axes=held, keepdims=keep))
    if whole_mean:
        count = dims.product(x.sizes({x.axis(axis) for axis in along}))
        return c.each(ops.Div(rounding="trunc"), result, c.constant(count, x.dtype))
    return c.each(ops.Greater(), result, 0) if x.dtype is BOOL else result


@converts("Prod")
def _prod(c: Call, x: Tensor, axes: Tensor) -> Tensor:
    if x.rank != 1 or not x.dtype.is_integer or c.g.known(x.plain) is None or not c.ints(axes, "the axes"):
        y, along = c.g.widen(x.plain), sorted({x.axis(axis) for axis in c.ints(axes, "the axes")})
        for axis in along[::-1]:
            y = composed.product(c.g, y, axis)
        return c.held(c.g.cast(c.g.unsqueeze(y, *along) if c["keep_dims"] else y, x.dtype))
    product = dims.product(c.sizes(x, "the factors"))
    return c.constant(np.array([product] if c["keep_dims"] else product, object), x.dtype)


@converts("ArgMax", "ArgMin")
def _position(c: Call, x: Tensor, axis: Tensor) -> Tensor:
    kind = ops.Argmax if c.node.op == "ArgMax" else ops.Argmin
    x = c.each(ops.Cast(to=I32), x) if x.dtype is BOOL else x
    result = _reduced(c, x, [c.one(axis, "the axis")], False, lambda held: kind(axis=held[0]))
    return result if (to := c.dtype("output_type")) is result.dtype else c.each(ops.Cast(to=to), result)


@converts("Softmax", "LogSoftmax")
def _softmax(c: Call, x: Tensor) -> Tensor:
    axis = x.held_axis(-1)
    return c.held(c.g(getattr(ops, c.node.op)(axis=-1 if axis == x.rank - 1 else axis), x.own), x.order)


@converts("Cumsum")
def _cumsum(c: Call, x: Tensor, axis: Tensor) -> Tensor:
    along = x.held_axis(c.one(axis, "the axis"))
    return c.held(composed.cumsum(c.g, x.own, along, exclusive=c["exclusive"], reverse=c["reverse"]), x.order)


def undo_sort_keys(graph: Graph, node: Node, outputs: list[Port]) -> Node:
    """graphc's own export ranks floats by integers that have their order. This makes it rank the floats again."""

    def formula(port: Port, depth: int = 4) -> Any:
        if (made := graph.made_by(port, "Const")) and not made.attrs["value"].tensor.tensor_shape.dim:
            return library().make_ndarray(made.attrs["value"].tensor).item()
        if made := graph.made_by(port, "Bitcast", "IsNan"):
            return made.op, *graph.operands(made)
        made = graph.producer(graph.source(port))
        return (made.op, *(formula(each, depth - 1) for each in made.inputs)) if made and depth else None

    match formula(node.inputs[0]) if node.op == "TopKV2" and node.inputs else None:
        case "SelectV2", ("LogicalAnd", ("Less", ("Bitcast", wide), 0), ("LogicalNot", ("IsNan", x))), *branches:
            sizes = [("BitwiseAnd", ("Bitcast", wide), 2**bits - 1) for bits in (31, 63)]
            source = graph.operands(cast) if wide != x and (cast := graph.made_by(wide, "Cast")) else [wide]
            read = map(graph.source, (*outputs, *(port for each in graph.nodes.values() for port in each.inputs)))
            if source == [x] and branches in [[("Neg", size), size] for size in sizes] and Port(node.name) not in read:
                return replace(node, inputs=(wide, *node.inputs[1:]))
    return node


@converts("TopK", "TopKV2")
def _top_k(c: Call, x: Tensor, k: Tensor | None = None) -> list[Tensor]:
    c.ignore("sorted")  # without it any order is right, so the sorted one is too
    count, dtype = (c["k"], I32) if k is None else (c.one(k, "k"), c.dtype("index_type"))
    values, indices = composed.top_k(c.g, x.own, count, x.held_axis(-1), largest=True, first_wins=True)
    return [c.held(values, x.order), c.held(c.g.cast(indices, dtype), x.order)]
