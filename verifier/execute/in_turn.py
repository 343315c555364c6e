"""Runs calls of several artifacts one after another in a worker. They share their weights and their state."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from ...compiler.artifact import write_files
from ...compiler.errors import GraphcError, TargetError
from ...compiler.targets.codegen.files import Files
from ...runtimes.files.tensor_files import read_tensors, write_tensors
from ...runtimes.process.worker import Worker
from ...runtimes.ranks import SPARE_SECONDS


@dataclass(frozen=True)
class InTurn:
    folder: Path
    """It holds weights.safetensors, and the starting state in state.safetensors."""
    calls: Sequence[tuple[str, Mapping[str, Tensor]]]
    """The name of each call's artifact, and its inputs."""
    device: str
    ranks: int
    timeout: float

    @contextlib.contextmanager
    def run(
        self, worker: Worker, artifacts: Mapping[str, Files]
    ) -> Iterator[tuple[list[Mapping[str, Tensor]], str | None]]:
        """The outputs and the state after each call that ended, and why the next one did not.

        Each artifact is loaded once. The tensors can be read until the block ends.
        """
        place, crash = Path(tempfile.mkdtemp(prefix="run", dir=self.folder)), None
        try:
            try:
                for name, files in artifacts.items():
                    write_files(place / name, files)
            except OSError as error:
                raise GraphcError(f"cannot write to {place}: {error.strerror}; set TMPDIR to another folder") from None
            calls = []
            for number, (name, inputs) in enumerate(self.calls):
                write_tensors(source := place / f"inputs{number}.safetensors", inputs)
                calls.append((place / name, source, place / f"outputs{number}.safetensors"))
            job = [self.device, self.folder / "weights.safetensors", self.folder / "state.safetensors", calls]
            try:
                if self.ranks > 1:
                    longer = self.timeout + SPARE_SECONDS
                    worker.ask("runtimes.ranks.launcher:run_in_turn", longer, *job, self.ranks, self.timeout)
                else:
                    worker.ask("runtimes.jobs:run_in_turn", self.timeout, *job)
            except TargetError as error:
                crash = str(error)
            ended = [path for _, _, path in calls if path.exists()]
            yield [*map(read_tensors, ended[: len(calls) - bool(crash)])], crash
        finally:
            shutil.rmtree(place, ignore_errors=True)
