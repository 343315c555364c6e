"""Gives the tensors of a hand-written program the names that the spec has for them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...compiler.errors import GraphcError, suggest
from ...runtimes.files.lazy import picked
from ...runtimes.files.tensor_files import BEFORE


def renamed(tensors: Mapping[str, Any], renamings: Sequence[tuple[str, str]]) -> Mapping[str, Any]:
    """Each pair in turn renames the tensors whose whole name it matches. A `*` carries its text to the next `*` of NEW.

    A renamed tensor takes the place of one that had that name and was never renamed.
    """
    if not renamings:
        return tensors
    names = {name: name for name in tensors}
    for old, new in renamings:
        if new.count("*") > old.count("*"):
            raise GraphcError(f"in the renaming {old}={new}, the new name has more * than the old")
        pattern = re.compile("(.*?)".join(map(re.escape, old.split("*"))) + f"({re.escape(BEFORE)})?")
        matches = {first: match for first, name in names.items() if (match := pattern.fullmatch(name))}
        if not matches:
            raise GraphcError(f"the renaming {old}={new} matches no tensor" + suggest(old, names.values()))
        for first, match in matches.items():
            *parts, suffix = match.groups("")
            head, *pieces = new.split("*")
            names[first] = head + "".join(part + piece for part, piece in zip(parts, pieces, strict=False)) + suffix
    sources: dict[str, str] = {}
    for first, name in names.items():
        if first != name and sources.setdefault(name, first) != first:
            raise GraphcError(f"'{sources[name]}' and '{first}' would both be renamed '{name}'")
    sources = {first: first for first, name in names.items() if first == name} | sources
    return picked(tensors, sources)
