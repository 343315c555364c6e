"""The small patterns that only a decoder gets."""

from __future__ import annotations

import itertools

from .... import ops
from ....ir import Node, Value
from ...recognise.indices import uniform
from ...translate.builder import GraphBuilder


def gain_plus_one(g: GraphBuilder, node: Node) -> Value | None:
    """A norm whose weight is stored as the gain less 1, as Gemma's is."""
    if isinstance(node.op, ops.RmsNorm) and not node.op.plus_one and (total := g.made_by(node.inputs[1], ops.Add)):
        for one, weight in (total.inputs, total.inputs[::-1]):
            if uniform(g, one) == 1 and weight.name in g.weights and weight.type == node.inputs[1].type:
                return g(node.op.replace(plus_one=True), node.inputs[0], weight)
    return None


def part_of_concat(g: GraphBuilder, node: Node) -> Value | None:
    """What is left when a model fills an empty tensor part by part."""
    op = node.op
    if not isinstance(op, ops.Slice) or op.step != 1 or not (joined := g.made_by(node.inputs[0], ops.Concat)):
        return None
    edges = itertools.accumulate((part.shape[op.axis] for part in joined.inputs), initial=0)
    parts = dict(zip(itertools.pairwise(edges), joined.inputs, strict=True))
    return parts.get(op.span) if joined.op.axis == op.axis else None


PATTERNS = (gain_plus_one, part_of_concat)
