"""The weights and the state that several graphs of one model share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ...compiler.errors import GraphcError
from ...compiler.ir import Declaration, Graph
from ...golden.sample import Sampler
from ...runtimes.files.lazy import merged
from .binding import Checkpoint


def shared_weights(
    graphs: Sequence[Graph], source: Mapping[str, Any] | None, seed: int
) -> tuple[Mapping[str, Tensor], dict[str, Declaration]]:
    """Every weight, and its declaration. Without a source, the first graph that has a weight samples it."""
    declared = declared_alike((graph, graph.weights) for graph in graphs)
    found: list[Mapping[str, Tensor]] = []
    for graph in graphs:
        own = {name: weight for name, weight in graph.weights.items() if declared[name] is weight}
        if own:
            found.append(Sampler(graph, seed) if source is None else Checkpoint(graph, source, own))
    return merged(*reversed(found)), declared


def declared_alike(sections: Iterable[tuple[Graph, Mapping[str, Declaration]]]) -> dict[str, Declaration]:
    """The first declaration of each name. Any later one must have its type."""
    first: dict[str, tuple[Graph, Declaration]] = {}
    for graph, section in sections:
        for name, declaration in section.items():
            owner, other = first.setdefault(name, (graph, declaration))
            if other.type != declaration.type:
                found = f"{other.type} in {owner.name} and {declaration.type} in {graph.name}"
                raise GraphcError(f"'{name}' is {found}, so they cannot share it")
    return {name: declaration for name, (_, declaration) in first.items()}
