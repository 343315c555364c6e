"""The parts of the verdict that are not a yardstick: exactness, close calls, NaN, races and lost signal."""

import math

import pytest
import torch
from support import golden, spec

import graphc


def result_of(nodes, inputs, tensors, dtype="float16", outputs=("y",), **sections):
    declared = {name: {"shape": list(x.shape), "dtype": str(x.dtype)} for name, x in inputs.items()}
    graph = graphc.load(spec(nodes, outputs, dtype=dtype, inputs=declared, **sections))
    return graphc.verify(graph, inputs=inputs, against=tensors).to_dict()["results"][0]


def half(*values):
    return torch.tensor(values).half()


def test_data_movement_is_exact():
    nodes, x = [{"op": "slice", "in": "x", "out": "y", "step": -1}], half(1, 2)
    assert result_of(nodes, {"x": x}, {"y": half(2, 1)})["passed"]
    assert result_of(nodes, {"x": x}, {"y": half(2, 1 + 2**-10)})["first_bad_node"] == "y"


@pytest.mark.parametrize("wrong", [half(2, math.nan), half(2, math.inf), half(2, 4, 6)])
def test_nan_infinity_or_another_shape_fails(wrong):
    assert not result_of([{"op": "mul", "in": ["x", 2], "out": "y"}], {"x": half(1, 2)}, {"y": wrong})["passed"]


@pytest.mark.parametrize(("picked", "passed"), [(0, True), (1, True), (2, False)])
def test_an_argmax_may_go_either_way_only_within_its_inputs_error(picked, passed):
    nodes = [{"op": "tanh", "in": "x", "out": "t"}, {"op": "argmax", "in": "t", "out": "y"}]
    assert result_of(nodes, {"x": half(2, 2.002, 1)}, {"y": torch.tensor(picked)})["passed"] is passed


@pytest.mark.parametrize(("rows", "passed"), [((1, 3), True), ((2, 3), True), ((1, 2), False)])
def test_rows_that_slots_race_for_are_left_out(rows, passed):
    nodes = [{"op": "cache_write", "in": ["k", "k", "keys", "values", "slots"], "out": ["keys", "values"]}]
    inputs = {"k": half(1, 2, 3).view(3, 1, 1), "slots": torch.tensor([0, 0, 1])}
    cache, state = half(*rows).view(1, 2, 1, 1), dict.fromkeys(("keys", "values"), (1, 2, 1, 1))
    assert result_of(nodes, inputs, {"keys": cache, "values": cache}, outputs=(), state=state)["passed"] is passed


def test_an_output_lost_in_rounding_passes_only_with_every_node_judged():
    nodes = [{"op": "add", "in": ["x", 2048], "out": "t"}, {"op": "slice", "in": "t", "out": "u"}]
    nodes += [{"op": "cast", "in": "u", "out": "v", "to": "float32"}, {"op": "sub", "in": ["v", 2048], "out": "y"}]
    x = torch.linspace(0.1, 1.9, 64).half()
    dump = golden(graphc.load(spec(nodes, dtype="float16", inputs={"x": [64]})), {"x": x})
    assert result_of(nodes, {"x": x}, {"y": dump["y"]})["status"] == "inconclusive"
    assert result_of(nodes, {"x": x}, dump)["passed"]


def test_a_missing_output_cannot_pass():
    nodes = [{"op": "neg", "in": "x", "out": "t"}, {"op": "neg", "in": "t", "out": "y"}]
    result = result_of(nodes, {"x": half(1)}, {"t": half(-1)})
    assert not result["passed"] and result["missing_outputs"] == ["y"]


@pytest.mark.parametrize(("size", "scale", "passed"), [(70, 0.25, True), (20, 0.25, True), (20, 0.02, False)])
def test_scores_that_are_too_large_for_half_precision_may_still_be_rounded(size, scale, passed):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, 8, 64, 16, generator=generator).mul(size).half() for _ in range(3))
    scores = (q.float() @ k.float().mT * scale).half()
    y = (scores.float().softmax(-1) @ v.float()).half()
    result = result_of([{"op": "sdpa", "in": ["q", "k", "v"], "out": "y"}], {"q": q, "k": k, "v": v}, {"y": y})
    assert (result["status"] != "failed") is passed


def test_two_large_scores_may_round_towards_each_other():
    """They are 14 apart, so the second has no weight; in float16 both are 16720, and each has half."""
    q, k, v = torch.zeros(1, 1, 512, 16).half(), torch.zeros(1, 1, 2, 16).half(), torch.ones(1, 1, 2, 16).half()
    q[0, 0, 0, :2], k[0, 0, :, :2], v[0, 0, 1] = half(128, 1), torch.tensor([[130, 86.5], [130, 72.5]]), 2
    y = ((q.float() @ k.float().mT).half().float().softmax(-1) @ v.float()).half()
    assert y[0, 0, 0, 0] == 1.5
    nodes = [{"op": "sdpa", "in": ["q", "k", "v"], "out": "y", "scale": 1}]
    assert result_of(nodes, {"q": q, "k": k, "v": v}, {"y": y})["passed"]


@pytest.mark.parametrize(("error", "passed"), [(0, True), (0.01, False)])
def test_one_lucky_draw_does_not_fail_a_large_graph(error, passed):
    """The whole output carries the error of one number, and the unread weight makes the graph a large one."""
    nodes = [
        {"op": "linear", "in": ["x", "w", "b"], "out": "h"},
        {"op": "cast", "in": "h", "out": "wide", "to": "float32"},
        {"op": "sum", "in": "wide", "out": "total"},
        {"op": "expand", "in": "total", "out": "y", "shape": [1000]},
    ]
    sections = {"inputs": {"x": [16], "w": [64, 16], "b": [64]}, "weights": {"unread": [6000, 6000]}}
    graph = graphc.load(spec(nodes, dtype="float16", **sections))
    for seed in range(12):
        generator = torch.Generator().manual_seed(seed)
        x, w, b = (torch.rand(shape, generator=generator).half() for shape in sections["inputs"].values())
        total = ((w.float() @ x.float()).half() + b).float().sum() * (1 + error)
        report = graphc.verify(graph, inputs={"x": x, "w": w, "b": b}, against={"y": total.expand(1000)})
        assert [finding.status == "passed" for finding in report.results[0].end_to_end] == [passed]
