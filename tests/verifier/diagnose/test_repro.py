"""The smallest spec that still fails."""

import json
import shlex

import pytest
import torch
from conformance.cases import CASES
from safetensors.torch import load_file, save_file
from support import SMALL, golden

import graphc
from graphc.compiler.spec.text.layout import as_yaml
from graphc.compiler.spec.writer import as_spec


def rerun(command, tmp_path, status):
    """The repro's graph, once its own command has ended with that status."""
    folder = tmp_path / "repro"
    line = json.loads((folder / "repro.json").read_text())["command"]
    assert line in (folder / "rerun.sh").read_text()
    command(*(folder / word if (folder / word).exists() else word for word in shlex.split(line)[1:]), status=status)
    return graphc.load(folder / "spec.yaml")


def test_a_wrong_kernel_shrinks_to_its_node_and_a_small_size(command, tmp_path, sabotage):
    sabotage("scale=0.25", "scale=0.5")
    params = [word for item in SMALL["llama_decode"].items() for word in ("-p", "{}={}".format(*item))]
    shown = command("verify", "llama_decode", *params, "-t", "torch", "--repro", "repro", status=1)
    assert (
        "cause: the values match a run with scale 0.5 instead of 0.25" in shown
        and "graphc verify spec.yaml --target torch" in shown
    )
    graph = rerun(command, tmp_path, 1)
    assert [node.name for node in graph.nodes] == ["layers.0.attended"] and graph.dims == {"batch": 1, "max_blocks": 1}


@pytest.mark.slow
def test_a_fault_of_fusion_shrinks_to_the_fused_nodes(command, tmp_path, sabotage, monkeypatch):
    sabotage("F.linear(", "2 * F.linear(")
    shown = command("verify", "mlp", "-p", "batch=8", "-t", "torch", "--repro", "repro", status=1)
    assert "Only the optimised build fails" in shown
    assert [node.op.name for node in rerun(command, tmp_path, 1).nodes] == ["matmul", "add"]
    monkeypatch.undo()
    rerun(command, tmp_path, 0)


def test_a_dump_shrinks_to_its_first_bad_node(command, tmp_path):
    command("run", "lenet5", "-t", "golden", "--dump", "-o", "dump.safetensors")
    assert "no repro" in command("verify", "lenet5", "--against", "dump.safetensors", "--repro", "repro")
    dump = load_file(tmp_path / "dump.safetensors")
    save_file(dump | {"conv2": dump["conv2"] * 2}, tmp_path / "wrong.safetensors")
    command("verify", "lenet5", "--against", "wrong.safetensors", "--repro", "repro", status=1)
    assert [node.name for node in rerun(command, tmp_path, 1).nodes] == ["conv2"]


@pytest.mark.parametrize("free", [True, False])
def test_every_op_is_written_back_with_its_meaning(tmp_path, free):
    for name, source in list(CASES.items())[free::2]:
        graph = graphc.load(source, dtype="float16")
        (tmp_path / "m.yaml").write_text(as_yaml(as_spec(graph, graph.dims, free=free)))
        again = graphc.load(tmp_path / "m.yaml")
        expected, actual = golden(graph), golden(again)
        for result in graph.results():
            torch.testing.assert_close(actual[result], expected[result], rtol=0, atol=0, equal_nan=True, msg=name)


@pytest.mark.slow
def test_a_wrong_gradient_shrinks_to_its_node(command, tmp_path, sabotage):
    sabotage("relu(fc1)", "relu(2 * fc1 - fc1.detach())")
    command("verify", "mlp", "-p", "batch=4", "-t", "torch", "--grad", "--repro", "repro", status=1)
    assert [node.name for node in rerun(command, tmp_path, 1).nodes] == ["activated"]


def test_an_artifact_in_the_folder_is_left_whole(command, tmp_path):
    graphc.build("lenet5", "torch", tmp_path / "out", sample=True)
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    save_file({"logits": torch.zeros(1, 10)}, tmp_path / "wrong.safetensors")
    assert "choose another folder" in command(
        "verify", "lenet5", "--against", "wrong.safetensors", "--repro", "out", status=2
    )
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before
