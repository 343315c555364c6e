"""Tensor files as people save them, and damaged ones, through every way in."""

import argparse
import datetime
import errno
import fractions
import io
import json
import os
import runpy
import subprocess
import sys
import tarfile
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import spec
from support.shipped import import_shipped

import graphc
from graphc import GraphcError
from graphc.runtimes.backends.torch import TorchRuntime
from graphc.runtimes.files import readers
from graphc.runtimes.files.lazy import Lazy
from graphc.runtimes.files.tensor_files import read_tensors, write_tensors
from graphc.runtimes.process.worker import Worker
from graphc.runtimes.tensors import conform

SPEC = spec(
    [
        {"op": "gather", "in": ["table", "ids"], "out": "rows"},
        {"op": "linear", "in": ["rows", "weight", "bias"], "out": "y"},
        {"op": "reshape", "in": "rows", "out": "heads", "shape": [3, 1, 4]},
        {"op": "attention", "in": ["heads", "heads", "heads", "lengths"], "out": "mixed"},
    ],
    outputs=["y", "mixed"],
    dtype="float32",
    inputs={"ids": {"shape": [3], "dtype": "int32"}, "lengths": {"shape": [2], "dtype": "int32"}},
    weights={"table": [5, 4], "weight": [2, 4], "bias": [2]},
)
GRAPH = graphc.load(SPEC)
WEIGHTS = {
    "table": torch.arange(20.0).reshape(5, 4),
    "weight": torch.tensor([[1.0, 0, 0, 0], [0, 2, 0, -1]]),
    "bias": torch.tensor([0.5, -0.5]),
}
INPUTS = {"ids": torch.tensor([4, 0, 1]), "lengths": torch.tensor([1, 2])}
Y = [[16.5, 14.5], [0.5, -1.5], [4.5, 2.5]]


def each(change, tensors=WEIGHTS):
    return {name: change(tensor) for name, tensor in tensors.items()}


def as_torch_can(array):
    return torch.from_numpy(array) if hasattr(torch, array.dtype.name) else array


def prefixed(prefix):
    return {prefix + name: tensor for name, tensor in WEIGHTS.items()}


def sharded(folder, index, suffix, save):
    folder.mkdir()
    for name, tensor in WEIGHTS.items():
        save({name: tensor}, folder / f"{name}{suffix}")
    (folder / index).write_text(json.dumps({"weight_map": {name: f"{name}{suffix}" for name in WEIGHTS}}))


def without_an_index(folder, suffix, save):
    folder.mkdir()
    for number, (name, tensor) in enumerate(WEIGHTS.items(), 1):
        save({name: tensor}, folder / f"model-{number:05}-of-00003{suffix}")
        (folder / f"._model-{number:05}-of-00003{suffix}").write_bytes(b"\0\5\x16\7")


TRAINING = {"epoch": 3, "optimizer": {"state": {0: {"step": torch.ones(())}}, "param_groups": []}}
SAVED = {
    "plain.safetensors": lambda path: save_file(WEIGHTS, path),
    "bfloat16.safetensors": lambda path: save_file(each(torch.Tensor.bfloat16), path),
    "bfloat16.pt": lambda path: torch.save(each(torch.Tensor.bfloat16), path),
    "fortran.npz": lambda path: np.savez(path, **each(lambda t: np.asfortranarray(t.numpy()))),
    "strided.pt": lambda path: torch.save(each(lambda t: t.t().contiguous().t()), path),
    "big-endian.npz": lambda path: np.savez_compressed(path, **each(lambda t: t.numpy().astype(">f8"))),
    "wrapped.ckpt": lambda path: torch.save({"epoch": 3, "state_dict": WEIGHTS}, path),
    "parallel.pth": lambda path: torch.save({"state_dict": prefixed("module.")}, path),
    "best.pth.tar": lambda path: torch.save({**TRAINING, "state_dict": prefixed("module.")}, path),
    "lightning.ckpt": lambda path: torch.save({"epoch": 3, "state_dict": prefixed("model.")}, path),
    "twice wrapped.pt": lambda path: torch.save({"model": {"state_dict": WEIGHTS}}, path),
    "own key.pt": lambda path: torch.save({**TRAINING, "net": WEIGHTS}, path),
    "compiled.safetensors": lambda path: save_file(prefixed("_orig_mod.module."), path),
    "old format.bin": lambda path: torch.save(WEIGHTS, path, _use_new_zipfile_serialization=False),
    "notepad.JSON": lambda path: path.write_text(json.dumps(each(torch.Tensor.tolist)), encoding="utf-16"),
    "shards": lambda path: sharded(path, "model.safetensors.index.json", ".safetensors", save_file),
    "pickled shards": lambda path: sharded(path, "pytorch_model.bin.index.json", ".bin", torch.save),
    "copied on a Mac": lambda path: without_an_index(path, ".safetensors", save_file),
    "pickled shards alone": lambda path: without_an_index(path, ".bin", torch.save),
}


def saved(folder, name):
    SAVED[name](folder / name)
    return folder / name


@pytest.fixture
def run_py(tmp_path, monkeypatch, capsys):
    """Runs an artifact's entry point in this process, and gives what it printed."""

    def run(*arguments, status, runs=False, target="torch", graph=GRAPH):
        folder = graphc.build(graph, target, tmp_path / "artifact", weights=WEIGHTS)
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setattr(sys, "argv", ["run.py", *arguments])
        try:
            assert runpy.run_path(str(folder / "run.py"))["main"]() == status
            assert ("model" in sys.modules) == runs
        finally:
            for name in {path.stem for path in folder.glob("*.py")} & sys.modules.keys():
                del sys.modules[name]
        return capsys.readouterr().err

    return run


@pytest.fixture(params=["run", "verify", "compile", "run.py"])
def refusal(request, command, run_py, tmp_path, monkeypatch):
    """The message with which one way in refuses the files, without any backend seeing them."""
    (tmp_path / "m.json").write_text(json.dumps(SPEC))
    monkeypatch.setattr(Worker, "__init__", lambda *_: pytest.fail("a worker was started"))
    monkeypatch.setattr(TorchRuntime, "load", lambda *_: lambda _: pytest.fail("the model was called"))

    def refusal(weights, inputs):
        if request.param == "run.py":
            return run_py(inputs, "out.npz", "--weights", weights, status=2)
        if request.param == "compile":
            with pytest.raises(GraphcError) as error:
                graphc.compile(GRAPH, "torch", tmp_path / weights)(read_tensors(tmp_path / inputs))
            return str(error.value)
        output = ["-o", "out.npz"] * (request.param == "run")
        return command(
            request.param, "m.json", "-t", "torch", "--weights", weights, "--inputs", inputs, *output, status=2
        )

    write_tensors(tmp_path / "w.npz", WEIGHTS)
    write_tensors(tmp_path / "x.npz", INPUTS)
    return refusal


@pytest.mark.parametrize("name", SAVED)
def test_weights_as_people_save_them_give_the_same_values(tmp_path, name):
    assert graphc.compile(GRAPH, "torch", saved(tmp_path, name))(INPUTS)["y"].tolist() == Y


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("weights", [{"model": WEIGHTS}, {"net": WEIGHTS}, WEIGHTS], ids=["usual key", "own", "flat"])
def test_the_settings_of_a_training_run_are_passed_over(tmp_path, weights, zipped):
    settings = {
        "args": argparse.Namespace(lr=0.1, data=tmp_path, sizes=types.SimpleNamespace(layers=[1, 2])),
        "more": argparse.Namespace(version=torch.__version__, epochs=range(3), frozen=frozenset("a")),
        "best": np.float64(0.9),
        "run": {
            "started": datetime.datetime.now(datetime.timezone.utc),
            "random": np.random.RandomState(0).get_state(),
        },
    }
    torch.save({**weights, **settings}, path := tmp_path / "last.pth", _use_new_zipfile_serialization=zipped)
    if torch.__version__ < "2.6":
        with pytest.raises(GraphcError, match=r"argparse\.Namespace.*use torch 2\.6"):
            read_tensors(path)
        return
    allowed = set(torch.serialization.get_safe_globals())
    assert graphc.compile(GRAPH, "torch", path)(INPUTS)["y"].tolist() == Y
    assert "args" not in read_tensors(path) and set(torch.serialization.get_safe_globals()) == allowed


def test_code_inside_the_settings_is_still_refused(tmp_path):
    torch.save({"model": WEIGHTS, "args": argparse.Namespace(x=Touch(tmp_path / "touched"))}, tmp_path / "w.pt")
    with pytest.raises(GraphcError, match="more than plain tensors"):
        read_tensors(tmp_path / "w.pt")
    assert not (tmp_path / "touched").exists()


def test_the_prefix_of_a_base_model_never_makes_one_weight_stand_for_another():
    nodes = [{"op": "sub", "in": ["model.w", "w"], "out": "z"}, {"op": "add", "in": ["z", "x"], "out": "y"}]
    graph = graphc.load(spec(nodes, inputs={"x": [1]}, weights={"model.w": [1], "w": [1]}))
    for given, missing in (("w", "model.w"), ("model.w", "w")):
        with pytest.raises(GraphcError, match=f"'{missing}' is missing"):
            graphc.compile(graph, "torch", {given: torch.ones(1)})


FLOAT8 = [kind for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu") if hasattr(torch, f"float8_{kind}")]


@pytest.mark.parametrize("kind", FLOAT8)
def test_float8_is_read(tmp_path, kind):
    run = import_shipped("", "run")
    values = torch.tensor([[0.25, 1], [4, 64]])
    save_file({"w": values.to(getattr(torch, f"float8_{kind}")), "b": values}, path := tmp_path / "w.safetensors")
    assert torch.equal(conform(read_tensors(path)["w"], torch.float16, "w"), values.half())
    entries = dict.fromkeys("wb", {"dtype": "float16", "shape": [2, 2]})  # noqa: RUF024
    for library in (run.Torch(), run.Numpy()):
        found = run.conform(library, run.read(library, path), entries, "weight")
        assert found["w"].tolist() == found["b"].tolist() == values.tolist()


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.float8_e4m3fn, "weight_scale_inv"), (torch.int8, "weight_scale"), (torch.int8, "deq_scale")],
)
def test_a_quantised_weight_is_not_used_without_its_scale(tmp_path, refusal, dtype, scale):
    quantised = {"weight": WEIGHTS["weight"].to(dtype), scale: torch.ones(1)}
    save_file(WEIGHTS | quantised, tmp_path / "w.safetensors")
    assert "'weight' is quantised" in refusal("w.safetensors", "x.npz")


def test_a_dtype_that_cannot_be_read_is_not_called_damage(tmp_path):
    header = json.dumps({"x": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}).encode()
    (path := tmp_path / "x.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(3))
    with pytest.raises(GraphcError, match=r"stores 'x' as F6_E2M3, which graphc cannot read$"):
        read_tensors(path)["x"]


def test_a_checkpoint_that_is_already_loaded_is_unwrapped_as_its_file_is():
    assert graphc.compile(GRAPH, "torch", {**TRAINING, "state_dict": prefixed("module.")})(INPUTS)["y"].tolist() == Y
    endless = {}
    endless["model"] = endless
    for weights, complaint in [
        ({"student": WEIGHTS, "teacher": WEIGHTS}, r"several state dicts \(student, teacher\)"),
        (dict(enumerate(WEIGHTS.values())), "'table' is missing"),
        (endless, "'table' is missing"),
        ({**WEIGHTS, "bias": list(torch.ones(2, requires_grad=True))}, "'bias' is not an array"),
        ("", "is empty"),
    ]:
        with pytest.raises(GraphcError, match=complaint):
            graphc.compile(GRAPH, "torch", weights)


def test_a_dump_with_prefixed_weights_is_judged_on_them():
    dump = {**graphc.compile(GRAPH, "torch", WEIGHTS)(INPUTS), **INPUTS, **prefixed("module.")}
    report = graphc.verify(GRAPH, against=dump)
    assert report.passed and report.results[0].unmatched == []


@pytest.mark.parametrize("target", ["torch", "onnx"])
def test_an_artifact_takes_fortran_ordered_big_endian_and_int64_arrays(tmp_path, run_py, target):
    np.savez(tmp_path / "w.npz", **each(lambda t: np.asfortranarray(t.numpy().astype(">f4"))))
    np.savez(tmp_path / "x.npz", **each(lambda t: t.numpy().astype(">i8"), INPUTS))
    run_py("x.npz", "out.safetensors", "--weights", "w.npz", status=0, runs=True, target=target)
    assert load_file(tmp_path / "out.safetensors")["y"].tolist() == Y


@pytest.mark.parametrize(
    ("given", "dtype", "complaint"),
    [
        (torch.tensor([2**31]), torch.int32, "2147483648, which does not fit int32"),
        (torch.tensor([255], dtype=torch.uint8), torch.int8, "255, which does not fit int8"),
        (as_torch_can(np.array([2**63], np.uint64)), torch.int64, "does not fit int64"),
        ([1.5], torch.int32, "1.5, which does not fit"),
        (torch.tensor([1e30]).bfloat16(), torch.float16, "overflows float16"),
        (torch.eye(2).to_sparse(), torch.float32, "sparse"),
        (np.zeros(2, "V2"), torch.float32, "bfloat16"),
        ([[1, 2], [3, "N/A"]], torch.float32, r"at \[1, 1\] it holds the text 'N/A'"),
        ([1.5, None], torch.float32, r"at \[1\] it holds None"),
        ([[1], [1, 2]], torch.float32, "not an array of numbers"),
    ],
)
def test_values_that_the_dtype_would_change_are_refused(given, dtype, complaint):
    with pytest.raises(GraphcError, match=complaint):
        conform(given, dtype, "'x'")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"ids": [4, 5, 1]}, "holds 5, and must be from -5 to 4"),
        ({"ids": [4, 2**32, 1]}, "int32"),
        ({"lengths": [1, 1]}, "adds up to 2, but there are 3 tokens"),
    ],
)
def test_bad_indices_and_lengths_reach_no_backend(tmp_path, refusal, change, complaint):
    write_tensors(tmp_path / "x.npz", INPUTS | each(torch.tensor, change))
    assert complaint in refusal("w.npz", "x.npz")


def test_every_weight_that_does_not_fit_is_listed_with_near_names(tmp_path, refusal):
    write_tensors(tmp_path / "w.npz", {"tabel": WEIGHTS["table"], "weight": WEIGHTS["weight"].T})
    table, weight, bias = refusal("w.npz", "x.npz").strip().splitlines()[-3:]
    assert "missing" in table and "did you mean 'tabel'" in table
    assert "[2, 4]" in weight and "[4, 2]" in weight
    assert "missing" in bias and "bias" in bias and "did you mean" not in bias


def test_of_many_missing_weights_each_is_named_and_no_other_layers_is_suggested():
    graph = graphc.load("llama_prefill", {"depth": 6})
    with pytest.raises(GraphcError) as error:
        graphc.compile(graph, "torch", {"model.layers.0.input_layernorm.weight": torch.ones(576)})
    assert all(name in str(error.value) for name in graph.weights.keys() - {"layers.0.input_norm"})
    assert "did you mean" not in str(error.value)


@pytest.mark.parametrize("name", ["w.npz", "w.safetensors"])
def test_a_file_cut_short_reaches_no_backend(tmp_path, refusal, name):
    write_tensors(path := tmp_path / name, WEIGHTS)
    path.write_bytes(path.read_bytes()[:-5])
    assert f"{name}, which may be damaged or cut short" in refusal(name, "x.npz")


@pytest.mark.parametrize("name", [name for name in SAVED if "." in name])
def test_a_file_cut_anywhere_is_refused_by_name(tmp_path, name):
    whole = (path := saved(tmp_path, name)).read_bytes()
    for length in {0, 1, 7, 9, len(whole) - 1, *range(2, len(whole), len(whole) // 12)}:
        path.write_bytes(whole[:length])
        with pytest.raises(GraphcError, match=name):
            dict(read_tensors(path))


def test_damage_within_a_large_archive_is_found_when_the_array_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "_NPZ_READ_AT_ONCE", 0)
    write_tensors(path := tmp_path / "w.npz", WEIGHTS)
    path.write_bytes(path.read_bytes().replace(WEIGHTS["bias"].numpy().tobytes(), bytes(8)))
    tensors = read_tensors(path)
    assert tensors["table"].tolist() == WEIGHTS["table"].tolist()
    with pytest.raises(GraphcError, match="damaged"):
        tensors["bias"]


@pytest.mark.parametrize(
    "entry", [{"shape": [3]}, {"shape": [-1, -2]}, {"data_offsets": [8, 16]}, {"data_offsets": None}, {"dtype": "F3"}]
)
def test_a_safetensors_header_that_does_not_describe_its_data_is_refused(tmp_path, entry):
    header = json.dumps({"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8], **entry}}).encode()
    (path := tmp_path / "x.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(GraphcError, match=r"x\.safetensors"):
        dict(read_tensors(path))


def test_a_mapped_tensor_is_the_librarys_and_keeps_no_file_open(tmp_path):
    large = {f"t{i}": torch.rand(20_001 + i) for i in range(3)} | {
        "odd": torch.ones(3).bool(),
        "none": torch.ones(0, 2),
    }
    save_file(large, path := tmp_path / "t.safetensors")
    before, tensors = len(os.listdir("/dev/fd")), read_tensors(path)
    held = dict(tensors)
    assert all(torch.equal(held[name], large[name]) for name in large) and len(os.listdir("/dev/fd")) <= before
    held["t1"].zero_()
    assert torch.equal(tensors["t1"], large["t1"])
    write_tensors(path, {"t1": torch.arange(3)})
    assert tensors["t1"].tolist() == [0, 1, 2] and torch.equal(held["t0"], large["t0"])


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("w.safetensors", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("w.bin", "<!DOCTYPE html>", "a web page"),
        ("w.pt", "", "w.pt is empty"),
        ("x.json", '{"ids": [1], "ids": [2]}', "gives 'ids' more than once"),
        ("x.json", '{"ids": [1,\n2,]}', r"x.json:2:[23]: this is not valid JSON"),
    ],
)
def test_a_file_that_is_something_else_says_what(tmp_path, name, text, complaint):
    (tmp_path / name).write_text(text)
    with pytest.raises(GraphcError, match=complaint):
        read_tensors(tmp_path / name)


@pytest.mark.parametrize("saved_as", ["plain.safetensors", "fortran.npz", "strided.pt"])
def test_a_file_under_another_formats_name_is_told_apart_from_a_damaged_one(tmp_path, saved_as):
    path = saved(tmp_path, saved_as)
    for suffix in {".safetensors", ".npz", ".pt"} - {real := path.suffix}:
        path = path.rename(path.with_suffix(suffix))
        with pytest.raises(GraphcError, match=f"is a {real} file with the wrong extension"):
            read_tensors(path)


@pytest.mark.filterwarnings("error")
def test_a_refused_pickle_says_what_was_in_the_way(tmp_path):
    torch.save({"rate": fractions.Fraction(1, 3), "state_dict": WEIGHTS}, path := tmp_path / "w.pt")
    with pytest.raises(GraphcError, match=r"such as fractions\.Fraction"):
        read_tensors(path)
    torch.save(each(torch.Tensor.numpy), path)
    with pytest.raises(GraphcError, match=r"numpy"):
        read_tensors(path)
    torch.save(WEIGHTS, path, pickle_protocol=4)
    with pytest.raises(GraphcError, match="has a pickle protocol"):
        read_tensors(path)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def save_as_tar(content, path):
    torch.save(content, inner := io.BytesIO(), _use_new_zipfile_serialization=False)
    with tarfile.open(path, "w") as archive:
        (entry := tarfile.TarInfo("storages")).size = inner.tell()
        archive.addfile(entry, io.BytesIO(inner.getvalue()))


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("w.pt", torch.save),
        ("w.bin", lambda content, path: torch.save(content, path, _use_new_zipfile_serialization=False)),
        ("w.pth", save_as_tar),
        ("w.npz", lambda content, path: np.savez(path, **content)),
    ],
)
def test_nothing_but_tensors_is_unpickled(tmp_path, run_py, name, save):
    save({"table": Touch(tmp_path / "touched")}, tmp_path / name)
    with pytest.raises(GraphcError, match=r"more than plain tensors|does not unpickle"):
        read_tensors(tmp_path / name)
    assert "cannot read" in run_py(name, "out.npz", status=2)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("shard", ["../w.npz", "..\\w.npz", "{outside}", "C:w.npz", "model.safetensors.index.json", 3])
def test_an_index_cannot_point_outside_its_folder(tmp_path, shard):
    write_tensors(tmp_path / "w.npz", WEIGHTS)
    index = saved(tmp_path, "shards") / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"table": str(tmp_path / "w.npz") if shard == "{outside}" else shard}}))
    with pytest.raises(GraphcError, match="not a tensor file inside its folder"):
        read_tensors(index.parent)


def test_an_index_decides_between_shards_which_may_be_links_and_must_all_be_there(tmp_path, caplog):
    folder = saved(tmp_path, "shards")
    save_file({"weight": WEIGHTS["weight"], "bias": torch.zeros(2)}, tmp_path / "blob")
    (folder / "weight.safetensors").unlink()
    (folder / "weight.safetensors").symlink_to(tmp_path / "blob")
    assert graphc.compile(GRAPH, "torch", folder)(INPUTS)["y"].tolist() == Y
    assert "hold bias: graphc follows the index" in caplog.text
    (tmp_path / "blob").unlink()
    (folder / "bias.safetensors").unlink()
    with pytest.raises(GraphcError, match=r"2 of the 3 shards .* bias\.safetensors, weight\.safetensors"):
        read_tensors(folder)


@pytest.mark.parametrize(
    ("name", "refused", "taken"),
    [
        ("../up", "t.npz", "t.safetensors"),
        ("/top", "t.npz", "t.safetensors"),
        ("__metadata__", "t.safetensors", "t.npz"),
    ],
)
def test_a_tensors_name_is_never_a_path_or_a_part_of_the_format(tmp_path, name, refused, taken):
    with pytest.raises(GraphcError, match="no tensor in it may be called"):
        write_tensors(tmp_path / refused, {name: torch.ones(1)})
    write_tensors(tmp_path / taken, {name: torch.ones(1)})
    assert list(read_tensors(tmp_path / taken)) == [name] and os.listdir(tmp_path) == [taken]


def test_an_artifact_writes_an_output_called_file(tmp_path, run_py):
    graph = graphc.load(spec([{"op": "neg", "in": "x", "out": "file"}], ["file"], inputs={"x": [1]}))
    write_tensors(tmp_path / "x.npz", {"x": torch.ones(1)})
    run_py("x.npz", "out.npz", status=0, runs=True, graph=graph)
    assert read_tensors(tmp_path / "out.npz")["file"].tolist() == [-1]


@pytest.mark.parametrize("name", ["t.npz", "t.safetensors"])
@pytest.mark.parametrize("stop", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_write_that_is_stopped_leaves_the_old_file(tmp_path, name, stop):
    def fail():
        raise stop

    write_tensors(path := tmp_path / name, WEIGHTS)
    old, layout = path.read_bytes(), dict.fromkeys("ab", (torch.float32, [9]))
    with pytest.raises(GraphcError if isinstance(stop, OSError) else KeyboardInterrupt):
        write_tensors(path, Lazy({"a": lambda: torch.ones(9), "b": fail}), layout)
    assert path.read_bytes() == old and os.listdir(tmp_path) == [name]


HALF_WRITTEN = """
import pathlib, sys
from graphc.compiler.atomic import whole_file
with whole_file(pathlib.Path(sys.argv[1])) as file:
    file.write(b"half")
    file.flush()
    print(flush=True)
    input()
"""


def test_a_write_removes_the_staging_file_of_a_killed_process_and_not_of_a_living_one(tmp_path):
    command, pipe = [sys.executable, "-c", HALF_WRITTEN, tmp_path / "theirs.npz"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as other:
        other.stdout.readline()
        write_tensors(tmp_path / "t.npz", WEIGHTS)
        assert len(os.listdir(tmp_path)) == 2
        other.kill()
    write_tensors(tmp_path / "t.npz", WEIGHTS)
    assert os.listdir(tmp_path) == ["t.npz"]


def test_a_write_removes_the_staging_file_of_a_killed_older_release(tmp_path):
    for name in (".graphc-0123456789ab.partial", "mine.partial"):
        (tmp_path / name).write_bytes(b"half")
    write_tensors(tmp_path / "t.npz", WEIGHTS)
    assert sorted(os.listdir(tmp_path)) == ["mine.partial", "t.npz"]


def test_a_written_file_keeps_its_link_and_its_permissions(tmp_path):
    write_tensors(real := tmp_path / "real.npz", WEIGHTS)
    real.chmod(0o600)
    (tmp_path / "link.npz").symlink_to(real)
    write_tensors(tmp_path / "link.npz", INPUTS)
    assert list(read_tensors(real)) == list(INPUTS) and real.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("way", ["--json", "--html", "--junit", "run", "run.py"])
def test_with_no_room_to_write_the_old_report_or_outputs_stay(tmp_path, command, run_py, monkeypatch, way):
    resource = pytest.importorskip("resource")
    (tmp_path / "m.json").write_text(json.dumps(SPEC))
    write_tensors(tmp_path / "x.npz", {**graphc.compile(GRAPH, "torch", WEIGHTS)(INPUTS), **INPUTS, **WEIGHTS})
    folder = graphc.build(GRAPH, "torch", tmp_path / "artifact", weights=WEIGHTS)
    monkeypatch.setattr(graphc, "build", lambda *_, **__: folder)
    (tmp_path / "out.npz").write_text("old")
    before, limits = set(os.listdir(tmp_path)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        if way == "run.py":
            said = run_py("x.npz", "out.npz", status=2, runs=True)
        elif way == "run":
            said = command("run", "m.json", "-t", "golden", "-o", "out.npz", status=2)
        else:
            said = command("verify", "m.json", "--against", "x.npz", way, "out.npz", status=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write out.npz" in said
    assert (tmp_path / "out.npz").read_text() == "old" and set(os.listdir(tmp_path)) == before
