"""Ranks that hold copies of a key head, as real processes."""

import pytest
import torch
from safetensors.torch import save_file
from support import SMALL, assert_verified, case, sampled
from support.grouped_attention import layer

import graphc
from graphc.verifier.execute import expose_batches

GROUPED = {"depth": 1, "hidden": 64, "heads": 4, "kv_heads": 2, "intermediate": 32, "vocab": 32, "qkv_bias": True}


def llama(name, **params):
    return graphc.load(name, {**SMALL[name], **GROUPED, **params})


@pytest.mark.parametrize(
    ("target", "name", "kv_heads", "ranks"),
    [
        case("atb", "llama_decode", 2, 4, slow=False),
        case("atb", "llama_prefill", 1, 2, slow=True),
        case("atb", "llama_extend", 2, 4, slow=True),
        case("torch", "llama_decode", 1, 4, slow=True),
        case("torch", "llama_extend", 2, 4, slow=True),
    ],
)
def test_llama(verify_ranks, target, name, kv_heads, ranks):
    assert_verified(verify_ranks(target, llama(name, kv_heads=kv_heads, qk_norm=True), ranks))


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [[], ["q_rotated", "attended"]], ids=["whole", "part"])
@pytest.mark.parametrize("target", ["torch", "atb"])
def test_copies_are_gathered_and_sliced(verify_ranks, target, nodes):
    graph = layer("split", 8, 2, outputs=["y", "qkv", "k_rotated"], dtype="float16")
    assert_verified(verify_ranks(target, graph, 4, nodes=nodes))


@pytest.mark.parametrize("ranks", [case((3,), slow=False), case((2,), slow=True), case((2, 3), slow=True)], ids=str)
def test_a_wrong_copy_names_its_rank(verify_ranks, plant, ranks):
    """Ranks 2 and 3 hold the second head."""
    plant("model.py", "v * 0.5", f"v * (0.5 + (dist.get_rank() in {ranks}))")
    result = verify_ranks("torch", layer("split", 8, 2, dtype="float32"), 4)
    assert (result.first_bad.tensor, result.first_bad.ranks) == ("v_scaled", ranks)


@pytest.mark.slow
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_a_wrong_write_to_the_copy_of_a_cache_is_found_there(verify_ranks, plant, kv_heads):
    plant("model.py", "(k_rotated, v, self", "(k_rotated, v * (1 + (dist.get_rank() == 3)), self")
    result = verify_ranks("torch", llama("llama_decode", kv_heads=kv_heads), 4)
    (failed,) = {(finding.tensor, finding.ranks) for finding in result.nodes if finding.status == "failed"}
    assert "v_cache" in failed[0] and failed[1] == (3,)


@pytest.mark.slow
def test_copies_of_the_rows_of_a_large_cache_are_judged(verify_ranks, plant, monkeypatch):
    monkeypatch.setattr(expose_batches, "WHOLE_CACHE_BYTES", 0)
    again = {"op": "cache_write", "in": ["k", "v", "keys", "values", "slots"], "out": ["keys", "values"]}
    plant("model.py", "cache_write(k_rotated, v_scaled,", "cache_write(k_rotated, v_scaled + (dist.get_rank() == 1),")
    result = verify_ranks("torch", layer("split", 8, 2, more=[again], dtype="float32"), 4)
    assert (result.first_bad.op, result.first_bad.ranks) == ("cache_write", (1,))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["torch", "atb"])
def test_models_share_the_copies_and_lend_whole_caches(target, tmp_path):
    prefill, decode = (llama(name, blocks=36) for name in ("llama_prefill", "llama_decode"))
    (inputs, weights), (step, _) = sampled(prefill), sampled(decode)
    save_file({name: x.contiguous() for name, x in weights.items()}, path := tmp_path / "w.safetensors")
    found = []
    for ranks in (1, 4):
        first = graphc.compile(prefill, target, path, tensor_parallel=ranks)
        second = graphc.compile(decode, target, share=first)
        first(**inputs)
        cache = second.state["layers.0.v_cache"]
        cache[:, :, 1] += 1  # both ranks that hold this head must see it
        found.append((second(**step)["logits"], cache, first.state["layers.0.k_cache"]))
    torch.testing.assert_close(found[1], found[0], atol=2e-2, rtol=2e-2)
