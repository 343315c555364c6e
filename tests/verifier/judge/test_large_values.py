"""Masks and outliers must not loosen the verdict on other values, and must not fail an honest kernel."""

import math

import pytest
import torch
from support.judging import DTYPES, node, normal, result_of, status_of
from torch.nn import functional

each_dtype = pytest.mark.parametrize("dtype", DTYPES)
SCORES = [node("linear", "x", "w", out="h"), node("add", "h", "mask")]
MASKED = {
    "one column": lambda: (torch.arange(100) == 0).expand(24, 100),
    "all but three columns": lambda: (torch.arange(100) > 2).expand(24, 100),
    "causal": lambda: torch.ones(24, 100).triu(1).bool(),
    "all but one row": lambda: (torch.arange(24) > 0)[:, None].expand(24, 100),
}


def scores(dtype, masked, fill):
    x, w = normal(dtype, (24, 64), (100, 64))
    fill = max(fill, torch.finfo(x.dtype).min) if math.isfinite(fill) else fill
    mask = torch.zeros(24, 100, dtype=x.dtype).masked_fill(MASKED[masked](), fill)
    return {"x": x, "w": w / 8, "mask": mask}, x @ (w / 8).T, mask


@each_dtype
@pytest.mark.parametrize("fill", [-1e4, -1e9, -1e39, -math.inf])
@pytest.mark.parametrize("masked", MASKED)
def test_a_mask_hides_no_fault_in_the_values_that_it_leaves(dtype, masked, fill):
    inputs, h, mask = scores(dtype, masked, fill)
    assert status_of(SCORES, inputs, h + mask) == "passed"
    assert status_of(SCORES, inputs, h * 1.1 + mask) == "failed"
    assert result_of(SCORES, inputs, {"h": h, "y": h * 1.1 + mask}, dtype)["first_bad_node"] == "y"


@each_dtype
@pytest.mark.parametrize("masked", ["all but three columns", "causal"])
def test_a_mask_hides_no_fault_behind_a_softmax(dtype, masked):
    inputs, h, mask = scores(dtype, masked, -1e9)
    nodes = [SCORES[0], node("add", "h", "mask", out="s"), node("softmax", "s")]
    assert status_of(nodes, inputs, (h + mask).softmax(-1)) == "passed"
    assert status_of(nodes, inputs, (h * 1.2 + mask).softmax(-1)) == "failed"


def test_the_lowest_value_as_a_mask_may_round_to_minus_infinity():
    inputs, h, mask = scores("float16", "causal", -1e9)
    inputs["x"], h = inputs["x"] * 16, h * 16
    result = result_of(SCORES, inputs, {"h": h, "y": h + mask})
    assert (h + mask).isinf().any() and [finding["status"] for finding in result["nodes"]] == ["passed"] * 2
    doubled = {"x": mask, "w": mask}
    assert status_of([node("add", "x", "w")], doubled, mask + mask) == "failed"


@pytest.mark.parametrize(("dtype", "fill"), [("float32", -1e9), ("float16", -65504), ("bfloat16", -1e4)])
def test_rows_that_are_wholly_masked_are_left_out_and_the_others_are_judged(dtype, fill):
    q, k, v = normal(dtype, *[(1, 2, 32, 32)] * 3)
    seen = torch.ones(32, 32).tril().bool() & (torch.arange(32) >= 8)
    inputs = {"q": q, "k": k, "v": v, "m": (~seen).to(q.dtype) * fill}
    nodes, y = [node("sdpa", *inputs)], functional.scaled_dot_product_attention(*inputs.values())
    result = result_of(nodes, inputs, {"y": y}, dtype)
    assert result["passed"] and "25% of 'y' could not be judged" in result["summary"]
    assert status_of(nodes, inputs, y * 1.1) == "failed"


def test_no_error_passes_that_is_larger_than_the_headline_says():
    x, r = normal("bfloat16", (16, 256), (16, 256))
    x[0, 3], passed = 2e4, 0
    for step in range(6):
        y = x + r
        y[0, 3] += 128 * step
        (finding,) = (result := result_of([node("add", "x", "r")], {"x": x, "r": r}, {"y": y}, "bfloat16"))["nodes"]
        passed += result["passed"]
        assert result["passed"] == (finding["relative_error"] <= finding["allowed_error"])
    assert 1 < passed < 6


def with_outliers(x, kind):
    x = x.clone()
    if "token" in kind:
        x[0, :2] = 20000
    if "channel" in kind:
        x[:, 5] = 40
    return x


@each_dtype
@pytest.mark.parametrize("kind", ["token", "channel", "token and channel"])
@pytest.mark.parametrize("wrong", [(slice(1, None),), (7,), (slice(1, None), slice(8, 24))], ids=str)
def test_outliers_in_a_residual_stream_hide_no_fault_in_a_layer(dtype, kind, wrong):
    x, up, down = normal(dtype, (24, 96), (128, 96), (96, 128))
    inputs = {"x": with_outliers(x, kind), "gain": torch.ones_like(x[0]), "up": up / 4, "down": down / 8}
    nodes = [node("rms_norm", "x", "gain", out="n", eps=1e-5), node("linear", "n", "up", out="h")]
    nodes += [node("silu", "h", out="a"), node("linear", "a", "down", out="d"), node("add", "x", "d")]
    normed = functional.rms_norm(inputs["x"].float(), [96], eps=1e-5).to(x.dtype)
    branch = functional.silu(normed @ inputs["up"].T) @ inputs["down"].T
    assert status_of(nodes, inputs, inputs["x"] + branch) == "passed"
    branch[wrong] *= 1.15
    assert status_of(nodes, inputs, inputs["x"] + branch) == "failed"


@each_dtype
def test_a_channel_that_the_weights_ignore_loosens_nothing(dtype):
    x, w = normal(dtype, (24, 96), (64, 96))
    x[:, 5], w[:, 5] = 3000, 0
    nodes = [node("linear", "x", "w")]
    assert status_of(nodes, {"x": x, "w": w}, x @ w.T) == "passed"
    assert status_of(nodes, {"x": x, "w": w}, (x @ w.T) * 1.03) == "failed"


def padded_attention(dtype, garbage):
    q, k, v = normal(dtype, *[(2, 2, 16, 32)] * 3)
    seen = (torch.arange(16) < torch.tensor([16, 9])[:, None])[:, None, None]
    results = [functional.scaled_dot_product_attention(q, k, v, seen, scale=s / 32**0.5) for s in (1, 1.25)]
    k[1, :, 9:], v[1, :, 9:] = garbage, garbage
    return [node("sdpa", "q", "k", "v", "m")], {"q": q, "k": k, "v": v, "m": seen}, *results


@each_dtype
@pytest.mark.parametrize("garbage", [3e3, math.inf, math.nan])
@pytest.mark.parametrize("additive", [False, True])
def test_the_contents_of_masked_keys_and_values_do_not_change_the_verdict(dtype, garbage, additive):
    nodes, inputs, honest, wrong = padded_attention(dtype, garbage)
    if additive:
        inputs["m"] = (~inputs["m"]).to(honest.dtype) * torch.finfo(honest.dtype).min
    assert status_of(nodes, inputs, honest) == "passed"
    assert status_of(nodes, inputs, torch.stack([honest[0], wrong[1]])) == "failed"


def test_a_masked_nan_may_leak_only_into_its_own_sequence():
    nodes, inputs, honest, _ = padded_attention("float32", math.nan)
    leaked = torch.full_like(honest[0], math.nan)
    result = result_of(nodes, inputs, {"y": torch.stack([honest[0], leaked])}, "float32")
    assert result["passed"] and "50% of 'y' could not be judged" in result["summary"]
    assert status_of(nodes, inputs, torch.stack([honest[0], leaked.nan_to_num(math.inf)])) == "failed"
    assert status_of(nodes, inputs, torch.stack([leaked, honest[1]])) == "failed"


def test_the_cause_is_named_beside_a_massive_token():
    x, w, bias = normal("bfloat16", (24, 96), (64, 96), (64,))
    inputs = {"x": with_outliers(x, "token"), "w": w / 10, "b": bias}
    result = result_of([node("linear", "x", "w", "b")], inputs, {"y": inputs["x"] @ inputs["w"].T}, "bfloat16")
    assert "the bias left out" in result["cause"]
