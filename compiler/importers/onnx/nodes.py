"""Hands each ONNX node to its converter, or else to the body that the onnx library defines its op by."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto, TypeProto, helper
from onnx.defs import OpSchema
from pydantic import ValidationError

from ...dtypes import F64
from ...errors import GraphcError, UnsupportedError
from ...ir import Value
from ..to_spec.spelling import shortest
from ..translate.steps import Step, translate
from .builder import OnnxBuilder
from .converters.table import CONVERTERS, Converter, UseBodyError
from .model import bind, domain_of, in_order, opsets_of, place_of, reads, schema_of
from .tensors import CODES

MISFIT = "its operands and attributes do not fit together"


class Scope:
    """The tensors of one graph, subgraph or function body, by name."""

    def __init__(self, builder: OnnxBuilder, opsets: Mapping[str, int], values: Mapping[str, Any]) -> None:
        self.builder, self.opsets, self.values = builder, opsets, dict(values)
        self._read: set[str] = set()

    def run(self, steps: Sequence[Step], wanted: Sequence[str], way_out: str = "") -> list[Any]:
        self._read = {*wanted, *(str(name) for step in steps for name in step.reads)}
        translate(self.builder, steps, self.values, wanted, way_out)
        return [self.values[name] for name in wanted]

    def initializer(self, tensor: TensorProto, label: str) -> Step:
        def convert() -> list[Value]:
            return [self.builder.tensor(tensor, label, initializer=True)]

        return Step("initializer", tensor.name, self.builder.path, (), (tensor.name,), convert)

    def step(self, node: NodeProto, path: str) -> Step:
        domain = domain_of(node.domain)
        schema = schema_of(node.op_type, self.opsets.get(domain, 0), domain)
        known = (domain, node.op_type) in CONVERTERS or (schema is not None and _has_body(schema))
        convert = partial(self._convert, node, schema) if known else None
        kind = f"{domain}.{node.op_type}" if domain else node.op_type
        return Step(kind, place_of(node), path, reads(node), list(node.output), convert)

    def _convert(self, node: NodeProto, schema: OpSchema | None) -> Sequence[Any]:
        domain = domain_of(node.domain)
        opset, converter = self.opsets.get(domain, 0), CONVERTERS.get((domain, node.op_type))
        operands = [self.values[name] if name else None for name in node.input]
        while operands and operands[-1] is None:
            operands.pop()
        if schema is not None:
            _check(node, schema)
        is_foreign = converter is not None and converter.foreign and (opset == 1 or not domain)
        version = schema.since_version if schema else 1 if is_foreign else 0
        reason = f"its version in opset {opset} is not implemented"
        if converter is not None and version in converter.versions:
            try:
                return self._apply(converter, node, version, operands)
            except UseBodyError as error:
                reason = str(error)
        if schema is None or not _has_body(schema):
            raise GraphcError(reason)
        return self._expand(node, schema, opset, operands)

    def _apply(self, converter: Converter, node: NodeProto, version: int, operands: list[Any]) -> Sequence[Any]:
        exact = any(isinstance(operand, Value) and operand.dtype is F64 for operand in operands)
        attributes = {each.name: self._attribute(each, exact) for each in node.attribute}
        if unknown := attributes.keys() - converter.attributes:
            raise GraphcError(f"its attribute {min(unknown)} is not implemented")
        try:
            bound = inspect.signature(converter.convert).bind(self.builder, *operands, **attributes)
        except TypeError as error:
            raise GraphcError(
                f"with {len(operands)} inputs and these attributes it is not implemented: {error}"
            ) from None
        _check_sequences(bound)
        if converter.foreign:
            _check_by_signature(bound)
        self.builder.version, self.builder.results = version, node.output
        try:
            results = converter.convert(self.builder, *operands, **attributes)
        except ValidationError:
            raise
        except (ValueError, IndexError, ArithmeticError, MemoryError) as error:
            types = ", ".join(str(getattr(operand, "type", None)) for operand in operands)
            raise GraphcError(f"{MISFIT}: {types} ({error})") from error
        results = results if isinstance(results, tuple) else (results,)
        for index, (name, result) in enumerate(zip(node.output, results, strict=False)):
            if result is None and name in self._read:
                raise GraphcError(f"its output {index} is not implemented")
        return results

    def _attribute(self, attribute: AttributeProto, exact: bool) -> Any:
        def plain(item: Any) -> Any:
            if isinstance(item, float) and not exact:
                return shortest(item)
            if isinstance(item, GraphProto):
                return partial(self._run_subgraph, item, self.builder.path)
            return item.decode(errors="replace") if isinstance(item, bytes) else item

        if attribute.ref_attr_name or not attribute.type:
            raise GraphcError(f"its attribute {attribute.name} has no value")
        value = helper.get_attribute_value(attribute)
        return [plain(item) for item in value] if isinstance(value, list) else plain(value)

    def _run_subgraph(self, graph: GraphProto, path: str, *operands: Any) -> list[Any]:
        if len(operands) != len(graph.input):
            raise GraphcError(f"its subgraph takes {len(graph.input)} inputs, and is given {len(operands)}")
        around = {name: self.values[name] for name in reads(helper.make_node("", [], [], body=graph))}
        given = {each.name: operand for each, operand in zip(graph.input, operands, strict=True)}
        inner = Scope(self.builder, self.opsets, around | given)
        stored = [inner.initializer(tensor, tensor.name) for tensor in graph.initializer]
        return inner._run_inside(stored, graph.node, [each.name for each in graph.output], path)

    def _expand(self, node: NodeProto, schema: OpSchema, opset: int, operands: list[Any]) -> list[Any]:
        body = _body(node, schema, opset, operands)
        given = {name: operand for name, operand in zip(body.input, operands, strict=False) if operand is not None}
        defaults = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
        bind(body.node, defaults | {each.name: each for each in node.attribute}, set(body.input) - set(given))
        inner = Scope(self.builder, {**self.opsets, **opsets_of(body.opset_import)}, given)
        wanted = [formal for formal, name in zip(body.output, node.output, strict=False) if name]
        results = iter(inner._run_inside([], body.node, wanted, self.builder.path))
        return [next(results) if name else None for name in node.output[: len(body.output)]]

    def _run_inside(self, steps: list[Step], nodes: Sequence[NodeProto], wanted: list[str], path: str) -> list[Any]:
        try:
            return self.run([*steps, *(self.step(node, path) for node in in_order(nodes))], wanted)
        except UnsupportedError as error:
            raise GraphcError("inside it, " + "; ".join(map(str.strip, error.message.splitlines()[1:]))) from None


def _has_body(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def _check(node: NodeProto, schema: OpSchema) -> None:
    """The library's checker would also want the files of external data, and the graph around a subgraph."""
    declared: Mapping[str, Any] = schema.attributes
    for attribute in node.attribute:
        if attribute.name not in declared:
            raise GraphcError(f"version {schema.since_version} of it has no attribute {attribute.name}")
        if attribute.type != int(expected := declared[attribute.name].type):
            raise GraphcError(f"its attribute {attribute.name} must be of type {expected.name}")
    if absent := {name for name, each in declared.items() if each.required} - {each.name for each in node.attribute}:
        raise GraphcError(f"it lacks the attribute {min(absent)}")
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise GraphcError(f"version {schema.since_version} of it does not take {len(node.input)} inputs")
    for position, name in enumerate(node.input):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        if not name and formal.option != OpSchema.FormalParameterOption.Optional:
            raise GraphcError(f"it lacks the input {formal.name}")


def _check_sequences(bound: inspect.BoundArguments) -> None:
    for name, given in bound.arguments.items():
        formal = bound.signature.parameters[name]
        operands = () if formal.kind is formal.KEYWORD_ONLY else given if isinstance(given, tuple) else (given,)
        if formal.annotation != "Any" and any(isinstance(operand, list) for operand in operands):
            raise GraphcError("it takes a tensor, and is given a sequence")


def _check_by_signature(bound: inspect.BoundArguments) -> None:
    """For an op without a schema: each argument is of the kind that its converter declares."""
    for name, given in list(bound.arguments.items())[1:]:
        declared = str(bound.signature.parameters[name].annotation)
        listed = declared.startswith(("Ints", "Sequence"))
        kinds = {type(item).__name__.removesuffix("Type") for item in (given if isinstance(given, list) else [given])}
        if listed != isinstance(given, list) or not all(kind in declared.replace("Ints", "int") for kind in kinds):
            raise GraphcError(f"its {name} is missing, or of the wrong type")


def _body(node: NodeProto, schema: Any, opset: int, operands: list[Any]) -> FunctionProto:
    def version(known: list[int]) -> int:
        return max((each for each in known if each <= opset), default=min(known))

    body = FunctionProto()
    if schema.has_function:
        body.ParseFromString(schema.get_function_with_opset_version(version(schema.function_opset_versions)))
        return body
    types = [
        helper.make_tensor_type_proto(
            CODES[x.dtype], [size if isinstance(size, int) else str(size) for size in x.shape]
        )
        if isinstance(x, Value)
        else TypeProto()
        for x in (*operands, *[None] * (len(node.input) - len(operands)))
    ]
    try:
        text = schema.get_context_dependent_function_with_opset_version(
            version(schema.context_dependent_function_opset_versions),
            node.SerializeToString(),
            [each.SerializeToString() for each in types],
        )
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
        raise GraphcError(f"the onnx package cannot expand it: {error}") from None
    body.ParseFromString(text)
    if not body.node:
        raise GraphcError("the onnx package cannot expand it for these operands")
    return body
