"""An int8 cache: what it means, how it is shared among ranks, and the verdict on it."""

from dataclasses import replace

import pytest
import torch
from support import assert_verified, decoders, golden, quantizing, spec
from support.judging import DTYPES, node
from support.lockstep import assert_divides_rightly, sample

import graphc
from graphc.compiler.targets import NAMES
from graphc.golden.sample import Sampler

TOKENS, SIZE, BLOCKS, BLOCK = 6, 32, 20, 16


def decoding_step(dtype, kv_heads=2, more=(), outputs=("y",)):
    """Products make q, k and v. The new rows are quantised and written, and then attention reads the caches."""
    steps = {"shape": [2, kv_heads, SIZE], "shard": 1}
    weights = {"scales": {**steps, "dtype": "float32"}, "zeros": {**steps, "dtype": "int8"}}
    nodes = [node("split", name, out=[f"k_{name}", f"v_{name}"], axis=0) for name in weights]
    for x, heads in (("q", 4), ("k", kv_heads), ("v", kv_heads)):
        weights[f"{x}_weight"] = {"shape": [heads * SIZE, 64], "shard": 0}
        nodes.append(node("linear", "x", f"{x}_weight", out=f"{x}_flat"))
        nodes.append(node("reshape", f"{x}_flat", out=x, shape=[TOKENS, heads, SIZE]))
    for x in "kv":
        nodes += [node("reshape", f"{x}_{w}s", out=f"{x}_{w}", shape=[kv_heads, SIZE]) for w in ("scale", "zero")]
        nodes.append(node("quantize", x, f"{x}_scale", f"{x}_zero", out=f"{x}_rows"))
    caches = ["k_cache", "v_cache"]
    nodes.append(node("cache_write", "k_rows", "v_rows", *caches, "slots", out=caches))
    nodes.append(node("int8_attention", "q", *caches, "tables", "lengths", "scales", "zeros", out="y"))
    indices = {"slots": [TOKENS], "tables": [TOKENS, 3], "lengths": [TOKENS]}
    inputs = {"x": [TOKENS, 64]} | {name: {"shape": shape, "dtype": "int32"} for name, shape in indices.items()}
    state = {name: {"shape": [BLOCKS, BLOCK, kv_heads, SIZE], "dtype": "int8", "shard": 2} for name in caches}
    return graphc.load(spec([*nodes, *more], outputs, dtype=dtype, inputs=inputs, weights=weights, state=state))


def port(t, dtype, change=lambda scales, zeros: (scales, zeros), written_zero=1):
    """The step in plain torch. It holds the scales, and the keys and values that it reads, in the model's dtype."""
    found, rows = {}, []
    scales, zeros = change(t["scales"].to(dtype), t["zeros"].to(dtype))
    q, *new = ((t["x"].float() @ t[f"{x}_weight"].float().T).to(dtype).view(TOKENS, -1, SIZE) for x in "qkv")
    for at, name in enumerate(("k_cache", "v_cache")):
        steps = new[at].float() / t["scales"][at].to(dtype).float() + written_zero * t["zeros"][at].float()
        found[name] = t[name].clone()
        found[name].flatten(0, 1)[t["slots"].long()] = steps.round().clamp(-128, 127).to(torch.int8)
        read = (found[name][t["tables"].long()].flatten(1, 2).to(dtype) - zeros[at]) * scales[at]
        rows.append(read.transpose(1, 2).repeat_interleave(2, 1).float())
    mask = (torch.arange(3 * BLOCK) < t["lengths"][:, None])[:, None, None]
    y = torch.nn.functional.scaled_dot_product_attention(q[:, :, None].float(), *rows, mask)
    return found | {"q": q, "y": y[:, :, 0].to(dtype)}


def verdict(graph, tensors, dump):
    inputs = {name: tensors[name] for name in (*graph.inputs, *graph.state)}
    return graphc.verify(graph, inputs=inputs, against=dump).results[0]


def failed(result):
    return {finding.op: finding for finding in result.nodes if finding.status == "failed"}


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_honest_port_passes_though_its_rows_differ_at_near_ties(dtype):
    graph = decoding_step(dtype)
    tensors, _ = sample(graph)
    dump = port(tensors, getattr(torch, dtype))
    truth = golden(graph, {name: tensors[name] for name in (*graph.inputs, *graph.state)})
    assert dtype == "float32" or not torch.equal(dump["k_cache"], truth["k_cache"])
    assert verdict(graph, tensors, dump).passed


@pytest.mark.parametrize(("dtype", "off_by"), [("float32", 1), ("float16", 1), ("bfloat16", 4)])
def test_one_number_that_is_far_from_a_tie_must_be_right(dtype, off_by):
    graph = decoding_step(dtype)
    tensors, _ = sample(graph)
    truth = golden(graph, {name: tensors[name] for name in (*graph.inputs, *graph.state)})
    steps = (truth["k"].float() / truth["k_scale"])[0, 0]
    column = int(((steps - steps.round()).abs() + (steps.abs() > 50)).argmin())
    at = (*divmod(int(tensors["slots"][0]), BLOCK), 0, column)
    dump = port(tensors, getattr(torch, dtype))
    dump["k_cache"][at] = truth["k_cache"][at] + off_by
    (finding,) = [f for f in verdict(graph, tensors, dump).end_to_end if f.status == "failed"]
    assert (finding.tensor, finding.at) == ("k_cache", at)
    assert finding.reason == "1 of 384 elements differ, and no near tie in rounding explains it"


def test_a_fault_of_the_quantiser_is_named_from_the_cache_alone():
    graph = decoding_step("bfloat16")
    tensors, _ = sample(graph)
    finding = failed(verdict(graph, tensors, port(tensors, torch.bfloat16, written_zero=-1)))["cache_write"]
    assert (finding.cause, finding.cause_node) == (
        "the values match a run with the offset with the wrong sign",
        "v_rows",
    )


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda scales, zeros: (scales, -zeros), "the cache's offset with the wrong sign"),
        (lambda scales, zeros: (scales.flip(0), zeros), "the scales of the keys and the values swapped"),
        (lambda scales, zeros: (scales / scales, zeros), "the cache's scales left out"),
    ],
    ids=["sign", "swapped", "left_out"],
)
def test_a_fault_of_the_attention_is_named(change, says):
    graph = decoding_step("float16")
    tensors, _ = sample(graph)
    ((op, finding),) = failed(verdict(graph, tensors, port(tensors, torch.float16, change))).items()
    assert op == "int8_attention"
    assert says in finding.cause


def test_other_ops_read_the_cache_as_integers():
    more = [node("div", "k_cache", 2, out="halves", rounding="trunc"), node("mul", "k_cache", 3, out="wrapped")]
    tensors = golden(decoding_step("float32", more=more, outputs=["halves", "wrapped"]))
    assert torch.equal(tensors["halves"], tensors["k_cache"].div(2, rounding_mode="trunc"))
    assert torch.equal(tensors["wrapped"], tensors["k_cache"] * 3)


@pytest.mark.parametrize("blocks", [BLOCKS, 2000])
def test_a_random_start_uses_every_int8(blocks):
    graph = decoding_step("float16")
    cache = graph.state["k_cache"]
    value = replace(cache.value, type=cache.type.with_axis(0, blocks))
    start = Sampler(replace(graph, state={**graph.state, "k_cache": replace(cache, value=value)}), 0).state("k_cache")
    assert len(start.unique()) == 256
    assert len(start.flatten(2).flatten(0, 1).unique(dim=0)) == blocks * BLOCK


@pytest.mark.parametrize("marked", [True, False])
@pytest.mark.parametrize(("kv_heads", "ranks"), [(2, 2), (1, 2), (2, 4)])
def test_ranks_share_the_heads_with_their_scales(kv_heads, ranks, marked):
    graph = decoding_step("float64", kv_heads)
    whole = {name: replace(graph.weights[name], shard=None) for name in ("scales", "zeros") if not marked}
    assert_divides_rightly(replace(graph, weights={**graph.weights, **whole}, ranks=ranks), *sample(graph))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    root = tmp_path_factory.mktemp("int8_cache")
    decoders.tiny_model(decoders.tiny_config("llama", num_hidden_layers=3), root / "float")
    return quantizing.modelslim(root / "float", root / "model", "W8A8", kv_cache=True).folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "dtype"),
    [*((target, "float16") for target in NAMES), ("torch", "float32"), ("torch", "bfloat16")],
)
def test_a_prompt_verifies_over_an_int8_cache(checkpoint, target, dtype):
    result = graphc.verify(graphc.load(checkpoint, dtype=dtype), [target], prompt=list(range(3, 22))).results[0]
    assert_verified(result)
    assert {"cache_write", "int8_attention"} <= {finding.op for finding in result.nodes}
