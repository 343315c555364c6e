"""Tests a guess about a tensor that is not what its node should give: do the dump's later tensors follow from it?"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from ...compiler.ir import Node, Value
from ...golden import replay
from .fingerprints import NEAR
from .pool import View
from .walk import Pins, Seen, State, Walk

Verdict = Literal["follows", "does not follow", "unknown"]
_MUCH_NEARER, _NEARER, _FARTHER = 0.5, 0.85, 1.25


class Guess(NamedTuple):
    """Tensors of the dump for the outputs of one node."""

    pins: Pins
    is_likely: bool = False
    """The values or the module path speak for it. It is then enough that a later tensor comes nearer."""
    is_explained: bool = False
    """A known mistake of the op gives these values, so they are not those of another layer."""


class Test:
    """The guesses about one node share the walk that makes none."""

    def __init__(self, walk: Walk, state: State, reach: int, is_claimed: Callable[[Seen], bool]) -> None:
        """`is_claimed` says that no other value is nearer to the tensor that a result is near."""
        self._walk, self._state, self._reach, self._is_claimed = walk, state, reach, is_claimed
        (self._without,) = itertools.tee(walk.ahead(state, {}, reach), 1)

    def __call__(self, guess: Guess) -> Verdict:
        """A norm or an activation maps another layer's tensor to that layer's next one. So a witness must lie beyond
        a product with this layer's weights, or be known to belong here."""
        walk, weights = self._walk, self._walk.graph.weights
        self._without, without = itertools.tee(self._without)
        reached = dict.fromkeys(guess.pins, guess.is_explained)
        for (node, new), (_, old) in zip(walk.ahead(self._state, guess.pins, self._reach), without, strict=True):
            if not (read := [reached[x.name] for x in node.inputs if x.name in reached]):
                continue
            is_own = bool(node.op.as_product(*node.input_types)) and any(x.name in weights for x in node.inputs)
            verdicts = set()
            for after, before in zip(new, old, strict=True):
                name = after.value.name
                is_fixed = not walk.is_open(after.value) or name in walk.graph.outputs
                reached[name] = any(read) or is_own
                if (reached[name] or is_fixed) and not node.op.view:
                    verdicts.add(self._compare(after, before, guess, is_fixed=is_fixed))
            if verdicts - {"unknown"}:
                return "follows" if "follows" in verdicts else "does not follow"
        return "unknown"

    def _compare(self, after: Seen, before: Seen, guess: Guess, *, is_fixed: bool) -> Verdict:
        if after.is_close and after.distance < _MUCH_NEARER * before.distance:
            return "follows"
        is_there = before.is_matched or (before.distance < NEAR and (is_fixed or self._is_claimed(before)))
        if is_there and after.distance > _FARTHER * before.distance + 1e-9:
            return "does not follow"
        if guess.is_likely and after.distance < min(NEAR, _NEARER * before.distance):
            return "follows" if is_there or before.distance >= NEAR else "unknown"
        return "unknown"


def by_mistakes(walk: Walk, state: State, may_be: Callable[[Value, View], bool]) -> Iterator[Guess]:
    """For each known mistake of the node, the tensors that equal its results."""
    node: Node = walk.nodes[state.position]
    for mistake in replay.mistakes_of(node, walk.graph.dims):
        if mistake.noise or mistake.of_device or replay.needs_whole_matrix(node, mistake):
            continue
        pins: dict[str, View] = {}
        for value, result in zip(node.outputs, walk.compute(state, mistake=mistake), strict=False):
            near = walk.pool.nearest(value, result, walk.probe(value, result))
            close = itertools.takewhile(lambda each: each.distance <= walk.limit(state, value, each.view), near)  # noqa: B023
            if view := next((view for _, view in close if may_be(value, view)), None):
                pins[value.name] = view
        if any(name not in walk.pins or walk.pins[name].content != view.content for name, view in pins.items()):
            yield Guess(pins, is_likely=True, is_explained=True)
