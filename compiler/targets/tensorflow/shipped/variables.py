"""Turns the state of a traced graph into resource variables."""

from collections import defaultdict
from collections.abc import Container, Mapping

from builder import RESERVED, Traced
from quiet import tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

UPDATED = f"{RESERVED}updated"
"""The node that is done once every state tensor has its new value."""


def handle_of(node: str) -> str:
    """The placeholder that stands for the variable of a state tensor."""
    return f"{RESERVED}handles/{node}"


def bind(traced: Traced, by_rows: bool) -> None:
    """With `by_rows`, a paged cache is read and written where it lies, so a call costs the same whatever its size."""
    graph = traced.graph_def
    nodes = {node.name: node for node in graph.node}
    readers = defaultdict(list)
    for node in graph.node:
        for source in node.input:
            readers[source].append(node)
    writes = []
    for name, first in traced.state.items():
        handle, dtype = handle_of(first), nodes[first].attr["dtype"].type
        graph.node.add(name=handle, op="Placeholder").attr["dtype"].type = tf.resource.as_datatype_enum
        _become(nodes[first], "ReadVariableOp", [handle], dtype=dtype)
        if (last := traced.updates.get(name)) is None:
            continue
        if by_rows and (steps := _row_steps(first, last, readers, traced.outputs.values())):
            _work_in_place(steps, handle, dtype)
            _become(nodes[last], "NoOp", [f"^{steps[-1].name}"])
        else:
            _become(nodes[last], "AssignVariableOp", [handle, nodes[last].input[0], f"^{first}"], dtype=dtype)
        writes.append(f"^{last}")
    graph.node.add(name=UPDATED, op="NoOp", input=writes)


def _row_steps(version: str, last: str, readers: Mapping[str, list[NodeDef]], outputs: Container[str]) -> list[NodeDef]:
    """The gathers and scatters that lead from the first version to the last, if nothing else reads any version."""
    steps = []
    while readers[version] and version not in outputs:
        *gathers, writer = readers[version]
        if any(node.op != "GatherNd" for node in gathers):
            break
        steps += gathers
        if writer.name == last:
            return steps
        if writer.op != "TensorScatterUpdate" or writer.input[0] != version:
            break
        steps.append(writer)
        version = writer.name
    return []


def _work_in_place(steps: list[NodeDef], handle: str, dtype: int) -> None:
    for index, node in enumerate(steps):
        inputs = [handle, *node.input[1:], *(f"^{before.name}" for before in steps[:index][-1:])]
        op, key = ("ResourceGatherNd", "dtype") if node.op == "GatherNd" else ("ResourceScatterNdUpdate", "T")
        _become(node, op, inputs, Tindices=node.attr["Tindices"].type, **{key: dtype})


def _become(node: NodeDef, op: str, inputs: list[str], **types: int) -> None:
    node.op, node.input[:] = op, inputs
    node.ClearField("attr")
    for key, value in types.items():
        node.attr[key].type = value
