"""Writes model.py for either interface: the graph classes, and the runner that feeds them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from ...dims import Dim, symbol, symbols
from ...dtypes import BOOL, I8
from ...ir import Graph, Value
from ..base import Options
from ..codegen.files import Files, constants_file, render, shipped_functions
from ..codegen.outline import Function
from ..codegen.python import BUILTINS, Namer, class_name, dim_sources, number, quote, wrapped
from .for_libatb_torch import OperationClass
from .for_torch_atb import BuilderClass
from .graphs import GraphClass
from .interfaces import TORCH_ATB, interface_of
from .naming import graph_name
from .program import Program, arrange
from .spelling import dim_source, functions_called, table_source, value_source

_GLOBALS = ("BaseOperation", "F", "GraphOperation", "Model", "NodeByNode", "Path", "RANK_TABLE", "Runner")


def emit(graph: Graph, options: Options) -> Files:
    program = arrange(graph)
    uses_builders = interface_of(options.settings) is TORCH_ATB
    writer = BuilderClass if uses_builders else OperationClass
    names = Namer((*_GLOBALS, *BUILTINS))
    classes: dict[Function, GraphClass] = {}
    for function in program.functions:
        nested = function is not program.functions[-1]
        name = names.fresh(class_name(function.name)) if nested else "Model"
        classes[function] = writer(function, name, classes, 0 if uses_builders else program.padding.get(function, 0))

    helpers = {helper for table in program.tables.values() for helper in functions_called(*table)}
    shipped = shipped_functions("atb", helpers) + shipped_functions("torch", helpers)
    shapes = [(f"inputs[{quote(name)}].shape", input.type.shape) for name, input in graph.inputs.items()]
    source = render(
        "atb",
        writer.template,
        graph=graph,
        uses_functional=any("F." in text for text in (*helpers, shipped)),
        program=program,
        graph_name=graph_name(graph.name),
        classes=list(classes.values()),
        constants=graph.constants(),
        at_load=list(_table_lines(graph, program, each_call=False)),
        each_call=list(_table_lines(graph, program, each_call=True)),
        sizes=[(dim, source) for dim, source, _ in dim_sources(shapes, dim_source)],
        buffers={
            name: f"{value_source(value.shape)}, dtype=torch.{I8 if value.dtype is BOOL else value.dtype}"
            for name, value in program.outputs.items()
        },
        results=dict(_results(graph, program)),
    )
    return {"model.py": source + shipped, **constants_file(graph)}


def _source_of(graph: Graph, program: Program, value: Value) -> str:
    """A tensor that no kernel makes, as the runner holds it."""
    if value.is_literal:
        return f"torch.tensor({number(value.data)}, dtype=torch.{value.dtype})"
    passing = value.name in graph.inputs or (value.name in program.tables and program.tables[value.name][0].each_call)
    return f"{'inputs' if passing else 'self.tensors'}[{quote(value.name)}]"


def _on_host(graph: Graph, program: Program, value: Value) -> str:
    is_there = value.is_constant or value.name in program.tables
    return _source_of(graph, program, value) + ("" if is_there else ".cpu()")


def _table_lines(graph: Graph, program: Program, *, each_call: bool) -> Iterator[str]:
    """The statements that make the tables, and read the dims that only a table's shape gives."""
    known = {name for input in graph.inputs.values() for name in symbols(*input.type.shape)}
    measured = {symbol(name): name for name in graph.dims if name not in known}
    names = iter(program.tables)
    for first in names:
        op, operands = program.tables[first]
        own = [first, *itertools.islice(names, len(op.results) - 1)]
        if op.each_call is not each_call:
            continue
        places = [f"{'inputs' if each_call else 'self.tensors'}[{quote(name)}]" for name in own]
        source = table_source(op, operands, [_on_host(graph, program, value) for value in operands])
        yield from wrapped("(", places, f") = {source}") if len(own) > 1 else [f"{places[0]} = {source}"]
        for place, result in zip(places, op.results, strict=True):
            for axis, size in enumerate(result.shape):
                if isinstance(size, Dim) and size in measured:
                    yield f"{dim_source(measured.pop(size))} = {place}.shape[{axis}]"


def _results(graph: Graph, program: Program) -> Iterator[tuple[str, str]]:
    returned = set()
    for name, value in graph.outputs.items():
        holder, shape = program.results[name], value_source(value.shape)
        if holder.name not in program.outputs:
            yield name, f"{_source_of(graph, program, holder)}.to(self.device, copy=True).reshape({shape})"
            continue
        source = f"outputs[{quote(holder.name)}]"
        source += ".bool()" if value.dtype is BOOL else ".clone()" if holder.name in returned else ""
        returned.add(holder.name)
        yield name, source if holder.shape == value.shape else f"{source}.view({shape})"
