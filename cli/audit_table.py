"""An audit, as the terminal shows it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..compiler.errors import listing
from ..verifier.report.audit import Audit, Fault

_WHY = {False: "no option that was tried exposes it", True: "the sum is so short that normal rounding hides it"}


def audit_text(audit: Audit) -> str:
    faults = audit.faults
    at_node = sum(fault.node_by_node for fault in faults)
    at_end = [sum(fault.end_to_end is outcome for fault in faults) for outcome in (True, False, None)]
    verdict = f"would miss {len(audit.unseen)} of" if audit.unseen else "sees all of"
    lines = [
        f"This verification {verdict} the {len(faults)} faults that were planted.",
        f"{audit.name}, {audit.dtype}: {audit.data}",
        f"The rule: {audit.rule}.",
        *["One yardstick is the rounding error that a correct kernel makes."] * ("yardstick" in audit.rule),
        "",
        f"{f'{len(faults)} faults':<14}{'seen':>6}{'unseen':>8}{'not tried':>11}",
        f"{'node by node':<14}{at_node:>6}{len(faults) - at_node:>8}{0:>11}",
        f"{'end to end':<14}{at_end[0]:>6}{at_end[1]:>8}{at_end[2]:>11}",
    ]
    if at_end[2]:
        lines.append(
            "Only some faults were run end to end, starting with the first and last layers of each repeat. "
            "--exhaustive runs them all."
        )
    only_at_node = [fault for fault in faults if fault.node_by_node and fault.end_to_end is False]
    only_in_state = [fault for fault in faults if fault.end_to_end and not fault.in_outputs]
    needs_outliers = [fault for fault in audit.harmless if fault.needs_outliers]
    for heading, group in (
        ("Unseen end to end and node by node", audit.unseen),
        ("Unseen end to end, and seen node by node", only_at_node),
        ("Unseen end to end in the outputs, and seen in the state", only_in_state),
        ("Seen on plain data, and hidden by outliers", [fault for fault in faults if fault.hidden_by_outliers]),
        ("These faults change the result only with outliers, which --data outliers adds", needs_outliers),
        (
            "These faults cannot change the result at these sizes",
            [fault for fault in audit.harmless if not fault.needs_outliers],
        ),
    ):
        lines += ["", f"{heading}:", *_grouped(group)] if group else []
    return "\n".join(lines)


def _grouped(faults: Sequence[Fault]) -> Iterator[str]:
    """One line for the faults of one op that fare alike."""
    groups: dict[object, list[Fault]] = {}
    for fault in faults:
        groups.setdefault((fault.node.op.name, fault.says, fault.exposed_by), []).append(fault)
    for group in groups.values():
        first = group[0]
        remedy = f"exposed by {first.exposed_by}" if first.exposed_by else _WHY[first.noise]
        place = f"{first.node.op.name} {listing((fault.node.name for fault in group), 2)}"
        yield f"  [{first.kind}] {first.says}, at {place}" + (f"; {remedy}" if first.matters and not first.seen else "")
