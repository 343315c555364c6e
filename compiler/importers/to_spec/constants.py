"""Gives each constant a form that a spec can hold: a number in `in`, a `constant` node, or a stored tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...dtypes import BOOL, DType
from ...errors import UnsupportedError
from ...ir import Node, Value, literal
from ...ops import Constant, Expand, Where
from ...ops.contract.tensors import Array
from ..recognise.indices import concrete, uniform
from ..translate.builder import SMALL, GraphBuilder

_FEW_NODES = 3
"""A larger constant is computed in the spec if it takes no more nodes than this, and else stored."""
_MOST_STORED, _MOST_LISTED = 1 << 22, 1 << 12


def spelled_out(old: GraphBuilder, default: DType, *, may_store: bool = True) -> GraphBuilder:
    """A spec that reads a checkpoint as it is can store no tensor of its own."""
    builder = old.emptied()
    new: dict[str, Value] = {}

    def written(value: Value, as_number: bool) -> Value:
        if as_number and value.is_literal and not math.isnan(value.data):
            return value
        if not may_store and value.name not in new:
            new[value.name] = _listed(builder, value) if value.is_constant else value
        if value.name not in new:
            array = concrete(old, value)
            small = array is not None and array.size <= _MOST_STORED
            worth_it = value.is_constant or (small and _cost(old, value) > _FEW_NODES)
            new[value.name] = _form(builder, value, np.asarray(array), uniform(old, value)) if worth_it else value
        return new[value.name]

    for node in old.live_nodes():
        builder.path = node.name
        as_numbers = _numbers_allowed(node, default)
        builder.add(replace(node, inputs=tuple(map(written, node.inputs, as_numbers))))
    builder.path = ""
    builder.outputs = {name: written(value, False) for name, value in old.outputs.items()}
    return builder


def _numbers_allowed(node: Node, default: DType) -> Sequence[bool]:
    """A number takes the dtype of the first operand that is a tensor, and with none the default."""
    skipped = 1 if node.op.name == "where" else 0  # its condition
    typed = [value for value in node.inputs[skipped:] if not value.is_literal]
    allowed = [False] * skipped + [node.op.takes_numbers] * (len(node.inputs) - skipped)
    if node.inputs and not typed and node.inputs[skipped].dtype is not default:
        allowed[skipped] = False
    return allowed


def _cost(builder: GraphBuilder, value: Value, most: int = _FEW_NODES + 1) -> int:
    node = builder.producer(value)
    return 0 if node is None or not most else 1 + sum(_cost(builder, operand, most - 1) for operand in node.inputs)


def _listed(builder: GraphBuilder, value: Value) -> Value:
    array, label = np.asarray(value.data), builder.labels.get(value.name, "")
    if (number := uniform(builder, value)) is not None and not math.isnan(number):
        return _form(builder, value, array, number)
    if array.size > _MOST_LISTED or (value.dtype.is_float and np.isnan(array).any()):
        table = f"the table {label}" if label else f"a table in {builder.path}"
        raise UnsupportedError(f"{table} is not in the checkpoint, and a spec cannot list its {array.size:,} numbers")
    listed = builder.unfolded(Constant(value=array.tolist(), dtype=value.dtype))
    builder.labels |= {listed.name: label} if label else {}
    return listed


def _form(builder: GraphBuilder, value: Value, array: Array, number: float | None) -> Value:
    if number is not None and not math.isnan(number) and array.size > SMALL:
        return builder.unfolded(Expand(shape=value.shape), builder.unfolded(Constant(value=number, dtype=value.dtype)))
    if array.size <= SMALL and not (value.dtype.is_float and np.isnan(array).any()):
        return builder.unfolded(Constant(value=array.tolist(), dtype=value.dtype))
    if value.dtype.is_float and (filled := array == value.dtype.lowest).any():  # a stored one could not follow --dtype
        rest = np.where(filled, 0, array)
        other = (
            _form(builder, value, rest, None) if rest.any() else builder.unfolded(Constant(value=0, dtype=value.dtype))
        )
        return builder.unfolded(
            Where(), builder.weight("", filled, BOOL), literal(value.dtype.lowest, value.dtype), other
        )
    return builder.weight(builder.labels.get(value.name, ""), array, value.dtype)
