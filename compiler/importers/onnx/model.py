"""Opens an ONNX model, and finds the part of it that is to be imported."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError, Message
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from ...errors import GraphcError, UnsupportedError, listing, suggest
from ..base import Request
from .tensors import DamagedError, Store, is_external

NEWEST_OPSET = 28
"""onnxruntime 1.32 loads no later one, so an import could not be checked."""
_INLINE = 1024
"""The most elements of an initializer that is copied into a model which the onnx library or its runtime is given."""
_LIBRARY_ERRORS = (RuntimeError, ValueError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError)


class Model:
    """`light` is the model without its initializers and with its functions inlined, so it is never near 2 GB."""

    def __init__(self, source: Path | ModelProto, request: Request) -> None:
        whole = source if isinstance(source, ModelProto) else _parse(source)
        graph = whole.graph
        _check_text(whole)
        if not graph.output or not whole.opset_import:
            raise DamagedError("it has no outputs" if whole.opset_import else "it names no opset")
        if graph.sparse_initializer:
            raise GraphcError(f"sparse initializers are not implemented: {graph.sparse_initializer[0].values.name}")
        self.store = Store(None if isinstance(source, ModelProto) else source)
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        inputs = [each for each in graph.input if each.name not in self.initializers]
        bare = helper.make_graph(in_order(graph.node), "main", inputs, graph.output, value_info=graph.value_info)
        self.light = ModelProto(ir_version=whole.ir_version, opset_import=whole.opset_import, graph=bare)
        if whole.functions:
            # The inliner must know the initializers, to keep clear of their names and to convert what reads them.
            self.light.graph.input.extend(map(_declared, graph.initializer))
            self.light = _inlined(self.light, whole.functions)
        self.opsets = opsets_of(self.light.opset_import)
        if (opset := self.opsets.get("", 0)) > (newest := min(NEWEST_OPSET, onnx.defs.onnx_opset_version())):
            raise UnsupportedError(f"the model has opset {opset}, and the newest that can be imported here is {newest}")
        self.outputs = list(dict.fromkeys(request.to_tensors or [each.name for each in graph.output]))
        self.inputs = {each.name: each for each in inputs}
        self.nodes = list(self.light.graph.node)
        self._cut(request.from_tensors, request.to_tensors)

    def with_nodes(self, inputs: Iterable[ValueInfoProto], nodes: Sequence[NodeProto]) -> ModelProto:
        """A model of those nodes. It holds its small initializers, and declares the others as external."""
        model = ModelProto(ir_version=max(self.light.ir_version, 4), opset_import=self.light.opset_import)
        model.functions.extend(self.light.functions)
        model.graph.CopyFrom(helper.make_graph(nodes, "main", list(inputs), []))
        for tensor in _tensors_within(model.graph.node):
            if is_external(tensor):
                tensor.CopyFrom(onnx.numpy_helper.from_array(self.store.raw(tensor), tensor.name))
        used = {*self.outputs, *(name for node in nodes for name in reads(node))}
        for name in used.intersection(self.initializers).difference(each.name for each in model.graph.input):
            tensor = self.initializers[name]
            if math.prod(tensor.dims) > _INLINE:
                tensor = TensorProto(name=name, data_type=tensor.data_type, dims=tensor.dims)
                tensor.data_location = TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value="given_in_memory")
            elif is_external(tensor):
                tensor = onnx.numpy_helper.from_array(self.store.raw(tensor), name)
            model.graph.initializer.append(tensor)
        return model

    def _cut(self, starts: Sequence[str], ends: Sequence[str]) -> None:
        names = [*self.inputs, *self.initializers, *(name for node in self.nodes for name in node.output if name)]
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise DamagedError(f"more than one node writes {listing(map(repr, twice))}")
        for name in (*starts, *ends):
            if name not in names:
                raise GraphcError(f"the model has no tensor '{name}'" + suggest(name, names))
        types = self._types() if starts else {}
        missing, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if missing.intersection(node.output).difference(starts):
                kept.append(node)
                missing.update(reads(node))
        self.nodes = kept[::-1]
        if absent := missing.difference(names):
            raise DamagedError(f"no node produces {listing(sorted(map(repr, absent)))}")
        if unused := [name for name in starts if name not in missing]:
            raise GraphcError(f"the outputs do not depend on {listing(map(repr, unused))}, which --from-tensors names")
        if starts or ends:
            self.inputs = {name: each for name, each in self.inputs.items() if name in missing}
            self.inputs |= {name: types.get(name, ValueInfoProto(name=name)) for name in starts}
        for node in self.nodes:  # one that is needed for another of its outputs must not write a new input
            node.output[:] = [f"{name} (cut off)" if name in starts else name for name in node.output]

    def _types(self) -> dict[str, ValueInfoProto]:
        model = self.with_nodes(self.inputs.values(), self.nodes)
        model.graph.value_info.extend([*self.light.graph.value_info, *self.light.graph.output])
        try:
            graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        except _LIBRARY_ERRORS:
            graph = model.graph
        return {each.name: each for each in (*graph.value_info, *graph.input, *map(_declared, graph.initializer))}


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(each.domain): each.version for each in imports}


def domain_of(written: str) -> str:
    return "" if written == "ai.onnx" else written


@cache
def schema_of(op: str, opset: int, domain: str) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op, min(opset, 2**31 - 1), domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def reads(node: NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs take from around them."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {each.name for each in graph.input} | {each.name for each in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        inside = [*(name for inner in graph.node for name in reads(inner)), *(each.name for each in graph.output)]
        names += [name for name in inside if name not in own]
    return names


def in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Each node after those that it reads from. The format asks for that, but editing tools do not keep to it."""
    writers = {name: index for index, node in enumerate(nodes) for name in node.output}
    needs = {index: [writers[name] for name in reads(node) if name in writers] for index, node in enumerate(nodes)}
    if all(earlier < index for index, before in needs.items() for earlier in before):
        return list(nodes)
    try:
        return [nodes[index] for index in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        cycle = (place_of(nodes[index]) for index in error.args[1][1:])
        raise DamagedError(f"these nodes form a cycle: {listing(cycle)}") from None


def place_of(node: NodeProto) -> str:
    return node.name or next(filter(None, node.output), node.op_type)


def bind(nodes: Iterable[NodeProto], attributes: Mapping[str, AttributeProto], omitted: Collection[str] = ()) -> None:
    """Fill a body in with the attributes of its call."""
    for node in list(_nested(nodes)):
        node.input[:] = ["" if name in omitted else name for name in node.input]
        for attribute in list(node.attribute):
            if attribute.ref_attr_name in attributes:
                name = attribute.name
                attribute.CopyFrom(attributes[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                node.attribute.remove(attribute)


def _declared(tensor: TensorProto) -> ValueInfoProto:
    return helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)


def _parse(path: Path) -> ModelProto:
    try:
        return onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise GraphcError(f"cannot read {path}: {error.strerror}") from None
    except DecodeError:
        with path.open("rb") as file:
            pointer = file.read(64).startswith(b"version https://git-lfs")
        raise DamagedError("it is a Git LFS pointer" if pointer else "it is cut short, or of another format") from None


def _check_text(message: Message) -> None:
    """protobuf hands out a damaged name as bytes."""
    for field in message.DESCRIPTOR.fields:
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) and field.name != "doc_string":
            value = getattr(message, field.name)
            single = isinstance(value, str | bytes | Message)
            for item in [value] * message.HasField(field.name) if single else value:
                if isinstance(item, bytes):
                    raise DamagedError(f"the {field.name} {item[:60]!r} is not text")
                if isinstance(item, Message):
                    _check_text(item)


def _nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from _nested(graph.node)


def _tensors_within(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
    for node in _nested(nodes):
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        yield from (tensor for graph in subgraphs(node) for tensor in graph.initializer)


def _inlined(model: ModelProto, functions: Sequence[FunctionProto]) -> ModelProto:
    defined = {(each.domain, each.name, each.overload): each for each in functions}
    calls = {key: list(map(_callee, _nested(function.node))) for key, function in defined.items()}
    try:
        TopologicalSorter(calls).prepare()
    except CycleError as error:
        raise DamagedError(f"the function {error.args[1][0][1]} calls itself") from None
    imported = opsets_of(model.opset_import)
    for each in (each for function in functions for each in function.opset_import):
        if domain_of(each.domain) not in imported:
            imported[domain_of(each.domain)] = each.version
            model.opset_import.append(each)
    for function in _specialised(model.graph.node, defined):
        for each in function.opset_import:  # to convert a body, the inliner needs types that it may not find
            if _means_the_same(function, domain := domain_of(each.domain), each.version, imported[domain]):
                each.version = imported[domain]
        model.functions.append(function)
    try:
        return onnx.inliner.inline_local_functions(model, convert_version=True)
    except _LIBRARY_ERRORS as error:
        raise DamagedError(f"its functions cannot be inlined: {error}") from None


def _callee(node: NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def _specialised(
    nodes: Iterable[NodeProto], defined: Mapping[tuple[str, str, str], FunctionProto]
) -> list[FunctionProto]:
    """Points each call at an overload that holds its attributes, as the inliner drops a function's defaults."""
    made: dict[tuple[object, ...], FunctionProto] = {}
    pending = list(_nested(nodes))
    while pending:
        node = pending.pop()
        if (function := defined.get(_callee(node))) is None:
            continue
        key = *_callee(node), *(each.SerializeToString() for each in node.attribute)
        if key not in made:
            made[key] = own = copy.deepcopy(function)
            own.overload = f"call_{len(made)}"
            bind(own.node, {each.name: each for each in (*function.attribute_proto, *node.attribute)})
            pending += _nested(own.node)
        node.overload = made[key].overload
    return list(made.values())


def _means_the_same(function: FunctionProto, domain: str, *opsets: int) -> bool:
    ops = {node.op_type for node in _nested(function.node) if domain_of(node.domain) == domain}
    schemas = ([schema_of(op, opset, domain) for opset in opsets] for op in ops)
    return all(len({schema and schema.since_version for schema in each}) == 1 for each in schemas)
