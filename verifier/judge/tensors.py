"""Judges a set of named tensors, end to end and node by node."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from ...compiler.dtypes import F16
from ...compiler.errors import GraphcError
from ...compiler.ir import Graph, Node, Value
from ...compiler.passes import drop_dead_nodes
from ...compiler.passes.expose import rows_name
from ...golden.blocks import Streamed
from ...golden.cache import Cache
from ...golden.interpreter import Held, torch_dtype
from ...runtimes.files.lazy import Lazy
from ...runtimes.tensors import as_tensor
from ..data.variants import Data, Variant
from ..progress import Announce, unheard
from ..report.verification import Finding
from . import choices, guessing
from .cause import explain
from .criterion import WORST_LIMIT, Tolerance
from .error_map import error_map
from .ranks import copies_of, judge_on_ranks
from .rms import RMS_LIMIT
from .spread import Track
from .yardstick import MOST_DRAWS, ErrorModel, Expectation

Tick = Callable[[], None]
"""Called after each node."""
Named = tuple[str, Expectation]
MOST_EXPLAINED = 8
"""A cause is sought for this many failures in each variant."""
NEAR_MISS = 10
"""A failure whose relative error is within this many times the allowed one may be the luck of too few draws."""
NEAR_PASS = 0.5
"""So may a pass that uses more than this share of a limit."""


def is_near(finding: Finding) -> bool:
    """Whether the verdict is close, either way. A large graph gets few draws, so it is then measured again."""
    if finding.rms_yardsticks is None or finding.worst_yardsticks is None or finding.status == "inconclusive":
        return False
    if finding.status == "failed":
        return (finding.relative_error or 0) <= NEAR_MISS * (finding.allowed_error or math.inf)
    return max(finding.rms_yardsticks / RMS_LIMIT, finding.worst_yardsticks / WORST_LIMIT) > NEAR_PASS


def _is_clear_pass(finding: Finding) -> bool:
    return finding.status == "passed" and not finding.left_out and not is_near(finding)


def _gains_from_draws(expected: Expectation) -> bool:
    """With every draw, the error model also tries a device that flushes float16 weights."""
    return bool(expected.track.draws) or expected.value.dtype is F16


class EndToEnd:
    """What the outputs and the state should be after one variant. It is worked out once and serves every target."""

    def __init__(
        self, data: Data, variant: Variant, tick: Tick, *, once: bool = False, tf32: bool = False, quick: bool = False
    ) -> None:
        """With `once`, the golden runs during the one call of `judge`, and no layer's state is kept after its turn.

        `quick` allows a first pass in float32, which suits the yardstick but not a given tolerance.
        """
        self._errors = partial(ErrorModel, data.graph, data.operands(variant), variant.sizes, tf32=tf32)
        self._first = errors = self._errors()
        self._keep: Callable[[Iterator[Named]], Iterable[Named]] = iter if once else list
        self._graph, self._order = data.graph, node_order(data.graph)
        self.variant, self.peaks, self._tick = variant, errors.peaks, tick
        self._label, self._names = data.label_of(variant), list(data.graph.results())
        self._expected = self._keep(_expected_results(errors, tick, quick=quick))
        self._has_few_draws = errors.draw_count < MOST_DRAWS

    @cached_property
    def _expected_in_float64(self) -> Iterable[Named]:
        return self._keep(_expected_results(self._errors(), lambda: None))

    @cached_property
    def _expected_with_more_draws(self) -> Iterable[Named]:
        return self._keep(_expected_results(self._errors(draw_count=MOST_DRAWS), lambda: None))

    @property
    def depends_on_choices(self) -> bool:
        """Whether a candidate's choices would change the verdict: at a near tie, or by their order."""
        ordered = choices.in_their_order(self._graph)
        return bool(self._first.open_choices) or any(value.name in ordered for value in self._graph.results().values())

    def judge(self, tensors: Mapping[str, Held], tolerance: Tolerance | None) -> list[Finding]:
        """A finding for each output and state tensor that is among the tensors. No other call changes it.

        If the tensors hold choices, such as a router's, the golden runs again and follows those that are right.
        """
        chosen = choices.among(self._graph, tensors)
        found, lacking = self._following(chosen, tensors, tolerance)
        if lacking and found and all(finding.status != "failed" for finding in found.values()):
            seen = [(value, _read(tensors, name)) for name, value in self._graph.outputs.items() if name in found]
            guess = guessing.guess(self._graph.nodes, self._first.tensors, self.variant.sizes, chosen, seen)
            narrow = self._following(guess, tensors, tolerance)[0]
            found = {name: guessing.confirmed(found[name], narrow[name], lacking) for name in found}
        findings = [(name, found[name]) for name in self._names if name in found]
        findings = [(name, f) for name, f in findings if not (self.variant.scaled and f.status == "inconclusive")]
        return [replace(_ordered(f, self._order), tensor=name, sizes=self._label) for name, f in findings]

    def _following(
        self, chosen: Mapping[str, Tensor], tensors: Mapping[str, Held], tolerance: Tolerance | None
    ) -> tuple[dict[str, Finding], list[str]]:
        """The findings if the candidate made these choices, and the names of its other choices that had a near tie."""
        errors, expected = self._first, self._expected
        if chosen:
            errors = self._errors(chosen=chosen)
            expected = _expected_results(errors, lambda: None if self.peaks else self._tick())
        found = self._findings(expected, tensors, tensors, tolerance)
        self.peaks = self.peaks or errors.peaks  # with `once`, this may be the golden's only run
        first = {name: f for name, (f, _) in found.items() if not errors.in_float32.isdisjoint(f.span)}
        found |= {name: (replace(finding, first_pass=True), found[name][1]) for name, finding in first.items()}
        if doubtful := {name for name, f in first.items() if f.status == "failed" or is_near(f)} - _near(found):
            found |= self._findings(self._expected_in_float64, doubtful, tensors, tolerance)
        if self._has_few_draws and (near := _near(found)):
            if chosen:
                expected = _expected_results(self._errors(chosen=chosen, draw_count=MOST_DRAWS), lambda: None)
            found |= self._findings(expected if chosen else self._expected_with_more_draws, near, tensors, tolerance)
        return {name: finding for name, (finding, _) in found.items()}, list(errors.open_choices.values())

    def _findings(
        self, results: Iterable[Named], names: Container[str], tensors: Mapping[str, Held], tolerance: Tolerance | None
    ) -> dict[str, tuple[Finding, bool]]:
        """For each of the names: its finding, and whether more draws could change it."""
        found = {}
        for name, expected in results:
            if name in names:
                copies = _copies(self._graph, name, tensors)
                finding = judge_on_ranks(self._graph, expected, _read(tensors, name), copies, tolerance)[0]
                found[name] = finding, _gains_from_draws(expected)
        return found


def _near(found: Mapping[str, tuple[Finding, bool]]) -> set[str]:
    return {name for name, (finding, gains_from_draws) in found.items() if gains_from_draws and is_near(finding)}


def _expected_results(errors: ErrorModel, tick: Tick, *, quick: bool = False) -> Iterator[Named]:
    results, names = errors.graph.results(), dict[str, list[str]]()
    for name, value in results.items():
        names.setdefault(value.name, []).append(name)
    errors.will_judge(names)
    for node in errors.graph.nodes:
        judged = [value.name in names for value in node.outputs]
        for expected in errors.step(node, judged, [False] * len(judged), quick=quick):
            yield from ((name, expected) for name in names.pop(expected.value.name))
        tick()
    for name in (name for unwritten in names.values() for name in unwritten):
        yield name, Expectation(results[name], None, errors.track(results[name]))


class NodeByNode:
    """Recomputes each node from the candidate's own operands. Where a tensor is missing, the golden bridges the gap."""

    def __init__(
        self,
        data: Data,
        variant: Variant,
        tolerance: Tolerance | None,
        error_maps: bool = False,
        *,
        tf32: bool = False,
        announce: Announce = unheard,
    ) -> None:
        """`announce` hears of the failure before the first search for a cause in a span of several nodes."""
        self._announce = announce
        self.findings: list[Finding] = []
        self._graph, self.variant, self._label = data.graph, variant, data.label_of(variant)
        self._tolerance, self._error_maps = tolerance, error_maps
        self._explained = 0
        self._errors = ErrorModel(data.graph, data.operands(variant), variant.sizes, tf32=tf32)
        self._order = node_order(data.graph)
        self._final_names = {value.name: name for name, value in data.graph.updates.items()}
        self._lost: set[str] = set()

    def judge(self, nodes: Sequence[Node], tensors: Mapping[str, Tensor], tick: Tick) -> None:
        """Go on through these nodes. Their operands are taken afresh, since `tensors` may be of another run."""
        for value in {value.name: value for node in nodes for value in node.inputs}.values():
            if value.name in self._errors.live and (key := self._key(value, tensors)) == value.name:
                self._know(value, _read(tensors, key))
        self._errors.chosen |= choices.among(self._graph, tensors)
        self._errors.will_judge({v.name for node in nodes for v in node.outputs if self._key(v, tensors)})
        for node in nodes:
            self._judge_node(node, tensors)
            tick()

    def unjudged(self) -> list[str]:
        """The nodes that matter to a result, and that no conclusive finding covers."""
        covered = {name for finding in self.findings if finding.status != "inconclusive" for name in finding.span}
        return [node.name for node in drop_dead_nodes(self._graph).nodes if node.name not in covered]

    def _key(self, value: Value, tensors: Mapping[str, Tensor]) -> str | None:
        """The name that the value goes by among the tensors. The last write to a state tensor is its final value."""
        names = (value.name, self._final_names.get(value.name), rows_name(value.name))
        return next((name for name in names if name in tensors), None)

    def _ranks_disagree_before(self, nodes: Iterable[Node], tensors: Mapping[str, Tensor]) -> bool:
        """Whether the ranks gave these nodes different operands. The golden then follows rank 0 alone."""
        # Among the tensors, the name of a state tensor stands for its last version.
        read = (value for node in nodes for value in node.inputs if value.name not in self._graph.state)
        return any(copies_of(key, self._graph.ranks, tensors) for value in read if (key := self._key(value, tensors)))

    def _judge_node(self, node: Node, tensors: Mapping[str, Tensor]) -> None:
        keys = {value.name: self._key(value, tensors) for value in node.outputs}
        present = [key is not None for key in keys.values()]
        try:
            if any(value.name in self._lost for value in node.inputs):
                raise GraphcError("an operand could not be computed")
            live = {v.name: self._errors.live[v.name] for v in node.inputs if v.name in self._errors.live}
            operands = [self._errors.track(node.inputs[p]).truth for p in (*node.op.caches, -1) if node.op.caches]
            is_alone = all(present) and not any(track.bridged for track in live.values())
            expectations = list(self._errors.step(node, present, present, quick=is_alone and self._tolerance is None))
        except GraphcError as error:  # an earlier node gave indices or lengths that make no sense
            for value in node.outputs:
                self._lost.add(value.name)
                if (key := keys[value.name]) and not self.variant.scaled:
                    self.findings.append(Finding.about(value, node, [node.name]).inconclusive(error.message))
                    if key == value.name:
                        self._know(value, _read(tensors, key))
            return
        for expected in expectations:
            value, key = expected.value, str(keys[expected.value.name])
            read: Callable[[str], Held] = partial(_read, tensors)
            if key == rows_name(value.name):
                read = partial(_read_rows, operands[node.outputs.index(value)], operands[-1], tensors)
            actual = read(key)
            if self.variant.scaled and out_of_range(expected):
                self._lost.add(value.name)
                continue
            span = (self._graph.nodes[self._order[name]] for name in expected.track.bridged)
            apart = self._graph.ranks > 1 and self._ranks_disagree_before(span, tensors)
            copies = {rank: partial(read, own) for rank, own in copies_of(key, self._graph.ranks, tensors).items()}
            judge = partial(judge_on_ranks, self._graph, actual=actual, copies=copies, tolerance=self._tolerance)
            finding, judged = judge(expected, only_first=apart)
            if node.name in self._errors.in_float32 and _is_clear_pass(finding):
                finding = replace(finding, first_pass=True)
            elif node.name in self._errors.in_float32:
                expected = self._again(expected, live, tensors, self._errors.chosen, self._errors.draw_count)
                finding, judged = judge(expected, only_first=apart)
            if _gains_from_draws(expected) and self._errors.draw_count < MOST_DRAWS and is_near(finding):
                expected = self._again(expected, live, tensors, self._errors.chosen, MOST_DRAWS)
                finding, judged = judge(expected, only_first=apart)
            lacking = [made for name, made in self._errors.open_choices.items() if name in expected.track.bridged]
            if lacking and finding.status != "failed" and (found := self._span(expected, live, tensors)):
                guess = guessing.guess(*found, self.variant.sizes, self._errors.chosen, [(value, actual)])
                expected = self._again(expected, live, tensors, guess, MOST_DRAWS)
                finding = guessing.confirmed(finding, judge(expected, only_first=apart)[0], lacking)
            finding = replace(_ordered(finding, self._order), sizes=self._label)
            if self._error_maps:
                finding = replace(finding, error_map=error_map(expected, judged, self._tolerance))
            if finding.status == "failed" and self._explained < MOST_EXPLAINED:
                finding = self._explain(finding, expected, judged, live, tensors)
            if finding.status != "inconclusive" or not self.variant.scaled:
                self.findings.append(finding)
            if actual.shape == expected.track.truth.shape:
                self._know(value, actual)
            else:
                self._lost.add(value.name)

    def _span(
        self, expected: Expectation, live: Mapping[str, Track], tensors: Mapping[str, Tensor]
    ) -> tuple[list[Node], Mapping[str, Any]] | None:
        """The nodes that were bridged, and what they read from outside. None if some of that is no longer at hand."""
        span = [self._graph.nodes[place] for place in sorted(map(self._order.__getitem__, expected.track.bridged))]
        written, declared = {v.name for node in span for v in node.outputs}, self._errors.tensors
        readers: dict[str, Callable[[], Held]] = {}
        for value in (v for node in span for v in node.inputs if not v.is_literal and v.name not in written):
            if value.name in live:
                readers[value.name] = partial(getattr, live[value.name], "truth")
            elif value.name in declared:
                readers[value.name] = partial(_read, declared, value.name)
            elif (key := self._key(value, tensors)) and key != rows_name(value.name):
                readers[value.name] = partial(_read_as, tensors, key, value)
            else:
                return None
        return span, Lazy(readers)

    def _again(
        self,
        expected: Expectation,
        live: Mapping[str, Track],
        tensors: Mapping[str, Tensor],
        chosen: Mapping[str, Tensor],
        draw_count: int,
    ) -> Expectation:
        """The expectation from another run of its span, in float64."""
        if not (found := self._span(expected, live, tensors)):
            return expected
        nodes, known = found
        graph, tf32 = replace(self._graph, nodes=tuple(nodes)), self._errors.tf32
        errors = ErrorModel(graph, known, self.variant.sizes, draw_count=draw_count, tf32=tf32, chosen=chosen)
        errors.will_judge([expected.value.name])
        for node in nodes:
            judged = [value is expected.value or value.name in self._errors.chosen for value in node.outputs]
            for measured in errors.step(node, judged, judged):
                if measured.value is expected.value:
                    return measured
            for value in (value for value in node.outputs if value.name in tensors):
                errors.know(value.name, _read_as(tensors, value.name, value))
        return expected

    def _explain(
        self,
        finding: Finding,
        expected: Expectation,
        actual: Held,
        live: Mapping[str, Track],
        tensors: Mapping[str, Tensor],
    ) -> Finding:
        if not (found := self._span(expected, live, tensors)):
            return finding
        if len(finding.span) > 1:
            first = next((earlier for earlier in self.findings if earlier.status == "failed"), finding)
            self._announce(
                f"The verification failed, first at '{first.node}': {first.reason}. "
                f"Searching {len(finding.span)} nodes for a cause."
            )
            self._announce = unheard
        self._explained += 1
        sizes, chosen = self.variant.sizes, self._errors.chosen
        return explain(finding, expected, actual, *found, sizes, self._tolerance, chosen, self._graph)

    def _know(self, value: Value, actual: Held) -> None:
        self._lost.discard(value.name)
        self._errors.know(value.name, actual if isinstance(actual, Cache) else actual.to(torch_dtype(value.dtype)))


def _read_rows(before: Held, slots: Held, tensors: Mapping[str, Held], name: str) -> Cache:
    """The cache, with the rows of that name written to it."""
    rows = _read(tensors, name)
    assert isinstance(slots, Tensor) and isinstance(rows, Tensor)
    return (before if isinstance(before, Cache) else Cache(before)).write(slots[slots >= 0], rows[slots >= 0])


def out_of_range(expected: Expectation) -> bool:
    """Whether the golden is NaN, or overflows its dtype. -inf is a mask's, and in range."""
    truth, dtype = expected.track.truth, expected.value.dtype
    if not isinstance(truth, Tensor) or not dtype.is_float:
        return False
    return not bool(truth.nan_to_num(math.inf, math.inf, 0).abs_().max() <= dtype.largest)


def _read(tensors: Mapping[str, Held], name: str) -> Held:
    found = tensors[name]
    return found if isinstance(found, Cache | Streamed) else as_tensor(found, f"'{name}'").cpu()


def _read_as(tensors: Mapping[str, Held], name: str, value: Value) -> Held:
    found = _read(tensors, name)
    return found.to(torch_dtype(value.dtype)) if isinstance(found, Tensor) else found


def _copies(graph: Graph, name: str, tensors: Mapping[str, Held]) -> dict[int, Callable[[], Held]]:
    return {rank: partial(_read, tensors, key) for rank, key in copies_of(name, graph.ranks, tensors).items()}


def node_order(graph: Graph) -> dict[str, int]:
    return {node.name: index for index, node in enumerate(graph.nodes)}


def _ordered(finding: Finding, order: Mapping[str, int]) -> Finding:
    return replace(finding, span=tuple(sorted(finding.span, key=order.__getitem__)))
