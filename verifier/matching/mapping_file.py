"""The file that says where each tensor of the graph is in a dump. It is YAML, with one line for each tensor."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...compiler.atomic import write_text
from ...compiler.errors import suggest
from ...compiler.spec.text import source as text
from ..report.matches import Doubt
from .places import Place

Places = Mapping[str, tuple[Place, ...]]
"""By the name in the graph. With no place, the tensor must stay without a match."""
_KEYS = ("from", "columns", "shape", "swap")
_HEAD = """\
# Each line gives a tensor of the graph and its place in the dump. Pass this file to `graphc verify --mapping`.
# A list is joined along the last axis. `null` leaves a tensor without a match. Tensors with no line are matched again.
# {from: KEY, columns: [START, STOP], shape: [...], swap: true} is a view; swap exchanges the two axes before the last.
"""


def save(path: Path, places: Places, doubts: Sequence[Doubt]) -> None:
    lines = [f"{_quoted(name)}: {_written(own)}\n" for name, own in places.items()]
    for doubt in (doubt for doubt in doubts if doubt.tensor not in places):
        lines += [
            f"# Doubtful: {doubt.reason}.\n",
            *(f"# {_quoted(doubt.tensor)}: {_quoted(p)}\n" for p in doubt.paths),
        ]
    write_text(path, _HEAD + "".join(lines))


def _quoted(word: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z_][\w./-]*", word, re.ASCII) and word.lower() not in ("null", "true", "false")
    return word if is_plain else json.dumps(word, ensure_ascii=not word.isprintable())


def _written(places: Sequence[Place]) -> str:
    def one(place: Place) -> str:
        view = {"columns": place.columns, "shape": place.shape, "swap": place.swapped}
        steps = "".join(f", {key}: {json.dumps(step)}" for key, step in view.items() if step)
        return f"{{from: {_quoted(place.key)}{steps}}}" if steps else _quoted(place.key)

    return "null" if not places else one(places[0]) if len(places) == 1 else f"[{', '.join(map(one, places))}]"


def load(path: Path, names: Collection[str], keys: Collection[str]) -> Places:
    """`names` are those of the graph, and `keys` those of the dump."""
    file = text.read(path)
    if file.data is None:
        return {}
    if not isinstance(file.data, dict):
        raise file.error("a mapping has a line for each tensor, as in `layers.0.q: KEY_IN_THE_DUMP`", ())

    def numbers(view: Mapping[str, Any], key: str, at: text.Key) -> Any:
        if (found := view.get(key)) is None:
            return None
        if not isinstance(found, list) or any(type(n) is not int or n < 0 for n in found):
            raise file.error(f"`{key}` must be a list of integers, each 0 or more", (*at, key))
        if key == "columns" and len(found) != 2:
            raise file.error("`columns` must be [START, STOP]", (*at, key))
        return tuple(found)

    def place(item: object, at: text.Key) -> Place:
        view = item if isinstance(item, dict) else {"from": item}
        for key in (key for key in view if key not in _KEYS):
            raise file.error(f"a view has no key '{key}'" + suggest(key, _KEYS, list_up_to=4), (*at, key), name=True)
        if type(key := view.get("from")) not in (str, int):
            raise file.error("an entry must be a key of the dump, or a view that has that key under `from`", at)
        if str(key) not in keys:
            raise file.error(f"the dump has no tensor '{key}'" + suggest(key, keys), (*at, "from"))
        if not isinstance(swap := view.get("swap", False), bool):
            raise file.error("`swap` must be true or false", (*at, "swap"))
        return Place(str(key), numbers(view, "columns", at), numbers(view, "shape", at), swap)

    found = {}
    for name, given in file.data.items():
        if name not in names:
            raise file.error(f"the graph has no tensor '{name}'" + suggest(name, names), (name,), name=True)
        if isinstance(given, list):
            found[name] = tuple(place(item, (name, index)) for index, item in enumerate(given))
        else:
            found[name] = () if given is None else (place(given, (name,)),)
    return found
