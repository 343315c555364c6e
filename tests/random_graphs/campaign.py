"""Gives the cases of many seeds to the targets, and shrinks and writes out those that fail."""

import contextlib
import hashlib
import json
import time

from random_graphs import cases
from random_graphs.features import features_of, ops_of
from random_graphs.generator import case_of, shrunk

import graphc

LOG = "log.jsonl"


def run(seeds, targets, check, folder, shrink_seconds):
    """Gives a record for each seed, once it is in the folder's log."""
    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        record = _record(seed, targets, check)
        with (folder / LOG).open("a", encoding="utf-8") as log:
            print(json.dumps(record), file=log)
        for target, verdict in record["verdicts"].items():
            if verdict.status == "failed":
                path = folder / f"{target}_{seed}.yaml"
                cases.save(path, _smallest(seed, target, verdict, check, shrink_seconds), target, verdict.reason)
                print(f"{path}: {verdict.reason}", flush=True)
        yield record


def _record(seed, targets, check):
    case = case_of(seed)
    digest = hashlib.sha256(json.dumps(case.spec).encode()).hexdigest()[:16]
    record = {"seed": seed, "case": digest, "verdicts": {}, "seconds": {}, "ops": [], "features": []}
    for target in targets:
        start = time.perf_counter()
        if (verdict := check(case, target)).status == "skipped":
            break
        record["verdicts"][target], record["seconds"][target] = verdict, round(time.perf_counter() - start, 3)
    with contextlib.suppress(graphc.GraphcError):  # each verdict has it
        graph = graphc.load(case.spec)
        record |= {"ops": ops_of(graph), "features": features_of(graph)}
    return record


def _smallest(seed, target, verdict, check, seconds):
    return shrunk(seed, lambda case: check(case, target).kind == verdict.kind, seconds) if seconds else case_of(seed)


def read_log(folder):
    return [json.loads(line) for line in (folder / LOG).read_text(encoding="utf-8").splitlines()]
