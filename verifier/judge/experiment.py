"""Runs a failing span again with mistakes planted, and measures how near each result is to the actual values."""

from __future__ import annotations

import contextlib
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ...compiler.dtypes import DType
from ...compiler.errors import GraphcError
from ...compiler.ir import Node
from ...compiler.ops.contract.mistakes import Mistake
from ...compiler.ops.contract.tensors import ROUNDING
from ...golden import blocks, replay
from ...golden.backward import floats_of
from ...golden.cache import Cache
from ...golden.interpreter import Held, operands_of, torch_dtype
from . import choices
from .criterion import norm
from .rms import RMS_LIMIT
from .suspects import Suspect, suspects
from .yardstick import Expectation, underflow

Planted = Mapping[Node, Mistake]
_LEAST_COSINE = 0.4
_DECADES = [step / 2 for step in range(-8, 9)]
_GAUSS_NEWTON_STEPS = 5
RUNS_OF_A_FIT = len(_DECADES) + 2 * _GAUSS_NEWTON_STEPS
_LARGEST_HELD = 1 << 20
"""A weight of more elements is read or sampled again for each run."""


@dataclass
class Experiment:
    """`known` holds what the span reads from outside it. `weights` says what each element counts for."""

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
        changed: dict[str, Held] = {}
        known = ChainMap(changed, self._right, self.known)  # type: ignore[arg-type]
        try:
            for node in self.span:
                is_reached = shake or node in planted or any(value.name in changed for value in node.inputs)
                if not is_reached and node.outputs[0].name in self._right:
                    continue
                operands = operands_of(node, known)
                if shake and not node.op.exact:
                    operands = [
                        x if blocks.is_left_as_stored(node, position) else shake(x, node.inputs[position].dtype)
                        for position, x in enumerate(operands)
                    ]
                results = self._apply(node, operands, planted.get(node))
                changed.update(zip((value.name for value in node.outputs), results, strict=True))
        except (GraphcError, RuntimeError):  # torch's complaint about a shape that the mistake changed
            return None
        result = known[self.expected.value.name]
        return result if result.shape == self.actual.shape else None

    @cached_property
    def _right(self) -> dict[str, Held]:
        """The span's small operands, and its tensors without any mistake. A run computes only those that it changes."""
        right: dict[str, Held] = {}
        known = ChainMap(right, self.known)  # type: ignore[arg-type]
        with contextlib.suppress(GraphcError):
            for node in self.span if len(self.span) > 1 else ():
                small = (v for v in node.inputs if not v.is_literal and blocks.elements(v) <= _LARGEST_HELD)
                right.update({value.name: known[value.name] for value in small})
                results = self._apply(node, operands_of(node, known), None)
                right.update(zip((value.name for value in node.outputs), results, strict=True))
        return right

    def suspects(self, mistakes: Mapping[Node, Sequence[Mistake]]) -> Iterator[Suspect]:
        """Those of the mistakes that change their node's results, each with its likely effect."""
        if (right := self._right.get(self.expected.value.name)) is None:
            return
        error, actual = floats_of(right), self.actual
        if error is not None:
            if isinstance(right, Cache):
                actual = (actual if isinstance(actual, Cache) else Cache(actual)).read(right.slots)
            error = (replay.plain_pair(error, actual)[1] - error).where(error.isfinite(), 0)
        known = ChainMap(self._right, self.known)  # type: ignore[arg-type]
        yield from suspects(mistakes, known, self.expected.value, error, self.weights, self.sizes, self._apply)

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

        def error(decades: float) -> Tensor:
            result = self.run({node: setting(node, decades)})
            if result is None:
                return torch.tensor([math.inf])
            a, b = replay.plain_pair(result, self.actual)
            return (a - b).where(a != b, 0) * self.weights

        place = min(_DECADES, key=lambda decades: norm(error(decades).nan_to_num(math.inf)))
        for _ in range(_GAUSS_NEWTON_STEPS):
            here = error(place)
            slope = (error(place + 1e-3) - here) / 1e-3
            place -= float(((slope * here).sum() / slope.square().sum()).nan_to_num(0).clamp(-0.5, 0.5))
        return node, setting(node, place)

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


def setting(node: Node, decades: float) -> Mistake:
    """The op's `fittable_attribute`, times that power of ten."""
    key = str(node.op.fittable_attribute)
    own = getattr(node.op, key)
    value = (own or 1e-6) * 10**decades
    return node.op.with_attributes(key, f"{key} {value:.3g} instead of {own:.3g}", **{key: value})


def _shaken(x: Held, dtype: DType) -> Held:
    """With the error of one rounding, which shows how far the mistaken op would carry such errors."""
    if isinstance(x, Cache) or not dtype.is_float:
        return x
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return x * (1 + noise * (ROUNDING * dtype.roundoff))
