"""Where half precision overflows or drifts, finds the option that fixes it.

`search` picks sets of nodes, `naming` writes each as a pattern, `runs` measures it in the golden, and `limits` says
what the targets take.
"""

from __future__ import annotations

import math
import shlex
from dataclasses import replace

from ...compiler.dtypes import BF16, F32
from ...compiler.errors import GraphcError
from ...compiler.ir import Graph
from ..data.variants import Data, Variant
from ..judge.advice import error_advice
from ..report.headline import MOST_DRIFT, percent
from ..report.verification import Remedy, Report
from ..settings import Settings
from .limits import Limits
from .runs import Runs, is_affordable
from .search import Search


def with_advice(report: Report, settings: Settings, *, asked: bool, traced: bool = True) -> Report:
    """The report with the part of the advice that takes more runs of the golden. The verdict does not wait for it.

    Unless the advice is `asked` for, the drift of a large model gets no search. Without `traced`, the error is traced
    to its sources only beside a search for drift.
    """
    advice, remedy = {(item.kind, item.nodes): item for item in report.advice}, None
    for graph, own in report.postponed:
        if (on := own.advised_on) is None:
            continue
        searches = asked or is_affordable(on.data)
        remedy = remedy or _find_remedy(graph, on.data, own, settings, searches_drift=searches)
        if on.traced and (asked or traced or (searches and remedy and remedy.problem == "drift")):
            settings.progress("tracing the error to its sources", 0, None)
            for item in error_advice(on.data, on.traced, on.memory):
                advice.setdefault((item.kind, item.nodes), item)
    return replace(report, advice=list(advice.values()), remedy=remedy, advised_on=None, postponed=())


def _find_remedy(
    graph: Graph, data: Data, report: Report, settings: Settings, *, searches_drift: bool
) -> Remedy | None:
    """None if there is nothing to mend."""
    overflow = next((advice for advice in report.advice if advice.kind == "overflow"), None)
    natural = [variant for variant in data.variants if variant.end_to_end and not variant.scaled]
    seen, variant = _drift(data, natural, report, by_yardstick=settings.tolerance is None)
    if overflow is None and seen <= MOST_DRIFT:
        return None
    problem = "overflow" if overflow else "drift"
    cause = f"'{overflow.nodes[0]}' overflows." if overflow else f"Rounding causes a relative error of {percent(seen)}."
    if report.part:
        return Remedy(problem, f"{cause} Verify the whole model, and graphc searches for an option that fixes it.")
    if overflow is None and not searches_drift:
        if settings.tolerance is not None:  # a given tolerance may also let a target's own fault pass
            cause = f"Rounding may be the cause of the relative error of {percent(seen)}."
        way = "The model is large, so graphc searches for an option that fixes it only with --advice"
        return Remedy(problem, f"{cause} {way} (advice=True in Python).")
    # A dump from the simulator is ATB's. Where any other came from is not known.
    targets = [r.target if r.device else "atb" for r in report.results if r.device or r.simulated]
    limits = Limits(graph, targets, settings.options)
    try:
        runs = Runs(data, natural if overflow else [variant], settings.progress)
    except GraphcError as error:  # in float32 a close call went the other way, and made an index that is out of range
        return Remedy(problem, f"{cause} The search for an option that fixes it could not run: {error.message}")
    if overflow is None and settings.tolerance is not None and runs.error(data.graph) <= MOST_DRIFT:
        return None
    for name, value in graph.outputs.items():
        if not value.state and runs.peaks.get(value.name, 0) > value.dtype.largest:
            return _wider_outputs(graph, name, runs.peaks[value.name], limits)
    # A target's kernels may add more error than the golden's roundings, so the search aims that much lower.
    goal = MOST_DRIFT if overflow else MOST_DRIFT / 2 * min(1, runs.error(data.graph) / seen)
    where = f" on {' and '.join(targets)}" if targets else ""
    found = Search(graph, runs, limits, goal).best()
    if found is None or not found.error < (math.inf if overflow else runs.error(data.graph) / 2):
        return Remedy(problem, f"{cause} No set of nodes was found that fixes it in another dtype{where}.")
    total = len((graph.unmixed or graph).nodes)
    effect = "fixes it" if found.error <= MOST_DRIFT else "is the best that was found"
    message = (
        f"{cause} This option {effect}{where}. It runs {len(found.nodes)} of {total} nodes in {found.dtype}, "
        f"and leaves a relative error of {percent(found.error)} in the golden."
    )
    if graph.precision:
        message += " Add it after your other --precision options."
    choice = f"{found.pattern}={found.dtype}"
    option = "--precision " + (quoted if (quoted := shlex.quote(choice)) != choice else f"'{choice}'")
    return Remedy(problem, message, option, {found.pattern: found.dtype.value}, found.nodes, found.error)


def _drift(data: Data, variants: list[Variant], report: Report, *, by_yardstick: bool) -> tuple[float, Variant]:
    """The largest error end to end that no wrong kernel explains, and its variant. A given tolerance cannot tell."""
    results = [result for result in report.results if result.status != "failed" or not by_yardstick]
    labelled = {data.label_of(variant): variant for variant in variants}
    errors = [
        (finding.relative_error, labelled[finding.sizes])
        for result in results
        for finding in result.end_to_end
        if finding.relative_error and finding.sizes in labelled
    ]
    return max(errors, key=lambda pair: pair[0], default=(0.0, variants[0]))


def _wider_outputs(graph: Graph, name: str, peak: float, limits: Limits) -> Remedy:
    """An output keeps its dtype under `--precision`, so only another default helps."""
    own = graph.outputs[name].dtype
    cause = f"The output '{name}' overflows {own}, so it needs a wider dtype itself."
    for dtype in (F32, BF16) if own is graph.dtype else ():
        if peak <= dtype.largest and limits.takes_whole(dtype):
            return Remedy("overflow", f"{cause} This option gives it one.", f"--dtype {dtype}")
    return Remedy("overflow", cause)
