"""Runs random graphs on the targets. The exit status is 1 if any failed. Ctrl-C ends the run with its counts."""

import argparse
import contextlib
import sys
from pathlib import Path

from random_graphs import campaign, tally
from random_graphs.isolation import Checker

from graphc.compiler.targets import NAMES
from graphc.runtimes.backends.base import get_runtime


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m random_graphs", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0, help="that of the first graph; each next one has the next seed")
    add("--count", type=int, default=5000, help="how many seeds")
    add("--scale", type=int, default=1, choices=range(1, 9), help="draw about this many times more nodes")
    add("--targets", nargs="+", choices=NAMES, default=NAMES, help="atb alone gets graphs of up to 300 nodes")
    add("--atb-api", choices=("libatb_torch", "torch_atb"), default="libatb_torch")
    add("--out", type=Path, default=Path("build/random_graphs"), help="for the log, and the specs that fail")
    add("--shrink", type=float, default=60, metavar="SECONDS", help="for each failure")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="for each graph on each target")
    add("--sum", type=Path, nargs="+", metavar="FOLDER", help="only print the counts of the logs in these folders")
    options = parser.parse_args(arguments)

    records = [record for folder in options.sum or () for record in campaign.read_log(folder)]
    if not options.sum:
        for target in options.targets:
            if reason := get_runtime(target).missing("cpu"):
                parser.error(f"{target} cannot run here: {reason}")
        seeds = range(options.seed, options.seed + options.count)
        with contextlib.closing(Checker(options.timeout)) as check, contextlib.suppress(KeyboardInterrupt):
            chosen = options.out, options.shrink, options.scale, options.atb_api
            records.extend(campaign.run(seeds, options.targets, check, *chosen))
    print(tally.summary(records))
    return int(tally.has_failure(records))


if __name__ == "__main__":
    sys.exit(main())
