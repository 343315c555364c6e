"""Runs contenders in processes of their own, in turns."""

from __future__ import annotations

import contextlib
import math
import platform
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...compiler.errors import GraphcError, TargetError
from ...runtimes.process.worker import Worker
from ..progress import Progress
from .report import Benchmark, Row, Step
from .worker import timing

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "TVM_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)


@dataclass(frozen=True)
class Method:
    threads: int
    processes: int
    """How many times each contender is started afresh."""
    rounds: int
    """How many turns there are in each process."""
    block_seconds: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 < value < float("inf"):
                raise GraphcError(f"{name.replace('_', ' ')} must be above 0, and is {value}")


class Entry:
    """A contender, as the process that runs the race sees it."""

    rows: list[Row]
    """One for each size."""
    generation_seconds: float = 0.0
    """What its build took before a worker was involved."""

    def start(self, worker: Worker, timeout: float, *, first: bool) -> None:
        """Have the worker make and hold its `Contender`."""
        raise NotImplementedError

    def prepare(self, worker: Worker, index: int, timeout: float, *, first: bool) -> float:
        """Run once at that size, and return the seconds. The first process's result is checked for the row."""
        raise NotImplementedError

    def steps(self, profile: Mapping[str, float]) -> list[Step]:
        return [Step(name, seconds) for name, seconds in profile.items()]

    def finish(self, worker: Worker, timeout: float) -> None:
        """Called once the first process is done."""


@dataclass
class Race:
    mode: str
    method: Method
    load_before: float | None
    profile: bool
    timeout: float
    progress: Progress

    def run(self, entries: Sequence[Entry]) -> Benchmark:
        load_before = self.load_before
        environment = dict.fromkeys(_THREAD_VARIABLES, str(self.method.threads))
        for number in range(self.method.processes):
            with contextlib.ExitStack() as stack:
                running = [entry for entry in entries if any(row.status == "timed" for row in entry.rows)]
                self._run_once({entry: stack.enter_context(Worker(environment)) for entry in running}, number)
        rows: list[Row] = []
        for size in zip(*(entry.rows for entry in entries), strict=True):
            for row in size[1:]:
                if row.status == size[0].status == "timed":
                    row.ratio = row.timing.over(size[0].timing)
            rows += size
        machine = {"processor": timing.processor(), "cores": timing.usable_cores(), "system": platform.platform()}
        machine |= {"python": platform.python_version(), "load_before": load_before, "load_after": timing.load()}
        report = Benchmark(self.mode, machine, vars(self.method), rows)
        if (load_before or 0) > timing.usable_cores() / 2:
            report.notes.append(f"The machine was busy before the run (load {load_before:.1f}), which distorts ratios.")
        if self.method.processes == 1 and any(row.ratio for row in rows):
            report.notes.append("With one process each, the intervals of the ratios are too narrow.")
        return report

    def _run_once(self, workers: Mapping[Entry, Worker], number: int) -> None:
        first = not number
        for entry, worker in workers.items():  # so that none is still importing while another builds
            with _crash_of(entry.rows):
                worker.ask("verifier.bench.worker.artifacts:ready", self.timeout)
        for entry, worker in workers.items():
            self.progress(f"{entry.rows[0].label}: building", 0, None)
            with _crash_of(entry.rows):
                seconds = timing.seconds(partial(entry.start, worker, self.timeout, first=first))
                for row in entry.rows if first else ():
                    row.build_seconds = entry.generation_seconds + seconds
        count = max((len(entry.rows) for entry in workers), default=0)
        for index in range(count):
            self.progress(f"process {number + 1} of {self.method.processes}, sizes timed", index, count)
            self._time_size({e: w for e, w in workers.items() if e.rows[index].status == "timed"}, index, first)
        for entry, worker in workers.items() if first else ():
            if entry.rows[-1].status == "timed":
                entry.finish(worker, self.timeout)

    def _time_size(self, workers: Mapping[Entry, Worker], index: int, first: bool) -> None:
        for entry, worker in workers.items():
            with _crash_of(entry.rows[index:]):
                worker.ask("forget_peak_memory", self.timeout)
                seconds = entry.prepare(worker, index, self.timeout, first=first)
                if first:
                    entry.rows[index].build_seconds = (entry.rows[index].build_seconds or 0) + seconds

        def block(entry: Entry) -> list[float]:
            if entry.rows[index].status == "timed":
                with _crash_of(entry.rows[index:]):
                    return list(workers[entry].ask("block", self.timeout, self.method.block_seconds))
            return []

        for entry, blocks in timing.take_turns({e: partial(block, e) for e in workers}, self.method.rounds).items():
            row = entry.rows[index]
            row.timing.processes.append(blocks)
            if first and row.status == "timed":
                with _crash_of(entry.rows[index:]):
                    row.outcome = workers[entry].ask("outcome", self.timeout)
                    if (losses := row.outcome.get("losses")) and not math.isfinite(losses[-1]):
                        step = next(step for step, loss in enumerate(losses, 1) if not math.isfinite(loss))
                        row.status, row.check = "failed", f"the loss is {losses[step - 1]} at step {step}"
                    found: Any = workers[entry].ask("profile", self.timeout) if self.profile else None
                    row.profile = found and sorted(entry.steps(found), key=lambda step: -step.seconds)


@contextlib.contextmanager
def _crash_of(rows: Sequence[Row]) -> Iterator[None]:
    """A crash is the result of these rows, and the other contenders go on."""
    try:
        yield
    except TargetError as error:
        for row in rows:
            if row.status == "timed":
                row.status, row.check = "crashed", str(error)
