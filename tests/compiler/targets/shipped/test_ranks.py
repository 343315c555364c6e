"""`ranks.py`, in one process that takes itself for the second of two ranks."""

import pytest
import torch
from safetensors.torch import save_file
from support.shipped import import_ranks

from graphc.compiler.manifest import SignatureError

ranks = import_ranks(2)
SHARDED = {"dtype": "int64", "shape": [2, 6], "shard": {"axis": 1, "parts": [4, 2]}}
WHOLE = torch.arange(12).view(2, 6)


@pytest.fixture(autouse=True)
def second_of_two(monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)


def test_a_rank_has_its_share_of_each_part_and_the_shares_join_again():
    own = ranks.own_slice(WHOLE, 1, [4, 2])
    assert own.tolist() == [[2, 3, 5], [8, 9, 11]]
    assert ranks.places([4, 2]).tolist() == [-1, -1, 0, 1, -1, 2]
    assert torch.equal(ranks.joined([WHOLE[:, [0, 1, 4]], own], 1, [4, 2]), WHOLE)


def test_a_part_that_both_ranks_hold_comes_from_the_first():
    shard = {"axis": 1, "parts": [4, 2], "copies": [1, 2]}
    own = ranks.read_own("w", {**SHARDED, "shard": shard}, WHOLE.T.split(3), transposed=True)
    assert own.tolist() == [[2, 3, 4, 5], [8, 9, 10, 11]]
    assert ranks.own_shape({**SHARDED, "shard": shard}) == [2, 4]
    assert ranks.with_slice_of(1, own, WHOLE, **shard) is None
    own[0, 3] = -1
    assert torch.equal(ranks.joined([WHOLE[:, [0, 1, 4, 5]], own], **shard), WHOLE)
    assert ranks.with_slice_of(1, own, WHOLE, **shard)[0].tolist() == [0, 1, 2, 3, 4, -1]


def test_only_a_sharded_entry_is_smaller():
    own = ranks.own_entries({"w": SHARDED, "gain": {"shape": [6]}})
    assert (own["w"]["shape"], own["gain"]["shape"]) == ([2, 3], [6])


def test_a_slice_is_read_from_a_tensor_that_is_stored_transposed_and_in_pieces():
    assert ranks.read_own("w", SHARDED, WHOLE.T.split(3), transposed=True).tolist() == [[2, 3, 5], [8, 9, 11]]
    with pytest.raises(SignatureError, match=r"'w' must be stored as \[2, 6\], but is \[3, 2\] and \[3, 2\]"):
        ranks.read_own("w", SHARDED, WHOLE.T.split(3))


def test_ranks_take_consecutive_devices(monkeypatch):
    assert [ranks.own_device(device) for device in ("cpu", "npu", "npu:4")] == ["cpu", "npu:1", "npu:5"]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(SignatureError, match="rank 1 needs cuda:1 to itself, and torch sees 1 CUDA devices"):
        ranks.own_device("cuda")


def test_another_number_of_ranks_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(SignatureError, match="built for 2 ranks, and was started with 3"):
        ranks.own_rank()


def test_an_index_without_a_weight_map_is_refused(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text("[]")
    with pytest.raises(SignatureError, match="it has no weight_map"):
        ranks.read_weights(tmp_path, {"w": SHARDED})


def test_a_single_file_comes_before_shards_and_its_keys_may_lack_the_prefix(tmp_path):
    entries = {"w": {"dtype": "float32", "shape": [1], "from": ["model.norm"]}}
    for value, name in enumerate(["old", "model", "tuned"]):
        save_file({"norm": torch.tensor([float(value)])}, tmp_path / f"{name}.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"norm": "old.safetensors"}}')
    assert ranks.read_weights(tmp_path, entries)["w"].item() == 1
    (tmp_path / "model.safetensors").unlink()
    assert ranks.read_weights(tmp_path, entries)["w"].item() == 0
    (tmp_path / "config.json").write_text('{"transformers_weights": "tuned.safetensors"}')
    assert ranks.read_weights(tmp_path, entries)["w"].item() == 2
