"""The tensors of a dump that have the graph's own names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...compiler.ir import Graph, TensorType
from ...runtimes.files.lazy import merged, picked
from ...runtimes.files.tensor_files import BEFORE
from ..data.binding import weight_keys
from ..judge.ranks import copies_of

Tensors = Mapping[str, Any]


def keys_among(graph: Graph, tensors: Tensors) -> dict[str, str]:
    """The name among the tensors of each result and each computed tensor that is there."""
    keys = {value.name: name for name, value in graph.results().items() if name in tensors}
    return keys | {value.name: value.name for value in graph.computed() if value.name in tensors}


def types_among(graph: Graph, tensors: Tensors) -> dict[str, TensorType]:
    """The type in the graph of each of the tensors that it computes, and of each rank's copy of one."""
    types = {value.name: value.type for value in graph.computed()} | {n: v.type for n, v in graph.results().items()}
    keys = {key: name for name in types for key in (name, *copies_of(name, graph.ranks, tensors).values())}
    return {key: types[name] for key, name in keys.items() if key in tensors}


def inputs_among(graph: Graph, tensors: Tensors, given: Tensors | None) -> Tensors | None:
    """The inputs and the starting state: those given, and else those that the tensors hold."""
    keys = {name: name for name in graph.inputs if name in tensors}
    if all(name in graph.outputs for name in keys):
        keys = {}
    keys |= {name: name for name in graph.state if name in tensors and name not in graph.updates and keys}
    keys |= {name: name + BEFORE for name in (*graph.inputs, *graph.state) if name + BEFORE in tensors}
    return merged(picked(tensors, keys), given or {}) if keys else given


def strangers(graph: Graph, tensors: Tensors) -> dict[str, None]:
    """The other names, in the order of the dump."""
    declared = {name + suffix for name in graph.declarations() for suffix in ("", BEFORE)}
    known = declared.union(weight_keys(graph, tensors), types_among(graph, tensors))
    return dict.fromkeys(name for name in tensors if name not in known)
