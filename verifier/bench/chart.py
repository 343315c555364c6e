"""A benchmark as one HTML file: a chart, and the table.

Places across a chart are percentages. So the chart fills any width, and its labels keep their size without a script.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from .report import Benchmark
from .text import heading, remarks, table

HEIGHT, TOP, BOTTOM = 340, 14, 44
COLOURS = ("#2b7de0", "#d9622b", "#1b9a63", "#ad5ccc", "#b08a00", "#d1366f", "#178fa3", "#7b8494")
_LONGEST_INTERVAL = 1.5
"""The axis of the bars ends at this many times the fastest rate, so that one noisy interval cannot shrink every bar."""
_DIGIT = 3
"""The percentage of a phone's chart that one digit of a label needs."""


class Point(NamedTuple):
    size: int
    rate: float
    high: float
    low: float


def chart(report: Benchmark) -> str:
    """Queries a second with their intervals: against the swept dim on logarithmic axes, or else as bars."""
    series: dict[str, list[Point]] = {}
    for row in report.rows:
        if row.status == "timed":
            point = Point(row.sizes.get(report.swept or "", 1), *(row.queries / time for time in row.timing.median))
            series.setdefault(row.label, []).append(point)
    points = [point for each in series.values() for point in each]
    sizes = sorted({point.size for point in points})
    rates = [point.rate for point in points] or [1.0]
    decades = range(math.floor(math.log10(min(rates))), math.ceil(math.log10(max(rates))) + 1)
    ticks = [step * 10.0**power for power in decades for step in (1, 2, 5)]
    ticks = [tick for tick in ticks if min(rates) / 2.5 <= tick <= max(rates) * 2.5]
    longest = min(max((point.high for point in points), default=1.0), _LONGEST_INTERVAL * max(rates))
    lowest, highest = (ticks[0], ticks[-1]) if len(sizes) > 1 else (0, longest)
    x = _logarithmic(sizes or [1], 4, 94)
    here = Path(__file__).parent
    template: jinja2.Template = jinja2.Template((here / "chart.html.j2").read_text(encoding="utf-8"), autoescape=True)
    return template.render(
        report=report,
        style=(here.parent / "report" / "page" / "page.css").read_text(encoding="utf-8"),
        models=", ".join(dict.fromkeys(f"{row.spec} ({row.dtype})" if row.dtype else row.spec for row in report.rows)),
        heading=[*heading(report), *remarks(report)],
        table=table(report),
        series=series,
        sizes=sizes,
        labelled=list(_far_enough_apart(sizes, x)),
        ticks=ticks,
        lowest=lowest,
        highest=highest,
        any_cut=any(point.low < lowest or point.high > highest for point in points),
        x=x,
        y=_logarithmic(ticks, HEIGHT - BOTTOM, TOP),
        height=HEIGHT,
        colours=COLOURS,
    )


def _far_enough_apart(sizes: Sequence[int], x: Callable[[float], float]) -> Iterator[int]:
    free = -math.inf
    for size in sizes:
        half = _DIGIT * (len(str(size)) + 0.5) / 2
        if x(size) - half >= free:
            free = x(size) + half
            yield size


def _logarithmic(values: Sequence[float], start: float, end: float) -> Callable[[float], float]:
    low, span = min(values), math.log(max(values) / min(values)) or 1.0
    return lambda value: round(start + (end - start) * min(1, max(0, math.log(value / low) / span)), 1)
