"""Reads msprobe's PyTorch dumps: `step<N>/rank<R>/dump.json`, and a `.pt` file for each tensor."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from ....compiler.errors import GraphcError, listing
from ..complaints import complaint
from ..folders import leaves_its_folder
from ..lazy import Lazy
from ..pickles import unpickle
from ..readers import reading
from .entries import Dump, Entry, Role, in_order, inside

INDEX, NESTING, DATA = "dump.json", "construct.json", "dump_tensor_data"
_MODULE = re.compile(r"Module\.(?:(.*)\.)?([^.]+)\.forward\.[0-9]+")
_FUNCTION = re.compile(r"(?!Module\.)(.+)\.[0-9]+\.forward")
_FIELDS: Mapping[str, Role] = {
    "input_args": "input",
    "input_kwargs": "input",
    "parameters": "weight",
    "output": "output",
}
DEEPEST = 16
"""Of lists and dicts around a tensor in one argument."""


@dataclass(frozen=True)
class _Call:
    name: str
    module: str | None
    op: str
    around: Sequence[str]
    """The calls that enclose it, from the innermost."""
    record: Mapping[str, Any]


def read_pytorch(path: Path) -> Dump | None:
    """Of several steps the first is read, because a decoder's later steps need the KV cache."""
    folder = path.parent if path.name in (INDEX, DATA) else path
    patterns = (INDEX, f"*/{INDEX}", f"step*/*/{INDEX}", f"*/step*/*/{INDEX}")
    if not (indexes := next((found for each in patterns if (found := in_order(folder.glob(each)))), None)):
        return None
    steps = list(dict.fromkeys(index.parent.parent for index in indexes))
    places, notes = [index.parent for index in indexes if index.parent.parent == steps[0]], []
    if len(steps) > 1:
        names = [step.relative_to(folder).as_posix() for step in steps]
        notes.append(
            f"The dump has the steps {listing(names)}, and {names[0]} was read. Give another step's folder to pick it."
        )
    if len(places) > 1 and not all(re.fullmatch("rank[0-9]+", place.name) for place in places):
        names, places = [place.name for place in places], [max(places, key=lambda p: (p / INDEX).lstat().st_mtime)]
        notes.append(f"The dump has the processes {listing(names)}, and the newest was read: {places[0].name}.")
    ranks = [_read_rank(place, rank, folder, notes) for rank, place in enumerate(places)]
    first, *later = (_joined(str(path), parts) for parts in zip(*ranks, strict=False))
    return replace(first, notes=tuple(notes), later=tuple(later))


def _joined(label: str, ranks: Sequence[Dump]) -> Dump:
    readers = {key: read for dump in ranks for key, read in dump.tensors.readers.items()}
    headers = {key: header for dump in ranks for key, header in dump.tensors.headers.items()}
    return Dump(label, Lazy(readers, headers), {key: e for dump in ranks for key, e in dump.entries.items()})


def _read_rank(place: Path, rank: int, top: Path, notes: list[str]) -> list[Dump]:
    """Each forward pass of one process."""
    index, data = place / INDEX, place / DATA
    records, whole = _records(index)
    if not whole:
        notes.append(f"{index} is cut short, as after a crash. Its first {len(records)} call(s) were read.")
    files = set(os.listdir(data)) if os.path.isdir(data) else set()
    prefix, passes, missing, seen = data.relative_to(top).as_posix(), [], [], False
    for calls in _passes(_calls(records, place)):
        entries, readers, headers = {}, {}, {}
        for number, call in enumerate(calls):
            modules = (found[1] or "" for name in (call.name, *call.around) if (found := _MODULE.fullmatch(name)))
            scope = next(modules, None)
            for field, role in _FIELDS.items():
                for port, record in _tensors(call.record.get(field)):
                    seen = True
                    if (name := record.get("data_name")) is None:
                        continue
                    header = _header(record, f"{index}: {call.name}")
                    if not isinstance(name, str) or leaves_its_folder(name):
                        raise GraphcError(
                            f"{index}: {call.name} has the data_name {name!r}, which is not a file name inside {data}"
                        )
                    if name not in files:
                        missing.append(name)
                        continue
                    key = f"{prefix}/{name}"
                    entries[key] = Entry(rank, role, number, len(call.around), call.module, call.op, port, scope=scope)
                    readers[key], headers[key] = partial(_read, place, data / name, header), header
        passes += [Dump("", Lazy(readers, headers), entries)] * bool(entries)
    if missing and not passes:
        raise GraphcError(f"{data} lacks every tensor file that {index} names; copy that folder too")
    if not passes:
        raise GraphcError(
            f'{index} holds statistics and no tensors; dump again with "task": "tensor" in the configuration of msprobe'
            if seen
            else f"{index} records no forward call; msprobe completes it in debugger.stop(), so check that stop() ran"
        )
    if missing:
        notes.append(f"{data} lacks {len(missing)} file(s) that {INDEX} names: {listing(missing, 3)}.")
    return passes


def _records(index: Path) -> tuple[Mapping[str, Any], bool]:
    """The record of each call, and whether the file is whole. A file that is cut short gives its whole records."""
    with reading(index):
        content = inside(index.parent, index).read_bytes()
        try:
            found = json.loads(content)
        except json.JSONDecodeError as error:
            is_cut = error.doc.startswith("{") and not error.doc.rstrip().endswith("\n}")
            if not is_cut or not (records := dict(_whole_records(error.doc))):
                raise GraphcError(complaint(index, ".json", error)) from None
            return records, False
    if not isinstance(found, dict) or not isinstance(found.get("data"), dict):
        raise GraphcError(f'{index} is not a dump.json of msprobe: it has no object "data"')
    if found.get("framework", "pytorch") != "pytorch":
        raise GraphcError(
            f"{index} is from the framework {found['framework']!r}, and graphc reads PyTorch and ATB dumps"
        )
    return found["data"], True


def _whole_records(text: str) -> Iterator[tuple[str, Any]]:
    start, key, decoder = re.search(r'"data"\s*:\s*\{', text), re.compile(r'[\s,]*"([^"]*)"\s*:\s*'), json.JSONDecoder()
    place = start.end() if start else len(text)
    while found := key.match(text, place):
        try:
            record, place = decoder.raw_decode(text, found.end())
        except json.JSONDecodeError:
            return
        yield found[1], record


def _calls(records: Mapping[str, Any], place: Path) -> list[_Call]:
    """The forward calls. msprobe lists each call when it ends."""
    parents, calls = _parents(place), []
    for name, record in records.items():
        module, function = _MODULE.fullmatch(name), _FUNCTION.fullmatch(name)
        if (found := module or function) and isinstance(record, dict):
            around: dict[str, None] = {}
            parent = parents.get(name)
            while isinstance(parent, str) and parent not in around:
                around[parent], parent = None, parents.get(parent)
            path = (module[1] or "") if module else None
            calls.append(_Call(name, path, found[2 if module else 1], list(around), record))
    return calls


def _parents(place: Path) -> Mapping[str, Any]:
    """A crash may leave this file empty or cut short. The tensors can be judged without it."""
    try:
        found = json.loads(inside(place, place / NESTING).read_bytes())
    except (GraphcError, OSError, ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def _passes(calls: Sequence[_Call]) -> list[Sequence[_Call]]:
    """A forward pass starts with each call of the first outermost module, or else each lookup in the first table."""

    def mark(call: _Call) -> object:
        if with_modules:
            found = _MODULE.fullmatch((call.name, *call.around)[-1])
            return found and found.groups()
        table = [record for _, record in _tensors(call.record.get("input_args"))][1:2]
        return call.op == "Functional.embedding" and [(r.get("shape"), r.get("Norm")) for r in table]

    with_modules = any(call.module is not None for call in calls)
    first = next(filter(None, map(mark, calls)), None)
    starts: dict[str, int] = {}
    for number, call in enumerate(calls):
        if first and mark(call) == first:
            starts.setdefault((call.name, *call.around)[-1], number)
    return [calls[start:stop] for start, stop in itertools.pairwise([0, *list(starts.values())[1:], len(calls)])]


def _tensors(held: object, port: str | None = None, depth: int = 0) -> Iterator[tuple[str | None, Mapping[str, Any]]]:
    """The records of tensors in an argument, each with the innermost name that it has."""
    if isinstance(held, dict) and str(held.get("type")).startswith("torch.") and "shape" in held and "dtype" in held:
        yield port, held
    elif isinstance(held, dict | list) and depth < DEEPEST:
        for name, item in held.items() if isinstance(held, dict) else ((port, item) for item in held):
            yield from _tensors(item, name, depth + 1)


def _header(record: Mapping[str, Any], place: str) -> tuple[str, tuple[int, ...]]:
    shape = record["shape"]
    if not isinstance(shape, list) or not all(type(size) is int and size >= 0 for size in shape):
        raise GraphcError(f"{place} has the shape {shape!r}, which is not a list of sizes")
    return str(record["dtype"]).removeprefix("torch."), tuple(shape)


def _read(root: Path, path: Path, header: tuple[str, tuple[int, ...]]) -> Tensor:
    with reading(path):
        found = unpickle(inside(root, path))
    if not isinstance(found, Tensor):
        raise GraphcError(f"{path} must hold one tensor, and holds a {type(found).__name__}")
    if (own := (str(found.dtype).removeprefix("torch."), tuple(found.shape))) != header:
        raise GraphcError(f"{path} holds {own[0]} {list(own[1])}, and {INDEX} says {header[0]} {list(header[1])}")
    return found.detach()
