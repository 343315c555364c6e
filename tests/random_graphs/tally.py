"""Sums the records of one or more campaigns."""

from collections import Counter

from random_graphs.features import FEATURES, LARGE

from graphc.compiler.ops import OPS
from graphc.compiler.targets import NAMES

STATUSES = ("passed", "refused", "inconclusive", "failed")
SIZES = (range(5), range(5, 13), range(13, 41), range(41, 129), range(129, 257), range(257, 301))


def summary(records):
    """A case that several seeds gave counts once, with its last verdicts."""
    distinct = {record["case"]: record for record in records}.values()
    judged = [record for record in distinct if record["verdicts"]]
    everywhere = sum(len(record["verdicts"]) == len(NAMES) for record in judged)
    lines = [
        f"{len(judged)} distinct graphs, {everywhere} of them on all {len(NAMES)} targets. Not counted: "
        f"{len(records) - len(distinct)} repeats, and {len(distinct) - len(judged)} on which the golden overflows.",
        f"{'target':<12}" + "".join(f"{word:>14}" for word in (*STATUSES, "ops passed", "s per graph")),
    ]
    for target in NAMES:
        if own := [record for record in judged if target in record["verdicts"]]:
            counts = Counter(record["verdicts"][target][0] for record in own)
            passed = {op for record in own if record["verdicts"][target][0] == "passed" for op in record["ops"]}
            seconds = sum(record["seconds"][target] for record in own) / len(own)
            cells = [*(counts[status] for status in STATUSES), f"{len(passed)} of {len(OPS)}", f"{seconds:.2f}"]
            lines.append(f"{target:<12}" + "".join(f"{cell:>14}" for cell in cells))
    sizes = (f"{size[0]} to {size[-1]}: {sum(record['nodes'] in size for record in judged)}" for size in SIZES)
    lines.append(f"Graphs by nodes: {', '.join(sizes)}; {sum(record['nodes'] for record in judged)} nodes in all")
    for key, known in (("ops", OPS), ("features", (*FEATURES, *LARGE))):
        counts = Counter(item for record in judged for item in record[key])
        lines.append(f"Graphs by {key}: " + ", ".join(f"{item} {counts[item]}" for item in known if counts[item]))
        if missed := [item for item in known if not counts[item]]:
            lines.append(f"Not reached: {', '.join(missed)}")
    return "\n".join(lines)


def has_failure(records):
    return any(status == "failed" for record in records for status, _ in record["verdicts"].values())
