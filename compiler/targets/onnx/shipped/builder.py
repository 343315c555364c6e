"""Turns the calls that model.py makes into an ONNX file. It is the same for every model."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes  # noqa: F401 (gives numpy its bfloat16 and int4)
import numpy as np
import onnx
from manifest import Entry, Manifest
from numpy.typing import NDArray
from onnx import helper
from safetensors.numpy import load_file

END = 2**63 - 1
EMBEDDED_BYTES = 1 << 28
"""A model with more than this keeps its weights in a file beside it."""
SMALL_BYTES = 1024
ALIGNMENT = 1 << 16
"""External tensors start at multiples of this, so that a runtime can map them into memory."""

Arrays = Mapping[str, NDArray[Any]]
Operand: TypeAlias = "Tensor | list[Size | int] | None"

_serial = itertools.count()


class Tensor:
    """The result of a `node`, a stored `array`, or with neither a graph input.

    With `packed`, the array holds only the bytes of a tensor of that dtype and shape.
    """

    def __init__(
        self, name: str = "", node: Node | None = None, array: NDArray[Any] | None = None, packed: Entry | None = None
    ) -> None:
        self.name, self.node, self.array, self.packed = name, node, array, packed


class Node:
    def __init__(self, op_type: str, inputs: Sequence[Operand], outputs: int, attributes: Mapping[str, Any]) -> None:
        self.inputs = [_sizes(x) if isinstance(x, list) else x for x in inputs if x is not None]
        self.omitted = [position for position, x in enumerate(inputs) if x is None]
        self.serial, self.op_type, self.attributes = next(_serial), op_type, attributes
        self.outputs = [Tensor(node=self) for _ in range(outputs)]


class _Operators:
    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        def add_node(*inputs: Operand, outputs: int = 1, **attributes: object) -> Tensor | list[Tensor]:
            results = Node(op_type, inputs, outputs, attributes).outputs
            return results if outputs > 1 else results[0]

        return add_node


op = _Operators()


def literal(value: object, dtype: str) -> Tensor:
    return Tensor(array=np.array(value, dtype))


class Size:
    """A size that is known at run time: an int64 tensor of one element, with Python's arithmetic."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __add__(self, other: Size | int) -> Size:
        return Size(op.Add([self], [other]))

    def __mul__(self, other: Size | int) -> Size:
        return Size(op.Mul([self], [other]))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return Size(op.Neg([self]))

    def __sub__(self, other: Size | int) -> Size:
        return Size(op.Sub([self], [other]))

    def __rsub__(self, other: int) -> Size:
        return Size(op.Sub([other], [self]))

    def __floordiv__(self, other: Size | int) -> Size:
        return Size(op.Div(op.Sub([self], op.Mod([self], [other])), [other]))  # Div alone rounds toward zero

    def __rfloordiv__(self, other: int) -> Size:
        return Size(_sizes([other])) // self


class shape:
    """`shape(x)[axis]` is a Size."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __getitem__(self, axis: int) -> Size:
        return Size(op.Shape(self.tensor, start=axis, end=axis + 1))


def smaller(a: Size | int, b: Size | int) -> Size:
    return Size(op.Min([a], [b]))


def larger(a: Size | int, b: Size | int) -> Size:
    return Size(op.Max([a], [b]))


def scalar(size: Size | int) -> Tensor:
    return op.Squeeze([size]) if isinstance(size, Size) else literal(size, "int64")


def _sizes(sizes: Sequence[Size | int]) -> Tensor:
    if not any(isinstance(size, Size) for size in sizes):
        return literal(sizes, "int64")
    parts = [size.tensor if isinstance(size, Size) else literal([size], "int64") for size in sizes]
    return op.Concat(*parts, axis=0) if len(parts) > 1 else parts[0]


class Scope:
    """The names within one call. All the scopes of a model share `stored`, its tensors by full name."""

    def __init__(self, stored: Mapping[str, Any], prefix: str = "") -> None:
        self.stored, self.prefix = stored, prefix

    def inside(self, *parts: str | int) -> Scope:
        return Scope(self.stored, self.prefix + "".join(f"{part}." for part in parts))

    def weight(self, name: str) -> Any:
        return self.stored[self.prefix + name]

    state = weight

    def constant(self, name: str, dtype: str) -> Any:
        tensor = self.weight(name)
        tensor.array = tensor.array.astype(dtype, copy=False)
        return tensor

    def name(self, names: str | list[str], tensors: Any) -> Any:
        for name, tensor in zip(names, tensors, strict=True) if isinstance(names, list) else [(names, tensors)]:
            tensor.name = self.prefix + name
        return tensors


class Signature(NamedTuple):
    """What the file calls each output and each new state, by their names in the spec. Inputs keep theirs."""

    path: Path
    outputs: dict[str, str]
    updates: dict[str, str]
    in_place: set[str]
    """The state whose new value may be given the memory of the old one."""


def export(
    forward: Callable[..., dict[str, Tensor]], source: Path, opset: int, weights: Arrays, path: Path
) -> Signature:
    """Call `forward` and write the graph that it builds. `source` is the folder of the manifest and the constants."""
    manifest = Manifest.read(source)
    constants = source / "constants.safetensors"
    arrays = {**(load_file(constants) if constants.exists() else {}), **{n: weights[n] for n in manifest.weights}}
    declared = {**manifest.inputs, **manifest.state}
    inputs = {name: Tensor(name) for name in declared}
    cells = {name: SimpleNamespace(value=inputs[name]) for name in manifest.state}
    scope = Scope({**{name: Tensor(name, array=array) for name, array in arrays.items()}, **cells})
    outputs = forward(scope, *(inputs[name] for name in manifest.inputs))
    updates = {name: cell.value for name, cell in cells.items() if cell.value is not inputs[name]}

    names = _Names()
    graph_inputs = [_declare(names.give(tensor, name), declared[name]) for name, tensor in inputs.items()]
    results, graph_outputs, signature = [], [], Signature(path, {}, {}, set())
    for found, tensors, suffix, entries in (
        (signature.outputs, outputs, "", manifest.outputs),
        (signature.updates, updates or ({} if outputs else {name: inputs[name] for name in cells}), ".next", declared),
    ):
        for name, tensor in tensors.items():
            results.append(op.Identity(tensor) if tensor in names or tensor.node is None else tensor)
            found[name] = names.give(results[-1], name + suffix)
            graph_outputs.append(_declare(found[name], entries[name]))

    nodes, initializers = _lay_out(results, names)
    signature.in_place.update(_written_in_place(nodes, signature.updates))
    graph = helper.make_graph(nodes, manifest.data["name"], graph_inputs, graph_outputs)
    opsets = [helper.make_opsetid("", opset)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets))
    model.producer_name, model.producer_version = "graphc", manifest.data["graphc_version"]
    _save(model, initializers, path)
    return signature


def _written_in_place(nodes: Sequence[onnx.NodeProto], updates: Mapping[str, str]) -> Iterator[str]:
    """The state that one ScatterND updates, and whose old value is read only to make the rows for that."""
    makers = {name: node for node in nodes for name in node.output}
    readers = Counter(name for node in nodes for name in node.input)
    for name, new in updates.items():
        if (write := makers[new]).op_type == "ScatterND" and write.input[0] == name and readers[name] == 2:
            source = write.input[2]
            while source in makers:
                source = makers[source].input[0]
            if source == name:
                yield name


class _Names(dict[Tensor, str]):
    def __init__(self) -> None:
        self._taken: set[str] = set()

    def give(self, tensor: Tensor, wish: str) -> str:
        if tensor not in self:
            candidates = itertools.chain([wish], (f"{wish}_{count}" for count in itertools.count(2)))
            self[tensor] = next(name for name in candidates if name not in self._taken)
            self._taken.add(self[tensor])
        return self[tensor]


def _declare(name: str, entry: Entry) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(entry["dtype"]))
    return helper.make_tensor_value_info(name, kind, entry["shape"])


def _lay_out(results: Sequence[Tensor], names: _Names) -> tuple[list[onnx.NodeProto], dict[str, Tensor]]:
    """The nodes that the results depend on, in the order in which they were made, and the tensors that those read."""
    needed: set[Node] = set()
    pending = [tensor.node for tensor in results]
    while pending:
        if (node := pending.pop()) is not None and node not in needed:
            needed.add(node)
            pending += (tensor.node for tensor in node.inputs)
    nodes = sorted(needed, key=lambda node: node.serial)
    for tensor in (tensor for node in nodes for tensor in (*node.inputs, *node.outputs) if tensor.name):
        names.give(tensor, tensor.name)
    for node in reversed(nodes):  # a tensor that the spec does not name is called after its reader
        for tensor in node.outputs:
            names.give(tensor, node.op_type)
        for tensor in node.inputs:
            names.give(tensor, f"{names[node.outputs[0]]}/{tensor.node.op_type if tensor.node else 'constant'}")
    protos = []
    for node in nodes:
        inputs, outputs = ([names[tensor] for tensor in tensors] for tensors in (node.inputs, node.outputs))
        for position in node.omitted:
            inputs.insert(position, "")
        protos.append(helper.make_node(node.op_type, inputs, outputs, outputs[0], **node.attributes))
    return protos, {names[x]: x for node in nodes for x in node.inputs}


def _save(model: onnx.ModelProto, tensors: Mapping[str, Tensor], path: Path) -> None:
    """Large arrays are added after the shapes are inferred, and external ones never pass through protobuf."""
    ports = len(model.graph.input)
    arrays = {name: tensor.array for name, tensor in tensors.items() if tensor.array is not None}
    initializers = {}
    for name, array in arrays.items():
        entry = tensors[name].packed or {"dtype": array.dtype, "shape": array.shape}
        port = _declare(name, entry)
        initializers[name] = {"name": name, "dims": entry["shape"], "data_type": port.type.tensor_type.elem_type}
        if array.nbytes <= SMALL_BYTES:
            model.graph.initializer.add(**initializers[name], raw_data=array.tobytes())
        else:  # an input for now, since inference would look for the values of an initializer of integers
            model.graph.input.append(port)
    model = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
    large = [(model.graph.initializer.add(**initializers[p.name]), arrays[p.name]) for p in model.graph.input[ports:]]
    del model.graph.input[ports:]
    if sum(array.nbytes for _, array in large) <= EMBEDDED_BYTES:
        for tensor, array in large:
            tensor.raw_data = array.tobytes()
    else:
        with open(f"{path}.data", "wb") as file:
            for tensor, array in large:
                file.write(bytes(-file.tell() % ALIGNMENT))
                place = {"location": f"{path.name}.data", "offset": file.tell(), "length": array.nbytes}
                tensor.data_location = onnx.TensorProto.EXTERNAL
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
                file.write(np.ascontiguousarray(array).view(np.uint8).data)
    path.write_bytes(model.SerializeToString())
