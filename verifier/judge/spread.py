"""The yardstick of each element of a tensor that several nodes lead to.

A few draws are too few to measure one element: its errors may all be small by luck. Its neighbours cannot stand in
for it, because one of them may be a million times larger. So the ops say how the errors are *spread* over the tensor,
and the draws say only how large they are in each row and column.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...compiler import dims
from ...compiler.ir import Node, Value
from ...golden.cache import Cache
from ...golden.interpreter import Held, evaluate, prepare, torch_dtype

PROBE = 2.0**-24
"""A relative error so small that every op carries it linearly."""
DISPLACEMENT = 8
"""An operand is moved by this many times its spread, so that a ReLU which it might cross is noticed."""
MANY_TERMS = 64
"""A product of this many terms evens out the spread of its operand."""
LUCK = 1.5
"""An element's own draws set its yardstick only where they are this many times larger than the spread says."""
_ROWS_FOR_A_COLUMN = 8
_FAR_ABOVE_THE_MEAN = 5


@dataclass(frozen=True)
class Track:
    """What is known of one value."""

    truth: Held
    draws: Sequence[Held] = ()
    """Honest results. Empty where the value is known exactly."""
    bridged: frozenset[str] = frozenset()
    """The nodes between the last known tensors and this one."""
    spread: Tensor | None = None
    """The RMS error of each element as the ops carry it, without the luck of the draws. For a cache, of its rows."""
    leaky: Held | None = None
    """The value after honest kernels that let a masked NaN through, if there was one to leak."""
    bounds: tuple[Held, Held] | None = None
    """The least and the most of each element, if they are whole numbers that a quantiser made."""

    def elements(self, held: Held) -> Tensor:
        """The elements of the truth or of a draw that are measured. Those of a cache are the written rows."""
        if isinstance(self.truth, Cache):
            assert isinstance(held, Cache)
            return held.read(self.truth.slots)
        assert isinstance(held, Tensor)
        return held


def needed_for(names: Collection[str], nodes: Sequence[Node], sizes: Mapping[str, int]) -> set[str]:
    """The tensors whose spread reaches one of these, or reaches a decision."""
    needed = set(names)
    for node in reversed(nodes):
        if node.op.decides or (not node.op.mixes and any(value.name in needed for value in node.outputs)):
            needed.update(value.name for value in node.inputs)
        elif any(value.name in needed for value in node.outputs):
            needed.update(node.inputs[position].name for position in _followed(node, sizes))
    return needed


def _followed(node: Node, sizes: Mapping[str, int]) -> Sequence[int]:
    product = node.op.as_product(*node.input_types)
    return () if product and dims.substitute(product.terms, sizes) >= MANY_TERMS else node.op.linear_in


def as_terms(node: Node, tracks: Sequence[Track], operands: Sequence[Held], sizes: Mapping[str, int]) -> list[Held]:
    """The operands of a node that mixes. Those whose spread is followed become values that round with that error."""
    terms = list(operands)
    for position in _followed(node, sizes):
        if (spread := tracks[position].spread) is not None and isinstance(tracks[position].truth, Tensor):
            operand = operands[position]
            assert isinstance(operand, Tensor)
            terms[position] = spread.to(operand.dtype) / node.inputs[position].dtype.roundoff
    return terms


def of_mixed(value: Value, carried: Track, reach: Tensor | None) -> Tensor:
    """The spread of a result, from draws that are not yet rounded and from how much of a PROBE reaches it."""
    assert reach is not None
    dtype, truth = value.dtype, carried.elements(carried.truth)
    # The draws' own arithmetic adds an error, which shows where a bias is far larger than the sum.
    own = truth.abs().mul_(dtype.wide.roundoff / dtype.roundoff).to(reach.dtype).nan_to_num_(0, 0, 0)
    shape = torch.hypot(reach / PROBE, own)
    return shape.mul_(_gain(_drawn_error(carried)[0], shape, len(carried.draws)))


def by_displacement(
    node: Node,
    tracks: Sequence[Track],
    truths: Sequence[Held],
    sizes: Mapping[str, int],
    chance: Callable[[torch.Size], Tensor],
    precision: torch.dtype,
) -> list[Tensor | None]:
    """The spread of each result, from moving the uncertain operands both ways, one after another."""
    steps = {}
    for value, track in zip(node.inputs, tracks, strict=True):
        if track.draws and value.dtype.is_float and value.name not in steps:
            spread = measured_error(track).nan_to_num(0, 0, 0) if track.spread is None else track.spread
            # Random signs, since a norm or a softmax takes no notice when all of a row moves alike.
            steps[value.name] = spread.copysign(chance(spread.shape)) * DISPLACEMENT
    results = [Track(truth) for truth in truths]
    floats = [position for position, value in enumerate(node.outputs) if value.dtype.is_float]
    found: list[Tensor | None] = [None] * len(truths)
    for sign in (1,) if node.op.exact and not node.op.piecewise_gradient else (1, -1):
        given, before = [track.truth for track in tracks], truths
        changes: dict[int, Tensor] = {}
        for name, step in steps.items():
            pairs = zip(node.inputs, given, strict=True)
            given = [_moved(x, step, sign, precision) if value.name == name else x for value, x in pairs]
            after = evaluate(node, prepare(node, given, precision), sizes, precision)
            for position in floats:
                change = results[position].elements(after[position]) - results[position].elements(before[position])
                change = change.to(torch_dtype(node.outputs[position].dtype.wide)).abs_().nan_to_num_(0, 0, 0)
                changes[position] = torch.hypot(changes[position], change) if position in changes else change
            before = after
        for position, change in changes.items():
            change, other = change.div_(DISPLACEMENT), found[position]
            found[position] = change if other is None else torch.maximum(change, other)
    return found


def _moved(x: Held, step: Tensor, sign: int, precision: torch.dtype) -> Held:
    if isinstance(x, Cache):
        return x if x.rows is None else replace(x, rows=x.rows.to(precision).add(step, alpha=sign))
    return x.to(precision).add(step, alpha=sign)


def measured_error(track: Track) -> Tensor:
    """The RMS error of each element. It is infinite where a draw overflows."""
    mean, first = _drawn_error(track)
    if track.spread is None:
        smooth = _gain(mean, torch.ones_like(mean), len(track.draws))
    else:
        smooth = _gain(mean, track.spread, len(track.draws)).clamp_(min=1).mul_(track.spread)
    return torch.maximum(smooth, torch.maximum(mean, first).div_(LUCK))


def _drawn_error(track: Track) -> tuple[Tensor, Tensor]:
    """The RMS error of each element over the draws, and its error in the first, which rounds as kernels do."""
    truth = track.elements(track.truth)
    errors = ((track.elements(draw) - truth).abs_() for draw in track.draws)
    first = next(errors)
    mean = sum((error.square_() for error in errors), first.square()).div_(len(track.draws)).sqrt_()
    if not mean.sum().isfinite():
        odd = ~truth.isfinite()
        mean, first = (error.masked_fill_(odd, 0).nan_to_num_(torch.inf, torch.inf) for error in (mean, first))
    is_double = track.spread is not None and track.spread.dtype == torch.float64
    return (mean, first) if is_double or track.spread is None else (mean.float(), first.float())


def _gain(error: Tensor, shape: Tensor, draw_count: int) -> Tensor:
    """`error / shape` without its luck: a factor for each row, times one for each column.

    A row that was lucky gets the factor of the median row. The factors have no unit, so a large row does not raise it.
    """
    if not error.numel():
        return torch.ones_like(shape)
    ratios = (error.to(shape.dtype) / shape).reshape(-1, shape.shape[-1] if shape.ndim else 1)
    counted = ratios.isfinite() & (shape.reshape(ratios.shape) > torch.finfo(shape.dtype).tiny ** 0.75)
    ratios.masked_fill_(~counted, 0)
    rows = _robust_rms(ratios, counted, 1)
    rows = torch.fmax(rows, rows.nanmedian()).nan_to_num_(0)
    if len(ratios) * draw_count < _ROWS_FOR_A_COLUMN:
        return rows.expand(ratios.shape).reshape(shape.shape).clone()
    columns = _robust_rms(ratios.div_(rows).nan_to_num_(0, 0, 0), counted, 0).nan_to_num_(1).clamp_(min=1)
    return (rows * columns).reshape(shape.shape)


def _robust_rms(ratios: Tensor, counted: Tensor, axis: int) -> Tensor:
    """An RMS that a few very large ratios do not set. It is NaN where none is counted."""
    count = counted.sum(axis, keepdim=True)
    mean = ratios.sum(axis, keepdim=True) / count
    capped = (ratios / mean).nan_to_num_(0, 0, 0).clamp_(max=_FAR_ABOVE_THE_MEAN)
    return mean * (capped.square_().sum(axis, keepdim=True) / count).sqrt_()
