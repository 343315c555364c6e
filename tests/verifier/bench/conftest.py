import json

import pytest


@pytest.fixture
def bench(command, tmp_path):
    """A brief `graphc bench`: what it printed, and its JSON results. No test asserts a speed."""

    def run(*arguments, status=0):
        brief = ["--threads", 1, "--processes", 1, "--rounds", 2, "--block", 0.01, "--json", "bench.json"]
        shown = command("bench", *brief, *arguments, status=status)
        path = tmp_path / "bench.json"
        return shown, json.loads(path.read_text())["results"] if path.exists() else None

    return run
