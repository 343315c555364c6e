"""Adds a matching to the result of judging it. A doubtful match is never blamed, and is never part of a clean pass."""

from __future__ import annotations

from dataclasses import replace

from ..report.matches import Doubt
from ..report.verification import Finding, Result
from . import Matching


def add_matching(result: Result, matching: Matching) -> None:
    paths = {name: " + ".join(map(str, places)) for name, places in matching.places.items() if places}
    final = {str(value.state): value.name for node in result.scope.nodes.values() for value in node.outputs}
    result.dump_paths, result.notes = paths, matching.notes + result.notes
    paths = paths | {value: paths[state] for state, value in final.items() if state in paths}
    unsure = {doubt.tensor: doubt for doubt in matching.unsure_operands}

    def operands_of(finding: Finding) -> list[str]:
        span = finding.span if finding.status == "failed" else ()
        return [x.name for name in span for x in result.scope.nodes[name].inputs]

    def unsure_in(finding: Finding) -> list[str]:
        return [name for name in operands_of(finding) if name in unsure]

    # A wrong operand also misleads the matching of other tensors. Only a known mistake is then proof of a fault.
    # It is no proof if one tensor was taken for both an operand and the result: any such node seems to be left out.
    misleading = [name for finding in result.nodes for name in unsure_in(finding)]
    at_fault = dict.fromkeys([*misleading, *(name for finding in result.end_to_end for name in unsure_in(finding))])

    def placed(finding: Finding) -> Finding:
        finding = replace(finding, dump_path=paths.get(finding.tensor))
        is_its_operand = any(paths[name] == finding.dump_path for name in operands_of(finding) if name in paths)
        is_unexplained = finding.status == "failed" and (finding.cause_node is None or is_its_operand)
        if not (names := unsure_in(finding) or misleading * is_unexplained):
            return finding
        finding = replace(finding, cause=None, cause_kind=None, cause_node=None)
        return finding.inconclusive(f"it differs from the golden, but '{names[0]}' has no sure match in the dump")

    result.doubts = matching.doubts + [unsure[name] for name in at_fault]
    result.nodes, result.end_to_end = list(map(placed, result.nodes)), list(map(placed, result.end_to_end))


def keep_verdict_of_names(by_name: Result, matched: Result) -> None:
    """The names passed by themselves, and they win. What the matches showed is reported as doubtful."""
    wrong = (finding for finding in matched.nodes if finding.status == "failed" and finding.dump_path)
    by_name.doubts = [Doubt(f.tensor, (str(f.dump_path),), f"if so, {f.cause or f.reason}") for f in wrong]
    by_name.doubts += matched.doubts
    by_name.passes_by_name = True
