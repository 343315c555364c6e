"""With fewer key heads than ranks, each head is held by the ranks whose query heads read it."""

import json

import pytest
from support import SMALL
from support.grouped_attention import FORMS, WIDTH, layer
from support.lockstep import assert_divides_rightly, sample

import graphc
from graphc.compiler.ir import Sharding
from graphc.compiler.parallel import on_ranks
from graphc.compiler.parallel.plan import plan
from graphc.compiler.parallel.rewrite import rank_graph
from graphc.compiler.targets import Options, get_target
from graphc.verifier.data.part import part_of
from graphc.verifier.execute import footprint
from graphc.verifier.judge.ranks import divided

SIZES = [(8, 2, 4), (6, 1, 3), (6, 3, 6)]
"""Query heads, key heads and ranks. Three ranks do not divide the columns of a single head."""
QWEN3_235B = {"depth": 2, "hidden": 4096, "heads": 64, "kv_heads": 4, "head_dim": 128, "qk_norm": True}


@pytest.mark.parametrize(("heads", "kv_heads", "ranks"), SIZES)
@pytest.mark.parametrize("form", FORMS)
def test_each_rank_computes_its_heads_with_one_sum(form, heads, kv_heads, ranks):
    graph = on_ranks(layer(form, heads, kv_heads), ranks)
    found = plan(graph)
    assert found.gathered == ({"k_flat"} if form == "flat norm" and kv_heads > 1 else set())
    assert sum(work.summed for work in found.work.values()) == 1
    assert rank_graph(graph, found).state["keys"].type.shape == (4, 4, 1, WIDTH)
    assert_divides_rightly(graph, *sample(graph))


@pytest.mark.parametrize(("heads", "kv_heads", "ranks"), SIZES[:2])
@pytest.mark.parametrize("name", ["llama_prefill", "llama_decode", "llama_extend"])
def test_llama(name, heads, kv_heads, ranks):
    sizes = {"depth": 2, "hidden": 48, "heads": heads, "kv_heads": kv_heads, "intermediate": 24, "vocab": 24}
    params = {**SMALL[name], **sizes, "qkv_bias": True, "qk_norm": True}
    graph = on_ranks(graphc.load(name, params, dtype="float64"), ranks)
    assert plan(graph).gathered == {"logits"}
    assert_divides_rightly(graph, *sample(graph))


@pytest.mark.parametrize(("heads", "kv_heads", "ranks"), SIZES[:2])
def test_what_is_gathered_or_summed_has_each_head_once(heads, kv_heads, ranks):
    more = [
        {"op": "sum", "in": "k_rotated", "out": "total", "axes": [1]},
        {"op": "linear", "in": ["v_flat", "mix"], "out": "mixed"},
    ]
    outputs = ["y", "qkv", "k_rotated", "total", "mixed"]
    graph = layer("split", heads, kv_heads, more=more, weights={"mix": [3, kv_heads * WIDTH]}, outputs=outputs)
    assert_divides_rightly(on_ranks(graph, ranks), *sample(graph))


def test_a_grouped_op_on_copied_heads_has_the_groups_of_one_rank():
    more = [{"op": "group_norm", "in": ["v_flat", "scale", "shift"], "out": "z", "groups": 4}]
    weights = {"scale": [2 * WIDTH], "shift": [2 * WIDTH]}
    graph = on_ranks(layer("split", 8, 2, more=more, weights=weights, outputs=["y", "z"]), 4)
    assert plan(graph).gathered == {"z"}
    assert_divides_rightly(graph, *sample(graph))


@pytest.mark.parametrize(("heads", "kv_heads", "ranks"), SIZES[:2])
@pytest.mark.parametrize("form", FORMS)
def test_each_node_alone_is_divided_as_in_the_whole_model(form, heads, kv_heads, ranks):
    whole = divided(on_ranks(layer(form, heads, kv_heads), ranks))
    for node in whole.nodes:
        own = plan(divided(part_of(whole, [node]).graph)).shardings
        assert [own.get(y.name) for y in node.outputs] == [whole.shardings.get(y.name) for y in node.outputs], node


SUM = [{"op": "linear", "in": ["v_flat", "mix"], "out": "z"}]
MIXED = [
    {"op": "reshape", "in": "v", "out": "wide", "shape": ["n", 8, -1]},
    {"op": "concat", "in": ["q", "wide"], "out": "z", "axis": 2},
]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "ranks", "more", "message"),
    [
        (6, 3, 2, [], "'keys' has 3 along axis 2, which does not divide among 2 ranks"),
        (12, 6, 4, [], "'keys' has 6 along axis 2, which does not divide among 4 ranks"),
        (6, 2, 4, [], "'q' has 6 along axis 1, which does not divide among 4 ranks"),
        (8, 2, 4, SUM, "linear 'z': it sums over key heads that several ranks hold"),
        (8, 2, 4, MIXED, "each rank needs one contiguous range of query heads"),
    ],
)
def test_what_cannot_be_divided(heads, kv_heads, ranks, more, message):
    weights = {"mix": {"shape": [3, kv_heads * WIDTH], "shard": 1}} if more is SUM else {}
    with pytest.raises(graphc.GraphcError, match=message):
        plan(on_ranks(layer("split", heads, kv_heads, more=more, weights=weights), ranks))


def test_the_sizes_of_qwen3_235b_on_8_ranks(command):
    graph = on_ranks(graphc.load("llama_decode", QWEN3_235B), 8)
    assert plan(graph).shardings["layers.1.k"] == Sharding(1, (4,), (2,))
    manifest = json.loads(get_target("atb").generate(graph, Options())["manifest.json"])
    assert manifest["weights"]["layers.1.qkv_w"]["shard"] == {"axis": 0, "parts": [8192, 512, 512], "copies": [1, 2, 2]}
    assert manifest["weights"]["layers.1.o_w"]["shard"] == {"axis": 1, "parts": [8192]}
    assert manifest["state"]["layers.1.v_cache"]["shard"] == {"axis": 2, "parts": [4], "copies": [2]}
    sizes = [f"--param={name}={str(value).lower()}" for name, value in QWEN3_235B.items()]
    printed = command("check", "llama_decode", *sizes, "--tensor-parallel", 8)
    assert "2.1 of 8.4 MB of state; 2 ranks hold each key and value head; 5 all-reduce(s)" in printed


def test_the_memory_estimate_counts_every_copy():
    graph = layer("separate", 8, 2)
    on_two, on_four = (footprint.running(on_ranks(graph, ranks), graph.dims, "cpu", []).memory for ranks in (2, 4))
    copied = [graph.declarations()[name].type.nbytes({}) for name in ("k_w", "v_w", "v_b", "keys", "values")]
    assert on_four - on_two == sum(copied)
