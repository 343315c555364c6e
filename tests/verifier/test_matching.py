"""Dumps whose tensors do not have the graph's names."""

import json
import random

import pytest
import torch
from safetensors.torch import save_file
from support import SMALL, golden, sampled, spec

import graphc
from graphc.golden import interpreter, replay
from graphc.verifier.matching import Matching
from graphc.verifier.matching.places import Place
from graphc.verifier.matching.verdict import add_matching
from graphc.verifier.report.matches import Doubt

LLAMA = graphc.load("llama_prefill", SMALL["llama_prefill"] | {"depth": 3, "blocks": 4})
INPUTS, WEIGHTS = sampled(LLAMA)


def run(graph=LLAMA, faults=None, inputs=INPUTS, weights=WEIGHTS):
    """Every computed tensor of a port that changes some of them, and goes on with the changed ones."""
    known = inputs | weights | {n: torch.zeros(d.type.shape).half() for n, d in graph.state.items()}
    for node in graph.nodes:
        results = replay.apply(node, interpreter.operands_of(node, known), graph.dims)
        for value, result in zip(node.outputs, results, strict=True):
            change = (faults or {}).get(value.name, lambda x: x)
            known[value.name] = change(interpreter.dense(result, value.dtype))
    return {value.name: known[value.name] for value in graph.computed() if not value.state}


def hidden(tensors):
    """The names are reversed, so a test can tell where each tensor went."""
    return {name[::-1] + "@": tensors[name] for name in random.Random(0).sample(list(tensors), len(tensors))}


def judged(tensors, graph=LLAMA, **options):
    (result,) = graphc.verify(graph, against=hidden(tensors), **options).to_dict()["results"]
    return result


def noise(x):
    return (torch.randn(x.shape, generator=torch.Generator().manual_seed(0)) * x.float().std()).to(x.dtype)


def only(tensors, *ends):
    return {name: x for name, x in tensors.items() if name.endswith((*ends, "logits"))}


HONEST = run()


def test_an_honest_dump_passes_with_its_inputs_at_other_sizes():
    graph = graphc.load("llama_prefill", SMALL["llama_prefill"] | {"depth": 3, "blocks": 4, "tokens": 13, "batch": 2})
    inputs = sampled(graph, seed=5)[0]
    result = judged(run(graph, inputs=inputs) | inputs)
    assert result["passed"] and not result["unmatched"] and not result["doubtful_matches"]
    assert result["dump_paths"]["position_ids"] == "sdi_noitisop@"
    assert all(finding["dump_path"] == finding["tensor"][::-1] + "@" for finding in result["nodes"])


@pytest.mark.parametrize(
    ("tensor", "change"),
    [
        ("layers.1.mlp_out", noise),
        ("layers.1.attention_in", lambda x: x * 1.02),
        pytest.param("layers.0.gated", torch.zeros_like, marks=pytest.mark.slow),
        pytest.param("embedded", noise, marks=pytest.mark.slow),
        pytest.param("logits", noise, marks=pytest.mark.slow),
    ],
)
def test_the_wrong_tensor_is_found_and_matching_goes_on(tensor, change):
    result = judged(run(faults={tensor: change}))
    assert [f["tensor"] for f in result["nodes"] if f["status"] == "failed"] == [tensor]
    assert not result["unmatched"] and f"The wrong tensor is {tensor[::-1]}@ in the dump" in result["summary"]


def test_layer_outputs_are_not_taken_for_the_residuals_beside_them():
    weights = WEIGHTS | {name: x / 300 for name, x in WEIGHTS.items() if name.endswith("down_w")}
    result = judged(only(run(weights=weights), ".y", "decoded"), weights=weights)
    assert result["passed"] and set(result["dump_paths"]) == {"layers.0.y", "layers.1.y", "decoded", "logits"}


@pytest.mark.slow
def test_a_fault_in_every_layer_shows_at_the_first_layer_output():
    faults = {f"layers.{layer}.activated": lambda x: x * 1.2 for layer in range(3)}
    result = judged(only(run(faults=faults), ".y", "decoded", "embedded"))
    assert result["first_bad_node"] == "layers.0.y" and not result["unmatched"]


def test_a_librarys_layout_is_read():
    """A batch axis, heads before tokens, q, k and v apart, copies, and tensors that the graph lacks."""
    tensors = run(faults={"layers.1.qkv": lambda x: x * 1.1})
    dump = {name: x[None] for name, x in only(tensors, "_in", "_out", ".y", ".gate", ".up").items()}
    dump |= {name: x.flatten(1)[None] for name, x in only(tensors, ".q", ".k", ".v").items()}
    dump |= {name: x.transpose(0, 1)[None] for name, x in tensors.items() if name.endswith("_rotated")}
    dump |= {f"copy of {name}": x.clone() for name, x in only(dump, ".y").items()}
    residuals = {name: x.float() for name, x in tensors.items() if name.endswith("residual")}
    dump |= {f"{name} without gain": x * x.square().mean(1, True).rsqrt() for name, x in residuals.items()}
    result = judged(dump)
    assert [f["node"] for f in result["nodes"] if f["status"] == "failed"] == ["layers.1.qkv"]
    assert result["dump_paths"]["layers.1.qkv"] == "q.1.sreyal@ + k.1.sreyal@ + v.1.sreyal@"
    assert result["dump_paths"]["layers.2.k_rotated"] == "detator_k.2.sreyal@ (axes swapped)"
    assert len(result["unmatched"]) == 3 and not result["doubtful_matches"]


GATED = graphc.load(
    spec(
        [
            {"op": "linear", "in": ["x", "gate_w"], "out": "gate"},
            {"op": "linear", "in": ["x", "up_w"], "out": "up"},
            {"op": "silu", "in": "gate", "out": "active"},
            {"op": "mul", "in": ["active", "up"], "out": "gated"},
            {"op": "linear", "in": ["gated", "down_w"], "out": "y"},
        ],
        inputs={"x": [6, 16]},
        weights={"gate_w": [40, 16], "up_w": [40, 16], "down_w": [24, 40]},
    )
)


def gated(faults=None, seed=0):
    return run(GATED, faults, *sampled(GATED, seed))


def test_products_that_the_port_fused_are_taken_apart():
    tensors = gated({"up": lambda x: x + 0.1})
    tensors["both"] = torch.cat([tensors.pop("up"), tensors.pop("gate")], 1)
    result = judged(tensors, GATED)
    assert result["first_bad_node"] == "up" and result["dump_paths"]["gate"] == "htob@[..., 40:80]"


def test_weights_and_inputs_need_no_names():
    inputs, weights = sampled(GATED, 7)
    result = judged(gated({"active": torch.relu}, 7) | inputs | weights, GATED)
    assert result["first_bad_node"] == "active" and result["dump_paths"]["up_w"] == "w_pu@"
    assert judged(gated(seed=7) | inputs | weights, GATED)["passed"]


def test_a_wrong_output_is_not_blamed_among_several_and_does_not_pass():
    tensors = gated({"y": noise})
    assert judged(tensors, GATED)["first_bad_node"] == "y"
    result = judged(tensors | {"other": noise(tensors["y"]).flip(0)}, GATED)
    (doubt,) = result["doubtful_matches"]
    assert result["status"] == "inconclusive" and (doubt["tensor"], set(doubt["paths"])) == ("y", {"y@", "rehto@"})


def test_a_tensor_that_is_wrong_in_the_dump_alone_allows_no_pass():
    result = judged(HONEST | {"layers.1.gated": noise(HONEST["layers.1.gated"])})
    assert result["status"] == "inconclusive" and result["first_bad_node"] is None
    assert [doubt["tensor"] for doubt in result["doubtful_matches"]] == ["layers.1.gated"]


@pytest.mark.parametrize(("path", "status"), [("a", "inconclusive"), ("copy of a", "failed")])
def test_after_an_unsure_input_one_tensor_in_two_places_proves_no_fault(path, status):
    nodes = [{"op": "exp", "in": "x", "out": "a"}, {"op": "add", "in": ["a", "w"], "out": "y"}]
    graph = graphc.load(spec(nodes, inputs={"x": [4, 8]}, weights={"w": [4, 8]}))
    wrong = noise(golden(graph)["a"])
    (result,) = graphc.verify(graph, against={"a": wrong, "y": wrong}).results
    places, unsure = {"a": (Place("a"),), "y": (Place(path),)}, [Doubt("x", ("other",), "nothing confirms it")]
    result.end_to_end = []
    add_matching(result, Matching({}, places, unsure_operands=unsure))
    assert result.status == status


def test_a_dump_that_passes_by_its_names_still_passes():
    def moved(x):
        return x.index_put((torch.tensor(0), x[0].abs().argmin()), x[0].abs().min() + 1e-7)

    tensors = gated({"active": moved})
    named = {"y": tensors.pop("y")}
    assert judged(tensors | named, GATED)["first_bad_node"] == "active"
    report = graphc.verify(GATED, against=hidden(tensors) | named)
    assert report.passed and "doubtful matches" in repr(report)


def test_a_paged_cache_is_found_with_what_it_held_before():
    graph = graphc.load("llama_decode", SMALL["llama_decode"] | {"depth": 1})
    before = {
        name: noise(torch.rand(d.type.shape)).half().roll(len(name) + i)
        for i, (name, d) in enumerate(graph.state.items())
    }
    after = only(golden(graph, sampled(graph)[0] | before), "_cache", "attended")
    dump = after | {f"old {name}": x for name, x in before.items()}
    assert judged(dump, graph)["passed"]
    assert "only their new rows were judged" in " ".join((result := judged(after, graph))["notes"]) and result["passed"]
    row = int((after["layers.0.v_cache"] == before["layers.0.v_cache"]).flatten(0, 1).flatten(1).all(1).nonzero()[-1])
    dump["layers.0.v_cache"].flatten(0, 1)[row] += 1
    assert judged(dump, graph)["first_bad_node"] == "layers.0.cache_write"


@pytest.fixture
def files(tmp_path):
    (tmp_path / "m.json").write_text(
        json.dumps(
            spec([{"op": "silu", "in": "x", "out": "a"}, {"op": "exp", "in": "a", "out": "y"}], inputs={"x": [4, 8]})
        )
    )
    tensors = golden(graphc.load(tmp_path / "m.json"))
    dump = {"第1 #层: a": tensors["a"], "null": tensors["y"], "7": torch.cat([tensors["a"] + 1, tensors["a"]], 1)}
    save_file(dump, tmp_path / "d.safetensors")
    return "verify", "m.json", "--against", "d.safetensors"


def test_the_mapping_is_saved_and_edited(command, tmp_path, files):
    command(*files, "--save-mapping", "saved.yaml")
    assert (tmp_path / "saved.yaml").read_text().endswith('a: "第1 #层: a"\ny: "null"\n')
    assert "2 of 2 nodes" in command(*files, "--mapping", "saved.yaml")
    (tmp_path / "edited.yaml").write_text("a: {from: 7, columns: [0, 8]}\n")
    assert "its path in the dump is 7[..., 0:8]" in command(*files, "--mapping", "edited.yaml", status=1)
    (tmp_path / "edited.yaml").write_text("a: null\n")
    assert "0 of 2 nodes" in command(*files, "--mapping", "edited.yaml")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("b: '7'", "the graph has no tensor 'b'"),
        ("a: eight", "the dump has no tensor 'eight'"),
        ("a: {from: 7, column: [0, 8]}", "did you mean 'columns'"),
        ("a: {from: 7, columns: [8, 99]}", "has no columns [8, 99]"),
        ("a: {from: 7, swap: true}", "needs three axes"),
        ("a: 7", "cannot be read as [4, 8]"),
        ("- a", "a line for each tensor"),
    ],
)
def test_a_wrong_mapping_is_refused(command, tmp_path, files, text, said):
    (tmp_path / "wrong.yaml").write_text(text)
    assert said in command(*files, "--mapping", "wrong.yaml", status=2)
