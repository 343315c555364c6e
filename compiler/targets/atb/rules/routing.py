"""The router of a mixture of experts. Its scores are float32 until the experts are chosen.

GroupTopk is not used. It takes only half precision, and its losers become 0, which beats a negative score.
"""

from __future__ import annotations

from dataclasses import replace

from .... import dims, ops
from ....dtypes import F32, I32, I64
from ....ir import Graph, TensorType, Value
from ....ops.internal import MatmulAdd
from ....ops.transformer.routing import TINY_TOTAL
from ..lowering import FLOAT, Lowering, Rule, only
from ..sorted_rows import SortRows
from .movement import positions, take
from .ranking import from_each_row, total
from .reductions import largest

_MAX_CHOICES = 1024
"""MoeTopkSoftmax's limit."""


class RouterLinear(ops.Op):
    """A float32 product with a matrix, from which experts are chosen. The matrix is `[out, in]` if `transposed`."""

    name, operands = "router_linear", ("x", "weight", "bias?")
    transposed: bool

    def infer(self, x: TensorType, weight: TensorType, bias: TensorType | None = None) -> TensorType:
        return x.with_axis(-1, weight.shape[0 if self.transposed else 1])


class RouterSigmoid(ops.Op):
    """A float32 sigmoid in a router that is written without `route`."""

    name, operands = "router_sigmoid", ("x",)

    def infer(self, x: TensorType) -> TensorType:
        return x


_DECIDED_BY: dict[type[ops.Op], int] = {ops.Route: 0, ops.ExpertLinear: 2, SortRows: 1}
"""The operand that says which experts run."""


def find_float32_routers(graph: Graph) -> Graph:
    """Mark the last product before a choice of experts, and any sigmoid after it, if they are float32.

    ATB's float32 Linear is made for routers alone.
    """
    deciding: set[str] = set()
    nodes = list(graph.nodes)
    for place, node in reversed(list(enumerate(nodes))):
        op = node.op
        if type(op) in _DECIDED_BY:
            deciding.add(node.inputs[_DECIDED_BY[type(op)]].name)
        elif deciding.isdisjoint(value.name for value in node.outputs):
            continue
        elif not isinstance(op, ops.Linear | ops.Matmul | MatmulAdd):
            deciding.update(value.name for value in node.inputs)
            if isinstance(op, ops.Sigmoid) and node.inputs[0].dtype is F32:
                nodes[place] = replace(node, op=RouterSigmoid())
        elif node.inputs[1].dtype is F32 and node.inputs[1].rank == 2:
            nodes[place] = replace(node, op=RouterLinear(transposed=isinstance(op, ops.Linear)))
    return replace(graph, nodes=tuple(nodes))


def widened_once(b: Lowering, x: Value) -> Value:
    """`x` in float32. A weight, or a weight that the graph widens, is converted when it is loaded."""
    writer = b.writers.get(x.name)
    source = writer.inputs[0] if writer and isinstance(writer.op, ops.Cast) and x.dtype is F32 else x
    if source.dtype.is_half and b.is_stored(source):
        return b.host("wide", "cast", TensorType(F32, x.shape), source)
    return b.widen(x)


def lower_router_linear(b: Lowering, op: RouterLinear, x: Value, weight: Value, bias: Value | None = None) -> Value:
    """The float32 kernel takes two matrices, the second as `[out, in]`, and no bias."""
    weight = widened_once(b, weight)
    weight = weight if op.transposed else b.transpose(weight, 1, 0)
    rows = b.reshape(x, dims.product(x.shape[:-1]), x.shape[-1])
    y = b.kernel("Linear", {"hasBias": False}, [rows, weight], rows.type.with_axis(1, weight.shape[0]))
    return y if bias is None else b(ops.Add(), y, widened_once(b, bias))


def _sigmoid(b: Lowering, x: Value) -> Value:
    """SIGMOID has no float32. It is the softmax of min(x, 0) and min(-x, 0), which also holds for an infinite x."""
    signs = b.host("signs", "tensor", TensorType(F32, (2,)), values=(-1, 1))
    pair = b(ops.Neg(), b(ops.Relu(), b(ops.Div(), x, b.reshape(signs, 2, *[1] * x.rank))))
    return b.reshape(b.narrow(b(ops.Softmax(axis=0), pair), 0, 0, 1), *x.shape)


def _chosen(b: Lowering, op: ops.Route, merit: Value) -> Value:
    """The ids of the best experts. The kept groups are taken out and sorted, so a loser needs no mask."""
    if not op.limits_groups:
        return largest(b, merit, op.k)[1]
    tokens, experts = merit.shape
    size = experts // op.groups
    grouped = b.reshape(merit, tokens, op.groups, size)
    totals = total(b, largest(b, grouped, op.group_top)[0], op.group_top)
    winners = largest(b, b.reshape(totals, tokens, op.groups), op.kept_groups)[1]
    members = take(b, b.reshape(positions(b, 0, experts, 1, experts), op.groups, size), winners, 0)
    merits, ids = (b.reshape(x, tokens, op.kept_groups * size) for x in (from_each_row(b, grouped, winners), members))
    return from_each_row(b, ids, largest(b, merits, op.k)[1])


def lower_route(b: Lowering, op: ops.Route, logits: Value, bias: Value | None = None) -> tuple[Value, Value]:
    is_plain = op.score == "softmax" and bias is None and not op.limits_groups
    if is_plain and op.k <= _MAX_CHOICES and b.has("MoeTopkSoftmax"):
        x = b.widen(logits) if op.renormalize or op.scale != 1 else logits
        results = [TensorType(dtype, (x.shape[0], op.k)) for dtype in (x.dtype, I32, I32)]
        weights, ids, _ = b.kernels("MoeTopkSoftmax", {"topkNum": op.k}, [x], results)
    else:
        scores = b(ops.Softmax(), b.widen(logits)) if op.score == "softmax" else _sigmoid(b, b.widen(logits))
        ids = _chosen(b, op, scores if bias is None else b(ops.Add(), scores, widened_once(b, bias)))
        weights = from_each_row(b, scores, ids)
    if op.renormalize:
        weights = b(ops.Div(), weights, b(ops.Add(), total(b, weights, op.k), TINY_TOTAL))
    return b.cast(weights if op.scale == 1 else b(ops.Mul(), weights, op.scale), logits.dtype), b.cast(ids, I64)


RULES: dict[type[ops.Op], Rule] = {
    ops.Route: only(FLOAT, lower_route),
    RouterLinear: lower_router_linear,
    RouterSigmoid: lambda b, op, x: _sigmoid(b, x),
}
