"""A user's first steps. `make test-oldest` runs these with the oldest version of each dependency."""

import runpy

import numpy as np
import pytest
import torch

import graphc
from graphc.runtimes import tensors

SIZES = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 1, "head_dim": 32, "vocab_size": 48, "max_position_embeddings": 256}


@pytest.mark.parametrize("name", ["check", "build", "run", "verify", "audit", "bench", "import", "simulate"])
def test_each_command_shows_its_help_and_says_what_it_lacks(command, name):
    assert f"Usage: graphc {name}" in command(name, "--help")
    assert "Missing argument" in command(name, status=2)


@pytest.mark.parametrize(("model_type", "pickled"), [("llama", True), ("qwen3", False)])
def test_a_checkpoint_is_imported_checked_and_run_on_simulated_atb(tmp_path, command, model_type, pickled):
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **SIZES)).eval()
    model.save_pretrained(tmp_path / "llm")
    if pickled:
        (tmp_path / "llm/model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "llm/pytorch_model.bin")
    assert command("import", "llm", "-o", "m.yaml").count("matches the original in transformers") == 3
    on_atb = graphc.compile(graphc.load(tmp_path / "m.yaml", dtype="float16"), "atb", tmp_path / "llm")
    logits = on_atb(input_ids=[3, 1, 4], position_ids=range(3), seq_len=[3], slots=range(3))["logits"]
    expected = model(torch.tensor([[3, 1, 4]])).logits[0]
    assert (logits - expected).norm() < 5e-3 * expected.norm()


def test_a_torch_that_is_too_old_to_export_is_named(monkeypatch):
    monkeypatch.delattr(torch.export, "default_decompositions", raising=False)
    with pytest.raises(graphc.GraphcError, match=r"needs torch 2\.6 or later"):
        graphc.import_model(torch.nn.Linear(2, 2), torch.ones(2))


def test_a_numpy_that_torch_cannot_use_is_named(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.1.0"))
    monkeypatch.setattr(np, "__version__", "2.2.6")
    with pytest.raises(graphc.TargetError, match=r"pip install 'numpy<2'"):
        runpy.run_path(tensors.__file__, run_name=tensors.__name__)
