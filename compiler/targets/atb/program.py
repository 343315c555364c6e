"""All that an emitter needs to know of a lowered graph. It is data, and is tied to no Python interface of ATB."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ...builder import Builder
from ...dims import symbol
from ...dtypes import I8
from ...ir import Declaration, Graph, TensorType, Value
from ..codegen.outline import Function
from .hooks import hidden_dims, with_witnesses
from .ops import Host, Kernel
from .partition import paddings, partition
from .wiring import wire


@dataclass(frozen=True)
class Program:
    functions: Sequence[Function]
    """One for each ATB graph, callees first. There is none if the model needs no kernel."""
    single: bool
    """The last function runs as one operation, and not node by node."""
    padding: Mapping[Function, int]
    """The number of unused inputs that a callee needs, because a graph that runs node by node calls it."""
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
    tables = {x.name: (n.op, n.inputs) for n in graph.nodes if isinstance(n.op, Host) for x in n.outputs}
    arranged, functions, single = partition(wired)
    while hidden := sorted({dim for function in functions[:-1] for dim in hidden_dims(function)}):
        names = Builder(replace(wired.nodes[0], name="size"), graph.tensor_names() | wired.tensor_names())
        witnesses = {dim: Value(names.fresh_name(dim), TensorType(I8, (symbol(dim),))) for dim in hidden}
        for x in witnesses.values():
            tables[x.name] = Host(kind="full", params={"fill": 0}, results=(x.type,), label="size", each_call=True), ()
        inputs = {**wired.inputs, **{x.name: Declaration(x) for x in witnesses.values()}}
        wired = replace(with_witnesses(wired, witnesses), inputs=inputs)
        arranged, functions, single = partition(wired)
    bound = (node.inputs[p].name for node in arranged.nodes if isinstance(node.op, Kernel) for p in node.op.bound)
    return Program(
        functions=functions if arranged.nodes else (),
        single=single,
        padding=paddings(functions[-1]),
        tables=tables,
        fed=tuple(arranged.inputs),
        bound=tuple(dict.fromkeys(bound)),
        outputs=arranged.outputs,
        results=results,
    )
