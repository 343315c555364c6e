"""Recognises a rotary embedding, however the model spells it, by what it does to random numbers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch

from .... import dims, ops
from ....ir import Node, Value
from ....ops.movement import Movement
from ...translate.builder import GraphBuilder
from .editing import PROBE_TOKENS, Probe, agree, depending_on, narrowings, substituted

_Style = Literal["half", "interleaved"]


class _Rotation(NamedTuple):
    x: Value
    """As `[T, H, D]`, with its columns in the order that the style wants."""
    result: Value
    style: _Style
    tables: tuple[Value, Value]


def with_ropes(g: GraphBuilder) -> GraphBuilder:
    """Two rotations by the same tables in one module, of q and of k, become one `rope` node."""
    given = [value.name for name, value in g.inputs.items() if name != "position_ids"]
    data, finder = depending_on(g, [*given, *g.weights]), _Finder(g)
    found: dict[object, list[_Rotation]] = {}
    covered: set[Node] = set()
    for node in reversed(g.live_nodes()):
        if node not in covered and isinstance(node.op, ops.Add | ops.Concat) and node.outputs[0].name in data:
            g.path = node.name
            if match := finder.rotation(node.outputs[0], data):
                rotation, nodes = match
                covered.update(nodes)
                found.setdefault((node.name, rotation.style, rotation.tables), []).insert(0, rotation)
    replaced = {}
    for rotations in found.values():
        for pair in zip(rotations[::2], rotations[1::2], strict=False):
            q, k = sorted(pair, key=lambda rotation: -dims.concrete(rotation.x.shape[1:2], {})[0])
            g.path = g.made_by(q.result, ops.Op).name
            for old, new in zip((q, k), g.apply(ops.Rope(style=q.style), q.x, k.x, *q.tables), strict=True):
                replaced[old.result.name] = g.reshape(new, *old.result.shape)
    return substituted(g, replaced)


class _Finder:
    def __init__(self, g: GraphBuilder) -> None:
        self._g = g
        self._layouts: dict[tuple[Value, _Style], list[Value]] = {}

    def rotation(self, result: Value, data: set[str]) -> tuple[_Rotation, list[Node]] | None:
        g = self._g

        def is_linear(node: Node) -> bool:
            scales = isinstance(node.op, ops.Mul) and sum(value.name in data for value in node.inputs) == 1
            return scales or isinstance(node.op, Movement | ops.Neg | ops.Add | ops.Sub)

        for x, nodes in narrowings(g, [result], data, is_linear):
            others = (value for node in nodes for value in node.inputs if value.name not in data)
            tables = dict(self._source(value) for value in others)
            if x.type.numel == result.type.numel and tables.keys() == {"cos", "sin"}:
                return next(((each, nodes) for each in self._matches(x, result, tables["cos"], tables["sin"])), None)
        return None

    def _source(self, table: Value) -> tuple[str, Value]:
        """Whether it is a cosine or a sine, and its last form that has one row of angles for each token."""
        chain = [table]
        while (node := self._g.producer(chain[-1])) and node.inputs and not isinstance(node.op, ops.Cos | ops.Sin):
            chain.append(max(node.inputs, key=lambda value: not self._g.is_fixed(value)))
        rows = [value for value in chain if value.rank == 2 and not self._g.made_by(value, Movement)]
        return (node.op.name, rows[0]) if node and rows else ("", table)

    def _tables(self, source: Value, style: _Style) -> list[Value]:
        """The source as it is, and with its angles laid out for the style, in each way that it may hold them."""
        if (source, style) not in self._layouts:
            g, (tokens, width), path = self._g, source.shape, self._g.path
            g.path = g.made_by(source, ops.Op).name
            angles = [source, g.slice(source, 1, 0, width // 2), g.slice(source, 1, step=2)] if width != 1 else [source]
            columns = angles if style == "half" else [g.unsqueeze(each, 2) for each in angles]
            doubled = [g.reshape(g(ops.Concat(axis=-1), each, each), tokens, -1) for each in columns]
            self._layouts[source, style], g.path = [source, *doubled], path
        return self._layouts[source, style]

    def _matches(self, x: Value, result: Value, cos: Value, sin: Value) -> Iterator[_Rotation]:
        g, probe = self._g, Probe(self._g)
        probe.draw(x)
        probe.known[g.inputs["position_ids"].name] = torch.arange(PROBE_TOKENS) * 3
        for node in g.nodes:
            if node.name == "positions":  # it only checks them
                probe.known[node.outputs[0].name] = probe.known[g.inputs["position_ids"].name]
        wanted, tokens = probe(result), x.shape[0]
        sizes = dict.fromkeys(dims.concrete((x.shape[-1], dims.product(x.shape[max(x.rank - 2, 1) :])), {}))
        forms: list[tuple[_Style, bool]] = [("half", False), ("interleaved", False), ("half", True)]
        for size, (style, dealt) in ((size, form) for size in sizes for form in forms if size % 2 == 0):
            heads = g.reshape(x, tokens, -1, size)
            if dealt:  # the pairs are neighbours in x, and half a head apart in the result
                heads = g.reshape(g.swap(g.reshape(heads, tokens, -1, size // 2, 2), 2, 3), *heads.shape)
            for tables in zip(self._tables(cos, style), self._tables(sin, style), strict=False):
                width = dims.concrete(tables[0].shape[1:], {})[0]
                fits = width <= size and width % 2 == 0 and tables[0].shape == tables[1].shape
                if fits and agree(probe(g.apply(ops.Rope(style=style), heads, heads, *tables)[0]), wanted):
                    yield _Rotation(heads, result, style, tables)
