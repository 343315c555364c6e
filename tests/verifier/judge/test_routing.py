"""The verdict on mixtures of experts: sets of experts, near ties, and faults in a model of three layers."""

import pytest
import torch
from support import assert_verified, case, golden, in_turn, sampled, spec
from support.judging import node, result_of
from support.moe_by_hand import ROUTERS, expert_linear, expert_sum, judged, linear, loaded, moe_spec, route

import graphc
from graphc.verifier.diagnose.audit import audit
from graphc.verifier.settings import Settings

KEPT = {
    "everything": lambda name: True,
    "ids": lambda name: name.endswith(".ids"),
    "layers": lambda name: name.endswith(".y"),
    "output": lambda name: False,
}


def routed(logits, ids, weights=None, dtype="float32", bias=None, **attributes):
    inputs = {"logits": torch.tensor([logits]).to(getattr(torch, dtype))}
    inputs |= {} if bias is None else {"bias": torch.tensor(bias)}
    tensors = {"ids": torch.tensor([ids])} | ({} if weights is None else {"weights": torch.tensor([weights])})
    nodes = [node("route", *inputs, out=["weights", "ids"], k=len(ids), **attributes)]
    return result_of(nodes, inputs, tensors, dtype, outputs=list(tensors))


@pytest.mark.parametrize(
    ("ids", "passed"),
    [
        ([1, 0], True),
        ([0, 1], True),
        ([3, 1], True),  # as good as expert 0
        ([0, 3], False),
        ([1, 2], False),
        ([1, 1], False),
        ([1, -1], False),
        ([1, 4], False),
    ],
)
def test_a_set_may_come_in_any_order_and_break_a_tie(ids, passed):
    assert routed([2.0, 3.0, 1.999, 2.0], ids)["passed"] is passed


@pytest.mark.parametrize(("dtype", "passed"), [("float32", False), ("bfloat16", True)])
def test_a_tie_is_near_within_the_rounding_of_the_scores(dtype, passed):
    assert routed([4.0, 4.0625, -1.0], [0], dtype=dtype, score="sigmoid")["passed"] is passed


@pytest.mark.parametrize(("weights", "passed"), [([0.25, 0.75], True), ([0.75, 0.25], False)])
def test_the_weights_have_the_order_of_the_ids(weights, passed):
    logits = torch.tensor([1.0, 0.5, 3.0]).log().tolist()
    assert routed(logits, [0, 2], weights, renormalize=True)["passed"] is passed


@pytest.mark.parametrize(
    ("ids", "passed"),
    [
        ([0, 2], True),
        ([0, 4], True),  # its group ties with the second
        ([0, 5], False),
        ([2, 4], False),
        ([0, 6], False),  # the second best expert, in a group that loses
        ([0, 1], False),
    ],
)
def test_groups_may_tie(ids, passed):
    bias = [9.0, 1.0, 5.0, 3.0, 6.0, 2.0, 7.0, 0.0]
    assert routed([0.0] * 8, ids, bias=bias, score="sigmoid", groups=4, kept_groups=2, group_top=2)["passed"] is passed


def flips(router, dtype, seed, tensors):
    """How many tokens go to other experts than in the golden, in all layers."""
    graph = loaded(router, dtype)
    truth = golden(graph, *sampled(graph, seed))
    return sum(int((truth[n].sort().values != ids).any(1).sum()) for n, ids in tensors.items() if n.endswith(".ids"))


@pytest.mark.parametrize(
    ("router", "dtype", "seed", "kept"),
    [
        case("deepseek", "bfloat16", 0, "everything", slow=False),
        case("mixtral", "bfloat16", 0, "ids", slow=False),
        case("deepseek", "float16", 2, "output", slow=False),
    ],
)
def test_a_near_tie_that_goes_the_other_way_leaves_the_limit_tight(router, dtype, seed, kept):
    result, tensors = judged(router, dtype, keep=KEPT[kept], seed=seed)
    assert flips(router, dtype, seed, tensors)
    assert result["passed"], result["summary"]
    assert result["end_to_end"][0]["allowed_error"] < 8 * result["end_to_end"][0]["relative_error"]


@pytest.mark.slow
@pytest.mark.parametrize("kept", KEPT)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("router", ROUTERS)
def test_an_honest_port_never_fails(router, dtype, kept):
    found = [judged(router, dtype, keep=KEPT[kept], seed=seed)[0]["status"] for seed in range(8)]
    assert "failed" not in found
    assert found.count("passed") >= (6 if kept in ("layers", "output") else 8)


def with_settings(**changed):
    return lambda logits, bias, **attributes: route(logits, bias, **attributes | changed)


def leaking_bias(logits, bias, **attributes):
    ids = route(logits, bias, **attributes)[1]
    weights = (logits.sigmoid() + bias).gather(1, ids)
    return 2.5 * weights / weights.sum(1, keepdim=True), ids


def in_bfloat16(logits, bias, **attributes):
    weights, ids = route(logits.bfloat16(), bias, **attributes)
    return weights.float(), ids


FAULTS = {
    "no renormalisation": ("route", with_settings(renormalize=False), "not renormalised"),
    "softmax": ("route", with_settings(score="softmax"), "softmax instead of sigmoid"),
    "no scale": ("route", with_settings(scale=1), "scale of 2.5 left out"),
    "no groups": ("route", with_settings(kept_groups=4), "groups ignored"),
    "groups by their best": ("route", with_settings(group_top=1), "ranked by its 1 best"),
    "no bias": ("route", lambda logits, bias, **attributes: route(logits, **attributes), "bias left out"),
    "bias in the weights": ("route", leaking_bias, "bias added to the weights"),
    "half router": ("route", in_bfloat16, "router in half precision"),
    "half logits": ("logits", lambda x, weight: linear(x, weight).bfloat16().float(), "rounded to bfloat16"),
    "next expert": ("down", lambda x, weight, ids: expert_linear(x, weight.roll(-1, 0), ids), "one too high"),
    "weights in another order": ("mixed", lambda y, weights: expert_sum(y, weights.flip(1)), "reverse order"),
}


def is_small(fault, dtype):
    """It moves the output by no more than the roundings of three layers may, with or without a router."""
    return (fault.startswith("half") and dtype != "float32") or (fault, dtype) == ("bias in the weights", "bfloat16")


@pytest.mark.parametrize(("fault", "dtype"), in_turn(FAULTS, ("float16", "bfloat16", "float32")))
def test_a_fault_is_found_at_its_node_with_its_cause(fault, dtype):
    name, kernel, cause = FAULTS[fault]
    result, _ = judged("deepseek", dtype, {f"layers.1.{name}": kernel})
    assert {finding["node"] for finding in result["nodes"] if finding["status"] != "passed"} == {f"layers.1.{name}"}
    assert cause in result["cause"]
    assert result["end_to_end"][0]["status"] == "failed" or is_small(fault, dtype)


@pytest.mark.parametrize(
    ("fault", "dtype", "kept"),
    [
        case(fault, dtype, kept, slow=(fault, dtype, kept) != ("bias in the weights", "float16", "output"))
        for fault in FAULTS
        for dtype in ("float16", "bfloat16")
        for kept in ("ids", "layers", "output")
        if not is_small(fault, dtype) and (kept != "ids" or fault == "no groups")
    ],
)
def test_a_fault_does_not_pass_for_a_near_tie(fault, dtype, kept):
    name, kernel, _ = FAULTS[fault]
    result, _ = judged("deepseek", dtype, {f"layers.1.{name}": kernel}, KEPT[kept])
    assert result["status"] == "failed" or (kept != "ids" and "add layers.0.ids" in str(result["end_to_end"]))
    assert not result["passed"]


def test_the_cause_is_found_in_a_span_that_follows_the_ids():
    fault = {"layers.1.route": with_settings(renormalize=False)}
    result, _ = judged("mixtral", "bfloat16", fault, lambda name: name.endswith((".ids", ".y")))
    assert (result["first_bad_node"], result["cause_node"]) == ("layers.1.y", "layers.1.route")
    assert "not renormalised" in result["cause"]


def test_a_tensor_in_the_order_of_missing_ids_is_set_aside():
    result, _ = judged("mixtral", "float32", keep=lambda name: name != "layers.1.ids")
    assert result["passed"]
    assert any(
        "lacks layers.1.ids, which gives their order" in note and "layers.1.gate_up" in note for note in result["notes"]
    )


def test_a_target_is_followed_end_to_end(verify_on):
    result = verify_on("torch", graphc.load(moe_spec("deepseek"), dtype="bfloat16"))
    assert_verified(result)
    assert all(finding.status == "passed" and finding.allowed_error < 0.15 for finding in result.end_to_end)


@pytest.mark.parametrize("dtype", [case("float32", slow=False), case("bfloat16", slow=True)])
def test_the_gradients_follow_the_targets_routing(verify_on, dtype):
    result = verify_on("torch", graphc.load(moe_spec("deepseek", depth=1), dtype=dtype), grad=True)
    assert_verified(result)
    passed = [finding.tensor for finding in result.gradients if finding.status == "passed"]
    assert all(any(weight in name for name in passed) for weight in ("router_w", "gate_up_w", "down_w"))


def test_the_audit_sees_every_mistake_of_the_router():
    attributes = ROUTERS["deepseek"]
    nodes = [node("route", "logits", "bias", out=["weights", "ids"], **attributes)]
    graph = graphc.load(spec(nodes, ["weights", "ids"], inputs={"logits": [64, 16]}, weights={"bias": [16]}))
    report = audit(graph, Settings())
    assert len(report.faults) > 12
    assert [fault.says for fault in report.faults if not fault.node_by_node] == []
