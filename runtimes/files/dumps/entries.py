"""What a vendor's dump holds, whichever tool wrote it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from ....compiler.errors import GraphcError
from ..lazy import Lazy

Role = Literal["input", "output", "weight"]


@dataclass(frozen=True)
class Entry:
    """Where one tensor of a dump came from."""

    rank: int
    """The process, counted from 0 among those of the dump."""
    role: Role
    call: int
    """Entries of one call share this number. Calls are numbered in the order in which they ended, on each rank."""
    depth: int = 0
    """How many recorded calls enclose this one."""
    module: str | None = None
    """The path of the torch module that was called. For a call of a function it is None."""
    op: str | None = None
    """The module's class, the function or the ATB operation: `Linear`, `Functional.linear`, `LinearOperation`."""
    port: str | None = None
    """The name of the argument, the parameter or the field of the result."""
    same_as: str | None = None
    """The key of the tensor whose data this one shares, if the dump stores the data once."""
    scope: str | None = None
    """The path of the innermost torch module around the call, or its own."""


@dataclass(frozen=True)
class Dump:
    """One run of a model. The keys are paths inside the dump, and come rank by rank in the order of `Entry.call`."""

    label: str
    tensors: Lazy
    """It has a header for every key."""
    entries: Mapping[str, Entry]
    notes: tuple[str, ...] = ()
    """For the report: which run was taken, and what was left out."""
    simulated: bool = False
    later: tuple[Dump, ...] = ()
    """The forward passes that followed this one in the same step, as the decode steps of `generate` do."""
    copies: Mapping[int, Lazy] = field(default_factory=dict)
    """Once the ranks are joined: for each rank after the first, its own values of the tensors where they differ."""

    def __str__(self) -> str:
        return self.label

    @property
    def ranks(self) -> int:
        return len({entry.rank for entry in self.entries.values()})

    def shape(self, key: str) -> tuple[int, ...]:
        return self.tensors.headers[key][1]

    def dtype(self, key: str) -> str:
        return self.tensors.headers[key][0]

    def only(self, keys: Iterable[str]) -> Dump:
        """The dump with just these tensors."""
        kept = {key: self.entries[key] for key in keys}
        entries = {key: e if e.same_as in kept else replace(e, same_as=None) for key, e in kept.items()}
        tensors = Lazy(
            {key: self.tensors.readers[key] for key in kept}, {key: self.tensors.headers[key] for key in kept}
        )
        return replace(self, tensors=tensors, entries=entries)

    def noting(self, *notes: str) -> Dump:
        return replace(self, notes=(*self.notes, *notes))


def in_order(paths: Iterable[Path]) -> list[Path]:
    """Sorted with each number as a number, so that `step10` comes after `step2`."""

    def parts(path: Path) -> list[tuple[int, str]]:
        return [(len(part) * (place % 2), part) for place, part in enumerate(re.split(r"([0-9]+)", str(path)))]

    return sorted(paths, key=parts)


def inside(root: Path, path: Path) -> Path:
    """The file that the path names. A dump may come from a stranger, so a link must not lead out of `root`."""
    real = Path(os.path.realpath(path))
    if not real.is_relative_to(os.path.realpath(root)):
        raise GraphcError(f"{path} is a link to a file outside the dump, which graphc does not follow")
    if not os.path.isfile(real):
        raise GraphcError(f"{path} is not a file")
    return real
