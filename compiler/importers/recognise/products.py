"""Recognises `linear`, and what belongs inside it or a convolution."""

from __future__ import annotations

from ...ir import Node, Value
from ...ops import Add, Linear, Matmul, Pad, Reshape, Transpose
from ..translate.builder import GraphBuilder


def linear(g: GraphBuilder, node: Node) -> Value | None:
    """A product with a matrix of weights."""
    if not isinstance(node.op, Matmul) or node.inputs[1].rank != 2 or not node.outputs[0].dtype.is_float:
        return None
    x, matrix = node.inputs
    if (swapped := g.made_by(matrix, Transpose)) and swapped.inputs[0].name in g.weights:
        return g(Linear(), x, swapped.inputs[0])
    return g(Linear(), x, g.transposed_weight(matrix)) if matrix.name in g.weights else None


def along(g: GraphBuilder, value: Value, result: Value, axis: int, count: int = 1) -> Value | None:
    """The value as a tensor of those `count` axes of the result, if it is a stored one that spans just them."""
    sizes = result.shape[axis:][:count]
    spread = (1,) * (result.rank - value.rank) + value.shape
    if spread != (1,) * axis + sizes + (1,) * (result.rank - axis - count):
        return None
    stored = node.inputs[0] if (node := g.made_by(value, Reshape)) else value
    if stored.name not in g.weights and not stored.is_constant:
        return None
    if stored.name in g.weights and stored.shape != sizes and not g.keyed:
        return g.weight(g.labels[stored.name], g.array(stored).reshape(sizes), stored.dtype)
    return g.reshape(stored, *sizes)


def open_bias_axis(node: Node) -> int | None:
    """The axis of the result that a bias would run along, if the node is a product that has none and can take one."""
    product = len(node.inputs) == 2 and len(node.op.operands) > 2 and node.op.as_product(*node.input_types)
    return product.bias_axis % node.outputs[0].rank if product else None


def with_bias(g: GraphBuilder, node: Node) -> Value | None:
    if not isinstance(node.op, Add):
        return None
    for total, other in (node.inputs, node.inputs[::-1]):
        product = g.producer(total)
        if product is None or g.readers[total.name] > 1 or total.type != node.outputs[0].type:
            continue
        if (axis := open_bias_axis(product)) is not None and (bias := along(g, other, total, axis)):
            g.path = product.name
            return g(product.op, *product.inputs, bias)
    return None


def over_leading_axes(g: GraphBuilder, node: Node) -> Value | None:
    """`linear` takes any rank, so it needs no rows made before it and unmade after."""
    if not isinstance(node.op, Reshape) or not (product := g.made_by(node.inputs[0], Linear)):
        return None
    rows, shape = product.inputs[0], node.outputs[0].shape
    if not g.made_by(rows, Reshape) or g.readers[node.inputs[0].name] > 1 or shape[-1:] != node.inputs[0].shape[-1:]:
        return None
    g.path = g.made_by(rows, Reshape).name
    whole = g.reshape(rows, *shape[:-1], rows.shape[-1])
    g.path = product.name
    return g(Linear(), whole, *product.inputs[1:])


def with_padding(g: GraphBuilder, node: Node) -> Value | None:
    """Even borders of zeros, as a convolution's own padding."""
    if node.op.name != "conv2d" or not (border := g.made_by(node.inputs[0], Pad)):
        return None
    pads = border.op.pads
    if border.op != Pad(pads=pads) or any(a != b for a, b in pads) or pads[0][0] or pads[1][0]:
        return None
    padding = tuple(own + pair[0] for own, pair in zip(dict(node.op)["padding"], pads[2:], strict=True))
    return g(node.op.replace(padding=padding), border.inputs[0], *node.inputs[1:])
