"""Writes each function of the graph as a Python function that adds its calls to a Relax module."""

from __future__ import annotations

from collections.abc import Mapping

from ... import dims
from ...ir import Graph, Node, Value
from ..base import Options
from ..codegen.files import Files, constants_file, render, shipped_files
from ..codegen.outline import Call, Function
from ..codegen.python import BUILTINS, CallSource, Namer, call, number, quote, wrapped
from ..codegen.writer import File, Writer, storage
from .rules import RULES, kernel

_GLOBALS = ("kernels", "m", "prefix", "define", "export", "load", "load_file", "Path", "HERE")
_CALLED_BUILTINS = ("float", "range", "min", "max")


def emit(graph: Graph, options: Options) -> Files:
    file = File(graph, "define", Namer((*_GLOBALS, *BUILTINS)).fresh)
    constants = constants_file(graph)
    source = render(
        "relax",
        "model.py.j2",
        graph=graph,
        definitions=[_Function(file, function) for function in file.functions],
        has_constants=bool(constants),
        has_extrema=_has_extrema(graph),
    )
    library = {f"relax_kernels/{name}": text for name, text in shipped_files("relax").items()}
    return {"model.py": source, **constants, **library}


def _has_extrema(graph: Graph) -> bool:
    """Whether a size in an input's shape, or in an op's attributes, holds a `min` or a `max`."""
    sized = {input.type.shape for input in graph.inputs.values()} | {n.op for n in graph.nodes if n.op.free_dims()}
    return any("min(" in text or "max(" in text for text in map(str, sized))


class _Function(Writer):
    """The source of one function. The top one declares the inputs and outputs."""

    def __init__(self, file: File, function: Function) -> None:
        super().__init__(file, function, (*_GLOBALS, *_CALLED_BUILTINS, *file.functions.values()))
        parameters = ["m", "prefix", *self.inputs, *self.dims(function)]
        self.head = [f"def {call(self.name, *(['m'] if self.is_top else parameters))}:"]
        self.lines: list[str] = []
        if self.is_top:
            self._declare_inputs(file.graph)
        for value in function.owned:
            self._declare(value)
        if self.lines:
            self.lines.append("")
        self.lines += self.body()

    def _declare_inputs(self, graph: Graph) -> None:
        """Relax reads a dim off an axis that is exactly that dim. Any other is worked out from an axis's size."""
        axes = [
            (name, axis, size) for name, input in graph.inputs.items() for axis, size in enumerate(input.type.shape)
        ]
        spelled: dict[dims.Size, str] = {}
        for index, dim, factor, offset in dims.solving_order([size for _, _, size in axes]):
            name, axis, size = axes[index]
            is_whole = size == dims.symbol(dim)
            variable = spelled[size] = self.names.dim(dim) if is_whole else self.names.fresh(f"{name}_size{axis}")
            self.lines.append(f"{variable} = m.dim({quote(variable)}, typical={dims.substitute(size, graph.dims)})")
            if not is_whole:
                solved = (dims.symbol("?") - offset) // factor
                text = dims.render(solved, lambda other: variable if other == "?" else self.names.dim(other))  # noqa: B023
                self.lines.append(f"{self.names.dim(dim)} = {text}")
        for name, declaration in graph.inputs.items():
            shape = ", ".join(spelled.get(size) or self.names.size(size) for size in declaration.type.shape)
            self.lines.append(
                f"{self.names(name)} = m.input({quote(name)}, [{shape}], {quote(declaration.type.dtype.value)})"
            )

    def _declare(self, value: Value) -> None:
        arguments = (self._full_name(quote(value.name)), self.names.shape(value.shape), quote(value.dtype.value))
        self.lines += wrapped(f"{self.names(value.name)} = m.{storage(value)}(", arguments, ")", 4)

    def _full_name(self, expression: str) -> str:
        return expression if self.is_top else f"prefix + {expression}"

    def handle(self, value: Value) -> str:
        if value.is_literal:
            return kernel("full", "m", [], number(value.data, value.dtype), quote(value.dtype.value))
        return self.names(value.name)

    read = handle  # state is written in place

    def node(self, node: Node) -> list[str]:
        lowered = self.apply(RULES, node)
        targets = ["" if value.state else self.names(value.name) for value in node.outputs]
        if isinstance(lowered, str):
            return _statement(", ".join(targets), lowered)
        return [line for pair in zip(targets, lowered, strict=True) for line in _statement(*pair)]

    def callee(self, step: Call, iteration: int | str | None) -> tuple[str, list[str]]:
        in_loop = isinstance(iteration, str)
        prefix = f'{quote(f"{step.name}.")} + f"{{{iteration}}}."' if in_loop else quote(step.prefixes()[0])
        return self.file.functions[step.function], ["m", self._full_name(prefix)]

    def outputs(self, results: Mapping[str, str]) -> list[str]:
        return [f"m.output({quote(name)}, {result})" for name, result in results.items()]


def _statement(target: str, expression: str) -> list[str]:
    head = f"{target} = " if target else ""
    if not isinstance(expression, CallSource):
        return [head + expression]
    return wrapped(f"{head}{expression.function}(", expression.arguments + expression.options, ")", 4)
