"""Recognises a router, however the model spells it, by which experts it gives to random logits."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .... import dims, ops
from ....ir import Node, Value
from ...translate.builder import GraphBuilder
from .editing import Probe, agree, depending_on, narrowings, substituted

_WITH_A_THRESHOLD = (ops.Clip, ops.Maximum, ops.Minimum, ops.Relu)
"""Random logits may never cross it, so a router that has one of these keeps its own nodes."""
_BIAS_SIZES = (1, 0.1, 0.01)
"""A large bias makes the choice alone and hides the scores. A small one hides where it is added."""


def with_routes(g: GraphBuilder) -> GraphBuilder:
    data, replaced = depending_on(g, (value.name for value in g.inputs.values())), dict[str, Value]()
    for total in [node for node in g.live_nodes() if isinstance(node.op, ops.ExpertSum)]:
        if not (product := g.made_by(total.inputs[0], ops.ExpertLinear)):
            continue
        old, experts = (total.inputs[1], product.inputs[2]), product.inputs[1].shape[0]
        walk = narrowings(g, old, data, lambda node: not isinstance(node.op, (ops.Linear, *_WITH_A_THRESHOLD)))
        # The earliest start comes first, so that the softmax or the sigmoid is inside.
        for logits, nodes in reversed([found for found in walk if found[0].shape[1:] == (experts,)]):
            g.path = nodes[-1].name
            if new := _route(g, logits, nodes, data, *old):
                g.keep_wide([g.made_by(new[0], ops.Route)] * any(node.outputs[0].name in g.wide for node in nodes))
                replaced |= {before.name: after for before, after in zip(old, new, strict=True)}
                break
    return substituted(g, replaced)


def _route(
    g: GraphBuilder, logits: Value, nodes: list[Node], data: set[str], weights: Value, ids: Value
) -> tuple[Value, ...] | None:
    others = {value.name: value for node in nodes for value in node.inputs if value.name not in data}
    learned = [value for value in others.values() if not g.is_fixed(value)]
    biases = [g.reshape(value, -1) for value in learned]
    if len(biases) > 1 or any(bias.shape != logits.shape[1:] for bias in biases):
        return None
    probes = [Probe(g) for _ in _BIAS_SIZES]
    for probe, size in zip(probes, _BIAS_SIZES, strict=True):
        probe.draw(logits, 2)
        for value in learned:
            probe.draw(value, size)

    def on_probes(weights: Value, ids: Value) -> tuple[Tensor, Tensor]:
        chosen, order = torch.cat([probe(ids) for probe in probes]).sort(-1)
        return torch.cat([probe(weights) for probe in probes]).gather(-1, order), chosen

    wanted, wanted_ids = on_probes(weights, ids)
    for attributes in _candidates(nodes, dims.concrete(ids.shape[1:], {})[0]):
        found, found_ids = on_probes(*g.apply(ops.Route(**attributes), logits, *biases))
        scale = float(f"{float(wanted.sum() / found.sum()):.12g}")
        if bool((found_ids == wanted_ids).all()) and scale > 0 and agree(found * scale, wanted):
            return g.apply(ops.Route(**attributes, scale=scale), logits, *biases)
    return None


def _candidates(nodes: list[Node], k: int) -> Iterator[dict[str, Any]]:
    """`nodes` are from last to first. The last choice is of experts; one before it is of groups.

    The groups are read from the nodes. Where few of them lose, random logits may never show it.
    """
    picking = (node for node in nodes if isinstance(node.op, ops.TopK | ops.Argmax))
    choices = [(getattr(node.op, "k", 1), node.inputs[0].shape) for node in picking]
    grouping: dict[str, Any] = {}
    if len(choices) > 1:
        if len(choices) > 3 or len(choices[1][1]) != 2:
            return
        kept, (_, groups) = choices[1]
        if kept != groups:
            grouping = {"groups": groups, "kept_groups": kept, "group_top": choices[2][0] if choices[2:] else 1}
    for score, renormalize in itertools.product(("softmax", "sigmoid"), (False, True)):
        yield {"k": k, "score": score, "renormalize": renormalize, **grouping}
