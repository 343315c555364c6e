"""Finds where a sharded axis falls into parts, each of which is divided among the ranks by itself.

A fused QKV weight has three, whatever file it comes from: the split that takes its product apart says so. A cut is a
fraction of the axis, so it stays the same through a reshape into heads, and between query and key heads.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from .. import dims
from ..dims import Size
from ..errors import GraphcError, Span
from ..ops.contract.division import Window

ALL = Window(Fraction(0), Fraction(1))


class Extent(NamedTuple):
    """A size that must fall into the axis's parts, and those into whole shares."""

    size: Size
    subject: str
    unit: str
    span: Span | None


class Axis:
    """The axes of all the tensors that are dealt to the ranks in one pattern."""

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self._cuts: set[Fraction] = set()
        self._extents: dict[Size, Extent] = {}
        self._pieces: list[tuple[Axis, Window]] = []
        self._wholes: list[tuple[Axis, Window]] = []
        self._parts: dict[Size, tuple[int, ...]] = {}

    def require(self, extent: Extent) -> None:
        if extent.size not in self._extents:
            self._extents[extent.size] = extent
            self._check(extent)

    def include(self, piece: Axis, window: Window) -> None:
        """That run of this axis is dealt as `piece` is."""
        if piece is self and window is ALL:
            return
        self._pieces.append((piece, window))
        piece._wholes.append((self, window))
        edges = (Fraction(0), *piece._cuts, Fraction(1))
        found = [(self, window.start + cut * window.length) for cut in edges]
        found += [(piece, (cut - window.start) / window.length) for cut in self._cuts]
        added: dict[Axis, None] = {}
        for axis, cut in found:  # the list grows
            if 0 < cut < 1 and cut not in axis._cuts:
                axis._cuts.add(cut)
                axis._parts.clear()
                added[axis] = None
                if not (first := next(iter(axis._extents.values()), None)) or _divides(first.size, cut.denominator):
                    found += axis._neighbours(cut)
        for axis in added:
            for extent in axis._extents.values():
                axis._check(extent)

    def parts(self, size: Size) -> tuple[int, ...]:
        """The sizes of the parts. For a free size, their proportions."""
        if not self._cuts:
            return (size if isinstance(size, int) else 1,)
        if size not in self._parts:
            total = size if isinstance(size, int) else dims.product({cut.denominator for cut in self._cuts})
            assert isinstance(total, int)
            self._parts[size] = tuple(int(share * total) for share in self._shares())
        return self._parts[size]

    def _neighbours(self, cut: Fraction) -> Iterator[tuple[Axis, Fraction]]:
        yield from ((whole, window.start + cut * window.length) for whole, window in self._wholes)
        yield from ((piece, (cut - window.start) / window.length) for piece, window in self._pieces)

    def _shares(self) -> list[Fraction]:
        return [stop - start for start, stop in itertools.pairwise((Fraction(0), *sorted(self._cuts), Fraction(1)))]

    def _check(self, extent: Extent) -> None:
        size, ranks = extent.size, self.ranks
        if not self._cuts and _divides(size, ranks):
            return
        shares = self._shares()
        if all(_divides(size * share.numerator, share.denominator * ranks) for share in shares):
            return
        parts = ", ".join(str(size * share if isinstance(size, int) else f"{share} of it") for share in shares)
        divided = f"in parts of {parts}, which do not each" if self._cuts else "which does not"
        raise GraphcError(
            f"{extent.subject} has {size} {extent.unit}, {divided} divide among {ranks} ranks", extent.span
        )


def _divides(size: Size, divisor: int) -> bool:
    return size % divisor == 0 if isinstance(size, int) else dims.exact_quotient(size, divisor) is not None
