"""Verifying a target whose generated code is wrong, crashes or hangs."""

import psutil
import pytest
from support import SMALL

import graphc

MLP = graphc.load("mlp", {"batch": 8, "hidden": 32}, "float16")


def test_a_wrong_kernel_is_blamed(verify_on, sabotage):
    sabotage("scale=0.25", "scale=0.3")
    result = verify_on("torch", graphc.load("llama_decode", SMALL["llama_decode"]))
    assert not result.passed and result.first_bad_node == "layers.0.attended"


def test_a_write_to_the_wrong_row_of_a_cache_is_blamed(verify_on, sabotage):
    sabotage("v_cache[blocks, offsets] =", "v_cache[0, 0] = 0; v_cache[blocks, offsets] =")
    result = verify_on("torch", graphc.load("llama_layer", {**SMALL["llama_layer"], "tokens": 3}))
    assert result.first_bad_node == "reshape_and_cache" and "no slot points to it" in result.first_bad.reason


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("kept = slots >= 0", "kept = slots >= -1", "a negative slot written"),
        ("= k[kept]", "= v[kept]", "k and v swapped"),
    ],
)
def test_a_wrong_cache_gets_its_cause(verify_on, sabotage, old, new, cause):
    sabotage(old, new)
    assert cause in verify_on("torch", graphc.load("llama_layer", SMALL["llama_layer"])).first_bad.cause


def test_a_fault_at_the_second_size_alone_is_found(verify_on, sabotage):
    sabotage("relu(fc1)", "relu(fc1) * (len(fc1) == 8)")
    result = verify_on("torch", MLP)
    assert result.first_bad_node == "activated" and result.first_bad.sizes == "batch=10"


def test_a_fault_in_the_optimised_build_alone_is_called_that(verify_on, sabotage):
    sabotage("relu(fc1)", "abs(fc1)", only=lambda options: not options.expose)
    result = verify_on("torch", MLP)
    assert not result.passed and result.first_bad_node is None
    assert "Only the optimised build fails" in result.notes[-1]


def test_an_exception_is_that_targets_result(verify_on, sabotage):
    sabotage("relu(fc1)", "relu(fc1, 1 // 0)")
    result = verify_on("torch", MLP)
    assert result.status == "crashed" and "ZeroDivisionError" in result.error and "at model.py:" in result.error


def test_after_a_crash_the_other_targets_finish(sabotage):
    sabotage("import torch\n", "import os, torch; os.abort()\n")
    crashed, other = graphc.verify(MLP, ["torch", "atb"]).to_dict()["results"]
    assert not crashed["passed"] and "signal 6" in crashed["error"] and other["passed"]


def test_a_hang_is_stopped_and_leaves_no_process(sabotage):
    sabotage("import torch\n", "import time, torch; time.sleep(600)\n")
    before = set(psutil.Process().children())
    assert "no result in 0.5 s" in graphc.verify(MLP, ["torch"], timeout=0.5).to_dict()["results"][0]["error"]
    assert set(psutil.Process().children()) <= before
