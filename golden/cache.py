"""A paged cache as the rows that were written over a base, so that a write never copies or widens the whole."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor


def _no_slots() -> Tensor:
    return torch.empty(0, dtype=torch.int64)


@dataclass(frozen=True, eq=False)
class Cache:
    base: Tensor
    """`[blocks, block_size, heads, size]`, or any shape whose first two axes number the rows. It is never changed."""
    slots: Tensor = field(default_factory=_no_slots)
    """The rows that were written, ascending."""
    rows: Tensor | None = None
    raced: Tensor = field(default_factory=_no_slots)
    """The slots that one write named twice, whose value no kernel promises."""

    @property
    def shape(self) -> torch.Size:
        return self.base.shape

    @property
    def capacity(self) -> int:
        return self.shape[0] * self.shape[1]

    def write(self, slots: Tensor, rows: Tensor) -> Cache:
        if not len(slots):
            return self
        written, inverse, counts = torch.unique(slots.long(), return_inverse=True, return_counts=True)
        last = torch.zeros_like(written).scatter_reduce(0, inverse, torch.arange(len(slots)), "amax")
        kept = ~torch.isin(self.slots, written)
        merged, order = torch.cat([self.slots[kept], written]).sort()
        rows = rows[last] if self.rows is None else torch.cat([self.rows[kept], rows[last]])
        raced = torch.cat([self.raced[~torch.isin(self.raced, written)], written[counts > 1]])
        return Cache(self.base, merged, rows[order], raced)

    def read(self, slots: Tensor) -> Tensor:
        """Those rows, in float64."""
        if self.rows is not None and torch.equal(slots, self.slots):
            return self.rows.to(torch.float64, copy=True)
        found = self.base[slots // self.shape[1], slots % self.shape[1]].double()
        if self.rows is not None:
            places = torch.searchsorted(self.slots, slots).clamp(max=len(self.slots) - 1)
            written = self.slots[places] == slots
            found[written] = self.rows[places[written]].double()
        return found

    def rounded(self, dtype: torch.dtype) -> Cache:
        return self if self.rows is None else replace(self, rows=self.rows.to(dtype).to(self.rows.dtype))

    def dense(self, dtype: torch.dtype) -> Tensor:
        whole = self.base.to(dtype, copy=True, memory_format=torch.contiguous_format)
        if self.rows is not None:
            whole.flatten(0, 1)[self.slots] = self.rows.to(dtype)
        return whole
