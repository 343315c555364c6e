"""Recognises `linear`, and what belongs inside it or a convolution."""

from __future__ import annotations

from ...ir import Node, Value
from ...ops import Add, Linear, Matmul, Pad, Reshape, Transpose
from ..translate.draft import Draft

_CONVOLUTIONS = ("conv1d", "conv2d", "conv_transpose2d")


def linear(d: Draft, node: Node) -> Value | None:
    """A product with a matrix of weights."""
    if not isinstance(node.op, Matmul) or node.inputs[1].rank != 2 or not node.outputs[0].dtype.is_float:
        return None
    x, matrix = node.inputs
    if (swapped := d.made_by(matrix, Transpose)) and swapped.inputs[0].name in d.weights:
        return d(Linear(), x, swapped.inputs[0])
    return d(Linear(), x, d.transposed_weight(matrix)) if matrix.name in d.weights else None


def along(d: Draft, value: Value, result: Value, axis: int, count: int = 1) -> Value | None:
    """The value as a tensor of those `count` axes of the result, if it is a stored one that spans just them."""
    sizes = result.shape[axis:][:count]
    spread = (1,) * (result.rank - value.rank) + value.shape
    if spread != (1,) * axis + sizes + (1,) * (result.rank - axis - count):
        return None
    stored = node.inputs[0] if (node := d.made_by(value, Reshape)) else value
    if stored.name not in d.weights and not stored.is_constant:
        return None
    if stored.name in d.weights and stored.shape != sizes and not d.keyed:
        return d.weight(d.labels[stored.name], d.array(stored).reshape(sizes), stored.dtype)
    return d.reshape(stored, *sizes)


def with_bias(d: Draft, node: Node) -> Value | None:
    if not isinstance(node.op, Add):
        return None
    for total, other in (node.inputs, node.inputs[::-1]):
        product = d.producer(total)
        if product is None or len(product.inputs) != 2 or d.readers[total.name] > 1:
            continue
        if product.op.name in ("linear", *_CONVOLUTIONS) and total.type == node.outputs[0].type:
            bias = along(d, other, total, total.rank - 1 if product.op.name == "linear" else 1)
            if bias is not None:
                d.path = product.name
                return d(product.op, *product.inputs, bias)
    return None


def over_leading_axes(d: Draft, node: Node) -> Value | None:
    """`linear` takes any rank, so it needs no rows made before it and unmade after."""
    if not isinstance(node.op, Reshape) or not (product := d.made_by(node.inputs[0], Linear)):
        return None
    rows, shape = product.inputs[0], node.outputs[0].shape
    if not d.made_by(rows, Reshape) or d.readers[node.inputs[0].name] > 1 or shape[-1:] != node.inputs[0].shape[-1:]:
        return None
    d.path = d.made_by(rows, Reshape).name
    whole = d.reshape(rows, *shape[:-1], rows.shape[-1])
    d.path = product.name
    return d(Linear(), whole, *product.inputs[1:])


def with_padding(d: Draft, node: Node) -> Value | None:
    """Even borders of zeros, as a convolution's own padding."""
    if node.op.name != "conv2d" or not (border := d.made_by(node.inputs[0], Pad)):
        return None
    pads = border.op.pads
    if border.op != Pad(pads=pads) or any(a != b for a, b in pads) or pads[0][0] or pads[1][0]:
        return None
    padding = tuple(own + pair[0] for own, pair in zip(dict(node.op)["padding"], pads[2:], strict=True))
    return d(node.op.replace(padding=padding), border.inputs[0], *node.inputs[1:])
