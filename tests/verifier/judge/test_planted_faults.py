"""With no tolerance given, a fault in one node of a deep model is blamed on that node, and honest kernels pass."""

from functools import partial

import pytest
import torch
from support import in_turn
from support.llama_by_hand import attention, judged, linear, rms_norm, rope, turned

DTYPES = ("float32", "float16", "bfloat16")


def neighbour_rope(x, cos, sin):
    neighbours = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return (x.float() * cos[:, None] + neighbours.float() * sin[:, None]).to(x.dtype)


def one_wrong_element(x, weight):
    y = linear(x, weight)
    y[17, 5] += y.float().std() / 4
    return y


def last_rows_unwritten(x, weight):
    return linear(x, weight).index_fill(0, torch.tensor([len(x) - 1]), 0)


def summed_in(dtype, x, weight):
    total = torch.zeros(len(x), len(weight), dtype=dtype)
    for column, row in zip(x.T.float(), weight.T.float(), strict=True):
        total = (total.float() + column[:, None] * row).to(dtype)
    return total.to(x.dtype)


def half_accumulator(x, weight):
    return summed_in(torch.float16 if x.dtype == torch.float32 else x.dtype, x, weight)


FAULTS = {
    "no scale": ("attended", partial(attention, scale=1), "scale 1 instead of 0.177"),
    "scale of another head size": ("attended", partial(attention, scale=36**-0.5), "scale 0.167 instead of 0.177"),
    "no mask": ("attended", partial(attention, ahead=99), "no causal mask"),
    "mask off by one": ("attended", partial(attention, ahead=1), "off by one"),
    "kv heads tiled": ("attended", partial(attention, kv_order=(0, 1, 0, 1)), "kv heads tiled"),
    "rope of neighbours": ("q_rotated", neighbour_rope, "interleaved rope"),
    "rope backwards": ("k_rotated", lambda x, cos, sin: rope(x, cos, -sin), "sign flipped"),
    "norm centred": ("mlp_in", lambda x, weight: rms_norm(x - x.mean(-1, keepdim=True), weight), "mean subtracted"),
    "norm without its weight": (
        "attention_in",
        lambda x, weight: rms_norm(x, torch.ones_like(weight)),
        "weight left out",
    ),
    "residual dropped": ("residual", lambda x, y: y, "first operand left out"),
    "one element": ("attention_out", one_wrong_element, "only one element is wrong, at [17, 5]"),
    "last row": ("gate_up", last_rows_unwritten, "only the last row is wrong"),
    "last terms of the sum": (
        "mlp_out",
        lambda x, weight: linear(x[:, :-1], weight[:, :-1]),
        "last term of each sum dropped",
    ),
    "half-precision accumulator": ("mlp_out", half_accumulator, "float16 accumulator"),
}


@pytest.mark.parametrize(("fault", "dtype"), in_turn(FAULTS, DTYPES))
def test_a_fault_is_blamed_on_its_node_alone(fault, dtype):
    tensor, kernel, cause = FAULTS[fault]
    result = judged(dtype, {f"layers.5.{tensor}": kernel})
    assert not result["passed"]
    assert result["first_bad_node"] == "layers.5." + ("rope" if "rotated" in tensor else tensor)
    assert [finding["tensor"] for finding in result["nodes"] if finding["status"] != "passed"] == [f"layers.5.{tensor}"]
    assert cause in result["cause"]


def norm_rounded_early(x, weight):
    return rms_norm(x, torch.ones_like(weight)) * weight


def rope_in_the_working_dtype(x, cos, sin):
    return x * cos[:, None].to(x.dtype) + turned(x) * sin[:, None].to(x.dtype)


HONEST = {
    "rounding once": {},
    "rounding at every step": {
        rms_norm: norm_rounded_early,
        rope: rope_in_the_working_dtype,
        attention: lambda q, *rest: attention(q, *rest, rounded=q.dtype),
        torch.nn.functional.silu: lambda x: x * x.sigmoid(),
    },
    "summing in turn": {linear: partial(summed_in, torch.float32)},
    "summing in float64": {linear: lambda x, weight: (x.double() @ weight.double().T).to(x.dtype)},
}


@pytest.mark.parametrize(("kernels", "dtype"), in_turn(HONEST, DTYPES))
def test_honest_kernels_pass(kernels, dtype):
    result = judged(dtype, HONEST[kernels])
    assert result["passed"], [f for f in result["nodes"] + result["end_to_end"] if f["status"] != "passed"][:2]
    assert result["first_bad_node"] is None


def test_with_tensors_missing_the_span_holds_the_fault():
    fault = {"layers.5.attended": FAULTS["no mask"][1]}
    result = judged("float16", fault, keep=lambda name: name.endswith((".y", "logits")))
    assert result["first_bad_node"] == "layers.5.y"
    assert "layers.5.attended" in result["first_bad_span"]
    bad = next(finding for finding in result["nodes"] if finding["status"] == "failed")
    assert (bad["cause"], bad["cause_node"]) == ("the values match a run with no causal mask", "layers.5.attended")
    assert not any(name.startswith(("layers.4.", "layers.6.")) for name in result["first_bad_span"])


@pytest.mark.parametrize(("fault", "passed"), [({}, True), ({"layers.5.attended": FAULTS["no mask"][1]}, False)])
def test_the_output_alone_is_judged(fault, passed):
    assert judged("float16", fault, keep=lambda name: name == "logits")["passed"] is passed


def test_a_given_tolerance_replaces_the_rule():
    assert not judged("float16", {}, rtol=0, atol=1e-7)["passed"]
    assert judged("float16", {"layers.5.mlp_out": half_accumulator}, rtol=0.1, atol=0.1)["passed"]
