"""PyTorch dumps, as `graphc.record` writes them and as a crash or a copy leaves them."""

import json
import shutil

import pytest
import torch
from support import spec
from torch import nn

import graphc
from graphc import GraphcError
from graphc.runtimes.files.dumps import read_dump

X = torch.linspace(-2, 2, 48).reshape(2, 3, 8)
OUTPUT = "Module.0.Linear.forward.0.output.0.pt"
NODES = [{"op": "linear", "in": ["x", "w"], "out": "h"}, {"op": "relu", "in": "h", "out": "y"}]
WEIGHTS = {"w": {"shape": [12, 8], "from": "0.weight"}}
SPEC = spec(NODES, dtype="float32", dims={"n": 2}, inputs={"x": ["n", 8]}, weights=WEIGHTS)


def recorded(folder, activation=None, x=X, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 12, bias=False), activation or nn.ReLU(inplace=True))
    with graphc.record(model, folder, **options):
        model(x)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    return model


@pytest.fixture
def rank(tmp_path):
    recorded(tmp_path)
    return tmp_path / "step0/rank0"


def edit(rank, change):
    index = json.loads((rank / "dump.json").read_text())
    change(index["data"]["Module.0.Linear.forward.0"]["output"][0])
    (rank / "dump.json").write_text(json.dumps(index))


def test_a_recording_has_each_call_before_the_next_overwrites_it(tmp_path):
    model, dump = recorded(tmp_path), read_dump(tmp_path)
    assert [(e.module, e.role, e.port, e.depth) for e in dump.entries.values()] == [
        ("0", "input", "input", 1),
        ("0", "weight", "weight", 1),
        ("0", "output", None, 1),
        ("1", "input", "input", 1),
        ("1", "output", None, 1),
        ("", "input", "input", 0),
        ("", "output", None, 0),
    ]
    assert all(torch.equal(list(dump.tensors.values())[place], model[0](X)) for place in (2, 3))


def test_a_spec_is_verified_against_a_recording_alone(tmp_path):
    recorded(tmp_path / "right"), recorded(tmp_path / "wrong", nn.SiLU()), recorded(tmp_path / "bare", weights=False)
    assert graphc.verify(SPEC, against=tmp_path / "right").passed
    assert graphc.verify(SPEC, against=tmp_path / "wrong").results[0].first_bad_node == "y"
    assert graphc.verify(SPEC | {"weights": {"w": [12, 8]}}, against=tmp_path / "right").passed
    assert all(entry.role != "weight" for entry in read_dump(tmp_path / "bare").entries.values())


def test_a_recording_outlasts_a_crash_and_an_empty_one_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="shapes"):
        recorded(tmp_path, nn.Linear(5, 5))
    assert any(key.endswith(OUTPUT) for key in read_dump(tmp_path).tensors)
    with pytest.raises(GraphcError, match="nothing was recorded"), graphc.record(nn.ReLU(), tmp_path):
        pass


def test_a_name_with_a_slash_stays_in_the_folder(tmp_path):
    with graphc.record(model := nn.Identity(), tmp_path):
        model({"/../../x": X})
    assert [torch.equal(tensor, X) for tensor in read_dump(tmp_path).tensors.values()] == [True, True]


def test_the_first_step_is_read_unless_another_is_given(tmp_path):
    for step in range(2):
        recorded(tmp_path / "d", x=X + step)
    shutil.move(tmp_path / "d/step0", tmp_path / "d/step2"), shutil.move(tmp_path / "d/step1", tmp_path / "d/step10")
    shutil.copytree(tmp_path / "d/step10/rank0", tmp_path / "d/step10/rank1")

    def taken(path):
        dump = read_dump(tmp_path / path)
        return int(next(iter(dump.tensors.values())).mean().round()), dump.ranks

    assert taken(".") == taken("d") == (0, 1) and taken("d/step10") == (1, 2)
    assert {taken(f"d/step10/rank1/{name}") for name in ("", "dump.json", "dump_tensor_data")} == {(1, 1)}
    assert "step2, step10, and step2 was read" in read_dump(tmp_path / "d").notes[0]


def test_an_index_that_is_cut_short_gives_its_whole_calls(rank):
    text = (rank / "dump.json").read_text()
    (rank / "dump.json").write_text(text[: text.index("Module.1.ReLU.forward.0.output")])
    (rank / "construct.json").write_text("{")
    dump = read_dump(rank)
    assert len(dump.entries) == 3 and "cut short" in dump.notes[0]


def test_missing_files_are_named(rank):
    (rank / "dump_tensor_data" / OUTPUT).unlink()
    assert OUTPUT in read_dump(rank).notes[0]
    shutil.rmtree(rank / "dump_tensor_data")
    with pytest.raises(GraphcError, match="copy that folder too"):
        read_dump(rank)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("[]", "not a dump.json of msprobe"),
        ('{"data": {}}', "debugger.stop"),
        ('{"data": {"a": 1,,\n}', "dump.json:1:18"),
        ('{"framework": "mindspore", "data": {}}', "mindspore"),
    ],
)
def test_a_bad_index_is_refused(rank, text, message):
    (rank / "dump.json").write_text(text)
    with pytest.raises(GraphcError, match=message):
        read_dump(rank)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"data_name": "../dump.json"}, "not a file name inside"),
        ({"shape": "2x3"}, "list of sizes"),
        ({"shape": [1]}, "says"),
    ],
)
def test_a_bad_record_is_refused(rank, record, message):
    edit(rank, lambda found: found.update(record))
    with pytest.raises(GraphcError, match=message):
        dict(read_dump(rank).tensors)


def test_a_file_is_read_late_safely_and_only_inside_the_dump(rank, tmp_path):
    path, key = rank / "dump_tensor_data" / OUTPUT, f"dump_tensor_data/{OUTPUT}"
    path.rename(tmp_path / "outside.pt"), path.symlink_to(tmp_path / "outside.pt")
    tensors = read_dump(rank).tensors
    with pytest.raises(GraphcError, match="outside the dump"):
        tensors[key]
    path.unlink(), torch.save(nn.ReLU(), path)
    with pytest.raises(GraphcError, match="more than plain tensors"):
        tensors[key]
