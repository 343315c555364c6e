"""The package, installed away from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT

PACKAGES = ("api", "cli", "compiler", "golden", "runtimes", "specs", "verifier")


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, so that no stale build folder adds to it."""
    source = tmp_path_factory.mktemp("source")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "build", "--wheel", source)
    return next((source / "dist").glob("*.whl"))


def test_the_wheel_holds_every_file_of_the_source_and_builds_from_them(wheel, tmp_path):
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    for name in PACKAGES:
        installed = tmp_path / "site" / "graphc" / ("" if name == "api" else name)
        files = [path for path in (ROOT / name).rglob("*.*") if "__pycache__" not in path.parts]
        assert not [path for path in files if not (installed / path.relative_to(ROOT / name)).exists()]
    program = "import graphc; graphc.build('llama_prefill', 'atb', 'out'); print(graphc.__file__)"
    found = run(sys.executable, "-c", program, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(tmp_path / "site")})
    assert found.startswith(str(tmp_path)) and (tmp_path / "out" / "model.py").exists()


def test_no_class_variable_lacks_its_type():
    """On Python 3.10, pydantic cannot evaluate a bare ClassVar."""
    files = [path for name in PACKAGES for path in (ROOT / name).rglob("*.py")]
    assert files and not [path for path in files if ": ClassVar =" in path.read_text()]


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_fresh_environment_runs_the_demo(wheel, tmp_path, origin):
    run(sys.executable, "-m", "venv", tmp_path / "env")
    package, programs = wheel if origin == "wheel" else f"git+{ROOT.as_uri()}", tmp_path / "env" / "bin"
    run(programs / "pip", "install", "--constraint", ROOT / "constraints.txt", package)
    run(programs / "graphc", "build", "llama_layer", "--target", "atb", cwd=tmp_path)
    assert " passed " in run(programs / "graphc", "verify", "llama_layer", "--target", "atb", cwd=tmp_path)
