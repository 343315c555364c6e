"""The round of data with outlier channels and massive tokens."""

import pytest
import torch
from support import SMALL, spec

import graphc
from graphc.cli.audit_table import audit_text
from graphc.golden.interpreter import run
from graphc.verifier.diagnose.audit import audit
from graphc.verifier.judge.criterion import Tolerance
from graphc.verifier.settings import Settings


def with_outliers(graph, **settings):
    data = next(Settings(data=["outliers"], **settings).each_data(graph))
    assert data.variants[-1].kind == "outliers", data.notes
    return data, data.variants[-1]


def computed(graph, **settings):
    data, variant = with_outliers(graph, **settings)
    return {value.name: tensor for value, tensor in run(graph, data.tensors(variant), variant.sizes)}


def one_node(op, operands, dtype="float32", **sections):
    return graphc.load(spec([{"op": op, "in": operands, "out": "y"}], dtype=dtype, **sections))


def test_the_first_token_is_massive_in_the_residual_stream_of_a_decoder():
    stream = computed(graphc.load("llama_prefill", SMALL["llama_prefill"], "bfloat16"))["decoded"].float().abs()
    peaks = stream.amax(1)
    assert 100 < peaks[0] / peaks.median() < 300
    assert 2 <= (peaks > 10 * peaks.median()).sum() <= len(peaks) // 4
    assert (stream[0] > 10 * peaks.median()).sum() == 1


def test_a_few_channels_are_large_in_every_token_and_the_rest_is_as_given():
    given = torch.randn(40, 576, generator=torch.Generator().manual_seed(0))
    kept = given.clone()
    planted = with_outliers(one_node("relu", "x", inputs={"x": [40, 576]}), inputs={"x": given})[1].inputs["x"]
    changed = planted != given
    assert torch.equal(given, kept)
    assert changed.all(0).sum() == 4 and planted[:, changed.all(0)].abs().min() > 10
    assert changed.sum(1).tolist() == [8, *[4] * 19, 8, *[4] * 19]


def test_before_a_convolution_a_pixel_is_massive():
    graph = one_node("conv2d", ["x", "w"], inputs={"x": [1, 16, 9, 9]}, weights={"w": [4, 16, 3, 3]})
    x = with_outliers(graph)[1].inputs["x"][0].abs()
    assert (x.amin((1, 2)) > 5).sum() == 1
    assert (x.amax(0) > 1000).nonzero().tolist() == [[0, 0], [4, 4]]


@pytest.mark.parametrize(("dtype", "low", "high"), [("float16", 32, 128), ("bfloat16", 2000, 8000)])
def test_outliers_shrink_until_the_golden_fits_the_dtype(dtype, low, high):
    graph = one_node("mul", ["x", "x"], dtype, inputs={"x": [9, 64]})
    assert low < with_outliers(graph)[1].inputs["x"].abs().max() < high


def test_a_row_that_every_token_reads_is_not_made_massive():
    graph = one_node("gather", ["t", "i"], inputs={"i": {"shape": [12], "dtype": "int64"}}, weights={"t": [2, 32]})
    peaks = computed(graph, inputs={"i": [0] * 11 + [-1]})["y"].abs().amax(1)
    assert (peaks > 100 * peaks.median()).tolist() == [False] * 11 + [True]


def test_a_graph_with_no_place_for_outliers_says_so():
    graph = one_node("abs", "i", inputs={"i": {"shape": [12], "dtype": "int64"}})
    assert "no outliers round" in next(Settings(data=["outliers"]).each_data(graph)).notes[0]


def test_the_audit_finds_a_fault_that_only_outliers_bring_out():
    nodes = [
        {"op": "sub", "in": ["x", "m"], "out": "d"},
        {"op": "clip", "in": "d", "out": "y", "min": -1500, "max": 1500},
    ]
    graph = graphc.load(spec(nodes, inputs={"x": [16, 64]}, weights={"m": [64]}))
    plain = audit(graph, Settings())
    needing = {fault["fault"] for fault in plain.to_dict()["no_effect"] if fault["needs_outliers"]}
    assert "clip not applied" in needing and "--data outliers adds:\n  [" in audit_text(plain)
    assert needing <= {fault.says for fault in audit(graph, Settings(data=["outliers"])).faults if fault.seen}


def test_the_audit_lists_a_fault_that_outliers_hide():
    graph = one_node("rms_norm", ["x", "w"], inputs={"x": [4, 64]}, weights={"w": [64]})
    x = torch.randn(4, 64, generator=torch.Generator().manual_seed(0)) / 100  # outliers lift its mean square above eps
    report = audit(graph, Settings(inputs={"x": x}, data=["outliers"], tolerance=Tolerance(0.02, 0)))
    hidden = {fault["kind"] for fault in report.to_dict()["faults"] if fault["hidden_by_outliers"]}
    assert hidden == {"eps"} and "hidden by outliers:\n  [eps]" in audit_text(report)
