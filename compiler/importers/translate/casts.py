"""Follows the casts of a float32 source, which change nothing there, to the nodes that its author meant to be wide."""

from __future__ import annotations

from collections.abc import Sequence

from ... import ops
from ...dtypes import F32
from ...ir import Node, Value
from ...ops.transformer.attending import Attending
from .builder import GraphBuilder, Intent


def follow_casts(g: GraphBuilder) -> None:
    """Add to `g.wide` and `g.wide_outputs`. Call it before the patterns, which remove those casts."""
    if not g.casts:
        return
    nodes = g.live_nodes()
    wide = _spread(g, nodes, set())
    wide = _spread(g, nodes, _never_cast_back(g, nodes, wide))
    g.wide_outputs.update(name for name, value in g.outputs.items() if value.name in wide)
    g.wide.update(wide | _between_unknown_casts(g, nodes))


def keep_formula_wide(g: GraphBuilder, nodes: Sequence[Node]) -> None:
    """The nodes are one op of the source, whose kernel rounds once. That matters if a step can cancel or overflow."""
    rounding = [node for node in nodes if not node.op.exact and node.outputs[0].dtype.is_float]
    is_delicate = any(isinstance(node.op, ops.Add | ops.Sub | ops.Sum | ops.Mean | ops.Exp | ops.Pow) for node in nodes)
    if len(rounding) > 1 and is_delicate and not any(map(sums_products, nodes)):
        g.keep_wide(nodes)


def sums_products(node: Node) -> bool:
    """An outer product does not."""
    product = node.op.as_product(*node.input_types)
    return isinstance(node.op, Attending) or (product is not None and product.terms != 1)


def _floats(node: Node) -> list[Value]:
    return [value for value in node.inputs if value.dtype is F32]


def _mixes(g: GraphBuilder, node: Node, wide: set[str]) -> bool:
    """It also reads a tensor in the model's own dtype."""
    return any(value.name not in wide and not g.is_fixed(value) for value in _floats(node))


def _spread(g: GraphBuilder, nodes: Sequence[Node], unpromoted: set[str]) -> set[str]:
    """What would be float32 in the model in half precision, where torch promotes the other operand of most ops."""
    wide = {name for name, intent in g.casts.items() if intent is Intent.FLOAT32}
    for node in nodes:
        results = [value.name for value in node.outputs]
        if results[0] in g.casts or not any(value.name in wide for value in _floats(node)):
            continue
        if not _mixes(g, node, wide) or (not sums_products(node) and unpromoted.isdisjoint(results)):
            wide.update(results)
    return wide


def _never_cast_back(g: GraphBuilder, nodes: Sequence[Node], wide: set[str]) -> set[str]:
    """What reaches a product with a weight or an activation, with no cast on the way.

    That is an error in half precision. So the code was written for float32 alone, and its promotions are no choice.
    """
    found: set[str] = set()
    for node in reversed(nodes):
        results = [value.name for value in node.outputs]
        if results[0] not in g.casts and (
            found.intersection(results) or (sums_products(node) and _mixes(g, node, wide))
        ):
            found.update(value.name for value in _floats(node) if value.name in wide)
    return found


def _between_unknown_casts(g: GraphBuilder, nodes: Sequence[Node]) -> set[str]:
    """A cast that may go either way. What is computed from such casts alone, and is cast again or returned, is wide."""
    unknown = {name for name, intent in g.casts.items() if intent is Intent.UNKNOWN}
    after = set(unknown)
    for node in nodes:
        if node.outputs[0].name not in g.casts and any(value.name in after for value in _floats(node)):
            after.update(() if _mixes(g, node, after) else (value.name for value in node.outputs))
    before = {value.name for value in g.outputs.values()}
    for node in reversed(nodes):
        if any(v.name in g.casts or (v.name in before and v.name in after) for v in node.outputs):
            before.update(value.name for value in node.inputs)
    return after & before
