"""Writes the graph that every rank runs, and describes it in the manifest."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .. import ops
from ..builder import Builder
from ..dims import Size
from ..ir import Declaration, DividedWork, Graph, Node, Sharding, TensorType, Value
from ..manifest import weighted_parts
from ..ops.contract.division import Division
from ..passes.expose import rows_name
from .ops import AllGather, AllReduce, OwnSlice, Places
from .plan import Plan


def rank_graph(graph: Graph, plan: Plan) -> Graph:
    """Each tensor keeps its name. One that is gathered has it as a whole, and the outputs are all whole."""
    return _Writer(graph, plan).run()


def with_shardings(signature: dict[str, Any], graph: Graph, plan: Plan) -> dict[str, Any]:
    """The signature stays that of the whole model. `shard` marks the tensors that a rank has a slice of."""
    whole = plan.gathered - {value.name for value in graph.computed() if value.state}
    sliced = {name: sharding for name, sharding in plan.shardings.items() if name not in whole}
    for name, sharding in plan.shardings.items():
        if rows_name(name) in signature["outputs"]:
            sliced[rows_name(name)] = sharding._replace(axis=sharding.axis - 1)
    for section, shardings in (("weights", plan.shardings), ("state", plan.shardings), ("outputs", sliced)):
        for name, entry in signature[section].items():
            if name in shardings and (section != "outputs" or name not in graph.outputs):
                entry["shard"] = shardings[name].entry()
    for name, entry in signature["weights"].items():
        if (weight := graph.weights[name]).sources:
            entry |= {"from": list(weight.sources), "transpose": weight.transpose}
            entry |= {"stack": True} if weight.stack else {}
    return signature | {"ranks": graph.ranks}


def _own_division(work: DividedWork) -> Division:
    """The division, with its counts and its positions as they are in a slice of the first sharded operand."""
    if not (division := work.division).units and not division.edges:
        return division
    first = next(sharding for sharding in work.operands if sharding)
    whole, held = (itertools.accumulate(x, initial=0) for x in (first.parts, weighted_parts(first.parts, first.copies)))
    places: dict[Size, int] = {edge: total // work.ranks for edge, total in zip(whole, held, strict=True)}
    units = {unit: first.own(count, work.ranks) for unit, count in division.units.items()}
    edges = [places.get(edge, first.own(edge, work.ranks)) for edge in division.edges]
    return replace(division, units=units, edges=edges)


class _Writer:
    def __init__(self, graph: Graph, plan: Plan) -> None:
        self.graph, self.plan, self.ranks = graph, plan, graph.ranks
        self.taken = graph.tensor_names()
        self.slices: dict[str, Value] = {}
        self.wholes: dict[str, Value] = {}

    def run(self) -> Graph:
        graph = self.graph
        weights, state = ({n: self._declare(d) for n, d in part.items()} for part in (graph.weights, graph.state))
        nodes: list[Node] = []
        for name, declaration in graph.declarations().items():
            near = Node(name, ops.Identity(), (), (), span=declaration.span)
            if name in graph.inputs and name in self.plan.shardings:  # what a part of a model borrows comes whole
                b = Builder(near, self.taken)
                self.slices[name] = self._operand(b, declaration.value, self.plan.shardings[name])
                nodes += b.nodes
            elif name in self.plan.gathered:
                nodes += self._gather(near, declaration.value)
        for node in graph.nodes:
            nodes += self._divided(node, work) if (work := self.plan.work.get(node)) else [node]
        outputs = {name: self.wholes.get(value.name, value) for name, value in graph.outputs.items()}
        updates = {name: self.slices.get(value.name, value) for name, value in graph.updates.items()}
        return replace(graph, weights=weights, state=state, nodes=tuple(nodes), outputs=outputs, updates=updates)

    def _sliced(self, value: Value) -> TensorType:
        sharding, shape = self.plan.shardings[value.name], list(value.shape)
        shape[sharding.axis] = sharding.own(shape[sharding.axis], self.ranks)
        return TensorType(value.dtype, tuple(shape))

    def _declare(self, declaration: Declaration) -> Declaration:
        if (value := declaration.value).name not in self.plan.shardings:
            return declaration
        self.slices[value.name] = Value(value.name, self._sliced(value), value.state)
        return replace(declaration, value=self.slices[value.name])

    def _gather(self, near: Node, value: Value) -> Iterator[Node]:
        own, sharding = self.slices[value.name], self.plan.shardings[value.name]
        name = Builder(near, self.taken).fresh_name("whole") if own.name == value.name else value.name
        whole = self.wholes[value.name] = Value(name, value.type) if own.name == value.name else value
        yield replace(near, op=AllGather(**sharding._asdict(), ranks=self.ranks), inputs=(own,), outputs=(whole,))

    def _operand(self, b: Builder, x: Value, wanted: Sharding | None) -> Value:
        if wanted is None:
            return x
        if x.name in self.slices and self.plan.shardings[x.name].axis == wanted.axis:
            return self.slices[x.name]
        return b(OwnSlice(**wanted._asdict(), ranks=self.ranks), x)

    def _divided(self, node: Node, work: DividedWork) -> list[Node]:
        b, op = Builder(node, self.taken), node.op
        operands = tuple(self._operand(b, x, wanted) for x, wanted in zip(node.inputs, work.operands, strict=True))
        if work.summed:
            b.finish(self._summed(b, op, operands, work))
            return b.nodes
        for value in node.outputs:
            if value.name in self.plan.shardings:
                name = b.fresh_name("slice") if value.name in self.plan.gathered and not value.state else value.name
                self.slices[value.name] = Value(name, self._sliced(value), value.state)
        outputs = tuple(self.slices.get(value.name, value) for value in node.outputs)
        own = op.on_one_rank(_own_division(work), [value.type for value in outputs])
        b.add(Node(node.name, own, operands, outputs, node.scope, node.span))
        return b.nodes + [made for y in node.outputs if y.name in self.plan.gathered for made in self._gather(node, y)]

    def _summed(self, b: Builder, op: ops.Op, operands: tuple[Value, ...], work: DividedWork) -> Value:
        if (
            product := op.as_product(*(x.type for x in operands))
        ) is None:  # a lookup: the ranks without the row give 0
            (table, indices), sharding = operands, work.operands[0]
            assert sharding is not None
            places = b(ops.Gather(), b(Places(parts=sharding.parts, ranks=self.ranks)), indices)
            elsewhere = b.reshape(b(ops.Less(), places, 0), *places.shape, *[1] * (table.rank - sharding.axis - 1))
            return b(AllReduce(), b(ops.Where(), elsewhere, 0, b(op, table, places)))
        if product.bias_by_row:  # every rank adds its share of the bias inside the product
            shares = (b(ops.Div(), bias, self.ranks) for bias in operands[product.bias_operand :])
            return b(AllReduce(), b(op, *operands[: product.bias_operand], *shares))
        total = b(AllReduce(), b(op, *operands[: product.bias_operand]))
        for bias in operands[product.bias_operand :]:
            if product.bias_scale is not None:
                wide = total.dtype.wide
                bias = b.cast(b(ops.Mul(), b.cast(bias, wide), b.cast(operands[product.bias_scale], wide)), total.dtype)
            trailing = total.rank - 1 - product.bias_axis % total.rank
            total = b(ops.Add(), total, b.reshape(bias, *bias.shape, *[1] * trailing))
        return total
