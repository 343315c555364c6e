"""Names the cause of a failure: the known mistake that gives the same values, or else the pattern of the wrong ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...compiler.ir import Graph, Node
from ...compiler.ops.contract.mistakes import Mistake
from ...golden import blocks, replay
from ...golden.cache import Cache
from ...golden.interpreter import Held
from ...runtimes.process import system_limits
from ..report.verification import Finding
from .criterion import PEAK, WORST_LIMIT, Tolerance, share_of_limit
from .experiment import RUNS_OF_A_FIT, Experiment, Planted, setting
from .patterns import pattern
from .rms import RMS_LIMIT
from .suspects import Suspect
from .yardstick import Expectation, underflow

WORK_LIMIT = 10**12
"""For one failure. Over a span of more nodes than this pays for, no mistake is tried."""
_RUNS_OF_A_SEARCH = 64
"""A search in a long span costs about this many runs of the span."""
SHORTLIST = 24
"""The number of mistakes that are run through a long span."""
SMALL_WORK = 2 * 10**10
"""In a short span, as many more mistakes are run as this pays for."""
_MORE_FOR_THE_UNRANKED = 5
_LIKELY_SIZES = 0.05, 10
"""An accumulator is tried in a long span if its predicted effect is within these factors of the error."""
_BYTES_OF_A_WHOLE_MATRIX = 20
"""For each element: a copy in float64, and as much again to spare."""
_ALIKE = 4
"""Yardsticks within this factor of each other count alike in a distance."""
_LARGEST_OF_A_DEVICE = 0.1
"""A relative error above this does not come from shortened factors."""
_ACCEPT_TF32 = "; use --allow-tf32 to accept TF32 in a dump"
Candidate = tuple[Node, Mistake]


class _Shortlist(NamedTuple):
    """What is run through the span."""

    exact: Sequence[Candidate] = ()
    fittable: Sequence[Node] = ()
    noisy: Sequence[Candidate] = ()


def explain(
    finding: Finding,
    expected: Expectation,
    actual: Held,
    span: Sequence[Node],
    known: Mapping[str, Held],
    sizes: Mapping[str, int],
    tolerance: Tolerance | None,
    chosen: Mapping[str, Tensor],
    graph: Graph,
) -> Finding:
    """The finding with its cause, if one fits.

    `known` holds what the span's nodes read from outside it, and `chosen` the candidate's choices.
    """
    expected = expected.in_order_of(actual)
    truth = expected.track.truth
    if actual.shape != truth.shape:
        return finding
    if isinstance(truth, Cache) and isinstance(actual, Tensor):
        actual = _as_writes(truth, actual)
    shares = None
    if isinstance(truth, Tensor) and isinstance(actual, Tensor):
        shares = share_of_limit(expected, actual, tolerance)
        if not expected.value.dtype.is_float:  # a tie that was broken another way is not part of the failure
            actual = actual.where(shares > 0, truth) if actual.dtype == truth.dtype else actual
    experiment = Experiment(expected, actual, span, known, sizes, _weights(expected, shares), chosen)
    tried = [(node, mistake) for node in span for mistake in replay.mistakes_of(node, sizes) if _fits(node, mistake)]
    settings = _of_the_device(tried)
    exact, fittable, noisy = _shortlist(experiment, tried)
    if found := experiment.best(exact) or experiment.best([experiment.fitted(node) for node in fittable]):
        node, mistake = found
        cause = f"the values match a run with {mistake.says}" + _ACCEPT_TF32 * mistake.of_device
        cause += _dropped_weight(graph, node, mistake)
        return replace(finding, cause=cause, cause_kind=mistake.kind, cause_node=node.name)
    if (finding.relative_error or 1) < _LARGEST_OF_A_DEVICE and (planted := experiment.most_alike(settings)):
        (node, mistake), *others = planted.items()
        cause = f"its errors are those of {mistake.says}" + f", in all {len(planted)} products" * bool(others)
        return replace(finding, cause=cause + _ACCEPT_TF32, cause_kind=mistake.kind, cause_node=node.name)
    if shares is not None and isinstance(truth, Tensor) and isinstance(actual, Tensor):
        allowed = RMS_LIMIT * experiment.yardstick
        if described := pattern(truth.double(), actual.double(), shares > 1, allowed, experiment.weights):
            return replace(finding, cause=described[1], cause_kind=described[0])
    for node, mistake in noisy:
        if experiment.has_noise_of(node, mistake):
            says = f"its errors are of the size and kind that {mistake.says} makes"
            return replace(finding, cause=says, cause_kind=mistake.kind, cause_node=node.name)
    return finding


def _shortlist(experiment: Experiment, tried: Sequence[Candidate]) -> _Shortlist:
    """Everything in a short span. In a long span only the likeliest mistakes, so that the search stays linear."""
    span = experiment.span
    work = sum(replay.work(node, experiment.sizes) for node in span)
    if not tried or (len(span) > 1 and min(len(tried), _RUNS_OF_A_SEARCH) * work > WORK_LIMIT):
        return _Shortlist()
    fittable, count = [node for node in span if node.op.fittable_attribute], max(SHORTLIST, SMALL_WORK // work)
    if len(span) == 1 or len(tried) <= count:
        return _Shortlist([c for c in tried if not c[1].noise], fittable, [c for c in tried if c[1].noise])

    nudges = [(node, setting(node, decades)) for node in fittable for decades in (-0.25, 0.25)]
    mistakes: dict[Node, list[Mistake]] = {node: [] for node in span}
    for node, mistake in (*tried, *nudges):
        mistakes[node].append(mistake)
    found = list(experiment.suspects(mistakes))
    places = {id(mistake): place for place, (_, mistake) in enumerate(tried)}

    def score(suspect: Suspect) -> float:
        """An effect that is smaller than the error explains only a part of it. A fit finds its own size."""
        return (suspect.cosine or 0) * (min(1, suspect.size) if id(suspect.mistake) in places else 1)

    ranked = sorted((s for s in found if s.cosine is not None), key=score, reverse=True)
    # Where no gradient reaches, the nodes nearest to the failing tensor go first.
    unranked = [s for s in found if s.cosine is None]
    more = max(SHORTLIST, _MORE_FOR_THE_UNRANKED * SMALL_WORK // work)

    def first(group: Sequence[Suspect], count: int) -> _Shortlist:
        declared = [s for s in group if id(s.mistake) in places]
        exact = [s for s in declared if not s.mistake.noise][:count]
        noisy = [s for s in declared if s.mistake.noise and _LIKELY_SIZES[0] < s.size < _LIKELY_SIZES[1]][: count // 6]
        nodes = list(dict.fromkeys(s.node for s in group if id(s.mistake) not in places))
        return _Shortlist([s[:2] for s in exact], nodes[: 1 + count // RUNS_OF_A_FIT], [s[:2] for s in noisy])

    a, b = first(ranked, count), first(unranked, more)
    # A table that every layer reads acts far from linearly. Depth does not add to the nodes outside a repeat.
    lines = Counter(node.span for node in span)
    outside = (s for s in (*ranked, *reversed(unranked)) if lines[s.node.span] == 1)
    unrepeated = first(sorted(outside, key=lambda s: -min(1, s.size)), more)
    # Of two mistakes with the same result, the one that is declared first is named.
    chosen = {places[id(mistake)] for _, mistake in (*a.exact, *b.exact, *unrepeated.exact)}
    return _Shortlist([tried[place] for place in sorted(chosen)], [*a.fittable, *b.fittable], [*a.noisy, *b.noisy])


def _dropped_weight(graph: Graph, node: Node, mistake: Mistake) -> str:
    """More words for a mistake that leaves out a weight, if the node before has a name for such a weight."""
    if mistake.drops is None or (dropped := node.inputs[mistake.drops].name) not in graph.weights:
        return ""
    read = {value.name for value in node.inputs}
    before = (other for other in graph.nodes if other.op.added_weight and other.outputs[0].name in read)
    return next((f": the {other.op.added_weight} '{dropped}' after '{other.name}' is dropped" for other in before), "")


def _weights(expected: Expectation, shares: Tensor | None) -> Tensor:
    """What each element counts for in a distance. One with a far larger yardstick than the wrong ones counts less."""
    if shares is None or expected.error is None or not (off := shares > RMS_LIMIT / (PEAK * WORST_LIMIT)).any():
        return torch.ones(())
    units = expected.error.double().clamp(min=underflow(expected.value.dtype))
    return (_ALIKE * units[off].median() / units).clamp_(max=1).nan_to_num_(0)


def _of_the_device(tried: Sequence[Candidate]) -> list[Planted]:
    """Each setting of a device, as the mistake that it makes at every node that it affects."""
    settings: dict[str, dict[Node, Mistake]] = {}
    for node, mistake in tried:
        if mistake.of_device:
            settings.setdefault(mistake.says, {})[node] = mistake
    return list(settings.values())


def _fits(node: Node, mistake: Mistake) -> bool:
    """Naming a cause is not worth losing the verdict to a lack of memory."""
    limits = (system_limits.memory(), system_limits.address_space()) if replay.needs_whole_matrix(node, mistake) else ()
    matrix = node.inputs[blocks.blocked_operand(node) or 0] if limits else node.outputs[0]
    return all(left.size > _BYTES_OF_A_WHOLE_MATRIX * blocks.elements(matrix) for left in limits if left)


def _as_writes(truth: Cache, actual: Tensor) -> Cache:
    """A whole cache as the rows that changed in it, and those that should have."""
    rows = actual.flatten(0, 1)
    changed = (rows != truth.base.flatten(0, 1).to(rows.dtype)).flatten(1).any(1).index_fill_(0, truth.slots, True)
    return Cache(truth.base).write(changed.nonzero()[:, 0], rows[changed])
