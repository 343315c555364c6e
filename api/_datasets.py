"""Test data for a frozen TensorFlow graph: sampled inputs and the golden's outputs, as JSON, for each batch size."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from .compiler import dims
from .compiler.artifact import write_files
from .compiler.errors import GraphcError, listing
from .compiler.ir import Graph
from .compiler.passes.expose import expose
from .compiler.tensor_tables import read_names
from .golden import interpreter
from .golden.sample import Sampler
from .runtimes.files.tensor_files import read_tensors
from .verifier.data.variants import Data


def write_datasets(graph: Graph, folder: Path, batch_sizes: Sequence[int], seed: int, exposed: Sequence[str]) -> None:
    """`folder` holds the exported artifact, whose weights the outputs are computed with."""
    batch = _batch_dim(graph)
    if not (folder / "model.pb").exists():
        cause = "has state" if graph.state else "is too large"
        raise GraphcError(f"datasets need a frozen model.pb, but {graph.name} {cause} and is a SavedModel")
    graph, sampler = expose(graph, exposed), Sampler(graph, seed)
    weights = read_tensors(folder / "weights.safetensors")
    for size in batch_sizes:
        if type(size) is not int or size < 1:
            raise GraphcError(f"the batch size of a dataset must be an integer of 1 or more, but is {size!r}")
        try:
            inputs = sampler.inputs({**graph.dims, batch: size})
            outputs = _golden(Data(graph, weights, inputs, seed, random_state=False))
        except GraphcError as error:
            raise GraphcError(f"there is no dataset with {batch} = {size}: {error.message}", error.span) from None
        for side, tensors in (("input", inputs), ("output", outputs)):
            pairs = zip(read_names(folder / f"{side}_tensors.csv"), tensors.values(), strict=True)
            text = json.dumps({name: tensor.tolist() for name, tensor in pairs})
            write_files(folder, {f"dataset/{side}_tensor_datas_{size}.json": text})


def _batch_dim(graph: Graph) -> str:
    """The dim called `batch`, else the only one, else the only one that leads an input."""
    leading = dims.symbols(*(size for declared in graph.inputs.values() for size in declared.type.shape[:1]))
    for candidates in (graph.dims.keys() & {"batch"}, graph.dims, leading):
        if len(candidates) == 1:
            return next(iter(candidates))
    found = f"has {listing(graph.dims)}; call one of them 'batch'" if graph.dims else "has no free dim"
    raise GraphcError(f"datasets need a free batch size, but {graph.name} {found}")


def _golden(data: Data) -> Mapping[str, Tensor]:
    graph, (variant,) = data.graph, data.variants
    given, wanted = data.tensors(variant), {value.name for value in graph.outputs.values()}
    computed = interpreter.run(graph, given, variant.sizes)
    found = {value.name: interpreter.dense(held, value.dtype) for value, held in computed if value.name in wanted}
    return {name: (found if value.name in found else given)[value.name] for name, value in graph.outputs.items()}
