"""Reads the folders that the vendor's dump tools write. A tensor is read only when it is asked for."""

from __future__ import annotations

import os
from pathlib import Path

from ....compiler.errors import GraphcError
from .atb import read_atb
from .entries import Dump, Entry
from .pytorch import INDEX, NESTING, read_pytorch

__all__ = ["Dump", "Entry", "read_dump"]


def read_dump(source: object) -> Dump | None:
    """One run of the dump at or below this path. None if there is no dump. A dump that was read already is returned."""
    if isinstance(source, Dump):
        return source
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        return None
    if not os.path.isdir(path := Path(source)) and not (path.name == INDEX and _is_beside_tensors(path)):
        return None
    try:
        return read_pytorch(path) or read_atb(path)
    except OSError as error:
        raise GraphcError(f"cannot read {error.filename or path}: {error.strerror}") from None


def _is_beside_tensors(index: Path) -> bool:
    """A plain tensor file may also be called dump.json."""
    return os.path.isfile(index) and os.path.lexists(index.with_name(NESTING))
