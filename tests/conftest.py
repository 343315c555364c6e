import contextlib
import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.graph_check import with_checks

from graphc.cli import execute
from graphc.compiler.targets.base import Target
from graphc.runtimes.process.worker import Worker
from graphc.verifier.settings import Settings
from graphc.verifier.verify import verify_targets

ROOT = Path(__file__).resolve().parent.parent

# A shell starts a background job with Ctrl-C ignored, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

Target.passes = with_checks(Target.passes)

# The frameworks and the collected tests are millions of objects. Walking them for cycles is slow.
gc.set_threshold(100_000)

if "PYTEST_XDIST_WORKER" in os.environ:  # each test process has one core to itself
    import torch

    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session")
def verify_on():
    """`verify_on(target, graph, **settings)` gives the Result, from one worker that all the tests share."""
    with contextlib.ExitStack() as stack:
        workers = {}

        def verify(target, graph, **settings):
            if target not in workers:
                workers[target] = stack.enter_context(Worker())
            return verify_targets(graph, [target], Settings(**settings), workers).results[0]

        yield verify


@pytest.fixture
def cli(tmp_path):
    """Runs the graphc command in a fresh process, in the test's own folder."""

    def run(*arguments, status=0):
        command = [sys.executable, "-m", "graphc", *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def reference_programs():
    folder = ROOT.parent / "shared" / "reference"
    if not folder.is_dir():
        pytest.skip("the reference programs are not beside this checkout")
    return folder


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a graphc command in this process, in the test's own folder, and gives what it printed."""

    def run(*arguments, status=0):
        monkeypatch.chdir(tmp_path)
        with pytest.raises(SystemExit) as ended:
            execute([*map(str, arguments)])
        printed = "".join(capsys.readouterr())
        assert ended.value.code == status, printed
        return printed

    return run


@pytest.fixture
def sabotage(monkeypatch):
    """`sabotage(old, new)` edits the torch target's model.py, in every build or in those that `only` picks."""
    generate = Target.generate

    def sabotage(old, new, only=lambda options: True):
        def edited(self, graph, options):
            files = generate(self, graph, options)
            if self.name == "torch" and only(options):
                files["model.py"] = files["model.py"].replace(old, new)
            return files

        monkeypatch.setattr(Target, "generate", edited)

    return sabotage
