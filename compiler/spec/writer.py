"""Writes a graph back as a flat spec, with its full names."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from enum import Enum
from typing import Any

from .. import dims
from ..dims import Dim
from ..dtypes import DType
from ..ir import Declaration, Graph, Node, Value
from ..ops import Constant


def as_spec(graph: Graph, sizes: Mapping[str, int], *, free: bool) -> dict[str, Any]:
    """The dims stay free with these sample sizes, or are fixed at them."""

    def declared(declaration: Declaration) -> Any:
        type = declaration.type
        shape = _plain(type.shape if free else dims.concrete(type.shape, sizes))
        more: dict[str, Any] = {} if type.dtype is graph.dtype else {"dtype": type.dtype.value}
        more |= {} if declaration.shard is None else {"shard": declaration.shard}
        return {"shape": shape, **more} if more else shape

    used = dims.symbols(*(size for input in graph.inputs.values() for size in input.type.shape))
    spec = {
        "graphc": 1,
        "name": graph.name,
        "dtype": graph.dtype.value,
        "dims": {name: size for name, size in sizes.items() if free and name in used},
        **{
            key: {name: declared(declaration) for name, declaration in section.items()}
            for key, section in (("inputs", graph.inputs), ("weights", graph.weights), ("state", graph.state))
        },
        "nodes": [_node(each, None if free else sizes) for node in graph.nodes for each in _typed(node, graph.dtype)],
        "outputs": list(graph.outputs),
    }
    return {key: value for key, value in spec.items() if value != {}}


def _typed(node: Node, default: DType) -> list[Node]:
    """A number with no tensor beside it is read in the default dtype, so one of another becomes a constant node."""
    floats = [value for value in node.inputs if value.dtype.is_float]
    if not floats or floats[0].dtype is default or not all(value.is_literal for value in floats):
        return [node]
    number = Value(f"{node.name}.number", floats[0].type)
    constant = Node(number.name, Constant(value=floats[0].data, dtype=number.dtype), (), (number,))
    return [constant, replace(node, inputs=tuple(number if value is floats[0] else value for value in node.inputs))]


def _node(node: Node, sizes: Mapping[str, int] | None) -> dict[str, Any]:
    op = (node.op if sizes is None else node.op.at(sizes)).as_written()
    fields = type(op).model_fields
    attributes = {key: _plain(value) for key, value in op if key not in op.internal and value != fields[key].default}
    outs = [_name(value) for value in node.outputs]
    named = {} if outs[0] == node.name else {"name": node.name}
    operands = [_plain(value.data) if value.is_literal else _name(value) for value in node.inputs]
    return {"op": op.name, **named, "in": operands, "out": outs[0] if len(outs) == 1 else outs, **attributes}


def _name(value: Value) -> str:
    return value.state or value.name


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Dim | Enum) or (isinstance(value, float) and math.isinf(value)):
        return str(value)
    return value
