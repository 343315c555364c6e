"""Reads a GraphDef as one flat table of nodes, with its functions inlined and without its control edges."""

from __future__ import annotations

import functools
import re
import runpy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import GraphcError, suggest

FREEZE = "freeze it first, with convert_variables_to_constants_v2 of tensorflow.python.framework.convert_to_constants"
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_PASSES_ON = {
    *("Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot", "CheckNumerics", "EnsureShape"),
    *("ReadVariableOp", "PlaceholderWithDefault"),
}
_MAX_CALL_DEPTH, _MAX_NODES = 32, 1_000_000


@functools.cache
def library() -> Any:
    """TensorFlow, imported as quietly as an artifact imports it."""
    return runpy.run_path(str(Path(__file__).parents[2] / "targets/tensorflow/shipped/quiet.py"))["tf"]


def definition(op: str) -> Any:
    """The op's OpDef, or None if TensorFlow does not know it."""
    from tensorflow.python.framework import op_def_registry

    return op_def_registry.get(op)


class Port(NamedTuple):
    """A tensor: one output of a node."""

    node: str
    output: int = 0

    @classmethod
    def parse(cls, text: str) -> Port:
        match = re.fullmatch(r"(.*):(\d{1,6})", text)
        return cls(match[1], int(match[2])) if match else cls(text)

    def __repr__(self) -> str:
        return f"{self.node}:{self.output}" if self.output else self.node


@dataclass(frozen=True)
class Node:
    name: str
    op: str
    inputs: tuple[Port, ...]
    attrs: Mapping[str, Any]

    @property
    def output_count(self) -> int:
        """Without the outputs that only training reads."""
        if self.op in ("TopK", "TopKV2"):
            return 2
        counts = [self.attrs[key].i for key in ("num_split", "num") if key in self.attrs]
        return counts[0] if counts else len(self.inputs) if self.op in ("IdentityN", "ShapeN") else 1


def read_graph_def(path: Path) -> Any:
    if path.stem == "saved_model":
        raise GraphcError(f"{path} is a SavedModel, and only a frozen GraphDef is read; {FREEZE}")
    graph_def = library().compat.v1.GraphDef()
    from google.protobuf import message, text_format

    try:
        if path.suffix.lower() == ".pbtxt":
            text_format.Parse(path.read_text(encoding="utf-8"), graph_def)
        else:
            graph_def.ParseFromString(path.read_bytes())
    except (OSError, ValueError, RecursionError, message.DecodeError, text_format.ParseError) as error:
        raise GraphcError(f"cannot read {path} as a GraphDef; it may be damaged or cut short: {error}") from None
    if not graph_def.node:
        raise GraphcError(f"{path} is not a frozen GraphDef: it holds no node")
    return graph_def


class Graph:
    def __init__(self, graph_def: Any) -> None:
        self.graph_def = graph_def
        self.nodes: dict[str, Node] = {}
        self.outer = {node.name: node for node in graph_def.node}
        """The nodes outside any function. Only their tensors can be fed and fetched."""
        self.given: set[Port] = set()
        """The tensors that are inputs, whatever computes them."""
        self.skipped: set[Port] = set()
        """The tensors of the branches that a constant condition does not take."""
        self.pivots: set[str] = set()
        """The nodes whose control edges hold another node in a branch of such a condition."""
        self._functions = {function.signature.name: function for function in graph_def.library.function}
        self._add(graph_def.node, "", Port.parse, 0)

    def find(self, text: str) -> Port:
        port = Port.parse(text)
        if port.node not in self.outer:
            raise GraphcError(f"the graph has no tensor '{text}'" + suggest(port.node, self.outer))
        node = self.nodes[port.node]
        if (known := definition(node.op)) and port.output >= max(node.output_count, len(known.output_arg)):
            raise GraphcError(f"the graph has no tensor '{text}': that node has no output {port.output}")
        return port

    def source(self, port: Port) -> Port:
        """The tensor that this one is only another name for."""
        for _ in self.nodes:
            node = self.producer(port)
            if node is None or node.op not in _PASSES_ON or port.output >= len(node.inputs):
                return port
            port = node.inputs[port.output]
        raise GraphcError(f"the graph has a cycle: '{port}' is computed from itself")

    def made_by(self, port: Port, *ops: str) -> Node | None:
        """The node that computes the tensor, under whatever name, if it is one of these ops."""
        node = self.producer(self.source(port))
        return node if node and node.op in ops else None

    def producer(self, port: Port) -> Node | None:
        return None if port in self.given else self.nodes.get(port.node)

    def operands(self, node: Node) -> list[Port]:
        return [self.source(port) for port in node.inputs]

    def leading_to(self, ports: Iterable[Port]) -> list[Node]:
        """In running order, depth first, which keeps the nodes of a layer together."""
        ordered: list[Node] = []
        seen: set[str] = set()
        stack: list[tuple[Node | None, Iterator[Port]]] = [(None, map(self.source, ports))]
        while stack:
            if (port := next(stack[-1][1], None)) is None:
                ordered += filter(None, [stack.pop()[0]])
            elif (node := self.producer(port)) and node.name not in seen:
                seen.add(node.name)
                stack.append((node, iter(self.operands(node))))
        return ordered

    def _add(self, nodes: Iterable[Any], prefix: str, port: Callable[[str], Port], depth: int) -> None:
        for node in nodes:
            name, inputs = prefix + node.name, tuple(port(text) for text in node.input if not text.startswith("^"))
            called = node.attr["f"].func.name if node.op in _CALLS and "f" in node.attr else node.op
            if called in self._functions:
                results = self._inline(self._functions[called], name, inputs, depth + 1)
                self.nodes[name] = Node(name, "IdentityN", results, {})
            else:
                self.nodes[name] = Node(name, node.op, inputs, node.attr)

    def _inline(self, function: Any, name: str, inputs: tuple[Port, ...], depth: int) -> tuple[Port, ...]:
        if depth > _MAX_CALL_DEPTH or len(self.nodes) > _MAX_NODES:
            raise GraphcError(f"the function {function.signature.name} calls itself, or calls are nested too deeply")
        arguments = {argument.name: port for argument, port in zip(function.signature.input_arg, inputs, strict=False)}
        kinds = {node.name: node.op for node in function.node_def}

        def port(text: str) -> Port:
            """Inside a function, a tensor is an argument or `node:output_name:index`."""
            node, _, rest = text.partition(":")
            if node not in kinds:
                return arguments.get(node, Port(f"{name}//{node}"))
            output, _, index = rest.partition(":")
            signature = self._functions[kinds[node]].signature if kinds[node] in self._functions else None
            outputs = [each.name for each in getattr(signature or definition(kinds[node]), "output_arg", ())]
            first = outputs.index(output) if output in outputs else 0
            return Port(f"{name}//{node}", first + (int(index) if index.isdecimal() else 0))

        self._add(function.node_def, f"{name}//", port, depth)
        return tuple(port(function.ret[output.name]) for output in function.signature.output_arg)
