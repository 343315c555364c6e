"""`graphc.build`, which imports no framework unless it must."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .compiler.artifact import staged, write_files
from .compiler.errors import GraphcError
from .compiler.ir import Graph
from .compiler.parallel import on_ranks
from .compiler.passes.expose import matching
from .compiler.precision import Precision, with_precision
from .compiler.spec.loader import SpecLike, load
from .compiler.targets import Options, get_target
from .runtimes.backends.base import get_runtime
from .runtimes.plugins import import_torch

if TYPE_CHECKING:
    from .runtimes.files.tensor_files import TensorSource

_log = logging.getLogger("graphc")


def as_graph(graph: Graph | SpecLike, ranks: int | None = None, precision: Precision | None = None) -> Graph:
    loaded = with_precision(graph, precision) if isinstance(graph, Graph) else load(graph, precision=precision)
    return loaded if ranks is None else on_ranks(loaded, ranks)


def build(
    graph: Graph | SpecLike,
    target: str,
    folder: str | os.PathLike[str],
    *,
    weights: TensorSource | None = None,
    inputs: TensorSource | None = None,
    sample: bool = False,
    seed: int = 0,
    device: str = "cpu",
    expose: Sequence[str] = (),
    fuse: bool = True,
    options: Mapping[str, Any] | None = None,
    datasets: Sequence[int] = (),
    tensor_parallel: int | None = None,
    precision: Precision | None = None,
) -> Path:
    """Write the target's artifact to `folder`, and return that path.

    Given `weights` and `inputs` are written beside the source; with `sample`, those not given are made from `seed`.
    A format that holds its weights always gets some. `expose` holds shell-style patterns of tensors to add to the
    outputs. `options` are the target's own. For tensorflow, `datasets` are batch sizes to write JSON test data for.
    `tensor_parallel` is the number of ranks to divide the spec's `shard` marks among. `precision` is as in `load`.
    What was exported is reported to the logger `graphc`, at the level INFO.
    """
    graph, lowering, device = as_graph(graph, tensor_parallel, precision), get_target(target), str(device)
    exposed = matching(graph, [expose] if isinstance(expose, str) else expose)
    files = lowering.generate(graph, Options(device, fuse, exposed, options or {}))
    if datasets and target != "tensorflow":
        raise GraphcError(f"only the tensorflow target writes datasets, and the target is {target}")
    if weights is not None or inputs is not None or sample or lowering.exported:
        import_torch()
    with staged(Path(folder)) as stage:
        write_files(stage, files)
        if weights is not None or sample or lowering.exported:
            _write_weights(graph, stage, weights, seed)
        if inputs is not None or sample:
            _write_inputs(graph, stage, inputs, seed)
        if lowering.needs_finishing:
            get_runtime(target).export(stage, device)
        if datasets:
            from ._datasets import write_datasets

            write_datasets(graph, stage, datasets, seed, exposed)
    if lowering.exported:
        _log.info("%s", lowering.exported(Path(folder)))
        if weights is None and graph.weights:
            _log.info("No weights were given, so the model holds sampled ones, from seed %d.", seed)
    return Path(folder)


def _write_weights(graph: Graph, folder: Path, weights: TensorSource | None, seed: int) -> None:
    from .golden.sample import Sampler
    from .runtimes.files.tensor_files import read_tensors
    from .verifier.data.binding import Checkpoint
    from .verifier.data.variants import save_declared

    found = Sampler(graph, seed) if weights is None else Checkpoint(graph, read_tensors(weights))
    save_declared(folder / "weights.safetensors", found, graph.weights)


def _write_inputs(graph: Graph, folder: Path, inputs: TensorSource | None, seed: int) -> None:
    from .runtimes.files.tensor_files import read_tensors, write_tensors
    from .verifier.data.variants import Data

    given = None if inputs is None else read_tensors(inputs)
    data = Data(graph, None, given, seed, random_state=False)
    start = {name: data.state[name] for name in graph.state if name in (given or ())}
    write_tensors(folder / "inputs.safetensors", {**data.variants[0].inputs, **start})
