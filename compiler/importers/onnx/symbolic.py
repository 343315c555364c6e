"""Follows the arithmetic that exporters do on sizes further than a builder folds it."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from ... import dims, ops
from ...ir import Value
from ...ops.contract.tensors import Array
from ..translate.sizes import truncated
from .builder import OnnxBuilder

_FINEST = 1024
"""The largest denominator. With it, float32 is exact enough to round sizes as fractions do."""
_DEEPEST = 12


def rounded(g: OnnxBuilder, x: Value, direction: str) -> Array | None:
    """The sizes that a float tensor such as `height * 0.5` gives by `floor`, `ceil` or `trunc`."""
    if not x.dtype.is_float or x.dtype.is_half or not g.is_fixed(x) or x.is_constant:
        return None
    if (found := _fraction(g, x, _DEEPEST)) is None:
        return None
    sizes, by = found[0].ravel().tolist(), found[1]
    if direction == "trunc":
        return np.array([truncated(g.bounds, size, by) for size in sizes], object).reshape(x.shape)
    return np.array([(size + (by - 1) * (direction == "ceil")) // by for size in sizes], object).reshape(x.shape)


def _fraction(g: OnnxBuilder, x: Value, depth: int) -> tuple[Array, int] | None:
    if not depth or not isinstance(x.type.numel, int) or x.type.numel > 8:
        return None
    if (array := g.known(x)) is not None:
        if array.dtype == object:
            return array, 1
        ratios = [Fraction(item) for item in array.ravel().tolist() if math.isfinite(item)]
        by = math.lcm(*(ratio.denominator for ratio in ratios))
        whole = np.array([int(ratio * by) for ratio in ratios], object)
        return (whole.reshape(array.shape), by) if by <= _FINEST and whole.size == array.size else None
    node = g.made_by(x, ops.Mul, ops.Div, ops.Reshape)
    parts = [part for value in node.inputs if (part := _fraction(g, value, depth - 1))] if node else []
    if not node or node.op.decides or len(parts) < len(node.inputs):
        return None
    (a, a_by), (b, b_by) = parts[0], parts[-1]
    if isinstance(node.op, ops.Reshape):
        return a.reshape(x.shape), a_by
    if isinstance(node.op, ops.Mul):
        return np.asarray(a * b, object), a_by * b_by
    divisor = b.flat[0]
    usable = b.size == 1 and dims.bounds(divisor)[1] < _FINEST and divisor > 0
    return (np.asarray(a * b_by, object), a_by * divisor) if usable else None
