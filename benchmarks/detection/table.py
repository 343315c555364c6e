"""Plants each fault in one node of the torch target's code, in each dtype, and tabulates who finds it.

graphc runs with its defaults. The two usual checks compare the outputs with the golden's on graphc's first round of
data: cosine above 0.99, and allclose with rtol = atol = the smallest power of ten that the unharmed code passes.
Then it plants the honest twins of the quantised kernels, which must pass.
"""

from __future__ import annotations

import argparse
import functools
import re
import sys
from collections import Counter
from unittest import mock

import torch
from faults import FAULTS, KERNELS, TWINS, Fault, Twin
from models import DEPTH, DTYPES, load

import graphc
from graphc.compiler.targets.base import Target
from graphc.golden import interpreter
from graphc.runtimes.process.worker import Worker
from graphc.verifier.data.variants import Data
from graphc.verifier.diagnose import audit
from graphc.verifier.settings import Settings
from graphc.verifier.verify import verify_targets

GENERATE = Target.generate


def planted(fault: Fault | Twin) -> mock._patch:
    """While it lasts, the torch target writes the fault: in a repeated layer, for the third round alone."""

    def generate(*arguments: object) -> dict:
        files = GENERATE(*arguments)
        # A cache that a layer owns is an attribute in some builds, and an argument in others.
        pattern = re.sub("([kv]_cache)", r"(?:self\\.)?\1", re.escape(fault.old))
        pattern = pattern.replace(r"F\.linear\(", r"(?:widened\(F\.linear, |F\.linear\()")  # in half precision
        match = re.search(f"^( +)(.*?)({pattern})(.*)$", files["model.py"], re.MULTILINE)
        indent, head, old, tail = match.groups()
        new = (re.sub("([kv]_cache)", r"self.\1", fault.new) if "self.k_cache" in old else fault.new).replace("$", old)
        turn = f"next(TURNS) % {DEPTH} == 2" if fault.node.startswith("layers.") else "True"
        edited = f"{indent}if {turn}:\n{indent}    {head}{new}{tail}\n{indent}else:\n    {match[0]}"
        source = files["model.py"].replace(match[0], edited, 1)
        return files | {"model.py": f"{source}\n{KERNELS}\nTURNS = iter(range(10**9))\n"}

    return mock.patch.object(Target, "generate", generate)


@functools.cache
def baseline(model: str, dtype: str) -> tuple[dict, dict, float]:
    """The inputs, the golden's outputs, and the tightest tolerance that the unharmed code passes."""
    graph = load(model, dtype)
    data = Data(graph, None, None, 0, random_state=True)
    tensors = dict(data.tensors(data.variants[0]))
    golden = {v.name: y.double() for v, y in interpreter.run(graph, tensors, graph.dims) if v.name in graph.outputs}
    honest = outputs(graph, tensors)
    return tensors, golden, next(t for t in (10.0**-n for n in range(8, -1, -1)) if close(honest, golden, t))


def outputs(graph: graphc.Graph, tensors: dict) -> dict:
    model = graphc.compile(graph, "torch")
    model.state.update({name: tensors[name] for name in graph.state})
    return {name: y.double() for name, y in model({name: tensors[name] for name in graph.inputs}).items()}


def close(actual: dict, golden: dict, tolerance: float) -> bool:
    return all(torch.allclose(actual[name], golden[name], tolerance, tolerance) for name in golden)


@functools.cache
def declared_unseen(model: str, dtype: str) -> list[tuple[str, str]]:
    return [(fault.node.name, fault.says) for fault in audit.audit(load(model, dtype), Settings()).unseen]


def row(fault: Fault, dtype: str, worker: Worker, counts: Counter[str]) -> str:
    graph, (tensors, golden, tolerance) = load(fault.model, dtype), baseline(fault.model, dtype)
    with planted(fault):
        actual = outputs(graph, tensors)
        (result,) = verify_targets(graph, ["torch"], Settings(), {"torch": worker}).results
    assert result.error is None, f"{fault.name}: {result.error}"
    cosines = (torch.cosine_similarity(actual[name].flatten(), golden[name].flatten(), 0) for name in golden)
    others = {"allclose": not close(actual, golden, tolerance), "cosine": not all(c > 0.99 for c in cosines)}
    if result.first_bad_node == fault.node:
        outcome = "cause" if fault.cause in (result.first_bad.cause or "") else "node"
        counts.update({"found": 1, "conventions": fault.convention, "named": fault.convention and outcome == "cause"})
    elif result.passed and any(n == fault.node and fault.cause in s for n, s in declared_unseen(fault.model, dtype)):
        counts[outcome := "declared"] += 1
    else:
        counts[outcome := "MISSED"] += 1
    if outcome not in ("cause", "declared"):
        print(f"{fault.name}, {dtype}: {result.first_bad or result.status}", file=sys.stderr)
    counts.update(name for name in others if others[name])
    return ", ".join([outcome, *(name[0].upper() for name in others if others[name])])


def twin_cell(twin: Twin, dtype: str, worker: Worker, counts: Counter[str]) -> str:
    with planted(twin):
        (result,) = verify_targets(load(twin.model, dtype), ["torch"], Settings(), {"torch": worker}).results
    counts.update({"twins": 1, "alarms": not result.passed})
    if not result.passed:
        print(f"{twin.name}, {dtype}: {result.error or result.summary}", file=sys.stderr)
    return "passed" if result.passed else result.status.upper()


def main(patterns: list[str], model: str | None) -> int:
    def chosen(edit: Fault | Twin) -> bool:
        return model in (None, edit.model) and bool(re.search("|".join(patterns), edit.name))

    counts: Counter[str] = Counter()
    print(f"| fault | {' | '.join(DTYPES)} |\n|{'---|' * (1 + len(DTYPES))}")
    with Worker() as worker:
        for fault in filter(chosen, FAULTS):
            cells = [row(fault, dtype, worker, counts) if dtype in fault.dtypes else "-" for dtype in DTYPES]
            print(f"| {fault.name} | {' | '.join(cells)} |", flush=True)
        print(f"\n| honest twin | {' | '.join(DTYPES)} |\n|{'---|' * (1 + len(DTYPES))}")
        for twin in filter(chosen, TWINS):
            print(
                f"| {twin.name} | {' | '.join(twin_cell(twin, dtype, worker, counts) for dtype in DTYPES)} |",
                flush=True,
            )
    total = counts["found"] + counts["declared"] + counts["MISSED"]
    print(f"\nOf {total}: graphc finds {counts['found']} at the right node, its audit declares {counts['declared']}")
    print(f"unseen, and {counts['MISSED']} are missed. allclose finds {counts['allclose']}, cosine {counts['cosine']}.")
    print(f"Of the {counts['conventions']} wrong conventions that it finds, it names {counts['named']}.")
    print(f"Of {counts['twins']} honest twins, {counts['alarms']} do not pass.")
    return int(counts["MISSED"] + counts["alarms"] > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="Only the rows whose names hold one of these.")
    parser.add_argument("--model", choices=sorted({fault.model for fault in FAULTS}), help="Only this model's rows.")
    sys.exit(main(**vars(parser.parse_args())))
