"""Judges dumps whose tensors have random names, in a random order.

`faults` plants each fault of `table.py` and dumps every tensor of a run, with its inputs and its starting state.
As in that table, the rounds of data are tried until one fails.
`honest` dumps the unharmed code and the honest twins, whole and in part. `time` matches and judges a 30-layer dump.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import random
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from faults import FAULTS, TWINS, Fault, Twin
from models import DTYPES, MODELS, load
from table import planted

import graphc
from graphc.compiler.passes.expose import expose
from graphc.runtimes.files.tensor_files import BEFORE, read_tensors, write_tensors
from graphc.verifier.against import verify_given, verify_tensors
from graphc.verifier.matching import match
from graphc.verifier.report.verification import Result
from graphc.verifier.settings import Settings

Tensors = dict[str, torch.Tensor]
PARTS: dict[str, Callable[[str, random.Random], bool]] = {
    "every tensor": lambda name, chance: True,
    "a random half": lambda name, chance: chance.random() < 0.5,
    "layer outputs": lambda name, chance: bool(re.fullmatch(r"layers\.\d+\.(y|layer_out)", name)),
    "outputs": lambda name, chance: False,
}
SPARSE = ("layer outputs", "outputs")
"""In these dumps the inputs and the starting state keep their names."""


class Round(NamedTuple):
    weights: Tensors
    given: Tensors
    """The inputs and the starting state."""


def rounds_of(graph: graphc.Graph, seed: int) -> Iterator[Round]:
    """The rounds of data that `graphc verify` runs by default. Some faults show only in one of the later rounds."""
    data = next(Settings(seed=seed).each_data(graph))
    for variant in data.variants:
        tensors = data.tensors(variant)
        given = {name + BEFORE * (name in graph.updates): tensors[name] for name in (*graph.inputs, *graph.state)}
        yield Round({name: tensors[name] for name in graph.weights}, given)


def run(graph: graphc.Graph, edit: Fault | Twin | None, data: Round) -> Tensors:
    """Every tensor that the torch target computes, and its final state."""
    exposed = expose(graph, [value.name for value in graph.computed() if not value.state])
    with planted(edit) if edit else contextlib.nullcontext():
        model = graphc.compile(exposed, "torch", data.weights)
    start = {key.removesuffix(BEFORE): tensor.clone() for key, tensor in data.given.items()}
    model.state.update({name: start[name] for name in graph.state})
    return model({name: start[name] for name in graph.inputs}) | {name: model.state[name] for name in graph.updates}


def nameless(tensors: Tensors, chance: random.Random) -> Tensors:
    return {f"{chance.getrandbits(48):012x}": tensor for tensor in chance.sample(list(tensors.values()), len(tensors))}


def judged(graph: graphc.Graph, tensors: Tensors, data: Round) -> Result:
    """Without the advice on precision, which is no part of the verdict."""
    return verify_given(graph, tensors, Settings(data.weights), ()).results[0]


def faults(chosen: Callable[[str], bool], seed: int) -> bool:
    counts, chance = Counter[str](), random.Random(seed)
    print("| fault | dtype | without names | with names |\n|---|---|---|---|")
    for fault, dtype in ((f, dtype) for f in FAULTS for dtype in f.dtypes if chosen(f"{f.name}, {dtype}")):
        graph = load(fault.model, dtype)
        for data in rounds_of(graph, seed):
            tensors = data.given | run(graph, fault, data)
            if (result := judged(graph, nameless(tensors, chance), data)).status == "failed":
                break
        counts.update(all=1, found=result.first_bad_node == fault.node)
        if result.first_bad_node != fault.node:
            named = (judged(graph, data.given | run(graph, fault, data), data) for data in rounds_of(graph, seed))
            by_name = next((each for each in named if each.status == "failed"), None)
            counts.update(by_name=by_name is not None and by_name.first_bad_node == fault.node)
            cells = (f"failed at {r.first_bad_node}" if r and r.first_bad else "not found" for r in (result, by_name))
            print(f"| {fault.name} | {dtype} | {' | '.join(cells)} |", flush=True)
    print(f"\nOf {counts['all']} faults, {counts['found']} are found at their node without names.")
    print(f"Of the others, {counts['by_name']} are found with names.\n")
    return counts["found"] >= 0.95 * counts["all"]


def honest(chosen: Callable[[str], bool], seed: int) -> bool:
    counts, chance = {part: Counter[str]() for part in PARTS}, random.Random(seed)
    programs = [(name, name, None) for name in (*MODELS, "quantized")] + [(t.name, t.model, t) for t in TWINS]
    for (name, model, twin), dtype in itertools.product(programs, DTYPES):
        if not chosen(f"{name}, {dtype}"):
            continue
        graph = load(model, dtype)
        data = next(rounds_of(graph, seed))
        given, computed = data.given, run(graph, twin, data)
        for part, keeps in list(PARTS.items())[: 1 if twin else None]:
            kept = {key: x for key, x in computed.items() if key in graph.results() or keeps(key, chance)}
            dump = given | nameless(kept, chance) if part in SPARSE else nameless(given | kept, chance)
            result = judged(graph, dump, data)
            counts[part].update([result.status, "runs"])
            if not result.passed:
                by_name = judged(graph, given | kept, data).status
                print(f"{name}, {dtype}, {part}: {result.summary} With names: {by_name}.", file=sys.stderr)
    print("| dump | honest runs | passed | inconclusive | failed |\n|---|---|---|---|---|")
    for part, own in counts.items():
        print(f"| {part} | {own['runs']} | {own['passed']} | {own['inconclusive']} | {own['failed']} |")
    print()
    return not any(own["failed"] for own in counts.values())


def timed(chosen: Callable[[str], bool], seed: int) -> bool:
    """In CPU seconds, from a file. The judge gets the tensors that the matching gave."""
    print("| model | dump | tensors | matching, s | judging, s | ratio |\n|---|---|---|---|---|---|")
    small = MODELS["llama_prefill"] | {"depth": 30}
    ratios, chance = [], random.Random(seed)
    for name, params in (("hidden size 192", small), ("SmolLM2's sizes", {"blocks": 8})):
        if not chosen(name):
            continue
        graph = graphc.load("llama_prefill", params, "bfloat16")
        data = next(rounds_of(graph, seed))
        settings, given, computed = Settings(data.weights), data.given, run(graph, None, data)
        for part in ("every tensor", "layer outputs"):
            kept = {key: x for key, x in computed.items() if key in graph.outputs or PARTS[part](key, chance)}
            kept |= {key: x for key, x in given.items() if key in graph.inputs or key.removesuffix(BEFORE) in kept}
            with tempfile.TemporaryDirectory() as folder:
                write_tensors(path := Path(folder, "dump.safetensors"), nameless(kept, chance))
                start = time.process_time()
                matching = match(graph, read_tensors(path), settings, {})
                middle = time.process_time()
                report = verify_tensors(graph, matching.tensors, "dump", settings)
                seconds = middle - start, time.process_time() - middle
            assert report.passed and not report.results[0].unmatched, report
            ratios.append(seconds[0] / seconds[1])
            print(f"| {name} | {part} | {len(kept)} | {seconds[0]:.2f} | {seconds[1]:.2f} | {ratios[-1]:.2f} |")
    return max(ratios, default=0) <= 1


STAGES = {"faults": faults, "honest": honest, "time": timed}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="Only the rows whose name or dtype holds one of these.")
    parser.add_argument("--stage", choices=STAGES, action="append", help="Only these. By default, all.")
    parser.add_argument("--seed", type=int, default=1, help="Of the data, the names and the order.")
    options = parser.parse_args()
    pattern = re.compile("|".join(options.patterns))
    met = [STAGES[stage](lambda row: bool(pattern.search(row)), options.seed) for stage in options.stage or STAGES]
    sys.exit(int(not all(met)))
