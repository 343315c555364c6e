"""The function that a reshape hook computes: the shape of a view, from the shape of the tensor under it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ... import dims
from ...dims import Shape, Size


class Hook(NamedTuple):
    shape: Shape
    """In terms of `axes` wherever they determine a size, and else in terms of the graph's free dims."""
    axes: Mapping[str, int]
    """The symbol for each axis of the source. No free dim can have such a name."""

    @property
    def reads_dims(self) -> bool:
        return any(name not in self.axes for name in dims.symbols(*self.shape))


def hook_between(source: Shape, view: Shape) -> Hook:
    names = {f"source.{index}": index for index in range(len(source))}
    axes = [dims.symbol(name) for name in names]
    known: dict[str, Size] = {}
    for index, name, factor, offset in dims.solving_order(source):
        known[name] = (axes[index] - dims.substitute(offset, known)) // dims.substitute(factor, known)
    sizes: list[Size | None] = []
    for size in view:
        if isinstance(size, dims.Dim) and size in source:
            sizes.append(axes[source.index(size)])
        else:
            sizes.append(dims.substitute(size, known) if known.keys() >= set(dims.symbols(size)) else None)
    if sizes.count(None) == 1:
        whole = dims.product(size if isinstance(size, int) else axis for size, axis in zip(source, axes, strict=True))
        sizes[sizes.index(None)] = whole // dims.product(size for size in sizes if size is not None)
    return Hook(tuple(given if size is None else size for size, given in zip(sizes, view, strict=True)), names)
