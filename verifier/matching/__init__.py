"""Gives the tensors of a dump the graph's names: by shape, by value, and by module path where the dump has one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from ...compiler.dims import concrete
from ...compiler.ir import Graph, Node, Value
from ...runtimes.files.dumps import Entry
from ...runtimes.files.lazy import Lazy, merged, picked
from ...runtimes.files.tensor_files import BEFORE
from ..data.binding import bind_inputs, given_sizes, weight_keys
from ..data.dump import at_the_sizes_of, readable
from ..data.part import chosen_nodes, handed_on, with_sources
from ..data.variants import Data
from ..execute import footprint
from ..judge.ranks import copy_name
from ..progress import ticker
from ..report.matches import Doubt
from ..settings import Settings
from . import leftovers, mapping_file, named
from .places import Place, joined
from .pool import Header, Pool, headers_of
from .search import Search
from .sizes import at_the_sizes_among
from .walk import Walk

Tensors = Mapping[str, Any]


@dataclass
class Matching:
    tensors: Tensors
    """Under the graph's names. Those that matched nothing keep their own."""
    places: dict[str, tuple[Place, ...]] = field(default_factory=dict)
    """Of the tensors that did not have the graph's names."""
    doubts: list[Doubt] = field(default_factory=list)
    unsure_operands: list[Doubt] = field(default_factory=list)
    """Inputs, weights and state that the dump may hold, and that no later tensor confirms."""
    notes: list[str] = field(default_factory=list)
    by_name: Tensors | None = None
    """The tensors without the matches, if the names alone give every output."""

    def add_copies(self, dump: Tensors, copies: Mapping[int, Tensors]) -> None:
        """A match holds on every rank. `copies` has, for each other rank, the tensors of the dump that differ there."""
        matched = self.tensors

        def read(name: str, own: Tensors) -> Tensor:
            return joined(self.places[name], own, matched[name].shape, name)

        for rank, differing in copies.items():
            own = merged(dump, differing)
            names = (name for name, places in self.places.items() if any(place.key in differing for place in places))
            self.tensors = merged(self.tensors, Lazy({copy_name(n, rank): partial(read, n, own) for n in names}))


def match(graph: Graph, tensors: Tensors, settings: Settings, entries: Mapping[str, Entry]) -> Matching:
    """Names win over the search, and the file `settings.mapping` wins over names."""
    types = {name + end: d.type for name, d in graph.declarations().items() for end in ("", BEFORE)}
    types |= {value.name: value.type for value in graph.computed()} | {n: v.type for n, v in graph.results().items()}
    found = Matching(
        tensors, dict(mapping_file.load(Path(settings.mapping), types, tensors)) if settings.mapping else {}
    )
    strangers = named.strangers(graph, tensors)
    weights = {key for key, entry in entries.items() if entry.role == "weight"}
    has_weights = settings.weights is not None or bool(weight_keys(graph, tensors))
    headers = headers_of(tensors, (key for key in strangers if not (has_weights and key in weights)))
    if not headers and not found.places:
        return found
    graph = _sized(graph, tensors, settings, headers.values())

    def under_names(hidden: Collection[str] = ()) -> Tensors:
        used = {place.key for places in found.places.values() for place in places}.union(hidden)
        kept = [key for key in tensors if key not in found.places and (key not in used or key not in strangers)]
        shapes = {name: concrete(types[name].shape, graph.dims) for name, places in found.places.items() if places}
        placed = {name: partial(joined, found.places[name], tensors, shape, name) for name, shape in shapes.items()}
        return merged(picked(tensors, {key: key for key in kept}), Lazy(placed))

    given = under_names()
    pool = Pool(graph, tensors, {key: header for key, header in headers.items() if key in given}, entries)
    barred = [name for name, places in found.places.items() if not places]
    chosen = chosen_nodes(graph, settings.nodes)
    if not settings.mapping and all(name in given for name in (handed_on(graph, chosen) if chosen else graph.outputs)):
        found.by_name = given
    sampled = _search(graph, given, pool, settings, barred, found)
    operands = (key for key, entry in entries.items() if entry.role != "output")
    found.tensors = merged(under_names({*pool.accounted_for(), *operands} - weight_keys(graph, given)), sampled)
    return found


def _sized(graph: Graph, tensors: Tensors, settings: Settings, headers: Collection[Header]) -> Graph:
    inputs = named.inputs_among(graph, tensors, settings.inputs) or {}
    if all(name in inputs or name + BEFORE in inputs for name in graph.inputs) or not graph.dims:
        return replace(graph, dims=given_sizes(graph, inputs))
    if types := named.types_among(graph, tensors):
        shapes = headers_of(tensors, types)
        return at_the_sizes_of(graph, [(types[name], header.shape) for name, header in shapes.items()])
    return at_the_sizes_among(graph, [*headers, *headers_of(inputs, inputs).values()])


def _search(
    graph: Graph, given: Tensors, pool: Pool, settings: Settings, barred: Sequence[str], found: Matching
) -> Tensors:
    """Add to `found`. Returns sampled values for the inputs or the weights that are missing among matched ones."""
    keys, chosen = named.keys_among(graph, given), chosen_nodes(graph, settings.nodes)
    nodes = with_sources(graph, chosen, lambda value: value.name in keys) if chosen else graph.nodes
    results = {**handed_on(graph, chosen), **graph.updates} if chosen else graph.results()
    sought = [value for node in nodes for value in node.outputs if value.name not in keys]
    sought += [declaration.value for name, declaration in graph.inputs.items() if name not in given]
    if not any(map(pool.count, sought)):
        return {}
    if not chosen:
        footprint.require_fit(
            footprint.judging(graph, graph.dims), graph.dims, footprint.ways_to_verify(graph, runs_target=False)
        )
    inputs = named.inputs_among(graph, given, settings.inputs)
    weights = given if settings.weights is None and weight_keys(graph, given) else settings.weights
    bound, start = bind_inputs(graph, inputs) if inputs else ({}, {})
    is_whole = len(bound) == len(graph.inputs)
    data = Data(graph, weights, inputs if is_whole else None, settings.seed, random_state=False, only=chosen and nodes)
    declared = merged(data.operands(data.variants[0]), bound, start)
    groups = _unknown(graph, nodes, pool, {*bound, *start, *barred}, has_weights=weights is not None)

    types = named.types_among(graph, given)
    readers: dict[str, Callable[[], Tensor] | None] = {results[n].name if n in results else n: None for n in barred}
    readers |= {
        name: partial(readable, given, key, types[key], "the dump") for name, key in keys.items() if key in types
    }
    readers = {name: read for name, read in readers.items() if name not in graph.declarations()}
    walk = Walk(graph, nodes, pool, declared, readers)
    unknown = [value for group in groups for value in group]
    tick, is_named = ticker(settings.progress, "matching", len(nodes)), found.by_name is not None
    search = Search(walk, {value.name for value in results.values()}, unknown, tick, only_sure=is_named)
    search.run()
    _place(search, start, found)

    sampled: dict[str, Callable[[], Tensor]] = {}
    for group in groups:
        lacking = [value for value in group if value.name not in walk.pins]
        if len(lacking) < len(group) or (group is groups[0] and bound):
            sampled |= {_key(graph, v): partial(data.tensors(data.variants[0]).__getitem__, v.name) for v in lacking}
        for value in (value for value in group if value.name not in search.operands.confirmed and not is_named):
            if paths := tuple(str(view.place) for view in pool.spare(value)):
                found.unsure_operands.append(Doubt(value.name, paths, "no later tensor of the dump confirms it"))
    if sampled:
        found.notes.append(
            f"The dump has no confirmed match for these tensors, so they were sampled: {', '.join(sampled)}."
        )
    return Lazy(sampled)


def _unknown(
    graph: Graph, nodes: Sequence[Node], pool: Pool, known: Collection[str], *, has_weights: bool
) -> list[list[Value]]:
    """The inputs, the weights, and each state tensor but a paged cache that is written.

    A group is sought only if the dump has a tensor of the right size for each of its members.
    """
    read = {value.name for node in nodes for value in node.inputs}
    written = {node.inputs[place].name for node in nodes if node.op.overwritten for place in node.op.caches}
    inputs = [d.value for name, d in graph.inputs.items() if name not in known]
    weights = [w.value for name, w in graph.weights.items() if name in read and not (has_weights or w.tied_to)]
    state = [d.value for name, d in graph.state.items() if name in read and name not in {*known, *written}]
    groups = [inputs if all(map(pool.count, inputs)) else [], weights if all(map(pool.has_shape_of, weights)) else []]
    return groups + [[value] for value in state if pool.has_shape_of(value)]


def _key(graph: Graph, declared: Value) -> str:
    """The name in a dump of a declared tensor, as it was before the run."""
    return declared.name + BEFORE * (declared.name in graph.results())


def _place(search: Search, start: Collection[str], found: Matching) -> None:
    walk, graph = search.walk, search.walk.graph
    starts = list(leftovers.starting_caches(walk, start))
    leftovers.take_last_outputs(search)
    found.doubts += leftovers.take_returned(search)
    places = {name: (view.place,) for name, view in (walk.aliases | walk.pins).items()}
    own: dict[str, tuple[Place, ...]] = places | {value.name: parts for value, parts in leftovers.fused(walk)}
    found.doubts += leftovers.doubts(search, own)
    found.places |= {_key(graph, d.value): own[name] for name, d in graph.declarations().items() if name in own}
    found.places |= {name + BEFORE: (view.place,) for name, view, _ in starts}
    names: dict[str, list[str]] = {}
    for name, value in graph.results().items():
        names.setdefault(value.name, []).append(name)
    for value in (value for value in search.values if value.name in own):
        found.places |= dict.fromkeys(names.get(value.name, [value.name]), own[value.name])
    read = {value.name for node in walk.nodes for value in node.inputs}
    unread = [value for value in graph.updates.values() if value.name in own and value.name not in read]
    if len({walk.pool.shapes[value.name] for value in unread}) < len(unread):
        found.notes.append(
            "The caches were matched by their values, and this step does not read them. "
            "So a write of the keys to the value cache would pass. Verify a decode step too."
        )
    if borrowed := [name for name, _, is_own in starts if not is_own]:
        found.notes.append(
            f"{len(borrowed)} cache(s) were dumped only after the run, so only their new rows were judged."
        )
