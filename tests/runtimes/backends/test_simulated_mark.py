"""What an artifact's run.py writes on the simulator says so, and so does the verdict on it."""

import pytest
from support import spec

import graphc

TANH = spec([{"op": "tanh", "in": "x", "out": "y"}], dtype="float16", inputs={"x": [2, 4]})


@pytest.mark.parametrize("output", ["out.safetensors", "out.npz"])
def test_run_py_marks_a_simulated_result(command, tmp_path, output):
    graphc.build(TANH, "atb", tmp_path / "a", sample=True)
    command("simulate", "a/run.py", "a/inputs.safetensors", output)
    report = graphc.verify(TANH, inputs=tmp_path / "a/inputs.safetensors", against=tmp_path / output)
    assert report.passed and report.results[0].simulated


def test_each_rank_records_to_a_file_of_its_own(command, tmp_path, monkeypatch):
    graphc.build(TANH, "atb", tmp_path / "a", sample=True)
    monkeypatch.setenv("RANK", "1")
    command("simulate", "--dump", "dump.npz", "a/run.py", "a/inputs.safetensors", "out.npz")
    assert [path.name for path in tmp_path.glob("dump*")] == ["dump.rank1.npz"]
