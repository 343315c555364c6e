"""Writes each function as one class. A subclass for each interface spells the calls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping

from ...ir import Node
from ..codegen.outline import Call, Function
from ..codegen.python import indented, listed, quote, range_source, wrapped
from .hooks import hook_between
from .naming import op_names
from .ops import Kernel
from .spelling import hook_source


class GraphClass(ABC):
    """Its inputs are the function's, then what it `owned`, then any padding."""

    template: str
    itself: str
    """The name that the class has for itself."""
    builder: str
    """The expression for the object that operations are added to."""
    declaration: str

    def __init__(self, function: Function, name: str, known: Mapping[Function, GraphClass], padding: int) -> None:
        self.name, self._known, self.padding = name, known, padding
        self._op_names = op_names(function)
        self.needs_sizes = False
        """It has a hook that the shape of its own tensor does not determine."""
        self.owned_lines = self._owned(function)
        self.has_owned = bool(self.owned_lines)

        inputs = [quote(value.name) for value in function.inputs] + [f"*{self.itself}.owned()"] * self.has_owned
        self.lines = wrapped("inputs = [", inputs, "]")
        if self.padding:
            self.lines += [
                "# A model that runs node by node refuses a node with more outputs than inputs.",
                f'inputs += [f"(unused {{index}})" for index in range({self.padding})]',
            ]
        self.lines += wrapped("outputs = [", (quote(value.name) for value in function.outputs), "]")
        self.lines.append(self.declaration)
        after_hook = False
        for step in function.body:
            self.lines += [] if after_hook else [""]
            after_hook = isinstance(step, Node) and not isinstance(step.op, Kernel)
            if isinstance(step, Call):
                self.lines += self._call(step)
            elif isinstance(step.op, Kernel):
                self.lines += self._kernel(step, step.op, self._op_names[step][0])
            else:
                self.lines += self._hook(step)

    def _owned(self, function: Function) -> list[str]:
        """The body of `owned`."""
        lines = []
        for step in function.body:
            if isinstance(step, Call) and (callee := self._known[step.function]).has_owned:
                if step.iterations is None or len(step.iterations) == 1:
                    path = ", ".join([quote(step.name), *map(str, step.iterations or ())])
                    lines.append(f"names += {callee.name}.owned({path})")
                else:
                    lines += [
                        f"for i in {range_source(step.iterations)}:",
                        f"    names += {callee.name}.owned({quote(step.name)}, i)",
                    ]
        if not lines and not function.owned:
            return []
        own = wrapped("names = [", (quote(value.name) for value in function.owned), "]")
        return [*own, *lines, "return [full_name(*path, name) for name in names]"]

    @abstractmethod
    def _operation(self, op: Kernel, name: str) -> tuple[list[str], str]:
        """The statements that make a kernel's operation, and an expression for it."""

    @abstractmethod
    def _nested(self, callee: str, arguments: str, name: str, looped: bool) -> tuple[list[str], list[str], str]:
        """The statements before any loop, those that make one nested graph, and an expression for that graph."""

    @abstractmethod
    def _reshape(self, source: str, view: str, hook: str) -> list[str]: ...

    def _kernel(self, node: Node, op: Kernel, name: str) -> list[str]:
        making, operation = self._operation(op, name)
        inputs = listed(quote(value.name) for value in node.inputs[: len(node.inputs) - op.unread])
        outputs = listed(quote(value.name) for value in node.outputs)
        return [*making, *wrapped(f"{self.builder}.add_operation(", [operation, inputs, outputs], ")")]

    def _hook(self, node: Node) -> list[str]:
        (source,), (view,) = node.inputs, node.outputs
        hook = hook_between(source.shape, view.shape)
        self.needs_sizes |= hook.reads_dims
        return self._reshape(quote(source.name), quote(view.name), hook_source(hook))

    def _call(self, step: Call) -> list[str]:
        callee = self._known[step.function]
        self.needs_sizes |= callee.needs_sizes
        inputs = [quote(value.name) for value in step.inputs]
        outputs = [quote(value.name) for value in step.outputs]
        looped = step.iterations is not None and len(step.iterations) > 1
        index = "" if step.iterations is None else "i" if looped else str(step.iterations.start)
        path = quote(step.name) + (f", {index}" if index else "")
        label = self._op_names[step][0]
        label = f'f"{label.rpartition("_")[0]}_{{i}}"' if looped else quote(label)
        name = step.name if looped or not index else f"{step.name}_{index}"
        before, making, nested = self._nested(callee.name, label + ", sizes" * callee.needs_sizes, name, looped)
        starts = ["None"] * len(outputs)
        for position, output in step.carried:
            starts[output], inputs[position] = inputs[position], f"previous[{output}]"
        inputs += [f"*{callee.name}.owned({path})"] * callee.has_owned
        adding = wrapped("inputs = [", inputs, "]", 12)
        adding += [f"inputs += inputs[:1] * {callee.padding}"] * bool(callee.padding)
        if step.iterations is None or not looped:
            return [*making, *adding, *wrapped(f"{self.builder}.add_operation({nested}, inputs, [", outputs, "])")]
        own = listed(f"full_name({path}, {quote(value.name)})" for value in step.function.outputs)
        return [
            *before,
            f"previous = {listed(starts)}",
            f"for i in {range_source(step.iterations)}:",
            *indented(
                [
                    *making,
                    *adding,
                    f"outputs = {listed(outputs)} if i == {step.iterations[-1]} else {own}",
                    f"{self.builder}.add_operation({nested}, inputs, outputs)",
                    "previous = outputs",
                ]
            ),
        ]
