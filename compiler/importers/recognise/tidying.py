"""Removes what changes nothing, and joins neighbours that are one op."""

from __future__ import annotations

from ...dtypes import BOOL, F32, DType
from ...ir import Node, Value
from ...ops import Cast, Expand, Reshape, Rsqrt, Softmax, Sqrt, Transpose
from ...ops.elementwise.arithmetic import Binary
from ...ops.norms import TrailingNorm
from ..translate.builder import GraphBuilder
from .indices import through_reshape, uniform

# The operand that leaves the other as it is, and whether it may come first too.
_NEUTRAL = {"add": (0, True), "sub": (0, False), "mul": (1, True), "div": (1, False), "pow": (1, False)}
_NEUTRAL |= {"logical_and": (True, True), "logical_or": (False, True)}


def without_no_ops(g: GraphBuilder, node: Node) -> Value | None:
    op, inputs, result = node.op, node.inputs, node.outputs[0]
    if len(node.outputs) > 1:
        return None
    same = len(inputs) == 1 and inputs[0].type == result.type
    if same and op.name in ("identity", "reshape", "flatten", "expand", "cast", "concat", "split", "pad"):
        return inputs[0]
    if same and (getattr(op, "perm", None) == tuple(range(result.rank)) or getattr(op, "step", None) == 1):
        return inputs[0]
    if op.name in _NEUTRAL and not op.decides:
        neutral, commutes = _NEUTRAL[op.name]
        for kept, other in (inputs, inputs[::-1]) if commutes else (inputs,):
            if uniform(g, other) == neutral:
                return g.expand(kept, *result.shape)
    if op.name == "where" and (chosen := uniform(g, inputs[0])) is not None:
        return g.expand(inputs[1 if chosen else 2], *result.shape)
    return None


def merged(g: GraphBuilder, node: Node) -> Value | None:
    op, result = node.op, node.outputs[0]
    if not node.inputs or (first := g.producer(node.inputs[0])) is None or not first.inputs:
        return None
    x = first.inputs[0]
    if op.name in ("reshape", "flatten") and first.op.name in ("reshape", "flatten"):
        return g.reshape(x, *result.shape)
    if isinstance(op, Transpose) and isinstance(first.op, Transpose):
        return g.transpose(x, *(first.op.perm[axis] for axis in op.perm))
    if op.name == first.op.name == "expand":
        return g.expand(x, *result.shape)
    if isinstance(op, Reshape) and first.op.name == "expand" and g.is_fixed(x):
        spread = (1,) * (node.inputs[0].rank - x.rank) + x.shape
        if (narrow := through_reshape(node, spread, 1)) is not None:
            return g.expand(g.reshape(x, *narrow), *result.shape)
    if op.name == first.op.name == "logical_not":
        return x
    if op.name == first.op.name == "cast" and _holds(node.inputs[0].dtype, x.dtype):
        return g.cast(x, result.dtype)
    return None


def _holds(wide: DType, narrow: DType) -> bool:
    if narrow is BOOL:
        return True
    return wide.is_float == narrow.is_float and wide is not BOOL and wide.itemsize > narrow.itemsize


def roots(g: GraphBuilder, node: Node) -> Value | None:
    """Other spellings of `sqrt` and `rsqrt`."""
    if node.op.name not in ("pow", "div") or node.op.decides or not node.outputs[0].dtype.is_float:
        return None
    a, b = node.inputs
    if node.op.name == "pow" and b.is_literal and abs(b.data) == 0.5:
        return g(Sqrt() if b.data > 0 else Rsqrt(), a)
    if node.op.name == "div" and a.is_literal and a.data == 1 and (root := g.made_by(b, Sqrt)):
        return g(Rsqrt(), root.inputs[0])
    return None


def without_expand(g: GraphBuilder, node: Node) -> Value | None:
    """An op that broadcasts needs no `expand` before it. One that is still needed comes after it, on less work."""
    op, result = node.op, node.outputs[0]
    if not (isinstance(op, Binary) or op.name in ("where", "cast", "logical_not")):
        return None
    narrow = [_unexpanded(g, value) for value in node.inputs]
    for position, value in enumerate(narrow):
        ranked = any(other.rank == result.rank for other in narrow[:position] + narrow[position + 1 :])
        if ranked and (inner := g.made_by(value, Reshape)) and only_adds_leading_axes(inner):
            narrow[position] = inner.inputs[0]
    if all(new is old for new, old in zip(narrow, node.inputs, strict=True)):
        return None
    return g.expand(g(op, *narrow), *result.shape)


def only_adds_leading_axes(reshape: Node) -> bool:
    before, after = reshape.inputs[0].shape, reshape.outputs[0].shape
    return after == (1,) * (len(after) - len(before)) + before


def _unexpanded(g: GraphBuilder, value: Value) -> Value:
    if not value.is_literal and (number := uniform(g, value)) is not None:
        return g.constant(number, value.dtype)
    node = g.made_by(value, Expand)
    return node.inputs[0] if node else value


def without_widening(g: GraphBuilder, node: Node) -> Value | None:
    """A composite op computes in float32 as it is, so half precision needs no casts around it."""
    result = node.outputs[0]
    if not isinstance(node.op, Cast) or not result.dtype.is_half or node.inputs[0].dtype is not F32:
        return None
    inner = g.made_by(node.inputs[0], Softmax, TrailingNorm)
    if inner is None:
        return None
    narrow = []
    for value in inner.inputs:
        if (cast := g.made_by(value, Cast)) and cast.inputs[0].dtype is result.dtype:
            narrow.append(cast.inputs[0])
        elif uniform(g, value) == 1:
            narrow.append(g.full(1, result.dtype, *value.shape))
        else:
            return None
    return g(inner.op, *narrow)
