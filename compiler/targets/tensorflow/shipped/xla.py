"""Moves the nodes of a GraphDef into one function, which XLA must compile whole or fail."""

from collections.abc import Iterable

from builder import RESERVED, GraphDef
from quiet import tf


def compiled(graph_def: GraphDef, outputs: Iterable[str], targets: Iterable[str]) -> GraphDef:
    """A GraphDef with the same placeholders. `outputs` and `targets` name nodes, which are there again too."""
    leaves = [node for node in graph_def.node if node.op == "Placeholder"]
    inner = [node for node in graph_def.node if node.op != "Placeholder"]
    body = type(graph_def)(node=inner, versions=graph_def.versions)
    read = {source for node in body.node for source in node.input}
    arguments = [node for node in leaves if node.name in read]
    outputs = [name for name in outputs if all(name != node.name for node in leaves)]

    def model(*tensors: tf.Tensor) -> object:
        bound = {f"{node.name}:0": tensor for node, tensor in zip(arguments, tensors, strict=True)}
        return tf.import_graph_def(body, bound, [f"{name}:0" for name in outputs], name="")

    with tf.Graph().as_default() as graph:
        stand_ins = [tf.compat.v1.placeholder(tf.as_dtype(node.attr["dtype"].type)) for node in arguments]
        results = tf.function(model, jit_compile=True, autograph=False)(*stand_ins) or []
    result = graph.as_graph_def()
    call = graph.get_operations()[-1].node_def
    call.name, call.input[:] = f"{RESERVED}xla", [node.name for node in arguments]
    del result.node[:]
    result.node.extend([*leaves, call])
    for index, (name, tensor) in enumerate(zip(outputs, results, strict=True)):
        node = result.node.add(name=name, op="Identity", input=[f"{call.name}:{index}"])
        node.attr["T"].type = tensor.dtype.as_datatype_enum
    for name in targets:
        result.node.add(name=name, op="NoOp", input=[f"^{call.name}"])
    return result
