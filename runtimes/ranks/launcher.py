"""The worker's side: it starts the ranks, passes each job to all of them, and names the one that dies or hangs."""

from __future__ import annotations

import contextlib
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Iterable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch.distributed
import torch.multiprocessing

from ...compiler.errors import GraphcError, TargetError
from ..process.child import cause_of_exit, last_words
from ..process.serving import MODULES_USED
from ..process.worker import DEFAULT_TIMEOUT
from .rank import Answer, Launch, serve

PATIENCE = 120.0
"""The seconds that a rank waits for the others in one collective, unless the user gave a timeout."""
_GRACE = 3.0
"""After one rank has lost the others, the seconds that they get to say why."""


class Ranks:
    def __init__(self, count: int, device: str, timeout: float, scratch: str) -> None:
        if not torch.distributed.is_available():
            raise TargetError(f"torch {torch.__version__} was built without torch.distributed, which ranks need")
        # A fork spares each rank the import of torch, but is only safe before any threads or devices were used.
        method = "fork" if sys.platform == "linux" and {"runtimes.ranks.launcher", ""} >= MODULES_USED else "spawn"
        context = multiprocessing.get_context(method)
        self._timeout, self._pipes = timeout, [context.Pipe() for _ in range(count)]
        patience = PATIENCE if timeout == DEFAULT_TIMEOUT else min(timeout, 1e6)
        folder = Path(tempfile.mkdtemp(prefix="ranks-", dir=scratch))
        self._launch = Launch(count, device, patience, folder, context.RawArray("d", count))
        arguments = self._launch, [theirs for _, theirs in self._pipes]
        started = torch.multiprocessing.start_processes(serve, arguments, count, join=False, start_method=method)  # type: ignore[attr-defined,no-untyped-call]
        self._processes = started.processes

    def ask(self, method: str, *arguments: Any) -> None:
        """Call a method of `Rank` on all of them. After a TargetError they are gone."""
        try:
            for own, _ in self._pipes:
                own.send((method, arguments))
            self._await()
        except TargetError:
            self.close()
            raise

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join(10)

    def _await(self) -> None:
        answers: dict[int, Answer] = {}
        started = time.monotonic()
        deadline, ranks = started + self._timeout, range(self._launch.count)
        while pending := [rank for rank in ranks if rank not in answers]:
            if (left := deadline - time.monotonic()) <= 0:
                raise TargetError(self._hang(pending, time.monotonic() - started, answers))
            sentinels = [process.sentinel for process in self._processes]
            wait([*sentinels, *(self._pipes[rank][0] for rank in pending)], min(left, 3600))
            for rank, process in enumerate(self._processes):
                if process.exitcode is not None:
                    raise TargetError(f"rank {rank} {cause_of_exit(process.exitcode)}{self._last_words(rank)}")
            for rank in (rank for rank in pending if self._pipes[rank][0].poll()):
                answer = answers[rank] = self._pipes[rank][0].recv()
                if answer.kind == "crashed":
                    raise TargetError(f"rank {rank}: {answer.message}")
                if answer.kind == "left alone":
                    deadline = min(deadline, time.monotonic() + _GRACE)
        for kind, error in (("refused", GraphcError), ("left alone", TargetError)):
            for rank, answer in sorted(answers.items()):
                if answer.kind == kind:
                    if error is GraphcError and any(other.kind == "left alone" for other in answers.values()):
                        self.close()
                    raise error(answer.message if error is GraphcError else self._deserted(rank, answers))

    def _deserted(self, rank: int, answers: dict[int, Answer]) -> str:
        if finished := [other for other, answer in sorted(answers.items()) if answer.kind == "done"]:
            return f"{_named(finished)} finished, and left rank {rank} waiting in a collective"
        return f"rank {rank} lost the other ranks: {answers[rank].message}"

    def _hang(self, pending: list[int], seconds: float, answers: dict[int, Answer]) -> str:
        stuck = [rank for rank in pending if time.monotonic() - self._launch.seen_waiting[rank] > _GRACE / 2]
        others = ", while the others waited" if stuck and len(stuck) < self._launch.count else ""
        if not stuck and (finished := [rank for rank, answer in answers.items() if answer.kind == "done"]):
            return f"{_named(sorted(finished))} finished, and left {_named(pending)} waiting in a collective"
        found = f"{_named(stuck or pending)} gave no result in {seconds:.0f} s{others}"
        return f"{found}; all ranks were stopped; use --timeout to allow more time"

    def _last_words(self, rank: int) -> str:
        with contextlib.suppress(OSError):
            return last_words(self._launch.log(rank).read_bytes())
        return ""


def _named(ranks: Iterable[int]) -> str:
    *first, last = map(str, ranks)
    return f"ranks {', '.join(first)} and {last}" if first else f"rank {last}"


def run(folder: str, device: str, weights: str, runs: list[Any], count: int, timeout: float) -> None:
    """As `jobs.run`, on ranks that last for this job."""
    with contextlib.closing(Ranks(count, device, timeout, str(Path(folder).parent))) as ranks:
        ranks.ask("run", folder, weights, runs)


def run_in_turn(device: str, weights: str, state: str, calls: list[Any], count: int, timeout: float) -> None:
    """As `jobs.run_in_turn`, on ranks that last for this job."""
    with contextlib.closing(Ranks(count, device, timeout, str(Path(weights).parent))) as ranks:
        ranks.ask("run_in_turn", weights, state, calls)
