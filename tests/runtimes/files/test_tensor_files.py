"""Reading and writing files of tensors."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from graphc import GraphcError
from graphc.runtimes.files.tensor_files import read_tensors, write_tensors
from graphc.runtimes.tensors import conform

TENSORS = {
    "layers.0.w": torch.arange(6.0).reshape(2, 3).T.bfloat16(),
    "ids": torch.tensor([2**40, -1]),
    "mask": torch.tensor([True, False, True]),
    "scalar": torch.tensor(1.5).half(),
}


def assert_holds_the_tensors(found):
    assert set(found) == set(TENSORS)
    for name, tensor in TENSORS.items():
        assert torch.equal(conform(found[name], tensor.dtype, name), tensor)


@pytest.mark.parametrize("name", ["t.safetensors", "t.npz"])
def test_what_is_written_reads_back(tmp_path, name):
    write_tensors(tmp_path / name, TENSORS)
    assert_holds_the_tensors(read_tensors(tmp_path / name))
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_the_safetensors_library_reads_what_is_written(tmp_path):
    write_tensors(tmp_path / "t.safetensors", TENSORS)
    assert_holds_the_tensors(load_file(tmp_path / "t.safetensors"))


def test_json_and_a_wrapped_state_dict(tmp_path):
    (tmp_path / "t.json").write_text(json.dumps({name: tensor.tolist() for name, tensor in TENSORS.items()}))
    torch.save({"epoch": 3, "state_dict": TENSORS}, tmp_path / "t.pth")
    assert_holds_the_tensors(read_tensors(tmp_path / "t.json"))
    assert_holds_the_tensors(read_tensors(tmp_path / "t.pth"))


def test_a_sharded_folder(tmp_path):
    shards = {name: f"model-{index}.safetensors" for index, name in enumerate(TENSORS)}
    for name, shard in shards.items():
        save_file({name: TENSORS[name].contiguous()}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_holds_the_tensors(read_tensors(tmp_path))


def test_pickled_code_is_refused(tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "whole.pt")
    with pytest.raises(GraphcError, match="save a state dict instead"):
        read_tensors(tmp_path / "whole.pt")


@pytest.mark.parametrize("name", ["t.safetensors", "t.npz", "t.pt"])
def test_a_file_cut_short_is_named(tmp_path, name):
    path = tmp_path / name
    torch.save(TENSORS, path) if name == "t.pt" else write_tensors(path, TENSORS)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(GraphcError, match=name):
        read_tensors(path)
