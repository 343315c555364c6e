"""Small ONNX models in the onnx package's text form, and what importing them gives."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import graphc
from graphc._import import translated
from graphc.verifier.original import check_original


def model_of(graph, opset=18, functions="", **weights):
    head = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(f"{head} net {graph} {functions}")
    generator = np.random.default_rng(0)
    for name, shape in weights.items():
        array = generator.standard_normal(shape, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def checked(source, example=None, shapes=None, starts=(), ends=()):
    """The import, once its golden has matched onnxruntime at two sizes."""
    imported = translated(source, example, shapes or {}, None, starts, ends)
    (result,) = check_original(graphc.load(imported.spec), imported.weights, imported.original, 0).results
    assert result.end_to_end and result.passed, result.error or result.end_to_end
    return imported


def shapes_of(imported):
    return {name: list(map(str, each.type.shape)) for name, each in graphc.load(imported.spec).inputs.items()}


def ops_of(imported):
    return [node.op.name for node in graphc.load(imported.spec).nodes]


def refusal(source, *example, **options):
    with pytest.raises(graphc.GraphcError) as caught:
        graphc.import_model(source, *example, **options)
    return caught.value.message
