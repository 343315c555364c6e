"""The short cuts for large tensors give the verdicts of the plain way."""

from unittest import mock

import pytest
import torch
from conformance.cases import CASES
from support import case, golden, spec

import graphc
from graphc.cli.verdict import show
from graphc.compiler.ops.contract.tensors import Noise
from graphc.compiler.ops.transformer import attending
from graphc.golden import replay
from graphc.verifier.data.variants import Data
from graphc.verifier.judge import first_pass, rms, yardstick
from graphc.verifier.judge.tensors import EndToEnd, NodeByNode, is_near


@pytest.fixture(autouse=True)
def as_a_large_graph():
    with mock.patch.object(yardstick, "_draw_count", lambda *_: 3):
        yield


def findings(graph, tensors, *, quick, inputs=None):
    data = Data(graph, None, inputs, 0, random_state=False)
    with mock.patch.object(first_pass, "suits", first_pass.suits if quick else lambda *_: False):
        nodes = NodeByNode(data, data.variants[0], None)
        nodes.judge(graph.nodes, tensors, lambda: None)
        return nodes.findings + EndToEnd(data, data.variants[0], lambda: None, quick=True).judge(tensors, None)


@pytest.mark.parametrize(
    ("dtype", "step"), [case("float16", 9, slow=False), *(case(d, 1, slow=True) for d in ("float16", "bfloat16"))]
)
def test_every_op_gets_the_same_figures(dtype, step):
    differing = []
    for name in list(CASES)[::step]:
        graph = graphc.load(CASES[name], dtype=dtype)
        tensors = golden(graph)
        for quick, plain in zip(*(findings(graph, tensors, quick=each) for each in (True, False)), strict=True):
            figures = [(f.status, f.rms_yardsticks or 0, f.allowed_error or 0) for f in (quick, plain)]
            if figures[0] != (plain.status, pytest.approx(figures[1][1], abs=0.05), pytest.approx(figures[1][2], 0.05)):
                differing.append((name, *figures))
    assert not differing


def test_a_failure_has_the_figures_of_float64():
    nodes = [{"op": "linear", "in": ["x", "w"], "out": "y"}]
    graph = graphc.load(spec(nodes, dtype="float16", inputs={"x": [8, 512]}, weights={"w": [32, 512]}))
    right = golden(graph)
    assert findings(graph, right, quick=True) != findings(graph, right, quick=False)
    wrong = {"y": right["y"].roll(1, 0)}
    assert findings(graph, wrong, quick=True) == findings(graph, wrong, quick=False)


def test_a_kernel_that_overflows_float32_does_not_pass_because_the_first_pass_would_too():
    nodes = [{"op": "rms_norm", "in": ["x", "gain"], "out": "y"}]
    graph = graphc.load(spec(nodes, dtype="bfloat16", inputs={"x": [2, 32]}, weights={"gain": [32]}))
    found = findings(graph, {"y": torch.zeros(2, 32)}, quick=True, inputs={"x": torch.full((2, 32), 1e25)})
    assert [finding.status for finding in found] == ["failed", "failed"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_overflow_does_not_pass_because_float32_overflows_too(dtype):
    graph = graphc.load(spec([{"op": "exp", "in": "x", "out": "y"}], dtype=dtype, inputs={"x": [4]}))
    x = torch.tensor([0.0, 1, 2, 200], dtype=getattr(torch, dtype))
    found = findings(graph, {"y": x.exp()}, quick=True, inputs={"x": x})
    assert [finding.reason for finding in found] == [f"1 of 4 elements overflow {dtype}"] * 2


@pytest.mark.parametrize("op", ["linear", "rms_norm"])
def test_a_kernel_does_not_pass_by_sharing_the_errors_of_float32(op):
    if op == "linear":  # a long sum whose terms cancel
        signs = torch.tensor([1.0, -1.0]).repeat_interleave(1 << 17)
        inputs = {"x": torch.full((4, len(signs)), 0.3).half(), "w": (0.7 * signs).repeat(8, 1).half()}
    else:  # the squares underflow
        inputs = {"x": (torch.linspace(-2, 2, 64) * 1e-22).bfloat16()[None], "w": torch.ones(64).bfloat16()}
    node = {"op": op, "in": ["x", "w"], "out": "y"} | ({"eps": 0} if op == "rms_norm" else {})
    shapes, dtype = {name: list(x.shape) for name, x in inputs.items()}, "float16" if op == "linear" else "bfloat16"
    graph = graphc.load(spec([node], dtype=dtype, inputs=shapes))
    tensors = {"y": replay.apply(graph.nodes[0], list(inputs.values()), {})[0]}
    assert findings(graph, tensors, quick=True, inputs=inputs) == findings(graph, tensors, quick=False, inputs=inputs)


def product(dtype="bfloat16"):
    nodes = [{"op": "linear", "in": ["x", "w"], "out": "a"}, {"op": "linear", "in": ["a", "w"], "out": "y"}]
    return graphc.load(spec(nodes, dtype=dtype, inputs={"x": [32, 64]}, weights={"w": [64, 64]}))


def test_a_near_pass_without_draws_is_judged_in_float64():
    graph = graphc.load(spec([{"op": "exp", "in": "x", "out": "y"}], dtype="bfloat16", inputs={"x": [64, 64]}))
    right = golden(graph)
    assert all(finding.first_pass for finding in findings(graph, right, quick=True))
    near = findings(graph, {"y": right["y"].double() * 1.003}, quick=True)
    assert [(f.status, is_near(f), f.first_pass) for f in near] == [("passed", True, False)] * 2


@pytest.mark.parametrize(("dtype", "first"), [("bfloat16", True), ("float32", False)])
def test_the_report_says_which_golden_judged(dtype, first, capsys):
    report = graphc.verify(graph := product(dtype), against=golden(graph))
    assert [finding["first_pass"] for finding in report.to_dict()["results"][0]["nodes"]] == [first] * 2
    show(report)
    lead, *rest = capsys.readouterr().out.splitlines()
    assert ("float64" not in lead) == (first_pass.NOTE in rest) == first


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_callers_autocast_changes_no_figure(dtype):
    graph = product(dtype)
    dump = {"y": golden(graph)["y"] * 1.005}
    plain = graphc.verify(graph, against=dump).to_dict()
    with torch.autocast("cpu"):
        assert graphc.verify(graph, against=dump).to_dict() == plain and not plain["passed"]


def test_onednn_is_not_used_if_the_caller_lets_it_shorten_products():
    def uses_onednn():
        seen = []
        with mock.patch.object(first_pass, "suits", lambda *_: seen.append(torch.backends.mkldnn.enabled)):
            graphc.verify(graph := product(), against=golden(graph))
        return set(seen)

    assert uses_onednn() == {True}
    torch.set_float32_matmul_precision("medium")
    try:
        assert uses_onednn() == {False}
        assert torch.backends.mkldnn.enabled and torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("scale", [1e-30, 1e-3, 1e20])
def test_groups_are_summed_alike_in_both_ways(scale):
    generator = torch.Generator().manual_seed(0)
    units = scale * 10 ** (4 * torch.rand(300, 1000, generator=generator))
    ratios = torch.rand(units.shape, generator=generator) * torch.where(units < 3 * scale, 12, 1)
    with mock.patch.object(rms, "_by_masks", lambda *_: None):
        plain = rms.rms_error(ratios, units, [], units)
    assert rms.rms_error(ratios, units, [], units) == pytest.approx(plain, rel=1e-4)
    assert (rms._by_masks(units, [ratios]) is not None) == (scale == 1e-3)


@pytest.mark.parametrize(("level", "size"), [(1, 1), (30, 1), (1, 1e-25), (1, 1e25)])
def test_the_yardstick_of_a_large_attention_is_that_of_float64(level, size):
    shapes = dict.fromkeys("qkv", (1, 2, 192, 16))
    graph = graphc.load(
        spec(
            [{"op": "sdpa", "in": list(shapes), "out": "y", "causal": True}],
            inputs={n: list(s) for n, s in shapes.items()},
        )
    )
    q, k, v = torch.randn(3, *shapes["q"], dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    op, operands, noise = graph.nodes[0].op, (q * level, k * level, v * size), Noise.of(graph.dtype)
    found = op.kernel_error(torch, noise, op.compute(torch, *operands), *operands)
    with mock.patch.object(attending.Attending, "_fits_float32", lambda *_: False):
        torch.testing.assert_close(found, op.kernel_error(torch, noise, found, *operands), rtol=1e-3, atol=0)
