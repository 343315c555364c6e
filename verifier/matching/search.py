"""Leads the walk past the tensors that are wrong.

The first pass goes back whenever the matches stop, and looks for a tensor from which they go on. The tensors that it
leaves over are few. The second pass tries those at each node where one may be missing.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Literal

from ...compiler.ir import Node, Value
from .evidence import Guess, Test, by_mistakes
from .fingerprints import NEAR
from .operands import Operands
from .pool import View
from .walk import Seen, State, Walk, kind_of

Depth = Literal["near", "usual", "every"]
"""The guesses to try: near tensors; any tensor, for the kinds that other layers have; any tensor, for every kind."""
_SHORTEST_REACH = 8


class Search:
    def __init__(
        self,
        walk: Walk,
        results: Collection[str],
        unknown: Sequence[Value],
        tick: Callable[[], None],
        *,
        only_sure: bool,
    ) -> None:
        """`results` need no later tensor to confirm them. `unknown` and `only_sure` are for `Operands`."""
        self.walk, self.pool, self.results, self._tick = walk, walk.pool, results, tick
        self.values = [value for node in walk.nodes for value in node.outputs]
        self.kinds = Counter(map(kind_of, self.values))
        there = len(walk.named) + sum({self.pool.size(v): self.pool.count(v) for v in self.values}.values())
        self.reach = max(_SHORTEST_REACH, 3 * len(walk.nodes) // max(there, 1))
        """A number of nodes within which the dump should have a few tensors."""
        self.operands = Operands(walk, unknown, self.reach, only_sure=only_sure)
        self.refuted: set[tuple[str, int]] = set()
        self._most_work = walk.budget
        self._last_call = max((entry.call for entry in self.pool.entries.values()), default=None)
        self._claims: dict[int, float] = {}

    def run(self) -> None:
        self._first_pass()
        outputs = (self.walk.seen.get(value.name) for value in self.walk.graph.outputs.values())
        if self.operands.take_leftovers() and not all(seen and seen.is_matched and seen.is_close for seen in outputs):
            self._first_pass()
        self._second_pass()

    def _first_pass(self) -> None:
        walk, state, furthest = self.walk, State(), 0
        marks, last, patience, deep = deque([State()], 2), 0, 2 * self.reach, False
        while True:
            if not (is_over := state.position == len(walk.nodes)):
                work = walk.work
                self.operands.settle(state)
                self._most_work += walk.work - work
                if any(seen.is_matched for seen in walk.step(state)):
                    last, patience = state.position, 2 * self.reach
                    if last - marks[-1].position >= self.reach:
                        marks.append(state.copy())
                if state.position > furthest:
                    furthest = state.position
                    self._tick()
            if is_over or state.position - last >= patience:
                depths: Sequence[Depth] = ("near", "usual", "every") if deep or is_over else ("near",)
                for depth in depths:
                    if mended := self._mend(marks[0], state.position, depth, patience):
                        walk.step(state := mended)
                        marks, last, patience = deque([state.copy()], 2), state.position, 2 * self.reach
                        deep |= depth != "near"
                        break
                else:
                    if is_over:
                        return
                    patience *= 2

    def _mend(self, start: State, stop: int, depth: Depth, reach: int) -> State | None:
        """Match one more node between the two places, and return the state before it."""
        walk, nodes = self.walk, self.walk.nodes[start.position : stop]
        values = [value for node in nodes for value in node.outputs]
        self._note_claims(values)
        cleared = self._unmatched_before(
            v for v in values if walk.seen[v.name].is_matched and walk.seen[v.name].is_close
        )
        suspects = [v for v in values if walk.is_open(v) and (v.name not in cleared or v.name in self.results)]
        if depth == "near":
            suspects = [value for value in suspects if self.is_near(walk.seen[value.name])]
        else:
            usual = self._matched_kinds()
            suspects = [v for v in suspects if (kind_of(v) in usual) == (depth == "usual") and self._has_unused(v)]
        state, left = start.copy(), {value.name for value in suspects}
        while left and (depth == "near" or walk.work < self._most_work):
            names = {value.name for value in walk.nodes[state.position].outputs}
            if names & left and self._try(state, reach, deep=depth != "near"):
                return state
            left -= names
            walk.step(state)
        return None

    def _second_pass(self) -> None:
        walk, state, usual = self.walk, State(), self._matched_kinds()
        seen = [walk.seen[value.name] for value in self.values]
        wrong = [s.value for s in seen if not s.is_close and (s.is_matched or s.value.name in self.results)]
        before = self._unmatched_before(wrong) | {value.name for value in (*wrong, *self.missing())}
        spare = {size: self._has_spare(v) for size, v in {self.pool.size(v): v for v in self.values}.items()}
        deep = {
            value.name
            for value in self.values
            if value.name in before and walk.is_open(value)
            if spare[self.pool.size(value)] or kind_of(value) in usual or self.kinds[kind_of(value)] == 1
            if self._has_unused(value)
        }
        # Values alone may have put the outputs of a node in each other's places.
        read = {x.name for name in before for x in walk.writers[name].inputs if name in deep or name in walk.pins}
        deep |= {
            name for name in read if name in walk.pins and name in walk.writers and len(walk.writers[name].outputs) > 1
        }
        left = deep | {
            s.value.name for s in seen if walk.is_open(s.value) and s.distance < NEAR and spare[self.pool.size(s.value)]
        }
        self._note_claims(self.values)
        self._most_work = walk.work + walk.budget
        changed = False
        while state.position < len(walk.nodes) and (left or changed):
            names = {value.name for value in walk.nodes[state.position].outputs}
            if names & left:
                changed |= self._try(state, 2 * self.reach, deep=bool(names & deep))
            if changed:
                self.operands.settle(state, again=True)
            left -= names
            walk.step(state)

    def _try(self, state: State, reach: int, *, deep: bool) -> bool:
        """Pin the first guess about the next node that the dump bears out."""
        walk = self.walk
        test, node = Test(walk, state, reach, self._is_claimed), walk.nodes[state.position]
        now = {seen.value.name: seen for seen in walk.step(state.copy())}
        for guess in self._guesses(state, node, now, deep=deep):
            verdict = test(guess)
            is_taken = verdict == "follows" or (verdict == "unknown" and self._needs_no_witness(guess))
            if is_taken or self._ends_the_dump(node, guess):
                for name, view in guess.pins.items():
                    if (seen := now[name]).view == view and seen.distance < NEAR and verdict == "follows":
                        walk.slack[kind_of(seen.value)] = min(NEAR, 2 * seen.distance)
                    walk.pin(name, view)
                return True
            if verdict == "does not follow":
                self.refuted |= {(name, view.content) for name, view in guess.pins.items()}
        return False

    def _needs_no_witness(self, guess: Guess) -> bool:
        """A result has none. Nor does a tensor that the other layers have too, if a known mistake gives its values."""
        if not guess.is_likely or not all(map(self.pool.is_spare, guess.pins.values())):
            return False
        expected = {value.name for value in self.missing()} if guess.is_explained else set()
        return all(name in self.results or name in expected for name in guess.pins)

    def _ends_the_dump(self, node: Node, guess: Guess) -> bool:
        """No tensor follows from the result of the dump's last call. The module path alone then says what it is."""
        entries, last = self.pool.entries, self._last_call
        pins = ((value, guess.pins[value.name]) for value in node.outputs if value.name in guess.pins)
        return all(
            self.walk.is_hinted(value, view) and self.pool.is_spare(view) and entries[view.place.key].call == last
            for value, view in pins
        )

    def _guesses(self, state: State, node: Node, now: dict[str, Seen], *, deep: bool) -> Iterator[Guess]:
        walk, pool = self.walk, self.pool
        open_values = [value for value in node.outputs if walk.is_open(value)]
        near = {v.name: view for v in open_values if self.is_near(now[v.name]) and (view := now[v.name].view)}
        if near:
            yield Guess(near, is_likely=True)
        if len(near) > 1:
            yield from (Guess({name: view}, is_likely=True) for name, view in near.items())
        if not deep:
            return
        own = [walk.pins[value.name].place.part for value in node.outputs if value.name in walk.pins]

        def may_be(value: Value, view: View) -> bool:
            return value.name not in walk.named and (pool.is_unused(view) or view.place.part in own)

        yield from by_mistakes(walk, state, may_be)
        for value, result in zip(node.outputs, walk.compute(state), strict=False):
            found = pool.nearest(value, result, walk.probe(value, result)) if walk.is_open(value) else ()
            views = [view for distance, view in found if pool.is_spare(view) or distance < NEAR]
            ranked = sorted(views, key=lambda view: (not walk.is_hinted(value, view), not pool.is_spare(view)))
            tried = set()
            for view in ranked:
                if view.content not in tried and walk.work < self._most_work:
                    tried.add(view.content)
                    yield Guess({value.name: view}, is_likely=walk.is_hinted(value, view))

    def _note_claims(self, values: Iterable[Value]) -> None:
        self._claims = {}
        for seen in (self.walk.seen[value.name] for value in values):
            if seen.view:
                self._claims[seen.view.content] = min(seen.distance, self._claims.get(seen.view.content, NEAR))

    def _is_claimed(self, seen: Seen) -> bool:
        """No other value is clearly nearer to its tensor. Neighbouring residuals are all near to each one."""
        return seen.view is not None and seen.distance <= self._claims.get(seen.view.content, NEAR) * 1.001

    def is_near(self, seen: Seen) -> bool:
        """Whether a leftover tensor is near, and is no nearer to another value."""
        return (
            seen.view is not None and seen.distance < NEAR and self.pool.is_spare(seen.view) and self._is_claimed(seen)
        )

    def _has_unused(self, value: Value) -> bool:
        return any(map(self.pool.is_unused, self.pool.fitting(value)))

    def _has_spare(self, value: Value) -> bool:
        return any(map(self.pool.is_spare, self.pool.fitting(value)))

    def _matched_kinds(self) -> Counter[str]:
        return Counter(kind_of(value) for value in self.values if value.name in self.walk.pins)

    def missing(self) -> list[Value]:
        """The values without a match that have one in most layers."""
        matched, walk = self._matched_kinds(), self.walk
        lacking = (value for value in self.values if walk.is_open(value) and value.name not in walk.aliases)
        return [value for value in lacking if 2 * matched[kind_of(value)] >= self.kinds[kind_of(value)]]

    def _unmatched_before(self, values: Iterable[Value]) -> set[str]:
        """The values without a match that lead to these, back to those that have one."""
        walk, found, stack = self.walk, set[str](), [value.name for value in values]
        while stack:
            for operand in walk.writers[stack.pop()].inputs:
                if operand.name in walk.writers and walk.is_open(operand) and operand.name not in found:
                    found.add(operand.name)
                    stack.append(operand.name)
        return found
