"""Tensor parallelism: from the single-device graph and its `shard` marks to the graph that every rank runs.

Each op says how its work can be divided. `fused_parts` finds where a fused axis falls into parts, and `key_heads` which
tensors several ranks must hold. `plan` follows all that through a graph, and `rewrite` writes one rank's graph with the
collectives in `ops`. `delay` moves an all-reduce to where it has less to add up.
"""

from __future__ import annotations

from dataclasses import replace

from ..errors import GraphcError
from ..ir import Graph


def on_ranks(graph: Graph, ranks: int) -> Graph:
    """The same graph, to be built for that many ranks."""
    if type(ranks) is not int or ranks < 1:
        raise GraphcError(f"tensor parallelism needs an integer number of ranks, 1 or more, and not {ranks!r}")
    if ranks > 1 and all(declaration.shard is None for declaration in graph.declarations().values()):
        raise GraphcError(f"{graph.name} has nothing to shard across {ranks} ranks: give its weights `shard: AXIS`")
    return graph if ranks == graph.ranks else replace(graph, ranks=ranks)
