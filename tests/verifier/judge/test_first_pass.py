"""The short cuts for large tensors give the verdicts of the plain way."""

from unittest import mock

import pytest
import torch
from conformance.cases import CASES
from support import case, golden, spec

import graphc
from graphc.compiler.ops.contract.tensors import Noise
from graphc.compiler.ops.transformer import attending
from graphc.verifier.data.variants import Data
from graphc.verifier.judge import first_pass, rms, yardstick
from graphc.verifier.judge.tensors import EndToEnd, NodeByNode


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
