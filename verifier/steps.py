"""One verdict on the several specs of a model, or on several calls of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..compiler.ir import Graph, Node
from .report.verification import Report, Result, Step
from .settings import Settings
from .verify import verify


def verify_specs(name: str, graphs: Mapping[str, Graph], targets: Sequence[str] | None, settings: Settings) -> Report:
    """Each spec by itself, on sample data."""
    reports = {step: verify(graph, targets, None, settings) for step, graph in graphs.items()}
    steps: dict[str, list[Step]] = {}
    for step, report in reports.items():
        for result in report.results:
            steps.setdefault(result.target, []).append(Step(step, graphs[step].name, result))
    results, left_out = {target: joined(own) for target, own in steps.items()}, dict[str, str]()
    for step, report in reports.items():
        for target, reason in report.left_out.items():
            if target in results:
                results[target].notes.append(f"The step {step} was left out: {reason}")
            else:
                left_out.setdefault(target, reason)
    first = next(iter(reports.values()))
    advice = {(item.kind, item.nodes): item for report in reversed(reports.values()) for item in report.advice}
    return replace(
        first,
        name=name,
        data=first.data.partition(";")[0] + "; each step was checked separately",
        results=list(results.values()),
        left_out=left_out,
        notes=list(dict.fromkeys(note for report in reports.values() for note in report.notes)),
        advice=sorted(advice.values(), key=lambda item: item not in first.advice),
        postponed=[each for report in reports.values() for each in report.postponed],
        drawn=overlaid(list(graphs.values()), list(results.values())),
    )


def joined(steps: Sequence[Step]) -> Result:
    """One target's result over all its steps. A node's name stands for that of the first step that went wrong."""
    first = steps[0].result
    whole = Result(first.target, first.device, first.simulated, steps=list(steps))
    for step in steps:
        own = step.result
        for stage, findings in ((whole.end_to_end, own.end_to_end), (whole.nodes, own.nodes)):
            findings[:] = [replace(finding, step=step.name) for finding in findings]
            stage += findings
    notes = [note for step in steps for note in step.result.notes]
    for note in dict.fromkeys(notes):
        where = ", ".join(step.name for step in steps if note in step.result.notes)
        whole.notes.append(note if notes.count(note) == len(steps) else f"In {where}: {note}")
    whole.unjudged = list(dict.fromkeys(name for step in steps for name in step.result.unjudged))
    whole.error = next((f"in {step.name}, {step.result.error}" for step in steps if step.result.error), None)
    ordered = [step.result.scope for step in (*reversed(steps), *filter(None, [whole.first_bad_step]))]
    nodes = {name: node for scope in ordered for name, node in scope.nodes.items()}
    whole.scope = replace(first.scope, nodes=nodes, to_judge=frozenset().union(*(s.to_judge for s in ordered)))
    return whole


def overlaid(graphs: Sequence[Graph], results: Sequence[Result]) -> Graph:
    """A graph to draw, with one node of each name. The spec that first went wrong goes before the others."""
    wrong = next((step.spec for result in results if (step := result.first_bad_step)), None)
    top, *others = sorted(graphs, key=lambda graph: graph.name != wrong)
    nodes = list(top.nodes)
    for graph in others:
        known, last = {node.name for node in nodes}, nodes[0].name
        after: dict[str, list[Node]] = {}
        for node in graph.nodes:
            if node.name in known:
                last = node.name
            else:
                after.setdefault(last, []).append(node)
        nodes = [each for node in nodes for each in (node, *after.get(node.name, ()))]
    return replace(top, nodes=tuple(nodes))
