"""What it costs to build and to verify the 30-layer llama_model for ATB, each beside a baseline from the same run."""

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


def main() -> None:
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        build = partial(run, *GRAPHC, "build", "llama_model", "--target", "atb", "-o", folder)
        times = interleaved({"build": build, "import": partial(run, sys.executable, "-c", "import torch")}, turns=7)
        show("build over `import torch`", times, "below 1")
        compile_at(3, folder)
        times = interleaved({str(depth): partial(compile_at, depth, folder) for depth in (300, 30)}, turns=5)
        show("compiling 300 layers over 30", times, "about 10 at most")

    peaks: list[int] = []
    forwards = run(sys.executable, "-c", EAGER).split()
    verify = partial(peak_memory, [*GRAPHC, "verify", "llama_model", "--target", "atb"], peaks)
    times = interleaved({"verify": verify}, turns=1)
    forwards += run(sys.executable, "-c", EAGER).split()
    show(
        "simulated verify over a float32 eager forward",
        times | {"eager": Timing([[[*map(float, forwards)]]])},
        "20 at most",
    )
    print(f"peak memory of that verify, worker included: {peaks[0] / 2**30:.2f} GiB (the aim is 6 at most)")


if __name__ == "__main__":
    main()
