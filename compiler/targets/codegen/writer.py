"""Walks an outline and writes it as Python. A target's `Writer` says how its framework spells each part."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from ...ir import Graph, Node, Value
from ...ops import Op
from .context import Context
from .outline import Call, Function, outline
from .python import Namer, call, indented, quote, range_source, wrapped

T = TypeVar("T")


class File:
    """What the functions of one `model.py` share. The graph must have been through `write_state_in_place`."""

    def __init__(self, graph: Graph, top_name: str, name: Callable[[str], str], **settings: Any) -> None:
        """`name` makes a new identifier from a callee's name in the spec."""
        self.graph, self.settings = graph, settings
        *callees, self.top = outline(graph)
        self.functions = {function: name(function.name) for function in callees} | {self.top: top_name}
        """The identifier of each function, callees first."""
        self.dims = {function: function.dims for function in self.functions}
        """The free dims that each function takes after its inputs."""
        self.helpers: set[str] = set()


class Writer(ABC):
    """Writes one function. By default a callee is a plain function, whose first argument is its scope."""

    indent = 4
    """The columns before each line of the body."""
    scope = "g"
    loop_variable = "i"

    def __init__(self, file: File, function: Function, reserved: Iterable[str]) -> None:
        self.file, self.function = file, function
        self.name, self.is_top = file.functions[function], function is file.top
        self.names = Namer(reserved)
        self.inputs = [self.names(value.name) for value in function.inputs]

    @abstractmethod
    def handle(self, value: Value) -> str:
        """An expression for the value, as a callee is given it."""

    @abstractmethod
    def node(self, node: Node) -> list[str]:
        """The statements that compute the node."""

    def read(self, value: Value) -> str:
        """An expression for the value as an operand. State is by default a cell that holds its latest version."""
        return self.handle(value) + (".value" if value.state else "")

    def callee(self, step: Call, iteration: int | str | None) -> tuple[str, list[str]]:
        """What to call, and its arguments before the inputs. `iteration` is a number or the loop's variable."""
        place = [] if iteration is None else [iteration]
        return self.file.functions[step.function], [call(f"{self.scope}.inside", quote(step.name), *place)]

    def iterable(self, step: Call, iterations: range) -> str:
        return range_source(iterations)

    def outputs(self, results: Mapping[str, str]) -> list[str]:
        """The last statements of the top function, given an expression for each of the graph's outputs."""
        return wrapped("return {", (f"{quote(name)}: {x}" for name, x in results.items()), "}", self.indent)

    def apply(self, rules: Mapping[type[Op], Callable[..., T]], node: Node) -> T:
        context = Context(node, self.names, self.file.settings, self.file.helpers)
        return rules[type(node.op)](context, node.op, *map(self.read, node.inputs))

    def dims(self, function: Function) -> list[str]:
        return [self.names.dim(name) for name in self.file.dims[function]]

    def solve(self, shape_of: str) -> list[str]:
        """The statements that find the dims from the inputs. `shape_of` is an expression with `{}` for an input."""
        shapes = zip(map(shape_of.format, self.inputs), (value.shape for value in self.function.inputs), strict=True)
        return self.names.solve(shapes, self.function.dims)

    def body(self) -> list[str]:
        """The statements for each node and call, and for the results."""
        lines: list[str] = []
        for step in self.function.body:
            lines += self.call(step) if isinstance(step, Call) else self.node(step)
        results = [self.read(value) for value in self.function.outputs]
        if self.is_top:
            lines += self.outputs(dict(zip(self.file.graph.outputs, results, strict=True)))
        elif len(results) > 4:
            lines += wrapped("return (", results, ")", self.indent)
        elif results:
            lines.append("return " + ", ".join(results))
        return lines

    def call(self, step: Call) -> list[str]:
        arguments = [*map(self.handle, step.inputs), *self.dims(step.function)]
        results = [self.names(value.name) for value in step.outputs]
        head = ", ".join(results) + " = " if results else ""

        def statement(iteration: int | str | None, indent: int) -> list[str]:
            function, first = self.callee(step, iteration)
            return wrapped(f"{head}{function}(", [*first, *arguments], ")", indent)

        if step.iterations is None or len(step.iterations) == 1:
            return statement(step.iterations[0] if step.iterations else None, self.indent)
        lines = []
        for position, output in step.carried:
            lines.append(f"{results[output]} = {arguments[position]}")
            arguments[position] = results[output]
        variable = self.names.fresh(self.loop_variable)
        lines.append(f"for {variable} in {self.iterable(step, step.iterations)}:")
        return lines + indented(statement(variable, self.indent + 4))


def storage(value: Value) -> str:
    """What kind of tensor a function owns, as the artifacts' scopes name it."""
    return "state" if value.state else "constant" if value.is_constant else "weight"
