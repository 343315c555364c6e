"""Leaves to the host the tables that ATB has no kernels for, such as the float32 angles of a rope.

A table depends on sizes, constants, integer inputs and weights, and on no float input or state. One that reads an input
or a weight must also lead to work on the device, so that no model runs on the host in ATB's name.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ... import ops
from ...dtypes import F32
from ...errors import UnsupportedError
from ...ir import Graph, Node, Value, leading_to
from ...ops.elementwise.arithmetic import Elementwise
from ...ops.indexing import Lookup
from ...ops.movement import Movement
from ...ops.reductions import Reduction
from ...parallel.ops import OwnSlice
from .interfaces import Interface
from .loading import can_run_at_load, has_torch_rule, suits_load
from .lowering import Common, Lowering
from .ops import Host
from .rules import RULES

_CHEAP = (Elementwise, Movement, Reduction, ops.Arange, ops.Constant, ops.Cumsum)
_SCALES = {ops.Quantize: slice(1, 3), ops.Dequantize: slice(1, 3), ops.Int8Attention: slice(5, 7)}
_PARTS = (ops.Identity, ops.Reshape, ops.Flatten, ops.Split, ops.Slice, OwnSlice)


def make_tables_on_host(graph: Graph, interface: Interface) -> Graph:
    """Each table that ATB refuses goes to the host, with the tables that it is made from and those made from it.

    So do the angles of a rope, the scales of quantisers and of int8 caches, and work on weights alone.
    """
    fixed = set(_from_weights_alone(graph))
    tables, used = _tables(graph, fixed)
    writers = {value.name: node for node in graph.nodes for value in node.outputs}
    moved = _rope_angles(graph, tables) | _scales(graph, tables, writers)
    for node in tables:
        if not moved.isdisjoint(_names(node.inputs)) or _is_refused(node, graph, writers, interface):
            moved.update(_names(node.outputs))
    moved |= _names(
        value for node in used if node in fixed and node.inputs and suits_load(node) for value in node.outputs
    )
    on_host = set(leading_to(tables, moved))
    each_call, nodes = set(graph.inputs), []
    for node in graph.nodes:
        if node not in on_host:
            nodes.append(node)
            continue
        varies = bool(node.op.free_dims()) or not each_call.isdisjoint(_names(node.inputs))
        each_call.update(_names(node.outputs) if varies else ())
        for place, value in enumerate(node.outputs):
            params = {"op": node.op, **({"output": place} if len(node.outputs) > 1 else {})}
            host = Host(kind="op", params=params, results=(value.type,), label=node.op.hint, each_call=varies)
            nodes.append(replace(node, op=host, outputs=(value,)))
    return replace(graph, nodes=tuple(nodes))


def _rope_angles(graph: Graph, tables: list[Node]) -> set[str]:
    """The float32 products behind a rope's tables. ATB has only a stand-in for them, which rounds twice."""
    read = _names(value for node in graph.nodes if isinstance(node.op, ops.Rope) for value in node.inputs[2:])
    products = (n for n in leading_to(tables, read) if isinstance(n.op, ops.Mul) and n.outputs[0].dtype is F32)
    return {node.outputs[0].name for node in products if not any(value.is_literal for value in node.inputs)}


def _scales(graph: Graph, tables: list[Node], writers: dict[str, Node]) -> set[str]:
    """The tables behind scales and zero points, which the host gives the kernels' form. One may be repeated."""
    known, found = _names(value for node in tables for value in node.outputs), set[str]()
    for node in graph.nodes:
        for x in node.inputs[_SCALES.get(type(node.op), slice(0))]:
            source = x
            while source.name not in known and (writer := writers.get(source.name)) and isinstance(writer.op, _PARTS):
                source = writer.inputs[0]
            found.add(source.name)
    return found & known


def _from_weights_alone(graph: Graph) -> list[Node]:
    """Work that is the same at every call, such as the slices of a weight or the product of two."""
    fixed, found = set(graph.weights), []
    for node in graph.nodes:
        if all(value.is_constant or value.name in fixed for value in node.inputs) and can_run_at_load(node):
            found.append(node)
            fixed.update(_names(node.outputs))
    return found


def _tables(graph: Graph, fixed: set[Node]) -> tuple[list[Node], list[Node]]:
    """The nodes that the host may compute, and those of them that lead to work on the device."""
    given = {*graph.weights, *(name for name, each in graph.inputs.items() if not each.type.dtype.is_float)}
    known, learned, found = set(given), set(graph.weights), []
    for node in graph.nodes:
        is_known = all(value.is_constant or value.name in known for value in node.inputs)
        is_embedding = isinstance(node.op, Lookup) and node.inputs[0].name in learned  # which is data
        if node in fixed or (is_known and not is_embedding and _suits_the_host(node)):
            found.append(node)
            known.update(_names(node.outputs))
            for group in (given, learned):
                group.update(() if group.isdisjoint(_names(node.inputs)) else _names(node.outputs))
    on_device = (node for node in graph.nodes if node.outputs[0].name not in known)
    read = {name for node in on_device for name in _names(node.inputs)}
    return leading_to(found, read | (known - given)), leading_to(found, read)


def _suits_the_host(node: Node) -> bool:
    product = node.op.as_product(*node.input_types)
    is_cheap = isinstance(node.op, _CHEAP) or (isinstance(node.op, ops.Matmul) and product and product.terms == 1)
    return bool(is_cheap) and has_torch_rule(node) and not any(value.state for value in node.outputs)


def _is_refused(node: Node, graph: Graph, writers: dict[str, Node], interface: Interface) -> bool:
    try:
        Lowering(node, set(), graph, RULES, writers, Common(interface)).add(node)
    except UnsupportedError:
        return True
    return False


def _names(values: Iterable[Value]) -> set[str]:
    return {value.name for value in values}
