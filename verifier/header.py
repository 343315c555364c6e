"""What a report says for every result: what was checked and on which data, and which values near overflow."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from ..compiler.ir import Graph, Node
from ..compiler.passes import drop_dead_nodes
from .data.variants import Data, Variant, cheapest_first
from .judge.advice import MEMORY_LIMIT, fits_in_memory, has_half_precision, range_advice
from .report.verification import Advised, Extent, Report, Scope
from .settings import Settings


def new_report(graph: Graph, settings: Settings, chosen: Sequence[Node] | None) -> Report:
    report = Report(graph.name, graph.dtype.value, "", settings.criterion)
    report.notes += [f"The nodes that match '{pattern}' run in {dtype}." for pattern, dtype in graph.precision]
    if chosen is not None:
        report.part = Extent(tuple(settings.nodes), tuple(node.name for node in chosen), len(graph.nodes))
        report.notes.append(str(report.part))
    return report


def scope_of(graph: Graph, settings: Settings, chosen: Sequence[Node] | None) -> Scope:
    nodes = chosen or drop_dead_nodes(graph).nodes
    dtypes = Counter(value.dtype for node in nodes for value in node.outputs if value.dtype.is_float)
    return Scope(
        {node.name: node for node in graph.nodes},
        frozenset(node.name for node in nodes),
        max(dtypes, key=dtypes.__getitem__, default=graph.dtype).value,
        by_yardstick=settings.tolerance is None,
    )


def describe(
    report: Report,
    data: Data,
    peaks: Mapping[Variant, Mapping[str, float]],
    settings: Settings,
    memory: int = MEMORY_LIMIT,
) -> None:
    """`peaks` holds the largest magnitudes of the golden's tensors. `memory` is for the activations held at once."""
    report.data = settings.origin(data)
    report.notes += data.notes
    if not has_half_precision(data.graph):
        return
    natural = [variant for variant in peaks if not variant.scaled]
    report.advice += range_advice(data.graph, {n: max(peaks[t][n] for t in natural) for n in peaks[natural[0]]})
    variant = cheapest_first(variant for variant in natural if not variant.kind)[0]
    report.advised_on = Advised(data, variant if fits_in_memory(data.graph, variant) else None, memory)
    if report.advised_on.traced is None:
        report.notes.append(
            "The outputs' error was not traced to its sources, because the inputs are too large for that search."
        )
