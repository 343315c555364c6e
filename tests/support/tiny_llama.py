"""A small Llama checkpoint with random weights, written without the transformers library, which is slow to import."""

import json

import torch
from safetensors.torch import save_file

CONFIG = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 260}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64, "dtype": "float32"}
_LAYER = {"self_attn.q_proj": (64, 64), "self_attn.k_proj": (32, 64), "self_attn.v_proj": (32, 64)}
_LAYER |= {"self_attn.o_proj": (64, 64), "mlp.gate_proj": (48, 64), "mlp.up_proj": (48, 64), "mlp.down_proj": (64, 48)}
_LAYER |= {"input_layernorm": (64,), "post_attention_layernorm": (64,)}


def write_config(folder, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    return folder


def write_checkpoint(folder, **settings):
    shapes = {"model.embed_tokens": (260, 64), "model.norm": (64,), "lm_head": (260, 64)}
    shapes |= {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in _LAYER.items()}
    random = torch.Generator().manual_seed(0)
    weights = {f"{key}.weight": 0.2 * torch.randn(s, generator=random) + (len(s) == 1) for key, s in shapes.items()}
    save_file(weights, write_config(folder, **settings) / "model.safetensors", {"format": "pt"})
    return folder


def write_tokenizer(folder, template=None):
    """Each byte is a token, and 256 ends a sequence."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    tokenizer = Tokenizer(
        models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer
