"""Says where a spec finds each weight and how ranks divide it, and fuses the projections that read one tensor."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .... import dims, ops
from ....ir import Node, Value
from ...translate.builder import GraphBuilder
from ..keys import Place
from .editing import substituted


@dataclass(frozen=True)
class Weight:
    members: Sequence[str]
    """The model's own names of the tensors that are joined in it."""
    transpose: bool
    """The spec has its last two axes the other way round from the model."""
    shard: int | None


def described(g: GraphBuilder, shard_axes: Mapping[str, int]) -> dict[str, Weight]:
    """By the name of the builder's value."""
    labels = {name: g.labels[name] for name in g.weights}
    return {name: Weight([key], name in g.transposed, shard_axes.get(key)) for name, key in labels.items()}


def with_fused_projections(
    g: GraphBuilder, weights: dict[str, Weight], places: Mapping[str, Place], form: Callable[[str], Hashable]
) -> GraphBuilder:
    """Sibling `linear`s of one input become one and a split, as q, k and v do. `weights` gains the joined ones.

    `form` must be the same for their weights.
    """

    def can_join(value: Value) -> bool:
        if (weight := weights.get(value.name)) is None or weight.transpose:
            return False
        return not (places[weight.members[0]].stack or places[weight.members[0]].transpose)

    groups: dict[object, list[Node]] = {}
    for node in g.live_nodes():
        if isinstance(node.op, ops.Linear) and all(map(can_join, node.inputs[1:])):
            x, *own = node.inputs
            alike = tuple(weights[value.name].shard for value in own), node.outputs[0].name in g.wide
            if own[0].shape[0] != 1 and alike[0][0] in (0, None):
                groups.setdefault(
                    (x.name, node.name.rpartition(".")[0], alike, form(weights[own[0].name].members[0])), []
                ).append(node)
    replaced = {}
    for nodes in (nodes for nodes in groups.values() if len(nodes) > 1):
        start, g.path = len(g.nodes), _joined_path([node.name for node in nodes])
        columns = zip(*(node.inputs[1:] for node in nodes), strict=True)
        joined = [_joined(g, parts, kind, weights) for parts, kind in zip(columns, ("weight", "bias"), strict=False)]
        product = g(ops.Linear(), nodes[0].inputs[0], *joined)
        g.keep_wide(g.nodes[start:] if nodes[0].outputs[0].name in g.wide else ())
        g.labels[product.name] = g.path
        parts = g.apply(ops.Split(axis=-1, sizes=tuple(node.outputs[0].shape[-1] for node in nodes)), product)
        for node, part in zip(nodes, parts, strict=True):
            replaced[node.outputs[0].name], g.labels[part.name] = part, node.name
    return substituted(g, replaced)


def _joined(g: GraphBuilder, parts: Sequence[Value], kind: str, weights: dict[str, Weight]) -> Value:
    shape = dims.concrete((sum(part.shape[0] for part in parts), *parts[0].shape[1:]), {})
    value = g.weight(f"{g.path}.{kind}", np.broadcast_to(np.float32("nan"), shape))
    members = list(itertools.chain(*(weights[part.name].members for part in parts)))
    weights[value.name] = replace(weights[parts[0].name], members=members)
    return value


def _joined_path(paths: Sequence[str]) -> str:
    """`mlp.gate_up_proj` for `mlp.gate_proj` and `mlp.up_proj`."""
    parent, words = paths[0].rpartition(".")[0], [path.rpartition(".")[2].split("_") for path in paths]
    ending = words[0][-1:] if all(each[-1] == words[0][-1] for each in words) else []
    own = ["_".join(each[: len(each) - len(ending)]) for each in words]
    stem = "".join(own) if all(len(word) == 1 for word in own) else "_".join(filter(None, own))
    return f"{parent}.{'_'.join([stem, *ending])}".lstrip(".")
