import os
import subprocess
import sys

import pytest
from support import spec

from graphc.runtimes.backends.base import get_runtime


@pytest.fixture(scope="session")
def relay_python():
    """The interpreter that has Relay. If one is named and does not work, that is a failure."""
    named = os.environ.get("GRAPHC_RELAY_PYTHON")
    if not named and (reason := get_runtime("relay").missing("cpu")):
        pytest.skip(reason)
    return os.path.abspath(named) if named and os.sep in named else named or sys.executable


@pytest.fixture(scope="session")
def in_relay(relay_python):
    """`in_relay(folder, program)` runs the program there in a fresh process, and gives what it printed."""

    def run(folder, program):
        done = subprocess.run([relay_python, "-B", "-c", program], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="session")
def scaler():
    """A spec with a free dim, a weight and state: `y = x * w`, and `total += w`."""
    nodes = [{"op": "mul", "in": ["x", "w"], "out": "y"}, {"op": "add", "in": ["total", "w"], "out": "total"}]
    return spec(nodes, dims={"n": 3}, inputs={"x": ["n", 4]}, weights={"w": [4]}, state={"total": [4]})
