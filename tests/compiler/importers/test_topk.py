"""Each framework's top k through its importer, against the framework."""

import math

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import torch
from support import spec
from support.frozen import assert_matches, import_graph, kinds
from support.importing import Function, imported
from support.onnx_graphs import checked, model_of, ops_of, refusal

import graphc

RANDOM = np.random.default_rng(0)


def with_ties(dtype, *shape):
    """Few distinct integers, among them the lowest and the highest."""
    limits = np.iinfo(dtype)
    return RANDOM.choice(np.array([limits.min, limits.min + 1, -1, 0, 3, limits.max], dtype), shape)


def test_torch():
    def picks(_, x, whole):
        return {
            "largest": x.topk(3),
            "smallest": x.topk(2, 1, largest=False),
            "unsorted": x.topk(4, sorted=False).values.sum(-1),
            "positions alone": x.topk(2, 1).indices,
            "integers": whole.topk(6, largest=False).values,
        }

    module = Function(picks)
    _, graph = imported(module, shapes={"x": "batch,5,6", "whole": "batch,7:int64"})
    x, whole = torch.randn(3, 5, 6, generator=torch.Generator().manual_seed(0)), torch.tensor(with_ties("int64", 3, 7))
    x[0, 1, 2] = math.nan
    found, expected = graphc.compile(graph, "torch")(x=x, whole=whole), module(x, whole)
    torch.testing.assert_close(list(found.values()), torch.utils._pytree.tree_leaves(expected), equal_nan=True)


def test_torch_with_a_k_that_is_a_free_dim():
    with pytest.raises(graphc.UnsupportedError, match=r"aten\.topk.*a k that depends on a free dim"):
        graphc.import_model(Function(lambda _, x: x.topk(x.shape[1] - 1).values), shapes={"x": "2,n"})


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (9, "TopK<k = 3, axis = 1>(x)"),
        (10, "TopK(x, k)"),
        (11, "TopK<largest = 0, axis = -2>(x, k)"),
        (24, "TopK(x, k)"),
    ],
)
def test_onnx(opset, node):
    result = checked(model_of(f"(float[n, 5, s] x) => (y, at) <int64[1] k = {{2}}> {{ y, at = {node} }}", opset))
    assert ops_of(result).count("topk") == 1
    assert any("equal elements" in note for note in result.notes)


@pytest.mark.parametrize(("dtype", "axis"), [("int32", 0), ("int64", -1)])
@pytest.mark.parametrize("largest", [0, 1])
def test_onnx_takes_equal_integers_in_order(dtype, axis, largest):
    node = f"y, at = TopK<largest = {largest}, axis = {axis}>(x, k)"
    model, x = model_of(f"({dtype}[n, s] x) => (y, at) <int64[1] k = {{7}}> {{ {node} }}"), with_ties(dtype, 30, 20)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    assert_matches(graphc.import_model(model), {"x": x}, expected)


def test_onnx_with_a_k_that_is_an_input():
    message = refusal(model_of("(float[4] x, int64[1] k) => (y, at) { y, at = TopK(x, k) }"))
    assert "TopK (1 node, at y): k must be known at import" in message


def traced(function, *signature):
    return tf.function(function, autograph=False).get_concrete_function(*signature).graph.as_graph_def()


def test_tensorflow(tmp_path):
    def function(x, whole):
        held_in_nchw = tf.nn.max_pool2d(x, 1, 1, "VALID")
        unsorted = tf.reduce_sum(tf.math.top_k(x, 3, sorted=False).values, -1)
        return [*tf.math.top_k(held_in_nchw, 2), *tf.math.top_k(whole, 7, index_type=tf.int64), unsorted]

    signature = tf.TensorSpec([None, 3, 4, 5], name="x"), tf.TensorSpec([None, 20], tf.int32, name="whole")
    inputs = {"x": RANDOM.normal(size=(2, 3, 4, 5)).astype("float32"), "whole": with_ties("int32", 2, 20)}
    assert_matches(import_graph(tmp_path, traced(function, *signature)), inputs, function(**inputs))


def test_tensorflow_s_older_op_as_the_last_node(tmp_path):
    with tf.Graph().as_default() as graph:
        tf.compat.v1.placeholder(tf.float32, [4], name="x")
    graph_def = graph.as_graph_def()
    node = graph_def.node.add(name="best", op="TopK", input=["x"])
    node.attr["k"].i, node.attr["T"].type = 2, tf.float32.as_datatype_enum
    result = import_graph(tmp_path, graph_def)
    assert_matches(result, {"x": np.float32([1, 4, -2, 3])}, [np.float32([4, 3]), np.int32([1, 3])])
    assert kinds(result) == ["topk", "cast"]


@pytest.mark.parametrize(("dtype", "axis"), [("float32", -1), ("float16", 0), ("float64", 1)])
def test_graphc_s_own_tensorflow_export(dtype, axis, tmp_path):
    node = {"op": "topk", "in": "x", "out": ["values", "indices"], "k": 2, "axis": axis}
    graph = graphc.load(spec([node], node["out"], dtype=dtype, dims={"n": 3}, inputs={"x": ["n", 4]}))
    graphc.build(graph, "tensorflow", tmp_path / "built")
    x = np.array([[1, -2, math.nan, 3], [-5, -1, -3, -4], [math.inf, 0, 2, 7]], dtype)
    assert_matches(graphc.import_model(tmp_path / "built/model.pb"), {"x": x}, torch.tensor(x).topk(2, axis))


@pytest.mark.parametrize(("mask", "output"), [(2**31 - 1, "values"), (2**30 - 1, "indices")])
def test_sort_keys_that_are_read_or_have_another_order_are_refused(mask, output, tmp_path):
    def function(x):
        bits = tf.bitcast(x, tf.int32)
        size = tf.bitwise.bitwise_and(bits, mask)
        return getattr(tf.math.top_k(tf.where((bits < 0) & ~tf.math.is_nan(x), -size, size), 2), output)

    with pytest.raises(graphc.UnsupportedError, match="Bitcast"):
        import_graph(tmp_path, traced(function, tf.TensorSpec([4])))


def test_tensorflow_with_a_k_that_is_an_input(tmp_path):
    graph_def = traced(lambda x, k: tf.math.top_k(x, k), tf.TensorSpec([4]), tf.TensorSpec([], tf.int32))
    with pytest.raises(graphc.UnsupportedError, match=r"TopKV2.*k must be known at import"):
        import_graph(tmp_path, graph_def)
