"""What the patterns of a decoder share: replacing values, finding a formula's extent, and trying it on numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ....ir import Node, Value
from ....ops.contract.tensors import per_output
from ...translate.builder import GraphBuilder
from .tracing import TOKENS

PROBE_TOKENS = 64


def substituted(old: GraphBuilder, replaced: Mapping[str, Value]) -> GraphBuilder:
    """The graph with other values in place of these. Their nodes are in `old` already, in any order."""
    g, done = old.emptied(), set[str]()

    def current(value: Value) -> Value:
        return current(replaced[value.name]) if value.name in replaced else value

    def add(value: Value) -> Value:
        value = current(value)
        if (node := old.producer(value)) and value.name not in done:
            done.update(output.name for output in node.outputs)
            g.add(replace(node, inputs=tuple(map(add, node.inputs))))
        return value

    for node in old.live_nodes():
        for value in node.outputs:
            add(value)
    g.outputs = {name: add(value) for name, value in old.outputs.items()}
    return g


def depending_on(g: GraphBuilder, names: Iterable[str]) -> set[str]:
    """These values, and all that is computed from them."""
    found = set(names)
    for node in g.nodes:
        if any(value.name in found for value in node.inputs):
            found.update(value.name for value in node.outputs)
    return found


def narrowings(
    g: GraphBuilder, results: Iterable[Value], data: set[str], allowed: Callable[[Node], bool]
) -> Iterator[tuple[Value, list[Node]]]:
    """Walks back from the results over allowed nodes. Gives each one value of `data` that all of them come from."""
    order = {value.name: index for index, node in enumerate(g.nodes) for value in node.outputs}
    front, passed = {value.name: value for value in results}, list[Node]()
    while front and (node := g.producer(front[max(front, key=lambda name: order.get(name, -1))])) and allowed(node):
        passed.append(node)
        for value in node.outputs:
            front.pop(value.name, None)
        front |= {value.name: value for value in node.inputs if value.name in data}
        if len(front) == 1:
            yield next(iter(front.values())), passed.copy()


class Probe:
    """Computes values in float64, from numbers that are given for some and drawn for the weights."""

    def __init__(self, g: GraphBuilder) -> None:
        self._g, self._random = g, torch.Generator().manual_seed(0)
        self.known: dict[str, Tensor] = {}

    def draw(self, value: Value, deviation: float = 1) -> None:
        shape = [size if isinstance(size, int) else PROBE_TOKENS for size in value.shape]
        self.known[value.name] = torch.randn(shape, generator=self._random, dtype=torch.float64) * deviation

    def __call__(self, value: Value) -> Tensor:
        if value.is_constant:
            return torch.tensor(value.data, dtype=torch.float64 if value.dtype.is_float else None)
        if value.name not in self.known:
            if (node := self._g.producer(value)) is None:
                self.draw(value)
            else:
                self._compute(node)
        return self.known[value.name]

    def _compute(self, node: Node) -> None:
        results: Any = node.op.at({TOKENS: PROBE_TOKENS}).compute(torch, *map(self, node.inputs))
        for value, result in zip(node.outputs, per_output(results, len(node.outputs)), strict=True):
            self.known[value.name] = result.double() if value.dtype.is_float else result


def agree(ours: Tensor, theirs: Tensor) -> bool:
    return ours.numel() == theirs.numel() and torch.allclose(ours.flatten(), theirs.flatten(), rtol=1e-9, atol=1e-12)
