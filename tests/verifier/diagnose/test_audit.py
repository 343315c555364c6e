"""The audit, and that what it declares is what a verification does."""

import json

import pytest
import torch
from safetensors.torch import save_file
from support import SMALL, case, sampled, spec

import graphc
from graphc.compiler.spec.loader import shipped_specs
from graphc.verifier.diagnose import audit as auditor
from graphc.verifier.settings import Settings

NORM = spec(
    [{"op": "rms_norm", "in": ["x", "w"], "out": "y"}], dims={"n": 4}, inputs={"x": ["n", 64]}, weights={"w": [64]}
)


def audited(graph, **settings):
    return auditor.audit(graph, Settings(**settings)).to_dict()


def flags(params):
    return [word for name, value in params.items() for word in ("-p", f"{name}={value}")]


@pytest.mark.parametrize("size", ["small", case("whole", slow=True)])
def test_the_reference_programs_data_and_tolerance_are_blind(command, tmp_path, size):
    params = {"blocks": 4, "tokens": 32} | {"heads": 2} if size == "small" else {}
    inputs, weights = sampled(graphc.load("llama_layer", params))
    inputs["slots_mapping"].zero_()
    generator = torch.Generator().manual_seed(0)
    for name, tensors in (("inputs", inputs), ("weights", weights)):
        tame = {
            n: (torch.rand(t.shape, generator=generator) * 0.2 - 0.1).half()
            for n, t in tensors.items()
            if t.is_floating_point()
        }
        save_file(tensors | tame, tmp_path / f"{name}.safetensors")
    given = ["--inputs", "inputs.safetensors", "--weights", "weights.safetensors", "--rtol", 1e-3, "--atol", 1e-3]
    shown = command("audit", "llama_layer", *flags(params), *given, "--json", "audit.json", status=1)
    unseen = [f for f in json.loads((tmp_path / "audit.json").read_text())["faults"] if f["seen_end_to_end"] is False]
    assert {"scale", "rope sign", "eps"} <= {fault["kind"] for fault in unseen}
    assert all(f["seen"] or f["exposed_by"] for f in unseen if f["kind"] in ("scale", "rope sign", "eps"))
    assert "[rope sign] rope with its sign flipped" in shown


@pytest.mark.parametrize("name", shipped_specs())
@pytest.mark.parametrize("size", ["small", case("whole", slow=True)])
def test_the_defaults_miss_nothing_in_a_shipped_spec_in_float32(monkeypatch, name, size):
    monkeypatch.setattr(auditor, "WORK_LIMIT", 10**9)  # fewer end-to-end runs can only miss more
    report = audited(graphc.load(name, SMALL[name] if size == "small" else {}, "float32"))
    assert report["passed"] and report["faults"], [fault for fault in report["faults"] if not fault["seen"]]


def test_what_rounding_hides_is_said():
    graph = graphc.load(spec([{"op": "gelu", "in": "x", "out": "y"}], dtype="bfloat16", inputs={"x": [999]}))
    report = audited(graph)
    unseen = {fault["fault"]: fault["exposed_by"] for fault in report["faults"] if not fault["seen"]}
    assert not report["passed"] and unseen == {"tanh GELU": "float32 (rounding hides it)"}


def test_a_fault_that_cannot_matter_is_listed_apart():
    inputs = {"q": [5, 4, 8], "k": [5, 1, 8], "v": [5, 1, 8], "lengths": {"shape": [1], "dtype": "int32"}}
    report = audited(graphc.load(spec([{"op": "attention", "in": list(inputs), "out": "y"}], inputs=inputs)))
    assert report["passed"] and {fault["kind"] for fault in report["no_effect"]} == {"head order", "sequences"}


def test_data_that_hides_a_fault_does_not_make_it_harmless():
    report = audited(graphc.load(NORM), weights={"w": torch.ones(64)})
    (unseen,) = [fault for fault in report["faults"] if not fault["seen"]]
    assert (unseen["fault"], unseen["exposed_by"]) == ("the weight left out", "sampled data")


def test_the_remedy_that_it_names_exposes_the_fault_on_a_target(verify_on, sabotage):
    graph = graphc.load(NORM, dtype="float16")
    assert {(f["kind"], f["exposed_by"]) for f in audited(graph)["faults"] if not f["seen"]} == {
        ("overflow", "--data large")
    }
    assert audited(graph, data=["large"])["passed"]
    sabotage("wide.square()", "x.square().where(x.square().isinf(), wide.square())")
    assert verify_on("torch", graph).passed
    assert "float16 overflow" in verify_on("torch", graph, data=["large"]).first_bad.cause


def test_a_fault_that_only_larger_values_bring_out_is_unseen_and_not_harmless():
    report = audited(graphc.load(spec([{"op": "clip", "in": "x", "out": "y", "max": 8}], inputs={"x": [50]})))
    assert [(f["fault"], f["seen"], f["exposed_by"]) for f in report["faults"]] == [
        ("clip not applied", False, "--data large")
    ]


def test_given_inputs_of_one_sequence_cannot_mix_sequences():
    inputs = {name: ["n", 1, 8] for name in "qkv"} | {"lengths": {"shape": ["b"], "dtype": "int32"}}
    graph = graphc.load(
        spec([{"op": "attention", "in": list(inputs), "out": "y"}], dims={"n": 9, "b": 1}, inputs=inputs)
    )
    assert "sequences" in {fault["kind"] for fault in audited(graph, inputs=sampled(graph)[0])["no_effect"]}
