"""Cuts some nodes out of a graph, as a spec of their own with the tensors that they read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ...compiler.errors import GraphcError
from ...compiler.ir import Declaration, Graph, Node, Value
from ...compiler.spec import loader
from ...compiler.spec.writer import as_spec
from ...golden import replay
from ...golden.interpreter import Held, dense
from ..data.part import handed_on


@dataclass(frozen=True)
class Excerpt:
    spec: dict[str, Any]
    graph: Graph
    """The spec, loaded."""
    weights: Mapping[str, Tensor]
    inputs: Mapping[str, Tensor]
    """With the starting state."""


def cut(
    graph: Graph, nodes: Sequence[Node], tensors: Mapping[str, Held], sizes: Mapping[str, int], *, free: bool
) -> Excerpt:
    """What the nodes read is taken from `tensors`, or else computed. What the rest of the graph reads is an output."""
    written = {value.name for node in nodes for value in node.outputs}
    first: dict[str, Value] = {}
    for node in nodes:
        for value in node.inputs:
            if not value.is_literal and value.name not in written:
                first.setdefault(value.state or value.name, value)
        for value in node.outputs:
            if value.state:
                first.setdefault(value.state, graph.state[value.state].value)
    outputs = handed_on(graph, nodes)
    marks = {name: each.shard for name, each in graph.declarations().items() if graph.ranks > 1}
    declared = {name: Declaration(value, shard=marks.get(name)) for name, value in first.items()}
    weights = {name: declared[name] for name in declared if name in graph.weights}
    state = {name: declared[name] for name in declared if name in graph.state}
    inputs = {name: declared[name] for name in declared if name not in weights and name not in state}
    part = replace(graph, inputs=inputs, weights=weights, state=state, nodes=tuple(nodes), outputs=outputs)
    try:
        loaded = loader.load(spec := as_spec(part, sizes, free=free))
    except GraphcError:  # these inputs do not give every dim a size
        loaded = loader.load(spec := as_spec(part, sizes, free=False))
    if any(each.shard is not None for each in declared.values()):
        loaded = replace(loaded, ranks=graph.ranks)

    missing = frozenset(value.name for value in first.values() if value.name not in tensors)
    last = max((i for i, node in enumerate(graph.nodes) if any(v.name in missing for v in node.outputs)), default=-1)
    computed = replay.finish(graph.nodes[: last + 1], tensors, sizes, missing)
    found = {name: dense((computed if v.name in missing else tensors)[v.name], v.dtype) for name, v in first.items()}
    return Excerpt(spec, loaded, {name: found.pop(name) for name in weights}, found)
