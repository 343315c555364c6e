"""A report as JUnit XML: a suite for each target, and a case for each output and each node."""

from __future__ import annotations

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from .verification import Finding, Report, Result

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def junit(report: Report) -> str:
    root = ElementTree.Element("testsuites", name=report.subject)
    for result in report.results:
        _suite(root, f"{report.subject}.{result.label}", result)
    for target, reason in report.left_out.items():
        name = f"{report.subject}.{target}"
        _case(ElementTree.SubElement(root, "testsuite", name=name), name, "verdict", "skipped", reason)
    for element in (*root, root):
        element.set("tests", str(len(element.findall(".//testcase"))))
        for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    ElementTree.indent(root)
    text = _NOT_XML.sub("?", ElementTree.tostring(root, "unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'


def _suite(root: ElementTree.Element, name: str, result: Result) -> None:
    suite = ElementTree.SubElement(root, "testsuite", name=name)
    outcome = {"passed": None, "crashed": "error"}.get(result.status, "failure")
    _case(suite, name, "verdict", outcome, "\n".join([result.error or result.summary, *result.notes]))
    for step in result.steps:
        _stages(suite, f"{name}.{step.name}", step.result)
    if not result.steps:
        _stages(suite, name, result)
    ElementTree.SubElement(suite, "system-out").text = result.summary


def _stages(suite: ElementTree.Element, name: str, result: Result) -> None:
    for stage, findings in (
        ("end to end", result.end_to_end),
        ("node by node", result.nodes),
        ("gradients", result.gradients),
    ):
        groups: dict[str, list[Finding]] = {}
        for finding in findings:
            groups.setdefault(str(finding.node if findings is result.nodes else finding.tensor), []).append(finding)
        for subject, group in groups.items():
            _case(suite, f"{name}.{stage}", subject, *_outcome(result, group))


def _outcome(result: Result, findings: Sequence[Finding]) -> tuple[str | None, str]:
    for status, tag in (("failed", "failure"), ("inconclusive", "skipped")):
        if chosen := [finding for finding in findings if finding.status == status]:
            return tag, "\n".join("; ".join(filter(None, _facts(result, finding))) for finding in chosen)
    return None, ""


def _facts(result: Result, finding: Finding) -> list[str | None]:
    seen = f"'{finding.tensor}': {finding.reason}"
    if (cause := result.cause_of(finding)) and cause.name != finding.node:
        return [
            f"'{cause.name}' is the cause: {finding.cause}",
            str(cause.span or ""),
            f"the error shows in {seen}",
            finding.sizes,
        ]
    return [seen, finding.cause, finding.sizes, str(finding.source or "")]


def _case(suite: ElementTree.Element, group: str, name: str, outcome: str | None, text: str) -> None:
    case = ElementTree.SubElement(suite, "testcase", classname=group, name=name)
    if outcome:
        ElementTree.SubElement(case, outcome, message=text.partition("\n")[0]).text = text
