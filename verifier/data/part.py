"""A part of a model, as a graph of its own whose inputs are the tensors that it reads from the rest."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from ...compiler import dims
from ...compiler.errors import GraphcError
from ...compiler.ir import Declaration, Graph, Node, Value, leading_to
from ...compiler.passes.node_patterns import matching_nodes
from ...golden import interpreter
from ...runtimes.files.lazy import Lazy, merged, picked
from ..progress import Progress, ticker
from .variants import Data, Variant


@dataclass(frozen=True)
class Part:
    graph: Graph
    borrowed: Mapping[str, Value]
    """Its inputs and its state that the rest of the model computes."""

    def data(self, whole: Data, tensors_for: Callable[[Variant], Mapping[str, Tensor] | None]) -> Data:
        """The model's variants, with the borrowed tensors of each. A variant that has none is left out."""
        data, graph = copy.copy(whole), self.graph
        data.graph, data.variants = graph, []
        storage = {name: str(self.borrowed.get(name, state.value).state) for name, state in graph.state.items()}
        data.state = picked(whole.state, storage)
        for variant in whole.variants:
            if (borrowed := tensors_for(variant)) is not None:
                found = merged(whole.tensors(variant), borrowed).readers
                own = [name for name in graph.state if name in borrowed or name in variant.replaced]
                own += [
                    name
                    for name, weight in graph.weights.items()
                    if not weight.tied_to and (whole.graph.weights[name].tied_to or name) in variant.replaced
                ]
                inputs, replaced = (Lazy({name: found[name] for name in names}) for names in (graph.inputs, own))
                data.variants.append(replace(variant, inputs=inputs, replaced=replaced))
        return data

    def on_the_goldens_inputs(self, whole: Data, progress: Progress) -> Data:
        before = replace(whole.graph, nodes=tuple(leading_to(whole.graph.nodes, self.borrowed)))
        count = sum(1 for _ in before.computed())

        def golden(variant: Variant) -> Mapping[str, Tensor] | None:
            tick, found = ticker(progress, f"golden up to the part {variant.label}".strip(), count), {}
            try:
                for value, held in interpreter.run(before, whole.operands(variant), variant.sizes):
                    if value.name in self.borrowed:
                        found[value.name] = partial(interpreter.dense, held, value.dtype)
                    tick()
            except GraphcError:
                if not variant.scaled:
                    raise
                return None  # an index that was computed from the scaled values is out of range
            return Lazy(found)

        return self.data(whole, golden)


def chosen_nodes(graph: Graph, patterns: Sequence[str]) -> list[Node] | None:
    """Those that the shell-style patterns name, a call's name standing for all in it. None if that is every node."""
    chosen = {node for pattern in patterns for node in matching_nodes(graph, pattern)}
    return [node for node in graph.nodes if node in chosen] if 0 < len(chosen) < len(graph.nodes) else None


def with_sources(graph: Graph, nodes: Sequence[Node], known: Callable[[Value], bool] = lambda _: False) -> list[Node]:
    """The nodes, and those that lead to their operands."""
    every = {*nodes, *leading_to(graph.nodes, {value.name for node in nodes for value in node.inputs}, known)}
    return [node for node in graph.nodes if node in every]


def handed_on(graph: Graph, nodes: Sequence[Node]) -> dict[str, Value]:
    """The tensors, other than state, that these nodes hand to the rest of the graph or to no node at all."""
    own = set(nodes)
    inside = {value.name for node in nodes for value in node.inputs}
    outside = {*graph.outputs, *(value.name for node in graph.nodes if node not in own for value in node.inputs)}
    written = (value for node in nodes for value in node.outputs if not value.state)
    return {value.name: value for value in written if value.name in outside or value.name not in inside}


def part_of(graph: Graph, nodes: Sequence[Node], chosen: Sequence[Node] | None = None) -> Part:
    """Its outputs are those of the `chosen` nodes, by default all."""
    outputs = handed_on(graph, nodes if chosen is None else chosen)
    written = {value.name: value for node in nodes for value in node.outputs}
    read = {value.name: value for node in nodes for value in node.inputs}
    declared = graph.declarations()
    borrowed = {n: v for n, v in read.items() if n not in written and n not in declared and not v.is_constant}
    inputs = {name: declaration for name, declaration in graph.inputs.items() if name in read}
    inputs |= {name: Declaration(value) for name, value in borrowed.items() if not value.state}
    for name, declaration in graph.inputs.items():  # one that is not read may still give a free dim its size
        if _sized(inputs) < _sized({**inputs, name: declaration}) or not inputs:
            inputs[name] = declaration
    if _sized(inputs) < len(graph.dims):
        inputs |= graph.inputs

    weights: dict[str, Declaration] = {}
    first: dict[str, str] = {}
    for name, weight in graph.weights.items():
        if name in read:
            holder = first.setdefault(weight.tied_to or name, name)
            weights[name] = replace(weight, tied_to=None if holder == name else holder)
    own, state, updates = _with_own_state(graph, nodes)
    cut = replace(graph, inputs=inputs, weights=weights, state=state, nodes=own, outputs=outputs, updates=updates)
    return Part(cut, borrowed)


def _sized(inputs: Mapping[str, Declaration]) -> int:
    """How many free dims get their sizes from these inputs."""
    return len(dims.solving_order([size for declaration in inputs.values() for size in declaration.type.shape]))


def _with_own_state(
    graph: Graph, nodes: Sequence[Node]
) -> tuple[tuple[Node, ...], dict[str, Declaration], dict[str, Value]]:
    """Each version of a state tensor that comes from outside starts a state tensor of its own name."""
    state: dict[str, Declaration] = {}
    versions: dict[str, Value] = {}
    latest: dict[str, str] = {}
    updates: dict[str, Value] = {}

    def operand(value: Value) -> Value:
        if value.state and value.name not in versions:
            versions[value.name] = replace(value, state=value.name)
            state[value.name] = replace(graph.state[value.state], value=versions[value.name])
            latest[value.state] = value.name
        return versions.get(value.name, value)

    def result(value: Value) -> Value:
        if value.state:
            if value.state not in latest:
                operand(graph.state[value.state].value)
            updates[latest[value.state]] = versions[value.name] = replace(value, state=latest[value.state])
        return versions.get(value.name, value)

    own = [replace(n, inputs=tuple(map(operand, n.inputs)), outputs=tuple(map(result, n.outputs))) for n in nodes]
    return tuple(own), state, updates
