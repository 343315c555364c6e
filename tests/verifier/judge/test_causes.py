"""Naming the cause of a failure, and saying nothing when no known one fits."""

import pytest
import torch
from conformance.cases import CASES
from support import golden, spec

import graphc
from graphc.compiler.ops import OPS, Op
from graphc.golden import replay
from graphc.golden.interpreter import dense, operands_of


def cause(graph, tensors, inputs=None):
    result = graphc.verify(graph, against=tensors, inputs=inputs).to_dict()["results"][0]
    assert not result["passed"]
    return result["cause"]


def one_node(op, dtype="float16", **attributes):
    operands = {"rms_norm": ["x", "gain"], "linear": ["x", "w"]}.get(op, ["x"])
    nodes = [{"op": op, "in": operands, "out": "y", **attributes}]
    return graphc.load(spec(nodes, dtype=dtype, inputs={"x": [24, 256]}, weights={"gain": [256], "w": [24, 256]}))


@pytest.mark.parametrize("name", [n for n in CASES if OPS.get(n.partition(":")[0], Op).mistakes is not Op.mistakes])
def test_every_declared_mistake_computes_and_keeps_the_shape(name):
    graph = graphc.load(CASES[name], dtype="float16")
    (node,), tensors = graph.nodes, golden(graph)
    mistakes = replay.mistakes_of(node, graph.dims)
    assert len({mistake.says for mistake in mistakes}) == len(mistakes)
    for mistake in mistakes:
        results = replay.apply(node, operands_of(node, tensors), graph.dims, mistake, exact=True)
        for value, result in zip(node.outputs, results, strict=True):
            assert dense(result, value.dtype).shape == tensors[value.name].shape, mistake.says


def test_tanh_gelu():
    graph = one_node("gelu", "float32")
    wrong = torch.nn.functional.gelu(golden(graph)["x"], approximate="tanh")
    assert cause(graph, {"y": wrong}) == "the values match a run with tanh GELU"


def test_overflow_in_the_sum_of_squares():
    graph = one_node("rms_norm")
    x, gain = golden(graph)["x"] * 100, golden(graph)["gain"]
    wrong = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-5) * gain
    assert "float16 overflow in the sum of squares" in cause(graph, {"y": wrong}, {"x": x})


def test_an_eps_that_no_list_has():
    graph = one_node("rms_norm")
    x, gain = golden(graph)["x"] / 128, golden(graph)["gain"]
    wrong = torch.nn.functional.rms_norm(x.float(), [256], gain.float(), 3e-5).half()
    assert cause(graph, {"y": wrong}, {"x": x}) == "the values match a run with eps 3e-05 instead of 1e-05"


NOISE = torch.randn(24, 24, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda y: torch.cat([y[:, :-3], NOISE[:, :3]], 1), "only the last 3 columns are wrong"),
        (lambda y: y.index_fill(0, torch.arange(8, 16), 0), "only rows 8 to 15 are wrong (all zeros)"),
        (lambda y: y * 0, "the tensor is all zeros"),
        (lambda y: y / 2, "the tensor is the golden times 0.5"),
        (lambda y: y + 1, "the tensor is the golden plus 1"),
        (lambda y: y.T, "the tensor is the golden with its last two axes transposed"),
        (lambda y: y.roll(1, 0), "the tensor is the golden shifted by 1 along axis 0"),
        (lambda y: NOISE, None),
        (lambda y: y + NOISE / 30, None),
        (lambda y: y + NOISE / 400, None),
        (lambda y: y.tanh(), None),
    ],
)
def test_the_pattern_of_the_wrong_values(damage, said):
    graph = one_node("linear")
    assert cause(graph, {"y": damage(golden(graph)["y"].float()).half()}) == said
