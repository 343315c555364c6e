"""Counts false alarms: verifies the real targets again and again, on new seeds, specs and dtypes.

Every fourth run adds all of the harder data. A target whose compiler is slow gets fewer runs.
"""

from __future__ import annotations

import argparse
import itertools
import sys

from models import DTYPES, MODELS, load

import graphc
from graphc.runtimes.process.worker import Worker
from graphc.verifier.settings import Settings
from graphc.verifier.verify import verify_targets

RUNS = {"torch": 162, "atb": 162, "onnx": 81, "tensorflow": 54, "relax": 27, "relay": 18}


def main(targets: list[str], first_seed: int) -> int:
    alarms = 0
    print("| target | runs | false alarms | largest RMS error, yardsticks | largest single error, yardsticks |")
    print("|---|---|---|---|---|")
    for target in targets:
        done, failed, rms, worst = 0, 0, 0.0, 0.0
        with Worker() as worker:
            for seed in itertools.takewhile(lambda _: done < RUNS[target], itertools.count(first_seed)):  # noqa: B023
                name, dtype = list(MODELS)[seed % len(MODELS)], DTYPES[(seed + seed // len(MODELS)) % len(DTYPES)]
                settings = Settings(seed=seed, data=["all"] if seed % 4 == 0 else [])
                try:
                    (result,) = verify_targets(load(name, dtype), [target], settings, {target: worker}).results
                except graphc.UnsupportedError:
                    continue
                findings = [*result.nodes, *result.end_to_end]
                done, failed = done + 1, failed + (not result.passed)
                rms = max(rms, *(finding.rms_yardsticks or 0 for finding in findings))
                worst = max(worst, *(finding.worst_yardsticks or 0 for finding in findings))
                if not result.passed:
                    bad = [(f.tensor, f.sizes, f.reason) for f in findings if f.status == "failed"]
                    print(f"{target}, {name}, {dtype}, seed {seed}: {result.error or bad[:2]}", file=sys.stderr)
        print(f"| {result.label} | {done} | {failed} | {rms:.2f} | {worst:.2f} |", flush=True)
        alarms += failed
    return int(alarms > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(RUNS))
    parser.add_argument("--first-seed", type=int, default=1)
    sys.exit(main(**vars(parser.parse_args())))
