"""The search for the option that mends an overflow or a drift."""

import json
import shlex
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import SMALL, golden, sampled, spec

import graphc
from graphc.compiler.passes.node_patterns import matching_nodes
from graphc.runtimes.files.tensor_files import write_tensors
from graphc.verifier.remedy import runs
from graphc.verifier.remedy.naming import pattern_of

LLAMA = {**SMALL["llama_prefill"], "depth": 3, "blocks": 2}
IN_THE_MLP = {"gate_proj": 300, "up_proj": 300, "down_proj": 1e-4}
IN_THE_STREAM = {"gate_proj": 30, "up_proj": 30, "down_proj": 200}


def node(op, out, *operands, **attributes):
    return {"op": op, "in": list(operands), "out": out, **attributes}


def small(nodes, x, dtype="float16", **more):
    return graphc.load(spec(nodes, dtype=dtype, inputs={"x": list(x.shape)}), **more)


def remedy_of(graph, inputs=None, weights=None, **more):
    """For a dump of an honest run."""
    dump = golden(graph, inputs, weights)
    return graphc.verify(graph, inputs=inputs, weights=weights, against=dump, **more).to_dict()["remedy"]


def remedy_on_atb(tmp_path, graph, weights):
    """A dump that is marked as the simulator's limits the search as the target does, and starts no process."""
    dump = {name: tensor.clone() for name, tensor in golden(graph, None, weights).items()}
    write_tensors(tmp_path / "dump.safetensors", dump, simulated=True)
    return graphc.verify(graph, weights=weights, against=tmp_path / "dump.safetensors").to_dict()["remedy"]


def llama_weights(graph, gate_proj, up_proj, down_proj):
    weights = {name: tensor.float() for name, tensor in sampled(graph)[1].items()}
    for part, factor in zip(weights["layers.1.gate_up_w"].chunk(2), (gate_proj, up_proj), strict=True):
        part.mul_(factor)
    weights["layers.1.down_w"] *= down_proj
    return weights


def test_an_overflow_in_an_mlp_takes_its_writer_and_its_reader(tmp_path):
    graph = graphc.load("llama_prefill", LLAMA)
    weights = llama_weights(graph, **IN_THE_MLP)
    assert remedy_on_atb(tmp_path, graph, weights)["option"] == "--precision 'layers.1.gated,layers.1.mlp_out=bfloat16'"


def test_an_overflow_in_the_residual_stream_stays_wide_up_to_the_last_norm(tmp_path):
    graph = graphc.load("llama_prefill", LLAMA)
    weights = llama_weights(graph, **IN_THE_STREAM)
    remedy = remedy_on_atb(tmp_path, graph, weights)
    after = {f"layers.2.{name}" for name in ("attention_in", "residual", "mlp_in", "y")}
    assert set(remedy["nodes"]) == {"layers.1.mlp_out", "layers.1.y", *after, "normed"}
    mended = graphc.load("llama_prefill", LLAMA, precision=remedy["precision"])
    assert golden(mended, None, weights)["logits"].isfinite().all()


CANCELLING = [
    node("tanh", "a", "x"),
    node("add", "shifted", "a", 100),
    node("reshape", "moved", "shifted", shape=[-1, 2]),
    node("sub", "b", "moved", 100),
    node("sin", "c", "b"),
    node("tanh", "y", "c"),
]
X = torch.randn(2000, generator=torch.Generator().manual_seed(0))


def test_a_drift_is_mended_at_the_rounding_that_causes_it():
    graph = small(CANCELLING, X, "bfloat16")
    remedy = remedy_of(graph, {"x": X})
    assert (remedy["problem"], remedy["precision"]) == ("drift", {"shifted,moved,b": "float32"})
    y = graphc.compile(graph, "torch", precision=remedy["precision"])(x=X)["y"].flatten().double()
    truth = X.bfloat16().double().tanh().sin().tanh()
    assert (y - truth).norm() / truth.norm() == pytest.approx(remedy["error"], rel=0.05) and remedy["error"] < 0.01


def test_the_drift_of_a_large_model_is_searched_only_when_asked(monkeypatch):
    monkeypatch.setattr(runs, "MOST_WORK", 1)
    graph, inputs = small(CANCELLING, X, "bfloat16"), {"x": X}
    assert (remedy := remedy_of(graph, inputs))["option"] is None and "--advice" in remedy["message"]
    assert remedy_of(graph, inputs, advice=True)["option"]
    assert "--advice" in remedy_of(graph, inputs, atol=1e6)["message"]


def test_nothing_to_mend_gives_none_and_neither_does_a_wrong_kernel():
    graph = small([node("tanh", "y", "x")], X, "bfloat16")
    assert remedy_of(graph, {"x": X}) is None
    for tolerance in ({}, {"rtol": 1.0}):
        assert graphc.verify(graph, inputs={"x": X}, against={"y": X.tanh() * 1.5}, **tolerance).remedy is None


def test_the_search_stops_at_its_limit(monkeypatch):
    measured, measure = [], runs.Runs._measure
    monkeypatch.setattr(runs.Runs, "_measure", lambda self, graph: measured.append(graph) or measure(self, graph))
    monkeypatch.setattr(runs, "MOST_WORK", 1)
    graph = graphc.load("llama_model", {**SMALL["llama_model"], "depth": 5}, "bfloat16")
    assert remedy_of(graph, advice=True)["error"] < 0.05 and len(measured) == runs.FEWEST_RUNS


SQUARES = [node("mul", "it's [a],b", "x", "x"), node("sqrt", "y", "it's [a],b")]
LARGE = torch.tensor([1.0, 300.0])


def test_an_awkward_name_survives_the_shell():
    option = remedy_of(small(SQUARES, LARGE), {"x": LARGE})["option"]
    flag, choice = shlex.split(option)
    assert flag == "--precision" and golden(small(SQUARES, LARGE, precision=choice), {"x": LARGE})["y"][1] == 300
    graph = small([*SQUARES, node("neg", "other", "x")], LARGE)
    choice = shlex.split(remedy_of(graph, {"x": LARGE})["option"])[1]
    assert [each.name for each in matching_nodes(graph, choice.removesuffix("=float32"))] == ["it's [a],b", "y"]


def test_an_option_that_is_not_enough_gets_another_to_add():
    nodes = [node("mul", "a", "x", "x"), node("neg", "b", "a"), node("abs", "c", "b"), node("sqrt", "y", "c")]
    remedy = remedy_of(small(nodes, LARGE, precision="a,b=float32"), {"x": LARGE})
    assert remedy["nodes"] == ["c", "y"] and "after your other --precision options" in remedy["message"]
    assert remedy_of(small(nodes, LARGE, precision={"a,b": "float32", **remedy["precision"]}), {"x": LARGE}) is None


def test_an_output_that_overflows_needs_another_default():
    assert remedy_of(small([node("mul", "y", "x", "x")], LARGE), {"x": LARGE})["option"] == "--dtype float32"


def test_a_part_is_not_searched():
    remedy = remedy_of(small(SQUARES, LARGE), {"x": LARGE}, nodes="it*")
    assert remedy["option"] is None and "whole model" in remedy["message"]


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ("layers.3.y,layers.11.y,normed", "layers.3.y,layers.11.y,normed"),
        ("layers.[2-5].y", "layers.[2-5].y"),
        ("layers.[136].gated", "layers.[136].gated"),
        ("layers.[89].y,layers.10.y", "layers.*.y"),
        ("layers.[0-2]", "layers.[0-2]"),
        ("layers.*.[!y]*", "*"),
    ],
)
def test_a_pattern_is_short_and_matches_every_wanted_node(wanted, expected):
    graph = graphc.load("llama_prefill", {**LLAMA, "depth": 12})
    nodes = matching_nodes(graph, wanted)
    assert pattern_of(nodes, graph.nodes, lambda _: True) == expected
    assert set(nodes) <= set(matching_nodes(graph, expected))


@pytest.mark.slow
@pytest.mark.parametrize("factors", [IN_THE_MLP, IN_THE_STREAM], ids=["mlp", "stream"])
def test_a_checkpoint_goes_from_verify_to_an_atb_build_with_the_printed_option(command, tmp_path, factors):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 256}
    config = transformers.LlamaConfig(num_hidden_layers=4, max_position_embeddings=128, initializer_range=0.1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    for name, factor in factors.items():
        model.get_parameter(f"model.layers.1.mlp.{name}.weight").data *= factor
    model.half().save_pretrained(tmp_path / "checkpoint")
    command("import", "checkpoint", "-o", "m.yaml")
    arguments = ("m.yaml", "--weights", "checkpoint", "--target", "atb")
    shown = command("verify", *arguments, "--json", "report.json", status=1)
    (line,) = (line.strip() for line in shown.splitlines() if "--precision" in line)
    assert line == json.loads((tmp_path / "report.json").read_text())["remedy"]["option"]
    assert "Precision" not in command("verify", *arguments, *shlex.split(line))

    ids = torch.randint(256, (20,))
    places, lengths = torch.arange(20), torch.tensor([20]).int()
    inputs = {"input_ids": ids, "position_ids": places, "slots": places.int(), "seq_len": lengths}
    save_file(inputs, tmp_path / "given.safetensors")
    command("build", *arguments, *shlex.split(line), "--inputs", "given.safetensors", "-o", "built")
    run = [sys.executable, "-m", "graphc", "simulate", "run.py", "inputs.safetensors", "results.safetensors"]
    subprocess.run(run, cwd=tmp_path / "built", check=True)
    logits, original = load_file(tmp_path / "built/results.safetensors")["logits"], model.float()(ids[None]).logits[0]
    assert (logits - original).norm() < 0.03 * original.norm()
