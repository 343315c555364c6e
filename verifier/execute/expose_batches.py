"""Plans the builds that expose a graph's tensors, so that no run holds too many at once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ...compiler.ir import Graph, Node, Value
from ...compiler.passes.expose import rows_name

WINDOW_BYTES = 3 << 29
WHOLE_CACHE_BYTES = 16 << 20
"""Of a larger cache, a write that is not the last exposes only its own rows."""


@dataclass
class Window:
    """Consecutive nodes, and the names that one build must expose to judge them."""

    nodes: list[Node] = field(default_factory=list)
    names: dict[str, int] = field(default_factory=dict)
    """With their sizes in bytes."""


def windows(graph: Graph, sizes: Mapping[str, int]) -> Iterator[Window]:
    final = {value.name for value in graph.updates.values()}
    wanted: dict[str, tuple[str, int]] = {}

    def exposure(node: Node, position: int, value: Value) -> tuple[str, int]:
        size = value.type.nbytes(sizes)
        if node.op.moves_rows and size > WHOLE_CACHE_BYTES:
            return rows_name(value.name), node.inputs[position].type.nbytes(sizes)
        return value.name, size

    window, total = Window(), 0
    for node in graph.nodes:
        own = {v.name: exposure(node, position, v) for position, v in enumerate(node.outputs) if v.name not in final}
        wanted |= own
        if window.nodes and total + sum(size for _, size in own.values()) > WINDOW_BYTES:
            yield window
            window, total = Window(), 0
        window.nodes.append(node)
        for name, size in (wanted[value.name] for value in (*node.inputs, *node.outputs) if value.name in wanted):
            total += 0 if name in window.names else size
            window.names[name] = size
    yield window
