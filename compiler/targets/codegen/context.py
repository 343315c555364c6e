"""What a rule gets, on every target that writes Python expressions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ...dims import Shape, Size
from ...dtypes import DType
from ...ir import Node
from ...ops.transformer.attending import Attending
from .python import Namer, call, number


@dataclass(frozen=True)
class Context:
    """A rule's first argument. The op and an expression for each operand follow."""

    node: Node
    names: Namer
    settings: Mapping[str, Any]
    helpers: set[str]
    """The shipped functions that the file must define or import."""

    @property
    def dtype(self) -> DType:
        """That of the first operand."""
        return self.node.inputs[0].dtype

    def helper(self, name: str, *arguments: object, **options: object) -> str:
        self.helpers.add(name)
        return call(name, *arguments, **options)

    def size(self, size: Size | float) -> str:
        """Some attributes, such as the start of an arange, are either a size or a float."""
        return number(size) if isinstance(size, float) else self.names.size(size)

    def shape(self, shape: Shape) -> str:
        return self.names.shape(shape)


Rule = Callable[..., str]


def direct(function: str) -> Rule:
    """The rule for an op that is one call on its operands."""
    return lambda c, op, *operands: call(function, *operands)


def attention_options(op: Attending) -> dict[str, object]:
    """The keyword arguments of a shipped attention function. One that is None is left out of the call."""
    causal = getattr(op, "causal", False) or None
    return {"scale": op.factor, "causal": causal, "window": op.key_window, "softcap": op.score_cap}
