"""Quantised models on simulated ATB: which kernels they get, and the other forms beyond those kernels' limits."""

import pytest
import torch
from support import assert_verified, case, sampled, spec

import graphc
from graphc.compiler.targets import Options, get_target
from graphc.compiler.targets.atb.ops import Kernel

ATB = get_target("atb")
HALVES = [case("float16", slow=False), case("bfloat16", slow=True)]


def node(op, inputs, out, **attributes):
    return {"op": op, "in": inputs.split(), "out": out.split(), **attributes}


def typed(dtype, *shape, shard=None):
    return {"shape": list(shape), "dtype": dtype, **({} if shard is None else {"shard": shard})}


def load(sections, dtype="float16", outputs=("y",)):
    return graphc.load(spec(**{"dims": {"n": 5}, **sections}, outputs=outputs), dtype=dtype)


def kernels(graph):
    for step in ATB.passes(graph, Options()):
        graph = step(graph)
    return " ".join(each.op.label for each in graph.nodes if isinstance(each.op, Kernel))


def static_layer(width=32, **norm):
    nodes = [
        node("rms_norm", "x gamma", "normed", **norm),
        node("add", "beta normed", "smooth"),
        node("quantize", "smooth step offset", "q"),
        node("static_linear", "q w scale int_bias", "y"),
    ]
    weights = {"gamma": [width], "beta": [width], "step": typed("float32", 1), "offset": typed("int8", 1)}
    weights |= {"w": typed("int8", 8, width), "scale": typed("float32", 8), "int_bias": typed("int32", 8)}
    return {"inputs": {"x": ["n", width]}, "weights": weights, "nodes": nodes}


def weight_only(bits, depth, groups, section="weights"):
    tensors = {"w": typed("int8", 6, depth * bits // 8), "scale": typed("float32", 6, groups)}
    tensors |= {"zero": typed("int8", 6, groups), "bias": [6]}
    sections = {
        "inputs": {"x": ["n", depth]},
        "weights": {},
        "nodes": [node("weight_only_linear", "x w scale zero bias", "y", bits=bits)],
    }
    return sections | {section: sections[section] | tensors}


def block(bits=None, group=None, levels=127, experts=4, bias=False, hidden=64, width=64):
    """A block of experts with weights of that many bits, or else with dynamic int8 activations."""
    weights = {"router": [experts, hidden]}
    nodes = [node("linear", "x router", "logits"), node("route", "logits", "shares ids", k=2, renormalize=True)]

    def product(x, name, rows, depth, shard):
        groups, by_row = depth // (group or depth), 1 if shard == 1 else None
        weights[f"{name}_w"] = typed("int8", experts, rows, depth * (bits or 8) // 8, shard=shard)
        weights.update({f"{name}_b": typed("default", experts, rows, shard=by_row)} if bias else {})
        last = f"ids {name}_b" if bias else "ids"
        if bits:
            for part, dtype in (("s", "float32"), ("z", "int8")):
                weights[f"{name}_{part}"] = typed(dtype, experts, rows, groups, shard=shard if group else by_row)
            nodes.append(node("expert_weight_only_linear", f"{x} {name}_w {name}_s {name}_z {last}", name, bits=bits))
        else:
            weights[f"{name}_s"] = typed("float32", experts, rows, shard=by_row)
            nodes.append(node("quantize_per_token", x, f"{x}_q {x}_step", levels=levels))
            nodes.append(node("expert_dynamic_linear", f"{x}_q {x}_step {name}_w {name}_s {last}", name))

    product("x", "both", 2 * width, hidden, 1)
    nodes += [node("split", "both", "gate up", axis=2), node("silu", "gate", "open"), node("mul", "open up", "h")]
    product("h", "each", hidden, width, 2)
    nodes.append(node("expert_sum", "each shares", "y"))
    return {"inputs": {"x": ["n", hidden]}, "weights": weights, "nodes": nodes}


def attention(several, block_size=16, **attributes):
    cache = typed("int8", 9, block_size, 2, 16)
    inputs = {"q": ["n" if several else "b", 4, 16], "k": cache, "v": cache, "tables": typed("int32", "b", 3)}
    inputs |= {"lengths": typed("int32", "b"), **({"new": typed("int32", "b")} if several else {})}
    weights = {"scales": typed("float32", 2, 2, 16), "zeros": typed("int8", 2, 2, 16)}
    nodes = [node("int8_attention", "q k v tables lengths scales zeros" + " new" * several, "y", **attributes)]
    return {"inputs": inputs, "weights": weights, "nodes": nodes, "dims": {"b": 3, **({"n": 11} if several else {})}}


SEQUENCES = {
    "static": (static_layer(), "rmsnorm linear"),
    "static at an odd width": (static_layer(24), "gather gather rmsnorm slice add quant linear"),
    "8 bits": (weight_only(8, 40, 1), "w8a16matmul"),
    "4 bits in groups": (weight_only(4, 96, 3), "w4a16matmul"),
    "4 bits in short groups": (weight_only(4, 48, 3), "w4a16matmul transpose add mul linear"),
    "dynamic experts": (block(), "dynamicquant groupedmatmul swiglu_forward dynamicquant groupedmatmul"),
    "experts by channel": (block(4), "groupedmatmul swiglu_forward groupedmatmul"),
    "decode": (attention(False), "attention"),
    "several new tokens": (attention(True), "tables attention"),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_the_kernels_of(name):
    sections, expected = SEQUENCES[name]
    found = kernels(load(sections))
    if "experts" in name:
        found, expected = found.partition("moeinitrouting int64 ")[2], f"{expected} moetokenunpermute"
    assert found == expected


FORMS = {
    "fused norm": static_layer(),
    "short groups": weight_only(4, 48, 3),
    "experts in groups": block(4, 32, bias=True),
    "dynamic experts with a bias": block(levels=127.5, bias=True),
    "window": attention(True, window=20),
}
MORE_FORMS = {
    "Gemma's norm": static_layer(plus_one=True),
    "odd groups": weight_only(4, 18, 2),
    "short groups of 8 bits": weight_only(8, 24, 3),
    "weights as inputs": weight_only(4, 64, 2, "inputs"),
    "SmolLM2's widths in groups": weight_only(4, 576, 9),
    "SmolLM2's widths by channel": weight_only(4, 1536, 1),
    "experts by channel": block(8, bias=True),
    "experts in groups of 8 bits": block(8, 32),
    "experts in short groups": block(4, 16),
    "experts in odd groups": block(4, 3, hidden=6, width=6, bias=True),
    "more groups of experts than one kernel takes": block(4, 2, experts=300, hidden=12, width=10),
    "too many experts": block(4, experts=1025, hidden=8, width=8),
    "too many dynamic experts": block(experts=1025, hidden=8, width=8, bias=True),
    "decode in a window": attention(False, window=20),
    "several new tokens": attention(True),
    "small blocks": attention(False, block_size=4),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", [case(name, slow=name in MORE_FORMS) for name in FORMS | MORE_FORMS])
def test_a_form_verifies(verify_on, name, dtype):
    assert_verified(verify_on("atb", load((FORMS | MORE_FORMS)[name], dtype)))


@pytest.mark.slow
def test_the_zero_points_of_experts_cost_no_precision_beside_outliers(verify_on):
    assert_verified(verify_on("atb", load(block(4, 32), "bfloat16"), data=("outliers",)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("settings", [{}, {"levels": 127.5}, {"bits": 4, "group": 32}, {"bits": 8}], ids=str)
def test_experts_verify_on_two_ranks(settings, dtype):
    assert_verified(graphc.verify(load(block(**settings, bias=True), dtype), "atb", tensor_parallel=2).results[0])


@pytest.mark.parametrize("dtype", HALVES)
def test_127_and_a_half_levels_give_what_float32_arithmetic_gives(dtype):
    nodes = [node("quantize_per_token", "x", "q scale", levels=127.5)]
    graph = load({"inputs": {"x": ["n", 576]}, "nodes": nodes}, dtype, ("q", "scale"))
    x = (torch.randn(40, 576, generator=torch.Generator().manual_seed(0)) * torch.arange(40)[:, None]).to(
        getattr(torch, dtype)
    )
    results, scale = graphc.compile(graph, "atb")({"x": x}), x.float().abs().amax(1) / 127.5
    assert torch.equal(results["scale"], scale)
    assert torch.equal(results["q"], (x / scale[:, None]).nan_to_num().round().clamp(-128, 127).to(torch.int8))


def test_a_scale_that_is_not_known_at_load_needs_no_packing():
    sections = static_layer()
    sections["inputs"]["scale"] = sections["weights"].pop("scale")
    graph = load(sections, outputs=("q", "y"))
    assert kernels(graph) == "rmsnorm w8a8matmul"
    inputs, weights = sampled(graph)
    results = graphc.compile(graph, "atb", weights)(inputs)
    exact = (results["q"].double() @ weights["w"].double().T + weights["int_bias"]) * inputs["scale"]
    torch.testing.assert_close(results["y"].double(), exact, rtol=2**-10, atol=2**-24)


def test_one_scale_for_a_whole_cache_is_repeated_at_load():
    sections = attention(False)
    sections["weights"] = {"scale": typed("float32", 2, 1, 1), "zero": typed("int8", 2, 1, 1)}
    sections["nodes"][:0] = [node("expand", name, f"{name}s", shape=[2, 2, 16]) for name in sections["weights"]]
    assert kernels(load(sections)) == "attention"
