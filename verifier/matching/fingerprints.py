"""A few elements stand for a tensor. The same places are taken from every tensor of one size."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from ...golden.cache import Cache
from ...golden.interpreter import Held

SAMPLES = 256
NEAR = 0.5
"""Unrelated tensors are at a distance of about 1. Two within this distance have much in common."""
_HUGE = 1e30
_AT_ONCE = 1 << 20


@functools.lru_cache(256)
def _places(count: int) -> Tensor:
    if count <= SAMPLES:
        return torch.arange(count)
    return torch.randint(count, (SAMPLES,), generator=torch.Generator().manual_seed(count))


@dataclass(frozen=True)
class Probe:
    """Which elements are taken."""

    slots: tuple[int, ...] = ()
    """For a paged cache, the rows that were written. The other rows say nothing of the node."""
    width: int = 0
    """The elements in a row of a cache, or in a row of choices."""

    @classmethod
    def of(cls, held: Held, *, in_any_order: bool = False) -> Probe:
        if isinstance(held, Cache):
            return cls(tuple(held.slots.tolist()), held.shape[2:].numel()) if len(held.slots) else cls()
        return cls((), held.shape[-1]) if in_any_order and held.ndim else cls()

    def take(self, held: Held) -> Tensor:
        """NaN and the infinities become three large numbers, so that each is equal to itself."""
        if isinstance(held, Cache):
            held = held.base if held.rows is None else held.rows
        elif self.slots:
            held = held.reshape(-1, self.width)[list(self.slots)]
        elif self.width:
            held = held.reshape(-1, self.width).sort().values
        return held.take(_places(held.numel())).float().clamp(-_HUGE, _HUGE).nan_to_num_(_HUGE / 3)


def distances(own: Tensor, others: Tensor) -> Tensor:
    """From one fingerprint to each row of `others`. Each element counts at most 1, so an outlier decides nothing.

    The unit is the distance from `own` to its own elements in another order. So tensors that are alike only in being
    positive, or mostly zero, are not near.
    """
    size = own.abs()
    size += size.where(size < _HUGE / 4, 0).median() / 2 + 1e-36
    rows = torch.cat([others, own.roll(len(own) // 2 | 1)[None]])
    found = (rows - own).abs_().div_(rows.abs_().add_(size)).mean(1)
    return found[:-1] / max(float(found[-1]), 0.02)


def distance(a: Tensor, b: Tensor) -> float:
    """Between whole tensors, where fingerprints cannot decide: the mean of the same bounded differences."""
    total = 0.0
    for parts in zip(_pieces(a), _pieces(b), strict=True):
        x, y = (part.float().clamp(-_HUGE, _HUGE).nan_to_num_(_HUGE / 3) for part in parts)
        total += float((x - y).abs_().div_(x.abs_().add_(y.abs_()).add_(1e-36)).sum())
    return total / a.numel()


def checksum(tensor: Tensor) -> int:
    """The same for equal values in any order and in any float dtype."""
    parts = _pieces(tensor)
    return sum(int((part.float().view(torch.int32) if part.is_floating_point() else part).sum()) for part in parts)


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return torch.split(tensor.reshape(-1), _AT_ONCE)
