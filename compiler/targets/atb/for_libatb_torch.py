"""A graph for `_libatb_torch`: a subclass of GraphOperation, whose kernels have their params as JSON."""

from __future__ import annotations

from functools import cached_property

from ..codegen.python import Namer, quote, wrapped
from .graphs import GraphClass
from .ops import Kernel
from .spelling import entries_source, value_source

_ATTRIBUTES = (
    *("add_input_output", "add_operation", "add_reshape", "build", "execute_as_single", "forward", "input_names"),
    *("op_name", "output_names", "owned", "pre_bind", "pre_input", "pre_output", "set_weights"),
)


class OperationClass(GraphClass):
    """It keeps each operation in an attribute, because a graph that runs node by node does not keep them alive."""

    template, itself, builder = "model.py.j2", "self", "self"
    declaration = "self.add_input_output(input=inputs, output=outputs)"

    @cached_property
    def _names(self) -> Namer:
        return Namer(_ATTRIBUTES)

    def _operation(self, op: Kernel, name: str) -> tuple[list[str], str]:
        attribute, params = f"self.{self._names.fresh(name)}", f"json.dumps({value_source(op.params)})"
        if len(params) > 106:
            params = "\n".join(wrapped("json.dumps({", entries_source(op.params), "})", 12))
        return wrapped(f"{attribute} = BaseOperation(", [quote(op.kind), params, quote(name)], ")"), attribute

    def _nested(self, callee: str, arguments: str, name: str, looped: bool) -> tuple[list[str], list[str], str]:
        attribute, made = f"self.{self._names.fresh(name)}", f"{callee}({arguments})"
        if looped:
            return [f"{attribute} = []"], [f"{attribute}.append({made})"], f"{attribute}[-1]"
        return [], [f"{attribute} = {made}"], attribute

    def _reshape(self, source: str, view: str, hook: str) -> list[str]:
        return wrapped("self.add_reshape(", [source, view, hook], ")")
