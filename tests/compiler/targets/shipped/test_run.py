"""`run.py`, which is the same in every artifact and learns the rest from the manifest."""

import json
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
from support.shipped import import_shipped, manifest_with

from graphc.compiler.artifact import write_files
from graphc.compiler.manifest import SignatureError
from graphc.compiler.targets import NAMES, get_target
from graphc.compiler.targets.codegen.files import entry_point

run = import_shipped("", "run")


@pytest.fixture(params=[run.Numpy, run.Torch])
def library(request):
    return request.param()


def conformed(library, values, dtype, kind="input"):
    given = {"x": library.from_numpy(np.array(values))}
    return run.conform(library, given, {"x": {"dtype": dtype, "shape": [2]}}, kind)["x"]


def test_a_float_is_rounded_to_its_declared_dtype(library):
    result = conformed(library, [1 + 2**-10, 3.0], "bfloat16")
    assert str(result.dtype).endswith("bfloat16") and library.to_numpy(result).tolist() == [1, 3]


@pytest.mark.parametrize(("values", "dtype"), [([1e6, 0], "float16"), ([0.5, 0], "int32"), ([300, 0], "int8")])
def test_any_other_change_of_value_is_refused(library, values, dtype):
    with pytest.raises(SignatureError, match=f"input 'x' has values that {dtype} cannot hold"):
        conformed(library, values, dtype)


def test_every_missing_or_misshapen_weight_is_named(library):
    entry = {"dtype": "float32", "shape": [2]}
    given = {"bias_": library.zeros(entry), "w": library.zeros({**entry, "shape": [3]})}
    with pytest.raises(SignatureError) as error:
        run.conform(library, given, {"bias": entry, "w": entry}, "weight")
    assert str(error.value).split("\n  ") == [
        "missing weight: bias; did you mean 'bias_'?",
        "weight 'w' has shape [3], but is declared [2]",
    ]


@pytest.mark.parametrize("name", ["out.npz", "out.safetensors"])
def test_what_is_written_is_read_back(library, tmp_path, name):
    array = np.arange(6, dtype="int32").reshape(2, 3)
    assert run.finish(library, tmp_path / name, {"file": library.from_numpy(array).T}, {}) == 0
    assert run.read(library, tmp_path / name)["file"].tolist() == array.T.tolist()
    assert [path.name for path in tmp_path.iterdir()] == [name]
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    with pytest.raises(SignatureError, match="may be damaged or cut short"):
        run.read(library, tmp_path / name)
    with pytest.raises(SignatureError, match="reads only the"):
        run.read(library, (tmp_path / name).rename(tmp_path / "in.json"))


def test_a_file_is_marked_with_its_ranks_and_with_the_simulator_only_on_atb(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(__version__="2.1"))
    assert run.marks_of(manifest_with(target="atb")) == {}
    sys.modules["torch_npu"].__version__ += "+simulated"
    assert run.marks_of(manifest_with(target="torch")) == {}
    marks = run.marks_of(manifest_with(target="atb", ranks=2))
    run.write(run.Numpy(), tmp_path / "out.npz", {}, marks)
    with zipfile.ZipFile(tmp_path / "out.npz") as archive:
        assert json.loads(archive.comment) == {"graphc.ranks": "2", "graphc.device": "simulated"}


@pytest.mark.parametrize("target", NAMES)
def test_the_default_device_is_the_first_of_the_target(monkeypatch, target):
    monkeypatch.setattr(sys, "argv", ["run.py", "in.npz", "out.npz"])
    assert run.parse_arguments(manifest_with(target=target)).device == get_target(target).devices[0]


@pytest.mark.parametrize(("ranks", "launcher"), [(1, "python run.py"), (4, "torchrun --nproc-per-node 4 run.py")])
def test_the_help_says_how_to_start_this_artifact(monkeypatch, capsys, ranks, launcher):
    monkeypatch.setattr(sys, "argv", ["run.py", "--help"])
    with pytest.raises(SystemExit):
        run.parse_arguments(manifest_with(ranks=ranks))
    said = capsys.readouterr().out
    assert launcher in said and ("--timeout" in said) == (ranks > 1)


MODEL = """
import sys

def load(weights, state, device):
    assert "torch" not in sys.modules
    state["total"] = state["total"] + 1
    return lambda inputs: {"y": inputs["x"] * 2}
"""


def test_an_artifact_on_numpy_runs_without_torch_and_needs_its_manifest(tmp_path):
    entry = {"dtype": "float32", "shape": [2]}
    manifest = manifest_with(target="onnx", settings={}, inputs={"x": entry}, state={"total": entry})
    write_files(tmp_path, {**entry_point(1), "model.py": MODEL})
    np.savez(tmp_path / "in.npz", x=[1, 2])
    command = [sys.executable, "run.py", "in.npz", "out.npz"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.startswith("error: ") and "manifest.json" in done.stderr
    (tmp_path / "manifest.json").write_text(json.dumps(manifest.data))
    subprocess.run(command, cwd=tmp_path, check=True)
    with np.load(tmp_path / "out.npz") as written:
        assert {name: array.tolist() for name, array in written.items()} == {"total": [1, 1], "y": [2, 4]}
