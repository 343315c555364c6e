"""What it costs to build and to verify, each beside a baseline from the same run.

Words on the command line pick rows: build, verify, advice, layer, dump.
"""

from __future__ import annotations

import contextlib
import subprocess
import sys
import tempfile
import time
from functools import partial

import psutil

import graphc
from graphc.verifier.bench.worker.timing import Timing, interleaved, machine

GRAPHC = [sys.executable, "-m", "graphc"]
EAGER = """
import torch, graphc
model = graphc.compile(graphc.load("llama_model", dtype="float32"), "torch")
inputs = {name: torch.arange(512) for name in ("input_ids", "position_ids", "slots_mapping")}
inputs |= {"cos_table": torch.rand(1024, 128), "sin_table": torch.rand(1024, 128), "seq_len": [512]}
from graphc.verifier.bench.worker.timing import seconds
print(*[seconds(lambda: model(inputs)) for _ in range(4)][1:])
"""


def run(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


IMPORT = partial(run, sys.executable, "-c", "import torch")


def peak_memory(command: list[str], peaks: list[int]) -> None:
    """Run the command, and note the largest sum of the resident sets of it and its workers."""
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children(recursive=True))))
            time.sleep(0.25)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} exited with status {process.returncode}")
    peaks.append(peak)


def compile_at(depth: int, folder: str) -> None:
    graphc.build(graphc.load("llama_model", params={"depth": depth}), "atb", folder)


def show(what: str, times: dict[str, Timing], limit: str) -> None:
    own, baseline = times.values()
    figures = f"{own.median.value:.2f} s against {baseline.median.value:.2f} s"
    print(f"{what}: {own.over(baseline).value:.2f} ({figures}; the aim is {limit})", flush=True)


def building() -> None:
    with tempfile.TemporaryDirectory() as folder:
        build = partial(run, *GRAPHC, "build", "llama_model", "--target", "atb", "-o", folder)
        times = interleaved({"build": build, "import": IMPORT}, turns=7)
        show("build over `import torch`", times, "below 1")
        compile_at(3, folder)
        times = interleaved({str(depth): partial(compile_at, depth, folder) for depth in (300, 30)}, turns=5)
        show("compiling 300 layers over 30", times, "about 10 at most")


def verifying(*flags: str, aim: str) -> None:
    peaks: list[int] = []
    forwards = run(sys.executable, "-c", EAGER).split()
    verify = partial(peak_memory, [*GRAPHC, "verify", "llama_model", "--target", "atb", *flags], peaks)
    times = interleaved({"verify": verify}, turns=1)
    forwards += run(sys.executable, "-c", EAGER).split()
    what = " ".join(["simulated verify", *flags, "over a float32 eager forward"])
    show(what, times | {"eager": Timing([[[*map(float, forwards)]]])}, aim)
    print(f"peak memory of that verify, worker included: {peaks[0] / 2**30:.2f} GiB (the aim is 6 at most)")


def one_layer() -> None:
    verify = partial(run, *GRAPHC, "verify", "llama_layer", "--target", "atb")
    times = interleaved({"verify": verify, "import": IMPORT}, turns=3)
    show("simulated verify of one layer over `import torch`", times, "not set")


def failing_dumps() -> None:
    """A dump of the logits alone, right and wrong. No known mistake fits the wrong one, so the whole search runs."""
    sizes = {"hidden": 64, "heads": 4, "kv_heads": 2, "intermediate": 128, "vocab": 128, "blocks": 2}
    inputs = {name: [*range(16)] for name in ("input_ids", "position_ids", "slots")} | {"seq_len": [16]}
    for depth in (2, 8, 32):
        graph = graphc.load("llama_prefill", params={"depth": depth, **sizes})
        right = graphc.compile(graph, "torch")(**inputs)["logits"]
        wrong = right.clone()
        wrong[-1] = right[-1].flip(0)
        verify = partial(graphc.verify, graph, inputs=inputs)
        calls = {name: partial(verify, against={"logits": y}) for name, y in (("wrong", wrong), ("right", right))}
        show(f"a failing dump of {depth} layers over a passing one", interleaved(calls, turns=2), "6 at most")


ROWS = {
    "build": building,
    "verify": partial(verifying, aim="10 at most"),
    "advice": partial(verifying, "--advice", aim="not set"),
    "layer": one_layer,
    "dump": failing_dumps,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(ROWS):
        raise SystemExit(f"there is no row {min(unknown)}; the rows are {', '.join(ROWS)}")
    print(machine())
    for row in sys.argv[1:] or ROWS:
        ROWS[row]()
