"""What a build writes, what it leaves alone, and that it runs without graphc."""

import ast
import json
import os
import subprocess
import sys

import pytest
from support import SMALL, spec

import graphc


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("target", ["torch", "atb"])
def test_the_same_spec_gives_the_same_bytes_in_any_process(tmp_path, target):
    for seed in "12":
        command = [sys.executable, "-m", "graphc", "build", "llama_decode", "-t", target, "-o", tmp_path / seed]
        subprocess.run(command, env={**os.environ, "PYTHONHASHSEED": seed}, check=True, capture_output=True)
    assert contents(tmp_path / "1") == contents(tmp_path / "2")
    for path in (tmp_path / "1").glob("*.py"):
        ast.parse(path.read_text(), feature_version=(3, 10))


def test_the_manifest_has_a_version_the_signature_and_the_specs_hash(tmp_path):
    def manifest(**params):
        return json.loads((graphc.build(graphc.load("mlp", params), "torch", tmp_path) / "manifest.json").read_text())

    first = manifest()
    assert (first["format"], first["graphc_version"]) == (1, graphc.__version__)
    assert first["inputs"] == {"x": {"dtype": "float32", "shape": ["batch", 128]}}
    assert first["spec_hash"] != manifest(hidden=16)["spec_hash"]


def test_a_rebuild_replaces_only_its_own_files(tmp_path):
    graphc.build("mlp", "torch", tmp_path, sample=True)
    (tmp_path / "notes.txt").write_text("mine")
    graphc.build("lenet5", "torch", tmp_path)
    assert set(contents(tmp_path)) == {"manifest.json", "manifest.py", "model.py", "run.py", "notes.txt"}


def test_a_rebuild_keeps_the_weights_that_it_reads(tmp_path):
    before = contents(graphc.build("mlp", "torch", tmp_path, sample=True, seed=3))["weights.safetensors"]
    after = contents(graphc.build("mlp", "torch", tmp_path, weights=tmp_path / "weights.safetensors"))
    assert after["weights.safetensors"] == before


def test_a_failed_build_leaves_the_previous_one_whole(tmp_path):
    before = contents(graphc.build("mlp", "torch", tmp_path, sample=True))
    with pytest.raises(graphc.GraphcError, match="missing"):
        graphc.build("lenet5", "torch", tmp_path, weights={"fc1.bias": [0]})
    assert contents(tmp_path) == before


def test_a_file_that_graphc_did_not_write_is_not_overwritten(tmp_path):
    (tmp_path / "model.py").write_text("mine")
    with pytest.raises(graphc.GraphcError, match=r"model\.py, which graphc did not write"):
        graphc.build("mlp", "torch", tmp_path)
    assert contents(tmp_path) == {"model.py": b"mine"}


WITHOUT_GRAPHC = """
import runpy, sys
{prepare}
sys.modules.update(dict.fromkeys(("graphc", "pydantic", "ruamel", "typer")))
sys.path.insert(0, ".")
sys.argv = ["run.py", "inputs.safetensors", "outputs.npz"]
{run}
"""
ON = {
    "torch": {"prepare": "", "run": "runpy.run_path('run.py', run_name='__main__')"},
    "atb": {
        "prepare": "from graphc.runtimes.atb_sim import run_script",
        "run": "sys.exit(run_script(__import__('pathlib').Path('run.py'), sys.argv[1:]))",
    },
}


@pytest.mark.parametrize("target", ON)
def test_an_artifact_runs_without_graphc_and_its_result_is_judged(tmp_path, target):
    graph = graphc.load("llama_prefill", SMALL["llama_prefill"])
    graphc.build(graph, target, tmp_path, sample=True, seed=4, expose=["layers.1.*"])
    subprocess.run([sys.executable, "-c", WITHOUT_GRAPHC.format(**ON[target])], cwd=tmp_path, check=True)
    files = {name: tmp_path / f"{name}.safetensors" for name in ("weights", "inputs")}
    assert graphc.verify(graph, against=tmp_path / "outputs.npz", **files).passed
    assert not graphc.verify(graph, against=tmp_path / "outputs.npz").passed


@pytest.mark.parametrize("target", ["torch", "atb"])
def test_awkward_names_stay_names(verify_on, target):
    names = [
        "class",
        "torch",
        "self",
        "a.b",
        "a_b",
        "a-b",
        "权重",
        '"); raise SystemExit #',
        "{0}",
        "forward",
        "1",
        "\\",
    ]
    weights = [f"{name}.w" if index % 2 else f"w{name}" for index, name in enumerate(names)] + ["training", "to"]
    outs = [*names[1:], "len", "sizes", "inputs"]
    nodes = [{"op": "add", "in": [x, w], "out": y} for x, w, y in zip([names[0], *outs], weights, outs, strict=False)]
    model = spec(nodes, outs[-9:], dtype="float16", dims={"print": 2}, inputs={names[0]: ["print"]})
    graph = graphc.load({**model, "name": '"""\\', "weights": {name: [1] for name in weights}})
    assert verify_on(target, graph).passed
