"""Lowers a deep model in the time of four layers: the middle rounds of a repeat are left out, and the loop stretched.

It gives the very source that lowering every round does. Where that is in any doubt, it gives up.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ..ir import Graph, Node
from .codegen.outline import Call, Function

_KEPT = 4
"""The first two rounds and the last two."""


class RoundsDifferError(Exception):
    """The rounds that stood for the others did not come out as one loop."""


@dataclass(frozen=True)
class Shortcut:
    graph: Graph
    call: str
    rounds: int

    def stretch(self, top: Function, made_outside: Iterable[str]) -> Function:
        """The outermost function with every round. `made_outside` names the tables that no loop would make."""
        stand_ins = f"{self.call}.1.", f"{self.call}.{self.rounds - 2}."
        body, extra = list(top.body), self.rounds - _KEPT
        found = False
        for index, step in enumerate(body):
            if isinstance(step, Call) and step.name == self.call and step.iterations and step.iterations.stop > 2:
                start = step.iterations.start
                found |= start < 2 and bool(step.carried)
                body[index] = replace(step, iterations=range(start + extra * (start > 2), step.iterations.stop + extra))
        if not found or any(name.startswith(stand_ins) for name in made_outside):
            raise RoundsDifferError
        return replace(top, body=tuple(body))


def shortcut(graph: Graph) -> Shortcut | None:
    """For the longest outermost repeat, if its middle rounds are alike and only hand one tensor to each other."""
    calls: dict[str, list[list[Node]]] = {}
    for frames, nodes in itertools.groupby(graph.nodes, lambda node: node.scope[:1]):
        if frames and frames[0].round is not None:
            calls.setdefault(frames[0].name, []).append(list(nodes))
    call, rounds = max(calls.items(), key=lambda item: len(item[1]), default=("", []))
    if len(rounds) <= _KEPT or [nodes[0].scope[0].round for nodes in rounds] != list(range(len(rounds))):
        return None
    prefixes = [f"{call}.{index}." for index in range(len(rounds))]
    handed = {v.name: v for node in rounds[1] for v in node.inputs if v.name.startswith(prefixes[0]) and not v.state}
    first = _likeness(graph, rounds[1], prefixes[1], prefixes[0])
    alike = (_likeness(graph, rounds[i], prefixes[i], prefixes[i - 1]) == first for i in range(2, len(rounds) - 1))
    if len(handed) != 1 or not all(alike):
        return None

    skipped, middle = tuple(prefixes[2:-2]), tuple(prefixes[1:-1])
    inside = {node for nodes in rounds[1:] for node in nodes}
    read = [value.name for node in graph.nodes if node not in inside for value in node.inputs]
    read += [value.name for node in rounds[-1] for value in node.inputs if not value.name.startswith(prefixes[-2])]
    read += [value.name for name, value in graph.updates.items() if not name.startswith(middle)]
    read += [value.name for value in graph.outputs.values()]
    read += [each for name, weight in graph.weights.items() if weight.tied_to for each in (name, weight.tied_to)]
    if any(name.startswith(middle) for name in read):
        return None

    joined = {skipped[-1] + v.name.removeprefix(prefixes[1]): v for node in rounds[1] for v in node.outputs}
    if any(v.name.startswith(skipped) and v.name not in joined for node in rounds[-2] for v in node.inputs):
        return None
    moved: dict[Node, Node | None] = dict.fromkeys(node for nodes in rounds[2:-2] for node in nodes)
    for number, last in enumerate(rounds[-2:], 2):
        frame = last[0].scope[0]
        names = {joined[name].name if name in joined else name: own for name, own in frame.local_names.items()}
        frame = replace(frame, round=number, local_names=names)
        for node in last:
            inputs = tuple(joined.get(value.name, value) for value in node.inputs)
            moved[node] = replace(node, inputs=inputs, scope=(frame, *node.scope[1:]))
    short = replace(
        graph,
        nodes=tuple(kept for node in graph.nodes if (kept := moved.get(node, node))),
        weights={name: each for name, each in graph.weights.items() if not name.startswith(skipped)},
        state={name: each for name, each in graph.state.items() if not name.startswith(skipped)},
        updates={name: value for name, value in graph.updates.items() if not name.startswith(skipped)},
    )
    return Shortcut(short, call, len(rounds))


def _likeness(graph: Graph, nodes: Sequence[Node], prefix: str, previous: str) -> list[object]:
    """A round, in names that do not say which it is."""

    def local(name: str) -> tuple[int, str]:
        if name.startswith(prefix):
            return 0, name[len(prefix) :]
        return (1, name[len(previous) :]) if name.startswith(previous) else (2, name)

    found: list[object] = []
    for node in nodes:
        calls = [(frame.name, frame.callee, frame.round) for frame in node.scope[1:]]
        found.append((local(node.name), node.op, len(node.inputs), calls))
        for value in (*node.inputs, *node.outputs):
            declared = graph.weights.get(value.name) or graph.state.get(value.name)
            found.append(
                (local(value.name), value.type, value.state and local(value.state), declared and declared.shard)
            )
    return found
