"""A benchmark as one HTML file: a chart, and the table."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jinja2

from .report import Benchmark
from .text import heading, remarks, table

WIDTH, HEIGHT, LEFT, BOTTOM = 860, 340, 70, 40
COLOURS = ("#1f6fd1", "#d9622b", "#1b8a5a", "#a348c4", "#b08a00", "#d1366f", "#178fa3", "#6b7280")


def chart(report: Benchmark) -> str:
    """Queries a second with their intervals: against the swept dim on logarithmic axes, or else as bars."""
    series: dict[str, list[dict[str, Any]]] = {}
    for row in report.rows:
        if row.status == "timed":
            rates = [row.queries / seconds for seconds in row.timing.median]
            point = {"size": row.sizes.get(report.swept or "", 1), "rate": rates[0], "high": rates[1], "low": rates[2]}
            series.setdefault(row.label, []).append(point)
    points = [point for each in series.values() for point in each]
    sizes = sorted({point["size"] for point in points})
    rates = [point["rate"] for point in points] or [1.0]
    decades = range(math.floor(math.log10(min(rates))), math.ceil(math.log10(max(rates))) + 1)
    ticks = [step * 10.0**power for power in decades for step in (1, 2, 5)]
    ticks = [tick for tick in ticks if min(rates) / 2.5 <= tick <= max(rates) * 2.5]
    here = Path(__file__).parent
    template: jinja2.Template = jinja2.Template((here / "chart.html.j2").read_text(encoding="utf-8"), autoescape=True)
    return template.render(
        report=report,
        style=(here.parent / "report" / "page" / "page.css").read_text(encoding="utf-8"),
        heading=[*heading(report), *remarks(report)],
        table=table(report),
        series=series,
        sizes=sizes,
        ticks=ticks,
        fastest=max(rates),
        x=_logarithmic(sizes or [1], LEFT + 20, WIDTH - 30),
        y=_logarithmic(ticks, HEIGHT - BOTTOM, 12),
        width=WIDTH,
        height=HEIGHT,
        left=LEFT,
        colours=COLOURS,
    )


def _logarithmic(values: Sequence[float], start: float, end: float) -> Callable[[float], float]:
    low, span = min(values), math.log(max(values) / min(values)) or 1.0
    return lambda value: round(start + (end - start) * min(1, max(0, math.log(value / low) / span)), 1)
