"""The IR as text, for `graphc check --ir` and for the tests of the passes. docs/usage.md describes the form."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping

from .dims import Dim
from .dtypes import DType
from .ir import Graph, Node, TensorType, Value
from .ops import Op

_LONGEST_LIST = 12


def graph_text(graph: Graph) -> str:
    """One line for each dim, declaration, constant, node, guard, output and update. It holds no control character."""
    return "\n".join(_lines(graph))


def _lines(graph: Graph) -> Iterator[str]:
    yield f"graph {_name(graph.name)}: {graph.dtype}" + (f" on {graph.ranks} ranks" if graph.ranks > 1 else "")
    yield from (f"dim {name} = {size}" for name, size in graph.dims.items())
    for kind, section in (("input", graph.inputs), ("weight", graph.weights), ("state", graph.state)):
        for name, declared in section.items():
            tie = f" tied to {_name(declared.tied_to)}" if declared.tied_to else ""
            shard = "" if declared.shard is None else f" shard {declared.shard}"
            yield f"{kind} {_name(name)}: {declared.type}{tie}{shard}"
    for name, value in graph.constants().items():
        yield f"constant {_name(name)}: {value.type} = {_list(map(str, value.data.flat))}"
    yield from map(_node, graph.nodes)
    yield from (f"guard {guard.size} {'==' if guard.zero else '>='} 0: {guard.message!r}" for guard in graph.guards)
    for kind, results in (("output", graph.outputs), ("update", graph.updates)):
        for name, value in results.items():
            yield f"{kind} {_name(name)}" + ("" if value.name == name else f" = {_operand(value)}")


def _node(node: Node) -> str:
    results = (
        f"{_name(v.name)}: {v.type}" + (f" version of {_name(v.state)}" if v.state else "") for v in node.outputs
    )
    is_evident = f"{node.outputs[0].name}.".startswith(f"{node.name}.")
    origin = "" if is_evident else f" from {_name(node.name)}"
    return f"  {', '.join(results)} = {_call(node.op, *map(_operand, node.inputs))}{origin}"


def _call(op: Op, *operands: str) -> str:
    changed = ((key, value) for key, value in op if value != type(op).model_fields[key].default)
    return f"{op.name}({', '.join([*operands, *(f'{key}={_attribute(value)}' for key, value in changed)])})"


def _attribute(value: object) -> str:
    match value:
        case Op():
            return _call(value)
        case DType() | TensorType() | Dim():
            return str(value)
        case tuple() | list():
            return _list(map(_attribute, value))
        case Mapping():
            return "{" + ", ".join(f"{key!r}: {_attribute(item)}" for key, item in value.items()) + "}"
    return repr(value)


def _list(items: Iterable[str]) -> str:
    shown = [item if i < _LONGEST_LIST else "..." for i, item in zip(range(_LONGEST_LIST + 1), items, strict=False)]
    return f"[{', '.join(shown)}]"


def _operand(value: Value) -> str:
    return f"{value.dtype}({value.data!r})" if value.is_literal else _name(value.name)


def _name(name: str) -> str:
    return name if re.fullmatch(r"\w[\w.]*", name) else repr(name)
