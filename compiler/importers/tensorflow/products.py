"""Converters for matrix products. One with a stored matrix is a `linear`, and takes in the bias that follows it."""

from __future__ import annotations

import re

from ... import dims, ops
from ...errors import GraphcError
from ...ir import Value
from ..recognise.products import open_bias_axis
from ..translate.einsum import einsum
from .call import Call, converts
from .tensors import Computed, Stored, Tensor, before_reshape, reshape

_DENSE = re.compile(r"([\w.]*)(?P<inner>\w+),\2(\w+)->\1\3")
"""An equation that sums the last axes of a tensor against the first of a kernel, as Keras's attention has them."""


@converts("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def _matmul(c: Call, a: Tensor, b: Tensor) -> Tensor:
    flags = ("transpose_a", "transpose_b") if c.node.op == "MatMul" else ("adj_x", "adj_y")
    if c.node.op == "BatchMatMulV3" and c.dtype("Tout") is not a.dtype:
        raise GraphcError("a result in another dtype is not implemented")
    a, b = (
        x.transposed(*range(x.rank - 2), x.rank - 1, x.rank - 2) if c[flag] else x
        for x, flag in zip((a, b), flags, strict=True)
    )
    if isinstance(b, Stored) and b.rank == 2:
        return c.held(_linear(c, a.plain, b.laid((1, 0), "weight")))
    return c.held(c.g(ops.Matmul(), a.plain, b.plain))


def _linear(c: Call, x: Value, weight: Value) -> Value:
    """tensordot merges the leading axes of `x` and parts them again, which `linear` has no need of."""
    earlier = before_reshape(c.g, x)
    merged = earlier.rank > x.rank and earlier.shape[-1] == x.shape[-1] and earlier.shape[0] != x.shape[0]
    y = c.g(ops.Linear(), earlier if merged else x, weight)
    return reshape(c.g, y, (*x.shape[:-1], y.shape[-1]))


@converts("Einsum")
def _einsum(c: Call, *operands: Tensor) -> Tensor:
    equation, x, kernel = c["equation"], operands[0], operands[-1]
    dense = _DENSE.fullmatch(equation)
    if dense and isinstance(kernel, Stored) and not re.search(r"(\w).*\1", "".join(dense.groups())):
        count = len(dense["inner"])
        rows, inner, columns = x.shape[:-count], kernel.shape[:count], kernel.shape[count:]
        if x.shape[-count:] == inner:
            weight = kernel.reshaped(dims.product(inner), -1).laid((1, 0), "weight")
            return c.held(_linear(c, x.reshaped(*rows, weight.shape[1]).plain, weight)).reshaped(*rows, *columns)
    return c.held(einsum(c.g, equation, *(each.plain for each in operands)))


def with_bias(c: Call, x: Tensor, bias: Tensor) -> Tensor | None:
    """`x + bias`, if `x` comes from a product or a convolution that can take that bias as its own."""
    if not isinstance(x, Computed) or not isinstance(bias, Stored) or bias.rank > x.rank:
        return None
    g, crops = c.g, list[ops.Op]()
    result = value = before_reshape(g, x.value)
    while (node := g.producer(value)) and isinstance(node.op, ops.Slice) and node.op.axis > 1:
        crops.insert(0, node.op)
        value = node.inputs[0]
    if node is None or (axis := open_bias_axis(node)) is None or (crops and axis != 1):
        return None
    bias = bias.with_rank(x.rank).transposed(*x.order)
    if bias.type.numel != value.shape[axis]:
        return None
    # In memory, the axes that the bias covers must be just the features.
    if covered := [index for index, size in enumerate(bias.shape) if size != 1]:
        sizes, start, stop = x.sizes(x.order), covered[0], covered[-1] + 1
        inside = dims.product(result.shape[axis + 1 :])
        if bias.shape[start:stop] != sizes[start:stop] or dims.product(sizes[stop:]) != inside:
            return None
    path, g.path = g.path, node.name
    value = g(node.op, *node.inputs, bias.reshaped(-1).laid([0], "bias"))
    for crop in crops:
        value = g(crop, value)
    g.path = path
    return Computed(g, x.type, x.order, reshape(g, value, x.value.shape))
