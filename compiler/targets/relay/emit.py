"""Writes each function of the graph as one Python function that builds Relay expressions."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field

from ...dims import symbols
from ...dtypes import BF16
from ...ir import Graph, Node, Value
from ..base import Options
from ..codegen.files import Files, constants_file, render, shipped_files, shipped_functions
from ..codegen.outline import Call, Function, outline
from ..codegen.python import WIDTH, Namer, call, indented, quote, range_source, returned, wrapped
from .rules import RULES, Context, const

_GLOBALS = (
    *("np", "relay", "bfloat16", "executor", "exporter", "Scope", "scope", "main", "module", "load", "export"),
    *("sizes_of", "inputs", "float", "min", "max", "range", "divmod", "half_linear", "largest", "argmax", "gather"),
    *("divide_integers", "integer_power", "attend", "packed_attention", "paged_attention", "cache_write"),
    "take_along",
)


def emit(graph: Graph, options: Options) -> Files:
    *callees, top = outline(graph, in_place=True)
    file = _File()
    names = Namer(_GLOBALS)
    file.names = {function: names.fresh(function.name) for function in callees} | {top: "main"}
    for function in (*callees, top):
        file.definitions[function] = _Definition(file, function, graph if function is top else None)
    main = file.definitions[top]
    shapes = [(f"inputs[{quote(name)}].shape", declared.type.shape) for name, declared in graph.inputs.items()]
    values = [*graph.outputs.values(), *(value for node in graph.nodes for value in (*node.inputs, *node.outputs))]
    source = render(
        "relay",
        "model.py.j2",
        graph=graph,
        definitions=file.definitions.values(),
        helpers=shipped_functions("relay", "helpers.py", file.helpers),
        has_bfloat16=any(value.dtype is BF16 for value in values),
        sizes={main.names.dim(name): graph.dims[name] for name in main.dims},
        solution=main.names.solve(shapes, main.dims),
    )
    return {"model.py": source, **shipped_files("relay"), **constants_file(graph)}


@dataclass
class _File:
    names: dict[Function, str] = field(default_factory=dict)
    definitions: dict[Function, _Definition] = field(default_factory=dict)
    helpers: set[str] = field(default_factory=set)


class _Definition:
    """A state tensor is an object whose `value` is its latest version, so a callee that is handed it can write it."""

    def __init__(self, file: _File, function: Function, graph: Graph | None) -> None:
        self.file, self.name = file, file.names[function]
        self.names = Namer((*_GLOBALS, *file.names.values()))
        self.dims: dict[str, None] = {}
        inputs = [self.names(value.name) for value in function.inputs]
        self.lines = [self._declare("input", value) for value in function.inputs] if graph else []
        for value in function.owned:
            self.lines.append(
                self._declare("state" if value.state else "constant" if value.is_constant else "weight", value)
            )
        self.lines += [""] if self.lines else []
        for step in function.body:
            self.lines += self._call(step) if isinstance(step, Call) else self._node(step)
        results = [self._read(value) for value in function.outputs]
        if graph is not None:
            self.lines += wrapped("return {", map("{}: {}".format, map(quote, graph.outputs), results), "}", 4)
        elif results:
            self.lines += returned(results, 4)
        parameters = ["scope", *(() if graph else inputs), *map(self.names.dim, self.dims)]
        self.head = wrapped(f"def {self.name}(", parameters, "):", 0)

    def _declare(self, kind: str, value: Value) -> str:
        self.dims.update(dict.fromkeys(symbols(*value.shape)))
        declared = call(f"scope.{kind}", quote(value.name), self.names.shape(value.shape), quote(value.dtype.value))
        return f"{self.names(value.name)} = {declared}"

    def _read(self, value: Value) -> str:
        if value.is_literal:
            return const(value.data, value.dtype)
        return self.names(value.name) + (".value" if value.state else "")

    def _node(self, node: Node) -> list[str]:
        context = Context(node, self.names, self.file.helpers, self.dims)
        expression = RULES[type(node.op)](context, node.op, *map(self._read, node.inputs))
        return _statement(", ".join(map(self._read, node.outputs)) + " = ", expression)

    def _call(self, step: Call) -> list[str]:
        callee = self.file.definitions[step.function]
        self.dims.update(callee.dims)
        arguments = [self.names(value.name) if value.state else self._read(value) for value in step.inputs]
        arguments += map(self.names.dim, callee.dims)
        results = [self.names(value.name) for value in step.outputs]
        head = (", ".join(results) + " = " if results else "") + f"{callee.name}("
        if step.iterations is None or len(step.iterations) == 1:
            return wrapped(head, [call("scope.inside", quote(step.name), *(step.iterations or ())), *arguments], ")", 4)
        starts, arguments = step.threaded(arguments, results)
        index = self.names.fresh("index")
        return [
            *starts,
            f"for {index} in {range_source(step.iterations)}:",
            *indented(wrapped(head, [call("scope.inside", quote(step.name), index), *arguments], ")")),
        ]


def _statement(head: str, expression: str, indent: int = 4, tail: str = "") -> list[str]:
    """A line that ends in an expression. A long call has its arguments on lines of their own."""
    line = head + expression + tail
    if len(line) <= WIDTH - indent or not isinstance(tree := ast.parse(expression, mode="eval").body, ast.Call):
        return [line]
    parts = (tree.func, *tree.args, *tree.keywords)
    function, *arguments = (str(ast.get_source_segment(expression, part)) for part in parts)
    if all(len(argument) < WIDTH - indent - 4 for argument in arguments[: len(tree.args)]):
        return wrapped(f"{head}{function}(", arguments, ")" + tail, indent)
    lines = [line for argument in arguments[: len(tree.args)] for line in _statement("", argument, indent + 4, ",")]
    lines += [f"{keyword}," for keyword in arguments[len(tree.args) :]]
    return [f"{head}{function}(", *indented(lines), ")" + tail]
