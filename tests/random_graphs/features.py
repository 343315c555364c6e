"""What a case exercises, read off the loaded graph and not off the generator."""

import keyword
import re
import unicodedata
from collections import defaultdict

from graphc.compiler.dtypes import DType
from graphc.compiler.passes import drop_dead_nodes

FEATURES = (
    *(dtype.value for dtype in DType),
    *("free dim", "two free dims", "scalar", "size of 1", "size off the tiles"),
    *("call", "nested call", "repeat", "state written", "state written in a call", "tied weights"),
    *("output that is an input", "output that is read", "output given twice", "operand given twice"),
    *("unused tensor", "dead node", "keyword name", "non-ASCII name", "names alike"),
)
LARGE = ("over 256 nodes", "call of over 64 nodes", "call that reads over 64 tensors", "repeat of over 8 rounds")
"""Only the graphs for ATB have these. A node becomes about four of ATB's."""


def ops_of(graph):
    """Those that a result depends on."""
    return sorted({node.op.name for node in drop_dead_nodes(graph).nodes})


def _read_from_outside(nodes):
    read = {value.name for node in nodes for value in node.inputs if not value.is_literal}
    return read - {value.name for node in nodes for value in node.outputs}


def features_of(graph):
    nodes = drop_dead_nodes(graph).nodes
    values = [value for node in nodes for value in (*node.inputs, *node.outputs) if not value.is_literal]
    read = {value.name for node in nodes for value in node.inputs}
    sizes = {size for value in values for size in value.shape if isinstance(size, int)}
    names = {*graph.declarations(), *(value.name for value in values)}
    calls = defaultdict(list)
    for node in nodes:
        for frame in node.scope:
            calls[frame].append(node)
    found = {
        "over 256 nodes": len(nodes) > 256,
        "call of over 64 nodes": any(len(own) > 64 for own in calls.values()),
        "call that reads over 64 tensors": any(len(_read_from_outside(own)) > 64 for own in calls.values()),
        "repeat of over 8 rounds": any(frame.iteration == 8 for frame in calls),
        "free dim": graph.dims,
        "two free dims": len(graph.dims) > 1,
        "scalar": any(value.rank == 0 for value in values),
        "size of 1": 1 in sizes,
        "size off the tiles": any(size > 16 and size % 8 for size in sizes),
        "call": any(node.scope for node in nodes),
        "nested call": any(len(node.scope) > 1 for node in nodes),
        "repeat": any(frame.iteration for node in nodes for frame in node.scope),
        "state written": graph.updates,
        "state written in a call": any(node.scope and node.outputs[0].state for node in nodes),
        "tied weights": any(weight.tied_to for weight in graph.weights.values()),
        "output that is an input": graph.outputs.keys() & graph.inputs.keys(),
        "output that is read": graph.outputs.keys() & read,
        "output given twice": any(
            node.op.name == "identity" and {node.inputs[0].name, node.outputs[0].name} <= graph.outputs.keys()
            for node in nodes
        ),
        "operand given twice": any(len({value.name for value in node.inputs}) < len(node.inputs) for node in nodes),
        "unused tensor": graph.declarations().keys() - read - graph.outputs.keys() - graph.updates.keys(),
        "dead node": len(nodes) < len(graph.nodes),
        "keyword name": any(map(keyword.iskeyword, names)),
        "non-ASCII name": not "".join(names).isascii(),
        "names alike": len({re.sub(r"\W", "_", unicodedata.normalize("NFKC", name)) for name in names}) < len(names),
    }
    return sorted({value.dtype.value for value in values} | {name for name, holds in found.items() if holds})
