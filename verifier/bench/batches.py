"""The data of training: batches of inputs, each with the labels for the graph's first output."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...compiler import dims
from ...compiler.errors import GraphcError, suggest
from ...compiler.ir import Graph
from ...compiler.passes import drop_dead_nodes
from ...golden.interpreter import torch_dtype
from ...golden.sample import Sampler
from ...runtimes.tensors import as_tensor, conform
from ...runtimes.training import LABELS, LOSSES
from ..data.variants import Data

Batch = dict[str, Tensor]


def choose_loss(graph: Graph, given: Mapping[str, Any] | None, asked: str | None) -> str:
    """By default cross entropy, over the last axis; but mean squared error for float labels or a single column."""
    if asked is not None and asked not in LOSSES:
        raise GraphcError(f"unknown loss '{asked}'" + suggest(asked, LOSSES, list_up_to=len(LOSSES)))
    if LABELS in graph.declarations():
        raise GraphcError(f"training keeps the name '{LABELS}' for itself, and {graph.name} declares it")
    if half := [name for name, weight in graph.weights.items() if weight.type.dtype.is_half]:
        raise GraphcError(
            f"Adam needs float32 weights, and '{half[0]}' is not; use --dtype float32, with --amp if you like"
        )
    name, output = next(iter(graph.outputs.items()))
    first = drop_dead_nodes(replace(graph, outputs={name: output}, updates={}))
    read = {value.name for node in first.nodes for value in node.inputs if value.dtype.is_float}
    if not output.dtype.is_float or not read & graph.weights.keys():
        raise GraphcError(
            f"training fits the first output, and '{name}' is not a float tensor that depends on a float weight"
        )
    if given is not None and LABELS not in given:
        raise GraphcError(f"to train on given inputs, the file also needs '{LABELS}': what '{name}' should be")
    classes = output.rank and output.shape[-1] != 1
    if asked == "cross_entropy" and not classes:
        raise GraphcError(f"cross entropy needs classes along the last axis, and '{name}' is {output.type}")
    floats = given is not None and as_tensor(given[LABELS], f"'{LABELS}'").is_floating_point()
    return asked or ("cross_entropy" if classes and not floats else "mse")


def sampled_batches(graph: Graph, sizes: Mapping[str, int], loss: str, seed: int, count: int) -> list[Batch]:
    output, generator = next(iter(graph.outputs.values())), torch.Generator().manual_seed(seed % 2**63)
    shape, batches = dims.concrete(output.shape, sizes), []
    for number in range(count):
        if loss == "mse":
            labels = torch.randn(shape, generator=generator, dtype=torch_dtype(output.dtype))
        else:
            labels = torch.randint(shape[-1], shape[:-1], generator=generator)
        batches.append(Sampler(graph, seed + number).inputs(sizes) | {LABELS: labels})
    return batches


def given_batches(whole: Data, labels: Any, sizes: Mapping[str, int], loss: str) -> list[Batch]:
    """The data in order, cut along the free dim that leads the output. A graph with no such dim takes it whole."""
    graph, (variant,) = whole.graph, whole.variants
    name, output = next(iter(graph.outputs.items()))
    shape = dims.concrete(output.shape, variant.sizes)
    wanted = shape if loss == "mse" else shape[:-1]
    labels = conform(labels, torch_dtype(output.dtype) if loss == "mse" else torch.int64, f"'{LABELS}'")
    if labels.squeeze().shape != tuple(size for size in wanted if size != 1):
        raise GraphcError(f"'{LABELS}' has shape {list(labels.shape)}, and {loss} on '{name}' needs {list(wanted)}")
    if loss != "mse" and not 0 <= labels.min() <= labels.max() < shape[-1]:
        raise GraphcError(
            f"'{LABELS}' runs from {labels.min()} to {labels.max()}, and '{name}' has {shape[-1]} classes"
        )
    tensors = {**variant.inputs, LABELS: labels.reshape(wanted)}
    dim = str(output.shape[0]) if wanted else None
    cut = {LABELS, *(key for key, input in graph.inputs.items() if list(map(str, input.type.shape[:1])) == [dim])}
    others = [size for key, input in graph.inputs.items() for size in input.type.shape[key in cut :]]
    packed = [key for key in whole.sampler.with_lengths() if key not in cut]
    if dim is None or dim not in sizes or dim in dims.symbols(*others) or packed:
        return [tensors]
    starts = range(0, wanted[0], sizes[dim])
    return [{key: x[start : start + sizes[dim]] if key in cut else x for key, x in tensors.items()} for start in starts]
