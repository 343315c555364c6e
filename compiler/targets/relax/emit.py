"""Writes each function of the graph as a Python function that adds its calls to a Relax module."""

from __future__ import annotations

import functools
from pathlib import Path

from ... import dims
from ...ir import Graph, Node, Value
from ..base import Options
from ..codegen import outline
from ..codegen.files import Files, constants_file, render
from ..codegen.python import BUILTINS, Namer, indented, number, quote, range_source, returned, wrapped
from .rules import RULES, Call, Context, kernel

_GLOBALS = ("kernels", "m", "prefix", "define", "export", "load", "load_file", "Path", "HERE")
_CALLED_BUILTINS = ("float", "range", "min", "max")


def emit(graph: Graph, options: Options) -> Files:
    *callees, top = outline.outline(graph, in_place=True)
    file_names = Namer((*_GLOBALS, *BUILTINS))
    names = {function: file_names.fresh(function.name) for function in callees}
    constants = constants_file(graph)
    source = render(
        "relax",
        "model.py.j2",
        graph=graph,
        functions=[_Function(function, names) for function in callees],
        top=_Function(top, names, graph),
        has_constants=bool(constants),
        has_extrema=any("min(" in str(size) or "max(" in str(size) for size in _sizes(graph)),
    )
    return {"model.py": source, **constants, **_kernel_library()}


@functools.cache
def _kernel_library() -> Files:
    folder = Path(__file__).with_name("shipped")
    paths = sorted(folder.rglob("*.py"))
    return {f"relax_kernels/{path.relative_to(folder).as_posix()}": path.read_text(encoding="utf-8") for path in paths}


def _sizes(graph: Graph) -> set[object]:
    """The symbolic shapes, and the ops that mention a dim."""
    return {
        *(declared.type.shape for declared in graph.inputs.values()),
        *(n.op for n in graph.nodes if n.op.free_dims()),
    }


class _Function:
    """The source of one function. With `graph`, it is the outermost, which declares the inputs and outputs."""

    def __init__(
        self, function: outline.Function, callees: dict[outline.Function, str], graph: Graph | None = None
    ) -> None:
        self.callees, self.is_top = callees, graph is not None
        self.name = callees.get(function)
        self.names = Namer((*_GLOBALS, *_CALLED_BUILTINS, *callees.values()))
        self.parameters = [*(self.names(value.name) for value in function.inputs), *map(self.names.dim, function.dims)]
        self.lines: list[str] = []
        if graph is not None:
            self._declare_inputs(graph)
        for value in function.owned:
            self._declare(value)
        if self.lines:
            self.lines.append("")
        for step in function.body:
            self.lines += self._node(step) if isinstance(step, Node) else self._call(step)
        results = [self._read(value) for value in function.outputs]
        if graph is not None:
            self.lines += (
                f"m.output({quote(name)}, {result})" for name, result in zip(graph.outputs, results, strict=True)
            )
        elif results:
            self.lines += returned(results, 4)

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
        kind = "state" if value.state else "constant" if value.is_constant else "weight"
        arguments = (self._full_name(quote(value.name)), self.names.shape(value.shape), quote(value.dtype.value))
        self.lines += wrapped(f"{self.names(value.name)} = m.{kind}(", arguments, ")", 4)

    def _full_name(self, expression: str) -> str:
        return expression if self.is_top else f"prefix + {expression}"

    def _read(self, value: Value) -> str:
        if value.is_literal:
            return str(kernel("full", "m", [], number(value.data, value.dtype), quote(value.dtype.value)))
        return self.names(value.name)

    def _node(self, node: Node) -> list[str]:
        lowered = RULES[type(node.op)](Context(node, self.names), node.op, *map(self._read, node.inputs))
        targets = ["" if value.state else self.names(value.name) for value in node.outputs]
        statements = (
            zip(targets, lowered, strict=True) if isinstance(lowered, list) else [(", ".join(targets), lowered)]
        )
        lines = []
        for target, call in statements:
            head = f"{target} = " if target else ""
            lines += (
                wrapped(f"{head}{call.function}(", call.arguments, ")", 4) if isinstance(call, Call) else [head + call]
            )
        return lines

    def _call(self, step: outline.Call) -> list[str]:
        arguments = [*map(self._read, step.inputs), *map(self.names.dim, step.function.dims)]
        results = [self.names(value.name) for value in step.outputs]
        head = (", ".join(results) + " = " if results else "") + f"{self.callees[step.function]}("
        if step.iterations is None or len(step.iterations) == 1:
            return wrapped(head, ["m", self._full_name(quote(step.prefixes()[0])), *arguments], ")", 4)
        starts, arguments = step.threaded(arguments, results)
        round_ = self.names.fresh("i")
        prefix = self._full_name(f'{quote(f"{step.name}.")} + f"{{{round_}}}."')
        return [
            *starts,
            f"for {round_} in {range_source(step.iterations)}:",
            *indented(wrapped(head, ["m", prefix, *arguments], ")")),
        ]
