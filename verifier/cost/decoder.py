"""A traced decoder on one sequence, as a chain of layers that the golden can run one at a time."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...compiler.ir import Graph, Node, Value
from ...golden import interpreter
from ...golden.interpreter import Held
from ..data.variants import Data

HEAD = "head"


@dataclass(frozen=True)
class Layer:
    """One iteration of the repeat, or the nodes after the last."""

    name: str
    nodes: Sequence[Node]
    x: Value
    y: Value
    """The hidden state before and after it. Smoothing keeps these. The head's `y` is the logits."""


class Decoder:
    def __init__(self, graph: Graph, weights: Mapping[str, Any], inputs: Mapping[str, Tensor]) -> None:
        data = Data(graph, weights, inputs, 0, random_state=False)
        (variant,) = data.variants
        self.graph, self.stored, self.sizes = graph, weights, variant.sizes
        self.weights, self._declared = data.weights, data.operands(variant)
        self.layers = _layers(graph)
        self._passed: dict[str, Held] = {}
        """The tensors of the whole run that a layer gets from outside."""

    def run(self, watch: Callable[[Node, Mapping[str, Held]], None]) -> None:
        """The whole model, in float64. `watch` gets each node and the tensors that are known before it."""
        wanted = {layer.y.name for layer in self.layers}
        for layer in self.layers:
            own = {value.name for node in layer.nodes for value in node.outputs}
            wanted |= {value.name for node in layer.nodes for value in node.inputs} - own
        for node, known, results in interpreter.walk(self.graph.nodes, self._declared, self.sizes, torch.float64):
            watch(node, known)
            self._passed |= {v.name: held for v, held in zip(node.outputs, results, strict=True) if v.name in wanted}

    def hidden(self, value: Value) -> Tensor:
        """A layer's `x` or `y` in the whole run."""
        return interpreter.dense(self._passed[value.name], value.dtype)

    def known(self, own: Mapping[str, Held]) -> Mapping[str, Held]:
        return ChainMap(own, self._passed, self._declared)  # type: ignore[arg-type]

    def computed(self, nodes: Sequence[Node], given: Mapping[str, Held]) -> dict[str, Held]:
        """`given`, and the results of these nodes. What else they read is as in the whole run."""
        found = dict(given)
        for node, _, results in interpreter.walk(nodes, self.known(given), self.sizes):
            found.update(zip((value.name for value in node.outputs), results, strict=True))
        return found


def _layers(graph: Graph) -> list[Layer]:
    values, found = {value.name: value for value in graph.computed()}, []
    for frame, group in itertools.groupby(graph.nodes, lambda node: node.scope[0] if node.scope else None):
        if frame is not None:
            x, *_, y = frame.local_names
            found.append(Layer(frame.prefix[:-1], list(group), values[x], values[y]))
        elif found:
            found.append(Layer(HEAD, list(group), found[-1].y, graph.outputs["logits"]))
    return found
