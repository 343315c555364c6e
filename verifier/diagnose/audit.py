"""Tests the test: plants each op's known mistakes, one at a time, and finds those that a verification would pass."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import torch

from ...compiler.dtypes import F32
from ...compiler.errors import GraphcError
from ...compiler.ir import Graph, Node, TensorType, Value
from ...compiler.ops.contract.mistakes import Mistake
from ...golden import replay
from ...golden.interpreter import Held, operands_of, prepare, rounded, walk
from ..data.harder_variants import KINDS, probing_variants
from ..data.variants import Data, Variant, cheapest_first
from ..judge import choices
from ..judge.advice import has_half_precision
from ..judge.criterion import judge, norm
from ..judge.tensors import EndToEnd, node_order, out_of_range
from ..judge.yardstick import ErrorModel
from ..progress import ticker
from ..report.audit import Audit, Fault
from ..settings import Settings

WORK_LIMIT = 10**12
"""For the end-to-end runs of one variant, each of which reruns the graph from the fault on."""
_UNCHANGED = 1e-13


def audit(graph: Graph, settings: Settings, *, exhaustive: bool = False) -> Audit:
    faults = [Fault.of(node, mistake) for node in graph.nodes for mistake in replay.mistakes_of(node, graph.dims)]
    report = Audit(graph.name, graph.dtype.value, "", settings.criterion, faults)
    for data in _stored(graph, settings):
        report.data = settings.origin(data)
        for variant in cheapest_first([variant for variant in data.variants if variant.node_by_node]):
            for fault in _seen_at_node(data, variant, [f for f in faults if not f.node_by_node], settings):
                fault.node_by_node = True
        _find_hidden_by_outliers(data, faults, settings)
        for variant in cheapest_first([variant for variant in data.variants if variant.end_to_end]):
            _try_end_to_end(data, variant, faults, settings, math.inf if exhaustive else WORK_LIMIT)
    _find_hidden_effects(graph, data, report.harmless, settings)
    for remedy, other_graph, other, kind in _remedies(graph, settings):
        pending = [f for f in report.unseen if not f.exposed_by and (other_graph is graph or not f.noise)]
        for data in _stored(other_graph, other) if pending else ():
            for variant in cheapest_first([variant for variant in data.variants if not kind or variant.kind == kind]):
                for fault in _seen_at_node(data, variant, [f for f in pending if not f.exposed_by], other):
                    fault.exposed_by = remedy
    return report


def _stored(graph: Graph, settings: Settings) -> Iterator[Data]:
    """Each seed's data, with the weights in a file: they are read many times."""
    for data in settings.each_data(graph):
        with data.stored():
            yield data


def _find_hidden_by_outliers(data: Data, faults: Sequence[Fault], settings: Settings) -> None:
    """Mark those that show on plain data, and not once it has outliers. A dump of a real model could hide them."""
    for variant in (variant for variant in data.variants if variant.kind == "outliers"):
        plain = next(other for other in data.variants if not other.kind and other.sizes == variant.sizes)
        seen = set(_seen_at_node(data, variant, faults, settings))
        for fault in _seen_at_node(data, plain, [f for f in faults if f not in seen], settings):
            fault.hidden_by_outliers = True


def _find_hidden_effects(graph: Graph, used: Data, faults: Sequence[Fault], settings: Settings) -> None:
    """Of the faults that changed nothing, mark those that would at the same sizes, on other values.

    One that needs outliers to change anything is listed apart.
    """
    if not faults:
        return
    data = Data(graph, None, None, settings.seed, random_state=True)
    data.variants = probing_variants(data, cheapest_first(used.variants)[0].sizes)
    with data.stored():
        for variant in data.variants:
            pending = [fault for fault in faults if not fault.matters]
            _seen_at_node(data, variant, pending, replace(settings, tolerance=None))
            for fault in (fault for fault in pending if fault.matters and variant.kind == "outliers"):
                fault.matters, fault.needs_outliers = False, True


def _remedies(graph: Graph, settings: Settings) -> Iterator[tuple[str, Graph, Settings, str]]:
    """What to change, the least first: its description, the graph and the settings, and the kind of variant."""
    changes, settings = [], replace(settings, seeds=1)
    if settings.tolerance is not None:
        changes.append("no --rtol or --atol")
        yield changes[0], graph, (settings := replace(settings, tolerance=None)), ""
    if settings.weights is not None or settings.inputs is not None:
        changes.append("sampled data")
        yield " and ".join(changes), graph, (settings := replace(settings, weights=None, inputs=None)), ""
    for kind in KINDS:
        if kind not in settings.data and "all" not in settings.data:
            yield " and ".join([*changes, f"--data {kind}"]), graph, replace(settings, data=[kind]), kind
    if has_half_precision(graph):
        yield " and ".join([*changes, "float32 (rounding hides it)"]), _widened(graph), settings, ""


def _widened(graph: Graph) -> Graph:
    """The graph with float32 in place of half precision."""

    def wide(value: Value) -> Value:
        return replace(value, type=TensorType(value.dtype.wide, value.shape))

    def wide_node(node: Node) -> Node:
        op = node.op.replace(**{key: F32 for key, item in node.op if getattr(item, "is_half", False)})
        return replace(node, op=op, inputs=tuple(map(wide, node.inputs)), outputs=tuple(map(wide, node.outputs)))

    inputs, weights, state = (
        {name: replace(declared, value=wide(declared.value)) for name, declared in section.items()}
        for section in (graph.inputs, graph.weights, graph.state)
    )
    outputs, updates = ({name: wide(v) for name, v in section.items()} for section in (graph.outputs, graph.updates))
    nodes = tuple(map(wide_node, graph.nodes))
    return replace(graph, inputs=inputs, weights=weights, state=state, nodes=nodes, outputs=outputs, updates=updates)


def _sites(
    data: Data, variant: Variant, faults: Sequence[Fault], settings: Settings, step: str
) -> Iterator[tuple[Node, Mapping[str, Held], list[tuple[Fault, Mistake]]]]:
    """Each node that has faults to try, with an honest port's tensors before it."""
    by_node: dict[str, list[Fault]] = {}
    for fault in faults:
        by_node.setdefault(fault.node.name, []).append(fault)
    tick = ticker(settings.progress, f"{step} {variant.label}".strip(), len(by_node))
    for node, known, _ in walk(data.graph.nodes, data.tensors(variant), variant.sizes) if by_node else ():
        if own := by_node.pop(node.name, None):
            mistakes = {mistake.says: mistake for mistake in replay.mistakes_of(node, variant.sizes)}
            yield node, known, [(fault, mistakes[fault.says]) for fault in own if fault.says in mistakes]
            tick()
        if not by_node:
            return


def _planted(node: Node, operands: Sequence[Held], variant: Variant, mistake: Mistake) -> list[Held] | None:
    """The mistaken results in float64, or None if the mistake makes no sense for these operands."""
    try:
        results = replay.apply(node, operands, variant.sizes, mistake, exact=True)
    except GraphcError:
        return None
    if node.op.choices is None:
        return results
    right = replay.apply(node, operands, variant.sizes, exact=True)  # another order of the choices is no fault
    return choices.reordered(node.op, results, right[node.op.choices])


def _rounded(node: Node, results: Sequence[Held]) -> dict[str, Held]:
    return {value.name: result for value, result in zip(node.outputs, rounded(node, results), strict=True)}


def _seen_at_node(data: Data, variant: Variant, faults: Sequence[Fault], settings: Settings) -> list[Fault]:
    """Those that the node-by-node judge fails. It also notes which have any effect."""
    errors, seen = ErrorModel(data.graph, data.tensors(variant), variant.sizes), []
    for node, known, planted in _sites(data, variant, faults, settings, "planting node by node"):
        operands = prepare(node, operands_of(node, known), torch.float64)
        errors.live.clear()
        for value, operand in zip(node.inputs, operands, strict=True):
            errors.know(value.name, operand)
        every = [True] * len(node.outputs)
        expectations = list(errors.step(node, every, every))
        if variant.scaled and any(map(out_of_range, expectations)):
            continue
        for fault, mistake in planted:
            if (results := _planted(node, operands, variant, mistake)) is None:
                continue
            stored = _rounded(node, results)
            if any(judge(e, stored[e.value.name], settings.tolerance).status == "failed" for e in expectations):
                fault.matters = True
                seen.append(fault)
            elif not fault.matters:
                pairs = (replay.plain_pair(e.track.truth, r) for e, r in zip(expectations, results, strict=True))
                fault.matters = any(
                    norm((a - b).nan_to_num(0)) > _UNCHANGED * norm(a.nan_to_num(0, 0, 0)) for a, b in pairs
                )
    return seen


def _try_end_to_end(data: Data, variant: Variant, faults: Sequence[Fault], settings: Settings, limit: float) -> None:
    graph = data.graph
    order = node_order(graph)
    remaining = list(accumulate(replay.work(node, variant.sizes) for node in reversed(graph.nodes)))[::-1]
    chosen: list[Fault] = []
    spent = 0
    for fault in sorted((fault for fault in faults if not fault.in_outputs), key=_priority(graph)):
        if (spent := spent + remaining[order[fault.node.name]]) <= limit or not chosen:
            chosen.append(fault)
        else:
            fault.end_to_end = fault.end_to_end or None
    if not chosen:
        return
    expected = EndToEnd(data, variant, ticker(settings.progress, f"golden {variant.label}".strip(), len(graph.nodes)))
    wanted = frozenset(value.name for value in graph.results().values())
    for node, known, planted in _sites(data, variant, chosen, settings, "planting end to end"):
        operands = prepare(node, operands_of(node, known), torch.float64)
        for fault, mistake in planted:
            if (results := _planted(node, operands, variant, mistake)) is None:
                continue
            found = _rounded(node, results)
            before = ChainMap(found, known)  # type: ignore[arg-type]
            try:
                found |= replay.finish(graph.nodes[order[node.name] + 1 :], before, variant.sizes, wanted)
            except GraphcError:  # it made an index or a length that a run would stop at
                fault.end_to_end = fault.in_outputs = True
                continue
            tensors = {name: found[value.name] for name, value in graph.results().items() if value.name in found}
            if failed := {f.tensor for f in expected.judge(tensors, settings.tolerance) if f.status == "failed"}:
                fault.end_to_end, fault.in_outputs = True, not failed.isdisjoint(graph.outputs)


def _priority(graph: Graph) -> Callable[[Fault], tuple[bool, int]]:
    """First what the verdict depends on; then every line of the spec once, twice and so on: last, first, between."""
    lines: dict[object, list[str]] = {}
    for node in graph.nodes:
        lines.setdefault(node.span, []).append(node.name)
    turn = {name: place for names in lines.values() for place, name in enumerate([names[-1], *names[:-1]])}
    return lambda fault: (fault.node_by_node or not fault.matters, turn[fault.node.name])
