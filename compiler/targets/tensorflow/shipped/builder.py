"""Turns the calls that model.py makes into a GraphDef with the spec's names, and with no weights in it yet."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from manifest import Entry, Manifest
from numpy.typing import NDArray
from quiet import tf

RESERVED = "saved_model/"
"""No name in the traced graph starts with this."""

Arrays = Mapping[str, NDArray[Any]]
Forward = Callable[..., Mapping[str, Any]]
GraphDef = Any


class Traced(NamedTuple):
    """Every input, state tensor and stored array is a placeholder. The dicts lead from the spec's names to nodes."""

    graph_def: GraphDef
    inputs: dict[str, str]
    outputs: dict[str, str]
    state: dict[str, str]
    updates: dict[str, str]
    arrays: Arrays
    """By node."""


class Scope:
    """The names within one call. All the scopes of a model share its `trace`."""

    def __init__(self, trace: _Trace, prefix: str = "") -> None:
        self.trace, self.prefix = trace, prefix

    def inside(self, *parts: str | int) -> Scope:
        return Scope(self.trace, self.prefix + "".join(f"{part}." for part in parts))

    def weight(self, name: str) -> tf.Tensor:
        return self.trace.stored(self.prefix + name)

    def constant(self, name: str, dtype: str) -> tf.Tensor:
        return self.trace.stored(self.prefix + name, dtype)

    def state(self, name: str) -> SimpleNamespace:
        return self.trace.cells[self.prefix + name]

    def name(self, names: str | list[str], tensors: Any) -> Any:
        if isinstance(names, list):
            return [self.name(name, tensor) for name, tensor in zip(names, tensors, strict=True)]
        return self.trace.named(tensors, self.prefix + names)


def trace(forward: Forward, manifest: Manifest, arrays: Arrays) -> Traced:
    with tf.Graph().as_default() as graph:
        return _Trace(graph, arrays).run(forward, manifest)


def static_shape(entry: Entry) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in entry["shape"]]


class _Trace:
    def __init__(self, graph: tf.Graph, given: Arrays) -> None:
        self.graph, self.given = graph, given
        self.wishes: dict[tf.Operation, str] = {}
        self.arrays: dict[tf.Operation, NDArray[Any]] = {}
        self.tensors: dict[str, tf.Tensor] = {}

    def placeholder(self, name: str, dtype: str, shape: Sequence[int | None]) -> tf.Tensor:
        return self.named(tf.compat.v1.placeholder(dtype, shape), name)

    def named(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        """A node has one name, so a tensor that shares its node gets one of its own."""
        if tensor.op in self.wishes or len(tensor.op.outputs) > 1:
            tensor = tf.identity(tensor)
        self.wishes[tensor.op] = name
        return tensor

    def stored(self, name: str, dtype: str | None = None) -> tf.Tensor:
        if name not in self.tensors:
            array = self.given[name].astype(dtype or self.given[name].dtype, copy=False)
            self.tensors[name] = self.placeholder(name, array.dtype.name, array.shape)
            self.arrays[self.tensors[name].op] = array
        return self.tensors[name]

    def run(self, forward: Forward, manifest: Manifest) -> Traced:
        inputs, state = (
            {name: self.placeholder(name, entry["dtype"], static_shape(entry)) for name, entry in entries.items()}
            for entries in (manifest.inputs, manifest.state)
        )
        self.cells = {name: SimpleNamespace(value=tensor) for name, tensor in state.items()}
        outputs = forward(Scope(self), *inputs.values())
        updates = {name: cell.value for name, cell in self.cells.items() if cell.value is not state[name]}
        self.rearrange_stored()
        outputs = {
            name: x if self.wishes.get(x.op) == name and x.op not in self.arrays else self.named(tf.identity(x), name)
            for name, x in outputs.items()
        }
        updates = {name: self.named(tf.identity(x), f"{name}.next") for name, x in updates.items()}
        groups = inputs, outputs, state, updates
        graph_def, names = self.lay_out([tensor for group in groups for tensor in group.values()])
        arrays = {name: self.arrays[op] for op, name in names.items() if op in self.arrays}
        inputs, outputs, state, updates = ({key: names[x.op] for key, x in group.items()} for group in groups)
        return Traced(graph_def, inputs, outputs, state, updates, arrays)

    def rearrange_stored(self) -> None:
        """A transpose or a reshape of a stored array is done here, once."""
        for op in self.graph.get_operations():
            rearranges = op.type in ("Transpose", "Reshape") and op.inputs[0].op in self.arrays
            if rearranges and (argument := tf.get_static_value(op.inputs[1])) is not None:
                self.arrays[op] = getattr(self.arrays[op.inputs[0].op], op.type.lower())(argument)
                self.wishes.setdefault(op, f"{self.wishes[op.inputs[0].op]}/{op.type}")

    def reads(self, op: tf.Operation) -> Sequence[tf.Tensor]:
        return () if op in self.arrays else op.inputs

    def lay_out(self, kept: Sequence[tf.Tensor]) -> tuple[GraphDef, dict[tf.Operation, str]]:
        """A GraphDef of what those tensors depend on, and the name of each op in it. They get first pick of names."""
        needed, pending = set(), [tensor.op for tensor in kept]
        while pending:
            if (op := pending.pop()) not in needed:
                needed.add(op)
                pending += (tensor.op for tensor in self.reads(op))
        ordered = [op for op in self.graph.get_operations() if op in needed]
        names = _Names()
        for op in (*(tensor.op for tensor in kept), *(op for op in ordered if op in self.wishes)):
            names.give(op, self.wishes.get(op, op.type))
        for op in reversed(ordered):  # a tensor that the spec does not name is called after the one that it goes into
            for tensor in self.reads(op):
                names.give(tensor.op, f"{names[op].partition('/')[0]}/{tensor.op.type}")

        graph_def = self.graph.as_graph_def()
        del graph_def.node[:]
        for op in ordered:
            if op in self.arrays:
                node = graph_def.node.add(op="Placeholder")
                node.attr["dtype"].type = op.outputs[0].dtype.as_datatype_enum
            else:
                node = graph_def.node.add(op=op.type, attr=_attributes(op))
            node.name = names[op]
            node.input.extend(names[x.op] + (f":{x.value_index}" if x.value_index else "") for x in self.reads(op))
        return graph_def, {op: names[op] for op in ordered}


def _attributes(op: tf.Operation) -> dict[str, Any]:
    """Without those that have their defaults, which an older TensorFlow may not know."""
    defaults = {entry.name: entry.default_value for entry in op.op_def.attr if entry.HasField("default_value")}
    return {name: value for name, value in op.node_def.attr.items() if value != defaults.get(name)}


class _Names(dict[Any, str]):
    def __init__(self) -> None:
        self.taken: set[str] = set()

    def give(self, op: tf.Operation, wish: str) -> None:
        """TensorFlow allows few characters in a name, and fewer at its start."""
        if op not in self:
            legal = re.sub(r"[^A-Za-z0-9_./-]", "_", wish)
            legal = legal if legal[:1].isalnum() and not legal.startswith(RESERVED) else f"t{legal}"
            candidates = itertools.chain([legal], (f"{legal}_{count}" for count in itertools.count(2)))
            self[op] = next(name for name in candidates if name not in self.taken)
            self.taken.add(self[op])
