"""How large a spec may be. Each limit is far above real use, and docs/spec.md states it."""

from __future__ import annotations

from dataclasses import dataclass

MAX_BYTES = 16 << 20
MAX_DEPTH = 64
MAX_ITEMS = 1_000_000
MAX_REPEAT = 10_000
MAX_CALL_DEPTH = 32
MAX_NODES = 200_000
MAX_NAMES = 3 * MAX_NODES
MAX_EXPANDED_BYTES = 64 << 20
MAX_TEXT = 1000
"""The characters of a full name, a text param or a key in a checkpoint."""
MAX_STACKED_KEYS = 1_000_000
"""The keys in a checkpoint that all stacked weights read together."""
MAX_DIMS = 64
MAX_RANK = 32
MAX_ELEMENTS = 1 << 48


def excess_of_file(depth: int, items: int, characters: int) -> str | None:
    """The limit that a spec passes, if any, when each alias is counted as what it stands for."""
    if depth > MAX_DEPTH:
        return f"the spec is nested more than {MAX_DEPTH} deep, or an alias holds itself"
    if items > MAX_ITEMS:
        return f"the spec has more than {MAX_ITEMS:,} items once its aliases are expanded; large values go in weights"
    if characters > MAX_BYTES:
        return f"the spec is over {MAX_BYTES >> 20} MiB once its aliases are expanded"
    return None


def excess_of_rank(rank: int) -> str | None:
    return f"a tensor may have {MAX_RANK} axes, and this has {rank:,}" if rank > MAX_RANK else None


@dataclass
class Expansion:
    """What a graph comes to once its calls are expanded."""

    nodes: int = 0
    names: int = 0
    text: int = 0

    def add(self, other: Expansion, times: int = 1) -> None:
        self.nodes += other.nodes * times
        self.names += other.names * times
        self.text += other.text * times

    def excess(self) -> str | None:
        if self.nodes > MAX_NODES:
            passed = f"{MAX_NODES:,} nodes"
        elif self.names > MAX_NAMES:
            passed = f"{MAX_NAMES:,} tensors, nodes, calls and rounds"
        elif self.text > MAX_EXPANDED_BYTES:
            passed = f"{MAX_EXPANDED_BYTES >> 20} MiB of text"
        else:
            return None
        return f"the model has more than {passed} once its calls are expanded"
