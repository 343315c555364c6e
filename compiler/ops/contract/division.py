"""How the work of an op can be divided among ranks, each of which runs the op on its own slices."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from ...dims import Shape, Size
from ...values import TensorType


class Window(NamedTuple):
    """A run of an axis, in fractions of it."""

    start: Fraction
    length: Fraction


@dataclass(frozen=True)
class Division:
    """One way to divide a node's work: the sharded axis of each operand and each output, or None for a whole one."""

    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    summed: bool = False
    """Each rank gets a partial sum of the whole output."""
    units: Mapping[str, Size] = field(default_factory=dict)
    """Other counts that must divide among the ranks."""
    windows: Mapping[int, Sequence[Window]] = field(default_factory=dict)
    """The tensors whose axis is only these runs of the others', by position among the operands and then the outputs."""
    edges: Sequence[Size] = ()
    """Positions on the sharded axis. Unless the ranks divide each of them, an activation is gathered instead."""
    key_heads: Mapping[int, Size] = field(default_factory=dict)
    """The tensors that hold key or value heads, by position as in `windows`, and how many heads each holds.

    Each head serves a run of query heads. With fewer heads than ranks, every rank that needs a head has a copy of it.
    """


def windows_of(sizes: Sequence[Size]) -> list[Window] | None:
    """The runs of these sizes, one after another, if they are all fixed."""
    if len(fixed := [size for size in sizes if isinstance(size, int)]) < len(sizes):
        return None
    starts, total = itertools.accumulate(fixed, initial=0), sum(fixed)
    return [Window(Fraction(start, total), Fraction(size, total)) for start, size in zip(starts, fixed, strict=False)]


def aligned(shape: Shape, from_end: int) -> int | None:
    """The axis of a broadcast operand."""
    return len(shape) - from_end if from_end <= len(shape) and shape[-from_end] != 1 else None


def elementwise(*operands: TensorType) -> Iterator[Division]:
    rank = max(x.rank for x in operands)
    for axis in reversed(range(rank)):
        yield Division(tuple(aligned(x.shape, rank - axis) for x in operands), (axis,))


def first_only(axes: Iterable[int], operands: int = 1, outputs: int = 1) -> Iterator[Division]:
    """These axes of the first operand stay where they are."""
    return (Division((axis, *[None] * (operands - 1)), (axis,) * outputs) for axis in axes)


def other_axes(x: TensorType, axis: int) -> list[int]:
    return [other for other in range(x.rank) if other != axis]


def by_heads(
    inputs: Sequence[int | None],
    outputs: Sequence[int | None],
    key_heads: Mapping[int, Size],
    units: Mapping[str, Size] | None = None,
) -> Division:
    """Along these axes of heads. A single key head serves every query head, so each rank has it whole."""
    axes = tuple(None if key_heads.get(place) == 1 else axis for place, axis in enumerate((*inputs, *outputs)))
    return Division(axes[: len(inputs)], axes[len(inputs) :], units=units or {}, key_heads=key_heads)
