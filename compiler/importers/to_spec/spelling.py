"""Spells types, numbers and attributes as briefly as a spec can read them back."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ... import dims
from ...dims import Dim
from ...dtypes import F64, DType
from ...errors import GraphcError
from ...ir import Node, TensorType
from ...ops import Op, Slice
from .precision import WideType, is_wide

_PAIRS = ("stride", "padding", "dilation", "kernel", "output_padding")


class Speller:
    def __init__(self, default: DType, dim_names: Mapping[str, str]) -> None:
        self._default, self._dim_names = default, dim_names

    def declaration(self, type: TensorType, **more: Any) -> Any:
        shape = self.plain(type.shape, type.dtype)
        dtype = "wide" if isinstance(type, WideType) else self.plain(type.dtype, type.dtype)
        more = ({} if dtype == "default" else {"dtype": dtype}) | more
        return {"shape": shape, **more} if more else shape

    def attributes(self, node: Node) -> dict[str, Any]:
        """Those that differ from what the op would take without them."""
        op, types = node.op, node.input_types
        if isinstance(op, Slice):
            op = op.replace(resolved=False, stop=None if op.stop == -1 else op.stop)
        kept = {}
        for name, field in type(op).model_fields.items():
            given = getattr(op, name)
            if given is self._default and is_wide(node.outputs[0]):
                kept[name] = "wide"
                continue
            if name in op.internal or (field.default == "default" and given is self._default):
                continue
            if not field.is_required() and field.default != "default":
                shorter = op.replace(**{name: field.default})
                if _same_op(shorter, op, types):
                    op = shorter
                    continue
            if name in _PAIRS and isinstance(given, tuple) and len(given) == 2 and given[0] == given[1]:
                given = given[0]
            result = node.outputs[0].dtype
            kept[name] = self.number(given, result, node) if name == "value" else self.plain(given, result)
        return kept

    def number(self, value: Any, dtype: DType, node: Node) -> Any:
        """An operand or a fill of the node, or nested tuples of them. The ends of the default dtype follow it."""
        if isinstance(value, tuple):
            return [self.number(item, dtype, node) for item in value]
        follows = dtype is self._default and not any(map(is_wide, (*node.inputs, *node.outputs)))
        if follows and abs(value) == dtype.largest:
            return "lowest" if value < 0 else "-lowest"
        return self.plain(value, dtype)

    def plain(self, value: Any, dtype: DType) -> Any:
        if isinstance(value, tuple):
            return [self.plain(item, dtype) for item in value]
        if isinstance(value, Dim):
            return dims.render(value, self._dim_names.__getitem__)
        if isinstance(value, DType):
            return "default" if value is self._default else value.value
        if isinstance(value, float):
            if math.isinf(value):
                return str(value)
            return value if dtype is F64 else shortest(value)
        return value


def shortest(number: float) -> float:
    """A float32 as its author wrote it: 0.001, and not 0.0010000000474974513."""
    with np.errstate(over="ignore"):
        return float(str(np.float32(number))) if float(np.float32(number)) == number else number


def _same_op(shorter: Op, op: Op, types: tuple[TensorType, ...]) -> bool:
    try:
        ours, theirs = dict(shorter.typed(types)[0]), dict(op.typed(types)[0])
    except GraphcError:
        return False
    close = 0 if types and types[0].dtype is F64 else 2**-22
    return all(
        value == theirs[name] or (isinstance(value, float) and math.isclose(value, theirs[name], rel_tol=close))
        for name, value in ours.items()
    )
