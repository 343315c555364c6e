"""The truth for each tensor, and the error that an honest kernel may make in it.

One node on known operands has an analytic yardstick: the op's `kernel_error`, and one rounding. Across several nodes
the yardstick is measured: a few *draws* run beside the float64 truth, with those errors injected at every node.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...compiler import dims
from ...compiler.dtypes import F16, F32, F64, I64, DType
from ...compiler.errors import GraphcError
from ...compiler.ir import Graph, Node, Value
from ...compiler.ops.contract.tensors import ROUNDING, Leeway, Noise, Torch, as_argument, per_output
from ...golden import blocks
from ...golden.cache import Cache
from ...golden.interpreter import Held, Live, dense, evaluate, literal_tensor, precision_of, prepare, torch_dtype
from ...golden.partial_sums import DividedProduct
from . import bounds, choices, first_pass, roundings, spread
from .spread import Track, measured_error

MARGIN = 6
"""A decision may go either way when its operands are within this many yardsticks of the boundary."""
MOST_DRAWS = 8
_NOISE_POOL = 1 << 22
_NEAR_LOWEST = 0.01
_TF32_NOISE = math.sqrt(2) * ROUNDING * F16.roundoff
"""Of one product, whose two factors keep as many bits as float16 has."""
_TF32_BIAS = 7e-4
"""Truncating both factors to TF32 makes every product smaller by about this share."""


@dataclass(frozen=True)
class Expectation:
    """What a tensor should be. For a cache, `error` covers the written rows."""

    value: Value
    node: Node | None
    track: Track
    error: Tensor | None = None
    """The RMS error allowed in each element; None where it must be exact."""
    operands: Sequence[Held] = ()
    margins: Sequence[Tensor] = field(default=(), repr=False)
    """With `operands`, kept for a node that decides."""
    flushed: Held | None = None
    """The result of a kernel that reads the subnormal numbers in inputs and weights as zero, if there are any."""
    leeway: Leeway | None = field(default=None, repr=False)
    """If its rows are sets of choices: those that are right."""

    def in_order_of(self, actual: Held) -> Expectation:
        """The order of a set is free, so the truth takes that of the candidate."""
        truth = self.track.truth
        if self.leeway is None or actual.shape != truth.shape:
            return self
        assert isinstance(truth, Tensor) and isinstance(actual, Tensor)
        ordered = truth.gather(-1, choices.order_like(truth, actual.long()))
        return replace(self, track=replace(self.track, truth=ordered))


class ErrorModel:
    """Steps through the nodes, holding only the values that a later node reads."""

    def __init__(
        self,
        graph: Graph,
        tensors: Mapping[str, Tensor],
        sizes: Mapping[str, int],
        *,
        draw_count: int | None = None,
        tf32: bool = False,
        chosen: Mapping[str, Tensor] | None = None,
    ) -> None:
        """With `tf32`, a float32 product may shorten its factors to TF32. `chosen` holds a candidate's choices."""
        self.in_float32: set[str] = set()
        """The nodes so far whose truth is that of the first pass."""
        self.chosen = dict(chosen or {})
        self.open_choices: dict[str, str] = {}
        """For each node so far whose choices could have been others, and were not given: their name."""
        self.graph, self.tensors, self.sizes, self.tf32 = graph, tensors, sizes, tf32
        self.live = Live[Track](graph.nodes)
        self.peaks: dict[str, float] = {}
        """The largest finite magnitude of each tensor so far that a node rounds and carries on, apart from masks."""
        self.draw_count = draw_count or _draw_count(graph, sizes)
        self._with_spread: set[str] = set()
        self._with_bounds = bounds.moved_by(graph.nodes)
        self._generator = torch.Generator().manual_seed(0)

    def will_judge(self, names: Collection[str]) -> None:
        """Say so before the first step that leads to these tensors, so that their spread is followed."""
        self._with_spread = spread.needed_for(names, self.graph.nodes, self.sizes)

    def track(self, value: Value) -> Track:
        if value.name in self.live:
            return self.live[value.name]
        return Track(literal_tensor(value) if value.is_literal else self.tensors[value.name])

    def know(self, name: str, tensor: Held) -> None:
        """From here on, take this as the exact value."""
        self.live.keep(name, Track(tensor))

    def step(
        self, node: Node, judged: Sequence[bool], known_after: Sequence[bool], *, quick: bool = False
    ) -> Iterator[Expectation]:
        """Compute the node, and give the expectation of each output that is `judged`. `quick` allows a first pass."""
        tracks = [self.track(value) for value in node.inputs]
        self.live.release(node)
        decision: choices.Decision | None
        given, precision = [track.truth for track in tracks], torch.float64
        if quick and self.draw_count < MOST_DRAWS and (found := first_pass.attempt(node, given, self.sizes)):
            self.in_float32.add(node.name)
            (operands, truths), precision, decision = found, torch.float32, None
        else:
            operands = prepare(node, given, precision)
            decision = self._decide(node, tracks, operands, judged)
            truths = evaluate(node, operands, self.sizes, precision, decision.truth if decision else None)
        uncertain = any(track.draws for track in tracks) or bool(decision and decision.is_open)
        bridged = frozenset({node.name}).union(*(track.bridged for track in tracks))
        kernel_errors = self._kernel_errors(node, operands, truths, self._noise(node, tracks))
        flushed = None
        if uncertain or node.op.open_ties:
            draws = self._redo(node, tracks, operands if precision == torch.float32 else given, truths, decision)
        else:
            if changed := self._flushed_operands(node, operands):
                flushed = evaluate(node, changed, self.sizes, precision)
            draws = [(index % 2 and flushed) or truths for index in range(self.draw_count)]
        margins = [] if decision else self._flip_close_calls(node, tracks, operands, truths, draws)
        followed = any(value.name in self._with_spread for value in node.outputs)
        carried = self._carried(node, tracks, operands, truths, draws) if uncertain and followed else None
        leaky = self._leaky(node, tracks, operands)
        if node.op.rounds and node.outputs[0].name in self._with_bounds:
            limits = bounds.of_rounding(node, operands, margins)
        else:
            limits = bounds.passed_on(node, tracks, self.sizes)

        for position, (value, truth, of_kernel) in enumerate(zip(node.outputs, truths, kernel_errors, strict=True)):
            own = [draw[position] for draw in draws] if uncertain or not node.op.exact else []
            error, smooth = None, carried[position] if carried else None
            computed = truth if isinstance(truth, Tensor) else None if of_kernel is None else truth.rows
            if computed is not None and value.dtype.is_float and not node.op.exact:
                if carried_on := uncertain or not known_after[position]:
                    self.peaks[value.name], holds_mask = _peak(computed, value.dtype)
                    is_large = holds_mask or self.peaks[value.name] > value.dtype.largest / 2
                    own = [self._honest(node, value.dtype, of_kernel, is_large, x, i) for i, x in enumerate(own)]
                else:
                    own = []
                error = _local_error(computed, of_kernel, value.dtype) if judged[position] or followed else None
                if error is not None and followed and carried_on:
                    added = _with_subnormal_rounding(error, computed) if value.dtype is F16 else error
                    smooth = added if smooth is None else torch.hypot(smooth, added)
            elif not uncertain:  # only a close call makes a whole number uncertain
                is_open = margins and not value.dtype.is_float and _differ(draws[-1][position], truth)
                own = [draw[position] for draw in draws] if is_open else []
            track = Track(truth, own, bridged, smooth, leaky[position] if leaky else None, limits[position])
            self.live.keep(value.name, _flushing(track) if value.dtype is F16 and not node.op.exact else track)
            if judged[position]:
                if uncertain and value.dtype.is_float:
                    error = measured_error(track)
                shown = track if uncertain or not value.dtype.is_float else replace(track, draws=())
                other = flushed[position] if flushed else None
                if decision and position == node.op.choices:
                    yield Expectation(value, node, Track(decision.own, (), bridged), leeway=decision.leeway)
                    continue
                yield Expectation(
                    value, node, replace(shown, spread=None), error, operands if margins else (), margins, other
                )

    def _decide(
        self, node: Node, tracks: Sequence[Track], operands: Sequence[Held], judged: Sequence[bool]
    ) -> choices.Decision | None:
        if (position := node.op.choices) is None:
            return None
        margins = [_margin(track, value.dtype) for track, value in zip(tracks, node.inputs, strict=True)]
        op, given = node.op.at(self.sizes), self.chosen.get(node.outputs[position].name)
        decision = choices.Decision.of(node, op, operands, margins, given, is_judged=judged[position])
        if decision.is_open:
            self.open_choices[node.name] = node.outputs[position].name
        return decision

    def _noise(self, node: Node, tracks: Sequence[Track]) -> list[Noise]:
        """For each output. The draws of an operand hold its rounding already, and a known operand does not."""
        known = (value for value, track in zip(node.inputs, tracks, strict=True) if not track.draws)
        fused = any(v.dtype.is_float and not v.is_literal and v.name not in self.graph.weights for v in known)
        noises = [Noise.of(value.dtype) for value in node.outputs]
        factor = _TF32_NOISE if self.tf32 and node.outputs[0].dtype is F32 else 0.0
        return [replace(noise, operand=noise.store * fused, factor=factor) for noise in noises]

    def _kernel_errors(
        self, node: Node, operands: Sequence[Held], truths: list[Held], noises: list[Noise]
    ) -> list[Tensor | None]:
        dtypes, found = [value.dtype for value in node.outputs], None
        if not node.op.exact and any(dtype.is_float for dtype in dtypes):
            op, noise = node.op.at(self.sizes), as_argument(noises)
            own: Callable[..., Any] = (DividedProduct.of(node, op) if node.divided else op).kernel_error
            found = blocks.apply(node, operands, lambda torch, *rest: own(torch, noise, *rest), as_argument(truths))
        pairs = zip(per_output(found, len(dtypes)), dtypes, strict=True)
        return [None if e is None else e.to(torch_dtype(dtype.wide)).nan_to_num_(0, 0, 0) for e, dtype in pairs]

    def _carried(
        self, node: Node, tracks: Sequence[Track], operands: Sequence[Held], truths: list[Held], draws: list[list[Held]]
    ) -> list[Tensor | None]:
        """For each output, the spread that it gets from the errors of the operands."""
        if node.op.mixes:
            probes = [Noise(0.0, 0.0, spread.PROBE)] * len(truths)
            reach = self._kernel_errors(node, spread.as_terms(node, tracks, operands, self.sizes), truths, probes)
            if reach[0] is not None:
                tracks = [Track(truth, [draw[position] for draw in draws]) for position, truth in enumerate(truths)]
                each = zip(node.outputs, tracks, reach, strict=True)
                return [spread.of_mixed(y, track, r) if y.dtype.is_float else None for y, track, r in each]
        precision = torch.float32 if node.name in self.in_float32 else torch.float64
        return spread.by_displacement(node, tracks, truths, self.sizes, self._normal, precision)

    def _flushed_operands(self, node: Node, operands: Sequence[Held]) -> list[Held] | None:
        """A device that flushes float16's subnormal numbers has none in what it computed, but it may be given some.

        Those of the weights seldom matter and cost much, so they wait for a verdict that is near.
        """
        changed = list(operands)
        for position, (value, x) in enumerate(zip(node.inputs, operands, strict=True)):
            is_weight = self.draw_count == MOST_DRAWS and value.name in self.graph.weights
            is_weight &= position not in node.op.read_in_part or blocks.elements(value) <= blocks.LARGE
            is_read = (is_weight or value.name in self.graph.inputs) and not node.op.exact and not node.op.decides
            if is_read and value.dtype is F16 and isinstance(x, Tensor) and not torch.equal(flushed := _flush(x), x):
                changed[position] = flushed
        return None if all(a is b for a, b in zip(changed, operands, strict=True)) else changed

    def _leaky(self, node: Node, tracks: Sequence[Track], operands: Sequence[Held]) -> Sequence[Held] | None:
        """The outputs, where this node or one before it may have let a masked NaN through."""
        if not any(track.leaky is not None for track in tracks):
            found = node.op.leaking(torch, *operands)
            return None if found is None else per_output(found, len(node.outputs))
        operands = prepare(node, [t.truth if t.leaky is None else t.leaky for t in tracks], torch.float64)
        if (found := node.op.leaking(torch, *operands)) is not None:
            return per_output(found, len(node.outputs))
        try:
            return evaluate(node, operands, self.sizes, torch.float64)
        except GraphcError:  # the NaN made an index that is out of range
            return None

    def _redo(
        self,
        node: Node,
        tracks: Sequence[Track],
        operands: Sequence[Held],
        truths: list[Held],
        decision: choices.Decision | None,
    ) -> list[list[Held]]:
        """The node's outputs from each draw of its operands. Each draw breaks open ties in its own way."""

        def by_chance(torch: Torch, x: Tensor, *rest: Held) -> Any:
            return node.op.at(self.sizes).breaking_ties(torch, self._normal(x.shape), x, *rest)

        precision = precision_of(node)
        instead: Callable[..., Any] | None = by_chance if node.op.open_ties else None
        known = prepare(node, [t.draws[0] if t.draws else x for t, x in zip(tracks, operands, strict=True)], precision)
        draws, either = [], (known, (self.draw_count > 1 and self._flushed_operands(node, known)) or known)
        for index in range(self.draw_count):
            given = [t.draws[index] if t.draws else k for t, k in zip(tracks, either[index % 2], strict=True)]
            instead = decision.draw(contrary=index >= self.draw_count // 2) if decision else instead
            try:
                draws.append(evaluate(node, prepare(node, given, precision), self.sizes, precision, instead))
            except GraphcError:  # a flipped decision made an index that is out of range
                draws.append(truths)
        return draws

    def _flip_close_calls(
        self, node: Node, tracks: Sequence[Track], operands: Sequence[Held], truths: list[Held], draws: list[list[Held]]
    ) -> list[Tensor]:
        """Make the last draw decide every close call the other way, and return the operands' margins."""
        if not node.op.decides or not (node.op.open_ties or node.inputs[0].dtype.is_float):
            return []
        tracks = [  # such an op reads the whole of a cache, and not only the rows that were written
            Track(x, [draw.dense(torch.float64) if isinstance(draw, Cache) else draw for draw in t.draws])
            if isinstance(t.truth, Cache)
            else t
            for t, x in zip(tracks, operands, strict=True)
        ]
        margins = [_margin(track, value.dtype) for track, value in zip(tracks, node.inputs, strict=True)]
        if node.op.rounds:
            op = node.op.at(self.sizes)
            return roundings.flip_near_ties(node, op, operands, margins, truths, draws, self._generator)
        draws[-1] = list(per_output(node.op.close_call(torch, as_argument(truths), margins, *operands), len(truths)))
        return margins

    def _honest(
        self, node: Node, dtype: DType, of_kernel: Tensor | None, is_large: bool, result: Held, index: int
    ) -> Held:
        """A result as an honest kernel might give it. The first draw rounds as is; the others, as if by chance.

        If TF32 is allowed, every second draw is that of a device which truncates.
        """
        if isinstance(result, Cache):
            if result.rows is None or of_kernel is None or result.rows.shape != of_kernel.shape:
                return result  # a flipped decision changed the slots
            return replace(result, rows=dense(self._honest(node, dtype, of_kernel, is_large, result.rows, index), F64))
        exact = result
        stored, precision = torch_dtype(dtype), torch_dtype(dtype.wide)
        if index:
            chance = (result.abs() * (ROUNDING * dtype.roundoff)).where(result.to(stored) != result, 0)
            of_kernel = (chance if of_kernel is None else torch.hypot(chance, of_kernel)).nan_to_num_(0, 0, 0)
        if of_kernel is not None:
            wide = result if dtype.is_half else result.double()
            result = torch.addcmul(wide, of_kernel, self._normal(result.shape))
            if is_large:  # chance does not make a mask of the lowest value overflow
                result = result.clamp(-dtype.largest, dtype.largest).where(exact.to(stored).isfinite(), result)
        if index % 2 and self.tf32 and dtype is F32 and node.op.as_product(*node.input_types):
            result = result * (1 - _TF32_BIAS)
        return result.to(stored).to(precision)

    def _normal(self, shape: torch.Size) -> Tensor:
        count = shape.numel()
        if count < 4096:
            return torch.randn(shape, generator=self._generator, dtype=torch.float32)
        pool = _noise_pool()
        start = int(torch.randint(_NOISE_POOL, (), generator=self._generator))
        numbers = pool if count <= _NOISE_POOL else pool.repeat(count // len(pool) + 2)
        return numbers[start : start + count].view(shape)


@functools.cache
def _noise_pool() -> Tensor:
    """Normal numbers, read from a random offset: drawing new ones for every tensor would cost more than the model."""
    return torch.randn(2 * _NOISE_POOL, generator=torch.Generator().manual_seed(1), dtype=torch.float32)


def _differ(a: Held, b: Held) -> bool:
    return isinstance(a, Tensor) and isinstance(b, Tensor) and not torch.equal(a, b)


def _margin(track: Track, dtype: DType) -> Tensor:
    """How far a kernel's own copy of an operand may be from the truth."""
    if dtype.is_float:
        return MARGIN * measured_error(track) if track.draws else torch.zeros(())
    gaps = ((dense(draw, I64) - dense(track.truth, I64)).abs() for draw in track.draws)
    return functools.reduce(torch.maximum, gaps, torch.zeros((), dtype=torch.int64))


def at_lowest(x: Tensor, dtype: DType) -> Tensor:
    """Where it is a mask of the dtype's lowest value, with a score added. That may round to minus infinity."""
    return (x / dtype.largest + 1).abs() <= _NEAR_LOWEST


def _peak(x: Tensor, dtype: DType) -> tuple[float, bool]:
    """The largest finite magnitude apart from a mask, and whether there is a mask of the lowest value."""
    peak = max(abs(float(bound)) for bound in x.aminmax())
    if peak < dtype.largest / 2:
        return peak, False
    mask = at_lowest(x, dtype)
    return float(x.nan_to_num(0, 0, 0).abs_().masked_fill_(mask, 0).max()), bool(mask.any())


def _draw_count(graph: Graph, sizes: Mapping[str, int]) -> int:
    """Few errors add up in a small graph or a small output, so one draw would say little about the next."""
    work = graph.parameter_count() + sum(dims.substitute(v.type.numel, sizes) for v in graph.computed() if not v.state)
    smallest = min(dims.substitute(value.type.numel, sizes) for value in graph.results().values())
    decides = any(node.op.decides for node in graph.nodes)
    return MOST_DRAWS if work < 3e6 else 5 if smallest < 1000 else 3 if work < 3e7 or decides else 1


def _local_error(truth: Tensor, of_kernel: Tensor | None, dtype: DType) -> Tensor:
    rounding = truth.to(torch_dtype(dtype.wide), copy=True).abs_().mul_(ROUNDING * dtype.roundoff)
    rounding.nan_to_num_(0, 0, 0)
    return rounding if of_kernel is None else torch.hypot(rounding, of_kernel)


def _with_subnormal_rounding(error: Tensor, truth: Tensor) -> Tensor:
    """The error of rounding a subnormal number is not in proportion to it, but is no larger than the number."""
    return truth.float().abs().nan_to_num_(0).clamp_(max=underflow(F16)).maximum(error)


def _flush(x: Tensor) -> Tensor:
    """With zeros for the numbers that are subnormal in float16."""
    x = x.float() if x.dtype == torch.float16 else x
    return torch.nn.functional.hardshrink(x, F16.smallest_normal * (1 - F16.roundoff))


def _flushing(track: Track) -> Track:
    """A float16 result as later nodes read it: every second draw is that of a device which flushes."""
    draws = [_flush(x) if index % 2 and isinstance(x, Tensor) else x for index, x in enumerate(track.draws)]
    if track.spread is None:
        return replace(track, draws=draws)
    size = track.elements(track.truth).float().abs()
    subnormal = torch.lt(size, F16.smallest_normal, out=torch.empty_like(size)).mul_(size).nan_to_num_(0)
    return replace(track, draws=draws, spread=subnormal.div_(2).maximum(track.spread))


def underflow(dtype: DType) -> float:
    """The error of a result that is too small for the dtype. Kernels may flush float32's subnormals to zero."""
    return dtype.smallest_normal * (dtype.roundoff if dtype is F16 else 1)
