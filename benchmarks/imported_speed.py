"""Imported vision models and encoders on the relax target, beside onnxruntime and OpenVINO, all in float32.

Each model runs in a process of its own, and each peer's result is checked against relax's. The first run exports and
compiles the models, which takes some minutes.
"""

from __future__ import annotations

import argparse
import os
import re
from statistics import geometric_mean

import numpy
from cpu_peers import limits
from cpu_peers.imported import MODELS, Imported
from cpu_speed import AGREEMENT, in_new_process, show_header, show_row

from graphc.verifier.bench.worker.timing import Timing, interleaved, machine, usable_cores

PEERS = ("onnxruntime", "openvino")
Row = tuple[str, int, int]


def race(row: Row, threads: int, rounds: int) -> tuple[dict[str, Timing], int]:
    """Each contender's timing, and the operations of one call."""
    model = Imported(*row, threads)
    calls = {contender: getattr(model, contender)() for contender in ("relax", *PEERS)}
    ours = numpy.asarray(calls["relax"]())
    for peer in PEERS:
        error = numpy.linalg.norm(calls[peer]() - ours) / numpy.linalg.norm(ours)
        if not error < AGREEMENT:
            raise RuntimeError(f"{row[0]}: {peer} and relax differ by {error:.1e}")
    return interleaved(calls, rounds, 0.4), model.operations


def compare(rows: list[Row], threads: int, rounds: int) -> None:
    peak, _ = limits.measure()
    print(f"{machine()}; {threads} thread(s); FMA peak {peak / 1e9:.0f} GFLOP/s")
    print("Milliseconds a call; in brackets, how many times faster relax is.")
    show_header("Model", "relax", *PEERS, "Over the faster peer", "relax's share of FMA peak")
    leads = []
    for row in rows:
        times, operations = in_new_process(race, row, threads, rounds)
        ratios = {peer: times[peer].over(times["relax"]).value for peer in PEERS}
        cells = [f"{times[peer].median.value * 1e3:.3g} ({ratios[peer]:.2f})" for peer in PEERS]
        own = times["relax"].median.value
        leads.append(min(ratios.values()))
        share = f"{operations / own / peak:.0%}"
        show_row("{}, {} by {}".format(*row), f"{own * 1e3:.3g}", *cells, f"{leads[-1]:.2f}", share)
    print(f"\nOver the faster peer: geometric mean {geometric_mean(leads):.2f}, lowest {min(leads):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models",
        nargs="*",
        metavar="MODEL[=BATCHxSIZE]",
        help=f"any of {', '.join(MODELS)}; SIZE is the side of an image, or the number of tokens (default: all)",
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--prepare", action="store_true", help="export and compile the models, and time nothing")
    options = parser.parse_args()
    rows = []
    for given in options.models or MODELS:
        if not (match := re.fullmatch(r"(\w+)(?:=(\d+)x(\d+))?", given)) or match[1] not in MODELS:
            parser.error(f"'{given}' is not MODEL or MODEL=BATCHxSIZE; the models are {', '.join(MODELS)}")
        rows.append((match[1], *(map(int, match.groups()[1:]) if match[2] else MODELS[match[1]][2])))

    os.environ["TVM_NUM_THREADS"] = str(options.threads)
    if options.prepare:
        for row in rows:
            print(Imported(*row, options.threads).artifact(), flush=True)
    else:
        import torch

        torch.set_num_threads(options.threads)  # `limits` measures on as many threads as torch has
        compare(rows, options.threads, options.rounds)


if __name__ == "__main__":
    main()
