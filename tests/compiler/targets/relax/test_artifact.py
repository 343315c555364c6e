"""The built folder: its library, its entry point and its CUDA form."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from support import SMALL, spec

import graphc
from graphc.compiler.artifact import write_files
from graphc.compiler.targets import Options, get_target
from graphc.runtimes.backends.base import get_runtime, import_artifact

tvm = pytest.importorskip("tvm")

TINY = spec(
    [{"op": "mul", "in": ["x", "w"], "out": "y"}, {"op": "add", "in": ["total", "w"], "out": "total"}],
    dims={"n": 3},
    inputs={"x": ["n", 4]},
    weights={"w": [4]},
    state={"total": [4]},
)
WITH_TVM_ALONE = """
import runpy, sys
sys.modules.update(graphc=None, torch=None)
sys.path.insert(0, ".")
from tvm import relax
relax.build = None
sys.argv = ["run.py", "inputs.safetensors", "outputs.safetensors"]
runpy.run_path("run.py", run_name="__main__")
"""


def test_the_library_runs_in_a_fresh_process_without_graphc_torch_or_compiling(tmp_path, capfd):
    graphc.build(graphc.load(TINY, dtype="bfloat16"), "relax", tmp_path, sample=True)
    assert capfd.readouterr().err == ""
    subprocess.run([sys.executable, "-c", WITH_TVM_ALONE], cwd=tmp_path, check=True)
    x, w = load_file(tmp_path / "inputs.safetensors")["x"], load_file(tmp_path / "weights.safetensors")["w"]
    outputs = load_file(tmp_path / "outputs.safetensors")
    assert torch.equal(outputs["y"], x * w)
    assert torch.equal(outputs["total"], w)


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [("model.py", '"mul"', '"sub"'), ("relax_kernels/formulas/scalars.py", "b: a * b", "b: a - b")],
    ids=["model", "kernel"],
)
@pytest.mark.slow
def test_an_edited_source_is_compiled_afresh(tmp_path, file, old, new):
    source = graphc.build(TINY, "relax", tmp_path) / file
    get_runtime("relax").load(tmp_path, {"w": torch.ones(4)}, {"total": torch.zeros(4)}, "cpu")
    source.write_text(source.read_text().replace(old, new))
    run = get_runtime("relax").load(tmp_path, {"w": torch.ones(4)}, {"total": torch.zeros(4)}, "cpu")
    assert run({"x": torch.full((2, 4), 5.0)})["y"].tolist() == [[4] * 4] * 2


def cuda_source(name, folder):
    graphc.build(graphc.load(name, params=SMALL[name]), "relax", folder, device="cuda")
    assert len(list(folder.glob("model-*.so"))) == 1
    model = import_artifact(folder)
    module = model.kernels.Module(machine := model.kernels.Machine.cuda())
    model.define(module)
    return model.kernels.compile_module(module.finish(), machine).mod.imports[0].imports[0].inspect_source()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "mlp" else pytest.mark.slow) for name in SMALL]
)
def test_a_shipped_spec_compiles_for_cuda(name, tmp_path):
    source = cuda_source(name, tmp_path)
    assert "__global__" in source
    if name != "mlp" and shutil.which("nvcc"):
        (tmp_path / "kernels.cu").write_text(source)
        subprocess.run(["nvcc", "-w", "-arch=sm_80", "--ptx", "kernels.cu"], cwd=tmp_path, check=True)


def test_cuda_is_compiled_without_fast_math(tmp_path, monkeypatch):
    """By the hook that TVM calls on a machine with a GPU. This nvcc is a mock, which writes its arguments."""
    (nvcc := tmp_path / "nvcc").write_text(
        '#!/bin/sh\nall="$*"; while [ "$1" != -o ]; do shift; done; echo "$all" >"$2"'
    )
    nvcc.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("TVM_CUDA_COMPILE_MODE", "nvcc")
    monkeypatch.setenv("TVM_CUDA_NVCC_NO_FAST_MATH", "")

    def arguments():
        with kernels.Machine.cuda().target:
            return bytes(tvm.get_global_func("tvm_callback_cuda_compile")("")).split()

    write_files(tmp_path, get_target("relax").generate(graphc.load(TINY), Options("cuda")))
    model = import_artifact(tmp_path)
    kernels = model.kernels
    assert b"--use_fast_math" in arguments()
    monkeypatch.setenv("TVM_CUDA_COMPILE_MODE", "nvrtc")
    model.export("cuda")
    assert b"--fatbin" in arguments() and b"--use_fast_math" not in arguments()


@pytest.mark.parametrize(
    ("exists", "capability", "nvcc", "says"),
    [
        (False, "", True, "CUDA 13"),
        (True, "7.0", True, "7.5"),
        (True, "12.0", False, "no nvcc"),
        (True, "7.5", True, ""),
    ],
)
def test_what_cuda_needs_is_checked(monkeypatch, exists, capability, nvcc, says):
    assert get_runtime("relax").missing("cpu") is None
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(tvm, "cuda", lambda _: SimpleNamespace(exist=exists, compute_version=capability))
    monkeypatch.setattr(shutil, "which", lambda _: nvcc)
    reason = get_runtime("relax").missing("cuda")
    assert says in reason if says else reason is None


def test_a_missing_gpu_is_an_error():
    with pytest.raises(graphc.GraphcError, match="cannot run on cuda:99") as raised:
        graphc.compile(TINY, "relax", device="cuda:99")
    assert raised.value.exit_status == 3
