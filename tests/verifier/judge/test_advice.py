"""Advice on half precision."""

import pytest
import torch
from support import golden, spec

import graphc


def advice(nodes, x, dtype="float16"):
    graph = graphc.load(spec(nodes, dtype=dtype, inputs={"x": list(x.shape)}))
    report = graphc.verify(graph, inputs={"x": x}, against=golden(graph, {"x": x})).to_dict()
    return {(item["kind"], *item["nodes"]): item["figure"] for item in report["advice"]}


def node(op, out, *operands):
    return {"op": op, "in": list(operands), "out": out}


def test_nodes_that_overflow_or_nearly_do():
    nodes = [
        node("mul", "near", "x", 100),
        node("neg", "moved", "near"),
        node("mul", "over", "x", "x"),
        node("add", "y", "x", 1),
    ]
    found = advice(nodes, torch.tensor([1.0, 300.0]))
    assert {key: found[key] for key in found if key[0] != "error"} == {
        ("overflow", "over"): 9e4,
        ("near overflow", "near"): 3e4,
    }
    assert not any(key[0] != "error" for key in advice(nodes, torch.tensor([1.0, 300.0]), "bfloat16"))


def test_the_share_of_the_error_is_that_which_keeping_the_node_in_float32_removes():
    nodes = [
        node("tanh", "a", "x"),
        node("add", "shifted", "a", 3),
        node("sub", "b", "shifted", 3),
        node("sin", "y", "b"),
    ]
    x = torch.randn(20000, generator=torch.Generator().manual_seed(0)).half()
    truth = x.double().tanh().sin()
    whole, spared = ((y.double() - truth).square().sum() for y in ((x.tanh() + 3 - 3).sin(), x.tanh().sin()))
    assert advice(nodes, x) == {("error", "shifted"): pytest.approx(float(1 - spared / whole), abs=0.05)}


def test_float32_gets_none():
    assert not advice([node("mul", "y", "x", "x")], torch.tensor([300.0]), "float32")


def test_with_nothing_to_mend_the_terminal_shows_it_on_request(command, tmp_path):
    text = "graphc: 1\ndtype: float16\ninputs: {x: [64]}\nnodes:\n- {op: mul, in: [x, 15000], out: y}\noutputs: y"
    (tmp_path / "m.yaml").write_text(text)
    command("run", "m.yaml", "-t", "golden", "-o", "y.npz")
    assert "Precision" not in command("verify", "m.yaml", "--against", "y.npz")
    shown = command("verify", "m.yaml", "--against", "y.npz", "--advice")
    assert "within a factor of 4 of overflow in float16" in shown and "m.yaml:5:3: - {op: mul" in shown
