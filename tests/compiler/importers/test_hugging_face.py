"""Small random models made by the transformers library, imported and compared with that library."""

import itertools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import SMOLLM2, assert_verified

import graphc
from graphc.compiler.importers import hugging_face
from graphc.compiler.importers.base import Request
from graphc.runtimes.files import readers
from graphc.runtimes.files.tensor_files import read_tensors

SIZES = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "vocab_size": 50, "max_position_embeddings": 256, "initializer_range": 0.2}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 4}
MODELS = {
    "llama2": ("llama", {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "llama3": ("llama", {"rope_parameters": {**LLAMA3, "rope_theta": 500.0}, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"head_dim": 32}),
    "qwen2": ("qwen2", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    "yarn_as_a_step": ("qwen2", {"rope_parameters": {**YARN, "original_max_position_embeddings": 6}}),
    "qwen3": ("qwen3", {"head_dim": 32, "attention_bias": True, "rms_norm_eps": 0.01}),
}


def make(folder, name, dtype=torch.float32):
    import transformers

    model_type, settings = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(SIZES | settings)))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    for key, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.normal_(1 if "norm" in key else 0, 0.3)
    model.save_pretrained(folder)
    return model


def edit(folder, drop=(), **settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in drop} | settings))


def read(folder):
    return hugging_face.read(folder, Request(weights=read_tensors(folder)))


def prompt(ids):
    return {"input_ids": ids, "position_ids": range(len(ids)), "seq_len": [len(ids)], "slots": range(len(ids))}


def error(found, expected):
    return float((found.float() - expected).norm() / expected.norm())


def errors(imported, model, target="torch", dtype=None):
    """Of a prompt of 100 tokens, and of the two steps after it."""
    ids = torch.randint(SIZES["vocab_size"], (102,))
    expected = model(ids[None]).logits[0]
    prefill = graphc.compile(graphc.load(imported.spec, dtype=dtype), target, imported.weights)
    decode = graphc.compile(graphc.load(imported.companions["decode"].spec, dtype=dtype), target, share=prefill)
    found = [error(prefill(prompt(ids[:100]))["logits"], expected[:100])]
    for at in (100, 101):
        step = {"position_ids": [at], "slots": [at], "context_lens": [at + 1], "block_tables": [range(7)]}
        found.append(error(decode(input_ids=ids[at, None], **step)["logits"][0], expected[at]))
    return found


@pytest.mark.parametrize("name", MODELS)
def test_prefill_and_decode_match_the_library(tmp_path, name):
    model = make(tmp_path, name)
    assert max(errors(read(tmp_path), model)) < 2e-5


@pytest.mark.parametrize("name", ["linear", "llama3", "qwen2"])
def test_those_positions_show_the_scaling(tmp_path, name):
    model, imported = make(tmp_path, name), read(tmp_path)
    for spec in (imported.spec, imported.companions["decode"].spec):
        spec["params"]["rope_scaling"] = {"text": "none"}
    assert min(errors(imported, model)) > 0.05


@pytest.mark.parametrize("name", ["llama2", "llama3", "qwen2", "qwen3"])
def test_it_reaches_atb(tmp_path, name):
    model = make(tmp_path, name)
    assert max(errors(read(tmp_path), model, "atb", "float16")) < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("target", ["torch", "atb", "relay", "relax", "tensorflow", "onnx"])
@pytest.mark.parametrize("name", ["llama3", "qwen3"])
def test_it_verifies(tmp_path, verify_on, name, target):
    make(tmp_path, name)
    imported = read(tmp_path)
    graph = graphc.load(imported.spec, dtype="float16" if target == "atb" else None)
    assert_verified(verify_on(target, graph, weights=imported.weights))


def test_an_older_config_means_the_same(tmp_path):
    make(tmp_path, "llama3")
    newer = read(tmp_path).spec
    scaling = {("type" if key == "rope_type" else key): value for key, value in LLAMA3.items()}
    edit(
        tmp_path, ["rope_parameters", "dtype", "head_dim"], rope_scaling=scaling, rope_theta=500, torch_dtype="float32"
    )
    assert read(tmp_path).spec == newer


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3"])
def test_absent_keys_have_the_defaults_of_the_library(tmp_path, model_type):
    import transformers

    bare, full = tmp_path / "bare.json", tmp_path / "full.json"
    bare.write_text(json.dumps({"model_type": model_type}))
    transformers.AutoConfig.for_model(model_type).to_json_file(full, use_diff=False)
    assert hugging_face.config.read_config(bare, 2048) == hugging_face.config.read_config(full, 2048)


def test_every_setting_that_is_not_implemented_is_listed(tmp_path):
    make(tmp_path, "mistral")
    offenders = {
        "hidden_act": "gelu",
        "partial_rotary_factor": 0.5,
        "quantization_config": {"bits": 4},
        "layer_types": ["full_attention", "linear_attention"],
        "architectures": ["MistralForSequenceClassification"],
        "auto_map": {"AutoModel": "mine.Model"},
        "attention_bias": True,
        "final_logit_softcapping": 30,
        "rms_norm_eps": "small",
    }
    edit(tmp_path, **offenders, rope_scaling={"type": "dynamic", "factor": 2}, temperature=0.5, unheard_of=None)
    with pytest.raises(graphc.GraphcError, match="has 10 settings") as refusal:
        read(tmp_path)
    listed = {line.split(":")[0].strip() for line in str(refusal.value).splitlines()[1:]}
    assert listed == {*offenders, "rope_scaling.rope_type"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rope_scaling": {**YARN, "mscale": 2}}, "rope_scaling.mscale"),
        ({"rope_scaling": {**YARN, "truncate": False}}, "rope_scaling.truncate"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "rope_parameters.partial_rotary_factor"),
        ({"num_hidden_layers": 3}, "lacks .*model.layers.2"),
        ({"attention_bias": False}, "does not use: model.layers.0.self_attn.k_proj.bias"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
    ],
)
def test_refusals(tmp_path, settings, message):
    make(tmp_path, "qwen3")
    edit(tmp_path, **settings)
    with pytest.raises(graphc.GraphcError, match=message):
        hugging_face.llama.read(tmp_path, Request(weights=read_tensors(tmp_path)))


@pytest.mark.slow
@pytest.mark.parametrize("window", [2048, None])
def test_a_mistral_with_layer_types_that_the_specs_follow(tmp_path, command, window):
    make(tmp_path / "model", "linear")
    settings = {"sliding_window": window, "layer_types": ["full_attention"] * 2, "head_dim": None}
    edit(tmp_path / "model", ["architectures"], model_type="mistral", **settings)
    assert command("import", "model", "-o", "m.yaml").count("matches the original in") == 3


def test_a_position_past_a_window_that_the_specs_cannot_follow_is_an_error(tmp_path):
    make(tmp_path, "mistral")
    kinds = ["sliding_attention", "full_attention"]
    edit(tmp_path, max_position_embeddings=4096, sliding_window=2048, layer_types=kinds)
    imported = read(tmp_path)
    assert "window of 2048" in imported.notes[-1]
    model = graphc.compile(graphc.load(imported.spec, {"max_positions": 8192}), "torch", imported.weights)
    model({**prompt([1]), "position_ids": [2047]})
    with pytest.raises(graphc.GraphcError, match="holds 2048"):
        model({**prompt([1]), "position_ids": [2048]})


def test_a_window_slides(tmp_path):
    make(tmp_path, "mistral")
    edit(tmp_path, sliding_window=16)
    model = make(tmp_path / "whole", "mistral")
    sliding = type(model).from_pretrained(tmp_path).requires_grad_(False)
    assert max(errors(read(tmp_path), sliding)) < 2e-5 < 0.05 < min(errors(read(tmp_path), model))


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"rope_parameters": {**YARN, "mscale": 2, "mscale_all_dim": 1}}, "rope_parameters.mscale"),
        ({"rope_parameters": {**YARN, "truncate": False}}, "rope_parameters.truncate"),
        ({"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}, "sliding_window"),
    ],
)
@pytest.mark.slow
def test_what_the_llama_specs_cannot_follow_is_traced(tmp_path, settings, key):
    kind = type(make(tmp_path, "qwen3"))
    edit(tmp_path, **settings, use_sliding_window="layer_types" in settings)
    with pytest.raises(graphc.GraphcError, match=key):
        hugging_face.llama.read(tmp_path, Request())
    assert max(errors(read(tmp_path), kind.from_pretrained(tmp_path).requires_grad_(False))) < 2e-5


def test_large_rope_tables_are_noted(tmp_path):
    make(tmp_path, "qwen3")
    assert "rope" not in str(read(tmp_path).notes)
    edit(tmp_path, max_position_embeddings=10**6)
    assert "tables take 256 MB" in read(tmp_path).notes[-1]


def test_buffers_and_a_copy_of_the_tied_head_are_left_out(tmp_path):
    make(tmp_path, "llama3")
    weights = load_file(tmp_path / "model.safetensors")
    extra = {"lm_head.weight": weights["model.embed_tokens.weight"].clone(), "model.rotary_emb.inv_freq": torch.ones(8)}
    (tmp_path / "model.safetensors").unlink()
    save_file(weights | extra, tmp_path / "model.safetensors")
    assert set(read(tmp_path).weights) == set(weights)


def test_a_tied_table_may_be_stored_as_the_head(tmp_path, command):
    model = make(tmp_path, "llama3")
    weights = load_file(tmp_path / "model.safetensors")
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    (tmp_path / "model.safetensors").unlink()
    save_file(weights, tmp_path / "model.safetensors")
    assert max(errors(read(tmp_path), model)) < 2e-5
    assert command("import", ".", "-o", "m.yaml").count("matches the original in") == 3


def stored_as(folder, name, model):
    """Adds a checkpoint under one of the names that the library knows."""
    state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    save = (lambda part, path: save_file(part, path, {"format": "pt"})) if "safetensors" in name else torch.save
    if not name.endswith(".json"):
        return save(state, folder / name)
    stem, suffix = name.split(".")[:2]
    places = {key: f"{stem}-0000{1 + index % 2}-of-00002.{suffix}" for index, key in enumerate(state)}
    for shard in set(places.values()):
        save({key: state[key] for key in state if places[key] == shard}, folder / shard)
    return (folder / name).write_text(json.dumps({"metadata": {}, "weight_map": places}))


NAMES = ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"]


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        *((pair, {}) for pair in itertools.combinations(NAMES, 2)),
        (("pytorch_model.bin", "consolidated.safetensors"), {}),
        (("model.safetensors.index.json", "model_old.safetensors.index.json"), {}),
        (("tuned[1].safetensors", "model.safetensors"), {"transformers_weights": "tuned[1].safetensors"}),
    ],
    ids=str,
)
def test_of_two_checkpoints_the_librarys_is_read_and_a_warning_says_so(tmp_path, caplog, names, settings):
    model = make(tmp_path, "mistral")
    (tmp_path / "model.safetensors").unlink()
    edit(tmp_path, **settings)
    for name in names:
        model.lm_head.weight.normal_()
        stored_as(tmp_path, name, model)
    expected = type(model).from_pretrained(tmp_path).lm_head.weight
    assert torch.equal(graphc.import_model(tmp_path)[1]["lm_head.weight"], expected)
    assert f"more than one checkpoint: graphc reads {names[0]}, and not {names[1].split('.')[0]}" in caplog.text


@pytest.mark.parametrize("name", NAMES)
def test_an_adapter_is_named_and_is_not_taken_for_the_weights(tmp_path, caplog, name):
    model = make(tmp_path, "mistral")
    (tmp_path / "model.safetensors").unlink()
    stored_as(tmp_path, name, model)
    assert read_tensors(tmp_path).keys() == model.state_dict().keys() and not caplog.messages
    save_file({"base_model.model.lm_head.lora_A.weight": torch.ones(1)}, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text("{}")
    assert read_tensors(tmp_path).keys() == model.state_dict().keys()
    assert "an adapter (adapter_model.safetensors), which graphc does not apply" in caplog.text
    (tmp_path / "config.json").unlink()
    with pytest.raises(graphc.GraphcError, match="only an adapter"):
        graphc.import_model(tmp_path)


def test_the_check_sees_that_the_wrong_files_were_read(tmp_path, command, monkeypatch):
    model = make(tmp_path / "model", "mistral")
    model.lm_head.weight.normal_()
    stored_as(tmp_path / "model", "pytorch_model.bin", model)
    chosen = command("import", "model", "--weights", "model/pytorch_model.bin", "-o", "m.yaml")
    assert chosen.count("matches the original in") == 3
    monkeypatch.setattr(readers, "checkpoint_files", lambda folder: [folder / "pytorch_model.bin"])
    assert "m.yaml does not match" in command("import", "model", "-o", "m.yaml", status=1)


def test_an_import_does_not_write_weights_that_would_hide_the_checkpoint(tmp_path, command):
    model = make(tmp_path / "llm", "mistral")
    (tmp_path / "llm/model.safetensors").unlink()
    stored_as(tmp_path / "llm", "model.safetensors.index.json", model)
    assert "a part of the checkpoint" in command("import", "llm", "-o", "llm/model.yaml", status=2)


def test_a_decoder_that_was_saved_without_its_head(tmp_path, command):
    model = make(tmp_path / "whole", "qwen2")
    model.model.save_pretrained(tmp_path / "bare")
    assert "embed_tokens.weight" in load_file(tmp_path / "bare/model.safetensors")
    assert command("import", "bare", "-o", "m.yaml").count("matches the original in") == 3
    logits = graphc.compile(tmp_path / "m.yaml", "torch", tmp_path / "bare")(prompt([3, 1, 4]))["logits"]
    assert error(logits, model(torch.tensor([[3, 1, 4]])).logits[0]) < 2e-5


def test_settings_that_leave_the_arithmetic_alone_pass_the_check(tmp_path, command):
    make(tmp_path / "model", "qwen2")
    running = {"attn_implementation": "flash_attention_2", "return_dict": False, "pad_token_id": SIZES["vocab_size"]}
    edit(tmp_path / "model", **running, sliding_window=0, max_new_tokens=9, bad_words_ids=[[1]])
    assert command("import", "model", "-o", "m.yaml").count("matches the original in") == 3


@pytest.mark.parametrize(("name", "dtype"), [("llama3", "float32"), ("qwen3", "bfloat16")])
def test_the_command_writes_and_checks_the_specs(tmp_path, command, name, dtype):
    make(tmp_path / "model", name, getattr(torch, dtype))
    shown = command("import", "model", "-o", "m.yaml")
    for file in ("m.yaml", "m_extend.yaml", "m_decode.yaml"):
        assert f"{file} matches the original in transformers" in shown
        assert graphc.load(tmp_path / file).dtype.value == dtype


@pytest.mark.parametrize("file", ["m.yaml", "m_extend.yaml", "m_decode.yaml"])
def test_the_check_sees_a_wrong_rope(tmp_path, command, monkeypatch, file):
    def mistaken(source, request, read=hugging_face.read):
        imported = read(source, request)
        (imported if file == "m.yaml" else imported.companions[file[2:-5]]).spec["params"]["rope_factor"] = 7.9
        return imported

    make(tmp_path / "model", "llama3", torch.bfloat16)
    monkeypatch.setattr(hugging_face, "read", mistaken)
    assert f"{file} does not match" in command("import", "model", "-o", "m.yaml", status=1)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_check_passes_at_the_length_of_a_real_model(tmp_path, command, name):
    make(tmp_path / "model", name)
    real = {"rope_parameters": {**LLAMA3, "rope_theta": 500000, "original_max_position_embeddings": 8192}}
    edit(tmp_path / "model", max_position_embeddings=131072, **(real if name == "llama3" else {}))
    assert command("import", "model", "-o", "m.yaml").count("matches the original in") == 3


@pytest.mark.slow
def test_smollm2(command):
    assert command("import", f"hf:{SMOLLM2}", "-o", "m.yaml").count("matches the original in") == 3
