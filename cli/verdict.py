"""A report, as the terminal shows it."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..compiler.errors import Span, listing
from ..compiler.ir import Node
from ..verifier.report.cost import Cost
from ..verifier.report.verification import Advice, Finding, Report, Result, short_place

_COLOURS = {"passed": "green", "failed": "bold red", "inconclusive": "yellow", "crashed": "bold red"}
_FINDINGS_SHOWN = 3
_ADVICE_SHOWN = 10
_COSTS_SHOWN = 8
_LEGEND = (
    "The table counts the tensors that passed. It also gives the largest RMS error, in yardsticks.",
    "One yardstick is the rounding error that a correct kernel makes in the model's dtype.",
)


def _console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200)


def show(report: Report) -> None:
    console = _console()
    console.print(*[_lead(report)] if report.results else [], report.title, sep="\n", soft_wrap=True)
    table = _table("target", "device", "verdict", "stage", "passed", "yardsticks", "rel. L2", "first bad node")
    for result in report.results:
        device = "simulated" if result.simulated else result.device or "-"
        errors = [finding.relative_error for finding in result.end_to_end if finding.relative_error is not None]
        table.add_row(
            *(result.target, device, _verdict(result, part_only=bool(report.part))),
            *("end to end", _tally(result.end_to_end), _yardsticks(result.end_to_end)),
            f"{max(errors):.1e}" if errors else "-",
            _first_bad(result),
        )
        for stage, findings in (("node by node", result.nodes), ("gradients", result.gradients)):
            if findings:
                table.add_row("", "", "", stage, _tally(findings), _yardsticks(findings))
    for each in (table, *(_steps(result) for result in report.results if result.steps)):
        console.line()
        console.print(each)
    console.line()
    lines = []
    for result in (result for result in report.results if result.error is None):
        lines += [f"{result.label}: {result.verdict}", *(f"  {line}" for line in result.headline.sentences())]
    lines += [""] * bool(lines)
    lines += [*_LEGEND, f"The rule: {report.rule}."]
    if any(len(finding.span) > 1 for result in report.results for finding in result.nodes):
        lines.append("A span is a group of nodes that were judged together. A node judged alone gets a stricter limit.")
    lines += [*report.notes, *(f"{target} was left out: {reason}" for target, reason in report.left_out.items())]
    lines += [line for result in report.results for line in _details(result)]
    console.print("\n".join(lines), soft_wrap=True)
    if report.cost:
        _show_cost(console, report.cost)


def _lead(report: Report) -> str:
    """The verdict in one sentence. If any result did not pass, the sentence is about those results alone."""
    clauses, golden = [], f"the golden (graphc's reference run{' in float64' * (not report.has_first_pass)})"
    statuses = [s for s in ("failed", "crashed", "inconclusive") if any(r.status == s for r in report.results)]
    for status in statuses or ["passed"]:
        results = [result for result in report.results if result.status == status]
        *others, last = (result.label for result in results)
        names = f"{', '.join(others)} and {last}" if others else last
        if status == "failed":
            blamed, *more = {result.blamed for result in results}
            place = f", first at the node '{blamed}'" if blamed and not more else ""
            clauses.append(f"{names} {'differ' if others else 'differs'} from {golden}{place}")
        elif status == "crashed":
            clauses.append(f"the run of {names} stopped with an error")
        elif status == "inconclusive":
            clauses.append(f"this run cannot show whether {names} {'match' if others else 'matches'} {golden}")
        else:
            part = " in the selected nodes" * bool(report.part)
            warned = ", but read the warning below" * any(result.headline.warnings for result in results)
            clauses.append(f"{names} {'match' if others else 'matches'} {golden}{part}{warned}")
        golden = golden if status == "crashed" else "the golden"
    return f"{(statuses or ['passed'])[0].capitalize()}: {'; '.join(clauses)}."


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table


def show_advice(report: Report, *, all_advice: bool) -> None:
    if lines := list(_precision(report, all_advice=all_advice)):
        _console().print("\n".join(lines), soft_wrap=True)


def _show_cost(console: Console, cost: Cost) -> None:
    console.print(f"\nWhat did quantising cost?\n{cost}\n", soft_wrap=True)
    for headings, rows in cost.listings():
        table = _table(*headings)
        for row in rows[:_COSTS_SHOWN]:
            table.add_row(*row)
        console.print(table)
        if rest := rows[_COSTS_SHOWN:]:
            console.print(f"and {len(rest)} more, which --json and --html list")
        console.line()
    console.print("\n".join(cost.remarks()), soft_wrap=True)


def _first_bad(result: Result) -> str:
    node = (result.blamed or "-") + f" (seen at {result.first_bad_node})" * (result.blamed != result.first_bad_node)
    step = result.first_bad_step
    return node if step is None else f"{node} in {step.name}".removeprefix("- ")


def _steps(result: Result) -> Table:
    prompted = ["positions", "next token", "golden's token", "logits error"] if result.steps[0].positions else []
    table = _table(f"step on {result.label}", "verdict", "end to end", "node by node", *prompted, "first bad node")
    for step in result.steps:
        own = step.result
        tokens = ["-"] * 3 if step.drift is None else [str(step.token), str(step.golden_token), f"{step.drift:.1e}"]
        read = step.positions and "-".join(map(str, dict.fromkeys((step.positions[0], step.positions[-1]))))
        table.add_row(
            *(step.name, _verdict(own, part_only=False), _tally(own.end_to_end), _tally(own.nodes)),
            *([read, *tokens] if read else []),
            _first_bad(own),
        )
    return table


def _verdict(result: Result, *, part_only: bool) -> Text:
    warnings = result.headline.warnings
    remarks = ", ".join(["part only"] * part_only + warnings)
    colour = "yellow" if result.passed and warnings else _COLOURS[result.status]
    return Text(result.status + f" ({remarks})" * bool(remarks), colour)


def _precision(report: Report, *, all_advice: bool) -> Iterator[str]:
    remedy = report.remedy
    kind = remedy and {"overflow": "overflow", "drift": "error"}[remedy.problem]
    yield from _advice([item for item in report.advice if all_advice or item.kind == kind])
    if remedy:
        yield f"\n{remedy}"
    elif all_advice and not report.advice:
        yield "\nThere is no precision advice: it applies only to nodes that round to float16 or bfloat16."


def _advice(advice: Sequence[Advice]) -> Iterator[str]:
    if advice:
        yield "\nPrecision: these nodes gain most from a wider dtype"
    for item in advice[:_ADVICE_SHOWN]:
        others = f" and {len(item.nodes) - 1} more from the same spec line" if len(item.nodes) > 1 else ""
        yield f"  {item.op} '{item.nodes[0]}'{others}: {item.message}"
        yield from _spec_line(item.source)
    if rest := advice[_ADVICE_SHOWN:]:
        yield f"  and {listing(item.nodes[0] for item in rest)}"


def _spec_line(source: Span | None) -> Iterator[str]:
    if source is not None and source.line:
        yield f"    {short_place(source)}: {source.text.strip()[:160]}"


def _tally(findings: Sequence[Finding]) -> str:
    return f"{sum(finding.status == 'passed' for finding in findings)}/{len(findings)}" if findings else "-"


def _yardsticks(findings: Sequence[Finding]) -> str:
    errors = [finding.rms_yardsticks for finding in findings if finding.rms_yardsticks is not None]
    return f"{max(errors):.3g}" if errors else "-"


def _details(result: Result) -> Iterator[str]:
    name = result.label
    yield from (f"{name}: {note}" for note in result.notes)
    if result.dump_paths:
        yield f"{name}: {len(result.dump_paths)} tensor(s) were matched. --save-mapping and --json list their paths."
    if result.error is not None:
        yield f"\n{name} crashed: {result.error}"
    if result.missing_outputs:
        yield f"\n{name} cannot pass without the outputs {listing(result.missing_outputs)}."
    if result.doubts:
        yield f"\n{name}: {len(result.doubts)} doubtful match(es). To decide them, edit the file of --save-mapping."
        yield from (f"  {doubt}" for doubt in result.doubts[:_FINDINGS_SHOWN])
        if others := result.doubts[_FINDINGS_SHOWN:]:
            yield f"  and {listing(doubt.tensor for doubt in others)}"
    for status in ("failed", "inconclusive"):
        for stage, findings in (
            ("node by node", result.nodes),
            ("end to end", result.end_to_end),
            ("gradients, from the outputs backwards", result.gradients),
        ):
            if chosen := [finding for finding in findings if finding.status == status]:
                yield f"\n{name}, {stage}: {len(chosen)} tensor(s) {status}"
                for finding in chosen[:_FINDINGS_SHOWN]:
                    yield from _describe(finding, result.cause_of(finding), placed=findings is not result.end_to_end)
                if rest := chosen[_FINDINGS_SHOWN:]:
                    yield f"  and {listing(dict.fromkeys(finding.tensor for finding in rest))}"
    if any(finding.status == "inconclusive" for finding in result.end_to_end):
        if result.passed:
            yield "The verdict is still a pass, because every node was judged and passed."
        elif result.status == "inconclusive":
            yield f"To pass, every node must be judged. These were not: {listing(result.unjudged) or 'those above'}."


def _describe(finding: Finding, cause: Node | None, *, placed: bool) -> Iterator[str]:
    """A cause that was found earlier in the span comes first, with its line."""
    sizes = f" in {finding.step}" * bool(finding.step) + f" with {finding.sizes}" * bool(finding.sizes)
    writer = f" from {finding.op} '{finding.node}'" if placed else ""
    seen = f"'{finding.tensor}'{writer}{sizes}: {finding.reason}"
    earlier = cause if cause and cause.name != finding.node else None
    if earlier:
        yield f"  {earlier.op.name} '{earlier.name}' is the cause: {finding.cause}"
        yield from _spec_line(earlier.span)
    yield f"    the error shows in {seen}" if earlier else f"  {seen}"
    if finding.dump_path:
        yield f"    its path in the dump is {finding.dump_path}"
    if finding.at is not None:
        yield f"    at {list(finding.at)} the value is {finding.actual:.7g}, and the golden has {finding.expected:.7g}"
    if placed and len(finding.span) > 1:
        first, *_, last = finding.span
        yield f"    tensors are missing, so the {len(finding.span)} nodes from '{first}' to '{last}' form one span"
    if finding.cause is not None and not earlier:
        yield f"    cause: {finding.cause}"
    if placed and not earlier:
        yield from _spec_line(finding.source)
