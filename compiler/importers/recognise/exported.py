"""Recognises ops that ONNX's exporters and its own definitions write in parts."""

from __future__ import annotations

from ...ir import Node, Value
from ...ops import Add, Div, Exp, GroupNorm, Log, LogSoftmax, Max, Mul, Reshape, Softmax, Sub, Sum, Transpose
from ..translate.builder import GraphBuilder
from .indices import uniform
from .products import along


def softmax(g: GraphBuilder, node: Node) -> Value | None:
    """`exp(s) / sum(exp(s))` or `s - log(sum(exp(s)))`, where `s` is `x - max(x)`."""
    if not isinstance(node.op, Div | Sub) or node.op.decides:
        return None
    first, second = node.inputs
    log = g.made_by(second, Log) if isinstance(node.op, Sub) else None
    total = g.made_by(log.inputs[0] if log else second, Sum)
    if not total or not (power := g.made_by(total.inputs[0], Exp)) or not (shift := g.made_by(power.inputs[0], Sub)):
        return None
    x, top = shift.inputs[0], g.made_by(shift.inputs[1], Max)
    alike = top and top.inputs[0] is x and top.op.axes == total.op.axes and top.op.keepdims and total.op.keepdims
    whole = (log and first is power.inputs[0]) or (isinstance(node.op, Div) and first is total.inputs[0])
    if not alike or not whole or len(total.op.axes) != 1:
        return None
    return g((LogSoftmax if log else Softmax)(axis=total.op.axes[0]), x)


def group_norm(g: GraphBuilder, node: Node) -> Value | None:
    """An instance norm of `x` reshaped to `[N, groups, -1]`, reshaped back, scaled and shifted."""
    if not isinstance(node.op, Add) or not (scaling := g.made_by(node.inputs[0], Mul)):
        return None
    back = g.made_by(scaling.inputs[0], Reshape)
    norm = back and g.made_by(back.inputs[0], GroupNorm)
    if not norm or not (apart := g.made_by(norm.inputs[0], Reshape)):
        return None
    x, groups = apart.inputs[0], norm.op.groups
    plain = all(_is_all(g, value, number) for value, number in zip(norm.inputs[1:], (1, 0), strict=False))
    if not plain or not x.type == back.outputs[0].type == node.outputs[0].type or x.rank < 2:
        return None
    weight, bias = (along(g, each.inputs[1], x, 1) for each in (scaling, node))
    if weight is None or bias is None or norm.inputs[0].shape[0] != x.shape[0] or x.shape[1] % groups != 0:
        return None
    return g(norm.op, x, weight, bias)


def swap_of_batches(g: GraphBuilder, node: Node) -> Value | None:
    """The last two axes swapped while the others are merged, as the dynamo exporter does to attention's keys."""
    swap = g.made_by(node.inputs[0], Transpose) if isinstance(node.op, Reshape) else None
    if not swap or swap.op.perm != (0, 2, 1) or not (merge := g.made_by(swap.inputs[0], Reshape)):
        return None
    result = node.outputs[0]
    if result.rank < 4 or result.shape[-2:] != swap.outputs[0].shape[1:]:
        return None
    return g.swap(g.reshape(merge.inputs[0], *result.shape[:-2], *swap.inputs[0].shape[1:]), -1, -2)


def _is_all(g: GraphBuilder, value: Value, number: int) -> bool:
    """A weight that has a key in the model's checkpoints may hold something else in the next one."""
    stored = g.known(value) if value.name in g.weights and not g.keyed else None
    return uniform(g, value) == number if stored is None else bool((stored == number).all())
