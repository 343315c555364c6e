"""A frozen TensorFlow GraphDef."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...dtypes import BF16
from ...errors import GraphcError, UnsupportedError, listing
from ..base import Imported, Original, Request
from ..common.complex import Complex
from ..to_spec import finishing
from ..translate.builder import ForeignDTypeError, GraphBuilder
from ..translate.steps import Step, translate
from . import complex, elementwise, indexing, resize, session  # noqa: F401 - they fill the table
from .branches import decide_branches
from .call import CONVERTERS, Call
from .ends import PLACEHOLDERS, AgreeingBuilder, AgreementError, Inputs, find_outputs, where_to_cut
from .formulas import Formulas
from .graph import FREEZE, Graph, Node, Port, library, read_graph_def
from .names import Names
from .spatial import undo_space_to_batch
from .tensors import Tensor, stored

_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")


def read(source: Path, request: Request) -> Imported:
    request.allow_only("a TensorFlow graph", "example_inputs", "input_forms", "from_tensors", "to_tensors")
    graph, notes = Graph(read_graph_def(source)), list[str]()
    cuts = list(dict.fromkeys(map(graph.find, request.from_tensors)))
    optional = [port for port in map(graph.find, request.input_forms) if _is_optional(graph, port)]
    graph.given = {*cuts, *optional}
    decide_branches(graph)
    outputs = find_outputs(graph, source, request, notes)
    if skipped := [repr(port) for port in outputs if port in graph.skipped]:
        raise GraphcError(f"the graph never computes {listing(skipped)}: its condition takes the other branch")
    graph.nodes = {name: undo_space_to_batch(graph, node) for name, node in graph.nodes.items()}
    graph.nodes = {name: elementwise.undo_sort_keys(graph, node, outputs) for name, node in graph.nodes.items()}
    nodes = graph.leading_to(outputs)
    _refuse_variables(source, nodes)

    readers = Counter([*map(graph.source, outputs), *(port for node in nodes for port in graph.operands(node))])
    if idle := [repr(port) for port in cuts if port not in readers]:
        raise GraphcError(f"the outputs do not depend on {listing(idle)}, which --from-tensors names")
    ports = [Port(name) for name, node in graph.outer.items() if node.op in PLACEHOLDERS and Port(name) in readers]
    ports = list(dict.fromkeys([*cuts, *ports, *(port for port in optional if port in readers)]))
    agreed: dict[str, str | int] = {}
    while True:
        builder = AgreeingBuilder(source.stem, agreed)
        inputs, translation = Inputs(builder, graph, ports, request), _Translation(builder, graph, nodes, readers)
        translation.declare(inputs, ports)
        try:
            translation.run(outputs)
            break
        except AgreementError as found:
            agreed[found.label] = found.other
    if equations := [f"{label} = {other}" for label, other in agreed.items()]:
        notes.append(f"The model's nodes need {', '.join(equations)}, so the spec's inputs have those sizes.")
    tensors = translation.tensors
    for port in outputs:
        builder.path = ""
        if isinstance(tensors[graph.source(port)], Complex):
            raise UnsupportedError(
                f"the output '{port}' is complex, and a spec has no complex dtype; "
                "make its real and imaginary parts two outputs"
            )
        builder.output(repr(port), tensors[graph.source(port)].plain)
    builder.notes += notes + _left_out(graph, [] if cuts else ports)

    run = functools.partial(session.run, graph, {port: tensors[port].dtype for port in ports}, outputs)
    examples = {repr(port): example for port, example in inputs.examples.items()}
    return finishing.conclude(builder, Original("TensorFlow", run, examples or None))


def _is_optional(graph: Graph, port: Port) -> bool:
    return graph.nodes[port.node].op == "PlaceholderWithDefault"


def _refuse_variables(source: Path, nodes: Sequence[Node]) -> None:
    handle = library().resource.as_datatype_enum
    captured = [node for node in nodes if node.op in PLACEHOLDERS and Call(GraphBuilder(""), node)["dtype"] == handle]
    if names := [node.name for node in nodes if node.op in _VARIABLES or node in captured]:
        raise GraphcError(f"{source} is not frozen: it holds no values for the variables {listing(names, 4)}; {FREEZE}")


def _left_out(graph: Graph, inputs: Sequence[Port]) -> list[str]:
    notes = []
    idle = [name for name, node in graph.outer.items() if node.op in PLACEHOLDERS and Port(name) not in inputs]
    if inputs and idle:
        notes.append(f"No output depends on these inputs, so the spec lacks them: {listing(idle)}.")
    if names := [name for name in graph.outer if _is_optional(graph, Port(name)) and Port(name) not in graph.given]:
        notes.append(f"These optional inputs keep their default values, unless --input names them: {listing(names)}.")
    if names := [name for name, node in graph.nodes.items() if node.op in ("Assert", "CheckNumerics")]:
        notes.append(f"The graph's Assert and CheckNumerics nodes are left out: {listing(names, 4)}.")
    return notes


class _Translation:
    def __init__(self, builder: GraphBuilder, graph: Graph, nodes: Sequence[Node], readers: Counter[Port]) -> None:
        self.builder, self.graph, self.nodes, self.readers = builder, graph, nodes, readers
        self.names = Names(nodes)
        self.tensors: dict[Port, Tensor] = {}
        self.refused: set[str] = set()
        self.formulas = Formulas(builder, graph, self.tensors)

    def declare(self, inputs: Inputs, ports: Sequence[Port]) -> None:
        for port in ports:
            try:
                self.tensors[port] = inputs.declare(port)
            except ForeignDTypeError as error:
                if port in self.graph.given:  # else it is listed with the rest that must be cut off
                    raise GraphcError(f"'{port}' cannot be an input: {error.message}") from None

    def run(self, outputs: Sequence[Port]) -> None:
        written = {port.node: port.output + 1 for port in sorted(self.readers)}  # the last output that is read counts
        steps = [self._step(node, written[node.name]) for node in self.nodes]
        wanted = [self.graph.source(port) for port in outputs]
        try:
            translate(self.builder, steps, self.tensors, wanted)
        except UnsupportedError as error:
            advice = where_to_cut(self.graph, self.nodes, outputs, self.refused, self.tensors)
            raise UnsupportedError(f"{error.message}\n{advice}") from None
        if not all(port in self.tensors for port in wanted):
            stuck = next(node.name for node in self.nodes if Port(node.name) not in self.tensors)
            raise GraphcError(f"the graph has a cycle: '{stuck}' is computed from itself")

    def _step(self, node: Node, count: int) -> Step:
        known = node.op in CONVERTERS or node.op in ("Const", *PLACEHOLDERS)
        if not known:
            self.refused.add(node.name)
        writes = [Port(node.name, index) for index in range(count)]
        convert = functools.partial(self._convert, node) if known else None
        return Step(node.op, node.name, self.names.path(node), self.graph.operands(node), writes, convert)

    def _convert(self, node: Node) -> Sequence[Any]:
        ports = self.graph.operands(node)
        c = Call(self.builder, node, [self.readers[port] == 1 for port in ports])
        self.refused.add(node.name)
        try:
            operands = [self.tensors[port] for port in ports]
            if node.op not in CONVERTERS:
                results = self._constant(c)
            elif any(isinstance(x, Complex) for x in operands) or (node.op == "Cast" and complex.is_complex(c["DstT"])):
                results = complex.converted(c, operands)
                c.refuse_unread()
            else:
                results = CONVERTERS[node.op](c, *operands)
                results = self.formulas.ending_at(c) or results
                c.refuse_unread()
        except (TypeError, IndexError, ValueError) as error:
            if type(error) not in (TypeError, IndexError, ValueError):
                raise
            raise GraphcError(f"its operands or attributes do not fit it ({error})") from error
        self.refused.remove(node.name)
        return [results] if isinstance(results, Tensor | Complex) else results

    def _constant(self, c: Call) -> Any:
        """A placeholder gets here only if a spec lacks its dtype."""
        if c.node.op == "Const" and complex.is_complex(c["dtype"]):
            return complex.constant(c, library().make_ndarray(c["value"]))
        dtype = c.dtype("dtype")
        array = library().make_ndarray(c["value"])
        return stored(
            self.builder, array.astype(np.float32) if dtype is BF16 else array, dtype, self.names.label(c.node)
        )
