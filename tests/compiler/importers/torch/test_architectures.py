"""Whole models from PyTorch: small random ones of the transformers library, and two with their real weights."""

import pytest
import torch
import transformers as library
from support import ROOT, assert_verified, case
from support.importing import imported, op_counts, unsettled

import graphc
from graphc.compiler.targets import NAMES

IDS, IMAGE = {"input_ids": "batch,tokens:int64"}, {"pixel_values": "batch,3,32,32"}
TEXT = {**IDS, "attention_mask": "batch,tokens:int64"}
LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
WORDS = {"vocab_size": 99, **LAYERS}
CAUSAL = {"use_cache": False, "bos_token_id": 1, "eos_token_id": 2}
BOTH_ENDS = {
    **{f"{end}_{key}": 2 for end in ("encoder", "decoder") for key in ("layers", "attention_heads")},
    "d_model": 32,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "vocab_size": 99,
}
MODELS = {
    "bert": (WORDS, TEXT),
    "gpt2": ({"vocab_size": 99, "n_embd": 32, "n_layer": 2, "n_head": 2, **CAUSAL}, IDS),
    "roberta": (WORDS, TEXT),
    "mpnet": (WORDS, TEXT),
    "distilbert": ({"vocab_size": 99, "dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 48}, TEXT),
    "deberta-v2": (
        {**WORDS, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
        dict.fromkeys(TEXT, "2,12:int64"),
    ),
    "llama": ({**WORDS, **CAUSAL, "num_key_value_heads": 1}, TEXT),
    "gemma": ({**WORDS, **CAUSAL, "num_key_value_heads": 1, "head_dim": 16}, IDS),
    "clip_text_model": ({**WORDS, **CAUSAL}, TEXT),
    "bart": ({**BOTH_ENDS, **CAUSAL}, {**TEXT, "decoder_input_ids": "batch,written=5:int64"}),
    "vit": ({**LAYERS, "image_size": 32, "patch_size": 8}, IMAGE),
    "dinov2": ({**LAYERS, "image_size": 48, "patch_size": 8}, IMAGE),
    "swin": ({"patch_size": 2, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4}, IMAGE),
    "resnet": ({"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [3, 3]}, IMAGE),
    "convnext": (
        {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [2, 2]},
        {"pixel_values": "batch,3,height,width"},
    ),
    "mobilenet_v2": ({"depth_multiplier": 0.25}, IMAGE),
    "wav2vec2": (
        {**LAYERS, "conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3], "num_conv_pos_embeddings": 8},
        {"input_values": "batch,samples=400"},
    ),
}
WRITTEN_OUT = {"bert", "gpt2", "llama", "vit"}


def small(kind, attention=None):
    settings, shapes = MODELS[kind]
    torch.manual_seed(0)
    model = library.AutoModel.from_config(library.AutoConfig.for_model(kind, **settings), attn_implementation=attention)
    return imported(unsettled(model), shapes=shapes)


@pytest.mark.parametrize(
    ("kind", "attention"),
    [case(kind, None, slow=True) for kind in MODELS if kind != "bert"]
    + [case(kind, "eager", slow=kind != "gpt2") for kind in sorted(WRITTEN_OUT)],
)
def test_it_matches_and_its_composite_ops_are_whole(verify_on, kind, attention):
    result, graph = small(kind, attention)
    assert not {"softmax", "erf", "rsqrt"} & set(op_counts(graph))
    assert kind in ("swin", "mobilenet_v2") or any("repeat" in node for node in result.spec["nodes"])
    if kind == "gpt2":
        assert all(node.op.causal and len(node.inputs) == 3 for node in graph.nodes if node.op.name == "sdpa")
    assert verify_on("torch", graph, weights=result.weights).passed


@pytest.mark.slow
def test_a_small_bert_runs_on_atb_in_float16(verify_on):
    result, _ = small("bert")
    assert_verified(verify_on("atb", graphc.load(result.spec, dtype="float16"), weights=result.weights))


REAL = {
    "ResNet18": ({"image": "batch=2,3,224,224"}, "hf:timm/resnet18.a1_in1k"),
    "minilm": (dict.fromkeys([*TEXT, "token_type_ids"], "batch,tokens:int64"), None),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_a_real_model_matches_and_verifies(command, tmp_path, name):
    shapes, checkpoint = REAL[name]
    options = [f"--input={input}={shape}" for input, shape in shapes.items()] + [f"--weights={checkpoint}"] * bool(
        checkpoint
    )
    assert "matches the original" in command("import", f"{ROOT}/examples/models.py:{name}", *options, "-o", "m.yaml")
    spec = tmp_path / "m.yaml"
    assert name != "minilm" or len(spec.read_text().splitlines()) <= 100
    for target in (each for each in NAMES if each != "atb" or name == "minilm"):
        graph = graphc.load(spec, dtype="float16" if target == "atb" else None)
        report = graphc.verify(graph, target, weights=tmp_path / "m.safetensors")
        assert_verified(report.results[0])
