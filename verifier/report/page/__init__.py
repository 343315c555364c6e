"""A graph, and a report on it, as one HTML file that works offline. It needs no framework.

Everything from a spec goes into the page as JSON, and the script writes it as text.
"""

from __future__ import annotations

import base64
import hashlib
import json
from pathlib import Path
from typing import Any

import jinja2

from ....compiler.ir import Graph, Node
from ....compiler.version import VERSION
from ..cost import Cost
from ..verification import Finding, Report, Result, plain

_HERE = Path(__file__).parent
_SCRIPTS = ("elements", "findings", "verdict", "targets", "charts", "graph", "detail", "page")
"""They run as one script. The last one draws the page."""


def page(graph: Graph, report: Report | None) -> str:
    graph = (report and report.drawn) or graph
    content: dict[str, Any] = {
        "name": report.subject if report else graph.name,
        "about": f"{graph.dtype}, {len(graph.nodes):,} nodes, {graph.parameter_count():,} parameters",
        "inputs": [{"name": name, "type": str(input.type)} for name, input in graph.inputs.items()],
        "outputs": list(graph.outputs),
        "nodes": [_node(node) for node in graph.nodes],
        "report": report and _report(report),
    }
    script = "\n".join(['"use strict";', *((_HERE / f"{name}.js").read_text(encoding="utf-8") for name in _SCRIPTS)])
    template: jinja2.Template = jinja2.Template((_HERE / "page.html.j2").read_text(encoding="utf-8"), autoescape=True)
    return template.render(
        name=content["name"],
        version=VERSION,
        style=(_HERE / "page.css").read_text(encoding="utf-8"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        content=json.dumps(content, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _node(node: Node) -> dict[str, Any]:
    calls = []
    for frame in node.scope:  # a repeat is one group, with a group for each iteration
        calls += [[frame.prefix[:-1].rpartition(".")[0], f"repeats {frame.callee}"]] * (frame.iteration is not None)
        calls.append([frame.prefix[:-1], frame.callee])
    return {
        "name": node.name,
        "op": node.op.name,
        "calls": calls,
        "in": [[value.name.removesuffix("\t"), str(value.type)] for value in node.inputs],
        "out": [[value.name, str(value.type)] for value in node.outputs],
        "place": node.span and (f"{Path(node.span.file).name}:{node.span.line}" if node.span.line else node.span.file),
        "line": node.span and node.span.text.strip()[:400],
    }


def _report(report: Report) -> dict[str, Any]:
    ranks = [f"Tensor parallel: {report.ranks} ranks"] * (report.ranks > 1)
    return {
        "passed": report.passed,
        "in_float64": not report.has_first_pass,
        "lines": [f"Data: {report.data}", f"Rule: {report.rule}", *ranks, *report.notes]
        + [f"{target} was left out: {reason}" for target, reason in report.left_out.items()],
        "remedy": report.remedy and {"message": report.remedy.message, "option": report.remedy.option},
        "advice": [{"nodes": advice.nodes, "message": advice.message} for advice in report.advice],
        "results": [_result(result) for result in report.results],
        "cost": report.cost and _cost(report.cost),
    }


def _cost(cost: Cost) -> dict[str, Any]:
    return {
        "lead": str(cost),
        "layers": [{"name": layer.name, "share": plain(layer.share)} for layer in cost.layers],
        "listings": list(cost.listings()),
        "remarks": cost.remarks(),
    }


def _result(result: Result) -> dict[str, Any]:
    return {
        "target": result.label,
        "device": "simulated" if result.simulated else result.device,
        "status": result.status,
        "error": result.error,
        "warnings": result.headline.warnings,
        "headline": " ".join(result.headline.sentences()) if result.error is None else "",
        "first_bad": result.first_bad and _finding(result.first_bad),
        "first_bad_step": result.first_bad_step and result.first_bad_step.name,
        "steps": [step.to_dict() | {"blamed": step.result.blamed} for step in result.steps],
        "notes": result.notes,
        "missing_outputs": result.missing_outputs,
        "unjudged": len(result.unjudged),
        "dump_paths": list(result.dump_paths.items()),
        "doubts": [vars(doubt) for doubt in result.doubts],
        "unmatched": result.unmatched,
        "end_to_end": [_finding(finding) for finding in result.end_to_end],
        "gradients": [_finding(finding) for finding in result.gradients],
        "nodes": [_finding(finding) | {"span": finding.span} for finding in result.nodes],
    }


def _finding(finding: Finding) -> dict[str, Any]:
    entries = finding.to_dict() | {"map": plain(finding.error_map)}
    return {key: value for key, value in entries.items() if value is not None and key not in ("source", "op", "span")}
