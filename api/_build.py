"""`graphc.build`, which imports no framework unless it must."""

from __future__ import annotations

import contextlib
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._load import as_graph, is_whole_model, origin_of, specs_of, weights_for
from .compiler.artifact import record_files, staged, write_files
from .compiler.errors import GraphcError
from .compiler.ir import Graph
from .compiler.manifest import FILE_NAME, FORMAT
from .compiler.passes.expose import matching
from .compiler.precision import Precision
from .compiler.spec.loader import SpecLike
from .compiler.targets import Options, get_target
from .compiler.targets.codegen.files import Files
from .compiler.version import VERSION
from .runtimes.backends.base import get_runtime
from .runtimes.plugins import import_torch

if TYPE_CHECKING:
    from .runtimes.files.tensor_files import TensorSource

_WEIGHTS = "weights.safetensors"
_INDEX = "artifacts.json"
"""The manifest of a folder that holds several artifacts."""

_log = logging.getLogger("graphc")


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

    A checkpoint gives the artifacts `prefill`, `extend` and `decode` in `folder`, with their weights beside them.
    """
    graph = as_graph(graph, tensor_parallel, precision, with_weights=weights is None)
    lowering, device, weights = get_target(target), str(device), weights_for(graph, weights)
    whole, patterns = is_whole_model(graph), [expose] if isinstance(expose, str) else expose
    if whole and inputs is not None:
        raise GraphcError("the specs of a checkpoint take different inputs; to give inputs, pick one spec with --step")
    graphs = specs_of(graph) if whole else {"": graph}
    exposed = {step: matching(each, patterns) for step, each in graphs.items()}
    files = {s: lowering.generate(g, Options(device, fuse, exposed[s], options or {})) for s, g in graphs.items()}
    if datasets and target != "tensorflow":
        raise GraphcError(f"only the tensorflow target writes datasets, and the target is {target}")
    has_weights = weights is not None or sample or lowering.exported is not None
    if has_weights or inputs is not None:
        import_torch()
    with staged(Path(folder), _INDEX if whole else FILE_NAME) as stage:
        write_files(stage, _side_by_side(files, target) if whole else files[""])
        if has_weights:
            _write_weights(list(graphs.values()), stage, weights, seed)
        for step, each in graphs.items():
            if inputs is not None or sample:
                _write_inputs(each, stage / step, inputs, seed)
            with _lent(stage / _WEIGHTS, stage / step) if whole and lowering.exported else contextlib.nullcontext():
                if lowering.needs_finishing:
                    get_runtime(target).export(stage / step, device)
                if datasets:
                    from ._datasets import write_datasets

                    write_datasets(each, stage / step, datasets, seed, exposed[step])
            if whole:
                record_files(stage / step)
    if lowering.exported:
        for step in graphs:
            _log.info("%s", lowering.exported(Path(folder, step)))
        if weights is None and graph.weights:
            _log.info("No weights were given, so the model holds random weights, from seed %d.", seed)
    elif weights is None and origin_of(graph):
        outcome = f"the weights were sampled from seed {seed}" if sample else "no weights were written"
        _log.info("The checkpoint has only its configuration, so %s.", outcome)
    return Path(folder)


def _side_by_side(artifacts: Mapping[str, Files], target: str) -> Files:
    """Each artifact in a folder of its own. Their manifests point to the one file of weights above them."""
    index = {"format": FORMAT, "graphc_version": VERSION, "target": target, "artifacts": list(artifacts)}
    joined: Files = {_INDEX: json.dumps(index)}
    for step, files in artifacts.items():
        manifest = json.loads(files[FILE_NAME]) | {"weights_file": f"../{_WEIGHTS}"}
        own = files | {FILE_NAME: json.dumps(manifest)}
        joined |= {f"{step}/{name}": content for name, content in own.items()}
    return joined


@contextlib.contextmanager
def _lent(file: Path, folder: Path) -> Iterator[None]:
    """For the block, the file is in that folder."""
    moved = file.rename(folder / file.name)
    yield
    moved.rename(file)


def _write_weights(graphs: Sequence[Graph], folder: Path, weights: TensorSource | None, seed: int) -> None:
    from .runtimes.files.tensor_files import read_tensors
    from .verifier.data.shared import shared_weights
    from .verifier.data.variants import save_declared

    save_declared(folder / _WEIGHTS, *shared_weights(graphs, None if weights is None else read_tensors(weights), seed))


def _write_inputs(graph: Graph, folder: Path, inputs: TensorSource | None, seed: int) -> None:
    from .runtimes.files.tensor_files import read_tensors, write_tensors
    from .verifier.data.variants import Data

    given = None if inputs is None else read_tensors(inputs)
    data = Data(graph, None, given, seed, random_state=False)
    start = {name: data.state[name] for name in graph.state if name in (given or ())}
    write_tensors(folder / "inputs.safetensors", {**data.variants[0].inputs, **start})
