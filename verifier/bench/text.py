"""A benchmark in words and cells, for the terminal and the page."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from pathlib import Path

from ...compiler.errors import listing
from .report import Benchmark, Row

_STEPS_SHOWN = 12


def heading(report: Benchmark) -> list[str]:
    machine, method = report.machine, report.method
    load = "" if machine["load_before"] is None else f", load {machine['load_before']:.2f} before the run"
    devices = dict.fromkeys(row.outcome["device_name"] for row in report.rows if "device_name" in row.outcome)
    blocks = "epoch(s)" if report.mode == "train" else f"block(s) of {method['block_seconds']:g} s"
    sizes = dict.fromkeys(
        f"{dim}={size}" for row in report.rows for dim, size in row.sizes.items() if dim != report.swept
    )
    return [
        ", ".join([machine["processor"], *devices, f"{machine['cores']} cores{load}"]),
        f"Each contender ran on {method['threads']} thread(s), in {method['processes']} process(es) of "
        f"{method['rounds']} {blocks}.",
        *[f"Sizes: {', '.join(sizes)}"] * bool(sizes),
    ]


def table(report: Benchmark) -> list[list[str]]:
    """The headings, and then the rows. A column that no row has is left out."""
    rows = [_cells(row, report) for row in report.rows]
    columns = list(dict.fromkeys(column for row in sorted(rows, key=len, reverse=True) for column in row))
    return [columns, *([row.get(column, "-") for column in columns] for row in rows)]


def _cells(row: Row, report: Benchmark) -> dict[str, str]:
    figures, unit = row.figures(report.mode), "step" if report.mode == "train" else "median"
    cells = {"contender": row.label} | ({report.swept: str(row.sizes[report.swept])} if report.swept else {})
    if row.status != "timed":
        return cells | {f"{unit}, ms": row.status}
    median, low, high, p90, p99 = (
        _figure(figures[k] * 1e3) for k in ("median", "median_low", "median_high", "p90", "p99")
    )
    cells |= {f"{unit}, ms": median, "interval, ms": f"[{low}, {high}]", "p90, ms": p90, "p99, ms": p99}
    cells["queries/s"] = _figure(figures["qps"])
    if report.mode == "train":
        losses, steps = figures["losses"], len(row.timing.blocks[0])
        cells["s/epoch"] = _figure(figures["epoch_seconds"])
        cells["first loss"], cells["last loss"] = (
            f"{statistics.fmean(epoch):.4g}" for epoch in (losses[:steps], losses[-steps:])
        )
    cells["build, s"] = f"{figures['build_seconds']:.2f}"
    for key, column in (("peak_memory", "peak MiB"), ("peak_device_memory", "device MiB")):
        cells |= {column: f"{figures[key] / 2**20:,.0f}"} if figures.get(key) else {}
    if (ratio := row.ratio) is not None:
        verdict = f"{1 / ratio.value:.2f}x faster" if ratio.value < 1 else f"{ratio.value:.2f}x slower"
        cells |= {"time ratio": f"{ratio.value:.3g}", "ratio interval": f"[{ratio.low:.3g}, {ratio.high:.3g}]"}
        cells["vs. baseline"] = "within the noise" if row.within_noise else verdict
    return cells


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def remarks(report: Benchmark) -> Iterator[str]:
    """What was verified, what went wrong, and the notes."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in report.rows:
        groups.setdefault((row.status, row.check), []).append(row)
    for (status, check), rows in groups.items():
        labels = list(dict.fromkeys(row.label for row in rows))
        everywhere = len(rows) == sum(row.label in labels for row in report.rows)
        sizes = dict.fromkeys(str(row.sizes.get(report.swept or "")) for row in rows)
        where = "" if everywhere else f" at {report.swept} {listing(sizes)}"
        yield f"{', '.join(labels)}{where}: {'' if status == 'timed' else f'{status}, and not timed: '}{check}"
    yield from report.notes


def profile(row: Row) -> Iterator[str]:
    sizes = "".join(f", {name}={size}" for name, size in row.sizes.items())
    if row.profile is None:
        yield f"{row.label}{sizes}: this backend cannot tell the time of each node."
        return
    yield f"{row.label}{sizes}: ms in each node. A fused kernel counts for the node that it is named after."
    total, shown = sum(step.seconds for step in row.profile) or 1.0, row.profile[:_STEPS_SHOWN]
    for step in shown:
        source = f"  {Path(step.source).name}: {step.line[:100]}" if step.source and step.line else ""
        name = step.name.ljust(max(len(each.name) for each in shown))
        yield f"  {step.seconds * 1e3:9.3f} {step.seconds / total:4.0%}  {name}{source}".rstrip()
    if rest := row.profile[_STEPS_SHOWN:]:
        seconds = sum(step.seconds for step in rest)
        yield f"  {seconds * 1e3:9.3f} {seconds / total:4.0%}  {len(rest)} more"
