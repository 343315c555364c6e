"""Writes each function of the graph as one Python function that builds Relay expressions."""

from __future__ import annotations

from ...dtypes import BF16
from ...ir import Graph, Node, Value
from ...ops import Attention
from ..base import Options
from ..codegen.files import Files, constants_file, render, shipped_files, shipped_functions
from ..codegen.outline import Function
from ..codegen.python import WIDTH, CallSource, Namer, call, indented, quote, wrapped
from ..codegen.writer import File, Writer, storage
from .rules import RULES, const

_GLOBALS = (
    *("sequence_of", "cached_rows", "extend_attention", "row_writer", "latent_write"),
    *("np", "relay", "bfloat16", "executor", "exporter", "Scope", "scope", "main", "module", "load", "export"),
    *("sizes_of", "inputs", "float", "min", "max", "range", "divmod", "half_linear", "largest", "argmax", "gather"),
    *("divide_integers", "integer_power", "attend", "packed_attention", "paged_attention", "cache_write"),
    *("take_along", "sort_keys", "top_by_keys", "tiled_attention", "longest"),
)


def emit(graph: Graph, options: Options) -> Files:
    file = File(graph, "main", Namer(_GLOBALS).fresh)
    *callees, main = (_Definition(file, function) for function in file.functions)
    sizes = {identifier: graph.dims[name] for name, identifier in main.names.dims.items()}
    shapes = [(f"inputs[{quote(name)}].shape", declared.type.shape) for name, declared in graph.inputs.items()]
    values = [*graph.outputs.values(), *(value for node in graph.nodes for value in (*node.inputs, *node.outputs))]
    lengths = dict.fromkeys(node.inputs[3].name for node in graph.nodes if isinstance(node.op, Attention))
    source = render(
        "relay",
        "model.py.j2",
        graph=graph,
        definitions=[*callees, main],
        helpers=shipped_functions("relay", file.helpers),
        has_bfloat16=any(value.dtype is BF16 for value in values),
        sizes=sizes,
        lengths=[name for name in lengths if name in graph.inputs],
        solution=main.names.solve(shapes, main.names.dims),
    )
    return {"model.py": source, **shipped_files("relay"), **constants_file(graph)}


class _Definition(Writer):
    scope = "scope"
    loop_variable = "index"

    def __init__(self, file: File, function: Function) -> None:
        super().__init__(file, function, (*_GLOBALS, *file.functions.values()))
        declared = [self._declare("input", value) for value in function.inputs if self.is_top]
        declared += (self._declare(storage(value), value) for value in function.owned)
        self.lines = [*declared, *([""] if declared else []), *self.body()]
        file.dims[function] = tuple(self.names.dims)  # the rules also spell the sizes of their operands
        parameters = ["scope", *(() if self.is_top else self.inputs), *self.dims(function)]
        self.head = wrapped(f"def {self.name}(", parameters, "):", 0)

    def _declare(self, kind: str, value: Value) -> str:
        declared = call(f"scope.{kind}", quote(value.name), self.names.shape(value.shape), quote(value.dtype.value))
        return f"{self.names(value.name)} = {declared}"

    def handle(self, value: Value) -> str:
        return const(value.data, value.dtype) if value.is_literal else self.names(value.name)

    def node(self, node: Node) -> list[str]:
        expression = self.apply(RULES, node)
        return _statement(", ".join(map(self.read, node.outputs)) + " = ", expression)


def _statement(head: str, expression: str, indent: int = 4, tail: str = "") -> list[str]:
    """A line that ends in an expression. A long call has its arguments on lines of their own."""
    if not isinstance(expression, CallSource):
        return [head + expression + tail]
    opening = f"{head}{expression.function}("
    if all(len(argument) < WIDTH - indent - 4 for argument in expression.arguments):
        return wrapped(opening, expression.arguments + expression.options, ")" + tail, indent)
    lines = [line for argument in expression.arguments for line in _statement("", argument, indent + 4, ",")]
    return [opening, *indented([*lines, *(f"{option}," for option in expression.options)]), ")" + tail]
