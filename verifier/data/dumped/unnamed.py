"""Finds a graph's inputs and its starting state among tensors that have no names."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....compiler import dims
from ....compiler.errors import GraphcError
from ....compiler.ir import Graph, TensorType, leading_to
from ....compiler.manifest import Manifest, SignatureError
from ....compiler.signature import describe
from ....golden import interpreter
from ....runtimes.files.dumps import Dump
from ..dump import solved
from ..variants import Data

Implied = Callable[[str, Mapping[str, Tensor]], Tensor | None]
"""What an input is if the dump lacks it, given the inputs before it."""
_CANDIDATES, _TRIED, _ASSIGNMENTS = 8, 20_000, 48
"""The most tensors for one input, partial assignments that are checked, and whole ones that the golden runs."""
_FURTHER_NODES, _WITNESSES, _LARGEST_WITNESS = 3, 48, 1 << 24


class Choice(NamedTuple):
    key: str | None
    """None if the dump does not hold the tensor."""
    tensor: Tensor


def find_inputs(
    graph: Graph, dump: Dump, names: Sequence[str], known: Mapping[str, Any], weights: Any, implied: Implied
) -> dict[str, Choice]:
    """Of the assignments that fit the signature, the one whose first results are nearest to tensors of the dump."""
    given = {name: Choice(None, torch.as_tensor(known[name])) for name in graph.inputs if name in known}
    candidates = {name: _candidates(graph, dump, name) for name in names if name not in given}
    manifest, budget = Manifest(describe(graph)), itertools.count(-_TRIED)

    def assignments(chosen: dict[str, Choice]) -> Iterator[dict[str, Choice]]:
        tensors = {name: choice.tensor for name, choice in chosen.items()}
        if next(budget) > 0 or not _fit(graph, manifest, tensors):
            return
        if (name := next((name for name in candidates if name not in chosen), None)) is None:
            yield chosen
            return
        taken, made = {choice.key for choice in chosen.values()}, implied(name, tensors)
        for choice in [c for c in candidates[name] if c.key not in taken] + (
            [] if made is None else [Choice(None, made)]
        ):
            yield from assignments(chosen | {name: choice})

    found = list(itertools.islice(assignments(given), _ASSIGNMENTS))
    if not found:
        lacking = [name for name, fitting in candidates.items() if not fitting][:1] or candidates
        wanted = ", ".join(f"'{name}' ({graph.inputs[name].type})" for name in lacking)
        raise GraphcError(
            f"{dump} holds no tensors that fit the inputs of {graph.name}: {wanted}. "
            "Dump the operation that reads the inputs too, or give the inputs with --inputs"
        )
    doubtful = {name for name in candidates if len({each[name].key for each in found}) > 1}
    best = max(found, key=_agreement(graph, dump, doubtful, known, weights)) if doubtful else found[0]
    return {name: best[name] for name in candidates}


def _candidates(graph: Graph, dump: Dump, name: str) -> list[Choice]:
    """A port of that name settles it. Else the outermost come first, and those with the shape of a weight last."""
    type = graph.inputs[name].type
    of_weights = {tuple(sorted(dims.concrete(weight.type.shape, {}))) for weight in graph.weights.values()}
    fitting = {
        key: shape
        for key, entry in dump.entries.items()
        if entry.role == "input" and ("float" in dump.dtype(key)) == type.dtype.is_float
        if (shape := _viewed(dump.shape(key), type))
    }

    def doubt(key: str) -> tuple[bool, int, bool]:
        return (
            tuple(sorted(dump.shape(key))) in of_weights,
            dump.entries[key].depth,
            dump.dtype(key) != type.dtype.value,
        )

    named = [key for key in fitting if dump.entries[key].port == name]
    found: list[Choice] = []
    for key in sorted(named, key=doubt)[:1] or sorted(fitting, key=doubt)[: _CANDIDATES**2]:
        tensor, call = dump.tensors[key].reshape(fitting[key]), dump.entries[key].call
        if not any(dump.entries[str(c.key)].call != call and _same(c.tensor, tensor) for c in found):
            found.append(Choice(key, tensor))
        if len(found) == _CANDIDATES:
            break
    return found


def _viewed(shape: tuple[int, ...], type: TensorType) -> tuple[int, ...] | None:
    """The shape at the type's rank, if its fixed axes fit. Further axes in front are merged into the first."""
    if (more := len(shape) - type.rank) > 0 and type.rank:
        shape = (math.prod(shape[: more + 1]), *shape[more + 1 :])
    pairs = zip(type.shape, shape, strict=False)
    fits = len(shape) == type.rank and all(size == own for size, own in pairs if isinstance(size, int))
    return shape if fits and all(shape) else None


def _same(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(first, second)


def _fit(graph: Graph, manifest: Manifest, tensors: Mapping[str, Tensor]) -> bool:
    """Whether these inputs agree in their sizes, and pass the checks of indices and lengths."""
    pairs = [p for n, tensor in tensors.items() for p in zip(graph.inputs[n].type.shape, tensor.shape, strict=False)]
    sizes = solved(graph, pairs)
    if any(set(dims.symbols(size)) <= sizes.keys() and dims.substitute(size, sizes) != own for size, own in pairs):
        return False
    if len(sizes) == len(graph.dims):
        try:
            manifest.check_values(tensors, sizes)
        except SignatureError:
            return False
    return True


def _agreement(
    graph: Graph, dump: Dump, doubtful: Collection[str], known: Mapping[str, Any], weights: Any
) -> Callable[[Mapping[str, Choice]], float]:
    """Runs the graph just past the first readers of the doubtful inputs. A result that the dump holds counts as 1."""
    first = {value.name: place for place, node in reversed(list(enumerate(graph.nodes))) for value in node.inputs}
    stop = max(first.get(name, 0) for name in doubtful) + 1 + _FURTHER_NODES
    nodes = list(leading_to(graph.nodes, {value.name for node in graph.nodes[:stop] for value in node.outputs}))
    by_count = defaultdict(list)
    for key, entry in dump.entries.items():
        if entry.role == "output" and (count := math.prod(dump.shape(key))) <= _LARGEST_WITNESS:
            by_count[count].append(key)

    @cache
    def witnesses(count: int) -> list[Tensor]:
        return [dump.tensors[key].flatten() for key in by_count[count][:_WITNESSES]]

    def nearness(result: Tensor) -> float:
        errors = (float((result - witness).norm() / result.norm()) for witness in witnesses(len(result)))
        return max((1 - error for error in errors if error < 1), default=0.0)

    def score(chosen: Mapping[str, Choice]) -> float:
        inputs = {**known, **{name: choice.tensor for name, choice in chosen.items()}}
        data, total = Data(graph, weights, inputs, 0, random_state=False, only=nodes), 0.0
        (variant,) = data.variants
        try:
            for node, _, results in interpreter.walk(nodes, data.operands(variant), variant.sizes):
                for value, held in zip(node.outputs, results, strict=True):
                    if by_count[math.prod(dims.concrete(value.shape, variant.sizes))]:
                        total += nearness(interpreter.dense(held, value.dtype).flatten().float())
        except GraphcError:  # an index that was computed from these inputs is out of range
            return -1.0
        return total

    return score


def find_state(graph: Graph, dump: Dump) -> dict[str, str] | None:
    """The key of each state tensor as it was before the run. An operation that updates one has it on both sides."""
    inner, outer = _innermost(dump), _outermost(dump)
    written = {(e.call, dump.shape(key)) for key, e in dump.entries.items() if e.role == "output"}
    updated = [key for key in inner if (dump.entries[key].call, dump.shape(key)) in written]
    return _in_order(graph, dump, updated) or _in_order(graph, dump, outer)


def _in_order(graph: Graph, dump: Dump, keys: Iterable[str]) -> dict[str, str] | None:
    """Pairs the state tensors of each shape in the order in which the graph first reads them. The counts must agree."""
    read = dict.fromkeys([*(value.state for node in graph.nodes for value in node.inputs if value.state), *graph.state])
    shapes = {name: dims.concrete(graph.state[name].type.shape, {}) for name in read}
    held = defaultdict(list)
    for key in keys:
        held[dump.shape(key)].append(key)
    if any(len(held[shape]) != count for shape, count in Counter(shapes.values()).items()):
        return None
    return {name: held[shape].pop(0) for name, shape in shapes.items()}


def _outermost(dump: Dump) -> list[str]:
    return [key for key, entry in dump.entries.items() if entry.role == "input" and entry.depth == 0]


def _innermost(dump: Dump) -> list[str]:
    """The inputs of the calls that hold no others. Such a call ends just before the call around it."""
    depths = {entry.call: entry.depth for entry in dump.entries.values()}
    return [k for k, e in dump.entries.items() if e.role == "input" and depths.get(e.call - 1, 0) <= e.depth]
