"""All that an emitter needs to know of a lowered graph. It is data, and is tied to no Python interface of ATB."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...ir import Graph, Value
from ..codegen.outline import Function
from .ops import Host, Kernel
from .partition import partition
from .wiring import wire


@dataclass(frozen=True)
class Program:
    functions: Sequence[Function]
    """One for each ATB graph, callees first. There is none if the model needs no kernel."""
    single: bool
    """The last function runs as one operation, and not node by node."""
    tables: Mapping[str, tuple[Host, tuple[Value, ...]]]
    """The op and the operands of each tensor that the host makes. The results of one op follow each other."""
    fed: Sequence[str]
    """The inputs and the tables that the last function takes on each call."""
    bound: Sequence[str]
    """Those of them that ATB also reads on the host."""
    outputs: Mapping[str, Value]
    """What the last function writes, in the shapes that ATB sees."""
    results: Mapping[str, Value]
    """For each output of the spec, the value that holds its data: one of `outputs`, or else one that torch holds."""


def arrange(graph: Graph) -> Program:
    """Wire and partition a lowered graph. These are no passes: the graph between them writes state under one name."""
    wired, results = wire(graph)
    arranged, functions, single = partition(wired)
    bound = (node.inputs[p].name for node in arranged.nodes if isinstance(node.op, Kernel) for p in node.op.bound)
    return Program(
        functions=functions if arranged.nodes else (),
        single=single,
        tables={x.name: (n.op, n.inputs) for n in graph.nodes if isinstance(n.op, Host) for x in n.outputs},
        fed=tuple(arranged.inputs),
        bound=tuple(dict.fromkeys(bound)),
        outputs=arranged.outputs,
        results=results,
    )
