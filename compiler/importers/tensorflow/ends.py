"""Finds the inputs and the outputs of a graph, and says where to cut off what a spec cannot express."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...dims import Size
from ...errors import GraphcError, listing
from ...ir import Value
from ...tensor_tables import read_names
from ..base import InputForm, Request
from ..translate.builder import dtype_named
from ..translate.fitting import FittingBuilder
from .call import dtype_of
from .graph import Graph, Node, Port
from .session import inferred
from .tensors import Stored, Tensor, held

PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
_NEVER_OUTPUTS = (*PLACEHOLDERS, "Const", "NoOp", "Assert", "PlaceholderWithDefault", "HashTableV2", "PrintV2")
_SETTING_UP = ("Assign", "Save", "Restore", "InitializeTable", "LookupTableImport", "VarIsInitialized")
_RETURNED = re.compile(r"Identity(_\d+)?")
"""What tf.function calls its results."""
_SAMPLE_BATCH, _SAMPLE_SIDE, _SAMPLE_LENGTH = 2, 64, 16


def find_outputs(graph: Graph, path: Path, request: Request, notes: list[str]) -> list[Port]:
    names, table = list(request.to_tensors), path.with_name("output_tensors.csv")
    if not names and path.name == "model.pb" and table.is_file():
        names = read_names(table)
        notes.append(f"The outputs are those in {table.name}.")
    if names:
        return list(dict.fromkeys(map(graph.find, names)))
    read = {Port.parse(text.lstrip("^")).node for node in graph.outer.values() for text in node.input}
    last = [graph.nodes[name] for name in graph.outer if name not in read]
    last = [node for node in last if node.op not in _NEVER_OUTPUTS and not node.op.startswith(_SETTING_UP)]
    ports = [Port(node.name, index) for node in last for index in range(node.output_count)]
    ports = [port for port in ports if port not in graph.skipped]
    # Freezing leaves behind the reads of variables that only training used.
    ports = [port for port in ports if _RETURNED.fullmatch(port.node) or not graph.made_by(port, "Const")]
    if not ports:
        raise GraphcError(f"{path} has no tensor that looks like an output; name some with --to-tensors")
    return ports


class AgreementError(Exception):
    """A node needs an unknown size to equal another, so the builder is out of date."""

    def __init__(self, label: str, other: str | int) -> None:
        self.label, self.other = label, other


class AgreeingBuilder(FittingBuilder):
    """A graph does not say which of its unknown sizes are equal, as the lengths of ids and of their mask are."""

    def __init__(self, name: str, agreed: Mapping[str, str | int]) -> None:
        super().__init__(name)
        self.agreed = agreed
        """What earlier builders found some of those sizes to be: another one's label, or a number."""
        self.labels_of_dims: dict[Size, str] = {}
        self.unnamed: list[Size] = []
        """The dims that --input does not name, in the order of the inputs."""
        self.measured: dict[Size, int] = {}
        """Their sizes in the example inputs."""

    def fit(self, x: Value, axis: int, size: Size) -> Value:
        pair = (x.shape[axis], size)
        samples = {each if isinstance(each, int) else self.measured.get(each) for each in pair} - {None}
        if pair[0] != pair[1] and len(samples) < 2 and (free := [dim for dim in self.unnamed if dim in pair]):
            other = pair[pair[0] == free[-1]]
            if isinstance(other, int) or other in self.labels_of_dims:
                label = self.labels_of_dims[free[-1]]
                raise AgreementError(label, other if isinstance(other, int) else self.labels_of_dims[other])
        return super().fit(x, axis, size)


class Inputs:
    """Declares inputs. An unknown size becomes a free dim, and the leading ones are all `batch`."""

    def __init__(self, builder: AgreeingBuilder, graph: Graph, ports: Sequence[Port], request: Request) -> None:
        self.builder, self.graph, self.request, self.alone = builder, graph, request, len(ports) == 1
        self._samples: dict[str, int] = {}
        self.forms = {graph.find(name): form for name, form in request.input_forms.items()}
        named = {repr(port): port for port in ports}
        examples = request.examples_by_name(list(named)) or {}
        self.examples = {named.get(name) or graph.find(name): example for name, example in examples.items()}
        if strangers := [repr(port) for port in (*self.forms, *self.examples) if port not in ports]:
            raise GraphcError(f"{listing(strangers)} is not an input; the graph takes {listing(map(repr, ports))}")

    def declare(self, port: Port) -> Tensor:
        form, example = self.forms.get(port), self.examples.get(port)
        sizes = None if example is None else tuple(np.shape(example))
        number, declared = inferred(self.graph, port)
        dtype = dtype_of(number) if number else form.dtype if form else None
        if dtype is None and example is not None and hasattr(example, "dtype"):
            dtype = dtype_named(example.dtype)
        if form and form.dtype not in (None, dtype):
            raise GraphcError(f"the input '{port}' is {dtype} in the graph, and --input says {form.dtype}")
        shape = form.shape if form else sizes if declared is None else declared
        if shape is None or dtype is None:
            raise GraphcError(
                f"the graph does not give the shape or the dtype of '{port}'; add --input {port}=SHAPE:DTYPE"
            )
        for other in (declared, sizes):
            if other is not None and not _fits(shape, other):
                raise GraphcError(f"the input '{port}' cannot be both {list(other)} and {list(shape)}")
        samples = sizes or [None] * len(shape)
        axes = [self._size(port, form, shape, axis, samples[axis]) for axis in range(len(shape))]
        return held(self.builder, self.builder.input(repr(port), dtype, axes))

    def _size(self, port: Port, form: InputForm | None, shape: Sequence[Any], axis: int, sample: int | None) -> Size:
        if isinstance(label := shape[axis], int):
            return label
        builder, unnamed = self.builder, label is None
        usual = _SAMPLE_BATCH if axis == 0 else _SAMPLE_SIDE if len(shape) == 4 else _SAMPLE_LENGTH
        if label is None and axis == 0 and sample in (None, self._samples.get("batch", sample)):
            label = "batch"
        elif label is None:
            words = {1: "height", 2: "width"} if len(shape) == 4 else {1: "length"}
            word = words.get(axis, f"size_{axis}")
            label = word if self.alone else f"{port}_{word}"
        chosen = self._samples.setdefault(label, sample or self.request.sample_sizes.get(label, usual))
        while label in builder.agreed:
            label = builder.agreed[label]
        if isinstance(label, int):
            return label
        dim = builder.dim(label, sample or self.request.sample_sizes.get(label, chosen))
        builder.labels_of_dims[dim] = label
        if unnamed and not any(label in each.shape for each in self.forms.values()) and dim not in builder.unnamed:
            builder.unnamed.append(dim)
        if sample:
            builder.measured[dim] = sample
        return dim


def _fits(a: Sequence[Any], b: Sequence[Any]) -> bool:
    fixed = [(x, y) for x, y in zip(a, b, strict=False) if isinstance(x, int) and isinstance(y, int)]
    return len(a) == len(b) and all(x == y for x, y in fixed)


def where_to_cut(
    graph: Graph, nodes: Sequence[Node], outputs: Sequence[Port], refused: Collection[str], made: Mapping[Port, Tensor]
) -> str:
    """What is refused before any weight is used can be cut off from the front, and the rest from the back."""
    learned: set[str] = set()
    early: set[str] = set()
    after_late: set[str] = set()
    ends: list[Port] = []
    for node in nodes:
        operands = graph.operands(node)
        if isinstance(made.get(Port(node.name)), Stored) or any(port.node in learned for port in operands):
            learned.add(node.name)
        bad = node.name in refused or _has_foreign_dtype(node)
        if any(port.node in after_late for port in operands):
            after_late.add(node.name)
        elif bad and node.name in learned:
            after_late.add(node.name)
            ends += [port for port in operands if port.node in learned and not isinstance(made.get(port), Stored)]
        elif bad:
            early.add(node.name)
    if ends:
        ends += [port for port in outputs if graph.source(port).node not in after_late]
    front = {node.name for node in graph.leading_to(map(Port, early))}
    kept = [node for node in nodes if node.name not in front and node.name not in after_late]
    starts = [port for node in kept for port in graph.operands(node) if port.node in early]
    options = _option("--from-tensors", [*graph.given, *starts] if starts else [], graph)
    options += _option("--to-tensors", ends, graph)
    loops = any(node.op in ("NextIteration", "While", "StatelessWhile") for node in nodes)
    advice = "Loops are not imported. For a Keras recurrent layer, set unroll=True to remove the loop.\n" * loops
    if not loops and any(node.op in ("Merge", "If", "StatelessIf") for node in nodes):
        advice += (
            "A branch is imported only if it uses Switch and Merge, "
            "and its condition is a constant or a placeholder's default.\n"
        )
    advice += "Leave these nodes out with --from-tensors and --to-tensors"
    return f"{advice}, for instance:\n  {' '.join(options)}" if options else f"{advice}."


def _has_foreign_dtype(node: Node) -> bool:
    try:
        for name in node.attrs:
            if node.attrs[name].type:
                dtype_of(node.attrs[name].type)
    except GraphcError:
        return True
    return False


def _option(flag: str, ports: Iterable[Port], graph: Graph) -> list[str]:
    names = dict.fromkeys(repr(port) for port in ports if port.node in graph.outer)
    return [flag, shlex.quote(",".join(names))] if names else []
