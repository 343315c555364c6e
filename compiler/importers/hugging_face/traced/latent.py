"""Recognises multi-head latent attention, whose keys and values all follow from one short row for each token."""

from __future__ import annotations

from collections.abc import Callable

from .... import dims, ops
from ....ir import Node, Value
from ...translate.builder import GraphBuilder
from .across import Attend, AttendAndKeepLatent, AttendLatent
from .editing import substituted


def with_latent_caches(old: GraphBuilder, is_float: Callable[[Value], bool], *, reads_cache: bool) -> GraphBuilder:
    """Only that row is cached. Over the cache, the projection that widens it is applied to q and to the result.

    That needs a projection which `is_float`.
    """
    g, replaced = substituted(old, {}), {}
    for node in g.live_nodes():
        plain = isinstance(node.op, Attend) and len(node.inputs) == 3 and not (node.op.window or node.op.softcap)
        if plain and (parts := _parts(g, *node.inputs[1:])) and is_float(parts[1]):
            g.path = node.name
            replaced[node.outputs[0].name] = _rewritten(g, node, *parts, reads_cache)
    return substituted(g, replaced)


def _parts(g: GraphBuilder, k: Value, v: Value) -> tuple[Value, Value, Value] | None:
    """The latent, the weight that widens it into each head's key and value, and the part that all keys share."""
    joined, split = g.made_by(k, ops.Concat), g.made_by(v, ops.Split)
    if not joined or not split or (joined.op.axis, split.op.axis, len(joined.inputs)) != (2, 2, 2):
        return None
    shared, heads = g.made_by(joined.inputs[1], ops.Expand), g.made_by(split.inputs[0], ops.Reshape)
    if split.outputs != (joined.inputs[0], v) or not shared or not heads:
        return None
    product = g.made_by(heads.inputs[0], ops.Linear)
    if not product or len(product.inputs) > 2 or product.inputs[0].rank != 2 or shared.inputs[0].shape[1:2] != (1,):
        return None
    return product.inputs[0], product.inputs[1], shared.inputs[0]


def _rewritten(g: GraphBuilder, node: Node, latent: Value, weight: Value, shared: Value, reads_cache: bool) -> Value:
    (q, k, v), scale, rank = node.inputs, dict(node.op)["scale"], dims.concrete(latent.shape[1:], {})[0]
    row = g(ops.Concat(axis=2), g.unsqueeze(latent, 1), shared)
    if not reads_cache:
        return g(AttendAndKeepLatent(scale=scale), q, k, v, row)
    own = k.shape[2] - shared.shape[2]
    for_keys, for_values = g.apply(ops.Split(axis=1, sizes=(own, v.shape[2])), g.reshape(weight, k.shape[1], -1, rank))
    joined = g.made_by(q, ops.Concat)
    is_joined = joined and [part.shape[2] for part in joined.inputs] == [own, shared.shape[2]]
    q_own, q_shared = joined.inputs if is_joined else g.apply(ops.Split(axis=2, sizes=(own, shared.shape[2])), q)

    def for_each_head(x: Value, matrices: Value) -> Value:
        return g.swap(g(ops.Matmul(), g.swap(x, 0, 1), matrices), 0, 1)

    q = g(ops.Concat(axis=2), for_each_head(q_own, for_keys), q_shared)
    return for_each_head(g(AttendLatent(scale=scale, value_size=rank), q, row), g.swap(for_values, 1, 2))
