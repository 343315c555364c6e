"""Everything that a user can choose about a run or a verification."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..compiler.errors import GraphcError
from ..compiler.ir import Graph, Node
from ..compiler.targets import Options
from ..runtimes.files.tensor_files import TensorSource, read_tensors
from ..runtimes.process.worker import DEFAULT_TIMEOUT
from .data.harder_variants import add_variants
from .data.variants import Data
from .judge.criterion import WORST_LIMIT, Tolerance
from .judge.rms import RMS_LIMIT
from .progress import Announce, Progress, silent, unheard


@dataclass(frozen=True)
class Settings:
    weights: Mapping[str, Any] | None = None
    inputs: Mapping[str, Any] | None = None
    seed: int = 0
    options: Options = field(default_factory=Options)
    timeout: float = DEFAULT_TIMEOUT
    tolerance: Tolerance | None = None
    progress: Progress = silent
    data: Sequence[str] = ()
    """The harder kinds of data to add: see `harder_variants.KINDS`."""
    seeds: int = 1
    """How many seeds to run."""
    grad: bool = False
    error_maps: bool = False
    nodes: Sequence[str] = ()
    """Patterns of the nodes to check; none for the whole model."""
    allow_tf32: bool = False
    """The given tensors may come from float32 products that were computed in TF32 or HF32."""
    announce: Announce = unheard
    mapping: str | os.PathLike[str] | None = None
    save_mapping: str | os.PathLike[str] | None = None
    """Files that say where each tensor of the graph is among the given ones: one to read, and one to write."""

    @classmethod
    def read(
        cls,
        weights: TensorSource | None,
        inputs: TensorSource | None,
        seed: int,
        device: str,
        fuse: bool,
        options: Mapping[str, Any] | None,
        timeout: float,
        *,
        rtol: float | None = None,
        atol: float | None = None,
        **more: Any,
    ) -> Settings:
        """From the arguments of the command line or of the Python API."""
        if not timeout > 0:
            raise GraphcError(f"the timeout must be above 0, and is {timeout}")
        tolerance = Tolerance.given(rtol, atol)
        found = [None if source is None else read_tensors(source) for source in (weights, inputs)]
        return cls(found[0], found[1], seed, Options(device, fuse, settings=options or {}), timeout, tolerance, **more)

    def each_data(self, graph: Graph, only: Sequence[Node] | None = None) -> Iterator[Data]:
        """The data of each seed in turn, with all of its variants."""
        if self.seeds < 1:
            raise GraphcError(f"trials must be at least 1, and is {self.seeds}")
        for seed in range(self.seed, self.seed + self.seeds):
            self.progress("preparing the data", 0, None)
            data = Data(graph, self.weights, self.inputs, seed, random_state=True, only=only)
            if self.seeds > 1 and not any(data.sampled.values()):
                raise GraphcError(
                    "--trials varies the seed of sampled data, but every tensor is given, so nothing is sampled"
                )
            data.label = f"seed {seed}" if self.seeds > 1 else ""
            add_variants(data, self.data)
            yield data

    @property
    def criterion(self) -> str:
        if self.tolerance is not None:
            return f"rtol {self.tolerance.rtol:g}, atol {self.tolerance.atol:g}"
        return (
            f"RMS error within {RMS_LIMIT:g} yardsticks, each element within {WORST_LIMIT:g}"
            + ", TF32 allowed" * self.allow_tf32
        )

    def origin(self, data: Data) -> str:
        """Where the data came from, and its variants."""
        used = {"weights": data.graph.weights, "inputs": data.graph.inputs}
        parts = [f"{'sampled' if data.sampled[kind] else 'given'} {kind}" for kind in used if used[kind]]
        if any(data.sampled.values()):
            last = self.seed + self.seeds - 1
            parts.append(f"seeds {self.seed} to {last}" if self.seeds > 1 else f"seed {self.seed}")
        labels = f"; rounds: {' | '.join(t.label or 'usual' for t in data.variants)}" if len(data.variants) > 1 else ""
        return (", ".join(parts) or "no data") + labels
