"""`graphc bench` on specs."""

import csv
import json

import pytest
from support import SMALL, spec

MLP = ("mlp", "-p", "batch=8", "-p", "hidden=16")


@pytest.mark.slow
def test_a_sweep_on_two_targets_in_every_format(bench, tmp_path):
    arguments = ["-t", "torch", "-t", "onnx", "--sweep", "batch=1,3", "--profile", "--csv", "b.csv", "--html", "b.html"]
    shown, results = bench("lenet5", *arguments)
    assert [(r["label"], r["sizes"]["batch"]) for r in results] == [
        ("torch", 1),
        ("onnx", 1),
        ("torch", 3),
        ("onnx", 3),
    ]
    for result in results:
        assert 0 < result["median_low"] <= result["median"] <= result["median_high"] and result["p90"] <= result["p99"]
        assert result["qps"] == pytest.approx(result["sizes"]["batch"] / result["median"])
        assert (
            result["build_seconds"] > 0 and result["peak_memory"] > 2**20 and result["check"] == "verified end to end"
        )
        assert (result["ratio"] is None) is (result["label"] == "torch")
        assert {"conv2", "fc1"} & {
            step["name"] for step in result["profile"] if "lenet5.yaml:" in (step["source"] or "")
        }
    assert "{op: conv2d, in: [pool1" in shown and "before the run" in shown
    assert [row["dim_batch"] for row in csv.DictReader((tmp_path / "b.csv").open())] == ["1", "1", "3", "3"]
    assert (page := (tmp_path / "b.html").read_text()).count("<polyline") == 2 and "<h1>lenet5 (float32)<" in page


@pytest.mark.slow
def test_lenet_on_both_tvm_targets_beside_torch(bench):
    shown, results = bench("lenet5", "-t", "torch", "-t", "relay", "-t", "relax")
    assert f"Sizes: batch={results[0]['sizes']['batch']}\n" in shown
    assert [(r["label"], r["check"]) for r in results] == [
        (target, "verified end to end") for target in ("torch", "relay", "relax")
    ]
    assert all(0 < r["ratio_low"] <= r["ratio"] <= r["ratio_high"] for r in results[1:])


@pytest.mark.slow
def test_matmul_plus_add_beside_linear_forward_and_backward(bench):
    _, results = bench(*MLP, "-t", "torch", "--no-fuse", "--mode", "backward")
    assert [result["label"] for result in results] == ["torch", "torch unfused"]
    assert all(result["check"].endswith("gradients too") for result in results)
    assert results[1]["within_noise"] is (results[1]["ratio_low"] <= 1 <= results[1]["ratio_high"])


@pytest.mark.slow
def test_several_specs_in_fresh_processes_with_names_that_stay_text(bench, tmp_path):
    for file in ("a.json", "b.json"):
        model = spec([{"op": "relu", "in": "x", "out": "y"}], name="=1+<b>", inputs={"x": [4]})
        (tmp_path / file).write_text(json.dumps(model))
    _, results = bench("a.json", "b.json", "-t", "torch", "--processes", 2, "--csv", "b.csv", "--html", "b.html")
    assert [result["label"] for result in results] == ["=1+<b> torch", "=1+<b> torch #2"]
    assert not any(cell.startswith("=") for row in csv.reader((tmp_path / "b.csv").open()) for cell in row)
    assert "<b> torch" not in (tmp_path / "b.html").read_text()


def test_a_wrong_result_is_not_timed_and_a_crash_stops_no_other(bench, sabotage):
    sabotage("relu(fc1)", "relu(fc1) * (len(fc1) != 2) + 0 // (len(fc1) - 3)")
    shown, results = bench(*MLP, "-t", "torch", "-t", "onnx", "--sweep", "batch=1,2,3", status=3)
    assert [result["status"] for result in results] == ["timed", "timed", "failed", "timed", "crashed", "timed"]
    assert "median" not in results[2] and "torch at batch 2: failed, and not timed: 'y'" in shown


def test_a_model_with_state_is_profiled_round_by_round(bench):
    params = [word for item in SMALL["llama_decode"].items() for word in ("-p", "{}={}".format(*item))]
    _, (result,) = bench("llama_decode", *params, "-t", "torch", "--profile")
    names = {step["name"] for step in result["profile"]}
    assert {"layers.0.cache_write", "layers.1.rope", "layers.0.y", "layers.1.y", "rope.cos", "logits"} <= names


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["-t", "atb", "--dtype", "float16"], 2, "a simulator's speed means nothing"),
        (["-t", "relax", "--mode", "train"], 2, "the relax target supports only inference"),
        (["-t", "torch", "--device", "cuda:99"], 3, "cannot run on cuda:99"),
        (["-t", "torch", "--sweep", "bacth=1,2"], 2, "did you mean 'batch'"),
        (["-t", "torch", "--mode", "train", "--dtype", "float16"], 2, "Adam needs float32 weights"),
        (["--amp"], 2, "--amp needs --mode backward or train"),
        (["--mode", "trian"], 2, "did you mean 'train'"),
        (["--timeout", 0], 2, "timeout must be above 0"),
        (["--threads", 0], 2, "threads must be above 0"),
    ],
)
def test_what_cannot_be_timed_is_refused(bench, arguments, status, cause):
    shown, results = bench(*MLP, *arguments, status=status)
    assert cause in shown and results is None
