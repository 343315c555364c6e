"""What a target is, and the steps from a graph to the files of its artifact."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from .. import manifest
from ..errors import GraphcError, UnsupportedError, suggest
from ..ir import Graph, Node
from ..ops import Op
from ..parallel.delay import delay_all_reduce
from ..parallel.plan import Plan, plan
from ..parallel.rewrite import rank_graph, with_shardings
from ..passes import Pass, drop_dead_nodes, fold_constants, named, tie_weights, widen_for_numbers
from ..passes.expose import expose
from ..signature import describe, paged_caches
from .codegen.files import Files, entry_point


@dataclass(frozen=True)
class Options:
    device: str = "cpu"
    fuse: bool = True
    expose: Sequence[str] = ()
    """The full names of tensors to add to the outputs."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Values for the target's own `settings`."""


@dataclass(frozen=True)
class Target:
    name: str
    rules: Mapping[type[Op], Any]
    """The rule table. It is also the statement of which ops the target has without decomposing them."""
    fusions: Sequence[Pass]
    lowering: Callable[[Options], Sequence[Pass]]
    """The passes that leave only what `emit` can write, for these options."""
    emit: Callable[[Graph, Options], Files]
    """Writes `model.py`, whose `load(weights, state, device)` returns a function from inputs to outputs."""
    devices: Sequence[str] = ("cpu", "cuda")
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The target's own options, with their defaults."""
    needs_finishing: bool = False
    """The runtime's `finish` turns the source into the files that run, with the framework."""
    exported: Callable[[Path], str] | None = None
    """For a format that holds the weights: a sentence on the files that `export` left in a folder."""
    copies_state: bool = False
    """Its framework works on a copy of the state. The manifest then says which blocks of a cache a call touches."""
    parallel: bool = False
    """It has rules for the collectives in `parallel/ops.py`, and so takes a graph with several `ranks`."""
    takes_wide_number: Callable[[Node], bool] = lambda node: False
    """Its half-precision kernel for this node takes a number as a float32. Other such nodes get casts."""

    def check_device(self, device: str) -> None:
        kind, colon, index = device.partition(":")
        if kind not in self.devices or (colon and not index.isdecimal()):
            hint = suggest(device, self.devices, list_up_to=len(self.devices))
            raise GraphcError(f"the {self.name} target has no device '{device}'{hint}")

    def check_ranks(self, graph: Graph) -> None:
        if graph.ranks > 1 and not self.parallel:
            raise UnsupportedError(f"the {self.name} target has no tensor parallelism; torch and atb have")

    def _with_defaults(self, graph: Graph, options: Options) -> Options:
        """Raises GraphcError for a device, a setting or a number of ranks that the target does not have."""
        self.check_device(options.device)
        for name in options.settings.keys() - self.settings.keys():
            raise GraphcError(f"the {self.name} target has no option '{name}'" + suggest(name, self.settings))
        self.check_ranks(graph)
        return replace(options, settings={**self.settings, **options.settings})

    def passes(self, graph: Graph, options: Options, divided: Plan | None = None) -> Iterator[Pass]:
        """Every pass from this graph to the one that `emit` gets. `divided` is the graph's plan, if that is at hand."""
        options = self._with_defaults(graph, options)
        own = (*(self.fusions if options.fuse else ()), *self.lowering(options))
        if graph.ranks > 1:
            yield named("divide_among_ranks", lambda whole: rank_graph(whole, divided or plan(whole)))
        if options.expose:
            yield named("expose", partial(expose, names=options.expose))
        yield drop_dead_nodes
        shared = (tie_weights, fold_constants, widen_for_numbers(self.takes_wide_number))
        on_ranks = (delay_all_reduce,) if graph.ranks > 1 and options.fuse else ()
        yield from map(_leaving_no_dead_nodes, (*shared, *on_ranks, *own))

    def generate(self, graph: Graph, options: Options) -> Files:
        """The files of the artifact. Raises UnsupportedError if the target cannot express the graph."""
        options = self._with_defaults(graph, options)
        exposed = expose(graph, options.expose)
        signature = describe(exposed) | {"target": self.name, "fused": options.fuse, "settings": options.settings}
        signature["computes_in"] = sorted({value.dtype.value for value in exposed.computed()})
        if self.copies_state and (paged := paged_caches(exposed)):
            signature["paged"] = paged
        if divided := plan(graph) if graph.ranks > 1 else None:
            signature = with_shardings(signature, graph, divided)
        for step in self.passes(graph, options, divided):
            graph = step(graph)
        return {
            **self.emit(graph, options),
            **entry_point(graph.ranks),
            manifest.FILE_NAME: json.dumps(signature),
        }


def _leaving_no_dead_nodes(step: Pass) -> Pass:
    return named(step.__name__, lambda graph: drop_dead_nodes(step(graph)))
