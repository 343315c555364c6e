"""Checking a part of a model alone."""

import json

import pytest
import torch
from support import SMALL, assert_verified, case, golden, sampled, spec

import graphc
from graphc.compiler.targets import NAMES
from graphc.runtimes.files.lazy import Lazy
from graphc.runtimes.files.tensor_files import write_tensors

PREFILL = graphc.load("llama_prefill", {**SMALL["llama_prefill"], "depth": 3})
DECODE = graphc.load("llama_decode", SMALL["llama_decode"])
SHARED_CACHES = graphc.load("llama_model", SMALL["llama_model"])
PARTS = {
    "a layer": (PREFILL, ["layers.1"]),
    "layers that skip a write to their cache": (SHARED_CACHES, ["layers.0.*", "layers.2.*"]),
    "readers of a cache that the rest writes": (DECODE, ["layers.*.attended"]),
    "a write to a cache and nothing else": (DECODE, ["layers.1.cache_write"]),
    "the second of two readers of a table": (DECODE, ["logits"]),
}


def checked(result):
    return {finding.node for finding in result.nodes}


@pytest.mark.parametrize(
    ("target", "part"),
    [case(target, part, slow=target != "torch") for target in NAMES for part in PARTS],
)
def test_a_target_runs_the_part_and_no_other_node(verify_on, target, part):
    graph, patterns = PARTS[part]
    result = verify_on(target, graph, nodes=patterns)
    assert_verified(result)
    assert checked(result) == set(graphc.verify(graph, against=golden(graph), nodes=patterns).part.nodes)
    assert len(checked(result)) < len(graph.nodes) * 0.7


def test_a_fault_is_seen_inside_the_part_only(verify_on, sabotage):
    sabotage("F.silu(", "F.gelu(")
    assert verify_on("torch", PREFILL, nodes=["layers.2.*"]).first_bad_node == "layers.2.activated"
    assert_verified(verify_on("torch", PREFILL, nodes=["layers.2.gate_up", "layers.2.gated"]))


def test_the_part_gets_what_the_golden_of_the_whole_model_computes(verify_on, sabotage):
    sabotage("F.silu(", "F.gelu(")
    data, trial, _ = verify_on("torch", PREFILL, nodes=["layers.2.*"]).failing
    assert torch.equal(trial.inputs["layers.1.y"], golden(PREFILL)["layers.1.y"])
    assert {name.split(".")[1] for name in data.graph.weights} == {"2"}


def test_weights_after_the_part_are_neither_needed_nor_read(verify_on):
    weights = sampled(PREFILL)[1]
    early = {name: lambda name=name: weights[name] for name in weights if name.startswith(("embed", "layers.0."))}
    assert_verified(verify_on("torch", PREFILL, nodes=["layers.0"], weights=Lazy(early | {"final_norm": pytest.fail})))


def test_a_dump_needs_only_the_parts_weights_and_is_blamed_only_for_the_part():
    dump = golden(PREFILL)
    dump["layers.0.gated"] = dump["layers.0.gated"] * 1.1
    own = {name: t for name, t in dump.items() if name not in PREFILL.weights or name.startswith("layers.1.")}
    assert_verified(graphc.verify(PREFILL, against=own, nodes="layers.1.*").results[0])
    assert graphc.verify(PREFILL, against=dump, nodes=["layers.0.*"]).results[0].first_bad_node == "layers.0.gated"


def test_the_golden_supplies_the_operands_that_a_dump_lacks():
    dump = {name: tensor for name, tensor in golden(PREFILL).items() if name == "layers.1.y"}
    (result,) = graphc.verify(PREFILL, against=dump, nodes=["layers.1"]).results
    assert result.passed and "the golden computed them from" in " ".join(result.notes)
    assert not graphc.verify(PREFILL, against={"layers.1.y": dump["layers.1.y"] * 1.1}, nodes=["layers.1"]).passed


def test_a_dumps_final_state_is_not_taken_for_an_earlier_version():
    nodes = [{"op": "add", "name": name, "in": ["total", "x"], "out": "total"} for name in ("first", "second")]
    nodes.append({"op": "neg", "in": "total", "out": "y"})
    graph = graphc.load(spec(nodes, inputs={"x": [4]}, state={"total": [4]}))
    dump = golden(graph)
    del dump["second.total"]
    assert graphc.verify(graph, against=dump, nodes=["first"]).passed
    assert graphc.verify(graph, against=dump, nodes=["second"]).passed
    assert not graphc.verify(graph, against=dump | {"total": dump["total"] + 1}, nodes=["second"]).passed


def test_a_part_whose_output_is_missing_cannot_pass():
    dump = {name: tensor for name, tensor in golden(PREFILL).items() if name != "layers.1.y"}
    assert graphc.verify(PREFILL, against=dump, nodes=["layers.1"]).results[0].missing_outputs == ["layers.1.y"]
    with pytest.raises(graphc.GraphcError, match="no tensor that that part of llama_prefill computes"):
        graphc.verify(PREFILL, against={"logits": dump["logits"]}, nodes=["layers.1"])


def test_every_report_says_that_only_a_part_was_checked(command, tmp_path):
    graph = graphc.load("lenet5")
    write_tensors(tmp_path / "dump.npz", golden(graph))
    names = [graph.nodes[0].name, graph.nodes[2].name]
    files = ["--json", "r.json", "--junit", "r.xml", "--html", "r.html"]
    printed = command("verify", "lenet5", "--against", "dump.npz", "--nodes", names[0], "--nodes", names[1], *files)
    assert "passed (part only)" in printed and f"Only a part was checked: the 2 of {len(graph.nodes)} nodes" in printed
    part = json.loads((tmp_path / "r.json").read_text())["part"]
    assert part == {"patterns": names, "nodes": names, "total": len(graph.nodes)}
    assert all("part of lenet5" in (tmp_path / name).read_text() for name in ("r.xml", "r.html"))
    assert graphc.verify(graph, against=golden(graph), nodes=["*"]).to_dict()["part"] is None


def test_a_repro_of_a_part_still_fails(command, tmp_path):
    dump = golden(PREFILL)
    write_tensors(tmp_path / "dump.npz", dump | {"layers.1.gated": dump["layers.1.gated"] * 1.1})
    params = [f"-p{name}={value}" for name, value in {**SMALL["llama_prefill"], "depth": 3}.items()]
    arguments = ["llama_prefill", *params, "--against", "dump.npz", "--nodes", "layers.1", "--repro", "out"]
    assert "test case of 1 node(s)" in command("verify", *arguments, status=1)


@pytest.mark.parametrize(
    ("pattern", "hint"),
    [
        ("layer.1.*", "did you mean 'layers.1.*'"),
        ("layers.1.atended", "did you mean 'layers.1.attended'"),
        ("layers.0.q_rotated", "which the node 'layers.0.rope' writes"),
    ],
)
def test_a_pattern_that_matches_nothing_is_refused(pattern, hint):
    with pytest.raises(graphc.GraphcError) as refusal:
        graphc.verify(PREFILL, "torch", nodes=["layers.0", pattern])
    assert f"matches '{pattern}'" in str(refusal.value) and hint in str(refusal.value)
