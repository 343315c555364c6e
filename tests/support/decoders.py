"""Tiny random checkpoints of any decoder in the transformers library, and a spec's logits beside the library's."""

import copy

import torch

import graphc

PROMPTS, CHUNK, STEPS = (21, 9), (6, 1), 2
"""The lengths of two packed prompts, and the tokens that follow in one extend call and in decode steps."""
BLOCK_SIZE = 16
_SIZES = {
    ("hidden_size", "d_model", "n_embd", "embedding_size", "word_embed_proj_dim", "emb_dim", "embed_dim"): 64,
    ("intermediate_size", "ffn_dim", "n_inner", "ffn_hidden_size", "decoder_ffn_dim", "encoder_ffn_dim", "dff"): 96,
    ("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"): 32,
    ("expert_ffn_hidden_size", "moe_shared_expert_intermediate_size", "intermediate_size_mlp"): 32,
    ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers"): 4,
    ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads", "attention_heads"): 4,
    ("num_key_value_heads", "num_kv_heads", "linear_num_key_heads", "num_experts_per_tok", "moe_k", "moe_topk"): 2,
    ("num_experts_per_token",): 2,
    ("head_dim", "qk_nope_head_dim", "kv_lora_rank", "q_lora_rank", "swa_head_dim", "global_head_dim"): 32,
    ("qk_rope_head_dim", "v_head_dim", "linear_key_head_dim", "linear_value_head_dim", "rotary_dim"): 16,
    ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"): 8,
    ("n_group", "linear_num_value_heads"): 4,
    ("topk_group",): 2,
    ("mamba_n_heads", "mamba_num_heads", "n_mamba_heads"): 8,
    ("mamba_d_head", "mamba_head_dim", "mamba_headdim", "mamba_d_state", "ssm_state_size", "state_size"): 16,
    ("mamba_d_ssm",): 128,
    ("first_k_dense_replace", "n_shared_experts", "n_groups", "mamba_n_groups"): 1,
    ("sliding_window", "sliding_window_size"): 8,
    ("vocab_size", "vocab_size_per_layer_input"): 96,
    ("max_position_embeddings", "n_positions"): 256,
    ("attn_logit_softcapping", "final_logit_softcapping", "swiglu_limit"): 2.0,
    ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"): 1,
}
SIZES = {key: size for keys, size in _SIZES.items() for key in keys}
_NEEDED = ("num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_shared_experts")
_DERIVED = ("qk_head_dim", "model_type", "transformers_version", "per_layer_config")


def _shrunk(settings):
    depth = next((settings[key] for key in ("num_hidden_layers", "n_layer", "num_layers") if key in settings), None)
    found = {key: value for key, value in settings.items() if key not in _DERIVED}
    for key, value in found.items():
        if key in SIZES and (type(value) in (int, float) or key in _NEEDED):
            found[key] = SIZES[key]
        elif isinstance(value, list) and len(value) == depth and all(type(each) in (str, int, float) for each in value):
            kinds = list(dict.fromkeys(value))  # one entry for each layer, so each kind gets a turn
            found[key] = [kinds[index % len(kinds)] for index in range(SIZES["num_hidden_layers"])]
        elif isinstance(value, dict) and "model_type" in value:
            found[key] = _shrunk(value) | {"model_type": value["model_type"]}
    if found.get("num_kv_shared_layers"):
        found["num_kv_shared_layers"] = 2
    if found.get("kv_lora_rank"):
        found |= {"num_key_value_heads": found["num_attention_heads"], "head_dim": found["qk_rope_head_dim"]}
    return found | ({"is_decoder": True} if "is_decoder" in found else {})


def tiny_config(model_type, **settings):
    import transformers

    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**copy.deepcopy(_shrunk(kind().to_dict()) | settings))


def tiny_model(config, folder):
    """Saved to the folder, and loaded from there by the library. No gain is 1, and no bias is 0."""
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for key, weight in model.state_dict().items():
        if weight.is_floating_point() and weight.ndim > 1 and not key.endswith("bias"):
            weight.normal_(0, 0.5 if "conv" in key else 0.12)
        elif weight.is_floating_point():
            weight.add_(torch.randn_like(weight) * 0.25)
    model.save_pretrained(folder)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    return loaded.float().eval().requires_grad_(False)


def calls(vocabulary):
    """Two sequences, and the calls that run them: each with its step, its inputs and the rows that it covers."""
    generator = torch.Generator().manual_seed(1)
    totals = [prompt + chunk + STEPS for prompt, chunk in zip(PROMPTS, CHUNK, strict=True)]
    ids = [torch.randint(2, vocabulary, (total,), generator=generator) for total in totals]
    tables, starts, found = torch.tensor([[5, 2, 9], [7, 0, 3]]), [0, 0], []
    for step, counts in [("prefill", PROMPTS), ("extend", CHUNK), *[("decode", (1, 1))] * STEPS]:
        runs = [torch.arange(start, start + count) for start, count in zip(starts, counts, strict=True)]
        starts = [int(run[-1]) + 1 for run in runs]
        slots = [
            table[run // BLOCK_SIZE] * BLOCK_SIZE + run % BLOCK_SIZE for table, run in zip(tables, runs, strict=True)
        ]
        inputs = {"input_ids": _rows(ids, runs), "position_ids": torch.cat(runs), "slots": torch.cat(slots)}
        inputs |= {} if step == "decode" else {"seq_len": torch.tensor(counts)}
        inputs |= {} if step == "prefill" else {"block_tables": tables, "context_lens": torch.tensor(starts)}
        found.append((step, inputs, runs))
    return ids, found


def _rows(sequences, runs):
    return torch.cat([sequence[run] for sequence, run in zip(sequences, runs, strict=True)])


def specs_of(imported):
    return {"prefill": imported.spec} | {step: each.spec for step, each in imported.companions.items()}


def errors(model, specs, weights, target, dtype=None, **options):
    """For each call, the largest error of a logit over the largest logit. The library runs each sequence whole."""
    ids, steps = calls(model.get_input_embeddings().weight.shape[0])
    wanted = [model(sequence[None], use_cache=False).logits[0] for sequence in ids]
    graphs = {step: graphc.load(spec, {"blocks": 12}, dtype) for step, spec in specs.items()}
    models = {"prefill": graphc.compile(graphs.pop("prefill"), target, weights, **options)}
    models |= {step: graphc.compile(graph, target, share=models["prefill"]) for step, graph in graphs.items()}
    pairs = ((torch.as_tensor(models[step](given)["logits"]), _rows(wanted, runs)) for step, given, runs in steps)
    return [float((ours - theirs).abs().max() / theirs.abs().max()) for ours, theirs in pairs]
