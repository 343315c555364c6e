"""Imports an ONNX model."""

from __future__ import annotations

from pathlib import Path

from onnx import ModelProto

from ...errors import GraphcError, UnsupportedError
from ..base import Imported, Original, Request
from ..to_spec import finishing
from .builder import OnnxBuilder
from .inputs import Inputs, NarrowedError
from .model import Model
from .nodes import Scope
from .original import Runner
from .paths import node_paths, weight_labels
from .tensors import DamagedError

_WAY_OUT = "--from-tensors and --to-tensors import a part of the graph, and --input NAME=SHAPE fixes free dims."


def read(source: Path | ModelProto, request: Request) -> Imported:
    request.allow_only("an ONNX model", "example_inputs", "input_forms", "from_tensors", "to_tensors")
    name = request.name or (source.stem if isinstance(source, Path) else source.graph.name or "model")
    try:
        model = Model(source, request)
        inputs = Inputs(model.inputs, model.outputs, request)
        while (builder := _translate(name, model, inputs)) is None:
            pass
    except DamagedError as error:
        raise GraphcError(
            f"{source if isinstance(source, Path) else name} is not a complete ONNX model: {error}"
        ) from None
    inputs.choose_samples(builder)
    builder.notes += inputs.notes()
    return finishing.conclude(builder, Original("onnxruntime", Runner(model, inputs.dtypes), inputs.examples))


def _translate(name: str, model: Model, inputs: Inputs) -> OnnxBuilder | None:
    """None if the inputs had to be narrowed on the way."""
    builder = OnnxBuilder(name, inputs, model.store)
    scope = Scope(builder, model.opsets, inputs.add_to(builder))
    paths = node_paths(model.nodes, model.initializers)
    labels = weight_labels(model.nodes, paths, model.initializers)
    steps = [scope.initializer(tensor, labels[key]) for key, tensor in model.initializers.items()]
    try:
        results = scope.run([*steps, *map(scope.step, model.nodes, paths)], model.outputs, _WAY_OUT)
    except NarrowedError:
        return None
    for output, result in zip(model.outputs, results, strict=True):
        if isinstance(result, list):
            raise UnsupportedError(f"the output '{output}' is a sequence, and a spec has only tensors")
        builder.output(output, result)
    return builder
