"""What a report says for every result: what was checked and on which data, and the advice on precision."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ..compiler.ir import Graph, Node
from .data.variants import Data, Trial
from .judge.advice import MEMORY_LIMIT, error_advice, fits_in_memory, has_half_precision, range_advice
from .report.verification import Extent, Report
from .settings import Settings


def new_report(graph: Graph, settings: Settings, chosen: Sequence[Node] | None) -> Report:
    report = Report(graph.name, graph.dtype.value, "", settings.rule)
    if chosen is not None:
        report.part = Extent(tuple(settings.nodes), tuple(node.name for node in chosen), len(graph.nodes))
        report.notes.append(str(report.part))
    return report


def describe(
    report: Report,
    data: Data,
    peaks: Mapping[Trial, Mapping[str, float]],
    settings: Settings,
    memory: int = MEMORY_LIMIT,
) -> None:
    """`peaks` holds the largest magnitudes of the golden's tensors. `memory` is for the activations held at once."""
    report.data = settings.origin(data)
    report.notes += data.notes
    if not has_half_precision(data.graph):
        return
    natural = [trial for trial in peaks if not trial.scaled]
    report.advice += range_advice(data.graph, {n: max(peaks[t][n] for t in natural) for n in peaks[natural[0]]})
    trial = min((trial for trial in natural if not trial.kind), key=lambda trial: math.prod(trial.sizes.values()))
    if fits_in_memory(data.graph, trial):
        settings.progress("tracing the error to its sources", 0, None)
        report.advice += error_advice(data, trial, memory)
    else:
        report.notes.append("The outputs' error was not traced to its sources, which needs smaller inputs.")
