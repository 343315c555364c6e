"""What a build writes, what it leaves alone, and that it runs without graphc."""

import ast
import errno
import itertools
import json
import os
import subprocess
import sys
import zipfile

import pytest
from generated.fixtures import FIXTURES
from support import SMALL, spec

import graphc
from graphc.compiler.artifact import staged, write_files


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


def kept(folder):
    return {name: content for name, content in contents(folder).items() if ".kept-" in name}


def test_a_rebuild_keeps_each_changed_file_and_says_where(tmp_path, caplog):
    out, fresh = graphc.build("mlp", "torch", tmp_path / "out", sample=True), tmp_path / "fresh"
    noted = json.dumps({**json.loads((out / "manifest.json").read_text()), "note": "mine"}).encode()
    same_size = (out / "weights.safetensors").read_bytes()[:-4] + b"mine"
    write_files(out, {"model.py": "first", "weights.safetensors": same_size, "manifest.json": noted})
    graphc.build("mlp", "torch", out)
    mine = {"model.kept-1.py": b"first", "weights.kept-1.safetensors": same_size, "manifest.kept-1.json": noted}
    assert contents(out) == contents(graphc.build("mlp", "torch", fresh)) | mine
    assert len(caplog.messages) == 3
    assert f"{out / 'model.py'} changed after the last build, so it is kept as {out}/model.kept-1.py" in caplog.messages

    (out / "model.py").write_text("second")
    for _ in range(2):
        assert kept(graphc.build("lenet5", "torch", out, sample=True)) == mine | {"model.kept-2.py": b"second"}
    assert len(caplog.messages) == 4


def test_the_users_weights_outlive_a_build_that_reads_them_and_one_that_does_not(tmp_path):
    trained = graphc.build("mlp", "torch", tmp_path / "other", sample=True, seed=1) / "weights.safetensors"
    out = graphc.build("mlp", "torch", tmp_path / "out", sample=True)
    (out / "weights.safetensors").write_bytes(trained.read_bytes())
    graphc.build("mlp", "torch", out, weights=out / "weights.safetensors")
    assert kept(graphc.build("mlp", "torch", out)) == {"weights.kept-1.safetensors": trained.read_bytes()}


def test_a_link_in_the_place_of_a_file_is_kept(tmp_path):
    out = graphc.build("mlp", "torch", tmp_path / "out")
    (out / "model.py").rename(tmp_path / "mine.py")
    (out / "model.py").symlink_to("../mine.py")
    graphc.build("lenet5", "torch", out)
    assert (out / "model.kept-1.py").resolve() == tmp_path / "mine.py" and not (out / "model.py").is_symlink()


def test_a_changed_file_of_a_subfolder_is_kept_outside_it(tmp_path):
    for _ in range(2):
        with staged(tmp_path) as stage:
            write_files(stage, {"lib/ops/a.py": "a", "lib/b.py": "b", "manifest.json": '{"graphc_version": "1"}'})
        assert sorted(contents(tmp_path / "lib")) == ["b.py", "ops/a.py"]
        (tmp_path / "lib/ops/a.py").write_text("mine")
    assert kept(tmp_path) == {"lib.kept-1/ops/a.py": b"mine"}


def test_of_a_folder_of_the_first_release_all_that_differs_from_the_new_build_is_kept(tmp_path, caplog):
    with zipfile.ZipFile(FIXTURES / "artifacts_1" / "torch.zip") as stored:
        stored.extractall(tmp_path)
    write_files(tmp_path, {"model.py": "mine", "weights.safetensors": "trained"})
    before = contents(tmp_path)
    after = contents(graphc.build(FIXTURES / "artifacts_1" / "model.yaml", "torch", tmp_path))
    assert (after["model.kept-1.py"], after["weights.kept-1.safetensors"]) == (b"mine", b"trained")
    assert all(content in after.values() for name, content in before.items() if name != "manifest.json")
    assert all(content != after.get(name.replace(".kept-1", "")) for name, content in kept(tmp_path).items())
    assert "model.py may have changed" in caplog.text


def test_a_rebuild_that_fails_at_any_move_leaves_a_changed_file_in_its_place(tmp_path, monkeypatch):
    (graphc.build("mlp", "torch", tmp_path) / "model.py").write_text("mine")
    before, replace = contents(tmp_path), os.replace

    def failing(*moved):
        if next(count) == last:
            raise OSError(errno.ENOSPC, "No space left")
        replace(*moved)

    monkeypatch.setattr(os, "replace", failing)
    for last in range(9):  # noqa: B007
        count = itertools.count()
        with pytest.raises(graphc.GraphcError, match="No space left"):
            graphc.build("mlp", "torch", tmp_path)
        assert contents(tmp_path) == before


def test_the_command_builds_every_target_that_it_is_given(tmp_path, command):
    def manifests(folder):
        return {path.parent.name: json.loads(path.read_text())["target"] for path in folder.glob("*/manifest.json")}

    small = ["build", "mlp", "--dtype", "float16", "-p", "hidden=4", "-t", "torch"]
    assert command(*small, "-t", "atb", "-t", "torch").count("Built mlp") == 2
    assert manifests(tmp_path / "build" / "mlp") == {"torch": "torch", "atb": "atb"}
    command(*small, "-t", "onnx", "--opset", "23", "-o", "out")
    assert manifests(tmp_path / "out") == {"torch": "torch", "onnx": "onnx"}
    assert "did you mean 'atb'" in command(*small, "-t", "atbb", "-o", "none", status=2)
    assert not (tmp_path / "none").exists()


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
