"""Today's families, as tiny random checkpoints, against the transformers library over prefill, extend and decode."""

import pytest
from support import TORCH_ATB, assert_verified, case, decoders

import graphc
from graphc.runtimes.files.tensor_files import read_tensors

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "glm4", "granite", "olmo2"]
FAMILIES += ["gpt_neox", "mixtral", "qwen3_moe", "deepseek_v3", "glm4_moe", "gpt_oss"]
RECURRENT = ["qwen3_next", "qwen3_5_text"]
SLIDING = {"use_sliding_window": True, "sliding_window": 8}
SETTINGS = {
    "qwen2": {**SLIDING, "layer_types": None, "max_window_layers": 2},
    "qwen3_moe": {**SLIDING, "norm_topk_prob": True},
    "phi3": {"sliding_window": 8},
    "mixtral": {"sliding_window": 8},
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1},
    "glm4_moe": {"use_qk_norm": True, "topk_group": 1},
}
QUICK = {("gpt_oss", "torch")}
TARGETS = ["torch", "relay", "relax", "tensorflow", "onnx"]
PAIRS = [(name, target) for name in FAMILIES for target in TARGETS] + [(name, "torch") for name in RECURRENT]


@pytest.mark.parametrize(("name", "target"), [case(*pair, slow=pair not in QUICK) for pair in PAIRS])
def test_it_matches_the_library(family, name, target):
    tiny = family(name, **SETTINGS.get(name, {}))
    assert max(decoders.errors(tiny.model, tiny.specs, tiny.folder, target)) < 2e-4


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", FAMILIES)
def test_it_verifies_on_atb(family, verify_on, name, dtype):
    tiny = family(name, **SETTINGS.get(name, {}))
    for spec in tiny.specs.values():
        assert_verified(verify_on("atb", graphc.load(spec, {"blocks": 24}, dtype), weights=read_tensors(tiny.folder)))


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_it_verifies_through_torch_atb(family, verify_on, name):
    tiny, dtype = family(name, **SETTINGS.get(name, {})), ("float16", "bfloat16")[FAMILIES.index(name) % 2]
    for spec in tiny.specs.values():
        graph = graphc.load(spec, {"blocks": 24}, dtype)
        assert_verified(verify_on("atb", graph, weights=read_tensors(tiny.folder), options=TORCH_ATB))


@pytest.mark.slow
@pytest.mark.parametrize("name", RECURRENT)
@pytest.mark.parametrize("target", ["atb", *TARGETS[1:]])
def test_a_target_without_the_delta_rule_refuses(family, name, target, tmp_path):
    with pytest.raises(graphc.GraphcError, match=r"causal_conv|gated_delta_rule"):
        graphc.build(graphc.load(family(name).specs["decode"], dtype="float16"), target, tmp_path)


def ops_of(spec):
    return [node["op"] for node in spec["graphs"]["layer"]["nodes"]]


def test_deepseek_has_a_router_and_a_latent_cache(family):
    specs = family("deepseek_v3").specs
    layer = specs["decode"]["graphs"]["layer"]
    (route,) = (node for node in layer["nodes"] if node["op"] == "route")
    wanted = {"k": 2, "score": "sigmoid", "groups": 4, "kept_groups": 2, "group_top": 2, "scale": 2.5, "when": "i >= 1"}
    assert route.items() >= wanted.items()
    assert all(spec["graphs"]["layer"]["state"] == layer["state"] for spec in specs.values())
    assert layer["state"] == {"latent_cache": {"shape": ["blocks", "block_size", 1, 48]}}
    assert ops_of(specs["decode"]).count("rope") == 1 and "topk" not in ops_of(specs["decode"])
    assert layer["weights"]["mlp.gate.e_score_correction_bias"]["dtype"] == "wide"
    assert [layer["weights"][f"mlp.experts.{name}_proj"]["shard"] for name in ("gate_up", "down")] == [1, 2]


def test_alternating_layers_are_one_repeat(family):
    spec = family("gpt_oss").specs["prefill"]
    attention = [node for node in spec["graphs"]["layer"]["nodes"] if node["op"] == "attention"]
    assert [(node.get("window"), node["when"]) for node in attention] == [(8, "i % 2 == 0"), (None, "i % 2 != 0")]
    assert ops_of(spec).count("linear") == 3  # q, k and v are one
    assert [node["repeat"] for node in spec["nodes"] if "call" in node] == ["depth"]


def test_last_logits_are_the_last_rows(family):
    tiny = family("gpt_oss")
    ids, ((_, inputs, runs), *_) = decoders.calls(96)
    logits = graphc.compile(graphc.load(tiny.specs["prefill"], {"last_logits": True}), "torch", tiny.folder)(inputs)
    for row, sequence, run in zip(logits["logits"], ids, runs, strict=True):
        assert (row - tiny.model(sequence[None, run]).logits[0, -1]).abs().max() < 2e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "glm4_moe", "gpt_oss", "qwen3_next"])
def test_the_router_and_the_rope_are_one_node_each(family, name):
    found = ops_of(family(name, **SETTINGS.get(name, {})).specs["decode"])
    assert found.count("route") == found.count("rope") == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "gemma3_text"])
def test_gemmas_norms_are_one_node(family, name):
    nodes = family(name).specs["prefill"]["graphs"]["layer"]["nodes"]
    assert all(node["plus_one"] for node in nodes if node["op"] == "rms_norm")
    assert not any(node["op"] in ("cast", "mean") for node in nodes)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["torch", "atb"])
@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3", "gpt_oss", "phi3", "olmo2"])
def test_it_verifies_on_two_ranks(family, name, target):
    tiny = family(name, **SETTINGS.get(name, {}))
    for spec in tiny.specs.values():
        graph = graphc.load(spec, {"blocks": 24}, "float16")
        assert_verified(graphc.verify(graph, target, weights=tiny.folder, tensor_parallel=2).results[0])
