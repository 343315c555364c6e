"""Recognises activations and norms that were written out in arithmetic."""

from __future__ import annotations

import math

from ...ir import Node, Value
from ...ops import Add, Erf, Gelu, LayerNorm, Mean, Mul, Op, RmsNorm, Rsqrt, Sigmoid, Silu, Sqrt, Sub, Tanh
from ...ops.norms import TrailingNorm
from ..translate.builder import GraphBuilder
from .indices import uniform
from .polynomials import Polynomial, expanded, nearby, same, term
from .products import along

_TANH_SLOPE, _TANH_CUBE = math.sqrt(2 / math.pi), 0.044715


def activation(g: GraphBuilder, node: Node) -> Value | None:
    if node.op.name not in ("mul", "div", "add"):
        return None
    around = list(nearby(g, node.inputs, 4))
    for gate in (value for value in around if g.made_by(value, Erf, Tanh, Sigmoid)):
        inner = g.made_by(gate, Op)
        for x in (value for value in around if value.type == gate.type == node.outputs[0].type):
            whole = expanded(g, g.unfolded(node.op, *node.inputs), [x])
            argument = expanded(g, inner.inputs[0], [x])
            for op, outside, inside in _gated_forms(inner.op, x, gate):
                if same(whole, outside, x.dtype) and same(argument, inside, x.dtype):
                    return g(op, x)
    return None


def _gated_forms(op: Op, x: Value, gate: Value) -> list[tuple[Op, Polynomial, Polynomial]]:
    """The activations that have this gate: the whole of each, and the gate's argument."""
    if isinstance(op, Sigmoid):
        return [(Silu(), {term(x, gate): 1}, {(x,): 1})]
    if isinstance(op, Tanh):
        cubic: Polynomial = {(x,): _TANH_SLOPE, (x, x, x): _TANH_SLOPE * _TANH_CUBE}
        return [(Gelu(approximate="tanh"), {(x,): 0.5, term(x, gate): 0.5}, cubic)]
    return [(Gelu(), {(x,): 0.5, term(x, gate): sign / 2}, {(x,): sign / math.sqrt(2)}) for sign in (1, -1)]


def norm(g: GraphBuilder, node: Node) -> Value | None:
    """`rms_norm` or `layer_norm`. Where the formula has no weight, it gets ones."""
    result = node.outputs[0]
    if node.op.name not in ("mul", "div", "add", "sub"):
        return None
    for root in nearby(g, node.inputs, 4):
        if (found := _spread_under(g, root)) is None or found[0].type != result.type:
            continue
        x, mean, eps = found
        count, centred = len(mean.reduced), g.made_by(x, Sub)
        centre = g.made_by(centred.inputs[1], Mean) if centred else None
        parts = {x: 1.0}
        if centre and centre.op == mean and centre.inputs[0] is centred.inputs[0]:
            x = centred.inputs[0]
            parts = {x: 1.0, centred.inputs[1]: -1.0}
        whole = expanded(g, g.unfolded(node.op, *node.inputs), parts)
        gains = [[value for value in key if value not in (x, root)] for key in whole if x in key]
        biases = [key[0] for key in whole if len(key) == 1 and len(parts) > 1]
        if len(gains) != 1 or len(gains[0]) > 1 or len(biases) > 1:
            continue
        wanted = {term(part, root, *gains[0]): sign for part, sign in parts.items()} | {(b,): 1.0 for b in biases}
        weights = [along(g, value, x, x.rank - count, count) for value in (*gains[0], *biases)]
        operands = [weight for weight in weights if weight is not None]
        if same(whole, wanted, x.dtype) and len(operands) == len(weights):
            ones = [] if gains[0] else [g.full(1, x.dtype, *x.shape[-count:])]
            return g((LayerNorm if len(parts) > 1 else RmsNorm)(eps=eps), x, *ones, *operands)
    return None


def _spread_under(g: GraphBuilder, root: Value) -> tuple[Value, Mean, float] | None:
    """`(x, mean, eps)` if the value is a root of `mean(x ** 2) + eps` over fixed trailing axes."""
    if not (node := g.made_by(root, Sqrt, Rsqrt)) or not (total := g.made_by(node.inputs[0], Add)):
        return None
    for variance, eps in (total.inputs, total.inputs[::-1]):
        if (mean := g.made_by(variance, Mean)) and mean.op.keepdims and (number := uniform(g, eps)) is not None:
            square, count = g.made_by(mean.inputs[0], Op), len(mean.op.reduced)
            if not square or square.op.name not in ("mul", "pow") or not 0 <= number < math.inf:
                return None
            x, other = square.inputs
            trailing = mean.op.reduced == tuple(range(x.rank - count, x.rank))
            squared = other is x if square.op.name == "mul" else other.is_literal and other.data == 2
            if squared and trailing and all(isinstance(size, int) for size in x.shape[-count:]):
                return x, mean.op, float(number)
    return None


def with_affine(g: GraphBuilder, node: Node) -> Value | None:
    """The weight and the bias that follow a norm, as its operands."""
    if not isinstance(node.op, Mul | Add):
        return None
    for normed, other in (node.inputs, node.inputs[::-1]):
        inner = g.made_by(normed, TrailingNorm)
        if not inner or len(inner.inputs) > 2 or g.readers[normed.name] > 1 or normed.type != node.outputs[0].type:
            continue
        x, weight = inner.inputs
        operand = other if other.type == weight.type else along(g, other, x, x.rank - weight.rank, weight.rank)
        if operand is not None and isinstance(node.op, Mul) and uniform(g, weight) == 1:
            return g(inner.op, x, operand)
        if operand is not None and isinstance(node.op, Add) and isinstance(inner.op, LayerNorm):
            return g(inner.op, x, weight, operand)
    return None
