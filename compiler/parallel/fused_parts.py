"""Finds where a sharded axis falls into parts, each of which is divided among the ranks by itself.

A fused QKV weight has three, whatever file it comes from: the split that takes its product apart says so. A cut is a
fraction of the axis, so it stays the same through a reshape into heads, and between query and key heads.

Several ranks may hold the same share of a part. Only a later node says so, when it reads the part as key heads. So a
size that does not divide is only a doubt until the whole graph has been seen.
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

    def __init__(self, ranks: int, doubts: list[tuple[Axis, Extent]] | None) -> None:
        """It adds to `doubts` each size that needs copies if it is to divide. Without the list, that is an error."""
        self.ranks, self._doubts = ranks, doubts
        self.copies: tuple[int, ...] = ()
        """For each part, how many ranks hold the same share. Empty if that is 1 for all."""
        self._copies: dict[Fraction, int] = {}
        """The same, by the start of the part."""
        self._cuts: set[Fraction] = set()
        self._extents: dict[Size, Extent] = {}
        self._pieces: list[tuple[Axis, Window]] = []
        self._wholes: list[tuple[Axis, Window]] = []
        self._parts: dict[Size, tuple[int, ...]] = {}

    def require(self, extent: Extent) -> None:
        if extent.size not in self._extents:
            self._extents[extent.size] = extent
            self._doubt(extent)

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
                axis._doubt(extent)

    def parts(self, size: Size) -> tuple[int, ...]:
        """The sizes of the parts. For a free size, their proportions."""
        if not self._cuts:
            return (size if isinstance(size, int) else 1,)
        if size not in self._parts:
            total = size if isinstance(size, int) else dims.product({cut.denominator for cut in self._cuts})
            assert isinstance(total, int)
            self._parts[size] = tuple(int(share * total) for share in self._shares())
        return self._parts[size]

    @property
    def is_cut(self) -> bool:
        return bool(self._cuts)

    def hold(self, copies: int) -> None:
        """That many ranks hold each share of this axis, and of all that is dealt like it. Call it after every cut.

        A part keeps the first number that it gets.
        """
        found = [(self, start) for start in (Fraction(0), *self._cuts)]
        reached: set[Axis] = set()
        for axis, start in found:  # the list grows
            if (start == 0 or start in axis._cuts) and start not in axis._copies:
                axis._copies[start] = copies
                found += axis._neighbours(start)
                reached.add(axis)
        for axis in reached:
            axis.copies = tuple(axis._copies.get(start, 1) for start in (Fraction(0), *sorted(axis._cuts)))

    def check(self, extent: Extent) -> None:
        """Raises GraphcError unless each part of that size falls into whole shares."""
        size, ranks, shares = extent.size, self.ranks, self._shares()
        counts = [ranks // copies for copies in self.copies or [1] * len(shares)]
        wrong = [(share, n) for share, n in zip(shares, counts, strict=True) if not _falls_into(size, share, n)]
        if not wrong:
            return

        def spelled(share: Fraction) -> str:
            return str(size * share if isinstance(size, int) else f"{share} of it")

        share, count = wrong[0]
        among = f"among {ranks} ranks" if count == ranks else f"into {count} shares, one for each key head"
        divided = "which does not"
        if self._cuts:
            divided = f"in parts of {', '.join(map(spelled, shares))}, "
            divided += f"of which {spelled(share)} does not" if self.copies else "which do not each"
        raise GraphcError(f"{extent.subject} has {size} {extent.unit}, {divided} divide {among}", extent.span)

    def _neighbours(self, cut: Fraction) -> Iterator[tuple[Axis, Fraction]]:
        yield from ((whole, window.start + cut * window.length) for whole, window in self._wholes)
        yield from ((piece, (cut - window.start) / window.length) for piece, window in self._pieces)

    def _shares(self) -> list[Fraction]:
        return [stop - start for start, stop in itertools.pairwise((Fraction(0), *sorted(self._cuts), Fraction(1)))]

    def _doubt(self, extent: Extent) -> None:
        size, ranks = extent.size, self.ranks
        if not self._cuts and _divides(size, ranks):
            return
        shares = self._shares()
        if all(_falls_into(size, share, ranks) for share in shares):
            return
        if self._doubts is not None and all(_falls_into(size, share, 1) for share in shares):
            self._doubts.append((self, extent))
        else:  # no copies can mend it
            self.check(extent)


def _falls_into(size: Size, share: Fraction, count: int) -> bool:
    return _divides(size * share.numerator, share.denominator * count)


def _divides(size: Size, divisor: int) -> bool:
    return size % divisor == 0 if isinstance(size, int) else dims.exact_quotient(size, divisor) is not None
