"""Where a tensor of the graph is in a dump, and the view that makes it fit."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compiler.errors import GraphcError
from ...runtimes.tensors import as_tensor

Shape = tuple[int, ...]


class Place(NamedTuple):
    """A view of one tensor of a dump. The steps are taken in this order."""

    key: str
    columns: tuple[int, int] | None = None
    """The start and the stop along the last axis."""
    shape: Shape | None = None
    swapped: bool = False
    """The two axes before the last change places, as heads and tokens do."""

    @property
    def part(self) -> Place:
        """The same elements, as they are stored."""
        return Place(self.key, self.columns)

    def read(self, tensors: Mapping[str, Any]) -> Tensor:
        found = as_tensor(tensors[self.key], f"'{self.key}'").cpu()
        if self.columns:
            if not found.ndim or not 0 <= self.columns[0] < self.columns[1] <= found.shape[-1]:
                raise GraphcError(f"'{self.key}' is {list(found.shape)}, so it has no columns {list(self.columns)}")
            found = found[..., slice(*self.columns)]
        if self.shape:
            found = _reshaped(found, self.shape, f"'{self.key}'")
        if self.swapped and found.ndim < 3:
            raise GraphcError(f"'{self.key}' is {list(found.shape)}, and swapping the head axis needs three axes")
        return found.transpose(-3, -2) if self.swapped else found

    def __str__(self) -> str:
        columns = f"[..., {self.columns[0]}:{self.columns[1]}]" if self.columns else ""
        return self.key + columns + " (axes swapped)" * self.swapped


def joined(places: Sequence[Place], tensors: Mapping[str, Any], shape: Shape, name: str) -> Tensor:
    """The tensor of the graph. Several places lie side by side along its last axis."""
    parts = [place.read(tensors) for place in places]
    what = " + ".join(f"'{place.key}'" for place in places) + f", for '{name}',"
    if len(parts) == 1:
        return _reshaped(parts[0], shape, what).contiguous()
    rows = math.prod(shape[:-1])
    if any(part.numel() % rows for part in parts):
        raise GraphcError(f"{what} cannot be joined to {list(shape)}: each part must have {rows} rows")
    return _reshaped(torch.cat([part.reshape(rows, -1) for part in parts], 1), shape, what)


def _reshaped(tensor: Tensor, shape: Shape, what: str) -> Tensor:
    if tensor.numel() != math.prod(shape):
        raise GraphcError(f"{what} is {list(tensor.shape)}, and cannot be read as {list(shape)}")
    return tensor.reshape(shape)


def swapped(shape: Shape) -> Shape | None:
    """None if the swap would move no element."""
    if len(shape) < 3 or 1 in shape[-3:-1]:
        return None
    return (*shape[:-3], shape[-2], shape[-3], shape[-1])


def regroups(a: Shape, b: Shape) -> bool:
    """Whether merging and splitting axes makes one shape of the other. Both have the same number of elements."""
    cuts = sorted({math.prod(shape[:axis]) for shape in (a, b) for axis in range(len(shape) + 1)})
    return all(later % earlier == 0 for earlier, later in itertools.pairwise(cuts))


def squeezed(shape: Sequence[int]) -> Shape:
    return tuple(size for size in shape if size != 1)
