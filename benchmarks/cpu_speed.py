"""The relax target beside torch eager, torch.compile (inductor), onnxruntime and TensorFlow XLA, all in float32.

Each workload runs in a process of its own, and every contender's result is checked against relax's.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from statistics import geometric_mean
from typing import Any

import numpy
import torch
from cpu_peers import limits
from cpu_peers.workloads import WORKLOADS, Decode

from graphc.verifier.bench.worker.timing import Timing, interleaved, machine, seconds

PEERS = ("eager", "inductor", "onnxruntime", "xla")
AGREEMENT = 1e-4


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def race(name: str, size: int | None, peers: list[str], rounds: int) -> tuple[dict[str, Timing], float]:
    """Each contender's timing, and a step's operations, or for decoding its bytes."""
    workload = WORKLOADS[name](name, size)
    work = workload.bytes_read() if isinstance(workload, Decode) else workload.operations()
    with torch.no_grad():
        calls = {contender: getattr(workload, contender)() for contender in ("relax", *peers)}
        ours = numpy.asarray(calls["relax"]())
        for peer in peers:
            error = numpy.linalg.norm(numpy.asarray(calls[peer]()) - ours) / numpy.linalg.norm(ours)
            if not error < AGREEMENT:
                raise RuntimeError(f"{name}: {peer} and relax differ by {error:.1e}")
        return interleaved(calls, rounds, 0.0 if isinstance(workload, Decode) else 0.4), work


def first_call(name: str, size: int | None, contender: str) -> float:
    """Seconds from the model to its first result, with an empty cache, and torch alone imported."""
    workload = WORKLOADS[name](name, size)
    with tempfile.TemporaryDirectory() as cache, torch.no_grad():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        return seconds(lambda: getattr(workload, contender)()())


def show_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def show_header(*cells: str) -> None:
    print()
    show_row(*cells)
    show_row(*["---"] * len(cells))


def compare_speed(sizes: dict[str, int | None], peers: list[str], rounds: int) -> None:
    peak, bandwidth = limits.measure()
    print(f"FMA peak {peak / 1e9:.0f} GFLOP/s, memory reads {bandwidth / 1e9:.1f} GB/s")
    print("Milliseconds a call, or a token; in brackets, how many times faster relax is.")
    show_header("Workload", "relax", *peers, "relax's share of the machine")
    over_onnxruntime = {}
    for name, size in sizes.items():
        times, work = in_new_process(race, name, size, peers, rounds)
        step = {contender: own.median.value / WORKLOADS[name].steps for contender, own in times.items()}
        ratios = {peer: times[peer].over(times["relax"]).value for peer in peers}
        cells = [f"{step[peer] * 1e3:.3g} ({ratios[peer]:.2f})" for peer in peers]
        is_decode = WORKLOADS[name] is Decode
        limit, what = (bandwidth, "memory bandwidth") if is_decode else (peak, "FMA peak")
        show_row(name, f"{step['relax'] * 1e3:.3g}", *cells, f"{work / step['relax'] / limit:.0%} of {what}")
        if "onnxruntime" in peers and not is_decode:
            over_onnxruntime[name] = ratios["onnxruntime"]
    if over_onnxruntime:
        mean = geometric_mean(over_onnxruntime.values())
        print(f"\nGeometric mean over onnxruntime on {', '.join(over_onnxruntime)}: {mean:.2f}")


def compare_builds(sizes: dict[str, int | None]) -> None:
    show_header("Workload", "relax, cold build and first call (s)", "torch.compile, first call (s)")
    for name, size in sizes.items():
        if WORKLOADS[name] is not Decode:
            show_row(name, *(f"{in_new_process(first_call, name, size, each):.1f}" for each in ("relax", "inductor")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        metavar="WORKLOAD[=SIZE]",
        help=f"any of {', '.join(WORKLOADS)}; SIZE is the batch, or the number of tokens (default: all)",
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", choices=("speed", "builds"), help="leave out the other table")
    options = parser.parse_args()
    sizes = {}
    for given in options.workloads or WORKLOADS:
        name, _, size = given.partition("=")
        if name not in WORKLOADS or not (size or "1").isdecimal():
            parser.error(f"'{given}' is not WORKLOAD or WORKLOAD=SIZE; the workloads are {', '.join(WORKLOADS)}")
        sizes[name] = int(size) if size else None

    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    print(machine())
    if options.only != "builds":
        compare_speed(sizes, list(options.peers), options.rounds)
    if options.only != "speed":
        compare_builds(sizes)


if __name__ == "__main__":
    main()
