"""A quantised linear's weight and input, whatever their format, and their tensors in the ops' layout."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .description import Activations
from .packing import packed, unpacked
from .stored import Read, Stored


@dataclass(frozen=True, slots=True)
class Weight:
    """It stands for (values - zero) * scale."""

    n: int
    k: int
    bits: int
    group_size: int
    """The last group may be shorter."""
    values: Read
    """In the ops' layout, with the columns in the input's order."""
    scales: Read
    """By row and group, or one for all."""
    zeros: Read | None = None
    order: Read | None = None
    """The columns, sorted by group."""

    @property
    def groups(self) -> int:
        """The ops want equal groups, so where the last is shorter, all are cut into equal parts."""
        return self.k // self._width

    @property
    def _width(self) -> int:
        return math.gcd(self.k, min(self.k, self.group_size))

    def weight(self) -> Tensor:
        if self.order is None:
            return self.values().contiguous()
        return packed(unpacked(self.values(), self.bits)[:, self.order().long()], self.bits)

    def scale(self) -> Tensor:
        return self._by_group(self.scales())

    def zero(self) -> Tensor:
        return self._by_group(torch.zeros(1, 1, dtype=torch.int8) if self.zeros is None else self.zeros())

    def row_sums(self) -> Tensor:
        return self.values().sum(1, dtype=torch.int32)

    def widened(self) -> Tensor:
        values = unpacked(self.weight(), self.bits).float().view(self.n, self.groups, -1)
        wide = values.sub_(self.zero()[..., None]).mul_(self.scale()[..., None]).view(self.n, self.k)
        return wide if self.order is None else wide[:, self.order().argsort()]

    def _by_group(self, stored: Tensor) -> Tensor:
        every = stored.expand(self.n, -(-self.k // self.group_size))
        return every[:, torch.arange(0, self.k, self._width) // self.group_size].contiguous()


@dataclass(frozen=True, slots=True)
class Input:
    activations: Activations = "float"
    levels: float = 127.0
    scale: Read | None = None
    offset: Read = lambda: torch.zeros(1, dtype=torch.int8)


class Contents:
    """Equal to another if their small tensors are equal. They are read when that is first asked."""

    def __init__(self, *reads: Read) -> None:
        self._reads = reads

    @cached_property
    def _digest(self) -> bytes:
        return hashlib.sha256(b"".join(read().numpy().tobytes() for read in self._reads)).digest()

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Contents) and self._digest == other._digest


def column_order(stored: Stored, key: str, k: int, group_size: int) -> Read:
    """From the tensor that gives the group of each column."""
    read = stored.take(key, ("int32", "int64"), (k,))

    def order() -> Tensor:
        groups, columns = read().long().sort(stable=True)
        if not torch.equal(groups, torch.arange(k) // group_size):
            stored.fail(key, f"must assign {min(k, group_size)} columns to each group, with the groups numbered from 0")
        return columns.int()

    return order
