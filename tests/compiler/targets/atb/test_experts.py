"""Mixtures of experts on simulated ATB: which kernels a block gets, and that they give the golden's values."""

import math
import re

import pytest
import torch
from support import assert_verified, case, golden, sampled, spec

import graphc
from graphc.compiler.parallel import on_ranks
from graphc.compiler.targets import Options, get_target
from graphc.compiler.targets.atb.ops import Kernel
from graphc.compiler.targets.atb.program import arrange

ATB = get_target("atb")
V3 = {"score": "sigmoid", "groups": 4, "kept_groups": 2, "group_top": 2, "renormalize": True, "scale": 2.5}


def node(op, inputs, out, **attributes):
    return {"op": op, "in": inputs.split() if isinstance(inputs, str) else inputs, "out": out, **attributes}


def block(family, hidden=24, width=16, experts=8, k=2, **route):
    """The sections of a block that is written as that family of models writes it."""
    weights = {
        "router": [experts, hidden],
        "gate_up": {"shape": [experts, 2 * width, hidden], "shard": 1},
        "down": {"shape": [experts, hidden, width], "shard": 2},
    }
    nodes = [node("linear", "x router", "logits"), node("route", "logits", ["shares", "ids"], k=k, renormalize=True)]
    if family == "deepseek":
        weights["correction"] = {"shape": [experts], "dtype": "float32"}
        nodes = [
            *(node("cast", name, f"wide_{name}", to="wide") for name in ("x", "router")),
            node("linear", "wide_x wide_router", "logits"),
            node("route", "logits correction", ["wide_shares", "ids"], k=k, **V3 | route),
            node("cast", "wide_shares", "shares", to="default"),
        ]
    if family == "gpt_oss":
        weights |= {"gate_up_bias": {"shape": [experts, 2 * width], "shard": 1}, "down_bias": [experts, hidden]}
        nodes += [
            node("expert_linear", "x gate_up ids gate_up_bias", "both"),
            node("slice", "both", "gate", axis=2, step=2),
            node("slice", "both", "up", axis=2, start=1, step=2),
            node("clip", "gate", "low_gate", max=1),
            node("clip", "up", "low_up", min=-1, max=1),
            node("mul", ["low_gate", 1.702], "steep"),
            node("sigmoid", "steep", "open"),
            node("mul", "low_gate open", "glu"),
            node("add", ["low_up", 1], "raised"),
            node("mul", "raised glu", "h"),
            node("expert_linear", "h down ids down_bias", "each"),
        ]
    else:
        nodes += [
            node("expert_linear", "x gate_up ids", "both"),
            node("split", "both", ["gate", "up"], axis=2),
            node("silu", "gate", "open"),
            node("mul", "open up", "h"),
            node("expert_linear", "h down ids", "each"),
        ]
    nodes.append(node("expert_sum", "each shares", "y"))
    return {"inputs": {"x": ["n", hidden]}, "weights": weights, "nodes": nodes}


def load(sections, dtype="float16", outputs=("y",)):
    return graphc.load(spec(**sections, outputs=outputs, dims={"n": 9}), dtype=dtype)


def lowered(graph):
    for step in ATB.passes(graph, Options()):
        graph = step(graph)
    return graph


def kernels(graph):
    return " ".join(each.op.label for each in lowered(graph).nodes if isinstance(each.op, Kernel))


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("qwen", "float16"), case("deepseek", "float16", slow=True), ("deepseek", "bfloat16"), ("gpt_oss", "bfloat16")],
)
def test_a_block_verifies(family, dtype):
    assert_verified(graphc.verify(load(block(family), dtype), ["atb"]).results[0])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen", "deepseek", "gpt_oss"])
def test_a_block_verifies_on_two_ranks(family):
    assert_verified(graphc.verify(load(block(family)), ["atb"], tensor_parallel=2).results[0])


@pytest.mark.slow
def test_deepseek_v3_s_router_verifies_at_full_size():
    sections = block("deepseek", hidden=7168, width=2, experts=256, k=8, groups=8, kept_groups=4)
    assert_verified(graphc.verify(load(sections, "bfloat16"), ["atb"]).results[0])


@pytest.mark.slow
def test_each_layer_of_a_repeat_has_its_own_widened_router():
    layer = block("deepseek") | {"outputs": ["y"]}
    call = {"call": "layer", "repeat": 3, "in": "x", "out": "y"}
    graph = load({"nodes": [call], "inputs": layer["inputs"], "graphs": {"layer": layer}})
    assert_verified(graphc.verify(graph, ["atb"]).results[0])


@pytest.mark.parametrize("dtype", [case(name, slow=name != "float16") for name in ("float16", "bfloat16", "float32")])
def test_the_attributes_of_route(dtype):
    settings = [
        ("logits", {"k": 1}),
        ("logits", {"k": 5, "scale": 2.5}),
        ("logits", {"k": 3, "score": "sigmoid"}),
        ("logits wide", {"k": 7, "renormalize": True}),
        ("logits own", {"k": 4, "groups": 4, "kept_groups": 2, "group_top": 3}),
        ("logits wide", {"k": 3, "score": "sigmoid", "groups": 4, "renormalize": True, "scale": -2}),
    ]
    nodes = [node("route", given, [f"y{i}", f"ids{i}"], **each) for i, (given, each) in enumerate(settings)]
    weights = {"own": [12], "wide": {"shape": [12], "dtype": "float32"}}
    outputs = [name for each in nodes for name in each["out"]]
    graph = load({"nodes": nodes, "inputs": {"logits": ["n", 12]}, "weights": weights}, dtype, outputs)
    assert_verified(graphc.verify(graph, ["atb"]).results[0])


@pytest.mark.slow
def test_a_float32_router_may_be_a_matmul_with_a_bias():
    nodes = [
        node("cast", "x", "wide", to="wide"),
        node("matmul", "wide router", "product"),
        node("add", "product bias", "logits"),
        node("route", "logits", ["y", "ids"], k=2),
    ]
    weights = {"router": {"shape": [24, 4], "dtype": "float32"}, "bias": {"shape": [4], "dtype": "float32"}}
    graph = load({"nodes": nodes, "inputs": {"x": ["n", 24]}, "weights": weights}, outputs=("y", "ids"))
    assert_verified(graphc.verify(graph, ["atb"]).results[0])


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", ["qwen", "deepseek", "gpt_oss"])
def test_rows_are_sorted_once_and_stay_sorted(family, ranks):
    found = kernels(on_ranks(load(block(family)), ranks))
    between = r"(?:(?!moe|grouped)\w+ )+" if family == "gpt_oss" else "swiglu_forward "
    assert re.search(f"moeinitrouting int64 groupedmatmul {between}groupedmatmul moetokenunpermute", found), found
    assert (found.count("moeinitrouting"), found.count("allreduce")) == (1, ranks - 1)
    assert ("moetopksoftmax" in found) is (family != "deepseek")


@pytest.mark.parametrize(
    "middle",
    [
        [node("mul", "a by_choice", "h")],
        [node("gather", "a swap", "h", axis=1)],
        [node("expert_linear", "x w others", "b"), node("mul", "a b", "h")],
        [node("expert_linear", "a w others", "h")],
        [node("expert_linear", "x w ids", "b"), node("greater", "a b", "wins"), node("where", "wins a row", "h")],
    ],
)
def test_what_depends_on_a_row_s_place_meets_the_rows_in_order(middle):
    nodes = [
        node("constant", [], "swap", value=[1, 0], dtype="int64"),
        node("expert_linear", "x w ids", "a"),
        *middle,
        node("expert_linear", "h w ids", "each"),
        node("expert_sum", "each shares", "y"),
    ]
    ids = {"shape": ["n", 2], "dtype": "int64", "init": {"integers": [0, 4]}}
    inputs = {"x": ["n", 8], "shares": ["n", 2], "ids": ids, "others": ids}
    graph = load({"nodes": nodes, "inputs": inputs, "weights": {"w": [4, 8, 8], "by_choice": [2, 8], "row": [8]}})
    assert_matches(graph, *sampled(graph))


def assert_matches(graph, inputs, weights):
    y, truth = graphc.compile(graph, "atb", weights)(inputs)["y"], golden(graph, inputs, weights)["y"].double()
    assert (y.double() - truth).norm() < 4 * torch.finfo(y.dtype).eps * truth.norm()


def test_more_experts_than_the_grouped_kernel_takes():
    graph = load(block("gpt_oss", hidden=4, width=2, experts=1025), "bfloat16")
    assert "groupedmatmul" not in kernels(graph)
    assert_verified(graphc.verify(graph, ["atb"]).results[0])


def routed(logits, bias, dtype, **attributes):
    """The ids in ascending order, and their weights."""
    nodes = [node("route", "logits bias", ["y", "ids"], **attributes)]
    inputs = {"logits": ["n", len(bias)], "bias": {"shape": [len(bias)], "dtype": "float32"}}
    model = graphc.compile(load({"nodes": nodes, "inputs": inputs}, dtype, ("y", "ids")), "atb")
    results = model({"logits": torch.tensor([logits], dtype=getattr(torch, dtype)), "bias": torch.tensor(bias)})
    ids, order = results["ids"][0].sort()
    return ids.tolist(), results["y"][0][order].tolist()


def test_a_losing_group_does_not_beat_negative_scores():
    bias = [-9.0, -9, -9, -5, -6, -7, -4, -9, -9]
    found = routed([0] * 9, bias, "float16", k=3, score="sigmoid", groups=3, group_top=3, renormalize=True, scale=3)
    assert found == ([3, 4, 5], [1, 1, 1])


def test_scores_that_half_precision_cannot_tell_apart_are_ranked():
    assert routed([9, 10, 8, 11], [0.0] * 4, "bfloat16", k=2, score="sigmoid")[0] == [1, 3]
    assert routed([0, 0, 0, 0], [7, 7.00001, 7, 7.00001], "float16", k=2)[0] == [1, 3]


def test_infinite_logits_have_a_sigmoid():
    assert routed([math.inf, -math.inf, 0], [0.0, 2, 0], "float32", k=2, score="sigmoid") == ([0, 1], [1, 0])


def test_a_float32_router_may_be_written_without_route():
    sections = block("deepseek")
    sections["nodes"][3:4] = [node("sigmoid", "logits", "scores"), node("topk", "scores", ["wide_shares", "ids"], k=2)]
    del sections["weights"]["correction"]
    graph = load(sections)
    assert_matches(graph, *sampled(graph))


def test_only_a_router_may_be_a_float32_product():
    sections = block("deepseek")
    sections["nodes"].append(node("linear", "wide_x wide_router", "other"))
    with pytest.raises(graphc.UnsupportedError, match="linear 'other': ATB has no float32 matrix product"):
        ATB.generate(load(sections, outputs=("y", "other")), Options())


def test_deepseek_v3_s_blocks_are_one_small_graph():
    layer = block("deepseek", hidden=7168, width=2048, experts=256, k=8, groups=8, kept_groups=4) | {"outputs": ["y"]}
    call = {"call": "layer", "repeat": 58, "in": "x", "out": "y"}
    graph = load({"nodes": [call], "inputs": layer["inputs"], "graphs": {"layer": layer}}, "bfloat16")
    function, model = arrange(lowered(on_ranks(graph, 8))).functions
    assert [step.iterations for step in model.body] == [range(58)]
    assert len(function.inputs) + len(function.owned) <= 64 and len(function.body) <= 256
