"""Runs each case on the device and on the simulator, and judges both against the golden."""

from __future__ import annotations

import contextlib
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compiler.errors import TargetError, UnsupportedError
from ...compiler.spec import loader
from ...compiler.targets import get_target
from ...compiler.targets.codegen.files import Files
from ...golden import interpreter
from ...runtimes.process.serving import describe_error
from ...runtimes.process.worker import Worker
from ..data.variants import Data, Variant
from ..execute.runner import Runner
from ..judge.tensors import EndToEnd, NodeByNode
from ..report.verification import Finding
from ..settings import Settings
from ..verify import same_bits

Tensors = Mapping[str, Tensor]
STATUSES = ("passed", "inconclusive", "failed", "crashed", "refused", "not run")
MOST_OPS_CRASHED = 10
"""When the cases of this many ops crash with no other result between them, the device is not working."""


class OpCase(NamedTuple):
    op: str
    name: str
    spec: Mapping[str, Any]
    """With its dtype."""


@dataclass
class Side:
    """What the device, or the simulator, made of one case."""

    error: str | None = None
    runs: list[Tensors] = field(default_factory=list)
    """The outputs and the state of each variant."""
    findings: list[list[Finding]] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def status(self) -> str:
        found = (finding.status for findings in self.findings for finding in findings)
        return "crashed" if self.error is not None else max(found, key=STATUSES.index)

    @property
    def worst(self) -> Finding | None:
        """A finding that has the status, and the largest error."""
        found = (finding for findings in self.findings for finding in findings if finding.status == self.status)
        return max(found, key=lambda finding: finding.rms_yardsticks or 0, default=None)


@dataclass
class Outcome:
    case: OpCase
    status: str
    """That of the device, if the case ran."""
    reason: str | None = None
    device: Side | None = None
    simulator: Side | None = None
    difference: float | None = None
    """The largest relative L2 distance between a result of the device and of the simulator. 0 means equal bits."""
    evidence: Mapping[str, Tensors] = field(default_factory=dict)
    """Unless both passed: the data and the results of one variant, by the name of their file."""
    source: str = ""
    """The generated `model.py`."""

    @property
    def agrees(self) -> bool:
        if self.simulator is None:
            return self.status != "crashed"
        return self.status == self.simulator.status == "passed"


class Process(contextlib.AbstractContextManager["Process"]):
    """A worker that is replaced after any error, since a device that has raised one may refuse all later work."""

    def __init__(self, device: str, timeout: float) -> None:
        self.device, self.timeout, self.worker = device, timeout, Worker()

    def __exit__(self, *_: object) -> None:
        self.worker.__exit__()

    def run(self, runner: Runner, files: Files, expected: Sequence[EndToEnd]) -> Side:
        start = time.monotonic()
        try:
            with runner.run(self.worker, files, [each.variant for each in expected]) as runs:
                side = Side(runs=[{name: tensor.clone() for name, tensor in run.items()} for run in runs])
        except TargetError as error:
            side = Side(error=error.message)
            self.worker.__exit__()  # its next job starts a new process
        side.seconds = time.monotonic() - start
        side.findings = [each.judge(run, None) for each, run in zip(expected, side.runs, strict=False)]
        return side


def run_cases(cases: Sequence[OpCase], device: Process, settings: Settings) -> Iterator[Outcome]:
    """An outcome for each case in turn. It ends early if the device stops working."""
    crashed: set[str] = set()
    with Process("cpu", device.timeout) as simulator:
        for number, case in enumerate(cases):
            settings.progress("running the op cases", number, len(cases))
            try:
                outcome = _run_case(case, device, simulator, settings)
            except Exception as error:  # a fault of graphc with this host's torch must not cost the other cases
                place = traceback.extract_tb(error.__traceback__)[-1]
                reason = f"graphc itself failed at {place.filename}:{place.lineno}, with {describe_error(error)}"
                outcome = Outcome(case, "crashed", reason)
            yield outcome
            if outcome.device:
                crashed = crashed | {case.op} if outcome.status == "crashed" else set()
            if len(crashed) == MOST_OPS_CRASHED:
                return


def _run_case(case: OpCase, on_device: Process, on_simulator: Process, settings: Settings) -> Outcome:
    graph = loader.load(case.spec)
    try:
        files = get_target("atb").generate(graph, settings.options)
    except UnsupportedError as error:
        return Outcome(case, "refused", error.message)
    data = next(Settings().each_data(graph))
    with data.stored() as folder:
        expected = [EndToEnd(data, variant, lambda: None) for variant in data.variants]
        device, simulator = (
            each.run(Runner(data, folder, each.device, each.timeout), files, expected)
            for each in (on_device, on_simulator)
        )
    outcome = Outcome(case, device.status, device.error, device, simulator, source=str(files["model.py"]))
    if device.runs and simulator.runs:
        pairs = zip(device.runs, simulator.runs, strict=True)
        outcome.difference = max(_distance(ours[name], theirs[name]) for ours, theirs in pairs for name in theirs)
    if not outcome.agrees:
        _explain(outcome, data, device, simulator)
    device.runs, simulator.runs = [], []
    return outcome


def _distance(ours: Tensor, theirs: Tensor) -> float:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return float("inf")
    if same_bits(ours, theirs):
        return 0.0
    x, y = ours.double(), theirs.double()
    apart = (x - y).masked_fill((x == y) | (x.isnan() & y.isnan()), 0).norm()
    size = y.nan_to_num(0, 0, 0).norm().clamp_min(torch.finfo(torch.float64).tiny)
    return float((apart / size).nan_to_num(float("inf"), float("inf")))


def _explain(outcome: Outcome, data: Data, device: Side, simulator: Side) -> None:
    """Keep the variant that shows the disagreement, and look for the cause of wrong values."""
    wrong = simulator if device.status == "passed" else device
    place = next((n for n, findings in enumerate(wrong.findings) if any(f is wrong.worst for f in findings)), 0)
    variant = data.variants[place]
    results = {name: side.runs[place] for name, side in (("device", device), ("simulator", simulator)) if side.runs}
    declared = dict(data.tensors(variant))
    weights = {name: declared.pop(name) for name in data.graph.weights}
    outcome.evidence = {"weights": weights, "inputs": declared, "golden": _golden(data, variant), **results}
    if device.status != "passed" and (worst := device.worst):
        nodes = NodeByNode(data, variant, None)
        nodes.judge(data.graph.nodes, results["device"], lambda: None)
        cause = next(filter(None, (finding.cause for finding in nodes.findings)), None)
        device.findings[place] = [replace(f, cause=cause) if f is worst else f for f in device.findings[place]]
        outcome.reason = f"'{worst.tensor}': {worst.reason}" + (f". Cause: {cause}" if cause else "")


def _golden(data: Data, variant: Variant) -> Tensors:
    computed = interpreter.run(data.graph, data.tensors(variant), variant.sizes)
    found = {value.name: interpreter.dense(held, value.dtype) for value, held in computed}
    return {name: found[value.name] for name, value in data.graph.results().items() if value.name in found}
