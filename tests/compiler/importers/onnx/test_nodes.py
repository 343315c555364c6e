"""The node tests that ship in the onnx package, through the importer and the torch target."""

import copy
import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import graphc
from graphc.compiler.importers.onnx.nodes import MISFIT
from graphc.compiler.importers.onnx.tensors import DTYPES

BFLOAT16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)


@cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def as_array(given):
    return onnx.numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else np.asarray(given)


def to_torch(array):
    if array.dtype == BFLOAT16:
        return torch.tensor(array.astype(np.float32)).bfloat16()
    return torch.tensor(array.copy())


def to_numpy(tensor):
    return tensor.float().numpy().astype(BFLOAT16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def with_stored_operands(case):
    """The case with all inputs but the first as initializers, which is how models give shapes, axes and scales."""
    (inputs, expected), model = case.data_sets[0], copy.deepcopy(case.model)
    for info, given in zip(model.graph.input[1:], inputs[1:], strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(as_array(given), info.name))
    del model.graph.input[1:]
    return replace(case, model=model, data_sets=[(inputs[:1], expected)])


def with_free_dims(case):
    """The case with a dim of its own for every axis of its inputs that is longer than 1."""
    model = copy.deepcopy(case.model)
    for info in model.graph.input:
        for axis, size in enumerate(info.type.tensor_type.shape.dim):
            if size.dim_value > 1:
                size.dim_param = f"{info.name}_{axis}"
    return replace(case, model=model)


def plain_cases():
    single = (case for case in cases() if len(case.model.graph.node) == 1)
    return [
        case for case in single if all(info.type.tensor_type.elem_type in DTYPES for info in case.model.graph.input)
    ]


def refusal(case, *, with_example=False):
    """Why the case is refused, or None if it is right. A wrong one raises."""
    example = [to_torch(as_array(given)) for given in case.data_sets[0][0]] if with_example else None
    try:
        graph, weights = graphc.import_model(case.model, example)
    except graphc.GraphcError as error:
        assert MISFIT not in error.message
        return error.message
    model = graphc.compile(graph, "torch", weights)
    for inputs, expected in case.data_sets:
        given = zip(case.model.graph.input, inputs, strict=True)
        outputs = model({info.name: to_torch(as_array(tensor)) for info, tensor in given})
        actual = [to_numpy(outputs[info.name]) for info in case.model.graph.output]
        Runner.assert_similar_outputs([*map(as_array, expected)], actual, case.rtol, case.atol)
    return None


def count_right(chosen, **options):
    right, faults = 0, {}
    for case in chosen:
        try:
            right += refusal(case, **options) is None
        except Exception as error:
            faults[case.name] = f"{type(error).__name__}: {error}"
    assert not faults
    return right


@pytest.mark.slow
def test_each_case_is_right_or_refused():
    assert count_right(case for case in cases() if "_expanded" not in case.name) >= 715


@pytest.mark.slow
def test_so_is_each_whose_op_is_written_out_as_its_function():
    assert count_right(case for case in cases() if "_expanded" in case.name) >= 366


def test_so_is_each_that_takes_its_attributes_as_inputs_once_they_are_stored():
    ops = "Reshape Resize Upsample Pad Slice Split Squeeze Unsqueeze Tile Expand CumSum OneHot Scatter Reduce TopK"
    chosen = [case for case in plain_cases() if case.model.graph.node[0].op_type.startswith(tuple(ops.split()))]
    assert count_right(map(with_stored_operands, chosen)) >= 186


@pytest.mark.slow
def test_so_is_each_with_free_dims():
    assert count_right(map(with_free_dims, plain_cases()), with_example=True) >= 500
