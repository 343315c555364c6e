"""Rebuilds functions and loops from the flat graph, so that a repeated layer is written once.

Each call in the spec becomes a Function over local names. Calls whose nodes are alike share one Function, and
the iterations of a repeat that only feed each other become one Call.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ...ir import Frame, Graph, Node, Value


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    """The callee's name in the spec. Two functions may share it."""
    inputs: tuple[Value, ...]
    owned: tuple[Value, ...]
    """The weights, state and constants that belong to each use of the function, without those of its callees."""
    body: tuple[Node | Call, ...]
    outputs: tuple[Value, ...]
    dims: tuple[str, ...]
    """The free dims that attributes in it, or in its callees, mention."""
    full_names: Mapping[str, str]
    """The full name behind each local one, in the first use of the function."""

    def every_owned(self) -> Iterator[Value]:
        """`owned`, then what each call owns, under names relative to this function."""
        yield from self.owned
        for call in self.body:
            if isinstance(call, Call):
                inner = list(call.function.every_owned())
                yield from (replace(v, name=prefix + v.name) for prefix in call.prefixes() for v in inner)


@dataclass(frozen=True, eq=False)
class Call:
    name: str
    function: Function
    iterations: range | None
    """None for a call without `repeat`."""
    inputs: tuple[Value, ...]
    """Those of the first iteration."""
    outputs: tuple[Value, ...]
    """Those of the last iteration."""
    carried: tuple[tuple[int, int], ...] = ()
    """Pairs of positions: this input of each later iteration is that output of the iteration before."""

    def prefixes(self) -> list[str]:
        return [f"{self.name}."] if self.iterations is None else [f"{self.name}.{index}." for index in self.iterations]


def outline(graph: Graph) -> list[Function]:
    """The functions, callees first. The last is the graph itself, whose outputs follow `graph.outputs`.

    Every version of a state tensor goes by the state's name and is never an output.
    """
    return _Outliner(graph).run()


class _Outliner:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = [_stored(node) for node in graph.nodes]
        self.results = tuple(graph.outputs.values())
        self.functions: dict[object, Function] = {}
        self.last_read = {value.name: index for index, node in enumerate(self.nodes) for value in node.inputs}
        self.last_read |= dict.fromkeys((value.name for value in self.results), len(self.nodes))
        declared = {name: d.value for name, d in (*graph.weights.items(), *graph.state.items())}
        self.stored = {**declared, **graph.constants()}
        self.owned: dict[Frame | None, list[Value]] = {}
        self._find_owners()

    def _find_owners(self) -> None:
        """A tensor belongs to the innermost call that it is named after and that holds all its readers."""
        scopes: dict[str, tuple[Frame, ...]] = {value.name: () for value in self.results}
        for node in self.nodes:
            for value in node.inputs:
                if value.name in self.stored:
                    pairs = zip(scopes.get(value.name, node.scope), node.scope, strict=False)
                    scopes[value.name] = tuple(a for a, b in pairs if a is b and value.name.startswith(a.prefix))
        for name, value in self.stored.items():
            self.owned.setdefault(scopes[name][-1] if scopes.get(name) else None, []).append(value)

    def run(self) -> list[Function]:
        body = self._body(0, len(self.nodes), 0)
        inputs = tuple(declaration.value for declaration in self.graph.inputs.values())
        owned = tuple(self.owned.get(None, ()))
        names = {value.name: value.name for value in owned}
        top = Function(self.graph.name, inputs, owned, tuple(body), self.results, _dims(body), names)
        return [*self.functions.values(), top]

    def _body(self, start: int, stop: int, depth: int) -> list[Node | Call]:
        body: list[Node | Call] = []
        for frames, group in itertools.groupby(range(start, stop), lambda i: self.nodes[i].scope[depth : depth + 1]):
            indices = list(group)
            if not frames:
                body += (self.nodes[index] for index in indices)
                continue
            call = self._call(frames[0], indices[0], indices[-1] + 1, depth + 1)
            if body and isinstance(body[-1], Call) and (loop := self._extended(body[-1], call, indices[-1])):
                body[-1] = loop
            else:
                body.append(call)
        return body

    def _extended(self, loop: Call, call: Call, last_node: int) -> Call | None:
        """`loop` with one more iteration, if `call` is that iteration and nothing else reads the iteration before."""
        done, following = loop.iterations, call.iterations
        if loop.function is not call.function or loop.name != call.name or not (done and following):
            return None
        previous = {value.name: position for position, value in enumerate(loop.outputs)}
        if done.stop != following.start or any(self.last_read[name] > last_node for name in previous):
            return None
        carried = tuple((i, previous[value.name]) for i, value in enumerate(call.inputs) if value.name in previous)
        pairs = zip(loop.inputs, call.inputs, strict=True)
        if any(a.name != b.name and b.name not in previous for a, b in pairs):
            return None
        if len({output for _, output in carried}) < len(carried) or (len(done) > 1 and carried != loop.carried):
            return None
        return replace(loop, iterations=range(done.start, following.stop), outputs=call.outputs, carried=carried)

    def _call(self, frame: Frame, start: int, stop: int, depth: int) -> Call:
        body = self._body(start, stop, depth)
        owned = self.owned.get(frame, [])
        read = {value.name: value for step in body for value in step.inputs if not value.is_literal}
        made = (value for step in body for value in step.outputs if value not in step.inputs)
        written = {value.name: value for value in made if value.name not in self.stored}
        inside = {*written, *(value.name for value in owned)}
        order = {name: position for position, name in enumerate(frame.local_names)}

        def declared_first(value: Value) -> int:
            return order.get(value.name, len(order))

        inputs = sorted((value for name, value in read.items() if name not in inside), key=declared_first)
        outputs = sorted((v for name, v in written.items() if self.last_read.get(name, -1) >= stop), key=declared_first)
        local = _local_values(frame, [*owned, *written.values()], inputs)

        def localise(values: Sequence[Value]) -> tuple[Value, ...]:
            return tuple(local.get(value.name, value) for value in values)

        steps = tuple(
            replace(
                step,
                name=step.name.removeprefix(frame.prefix) if isinstance(step, Node) else step.name,
                inputs=localise(step.inputs),
                outputs=localise(step.outputs),
            )
            for step in body
        )
        names = {value.name: name for name, value in local.items()}
        function = Function(
            frame.callee, localise(inputs), localise(owned), steps, localise(outputs), _dims(body), names
        )
        function = self.functions.setdefault(_likeness(function), function)
        iterations = None if frame.iteration is None else range(frame.iteration, frame.iteration + 1)
        return Call(frame.name, function, iterations, tuple(inputs), tuple(outputs))


def _stored(node: Node) -> Node:
    """The node with each version of a state tensor under the state's own name."""
    if not any(value.state for value in (*node.inputs, *node.outputs)):
        return node
    inputs, outputs = (
        tuple(replace(v, name=v.state) if v.state else v for v in vs) for vs in (node.inputs, node.outputs)
    )
    return replace(node, inputs=inputs, outputs=outputs)


def _local_values(frame: Frame, own: Sequence[Value], inputs: Sequence[Value]) -> dict[str, Value]:
    """An input that the callee does not declare, such as a table that all iterations share, goes by its last word."""
    local: dict[str, Value] = {}
    taken: set[str] = set()
    for position, value in enumerate((*own, *inputs)):
        inner = position < len(own) and value.name.startswith(frame.prefix) and value.name.removeprefix(frame.prefix)
        name = frame.local_names.get(value.name) or inner or value.name.rpartition(".")[2] or "tensor"
        while name in taken:
            name += "_"
        taken.add(name)
        local[value.name] = replace(value, name=name)
    return local


def _dims(body: Sequence[Node | Call]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(d for s in body for d in (s.function.dims if isinstance(s, Call) else s.op.free_dims())))


def _likeness(function: Function) -> object:
    def values(group: Sequence[Value]) -> object:
        return tuple((value.name, value.type, value.state is None) for value in group)

    def action(step: Node | Call) -> object:
        return step.op if isinstance(step, Node) else (step.name, step.function, step.iterations, step.carried)

    steps = tuple((action(step), values(step.inputs), values(step.outputs)) for step in function.body)
    kinds = tuple(value.is_constant for value in function.owned)
    return function.name, values(function.inputs), values(function.owned), kinds, steps, values(function.outputs)
