"""A checkpoint stands wherever a spec does."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import case
from support.tiny_llama import write_checkpoint, write_config

import graphc
from graphc import _import
from graphc._pretrained import Pretrained
from graphc.compiler.targets import NAMES
from graphc.runtimes.files import hub

STEPS = ("prefill", "extend", "decode")
IDS = [5, 9, 2, 7, 100, 3, 8]


@pytest.fixture
def model(tmp_path):
    return write_checkpoint(tmp_path / "model")


def chunk(start, stop):
    where = {"position_ids": [*range(start, stop)], "slots": [*range(start, stop)], "seq_len": [stop - start]}
    return {"input_ids": IDS[start:stop], **where, **({"block_tables": [[0]], "context_lens": [stop]} if start else {})}


def test_a_loaded_checkpoint_brings_its_weights_and_given_ones_win(model):
    params = {"hidden": 64, "intermediate": 48, "depth": 2, "vocab": 260, "heads": 4, "kv_heads": 2, "tied": False}
    shipped = graphc.load("llama_prefill", params | {"rope_theta": 10000, "eps": 1e-6}, "float32")
    expected = graphc.compile(shipped, "torch", model)(chunk(0, 7))["logits"]
    for given in (model, graphc.load(model, {"blocks": 2})):
        torch.testing.assert_close(graphc.compile(given, "torch")(chunk(0, 7))["logits"], expected)
    weights = load_file(model / "model.safetensors")
    weights["lm_head.weight"] = -weights["lm_head.weight"]
    torch.testing.assert_close(graphc.compile(model, "torch", weights)(chunk(0, 7))["logits"], -expected)


@pytest.mark.parametrize("settings", [{}, {"model_type": "mistral", "sliding_window": 3}], ids=["full", "sliding"])
def test_extend_goes_on_from_prefill_and_last_logits_picks_a_row(tmp_path, settings):
    model = write_checkpoint(tmp_path / "model", **settings)
    whole = graphc.compile(model, "torch")(chunk(0, 7))["logits"]
    prefill = graphc.compile(graphc.load(model, {"last_logits": True}), "torch")
    two = {name: chunk(0, 2)[name] + chunk(0, 4)[name] for name in chunk(0, 1)} | {"slots": [-1, -1, 0, 1, 2, 3]}
    torch.testing.assert_close(prefill(two)["logits"], whole[[1, 3]])
    extend = graphc.compile(graphc.load(model, step="extend"), "torch", share=prefill)
    torch.testing.assert_close(extend(chunk(4, 7))["logits"], whole[4:])


@pytest.mark.parametrize(
    ("target", "runs"), [("torch", 1), *(case(name, 3, slow=True) for name in NAMES if name != "atb")]
)
def test_a_build_has_three_artifacts_that_run_on_one_file_of_weights(model, tmp_path, command, target, runs):
    command("build", model, "-t", target, "-o", "out", "-p", "blocks=2", "-p", "tokens=5")
    out = tmp_path / "out"
    assert [*out.rglob("weights*")] == [out / "weights.safetensors"]
    whole, state = graphc.compile(model, "torch")(chunk(0, 7))["logits"], {}
    for step, start, stop in (("prefill", 0, 3), ("extend", 3, 6), ("decode", 6, 7))[:runs]:
        save_file(
            state | {name: torch.tensor(x) for name, x in chunk(start, stop).items()}, tmp_path / "in.safetensors"
        )
        python = os.environ.get("GRAPHC_RELAY_PYTHON", sys.executable) if target == "relay" else sys.executable
        subprocess.run([python, out / step / "run.py", "in.safetensors", f"{step}.safetensors"], check=True)
        state = load_file(tmp_path / f"{step}.safetensors")
        torch.testing.assert_close(state.pop("logits"), whole[start:stop], atol=1e-4, rtol=1e-4)


def test_the_options_of_a_build_reach_all_three_and_no_weight_is_made_up(tmp_path, command, caplog):
    model = write_config(tmp_path / "bare")
    options = "--dtype", "float16", "--precision", "layers.*.mlp_out=bfloat16", "--tensor-parallel", 2, "-p", "blocks=5"
    with caplog.at_level("INFO", "graphc"):
        command("build", model, "-t", "torch", "-o", "out", *options)
    assert "no weights were written" in caplog.text and not [*tmp_path.rglob("weights*")]
    for step in STEPS:
        manifest = json.loads((tmp_path / "out" / step / "manifest.json").read_text())
        assert (manifest["dtype"], manifest["ranks"]) == ("float16", 2)
        assert manifest["weights"]["layers.1.down_w"]["dtype"] == "bfloat16"
        assert manifest["state"]["layers.0.k_cache"]["shape"][0] == 5
    command("build", model, "-t", "torch", "-o", "out")
    assert not [*tmp_path.rglob("ranks.py"), *tmp_path.rglob("*.kept*")]
    command("build", model, "-t", "torch", "-o", "one", "--step", "decode")
    assert "block_tables" in json.loads((tmp_path / "one/manifest.json").read_text())["inputs"]


def test_each_command_imports_once_and_uses_the_weights(model, tmp_path, command, monkeypatch):
    imports, translated = [], _import.translated
    monkeypatch.setattr(_import, "translated", lambda *given, **named: imports.append(1) or translated(*given, **named))
    printed = command("check", model, "-t", "torch")
    assert all(f"llama_{step}:" in printed for step in STEPS) and "torch: ok" in printed
    assert "The inputs were sampled" in command("run", model, "-t", "golden", "-o", "out.npz", "--step", "decode")
    printed = command("verify", model, "--step", "decode", "--against", "out.npz")
    assert "given weights" in printed and len(imports) == 3


@pytest.mark.slow
def test_verify_audit_and_bench(model, tmp_path, command):
    command("verify", model, "-t", "torch", "--json", "report.json")
    (result,) = json.loads((tmp_path / "report.json").read_text())["results"]
    assert [(step["name"], step["status"]) for step in result["steps"]] == [(step, "passed") for step in STEPS]
    assert "the prefill was checked" in command("verify", model, "-t", "torch", "--nodes", "layers.1.*")
    assert "given weights" in command("audit", model, "--step", "decode", "--data")
    assert "torch" in command("bench", model, "-t", "torch", "--processes", 1, "--rounds", 1, "--step", "decode")


def test_check_fetches_no_weights(model, command, monkeypatch):
    asked = []
    monkeypatch.setattr(hub, "_fetch", lambda name, *patterns: asked.extend(patterns) or model)
    assert "tiny_prefill: " in command("check", "hf:owner/tiny@v1") and not asked


@pytest.mark.parametrize(
    ("name", "settings", "fetches"),
    [
        ("quant_model_description.json", {"model_quant_type": "W8A8"}, True),
        ("quantize_config.json", {"bits": 4}, True),
        ("config.json", {"quantization_config": {"quant_method": "awq"}}, True),
        ("config.json", {"quantization_config": {"quant_method": "fp8"}}, False),
        ("config.json", {"quantization_config": {"quant_method": "bitsandbytes"}}, False),
    ],
)
def test_the_tensors_are_fetched_where_they_decide_the_specs(tmp_path, monkeypatch, name, settings, fetches):
    def translated(source, *_, **__):
        raise LookupError(source)

    folder = write_config(tmp_path / "quantised")
    (folder / name).write_text(json.dumps(settings))
    monkeypatch.setattr(hub, "_fetch", lambda *_: folder)
    monkeypatch.setattr(_import, "translated", translated)
    with pytest.raises(LookupError) as given:
        Pretrained("hf:owner/tiny", with_weights=False)
    assert given.value.args[0].startswith("hf:") == fetches


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("build", "model", "-t", "atb"), "--dtype"),
        (("build", "model", "-t", "torch", "--inputs", "x.npz"), "pick one spec with --step"),
        (("check", "model", "-p", "blokcs=2"), "did you mean 'blocks'"),
        (("check", "model", "--step", "decoder"), "did you mean 'decode'"),
        (("check", "mlp", "--step", "decode"), "this model is a single spec"),
    ],
)
def test_refusals(model, command, arguments, message):
    assert message in command(*arguments, status=2)


def test_messages_name_the_checkpoint_and_no_place_in_a_spec_that_the_user_never_saw(tmp_path, command):
    model = write_checkpoint(tmp_path / "my\x1bmodel")
    refusal = command("check", model, "-t", "atb", "--dtype", "float32", status=2)
    assert "error: my?model (llama): linear 'layers.0." in refusal and "spec[" not in refusal
    spans = {node.name: node.span for node in graphc.load(model).nodes}
    assert spans["layers.0.attended"] == spans["layers.1.attended"] != spans["layers.0.qkv"]
