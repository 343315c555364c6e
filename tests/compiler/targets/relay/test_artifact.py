"""The built folder: the module's text, the export, the cache and the entry point."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import SMALL, case

import graphc
from graphc.compiler.artifact import write_files
from graphc.compiler.targets import Options, get_target
from graphc.runtimes.backends.base import get_runtime

ENTRY_POINT = """
import runpy, sys
sys.modules.update(graphc=None, torch=None)
from tvm import relay
relay.build = None
sys.argv = ["run.py", "inputs.safetensors", "outputs.safetensors"]
runpy.run_path("run.py", run_name="__main__")
"""

# The hook raises before anything is sent. TVM swallows a failed download, so attempts are counted too.
EXPORT_OFFLINE = """
import os, sys
os.environ.pop("TOPHUB_LOCATION", None)
os.environ["HOME"] = os.getcwd()
attempts = []

def forbid(event, arguments):
    if event in ("urllib.Request", "socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        attempts.append(event)
        raise OSError("the network is forbidden")

sys.addaudithook(forbid)
import model
model.export()
print(attempts)
"""

PARSE_BACK = """
import glob, runpy, sys, tvm
from tvm import relay
sys.path.insert(0, glob.glob("*")[0])
for path in glob.glob("*/model.py"):
    module, _ = runpy.run_path(path)["module"]()
    tvm.ir.assert_structural_equal(relay.parse(module.astext()), module)
    print(path)
"""


@pytest.fixture(scope="module")
def built(relay_python, scaler, tmp_path_factory):
    return graphc.build(scaler, "relay", tmp_path_factory.mktemp("built"), sample=True)


@pytest.fixture
def folder(built, tmp_path):
    return shutil.copytree(built, tmp_path / "artifact")


def scaled(folder, *rows):
    """What a newly loaded model with `w = 2` gives for that many rows of fives."""
    run = get_runtime("relay").load(folder, {"w": torch.full((4,), 2.0)}, {"total": torch.zeros(4)}, "cpu")
    return [run({"x": torch.full((count, 4), 5.0)})["y"].tolist() for count in rows]


def libraries(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.so")}


def test_the_text_is_the_module_at_the_sample_sizes(built):
    text = (built / "module.txt").read_text()
    assert "def @main(%x: Tensor[(3, 4), float32]" in text
    assert "multiply(%x, %w)" in text


@pytest.mark.slow
def test_the_text_of_each_shipped_spec_parses_back(in_relay, tmp_path):
    graphs = {name: graphc.load(name, params) for name, params in SMALL.items()}
    graphs["in_bfloat16"] = graphc.load("llama_decode", SMALL["llama_decode"], "bfloat16")
    for name, graph in graphs.items():
        write_files(tmp_path / name, get_target("relay").generate(graph, Options()))
    assert len(in_relay(tmp_path, PARSE_BACK).split()) == len(graphs)


@pytest.mark.parametrize("dtype", [case("float32", slow=True), case("bfloat16", slow=False)])
def test_the_export_runs_in_a_fresh_process_without_graphc_torch_or_compiling(in_relay, scaler, tmp_path, dtype):
    graphc.build(graphc.load(scaler, dtype=dtype), "relay", tmp_path, sample=True)
    in_relay(tmp_path, ENTRY_POINT)
    x, w = load_file(tmp_path / "inputs.safetensors")["x"], load_file(tmp_path / "weights.safetensors")["w"]
    outputs = load_file(tmp_path / "outputs.safetensors")
    torch.testing.assert_close(outputs, {"y": x * w, "total": w}, rtol=0, atol=0)


def test_the_source_exports_itself_without_the_network(in_relay, folder):
    (folder / "library.so").unlink()
    assert in_relay(folder, EXPORT_OFFLINE).strip() == "[]"
    assert (folder / "library.so").exists()


def test_each_size_is_compiled_once_and_kept(folder):
    exported = libraries(folder)
    assert scaled(folder, 3) == [[[10] * 4] * 3]
    assert libraries(folder) == exported
    assert scaled(folder, 1, 2, 1) == [[[10] * 4] * count for count in (1, 2, 1)]
    kept = libraries(folder)
    assert len(kept) == 3
    assert scaled(folder, 2, 1) == [[[10] * 4] * count for count in (2, 1)]
    assert libraries(folder) == kept


def test_an_edited_source_is_compiled_afresh(folder):
    source = folder / "model.py"
    source.write_text(source.read_text().replace("relay.multiply(", "relay.subtract("))
    assert scaled(folder, 3) == [[[3] * 4] * 3]


@pytest.mark.parametrize("lost", ["library.so", "export.json"])
def test_an_incomplete_export_is_compiled_afresh(folder, lost):
    (folder / lost).unlink()
    assert scaled(folder, 3) == [[[10] * 4] * 3]


def test_a_cache_that_cannot_be_written_does_not_stop_a_run(folder):
    (folder / "cache").write_text("in the way")
    assert scaled(folder, 2) == [[[10] * 4] * 2]


def test_a_fault_in_the_source_is_reported_with_its_line(folder):
    source = folder / "model.py"
    source.write_text(source.read_text().replace("relay.multiply(", "relay.times("))
    with pytest.raises(graphc.GraphcError, match=r"no attribute 'times'\n  at model.py:\d+: y = relay.times") as raised:
        scaled(folder, 3)
    assert raised.value.exit_status == 3
