"""Decoders that were imported through torch, on simulated ATB at a length where half precision loses the positions."""

import pytest
import torch

import graphc

TOKENS = 3000
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 4096}
SIZES |= {"initializer_range": 0.1, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
FAMILIES = {"Phi3": {}, "Gemma2": {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 512}}


def error(logits, truth):
    return float((logits.double() - truth).norm() / truth.norm())


@pytest.mark.slow
@pytest.mark.parametrize("positions", [False, True], ids=["counted", "given"])
@pytest.mark.parametrize("imported_in", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_error_is_within_twice_that_of_the_library(family, imported_in, positions, tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    kind = getattr(transformers, f"{family}ForCausalLM")
    model = kind(kind.config_class(**SIZES, **FAMILIES[family]))
    for gain in (each for each in model.parameters() if each.ndim == 1):
        gain.data += 0.2 * torch.randn_like(gain)
    model.save_pretrained(tmp_path)

    def loaded(dtype):
        return kind.from_pretrained(tmp_path, dtype=getattr(torch, dtype))

    inputs = {"input_ids": torch.randint(64, (1, TOKENS))}
    if positions:
        inputs |= {"attention_mask": torch.ones(1, TOKENS).long(), "position_ids": torch.arange(TOKENS)[None]}
    shapes = dict.fromkeys(inputs, "1,tokens:int64")
    _, weights = graphc.import_model(loaded(imported_in), shapes=shapes, output=tmp_path / "spec.yaml")
    with torch.no_grad():
        truth = loaded("float32")(**inputs).logits.double()
    for dtype in ("bfloat16", "float16") if imported_in == "float32" else ("bfloat16",):
        with torch.no_grad():
            theirs = error(loaded(dtype)(**inputs).logits, truth)
        compiled = graphc.compile(graphc.load(tmp_path / "spec.yaml", dtype=dtype), "atb", weights)
        ours = error(compiled(inputs)["logits"], truth)
        print(f"{family}, imported in {imported_in}, run in {dtype}: {ours:.2e}, and the library {theirs:.2e}")
        assert ours <= 2 * theirs
