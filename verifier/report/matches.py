"""What a report says about tensors that were matched to the graph without names."""

from __future__ import annotations

from dataclasses import dataclass

from ...compiler.errors import listing


@dataclass(frozen=True)
class Doubt:
    """A tensor of the graph that may be one of these in the dump. It is not judged."""

    tensor: str
    paths: tuple[str, ...]
    reason: str

    def __str__(self) -> str:
        return f"'{self.tensor}' may be {'one of ' * (len(self.paths) > 1)}{listing(self.paths, 3)}: {self.reason}"
