"""Names the cause of a failure: the known mistake that gives the same values, or else the pattern of the wrong ones."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...compiler.dtypes import DType
from ...compiler.errors import GraphcError
from ...compiler.ir import Graph, Node
from ...compiler.ops.contract.mistakes import Mistake
from ...compiler.ops.contract.tensors import ROUNDING
from ...golden import blocks, replay
from ...golden.cache import Cache
from ...golden.interpreter import Held, operands_of, torch_dtype
from ...runtimes.process import system_limits
from ..report.verification import Finding
from . import choices
from .criterion import PEAK, WORST_LIMIT, Tolerance, norm, share_of_limit
from .patterns import pattern
from .rms import RMS_LIMIT
from .yardstick import Expectation, underflow

WORK_LIMIT = 10**12
"""For one failure. Over a span of more nodes than this pays for, no mistake is tried."""
_BYTES_OF_A_WHOLE_MATRIX = 20
"""For each element: a copy in float64, and as much again to spare."""
_ALIKE = 4
"""Yardsticks within this factor of each other count alike in a distance."""
_LARGEST_OF_A_DEVICE = 0.1
"""A relative error above this does not come from shortened factors."""
_LEAST_COSINE = 0.4
_ACCEPT_TF32 = "; --allow-tf32 accepts that in a dump"
Planted = Mapping[Node, Mistake]
_DECADES = [step / 2 for step in range(-8, 9)]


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
    experiment = _Experiment(expected, actual, span, known, sizes, _weights(expected, shares), chosen)
    tried = [(node, mistake) for node in span for mistake in replay.mistakes_of(node, sizes) if _fits(node, mistake)]
    settings = _of_the_device(tried)
    if len(tried) * sum(replay.work(node, sizes) for node in span) > WORK_LIMIT and len(span) > 1:
        tried = []
    exact = [(node, mistake) for node, mistake in tried if not mistake.noise]
    fittable = [node for node in span if node.op.fittable_attribute]
    if found := experiment.best(exact) or (tried and experiment.best([experiment.fitted(node) for node in fittable])):
        node, mistake = found
        cause = f"it equals {mistake.says}" + _ACCEPT_TF32 * mistake.of_device + _dropped_weight(graph, node, mistake)
        return replace(finding, cause=cause, cause_kind=mistake.kind, cause_node=node.name)
    if (finding.relative_error or 1) < _LARGEST_OF_A_DEVICE and (planted := experiment.most_alike(settings)):
        (node, mistake), *others = planted.items()
        cause = f"its errors are those of {mistake.says}" + f", in all {len(planted)} products" * bool(others)
        return replace(finding, cause=cause + _ACCEPT_TF32, cause_kind=mistake.kind, cause_node=node.name)
    if shares is not None and isinstance(truth, Tensor) and isinstance(actual, Tensor):
        allowed = RMS_LIMIT * experiment.yardstick
        if described := pattern(truth.double(), actual.double(), shares > 1, allowed, experiment.weights):
            return replace(finding, cause=described[1], cause_kind=described[0])
    for node, mistake in tried:
        if mistake.noise and experiment.has_noise_of(node, mistake):
            says = f"its errors are of the size and kind that {mistake.says} makes"
            return replace(finding, cause=says, cause_kind=mistake.kind, cause_node=node.name)
    return finding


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


def _of_the_device(tried: Sequence[tuple[Node, Mistake]]) -> list[Planted]:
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


@dataclass
class _Experiment:
    expected: Expectation
    actual: Held
    span: Sequence[Node]
    known: Mapping[str, Held]
    sizes: Mapping[str, int]
    weights: Tensor
    chosen: Mapping[str, Tensor]

    @property
    def yardstick(self) -> float:
        """The L2 norm of an honest kernel's error."""
        error, dtype = self.expected.error, self.expected.value.dtype
        return 0.0 if error is None else self.size(error.clamp(min=underflow(dtype)))

    def size(self, x: Tensor) -> float:
        """The L2 norm, in which outliers and masks count no more than the other elements."""
        return norm((x * self.weights).nan_to_num_(0, 0, 0))

    def run(self, planted: Planted, shake: Callable[[Held, DType], Held] | None = None) -> Held | None:
        """The judged tensor with the mistakes planted, or None if they do not apply to these operands."""
        live: dict[str, Held] = {}
        known = ChainMap(live, self.known)  # type: ignore[arg-type]
        try:
            for node in self.span:
                operands = operands_of(node, known)
                if shake and not node.op.exact:
                    operands = [
                        x if blocks.is_left_as_stored(node, position) else shake(x, node.inputs[position].dtype)
                        for position, x in enumerate(operands)
                    ]
                results = self._apply(node, operands, planted.get(node))
                live.update(zip((value.name for value in node.outputs), results, strict=True))
        except (GraphcError, RuntimeError):  # torch's complaint about a shape that the mistake changed
            return None
        result = live[self.expected.value.name]
        return result if result.shape == self.actual.shape else None

    def _apply(self, node: Node, operands: Sequence[Held], mistake: Mistake | None) -> list[Held]:
        """A node keeps the candidate's choices, unless those are what is to be explained."""
        made = choices.made_by(node)
        if made is self.expected.value:
            results = replay.apply(node, operands, self.sizes, mistake, exact=True)
            return choices.reordered(node.op, results, self.actual)
        if made and (given := self.chosen.get(made.name)) is not None:
            instead = mistake.following if mistake else None
            mistake = Mistake("", "", choices.following(node.op.at(self.sizes), given, len(node.outputs), instead))
        return replay.apply(node, operands, self.sizes, mistake, exact=True)

    def distance(self, result: Held | None, other: Held | None = None) -> float:
        """From the actual values, in the L2 norm. NaN and infinity must be in the same places."""
        if result is None:
            return math.inf
        a, b = replay.plain_pair(result, self.actual if other is None else other)
        dtype = self.expected.value.dtype
        if self.expected.leeway:
            return self.size((a != b).double())
        if dtype.is_float and not torch.equal(finite := a.to(torch_dtype(dtype)).isfinite(), b.isfinite()):
            return math.inf
        return self.size((a - b).where(finite, 0) if dtype.is_float else a - b)

    def best(self, candidates: Sequence[tuple[Node, Mistake]]) -> tuple[Node, Mistake] | None:
        """The nearest candidate, if it is as near as an honest kernel that made that mistake would be."""
        distances = [self.distance(self.run(dict([candidate]))) for candidate in candidates]
        if not candidates or not 2 * (nearest := min(distances)) < self.distance(self.expected.track.truth):
            return None
        candidate = candidates[distances.index(nearest)]
        result = self.run(dict([candidate]))
        assert result is not None
        if nearest and self.expected.error is None and self._differs_by_near_ties(result):
            return candidate
        if nearest == 0 or self.expected.error is None:
            return candidate if nearest == 0 or self.expected.leeway else None  # the mistake has its own near ties
        size = self.size(replay.plain_pair(result, result)[0])
        sensitivity = self.distance(self.run(dict([candidate]), _shaken), result)
        honest = math.hypot(self.yardstick, size * ROUNDING * self.expected.value.dtype.roundoff)
        return (
            candidate
            if nearest <= RMS_LIMIT * math.hypot(honest, sensitivity if sensitivity < math.inf else 0)
            else None
        )

    def _differs_by_near_ties(self, result: Held) -> bool:
        """A mistaken quantiser flips about as many roundings. A flip that wraps around counts as a small one."""
        track, node = self.expected.track, self.expected.node
        if not track.bounds and (node is None or not node.op.rounds):
            return False
        a, b = replay.plain_pair(result, self.actual)
        flips = max((self.distance(draw, track.truth) for draw in track.draws), default=0.0)
        return norm((a - b).clamp_(-2, 2)) <= flips + RMS_LIMIT

    def most_alike(self, settings: Sequence[Planted]) -> Planted | None:
        """The setting whose errors have the size of the actual ones, and point the same way.

        After a few products, a kernel rounds the activations unlike the golden. The weights still round alike.
        """
        best, nearest = None, math.inf
        for planted in settings:
            result, truth = self.run(planted), self.expected.track.truth
            predicted, found, apart = self.distance(result, truth), self.distance(truth), self.distance(result)
            agree = predicted**2 + found**2 - apart**2 > 2 * _LEAST_COSINE * predicted * found
            if agree and predicted / 2 < found < 2 * predicted and apart < nearest:
                best, nearest = planted, apart
        return best

    def fitted(self, node: Node) -> tuple[Node, Mistake]:
        """The value of the op's `fittable_attribute` that comes nearest to the actual values."""
        key = str(node.op.fittable_attribute)
        own = getattr(node.op, key)

        def setting(decades: float) -> Mistake:
            value = (own or 1e-6) * 10**decades
            return node.op.with_attributes(key, f"{key} {value:.3g} instead of {own:.3g}", **{key: value})

        def error(decades: float) -> Tensor:
            result = self.run({node: setting(decades)})
            if result is None:
                return torch.tensor([math.inf])
            a, b = replay.plain_pair(result, self.actual)
            return (a - b).where(a != b, 0) * self.weights

        place = min(_DECADES, key=lambda decades: norm(error(decades).nan_to_num(math.inf)))
        for _ in range(5):  # Gauss-Newton
            here = error(place)
            slope = (error(place + 1e-3) - here) / 1e-3
            place -= float(((slope * here).sum() / slope.square().sum()).nan_to_num(0).clamp(-0.5, 0.5))
        return node, setting(place)

    def has_noise_of(self, node: Node, mistake: Mistake) -> bool:
        """Rounded partial sums err by about as much as this mistake does, everywhere, and more where sums are large."""
        result, dtype = self.run({node: mistake}), self.expected.value.dtype
        if result is None or isinstance(self.actual, Cache):
            return False
        truth, actual = replay.plain_pair(self.expected.track.truth, self.actual)
        error, predicted = ((actual - truth).nan_to_num(0) * self.weights).flatten(), self.distance(result, truth)
        if not (
            0.4 * predicted < norm(error) < 7 * predicted and error.abs().max() < 15 * error.square().mean().sqrt()
        ):
            return False
        if not dtype.is_half and len(node.inputs) == 2 and node is self.span[-1]:
            return torch.equal(actual.to(getattr(torch, str(mistake.noise))).double(), actual)
        large = truth.abs().flatten() > truth.abs().median()
        return norm(error[large]) > 1.15 * norm(error[~large])


def _shaken(x: Held, dtype: DType) -> Held:
    """With the error of one rounding, which shows how far the mistaken op would carry such errors."""
    if isinstance(x, Cache) or not dtype.is_float:
        return x
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return x * (1 + noise * (ROUNDING * dtype.roundoff))
