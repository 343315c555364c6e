"""The ops of a rank's graph: ATB's collectives on the model's process group, and tables that depend on the rank."""

from __future__ import annotations

from .... import dims, ops
from ....builder import Builder, rewrite
from ....dtypes import BOOL, I8, I32, I64
from ....ir import Graph, Node, TensorType, Value
from ....parallel.ops import AllGather, AllReduce, LinearAllReduce, OwnSlice, Places
from ....passes.fuse import Flow
from ..lowering import FLOAT, HALF, Lowering, Rule
from ..ops import AtRunTime, Params
from .movement import take

_GROUP = {"processGroup": AtRunTime.PROCESS_GROUP}


def fuse_linear_all_reduce(graph: Graph) -> Graph:
    """A product with a matrix and the sum over the ranks become one LinearParallel."""
    if graph.ranks == 1:
        return graph
    flow = Flow(graph)

    def fuse(b: Builder, node: Node) -> Value | None:
        source = isinstance(node.op, AllReduce) and flow.feeder(node, node.inputs[0], (ops.Linear, ops.Matmul))
        if source and source.inputs[1].rank == 2:
            return b(LinearAllReduce(transposed=isinstance(source.op, ops.Linear)), *source.inputs)
        return None

    return rewrite(graph, fuse)


def lower_linear_all_reduce(b: Lowering, op: LinearAllReduce, x: Value, weight: Value) -> Value:
    b.need("matrix product", x, HALF)
    result = op.infer(x.type, weight.type)
    rows = b.reshape(x, dims.product(x.shape[:-1]), x.shape[-1])
    params: Params = {"transWeight": op.transposed, "backend": "hccl", **_GROUP}
    y = b.kernel("LinearParallel", params, [rows, weight], rows.type.with_axis(-1, result.shape[-1]))
    return b.reshape(y, *result.shape)


def lower_all_reduce(b: Lowering, op: AllReduce, x: Value) -> Value:
    b.need("all-reduce", x, (*FLOAT, I8, I32, I64))
    return b.kernel("AllReduce", {"allReduceType": "sum", **_GROUP}, [x], x.type)


def lower_all_gather(b: Lowering, op: AllGather, x: Value) -> Value:
    """AllGather stacks the slices along a new first axis, from where they are moved into their places."""
    b.need("all-gather", x, (*FLOAT, I8, BOOL, I32, I64))
    before, size, after = dims.product(x.shape[: op.axis]), x.shape[op.axis], dims.product(x.shape[op.axis + 1 :])
    own = b.reshape(x, before, size * after)
    stacked = b.kernel("AllGather", _GROUP, [own], own.type.with_shape(op.ranks, *own.shape))
    whole = b.reshape(b.transpose(stacked, 1, 0, 2), *op.infer(x.type).shape)
    if len(op.parts) == 1:
        return whole
    size *= op.ranks
    order = b.host("order", "joined_order", TensorType(I32, (size,)), size=size, parts=op.parts)
    return take(b, whole, order, op.axis, "all-gather of fused parts")


def lower_own_slice(b: Lowering, op: OwnSlice, x: Value) -> Value:
    result = op.infer(x.type)
    if b.is_stored(x):
        return b.host("own", "own_slice", result, x, axis=op.axis, parts=op.parts)
    table = TensorType(I32, (result.shape[op.axis],))
    own = b.host("own", "own_positions", table, size=x.shape[op.axis], parts=op.parts)
    return take(b, x, own, op.axis, "slice for a rank")


RULES: dict[type[ops.Op], Rule] = {
    AllReduce: lower_all_reduce,
    LinearAllReduce: lower_linear_all_reduce,
    AllGather: lower_all_gather,
    OwnSlice: lower_own_slice,
    Places: lambda b, op: b.host("places", "own_places", op.infer(), parts=op.parts),
}
