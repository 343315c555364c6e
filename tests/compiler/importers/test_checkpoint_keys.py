"""Where the tensors of a transformers model lie in its checkpoint, held to what `from_pretrained` loads."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from graphc.compiler.errors import GraphcError, UnsupportedError
from graphc.compiler.importers.hugging_face.keys import Place, places

SIZES = {"hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 20}
SIZES |= {"num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
MLA = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": {},
    "gpt_neox": {},
    "mixtral": {"num_local_experts": 12},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8},
    "deepseek_v3": {**MLA, "n_routed_experts": 8, "moe_intermediate_size": 6, "first_k_dense_replace": 1},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8, "linear_num_key_heads": 1}
    | {"linear_num_value_heads": 2, "linear_key_head_dim": 4, "linear_value_head_dim": 4},
}
EXPERT = "model.layers.1.block_sparse_moe.experts.{}.w3.weight"


def build(family, device="meta", **settings):
    import transformers

    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | settings)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config)


def saved(folder, family, **options):
    model = build(family, "cpu").requires_grad_(False)
    for weight in model.parameters():
        weight.normal_()
    model.save_pretrained(folder, **options)
    return load_file(folder / "model.safetensors")


def shapes_of(file):
    return {key: tuple(x.shape) for key, x in file.items()}


def read(place, file, count):
    def joined(e):
        return torch.cat([file[key.format(e=e)] for key in place.keys])

    whole = torch.stack([joined(e) for e in range(count)]) if place.stack else joined(0)
    return whole.mT if place.transpose else whole


def assert_as_loaded(folder, family, file):
    import transformers

    save_file(file, folder / "model.safetensors")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    found = places(build(family), shapes_of(file))
    assert found.keys() == loaded.keys()
    for name, tensor in loaded.items():
        assert torch.equal(read(found[name], file, len(tensor)), tensor), name
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_places_give_what_the_library_loads_and_are_known_from_the_config_alone(tmp_path, family):
    found = assert_as_loaded(tmp_path, family, saved(tmp_path, family))
    assert places(build(family), None) == found


def test_experts_are_stacked_only_if_the_file_has_them_apart(tmp_path):
    name = "model.layers.1.mlp.experts.gate_up_proj"
    up = EXPERT.format("{e}")
    assert places(build("mixtral"), None)[name] == Place((up.replace("w3", "w1"), up), stack=True)
    file = saved(tmp_path, "mixtral", save_original_format=False)
    assert assert_as_loaded(tmp_path, "mixtral", file)[name] == Place((name,))


def test_a_file_without_the_base_prefix_and_with_old_buffers(tmp_path):
    file = {key.removeprefix("transformer."): x for key, x in saved(tmp_path, "gpt2").items()}
    file |= {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.0.attn.masked_bias": torch.ones(())}
    assert assert_as_loaded(tmp_path, "gpt2", file)["lm_head.weight"] == Place(("wte.weight",))


def test_tied_names_share_the_key_that_the_file_kept(tmp_path):
    file, head, table = saved(tmp_path, "llama"), "lm_head.weight", "model.embed_tokens.weight"
    file[head] = file[table].clone()
    found = assert_as_loaded(tmp_path, "llama", file)
    assert (found[head], found[table], found[head].copies) == (Place((table,)), Place((table,)), (head,))
    del file[table]
    assert assert_as_loaded(tmp_path, "llama", file)[table] == Place((head,))


def test_the_text_model_of_a_multimodal_file(tmp_path):
    file = {key.replace("model.", "model.language_model."): x for key, x in saved(tmp_path, "qwen3_5_text").items()}
    others = ("model.visual.pos_embed.weight", "model.audio_tower.weight", "mtp.fc.weight")
    assert_as_loaded(tmp_path, "qwen3_5_text", file | {key: torch.ones(2) for key in others})
    with pytest.raises(UnsupportedError, match=r"does not use: model.language_model.stray$"):
        places(build("qwen3_5_text"), shapes_of(file) | {"model.language_model.stray": (2,)})


def test_layers_that_predict_further_tokens_are_left_out(tmp_path):
    shapes = shapes_of(saved(tmp_path, "deepseek_v3"))
    model = build("deepseek_v3", num_nextn_predict_layers=1)
    assert places(model, shapes | {"model.layers.2.eh_proj.weight": (2,)}) == places(model, shapes)
    with pytest.raises(UnsupportedError, match=r"does not use: model.layers.3.eh_proj.weight"):
        places(model, shapes | {"model.layers.3.eh_proj.weight": (2,)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({EXPERT.format(10): None}, f"lacks tensors that its config.json needs: {EXPERT.format(10)}"),
        (
            {"model.norm.weight": None, "model.nrom.weight": (16,)},
            "model.norm.weight; the model does not use the checkpoint's model.nrom",
        ),
        ({EXPERT.format(12): (12, 16)}, f"has 12 experts, but the checkpoint also holds {EXPERT.format(12)}"),
        ({EXPERT.format(7): (16, 12)}, rf"'{EXPERT.format(7)}' is \[16, 12\]"),
        (
            {"model.norm.weight": (17,)},
            r"gives 'model.norm.weight' the shape \[16\], but in the checkpoint .* is \[17\]",
        ),
        ({EXPERT.format(0) + "_scale_inv": (1, 1)}, "is quantised, because it holds .*w3.weight_scale_inv"),
        ({"model.layers.1.mlp.experts.down_proj": (12, 16, 12)}, "holds 'model.layers.1.mlp.experts.down_proj' twice"),
        ({"norm.weight": (16,)}, "holds 'model.norm.weight' twice"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_by_name(tmp_path, change, message):
    shapes = {key: shape for key, shape in (shapes_of(saved(tmp_path, "mixtral")) | change).items() if shape}
    with pytest.raises(GraphcError, match=message):
        places(build("mixtral"), shapes)


def test_conversions_follow_the_library(monkeypatch):
    from transformers import conversion_mapping
    from transformers.core_model_loading import Chunk, Transpose, WeightConverter

    def with_mapping(*arguments):
        monkeypatch.setattr(
            conversion_mapping, "get_model_conversion_mapping", lambda *_, **__: [WeightConverter(*arguments)]
        )
        return places(build("llama"), None)

    found = with_mapping("mlp.kernel", "mlp.up_proj.weight", [Transpose()])
    assert found["model.layers.0.mlp.up_proj.weight"] == Place(("model.layers.0.mlp.kernel",), transpose=True)
    with pytest.raises(UnsupportedError, match=r"gate_proj.weight' from model.layers.0.mlp.both.weight by Chunk"):
        with_mapping("mlp.both.weight", ["mlp.gate_proj.weight", "mlp.up_proj.weight"], [Chunk()])
