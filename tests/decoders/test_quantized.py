"""Checkpoints that the compressed-tensors library wrote, against what transformers computes from them."""

import functools
import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import SMOLLM2, TORCH_ATB, assert_verified, case, decoders, quantizing

import graphc
from graphc import _import
from graphc.runtimes.files.hub import download, download_settings
from graphc.runtimes.files.tensor_files import read_tensors

WEIGHT_ONLY = {
    "w8a16": ("W8A16", {}),
    "w8a16_asymmetric": ("W8A16", {"symmetric": False, "group_size": 32}),
    "w4a16": ("W4A16", {"group_size": 32}),
    "w4a16_asymmetric": ("W4A16", {"group_size": 32, "symmetric": False}),
    "w4a16_mixed": ("W4A16", {"ignore": ["model.layers.0.self_attn.k_proj", "model.layers.1.mlp.down_proj"]}),
}
W8A8 = {
    "dynamic": ("W8A8", {}),
    "static": ("W8A8-static", {}),
    "static_asymmetric": ("W8A8-static", {"symmetric_input": False}),
    "w4a8": ("W4A8", {"group_size": 32}),
    "int8_cache": ("W8A8-static", {"kv_cache": {"num_bits": 8, "type": "int", "strategy": "tensor"}}),
}
TARGETS = {"torch": "float32", "atb": "float16", "relax": "float32", "onnx": "float32"}
MODELS = {"llama": {"attention_bias": True}, "qwen3_moe": {}}


@pytest.fixture(scope="session")
def quantized(tmp_path_factory):
    @functools.cache
    def made(name, model_type="llama"):
        root, (scheme, options) = tmp_path_factory.mktemp(name), (WEIGHT_ONLY | W8A8)[name]
        config = decoders.tiny_config(model_type, num_hidden_layers=2, **MODELS[model_type])
        original = decoders.tiny_model(config, root / "float")
        folder = quantizing.compressed(root / "float", root / "model", scheme, **options)
        specs = decoders.specs_of(_import.translated(folder, None, {}, None, (), ()))
        return SimpleNamespace(folder=folder, original=original, model=quantizing.library_model(folder), specs=specs)

    return made


@pytest.mark.parametrize(
    ("name", "target"),
    [case(name, target, slow=(name, target) != ("w4a16_mixed", "torch")) for name in WEIGHT_ONLY for target in TARGETS],
)
def test_weight_only_logits_match(quantized, name, target):
    tiny = quantized(name)
    found = decoders.errors(tiny.model, tiny.specs, tiny.folder, target, TARGETS[target])
    assert max(found) < (5e-3 if target == "atb" else 2e-4)


def recorded(model, graph, ids):
    """What the library's modules give, under the names that the spec has for it."""
    found, names = {}, graph.tensor_names()
    hooks = [
        module.register_forward_hook(lambda _, __, y, name=name: found.update({name: y[0]}))
        for path, module in model.named_modules()
        if (name := path.removeprefix("model.")) in names and not name.endswith(("_attn", "mlp"))
    ]
    found["logits"] = model(ids[None], use_cache=False).logits[0]
    for hook in hooks:
        hook.remove()
    return found


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in W8A8 if name != "int8_cache"])
def test_the_librarys_w8a8_tensors_pass_node_by_node(quantized, name):
    """A rounding at a tie may go either way, and changes all later tensors. So each is judged from those before it."""
    tiny, ids = quantized(name), torch.arange(2, 42)
    graph, places = graphc.load(tiny.specs["prefill"]), torch.arange(40)
    inputs = {"input_ids": ids, "position_ids": places, "slots": places, "seq_len": [40]}
    dump = recorded(tiny.model, graph, ids)
    assert {"layers.1.self_attn.o_proj", "layers.1.mlp.down_proj", "layers.0.self_attn.k_proj"} <= dump.keys()
    assert graphc.verify(graph, weights=tiny.folder, inputs=inputs, against=dump).passed
    unquantized = recorded(tiny.original, graph, ids)
    assert not graphc.verify(graph, weights=tiny.folder, inputs=inputs, against=unquantized).passed


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", W8A8)
def test_w8a8_verifies_and_is_nearer_to_the_library_than_the_float_model_is(quantized, verify_on, name, target):
    tiny, dtype = quantized(name), TARGETS[target]
    for spec in tiny.specs.values():
        assert_verified(verify_on(target, graphc.load(spec, {"blocks": 24}, dtype), weights=read_tensors(tiny.folder)))
    ours, floats = (decoders.errors(m, tiny.specs, tiny.folder, target, dtype) for m in (tiny.model, tiny.original))
    print(name, target, ours, floats)
    assert sum(ours) < sum(floats)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [None, 2])
@pytest.mark.parametrize("name", ["dynamic", "w8a16"])
def test_quantized_experts_verify_on_atb(quantized, name, ranks):
    tiny = quantized(name, "qwen3_moe")
    assert any(
        node["op"].startswith("expert_") and "packed" in str(node)
        for node in tiny.specs["decode"]["graphs"]["layer"]["nodes"]
    )
    for spec in tiny.specs.values():
        graph = graphc.load(spec, {"blocks": 24}, "float16")
        assert_verified(graphc.verify(graph, "atb", weights=tiny.folder, tensor_parallel=ranks).results[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model_type"),
    [(name, "llama") for name in ("w8a16_asymmetric", "w4a16_asymmetric", *W8A8)]
    + [(name, "qwen3_moe") for name in ("dynamic", "w4a16")],
)
def test_it_verifies_through_torch_atb(quantized, verify_on, name, model_type):
    tiny = quantized(name, model_type)
    for spec in tiny.specs.values():
        graph = graphc.load(spec, {"blocks": 24}, "float16")
        assert_verified(verify_on("atb", graph, weights=read_tensors(tiny.folder), options=TORCH_ATB))


@pytest.mark.slow
def test_the_import_is_checked_where_the_float_model_can(quantized, command):
    assert command("import", quantized("w4a16").folder, "-o", "m.yaml").count("matches the original in") == 3
    assert "has no quantised activations" in command("import", quantized("dynamic").folder, "-o", "m.yaml")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("float")
    config = decoders.tiny_config("llama", num_hidden_layers=2, attention_bias=True)
    return SimpleNamespace(folder=folder, model=decoders.tiny_model(config, folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    "write", [functools.partial(quantizing.gptq, desc_act=True), quantizing.awq, quantizing.float8]
)
def test_gptq_awq_and_fp8_match_their_widened_weights(plain, tmp_path, command, write):
    write(plain.folder, tmp_path / "model")
    assert command("import", "model", "-o", "m.yaml").count("matches the original in") == 3


@pytest.mark.slow
def test_modelslim_with_smoothing_mixed_layers_and_an_int8_cache(plain, tmp_path, verify_on):
    types = {"down_proj": "FLOAT", "layers.1.self_attn.o_proj": "W8A8_DYNAMIC"}
    quantizing.modelslim(plain.folder, tmp_path, "W8A8", types=types, smooth=True, kv_cache=True)
    specs, weights = decoders.specs_of(_import.translated(tmp_path, None, {}, None, (), ())), read_tensors(tmp_path)
    dropped = {key: tensor * 0 if key.endswith("layernorm.bias") else tensor for key, tensor in weights.items()}
    right, wrong = (decoders.errors(plain.model, specs, each, "atb", "float16") for each in (weights, dropped))
    print(right, wrong)
    assert 3 * max(right) < min(wrong)
    for spec in specs.values():
        assert_verified(verify_on("atb", graphc.load(spec, {"blocks": 24}, "float16"), weights=weights))


@pytest.mark.slow
def test_a_bias_that_smoothing_gave_a_linear_is_added(plain, tmp_path):
    _, model = quantizing.modelslim(plain.folder, tmp_path, "W8A16")
    settings = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | {"attention_bias": False}))
    specs = decoders.specs_of(_import.translated(tmp_path, None, {}, None, (), ()))
    assert max(decoders.errors(model.requires_grad_(False), specs, tmp_path, "torch")) < 2e-4


@pytest.mark.slow
def test_a_quantised_head_that_is_also_tied_is_refused(plain, tmp_path, monkeypatch):
    monkeypatch.setattr(quantizing, "_linears", lambda model: {"lm_head": model.lm_head})
    config = quantizing.awq(plain.folder, tmp_path).folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    with pytest.raises(graphc.GraphcError, match=r"lm_head\.weight is quantised; set tie_word_embeddings to false"):
        graphc.load(tmp_path)


@pytest.mark.slow
def test_cache_scales_of_another_width_are_refused(plain, tmp_path):
    quantizing.modelslim(plain.folder, tmp_path, "W8A16", kv_cache=True)
    path = tmp_path / "quant_model_weights.safetensors"
    save_file({key: x[:32].clone() if "kv_cache" in key else x.clone() for key, x in load_file(path).items()}, path)
    with pytest.raises(graphc.GraphcError, match=r"layers\.0\.self_attn must hold 1 value or 64, and hold 32"):
        graphc.load(tmp_path)


@pytest.fixture(scope="module", params=[("W8A8", {}), ("W4A16", {"group_size": 32})], ids=["W8A8", "W4A16"])
def smollm2(request, tmp_path_factory):
    download_settings(SMOLLM2, with_tokenizer=True)
    scheme, options = request.param
    return quantizing.compressed(
        download(SMOLLM2), tmp_path_factory.mktemp(scheme), scheme, dtype=torch.bfloat16, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize("target", ["atb", "relax"])
def test_smollm2_verifies_and_generates(smollm2, command, target):
    prompt = ("--target", target, "--dtype", "float16", "--prompt", "The capital of France is", "--raw")
    assert "Paris" in command("generate", smollm2, *prompt, "--max-new-tokens", 8)
    command("verify", smollm2, *prompt, "--generate", 1)
