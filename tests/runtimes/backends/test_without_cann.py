"""An Ascend host on which CANN's environment is not set, with mocks of torch_npu."""

import os
import subprocess
import sys

import pytest
from support import case

import graphc
from graphc.compiler.artifact import write_files
from graphc.compiler.spec import loader

FAILS = "raise ImportError('libhccl.so: cannot open shared object file')\n"
EXITS = f"import sys\ntry:\n    {FAILS}except ImportError:\n    sys.exit()\n"
PLUGIN = {
    "torch_npu-2.5.1.dist-info/METADATA": "Name: torch_npu\nVersion: 2.5.1\n",
    "torch_npu-2.5.1.dist-info/entry_points.txt": "[torch.backends]\ntorch_npu = torch_npu:_autoload\n",
}
HOSTS = {"exits": {"torch_npu.py": EXITS}, "fails to autoload": {"torch_npu.py": FAILS, **PLUGIN}}
SMALL = ("mlp", "--dtype", "float16", "-p", "batch=2", "-p", "hidden=16", "-t", "atb")


@pytest.fixture
def python(tmp_path):
    def run(files, *arguments, status=0):
        write_files(tmp_path / "site", {"_libatb_torch.py": "", **files})
        environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
        environment.pop("TORCH_DEVICE_BACKEND_AUTOLOAD", None)
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


@pytest.mark.parametrize("host", HOSTS)
def test_the_device_is_missing_with_the_way_out(python, host):
    said = python(HOSTS[host], "-m", "graphc", "verify", *SMALL, "--device", "npu", status=3)
    assert "libhccl.so" in said and "source set_env.sh" in said


@pytest.mark.slow
@pytest.mark.parametrize("host", HOSTS)
def test_the_simulator_still_works_and_an_artifact_does_not_seem_to_succeed(python, tmp_path, host):
    assert "simulated" in python(HOSTS[host], "-m", "graphc", "verify", *SMALL)
    graphc.build(graphc.load("mlp", {"batch": 2, "hidden": 16}, "float16"), "atb", tmp_path, sample=True)
    artifact = ("run.py", "inputs.safetensors", "out.npz")
    assert "source set_env.sh" in python(HOSTS[host], *artifact, status=3) and not (tmp_path / "out.npz").exists()
    python(HOSTS[host], "-m", "graphc", "simulate", *artifact)
    assert (tmp_path / "out.npz").exists()


@pytest.mark.slow
def test_an_artifact_says_where_torch_atb_comes_from(python, tmp_path):
    graph = graphc.load("mlp", {"batch": 2, "hidden": 16}, "float16")
    graphc.build(graph, "atb", tmp_path, sample=True, options={"atb_api": "torch_atb"})
    assert "--torch_atb" in python({"torch_npu.py": ""}, "run.py", "inputs.safetensors", "out.npz", status=3)


PROGRAM = """
import graphc
graph = graphc.load("mlp", {"batch": 2, "hidden": 16}, "float16")
%s
try:
    graphc.compile(graph, "atb", device="npu")
except graphc.TargetError as error:
    print(error)
"""


@pytest.mark.parametrize(
    "first",
    [
        case("assert graphc.compile(graph, 'atb').simulated", slow=False),
        case("assert graphc.verify(graph, 'atb').passed", slow=True),
        case("graphc.build(graph, 'atb', 'out', sample=True)", slow=True),
    ],
)
def test_from_python(python, first):
    assert "source set_env.sh" in python(HOSTS["fails to autoload"], "-c", PROGRAM % first)


@pytest.mark.slow
def test_a_plugin_that_works_is_still_loaded_for_the_users_program(python):
    working = {"torch_npu.py": "def _autoload(): print('loaded')", **PLUGIN}
    program = "import os; from graphc import compile; print('TORCH_DEVICE_BACKEND_AUTOLOAD' in os.environ)"
    assert python(working, "-c", program).split() == ["loaded", "False"]


def test_a_library_that_ends_the_process_is_no_success(command, monkeypatch):
    monkeypatch.setattr(loader, "shipped_specs", lambda: sys.exit())
    assert f"{__file__} ended the command" in command("check", "mlp", status=3)
