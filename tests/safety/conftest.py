import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def forker():
    if sys.platform != "linux":
        pytest.skip("the caps are Linux's")
    command, pipe = [sys.executable, Path(__file__).with_name("forker.py")], subprocess.PIPE
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as process:
        yield process


@pytest.fixture
def forked(forker, tmp_path, tmp_path_factory):
    """Runs commands at once, each in a process of its own, and gives each one's exit status and what it printed.

    `first` is code to run before the command, and the other keywords are resource limits.
    """

    def run(*commands, first="", **limits):
        logs = tmp_path_factory.mktemp("logs")
        shared = {"folder": tmp_path, "first": first, "limits": limits}
        jobs = [{**shared, "arguments": each.split(), "log": logs / str(n)} for n, each in enumerate(commands)]
        print(json.dumps(jobs, default=str), file=forker.stdin, flush=True)
        statuses = json.loads(forker.stdout.readline())
        return [(status, job["log"].read_text()) for status, job in zip(statuses, jobs, strict=True)]

    return run
