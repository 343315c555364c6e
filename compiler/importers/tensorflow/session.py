"""Asks TensorFlow itself: for the type of a tensor, and for what the graph computes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ...dtypes import DType
from ...errors import GraphcError
from .graph import Graph, Port, library


def _imported(graph: Graph, wanted: Iterable[Port], fed: Mapping[Port, DType]) -> tuple[Any, dict[Port, str]]:
    """Only what leads to `wanted`, since what is cut off may hold ops that this TensorFlow lacks."""
    tf = library()
    part = tf.compat.v1.GraphDef(versions=graph.graph_def.versions, library=graph.graph_def.library)
    names = {port: f"graphc_fed_{index}" for index, port in enumerate(fed)}
    for port, name in names.items():
        part.node.add(name=name, op="Placeholder").attr["dtype"].type = tf.as_dtype(fed[port].value).as_datatype_enum
    pending, seen = list(wanted), set()
    while pending:
        if (port := pending.pop()) not in fed and port.node not in seen:
            seen.add(port.node)
            node = part.node.add()
            node.CopyFrom(graph.outer[port.node])
            ports = [Port.parse(text) for text in node.input if not text.startswith("^")]
            pivots = [text for text in node.input if text.startswith("^") and text[1:] in graph.pivots]
            node.input[:] = [*(names.get(each, repr(each)) for each in ports), *pivots]
            node.ClearField("device")
            for hint in ("_class", "_output_shapes") if fed else ("_class",):
                if hint in node.attr:
                    del node.attr[hint]
            pending += [*ports, *(Port(text[1:]) for text in pivots)]
    with tf.Graph().as_default() as whole:
        tf.import_graph_def(part, name="")
    return whole, names


def inferred(graph: Graph, port: Port) -> tuple[int, list[int | None] | None]:
    """The number of its dtype and its shape, or 0 and None for what TensorFlow cannot tell."""
    tf = library()
    try:
        tensor = _imported(graph, [port], {})[0].get_tensor_by_name(f"{port.node}:{port.output}")
    except (ValueError, KeyError, tf.errors.OpError):
        return 0, None
    return tensor.dtype.as_datatype_enum, None if tensor.shape.rank is None else tensor.shape.as_list()


def run(
    graph: Graph, inputs: Mapping[Port, DType], outputs: Sequence[Port], given: Mapping[str, Any]
) -> dict[str, Any]:
    tf = library()
    try:
        whole, names = _imported(graph, outputs, inputs)
        feeds = {f"{names[port]}:0": _array(given[repr(port)]) for port in inputs}
        fetches = {repr(p): f"{names[p]}:0" if p in names else f"{p.node}:{p.output}" for p in outputs}
        # On the CPU, where float32 is not TF32.
        with tf.compat.v1.Session(graph=whole, config=tf.compat.v1.ConfigProto(device_count={"GPU": 0})) as session:
            results = session.run(fetches, feeds)
    except (ValueError, tf.errors.OpError) as error:
        raise GraphcError(f"TensorFlow cannot run the graph: {getattr(error, 'message', error)}") from None
    return {
        name: x.astype(np.float32) if x.dtype == tf.bfloat16.as_numpy_dtype else np.asarray(x)
        for name, x in results.items()
    }


def _array(tensor: Any) -> Any:
    return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()
