"""Judges a set of named tensors, end to end and node by node."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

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
from ..report.verification import Finding
from .cause import explain
from .criterion import Tolerance
from .error_map import error_map
from .ranks import copies_of, disagree_before, judge_on_ranks
from .yardstick import MOST_DRAWS, ErrorModel, Expectation, Track

Tick = Callable[[], None]
"""Called after each node."""
MOST_EXPLAINED = 8
"""A cause is sought for this many failures in each variant."""
NEAR_MISS = 30
"""Up to this many yardsticks, a failure end to end may be the luck of too few draws."""


class EndToEnd:
    """What the outputs and the state should be after one variant. It is worked out once and serves every target."""

    def __init__(self, data: Data, variant: Variant, tick: Tick, *, once: bool = False) -> None:
        """With `once`, the golden runs during the one call of `judge`, and no layer's state is kept after its turn."""
        self._errors = partial(ErrorModel, data.graph, data.operands(variant), variant.sizes)
        errors = self._errors()
        self._once, self._draw_count = once, errors.draw_count
        self._graph, self._order = data.graph, node_order(data.graph)
        self.variant, self.peaks = variant, errors.peaks
        self._label, self._names = data.label_of(variant), list(data.graph.results())
        expected = _expected_results(errors, tick)
        self._expected = expected if once else list(expected)

    def judge(self, tensors: Mapping[str, Held], tolerance: Tolerance | None) -> list[Finding]:
        """A finding for each output and state tensor that is among the tensors.

        A large graph gets few draws. Where one sensitive token carries most of the error, they say little about the
        next run, so the yardstick of a near miss is measured again, with as many as a small graph gets.
        """
        findings = self._findings(tensors, tolerance)
        misses = [finding.rms_yardsticks for finding in findings if finding.status == "failed"]
        near = misses and all(miss is not None and miss < NEAR_MISS for miss in misses)
        if not near or tolerance is not None or self._draw_count >= MOST_DRAWS:
            return findings
        errors = self._errors()
        errors.draw_count = self._draw_count = MOST_DRAWS
        expected = _expected_results(errors, lambda: None)
        self._expected = expected if self._once else list(expected)
        return self._findings(tensors, tolerance)

    def _findings(self, tensors: Mapping[str, Held], tolerance: Tolerance | None) -> list[Finding]:
        found = {}
        for name, expected in self._expected:
            if name in tensors:
                copies = _copies(self._graph, name, tensors)
                found[name] = judge_on_ranks(self._graph, expected, _read(tensors, name), copies, tolerance)[0]
        findings = [(name, found[name]) for name in self._names if name in found]
        findings = [(name, f) for name, f in findings if not (self.variant.scaled and f.status == "inconclusive")]
        return [replace(_ordered(f, self._order), tensor=name, sizes=self._label) for name, f in findings]


def _expected_results(errors: ErrorModel, tick: Tick) -> Iterator[tuple[str, Expectation]]:
    results, names = errors.graph.results(), dict[str, list[str]]()
    for name, value in results.items():
        names.setdefault(value.name, []).append(name)
    for node in errors.graph.nodes:
        judged = [value.name in names for value in node.outputs]
        for expected in errors.step(node, judged, [False] * len(judged)):
            yield from ((name, expected) for name in names.pop(expected.value.name))
        tick()
    for name in (name for unwritten in names.values() for name in unwritten):
        yield name, Expectation(results[name], None, errors.track(results[name]))


class NodeByNode:
    """Recomputes each node from the candidate's own operands. Where a tensor is missing, the golden bridges the gap."""

    def __init__(self, data: Data, variant: Variant, tolerance: Tolerance | None, error_maps: bool = False) -> None:
        self.findings: list[Finding] = []
        self._graph, self.variant, self._label = data.graph, variant, data.label_of(variant)
        self._tolerance, self._error_maps = tolerance, error_maps
        self._explained = 0
        self._errors = ErrorModel(data.graph, data.operands(variant), variant.sizes)
        self._order = node_order(data.graph)
        self._final_names = {value.name: name for name, value in data.graph.updates.items()}
        self._lost: set[str] = set()

    def judge(self, nodes: Sequence[Node], tensors: Mapping[str, Tensor], tick: Tick) -> None:
        """Go on through these nodes. Their operands are taken afresh, since `tensors` may be of another run."""
        for value in {value.name: value for node in nodes for value in node.inputs}.values():
            if value.name in self._errors.live and (key := self._key(value, tensors)) == value.name:
                self._know(value, _read(tensors, key))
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

    def _judge_node(self, node: Node, tensors: Mapping[str, Tensor]) -> None:
        keys = {value.name: self._key(value, tensors) for value in node.outputs}
        present = [key is not None for key in keys.values()]
        try:
            if any(value.name in self._lost for value in node.inputs):
                raise GraphcError("an operand could not be computed")
            live = {v.name: self._errors.live[v.name] for v in node.inputs if v.name in self._errors.live}
            operands = [self._errors.track(node.inputs[p]).truth for p in (*node.op.caches, -1) if node.op.caches]
            expectations = list(self._errors.step(node, present, present))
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
            actual: Held = _read(tensors, key)
            if key == rows_name(value.name):
                actual = _with_rows(operands[node.outputs.index(value)], operands[-1], actual)
            if self.variant.scaled and out_of_range(expected):
                self._lost.add(value.name)
                continue
            span = (self._graph.nodes[self._order[name]] for name in expected.track.bridged)
            apart = self._graph.ranks > 1 and disagree_before(span, self._graph.ranks, tensors)
            copies = _copies(self._graph, key, tensors) if key != rows_name(value.name) else {}
            finding, judged = judge_on_ranks(self._graph, expected, actual, copies, self._tolerance, only_first=apart)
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

    def _explain(
        self,
        finding: Finding,
        expected: Expectation,
        actual: Held,
        live: Mapping[str, Track],
        tensors: Mapping[str, Tensor],
    ) -> Finding:
        span = [self._graph.nodes[self._order[name]] for name in finding.span]
        written, declared = {v.name for node in span for v in node.outputs}, self._errors.tensors
        readers: dict[str, Callable[[], Held]] = {}
        for value in (v for node in span for v in node.inputs if not v.is_literal and v.name not in written):
            if value.name in live:
                readers[value.name] = partial(getattr, live[value.name], "truth")
            elif value.name in declared or value.name in tensors:
                readers[value.name] = partial(_read, declared if value.name in declared else tensors, value.name)
            else:
                return finding
        self._explained += 1
        return explain(finding, expected, actual, span, Lazy(readers), self.variant.sizes, self._tolerance)

    def _know(self, value: Value, actual: Held) -> None:
        self._lost.discard(value.name)
        self._errors.know(value.name, actual if isinstance(actual, Cache) else actual.to(torch_dtype(value.dtype)))


def _with_rows(before: Held, slots: Held, rows: Held) -> Cache:
    assert isinstance(slots, Tensor) and isinstance(rows, Tensor)
    return (before if isinstance(before, Cache) else Cache(before)).write(slots[slots >= 0], rows[slots >= 0])


def out_of_range(expected: Expectation) -> bool:
    """Whether the golden is NaN, or overflows its dtype. -inf is a mask's, and in range."""
    truth, dtype = expected.track.truth, expected.value.dtype
    if not isinstance(truth, Tensor) or not dtype.is_float:
        return False
    return not bool(truth.where(truth != -math.inf, 0).abs().max() <= dtype.largest)


def _read(tensors: Mapping[str, Held], name: str) -> Held:
    found = tensors[name]
    return found if isinstance(found, Cache | Streamed) else as_tensor(found, f"'{name}'").cpu()


def _copies(graph: Graph, name: str, tensors: Mapping[str, Held]) -> dict[int, Callable[[], Held]]:
    return {rank: partial(_read, tensors, key) for rank, key in copies_of(name, graph.ranks, tensors).items()}


def node_order(graph: Graph) -> dict[str, int]:
    return {node.name: index for index, node in enumerate(graph.nodes)}


def _ordered(finding: Finding, order: Mapping[str, int]) -> Finding:
    return replace(finding, span=tuple(sorted(finding.span, key=order.__getitem__)))
