"""The table of ATen ops that are translated whole. torch decomposes the others into these."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import fx

from ...dims import Dim
from ...dtypes import DType
from ...errors import GraphcError
from ...ir import Value
from ..draft import Draft, dtype_named

Converter = TypeVar("Converter", bound=Callable[..., Any])
CONVERTERS: dict[str, Callable[..., Any]] = {}
"""Each takes a `Call`, and then the op's arguments with their defaults filled in, less its dtype and placement."""


@dataclass(frozen=True)
class Call:
    d: Draft
    node: fx.Node

    @property
    def dtype(self) -> DType:
        """That of the result, or of the first one."""
        fake = self.node.meta["val"]
        return dtype_named((fake[0] if isinstance(fake, tuple | list) else fake).dtype)

    def tensor(self, operand: Any, dtype: DType | None = None) -> Value:
        """A tensor, a number or a size, in that dtype or else the result's."""
        dtype = dtype or self.dtype
        if isinstance(operand, Value):
            return self.d.cast(operand, dtype)
        if isinstance(operand, float) and dtype.is_float and abs(operand) != float("inf"):
            dtype.round(operand)
        return self.d.constant(operand, dtype)


def converts(*names: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register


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
