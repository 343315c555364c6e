"""Makes the dumps of tensor parallel ranks into one dump of whole tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ....compiler.dims import concrete
from ....compiler.ir import Graph, Sharding
from ....compiler.manifest import slices_of
from ....compiler.parallel.plan import plan
from ....runtimes.files.dumps import Dump
from ....runtimes.files.lazy import Lazy

Shape = tuple[int, ...]
_APART = 0.1
"""The relative distance from which two ranks hold different tensors, and not two roundings of one."""
_TINY = 1e-30


def is_tensor_parallel(dump: Dump, inputs: Sequence[str]) -> bool:
    """Such ranks get the same inputs, and compute different slices. `inputs` has keys of the first rank."""
    twins = _twins(dump)
    if any(key not in twins or _differ(dump, twins[key], 0.0) for key in inputs):
        return False
    return any(_differ(dump, keys, _APART) for key, keys in twins.items() if dump.entries[key].role == "output")


def of_whole_tensors(graph: Graph, sizes: Mapping[str, int], dump: Dump) -> Dump:
    """A tensor that all ranks hold comes from the first rank. Slices are joined in each way that the graph shards them.

    The partial sums before an all-reduce are left out: they have the shape of a tensor of the graph, and other values.
    The results of the last call are no partial sums, so they stay however much the ranks differ.
    """
    ranks, shardings = graph.ranks, plan(graph).shardings
    ways: dict[tuple[Shape, Sharding], Shape] = {}
    for value in graph.computed():
        if (sharding := shardings.get(value.name)) and not value.state:
            whole, axis = concrete(value.shape, sizes), sharding.axis
            own = sum(map(len, slices_of(sharding.parts, whole[axis], 0, ranks, sharding.copies)))
            ways[whole, sharding] = (*whole[:axis], own, *whole[axis + 1 :])
    readers: dict[str, Callable[[], Tensor]] = {}
    copies: dict[int, dict[str, Callable[[], Tensor]]] = {rank: {} for rank in range(1, ranks)}
    entries, headers, last = {}, {}, max(entry.call for entry in dump.entries.values() if entry.rank == 0)
    for key, keys in _twins(dump).items():
        entry, shape = replace(dump.entries[key], same_as=None), dump.shape(key)
        if entry.role == "weight" or (entry.role == "input" and entry.scope is None):
            continue
        if any(dump.shape(other) != shape for other in keys):
            continue
        fitting, apart = [way for way, own in ways.items() if _rows(own) == _rows(shape)], _apart(dump, keys)
        if max(apart) <= _APART or (entry.call == last and entry.role == "output" and not fitting):
            entries[key], readers[key], headers[key] = entry, dump.tensors.readers[key], dump.tensors.headers[key]
            for rank in (rank for rank, distance in enumerate(apart) if distance):
                copies[rank][key] = dump.tensors.readers[keys[rank]]
            continue
        for number, (whole, sharding) in enumerate(fitting):
            name = f"{key} of all ranks" + f" (joined in way {number + 1})" * bool(number)
            entries[name], headers[name] = entry, (dump.dtype(key), whole)
            readers[name] = partial(_joined, dump, keys, ways[whole, sharding], whole, sharding)
    others = {rank: Lazy(own) for rank, own in copies.items()}
    return replace(dump, tensors=Lazy(readers, headers), entries=entries, copies=others)


def _rows(shape: Shape) -> tuple[int, int]:
    """The first size above 1, and the number of elements."""
    return next((size for size in shape if size > 1), 1), math.prod(shape)


def _joined(dump: Dump, keys: Sequence[str], own: Shape, whole: Shape, sharding: Sharding) -> Tensor:
    found = torch.empty(whole, dtype=getattr(torch, dump.dtype(keys[0])))
    for rank, key in reversed(list(enumerate(keys))):  # a share that several ranks hold comes from the first of them
        runs = slices_of(sharding.parts, whole[sharding.axis], rank, len(keys), sharding.copies)
        found.index_copy_(sharding.axis, torch.tensor([i for run in runs for i in run]), dump.tensors[key].reshape(own))
    return found


def _differ(dump: Dump, keys: Sequence[str], limit: float) -> bool:
    return len({dump.shape(key) for key in keys}) > 1 or max(_apart(dump, keys)) > limit


def _apart(dump: Dump, keys: Sequence[str]) -> list[float]:
    """The relative distance of each rank's tensor from the first. It is 0 only if they are equal."""
    first, found = dump.tensors[keys[0]].float(), [0.0]
    for other in (dump.tensors[key].float() for key in keys[1:]):
        if other.isclose(first, 0, 0, equal_nan=True).all():
            found.append(0.0)
        else:
            own = first.nan_to_num(0, 0, 0)
            found.append(max(float((other.nan_to_num(0, 0, 0) - own).norm() / (own.norm() + _TINY)), _TINY))
    return found


def _twins(dump: Dump) -> dict[str, list[str]]:
    """For a key of the first rank, the key of each rank that has the same path below the rank's folder."""
    firsts = {entry.rank: key.split("/") for key, entry in dump.entries.items()}
    depth = 1 + next(place for place, parts in enumerate(zip(*firsts.values(), strict=False)) if len(set(parts)) > 1)
    found: dict[str, list[str]] = {}
    for key in dump.entries:
        found.setdefault(key.split("/", depth)[-1], []).append(key)
    return {keys[0]: keys for keys in found.values() if len(keys) == len(firsts)}
