"""The table of ATen ops that are translated whole. torch decomposes the others into these."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ... import dims
from ...dims import Dim, Size
from ...dtypes import I32, DType
from ...errors import GraphcError
from ...ir import Value
from ..common import offsets
from ..translate.builder import GraphBuilder, dtype_named
from ..translate.steps import Converters

CONVERTERS = Converters()
"""Each takes a `Call`, and then the op's arguments with their defaults filled in, less its dtype and placement.

For an op with several results, it may give the first one alone.
"""
converts = CONVERTERS.converts
_MOVE_BYTES = {"full", "full_like", "scalar_tensor", "where", "slice", "select", "cat", "repeat", "expand", "permute"}
_MOVE_BYTES |= {"view", "reshape", "unsqueeze", "squeeze", "clone", "alias", "detach", "lift_fresh_copy"}
"""Older models hold masks as uint8, which a spec lacks. These ops cannot overflow it, so int32 stands in."""


@dataclass(frozen=True)
class Call:
    g: GraphBuilder
    node: fx.Node

    @property
    def dtype(self) -> DType:
        """That of the result, or of the first one."""
        fake = self.node.meta["val"]
        dtype = (fake[0] if isinstance(fake, tuple | list) else fake).dtype
        dtype = dtype.to_real()  # that of each part of a complex number
        return I32 if dtype == torch.uint8 and self._only_moves_bytes() else dtype_named(dtype)

    def _only_moves_bytes(self) -> bool:
        if (name := name_of(self.node.target)) == "_to_copy":
            return self.node.all_input_nodes[0].meta["val"].dtype in (torch.bool, torch.uint8)
        return name in _MOVE_BYTES

    def tensor(self, operand: Any, dtype: DType | None = None) -> Value:
        """A tensor, a number or a size, in that dtype or else the result's."""
        dtype = dtype or self.dtype
        if isinstance(operand, Value):
            return self.g.cast(operand, dtype)
        if isinstance(operand, int | float) and dtype.is_float:
            dtype.round(operand)  # refuses what would overflow
        return self.g.constant(operand, dtype)

    def position(self, bound: Any) -> Any:
        """A bound of a slice or a range. It is a tensor if it was taken from one."""
        return offsets.positions_in(self.g, bound, "a bound")[0] if isinstance(bound, Value) else bound

    def from_the_front(self, index: Size, size: Size) -> Size:
        """An index such as `1 - n` counts from the end, if it did when the model was traced."""
        return index + size if isinstance(index, Dim) and dims.substitute(index, self.g.dims) < 0 else index


def name_of(target: Any) -> str:
    """`add` for every overload of aten.add, and `py.add` for Python's own, which the program uses on sizes."""
    if not hasattr(target, "namespace"):
        return f"py.{getattr(target, '__name__', target)}"
    name = str(getattr(target, "overloadpacket", target).__name__)
    return name if target.namespace == "aten" else f"{target.namespace}.{name}"


def only(condition: object, what: str) -> None:
    if not condition:
        raise GraphcError(f"{what} is not implemented")


def fixed_sizes(sizes: Sequence[Any], what: str) -> tuple[int, ...]:
    only(not any(isinstance(size, Dim | Value) for size in sizes), f"{what} that depends on a free dim")
    return tuple(sizes)
