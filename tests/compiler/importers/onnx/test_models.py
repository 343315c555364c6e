"""Whole models: those that torch exports, those that graphc builds, and a published one."""

from collections import Counter

import numpy as np
import pytest
import torch
from support import SMALL, assert_verified, case, sampled
from support.importing import Function
from support.onnx_models import MODELS, export, write

import graphc
from graphc._import import translated
from graphc.verifier.original import check_original

THREE_BLOCKS = {"sdpa": 3, "softmax": 0, "erf": 0, "mean": 0, "matmul": 0}
RECOGNISED = {
    **{name: {**THREE_BLOCKS, "layer_norm": 7} for name in ("gpt2", "distilbert", "vit", "whisper")},
    "llama": {**THREE_BLOCKS, "rms_norm": 7, "silu": 3},
    "convnext": {"gelu": 4, "layer_norm": 6, "linear": 8},
    "mobilenet": {"conv2d": 52},
    "unet": {"group_norm": 2, "resize": 2, "conv_transpose2d": 1, "reshape": 0},
    "tagger": {},
    "bart": {"softmax": 0},
}
BY_DEFAULT = {("distilbert", False), ("unet", False), ("tagger", False)}
STATELESS = [name for name in SMALL if not graphc.load(name, SMALL[name]).state]


def counts(graph, *ops):
    found = Counter(node.op.name for node in graph.nodes)
    return {op: found[op] for op in ops}


def is_rolled(graph, rounds):
    return any(frame.iteration == rounds - 1 for node in graph.nodes for frame in node.scope)


@pytest.mark.parametrize(
    ("name", "dynamo"),
    [case(name, dynamo, slow=(name, dynamo) not in BY_DEFAULT) for name in MODELS for dynamo in (False, True)],
)
def test_an_exported_model_matches_its_module_at_other_sizes(name, dynamo, tmp_path):
    module, make_inputs = export(name, tmp_path / "net.onnx", dynamo=dynamo)
    graph, weights = graphc.import_model(tmp_path / "net.onnx")
    assert counts(graph, *RECOGNISED[name]) == RECOGNISED[name]
    assert is_rolled(graph, 3) or "sdpa" not in RECOGNISED[name]
    if name in ("distilbert", "unet"):
        assert {key for key, _ in module.named_parameters() if key.endswith("weight")} <= set(graph.weights)
    model = graphc.compile(graph, "torch", weights)
    for inputs in (make_inputs(1, 4), make_inputs(3, 9)):
        with torch.no_grad():
            torch.testing.assert_close(model(inputs)["y"], module(*inputs.values()), rtol=1e-4, atol=1e-4)


def assert_same_at_other_sizes(function, path, sizes, *, dynamo=False):
    """The function takes one tensor, whose axes are all free."""
    module = Function(lambda _, x: function(x))
    write(module, {"x": torch.randn(5, 6, 7)}, {0: "a", 1: "b", 2: "c"}, path, dynamo=dynamo)
    graph, weights = graphc.import_model(path)
    model = graphc.compile(graph, "torch", weights)
    for x in map(torch.randn, sizes):
        torch.testing.assert_close(model(x=x)["y"], function(x))
    return graph


@pytest.mark.parametrize("dynamo", [False, case(True, slow=True)])
@pytest.mark.parametrize(
    "places",
    [
        np.s_[:, 1:],
        np.s_[:, 0],
        np.s_[..., -1],
        np.s_[..., :2],
        np.s_[:, -2:],
        np.s_[..., 1::2],
        np.s_[1:, -2, :-1:3],
    ],
    ids=str,
)
def test_an_assignment_to_slices_of_free_axes(places, dynamo, tmp_path):
    def assign(x):
        y = x.clone()
        y[places] = x[places].sin()
        return y

    assert_same_at_other_sizes(assign, tmp_path / "net.onnx", [(2, 2, 2), (3, 5, 8), (4, 4, 9)], dynamo=dynamo)


def test_the_size_of_a_tensor_is_not_negative(tmp_path):
    def halves(x):
        x = torch.nn.functional.avg_pool1d(x, 5, 1)
        return x.mean(2, keepdim=True).expand_as(x)[..., x.shape[2] // 2 :]

    graph = assert_same_at_other_sizes(halves, tmp_path / "net.onnx", [(1, 1, 5), (3, 2, 8)])
    assert str(graph.nodes[-1].outputs[0].shape[2]) == "c - c // 2 - 2"


@pytest.mark.parametrize("opset", [17, 23])
@pytest.mark.parametrize(
    ("name", "params"),
    [
        *((name, SMALL[name]) for name in STATELESS),
        *(case(name, {}, slow=True) for name in STATELESS if SMALL[name]),
    ],
)
def test_a_shipped_spec_survives_the_round_trip(name, params, opset, tmp_path):
    graph = graphc.load(name, params)
    inputs, weights = sampled(graph)
    graphc.build(graph, "onnx", tmp_path / "built", weights=weights, options={"opset": opset})
    back, its_weights = graphc.import_model(tmp_path / "built" / "model.onnx")
    assert {key: each.type for key, each in back.inputs.items()} == {
        key: each.type for key, each in graph.inputs.items()
    }
    expected = graphc.compile(graph, "torch", weights)(inputs)
    torch.testing.assert_close(graphc.compile(back, "torch", its_weights)(inputs), expected)


@pytest.fixture(scope="module")
def minilm():
    from huggingface_hub import hf_hub_download

    return translated(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), None, {}, None, (), ())


@pytest.mark.slow
def test_minilm_matches_its_original_and_reads_as_written(minilm):
    graph = graphc.load(minilm.spec)
    expected = {"linear": 36, "layer_norm": 13, "gelu": 6, "sdpa": 6, "matmul": 0, "softmax": 0}
    assert counts(graph, *expected) == expected and is_rolled(graph, 6)
    assert "encoder.layer.5.attention.self.query.weight" in graph.weights
    (result,) = check_original(graph, minilm.weights, minilm.original, 0).results
    assert result.end_to_end and result.passed


@pytest.mark.slow
@pytest.mark.parametrize("target", ["torch", "relay", "relax", "tensorflow", "onnx"])
def test_minilm_verifies(minilm, target, verify_on):
    assert_verified(verify_on(target, graphc.load(minilm.spec), weights=minilm.weights))
