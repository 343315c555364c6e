"""The parts of the verdict that are not a yardstick: exactness, close calls, NaN, races and lost signal."""

import math

import pytest
import torch
from support import SMALL, golden, spec
from support.judging import node, result_of

import graphc
from graphc.verifier.data.variants import Data
from graphc.verifier.judge import tensors as judging
from graphc.verifier.judge import yardstick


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


@pytest.mark.parametrize(
    ("truth", "given", "says"),
    [
        (4097, torch.tensor([4097.0]), None),
        (2**53 + 1, torch.tensor([2**53 + 1]), None),
        (4097, half(4096), "float16 cannot hold them"),
        (2**40 + 999, torch.tensor([2.0**40]), "float32 cannot hold them"),
        (2**53 + 1, torch.tensor([2.0**53], dtype=torch.float64), "float64 cannot hold them"),
        (300, torch.tensor([44], dtype=torch.uint8), "differ"),
        (3, torch.tensor([3.25]), "not whole numbers"),
        (0, torch.tensor([math.nan]), "not whole numbers"),
    ],
)
def test_an_integer_is_compared_as_an_integer(truth, given, says):
    (finding,) = result_of([node("identity", "x")], {"x": torch.tensor([truth])}, {"y": given})["nodes"]
    assert says in finding["reason"] if says else finding["status"] == "passed"


@pytest.mark.parametrize("op", [node("identity", "x"), node("add", "x", 0.5)])
@pytest.mark.parametrize("truth", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("given", [math.nan, math.inf, -math.inf, 7.0])
def test_nan_and_each_infinity_equal_only_themselves(op, truth, given):
    first = 1.5 if op["op"] == "add" else 1
    assert result_of([op], {"x": half(1, truth)}, {"y": half(first, given)})["passed"] is (str(truth) == str(given))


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


@pytest.fixture
def one_draw(monkeypatch):
    """A small graph that gets as few draws as a large one, and its output times a factor."""
    graph = graphc.load("mlp", SMALL["mlp"], "float16")
    data = Data(graph, None, None, 0, random_state=False)
    (name,) = graph.outputs

    def judge(draws):
        monkeypatch.setattr(yardstick, "_draw_count", lambda *_: draws)
        expected = judging.EndToEnd(data, data.variants[0], lambda: None)
        return lambda factor: expected.judge({name: golden(graph)[name] * factor}, None)[0]

    return judge


def test_figures_do_not_depend_on_what_was_judged_before(one_draw):
    alone, after_a_near_miss = one_draw(1), one_draw(1)
    assert judging.is_near(after_a_near_miss(1.005))
    assert after_a_near_miss(1) == alone(1)


def test_a_near_miss_and_a_near_pass_both_get_every_draw(one_draw):
    few, all_draws = one_draw(1), one_draw(yardstick.MOST_DRAWS)
    near = [(finding, factor) for factor in (1.001, 1.002, 1.003, 1.005) if judging.is_near(finding := few(factor))]
    assert {finding.status for finding, _ in near} == {"passed", "failed"}
    assert all(finding == all_draws(factor) for finding, factor in near)
    assert few(1) != all_draws(1)
