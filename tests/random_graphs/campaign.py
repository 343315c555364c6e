"""Gives the cases of many seeds to the targets, and shrinks and writes out those that fail."""

import contextlib
import hashlib
import json
import time
from functools import partial

from random_graphs import cases
from random_graphs.features import features_of, ops_of
from random_graphs.generator import case_of
from random_graphs.shrinking import shrunk

import graphc

LOG = "log.jsonl"


def run(seeds, targets, check, folder, shrink_seconds, scale=1, atb_api="libatb_torch"):
    """Gives a record for each seed, once it is in the folder's log. Graphs for atb alone are drawn to suit it."""
    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        case = case_of(seed, scale, atb_api if list(targets) == ["atb"] else None)._replace(atb_api=atb_api)
        record = {"seed": seed, "scale": scale, **_record(case, targets, check)}
        with (folder / LOG).open("a", encoding="utf-8") as log:
            print(json.dumps(record), file=log)
        for target, verdict in record["verdicts"].items():
            if verdict.status == "failed":
                path = folder / f"{target}_{seed}.yaml"
                smallest = shrunk(case, partial(_fails_alike, check, target, verdict), shrink_seconds)
                reason = verdict.reason if smallest == case else check(smallest, target).reason
                cases.save(path, smallest, target, reason or verdict.reason)
                print(f"{path}: {verdict.reason}", flush=True)
        yield record


def _record(case, targets, check):
    digest = hashlib.sha256(json.dumps(case.spec).encode()).hexdigest()[:16]
    record = {"case": digest, "verdicts": {}, "seconds": {}, "nodes": 0, "ops": [], "features": []}
    for target in targets:
        start = time.perf_counter()
        if (verdict := check(case, target)).status == "skipped":
            break
        record["verdicts"][target], record["seconds"][target] = verdict, round(time.perf_counter() - start, 3)
    with contextlib.suppress(graphc.GraphcError):  # each verdict has it
        graph = graphc.load(case.spec)
        record |= {"nodes": len(graph.nodes), "ops": ops_of(graph), "features": features_of(graph)}
    return record


def _fails_alike(check, target, verdict, case):
    return check(case, target).kind == verdict.kind


def read_log(folder):
    return [json.loads(line) for line in (folder / LOG).read_text(encoding="utf-8").splitlines()]
