"""Recognises activations and norms that were written out in arithmetic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ... import ops
from ...ir import Node, Value
from ...ops.norms import TrailingNorm
from ..translate.builder import GraphBuilder
from .indices import uniform
from .polynomials import Polynomial, expanded, nearby, same, term
from .products import along

_TANH_SLOPE, _TANH_CUBE = math.sqrt(2 / math.pi), 0.044715


def activation(g: GraphBuilder, node: Node) -> Value | None:
    if not isinstance(node.op, ops.Mul | ops.Div | ops.Add) or not node.outputs[0].dtype.is_float:
        return None
    around = list(nearby(g, node.inputs, 4))
    for gate in (value for value in around if g.made_by(value, ops.Erf, ops.Tanh, ops.Sigmoid, ops.Clip)):
        inner = g.made_by(gate, ops.Op)
        behind = nearby(g, inner.inputs, 2) if isinstance(inner.op, ops.Clip) else ()
        for x in (value for value in (*around, *behind) if value.type == gate.type == node.outputs[0].type):
            whole = expanded(g, g.unfolded(node.op, *node.inputs), [x])
            argument = expanded(g, inner.inputs[0], [x])
            for op, outside, inside in _gated_forms(inner.op, x, gate):
                if same(whole, outside, x.dtype) and same(argument, inside, x.dtype):
                    return g(op, x)
    return None


def _gated_forms(op: ops.Op, x: Value, gate: Value) -> list[tuple[ops.Op, Polynomial, Polynomial]]:
    """The activations that have this gate: the whole of each, and the gate's argument."""
    if isinstance(op, ops.Clip):
        hard = ((ops.Hardswish(), term(x, gate)), (ops.Hardsigmoid(), (gate,))) if (op.min, op.max) == (0, 6) else ()
        return [(whole, {product: 1 / 6}, {(x,): 1, (): 3}) for whole, product in hard]
    if isinstance(op, ops.Sigmoid):
        return [(ops.Silu(), {term(x, gate): 1}, {(x,): 1})]
    if isinstance(op, ops.Tanh):
        cubic: Polynomial = {(x,): _TANH_SLOPE, (x, x, x): _TANH_SLOPE * _TANH_CUBE}
        return [(ops.Gelu(approximate="tanh"), {(x,): 0.5, term(x, gate): 0.5}, cubic)]
    return [(ops.Gelu(), {(x,): 0.5, term(x, gate): sign / 2}, {(x,): sign / math.sqrt(2)}) for sign in (1, -1)]


class Norm(NamedTuple):
    """`(x - mean) / sqrt(variance + eps) * gain + bias`, less the parts that are None."""

    x: Value
    mean: Value | None
    axes: tuple[int, ...]
    """The fixed trailing axes that the statistics are taken over. Empty if they come from elsewhere."""
    variance: Value
    eps: float
    gain: Value | None
    bias: Value | None

    @property
    def op(self) -> ops.Op:
        return (ops.LayerNorm if self.mean else ops.RmsNorm)(eps=self.eps)


def trailing_norm(g: GraphBuilder, node: Node) -> Value | None:
    """`rms_norm` or `layer_norm`. Where the formula has no weight, it gets ones."""
    for norm in (norm for norm in norms(g, node) if norm.axes):
        x, first = norm.x, norm.axes[0]
        weights = [along(g, value, x, first, len(norm.axes)) for value in (norm.gain, norm.bias) if value]
        if all(weights):
            ones = [] if norm.gain else [g.full(1, x.dtype, *x.shape[first:])]
            return g(norm.op, x, *ones, *filter(None, weights))
    return None


def norms(g: GraphBuilder, node: Node) -> Iterator[Norm]:
    """The norms whose last node this is."""
    if not isinstance(node.op, ops.Mul | ops.Div | ops.Add | ops.Sub):
        return
    around = list(dict.fromkeys(nearby(g, node.inputs, 4)))
    for root, variance, eps in _roots(g, around):
        given = ((x, mean, ()) for x, mean in itertools.permutations(around, 2) if mean.type == variance.type)
        for x, mean, axes in [own] if (own := _statistics(g, variance)) else given:
            if x.type != node.outputs[0].type:
                continue
            parts = {x: 1.0, mean: -1.0} if mean else {x: 1.0}
            whole = expanded(g, g.unfolded(node.op, *node.inputs), parts)
            gains = [value for key in whole if x in key for value in key if value not in (x, root)][:1]
            biases = [key[0] for key in whole if len(key) == 1 and mean][:1]
            wanted = {term(part, root, *gains): sign for part, sign in parts.items()} | {(b,): 1.0 for b in biases}
            if same(whole, wanted, x.dtype):
                yield Norm(x, mean, axes, variance, eps, next(iter(gains), None), next(iter(biases), None))


def _roots(g: GraphBuilder, values: list[Value]) -> Iterator[tuple[Value, Value, float]]:
    """`(root, variance, eps)` for each value that is a root of `variance + eps`."""
    for root in values:
        if (node := g.made_by(root, ops.Sqrt, ops.Rsqrt)) and (total := g.made_by(node.inputs[0], ops.Add)):
            for variance, eps in (total.inputs, total.inputs[::-1]):
                if (number := uniform(g, eps)) is not None and 0 <= number < math.inf:
                    yield root, variance, float(number)


def _statistics(g: GraphBuilder, variance: Value) -> tuple[Value, Value | None, tuple[int, ...]] | None:
    """`(x, mean, axes)` if the value is the variance of `x`, or with no mean its mean square.

    Keras subtracts the square of the mean, from the mean square of `x` or of `x - mean`, and clips the result at 0.
    """
    if (clipped := g.made_by(variance, ops.Maximum)) and uniform(g, clipped.inputs[1]) == 0:
        variance = clipped.inputs[0]
    less = g.made_by(variance, ops.Sub)
    average = g.made_by(less.inputs[0] if less else variance, ops.Mean)
    if not average or not average.op.keepdims or not (x := _squared(g, average.inputs[0])):
        return None

    def is_mean(value: Value | None, of: Value) -> bool:
        return bool(value and (node := g.made_by(value, ops.Mean)) and node.op == average.op and node.inputs[0] is of)

    mean, axes = less and _squared(g, less.inputs[1]), average.op.reduced
    if (less and not is_mean(mean, x)) or axes != tuple(range(x.rank - len(axes), x.rank)):
        return None
    if (centred := g.made_by(x, ops.Sub)) and is_mean(centred.inputs[1], centred.inputs[0]):
        x, mean = centred.inputs
    return (x, mean, axes) if all(isinstance(x.shape[axis], int) for axis in axes) else None


def _squared(g: GraphBuilder, value: Value) -> Value | None:
    """What the value is the square of."""
    if not (node := g.made_by(value, ops.Mul, ops.Pow)):
        return None
    x, other = node.inputs
    return x if (other is x if isinstance(node.op, ops.Mul) else other.is_literal and other.data == 2) else None


def with_affine(g: GraphBuilder, node: Node) -> Value | None:
    """The weight and the bias that follow a norm, as its operands."""
    if not isinstance(node.op, ops.Mul | ops.Add):
        return None
    for normed, other in (node.inputs, node.inputs[::-1]):
        inner = g.made_by(normed, TrailingNorm)
        if not inner or len(inner.inputs) > 2 or g.readers[normed.name] > 1 or normed.type != node.outputs[0].type:
            continue
        x, weight = inner.inputs
        operand = other if other.type == weight.type else along(g, other, x, x.rank - weight.rank, weight.rank)
        if operand is not None and isinstance(node.op, ops.Mul) and uniform(g, weight) == 1:
            return g(inner.op, x, operand)
        if operand is not None and isinstance(node.op, ops.Add) and isinstance(inner.op, ops.LayerNorm):
            return g(inner.op, x, weight, operand)
    return None
