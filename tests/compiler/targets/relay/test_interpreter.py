"""Where Relay runs, and what happens when that process or its parent ends."""

import gc
import os
import subprocess
import sys

import psutil
import pytest
import torch

import graphc
from graphc.runtimes.backends.base import get_runtime

IN_THIS_PROCESS = """
import os, sys
sys.path[:0] = sys.argv[1:]
del os.environ["GRAPHC_RELAY_PYTHON"]
import graphc, psutil
nodes = [{"op": "add", "in": ["total", "x"], "out": "total"}, {"op": "neg", "in": "total", "out": "y"}]
spec = {"graphc": 1, "name": "t", "inputs": {"x": [2]}, "state": {"total": [2]}, "nodes": nodes, "outputs": ["y"]}
model = graphc.compile(graphc.load(spec, dtype="bfloat16"), "relay")
assert [model(x=[1, 2])["y"].tolist() for _ in range(2)] == [[-1, -2], [-2, -4]]
assert "tvm.relay" in sys.modules and not psutil.Process().children()
"""
EXPORT = """
import pathlib
from graphc.runtimes.backends.base import get_runtime
get_runtime("relay").export(pathlib.Path(), "cpu")
"""
ENDLESS = """
import os, time
def export():
    with open("started", "w") as pipe:
        pipe.write(str(os.getpid()))
    time.sleep(600)
"""
ONES = torch.ones(3, 4)


@pytest.fixture(autouse=True)
def apart(relay_python, monkeypatch):
    monkeypatch.setenv("GRAPHC_RELAY_PYTHON", relay_python)


def process_of(model):
    return model._session.run.connection.process


@pytest.mark.slow
def test_relay_runs_in_this_interpreter_if_it_is_there(in_relay, tmp_path):
    program = "import importlib.util, sys; print(sys.version_info[:2], importlib.util.find_spec('tvm').origin, sep='|')"
    version, origin = in_relay(tmp_path, program).strip().split("|")
    if version != str(sys.version_info[:2]):
        pytest.skip("Relay's packages are for another version of Python")
    subprocess.run([sys.executable, "-c", IN_THIS_PROCESS, os.path.dirname(os.path.dirname(origin))], check=True)


def test_models_share_one_process_which_lets_go_of_those_that_are_dropped(scaler):
    kept, dropped = (graphc.compile(scaler, "relay") for _ in range(2))
    assert process_of(kept) is process_of(dropped)
    connection, handle = kept._session.run.connection, dropped._session.run._handle
    del dropped
    gc.collect()
    with pytest.raises(graphc.GraphcError, match="KeyError"):
        connection.ask("call", {}, {}, {}, handle=handle)


def test_a_crash_is_a_clear_error_and_other_models_go_on_with_their_state(scaler, tmp_path):
    model = graphc.compile(scaler, "relay", weights={"w": torch.ones(4)})
    model(x=ONES)
    first = process_of(model)
    (tmp_path / "model.py").write_text("import os\nprint('last words', flush=True)\nos.kill(os.getpid(), 9)\n")
    with pytest.raises(graphc.GraphcError, match=r"(?s)Relay's interpreter, .* died of signal 9.*last words") as raised:
        get_runtime("relay").export(tmp_path, "cpu")
    assert raised.value.exit_status == 3
    assert not psutil.pid_exists(first.pid)
    assert model(x=ONES)["y"].tolist() == ONES.tolist()
    assert model.state["total"].tolist() == [2] * 4


def test_a_busy_process_ends_when_its_parent_is_killed(tmp_path):
    (tmp_path / "model.py").write_text(ENDLESS)
    os.mkfifo(tmp_path / "started")
    with subprocess.Popen([sys.executable, "-c", EXPORT], cwd=tmp_path) as parent:
        try:
            busy = psutil.Process(int(subprocess.check_output(["cat", "started"], cwd=tmp_path, timeout=120)))
        finally:
            parent.kill()
    for _ in range(600):
        if has_ended(busy):
            return
        psutil.wait_procs([busy], timeout=0.1)
    busy.kill()
    pytest.fail("Relay's process outlived its parent")


def has_ended(process):
    """An orphan stays a zombie in a container whose first process reaps nothing."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
