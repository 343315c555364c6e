"""Runs convolutions and pools channels-last, which is all that TensorFlow's CPU kernels take.

Each image that they write has a *twin* in NHWC. An op that works in any layout reads the twins and writes another, and
the spec's NCHW tensor is a transpose of its twin, which is dead unless something needs that layout.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ... import ops
from ...builder import Builder, Values, rewrite
from ...dims import Dim
from ...ir import Graph, Node, TensorType, Value
from ...ops.elementwise.arithmetic import Binary
from ...ops.elementwise.unary import Unary
from ...ops.internal import MatmulAdd
from ...ops.reductions import Reduction
from ...ops.spatial.windows import Pool2d

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
TO_HWIO = (2, 3, 1, 0)

_ELEMENTWISE = (Binary, Unary, ops.Where, ops.Clip, ops.Cast, ops.Identity)
_ALONG_AN_AXIS = (ops.Concat, ops.Split, ops.Slice, ops.Softmax, ops.LogSoftmax)


def channels_last(graph: Graph) -> Graph:
    """After this pass, `conv2d`, `resize` and the pools take and give NHWC, and a filter is `[kh, kw, in, out]`."""
    if not any(isinstance(node.op, ops.Conv2d | Pool2d | ops.Resize) for node in graph.nodes):
        return graph
    return rewrite(graph, _Layout(graph).convert)


class _Layout:
    def __init__(self, graph: Graph) -> None:
        self.weights = graph.weights
        self.twins: dict[str, Value] = {}
        self.converted: dict[str, Value] = {}
        """Twins of tensors that are computed as NCHW. They are no reason for a reader to work in NHWC."""
        self.flattened: dict[str, Value] = {}
        """The twin of the image that each `[N, C * H * W]` was made from."""

    def convert(self, b: Builder, node: Node) -> Values | None:
        op, inputs = node.op, node.inputs
        if isinstance(op, ops.Conv2d):
            return self._write(b, op, self._twin(b, inputs[0]), b.transpose(inputs[1], *TO_HWIO), *inputs[2:])
        if isinstance(op, Pool2d | ops.Resize):
            return self._write(b, op, self._twin(b, inputs[0]))
        if isinstance(op, ops.Transpose) and op.perm == TO_NCHW and inputs[0].name not in self.twins:
            self.twins[node.outputs[0].name] = inputs[0]
        if isinstance(op, ops.Linear | ops.Matmul | MatmulAdd) and inputs[0].name in self.flattened:
            return self._dense(b, op, *inputs)
        return self._follow(b, op, inputs) if any(value.name in self.twins for value in inputs) else None

    def _follow(self, b: Builder, op: ops.Op, inputs: Sequence[Value]) -> Values | None:
        x, result = inputs[0], b.node.outputs[0]
        if isinstance(op, _ELEMENTWISE) and result.rank == 4:
            return self._write(b, op, *(self._twin(b, value) for value in inputs))
        if isinstance(op, _ALONG_AN_AXIS):
            return self._write(b, op.replace(axis=TO_NCHW[op.axis]), *(self._twin(b, value) for value in inputs))
        if isinstance(op, ops.Pad):
            return self._write(b, op.replace(pads=tuple(op.pads[axis] for axis in TO_NHWC)), self.twins[x.name])
        if isinstance(op, Reduction):
            moved = op.replace(axes=tuple(sorted(TO_NCHW[axis] for axis in op.reduced)))
            if op.keepdims:
                return self._write(b, moved, self.twins[x.name])
            kept = [axis for axis in TO_NHWC if axis not in op.reduced]
            return b.transpose(b(moved, self.twins[x.name]), *map(kept.index, sorted(kept)))
        if isinstance(op, ops.Argmax) and op.axis == 1:
            return b(op.replace(axis=3), self.twins[x.name])
        if isinstance(op, ops.Transpose):
            return _permuted(b, self.twins[x.name], tuple(TO_NCHW[axis] for axis in op.perm))
        if isinstance(op, ops.Flatten | ops.Reshape) and result.rank == 2 and result.shape[0] == x.shape[0]:
            self.flattened[result.name] = self.twins[x.name]
        return None

    def _dense(self, b: Builder, op: ops.Op, x: Value, weight: Value, *bias: Value) -> Value | None:
        """The image is flattened as it lies, and the weight's rows are put in that order when it is exported."""
        image = self.flattened[x.name]
        _, height, width, channels = image.shape
        if weight.name not in self.weights or weight.rank != 2 or any(isinstance(n, Dim) for n in image.shape[1:]):
            return None
        if isinstance(op, ops.Linear):
            rows = b.transpose(b.reshape(weight, -1, channels, height, width), *TO_HWIO)
        else:
            rows = b.transpose(b.reshape(weight, channels, height, width, -1), 1, 2, 0, 3)
        product = MatmulAdd() if bias else ops.Matmul()
        return b(product, b.reshape(image, *x.shape), b.reshape(rows, x.shape[1], -1), *bias)

    def _twin(self, b: Builder, x: Value) -> Value:
        """`x` as NHWC, or as what broadcasts against that."""
        if x.name in self.twins or not x.rank:
            return self.twins.get(x.name, x)
        if x.name not in self.converted:
            self.converted[x.name] = _permuted(b, b.reshape(x, *[1] * (4 - x.rank), *x.shape), TO_NHWC)
        return self.converted[x.name]

    def _write(self, b: Builder, op: ops.Op, *operands: Value) -> list[Value]:
        types = [TensorType(old.dtype, tuple(old.shape[axis] for axis in TO_NHWC)) for old in b.node.outputs]
        twins = tuple(Value(b.fresh_name("nhwc"), type) for type in types)
        b.add(replace(b.node, op=op, inputs=operands, outputs=twins))
        self.twins.update(zip((old.name for old in b.node.outputs), twins, strict=True))
        return [_permuted(b, twin, TO_NCHW) for twin in twins]


def _permuted(b: Builder, x: Value, perm: tuple[int, ...]) -> Value:
    """A transpose that moves no element is a reshape."""
    order = [axis for axis in perm if x.shape[axis] != 1]
    if order == sorted(order):
        return b(ops.Reshape(shape=tuple(x.shape[axis] for axis in perm)), x)
    return b(ops.Transpose(perm=perm), x)
