"""What tracing a decoder follows, refuses and reports."""

import itertools
import json

import pytest
import torch
from support import decoders

import graphc
from graphc import _import
from graphc.compiler.importers import hugging_face
from graphc.compiler.importers.hugging_face.traced.layers import condition


def test_a_condition_holds_for_just_its_layers():
    for count in range(1, 7):
        for layers in map(set, itertools.combinations(range(7), count)):
            assert {i for i in range(7) if eval(condition(layers, 7))} == layers
    assert condition(set(range(62)) - set(range(5, 62, 6)), 62) == "i % 6 != 5"


def test_layers_that_differ_only_in_a_number_are_told_apart(family):
    tiny = family("gpt2", scale_attn_by_inverse_layer_idx=True, n_layer=2)
    assert max(decoders.errors(tiny.model, tiny.specs, tiny.folder, "torch")) < 2e-4


@pytest.mark.slow
def test_a_rope_that_changes_with_the_length_stops_there(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "rope_theta": 100.0}
    config = decoders.tiny_config("phi3", rope_parameters=rope, original_max_position_embeddings=40)
    model, (graph, _) = decoders.tiny_model(config, tmp_path), graphc.import_model(tmp_path)
    compiled, ids = graphc.compile(graph, "torch", tmp_path), torch.arange(41)

    def logits(count):
        return compiled(input_ids=ids[:count], position_ids=ids[:count], slots=ids[:count], seq_len=[count])["logits"]

    assert (logits(40) - model(ids[None, :40]).logits[0]).abs().max() < 2e-4
    with pytest.raises(graphc.GraphcError, match="holds 40"):
        logits(41)


def configured(folder, model_type, /, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(decoders.tiny_config(model_type).to_dict() | settings))
    return folder


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("gemma2", {"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ("gemma2", {"model_type": "my_model"}, 'model_type "my_model", which transformers .* does not know'),
        ("gemma2", {"architectures": ["Gemma2ForSequenceClassification"]}, "does not generate text"),
        ("gemma2", {"architectures": 5}, "must be a list"),
        ("gemma2", {"num_attention_heads": "four"}, "library refuses .*num_attention_heads"),
        ("gemma2", {"is_causal": False}, "not causal"),
        ("vit", {}, "not a decoder"),
        ("bloom", {}, "cannot express this bloom model"),
    ],
)
def test_refusals(tmp_path, model_type, settings, message):
    with pytest.raises(graphc.GraphcError, match=message):
        graphc.import_model(configured(tmp_path, model_type, **settings))


@pytest.mark.parametrize("mixing", [lambda x: x.cumsum(1), lambda x: x / x.shape[1], lambda x: x.flip(1)])
def test_a_node_that_reads_other_tokens_is_refused(tmp_path, monkeypatch, mixing):
    from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

    monkeypatch.setattr(GPT2MLP, "forward", lambda self, x: mixing(x))
    with pytest.raises(graphc.GraphcError, match=r"transformer\.h\.0\.mlp depends on other tokens"):
        graphc.import_model(configured(tmp_path, "gpt2", n_layer=1))


def test_without_the_library_only_the_llama_family_is_read(tmp_path, monkeypatch):
    folders = [configured(tmp_path / name, name) for name in ("llama", "gemma2")]
    monkeypatch.setattr(hugging_face.importlib.util, "find_spec", lambda name: None)
    assert graphc.import_model(folders[0])[0].name == "llama_prefill"
    with pytest.raises(graphc.GraphcError, match="pip install 'transformers>=5'"):
        graphc.import_model(folders[1])


def test_the_command_checks_three_specs_and_copies_no_weight(tmp_path, command):
    decoders.tiny_model(decoders.tiny_config("llama", hidden_act="gelu", num_hidden_layers=1), tmp_path / "model")
    shown = command("import", "model", "-o", "m.yaml")
    assert shown.count("matches the original in transformers") == 3 and "--weights model" in shown
    assert {path.name for path in tmp_path.glob("m*.*")} == {"m.yaml", "m_extend.yaml", "m_decode.yaml"}


@pytest.mark.slow
def test_a_configuration_alone_is_imported_and_not_checked(tmp_path, command):
    configured(tmp_path / "model", "gpt_neox", made_up_multiplier=3, auto_map={"AutoModel": "mine.Model"})
    shown = command("import", "model", "-o", "m.yaml")
    assert "holds no weights" in shown and "config.json: made_up_multiplier." in shown and "never run" in shown


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss", "qwen3_next", "gemma3_text"])
def test_the_check_passes(family, command, name):
    assert command("import", family(name).folder, "-o", "m.yaml").count("matches the original in") == 3


@pytest.mark.slow
def test_a_mistral_follows_its_layer_types(tmp_path):
    from transformers import AutoModelForCausalLM

    settings = {"num_hidden_layers": 2, "head_dim": 16}
    decoders.tiny_model(decoders.tiny_config("mistral", **settings), tmp_path)
    settings["layer_types"] = ["full_attention", "sliding_attention"]
    model = AutoModelForCausalLM.from_pretrained(configured(tmp_path, "mistral", **settings)).requires_grad_(False)
    imported = _import.translated(
        configured(tmp_path, "mistral", **settings | {"head_dim": None}), None, {}, None, (), ()
    )
    assert max(decoders.errors(model, decoders.specs_of(imported), tmp_path, "torch")) < 2e-4


@pytest.mark.slow
@pytest.mark.parametrize(("experts", "groups", "kept"), [(32, 8, 7), (2, 1, 1)])
def test_a_router_is_read_right_where_random_logits_show_little(tmp_path, experts, groups, kept):
    settings = {"n_routed_experts": experts, "n_group": groups, "topk_group": kept, "num_experts_per_tok": 1}
    folder = configured(tmp_path, "deepseek_v3", **settings, num_hidden_layers=1, first_k_dense_replace=0)
    (route,) = (node.op for node in graphc.import_model(folder)[0].nodes if node.op.name == "route")
    assert (route.score, route.groups, route.kept_groups) == ("sigmoid", groups, kept)


@pytest.mark.slow
def test_generate_and_verify_name_the_keys_that_are_not_read(tmp_path, command):
    decoders.tiny_model(decoders.tiny_config("gpt2", n_layer=1), tmp_path)
    folder = configured(tmp_path, "gpt2", n_layer=1, made_up_multiplier=3)
    shown = command("generate", folder, "-t", "torch", "--prompt-ids", "5", "--max-new-tokens", "1")
    assert "config.json: made_up_multiplier." in shown
    notes = " ".join(graphc.verify(folder, "torch", prompt=[5], generate=0).notes)
    assert "made_up_multiplier" in notes and "KV cache holds" not in notes


@pytest.mark.slow
def test_a_branch_on_values_is_refused_with_its_place(tmp_path, monkeypatch):
    from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

    monkeypatch.setattr(GPT2MLP, "forward", lambda self, x: x if x.sum() > 0 else -x)
    with pytest.raises(graphc.GraphcError, match=r"values in a tensor, at test_importing\.py:\d+"):
        graphc.import_model(configured(tmp_path, "gpt2", n_layer=1))


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["silu", "gelu"], ids=["shipped", "traced"])
def test_a_block_may_hold_one_token(tmp_path, activation):
    decoders.tiny_model(decoders.tiny_config("llama", hidden_act=activation, num_hidden_layers=1), tmp_path)
    assert graphc.verify(graphc.load(tmp_path, {"block_size": 1}), "torch", prompt=[5, 6, 7], generate=1).passed
