"""ATB dumps, written here byte by byte."""

import os

import pytest
import torch

from graphc import GraphcError
from graphc.runtimes.files.dumps import read_dump

X = torch.tensor([[1.0, 10.0, 0.0001526], [-2.0, 0.5, 3.0]]).half()  # one of its bytes is a line feed
RUN = "atb_dump_data/data/0_77/0"


def write(path, tensor=X, *, dtype=1, layout=2, dims=None, pointer=None, data=True):
    content = tensor.view(torch.uint8).numpy().tobytes() if data and not pointer else b""
    lines = ["$Version=1.0", f"$Object.Count={int(bool(content))}", f"$Object.Length={len(content)}"]
    lines += [f"format={layout}", f"dtype={dtype}", f"dims={dims or ','.join(map(str, tensor.shape))}"]
    lines += [f"data={pointer}"] if pointer else [f"$Object.data=0,{len(content)}"] * bool(content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("\n".join([*lines, "$End=1\n"]).encode() + content)
    return path


def only_tensor(path):
    (tensor,) = read_dump(path).tensors.values()
    return tensor


@pytest.mark.parametrize(
    ("code", "dtype"), [(0, "float32"), (2, "int8"), (3, "int32"), (9, "int64"), (12, "bool"), (27, "bfloat16")]
)
def test_each_dtype_is_read(tmp_path, code, dtype):
    write(tmp_path / RUN / "0_Op/after/outtensor0.bin", tensor := X.to(getattr(torch, dtype)), dtype=code, layout=0)
    assert (found := only_tensor(tmp_path)).dtype == tensor.dtype and torch.equal(found, tensor)


def test_calls_come_in_the_order_of_their_numbers_and_kernels_are_passed_over(tmp_path):
    names = ["2_G/2_AOperation/before/intensor2", "2_G/2_AOperation/before/intensor10_weight"]
    names += ["2_G/10_BOperation/after/intensor0", "2_G/10_BOperation/after/outtensor0", "10_H/after/outtensor0"]
    for name in [*names, "2_G/2_AOperation/0_AKernel/after/outtensor0", "10_H/before/outtensor0"]:
        write(tmp_path / RUN / f"{name}.bin")
    entries = read_dump(tmp_path / RUN).entries
    assert list(entries) == [f"{name}.bin" for name in names]
    assert [(e.role, e.op, e.port, e.depth) for e in entries.values()] == [
        ("input", "AOperation", None, 1),
        ("input", "AOperation", "weight", 1),
        ("input", "BOperation", None, 1),
        ("output", "BOperation", None, 1),
        ("output", "H", None, 0),
    ]


def test_a_pointer_keeps_its_own_dims_and_finds_a_file_with_a_port(tmp_path):
    write(tmp_path / RUN / "0_G/1_A/after/outtensor0_y.bin")
    write(tmp_path / RUN / "0_G/2_B/before/intensor0.bin", dims="6", pointer="0_1_outtensor0.bin")
    dump = read_dump(tmp_path / RUN)
    assert dump.entries["0_G/2_B/before/intensor0.bin"].same_as == "0_G/1_A/after/outtensor0_y.bin"
    assert torch.equal(only_tensor(tmp_path / RUN / "0_G/2_B"), X.flatten())


def test_an_appended_file_gives_its_first_tensor(tmp_path):
    path = write(tmp_path / RUN / "0_Op/after/outtensor0.bin")
    path.write_bytes(path.read_bytes() + write(tmp_path / "other.bin", X * 2).read_bytes())
    assert torch.equal(only_tensor(tmp_path), X)


@pytest.mark.parametrize("target", ["../../0_A/after/outtensor0.bin", "/host/tensors/0_77/0/0_A/after/outtensor0.bin"])
def test_a_link_of_msit_is_followed_after_the_dump_was_moved(tmp_path, target):
    run = tmp_path / "msit_dump_20250101_101010/tensors/0_77/0"
    write(run / "0_A/after/outtensor0.bin")
    (run / "1_B/before").mkdir(parents=True)
    (run / "1_B/before/intensor0.bin").symlink_to(target)
    first, second = (dump := read_dump(tmp_path)).entries
    assert dump.entries[second].same_as == first and torch.equal(dump.tensors[second], X)


def cut(path):
    os.truncate(write(path), path.stat().st_size - 1)


def link_out(path):
    path.parent.mkdir(parents=True)
    path.symlink_to(write(path.parents[6] / "outside.bin"))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda path: write(path, layout=29), "format NZ"),
        (lambda path: write(path, dtype=29), "dtype number 29"),
        (lambda path: write(path, dims="99999999999,9"), "does not fit their dims"),
        (lambda path: write(path, dims="-2,-3"), "no valid header"),
        (lambda path: write(path).write_bytes(b"\xff\x00"), "no valid header"),
        (lambda path: write(path, pointer="../../outside.bin"), "not there"),
        (lambda path: write(path, pointer="7_outtensor0.bin"), "not there"),
        (cut, "cut short"),
        (link_out, "outside the dump"),
    ],
)
def test_a_file_that_gives_no_tensor_is_named(tmp_path, make, reason):
    make(tmp_path / RUN / "0_Op/after/outtensor0.bin")
    with pytest.raises(GraphcError, match=f"{reason}.*0_Op/after/outtensor0.bin"):
        read_dump(tmp_path)
    write(tmp_path / RUN / "1_Op/after/outtensor0.bin")
    dump = read_dump(tmp_path)
    assert len(dump.entries) == 1 and reason in dump.notes[0]


@pytest.mark.parametrize("kind", ["headers", "itself", "statistics"])
def test_a_dump_without_data_says_what_to_configure(tmp_path, kind):
    if kind == "statistics":
        write(tmp_path / RUN / "statistic.csv")
    else:
        pointer = "0_outtensor0.bin" if kind == "itself" else None
        write(tmp_path / RUN / "0_Op/after/outtensor0.bin", data=False, pointer=pointer)
    with pytest.raises(GraphcError, match='"task": "tensor"'):
        read_dump(tmp_path)


def test_any_level_may_be_given_and_the_choice_is_told(tmp_path):
    for number, run in enumerate(["0_5/2", "0_77/2", "0_77/10", "1_78/2", "1_78/10"]):
        write(tmp_path / "atb_dump_data/data" / run / "0_Op/after/outtensor0.bin", X + number)
    os.utime(tmp_path / "atb_dump_data/data/0_5", (1, 1))

    def taken(path):
        dump = read_dump(tmp_path / path)
        return [(dump.entries[key].rank, int(tensor[0, 0]) - 1) for key, tensor in dump.tensors.items()]

    assert taken(".") == taken("atb_dump_data") == taken("atb_dump_data/data") == [(0, 1), (1, 3)]
    assert taken("atb_dump_data/data/1_78") == [(0, 3)]
    assert taken("atb_dump_data/data/0_77/10") == taken("atb_dump_data/data/0_77/10/0_Op/after") == [(0, 2)]
    processes, runs = read_dump(tmp_path).notes
    assert processes.endswith("0_77, 1_78.") and "runs 2, 10, and run 2 was read" in runs


def test_other_folders_are_no_dump(tmp_path):
    (tmp_path / "2024_01/15/3_results").mkdir(parents=True)
    assert all(read_dump(path) is None for path in (tmp_path, tmp_path / "2024_01/15", tmp_path / "none", {}, ""))
