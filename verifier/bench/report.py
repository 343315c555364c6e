"""The result of a benchmark, and its forms as JSON and CSV."""

from __future__ import annotations

import csv
import io
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...compiler.version import VERSION
from ..report.verification import plain
from .worker.timing import Estimate, Timing


@dataclass(frozen=True)
class Step:
    """One line of a profile."""

    name: str
    seconds: float
    op: str | None = None
    source: str | None = None
    line: str | None = None


@dataclass
class Row:
    """One contender at one size."""

    label: str
    spec: str
    target: str
    device: str
    sizes: dict[str, int]
    queries: int
    """How many a call answers."""
    status: str = "timed"
    """Or `failed` verification, or `crashed`."""
    check: str = ""
    """What was verified, or what went wrong."""
    timing: Timing = field(default_factory=Timing)
    build_seconds: float | None = None
    outcome: dict[str, Any] = field(default_factory=dict)
    ratio: Estimate | None = None
    """Its time over that of the first contender at this size."""
    profile: list[Step] | None = None
    dtype: str = ""
    """As the page names it. For a frozen graph, those of its outputs."""

    @property
    def within_noise(self) -> bool | None:
        return self.ratio and self.ratio.low <= 1 <= self.ratio.high

    def figures(self, mode: str) -> dict[str, Any]:
        """Times are in seconds, and memory is in bytes."""
        entries: dict[str, Any] = {"label": self.label, "spec": self.spec, "target": self.target, "device": self.device}
        entries |= {"sizes": self.sizes, "status": self.status, "check": self.check}
        if self.status != "timed":
            return entries
        timing, median = self.timing, self.timing.median
        entries |= {"median": median.value, "median_low": median.low, "median_high": median.high}
        entries |= {"p90": timing.percentile(0.9), "p99": timing.percentile(0.99), "qps": self.queries / median.value}
        entries |= {"calls": sum(map(len, timing.blocks)), "build_seconds": self.build_seconds}
        entries |= dict(zip(("ratio", "ratio_low", "ratio_high"), self.ratio or [None] * 3, strict=True))
        entries |= {"within_noise": self.within_noise}
        if mode == "train":
            entries["epoch_seconds"] = statistics.median(map(sum, timing.blocks))
        return entries | self.outcome


@dataclass
class Benchmark:
    mode: str
    machine: dict[str, Any]
    method: dict[str, Any]
    rows: list[Row]
    swept: str | None = None
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        results = [row.figures(self.mode) for row in self.rows]
        for entries, row in zip(results, self.rows, strict=True):
            if "losses" in entries:
                entries["losses"] = [plain(loss) for loss in entries["losses"]]
            if row.profile is not None:
                entries["profile"] = [vars(step) for step in row.profile]
        head = {"format": 1, "graphc_version": VERSION, "mode": self.mode, "machine": self.machine}
        return head | {"method": self.method, "notes": self.notes, "results": results}

    def to_csv(self) -> str:
        """One row for each contender and size, with a column for each dim."""
        rows = []
        for row in self.rows:
            figures = {
                key: value for key, value in row.figures(self.mode).items() if not isinstance(value, list | dict)
            }
            rows.append({"label": row.label, **{f"dim_{name}": size for name, size in row.sizes.items()}, **figures})
        columns, text = list(dict.fromkeys(key for row in rows for key in row)), io.StringIO()
        table: list[Sequence[object]] = [columns, *([row.get(column) for column in columns] for row in rows)]
        csv.writer(text, lineterminator="\n").writerows([map(_as_text, line) for line in table])
        return text.getvalue()


def _as_text(cell: Any) -> Any:
    """A spreadsheet takes a cell that starts with one of these for a formula, and a bare CR for the end of a row."""
    if not isinstance(cell, str):
        return cell
    return "'" * cell.lstrip().startswith(tuple("=+-@")) + cell.replace("\r", " ")
