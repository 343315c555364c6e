"""Writes each function as one GraphOperation class."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping

from ...ir import Node
from ..codegen.outline import Call, Function
from ..codegen.python import Namer, indented, listed, quote, range_source, wrapped
from .hooks import hook_between
from .ops import Kernel
from .spelling import entries_source, hook_source, value_source

_ATTRIBUTES = (
    *("add_input_output", "add_operation", "add_reshape", "build", "execute_as_single", "forward", "input_names"),
    *("op_name", "output_names", "owned", "pre_bind", "pre_input", "pre_output", "set_weights"),
)


class GraphClass:
    """Its inputs are the function's, then what it `owned`, then any padding."""

    def __init__(self, function: Function, name: str, known: Mapping[Function, GraphClass], *, nested: bool) -> None:
        self.name, self._known = name, known
        self._names = Namer(_ATTRIBUTES)
        self.needs_sizes = False
        """It has a hook that the shape of its own tensor does not determine."""
        self.owned_lines = self._owned(function)
        self.has_owned = bool(self.owned_lines)
        count = len(function.inputs) + sum(1 for _ in function.every_owned())
        self.padding = max(0, len(function.outputs) - count) if nested else 0

        inputs = [quote(value.name) for value in function.inputs] + ["*self.owned()"] * self.has_owned
        self.lines = wrapped("inputs = [", inputs, "]")
        if self.padding:
            self.lines += [
                "# A model that runs node by node refuses a node with more outputs than inputs.",
                f'inputs += [f"(unused {{index}})" for index in range({self.padding})]',
            ]
        self.lines += wrapped("outputs = [", (quote(value.name) for value in function.outputs), "]")
        self.lines.append("self.add_input_output(input=inputs, output=outputs)")
        shares = Counter(step.name for step in function.body if isinstance(step, Node) and isinstance(step.op, Kernel))
        after_hook = False
        for step in function.body:
            self.lines += [] if after_hook else [""]
            after_hook = isinstance(step, Node) and not isinstance(step.op, Kernel)
            if isinstance(step, Call):
                self.lines += self._call(step)
            elif isinstance(step.op, Kernel):
                self.lines += self._kernel(step, step.op, step.name + f".{step.op.label}" * (shares[step.name] > 1))
            else:
                self.lines += self._hook(step)

    def _owned(self, function: Function) -> list[str]:
        """The body of `owned`."""
        lines = []
        for step in function.body:
            if isinstance(step, Call) and (callee := self._known[step.function]).has_owned:
                if step.iterations is None:
                    lines.append(f"names += {callee.name}.owned({quote(step.name)})")
                else:
                    lines += [
                        f"for i in {range_source(step.iterations)}:",
                        f"    names += {callee.name}.owned({quote(step.name)}, i)",
                    ]
        if not lines and not function.owned:
            return []
        own = wrapped("names = [", (quote(value.name) for value in function.owned), "]")
        return [*own, *lines, "return [full_name(*path, name) for name in names]"]

    def _kernel(self, node: Node, op: Kernel, name: str) -> list[str]:
        attribute = f"self.{self._names.fresh(name)}"
        inputs = [quote(value.name) for value in node.inputs[: len(node.inputs) - op.unread]]
        outputs = listed(quote(value.name) for value in node.outputs)
        params = f"json.dumps({value_source(op.params)})"
        if len(params) > 106:
            params = "\n".join(wrapped("json.dumps({", entries_source(op.params), "})", 12))
        return [
            *wrapped(f"{attribute} = BaseOperation(", [quote(op.kind), params, quote(name)], ")"),
            *wrapped("self.add_operation(", [attribute, listed(inputs), outputs], ")"),
        ]

    def _hook(self, node: Node) -> list[str]:
        (source,), (view,) = node.inputs, node.outputs
        hook = hook_between(source.shape, view.shape)
        self.needs_sizes |= hook.reads_dims
        return wrapped("self.add_reshape(", [quote(source.name), quote(view.name), hook_source(hook)], ")")

    def _call(self, step: Call) -> list[str]:
        callee = self._known[step.function]
        self.needs_sizes |= callee.needs_sizes
        inputs = [quote(value.name) for value in step.inputs]
        outputs = [quote(value.name) for value in step.outputs]
        looped = step.iterations is not None and len(step.iterations) > 1
        index = "" if step.iterations is None else "i" if looped else str(step.iterations.start)
        path = quote(step.name) + (f", {index}" if index else "")
        label = graph_name(step.name)
        label = f'f"{label}_{{i}}"' if looped else quote(f"{label}_{index}" if index else label)
        made = f"{callee.name}({label}{', sizes' if callee.needs_sizes else ''})"
        attribute = f"self.{self._names.fresh(step.name if looped or not index else f'{step.name}_{index}')}"
        starts = ["None"] * len(outputs)
        for position, output in step.carried:
            starts[output], inputs[position] = inputs[position], f"previous[{output}]"
        inputs += [f"*{callee.name}.owned({path})"] * callee.has_owned
        adding = wrapped("inputs = [", inputs, "]", 12)
        adding += [f"inputs += inputs[:1] * {callee.padding}"] * bool(callee.padding)
        if step.iterations is None or not looped:
            return [
                f"{attribute} = {made}",
                *adding,
                *wrapped(f"self.add_operation({attribute}, inputs, [", outputs, "])"),
            ]
        own = listed(f"full_name({path}, {quote(value.name)})" for value in step.function.outputs)
        return [
            f"{attribute} = []",
            f"previous = {listed(starts)}",
            f"for i in {range_source(step.iterations)}:",
            *indented(
                [
                    f"{attribute}.append({made})",
                    *adding,
                    f"outputs = {listed(outputs)} if i == {step.iterations[-1]} else {own}",
                    f"self.add_operation({attribute}[-1], inputs, outputs)",
                    "previous = outputs",
                ]
            ),
        ]


def graph_name(name: str) -> str:
    """ATB allows 128 ASCII letters, digits and underscores."""
    return re.sub(r"[^A-Za-z0-9_]", "_", name)[:100]
