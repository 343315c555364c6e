"""What a dump says about itself before any value is judged: the sizes of its run, and whether it holds real numbers."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...compiler import dims
from ...compiler.errors import GraphcError
from ...compiler.ir import Graph, TensorType
from ...golden.sample import Sampler
from ...runtimes.tensors import as_tensor, name_of

_REAL = ("bool", "int8", "int16", "int32", "int64", "uint8", "float16", "bfloat16", "float32", "float64")


def readable(tensors: Mapping[str, Any], name: str, type: TensorType, label: str) -> torch.Tensor:
    """The tensor, if its elements are real numbers. float8 is widened, since torch can do little else with it."""
    found = as_tensor(tensors[name], f"'{name}' in {label}")
    if name_of(found.dtype).startswith("float8"):
        return found.float()
    if name_of(found.dtype) not in _REAL:
        raise GraphcError(f"'{name}' in {label} is {name_of(found.dtype)}, and the graph computes it as {type.dtype}")
    return found


def at_the_sizes_of(graph: Graph, shapes: Sequence[tuple[TensorType, Sequence[int]]]) -> Graph:
    """The graph with the sample sizes that these shapes show, as if `-p` had set them.

    A dim that they do not show keeps its size, or is 1 if that does not fit. If nothing fits, the graph stays as it is.
    """
    found = solved(graph, [pair for type, shape in shapes for pair in _equations(type, shape)])
    if all(graph.dims[name] == size for name, size in found.items()):
        return graph
    for sizes in ({**graph.dims, **found}, dict.fromkeys(graph.dims, 1) | found):
        if all(guard.holds(sizes) for guard in graph.guards):
            with contextlib.suppress(GraphcError):
                Sampler(resized := replace(graph, dims=sizes), 0).inputs(sizes)
                return resized
    return graph


def _equations(type: TensorType, shape: Sequence[int]) -> Iterator[tuple[dims.Size, int]]:
    """A tensor may have its axes merged or split. One that is wrong in a fixed axis shows nothing."""
    if len(shape) != type.rank:
        yield type.numel, torch.Size(shape).numel()
    elif all(size == own for size, own in zip(type.shape, shape, strict=True) if isinstance(size, int)):
        yield from zip(type.shape, shape, strict=True)


def solved(graph: Graph, equations: Sequence[tuple[dims.Size, int]]) -> dict[str, int]:
    """One dim at a time, by a vote, so that a tensor of a wrong shape fails and the others do not."""
    found: dict[str, int] = {}
    while True:
        values = {name: found.get(name) or dims.symbol(name) for name in graph.dims}
        votes = Counter[tuple[str, int]]()
        for (size, number), count in Counter(equations).items():
            for _, name, factor, offset in dims.solving_order([dims.substitute(size, values)]):
                assert isinstance(factor, int) and isinstance(offset, int)
                if not (number - offset) % factor and (number - offset) // factor > 0:
                    votes[name, (number - offset) // factor] += count
        if not votes:
            return found
        found.update([max(votes, key=lambda vote: (votes[vote], graph.dims[vote[0]] == vote[1]))])
