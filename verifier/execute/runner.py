"""Builds a graph for a target and runs it in a worker, through a scratch folder."""

from __future__ import annotations

import contextlib
import itertools
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from torch import Tensor

from ...compiler.artifact import write_files
from ...compiler.errors import GraphcError
from ...compiler.targets.codegen.files import Files
from ...runtimes.files.tensor_files import write_tensors
from ...runtimes.jobs import results_of
from ...runtimes.process.worker import Worker
from ...runtimes.ranks import SPARE_SECONDS
from ..data.variants import Data, Variant


class Runner:
    def __init__(self, data: Data, folder: Path, device: str, timeout: float) -> None:
        self._folder, self._device, self._timeout = folder, device, timeout
        self._variants, self._ranks = data.variants, data.graph.ranks
        self._numbers = itertools.count()

    @contextlib.contextmanager
    def run(
        self, worker: Worker, files: Files, variants: Sequence[Variant], probes: Mapping[str, Tensor] | None = None
    ) -> Iterator[list[Mapping[str, Tensor]]]:
        """The outputs and the state after each of those variants. They can be read until the block ends.

        With `probes` for the outputs, the gradients take the place of the state.
        """
        place = self._folder / f"run{next(self._numbers)}"
        try:
            write_files(place / "artifact", files)
        except OSError as error:
            raise GraphcError(f"cannot write to {place}: {error.strerror}; set TMPDIR to another folder") from None
        state, numbers = self._folder / "state.safetensors", map(self._variants.index, variants)
        runs = [([state, self._folder / f"inputs{i}.safetensors"], place / f"outputs{i}.safetensors") for i in numbers]
        try:
            job = [place / "artifact", self._device, self._folder / "weights.safetensors", runs]
            if self._ranks > 1:
                worker.ask(
                    "runtimes.ranks.launcher:run", self._timeout + SPARE_SECONDS, *job, self._ranks, self._timeout
                )
            elif probes is None:
                worker.ask("runtimes.jobs:run", self._timeout, *job)
            else:
                write_tensors(place / "probes.safetensors", probes)
                worker.ask("runtimes.jobs:differentiate", self._timeout, *job, place / "probes.safetensors")
            yield [results_of(*run) for run in runs]
        finally:
            shutil.rmtree(place, ignore_errors=True)
