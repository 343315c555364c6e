"""Writes model.py: the graph classes, and the runner that feeds them."""

from __future__ import annotations

from collections.abc import Iterator

from ...dtypes import BOOL, I8
from ...ir import Graph, Value
from ..base import Options
from ..codegen.files import Files, constants_file, render
from ..codegen.outline import Function
from ..codegen.python import BUILTINS, Namer, class_name, dim_sources, number, quote
from .graphs import GraphClass, graph_name
from .ops import Host, Kernel, dim_source, shape_source
from .partition import partition
from .wiring import Wired, wire

_GLOBALS = ("BaseOperation", "GraphOperation", "Model", "Path", "Runner")


def emit(graph: Graph, options: Options) -> Files:
    wired = wire(graph)
    arranged, functions, single = partition(wired.graph)
    names = Namer((*_GLOBALS, *BUILTINS))
    classes: dict[Function, GraphClass] = {}
    for function in functions if arranged.nodes else ():
        nested = function is not functions[-1]
        name = names.fresh(class_name(function.name)) if nested else "Model"
        classes[function] = GraphClass(function, name, classes, nested=nested)

    hosted = {each_call: dict(_hosted(graph, wired, each_call)) for each_call in (False, True)}
    bound = (node.inputs[p].name for node in arranged.nodes if isinstance(node.op, Kernel) for p in node.op.bound)
    shapes = [(f"inputs[{quote(name)}].shape", input.type.shape) for name, input in graph.inputs.items()]
    source = render(
        "atb",
        "model.py.j2",
        graph=graph,
        graph_name=graph_name(graph.name),
        classes=list(classes.values()),
        single=single,
        constants=graph.constants(),
        at_load=hosted[False],
        each_call=hosted[True],
        helpers=" ".join([*hosted[False].values(), *hosted[True].values()]),
        sizes=[(dim, source) for dim, source, _ in dim_sources(shapes, dim_source)],
        fed=list(arranged.inputs),
        bound=list(dict.fromkeys(bound)),
        buffers={
            name: f"{shape_source(value.shape)}, dtype=torch.{I8 if value.dtype is BOOL else value.dtype}"
            for name, value in arranged.outputs.items()
        },
        results=dict(_results(graph, wired)),
    )
    return {"model.py": source, **constants_file(graph)}


def _source_of(graph: Graph, wired: Wired, value: Value) -> str:
    """A tensor that no kernel makes, as the runner holds it."""
    if value.is_literal:
        return f"torch.tensor({number(value.data)}, dtype=torch.{value.dtype})"
    passing = value.name in graph.inputs or value.name in wired.each_call
    return f"{'inputs' if passing else 'self.tensors'}[{quote(value.name)}]"


def _hosted(graph: Graph, wired: Wired, each_call: bool) -> Iterator[tuple[str, str]]:
    for node in wired.hosted:
        if isinstance(node.op, Host) and node.op.each_call is each_call:
            operands = (f"{_source_of(graph, wired, value)}.cpu()" for value in node.inputs)
            yield node.outputs[0].name, node.op.expression.format(*operands)


def _results(graph: Graph, wired: Wired) -> Iterator[tuple[str, str]]:
    returned = set()
    for name, value in graph.outputs.items():
        holder = wired.results[name]
        if holder.name not in wired.graph.outputs:
            yield (
                name,
                f"{_source_of(graph, wired, holder)}.to(self.device, copy=True).reshape({shape_source(value.shape)})",
            )
            continue
        source = f"outputs[{quote(holder.name)}]"
        source += ".bool()" if value.dtype is BOOL else ".clone()" if holder.name in returned else ""
        returned.add(holder.name)
        yield name, source if holder.shape == value.shape else f"{source}.view({shape_source(value.shape)})"
