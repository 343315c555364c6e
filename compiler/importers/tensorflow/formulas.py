"""Finds the formulas that are one op in a spec while the graph is translated, since they decide the order of axes.

The shared patterns could not read the translated nodes, between which that order changes. So arithmetic is converted
a second time, with TensorFlow's own shapes. No output depends on that copy, and it is dropped with all dead nodes.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ... import ops
from ...ir import Node, Value
from ..recognise.formulas import Norm, activation, norms
from ..recognise.indices import uniform
from ..recognise.tidying import without_no_ops
from ..translate.builder import GraphBuilder
from .call import CONVERTERS, Call
from .graph import Graph, Port
from .movement import gathered
from .spatial import NCHW, batch_norm
from .tensors import Computed, Stored, Tensor, stored

_COPIED = {"Add", "AddV2", "Sub", "Mul", "RealDiv", "Neg", "Pow", "Square", "SquaredDifference", "Sqrt", "Rsqrt"}
_COPIED |= {"Mean", "Maximum", "Erf", "Erfc", "Tanh", "Sigmoid", "Relu6", "Less", "SelectV2"}


class Formulas:
    def __init__(self, builder: GraphBuilder, graph: Graph, tensors: Mapping[Port, Tensor]) -> None:
        self._builder, self._graph, self._tensors = builder, graph, tensors
        self._copies: dict[Port, Value] = {}
        self._ports: dict[Value, Port] = {}

    def ending_at(self, c: Call) -> Tensor | None:
        """The result of the formula whose last node this is, if there is one."""
        ports = self._graph.operands(c.node)
        if c.node.op == "GatherV2":
            return self._embedding(c, *ports)
        if c.node.op == "Reshape":
            return self._upsampled(c, *ports)
        if c.node.op not in _COPIED:
            return None
        copy = CONVERTERS[c.node.op](c, *(c.held(self._copy(port)) for port in ports))
        assert isinstance(copy, Tensor)
        self._copies[Port(c.node.name)] = value = copy.plain
        self._ports.setdefault(value, Port(c.node.name))
        node = c.g.producer(value)
        return self._fused(c, node) if node and not without_no_ops(c.g, node) else None

    def _copy(self, port: Port) -> Value:
        if port not in self._copies:
            g, x = self._builder, self._tensors[port]
            self._copies[port] = x.plain if isinstance(x, Computed) and g.is_fixed(x.value) else g.unknown(x.type)
            self._ports[self._copies[port]] = port
        return self._copies[port]

    def _tensor(self, copy: Value | None) -> Tensor | None:
        return self._tensors.get(self._ports[copy]) if copy and copy in self._ports else None

    def _fused(self, c: Call, node: Node) -> Tensor | None:
        if (found := activation(c.g, node)) and (x := self._tensor((whole := c.g.made_by(found, ops.Op)).inputs[0])):
            return c.each(whole.op, x)
        for norm in norms(c.g, node):
            learned = (norm.gain, norm.bias) if norm.axes else (norm.gain, norm.bias, norm.mean, norm.variance)
            x, parts = self._tensor(norm.x), [self._tensor(part) for part in learned]
            if x and norm.eps and all(isinstance(self._tensor(part), Stored) for part in learned if part):
                return (_trailing_norm if norm.axes else _batch_norm)(c, norm, x, *parts)
        return None

    def _embedding(self, c: Call, rows: Port, indices: Port, along: Port) -> Tensor | None:
        """Keras makes a negative index count from the end, as `gather` does."""
        if not (choice := c.g.made_by(self._copy(indices), ops.Where)) or c["batch_dims"] != 0:
            return None
        table, axis, x = self._tensors[rows], c.one(self._tensors[along], "the axis"), choice.inputs[2]
        test, moved = c.g.made_by(choice.inputs[0], ops.Less), c.g.made_by(choice.inputs[1], ops.Add)
        if not test or not moved or not (ids := self._tensor(x)) or not x is test.inputs[0] is moved.inputs[0]:
            return None
        wraps = (uniform(c.g, test.inputs[1]), uniform(c.g, moved.inputs[1])) == (0, table.shape[table.axis(axis)])
        return gathered(c, table, ids, axis) if wraps and x.type == choice.outputs[0].type else None

    def _upsampled(self, c: Call, port: Port, shape: Port) -> Tensor | None:
        """Keras repeats the rows, and then the columns."""
        steps = [self._tensors[port]]
        for kind in ("Tile", "ExpandDims", "Reshape", "Tile", "ExpandDims"):
            if (node := self._graph.made_by(port, kind)) is None:
                return None
            steps.append(self._tensors[port := self._graph.operands(node)[0]])
        tiled, apart, _, rows_tiled, rows_apart, x = steps
        if x.rank != 4 or not x.dtype.is_float:
            return None
        (n, h, w, depth), down, across = x.shape, rows_tiled.shape[2], tiled.shape[-2]
        rows = (rows_apart.shape, rows_tiled.shape) == ((n, h, 1, w, depth), (n, h, down, w, depth))
        columns = (apart.shape, tiled.shape) == ((n, h * down, w, 1, depth), (n, h * down, w, across, depth))
        if not rows or not columns or c.sizes(self._tensors[shape], "the shape") != [n, h * down, w * across, depth]:
            return None
        return c.held(c.g(ops.Resize(size=(h * down, w * across), mode="nearest"), x.laid(NCHW)), NCHW)


def _batch_norm(c: Call, norm: Norm, x: Tensor, *parts: Tensor | None) -> Tensor | None:
    gain, bias, mean, variance = parts
    if not mean or not isinstance(variance, Stored) or isinstance(x, Stored):
        return None
    shape = variance.with_rank(x.rank).shape
    axis, *others = [axis for axis, size in enumerate(shape) if size != 1] or [x.rank - 1]
    if others or axis == 0 or x.shape[axis] != shape[axis] or any(p.shape != variance.shape for p in parts if p):
        return None
    ones, zeros = (stored(c.g, np.full(shape[axis], fill, variance.array.dtype), x.dtype) for fill in (1, 0))
    return batch_norm(c, x, axis, norm.eps, gain or ones, bias or zeros, mean, variance)


def _trailing_norm(c: Call, norm: Norm, x: Tensor, gain: Tensor | None, bias: Tensor | None) -> Tensor | None:
    shape = x.sizes(norm.axes)
    if not gain or any(part.with_rank(x.rank).shape != (1,) * norm.axes[0] + shape for part in (gain, bias or gain)):
        return None
    roles = ((gain, "weight"), (bias, "bias"))
    parts = [part.reshaped(*shape).laid(range(len(shape)), role) for part, role in roles if part]
    return c.held(c.g(norm.op, x.plain, *parts))
