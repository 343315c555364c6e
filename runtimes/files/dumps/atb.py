"""Reads the ATB dumps of msprobe and msit: `<device>_<pid>/<run>/<id>_<Name>/.../after/outtensor<i>.bin`."""

from __future__ import annotations

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ....compiler.errors import GraphcError, listing
from ..lazy import Lazy
from .atb_file import TensorFile, Unreadable
from .entries import Dump, Entry, in_order

_PROCESS, _RUN, _OPERATION = re.compile("([0-9]+)_[0-9]+"), re.compile("[0-9]+"), re.compile("([0-9]+)_(.+)")
_TENSOR = re.compile(r"(in|out)tensor([0-9]+)(?:_(.+))?\.bin")
_POINTER = re.compile(r"((?:[0-9]+_)+)(.+)")
_STATISTICS = "statistic.csv"
_NO_DATA = "hold a header and no data"
_DEEPEST = 64
"""Of nested graphs."""


def read_atb(path: Path) -> Dump | None:
    """Of several runs the first is read. Each graph counts its own runs, so later ones may mix forward passes."""
    folder, notes = Path(os.path.realpath(path)), list[str]()
    if run := next(filter(_is_run, (folder, *folder.parents)), None):
        starts = [(run, folder.parent if folder.name in ("before", "after") else folder)]
    elif processes := _processes(folder, notes):
        starts = [(run, run) for run in _first_runs(processes, notes)]
    else:
        return None
    reader = _Reader(folder if run is None else starts[0][1])
    for rank, (run, start) in enumerate(starts):
        reader.add_rank(rank, run, start)
    left_out = [f"{len(keys)} file(s) that {why}: {listing(keys, 2)}" for why, keys in reader.left_out.items()]
    if not reader.entries and reader.left_out.keys() <= {_NO_DATA}:
        how = 'for msprobe, set "task": "tensor" in its configuration; for msit, save the data too'
        raise GraphcError(f"{path} holds shapes or statistics, and no tensors. Dump again: {how}")
    if not reader.entries:
        raise GraphcError(f"{path} holds no tensor that graphc can read. It has {'; '.join(left_out)}")
    notes += [f"Left out of the dump: {text}." for text in left_out]
    return reader.dump(str(path), notes)


def _folders(parent: Path, pattern: re.Pattern[str]) -> list[Path]:
    """A link to a folder is not followed."""
    with os.scandir(parent) as found:
        return in_order(Path(f.path) for f in found if pattern.fullmatch(f.name) and f.is_dir(follow_symlinks=False))


def _is_run(folder: Path) -> bool:
    if not _RUN.fullmatch(folder.name) or not _PROCESS.fullmatch(folder.parent.name):
        return False
    parts = (operation / part for operation in _folders(folder, _OPERATION) for part in ("before", "after", "[0-9]*_*"))
    return (folder / _STATISTICS).is_file() or any(any(part.parent.glob(part.name)) for part in parts)


def _runs(process: Path) -> list[Path]:
    return list(filter(_is_run, _folders(process, _RUN))) if _PROCESS.fullmatch(process.name) else []


def _processes(folder: Path, notes: list[str]) -> list[Path]:
    """One process for each device, in the order of the devices."""
    if _runs(folder):
        return [folder]
    patterns = ("data", "tensors", "*/data", "*/tensors")
    roots = [root for root in (folder, *(each for p in patterns for each in folder.glob(p))) if root.is_dir()]
    held = {root: found for root in in_order(roots) if (found := list(filter(_runs, _folders(root, _PROCESS))))}
    if not held:
        return []
    if len(held) > 1:
        names = [root.parent.name for root in held]
        notes.append(f"The folder has the dumps {listing(names)}, and {names[-1]} was read.")
    processes = list(held.values())[-1]
    by_age = sorted(processes, key=lambda process: process.stat().st_mtime)
    newest = in_order({process.name.partition("_")[0]: process for process in by_age}.values())
    if len(newest) < len(processes):
        every, read = (listing(process.name for process in each) for each in (processes, newest))
        notes.append(f"The dump has the processes {every}. The newest process of each device was read: {read}.")
    return newest


def _first_runs(processes: Sequence[Path], notes: list[str]) -> list[Path]:
    each = [[run.name for run in _runs(process)] for process in processes]
    if not (shared := [name for name in each[0] if all(name in names for names in each)]):
        raise GraphcError(
            f"the processes in {processes[0].parent} have no run in common; give the folder of one process"
        )
    if len(shared) > 1:
        notes.append(
            f"The dump has the runs {listing(shared)}, and run {shared[0]} was read. That run may be a warm-up. "
            "Give another run's folder to pick it."
        )
    return [process / shared[0] for process in processes]


class _Reader:
    def __init__(self, top: Path) -> None:
        self._top = top
        self._stored: dict[str, tuple[TensorFile, tuple[int, ...]]] = {}
        self._holders: dict[Path, str] = {}
        self.entries: dict[str, Entry] = {}
        self.left_out: dict[str, list[str]] = defaultdict(list)

    def add_rank(self, rank: int, run: Path, start: Path) -> None:
        for call, (operation, depth) in enumerate(_operations(start, -1 if start == run else 0)):
            op = operation.name.partition("_")[2]
            for path, name in _tensors(operation):
                key = path.relative_to(self._top).as_posix()
                try:
                    file, shape = _followed(path, run)
                except Unreadable as why:
                    self.left_out[str(why)].append(key)
                    continue
                self._stored[key] = file, shape
                self.entries[key] = Entry(
                    rank, "input" if name[1] == "in" else "output", call, depth, None, op, name[3]
                )
                if file.path == path:
                    self._holders[path] = key

    def dump(self, label: str, notes: Sequence[str]) -> Dump:
        readers = {key: partial(file.read, shape) for key, (file, shape) in self._stored.items()}
        headers = {key: (file.dtype, shape) for key, (file, shape) in self._stored.items()}
        for key, (file, _) in self._stored.items():
            if (holder := self._holders.get(file.path, key)) != key:
                self.entries[key] = replace(self.entries[key], same_as=holder)
        simulated = any(file.simulated for file, _ in self._stored.values())
        return Dump(label, Lazy(readers, headers), self.entries, tuple(notes), simulated)


def _operations(folder: Path, depth: int) -> Iterator[tuple[Path, int]]:
    """Each operation after those in it. A kernel's tensors are private to its operation, so kernels are passed over."""
    for child in _folders(folder, _OPERATION) if depth < _DEEPEST else ():
        if not child.name.endswith("Kernel") or _folders(child, _OPERATION) or depth < 0:
            yield from _operations(child, depth + 1)
    if depth >= 0:
        yield folder, depth


def _tensors(operation: Path) -> list[tuple[Path, re.Match[str]]]:
    """The inputs, and then the outputs. msit can also save inputs after the run, and empty outputs before it."""
    found: dict[tuple[str, int], tuple[Path, re.Match[str]]] = {}
    for moment in _folders(operation, re.compile("after|before")):
        for path in moment.iterdir():
            if (name := _TENSOR.fullmatch(path.name)) and (name[1], moment.name) != ("out", "before"):
                found[name[1], int(name[2])] = path, name
    return [found[place] for place in sorted(found)]


def _followed(path: Path, run: Path) -> tuple[TensorFile, tuple[int, ...]]:
    """The file with the data, and the shape. A pointer has its own shape, since a reshape may lie between the two."""
    first = file = _opened(path, run)
    seen = set()
    while file.start is None:
        seen.add(file.path)
        if file.pointer is None or (file := _opened(_target(file.pointer, run), run)).path in seen:
            raise Unreadable(_NO_DATA)
    if (file.dtype, math.prod(file.shape)) != (first.dtype, math.prod(first.shape)):
        raise Unreadable("point to a tensor of another dtype or size")
    return file, first.shape


def _target(pointer: str, run: Path) -> Path:
    """`0_1_outtensor0.bin` is output 0 of node 1 of operation 0. The real file's name may also have the port."""
    if (parts := _POINTER.fullmatch(pointer)) and (wanted := _TENSOR.fullmatch(parts[2])):
        folders = [run]
        for index in parts[1].split("_")[:-1]:
            folders = [child for folder in folders for child in _folders(folder, re.compile(f"{index}_.+"))]
        for path, name in (found for folder in folders for found in _tensors(folder)):
            if name.group(1, 2) == wanted.group(1, 2):
                return path
    raise Unreadable("point to a file that is not there")


def _opened(path: Path, run: Path) -> TensorFile:
    """A link may have the absolute path that its target had on the host that dumped."""
    if path.is_symlink():
        root = Path(os.path.realpath(run.parent.parent))
        target = path.readlink().parts
        moved = [place for place, part in enumerate(target[:-1]) if part == run.parent.name]
        path = Path(os.path.realpath(root.joinpath(*target[moved[-1] :]) if moved else path))
        if not path.is_relative_to(root):
            raise Unreadable("are links to files outside the dump")
    if not os.path.isfile(path):
        raise Unreadable("point to a file that is not there")
    return TensorFile.open(path)
