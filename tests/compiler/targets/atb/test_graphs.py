"""The shape of the generated ATB code, and graphs at and beyond ATB's limits."""

import pytest
from support import assert_verified, spec

import graphc
from graphc.compiler.targets import Options, get_target


def source(name, **params):
    return get_target("atb").generate(graphc.load(name, params), Options())["model.py"]


@pytest.mark.parametrize("name", ["llama_model", "llama_prefill", "llama_decode"])
def test_a_repeated_layer_is_one_class(name):
    deep = source(name, depth=30)
    assert deep == source(name, depth=20).replace("range(20)", "range(30)").replace("i == 19", "i == 29")
    assert deep.count('"Rope"') == 1 and "execute_as_single = False" in deep


@pytest.mark.parametrize(
    ("name", "attention"), [("llama_prefill", "SelfAttention"), ("llama_decode", "PagedAttention")]
)
def test_llama_uses_the_fused_kernels(name, attention):
    text = source(name)
    for kernel in ("RmsNorm", "Rope", "ReshapeAndCache", attention, "ACTIVATION_SWIGLU_FORWARD"):
        assert f'"{kernel}"' in text


def chain(count, first="x"):
    """Nodes that each have a weight, and every tenth a view."""
    nodes, weights, last = [], {}, first
    for index in range(count):
        weights[f"w{index}"] = [4]
        nodes.append({"op": "add", "in": [last, f"w{index}"], "out": (last := f"t{index}")})
        if index % 10 == 0:
            nodes.append(
                {"op": "reshape", "in": last, "out": (last := f"v{index}"), "shape": [-1, *[1] * (index % 3), 4]}
            )
    return [*nodes, {"op": "neg", "in": last, "out": "y"}], weights


def verified(verify_on, nodes, outputs=("y",), **sections):
    sections = {"dtype": "float16", "dims": {"n": 3}, "inputs": {"x": ["n", 4]}, **sections}
    assert_verified(verify_on("atb", graphc.load(spec(nodes, outputs, **sections))))


def test_a_flat_graph_beyond_256_tensors(verify_on):
    nodes, weights = chain(270)
    verified(verify_on, nodes, weights=weights)


def test_a_callee_beyond_256_tensors(verify_on):
    nodes, weights = chain(262)
    nodes[-1]["out"] = "z"
    nodes.append({"op": "reshape", "in": "z", "out": "y", "shape": ["n", 4]})
    big = {"inputs": {"x": ["n", 4]}, "weights": weights, "nodes": nodes, "outputs": ["y"]}
    verified(verify_on, [{"call": "big", "name": "big", "in": "x", "out": "y"}], graphs={"big": big})


def test_repeats_within_repeats_with_rounds_that_differ(verify_on):
    inner = {
        "inputs": {"a": ["n", 4], "unused": ["n", 4]},
        "weights": {"w": [4, 4]},
        "nodes": [
            {"op": "linear", "in": ["a", "w"], "out": "b"},
            {"op": "tanh", "in": "b", "out": "c", "when": "i != 1"},
            {"op": "mul", "in": ["b", "i / 2"], "out": "c", "when": "i == 1"},
        ],
        "outputs": ["c"],
    }
    call = {"call": "inner", "name": "inner", "repeat": 3, "in": ["h", "h"], "out": "g"}
    outer = {"inputs": {"h": ["n", 4]}, "nodes": [call], "outputs": ["g"]}
    nodes = [{"call": "outer", "name": "outer", "repeat": 2, "in": "x", "out": "y"}]
    verified(verify_on, nodes, graphs={"inner": inner, "outer": outer})


def test_outputs_that_are_inputs_views_weights_or_read_again(verify_on):
    nodes = [
        {"op": "neg", "in": "x", "out": "a"},
        {"op": "reshape", "in": "a", "out": "view", "shape": [2, -1]},
        {"op": "identity", "in": "w", "out": "same"},
        {"op": "add", "in": ["view", "view"], "out": "y"},
    ]
    verified(verify_on, nodes, ["x", "a", "view", "same", "y"], weights={"w": [2]})


def test_state_that_is_read_before_and_after_its_write(verify_on):
    nodes = [
        {"op": "identity", "in": "s", "out": "old"},
        {"op": "sum", "in": "x", "out": "s", "axes": [0]},
        {"op": "sub", "in": ["s", "old"], "out": "y"},
    ]
    verified(verify_on, nodes, ["y", "old"], state={"s": [4]})


@pytest.mark.parametrize("outputs", [["y"], ["positions"], ["y", "positions"]], ids=" and ".join)
def test_topk_in_a_model_that_runs_node_by_node(verify_on, outputs):
    """Sort has more outputs than inputs, which such a model refuses of its own nodes."""
    layer = {"inputs": {"x": ["n", 4]}, "nodes": [{"op": "neg", "in": "x", "out": "y"}], "outputs": ["y"]}
    nodes = [
        {"call": "layer", "in": "x", "out": "h"},
        {"op": "topk", "in": "h", "out": ["y", "positions"], "k": 2, "axis": 0},
    ]
    verified(verify_on, nodes, outputs, graphs={"layer": layer})


def test_topk_of_integers_is_refused():
    node = {"op": "topk", "in": "x", "out": ["y", "positions"], "k": 2}
    graph = graphc.load(spec([node], inputs={"x": {"shape": [3, 4], "dtype": "int32"}}))
    with pytest.raises(graphc.UnsupportedError, match="topk 'y': ATB has no int32 topk"):
        get_target("atb").generate(graph, Options())
