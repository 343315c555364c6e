"""The truth for each tensor, and the error that an honest kernel may make in it.

One node on known operands has an analytic yardstick: the op's `kernel_error`, and one rounding. Across several nodes
the yardstick is measured: a few *draws* run beside the float64 truth, with those errors injected at every node.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...compiler import dims
from ...compiler.dtypes import F16, I64, DType
from ...compiler.errors import GraphcError
from ...compiler.ir import Graph, Node, Value
from ...compiler.ops.contract.tensors import ROUNDING, Noise, Torch, as_argument, per_output
from ...golden import blocks
from ...golden.cache import Cache
from ...golden.interpreter import Held, Live, dense, evaluate, literal_tensor, precision_of, prepare, torch_dtype
from ...golden.partial_sums import DividedProduct

MARGIN = 6
"""A decision may go either way when its operands are within this many yardsticks of the boundary."""
MOST_DRAWS = 8
_NOISE_POOL = 1 << 22


@dataclass(frozen=True)
class Track:
    """What is known of one value."""

    truth: Held
    draws: Sequence[Held] = ()
    """Honest results. Empty where the value is known exactly."""
    bridged: frozenset[str] = frozenset()
    """The nodes between the last known tensors and this one."""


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


class ErrorModel:
    """Steps through the nodes, holding only the values that a later node reads."""

    def __init__(self, graph: Graph, tensors: Mapping[str, Tensor], sizes: Mapping[str, int]) -> None:
        self.graph, self.tensors, self.sizes = graph, tensors, sizes
        self.live = Live[Track](graph.nodes)
        self.peaks: dict[str, float] = {}
        """The largest finite magnitude of each tensor so far that a node rounds."""
        self.draw_count = _draw_count(graph, sizes)
        self._generator = torch.Generator().manual_seed(0)

    def track(self, value: Value) -> Track:
        if value.name in self.live:
            return self.live[value.name]
        return Track(literal_tensor(value) if value.is_literal else self.tensors[value.name])

    def know(self, name: str, tensor: Held) -> None:
        """From here on, take this as the exact value."""
        self.live.keep(name, Track(tensor))

    def step(self, node: Node, judged: Sequence[bool], known_after: Sequence[bool]) -> Iterator[Expectation]:
        """Compute the node, and give the expectation of each output that is `judged`."""
        tracks = [self.track(value) for value in node.inputs]
        self.live.release(node)
        operands = prepare(node, [track.truth for track in tracks], torch.float64)
        truths = evaluate(node, operands, self.sizes, torch.float64)
        uncertain = any(track.draws for track in tracks)
        bridged = frozenset({node.name}).union(*(track.bridged for track in tracks))
        kernel_errors = self._kernel_errors(node, operands, truths)
        draws = self._redo(node, tracks, truths) if uncertain or node.op.open_ties else [truths] * self.draw_count
        margins = self._flip_close_calls(node, tracks, operands, truths, draws)

        for position, (value, truth, of_kernel) in enumerate(zip(node.outputs, truths, kernel_errors, strict=True)):
            own = [draw[position] for draw in draws] if uncertain or not node.op.exact else []
            error = None
            if isinstance(truth, Tensor) and value.dtype.is_float and not node.op.exact:
                self.peaks[value.name] = _peak(truth)
                carried_on = uncertain or not known_after[position]
                own = [
                    self._honest(draw, of_kernel, value.dtype, index) for index, draw in enumerate(own) if carried_on
                ]
                error = _local_error(truth, of_kernel, value.dtype) if judged[position] else None
            elif not uncertain:  # only a close call makes a whole number uncertain
                is_open = margins and not value.dtype.is_float and _differ(draws[-1][position], truth)
                own = [draw[position] for draw in draws] if is_open else []
            track = Track(truth, own, bridged)
            self.live.keep(value.name, track)
            if judged[position]:
                if uncertain and value.dtype.is_float:
                    measured = measured_error(track)
                    error = measured if error is None else torch.maximum(measured, error)
                shown = track if uncertain or not value.dtype.is_float else replace(track, draws=())
                yield Expectation(value, node, shown, error, operands if margins else (), margins)

    def _kernel_errors(self, node: Node, operands: Sequence[Held], truths: list[Held]) -> list[Tensor | None]:
        dtypes, found = [value.dtype for value in node.outputs], None
        if not node.op.exact and any(dtype.is_float for dtype in dtypes):
            op, noise = node.op.at(self.sizes), as_argument([Noise.of(dtype) for dtype in dtypes])
            own: Callable[..., Any] = (DividedProduct(op, node.divided) if node.divided else op).kernel_error
            found = blocks.apply(node, operands, lambda torch, *rest: own(torch, noise, *rest), as_argument(truths))
        pairs = zip(per_output(found, len(dtypes)), dtypes, strict=True)
        return [None if e is None else e.to(torch_dtype(dtype.wide)).nan_to_num_(0, 0, 0) for e, dtype in pairs]

    def _redo(self, node: Node, tracks: Sequence[Track], truths: list[Held]) -> list[list[Held]]:
        """The node's outputs from each draw of its operands. Each draw breaks open ties in its own way."""

        def by_chance(torch: Torch, x: Tensor, *rest: Held) -> Any:
            return node.op.at(self.sizes).breaking_ties(torch, self._normal(x.shape), x, *rest)

        precision, instead = precision_of(node), by_chance if node.op.open_ties else None
        known = prepare(node, [track.draws[0] if track.draws else track.truth for track in tracks], precision)
        draws = []
        for index in range(self.draw_count):
            given = [track.draws[index] if track.draws else k for track, k in zip(tracks, known, strict=True)]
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
        draws[-1] = list(per_output(node.op.close_call(torch, as_argument(truths), margins, *operands), len(truths)))
        return margins

    def _honest(self, result: Held, of_kernel: Tensor | None, dtype: DType, index: int) -> Tensor:
        """A result as an honest kernel might give it. The first draw rounds as is; the others, as if by chance."""
        assert isinstance(result, Tensor)
        stored, precision = torch_dtype(dtype), torch_dtype(dtype.wide)
        if index:
            chance = (result.abs() * (ROUNDING * dtype.roundoff)).where(result.to(stored) != result, 0)
            of_kernel = (chance if of_kernel is None else torch.hypot(chance, of_kernel)).nan_to_num_(0, 0, 0)
        if of_kernel is not None:
            wide = result if dtype.is_half else result.double()
            result = torch.addcmul(wide, of_kernel, self._normal(result.shape))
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
        return MARGIN * smoothed(measured_error(track)) if track.draws else torch.zeros(())
    gaps = ((dense(draw, I64) - dense(track.truth, I64)).abs() for draw in track.draws)
    return functools.reduce(torch.maximum, gaps, torch.zeros((), dtype=torch.int64))


def _peak(x: Tensor) -> float:
    peak = max(abs(float(bound)) for bound in x.aminmax())
    return peak if math.isfinite(peak) else float(x.nan_to_num(0, 0, 0).abs().max())


def _draw_count(graph: Graph, sizes: Mapping[str, int]) -> int:
    """Few errors add up in a small graph or a small output, so one draw would say little about the next."""
    work = graph.parameter_count() + sum(dims.substitute(v.type.numel, sizes) for v in graph.computed() if not v.state)
    smallest = min(dims.substitute(value.type.numel, sizes) for value in graph.results().values())
    decides = any(node.op.decides for node in graph.nodes)
    return MOST_DRAWS if work < 3e6 else 5 if smallest < 1000 else 3 if work < 3e7 or decides else 1


def _local_error(truth: Tensor, of_kernel: Tensor | None, dtype: DType) -> Tensor:
    rounding = truth.to(torch_dtype(dtype.wide)).abs().mul_(ROUNDING * dtype.roundoff)
    rounding.nan_to_num_(0, 0, 0)
    return rounding if of_kernel is None else torch.hypot(rounding, of_kernel)


def underflow(dtype: DType) -> float:
    """The error of a result that is too small for the dtype. Kernels may flush float32's subnormals to zero."""
    return dtype.smallest_normal * (dtype.roundoff if dtype is F16 else 1)


def measured_error(track: Track) -> Tensor:
    """The RMS error of each element over the draws, or that of plain rounding if it is larger."""
    truth = track.truth
    if isinstance(truth, Cache):
        drawn = [draw.read(truth.slots) for draw in track.draws if isinstance(draw, Cache)]
        truth = truth.read(truth.slots)
    else:
        drawn = [draw for draw in track.draws if isinstance(draw, Tensor)]
    odd = ~truth.isfinite()
    squares = ((draw - truth).square_().masked_fill_(odd, 0) for draw in drawn)
    first = next(squares)
    return (torch.maximum(first, sum(squares, first) / len(drawn)) if len(drawn) > 1 else first).sqrt_()


def smoothed(error: Tensor) -> Tensor:
    """At least the RMS of the element's row, its column and the whole: one element's draws may be lucky."""
    squares = error.square()
    floors = [squares.mean()]
    if error.ndim > 1:
        floors = [squares.mean(-1, keepdim=True), torch.maximum(squares.flatten(0, -2).mean(0), floors[0])]
    for floor in floors:
        torch.maximum(squares, floor, out=squares)
    return squares.sqrt_()
