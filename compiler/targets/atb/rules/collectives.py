"""The ops of a rank's graph: ATB's collectives on the model's process group, and tables that depend on the rank."""

from __future__ import annotations

from .... import dims, ops
from ....builder import Builder
from ....dtypes import BOOL, I8, I32, I64
from ....ir import Node, TensorType, Value
from ....parallel.ops import AllGather, AllReduce, LinearAllReduce, OwnSlice, Places
from ....passes.fuse import Flow, flow_pass
from ..lowering import FLOAT, HALF, Lowering, Rule, only
from ..ops import AtRunTime, Params
from .movement import take

_GROUP = {"processGroup": AtRunTime.PROCESS_GROUP}


@flow_pass
def fuse_linear_all_reduce(b: Builder, node: Node, flow: Flow) -> Value | None:
    """A product with a matrix and the sum over the ranks become one LinearParallel."""
    source = isinstance(node.op, AllReduce) and flow.feeder(node, node.inputs[0], (ops.Linear, ops.Matmul))
    if source and source.inputs[1].rank == 2:
        return b(LinearAllReduce(transposed=isinstance(source.op, ops.Linear)), *source.inputs)
    return None


def lower_linear_all_reduce(b: Lowering, op: LinearAllReduce, x: Value, weight: Value) -> Value:
    rows = b.reshape(x, dims.product(x.shape[:-1]), x.shape[-1])
    params: Params = {"transWeight": op.transposed, "backend": "hccl", **_GROUP}
    return b.kernel("LinearParallel", params, [rows, weight], op.infer(rows.type, weight.type))


def lower_all_reduce(b: Lowering, op: AllReduce, x: Value) -> Value:
    return b.kernel("AllReduce", {"allReduceType": "sum", **_GROUP}, [x], x.type)


def lower_all_gather(b: Lowering, op: AllGather, x: Value) -> Value:
    """AllGather stacks the slices along a new first axis, from where they are moved into their places."""
    before, size, after = dims.product(x.shape[: op.axis]), x.shape[op.axis], dims.product(x.shape[op.axis + 1 :])
    own = b.reshape(x, before, size * after)
    stacked = b.kernel("AllGather", _GROUP, [own], own.type.with_shape(op.ranks, *own.shape))
    size *= op.ranks
    every = b.reshape(b.transpose(stacked, 1, 0, 2), *x.type.with_axis(op.axis, size).shape)
    if len(op.parts) == 1 and not op.copies:
        return every
    table = TensorType(I32, (op.infer(x.type).shape[op.axis],))
    order = b.host("order", "joined_order", table, size=size, parts=op.parts, copies=op.copies)
    return take(b, every, order, op.axis, "all-gather of fused parts")


def lower_own_slice(b: Lowering, op: OwnSlice, x: Value) -> Value:
    result = op.infer(x.type)
    if source := b.at_load(x):
        whole = b.on_host_as(source, x.shape)
        return b.host("own", "own_slice", result, whole, axis=op.axis, parts=op.parts, copies=op.copies)
    table = TensorType(I32, (result.shape[op.axis],))
    own = b.host("own", "own_positions", table, size=x.shape[op.axis], parts=op.parts, copies=op.copies)
    return take(b, x, own, op.axis, "slice for a rank")


RULES: dict[type[ops.Op], Rule] = {
    AllReduce: only((*FLOAT, I8, I32, I64), lower_all_reduce, "all-reduce"),
    LinearAllReduce: only(HALF, lower_linear_all_reduce, "matrix product"),
    AllGather: only((*FLOAT, I8, BOOL, I32, I64), lower_all_gather, "all-gather"),
    OwnSlice: lower_own_slice,
    Places: lambda b, op: b.host("places", "own_places", op.infer(), parts=op.parts),
}
