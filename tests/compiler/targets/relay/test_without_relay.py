"""The generated source, and what a user without Relay is told."""

import ast
import json
import sys

import pytest
from support import SMALL, spec

import graphc
from graphc.compiler.targets import Options, get_target
from graphc.compiler.targets.codegen.python import WIDTH
from graphc.runtimes.backends.base import get_runtime


def files(graph):
    return get_target("relay").generate(graph, Options())


@pytest.fixture
def no_relay(monkeypatch):
    monkeypatch.delenv("GRAPHC_RELAY_PYTHON", raising=False)
    if not get_runtime("relay").missing("cpu"):
        pytest.skip("this interpreter has Relay")


def test_a_repeated_layer_is_written_once():
    shallow, deep = (files(graphc.load("llama_decode", params={"depth": depth}))["model.py"] for depth in (3, 30))
    assert shallow.replace("range(3)", "range(30)") == deep
    assert deep.count("k_cache.value, v_cache.value = cache_write(") == 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", SMALL)
def test_the_source_of_a_shipped_spec_is_plain_python_within_the_margin(name, dtype):
    for file, text in files(graphc.load(name, params=SMALL[name], dtype=dtype)).items():
        if file.endswith(".py"):
            ast.parse(text)
            assert max(map(len, text.splitlines())) <= WIDTH, file


def test_no_tensor_can_hide_a_name_that_the_source_defines():
    templates = [files(graphc.load(name, dtype="bfloat16"))["model.py"] for name in ("llama_prefill", "llama_decode")]
    top = [node for text in templates for node in ast.parse(text).body]
    names = {node.name for node in top if isinstance(node, ast.FunctionDef)} - {"llama_block", "rope_rows"}
    names |= {a.asname or a.name for node in top if isinstance(node, ast.Import | ast.ImportFrom) for a in node.names}
    graph = graphc.load(spec([{"op": "concat", "in": sorted(names), "out": "y"}], inputs={name: [1] for name in names}))
    (main,) = (node for node in ast.parse(files(graph)["model.py"]).body if getattr(node, "name", "") == "main")
    assigned = {node.id for node in ast.walk(main) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    assert len(assigned) == len(names) + 1
    assert not assigned & names


def test_build_writes_the_source_and_says_what_is_missing(no_relay, cli, tmp_path):
    done = cli("build", "lenet5", "--target", "relay", "-o", "out")
    assert "Only the source is written" in done.stdout + done.stderr
    assert "GRAPHC_RELAY_PYTHON" in done.stdout + done.stderr
    assert "relay.nn.conv2d(" in (tmp_path / "out" / "model.py").read_text()
    assert "library.so" not in json.loads((tmp_path / "out" / "manifest.json").read_text())["files"]


def test_run_exits_3_with_the_way_out(no_relay, cli, tmp_path):
    done = cli("run", "lenet5", "--target", "relay", "-o", "out.npz", status=3)
    message = " ".join(done.stderr.split())
    assert "GRAPHC_RELAY_PYTHON" in message
    assert "make .venv-relay" in message
    assert not (tmp_path / "out.npz").exists()


@pytest.mark.parametrize(("python", "reason"), [("absent/python", "does not run"), (sys.executable, "has no TVM with")])
def test_a_wrong_interpreter_is_named(no_relay, monkeypatch, scaler, python, reason):
    monkeypatch.setenv("GRAPHC_RELAY_PYTHON", python)
    with pytest.raises(graphc.GraphcError, match=f"GRAPHC_RELAY_PYTHON names .*python.*, which {reason}") as raised:
        graphc.compile(scaler, "relay")
    assert raised.value.exit_status == 3


def test_a_gpu_is_refused(scaler):
    with pytest.raises(graphc.GraphcError, match="the relay target has no device 'cuda'"):
        graphc.compile(scaler, "relay", device="cuda")
