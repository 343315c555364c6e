"""The verdict on quantised models: near ties may go either way, and nothing else may."""

import itertools

import pytest
import torch
from support import case, golden, sampled, spec
from support.judging import DTYPES, node, result_of

import graphc
from graphc.golden import replay


def model(scheme, dtype, depth=4, width=64, tokens=12):
    """Layers of a norm, a smoothing bias and two W8A8 products."""
    nodes, weights, x = [], {}, "x"

    def product(name, x):
        weights[f"{name}_w"] = {"shape": [width, width], "dtype": "int8"}
        weights[f"{name}_s"] = {"shape": [width], "dtype": "float32"}
        if scheme == "static":
            weights[f"{name}_step"] = {"shape": [1], "dtype": "float32"}
            weights[f"{name}_offset"] = {"shape": [1], "dtype": "int8"}
            weights[f"{name}_b"] = {"shape": [width], "dtype": "int32"}
            nodes.append(node("quantize", x, f"{name}_step", f"{name}_offset", out=f"{name}_q"))
            nodes.append(node("static_linear", f"{name}_q", f"{name}_w", f"{name}_s", f"{name}_b", out=name))
        else:
            nodes.append(node("quantize_per_token", x, out=[f"{name}_q", f"{name}_t"]))
            nodes.append(node("dynamic_linear", f"{name}_q", f"{name}_t", f"{name}_w", f"{name}_s", out=name))

    for i in range(depth):
        weights |= {f"gain{i}": [width], f"beta{i}": {"shape": [width], "init": {"normal": [0, 0.2]}}}
        nodes += [node("rms_norm", x, f"gain{i}", out=f"n{i}"), node("add", f"n{i}", f"beta{i}", out=f"smooth{i}")]
        product(f"up{i}", f"smooth{i}")
        nodes.append(node("silu", f"up{i}", out=f"act{i}"))
        product(f"down{i}", f"act{i}")
        nodes.append(node("add", x, f"down{i}", out=(x := "y" if i == depth - 1 else f"x{i}")))
    return graphc.load(spec(nodes, dtype=dtype, inputs={"x": [tokens, width]}, weights=weights))


def ascend_quantize(x, scale, offset, dtype):
    """The arithmetic of Ascend's quantisers. A float32 `x` in a half-precision model comes from a fused norm."""
    inverse = 1 / scale.to(dtype).float()
    if x.dtype == torch.float32:
        steps = x * inverse + offset
        steps = steps if dtype == torch.float32 else steps.half()
    else:
        steps = (x * inverse.half() if dtype == torch.float16 else (x.float() * inverse).half()) + offset.half()
    return steps.clamp(-128, 127).round().to(torch.int8)


def port(x, w, beta=1.0):
    """The model as Ascend runs it, with the norm fused into the quantiser. Gives the tensors that a dump has."""
    dump, dtype = {}, x.dtype

    def product(name, x):
        if f"{name}_step" in w:
            q = ascend_quantize(x, w[f"{name}_step"], w[f"{name}_offset"], dtype)
            scale = w[f"{name}_s"]
            scale = (scale.view(torch.int32) & ~0x1FFF).view(torch.float32) if dtype == torch.float16 else scale
            y = (q.int() @ w[f"{name}_w"].int().T + w[f"{name}_b"]) * scale
        else:
            peak = x.float().abs().amax(-1, keepdim=True)
            q, dump[f"{name}_t"] = (x.float() * (127 / peak)).round().to(torch.int8), peak[:, 0] / 127
            y = q.int() @ w[f"{name}_w"].int().T * w[f"{name}_s"] * (peak / 127)
        dump[f"{name}_q"], dump[name] = q, y.to(dtype)
        return dump[name]

    for i in range(sum(name.startswith("gain") for name in w)):
        normed = x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-5).rsqrt() * w[f"gain{i}"].float()
        up = product(f"up{i}", normed + beta * w[f"beta{i}"].float())
        dump[f"act{i}"] = torch.nn.functional.silu(up.float()).to(dtype)
        x = dump[f"x{i}"] = x + product(f"down{i}", dump[f"act{i}"])
    dump["y"] = dump.pop(f"x{i}")
    return dump


def verdict(graph, inputs, weights, tensors):
    return graphc.verify(graph, inputs=inputs, weights=weights, against=tensors).results[0]


QUICK = (("static", "float16", 0), ("dynamic", "bfloat16", 0))
RUNS = itertools.product(("static", "dynamic"), DTYPES, range(6))


@pytest.mark.parametrize(("scheme", "dtype", "seed"), [case(*run, slow=run not in QUICK) for run in RUNS])
def test_a_port_with_ascends_arithmetic_passes_and_a_wrong_scale_does_not(scheme, dtype, seed):
    graph = model(scheme, dtype, depth=3)
    inputs, weights = sampled(graph, seed)
    dump = port(inputs["x"], weights)
    assert verdict(graph, inputs, weights, {"y": dump["y"]}).passed
    assert verdict(graph, inputs, weights, dump).passed
    wrong = port(inputs["x"], weights | {"down1_s": weights["down1_s"].flip(0)})
    assert verdict(graph, inputs, weights, {"y": wrong["y"]}).end_to_end[0].status == "failed"


@pytest.mark.parametrize("scheme", [case("static", slow=True), case("dynamic", slow=False)])
def test_one_flip_in_float32_is_allowed_only_at_a_near_tie(scheme):
    graph = model(scheme, "float32", depth=2)
    inputs, weights = sampled(graph)
    first = golden(graph, inputs, weights)
    row, channel = 5, int(first["smooth0"][5].abs().argmin())
    step = weights["up0_step"][0] if scheme == "static" else first["up0_t"][row]
    for tie, passes in ((0.5, True), (0.45, False)):
        weights["beta0"][channel] = tie * step - first["n0"][row, channel]
        given = golden(graph, inputs, weights)
        steps = given["up0_q"].clone()
        below = int(weights["up0_offset"]) if scheme == "static" else 0
        steps[row, channel] = 2 * below + 1 - steps[row, channel]
        rest = graph.nodes[3:]
        y = replay.finish(rest, given | {"up0_q": steps}, {}, frozenset("y"))["y"]
        assert (y - given["y"]).abs().max() > 1e-3
        assert verdict(graph, inputs, weights, {"y": y}).passed == passes


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_int8_may_differ_by_one_at_a_near_tie_and_nowhere_else(dtype):
    x = torch.tensor([[10.5, -20.5, 10.25, 3.0, 200.0]]).to(getattr(torch, dtype)) / 4
    inputs = {"x": x, "s": torch.tensor([0.25])}

    def passes(*values):
        y = torch.tensor([values], dtype=torch.int8)
        return result_of([node("quantize", "x", "s")], inputs, {"y": y}, dtype)["passed"]

    assert passes(10, -20, 10, 3, 127) and passes(11, -21, 10, 3, 127)
    assert not passes(9, -20, 10, 3, 127) and not passes(12, -20, 10, 3, 127)
    assert not passes(10, -20, 11, 3, 127) and not passes(10, -20, 10, 3, 126)


def test_a_near_tie_that_was_moved_is_still_only_one_step():
    inputs = {"x": torch.tensor([[10.5, *range(31)]]), "s": torch.ones(1)}
    nodes = [node("quantize", "x", "s", out="q"), node("reshape", "q", shape=[32])]
    for first, passes in ((10, True), (11, True), (12, False)):
        y = torch.tensor([first, *range(31)], dtype=torch.int8)
        assert result_of(nodes, inputs, {"y": y}, "float32")["passed"] == passes


@pytest.mark.parametrize("scheme", [case("static", slow=False), case("dynamic", slow=True)])
def test_a_dropped_smoothing_bias_is_named_behind_a_fused_norm(scheme):
    graph = model(scheme, "bfloat16", depth=1)
    inputs, weights = sampled(graph)
    first = next(
        f for f in verdict(graph, inputs, weights, port(inputs["x"], weights, 0)).nodes if f.status == "failed"
    )
    assert first.tensor == "up0_q"
    assert "the smoothing bias 'beta0' after 'n0' is dropped" in first.cause


@pytest.mark.parametrize(
    ("says", "wrong"),
    [
        ("offset with the wrong sign", lambda x, scale, offset: ascend_quantize(x, scale, -offset, x.dtype)),
        ("truncation", lambda x, scale, offset: (x / scale.half() + offset).clamp(-128, 127).to(torch.int8)),
        ("wrap-around", lambda x, scale, offset: (x / scale.half() + offset).round().int().to(torch.int8)),
    ],
)
def test_a_quantisers_mistake_is_named_among_its_own_near_ties(says, wrong):
    x = torch.randn(32, 128, generator=torch.Generator().manual_seed(0)).half()
    inputs = {"x": x, "s": torch.tensor([0.0213]), "o": torch.tensor([7], dtype=torch.int8)}
    graph = graphc.load(
        spec(
            [node("quantize", *inputs)],
            inputs={n: {"shape": list(t.shape), "dtype": str(t.dtype)} for n, t in inputs.items()},
        )
    )
    (finding,) = verdict(graph, inputs, None, {"y": wrong(*inputs.values())}).nodes
    assert says in finding.cause
