"""The variants of data beyond the first: other sizes, ragged sequences, small and large values, and outliers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...compiler.errors import GraphcError, suggest
from ...compiler.ir import Graph
from ...compiler.ops.contract.roles import GAIN, Angles, Between, Factor, Level, Mask, Step, Variance, WeightStep
from ...compiler.usage import analyse
from ...golden.blocks import is_lookup
from ...golden.interpreter import walk
from ...runtimes.files.lazy import Lazy, merged
from .outliers import with_outliers
from .variants import Data, Variant

KINDS = ("small", "large", "ragged", "odd", "outliers")
SMALL = 2.0**-7
"""At this size a mean square is near a norm's eps, and still within float16's range."""
LARGE = (2.0**8, 2.0**6, 2.0**4, 2.0**2)
"""The first at which the golden stays within its dtypes is used. A square of 256 overflows float16."""
_LARGEST_GAIN = 4.0
_HEADROOM = 4


def add_variants(data: Data, asked: Sequence[str]) -> None:
    """Add the default variants, which change only what was sampled, and those that are asked for."""
    kinds, graph = _expand(asked), data.graph
    base = data.variants[0]
    has_eps = any(node.op.fittable_attribute == "eps" for node in graph.nodes)
    if data.sampled["inputs"]:
        if other := _first_that_fits(data, _other_sizes(graph.dims)):
            data.variants.append(base := replace(other, node_by_node="odd" in kinds))
        elif graph.dims:
            data.notes.append(
                "Only one size of the free dims was run: the graph accepted none of the other sizes that graphc tried."
            )
    if "small" in kinds or (has_eps and data.sampled["inputs"]):
        small = _scaled(data, base, "small", SMALL, given_too="small" in kinds)
        data.variants += [replace(small, end_to_end="small" in kinds)] if small else []
    if "large" in kinds:
        data.variants += filter(None, [_large(data, base)])
    if "ragged" in kinds and data.sampler.with_lengths():
        sizes = [*_other_sizes(graph.dims), graph.dims]
        data.variants += filter(None, [_first_that_fits(data, sizes, "ragged")])
    if "odd" in kinds and graph.dims:
        for change in (lambda size: 1, lambda size: max(size, 16) + 1 | 1):
            data.variants += filter(None, [_first_that_fits(data, _changed(graph.dims, [change]), "odd")])
    if "outliers" in kinds:
        data.variants += filter(None, [_outliers(data, base)])
    for kind in kinds:
        if "all" not in asked and not any(variant.kind == kind for variant in data.variants):
            data.notes.append(f"There is no {kind} round: {_WHY_NOT[kind]}.")


def probing_variants(data: Data, sizes: Mapping[str, int]) -> list[Variant]:
    """Every kind of value that a variant has, all at these sizes."""
    try:
        edges = data.variant(data.sampler.inputs(sizes, negative=True))
    except GraphcError:  # an `init` does not fit sizes that a file gave
        return []
    ragged = _first_that_fits(data, [sizes], "ragged") if data.sampler.with_lengths() else None
    return [edges, *filter(None, [ragged, _large(data, edges), _outliers(data, edges)])]


def _large(data: Data, base: Variant) -> Variant | None:
    candidates = (_scaled(data, base, "large", factor, given_too=True) for factor in LARGE)
    return next((variant for variant in candidates if variant and _stays_in_range(data, variant)), None)


def _outliers(data: Data, base: Variant) -> Variant | None:
    """They go where the whole factor would: not into gains, queries or keys, which enter products of two."""
    names = [name for name, factor in _factors(data.graph, LARGE[0]).items() if factor == LARGE[0]]
    return next((variant for variant in with_outliers(data, base, names) if _stays_in_range(data, variant)), None)


_WHY_NOT = {
    "small": "the graph has no tensor to scale",
    "large": "the graph has no tensor to scale, or the golden overflows at 4 times the size",
    "ragged": "no input holds the lengths of sequences",
    "odd": "no other size of a free dim fits the graph",
    "outliers": "the graph has no float input, cache or table, or the golden overflows with the smallest outliers",
}


def _expand(asked: Sequence[str]) -> list[str]:
    for kind in asked:
        if kind not in (*KINDS, "all"):
            raise GraphcError(f"there is no '{kind}' data" + suggest(kind, (*KINDS, "all"), list_up_to=9))
    return [kind for kind in KINDS if kind in asked or "all" in asked]


def _first_that_fits(data: Data, candidates: Iterable[Mapping[str, int]], kind: str = "") -> Variant | None:
    for sizes in candidates:
        if all(guard.holds(sizes) for guard in data.graph.guards):
            try:
                inputs = data.sampler.inputs(sizes, negative=not kind, ragged=kind == "ragged")
                return replace(data.variant(inputs), kind=kind)
            except GraphcError:
                continue
    return None


def _other_sizes(sizes: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """Best first: a large dim becomes small and off the tile boundaries, and a small one a little larger."""
    changes: list[Callable[[int], int]] = [
        lambda size: size // 8 + 3 if size > 32 else size + 2,
        lambda size: max(1, size // 2),
        lambda size: 2 * size,
        lambda size: size + 1,
        lambda size: max(1, size - 1),
    ]
    return _changed(sizes, changes)


def _changed(sizes: Mapping[str, int], changes: Sequence[Callable[[int], int]]) -> Iterator[dict[str, int]]:
    """Every dim changed at once, and failing that one at a time."""
    for names in (list(sizes), *([name] for name in sizes)):
        for change in changes:
            if any(change(sizes[name]) != sizes[name] for name in names):
                yield {**sizes, **{name: change(sizes[name]) for name in names}}


def _scaled(data: Data, base: Variant, kind: str, factor: float, *, given_too: bool) -> Variant | None:
    graph = data.graph
    factors = {
        name: own
        for name, own in _factors(graph, factor).items()
        if given_too
        or (graph.declarations()[name].init is None and (name not in graph.weights or data.sampled["weights"]))
    }
    if not factors:
        return None

    def times(name: str) -> Tensor:
        source = base.inputs if name in graph.inputs else data.state if name in graph.state else data.weights
        return source[name] * factors[name]

    inputs = merged(base.inputs, Lazy({name: partial(times, name) for name in factors if name in graph.inputs}))
    replaced = Lazy({name: partial(times, name) for name in factors if name not in graph.inputs})
    return Variant(base.sizes, dict(inputs), kind, replaced)


def _factors(graph: Graph, factor: float) -> dict[str, float]:
    """What sets the size of the activations: inputs, state that is read, tables, gains and biases, but no matrix."""
    usages, factors = analyse(graph), {}
    tables = {node.inputs[0].name for node in graph.nodes if is_lookup(node)}
    read = {v.state for node in graph.nodes if not node.op.moves_rows for v in node.inputs}
    for name, declaration in graph.declarations().items():
        usage, fixed = usages[name], declaration.init and declaration.init.kind in ("values", "padding_mask")
        if not declaration.type.dtype.is_float or declaration.tied_to or fixed or name in graph.state.keys() - read:
            continue
        is_matrix = name in graph.weights and usage.has(Factor) and name not in tables
        if usage.has(Variance):
            factors[name] = min(factor, _LARGEST_GAIN) ** 2
        elif is_matrix or any(map(usage.has, (Angles, Mask, Between, Step, WeightStep))):
            continue
        elif usage.has(Level) or any(use.role == GAIN for use in usage.uses):  # these enter products of two
            factors[name] = min(factor, _LARGEST_GAIN)
        else:
            factors[name] = factor
    return factors


def _stays_in_range(data: Data, variant: Variant) -> bool:
    """Whether every tensor of the golden has room below its dtype's largest value. A mask's -inf does not count."""
    if any(tensor.isposinf().any() for tensor in merged(variant.inputs, variant.replaced).values()):
        return False
    try:
        for node, _, results in walk(data.graph.nodes, data.operands(variant), variant.sizes):
            for value, result in zip(node.outputs, results, strict=True):
                if isinstance(result, Tensor) and value.dtype.is_float:
                    peak = result if node.op.exact else torch.abs(result)
                    if not -math.inf <= float(peak.max()) <= value.dtype.largest / _HEADROOM:
                        return False
    except GraphcError:  # an index that was computed from the values is out of range
        return False
    return True
