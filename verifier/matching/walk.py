"""Computes each node from the dump's own operands, and takes the tensors that equal a result but for rounding."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ...compiler.errors import GraphcError
from ...compiler.ir import Graph, Node, Value
from ...compiler.ops.contract.mistakes import Mistake
from ...golden import blocks, replay
from ...golden.interpreter import Held, literal_tensor, torch_dtype
from ..judge import choices
from . import fingerprints
from .fingerprints import NEAR, Probe
from .places import squeezed
from .pool import Pool, Sighting, View

_LEAST_LIMIT, _MOST_LIMIT = 2e-5, 0.1
_NOISE_OF_A_DECISION = 0.01
_SMALL_WEIGHT = 1 << 20
_WALKS, _LEAST_WORK = 30, 2 * 10**10
Pins = Mapping[str, View]


class Known(NamedTuple):
    held: Held
    noise: float = 0.0
    """The squares of the roundings on the longest way from a tensor of the dump."""
    computed: Held | None = None
    """If `held` is the dump's: what the node gave."""


class Seen(NamedTuple):
    """How near the dump comes to one result."""

    value: Value
    distance: float
    limit: float
    """The distance that rounding explains."""
    view: View | None = None
    is_matched: bool = False

    @property
    def is_close(self) -> bool:
        return self.distance <= self.limit


@dataclass
class State:
    """The tensors that are known before a node. A copy shares them, so a walk can go back."""

    position: int = 0
    live: dict[str, Known] = field(default_factory=dict)

    def copy(self) -> State:
        return State(self.position, dict(self.live))


def kind_of(value: Value) -> str:
    """The same tensor has the same kind in every layer."""
    return re.sub(r"(?<![^.])[0-9]+(?=\.)", "*", value.name)


class Walk:
    def __init__(
        self,
        graph: Graph,
        nodes: Sequence[Node],
        pool: Pool,
        declared: Mapping[str, Any],
        named: Mapping[str, Callable[[], Tensor] | None],
    ) -> None:
        """`named` reads the values that the user has placed. A value with None must stay unmatched."""
        self.graph, self.nodes, self.pool, self.named = graph, nodes, pool, named
        self.pins: dict[str, View] = {}
        self.aliases: dict[str, View] = {}
        """Values that equal a tensor which is taken, as a reshape does. A tensor of their own comes first."""
        self.seen: dict[str, Seen] = {}
        self.slack: dict[str, float] = {}
        """For each kind of tensor: the distance at which one was proven to be a match."""
        self.work = 0
        self.costs = [replay.work(node, graph.dims) for node in nodes]
        self.budget = max(_LEAST_WORK, _WALKS * sum(self.costs))
        """For each search among guesses that nothing speaks for."""
        self.writers = {value.name: node for node in nodes for value in node.outputs}
        self._last_reader = {value.name: node for node in nodes for value in node.inputs}
        self._declared, self._recent = declared, functools.lru_cache(16)(declared.__getitem__)

    def pin(self, name: str, view: View | None) -> None:
        if old := self.pins.pop(name, None):
            self.pool.take(old, -1)
        if view:
            self.pins[name] = view
            self.pool.take(view)

    def is_open(self, value: Value) -> bool:
        return value.name not in self.pins and value.name not in self.named

    def probe(self, value: Value, held: Held) -> Probe:
        node = self.writers.get(value.name)
        return Probe.of(held, in_any_order=node is not None and node.op.choices is not None)

    def given(self, value: Value, trial: Pins | None = None) -> Tensor | None:
        """The dump's tensor for the value, if it has one that fits."""
        if view := (trial or {}).get(value.name) or self.pins.get(value.name):
            found = view.place.read(self.pool.tensors)
        elif read := self.named.get(value.name):
            found = read()
        else:
            return None
        shape = self.pool.shapes[value.name]
        return found.reshape(shape).to(torch_dtype(value.dtype)) if found.numel() == math.prod(shape) else None

    def _operand(self, value: Value, state: State, trial: Pins | None) -> Held | None:
        if value.is_literal:
            return literal_tensor(value)
        if value.name in state.live:
            return state.live[value.name].held
        if (found := self.given(value, trial)) is not None or value.name not in self._declared:
            return found
        held: Held = self._recent(value.name) if blocks.elements(value) <= _SMALL_WEIGHT else self._declared[value.name]
        return held

    def compute(self, state: State, trial: Pins | None = None, mistake: Mistake | None = None) -> Sequence[Held]:
        """The results of the next node. There are none if the dump gave it indices or lengths that make no sense."""
        node = self.nodes[state.position]
        self.work += self.costs[state.position]
        operands = [self._operand(value, state, trial) for value in node.inputs]
        try:
            known = [operand for operand in operands if operand is not None]
            results = replay.apply(node, known, self.graph.dims, mistake) if len(known) == len(operands) else ()
        except (GraphcError, RuntimeError, IndexError):
            return ()
        fit = all(r.shape == self.pool.shapes[v.name] for r, v in zip(results, node.outputs, strict=False))
        return results if fit else ()

    def noise(self, state: State, value: Value) -> float:
        node = self.nodes[state.position]
        before = max((state.live[x.name].noise for x in node.inputs if x.name in state.live), default=0.0)
        own = 0.0 if node.op.exact or not value.dtype.is_float else value.dtype.roundoff
        return before + own**2 + _NOISE_OF_A_DECISION**2 * node.op.decides

    def limit(self, state: State, value: Value, view: View | None = None) -> float:
        stored = view.roundoff if view else 0.0
        return min(_MOST_LIMIT, max(_LEAST_LIMIT, 2 * math.sqrt(max(self.noise(state, value), stored**2))))

    def step(self, state: State, trial: Pins | None = None) -> list[Seen]:
        """Go on by one node. With a `trial`, its pins hold too, and nothing is recorded."""
        node, results, found, known = self.nodes[state.position], self.compute(state, trial), [], {}
        for position, value in enumerate(node.outputs):
            if not results:
                seen, given = Seen(value, math.inf, 0), self.given(value, trial)
            else:
                seen, given = self._look(state, value, results[position], trial)
            if given is not None:
                known[value.name] = Known(given, 0.0, results[position] if results else None)
            elif results:
                known[value.name] = Known(results[position], self.noise(state, value))
            found.append(seen)
            if trial is None:
                self.seen[value.name] = seen
        if node.op.choices is not None and results:
            self._follow_choices(node, results, known)
        for value in node.inputs:
            if self._last_reader[value.name] is node:
                state.live.pop(value.name, None)
        state.live.update((name, each) for name, each in known.items() if name in self._last_reader)
        state.position += 1
        return found

    def _follow_choices(self, node: Node, results: Sequence[Held], known: dict[str, Known]) -> None:
        """The outputs must agree on one order: that of the dump's choices, or else the golden's."""
        made = known[node.outputs[node.op.choices or 0].name]
        is_given = made.computed is not None
        for value, own in zip(node.outputs, choices.reordered(node.op, results, made.held), strict=True):
            if not is_given or known[value.name].computed is None:
                known[value.name] = Known(own, known[value.name].noise)

    def _look(self, state: State, value: Value, result: Held, trial: Pins | None) -> tuple[Seen, Tensor | None]:
        probe = self.probe(value, result)
        if (given := self.given(value, trial)) is not None:
            view = (trial or {}).get(value.name) or self.pins.get(value.name)
            distance = float(fingerprints.distances(probe.take(result), probe.take(given)[None]))
            return Seen(value, distance, self.limit(state, value, view), view, is_matched=True), given
        if value.name in self.named or not self.pool.count(value):
            return Seen(value, math.inf, self.limit(state, value)), None
        ties, best = self._sightings(value, result, probe, trial or {})
        if trial is None:
            self.aliases.pop(value.name, None)
        if trial is None and (view := self._of_taken(state, value, result, ties, best)):
            return Seen(value, 0.0, _LEAST_LIMIT, view, not self.is_open(value)), self.given(value)
        if not best:
            return Seen(value, math.inf, self.limit(state, value)), None
        seen = Seen(value, best[0].distance, self.limit(state, value, best[0].view), best[0].view)
        if seen.distance > max(seen.limit, self.slack.get(kind_of(value), 0)):
            return seen, None
        view = self._preferred(value, result, [sighting.view for sighting in best], probe)
        given = self.given(value, {value.name: view})
        assert given is not None
        sample = probe.take(result)
        if isinstance(result, Tensor) and bool((sample == sample[0]).all()):  # such a fingerprint says little
            whole = fingerprints.distance(result, given)
            if whole * result.numel() > seen.limit * result.count_nonzero():
                return seen._replace(distance=max(NEAR, whole)), None
        if trial is None:
            self.pin(value.name, view)
        return seen._replace(view=view, is_matched=True), given

    def _sightings(
        self, value: Value, result: Held, probe: Probe, trial: Pins
    ) -> tuple[list[Sighting], list[Sighting]]:
        """The views that are taken and are nearest, and the nearest of those that are spare."""
        tried = {content for view in trial.values() for content in view.contents}
        taken, spare = list[Sighting](), list[Sighting]()
        for sighting in self.pool.nearest(value, result, probe):
            if spare and sighting.distance > spare[0].distance:
                break
            if self.pool.is_spare(sighting.view) and sighting.view.content not in tried:
                spare.append(sighting)
            elif sighting.distance < _MOST_LIMIT and (not taken or sighting.distance == taken[0].distance):
                taken.append(sighting)
        return taken, spare

    def _of_taken(
        self, state: State, value: Value, result: Held, taken: Sequence[Sighting], spare: Sequence[Sighting]
    ) -> View | None:
        """A view that another value has, if it is also this value, or rather this value."""
        if not taken or not isinstance(result, Tensor):
            return None
        view = self._preferred(value, result, [sighting.view for sighting in taken], Probe())
        given, node = self.given(value, {value.name: view}), self.nodes[state.position]
        assert given is not None
        is_equal = taken[0].distance == 0 and fingerprints.distance(result, given) == 0
        if is_equal and node.op.view and self.pool.is_unused(view):
            self.pin(value.name, view)
        elif spare and spare[0].distance <= max(taken[0].distance, _LEAST_LIMIT):
            return None
        elif operand := self._mistaken_for(state, value, view, given):
            self.pin(operand, None)
            self.pin(value.name, view)
        elif is_equal:
            self.aliases[value.name] = view
        else:
            return None
        return view

    def _mistaken_for(self, state: State, value: Value, view: View, given: Tensor) -> str | None:
        """A node may change little. Then the tensor that was taken for its operand may rather be its result."""
        node = self.nodes[state.position]
        for operand in () if node.op.view else node.inputs:
            held, known = self.pins.get(operand.name), state.live.get(operand.name)
            if held and held.content == view.content and known and isinstance(computed := known.computed, Tensor):
                results = self.compute(State(state.position, state.live | {operand.name: Known(computed)}))
                own = results[node.outputs.index(value)] if results else None
                if isinstance(own, Tensor) and fingerprints.distance(own, given) < fingerprints.distance(
                    computed, given
                ):
                    return operand.name
        return None

    def _preferred(self, value: Value, result: Held, views: Sequence[View], probe: Probe) -> View:
        """Among views with one fingerprint: the nearest as a whole, and then the one that a user would look for."""
        shape, entries, apart = self.pool.shapes[value.name], self.pool.entries, {}
        if len(contents := {view.content: view for view in views}) > 1 and isinstance(result, Tensor):
            for content, view in contents.items() if probe == Probe() else ():
                apart[content] = fingerprints.distance(result, view.place.read(self.pool.tensors))

        def rank(view: View) -> tuple[float, ...]:
            entry = entries.get(view.place.key)
            plain = (not self.pool.is_unused(view), view.place.swapped, squeezed(view.shape) != squeezed(shape))
            by_entry = (not self.is_hinted(value, view), entry.role != "output") if entry else ()
            return apart.get(view.content, 0.0), *plain, bool(view.place.columns), *by_entry

        return min(views, key=rank)

    def is_hinted(self, value: Value, view: View) -> bool:
        """Whether it is the output of the module that the value is named after, or whose weight the node reads."""
        entry, node = self.pool.entries.get(view.place.key), self.writers.get(value.name)
        if not (entry and entry.module and entry.role == "output" and node):
            return False
        weights = self.graph.weights
        keys = (key for x in node.inputs if x.name in weights for key in weights[x.name].sources or [x.name])
        paths = [value.name, *(key.rpartition(".")[0] for key in keys)]
        return any(f".{entry.module}".endswith(f".{path}") or path.endswith(f".{entry.module}") for path in paths)

    def ahead(self, state: State, trial: Pins, count: int) -> Iterator[tuple[Node, list[Seen]]]:
        """What the next nodes would show with these pins."""
        state = state.copy()
        for node in self.nodes[state.position : state.position + count]:
            yield node, self.step(state, trial)
