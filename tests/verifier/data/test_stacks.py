"""Weights that are stacked from many tensors of a checkpoint, on one device and on each rank."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from support import spec
from support.judging import node
from support.shipped import import_ranks

import graphc
from graphc.compiler.manifest import SignatureError
from graphc.compiler.targets import get_target
from graphc.compiler.targets.base import Options
from graphc.verifier.data.binding import Checkpoint

KEYS = ["model.x.{e}.gate", "model.x.{e}.up"]
WHOLE = torch.arange(12 * 8 * 6.0).view(12, 8, 6)
FILE = {key.format(e=e): x.clone() for e in range(12) for key, x in zip(KEYS, WHOLE[e].split([6, 2]), strict=True)}


def load(params=None, **form):
    weights = {"w": {"shape": [12, 8, 6], "from": KEYS, "stack": True} | form}
    return graphc.load(spec([node("neg", "w")], weights=weights, params=params or {}), dtype="float32")


def test_each_entry_is_joined_and_then_stacked(tmp_path):
    save_file(FILE, tmp_path / "model.safetensors")
    assert torch.equal(graphc.compile(load(), "torch", tmp_path)()["y"], -WHOLE)
    assert torch.equal(Checkpoint(load(shape=[12, 6, 8], transpose=True), FILE)["w"], WHOLE.mT)
    assert torch.equal(Checkpoint(load(), {key.removeprefix("model."): x for key, x in FILE.items()})["w"], WHOLE)
    assert torch.equal(Checkpoint(load(), {"w": WHOLE + 1})["w"], WHOLE + 1)


def test_params_are_filled_in_and_the_number_stays():
    graph = load({"layer": 2}, **{"from": "layers.{layer + 1}.{ e }.w"})
    assert graph.weights["w"].sources == ("layers.3.{e}.w",)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.x.11.up": None}, "'w' lacks 1 of its 24 keys: 'model.x.11.up'"),
        ({"model.x.7.up": torch.ones(3, 6)}, r"each entry of 'w' must be \[8, 6\], but .* 'model.x.7.up' is \[3, 6\]"),
    ],
)
def test_an_entry_that_does_not_fit_is_named(change, message):
    with pytest.raises(graphc.GraphcError, match=message):
        Checkpoint(load(), {key: x for key, x in (FILE | change).items() if x is not None})


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"from": []}, "stack needs a `from`"),
        ({"from": ["a.{e}", "b"]}, "each key of a stack needs {e}"),
        ({"from": "a.{e + 1}"}, "e must stand alone"),
        ({"stack": False}, "{e} numbers the entries of `stack: true`"),
        ({"shape": [12]}, "a stack needs two axes"),
        ({"shape": [12, 8], "transpose": True}, "transposed needs three axes"),
        ({"params": {"e": 1}}, "no param or dim may be named e"),
        ({"shape": [500_001, 2]}, "may read 1,000,000 keys"),
    ],
)
def test_a_stack_that_makes_no_sense_is_refused(form, message):
    with pytest.raises(graphc.GraphcError, match=message):
        load(**form)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize("axis", [None, 0, 1, 2])
def test_a_rank_reads_its_slices(tmp_path, monkeypatch, axis, stack, transpose):
    for name, value in {"WORLD_SIZE": "2", "RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    save_file(FILE | {"a": WHOLE[:5].clone(), "b": WHOLE[5:].clone()}, tmp_path / "model.safetensors")
    whole = expected = WHOLE.mT if transpose else WHOLE
    entry = {"shape": list(whole.shape), "from": KEYS if stack else ["a", "b"], "stack": stack, "transpose": transpose}
    if axis is not None:
        parts = [4, whole.shape[axis] - 4]
        entry["shard"] = {"axis": axis, "parts": parts}
        expected = torch.cat([part.chunk(2, axis)[1] for part in whole.split(parts, axis)], axis)
    assert torch.equal(import_ranks(2).read_weights(tmp_path, {"w": entry})["w"], expected)


def test_a_rank_names_an_entry_that_does_not_fit(tmp_path):
    entries = {"w": {"shape": [12, 8, 6], "from": KEYS, "stack": True}}
    save_file(FILE | {"model.x.7.up": torch.ones(3, 6)}, tmp_path / "model.safetensors")
    with pytest.raises(SignatureError, match=r"'w\[7\]' must be stored as \[8, 6\]"):
        import_ranks(2).read_weights(tmp_path, entries)


@pytest.mark.slow
def test_two_ranks_run_on_a_stacked_checkpoint_and_the_manifest_keeps_the_template(tmp_path):
    weights = {
        "gate_up": {"shape": [12, 6, 8], "from": KEYS, "stack": True, "transpose": True, "shard": 2},
        "down": {"shape": [12, 4, 5], "from": "down.{e}", "stack": True, "shard": 1},
    }
    nodes = [node("matmul", "x", "gate_up", out="h"), node("split", "h", out=["g", "u"], sizes=[4, 4], axis=2)]
    nodes += [node("mul", "g", "u", out="m"), node("matmul", "m", "down")]
    graph = graphc.load(spec(nodes, inputs={"x": [12, 2, 6]}, weights=weights), dtype="float32")
    manifest = json.loads(get_target("torch").generate(replace(graph, ranks=2), Options())["manifest.json"])
    assert manifest["weights"]["gate_up"]["from"] == KEYS and manifest["weights"]["gate_up"]["stack"]
    x, down = torch.rand(12, 2, 6), torch.rand(12, 4, 5)
    save_file(FILE | {f"down.{e}": down[e].clone() for e in range(12)}, tmp_path / "model.safetensors")
    gate, up = (x @ WHOLE.mT).chunk(2, -1)
    torch.testing.assert_close(
        graphc.compile(graph, "torch", tmp_path, tensor_parallel=2)(x=x)["y"], (gate * up) @ down
    )
